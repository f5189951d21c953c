"""Recognizes Hugging Face Hub ids, and fetches single files of a model."""

import re
from contextlib import suppress
from pathlib import Path

_HUB_ID_PATTERN = re.compile(r"(?P<namespace>\w[\w.-]*/)?\w[\w.-]*")


def matches_hub_id(name: str, *, require_namespace: bool = False) -> bool:
    """Return whether `name` has the form `namespace/repository` or, unless `require_namespace`, `repository`."""
    match = _HUB_ID_PATTERN.fullmatch(name)
    return match is not None and (match["namespace"] is not None or not require_namespace)


def is_hub_id(name: str, *, require_namespace: bool = False) -> bool:
    """Return whether `name` refers to the hub. A path inside a local directory does not, so it is never sent there."""
    return matches_hub_id(name, require_namespace=require_namespace) and not Path(name.partition("/")[0]).exists()


def find_model_file(location: str, name: str, revision: str | None = None) -> Path | None:
    """Return the file `name` of the model at `location`, which is a directory, or a hub id at `revision`.

    Return None if there is no such file or the download fails. Loading the model reports the failure.
    """
    path = Path(location) / name
    if not Path(location).is_dir():
        from huggingface_hub import errors, hf_hub_download

        with suppress(errors.EntryNotFoundError, OSError, ValueError):
            path = Path(hf_hub_download(location, name, revision=revision))
    return path if path.is_file() else None
