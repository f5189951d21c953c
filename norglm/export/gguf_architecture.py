"""Maps the config and the parameters of GPT-2, Llama and Qwen3 to llama.cpp's hyperparameters and tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from norglm.models.factory import TANH_GELU_NAMES, build_empty_model
from norglm.models.loading import is_classifier

ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}
_SILU_NAMES = ("silu", "swish")
# The values of each setting that llama.cpp's graph of the architecture computes.
_SUPPORTED_SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_pytorch_tanh", *TANH_GELU_NAMES),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": _SILU_NAMES},
    "qwen3": {"hidden_act": _SILU_NAMES, "attention_bias": (False,), "sliding_window": (None,)},
}
_SUPPORTED_ROPE_SETTINGS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class UnsupportedModelError(ValueError):
    """llama.cpp would compute other logits. The message is a clause that gives the reason."""


class TensorSpec(NamedTuple):
    """A tensor in llama.cpp's name and layout, whose values are read when it is written."""

    name: str
    shape: tuple[int, ...]
    read_values: Callable[[], torch.Tensor]


def check_config(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise UnsupportedModelError(f"its model_type is {config.model_type}, and not {' or '.join(ARCHITECTURES)}")
    if is_classifier(config):
        raise UnsupportedModelError("it is a classifier or a reward model, and not a causal language model")
    for key, values in _SUPPORTED_SETTINGS[config.model_type].items():
        if (value := getattr(config, key)) not in values:
            raise UnsupportedModelError(f"its {key} is {value}, and llama.cpp supports only {values[0]}")
    if config.model_type == "gpt2":
        return
    rope = config.rope_parameters
    rope_types = ["default", "linear", "yarn", *(["llama3"] if config.model_type == "llama" else [])]
    if rope["rope_type"] not in rope_types:
        raise UnsupportedModelError(f"its rope_type is {rope['rope_type']}, and not {' or '.join(rope_types)}")
    for key, expected in _SUPPORTED_ROPE_SETTINGS.items():
        if rope.get(key) not in (None, expected):
            raise UnsupportedModelError(f"its RoPE has {key}={rope[key]}, and llama.cpp supports only {expected}")


def add_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    _add_rope_parameters(writer, config)


def _add_rope_parameters(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        original_length = rope["original_max_position_embeddings"]
        factor = rope["factor"] or config.max_position_embeddings / original_length
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(original_length)
        # llama.cpp multiplies this by YaRN's default attention factor.
        _, attention_factor = _compute_rope_frequencies(config)
        writer.add_rope_scaling_attn_factors(attention_factor / (1 + 0.1 * math.log(factor)))


def _compute_rope_frequencies(config: Any) -> tuple[torch.Tensor, float]:
    """Return the scaled inverse frequencies and the attention factor, as transformers computes them."""
    return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, torch.device("cpu"))


def list_tensors(config: Any, read_weight: Callable[[str], torch.Tensor]) -> list[TensorSpec]:
    """Return the tensors of the file. `read_weight` returns a parameter's values, given its name in transformers."""
    with torch.device("meta"):
        model = build_empty_model(config, torch.float32)
    name_map = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)

    def read_converted_weight(name: str) -> torch.Tensor:
        weight = read_weight(name)
        if weight.shape != (shape := model.get_parameter(name).shape):
            raise UnsupportedModelError(f"{name} has the shape {list(weight.shape)}, and its config has {list(shape)}")
        return _convert_layout(model, name, weight)

    tensors = []
    # A tied output weight is not listed, and llama.cpp then uses the input embeddings too.
    for name, parameter in model.named_parameters():
        gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name, name
        shape = tuple(_convert_layout(model, name, parameter).shape)
        tensors.append(TensorSpec(gguf_name, shape, partial(read_converted_weight, name)))
    if config.model_type == "llama" and config.rope_parameters["rope_type"] == "llama3":
        tensors.append(TensorSpec("rope_freqs.weight", (config.head_dim // 2,), partial(_compute_divisors, config)))
    return tensors


def _convert_layout(model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
    module_name = name.rpartition(".")[0]
    if isinstance(model.get_submodule(module_name), Conv1D):
        return weight.t()
    if model.config.model_type == "llama" and module_name.endswith(("q_proj", "k_proj")):
        # transformers rotates dimension i of a head with i + head_dim / 2, and llama.cpp's Llama with its neighbour.
        return torch.unflatten(weight, 0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return weight


def _compute_divisors(config: Any) -> torch.Tensor:
    """Return the number by which Llama 3's scaling divides each RoPE frequency."""
    scaled_frequencies, _ = _compute_rope_frequencies(config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return torch.pow(config.rope_parameters["rope_theta"], -exponents) / scaled_frequencies
