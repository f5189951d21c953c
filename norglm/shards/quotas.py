"""Divides the samples of a mixture among its token streams, in closed form."""

from collections.abc import Sequence
from typing import NamedTuple


class PhaseQuotas(NamedTuple):
    first_sample: int
    quotas: list[int]
    """The number of sequences that each stream contributes to one epoch of the phase."""


def count_stream_sequences(phases: Sequence[PhaseQuotas], sample_count: int) -> list[int]:
    """Return how many of the first `sample_count` samples come from each stream."""
    counts = [0] * len(phases[0].quotas)
    phase_ends = [phase.first_sample for phase in phases[1:]] + [sample_count]
    for (first_sample, quotas), phase_end in zip(phases, phase_ends, strict=True):
        remaining_samples = max(min(phase_end, sample_count) - first_sample, 0)
        remaining_quota = sum(quotas)
        for stream_index, quota in enumerate(quotas):
            # Each stream gets its proportion, rounded down, of the samples that the preceding streams left.
            stream_samples = remaining_samples * quota // remaining_quota if quota else 0
            counts[stream_index] += stream_samples
            remaining_samples -= stream_samples
            remaining_quota -= quota
    return counts
