"""Selects the files of a model or an adapter to publish, without the paths of the machine that trained it."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from norglm.errors import UserError
from norglm.io import files
from norglm.io.hub import is_hub_id
from norglm.models.path_resolution import ADAPTER_CONFIG_NAME
from norglm.run import model_card

_BASE_MODEL_KEY = "base_model_name_or_path"


def check_output_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} is not empty. Set --out to a new or empty directory.")


def copy_for_publishing(source: Path, output_directory: Path, base_model: str | None = None) -> None:
    """Copy `source` to `output_directory`. `base_model` is the hub id of an adapter's local base model."""
    public_files = collect_public_files(source, base_model)
    check_output_directory(output_directory)
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise UserError(f"--out {output_directory} is inside {source}. Choose another directory.")
    with files.write_atomically(output_directory.resolve()) as temporary_directory:
        for name, content in public_files.items():
            path = temporary_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:
                shutil.copyfile(content, path)


def collect_public_files(source: Path, base_model: str | None = None) -> dict[str, Path | bytes]:
    """Return the files to publish by relative path: the file itself, or its contents if they must be rewritten."""
    if not any((source / name).is_file() for name in ("config.json", ADAPTER_CONFIG_NAME)):
        raise UserError(f"{source} has no model or adapter. A run writes them when it ends.")
    if base_model and not ((source / ADAPTER_CONFIG_NAME).is_file() and is_hub_id(base_model)):
        raise UserError(f"--base-model takes the hub id of an adapter's base, but got {base_model} for {source}.")
    public_files: dict[str, Path | bytes] = {}
    for path in _find_public_paths(source):
        name = path.relative_to(source).as_posix()
        public_files[name] = _remove_local_paths(path, base_model) if name.endswith("config.json") else path
    if base_model and model_card.FILE_NAME in public_files:
        from huggingface_hub import ModelCard

        card = ModelCard.load(source / model_card.FILE_NAME)
        card.data["base_model"] = base_model
        public_files[model_card.FILE_NAME] = card.content.encode()
    return public_files


def _find_public_paths(directory: Path) -> Iterator[Path]:
    """Skip backups and hidden files. Those include `.env`, and the fingerprints that reveal the training examples."""
    for path in sorted(directory.iterdir()):
        is_hidden = path.name.startswith(".") and path.name != ".gitattributes"
        if not (is_hidden or files.BACKUP_SUFFIX in path.name):
            yield from _find_public_paths(path) if path.is_dir() else [path]


def _remove_local_paths(config_path: Path, base_model: str | None) -> Path | bytes:
    """Replace absolute paths by null. Shortened to `run/model`, a path would resolve to someone else's hub id."""
    try:
        config = dict(json.loads(config_path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{config_path} is not a JSON object ({error}).") from None
    update: dict[str, str | None] = {
        key: None
        for key, value in config.items()
        if key.endswith(("_path", "_file", "_dir")) and isinstance(value, str) and Path(value).is_absolute()
    }
    if base_model and _BASE_MODEL_KEY in config:
        update[_BASE_MODEL_KEY] = base_model
    return (json.dumps(config | update, indent=2, ensure_ascii=False) + "\n").encode() if update else config_path
