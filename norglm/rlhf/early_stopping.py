"""Detects from the logged metrics that a policy has diverged or collapsed. A resumed run decides the same way."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from norglm.rlhf.config import RlConfig
from norglm.run.metrics_log import read_metrics

# Metrics are averaged over a window, so that a single unusual batch stops no run.
_WINDOW_PROMPTS = 24
_MIN_WINDOW_STEPS = 3
_MIN_EOS_RATE_DROP = 0.25  # A rate that was low from the start can halve by chance.


def read_history(run_directory: Path) -> list[dict[str, float]]:
    """Return the metrics of each logged step. Non-finite values, which are stored as null, become NaN."""
    return [
        {name: math.nan if value is None else value for name, value in record.items()}
        for record in read_metrics(run_directory)
    ]


def compute_window_size(config: RlConfig) -> int:
    return max(math.ceil(_WINDOW_PROMPTS / config.batch_size), _MIN_WINDOW_STEPS)


def get_early_stop_reason(history: Sequence[Mapping[str, float]], config: RlConfig) -> str | None:
    """Compare the last steps of `history` with the first, in which the policy was still the fine-tuned model."""
    if not history:
        return None
    window_size = compute_window_size(config)
    first_window = history[:window_size]
    last_window = history[-window_size:]

    kl = _compute_mean(last_window, "kl")
    if kl > config.max_kl:
        return f"KL reached {kl:.2f} nats per token, above rl.max_kl={config.max_kl}"
    for name in ("length", "eos_rate", "diversity"):
        initial = _compute_mean(first_window, name)
        latest = _compute_mean(last_window, name)
        has_fallen = latest < config.collapse * initial
        if name == "eos_rate":
            has_fallen = has_fallen and initial - latest > _MIN_EOS_RATE_DROP
        has_grown = name == "length" and config.collapse * latest > initial
        if has_fallen or has_grown:
            return f"{name} went from {initial:.2f} to {latest:.2f}, beyond rl.collapse={config.collapse}"
    return None


def _compute_mean(window: Sequence[Mapping[str, float]], name: str) -> float:
    return statistics.fmean(record[name] for record in window)
