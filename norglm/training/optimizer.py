"""Gradient clipping, AdamW and Muon on one rank's ZeRO partition, with the state indexed by parameter name.

DeepSpeed's own clipping synchronises the GPU at every step, and its Muon includes the embeddings and clips too late.
So the engine only reduces the gradients, and this optimizer does the rest on the device.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.adamw import adamw

from norglm.distributed.context import DistributedContext
from norglm.training.config import OptimizerConfig
from norglm.training.deepspeed_adapter import ParameterShard, ZeroPartition
from norglm.training.muon import Muon

_NORM_CHUNK_NUMEL = 2**24  # A longer fp32 sum loses precision on a CPU.


@dataclass(frozen=True)
class ParameterRoles:
    """The names of the parameters that the optimizer treats specially."""

    hidden_matrices: Collection[str] = ()
    """Updated by Muon if `optimizer.name` is `muon`. All other parameters use AdamW."""
    embeddings: Collection[str] = ()
    """The only parameters that an embeddings-only step updates."""
    lr_scales: Mapping[str, float] = field(default_factory=dict)
    """A factor for the learning rate of each listed parameter."""


class ShardedOptimizer(torch.optim.Optimizer):
    def __init__(
        self, parameters: Iterable[torch.Tensor], config: OptimizerConfig, distributed: DistributedContext
    ) -> None:
        # A single group, so that DeepSpeed passes all of this rank's gradients in one call to `step`.
        super().__init__(parameters, {"lr": config.lr})
        self._config = config
        self._distributed = distributed

    def allocate_state(self, partition: ZeroPartition, roles: ParameterRoles, muon_dtype: torch.dtype) -> None:
        """Allocate the moments, once DeepSpeed has partitioned the parameters. Muon iterates in `muon_dtype`."""
        self._master_weights = partition.master_weights
        self._roles = roles
        uses_muon = self._config.name == "muon"
        self._muon = None
        self._muon_shards: list[ParameterShard] = []
        self._adamw_shards: list[ParameterShard] = []
        self.shard_states: dict[ParameterShard, dict[str, torch.Tensor]] = {}
        """The fp32 master weight and the moments of each shard. Their keys are stored in checkpoints."""
        for shard in partition.shards:
            if uses_muon and shard.name in roles.hidden_matrices:
                self._muon_shards.append(shard)
                moment_names = ["momentum"]
            else:
                self._adamw_shards.append(shard)
                moment_names = ["exp_avg", "exp_avg_sq"]
            weight = shard.get_view(self._master_weights.detach())
            self.shard_states[shard] = {"weight": weight} | {name: torch.zeros_like(weight) for name in moment_names}
        if uses_muon:
            self._muon = Muon(self._muon_shards, self._distributed, muon_dtype, self._config.ns_steps)
        self.update_count = self._master_weights.new_zeros(())
        """The number of steps that were not skipped. fp32 counts exactly up to 16 million, as in torch's AdamW."""

    def begin_step(self, learning_rate: float, embeddings_only: bool) -> None:
        """Set the learning rate of the next call to `step`."""
        self._embedding_learning_rate = learning_rate
        # The frozen weights still accumulate moments, so that their first updates are well scaled.
        self._learning_rate = 0.0 if embeddings_only else learning_rate
        # Where DeepSpeed computes the norm itself, it skips a non-finite step without calling `step`.
        self.grad_norm = torch.full((), torch.nan, device=self._distributed.device)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Clip the gradients and update the master weights, unless the gradient norm is not finite."""
        grad = self._master_weights.grad
        assert grad is not None
        squared_norm = torch.stack([chunk.dot(chunk) for chunk in grad.split(_NORM_CHUNK_NUMEL)]).sum()
        squared_norm = squared_norm.to(self._distributed.device)
        self._distributed.all_reduce_sum(squared_norm)
        self.grad_norm = squared_norm.sqrt()
        norm = self.grad_norm.to(grad.device)
        max_norm = self._config.clip
        clip_divisor = ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else torch.ones_like(norm)
        is_finite = norm.isfinite().float()
        for (learning_rate, weight_decay), shards in self._group_adamw_shards().items():
            self._apply_adamw(shards, learning_rate, weight_decay, grad, clip_divisor, is_finite)
        if self._muon:
            self._apply_muon(self._muon, grad, clip_divisor, is_finite)
        self.update_count += is_finite

    def _group_adamw_shards(self) -> dict[tuple[float, float], list[ParameterShard]]:
        """Group the shards by learning rate and weight decay."""
        groups = defaultdict(list)
        for shard in self._adamw_shards:
            weight_decay = self._config.weight_decay if len(shard.shape) > 1 else 0.0  # Norms and biases have none.
            is_embedding = shard.name in self._roles.embeddings
            learning_rate = self._embedding_learning_rate if is_embedding else self._learning_rate
            scale = self._roles.lr_scales.get(shard.name, 1.0)
            groups[learning_rate * scale, weight_decay / scale].append(shard)  # All weights decay at the same rate.
        return groups

    def _apply_adamw(
        self,
        shards: list[ParameterShard],
        learning_rate: float,
        weight_decay: float,
        grad: torch.Tensor,
        clip_divisor: torch.Tensor,
        is_finite: torch.Tensor,
    ) -> None:
        adamw(
            params=[self.shard_states[shard]["weight"] for shard in shards],
            grads=[shard.get_view(grad) for shard in shards],
            exp_avgs=[self.shard_states[shard]["exp_avg"] for shard in shards],
            exp_avg_sqs=[self.shard_states[shard]["exp_avg_sq"] for shard in shards],
            max_exp_avg_sqs=[],
            state_steps=list(self.update_count.repeat(len(shards))),
            fused=True,
            grad_scale=clip_divisor,  # The kernel's loss scaling inputs implement clipping and skipping at no cost.
            found_inf=1 - is_finite,
            lr=learning_rate,
            beta1=self._config.beta1,
            beta2=self._config.beta2,
            eps=self._config.epsilon,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
        )

    def _apply_muon(self, muon: Muon, grad: torch.Tensor, clip_divisor: torch.Tensor, is_finite: torch.Tensor) -> None:
        # In a skipped step both factors are 0, so the host need not read `is_finite`.
        beta = self._config.momentum
        gradient_weight = is_finite * (1 - beta)
        learning_rate = is_finite * self._learning_rate
        weights = {}
        directions = {}
        for shard in self._muon_shards:
            clipped_grad = shard.get_view(grad).div_(clip_divisor).nan_to_num_(0.0, 0.0, 0.0)
            momentum = self.shard_states[shard]["momentum"].lerp_(clipped_grad, gradient_weight)
            directions[shard.name] = clipped_grad.lerp_(momentum, beta)  # Nesterov momentum.
            weights[shard.name] = self.shard_states[shard]["weight"]
        decay_factor = 1 - learning_rate * self._config.weight_decay
        for name, update in muon.compute_updates(directions):
            weights[name].mul_(decay_factor).addcmul_(update.to(grad.device), learning_rate, value=-1)
