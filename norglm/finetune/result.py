"""The schemas of a fine-tuning run's `result.json` and `before.json`."""

from pydantic import BaseModel

from norglm.io.schemas import TrainingResult, VersionedModel
from norglm.tasks.overlap import Overlap

INITIAL_METRICS_FILE = "before.json"


class ExampleCounts(BaseModel):
    read: int
    """The number of rows read: the sum of `train`, `held_out` and the values of `left_out`."""
    train: int
    held_out: int
    """The size of the validation split."""
    cut: int
    """The number of training and validation examples whose prompt was truncated."""
    left_out: dict[str, int]
    """The number of skipped rows for each reason."""


class InitialMetrics(VersionedModel):
    """The validation metrics at step 0. They are stored because a later launch may write the result."""

    figures: dict[str, float]


class FinetuneResult(TrainingResult):
    trained_parameters: int
    examples: ExampleCounts
    examples_per_s: float
    val_loss_before: float
    overlap: Overlap = Overlap()
    val_accuracy: float | None = None
    val_macro_f1: float | None = None
    majority_accuracy: float | None = None
    """The validation accuracy of always predicting the most frequent training class."""
    majority_macro_f1: float | None = None
    """The validation macro F1 of the same baseline."""
