"""The reward for replying in the requested language.

A language identifier alone gives full marks to a copy of the prompt and to one repeated word, so those words count
against the reply.
"""

import math
from collections.abc import Sequence

import numpy as np

from norglm.corpus.text.arrays import to_string_array
from norglm.corpus.text.language import identify_languages
from norglm.io.schemas import UNDETERMINED_LANGUAGE
from norglm.metrics.text import tokenize_words

_NORWEGIAN_CODES = ("nb", "nn")
_NGRAM_SIZE = 3
_WINDOW_WORDS = 24  # Shorter windows confuse Bokmål with Danish, and longer ones miss a change of language.
_MIN_NEW_WORDS = 6


def resolve_languages(language: str, user_turn: str) -> Sequence[str]:
    """Return the codes that `reward.language` accepts. They are empty if `user_turn` has to decide and has none."""
    if language == "prompt":
        language = str(identify_languages(to_string_array([user_turn]))[0])
        if language == UNDETERMINED_LANGUAGE:
            return ()
    return _NORWEGIAN_CODES if language == "no" else (language,)


def score_language(reply: str, prompt_text: str, language_codes: Sequence[str]) -> float:
    """Return the fraction of the words of `reply` that are original and in one of `language_codes`.

    The score is scaled down if the reply has fewer than `_MIN_NEW_WORDS` distinct words that the prompt lacks.
    """
    words = _tokenize_without_numbers(reply.rpartition("</think>")[2])  # Reasoning may be in any language.
    prompt_words = _tokenize_without_numbers(prompt_text)
    original_words = _select_original_words(words, prompt_words)
    if not original_words:
        return 0.0
    windows = np.array_split(np.array(original_words, object), math.ceil(len(original_words) / _WINDOW_WORDS))
    languages = identify_languages(to_string_array(list(map(" ".join, windows))), listed_languages=language_codes)
    match_count = sum(len(window) for window, code in zip(windows, languages, strict=True) if code in language_codes)
    new_word_count = len(set(original_words) - set(prompt_words))
    return match_count / len(words) * min(new_word_count / _MIN_NEW_WORDS, 1)


def _tokenize_without_numbers(text: str) -> list[str]:
    return [word for word in tokenize_words(text) if not word.isnumeric()]


def _select_original_words(words: list[str], prompt_words: list[str]) -> list[str]:
    """Drop each word that repeats the previous one, or is in an n-gram of the prompt or of the preceding words."""
    seen_ngrams = set(_list_ngrams(prompt_words))
    dropped_indices = {index for index in range(1, len(words)) if words[index] == words[index - 1]}
    for start, ngram in enumerate(_list_ngrams(words)):
        if ngram in seen_ngrams:
            dropped_indices.update(range(start, start + _NGRAM_SIZE))
        seen_ngrams.add(ngram)
    return [word for index, word in enumerate(words) if index not in dropped_indices]


def _list_ngrams(words: list[str]) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + _NGRAM_SIZE]) for start in range(len(words) - _NGRAM_SIZE + 1)]
