"""Resolves a model argument to a directory or a hub id, so that a mistyped local path is never sent to the hub.

It is separate from `loading`, because its callers must not import torch or transformers.
"""

from pathlib import Path

from norglm.errors import UserError
from norglm.io.hub import is_hub_id

ADAPTER_CONFIG_NAME = "adapter_config.json"


def resolve_model_path(model: str, key: str | None = None, is_adapter: bool = False) -> str:
    """Return the directory or hub id to load. A run directory resolves to its `model/`, or to its `adapter/`.

    `key` is the recipe key of `model`, for error messages.
    """
    path = Path(model).expanduser()
    export_name = "adapter" if is_adapter else "model"
    config_name = ADAPTER_CONFIG_NAME if is_adapter else "config.json"
    for directory in (path, path / export_name):
        if (directory / config_name).is_file():
            return str(directory)
    run_directory = path.parent if path.name == "model" else path
    if (run_directory / "run.json").is_file():
        raise UserError(
            f"{model} has no exported {export_name}. A run writes {export_name}/ when it ends, or on `norglm export`."
        )
    if is_hub_id(model):
        return model
    description = "an adapter" if is_adapter else "a model"
    advice = f"Set {key}= to" if key else "Pass"
    raise UserError(
        f"{model} is not {description} directory: it has no {config_name}. {advice} a run's {export_name}/ or a hub id."
    )
