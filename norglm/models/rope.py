"""Sets the RoPE base of a transformers config, and extends its maximum sequence length."""

import copy
import math
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from norglm.errors import UserError
from norglm.models.rope_config import FULL_ATTENTION, RopeConfig

# transformers applies one scaling to a layer. These interpolate by `factor`, so they are extended by increasing it.
_INTERPOLATING_TYPES = ("linear", "llama3")


def apply_rope(config: PreTrainedConfig, rope: RopeConfig, sequence_length: int) -> PreTrainedConfig:
    """Return `config` with the settings of `rope`, for training on sequences of `sequence_length` tokens."""
    max_length = getattr(config, "max_position_embeddings", None) or sequence_length
    if not rope.is_set and sequence_length <= max_length:
        return config
    config = copy.deepcopy(config)
    parameters = _find_rope_parameters(config)
    length_description = (
        f"architecture.context is {sequence_length:,}, but the model's maximum sequence length is {max_length:,} tokens"
    )
    if parameters is None:
        reason = f"this {config.model_type} model has no full-attention layers with configurable RoPE"
        if rope.is_set:
            raise UserError(
                f"rope is set, but {reason}. Unset it, and set architecture.context to at most {max_length}."
            )
        raise UserError(f"{length_description}. Set it to that or less: {reason}, so it cannot be extended.")
    if not rope.is_set:
        raise UserError(
            f"{length_description}. Set it to that or less, or extend the model with rope.scaling=yarn or rope.theta."
        )
    if rope.scaling and sequence_length <= max_length:
        raise UserError(f"{length_description}, so rope.scaling has nothing to extend. Unset it.")
    if rope.theta:
        parameters["rope_theta"] = rope.theta
    config.max_position_embeddings = max(max_length, sequence_length)
    if rope.scaling:
        _scale_parameters(parameters, max_length, sequence_length)
        _check_scaling_reloads(config)
    return config


def _find_rope_parameters(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Return the RoPE parameters of the full-attention layers, or those that all layers share."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if FULL_ATTENTION in parameters and FULL_ATTENTION in getattr(config, "layer_types", ()):
        parameters = parameters[FULL_ATTENTION] or {}
    # Falcon's config has RoPE parameters even if the model uses ALiBi.
    return parameters if parameters.get("rope_theta") and not getattr(config, "alibi", False) else None


def _scale_parameters(parameters: dict[str, Any], max_length: int, sequence_length: int) -> None:
    rope_type = parameters["rope_type"]
    if rope_type == "default":
        parameters.pop("type", None)  # The former name of `rope_type`.
        parameters.update(
            rope_type="yarn", factor=sequence_length / max_length, original_max_position_embeddings=max_length
        )
    elif rope_type == "yarn":
        original_length = parameters["original_max_position_embeddings"]
        old_factor = parameters["factor"] or max_length / original_length
        # Qwen's configs enable YaRN without raising `max_position_embeddings`, so the old factor may be the larger.
        factor = max(sequence_length / original_length, float(old_factor))
        parameters["factor"] = factor
        if parameters.get("attention_factor"):  # An explicit value changes in proportion to YaRN's default.
            parameters["attention_factor"] *= (1 + 0.1 * math.log(factor)) / (1 + 0.1 * math.log(old_factor))
    elif rope_type in _INTERPOLATING_TYPES:
        parameters["factor"] *= sequence_length / max_length
    else:
        raise UserError(
            f"rope.scaling=yarn cannot be combined with the model's {rope_type} RoPE. Set a larger rope.theta instead: "
            f"the model's is {parameters['rope_theta']:,.0f}."
        )


def _check_scaling_reloads(config: PreTrainedConfig) -> None:
    """Reject a scaling that the config class changes or rejects on loading. Phi-3 reads `yarn` as `longrope`."""
    try:
        reloaded_parameters = _find_rope_parameters(type(config).from_dict(config.to_dict()))
    except (KeyError, ValueError, StrictDataclassError):
        reloaded_parameters = None
    if reloaded_parameters != _find_rope_parameters(config):
        raise UserError(
            f"transformers does not support rope.scaling=yarn for {config.model_type} models. "
            "Set a larger rope.theta instead."
        )
