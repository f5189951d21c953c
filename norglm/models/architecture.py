"""The architecture config and the sizes derived from it. It does not import torch, so that planning is fast."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from norglm.config.base import Config, Count


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes that determine the memory and compute of a model of any architecture."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    is_gated: bool
    """Whether the feed-forward layer has a gate projection, as in SwiGLU."""
    sequence_length: int
    vocab_size: int
    parameter_count: int
    block_parameter_count: int
    """The number of parameters in the largest transformer block."""
    is_compilable: bool
    """Whether the blocks can share compiled GPU kernels.

    The kernels assume the alignment of the first block, so every weight must start on a 16-byte boundary in ZeRO's
    flat buffer.
    """
    has_fused_loss: bool = True
    lookup_parameter_count: int = 0
    """The number of parameters that are in no matrix product: position embeddings and untied input embeddings."""
    padded_attention_size: int = 0
    """The total size of the attention heads if pretraining pads them, and otherwise 0."""
    attention_size: int = 0
    """The total size of the query heads. 0 stands for `hidden_size`."""
    query_group_size: int = 1
    """The number of query heads that share a key and value head."""
    has_qk_norm: bool = False
    eager_head_count: int = 0
    """The number of heads in a block whose attention scores are stored. A fused attention kernel stores none."""

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of the forward and backward passes without activation checkpointing, as MFU counts them."""
        matmul_flops = 6 * (self.parameter_count - self.lookup_parameter_count)
        attention_flops = 12 * self.layer_count * (self.attention_size or self.hidden_size) * self.sequence_length
        return matmul_flops + attention_flops

    def count_activations_per_token(self, activation_checkpointing: bool, compiled: bool = False) -> int:
        """Return the number of values saved for the backward pass, plus those of the block that is running."""
        attention_size = self.padded_attention_size or self.attention_size or self.hidden_size
        query_key_values = attention_size + attention_size // self.query_group_size
        attention_values = 2 * query_key_values  # The output is as large as the query, and the value as the key.
        qk_norm_values = query_key_values if self.has_qk_norm else 0
        if compiled:
            norm_values = 4 * self.hidden_size  # The input and output of both norms.
            feed_forward_values = (3 if self.is_gated else 2) * self.intermediate_size
            block_values = norm_values + qk_norm_values + attention_values + feed_forward_values
        elif not self.is_gated:
            block_values = 10 * self.hidden_size + 2 * self.intermediate_size
        else:
            norm_values = 10 * self.hidden_size + 3 * qk_norm_values  # RMSNorm saves fp32 copies.
            block_values = norm_values + attention_values + 4 * self.intermediate_size
        if activation_checkpointing:
            return self.layer_count * self.hidden_size + 2 * block_values
        return (self.layer_count + 1) * block_values


class ContextConfig(Config):
    """The architecture section in continued pretraining, where the base model determines everything else."""

    context: Count
    """Length of a training sequence in tokens, and the maximum sequence length of a new model."""


class ArchitectureConfig(ContextConfig):
    """The architecture of a model that is trained from scratch."""

    family: Literal["gpt2", "llama", "qwen3"]
    """Model family: `gpt2`, `llama`, or `qwen3`, which is Llama with RMSNorm on each head's queries and keys."""
    layers: Count
    """Number of transformer blocks."""
    heads: Count
    """Number of attention heads in each block."""
    kv_heads: Count | None = None
    """Number of key and value heads, for grouped-query attention. By default `heads`. Not for GPT-2."""
    head_size: Count | None = None
    """Number of features in each attention head. By default `width` / `heads`. Not for GPT-2."""
    width: Count
    """Hidden size: the number of features in the residual stream."""
    feed_forward: Count | None = None
    """Intermediate size of the feed-forward layer. By default 4 x `width`; for Llama and Qwen3 8/3 x `width`,
    rounded up to a multiple of 64."""
    tie_embeddings: bool = True
    """Whether the output layer shares its weight with the input embeddings."""
    init: Literal["stock", "identity"] = "stock"
    """Weight initialization. `stock` is that of transformers. `identity` also zeroes the output projections of each
    block's attention and feed-forward layer."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.family == "gpt2" and (self.kv_heads or self.head_size):
            raise ValueError("kv_heads and head_size need family llama or qwen3, but it is gpt2")
        # transformers requires this of Llama even if the head size is explicit.
        if self.width % self.heads and not (self.head_size and self.family == "qwen3"):
            raise ValueError(f"width {self.width} should be a multiple of heads {self.heads}")
        if self.heads % self.kv_head_count:
            raise ValueError(f"heads {self.heads} should be a multiple of kv_heads {self.kv_heads}")
        if self.family != "gpt2" and self.head_dim % 2:
            key = "head_size" if self.head_size else "width / heads"
            raise ValueError(f"{key} should be even, since RoPE rotates pairs of features, but is {self.head_dim}")
        return self

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def intermediate_size(self) -> int:
        # Llama's feed-forward layer has three matrices and GPT-2's has two, so 8/3 gives them equally many weights.
        default_size = 4 * self.width if self.family == "gpt2" else -(-8 * self.width // (3 * 64)) * 64
        return self.feed_forward or default_size

    def compute_dimensions(self, vocab_size: int) -> ModelDimensions:
        hidden_size = self.width
        intermediate_size = self.intermediate_size
        is_gpt2 = self.family == "gpt2"
        block_parameter_count = 2 * hidden_size * self.head_dim * (self.heads + self.kv_head_count)  # Attention.
        if is_gpt2:  # The feed-forward layer, norms and biases.
            block_parameter_count += 2 * hidden_size * intermediate_size + 9 * hidden_size + intermediate_size
        else:
            block_parameter_count += 3 * hidden_size * intermediate_size + 2 * hidden_size
        if self.family == "qwen3":
            block_parameter_count += 2 * self.head_dim  # The query and key norms.
        final_norm_count = 2 * hidden_size if is_gpt2 else hidden_size
        position_embedding_count = self.context * hidden_size if is_gpt2 else 0
        output_layer_count = vocab_size * hidden_size
        lookup_parameter_count = position_embedding_count + (0 if self.tie_embeddings else vocab_size * hidden_size)
        non_block_count = lookup_parameter_count + final_norm_count + output_layer_count
        has_unaligned_norms = self.family == "qwen3" and self.head_dim % 8 != 0
        return ModelDimensions(
            layer_count=self.layers,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            is_gated=not is_gpt2,
            sequence_length=self.context,
            vocab_size=vocab_size,
            parameter_count=non_block_count + self.layers * block_parameter_count,
            block_parameter_count=block_parameter_count,
            is_compilable=hidden_size % 8 == intermediate_size % 8 == 0 and not has_unaligned_norms,
            lookup_parameter_count=lookup_parameter_count,
            padded_attention_size=get_padded_attention_size(self.heads, self.head_dim),
            attention_size=self.heads * self.head_dim,
            query_group_size=self.heads // self.kv_head_count,
            has_qk_norm=self.family == "qwen3",
        )


def get_padded_head_size(head_size: int, multiple: int = 8) -> int:
    """Round `head_size` up. cuDNN and the memory-efficient attention kernel need a multiple of 8."""
    return -(-head_size // multiple) * multiple


def get_padded_attention_size(head_count: int, head_size: int) -> int:
    """Return the total size of the padded attention heads, or 0 if `head_size` needs no padding."""
    return head_count * get_padded_head_size(head_size) if head_size % 8 else 0


def get_loss_chunk_size(on_gpu: bool) -> int:
    """Return the number of tokens whose logits exist at once: the fewest that keep matrix products at full speed."""
    return 2048 if on_gpu else 1024
