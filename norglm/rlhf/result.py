"""The schemas of `result.json`, for each step and for the complete run."""

from pydantic import BaseModel

from norglm.io.schemas import RunResult, TrainingResult
from norglm.metrics.intervals import MetricChange
from norglm.tasks.overlap import Overlap


class CandidatesResult(RunResult):
    articles: int


class PreferencesResult(RunResult):
    pairs: int
    near_ties: int
    """The number of candidate pairs that gave no preference pair."""
    left_out: dict[str, int]
    """The number of skipped rows, by reason."""


class RewardMetrics(BaseModel):
    """Accuracies on the held-out articles, in percent."""

    reward_accuracy: float
    reward_accuracy_interval: tuple[float, float]
    longer_accuracy: float
    """The accuracy of the baseline that always prefers the longer summary."""
    held_out_pairs: int


class RewardResult(TrainingResult, RewardMetrics):
    pairs: int
    cut: int
    """The number of truncated articles."""
    left_out: dict[str, int]
    """The number of skipped pairs, by reason."""


class PolicyMetrics(BaseModel):
    best_step: int
    """The optimizer step whose weights are exported. Step 0 is the fine-tuned model."""
    stopped_early: str | None
    """The reason for stopping early, if any."""


class PolicyResult(RunResult, PolicyMetrics):
    steps: int
    skipped_steps: int
    episodes_per_s: float
    unscored: int = 0
    """The number of completions in training that got no reward."""


class ComparisonResult(RunResult):
    changes: dict[str, MetricChange]
    overlap: Overlap = Overlap()


class RlOutcome(RunResult, PolicyMetrics):
    """The part of a complete run's result that every task has."""

    changes: dict[str, MetricChange]
    verdict: str
    caveats: list[str]
    overlap: Overlap = Overlap()
    """The overlap of the held-out split with the ancestors' training data."""
    cut: int
    """The number of truncated prompts."""
    left_out: dict[str, int]
    """The number of skipped prompts, by reason."""
    kwh_by_step: dict[str, float]


class RlhfResult(RlOutcome, RewardMetrics):
    similarity_before: float
    similarity_after: float
    articles: dict[str, int]
    """The number of articles in each split."""


class ChatRlhfResult(RlOutcome):
    reward_before: float
    """The mean reward of the initial model's replies to the held-out prompts."""
    reward_after: float
    unscored: dict[str, int]
    """The number of replies that got no reward, in the steps `rl` and `comparison`."""
    reward_model: RewardMetrics | None
    """The accuracy of the reward model, if the run trained one."""
    prompts: dict[str, int]
    """The number of prompts in each split."""
