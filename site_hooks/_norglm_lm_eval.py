"""Registers the model `norglm` when lm-evaluation-harness 0.4.13, which has no plugin mechanism, loads its own models.

`norglm_lm_eval.pth` imports this module only if the command line names `lm_eval`. The harness's development version
reads the entry point in pyproject.toml: delete both files once norglm requires a release that does.
"""

import sys


class RegistrationHook:
    """A finder on `sys.meta_path` that handles only `lm_eval.models`."""

    def find_spec(self, name, path=None, target=None):
        if name != "lm_eval.models":
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        spec = PathFinder.find_spec(name, path, target)
        if not (spec and isinstance(spec.loader, SourceFileLoader)):  # Other loaders may be shared between modules.
            return None
        execute_module = spec.loader.exec_module

        # The harness imports its models only if the registry is empty, so finding the module must register nothing.
        def execute_and_register(module):
            execute_module(module)
            register_model()

        spec.loader.exec_module = execute_and_register
        return spec


def register_model():
    from contextlib import suppress

    # A version of the harness with another registry must still run its own models. `--model norglm` then fails.
    with suppress(Exception):
        from lm_eval.api.registry import model_registry

        model_registry.register("norglm", target="norglm.evaluate.noreval.registered_model:NorglmLM")


sys.meta_path.insert(0, RegistrationHook())
