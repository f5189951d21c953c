"""An endless token stream whose documents have a new order in every epoch, with random access.

An epoch permutes the shards, and the documents within each block of consecutive documents in a shard. A block keeps its
range of positions in the shard, so a binary search in the stored offsets finds it, and no index has to be built.
Checkpoints depend on this order.
"""

import bisect
import functools
import struct
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.errors import UserError
from norglm.shards.order import compute_permutation, permute_index
from norglm.shards.store import TokenSpan, TokenStream

_DOCUMENTS_PER_BLOCK = 1024
_MAX_CACHED_BLOCKS = 256  # 16 KiB each.
_MAX_CACHED_SHARD_ORDERS = 2  # The last sequence of an epoch ends in the next epoch.


class _Reordering(NamedTuple):
    """Consecutive items, either shards or documents, in shuffled order."""

    indices: NDArray[np.int64]
    """The stored index of each item."""
    offsets: NDArray[np.int64]
    """The position of each item after shuffling, followed by the end of the last."""

    def locate_position(self, position: int) -> tuple[int, int]:
        """Return the stored index of the item at the shuffled `position`, and the position within that item."""
        index = int(self.offsets.searchsorted(position, "right")) - 1
        return int(self.indices[index]), position - int(self.offsets[index])


class DocumentShuffler:
    """Splits the concatenated epochs of `stream` into sequences, so that no token is lost at the end of an epoch."""

    def __init__(self, stream: TokenStream, sequence_length: int) -> None:
        self._stream = stream
        self._sequence_length = sequence_length
        self._shuffle_shards = functools.lru_cache(_MAX_CACHED_SHARD_ORDERS)(self._compute_shard_order)

    def locate_sequence(self, sample_index: int, seed: int) -> list[TokenSpan]:
        """Return the spans of `sequence_length + 1` tokens. The sequences that start in one epoch are shuffled."""
        epoch = sample_index * self._sequence_length // len(self._stream)
        first_index = self._count_sequences_before(epoch)
        sequence_count = self._count_sequences_before(epoch + 1) - first_index
        sequence_index = first_index + permute_index(sample_index - first_index, sequence_count, seed, epoch)
        start = sequence_index * self._sequence_length
        stop = start + self._sequence_length + 1
        spans = []
        while start < stop:
            span = self._locate_document_remainder(start, seed)
            length = min(span.stop - span.start, stop - start)
            spans.append(span._replace(stop=span.start + length))
            start += length
        return spans

    def _count_sequences_before(self, epoch: int) -> int:
        return -(-epoch * len(self._stream) // self._sequence_length)

    def _compute_shard_order(self, seed: int, epoch: int) -> _Reordering:
        return _shuffle_items(np.array(self._stream.shard_offsets), 0, _derive_seed(seed, epoch))

    def _locate_document_remainder(self, position: int, seed: int) -> TokenSpan:
        epoch, epoch_position = divmod(position, len(self._stream))
        shard_index, shard_position = self._shuffle_shards(seed, epoch).locate_position(epoch_position)
        offsets = self._stream.map_document_offsets(shard_index)
        block_index = bisect.bisect_right(offsets[:-1:_DOCUMENTS_PER_BLOCK], shard_position) - 1
        block_seed = _derive_seed(seed, epoch, shard_index, block_index)
        block = _shuffle_block(self._stream, shard_index, block_index, block_seed)
        document_index, document_position = block.locate_position(shard_position)
        start = int(offsets[document_index]) + document_position
        return TokenSpan(shard_index, start, int(offsets[document_index + 1]))


@functools.lru_cache(_MAX_CACHED_BLOCKS)
def _shuffle_block(stream: TokenStream, shard_index: int, block_index: int, seed: int) -> _Reordering:
    first_index = block_index * _DOCUMENTS_PER_BLOCK
    offsets = stream.map_document_offsets(shard_index)[first_index : first_index + _DOCUMENTS_PER_BLOCK + 1]
    if (np.diff(offsets) <= 0).any() or offsets[-1] > len(stream.map_tokens(shard_index)):
        raise UserError(stream.describe_corrupt_offsets(shard_index))
    return _shuffle_items(offsets, first_index, seed)


def _shuffle_items(offsets: NDArray[np.int64], first_index: int, seed: int) -> _Reordering:
    """Shuffle the items that `offsets` delimit. `first_index` is the stored index of the first."""
    permutation = compute_permutation(len(offsets) - 1, seed)
    shuffled_offsets = np.concatenate([offsets[:1], np.diff(offsets)[permutation]]).cumsum()
    return _Reordering(first_index + permutation, shuffled_offsets)


def _derive_seed(seed: int, *indices: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(indices)}Q", *indices), seed)
