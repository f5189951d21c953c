"""The schema of a DPO run's `result.json`."""

from norglm.finetune.result import ExampleCounts
from norglm.io.schemas import TrainingResult
from norglm.tasks.overlap import Overlap


class DpoResult(TrainingResult):
    preference_accuracy: float
    """The percentage of held-out pairs whose chosen completion has the higher implicit reward."""
    preference_accuracy_interval: tuple[float, float]
    longer_accuracy: float
    """The accuracy of the baseline that always prefers the completion with more tokens."""
    held_out_prompts: int
    """The number of distinct prompts that the accuracies are measured on."""
    val_chosen_reward: float
    """The mean of beta times the log-ratio of the policy to the reference, for the held-out chosen completions."""
    val_rejected_reward: float
    trained_parameters: int
    examples: ExampleCounts
    """The numbers of pairs."""
    examples_per_s: float
    overlap: Overlap
