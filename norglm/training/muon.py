"""Muon on ZeRO partitions, with the update of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`.

Orthogonalisation needs a complete matrix, so each matrix that ZeRO has split is gathered on one of the ranks.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from norglm.distributed.context import DistributedContext
from norglm.training.deepspeed_adapter import ParameterShard

# Matrices of one shape are batched, because launching a kernel for a small one takes longer than running it.
_MAX_BATCH_NUMEL = {"cpu": 2**22, "cuda": 2**26}


def orthogonalize_matrices(matrices: torch.Tensor, iteration_count: int) -> torch.Tensor:
    """Apply Newton-Schulz iterations to a batch. Five bring every singular value near 1 (Jordan et al., 2024)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(iteration_count):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.mT if is_tall else wide


class Muon:
    def __init__(
        self, shards: list[ParameterShard], distributed: DistributedContext, dtype: torch.dtype, iteration_count: int
    ) -> None:
        self._distributed = distributed
        self._dtype = dtype
        self._iteration_count = iteration_count
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._numel_by_rank: dict[str, list[int]] = {}
        for rank, rank_shards in enumerate(distributed.all_gather_object(shards)):
            for shard in rank_shards:
                self._shapes[shard.name] = shard.shape
                self._numel_by_rank.setdefault(shard.name, [0] * distributed.world_size)[rank] = shard.numel
        split_names = [name for name, numels in self._numel_by_rank.items() if max(numels) < sum(numels)]
        self._local_batches: list[Sequence[str]] = []
        for shape in dict.fromkeys(shard.shape for shard in shards):
            local_names = [shard.name for shard in shards if shard.shape == shape and shard.name not in split_names]
            batch_size = max(1, _MAX_BATCH_NUMEL[distributed.device.type] // math.prod(shape))
            self._local_batches += itertools.batched(local_names, batch_size)
        split_names.sort(key=self._shapes.__getitem__)  # Equal shapes in one exchange take equally long on all ranks.
        self._exchange_groups = list(itertools.batched(split_names, distributed.world_size))

    def compute_updates(self, directions: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield this rank's shard of each update, given its shards of the momentum `directions`."""
        # The exchanges come first, so that no rank waits while another processes its local matrices.
        for group_names in self._exchange_groups:
            yield from self._compute_split_updates(group_names, directions)
        for names in self._local_batches:
            batch = torch.stack([directions[name].to(self._distributed.device, self._dtype) for name in names])
            yield from zip(names, self._orthogonalize_and_scale(batch, self._shapes[names[0]]), strict=True)

    def _orthogonalize_and_scale(self, directions: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        updates = orthogonalize_matrices(directions.view(-1, *shape), self._iteration_count).flatten(1)
        # The scale matches the RMS of an AdamW update, so that the two share a learning rate (Liu et al., 2025).
        return updates.mul_(0.2 * math.sqrt(max(shape)))

    def _compute_split_updates(
        self, names: Sequence[str], directions: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the matrix `names[n]` on rank n, which sends every rank its shard of the update."""
        rank = self._distributed.rank
        world_size = self._distributed.world_size
        has_matrix = rank < len(names)
        send_sizes = [self._numel_by_rank[name][rank] for name in names] + [0] * (world_size - len(names))
        receive_sizes = self._numel_by_rank[names[rank]] if has_matrix else [0] * world_size
        buffer = torch.empty(sum(send_sizes), dtype=self._dtype, device=self._distributed.device)
        views = {name: view for name, view in zip(names, buffer.split(send_sizes), strict=False) if len(view)}
        for name, view in views.items():
            view.copy_(directions[name])
        matrix = buffer.new_empty(sum(receive_sizes))
        dist.all_to_all_single(matrix, buffer, receive_sizes, send_sizes)
        update = self._orthogonalize_and_scale(matrix, self._shapes[names[rank]])[0] if has_matrix else matrix
        dist.all_to_all_single(buffer, update, send_sizes, receive_sizes)
        yield from views.items()
