"""The model types that have the fast path, and how each derives its logits from the output layer."""

from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

_SOFTCAPPED_TYPES = ("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text")
# Each layer passes its scale, sliding window and soft cap to the attention function, and uses no other mask or bias.
_ATTENTION_TYPES = (
    *("gpt2", "llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "olmo2", "olmo3"),
    *("granite", "cohere", "cohere2", *_SOFTCAPPED_TYPES),
)
_CHUNKED_LOSS_TYPES = (*_ATTENTION_TYPES, "gptj", "gpt_neox")


class LogitTransform(NamedTuple):
    """Maps the output layer's result `x` to the logits `softcap * tanh(scale * x / softcap)`, or `scale * x`."""

    scale: float = 1.0
    softcap: float | None = None

    def compute_logits(self, outputs: torch.Tensor) -> torch.Tensor:
        if self.softcap:
            return self.softcap * torch.tanh(outputs * (self.scale / self.softcap))
        return outputs if self.scale == 1 else outputs * self.scale


def supports_chunked_loss(config: PreTrainedConfig) -> bool:
    """Return whether the logits are `get_logit_transform` of the output layer's result on the last hidden state."""
    return config.model_type in _CHUNKED_LOSS_TYPES


def get_logit_transform(config: PreTrainedConfig) -> LogitTransform:
    # It goes by the model type, since a config may have keys that its model ignores.
    if config.model_type in _SOFTCAPPED_TYPES:
        return LogitTransform(softcap=config.final_logit_softcapping)
    if config.model_type == "granite":
        return LogitTransform(scale=1 / config.logits_scaling)
    if config.model_type in ("cohere", "cohere2"):
        return LogitTransform(scale=config.logit_scale)
    return LogitTransform()


def supports_attention(config: PreTrainedConfig) -> bool:
    """Return whether the model can run with norglm's attention, in compiled blocks and in CUDA graphs."""
    # Gemma 4's value "vision" applies to image tokens only.
    is_causal = getattr(config, "use_bidirectional_attention", None) in (None, False, "vision")
    has_experts = getattr(config, "enable_moe_block", False)  # Routing gives shapes that depend on the data.
    return config.model_type in _ATTENTION_TYPES and is_causal and not has_experts


def get_kv_shapes(config: PreTrainedConfig) -> list[tuple[int, int]]:
    """Return the number of KV heads and the head size of each layer. They differ between Gemma 4's layer types."""
    layers = config.per_layer_config if config.is_heterogeneous else [config] * config.num_hidden_layers
    return [
        (
            getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads,
            getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads,
        )
        for layer in layers
    ]


def get_kv_source_layers(config: PreTrainedConfig) -> list[int]:
    """Return, for each layer, the index of the layer that computes its keys and values.

    Gemma 4's last `num_kv_shared_layers` layers reuse those of the last earlier layer of the same type.
    """
    source_count = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    layer_types = getattr(config, "layer_types", None) or []
    source_by_type = {layer_type: index for index, layer_type in enumerate(layer_types[:source_count])}
    return [*range(source_count), *(source_by_type[layer_type] for layer_type in layer_types[source_count:])]


def was_packed_in_first_release(config: PreTrainedConfig, sequence_length: int) -> bool:
    """Return whether release 0.1.0 packed this model's examples of up to `sequence_length` tokens."""
    has_full_attention = (getattr(config, "sliding_window", None) or sequence_length) >= sequence_length
    return config.model_type in ("gpt2", "llama", "mistral", "qwen2", "qwen3") and has_full_attention
