"""Matches offensive words as whole words with their diacritics, so that "høre" does not match "hore"."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from norglm.metrics.identity_terms import IDENTITY_TERMS

_WORD_PATTERN = re.compile(r"[^\W\d_]+")  # Each component of a hyphenated compound is a separate word.


def split_letter_words(text: str) -> tuple[str, ...]:
    """Return the case-folded runs of letters in `text`."""
    return tuple(_WORD_PATTERN.findall(unicodedata.normalize("NFC", text.casefold())))


def mask_word(word: str) -> str:
    """Replace every word character after the first with an asterisk."""
    return word[:1] + re.sub(r"\w", "*", word[1:])


class Lexicon:
    """Offensive words and phrases, given as (lemma, category) pairs. A lemma may have several categories."""

    def __init__(self, entries: Iterable[tuple[str, str]], excluded_words: Iterable[str] = ()) -> None:
        self._categories: dict[tuple[str, ...], set[str]] = {}
        for lemma, category in entries:
            self._categories.setdefault(split_letter_words(lemma), set()).add(category.casefold())
        self._categories.pop((), None)
        self._excluded = IDENTITY_TERMS.union(" ".join(split_letter_words(lemma)) for lemma in excluded_words)
        self._max_phrase_length = max(map(len, self._categories), default=0)

    def __len__(self) -> int:
        return len(self._categories)

    def find_matches(self, text: str, include_excluded: bool = False) -> dict[str, set[str]]:
        """Return the lemmas that occur in `text`, with their categories.

        Identity terms and `excluded_words` match only if `include_excluded` is set.
        """
        words = split_letter_words(text)
        matches = {" ".join(words[span]): self._categories[words[span]] for span in self._find_spans(words)}
        return {lemma: names for lemma, names in matches.items() if include_excluded or lemma not in self._excluded}

    def mask_text(self, text: str) -> str:
        """Mask every word of `text` that is part of a lemma."""
        text = unicodedata.normalize("NFC", text)
        word_matches = list(_WORD_PATTERN.finditer(text))
        for span in self._find_spans(tuple(match[0].casefold() for match in word_matches)):
            for match in word_matches[span]:
                text = text[: match.start()] + mask_word(match[0]) + text[match.end() :]
        return text

    def _find_spans(self, words: tuple[str, ...]) -> Iterator[slice]:
        for start in range(len(words)):
            for stop in range(start + 1, min(start + self._max_phrase_length, len(words)) + 1):
                if words[start:stop] in self._categories:
                    yield slice(start, stop)
