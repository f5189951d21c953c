"""Detects a training loss that is far above those of the preceding steps."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable

WINDOW_STEPS = 128
_BASELINE_STEPS = 10
_THRESHOLD_DEVIATIONS = 6
_MIN_INCREASE = 0.1  # In nats. A loss that has converged to 0 has almost no noise.


class LossSpikeDetector:
    """Its state is the last `WINDOW_STEPS` losses, so a run that resumes from its log detects the same spikes."""

    def __init__(self, previous_losses: Iterable[float | None] = ()) -> None:
        self._losses = deque(previous_losses, WINDOW_STEPS)

    def detect_spike(self, loss: float | None) -> bool:
        """Add the next step's `loss`, which is None if the step is skipped, and return whether it is a spike."""
        history = [value for value in self._losses if value is not None and math.isfinite(value)]
        self._losses.append(loss)
        if loss is None:
            return False
        if not math.isfinite(loss):
            return True
        if len(history) < _BASELINE_STEPS:
            return False
        increase = loss - statistics.median(history[-_BASELINE_STEPS:])
        return increase > _MIN_INCREASE and increase > _THRESHOLD_DEVIATIONS * _estimate_noise(history)


def _estimate_noise(losses: list[float]) -> float:
    """Return the standard deviation from successive differences, which the downward trend hardly affects."""
    return math.sqrt(statistics.fmean((second - first) ** 2 for first, second in itertools.pairwise(losses)) / 2)
