"""Computes the signals that the Gopher and FineWeb quality rules threshold, with numba kernels over a batch."""

import functools
from collections.abc import Collection

import numpy as np
from numba import njit
from numpy.typing import NDArray

from norglm.corpus.text.arrays import to_string_array
from norglm.corpus.text.quality import CHARACTERS_PER_WORD, REPEATED_NGRAM_SIGNALS, STOP_WORDS, TOP_NGRAM_SIGNALS
from norglm.corpus.text.word_tokenizer import (
    BULLET,
    ELLIPSIS,
    FULL_STOP,
    HASH_SIGN,
    NUMBER,
    WORD,
    TokenBatch,
    extend_hash,
    hash_span,
    tokenize_texts,
)

# Each kernel returns an array of shape (signals, texts), with the rows in this order.
_WORD_SIGNALS = ("words", "word_length", "alphabetic", "hashes", "ellipses", "newlines")
_LINE_SIGNALS = ("punctuated_lines", "bullet_lines", "ellipsis_lines", "repeated_lines", "repeated_line_characters")
_NGRAM_SIGNALS = (*TOP_NGRAM_SIGNALS, *REPEATED_NGRAM_SIGNALS)

_MAX_STOP_WORD_COUNT = 8
# Repetition is measured in this many leading tokens of a text, about five long novels. It bounds the hash tables.
_MAX_TOKENS = 4_000_000

Signals = NDArray[np.float64]


def compute_signals(
    tokens: TokenBatch, languages: NDArray[np.str_], listed_languages: Collection[str] = ()
) -> dict[str, Signals]:
    """Return a mapping from each signal's name to its value for each text.

    For those of `listed_languages` that have no spaces between words, `words` is estimated from the character count.
    """
    stop_word_counts = np.zeros(len(languages))
    for language in STOP_WORDS.keys() & set(languages):
        text_indices = np.flatnonzero(languages == language)
        stop_word_counts[text_indices] = _count_distinct_stop_words(tokens, text_indices, _hash_stop_words(language))
    word_signals = dict(zip(_WORD_SIGNALS, _compute_word_signals(tokens), strict=True))
    for language in CHARACTERS_PER_WORD.keys() & listed_languages:
        mask = languages == language
        character_counts = word_signals["words"][mask] * word_signals["word_length"][mask]
        word_signals["words"][mask] = np.ceil(character_counts.round() / CHARACTERS_PER_WORD[language])
    return {
        "stop_words": stop_word_counts,
        **word_signals,
        **dict(zip(_LINE_SIGNALS, _compute_line_signals(tokens), strict=True)),
        **dict(zip(_NGRAM_SIGNALS, _compute_ngram_signals(tokens), strict=True)),
    }


@functools.cache
def _hash_stop_words(language: str) -> NDArray[np.uint64]:
    return tokenize_texts(to_string_array([STOP_WORDS[language]])).hashes.copy()


@njit(cache=True)
def _count_distinct_stop_words(
    tokens: TokenBatch, text_indices: NDArray[np.int64], stop_word_hashes: NDArray[np.uint64]
) -> Signals:
    counts = np.zeros(len(text_indices))
    for index, text_index in enumerate(text_indices):
        seen_bits = 0
        for token_index in range(tokens.offsets[text_index], tokens.offsets[text_index + 1]):
            for bit in range(len(stop_word_hashes)):
                if stop_word_hashes[bit] == tokens.hashes[token_index] and not seen_bits >> bit & 1:
                    seen_bits |= 1 << bit
                    counts[index] += 1
            if counts[index] == _MAX_STOP_WORD_COUNT:
                break
    return counts


@njit(cache=True)
def _compute_word_signals(tokens: TokenBatch) -> Signals:
    signals = np.zeros((len(_WORD_SIGNALS), len(tokens.offsets) - 1))
    for text_index in range(signals.shape[1]):
        start = tokens.offsets[text_index]
        stop = tokens.offsets[text_index + 1]
        word_count = character_count = alphabetic_count = hash_sign_count = ellipsis_count = 0
        for token_index in range(start, stop):
            category = tokens.categories[token_index]
            word_count += category <= NUMBER
            character_count += (category <= NUMBER) * (tokens.stops[token_index] - tokens.starts[token_index])
            alphabetic_count += category == WORD
            hash_sign_count += category == HASH_SIGN
            ellipsis_count += category == ELLIPSIS
        if word_count:
            token_count = stop - start
            signals[0, text_index] = word_count
            signals[1, text_index] = character_count / word_count
            signals[2, text_index] = alphabetic_count / token_count
            signals[3, text_index] = hash_sign_count / token_count
            signals[4, text_index] = ellipsis_count / token_count
            signals[5, text_index] = tokens.line_indices[stop - 1] / token_count
    return signals


@njit(cache=True)
def _compute_table_size(key_count: int) -> int:
    """Return a power of two that keeps the load factor at or below one half."""
    table_size = 8
    while table_size < 2 * key_count:
        table_size *= 2
    return table_size


@njit(cache=True)
def _find_slot(key: np.uint64, table: NDArray[np.uint64], table_size: int) -> int:
    """Return the slot of `key` in a hash table with linear probing, or the empty slot where it belongs."""
    slot = int(key >> np.uint64(32)) & (table_size - 1)
    while table[slot] != 0 and table[slot] != key:
        slot = (slot + 1) & (table_size - 1)
    return slot


@njit(cache=True)
def _get_max_token_count(offsets: NDArray[np.int64]) -> int:
    max_token_count = 0
    for text_index in range(len(offsets) - 1):
        max_token_count = max(max_token_count, offsets[text_index + 1] - offsets[text_index])
    return min(max_token_count, _MAX_TOKENS)


@njit(cache=True)
def _compute_line_signals(tokens: TokenBatch) -> Signals:
    signals = np.zeros((len(_LINE_SIGNALS), len(tokens.offsets) - 1))
    table = np.empty(_compute_table_size(_get_max_token_count(tokens.offsets)), np.uint64)
    for text_index in range(signals.shape[1]):
        start = tokens.offsets[text_index]
        stop = min(tokens.offsets[text_index + 1], start + _MAX_TOKENS)
        if start == stop:
            continue
        newline_count = tokens.line_indices[stop - 1]
        table_size = _compute_table_size(min(newline_count + 1, stop - start))
        table[:table_size] = 0
        line_count = punctuated_count = bullet_count = ellipsis_count = repeated_count = repeated_characters = 0
        first_token = start
        for last_token in range(start, stop):
            if last_token + 1 < stop and tokens.line_indices[last_token + 1] == tokens.line_indices[last_token]:
                continue
            line_count += 1
            punctuated_count += tokens.categories[last_token] == FULL_STOP or tokens.categories[last_token] == ELLIPSIS
            bullet_count += tokens.categories[first_token] == BULLET
            ellipsis_count += tokens.categories[last_token] == ELLIPSIS
            line_hash = hash_span(tokens.hashes, first_token, last_token + 1)
            slot = _find_slot(line_hash, table, table_size)
            if table[slot] == line_hash:
                repeated_count += 1
                repeated_characters += tokens.stops[last_token] - tokens.starts[first_token]
            table[slot] = line_hash
            first_token = last_token + 1
        signals[0, text_index] = punctuated_count / line_count
        signals[1, text_index] = bullet_count / (newline_count + 1)
        signals[2, text_index] = ellipsis_count / (newline_count + 1)
        signals[3, text_index] = repeated_count / line_count
        signals[4, text_index] = repeated_characters / (tokens.stops[stop - 1] - newline_count)
    return signals


@njit(cache=True)
def _count_characters(tokens: TokenBatch, start: int, stop: int) -> int:
    character_count = 0
    for token_index in range(start, stop):
        character_count += tokens.stops[token_index] - tokens.starts[token_index]
    return character_count


@njit(cache=True)
def _compute_ngram_signals(tokens: TokenBatch) -> Signals:
    """Return the fraction of characters in the most frequent n-gram (n < 5) or in repeated n-grams (n >= 5).

    An n-gram can repeat only where its first n - 1 tokens do, so each n considers only the positions that remain.
    """
    signals = np.zeros((len(_NGRAM_SIGNALS), len(tokens.offsets) - 1))
    max_token_count = _get_max_token_count(tokens.offsets)
    positions = np.empty(max_token_count, np.int32)
    slots = np.empty(max_token_count, np.int32)
    ngram_hashes = np.empty(max_token_count, np.uint64)
    table = np.empty(_compute_table_size(max_token_count), np.uint64)
    counts = np.empty(len(table), np.int32)
    for text_index in range(signals.shape[1]):
        start = tokens.offsets[text_index]
        stop = min(tokens.offsets[text_index + 1], start + _MAX_TOKENS)
        remaining_count = stop - start
        for index in range(remaining_count):
            positions[index] = start + index
            ngram_hashes[index] = hash_span(tokens.hashes, start + index, start + index + 1)
        for n in range(2, 11):
            while remaining_count and positions[remaining_count - 1] + n > stop:
                remaining_count -= 1
            if remaining_count < 2:
                break
            table_size = _compute_table_size(remaining_count)
            table[:table_size] = 0
            counts[:table_size] = 0
            for index in range(remaining_count):
                ngram_hashes[index] = extend_hash(ngram_hashes[index], tokens.hashes[positions[index] + n - 1])
                slot = _find_slot(ngram_hashes[index], table, table_size)
                slots[index] = slot
                table[slot] = ngram_hashes[index]
                counts[slot] += 1
            candidate_count = remaining_count
            remaining_count = max_count = covered_characters = covered_stop = 0
            for index in range(candidate_count):
                position = int(positions[index])
                slot = slots[index]
                if counts[slot] == 1:
                    continue
                positions[remaining_count] = position
                ngram_hashes[remaining_count] = ngram_hashes[index]
                remaining_count += 1
                if n < 5:
                    if counts[slot] > max_count:
                        max_count = counts[slot]
                        covered_characters = max_count * (_count_characters(tokens, position, position + n) + n - 1)
                elif position >= covered_stop:
                    if counts[slot] == 0:
                        covered_characters += _count_characters(tokens, position, position + n)
                        covered_stop = position + n
                    counts[slot] = 0  # Marks the n-gram as seen, so that only its later occurrences count.
            signals[n - 2, text_index] = covered_characters / tokens.stops[stop - 1]
    return signals
