"""The `result.json` of a NorEval evaluation, and its tables."""

from typing import Literal

from pydantic import BaseModel

from norglm.energy.estimate import format_kwh
from norglm.evaluate.noreval.config import PromptAggregation
from norglm.io.schemas import RunResult
from norglm.io.tables import Cell, Table
from norglm.metrics.formatting import format_score
from norglm.metrics.intervals import Interval

LANGUAGE_NAMES = {"nob": "Bokmål", "nno": "Nynorsk", "sme": "Northern Sámi"}


class Score(BaseModel):
    value: float
    interval: Interval | None = None
    """The 95% confidence interval, which needs at least two examples."""

    def format_cell(self) -> str:
        return format_score("", self.value, self.interval)


class TaskResult(BaseModel):
    metric: str
    score: Score
    """The primary metric, as a percentage of its maximum. A task outside NorEval keeps the harness's scale."""
    normalized: Score | None
    """0 is the random baseline and 100 the maximum. None for a task outside NorEval."""
    category: str | None
    languages: list[str]
    example_count: int
    truncated_count: int
    """The number of examples that exceeded the model's maximum sequence length, in the variant with the most."""
    by_formulation: dict[str, Score]
    variants: dict[str, dict[str, float]]
    """Every metric of each prompt variant, as the harness reports it."""


class Decontamination(BaseModel):
    status: Literal["yes", "partial", "no", "unknown"]
    """Whether the test sets were removed from the model's training data."""
    description: str


class NorevalResult(RunResult):
    model: str
    step: int | None
    release: str | None
    """NorEval's release, if the definitions are identical to it."""
    num_fewshot: int | None
    limit: int | None
    chat_template: bool
    """Whether a chat template was applied."""
    prompt_aggregation: PromptAggregation
    is_complete: bool
    """Whether every example and prompt of the release was evaluated."""
    overall: Score | None
    """The mean of `by_category`. None unless `is_complete`."""
    by_category: dict[str, Score]
    """Like `by_language`, it has only the averages whose tasks were all evaluated as the release defines them."""
    by_language: dict[str, Score]
    partial_averages: dict[str, Score]
    """The other averages, over what was evaluated: `overall`, categories and language codes. They are not NorEval's."""
    skipped_tasks: list[str]
    """The tasks whose primary metric needs a package that is not installed."""
    tasks: dict[str, TaskResult]
    decontamination: Decontamination

    @property
    def complete_averages(self) -> dict[str, Score]:
        return ({"overall": self.overall} if self.overall else {}) | self.by_category | self.by_language

    @property
    def averages(self) -> dict[str, Score]:
        """The normalized averages by their display names."""
        return {
            LANGUAGE_NAMES.get(name, name.replace("_", " ").capitalize()) + suffix: score
            for scores, suffix in ((self.complete_averages, ""), (self.partial_averages, " (partial)"))
            for name, score in scores.items()
        }

    def format_settings(self) -> str:
        settings = [
            f"NorEval {self.release}" if self.release else "Local task definitions",
            "each task's default few-shot examples" if self.num_fewshot is None else f"{self.num_fewshot}-shot",
            f"{self.prompt_aggregation} over prompts",
            "with the chat template" if self.chat_template else "no chat template",
        ]
        if self.limit:
            settings.append(f"the first {self.limit:,} examples of each test set")
        return ", ".join(settings) + "."

    def format_notes(self) -> list[str]:
        notes = [self.format_settings(), self.decontamination.description]
        if self.partial_averages:
            notes.append(
                "A partial average does not cover the release's tasks, prompts and examples, so it is not comparable "
                "with published scores."
            )
        if self.skipped_tasks:
            notes.append(f"Skipped, since a metric's package is not installed: {', '.join(self.skipped_tasks)}.")
        if truncated_tasks := [name for name, task in self.tasks.items() if task.truncated_count]:
            notes.append(f"Prompts were truncated to the model's sequence length in {', '.join(truncated_tasks)}.")
        return notes

    def build_table(self) -> Table:
        rows: list[list[Cell]] = [
            [name, None, None, None, score.format_cell()] for name, score in self.averages.items()
        ]
        for name, task in self.tasks.items():
            normalized = task.normalized.format_cell() if task.normalized else None
            rows.append([name, task.example_count, task.metric, task.score.format_cell(), normalized])
        scale_note = "Intervals are 95%. A normalized score is 0 at the random baseline and 100 at the maximum."
        header = ["Task", "Examples", "Metric", "Score", "Normalized"]
        return Table("Scores: NorEval", header, rows, [scale_note, *self.format_notes()])

    def format_summary(self) -> str:
        model = f"{self.model} at step {self.step:,}" if self.step else self.model
        table = self.build_table()._replace(title=f"NorEval: {model}")
        return f"{table.as_format('text')}\nEstimated energy: {format_kwh(self.kwh)}"
