"""Atomic writes, and hashes of files and values."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from norglm.errors import UserError

FileFinder = Callable[[Path], Iterable[Path]]
"""A function that lists files in a directory."""
BACKUP_SUFFIX = ".previous"
_OUT_OF_SPACE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_temporary_path(path: Path) -> Path:
    """Return where `path` is written until it is complete. The name is hidden from globs and dataset readers."""
    return path.with_name(f".{path.name}.draft")


def find_backup_path(path: Path) -> Path:
    """Return an unused name for a backup of `path`, in the same directory."""
    backup_path = Path(f"{path}{BACKUP_SUFFIX}")
    backup_number = 1
    while backup_path.exists():
        backup_number += 1
        backup_path = Path(f"{path}{BACKUP_SUFFIX}-{backup_number}")
    return backup_path


def remove_path(path: Path) -> None:
    """Remove a file, a link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def add_path_to_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to an out-of-space error. The operating system names no file when `write` or `fsync` fails."""
    try:
        yield
    except OSError as error:
        if error.errno in _OUT_OF_SPACE_CODES and error.filename is None:
            error.filename = str(path)
        raise


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with add_path_to_write_errors(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_path(path: Path, find_generated: FileFinder | None = None) -> None:
    """Rename the complete file or directory at `get_temporary_path(path)` to `path`.

    The entries of an existing directory are kept, since they may be the user's. The exceptions are the files that the
    new directory also has, and those that `find_generated` lists in the old one.
    """
    temporary_path = get_temporary_path(path)
    for file_path in filter(Path.is_file, temporary_path.rglob("*")):
        # safetensors creates private files regardless of the umask, which other group members could not read.
        file_path.chmod(temporary_path.stat().st_mode & 0o666)
        fsync_path(file_path)
    fsync_path(temporary_path)
    _finish_replacement(path, find_generated)
    if path.is_dir():
        path.rename(_get_replaced_path(path))  # A directory cannot be renamed over another.
    temporary_path.replace(path)
    fsync_path(path.parent)
    _finish_replacement(path, find_generated)


def _get_replaced_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.retired")


def _finish_replacement(path: Path, find_generated: FileFinder | None) -> None:
    """Move the replaced directory's remaining entries into `path`. This also recovers from a crash in `commit_path`."""
    replaced_path = _get_replaced_path(path)
    if not replaced_path.exists():
        return
    if not path.exists():
        replaced_path.rename(path)
        return
    for generated_path in list(find_generated(replaced_path) if find_generated else ()):
        generated_path.unlink(missing_ok=True)
    _move_missing_entries(replaced_path, path)
    remove_path(replaced_path)


def _move_missing_entries(source: Path, destination: Path) -> None:
    for entry in list(source.iterdir()):
        target = destination / entry.name
        if not os.path.lexists(target):
            entry.rename(target)
        elif entry.is_dir() and not entry.is_symlink():
            _move_missing_entries(entry, target)


@contextmanager
def write_atomically(path: Path, find_generated: FileFinder | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory. If the block succeeds, `commit_path` renames it to `path`."""
    if path.is_symlink() and path.is_dir():  # The user has moved the directory, perhaps to a larger disk.
        path = path.resolve()
    temporary_path = get_temporary_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _finish_replacement(path, find_generated)
    remove_path(temporary_path)
    try:
        with add_path_to_write_errors(path):
            yield temporary_path
            commit_path(path, find_generated)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def encode_json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=str).encode() + b"\n"


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(map(encode_json_line, values))


def read_json_lines(path: Path) -> list[Any]:
    """Read a file that norglm wrote. Use `readers.read_records` for users' files."""
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError:
        raise UserError(f"{path} is corrupt. Delete it to regenerate it.") from None


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_values(*values: object) -> str:
    """Return a hash of JSON-serializable `values` that is independent of the order of dictionary keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
