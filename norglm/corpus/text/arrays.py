"""Conversions and conditional transforms for Arrow string arrays. Patterns use RE2 syntax."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Texts = pa.StringArray
type Substitution = tuple[str, str]
"""A pattern and its replacement."""


def to_string_array(strings: Sequence[str | None]) -> Texts:
    try:
        return pa.array(strings, pa.string())
    except UnicodeEncodeError:  # JSON can encode a lone surrogate, and UTF-8 cannot.
        return pa.array([string and string.encode(errors="ignore") for string in strings], pa.string())


def get_utf8_buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return zero-copy views of the UTF-8 bytes of `texts` and of their `len(texts) + 1` offsets."""
    _, offset_buffer, data_buffer = texts.buffers()
    data = np.frombuffer(data_buffer or b"", np.uint8)
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset)
    for view in (data, offsets):
        view.flags.writeable = False  # numba would otherwise compile a writable and a read-only specialization.
    return data, offsets


def transform_matching(texts: Texts, pattern: str, transform: Callable[[Texts], Texts]) -> Texts:
    """Apply `transform` only to the texts that contain `pattern`, since searching is much cheaper than transforming."""
    is_match = pc.match_substring_regex(texts, pattern)
    if not is_match.true_count:
        return texts
    if not is_match.false_count:
        return transform(texts)
    return pc.replace_with_mask(texts, is_match, transform(texts.filter(is_match)))


def apply_substitutions(texts: Texts, substitutions: Iterable[Substitution]) -> Texts:
    for pattern, replacement in substitutions:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def substitute_matching(texts: Texts, pattern: str, substitutions: Iterable[Substitution]) -> Texts:
    """Apply `substitutions` in order to the texts that contain `pattern`."""
    return transform_matching(texts, pattern, lambda matching: apply_substitutions(matching, substitutions))


def map_matching(texts: Texts, pattern: str, function: Callable[[str], str]) -> Texts:
    """Apply the Python `function` to each text that contains `pattern`."""

    def map_texts(matching: Texts) -> Texts:
        return to_string_array([function(text) for text in matching.to_pylist()])

    return transform_matching(texts, pattern, map_texts)


def map_matching_lines(texts: Texts, pattern: str, function: Callable[[str], str]) -> Texts:
    """Apply `function` to each line that contains `pattern`, so that one match in a long text costs only one line."""

    def map_lines(matching: Texts) -> Texts:
        lines = pc.split_pattern(matching, "\n")
        mapped_lines = map_matching(lines.values, pattern, function)
        return pc.binary_join(pa.ListArray.from_arrays(lines.offsets, mapped_lines), "\n")

    return transform_matching(texts, pattern, map_lines)
