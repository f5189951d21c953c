"""Computes the signals that the quality rules of the `code` profile threshold."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from norglm.corpus.text.arrays import Texts, get_utf8_buffers

_GENERATED_MARKER = r"@generated|auto-?generated|automatically generated|generated.*do not edit"
_GENERATED_HEADER = rf"(?i)\A(?:.*\n){{0,4}}.*(?:{_GENERATED_MARKER})"
# Most bytes outside ASCII are parts of letters, in comments and strings.
_IS_ALPHANUMERIC_BYTE = np.array([byte >= 0x80 or chr(byte).isalnum() for byte in range(256)])


def compute_code_signals(texts: Texts) -> dict[str, NDArray[np.float64]]:
    """Return a mapping from each signal's name to its value for each text."""
    lines = pc.split_pattern(texts, "\n")
    line_lengths = pc.utf8_length(lines.values).to_numpy()
    line_offsets = lines.offsets.to_numpy()  # An empty text has one line, so no range is empty.
    data, byte_offsets = get_utf8_buffers(texts)
    cumulative_counts = np.cumsum(np.append(False, _IS_ALPHANUMERIC_BYTE[data]), dtype=np.int32)
    return {
        "max_line_length": np.maximum.reduceat(line_lengths, line_offsets[:-1]).astype(np.float64),
        "mean_line_length": np.add.reduceat(line_lengths, line_offsets[:-1]) / np.diff(line_offsets),
        "alphanumeric": np.diff(cumulative_counts[byte_offsets]) / np.diff(byte_offsets).clip(min=1),
        "generated": pc.match_substring_regex(texts, _GENERATED_HEADER).cast("float64").to_numpy(),
    }
