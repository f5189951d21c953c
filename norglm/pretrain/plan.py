"""Estimates the memory, time and energy of a run without running it. docs/pretraining.md describes the method."""

from dataclasses import asdict
from typing import Any

from norglm.energy.estimate import estimate_kwh
from norglm.hardware import GIB, Device
from norglm.models.architecture import ModelDimensions
from norglm.pretrain import memory
from norglm.pretrain.communication import estimate_communication
from norglm.pretrain.config import PretrainRecipe
from norglm.shards.mixture import DataMixture

ASSUMED_MFU = 0.4
ASSUMED_FLOPS_PER_CORE = 40e9
MAX_RECOMMENDED_EPOCHS = 4


def estimate_run(
    recipe: PretrainRecipe, dimensions: ModelDimensions, mixture: DataMixture | None, device: Device, world_size: int
) -> dict[str, Any]:
    """Return the fields of `norglm plan --json`. `mixture` is None if the corpus does not exist yet."""
    processor_count = device.cores or world_size
    flops = ASSUMED_MFU * device.peak_flops if device.peak_flops else ASSUMED_FLOPS_PER_CORE
    if recipe.activation_checkpointing:
        flops *= 3 / 4  # The forward pass runs twice.
    compute_seconds = recipe.tokens_per_step * dimensions.flops_per_token / (flops * processor_count)
    communication = estimate_communication(recipe, dimensions, device, world_size, compute_seconds)
    step_seconds = compute_seconds + (communication.exposed_seconds if communication else 0)
    hours = (recipe.total_steps - recipe.inherited_steps) * step_seconds / 3600
    bytes_by_category = memory.estimate_device_memory(recipe, dimensions, device, world_size)
    memory_problem = memory.check_memory(recipe, dimensions, device, world_size)
    return {
        "parameters": dimensions.parameter_count,
        "vocab_size": dimensions.vocab_size,
        "steps": recipe.total_steps,
        "tokens": recipe.total_tokens,
        "hyperparameters": {
            "train.batch_size": recipe.train.batch_size,
            "optimizer.lr": recipe.optimizer.lr,
            "optimizer.weight_decay": recipe.optimizer.weight_decay,
        },
        "derived_keys": recipe.derived_keys,
        "epochs": mixture.compute_epochs(recipe.total_samples) if mixture else None,
        "sources_over_four_epochs": find_repeated_sources(recipe, mixture) if mixture else None,
        "device": device.name,
        "processors": processor_count,
        "precision": recipe.resolve_precision(device),
        "memory_gib": sum(bytes_by_category.values()) / GIB,
        "memory_parts_gib": {category: byte_count / GIB for category, byte_count in bytes_by_category.items()},
        "device_memory_gib": device.memory / GIB,
        "fits": memory_problem is None,
        "advice": memory_problem,
        "best": _describe_fastest_settings(recipe, dimensions, device, world_size),
        "assumed_tflops_per_processor": flops / 1e12,
        "step_compute_seconds": compute_seconds,
        "communication": asdict(communication) if communication else None,
        "scaling_efficiency": compute_seconds / step_seconds,
        "hours": hours,
        "kwh": estimate_kwh(hours, processor_count, recipe.energy.watts or device.watts, recipe.energy.pue),
    }


def format_epochs(epochs: dict[str, float]) -> str:
    return ", ".join(f"{source} {count:.3g}" for source, count in epochs.items())


def find_repeated_sources(recipe: PretrainRecipe, mixture: DataMixture) -> dict[str, float]:
    return mixture.find_repeated_sources(recipe.total_samples, MAX_RECOMMENDED_EPOCHS)


def format_repetition_warning(epochs: dict[str, float]) -> str:
    return (
        f"More than {MAX_RECOMMENDED_EPOCHS} epochs: {format_epochs(epochs)}. Further repetition has diminishing "
        "returns and may overfit. Lower the weight or the length of the run, or add data."
    )


def _describe_fastest_settings(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int
) -> dict[str, Any] | None:
    variant = memory.find_fastest_settings(recipe, dimensions, device, world_size)
    if variant is None:
        return None
    return {
        "micro_batch": variant.train.micro_batch,
        "zero_stage": variant.zero.stage,
        "offload": variant.zero.offload,
        "activation_checkpointing": variant.activation_checkpointing,
        "memory_gib": sum(memory.estimate_device_memory(variant, dimensions, device, world_size).values()) / GIB,
        "overrides": memory.format_overrides(variant),
    }
