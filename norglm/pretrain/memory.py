"""Estimates the memory that a run needs, and finds settings that fit. docs/pretraining.md describes the method."""

from collections.abc import Iterator
from typing import NamedTuple

from norglm.hardware import CPU_PROCESS_BYTES, GIB, Device, get_device_by_name
from norglm.models.architecture import ModelDimensions, get_loss_chunk_size
from norglm.pretrain.config import PretrainRecipe
from norglm.training.config import ZeroConfig
from norglm.training.deepspeed_config import get_reduce_bucket_size

_ESTIMATE_MARGIN = 0.15
_SATURATING_TOKEN_COUNT = 16_384  # A larger micro-batch makes the matrix kernels no faster.


class _MemoryStrategy(NamedTuple):
    zero_stage: int
    activation_checkpointing: bool
    offload: bool


# The fastest is first. Activation checkpointing costs a third more FLOPs. ZeRO 3 gathers every weight twice per
# micro-batch, and is compiled only with activation checkpointing.
_STRATEGIES = (
    _MemoryStrategy(1, activation_checkpointing=False, offload=False),
    _MemoryStrategy(2, activation_checkpointing=False, offload=False),
    _MemoryStrategy(2, activation_checkpointing=True, offload=False),
    _MemoryStrategy(3, activation_checkpointing=True, offload=False),
    _MemoryStrategy(3, activation_checkpointing=True, offload=True),
)


def estimate_device_memory(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> dict[str, int]:
    """Return the estimated peak bytes on one device, by category. On a CPU this is the sum over all processes."""
    element_bytes = _get_element_bytes(recipe, device)
    compiled = device.is_gpu and recipe.should_compile(device, dimensions)
    token_count = recipe.get_micro_batch_size(world_size) * dimensions.sequence_length
    activations_per_token = dimensions.count_activations_per_token(recipe.activation_checkpointing, compiled)
    score_bytes = _estimate_score_bytes(recipe, dimensions, token_count, element_bytes)
    estimates = {
        "weights": element_bytes * _count_weight_elements(recipe, dimensions, device, world_size),
        "optimizer": _estimate_optimizer_bytes(recipe, dimensions, device, world_size),
        "gradients": _estimate_gradient_bytes(recipe, dimensions, device, world_size),
        "activations": element_bytes * token_count * activations_per_token + score_bytes,
        "loss": _estimate_loss_bytes(dimensions, device, token_count, element_bytes, compiled),
    }
    if not device.is_gpu:
        estimates["runtime"] = CPU_PROCESS_BYTES
        return {category: byte_count * world_size for category, byte_count in estimates.items()}
    # The proportional term is for fragmentation, which is lower if every step repeats the same allocations.
    if compiled and recipe.uses_gradient_buffer(world_size):
        estimates["runtime"] = 2 * GIB + sum(estimates.values()) // 20
    else:
        estimates["runtime"] = 3 * GIB + sum(estimates.values()) // 10
    return estimates


def estimate_host_memory(recipe: PretrainRecipe, dimensions: ModelDimensions, world_size: int) -> int:
    """Return the bytes of host memory that offloading needs for each GPU."""
    if not recipe.zero.offload:
        return 0
    shard_numel = dimensions.parameter_count // world_size
    # Master weights, gradients and a staging buffer are pinned, and torch rounds pinned sizes up to a power of two.
    pinned_tensor_bytes = 1 << (4 * shard_numel - 1).bit_length()
    return 8 * shard_numel + 3 * pinned_tensor_bytes


def find_fastest_settings(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> PretrainRecipe | None:
    """Return the fastest variant of `recipe` that fits with a margin, or else the fastest that fits at all."""
    # Below stage 3, DeepSpeed holds every weight twice while it flattens them.
    can_flatten = 2 * _get_element_bytes(recipe, device) * dimensions.parameter_count < device.memory
    variants = [variant for variant in _iterate_variants(recipe, world_size) if can_flatten or variant.zero.stage == 3]
    for offload in (False, True):
        for max_fraction in (1 - _ESTIMATE_MARGIN, 1):
            for variant in variants:
                if variant.zero.offload == offload and _fits_in_memory(
                    variant, dimensions, device, world_size, max_fraction
                ):
                    return variant
    return None


def format_overrides(recipe: PretrainRecipe) -> str:
    """Return the memory settings of `recipe` as command-line overrides."""
    return (
        f"train.micro_batch={recipe.train.micro_batch} zero.stage={recipe.zero.stage} "
        f"zero.offload={recipe.zero.offload} activation_checkpointing={recipe.activation_checkpointing}"
    ).lower()


def check_memory(recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int) -> str | None:
    """Return None if the run fits, and otherwise a message with its requirement and the settings that would fit."""
    if _fits_in_memory(recipe, dimensions, device, world_size):
        return None
    required_bytes = sum(estimate_device_memory(recipe, dimensions, device, world_size).values())
    hardware = f"on each of {world_size} x {device.name}, which has" if device.is_gpu else "and this machine has"
    alternatives = _list_alternatives(recipe, dimensions, device, world_size) or ["a smaller architecture"]
    return (
        f"The run needs about {required_bytes / GIB:.0f} GiB of memory {hardware} {device.memory / GIB:.0f} GiB. "
        f"It would fit with {', or with '.join(alternatives)}."
    )


def _get_element_bytes(recipe: PretrainRecipe, device: Device) -> int:
    return 2 if recipe.resolve_precision(device) == "bf16" else 4


def _count_weight_elements(recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int) -> int:
    numel = dimensions.parameter_count
    if recipe.zero.stage == 3 and (recipe.activation_checkpointing or not recipe.should_compile(device, dimensions)):
        gathered_numel = 2 * dimensions.vocab_size * dimensions.hidden_size + 3 * dimensions.block_parameter_count
        numel = dimensions.parameter_count // world_size + gathered_numel
    # Each block keeps a copy of its attention weights, with padded heads, for the backward pass.
    copy_count = 1 if recipe.activation_checkpointing else dimensions.layer_count
    return numel + 4 * dimensions.hidden_size * dimensions.padded_attention_size * copy_count


def _estimate_optimizer_bytes(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> int:
    if recipe.zero.offload and device.is_gpu:
        return 0
    moment_numel = 2 * dimensions.parameter_count
    if recipe.optimizer.name == "muon":
        moment_numel -= dimensions.layer_count * dimensions.block_parameter_count
    return 4 * (dimensions.parameter_count // world_size + moment_numel // world_size)


def _estimate_gradient_bytes(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> int:
    element_bytes = _get_element_bytes(recipe, device)
    parameter_count = dimensions.parameter_count
    shard_numel = parameter_count // world_size
    embedding_numel = dimensions.vocab_size * dimensions.hidden_size
    bucket_numel = get_reduce_bucket_size(parameter_count)
    if recipe.uses_gradient_buffer(world_size):
        byte_count = 4 * parameter_count + element_bytes * embedding_numel
        if world_size > 1 and recipe.zero.reduce_dtype == "bf16":
            byte_count += 2 * 4 * bucket_numel  # Copies of the buckets that are being reduced.
        return byte_count
    # DeepSpeed's stage 1 keeps unsharded gradients. All but stage 2 in bf16 also copy their shard for the update.
    bytes_by_stage = {1: 6 * parameter_count + 4 * shard_numel, 2: 2 * element_bytes * shard_numel, 3: 8 * shard_numel}
    if recipe.zero.offload and device.is_gpu:
        bytes_by_stage |= {2: 4 * shard_numel, 3: 0}
    reduce_buffer_count = 2 if world_size == 1 else 4  # Between ranks, each bucket is also copied in and out.
    return bytes_by_stage[recipe.zero.stage] + 4 * reduce_buffer_count * max(bucket_numel, embedding_numel)


def _estimate_score_bytes(
    recipe: PretrainRecipe, dimensions: ModelDimensions, token_count: int, element_bytes: int
) -> int:
    """Return the bytes that eager attention stores, which grow with the square of the sequence length."""
    bytes_per_score = 6 if element_bytes == 2 else 4  # The softmax in fp32, and its copy in bf16.
    stored_block_count = 1 if recipe.activation_checkpointing else dimensions.layer_count
    score_count = dimensions.eager_head_count * token_count * dimensions.sequence_length
    return bytes_per_score * score_count * (stored_block_count + 1)  # The running block also has their gradient.


def _estimate_loss_bytes(
    dimensions: ModelDimensions, device: Device, token_count: int, element_bytes: int, compiled: bool
) -> int:
    if not dimensions.has_fused_loss:
        # Every logit is stored, and in fp32 so are its copy, its log-probability and their gradient.
        return (12 + element_bytes) * token_count * dimensions.vocab_size
    eager_bytes_per_logit = 10 if element_bytes == 2 else 4
    bytes_per_logit = 2 * element_bytes if compiled else eager_bytes_per_logit
    logit_count = min(token_count, get_loss_chunk_size(device.is_gpu)) * dimensions.vocab_size
    return bytes_per_logit * logit_count + (4 + element_bytes) * dimensions.vocab_size * dimensions.hidden_size


def _fits_in_memory(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int, max_fraction: float = 1
) -> bool:
    return sum(estimate_device_memory(recipe, dimensions, device, world_size).values()) <= max_fraction * device.memory


def _iterate_variants(recipe: PretrainRecipe, world_size: int) -> Iterator[PretrainRecipe]:
    """Yield `recipe` with each strategy and micro-batch size, the fastest first. All train the same model."""
    local_batch_size = recipe.train.batch_size // world_size
    max_size = min(local_batch_size, max(_SATURATING_TOKEN_COUNT // recipe.architecture.context, 1))
    micro_batch_sizes = [size for size in range(max_size, 0, -1) if local_batch_size % size == 0]
    for stage, activation_checkpointing, offload in _STRATEGIES:
        for size in micro_batch_sizes:
            # Stage 1 reduces gradients once per step. With one micro-batch so does stage 2, which also shards them.
            zero = ZeroConfig(stage=max(stage, 2) if size == local_batch_size else stage, offload=offload)
            train = recipe.train.model_copy(update={"micro_batch": size})
            yield recipe.model_copy(
                update={"train": train, "zero": zero, "activation_checkpointing": activation_checkpointing}
            )


def _list_alternatives(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> list[str]:
    """Describe the settings that fit this hardware, and the smallest number of GPUs that fits without offloading."""
    alternatives = []
    if variant := find_fastest_settings(recipe, dimensions, device, world_size):
        host_bytes = estimate_host_memory(variant, dimensions, world_size) if device.is_gpu else 0
        condition = f" (given {host_bytes / GIB:.0f} GiB of host memory per GPU)" if host_bytes else ""
        alternatives.append(format_overrides(variant) + condition)
    gpu = device if device.is_gpu else get_device_by_name(recipe.plan.gpu)
    if not gpu.is_gpu:
        gpu = get_device_by_name("A100-80G")
    for gpu_count in recipe.list_world_sizes():
        if _fits_in_memory(recipe, dimensions, gpu, gpu_count):
            return [*alternatives, f"{gpu_count} x {gpu.name}"]
    if device.is_gpu and variant and not variant.zero.offload:
        return alternatives  # The search below would only repeat those settings.
    for gpu_count in recipe.list_world_sizes():
        variant = find_fastest_settings(recipe, dimensions, gpu, gpu_count)
        if variant and not variant.zero.offload:
            return [*alternatives, f"{gpu_count} x {gpu.name} and {format_overrides(variant)}"]
    return alternatives
