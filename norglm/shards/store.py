"""Reads and writes shards. `NAME.tokens` has raw little-endian token ids, and `NAME.offsets` the document offsets."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import Manifest, Shard, TokenizerInfo

ShardWriter = Callable[[NDArray[np.uint32], NDArray[np.int64]], None]
"""Appends documents, given their concatenated token ids and their lengths."""

_SUFFIXES = ("tokens", "offsets", "rows")
_ROW_DTYPE = np.dtype("<u4")
_MAX_OPEN_SHARDS = 256  # Each memory map holds a file descriptor, and the default limit is 1,024.


def get_token_dtype(vocab_size: int) -> Literal["<u2", "<u4"]:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def _get_shard_path(corpus_directory: Path, shard: Shard, suffix: str) -> Path:
    return corpus_directory / "shards" / shard.split / shard.source / shard.lang / f"{shard.name}.{suffix}"


@contextmanager
def open_shard_writer(corpus_directory: Path, shard: Shard, vocab_size: int) -> Iterator[ShardWriter]:
    """Write the files of `shard` atomically, and update its counts and fingerprint in place."""
    hasher = xxhash.xxh3_128()
    with (
        files.write_atomically(_get_shard_path(corpus_directory, shard, "tokens")) as tokens_path,
        files.write_atomically(_get_shard_path(corpus_directory, shard, "offsets")) as offsets_path,
        tokens_path.open("wb") as tokens_file,
        offsets_path.open("wb") as offsets_file,
    ):

        def append_documents(token_ids: NDArray[np.uint32], lengths: NDArray[np.int64]) -> None:
            token_bytes = token_ids.astype(get_token_dtype(vocab_size)).tobytes()
            tokens_file.write(token_bytes)
            hasher.update(token_bytes)
            offsets_file.write((shard.tokens + np.cumsum(lengths)).astype("<u8").tobytes())
            shard.documents += len(lengths)
            shard.tokens += len(token_ids)

        offsets_file.write(bytes(8))  # The first document starts at offset 0.
        yield append_documents
        shard.fingerprint = hasher.hexdigest()


def write_document_rows(corpus_directory: Path, shard: Shard, row_indices: NDArray[np.integer]) -> None:
    """Write `NAME.rows`: the row in the shard's Parquet file in `documents/` of each of its documents."""
    with files.write_atomically(_get_shard_path(corpus_directory, shard, "rows")) as path:
        path.write_bytes(row_indices.astype(_ROW_DTYPE).tobytes())


def map_document_rows(corpus_directory: Path, shard: Shard) -> NDArray[np.uint32] | None:
    """Return the content of `NAME.rows`, or None if it has the wrong size or is missing, as in release 0.1.0."""
    path = _get_shard_path(corpus_directory, shard, "rows")
    is_complete = path.is_file() and path.stat().st_size == shard.documents * _ROW_DTYPE.itemsize
    return np.memmap(path, _ROW_DTYPE, "r") if is_complete else None


def compute_corpus_fingerprint(tokenizer: TokenizerInfo, shards: Sequence[Shard]) -> str:
    fingerprints = [tokenizer.fingerprint, *(f"{shard.split}:{shard.fingerprint}" for shard in shards)]
    return xxhash.xxh3_128_hexdigest(" ".join(fingerprints).encode())


def is_shard_complete(corpus_directory: Path, shard: Shard, vocab_size: int) -> bool:
    return _find_incomplete_file(corpus_directory, shard, vocab_size, needs_offsets=True) is None


def _find_incomplete_file(corpus_directory: Path, shard: Shard, vocab_size: int, needs_offsets: bool) -> Path | None:
    expected_sizes = {"tokens": shard.tokens * np.dtype(get_token_dtype(vocab_size)).itemsize}
    if needs_offsets:
        expected_sizes["offsets"] = 8 * (shard.documents + 1)
    for suffix, expected_size in expected_sizes.items():
        path = _get_shard_path(corpus_directory, shard, suffix)
        if not path.is_file() or path.stat().st_size != expected_size:
            return path
    return None


def find_corruption(corpus_directory: Path, manifest: Manifest, needs_offsets: bool = True) -> str | None:
    """Describe a modified tokenizer or a missing or truncated shard. Return None if the files match `manifest`."""
    tokenizer_path = corpus_directory / "tokenizer" / "tokenizer.json"
    if not tokenizer_path.is_file() or files.hash_file(tokenizer_path) != manifest.tokenizer.fingerprint:
        return f"{tokenizer_path} is not the tokenizer that made the shards."
    if not tokenizer_path.with_name("tokenizer_config.json").is_file():
        return f"{tokenizer_path.parent} lacks tokenizer_config.json."
    for shard in manifest.shards:
        if path := _find_incomplete_file(corpus_directory, shard, manifest.tokenizer.vocab_size, needs_offsets):
            return f"{path} is missing or has the wrong size."
    return None


def remove_stale_shards(corpus_directory: Path, shards: Sequence[Shard]) -> None:
    """Delete every shard that is not in `shards`, and then the empty shard and document directories."""
    current_paths = {_get_shard_path(corpus_directory, shard, suffix) for shard in shards for suffix in _SUFFIXES}
    for suffix in _SUFFIXES:
        for path in set(corpus_directory.glob(f"shards/*/*/*/*.{suffix}")) - current_paths:
            path.unlink()
    for pattern in ("shards/*/*/*/", "shards/*/*/", "documents/*/"):
        for directory in list(corpus_directory.glob(pattern)):
            if not any(directory.iterdir()):
                directory.rmdir()


@functools.lru_cache(_MAX_OPEN_SHARDS)
def _map_shard(path: Path, dtype: str, fingerprint: str) -> NDArray[Any]:
    """Memory-map `path`. `fingerprint` is part of the cache key, so that a rewritten shard is mapped again."""
    return np.asarray(np.memmap(path, dtype, "r"))  # Slicing the subclass is several times slower.


class TokenSpan(NamedTuple):
    """The tokens from `start` to `stop` in one shard of a `TokenStream`."""

    shard_index: int
    start: int
    stop: int


class TokenStream:
    """The concatenated token ids of a list of shards."""

    def __init__(self, corpus_directory: Path, shards: Sequence[Shard], dtype: str) -> None:
        self._dtype = dtype
        self.shards = [shard for shard in shards if shard.tokens]
        self._paths = [_get_shard_path(corpus_directory, shard, "tokens") for shard in self.shards]
        self.shard_offsets = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
        """The position of each non-empty shard, followed by the length of the stream."""

    def __len__(self) -> int:
        return self.shard_offsets[-1]

    def map_tokens(self, shard_index: int) -> NDArray[np.integer]:
        return _map_shard(self._paths[shard_index], self._dtype, self.shards[shard_index].fingerprint)

    def map_document_offsets(self, shard_index: int) -> NDArray[np.int64]:
        """Return the position of each document in a shard, followed by the length of the shard."""
        shard = self.shards[shard_index]
        offsets = _map_shard(self._paths[shard_index].with_suffix(".offsets"), "<i8", shard.fingerprint)
        if offsets[0] != 0 or offsets[-1] != shard.tokens:
            raise UserError(self.describe_corrupt_offsets(shard_index))
        return offsets

    def describe_corrupt_offsets(self, shard_index: int) -> str:
        return (
            f"{self._paths[shard_index].with_suffix('.offsets')} is corrupt: its offsets should increase from 0 to "
            f"{self.shards[shard_index].tokens:,}. Delete it, and repeat the `norglm prepare` that made it."
        )

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        """Return `length` token ids from position `start`, or fewer at the end of the stream."""
        return self.read_spans(self.locate_spans(start, length))

    def locate_spans(self, start: int, length: int) -> list[TokenSpan]:
        """Return the spans of the tokens that `read` returns."""
        stop = min(start + length, len(self))
        spans = []
        while start < stop:
            index = bisect.bisect_right(self.shard_offsets, start) - 1
            shard_start = self.shard_offsets[index]
            span_stop = min(stop, self.shard_offsets[index + 1])
            spans.append(TokenSpan(index, start - shard_start, span_stop - shard_start))
            start = span_stop
        return spans

    def read_spans(self, spans: Iterable[TokenSpan]) -> NDArray[np.int64]:
        chunks = [self.map_tokens(span.shard_index)[span.start : span.stop] for span in spans]
        return np.concatenate(chunks, dtype=np.int64)
