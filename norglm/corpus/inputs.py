"""Finds the input files and groups them into partitions, the units of parallel work and of caching."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from norglm.corpus import source_code
from norglm.corpus.config import CorpusRecipe, NamedSourceConfig, SourceConfig
from norglm.corpus.excluded_domains import ExcludedDomains, load_excluded_domains
from norglm.errors import UserError
from norglm.io import readers, remote_files
from norglm.io.remote_files import DataFile
from norglm.run.progress import log_info

# Each partition produces about a dozen files, and clusters have inode quotas, so many small files are bundled.
_MAX_UNBUNDLED_FILES = 500
_SMALL_FILE_BYTES = 4_000_000
_BUNDLE_COUNT = 64


@dataclass(frozen=True)
class InputPartition:
    """One input file, or a bundle of small files from one source."""

    source: str
    stem: str
    files: dict[str, DataFile]
    """Keyed by a name that is unique within the source."""
    config: SourceConfig
    excluded_domains: ExcludedDomains

    @property
    def name(self) -> str:
        return f"{self.source}/{self.stem}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def get_source_name(partition_name: str) -> str:
    return partition_name.partition("/")[0]


def get_sources(recipe: CorpusRecipe) -> dict[str, NamedSourceConfig]:
    """Return the entries of `sources`, followed by one source for each entry of `input`."""
    sources = {name: source for name, source in recipe.sources.items() if source}
    for pattern, name in zip(recipe.input, _derive_source_names(recipe.input), strict=True):
        candidates = itertools.chain([name], (f"{name}-{suffix}" for suffix in itertools.count(2)))
        unique_name = next(candidate for candidate in candidates if candidate not in sources)
        sources[unique_name] = NamedSourceConfig(input=[pattern])
    return sources


def find_partitions(recipe: CorpusRecipe) -> list[InputPartition]:
    """Return the partitions in a deterministic order. A file belongs to the first source that matches it."""
    partitions: list[InputPartition] = []
    assigned_locations: set[str] = set()
    excluded_domains = load_excluded_domains(recipe.exclude_domains)
    for name, source in get_sources(recipe).items():
        key = "input"
        hint = ""
        if recipe.sources.get(name):
            key = f"sources.{name}.input"
            hint = f" To omit the source, set sources.{name}=null."
        config = recipe.resolve_source_config(source)
        files_by_location = {
            _resolve_location(file): (file, _derive_stem(file, pattern))
            for pattern in source.input
            for file in find_input_files(pattern, key, recipe, hint, is_code=config.profile == "code")
        }
        new_files = [files_by_location[location] for location in sorted(files_by_location.keys() - assigned_locations)]
        assigned_locations |= files_by_location.keys()
        if not new_files:
            log_info(f"All files of source {name} already belong to an earlier source.")
        for stem, files in _bundle_small_files(_assign_unique_names(new_files)).items():
            partitions.append(InputPartition(name, stem, files, config, excluded_domains))
    _reject_compressed_duplicates(assigned_locations)
    return partitions


def find_input_files(
    pattern: str, key: str, recipe: CorpusRecipe, hint: str = "", is_code: bool = False
) -> list[DataFile]:
    """Return the readable files outside `out` that match `pattern`. `key` and `hint` go into the error message.

    With `is_code`, only the source files are returned if there are any, since a repository's data files are not code.
    """
    files, skipped_files = remote_files.find_files(pattern, lambda file: readers.detect_format(file) is not None)
    all_files = sorted({*files, *skipped_files}, key=str)
    source_files = list(filter(source_code.has_source_suffix, all_files))
    if is_code and source_files:
        files = source_files
        skipped_files = [file for file in all_files if not source_code.has_source_suffix(file)]
        source_code.check_unambiguous(files, skipped_files, key, pattern)
    elif source_files:
        hint += " For source files, set profile=code."
    output_directory = Path(recipe.out).resolve()
    files = [file for file in files if not Path(_resolve_location(file)).is_relative_to(output_directory)]
    if not files:
        raise UserError(
            f"{key}: {pattern} matches no file to read ({readers.SUPPORTED_SUFFIXES}). Check the path.{hint}"
        )
    if skipped_files:
        log_info(
            f"Skipping {len(skipped_files)} of the files in {pattern}, such as {skipped_files[0]}: unsupported suffix."
        )
    return files


def _reject_compressed_duplicates(locations: set[str]) -> None:
    for location in locations:
        path = PurePosixPath(location)
        uncompressed_location = location.removesuffix(path.suffix)
        if readers.strip_compression_suffix(path) != path and uncompressed_location in locations:
            raise UserError(
                f"input contains {uncompressed_location} both compressed and uncompressed. Select one with a glob."
            )


def _resolve_location(file: DataFile) -> str:
    return file.location if file.remote else str(Path(file.location).resolve())


def _get_literal_prefix(pattern: str) -> str:
    """Return `pattern` up to its first wildcard."""
    return re.split(r"[*?\[]", pattern)[0]


def _derive_stem(file: DataFile, pattern: str) -> str:
    """Return `2020-part` for the file raw/2020/part.jsonl and the pattern raw/.

    The stem does not depend on the other files, so removing one file invalidates no other partition.
    """
    prefix = _get_literal_prefix(pattern)
    if prefix != pattern:
        prefix = prefix.rpartition("/")[0]
    base_directory = PurePosixPath(prefix if file.remote else Path(prefix).absolute())
    directory = PurePosixPath(file.location.partition("::")[0]).parent
    subdirectories = directory.relative_to(base_directory).parts if directory.is_relative_to(base_directory) else ()
    name = readers.strip_compression_suffix(file.name)
    # A source file keeps its suffix, which distinguishes list.c from list.h.
    stem = "-".join([*subdirectories, name.name if source_code.has_source_suffix(file) else name.stem])
    # Parquet readers ignore files that start with `.` or `_`, and `~` is reserved for generated names.
    return re.sub(r"^[._]+|~", "", stem.encode()[-180:].decode(errors="ignore"))


def _assign_unique_names(files_with_stems: list[tuple[DataFile, str]]) -> dict[str, DataFile]:
    files_by_name = {}
    stem_counts = Counter[str]()
    for file, stem in files_with_stems:
        stem_counts[stem] += 1
        name = stem if stem and stem_counts[stem] == 1 else f"{stem}~{stem_counts[stem]}"
        files_by_name[name] = file
    return files_by_name


def _bundle_small_files(files: dict[str, DataFile]) -> dict[str, dict[str, DataFile]]:
    """Return the files of each partition, keyed by the partition's stem."""
    should_bundle = sum(file.size < _SMALL_FILE_BYTES for file in files.values()) > _MAX_UNBUNDLED_FILES
    groups: dict[str, dict[str, DataFile]] = defaultdict(dict)
    for name, file in files.items():
        stem = name
        if should_bundle and file.size < _SMALL_FILE_BYTES:
            # The bundle depends only on the name, so adding a file invalidates one bundle.
            stem = f"~bundle-{xxhash.xxh32_intdigest(name.encode()) % _BUNDLE_COUNT:02}"
        groups[stem][name] = file
    return groups


def _derive_source_names(patterns: list[str]) -> list[str]:
    """Return `norec` for corpus/norec-*.jsonl.gz and `news` for news/*.txt. Equal names get their parent's name too."""

    def sanitize_name(name: str) -> str:
        return re.sub(r"[^\w-]+", "-", name)[:60].strip("-_")

    prefixes = [Path(_get_literal_prefix(pattern)).absolute() for pattern in patterns]
    names = [sanitize_name(prefix.name.partition(".")[0]) or "corpus" for prefix in prefixes]
    return [
        name if names.count(name) == 1 else sanitize_name(f"{prefix.parent.name}-{name}")
        for prefix, name in zip(prefixes, names, strict=True)
    ]
