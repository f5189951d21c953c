"""Builds transformers configs and models, and initializes their weights."""

import copy
import math
import re
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    GPT2Config,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3Config,
)
from transformers.initialization import no_init_weights

from norglm.models import attention, families
from norglm.models.architecture import ArchitectureConfig

INITIAL_STD = 0.02
_INIT_BLOCK_SIZE = 2**18
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
TANH_GELU_NAMES = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")


def build_hf_config(architecture: ArchitectureConfig, vocab_size: int, eos_token_id: int) -> PreTrainedConfig:
    common_options: dict[str, Any] = {
        "vocab_size": vocab_size,
        "bos_token_id": eos_token_id,
        "eos_token_id": eos_token_id,
        "tie_word_embeddings": architecture.tie_embeddings,
        "initializer_range": INITIAL_STD,
    }
    if architecture.family == "gpt2":
        return GPT2Config(
            n_layer=architecture.layers,
            n_head=architecture.heads,
            n_embd=architecture.width,
            n_inner=architecture.intermediate_size,
            n_positions=architecture.context,
            activation_function="gelu_pytorch_tanh",  # GPT-2's own formula, as one kernel.
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            resid_pdrop=0.0,
            **common_options,
        )
    config_class = Qwen3Config if architecture.family == "qwen3" else LlamaConfig
    return config_class(
        num_hidden_layers=architecture.layers,
        num_attention_heads=architecture.heads,
        num_key_value_heads=architecture.kv_head_count,
        head_dim=architecture.head_dim,
        hidden_size=architecture.width,
        intermediate_size=architecture.intermediate_size,
        max_position_embeddings=architecture.context,
        **common_options,
    )


def build_empty_model(
    config: PreTrainedConfig, dtype: torch.dtype, attn_implementation: str | None = None
) -> PreTrainedModel:
    """Return a causal language model whose weights are allocated and tied, but not initialized."""
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with no_init_weights():
        model = model_class._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=attn_implementation)
    model.tie_weights()
    return cast(PreTrainedModel, model)


def select_attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return norglm's implementation if the model supports it, and otherwise None for transformers' default."""
    return attention.IMPLEMENTATION_NAME if families.supports_attention(config) else None


def disable_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy without dropout. Training then uses no random numbers, so it resumes exactly without RNG state."""
    config = copy.deepcopy(config)
    for key, value in config.to_dict().items():
        if re.search("dropout|pdrop|layerdrop|jitter", key) and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def optimize_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy with no dropout, no KV cache and fused GELU, for a model whose config is never saved."""
    config = disable_dropout(config)
    config.use_cache = False
    for key in ("activation_function", "hidden_act"):
        if getattr(config, key, None) in TANH_GELU_NAMES:
            setattr(config, key, "gelu_pytorch_tanh")  # The same formula as one kernel, which saves one tensor.
    return config


def unwrap_model(model: Any) -> Any:
    """Return the transformers model inside a PeftModel, without importing peft."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def get_blocks(model: PreTrainedModel) -> nn.ModuleList:
    """Return the transformer blocks, which are the `ModuleList` with the most parameter tensors."""
    module_lists = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    return max(module_lists, key=lambda modules: len(list(modules.parameters())))


def get_vocab_parameter_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the input embeddings, the output weight and the output bias, which have a row per token."""
    vocab_parameters = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    if (per_layer_embeddings := getattr(model.base_model, "embed_tokens_per_layer", None)) is not None:  # Gemma 4.
        vocab_parameters.add(per_layer_embeddings.weight)
    return [name for name, parameter in model.named_parameters() if parameter in vocab_parameters]


@torch.no_grad()
def initialize_shard(
    values: torch.Tensor,
    name: str,
    start: int,
    is_matrix: bool,
    layer_count: int,
    seed: int,
    identity_init: bool = False,
) -> None:
    """Fill `values`, the slice from index `start` of a flattened parameter, from transformers' initial distribution.

    Each value depends only on `seed`, `name` and its index. A rank therefore samples only its own shard, and every ZeRO
    stage and world size starts from the same model.
    """
    if not is_matrix:
        values.fill_(0.0 if name.endswith("bias") else 1.0)
        return
    if identity_init and name.endswith(("c_proj.weight", "o_proj.weight", "down_proj.weight")):
        values.zero_()  # Each block then starts by adding nothing to the residual stream.
        return
    # GPT-2 scales down the output projections, of which each layer has two.
    std = INITIAL_STD / math.sqrt(2 * layer_count) if name.endswith("c_proj.weight") else INITIAL_STD
    stop = start + len(values)
    for block_start in range(start - start % _INIT_BLOCK_SIZE, stop, _INIT_BLOCK_SIZE):
        generator = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(name.encode()), block_start])
        samples = torch.from_numpy(generator.standard_normal(min(_INIT_BLOCK_SIZE, stop - block_start), np.float32))
        overlap = slice(max(block_start - start, 0), block_start + len(samples) - start)
        values[overlap] = std * samples[max(start - block_start, 0) :]
