"""All access to DeepSpeed's private attributes. tests/training/test_deepspeed_contract.py checks what it assumes.

DeepSpeed is imported inside the functions, because checkpoint readers use this module and the import takes seconds.
"""

import logging
import math
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from norglm.training.gradient_buffer import FlatGradientBuffer


def init_deepspeed(timeout: timedelta) -> None:
    """Make DeepSpeed use the existing process group. Every rank must call this; later calls do nothing."""
    import deepspeed

    deepspeed.logger.setLevel(logging.ERROR)
    # These warnings concern DeepSpeed's own calls, which users cannot change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On a CPU DeepSpeed would spend 40 s compiling this operator, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_init_required=False)
    if deepspeed.utils.groups._WORLD_GROUP is None:
        # DeepSpeed would create this clone of the world group with the backend's default timeout: 10 minutes for NCCL.
        deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=timeout)


def destroy_engine(deepspeed_engine: Any) -> None:
    """Remove the references through which DeepSpeed would keep the model in memory."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    FWD_MODULE_STACK.clear()  # ZeRO 3 leaves modules there when a forward pass raises.
    deepspeed_engine.destroy()


def get_unsharded_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return the shape of `parameter`. Under ZeRO 3 its `shape` is that of an empty placeholder."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def gather_parameter(parameter: torch.Tensor) -> torch.Tensor:
    """Return the unsharded values of `parameter`. Under ZeRO 3 every rank must call this, and gets a copy.

    Unlike DeepSpeed's `GatheredParameters`, it leaves ZeRO's record of the gathered parameters unchanged.
    """
    shard = getattr(parameter, "ds_tensor", None)
    if shard is None:
        return parameter.detach()
    shards = shard.new_empty(dist.get_world_size(), len(shard))
    dist.all_gather(list(shards), shard.detach())
    shape = get_unsharded_shape(parameter)
    values: torch.Tensor = shards.flatten()[: math.prod(shape)].view(shape)
    return values


def count_trainable_parameters(model: nn.Module) -> int:
    """Return the number of elements that require a gradient, also if ZeRO 3 has sharded them."""
    trainable_parameters = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trainable_parameters)


@dataclass(frozen=True)
class ParameterShard:
    """Elements `start` to `stop` of a flattened parameter, which are at `offset` in this rank's flat tensors."""

    name: str
    shape: tuple[int, ...]
    start: int
    stop: int
    offset: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def get_view(self, flat_tensor: torch.Tensor) -> torch.Tensor:
        """Return this shard's part of the rank's flat master weights or gradients."""
        return flat_tensor[self.offset : self.offset + self.numel]


class ZeroPartition:
    """The fp32 master weights that this rank updates, for a DeepSpeed engine with a single parameter group."""

    def __init__(self, deepspeed_engine: Any, parameters: dict[str, nn.Parameter]) -> None:
        self.parameters = parameters
        self._engine = deepspeed_engine
        self._zero_optimizer = deepspeed_engine.optimizer
        self._is_stage_3 = deepspeed_engine.zero_optimization_stage() == 3
        self.master_weights: torch.Tensor
        if self._is_stage_3:
            (self.master_weights,) = self._zero_optimizer.fp32_partitioned_groups_flat
        else:
            (self.master_weights,) = self._zero_optimizer.optimizer.param_groups[0]["params"]
        shards = (self._find_shard(name, parameter) for name, parameter in parameters.items())
        self.shards = [shard for shard in shards if shard and shard.numel > 0]

    def _find_shard(self, name: str, parameter: Any) -> ParameterShard | None:
        shape = get_unsharded_shape(parameter)
        if self._is_stage_3:  # Each parameter is padded at its end and split evenly.
            _, offset, shard_numel = self._zero_optimizer.grad_position[self._zero_optimizer.get_param_id(parameter)]
            start = dist.get_rank() * shard_numel
            return ParameterShard(name, shape, start, min(start + shard_numel, parameter.ds_numel), offset)
        # Stages 1 and 2 concatenate the parameters and split the result, so a rank may own nothing of this one.
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        fragment = mapping.lp_fragment_address
        offset = mapping.hp_fragment_address.start
        return ParameterShard(name, shape, fragment.start, fragment.start + fragment.numel, offset)

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Update the model's weights from master weights that were changed outside DeepSpeed's `step`."""
        if not self._is_stage_3:
            self._zero_optimizer.update_lp_params()
            return
        self._engine.empty_partition_cache()
        for shard in self.shards:
            parameter: Any = self.parameters[shard.name]
            parameter.ds_tensor[: shard.numel] = shard.get_view(self.master_weights)

    def create_gradient_buffer(self, reduce_dtype: torch.dtype, compiled: bool) -> FlatGradientBuffer:
        """Replace DeepSpeed's gradient hooks with a buffer. This needs ZeRO stage 1 or 2 without offloading."""
        (flat_weights,) = self._zero_optimizer.bit16_groups_flat
        (parameters,) = self._zero_optimizer.bit16_groups
        for hook in self._zero_optimizer._grad_acc_hooks:
            hook.remove()
        bucket_numel = self._zero_optimizer.reduce_bucket_size
        buffer = FlatGradientBuffer(flat_weights, parameters, bucket_numel, reduce_dtype, compiled)
        self.master_weights.grad = buffer.local_shard
        return buffer
