"""The loss and validation of the reward model."""

import itertools
import statistics
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from norglm.finetune.job import FinetuneJob
from norglm.finetune.prompt_module import MicroBatch, PromptModule
from norglm.finetune.sampler import EpochSampler
from norglm.metrics.preferences import compute_preference_accuracy
from norglm.models.batching import copy_to_device
from norglm.models.factory import unwrap_model
from norglm.models.shared_prefix import CompletionGroup, compute_scores
from norglm.rlhf.scoring import score_groups
from norglm.training.optimizer import ShardedOptimizer

# Pairs determine only the differences between scores. This term keeps the scores themselves near 0.
_CENTERING_COEFFICIENT = 0.01


class PreferenceExample(NamedTuple):
    """The token ids of one prompt and of its completions, and the preferences among those."""

    prompt_ids: NDArray[np.int32]
    completions: list[list[int]]
    pairs: list[tuple[int, int]]
    """The indices in `completions` of each pair's chosen and rejected completion."""
    text_lengths: list[int]
    """The length of each completion in characters."""
    is_truncated: bool

    def count_tokens(self) -> int:
        return len(self.prompt_ids) + sum(map(len, self.completions))


class RewardModule(PromptModule):
    def __init__(
        self,
        job: FinetuneJob,
        model: Any,
        optimizer: ShardedOptimizer,
        new_parameter_names: Collection[str],
        train_examples: list[PreferenceExample],
        held_out_examples: list[PreferenceExample],
    ) -> None:
        batch_size = job.recipe.train.batch_size
        super().__init__(job, EpochSampler(train_examples, batch_size, job.recipe.seed, PreferenceExample.count_tokens))
        self._model = unwrap_model(model)
        self._optimizer = optimizer
        self._new_parameter_names = new_parameter_names
        self._held_out_examples = held_out_examples

    def initialize_weights(self) -> None:
        self.job.initialize_new_parameters(self._new_parameter_names, self._optimizer)

    def compute_mean_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        """Return the Bradley-Terry loss, averaged over each prompt's pairs and then over the prompts.

        TRL's reward loss averages over all pairs, which would favour prompts that have many.
        """
        examples = micro_batch.examples
        device = self.job.distributed.device
        pair_counts = np.array([len(example.pairs) for example in examples])
        first_score_indices = np.cumsum([0, *(len(example.completions) for example in examples[:-1])])
        pair_indices = np.concatenate([example.pairs for example in examples])
        pair_indices += first_score_indices.repeat(pair_counts)[:, None]
        pair_weights = (1 / (pair_counts * len(examples))).repeat(pair_counts).astype(np.float32)

        scores = compute_scores(self._model, _build_completion_groups(examples))
        chosen, rejected = scores[copy_to_device(pair_indices, device)].unbind(1)
        losses = _CENTERING_COEFFICIENT * (chosen + rejected).square() - functional.logsigmoid(chosen - rejected)
        return losses.dot(copy_to_device(pair_weights, device))

    def validate(self, step: int) -> dict[str, float]:
        margins_by_rank = self.job.distributed.run_on_all_processes(self._compute_local_margins)
        margins = list(itertools.chain.from_iterable(margins_by_rank))
        loss = statistics.fmean(np.logaddexp(0, -prompt_margins).mean() for prompt_margins in margins)
        return {"val_loss": loss, "val_accuracy": compute_preference_accuracy(margins)}

    def _compute_local_margins(self) -> list[NDArray[np.float64]]:
        examples = self.get_local_shard(self._held_out_examples)
        micro_batch_size = self.job.micro_batch_plan.micro_batch_size
        scores = score_groups(self._model, _build_completion_groups(examples), micro_batch_size)
        return list(map(compute_margins, scores, examples))


def compute_margins(scores: Sequence[float], example: PreferenceExample) -> NDArray[np.float64]:
    """Return the chosen completion's score minus the rejected one's, for each pair of `example`."""
    return np.array([scores[chosen] - scores[rejected] for chosen, rejected in example.pairs], np.float64)


def _build_completion_groups(examples: Sequence[PreferenceExample]) -> list[CompletionGroup]:
    return [CompletionGroup(example.prompt_ids.tolist(), example.completions) for example in examples]
