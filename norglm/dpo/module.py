"""The batches, loss and validation of DPO. An example is an index into `DpoJob.pairs`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.dpo.encoding import get_completion_lengths
from norglm.dpo.job import DpoJob
from norglm.dpo.losses import compute_pair_loss, sum_log_probs
from norglm.finetune.examples import Example
from norglm.finetune.prompt_module import MicroBatch, PromptModule
from norglm.finetune.sampler import EpochSampler
from norglm.metrics.preferences import compute_preference_accuracy, group_margins
from norglm.training.engine import Engine
from norglm.training.trl_adapter import PolicyLoss


class DpoModule(PromptModule):
    job: DpoJob

    def __init__(
        self,
        job: DpoJob,
        sampler: EpochSampler[int],
        engine: Engine,
        trl_loss: PolicyLoss,
        reference_log_probs: NDArray[np.float32],
    ) -> None:
        super().__init__(job, sampler)
        self._config = job.recipe.loss
        self._engine = engine
        self._trl_loss = trl_loss
        self._reference_log_probs = reference_log_probs
        self._batch_chosen_length = 0.0
        # For a loss that sorts the batch: its value, and its gradient with respect to each pair's log-probabilities.
        self._batch_loss = torch.zeros(())
        self._batch_gradients = torch.zeros(())
        self._batch_indices: list[int] = []

    def prepare_examples(self, examples: Sequence[int], step: int) -> Sequence[int]:
        """Return the positions in the step's batch of this rank's pairs."""
        self._batch_indices = self.sampler.get_batch(step)
        self._batch_chosen_length = get_completion_lengths(self._get_pairs(self._batch_indices))[:, 0].mean()
        if self._config.sorts_batch:
            log_probs = self._gather_log_probs(self._batch_indices).requires_grad_()
            loss = self._compute_loss(self._batch_indices, log_probs)
            (self._batch_gradients,) = torch.autograd.grad(loss, log_probs)
            self._batch_loss = loss.detach()
        return self.get_local_shard(range(len(self._batch_indices)))

    def compute_mean_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        positions = list(micro_batch.examples)
        indices = [self._batch_indices[position] for position in positions]
        log_probs: torch.Tensor = self._engine(pairs=self._get_pairs(indices))
        if not self._config.sorts_batch:
            return self._compute_loss(indices, log_probs, self._batch_chosen_length)
        # This has the value of the batch's loss, and its gradient with respect to these pairs.
        gradients = self._batch_gradients[positions, :, : log_probs.shape[2]]
        scale = len(self._batch_indices) / len(indices)
        return self._batch_loss + scale * (gradients * (log_probs - log_probs.detach())).sum()

    def validate(self, step: int) -> dict[str, float]:
        indices = list(range(len(self.job.dataset.train), len(self.job.pairs)))
        pairs = self._get_pairs(indices)
        log_probs = self._gather_log_probs(indices)
        log_ratios = sum_log_probs(log_probs, pairs, self._config).cpu().numpy() - self._reference_log_probs[indices]
        chosen_rewards, rejected_rewards = self._config.beta * log_ratios.T
        margins_by_prompt = group_margins(chosen_rewards - rejected_rewards, get_prompt_keys(pairs))
        return {
            "val_loss": self._compute_loss(indices, log_probs).item(),
            "val_accuracy": compute_preference_accuracy(margins_by_prompt),
            "val_chosen_reward": float(chosen_rewards.mean()),
            "val_rejected_reward": float(rejected_rewards.mean()),
        }

    def _get_pairs(self, indices: Sequence[int]) -> list[Example]:
        return [self.job.pairs[index] for index in indices]

    def _compute_loss(
        self, indices: list[int], log_probs: torch.Tensor, batch_chosen_length: float | None = None
    ) -> torch.Tensor:
        pairs = self._get_pairs(indices)
        reference_log_probs = self._reference_log_probs[indices]
        return compute_pair_loss(
            self._trl_loss, self._config, pairs, log_probs, reference_log_probs, batch_chosen_length
        )

    @torch.no_grad()
    def _gather_log_probs(self, indices: list[int]) -> torch.Tensor:
        """Return the policy's log-probabilities of all `indices` on every rank, each of which computes its shard."""
        distributed = self.job.distributed
        micro_batch_size = self.job.micro_batch_plan.micro_batch_size
        pairs = self._get_pairs(indices)
        max_length = int(get_completion_lengths(pairs).max())
        log_probs = torch.zeros((len(pairs), 2, max_length), device=distributed.device)
        local_log_probs = log_probs[distributed.rank :: distributed.world_size]
        local_pairs = self.get_local_shard(pairs)
        self._engine.eval()
        with self.job.disable_compilation():
            for start in range(0, math.ceil(len(pairs) / distributed.world_size), micro_batch_size):
                if micro_batch := local_pairs[start : start + micro_batch_size]:
                    values = self._engine(pairs=micro_batch)
                    local_log_probs[start : start + micro_batch_size, :, : values.shape[2]] = values
                elif self.job.has_collective_forward:
                    self._engine(pairs=pairs[:1])
        distributed.all_reduce_sum(log_probs)
        return log_probs


def get_prompt_keys(pairs: Sequence[Example]) -> list[int]:
    return [pair.group_hashes.normalized for pair in pairs]
