"""The licence that a trained model inherits from its base model."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from norglm.config.loader import read_config_tree
from norglm.io.hub import find_model_file
from norglm.models import released
from norglm.run import lineage

_LICENCE_KEYS = ("license", "license_name", "license_link")


def find_base_licence(run_directories: Iterable[Path]) -> dict[str, Any]:
    """Return the licence metadata of the first base model of `run_directories` that states a licence."""
    for run_directory in run_directories:
        run_info = lineage.read_run_info(run_directory)
        hub_id = run_info.hub_model if run_info else None
        if hub_id and (licence := released.get_licence(hub_id)):
            return {"license": licence}
        directory = Path(read_config_tree(run_directory / "recipe.yaml").get("model") or "").expanduser()
        if hub_id:
            card_paths = [find_model_file(hub_id, "README.md")]
        else:
            card_paths = [directory / "model" / "README.md", directory / "README.md"] if directory.name else []
        for path in card_paths:
            if path and (metadata := _read_licence(path)):
                return metadata
    return {}


def _read_licence(card_path: Path) -> dict[str, Any]:
    from huggingface_hub import metadata_load
    from yaml import YAMLError  # type: ignore[import-untyped]

    with suppress(OSError, ValueError, YAMLError):  # Another publisher's card must not fail a finished run.
        metadata = metadata_load(card_path) or {}
        return {key: metadata[key] for key in _LICENCE_KEYS if metadata.get(key)}
    return {}
