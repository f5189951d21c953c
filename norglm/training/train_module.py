"""The interface through which a stage gives its data, loss and validation to the `Trainer`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch


class TrainModule(ABC):
    """The stage-specific part of training. Every rank calls each method at the same point."""

    @abstractmethod
    def iterate_micro_batches(self, step: int) -> Iterable[Any]:
        """Return this rank's micro-batches for `step`, which counts from 1.

        Every rank must return as many as the DeepSpeed config has gradient accumulation steps.
        """

    @abstractmethod
    def compute_loss(self, micro_batch: Any) -> torch.Tensor:
        """Run the forward pass and return the loss of `micro_batch`.

        The step's loss combines these by the engine's `loss_reduction`, and is then averaged over the ranks.
        """

    @abstractmethod
    def validate(self, step: int) -> dict[str, float]:
        """Return the validation metrics after `step` steps. They must be equal on all ranks."""

    def initialize_weights(self) -> None:  # noqa: B027
        """Write initial weights into `engine.optimizer.shard_states`. It is called if there is no checkpoint."""

    def on_train_start(self, completed_steps: int) -> None:  # noqa: B027
        """Run once the weights are restored and the metrics log is rewound to `completed_steps`."""

    def compute_step_metrics(self) -> dict[str, float]:
        """Return additional metrics of the step just taken. They must be equal on all ranks."""
        return {}

    def should_stop_early(self) -> bool:
        """Return whether training must end before its last step. The result must be equal on all ranks."""
        return False
