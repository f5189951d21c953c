"""Formats an RLHF result as text."""

import itertools
import textwrap
from typing import Any, NamedTuple

from norglm.energy.estimate import format_kwh
from norglm.io.tables import replace_unprintable
from norglm.metrics.formatting import format_changes
from norglm.rlhf.result import ChatRlhfResult, RewardMetrics, RlhfResult, RlOutcome

_SAMPLE_COUNT = 10
_COLUMN_WIDTH = 38


class SampleFormat(NamedTuple):
    """The title of the first column of `comparison.txt`, and the keys of that text and of the score in a record."""

    title: str
    text_key: str
    score_key: str


SUMMARY_SAMPLE_FORMAT = SampleFormat("Reference summary", "reference", "similarity")
CHAT_SAMPLE_FORMAT = SampleFormat("Prompt", "prompt", "reward")


def format_summary(result: RlhfResult) -> str:
    return "\n".join([_format_reward_accuracy(result, "summary"), *_format_outcome(result)])


def format_chat_summary(result: ChatRlhfResult) -> str:
    accuracy_lines = [_format_reward_accuracy(result.reward_model, "reply")] if result.reward_model else []
    return "\n".join([*accuracy_lines, *_format_outcome(result)])


def _format_reward_accuracy(metrics: RewardMetrics, unit: str) -> str:
    lower, upper = metrics.reward_accuracy_interval
    return (
        f"The reward model's accuracy is {metrics.reward_accuracy:.1f}% on {metrics.held_out_pairs:,} held-out pairs "
        f"({lower:.0f} to {upper:.0f}). Preferring the longer {unit} scores {metrics.longer_accuracy:.1f}%."
    )


def _format_outcome(result: RlOutcome) -> list[str]:
    lines = format_changes(result.changes, "fine-tuned", "final")
    if result.stopped_early:
        lines.append(f"RL stopped early: {result.stopped_early}.")
    best_step_note = f" The final model is that of step {result.best_step:,}." if result.best_step else ""
    energy = ", ".join(f"{step_name} {format_kwh(kwh)}" for step_name, kwh in result.kwh_by_step.items())
    return [*lines, result.verdict + best_step_note, *result.caveats, f"Estimated energy: {energy}"]


def format_samples(sample_format: SampleFormat, before_records: list[Any], after_records: list[Any]) -> str:
    """Return the first held-out examples, which avoids selection bias, with both predictions and their scores."""
    blocks = [_format_columns(sample_format.title, "Fine-tuned", "Final")]
    for before, after in zip(before_records[:_SAMPLE_COUNT], after_records, strict=False):
        predictions = (_format_prediction(record, sample_format.score_key) for record in (before, after))
        blocks.append(_format_columns(before[sample_format.text_key], *predictions))
    return "\n\n".join(blocks)


def _format_prediction(record: dict[str, Any], score_key: str) -> str:
    score = record[score_key]
    return f"{record['prediction']} [{'unscored' if score is None else format(score, '.3f')}]"


def _format_columns(*texts: str) -> str:
    columns = [textwrap.wrap(replace_unprintable(text), _COLUMN_WIDTH) for text in texts]
    lines = itertools.zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(cell.ljust(_COLUMN_WIDTH) for cell in line).rstrip() for line in lines)
