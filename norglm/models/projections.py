"""The blocks' linear layers in pretraining: with attention heads padded in the weights, and optionally in FP8.

The attention kernels need a head size that is a multiple of 8, and NorGPT-3B's is 84. Padding the activations would
copy every token's queries, keys, values and outputs, and their gradients. Zeros in a copy of the weights make the
matrix products write that layout themselves. The parameters keep their shapes, and so do checkpoints and exports.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from norglm.models import factory, fp8
from norglm.models.architecture import get_padded_head_size

# For each family: the attention module of a block, its input projections, and its output projection.
_ATTENTION_LAYERS = {
    "gpt2": ("attn", ["c_attn"], "c_proj"),
    "llama": ("self_attn", ["q_proj", "k_proj", "v_proj"], "o_proj"),
}


class _Padding(NamedTuple):
    """Extends each group of `size` features to `padded_size` with zeros."""

    size: int
    padded_size: int

    def pad_tensor(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        groups = tensor.unflatten(dim, (-1, self.size))
        trailing_dims = tensor.ndim - 1 - dim
        return functional.pad(groups, (0, 0) * trailing_dims + (0, self.padded_size - self.size)).flatten(dim, dim + 1)


class _Projection(nn.Module):
    """Replaces a layer's class. Given a `forward` on each instance, torch 2.11 would compile each block separately."""

    weight: Any
    bias: Any
    input_padding: _Padding | None
    output_padding: _Padding | None
    use_fp8: bool

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        bias = self.bias
        is_transposed = isinstance(self, nn.Linear)  # It stores outputs x inputs, and Conv1D inputs x outputs.
        if self.input_padding:
            weight = self.input_padding.pad_tensor(weight, 1 if is_transposed else 0)
        if self.output_padding:
            weight = self.output_padding.pad_tensor(weight, 0 if is_transposed else 1)
            bias = None if bias is None else self.output_padding.pad_tensor(bias, 0)
        if self.use_fp8 and self.training:  # Validation measures the model that is exported.
            outputs: torch.Tensor = fp8.Float8Linear.apply(inputs.flatten(0, -2), weight, bias, is_transposed)
            return outputs.view(*inputs.shape[:-1], -1)
        return functional.linear(inputs, weight if is_transposed else weight.T, bias)


class _LinearProjection(_Projection, nn.Linear):
    pass


class _Conv1DProjection(_Projection, Conv1D):
    pass


def _pad_rotary_tables(
    padding: _Padding, module: nn.Module, inputs: Any, tables: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...]:
    return tuple(padding.pad_tensor(table, table.ndim - 1) for table in tables)


def _pad_heads(model: Any, multiple: int) -> tuple[dict[nn.Module, _Padding], dict[nn.Module, _Padding]]:
    """Give the attention modules the padded head size. Return each projection's input and output padding."""
    if model.config.model_type not in _ATTENTION_LAYERS:
        return {}, {}
    attention_name, input_names, output_name = _ATTENTION_LAYERS[model.config.model_type]
    attentions = [getattr(block, attention_name) for block in factory.get_blocks(model)]
    head_size = attentions[0].head_dim
    padded_size = get_padded_head_size(head_size, multiple)
    if padded_size == head_size:
        return {}, {}
    padding = _Padding(head_size, padded_size)
    if hasattr(model.base_model, "rotary_emb"):
        # RoPE pairs feature i with feature i + head_size / 2, so each half is padded by itself.
        padding = _Padding(head_size // 2, padded_size // 2)
        model.base_model.rotary_emb.register_forward_hook(partial(_pad_rotary_tables, padding))
    for attention in attentions:
        attention.head_dim = padded_size  # Its `scaling` stays that of the real size.
        if hasattr(attention, "split_size"):
            attention.split_size = attention.num_heads * padded_size
    return (
        {getattr(attention, output_name): padding for attention in attentions},
        {getattr(attention, name): padding for attention in attentions for name in input_names},
    )


def optimize_projections(model: PreTrainedModel, use_fp8: bool) -> None:
    """Replace the forward of the blocks' linear layers. Padded and FP8 weights are derived anew in each call."""
    # With an odd number of heads, a multiple of 8 would not give FP8 its multiple of 16.
    needs_fp8_multiple = use_fp8 and model.config.num_attention_heads % 2
    input_paddings, output_paddings = _pad_heads(model, fp8.SIZE_MULTIPLE if needs_fp8_multiple else 8)
    for layer in factory.get_blocks(model).modules():
        is_padded = layer in input_paddings or layer in output_paddings
        if isinstance(layer, nn.Linear | Conv1D) and (use_fp8 or is_padded):
            layer.__class__ = _LinearProjection if isinstance(layer, nn.Linear) else _Conv1DProjection
            assert isinstance(layer, _Projection)
            layer.input_padding = input_paddings.get(layer)
            layer.output_padding = output_paddings.get(layer)
            layer.use_fp8 = use_fp8
