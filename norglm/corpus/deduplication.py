"""Finds duplicates across the whole corpus in bounded memory.

Documents are indexed from the most preferred source to the least preferred. A document that shares a hash with an
earlier one is a duplicate of it. Thus no two kept documents share a hash, and matches are not merged transitively.
"""

import bisect
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from norglm.corpus.parquet import open_parquet_reader, read_row_groups
from norglm.corpus.text.minhash import BAND_COUNT
from norglm.corpus.workspace import StepRecord, Workspace
from norglm.io import files

EXACT_HASH_COLUMN = "exact"
HASH_COLUMNS = (EXACT_HASH_COLUMN, *(f"band_{band}" for band in range(BAND_COUNT)))

_PAIR_BYTES = 16
_MAX_PAIRS_IN_MEMORY = 8_000_000  # 128 MB. Sorting takes about three times as much.
_MAX_BUCKETS = 500  # Each bucket is an open file.

Pairs = NDArray[np.uint64]
"""An array of shape (n, 2)."""


class DocumentOrder(StepRecord):
    """Assigns each candidate document an index that is unique in the corpus."""

    parts: list[str]
    """The partition names, in order of preference."""
    starts: list[int]
    """The index of each partition's first document, followed by the total count."""


@dataclass(frozen=True)
class DuplicateIndex:
    """For each hash column, a file of (duplicate, original) document indices, sorted by duplicate."""

    workspace: Workspace
    key: str
    columns: tuple[str, ...]

    @property
    def directory(self) -> Path:
        return self.workspace.steps_directory / "duplicates" / self.key

    @property
    def order_path(self) -> Path:
        return self.directory / "order.json"

    @cached_property
    def _order(self) -> DocumentOrder:
        return DocumentOrder.read(self.order_path)

    def get_pairs_path(self, column: str) -> Path:
        return self.directory / f"{column}.pairs"

    def write_pairs(self, column: str) -> None:
        """Find the documents whose hash in `column` equals that of an earlier document, and store the pairs."""
        document_count = self._order.starts[-1]
        with files.write_atomically(self.get_pairs_path(column)) as temporary_path, temporary_path.open("wb") as file:
            pairs = _find_duplicate_pairs(self._read_hashes(column), document_count, self.directory)
            for block in _sort_externally(pairs, document_count, document_count, self.directory):
                file.write(block.tobytes())

    def _read_hashes(self, column: str) -> Iterator[Pairs]:
        """Yield blocks of (hash, document index)."""
        for partition_name, start in zip(self._order.parts, self._order.starts, strict=False):
            for batch in read_row_groups(self.workspace.get_candidates_path(partition_name), [column]):
                document_indices = np.arange(start, start + len(batch), dtype=np.uint64)
                yield np.column_stack([batch[column].to_numpy(), document_indices])
                start += len(batch)

    def find_originals(self, partition_name: str) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return, for each document of a partition, its original's index or -1, and whether the match is exact."""
        partition_index = self._order.parts.index(partition_name)
        start, stop = self._order.starts[partition_index : partition_index + 2]
        originals = np.full(stop - start, -1)
        is_exact = np.zeros(stop - start, bool)
        for column in reversed(self.columns):  # Exact matches are written last, so they take precedence.
            path = self.get_pairs_path(column)
            if path.stat().st_size:
                pairs = np.memmap(path, np.int64, "r").reshape(-1, 2)
                # np.searchsorted would first copy the whole column.
                pairs = pairs[bisect.bisect_left(pairs[:, 0], start) : bisect.bisect_left(pairs[:, 0], stop)]
                originals[pairs[:, 0] - start] = pairs[:, 1]
                is_exact[pairs[:, 0] - start] = column == EXACT_HASH_COLUMN
        return originals, is_exact

    def describe_document(self, document_index: int) -> str:
        """Return the id, input file and line of a document. The text is hashed into `SelectRecord.verdicts`."""
        partition_index = bisect.bisect_right(self._order.starts, document_index) - 1
        row_index = document_index - self._order.starts[partition_index]
        with open_parquet_reader(self.workspace.get_candidates_path(self._order.parts[partition_index])) as file:
            group_index = 0
            while row_index >= (row_count := file.metadata.row_group(group_index).num_rows):
                row_index -= row_count
                group_index += 1
            row_group = file.read_row_group(group_index, ["id", "file", "line"], use_threads=False)
        document = row_group.slice(row_index, 1).to_pylist()[0]
        return f"{document['id']} in {document['file']}, line {document['line']}"


def _find_duplicate_pairs(hash_blocks: Iterable[Pairs], document_count: int, spill_directory: Path) -> Iterator[Pairs]:
    """Turn blocks of (hash, document index), in document order, into blocks of (duplicate, original)."""
    with tempfile.TemporaryFile(dir=spill_directory) as intra_block_pairs:

        def deduplicate_blocks() -> Iterator[Pairs]:
            # Each block is deduplicated first, or a text that occurs a billion times would overflow one bucket.
            for block in hash_blocks:
                first_occurrences, duplicate_pairs = _split_first_occurrences(_sort_block(block))
                intra_block_pairs.write(duplicate_pairs.tobytes())
                yield first_occurrences

        for block in _sort_externally(deduplicate_blocks(), document_count, 2**64, spill_directory):
            yield _split_first_occurrences(block)[1]
        intra_block_pairs.seek(0)
        while chunk := intra_block_pairs.read(_PAIR_BYTES * _MAX_PAIRS_IN_MEMORY):
            yield np.frombuffer(chunk, np.uint64).reshape(-1, 2)


def _split_first_occurrences(sorted_block: Pairs) -> tuple[Pairs, Pairs]:
    """Return the first (hash, document index) of each hash, and a (duplicate, original) pair for every other row."""
    is_first = np.ones(len(sorted_block), bool)
    is_first[1:] = sorted_block[1:, 0] != sorted_block[:-1, 0]
    first_occurrences = sorted_block[is_first]
    originals = first_occurrences[np.cumsum(is_first)[~is_first] - 1, 1]
    return first_occurrences, np.column_stack([sorted_block[~is_first, 1], originals])


def _sort_block(block: Pairs) -> Pairs:
    return block[np.argsort(block[:, 0], kind="stable")]


def _sort_externally(
    blocks: Iterable[Pairs], max_pair_count: int, key_bound: int, spill_directory: Path
) -> Iterator[Pairs]:
    """Sort stably by the first column, with a bucket sort on disk. Rows with equal keys are yielded in one block.

    The keys should be roughly uniform in `range(key_bound)`, so that each bucket fits in memory.
    """
    bucket_count = min(max_pair_count // _MAX_PAIRS_IN_MEMORY + 1, _MAX_BUCKETS)
    buckets = [tempfile.TemporaryFile(dir=spill_directory) for _ in range(bucket_count)]  # noqa: SIM115
    boundaries = np.array([key_bound * index // bucket_count for index in range(1, bucket_count)], np.uint64)
    for block in blocks:
        if len(boundaries):
            block = _sort_block(block)
        for bucket, chunk in zip(buckets, np.split(block, np.searchsorted(block[:, 0], boundaries)), strict=True):
            bucket.write(chunk.tobytes())
    for bucket in buckets:
        with bucket:
            bucket.seek(0)
            block = np.frombuffer(bucket.read(), np.uint64).reshape(-1, 2)
        yield _sort_block(block)
