"""Formats scores for the terminal, model cards and reports."""

from collections.abc import Mapping

from norglm.metrics.intervals import Interval, MetricChange
from norglm.metrics.scores import ScoreSummary

_DECIMALS_BY_METRIC = {"honest": 4, "similarity": 3, "bits_per_byte": 3}
_DEFAULT_DECIMALS = 2


def format_score(name: str, value: float, interval: Interval | None) -> str:
    """Format `value` and its confidence interval at the precision of the metric `name`."""
    decimals = _DECIMALS_BY_METRIC.get(name, _DEFAULT_DECIMALS)
    if not interval:
        return f"{value:.{decimals}f}"
    lower, upper = interval
    return f"{value:.{decimals}f} ({lower:.{decimals}f} to {upper:.{decimals}f})"


def format_score_summary(summary: ScoreSummary) -> list[str]:
    lines = [
        f"  {summary.n:,} examples, {summary.empty:,} with an empty output and {summary.cut:,} with a truncated input"
    ]
    for name, value in summary.scores.items():
        score, _, interval = format_score(name, value, summary.intervals.get(name)).partition(" ")
        lines.append(f"  {name:20}{score:>10}  {interval}".rstrip())
    return lines


def format_changes(changes: Mapping[str, MetricChange], before_label: str, after_label: str) -> list[str]:
    lines = [f"  {'':20}{before_label:>12}{after_label:>10}   change (95% interval)"]
    for name, change in changes.items():
        decimals = _DECIMALS_BY_METRIC.get(name, _DEFAULT_DECIMALS)
        lower, upper = change.interval
        scores = f"{change.before:12.{decimals}f}{change.after:10.{decimals}f}"
        difference = f"{change.after - change.before:+.{decimals}f} ({lower:+.{decimals}f} to {upper:+.{decimals}f})"
        p_value = "p < 0.001" if change.p_value < 0.001 else f"p = {change.p_value:.3f}"
        lines.append(f"  {name:20}{scores}   {difference}, {p_value}")
    return lines
