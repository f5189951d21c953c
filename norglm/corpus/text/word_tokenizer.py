r"""Splits texts into word and symbol tokens, which the quality rules, MinHash and decontamination share.

The tokens are the matches of `\w+(?:[-'’.]\w+)*|\.+|[^\w\s]`. Their hashes ignore letter case, but not accents or
digits.
"""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from norglm.corpus.text.arrays import Texts, get_utf8_buffers

# Token categories. `category <= NUMBER` tests for an alphanumeric token.
WORD, NUMBER, SYMBOL, FULL_STOP, ELLIPSIS, BULLET, HASH_SIGN, _WHITESPACE = range(8)
_CATEGORY_OVERRIDES = {
    FULL_STOP: ".!?。！？",
    ELLIPSIS: "…",
    BULLET: "-•",
    HASH_SIGN: "#",
    _WHITESPACE: "\t\n\r\ufe0f",
    NUMBER: "_",
}
_TABLE_SIZE = 0x10000
_MAX_TABLE_INDEX = np.uint32(_TABLE_SIZE - 1)  # A SYMBOL. Higher code points, mostly emoji, are clamped to it.
_SPACE = ord(" ")
_NEWLINE = ord("\n")
_DOT = ord(".")
_WORD_JOINERS = tuple(map(ord, "-'."))
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class TokenBatch(NamedTuple):
    """The tokens of a batch of texts, concatenated."""

    hashes: NDArray[np.uint64]
    categories: NDArray[np.uint8]
    starts: NDArray[np.int32]
    """Character offsets from the start of the token's text, as are `stops`."""
    stops: NDArray[np.int32]
    line_indices: NDArray[np.int32]
    offsets: NDArray[np.int64]
    """Text i has the tokens from `offsets[i]` to `offsets[i + 1]`."""


class WordBatch(NamedTuple):
    """The alphanumeric tokens of a `TokenBatch`."""

    hashes: NDArray[np.uint64]
    offsets: NDArray[np.int64]


def tokenize_texts(texts: Texts) -> TokenBatch:
    return _tokenize_utf8(*get_utf8_buffers(texts), *_build_character_tables())


@njit(cache=True)
def select_words(tokens: TokenBatch) -> WordBatch:
    hashes = np.empty(len(tokens.hashes), np.uint64)
    offsets = np.zeros_like(tokens.offsets)
    word_count = 0
    for text_index in range(len(offsets) - 1):
        for token_index in range(tokens.offsets[text_index], tokens.offsets[text_index + 1]):
            hashes[word_count] = tokens.hashes[token_index]
            word_count += tokens.categories[token_index] <= NUMBER
        offsets[text_index + 1] = word_count
    return WordBatch(hashes[:word_count], offsets)


@njit(cache=True)
def extend_hash(prefix_hash: np.uint64, item: np.uint64) -> np.uint64:
    """Return the hash of a sequence, given the hash of its prefix and its last item."""
    product = (prefix_hash ^ item) * _HASH_MULTIPLIER
    return product ^ (product >> np.uint64(29))


@njit(cache=True)
def hash_span(hashes: NDArray[np.uint64], start: int, stop: int) -> np.uint64:
    span_hash = _HASH_MULTIPLIER
    for index in range(start, stop):
        span_hash = extend_hash(span_hash, hashes[index])
    return span_hash


@functools.cache
def _build_character_tables() -> tuple[NDArray[np.uint8], NDArray[np.uint16]]:
    """Return the token category and the lowercase form of each code point below `_TABLE_SIZE`."""
    characters = list(map(chr, range(_TABLE_SIZE)))
    by_unicode_class = {"L": WORD, "M": WORD, "N": NUMBER, "Z": _WHITESPACE}
    unicode_categories = map(unicodedata.category, characters)
    category_table = np.array([by_unicode_class.get(name[0], SYMBOL) for name in unicode_categories], np.uint8)
    for category, members in _CATEGORY_OVERRIDES.items():
        category_table[list(map(ord, members))] = category
    lowercase_table = np.array([ord(character.lower()[0]) for character in characters], np.uint16)
    lowercase_table[ord("’")] = ord("'")
    return category_table, lowercase_table


@njit(cache=True)
def _decode_lowercase(
    data: NDArray[np.uint8], lowercase_table: NDArray[np.uint16], code_points: NDArray[np.uint32]
) -> int:
    """Decode `data` into `code_points` in lowercase, append two sentinel spaces, and return the character count."""
    position = 0
    character_count = 0
    while position < len(data):
        code_point = np.int64(data[position])
        byte_count = 1
        if code_point >= 0x80:
            byte_count = 2 if code_point < 0xE0 else 3 if code_point < 0xF0 else 4
            code_point &= 0x7F >> byte_count
            for continuation in range(position + 1, position + byte_count):
                code_point = code_point << 6 | data[continuation] & 0x3F
        code_points[character_count] = lowercase_table[code_point] if code_point < _TABLE_SIZE else code_point
        position += byte_count
        character_count += 1
    code_points[character_count] = _SPACE
    code_points[character_count + 1] = _SPACE
    return character_count


@njit(cache=True)
def _tokenize_utf8(
    data: NDArray[np.uint8],
    byte_offsets: NDArray[np.int32],
    category_table: NDArray[np.uint8],
    lowercase_table: NDArray[np.uint16],
) -> TokenBatch:
    capacity = byte_offsets[-1] - byte_offsets[0]  # An upper bound. Pages that are never written take no memory.
    hashes = np.empty(capacity, np.uint64)
    categories = np.empty(capacity, np.uint8)
    code_points = np.empty(capacity + 2, np.uint32)
    starts = np.empty(capacity, np.int32)
    stops = np.empty(capacity, np.int32)
    line_indices = np.empty(capacity, np.int32)
    offsets = np.zeros(len(byte_offsets), np.int64)
    count = 0
    for text_index in range(len(byte_offsets) - 1):
        text_bytes = data[byte_offsets[text_index] : byte_offsets[text_index + 1]]
        length = _decode_lowercase(text_bytes, lowercase_table, code_points)
        position = 0
        line_index = 0
        while position < length:
            start = position
            category = category_table[min(code_points[position], _MAX_TABLE_INDEX)]
            token_hash = extend_hash(_HASH_MULTIPLIER, np.uint64(code_points[position]))
            position += 1
            if category == _WHITESPACE:
                line_index += code_points[start] == _NEWLINE
                continue
            while category <= NUMBER:
                next_category = category_table[min(code_points[position], _MAX_TABLE_INDEX)]
                if next_category > NUMBER and not (
                    code_points[position] in _WORD_JOINERS
                    and category_table[min(code_points[position + 1], _MAX_TABLE_INDEX)] <= NUMBER
                ):
                    break
                category = min(category, next_category)
                token_hash = extend_hash(token_hash, np.uint64(code_points[position]))
                position += 1
            while code_points[start] == code_points[position] == _DOT:
                token_hash = extend_hash(token_hash, np.uint64(_DOT))
                position += 1
                category = ELLIPSIS if position - start >= 3 else category
            hashes[count] = token_hash
            categories[count] = category
            starts[count] = start
            stops[count] = position
            line_indices[count] = line_index
            count += 1
        offsets[text_index + 1] = count
    return TokenBatch(hashes[:count], categories[:count], starts[:count], stops[:count], line_indices[:count], offsets)
