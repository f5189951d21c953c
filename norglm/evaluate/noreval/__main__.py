"""`python -m norglm.evaluate.noreval`: `lm_eval` with the model `norglm`, where norglm is only on PYTHONPATH."""

from lm_eval.__main__ import cli_evaluate

import norglm.evaluate.noreval.registered_model  # noqa: F401

if __name__ == "__main__":
    cli_evaluate()
