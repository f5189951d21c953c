"""Loads this rank's training and validation sequences."""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.io.schemas import Shard
from norglm.pretrain.job import PretrainJob
from norglm.pretrain.position_loss import compute_position_metrics
from norglm.pretrain.preflight import list_validation_shards
from norglm.pretrain.run_options import read_run_options
from norglm.shards.order import PADDING_ID, read_validation_sequences
from norglm.shards.store import TokenStream
from norglm.tokenizer.vocabulary import read_token_byte_lengths


class TrainingBatchLoader:
    """Reads this rank's part of each global batch, one step ahead in a background thread."""

    def __init__(self, job: PretrainJob) -> None:
        self._batch_size = job.recipe.train.batch_size
        self._distributed = job.distributed
        data_seed = read_run_options(job.run_directory).data_seed
        self._mixture = job.mixture if data_seed is None else job.mixture.with_seed(data_seed)
        self._executor = ThreadPoolExecutor(1)
        self._prefetched_batches: dict[int, Future[torch.Tensor]] = {}

    def load_batch(self, step: int) -> torch.Tensor:
        """Return the token ids of `step` in host memory, and start reading those of the next step."""
        future = self._prefetched_batches.get(step) or self._executor.submit(self._read_batch, step)
        self._prefetched_batches = {step + 1: self._executor.submit(self._read_batch, step + 1)}
        return future.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _read_batch(self, step: int) -> torch.Tensor:
        distributed = self._distributed
        sample_indices = range((step - 1) * self._batch_size, step * self._batch_size)
        local_indices = sample_indices[distributed.rank :: distributed.world_size]
        sequences = torch.from_numpy(self._mixture.read_sequences(local_indices))
        if distributed.device.type == "cpu":
            return sequences
        with torch.cuda.device(distributed.device):  # A new thread starts on GPU 0, and would allocate memory there.
            return sequences.pin_memory()


class _ValidationGroup(NamedTuple):
    """This rank's sequences of one source or language, and the tokens and bytes that all ranks' sequences predict."""

    sequences: torch.Tensor
    token_counts: NDArray[np.int64]
    """The number of tokens at each position."""
    byte_counts: NDArray[np.int64]
    weight: float
    """The number of validation tokens that each measured token represents."""

    def compute_sums(self, compute_loss_sums: Callable[[torch.Tensor], torch.Tensor]) -> NDArray[np.float64]:
        loss_sums = compute_loss_sums(self.sequences).numpy(force=True)
        return self.weight * np.array([loss_sums, self.token_counts, self.byte_counts], np.float64)


class ValidationSet:
    """The same sequences at every validation, world size and mixture, so that runs on one corpus are comparable."""

    def __init__(self, job: PretrainJob) -> None:
        self._job = job
        self._token_byte_lengths = read_token_byte_lengths(Path(job.recipe.data) / "tokenizer")
        shards_by_source: dict[str, list[Shard]] = defaultdict(list)
        shards_by_language: dict[str, list[Shard]] = defaultdict(list)
        for shard in list_validation_shards(job.manifest):
            shards_by_source[shard.source].append(shard)
            shards_by_language[shard.lang].append(shard)
        self._sources = self._load_groups(shards_by_source)
        self._languages = self._load_groups(shards_by_language) if len(shards_by_language) > 1 else {}

    def compute_metrics(self, compute_loss_sums: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, float]:
        """Return the loss and bits per byte overall, and for each source and language if there are several.

        The overall values, and those by position, weight each source by its size. `compute_loss_sums` returns the
        loss at each position, summed over all ranks' sequences.
        """
        source_sums = {source: group.compute_sums(compute_loss_sums) for source, group in self._sources.items()}
        total_sums = np.sum(list(source_sums.values()), axis=0)
        metrics = _convert_sums_to_metrics(total_sums, "") | compute_position_metrics(*total_sums[:2])
        if len(source_sums) > 1:
            for source, sums in source_sums.items():
                metrics |= _convert_sums_to_metrics(sums, f"/{source}")
        for language, group in self._languages.items():
            metrics |= _convert_sums_to_metrics(group.compute_sums(compute_loss_sums), f"_language/{language}")
        return metrics

    def compute_overall_metrics(
        self, compute_loss_sums: Callable[[torch.Tensor], torch.Tensor], suffix: str
    ) -> dict[str, float]:
        """Return only the overall values of `compute_metrics`, with `suffix` appended to their names."""
        source_sums = [group.compute_sums(compute_loss_sums) for group in self._sources.values()]
        return _convert_sums_to_metrics(np.sum(source_sums, axis=0), suffix)

    def _load_groups(self, shards_by_name: dict[str, list[Shard]]) -> dict[str, _ValidationGroup]:
        """Give each group equally many sequences, if it has enough tokens."""
        recipe = self._job.recipe
        max_sequences = math.ceil(recipe.validation_sequence_count / len(shards_by_name))
        return {name: self._load_group(shards, max_sequences) for name, shards in shards_by_name.items()}

    def _load_group(self, shards: list[Shard], max_sequences: int) -> _ValidationGroup:
        job = self._job
        distributed = job.distributed
        stream = TokenStream(Path(job.recipe.data), shards, job.manifest.dtype)
        sequences = read_validation_sequences(stream, job.recipe.architecture.context, max_sequences)
        targets = sequences[:, 1:]
        is_token = targets != PADDING_ID
        # Every rank gets full micro-batches: one shape to compile, and equally many forward passes.
        padding_count = -len(sequences) % (distributed.world_size * job.micro_batch_size)
        sequences = np.pad(sequences, ((0, padding_count), (0, 0)), constant_values=PADDING_ID)
        return _ValidationGroup(
            sequences=torch.from_numpy(sequences[distributed.rank :: distributed.world_size].copy()),
            token_counts=is_token.sum(0),
            byte_counts=(self._token_byte_lengths[targets] * is_token).sum(0),
            weight=(len(stream) - 1) / is_token.sum(),
        )


def _convert_sums_to_metrics(sums: NDArray[np.float64], suffix: str) -> dict[str, float]:
    nats, token_count, byte_count = sums.sum(1).tolist()
    return {f"val_loss{suffix}": nats / token_count, f"val_bpb{suffix}": nats / math.log(2) / max(byte_count, 1)}
