"""An index of word n-grams, which finds the texts that overlap with a benchmark."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from norglm.corpus.text.word_tokenizer import WordBatch, hash_span

MIN_WORDS = 8
"""A benchmark text that is shorter than `n` is indexed as a single n-gram if it has at least this many words."""

_ROLLING_HASH_BASE = np.uint64(0xD6E8FEB86659FD93)


class NgramIndex(NamedTuple):
    ngram_hashes: NDArray[np.uint64]
    """In ascending order."""
    file_indices: NDArray[np.uint16]
    """The index of the benchmark file that contains each n-gram."""
    prefix_filter: NDArray[np.uint64]
    """A blocked Bloom filter of the n-grams' first `MIN_WORDS` words, which avoids nearly all binary searches."""


@njit(cache=True)
def _compute_rolling_hashes(word_hashes: NDArray[np.uint64], window_size: int) -> NDArray[np.uint64]:
    """Return the hash of the `window_size` words that start at each position."""
    window_hashes = np.zeros_like(word_hashes)
    rolling_hash = np.uint64(0)
    highest_power = np.uint64(1)
    for _ in range(window_size):
        highest_power *= _ROLLING_HASH_BASE
    for position in range(len(word_hashes)):
        rolling_hash = rolling_hash * _ROLLING_HASH_BASE + word_hashes[position]
        if position >= window_size:
            rolling_hash -= highest_power * word_hashes[position - window_size]
        if position >= window_size - 1:
            window_hashes[position - window_size + 1] = rolling_hash
    return window_hashes


@njit(cache=True)
def hash_ngrams(words: WordBatch, n: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Return the hash of each n-gram of `words`, and the hash of its prefix."""
    word_hashes, offsets = words
    prefix_length = min(n, MIN_WORDS)
    ngram_hashes = np.empty_like(word_hashes)
    starts = np.empty(len(word_hashes), np.int64)
    count = 0
    for text_index in range(len(offsets) - 1):
        length = max(min(n, offsets[text_index + 1] - offsets[text_index]), prefix_length)
        for start in range(offsets[text_index], offsets[text_index + 1] - length + 1):
            ngram_hashes[count] = hash_span(word_hashes, start, start + length)
            starts[count] = start
            count += 1
    return ngram_hashes[:count], _compute_rolling_hashes(word_hashes, prefix_length)[starts[:count]]


def build_index(
    ngram_hashes: NDArray[np.uint64], prefix_hashes: NDArray[np.uint64], file_indices: NDArray[np.uint16]
) -> NgramIndex:
    # Each prefix sets two bits of one 64-bit block, for a false positive rate of about 1 in 500.
    block_count = max(1 << len(prefix_hashes).bit_length() >> 1, 1)
    prefix_filter = np.zeros(block_count, np.uint64)
    _add_to_filter(prefix_filter, prefix_hashes)
    order = np.argsort(ngram_hashes, kind="stable")
    return NgramIndex(ngram_hashes[order], file_indices[order], prefix_filter)


@njit(cache=True)
def _locate_filter_bits(prefix_hash: np.uint64, block_count: int) -> tuple[np.uint64, np.uint64]:
    """Return the block index and the bit mask of `prefix_hash` in the Bloom filter."""
    first_bit = np.uint64(1) << (prefix_hash >> np.uint64(58))
    second_bit = np.uint64(1) << (prefix_hash >> np.uint64(52) & np.uint64(63))
    return prefix_hash >> np.uint64(20) & np.uint64(block_count - 1), first_bit | second_bit


@njit(cache=True)
def _add_to_filter(prefix_filter: NDArray[np.uint64], prefix_hashes: NDArray[np.uint64]) -> None:
    for prefix_hash in prefix_hashes:
        block_index, bit_mask = _locate_filter_bits(prefix_hash, len(prefix_filter))
        prefix_filter[block_index] |= bit_mask


@njit(cache=True)
def find_overlaps(words: WordBatch, index: NgramIndex, n: int) -> NDArray[np.int64]:
    """Return, for each text, the index of a benchmark file that it overlaps with, or -1."""
    word_hashes, offsets = words
    ngram_hashes, file_indices, prefix_filter = index
    prefix_length = min(n, MIN_WORDS)
    overlaps = np.full(len(offsets) - 1, -1)
    prefix_hashes = _compute_rolling_hashes(word_hashes, prefix_length)
    for text_index in range(len(overlaps)):
        for start in range(offsets[text_index], offsets[text_index + 1] - prefix_length + 1):
            block_index, bit_mask = _locate_filter_bits(prefix_hashes[start], len(prefix_filter))
            if prefix_filter[block_index] & bit_mask != bit_mask:
                continue
            for stop in range(start + prefix_length, min(start + n, offsets[text_index + 1]) + 1):
                ngram_hash = hash_span(word_hashes, start, stop)
                position = np.searchsorted(ngram_hashes, ngram_hash)
                if position < len(ngram_hashes) and ngram_hashes[position] == ngram_hash:
                    overlaps[text_index] = file_indices[position]
            if overlaps[text_index] >= 0:
                break
    return overlaps
