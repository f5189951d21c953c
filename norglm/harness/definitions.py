"""Locates NorEval's task definitions: the pinned release, which is downloaded and verified, or a local directory."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock

from norglm.errors import UserError
from norglm.io import files
from norglm.io.downloads import download_bytes
from norglm.io.remote_files import get_cache_directory

RELEASE = "v1.3"
RELEASE_URL = "https://github.com/ltgoslo/noreval/archive/b4596d9e4497a44533973fd244f682c150217c98.tar.gz"
RELEASE_CHECKSUM = "c79ee3a359cca81ab366b3e847cde3b3ff167bdcf580e114dbf5fd54ea0d195f"
"""`compute_checksum` of the release's `tasks/`. GitHub does not guarantee that an archive's own bytes are stable."""
MAX_ARCHIVE_BYTES = 20_000_000  # The repository has about 1 MB.
_DEFINITION_SUFFIXES = ("yaml", ".py")  # Included templates are named `_NAME_yaml`.


class Definitions(NamedTuple):
    directory: Path
    checksum: str
    code_checksum: str
    """The checksum of the Python files alone."""

    @property
    def release(self) -> str | None:
        """The name of the pinned release, if the files are identical to it."""
        return RELEASE if self.checksum == RELEASE_CHECKSUM else None


def resolve_definitions(tasks_path: str | None, key_prefix: str = "") -> Definitions:
    """Return the definitions in `tasks_path`, or else the pinned release, which is downloaded unless it is cached."""
    if tasks_path:
        directory = Path(tasks_path).resolve()
        if not directory.is_dir():
            raise UserError(f"{key_prefix}tasks_path: {tasks_path} is not a directory.")
        # The root of NorEval's repository also has example groups, which are not part of the benchmark.
        is_repository = (directory / "tasks").is_dir() and not any(directory.glob("*.yaml"))
        return _read_definitions(directory / "tasks" if is_repository else directory)

    directory = get_cache_directory().resolve() / "noreval" / RELEASE
    if (definitions := _read_definitions(directory)).release:
        return definitions
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(".lock")):  # All ranks may get here at once.
        if not _read_definitions(directory).release:
            _download_release(directory, f"set {key_prefix}tasks_path= to a clone of NorEval's repository")
    return _read_definitions(directory)


def compute_checksum(contents: Mapping[str, bytes]) -> str:
    """Return the SHA-256 of what `sha256sum` prints for the files, sorted by their relative paths."""
    lines = [f"{hashlib.sha256(contents[name]).hexdigest()}  {name}\n" for name in sorted(contents)]
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def _read_definitions(directory: Path) -> Definitions:
    contents = {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.name.endswith(_DEFINITION_SUFFIXES) and path.is_file()
    }
    code = {name: content for name, content in contents.items() if name.endswith(".py")}
    return Definitions(directory, compute_checksum(contents), compute_checksum(code))


def _download_release(directory: Path, alternative: str) -> None:
    """Replace `directory`. The checksum covers the paths too, so nothing is written until it has matched."""
    try:
        contents = _extract_definitions(download_bytes(RELEASE_URL, MAX_ARCHIVE_BYTES, alternative))
    except (tarfile.TarError, EOFError, zlib.error):
        raise UserError(f"{RELEASE_URL} is not a valid archive. Try again, or {alternative}.") from None
    if (checksum := compute_checksum(contents)) != RELEASE_CHECKSUM:
        raise UserError(
            f"The files in {RELEASE_URL} have the checksum {checksum}, and NorEval {RELEASE} has {RELEASE_CHECKSUM}. "
            f"Try again, or {alternative}."
        )
    files.remove_path(directory)
    with files.write_atomically(directory) as temporary_directory:
        for name, content in contents.items():
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_directory / name).write_bytes(content)


def _extract_definitions(archive_bytes: bytes) -> dict[str, bytes]:
    """Return the definition files under `ROOT/tasks/`, by their paths relative to it."""
    contents = {}
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        for member in archive:
            if member.offset_data + member.size > MAX_ARCHIVE_BYTES:
                raise tarfile.TarError(f"The archive expands to more than {MAX_ARCHIVE_BYTES:,} bytes.")
            parts = PurePosixPath(member.name).parts
            is_definition = member.isfile() and parts[1:2] == ("tasks",) and member.name.endswith(_DEFINITION_SUFFIXES)
            if is_definition and (file := archive.extractfile(member)):
                contents["/".join(parts[2:])] = file.read()
    return contents
