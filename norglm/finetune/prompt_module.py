"""The batching that DPO, the reward model and RL share. An example is one prompt with all its completions."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from norglm.finetune.job import FinetuneJob
from norglm.finetune.sampler import EpochSampler
from norglm.training.train_module import TrainModule


@dataclass(frozen=True)
class MicroBatch:
    examples: Sequence[Any]
    weight: float
    """The factor for the mean loss of `examples`. It is 0 if they only pad a rank's last micro-batch."""


class PromptModule(TrainModule):
    """Gives every example of a step the same weight, however the step is split over ranks and micro-batches."""

    def __init__(self, job: FinetuneJob, sampler: EpochSampler[Any]) -> None:
        self.job = job
        self.sampler = sampler

    def prepare_examples(self, examples: Sequence[Any], step: int) -> Sequence[Any]:
        """Return what the loss needs for each of this rank's `examples`."""
        return examples

    @abstractmethod
    def compute_mean_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        """Return the mean loss over `micro_batch.examples`."""

    def get_local_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        distributed = self.job.distributed
        return items[distributed.rank :: distributed.world_size]

    def iterate_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        plan = self.job.micro_batch_plan
        examples = self.prepare_examples(self.get_local_shard(self.sampler.get_batch(step)), step)
        for index in range(plan.gradient_accumulation_steps):
            batch = examples[index * plan.micro_batch_size : (index + 1) * plan.micro_batch_size]
            # Gradients are averaged over the ranks, which the factor `world_size` cancels.
            weight = len(batch) * self.job.distributed.world_size / self.job.recipe.train.batch_size
            # A rank with one example fewer must still take part in the gradient reduction.
            yield MicroBatch(batch or examples[:1], weight)

    def compute_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        return micro_batch.weight * self.compute_mean_loss(micro_batch)
