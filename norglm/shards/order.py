"""The order of samples, as a pure function of the seed and the sample index.

Any step can be located in constant time, and neither the world size nor a restart changes the order. Checkpoints
depend on this, so the permutation uses a fixed hash and not numpy's generators, whose streams may change.
"""

import struct

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.shards.store import TokenStream

PADDING_ID = -1
_FEISTEL_ROUNDS = 6


def permute_index(index: int, size: int, seed: int, epoch: int) -> int:
    """Return element `index` of a permutation of `range(size)`, computed by a Feistel network with cycle walking."""
    half_bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & mask
        for round_index in range(_FEISTEL_ROUNDS):
            round_hash = xxhash.xxh3_64_intdigest(struct.pack("<3Q", epoch, round_index, right), seed)
            next_right = left ^ (round_hash & mask)
            left = right
            right = next_right
        index = (left << half_bits) | right
        if index < size:
            return index


def compute_permutation(size: int, seed: int) -> NDArray[np.int64]:
    """Return a permutation of `range(size)`. The sort keys are SplitMix64's, which are distinct, so no tie arises."""
    keys = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> 31))


def read_validation_sequences(stream: TokenStream, sequence_length: int, max_sequences: int) -> NDArray[np.int64]:
    """Return up to `max_sequences` sequences of `sequence_length + 1` token ids, padded with `PADDING_ID`.

    The sequences are evenly spaced over `stream`, so that they cover all sources.
    """
    available_count = -(-(len(stream) - 1) // sequence_length)
    sequences = np.full((min(max_sequences, available_count), sequence_length + 1), PADDING_ID)
    for index, sequence in enumerate(sequences):
        token_ids = stream.read(index * available_count // len(sequences) * sequence_length, sequence_length + 1)
        sequence[: len(token_ids)] = token_ids
    return sequences
