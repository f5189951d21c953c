"""MinHash over word 5-grams, in 14 bands of 8 hashes, as in FineWeb.

Two texts with Jaccard similarity s share a band with probability 1 - (1 - s^8)^14: 5% at 0.5, 56% at 0.7, 92% at 0.8
and over 99.9% at 0.9.
"""

import numpy as np
import xxhash
from numba import njit
from numpy.typing import NDArray

from norglm.corpus.text.word_tokenizer import WordBatch, extend_hash, hash_span

SHINGLE_SIZE = 5
BAND_COUNT = 14
BAND_SIZE = 8


def _generate_coefficients(seed: int) -> NDArray[np.uint32]:
    # The streams of numpy's generators may change between releases, so a fixed hash is used instead.
    indices = range(BAND_COUNT * BAND_SIZE)
    return np.array([xxhash.xxh32_intdigest(bytes([index]), seed) | 1 for index in indices], np.uint32)


_MULTIPLIERS = _generate_coefficients(seed=1)
_INCREMENTS = _generate_coefficients(seed=2)


def compute_band_hashes(words: WordBatch, exact_hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return an array of shape (BAND_COUNT, texts).

    A text without words gets its entry of `exact_hashes` in every band, so it matches only identical texts.
    """
    return _compute_band_hashes(words, exact_hashes, _MULTIPLIERS, _INCREMENTS)


@njit(cache=True)
def _compute_band_hashes(
    words: WordBatch, exact_hashes: NDArray[np.uint64], multipliers: NDArray[np.uint32], increments: NDArray[np.uint32]
) -> NDArray[np.uint64]:
    band_hashes = np.empty((BAND_COUNT, len(exact_hashes)), np.uint64)
    signature = np.empty(len(multipliers), np.uint32)
    for text_index in range(len(exact_hashes)):
        text_start = words.offsets[text_index]
        text_stop = words.offsets[text_index + 1]
        signature[:] = 0xFFFFFFFF
        for start in range(text_start, max(text_stop - SHINGLE_SIZE, text_start) + 1):
            shingle_hash = hash_span(words.hashes, start, min(start + SHINGLE_SIZE, text_stop))
            # With 32 bits, one SIMD instruction computes eight permutations. `low_bits` separates shingles whose
            # `high_bits` collide.
            high_bits = np.uint32(shingle_hash >> np.uint64(32))
            low_bits = np.uint32(shingle_hash)
            for index in range(len(signature)):
                permuted_hash = np.uint32(multipliers[index] * high_bits + (increments[index] ^ low_bits))
                signature[index] = min(signature[index], permuted_hash)
        for band in range(BAND_COUNT):
            band_hash = np.uint64(band + 1)
            for index in range(band * BAND_SIZE, (band + 1) * BAND_SIZE):
                band_hash = extend_hash(extend_hash(band_hash, np.uint64(0)), np.uint64(signature[index]))
            band_hashes[band, text_index] = band_hash if text_stop > text_start else exact_hashes[text_index]
    return band_hashes
