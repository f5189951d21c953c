"""Finds, opens and caches users' data files, which are named by a path, directory, glob or fsspec URL."""

import glob
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from norglm import redaction
from norglm.errors import UserError
from norglm.io import files

# The metadata fields in which the hub, object stores, web servers and SSH report the version of a file.
_VERSION_KEYS = ("blob_id", "xet_hash", "ETag", "etag", "Last-Modified", "mtime", "modify", "CRC")


@dataclass(frozen=True)
class DataFile:
    location: str
    """An absolute path or a URL."""
    size: int
    """Size in bytes."""
    version: str
    """A value that changes when the file does: its modification time, or the version that its server reports."""
    remote: tuple[str, str] | None = None
    """The requested URL and the file's path in that file system, both with their credentials concealed."""

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> PurePosixPath:
        path = self.remote[1] if self.remote else self.location
        if (query := redaction.get_query(path)) is not None:
            # A download script may have the file's name as a parameter: /get?file=pairs.csv
            candidates = [path[: -len(query) - 1], *(value for _, value in parse_qsl(query))]
            path = next(filter(redaction.DATA_FILE_NAME.fullmatch, candidates), candidates[0])
        return PurePosixPath(PurePosixPath(path).name)

    @property
    def cache_path(self) -> Path:
        """The path at which `download_to_cache` stores this version of a remote file."""
        return get_cache_directory() / "copies" / files.hash_values(_reveal_url(self.location), self.size, self.version)

    @property
    def has_version(self) -> bool:
        """Whether the server reports a version. Without one, a cached file may be stale."""
        return self.version != str([None] * len(_VERSION_KEYS))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.remote and self.cache_path.is_file() and (self.has_version or _is_offline()):
            with self.cache_path.open("rb") as stream:
                yield stream
            return
        # The reference is kept while the file is read, since an archive's file system closes when it is collected.
        file_system = _open_file_system(self.remote[0])[0] if self.remote else None
        try:
            if file_system and self.remote:
                file = file_system.open(_reveal_url(self.remote[1]), "rb")
            else:
                file = Path(self.location).open("rb")  # noqa: SIM115
            with file as stream:
                yield stream
        except Exception as error:
            # HTTP clients quote the URL in their errors, which a traceback would show.
            if (message := redaction.redact_text(str(error))) != str(error):
                raise OSError(message) from None
            raise

    def compute_fingerprint(self) -> str:
        """Hash the content of a local file. For a remote file, hash its size and version to avoid a second download."""
        return files.hash_values(self.size, self.version) if self.remote else files.hash_file(Path(self.location))


class _Listing(NamedTuple):
    matched_files: list[DataFile]
    """The files that the pattern itself matches."""
    directory_files: list[DataFile]
    """The files under the directories that it matches."""


def describe_local_file(path: Path) -> DataFile:
    if re.search("[\ud800-\udfff]", str(path.absolute())):
        raise UserError(f"The name of {path.absolute()!a} is not UTF-8. Rename it.")
    try:
        status = path.stat()
    except FileNotFoundError:
        status = path.lstat()  # A dangling link in a directory is an error only if it is read.
    return DataFile(str(path.absolute()), status.st_size, str(status.st_mtime_ns))


def find_files(pattern: str, is_included: Callable[[DataFile], bool]) -> tuple[list[DataFile], list[DataFile]]:
    """Return the files that `pattern` names and those that were skipped, both sorted by location.

    `is_included` only filters the files under a matched directory. A file that matches directly is always included.
    """
    pattern = redaction.conceal_url(pattern)
    if "://" not in pattern:
        listing = _list_local_files(pattern)
    elif _is_offline() and _get_listing_path(pattern).exists():
        listing = _read_cached_listing(pattern)
    else:
        listing = _list_remote_files(pattern)
    included_files = listing.matched_files + [file for file in listing.directory_files if is_included(file)]
    skipped_files = [file for file in listing.directory_files if not is_included(file)]
    return sorted(set(included_files), key=str), sorted(skipped_files, key=str)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "norglm")


def download_to_cache(key: str, url: str) -> None:
    """Cache the files at `url` and their listing. A run reads them under their original locations.

    `key` is the recipe key that names `url`.
    """
    listing = _list_remote_files(url)
    if not any(listing):
        raise UserError(f"{key}: {url} matches no file.")
    for file in (*listing.matched_files, *listing.directory_files):
        if file.has_version and file.cache_path.is_file():
            continue
        file.cache_path.unlink(missing_ok=True)
        with (
            files.write_atomically(file.cache_path) as temporary_path,
            file.open() as source,
            temporary_path.open("wb") as destination,
        ):
            shutil.copyfileobj(source, destination)
    serialized_listing = [
        [(file.location, file.size, file.version, file.remote and file.remote[1]) for file in group]
        for group in listing
    ]
    files.write_text(_get_listing_path(url), json.dumps(serialized_listing))


def _is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _get_listing_path(url: str) -> Path:
    return get_cache_directory() / "copies" / f"{files.hash_values(_reveal_url(url))}.json"


def _read_cached_listing(url: str) -> _Listing:
    listing_path = _get_listing_path(url)
    download_date = date.fromtimestamp(listing_path.stat().st_mtime)
    print(f"HF_HUB_OFFLINE is set, so a URL is read as it was downloaded on {download_date}.", file=sys.stderr)
    groups = [
        [DataFile(location, size, version, (url, path)) for location, size, version, path in group]
        for group in json.loads(listing_path.read_bytes())
    ]
    return _Listing(*groups)


def _list_local_files(pattern: str) -> _Listing:
    # An existing path is used literally, even if it contains brackets.
    matched_names = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    matched_paths = [Path(name) for name in matched_names]
    # Unlike Path.rglob, glob follows linked directories and skips hidden files.
    descendant_paths = [
        directory / name
        for directory in matched_paths
        for name in glob.glob("**", root_dir=directory, recursive=True)  # noqa: PTH207
    ]
    # The output of an earlier run is not input.
    run_directories = {
        path.parent for path in descendant_paths if path.name == "run.json" and path.with_name("recipe.yaml").exists()
    }

    def describe_files(paths: list[Path]) -> list[DataFile]:
        return [
            describe_local_file(path)
            for path in paths
            if not path.is_dir() and run_directories.isdisjoint(path.parents)
        ]

    return _Listing(describe_files(matched_paths), describe_files(descendant_paths))


def _list_remote_files(url: str) -> _Listing:
    def describe_files(entries: dict[str, dict[str, Any]]) -> list[DataFile]:
        file_entries = {redaction.conceal_url(path): info for path, info in entries.items() if info["type"] == "file"}
        return [
            DataFile(
                location=_build_file_url(file_system, path, url),
                size=info["size"] or 0,
                version=str([info.get(key) for key in _VERSION_KEYS]),
                remote=(url, path),
            )
            for path, info in file_entries.items()
        ]

    try:
        file_system, path = _open_file_system(url)
        is_glob = glob.has_magic(path) and redaction.get_query(path) is None
        matches = file_system.glob(path, detail=True) if is_glob else {path: file_system.info(path)}
        directory_files = []
        for name, info in matches.items():
            if info["type"] == "directory":
                directory_files += describe_files(file_system.find(name, detail=True))
    except FileNotFoundError:
        return _Listing([], [])
    except UserError:
        raise
    except Exception as error:  # Each file system raises its own exception types.
        raise UserError(f"Cannot list {url}: {error}") from None
    return _Listing(describe_files(matches), [file for file in directory_files if not file.name.name.startswith(".")])


def _build_file_url(file_system: Any, path: str, requested_url: str) -> str:
    """Return the URL of `path`, including its host and any archive that contains it, but no login."""
    outer_url, chain_separator, archive_url = requested_url.partition("::")
    file_url: str = file_system.unstrip_protocol(path)
    if path.startswith("/"):  # SSH and FTP paths do not include the host.
        file_url = file_url.removesuffix(path) + urlsplit(outer_url).netloc + path
    return re.sub(r"(?<=://)[^/@]*@", "", file_url + chain_separator + archive_url)


def _open_file_system(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path within it."""
    import fsspec

    file_system, path = fsspec.url_to_fs(_reveal_url(url))
    return file_system, path


def _reveal_url(url: str) -> str:
    try:
        return redaction.reveal_url(url)
    except redaction.MissingSecretError:
        raise UserError(
            f"The credentials of {url} are not stored in any file. Pass the complete URL on the command line again."
        ) from None
