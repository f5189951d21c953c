"""The context in which norglm calls lm-evaluation-harness and the code of task definitions."""

import functools
import io
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import datasets
import numpy as np
from lm_eval import utils
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from norglm.errors import UserError

# The harness compiles a template each time that it renders one, which is most of the time of building a prompt.
_compile_template = functools.lru_cache(maxsize=256)(utils.env.from_string)


@contextmanager
def call_harness(failure_description: str, advice: str = "") -> Iterator[None]:
    """Silence progress bars and warnings, seed the global generators, and convert any exception to a `UserError`.

    A definition is a user's input that may run any code, and standard output is reserved for the result.
    """
    logger = logging.getLogger("lm_eval")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with (
            _seed_global_generators(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            mock.patch.object(utils.env, "from_string", _compile_template),
            # Otherwise reading a local file sends a request that counts it as a download.
            mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        ):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{failure_description} ({type(error).__name__}: {error}). {advice}".strip()) from error
    finally:
        logger.setLevel(previous_level)


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Use the default seeds of `lm_eval`. Definitions such as GPQA's shuffle their choices with these generators."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
