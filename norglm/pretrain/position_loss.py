"""Aggregates the validation loss by position in the sequence, in buckets that end at powers of two."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

METRIC_PREFIX = "val_loss_position/"
_FIRST_BUCKET_SIZE = 16


def compute_position_metrics(loss_sums: NDArray[np.float64], token_counts: NDArray[np.float64]) -> dict[str, float]:
    """Return the mean loss of each bucket that has tokens, keyed by its first and last position.

    Both arrays have one entry for each input position, counted from 0.
    """
    boundaries = [0]
    while boundaries[-1] < len(loss_sums):
        boundaries.append(min(max(2 * boundaries[-1], _FIRST_BUCKET_SIZE), len(loss_sums)))
    return {
        f"{METRIC_PREFIX}{start}-{stop - 1}": float(loss_sums[start:stop].sum() / token_count)
        for start, stop in pairwise(boundaries)
        if (token_count := token_counts[start:stop].sum())
    }
