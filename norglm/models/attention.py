"""norglm's attention implementation for transformers: causal attention without a mask, as the fused kernels need."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from norglm.models import cpu_attention, varlen_attention
from norglm.models.varlen_kernels import MAX_FLASH_HEAD_SIZE

IMPLEMENTATION_NAME = "norglm_causal"
_HEAD_SIZE_MULTIPLE = 8  # cuDNN and the memory-efficient kernel reject other head sizes, such as NorGPT-3B's 84.


class AttentionOptions(NamedTuple):
    """The settings of one attention layer."""

    scale: float
    window: int | None = None
    """The maximum number of positions that a token attends to, its own included."""
    softcap: float | None = None
    """Each scaled score `x` becomes `softcap * tanh(x / softcap)`."""


class Layout(Protocol):
    """Defines which tokens attend to which. A model's forward passes its `layout` keyword on to every layer."""

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Map inputs of shape (batch, heads, tokens, head_size) to an output of (batch, tokens, heads, head_size)."""


@dataclass(frozen=True)
class PackedLayout:
    """Concatenated sequences or prefix trees, which do not attend to each other. Rows are concatenated too."""

    segments: varlen_attention.Segments

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        batch_size, _, _, head_size = query.shape
        # The padding is outside the operator, so that the compiler fuses it with the kernels before and after.
        query, key, value = (_pad_heads(states.transpose(1, 2).flatten(0, 1)) for states in (query, key, value))
        output = varlen_attention.compute_attention(query, key, value, self.segments, *options)
        output = torch.unflatten(output, 0, (batch_size, -1))
        return output if output.shape[-1] == head_size else output[..., :head_size]


def compute_causal_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    layout: Layout | None = None,
    **unused: object,
) -> tuple[torch.Tensor, None]:
    """Implement transformers' attention interface. Without a `layout`, each row of the batch is one sequence."""
    batch_size, _, length, head_size = query.shape
    # With grouped heads that are too large for flash attention, SDPA would materialize all the scores.
    if layout is None and (softcap or (sliding_window and sliding_window < length) or head_size > MAX_FLASH_HEAD_SIZE):
        layout = PackedLayout(varlen_attention.build_uniform_segments(batch_size, length, query.device))
    if layout is None:
        attend = cpu_attention.compute_attention if cpu_attention.is_applicable(query, key) else _compute_sdpa
        return attend(query, key, value, scaling), None
    options = AttentionOptions(scaling, sliding_window, softcap)
    if isinstance(layout, PackedLayout):
        return layout.attend(module, query, key, value, options), None
    with disable_cudnn_attention():
        return layout.attend(module, query, key, value, options), None


def _compute_sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float) -> torch.Tensor:
    is_grouped = key.shape[1] < query.shape[1]
    output = functional.scaled_dot_product_attention(
        _pad_heads(query), _pad_heads(key), _pad_heads(value), is_causal=True, scale=scaling, enable_gqa=is_grouped
    )
    return output[..., : query.shape[-1]].transpose(1, 2)


def disable_cudnn_attention() -> AbstractContextManager[None]:
    """Return a context for inputs of varying shape. SDPA prefers cuDNN on Hopper, which builds a plan for each one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def compute_masked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions, attention_mask: torch.Tensor
) -> torch.Tensor:
    """Compute attention with an additive `attention_mask` of shape (batch, queries, keys).

    The query heads of one KV head are folded into the query axis, so that the kernel need not support GQA.
    """
    batch_size, head_count, length, head_size = query.shape
    folded_query = _pad_heads(query).reshape(batch_size, key.shape[1], head_count // key.shape[1] * length, -1)
    mask = attention_mask[:, None].repeat(1, 1, head_count // key.shape[1], 1)
    key = _pad_heads(key)
    value = _pad_heads(value)
    if options.softcap:
        scores = options.softcap * torch.tanh((folded_query @ key.mT).float() * (options.scale / options.softcap))
        output = (scores + mask).softmax(3).to(value.dtype) @ value
    else:
        output = functional.scaled_dot_product_attention(folded_query, key, value, mask, scale=options.scale)
    return output.reshape(batch_size, head_count, length, -1)[..., :head_size].transpose(1, 2)


def _pad_heads(states: torch.Tensor) -> torch.Tensor:
    """Pad the head size with zeros, which leave the scores unchanged if the scale is that of the unpadded size."""
    padding = -states.shape[-1] % _HEAD_SIZE_MULTIPLE
    return functional.pad(states, (0, padding)) if padding else states


# With no mask function registered under this name, transformers builds no mask. It also skips its search for packed
# sequences, which synchronizes the host with the GPU.
AttentionInterface.register(IMPLEMENTATION_NAME, compute_causal_attention)
