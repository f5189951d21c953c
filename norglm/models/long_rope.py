"""LongRoPE has one frequency table for short sequences and one for long ones.

transformers selects the table by the largest position in a batch. Here each sequence gets the table of its own length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig


def get_threshold(config: PreTrainedConfig) -> int | None:
    """Return the maximum sequence length of the short table, or None for a model without LongRoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for layer_parameters in (parameters, *parameters.values()):  # Some models have a dict for each layer type.
        if isinstance(layer_parameters, dict) and layer_parameters.get("rope_type") == "longrope":
            return int(layer_parameters["original_max_position_embeddings"])
    return None


def get_switch_step(config: PreTrainedConfig, prompt_length: int, max_new_tokens: int) -> int:
    """Return after how many new tokens the table changes. Phi-3 then recomputes the KV cache of the whole batch."""
    threshold = get_threshold(config)
    return 0 if threshold is None else min(max(threshold + 1 - prompt_length, 0), max_new_tokens)


def select_table_per_sequence(model: Any) -> None:
    """Patch `model` to select the table for each sequence. A padded batch must come with its `attention_mask`."""
    if get_threshold(model.config) is None:
        return
    model.base_model.register_forward_pre_hook(_mask_position_ids, with_kwargs=True)
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = functools.partial(_embed_each_sequence, module.forward)


def _mask_position_ids(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs.get("attention_mask")
    if kwargs.get("position_ids") is None and mask is not None:
        kwargs = kwargs | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return args, kwargs


def _embed_each_sequence(
    forward: Callable[..., Any], hidden_states: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, ...]:
    tables = [forward(hidden_states, positions, *args, **kwargs) for positions in position_ids.split(1)]
    return tuple(map(torch.cat, zip(*tables, strict=True)))
