"""Selects the examples of each step. The selection depends only on the seed and the step, so any step can resume."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from norglm.finetune.examples import Example


class _Epoch(NamedTuple):
    permutation: NDArray[np.int64]
    token_offsets: NDArray[np.int64]
    """The number of tokens that precede each position of `permutation`."""


class EpochSampler[T]:
    """Reshuffles `examples` in every epoch. A batch may span two epochs, so that each has `batch_size` examples."""

    def __init__(
        self,
        examples: Sequence[T],
        batch_size: int,
        seed: int,
        count_tokens: Callable[[Any], int] = lambda example: len(example.token_ids),
    ) -> None:
        lengths = np.fromiter(map(count_tokens, examples), np.int64, len(examples))

        @lru_cache(maxsize=4)
        def get_epoch(epoch_index: int) -> _Epoch:
            permutation = np.random.default_rng([seed, epoch_index]).permutation(len(examples))
            return _Epoch(permutation, np.concatenate([[0], lengths[permutation].cumsum()]))

        self._examples = examples
        self._batch_size = batch_size
        self._get_epoch = get_epoch
        self._tokens_per_epoch = int(lengths.sum())

    def get_batch(self, step: int) -> list[T]:
        """Return the global batch of `step`, which counts from 1."""
        batch = []
        for sample_index in range((step - 1) * self._batch_size, step * self._batch_size):
            epoch_index, position = divmod(sample_index, len(self._examples))
            batch.append(self._examples[self._get_epoch(epoch_index).permutation[position]])
        return batch

    def get_permutation(self, epoch_index: int) -> NDArray[np.int64]:
        """Return the order of the examples in an epoch, as indices. Epochs count from 0."""
        return self._get_epoch(epoch_index).permutation

    def count_tokens_through(self, step: int) -> int:
        """Return the total number of tokens in the batches of steps 1 to `step`."""
        epoch_index, position = divmod(step * self._batch_size, len(self._examples))
        return epoch_index * self._tokens_per_epoch + int(self._get_epoch(epoch_index).token_offsets[position])


def shard_batch(examples: Sequence[Example], rank: int, world_size: int, micro_batch_size: int) -> list[list[Example]]:
    """Return the micro-batches of `rank`, each with examples of similar length.

    Every rank gets the same number of micro-batches, so the last one may be empty.
    """
    local_examples = sorted(examples, key=lambda example: -len(example.token_ids))[rank::world_size]
    max_local_count = math.ceil(len(examples) / world_size)
    return [local_examples[start : start + micro_batch_size] for start in range(0, max_local_count, micro_batch_size)]
