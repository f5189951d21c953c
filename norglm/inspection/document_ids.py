"""Finds the ids of a shard's documents in the corpus's `documents/`, without reading their text.

One Parquet file has the documents of all splits and languages of an input partition, in the order of its shards. A
shard's `NAME.rows` has their row indices. Without that file, the entire `draw` column is scanned: the validation
documents of a language are those with the lowest values, and the manifest has their count.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from norglm.io.schemas import Manifest, Shard
from norglm.shards.store import map_document_rows

_THREAD_COUNT = 8  # Arrow releases the GIL, and a parallel file system has a high latency for each file.


class DocumentKey(NamedTuple):
    source: str
    shard_name: str
    language: str
    document_index: int
    """The index of the document in its training shard."""


def find_document_ids(
    corpus_directory: Path, manifest: Manifest, keys: Collection[DocumentKey]
) -> dict[DocumentKey, str]:
    """Return the id of each of `keys`, except those whose file is missing, corrupt or of another corpus."""
    keys_by_file: dict[tuple[str, str], list[DocumentKey]] = defaultdict(list)
    for key in keys:
        keys_by_file[key.source, key.shard_name].append(key)
    shards_by_file: dict[tuple[str, str], list[Shard]] = defaultdict(list)
    for shard in manifest.shards:
        shards_by_file[shard.source, shard.name].append(shard)

    def read_file_ids(file_key: tuple[str, str]) -> dict[DocumentKey, str]:
        source, name = file_key
        shards = shards_by_file[file_key]
        file_keys = keys_by_file[file_key]
        path = corpus_directory / "documents" / source / f"{name}.parquet"
        try:
            # pyarrow would parse a path that contains a colon as a URI.
            with (
                pa.OSFile(str(path)) as stream,
                pq.ParquetFile(
                    stream, read_dictionary=["lang"], pre_buffer=False, page_checksum_verification=True
                ) as file,
            ):
                if file.metadata.num_rows != sum(shard.documents for shard in shards):
                    return {}
                row_indices = _read_stored_rows(corpus_directory, shards, file_keys)
                return _read_ids(file, row_indices or _find_rows(file, shards, file_keys))
        except (OSError, pa.ArrowInvalid):
            return {}

    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return {key: value for ids in executor.map(read_file_ids, keys_by_file) for key, value in ids.items()}


def _read_stored_rows(
    corpus_directory: Path, shards: Sequence[Shard], keys: Sequence[DocumentKey]
) -> dict[DocumentKey, int] | None:
    """Return the row index of each of `keys`, or None if one of their shards has no `NAME.rows`."""
    row_indices: dict[DocumentKey, int] = {}
    for shard in (shard for shard in shards if shard.split == "train"):
        if shard_keys := [key for key in keys if key.language == shard.lang]:
            if (rows := map_document_rows(corpus_directory, shard)) is None:
                return None
            row_indices |= {key: int(rows[key.document_index]) for key in shard_keys}
    return row_indices


def _read_ids(file: pq.ParquetFile, row_indices: dict[DocumentKey, int]) -> dict[DocumentKey, str]:
    metadata = file.metadata
    group_offsets = np.cumsum([0, *(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))])
    id_columns = {}
    ids = {}
    for key, row_index in row_indices.items():
        group_index = int(group_offsets.searchsorted(row_index, "right")) - 1
        if group_index not in id_columns:
            id_columns[group_index] = file.read_row_group(group_index, ["id"], use_threads=False)["id"]
        ids[key] = id_columns[group_index][int(row_index - group_offsets[group_index])].as_py()
    return ids


def _find_rows(file: pq.ParquetFile, shards: Sequence[Shard], keys: Sequence[DocumentKey]) -> dict[DocumentKey, int]:
    """Return the row index of each of `keys`, unless its language has other document counts than `shards`."""
    counts = {(shard.split, shard.lang): shard.documents for shard in shards}
    is_multilingual = len({shard.lang for shard in shards}) > 1
    table = file.read(["draw", "lang"] if is_multilingual else ["draw"], use_threads=False)
    all_draws = np.from_dlpack(table["draw"].combine_chunks())  # `to_numpy` would import pandas.
    row_indices = {}
    for language in {key.language for key in keys}:
        rows = _find_language_rows(table["lang"], language) if is_multilingual else range(len(all_draws))
        draws = all_draws[rows] if is_multilingual else all_draws
        validation_count = counts.get(("validation", language), 0)
        if len(draws) != counts["train", language] + validation_count:
            continue
        # The number of training documents that precede each validation document.
        preceding_counts = _find_lowest_draws(draws, validation_count) - np.arange(validation_count)
        for key in (key for key in keys if key.language == language):
            index = key.document_index + int(preceding_counts.searchsorted(key.document_index, "right"))
            row_indices[key] = int(rows[index])
    return row_indices


def _find_lowest_draws(draws: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return the ascending indices of the `count` lowest draws. They are uniform, so few need to be sorted."""
    threshold = 2 * (count + 1) / len(draws)
    while len(candidates := np.flatnonzero(draws <= threshold)) < count:
        threshold *= 2
    return np.sort(candidates[np.argsort(draws[candidates])[:count]])


def _find_language_rows(column: pa.ChunkedArray, language: str) -> NDArray[np.intp]:
    array = column.combine_chunks()
    names = array.dictionary.to_pylist()
    return np.flatnonzero(np.from_dlpack(array.indices) == (names.index(language) if language in names else -1))
