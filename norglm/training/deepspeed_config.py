"""Translates a recipe into DeepSpeed's configuration."""

from typing import Any

from norglm.hardware import Device
from norglm.models.architecture import ModelDimensions
from norglm.training.config import TrainingRecipe


def get_reduce_bucket_size(parameter_count: int) -> int:
    """Return the number of gradient elements reduced at once. DeepSpeed's default takes 2 GB for any model size."""
    return min(50_000_000, parameter_count // 8)


def build_deepspeed_config(
    recipe: TrainingRecipe,
    dimensions: ModelDimensions,
    device: Device,
    world_size: int,
    *,
    block_class_names: list[str],
    trainable_parameter_count: int,
    compiled: bool,
    uses_gradient_buffer: bool,
    gradient_accumulation_steps: int,
    micro_batch_size: int = 1,
) -> dict[str, Any]:
    """Return the config for `deepspeed.initialize`. `micro_batch_size` matters only if the losses are averaged."""
    stage = recipe.zero.stage
    uses_bf16 = recipe.resolve_precision(device) == "bf16"
    zero_config: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": get_reduce_bucket_size(trainable_parameter_count),
        "overlap_comm": device.is_gpu and world_size > 1,
        # Stages 1 and 2 then reduce each bucket to its owner. An all-reduce would send twice the bytes.
        "use_multi_rank_bucket_allreduce": False,
    }
    if recipe.zero.offload:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": device.is_gpu}
    if stage == 3:
        embedding_parameter_count = dimensions.vocab_size * dimensions.hidden_size
        zero_config |= {
            "sub_group_size": 2**62,  # One flat tensor, as in the other stages.
            # A block is gathered as a unit, one block ahead of its use, so that no hook runs inside compiled code.
            "leaf_module": {"classes": block_class_names},
            "stage3_prefetch_bucket_size": dimensions.block_parameter_count,
            "stage3_max_live_parameters": 3 * dimensions.block_parameter_count + embedding_parameter_count,
            "stage3_max_reuse_distance": 0,
            "memory_efficient_linear": not compiled,
        }
    elif not (recipe.zero.offload or (stage == 1 and uses_bf16)):  # DeepSpeed requires the norm in those cases.
        zero_config["compute_grad_norm"] = False
    # With the gradient buffer DeepSpeed accumulates nothing, and this setting would change the layout of its stage 1.
    accumulation_config = {} if uses_gradient_buffer else {"data_types": {"grad_accum_dtype": "fp32"}}
    return {
        "train_batch_size": micro_batch_size * gradient_accumulation_steps * world_size,
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "zero_optimization": zero_config,
        "bf16": {"enabled": uses_bf16, "check_grad_overflow": False},
        **accumulation_config,
        "communication_data_type": recipe.zero.reduce_dtype if world_size > 1 else "fp32",
        "gradient_clipping": 0.0,  # ShardedOptimizer clips, and skips non-finite steps.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # It synchronises the GPU twice per step.
    }
