"""Resolves a path, glob, URL or hub id to the data files of each split."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from norglm.config import input_version
from norglm.errors import UserError, build_load_error
from norglm.io import readers, remote_files
from norglm.io.hub import is_hub_id
from norglm.io.remote_files import DataFile
from norglm.tasks import legacy_readers
from norglm.tasks.builtin import ALPACA_FILE_STEMS, ALPACA_ID, ALPACA_TEST_RATIO

_SPLIT_KEYWORDS = {
    "train": "train|training|trening",
    "validation": "val|valid|validation|dev|eval|validering|utvikling",
    "test": "test|testing",
}
# A keyword with an optional suffix, as in "treningsdata" or "testset", that no other letter adjoins.
_KEYWORD_PATTERN = r"(?<![^\W\d_])({})(s?(data|sett?))?(?![^\W\d_])"
_SPLIT_PATTERNS = {split: _KEYWORD_PATTERN.format(keywords) for split, keywords in _SPLIT_KEYWORDS.items()}
_SHARD_SUFFIX = r"([-_.](part|shard)?[-_]?(0\d*|\d{1,3})|-\d+-of-\d+(-[0-9a-f]+)?|(?<=[a-z])\d{1,2})$"
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class DatasetSplits:
    splits: dict[str, list[DataFile]]
    """The files of `train`, `validation` and `test`. All are in `train` if no file name indicates a split."""
    test_ratio: float = 0.0
    """The fraction of the rows of `train`, taken from its end, that is a test set."""


def find_splits(key: str, location: str, file_name: str | None = None) -> DatasetSplits:
    """Return the files at `location` by split. `key` is the recipe key that error messages name.

    A single file is training data, whatever its name. Among several files, `file_name` selects one. Otherwise names
    such as `test.csv` determine the split.
    """
    files, root = find_data_files(key, location, file_name)
    is_from_hub = root != location
    is_legacy = input_version.get_rules().uses_legacy_readers
    if not is_legacy and (alpaca_files := _find_alpaca_files(files)):
        return DatasetSplits({"train": alpaca_files}, ALPACA_TEST_RATIO)
    splits = _group_by_split(files, is_legacy)
    unassigned_files = splits.pop("", [])
    if unassigned_files and "train" in splits and not is_from_hub:
        raise UserError(
            f"{key}: {splits['train'][0].name} is named as training data, and {unassigned_files[0].name} is named for "
            "no split. Put train, val or test in its name, or exclude it with a glob."
        )
    if unassigned_files:
        splits = {"train": unassigned_files} | splits  # A hub dataset's own `train` files take precedence.
    train_directories = {Path(file.location).parent for file in splits.get("train", [])}
    if is_from_hub and len(train_directories) > 1:
        names = ", ".join(sorted(str(directory.relative_to(root)) for directory in train_directories))
        raise UserError(
            f"{key}: {location} has several subsets ({names}). Choose one: {key}=hf://datasets/{location}/SUBSET"
        )
    is_alpaca = ALPACA_ID in location.casefold() or (is_legacy and legacy_readers.is_alpaca_copy(files))
    return DatasetSplits(splits, ALPACA_TEST_RATIO if is_alpaca else 0.0)


def find_data_files(key: str, location: str, file_name: str | None = None) -> tuple[list[DataFile], str]:
    """Return the data files at `location` and their root: `location` itself, or a hub dataset's cache directory."""
    is_from_hub = is_hub_dataset(location)
    root = _download_dataset(key, location) if is_from_hub else location
    files, _ = remote_files.find_files(root, _is_data_file)
    if not files:
        raise UserError(
            f"{key}: {location} matches no file to read. Expected CSV, TSV, JSON, JSON Lines, Parquet or Excel."
        )
    if file_name and (is_from_hub or len(files) > 1):
        files = [file for file in files if file.name.name == file_name]
        if not files:
            raise UserError(f"{key}: {location} has no file {file_name}. Set {key}= to one file.")
    if is_from_hub:  # A repository may contain the same rows in two formats.
        file_formats = [readers.detect_format(file) for file in files]
        preferred_format = "parquet" if "parquet" in file_formats else file_formats[0]
        files = [file for file in files if readers.detect_format(file) == preferred_format]
    return files, root


def is_hub_dataset(location: str) -> bool:
    return is_hub_id(location, require_namespace=True) and readers.detect_format(DataFile(location, 0, "")) is None


def is_named_train(file: DataFile) -> bool:
    return re.search(_SPLIT_PATTERNS["train"], file.name.name.casefold()) is not None


def compute_test_start(test_ratio: float, row_count: int) -> int:
    """Return the index of the first test row. Every stage must use this, or test rows could be trained on."""
    return row_count - int(test_ratio * row_count + 0.5)


def format_roles(roles: dict[str, list[DataFile]]) -> list[str]:
    """Return one line for each role that has files, listing their names."""
    lines = []
    for role, files in roles.items():
        names = [file.name.name for file in files[:_MAX_LISTED_FILES]]
        if len(files) > _MAX_LISTED_FILES:
            names.append(f"and {len(files) - _MAX_LISTED_FILES:,} more")
        if names:
            lines.append(f"{role}: {', '.join(names)}")
    return lines


def _find_alpaca_files(files: list[DataFile]) -> list[DataFile]:
    """Return NO-Alpaca's files in one format, if `files` are a copy of its repository or of a file in it."""
    shards = list(filter(_is_alpaca_shard, files))
    json_files = [file for file in files if _get_stem(file) in ALPACA_FILE_STEMS]
    is_repository = shards and all(readers.detect_format(file) == "json" for file in files if file not in shards)
    if is_repository and _group_by_split(files).keys() <= {"train", ""}:
        return shards
    return json_files[:1] if json_files == files else []


def _is_alpaca_shard(file: DataFile) -> bool:
    if not re.fullmatch(r"train-.*\.parquet", file.name.name):
        return False
    directory = Path(file.location).parent
    if re.search(r"\b(norwegian|no)[-_]?alpaca(/snapshots/\w+)?(/data)?$", str(directory).casefold()):
        return True
    return any((directory.parent / f"{stem}.json").is_file() for stem in ALPACA_FILE_STEMS)


def _get_stem(file: DataFile) -> str:
    """Return the case-folded file name without its format and compression suffixes."""
    return readers.strip_compression_suffix(file.name).stem.casefold()


def _is_data_file(file: DataFile) -> bool:
    is_metadata = file.name.name.startswith(("dataset_info", "~$"))  # "~$" starts the name of Excel's lock file.
    return readers.detect_format(file) not in (None, "text") and not is_metadata


def _download_dataset(key: str, hub_id: str) -> str:
    """Download a dataset to the hub cache, where nodes with no network can find it, and return its directory."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.csv*", "*.tsv*", "*.json*", "*.parquet", "*.xlsx"]
        return snapshot_download(hub_id, repo_type="dataset", allow_patterns=patterns)
    except Exception as error:  # huggingface_hub and its HTTP client share no exception base class.
        raise build_load_error(key, hub_id, error) from None


def _group_by_split(files: list[DataFile], is_legacy: bool = False) -> dict[str, list[DataFile]]:
    """Group `files` by the split that their paths name below their common directory. The key "" means no split."""
    paths = [PurePosixPath(file.location).parts for file in files]
    common_depth = next((depth for depth, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), None)
    if common_depth is None:
        return {"train": files}
    if is_legacy:
        file_splits = [legacy_readers.classify_path("/".join(path[common_depth:]), _SPLIT_PATTERNS) for path in paths]
    else:
        relative_paths = [
            [*map(str.casefold, path[common_depth:-1]), _get_stem(file)]
            for file, path in zip(files, paths, strict=True)
        ]
        file_splits = _classify_paths(relative_paths)
    splits: dict[str, list[DataFile]] = {}
    for file, split in zip(files, file_splits, strict=True):
        splits.setdefault(split, []).append(file)
    return splits


def _classify_paths(relative_paths: list[list[str]]) -> list[str]:
    """Return the split of each file, or "", given its directory names and its stem.

    A split keyword may be a topic, as in `test-av-elbiler`. It names a split if it ends a name, if another name differs
    from it in that keyword alone, or if any file is named as training data.
    """
    candidates = []
    splits_by_remainder: dict[str, set[str]] = defaultdict(set)
    for components in relative_paths:
        name = "/".join(re.sub(_SHARD_SUFFIX, "", component) for component in components)
        matches = {split: re.search(pattern, name) for split, pattern in _SPLIT_PATTERNS.items()}
        split, match = next(((split, match) for split, match in matches.items() if match), ("", None))
        remainder = re.sub(r"[\W_]", "", name[: match.start()] + name[match.end() :] if match else name)
        splits_by_remainder[remainder].add(split)
        is_certain = match and (
            match[1] == "train" or re.match(r"([-_ ](data|sett?|split))?(/|$)", name[match.end() :])
        )
        candidates.append((split, remainder, is_certain))
    splits = [
        split if is_certain or len(splits_by_remainder[remainder]) > 1 else ""
        for split, remainder, is_certain in candidates
    ]
    return [split for split, _, _ in candidates] if "train" in splits else splits
