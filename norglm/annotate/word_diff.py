"""Word-level differences between two versions of a text."""

import difflib
import itertools
import re
from typing import Literal

Span = tuple[Literal["equal", "delete", "insert"], str]

_WORD_PATTERN = re.compile(r" ?\w+|\W")
_MAX_WORDS = 600  # The matcher's time is quadratic at best, and it runs on the server's event loop.


def compute_word_diff(old_text: str, new_text: str) -> list[Span]:
    """Return spans that form `old_text` without the insertions, and `new_text` without the deletions."""
    if old_text == new_text:
        return [("equal", new_text)] if new_text else []
    old_words = _WORD_PATTERN.findall(old_text)
    new_words = _WORD_PATTERN.findall(new_text)
    spans: list[Span] = []
    if max(len(old_words), len(new_words)) > _MAX_WORDS:
        spans = [("delete", old_text), ("insert", new_text)]
    else:
        opcodes = difflib.SequenceMatcher(None, old_words, new_words).get_opcodes()
        for tag, old_start, old_end, new_start, new_end in opcodes:
            if tag != "equal":
                spans.append(("delete", "".join(old_words[old_start:old_end])))
            spans.append(("equal" if tag == "equal" else "insert", "".join(new_words[new_start:new_end])))
    return [(tag, text) for tag, text in spans if text]


def align_versions[T](old_values: list[T], new_values: list[T], missing: T) -> list[tuple[T, T]]:
    """Pair the hashable values of two lists, so that removing one does not show all later ones as changed."""
    if old_values is new_values:
        return [(value, value) for value in new_values]
    pairs: list[tuple[T, T]] = []
    opcodes = difflib.SequenceMatcher(None, old_values, new_values).get_opcodes()
    for _, old_start, old_end, new_start, new_end in opcodes:
        pairs += itertools.zip_longest(old_values[old_start:old_end], new_values[new_start:new_end], fillvalue=missing)
    return pairs
