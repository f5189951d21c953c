"""Chooses the micro-batch size and activation checkpointing from a memory estimate. See docs/finetuning.md."""

import math
from dataclasses import dataclass, replace
from typing import Self

from norglm.distributed.context import DistributedContext
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.hardware import CPU_PROCESS_BYTES, GIB, Device
from norglm.models.architecture import ModelDimensions, get_loss_chunk_size
from norglm.training.deepspeed_config import get_reduce_bucket_size

_USABLE_MEMORY_FRACTION = 0.85  # The remainder covers fragmentation and the error of the estimate.
_QUANTIZED_BYTES_PER_PARAMETER = 0.52  # 4 bits, plus the quantization scales.


@dataclass(frozen=True)
class MicroBatchPlan:
    micro_batch_size: int
    gradient_accumulation_steps: int
    activation_checkpointing: bool

    @classmethod
    def split_batch(cls, local_batch_size: int, max_micro_batch_size: int, activation_checkpointing: bool) -> Self:
        """Split one rank's batch evenly into the minimum number of micro-batches of at most `max_micro_batch_size`."""
        micro_batch_count = math.ceil(local_batch_size / max_micro_batch_size)
        return cls(math.ceil(local_batch_size / micro_batch_count), micro_batch_count, activation_checkpointing)

    @classmethod
    def merge_plans(cls, plans: list[Self]) -> Self:
        """Return a plan that fits on every rank, given the plan of each."""
        smallest_plan = max(plans, key=lambda plan: plan.gradient_accumulation_steps)
        return replace(smallest_plan, activation_checkpointing=any(plan.activation_checkpointing for plan in plans))


@dataclass(frozen=True)
class MemoryBudget:
    """The device memory of one process."""

    device: Device
    dimensions: ModelDimensions
    bytes_per_value: int
    total_bytes: int
    fixed_bytes: int
    """The memory that does not depend on the micro-batch: weights, gradients, optimizer state and buffers."""

    @classmethod
    def from_recipe(
        cls,
        recipe: FinetuneRecipe,
        dimensions: ModelDimensions,
        trainable_parameter_count: int,
        device: Device,
        distributed: DistributedContext,
    ) -> Self:
        bytes_per_value = 2 if recipe.resolve_precision(device) == "bf16" else 4
        total_bytes = device.memory if device.is_gpu else device.memory // distributed.local_world_size
        fixed_bytes = _estimate_fixed_bytes(
            recipe, dimensions, trainable_parameter_count, bytes_per_value, device, distributed.world_size
        )
        return cls(device, dimensions, bytes_per_value, total_bytes, fixed_bytes)

    @property
    def free_bytes(self) -> int:
        """The memory that is available for activations."""
        return int(_USABLE_MEMORY_FRACTION * self.total_bytes) - self.fixed_bytes

    def estimate_activation_bytes(self, token_count: int, activation_checkpointing: bool) -> int:
        values_per_token = self.dimensions.count_activations_per_token(activation_checkpointing)
        return self.bytes_per_value * token_count * values_per_token

    def build_memory_error(self, required_bytes: int, remedies: dict[str, bool]) -> UserError:
        """Return the error for `required_bytes` beyond `fixed_bytes`. `remedies` maps advice to whether it applies."""
        required_gib = (self.fixed_bytes + required_bytes) / _USABLE_MEMORY_FRACTION / GIB
        return UserError(
            f"This run needs about {required_gib:.1f} GiB in each process, "
            f"and {self.device.name} has {self.total_bytes / GIB:.1f} GiB. "
            f"Try {', or '.join(remedy for remedy, applies in remedies.items() if applies)}."
        )


def plan_micro_batches(
    recipe: FinetuneRecipe,
    dimensions: ModelDimensions,
    trainable_parameter_count: int,
    max_example_length: int,
    device: Device,
    distributed: DistributedContext,
) -> MicroBatchPlan:
    """Plan for micro-batches in which every example has `max_example_length` tokens, so that every step fits."""
    budget = MemoryBudget.from_recipe(recipe, dimensions, trainable_parameter_count, device, distributed)
    requested_size = recipe.train.micro_batch
    local_batch_size = math.ceil(recipe.train.batch_size / distributed.world_size)
    min_size = min(requested_size or 1, local_batch_size)

    activation_checkpointing = recipe.activation_checkpointing
    if activation_checkpointing is None:
        activation_checkpointing = (
            budget.free_bytes // budget.estimate_activation_bytes(max_example_length, False) < min_size
        )
    bytes_per_example = budget.estimate_activation_bytes(max_example_length, activation_checkpointing)
    max_size = budget.free_bytes // bytes_per_example
    if max_size < min_size:
        remedies = {
            "activation_checkpointing=true": not activation_checkpointing,
            "a smaller train.micro_batch": min_size > 1,
            "method=lora": recipe.method == "full",
            "method=qlora": recipe.method == "lora",
            "zero.stage=3 on more GPUs": recipe.method != "qlora",
            "a smaller task.max_tokens": True,
        }
        raise budget.build_memory_error(min_size * bytes_per_example, remedies)
    micro_batch_size = requested_size or min(max_size, count_saturating_examples(device, max_example_length))
    return MicroBatchPlan.split_batch(local_batch_size, micro_batch_size, activation_checkpointing)


def count_saturating_examples(device: Device, example_tokens: int) -> int:
    """Return the micro-batch size beyond which the matrix kernels get no faster."""
    return max((16_384 if device.is_gpu else 4096) // example_tokens, 1)


def _estimate_fixed_bytes(
    recipe: FinetuneRecipe,
    dimensions: ModelDimensions,
    trainable_parameter_count: int,
    bytes_per_value: int,
    device: Device,
    world_size: int,
) -> int:
    embedding_size = dimensions.vocab_size * dimensions.hidden_size
    block_size = dimensions.block_parameter_count

    weight_bytes = bytes_per_value * dimensions.parameter_count
    if recipe.method == "qlora":  # The blocks are quantized, and one at a time is dequantized.
        saved_bytes = int((bytes_per_value - _QUANTIZED_BYTES_PER_PARAMETER) * (dimensions.layer_count * block_size))
        weight_bytes += bytes_per_value * block_size - saved_bytes
    elif recipe.zero.stage == 3:  # This rank's shard, and the parameters that are gathered at the same time.
        weight_bytes = weight_bytes // world_size + bytes_per_value * (2 * embedding_size + 3 * block_size)

    # Master weights, two moments and two copies of the gradient, in fp32. Offloading leaves one copy on the GPU.
    state_bytes_per_parameter = 4 if recipe.zero.offload and device.is_gpu else 20
    state_bytes = state_bytes_per_parameter * trainable_parameter_count // world_size
    state_bytes += 16 * get_reduce_bucket_size(trainable_parameter_count)
    if recipe.zero.stage == 1:  # It also keeps unsharded gradients.
        state_bytes += 6 * trainable_parameter_count
    if recipe.method == "full" or recipe.task.uses_chat_template:  # A template's tokens need the same gradient.
        state_bytes += 8 * embedding_size

    logit_bytes = 10 * get_loss_chunk_size(device.is_gpu) * dimensions.vocab_size if recipe.task.answer else 0
    process_bytes = 2 * GIB if device.is_gpu else CPU_PROCESS_BYTES
    return weight_bytes + state_bytes + logit_bytes + process_bytes
