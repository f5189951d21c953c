"""The scores of one predictions file, and the metadata that is stored next to it."""

from pathlib import Path

from pydantic import BaseModel

from norglm.config import input_version
from norglm.errors import UserError
from norglm.io.schemas import VersionedModel
from norglm.io.tables import Table
from norglm.metrics.formatting import format_score, format_score_summary
from norglm.metrics.scores import ScoreSummary
from norglm.run.model_card import redact_path
from norglm.tasks.overlap import Overlap


class MauveScore(BaseModel):
    featurizer: str
    mean: float
    spread: float
    """The standard deviation over seeds."""
    seeds: int
    samples: int

    def format_note(self, metric_name: str) -> str:
        return (
            f"{metric_name} uses {self.featurizer} on {self.samples:,} texts; "
            f"its standard deviation over {self.seeds} seeds is {self.spread:.2f}"
        )


class TaskScores(ScoreSummary):
    unfinished: int = 0
    """The number of predictions that reached the token limit."""
    data: str | None = None
    """A description of the files that were evaluated."""
    left_out: dict[str, int] = {}
    """The number of skipped rows, by reason."""
    mauve: dict[str, MauveScore] = {}
    entailment_model: str | None = None
    notes: list[str] = []
    overlap: Overlap | None = None
    """None for predictions that were scored without their model, and in results of release 0.1.0."""

    def format_lines(self) -> list[str]:
        notes = [score.format_note(name) for name, score in self.mauve.items()] + self.notes
        if self.entailment_model:
            notes.append(f"entailment uses {self.entailment_model}")
        if self.unfinished:
            notes.append(f"{self.unfinished:,} outputs reached the token limit")
        if self.overlap:
            notes.append(self.overlap.format_note())
        notes += [f"skipped {count:,} rows: {reason}" for reason, count in self.left_out.items()]
        return format_score_summary(self) + [f"  {note}" for note in notes]

    def build_card_table(self, task_name: str, method: str) -> Table:
        table_rows = [
            [name, format_score(name, value, self.intervals.get(name))] for name, value in self.scores.items()
        ]
        overlap_note = (self.overlap or Overlap()).format_note()
        note = f"On {self.n:,} examples of {redact_path(self.data)}, by {method}. {overlap_note}"
        return Table(f"Scores: {task_name}", ["Score", "Value (95% interval)"], table_rows, [note])


class PredictionMetadata(VersionedModel):
    """The file `predictions/NAME.json`, which describes `predictions/NAME.jsonl`."""

    model: str
    method: str
    task: dict[str, object]
    made_from: str
    """The fingerprint of everything that determines the predictions."""
    input_version: int = 1
    scores: TaskScores | None = None


def get_metadata_path(predictions_path: Path) -> Path:
    return predictions_path.with_suffix(".json")


def read_input_version(directory: Path, *stem_patterns: str) -> int:
    """Return the oldest input version of the matching predictions files, or the latest version if there are none."""
    paths = [path for pattern in stem_patterns for path in directory.glob(f"{pattern}.jsonl*") if path.stat().st_size]
    versions = []
    for path in paths:
        stem = path.name.rpartition(".jsonl")[0]
        if metadata := PredictionMetadata.read_if_exists(directory / f"{stem}.json"):
            versions.append(metadata.input_version)
    return min(versions, default=input_version.LATEST_VERSION)


def check_predictions_resumable(predictions_path: Path, input_fingerprint: str) -> None:
    """Reject an existing predictions file, complete or partial, whose fingerprint is not `input_fingerprint`."""
    existing_paths = [path for path in predictions_path.parent.glob(f"{predictions_path.name}*") if path.stat().st_size]
    if not existing_paths:
        return
    metadata = PredictionMetadata.read_if_exists(get_metadata_path(predictions_path))
    if not (metadata and metadata.made_from == input_fingerprint):
        raise UserError(
            f"{existing_paths[0]} came from another model, tokenizer, endpoint, precision, data, limit or task. "
            "Restore that setting, choose another out=, or delete the file to predict again."
            + (input_version.format_mismatch_advice(metadata.input_version) if metadata else "")
        )
