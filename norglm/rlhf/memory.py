"""Plans the micro-batch size and the KV cache size from the device's memory."""

from dataclasses import dataclass

from norglm.distributed.context import DistributedContext
from norglm.finetune.job import ModelSummary
from norglm.finetune.memory import MemoryBudget, count_saturating_examples
from norglm.hardware import Device
from norglm.models import loss, packing
from norglm.models.base_model import BaseModelInfo
from norglm.rlhf.config import TrainingStepRecipe

_BYTES_PER_LOGIT = 20  # For the fp32 copies and their gradients.
_MAX_GPU_CACHE_CAPACITY = 2**18
_MAX_CPU_CACHE_CAPACITY = 2**16


@dataclass(frozen=True)
class MemoryPlan:
    activation_checkpointing: bool
    max_micro_batch_size: int
    """The maximum number of prompts in a micro-batch, each with all its completions."""
    cache_capacity: int
    """The number of tokens that the KV cache could hold if its dtype had one byte per value."""


def plan_memory(
    recipe: TrainingStepRecipe,
    base_model: BaseModelInfo,
    device: Device,
    distributed: DistributedContext,
    *,
    max_prompt_length: int,
    max_completion_length: int,
    completions_per_prompt: int,
    reward_parameter_count: int | None = None,
    encoder_bytes: int = 0,
    length_key: str = "task.max_tokens",
) -> MemoryPlan:
    """Plan for the `rl` step, whose `recipe` this is. It needs the most memory, as it also holds the reward models.

    `reward_parameter_count` is their total size, by default that of the policy. `length_key` is for error messages.
    """
    model_summary = ModelSummary.from_base_model(base_model, (), recipe.task, recipe)
    dimensions = model_summary.dimensions
    budget = MemoryBudget.from_recipe(recipe, dimensions, model_summary.trainable_parameter_count, device, distributed)
    if reward_parameter_count is None:
        reward_parameter_count = dimensions.parameter_count
    # The budget already accounts for the policy.
    frozen_model_bytes = budget.bytes_per_value * reward_parameter_count + encoder_bytes
    available_bytes = budget.free_bytes - frozen_model_bytes

    completion_tokens = completions_per_prompt * max_completion_length
    prompt_copies = 1 if packing.can_pack(base_model.config) else completions_per_prompt
    group_tokens = prompt_copies * max_prompt_length + completion_tokens
    logit_rows = completion_tokens
    if dimensions.has_fused_loss:
        logit_rows = min(logit_rows, loss.get_max_chunk_size(dimensions.vocab_size, device.is_gpu))
    logit_bytes = _BYTES_PER_LOGIT * logit_rows * dimensions.vocab_size

    activation_checkpointing = recipe.activation_checkpointing
    if activation_checkpointing is None:
        uncheckpointed_bytes = budget.estimate_activation_bytes(group_tokens, activation_checkpointing=False)
        activation_checkpointing = uncheckpointed_bytes + logit_bytes > available_bytes
    group_bytes = budget.estimate_activation_bytes(group_tokens, activation_checkpointing) + logit_bytes
    max_group_count = available_bytes // group_bytes
    if max_group_count < 1:
        remedies = {
            "activation_checkpointing=true": not activation_checkpointing,
            f"a smaller {length_key} or model": True,
        }
        raise budget.build_memory_error(frozen_model_bytes + group_bytes, remedies)

    cache_capacity = available_bytes // (2 * dimensions.layer_count * dimensions.hidden_size)
    return MemoryPlan(
        activation_checkpointing=activation_checkpointing,
        max_micro_batch_size=min(max_group_count, count_saturating_examples(device, group_tokens)),
        cache_capacity=min(cache_capacity, _MAX_GPU_CACHE_CAPACITY if device.is_gpu else _MAX_CPU_CACHE_CAPACITY),
    )
