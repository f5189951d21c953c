"""The file `predictions/NAME.json`, which describes and scores the predictions of one prompt variant."""

from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel

from norglm.evaluate.result import get_metadata_path
from norglm.harness.task_info import TaskInfo
from norglm.io.schemas import VersionedModel, find_prediction_files, get_predictions_path


class VariantScores(BaseModel):
    example_count: int
    truncated_count: int
    primary_metric: str
    primary_value: float
    metrics: dict[str, float]
    """Each finite metric, on the harness's scale."""
    samples: list[float]
    """Independent observations whose mean estimates the primary metric, for intervals and paired tests."""


class VariantMetadata(VersionedModel):
    name: str
    task: TaskInfo
    settings_fingerprint: str
    """The fingerprint of the model and the settings, which all variants of a run share."""
    input_fingerprint: str
    """The fingerprint of the definition and the requests."""
    examples_fingerprint: str
    """The fingerprint of the test examples alone. Runs can be paired if it is equal."""
    release: str | None
    scores: VariantScores | None = None


class ScoredVariant(VariantMetadata):
    scores: VariantScores


def get_variant_path(run_directory: Path, variant_name: str) -> Path:
    """Return the path of the predictions. The harness allows any character in a name."""
    return get_predictions_path(run_directory, quote(variant_name, safe=""))


def read_scored_variants(run_directory: Path) -> dict[str, list[ScoredVariant]]:
    """Return the finished variants by the name of their task."""
    variants_by_task: dict[str, list[ScoredVariant]] = {}
    for path in find_prediction_files(run_directory).values():
        metadata = VariantMetadata.read_if_exists(get_metadata_path(path))
        if metadata and metadata.scores:
            variants_by_task.setdefault(metadata.task.name, []).append(ScoredVariant(**dict(metadata)))
    return variants_by_task
