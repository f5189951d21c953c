"""Records the files that an export wrote, so that exporting again preserves the user's files and edits."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from norglm.io import files
from norglm.io.schemas import CorruptFileError, VersionedModel

FILE_NAME = ".norglm-export.json"
WEIGHT_FILE_NAME = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class ExportRecord(VersionedModel):
    fingerprints: dict[str, str] = {}
    """The hash of each file as it was exported, by relative path."""


def read_fingerprints(directory: Path) -> dict[str, str]:
    """Return the recorded hashes. Release 0.1.0 recorded none, so any of its files may have been edited."""
    with suppress(CorruptFileError):
        return (ExportRecord.read_if_exists(directory / FILE_NAME) or ExportRecord()).fingerprints
    return {}


def get_weights_fingerprint(directory: Path) -> str | None:
    weights = {name: value for name, value in read_fingerprints(directory).items() if WEIGHT_FILE_NAME.fullmatch(name)}
    return files.hash_values(weights) if weights else None


def find_generated_files(directory: Path) -> Iterator[Path]:
    """Yield the files that a new export replaces. A stale weight file would be loaded instead of the new shards."""
    yield from (path for path in directory.iterdir() if WEIGHT_FILE_NAME.fullmatch(path.name))
    for name, fingerprint in read_fingerprints(directory).items():
        path = directory / name
        if not WEIGHT_FILE_NAME.fullmatch(name) and path.is_file() and files.hash_file(path) == fingerprint:
            yield path


def record_export(new_export: Path, destination: Path) -> None:
    """Record the files in `new_export`, and copy into it each edited file that it would overwrite in `destination`.

    An edit stays in effect if the export would write what it wrote before. Otherwise it is kept under a backup name.
    """
    fingerprints = {
        str(path.relative_to(new_export)): files.hash_file(path)
        for path in sorted(new_export.rglob("*"))
        if path.is_file()
    }
    previous_fingerprints = read_fingerprints(destination)
    for name, fingerprint in fingerprints.items():
        path = destination / name
        previous_fingerprint = previous_fingerprints.get(name)
        if WEIGHT_FILE_NAME.fullmatch(name) or not path.is_file():
            continue
        if files.hash_file(path) in (fingerprint, previous_fingerprint):
            continue
        preserved_path = path if fingerprint == previous_fingerprint else files.find_backup_path(path)
        shutil.copyfile(path, new_export / preserved_path.relative_to(destination))
        if preserved_path != path:
            print(
                f"{path} is replaced. It may have been edited, so it is kept as {preserved_path.name}.", file=sys.stderr
            )
    ExportRecord(fingerprints=fingerprints).write(new_export / FILE_NAME)
