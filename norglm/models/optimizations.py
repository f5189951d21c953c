"""Applies `torch.compile`, activation checkpointing and the chunked loss to a transformers model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from norglm.models import attention, families
from norglm.models.factory import get_blocks
from norglm.models.loss import ChunkedLossHead


def wrap_blocks(
    model: PreTrainedModel, compiled: bool, activation_checkpointing: bool, dynamic_shapes: bool = False
) -> None:
    """Wrap the forward of each block. `dynamic_shapes` is for micro-batches that vary in shape and may use dropout."""
    if compiled:
        # All runs in a process share this limit. Its default of 8 is reached by a few models or shapes.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    # A graph break in a supported architecture is a bug, and would otherwise only show as lost speed.
    fullgraph = model.config._attn_implementation == attention.IMPLEMENTATION_NAME and not getattr(
        model, "is_quantized", False
    )
    # Wrapping `forward` leaves ZeRO's hooks outside, and lets the blocks share one compiled graph.
    for block in get_blocks(model):
        if compiled:
            block.forward = torch.compile(block.forward, fullgraph=fullgraph, dynamic=None if dynamic_shapes else False)
        if compiled and dynamic_shapes:
            block.forward = partial(_call_with_dynamic_length, block.forward)
        if activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=dynamic_shapes)


def _call_with_dynamic_length(
    forward: Callable[..., Any], hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Mark the sizes that vary, so that the first graph serves every micro-batch. Otherwise each costs a new graph."""
    token_inputs = [hidden_states, *(kwargs.get("position_embeddings") or ())]
    # Ministral 3's blocks read the positions, and Gemma 4's get their per-layer embeddings as a positional argument.
    token_inputs += [value for value in (kwargs.get("position_ids"), *args) if isinstance(value, torch.Tensor)]
    for tensor in token_inputs:
        if tensor.ndim > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return forward(hidden_states, *args, **kwargs)


class NextTokenLoss(nn.Module):
    """Computes the language-modelling loss of `model`, whose parameters it shares without changing their shapes."""

    def __init__(self, model: PreTrainedModel, chunk_size: int, compiled: bool, activation_checkpointing: bool) -> None:
        super().__init__()
        is_fused = families.supports_chunked_loss(model.config)
        self.body = model.base_model if is_fused else model
        self.head = ChunkedLossHead.from_model(model, chunk_size, compiled) if is_fused else None
        self._router_loss_weight: float = getattr(model.config, "router_aux_loss_coef", 0.0)
        wrap_blocks(model, compiled, activation_checkpointing)

    def forward(
        self, token_ids: torch.Tensor, token_losses: torch.Tensor | None = None, **packed_inputs: Any
    ) -> torch.Tensor:
        """Return the summed loss of all tokens but the first of each sequence. Negative ids are right padding.

        `token_losses` is an optional output tensor for the loss of each of those tokens. `packed_inputs` replace the
        model's inputs, and are the result of `pack_sequences` for the documents of `token_ids[:, :-1]`.
        """
        inputs = packed_inputs or {"input_ids": token_ids[:, :-1].clamp(min=0)}
        output = self.body(**inputs, use_cache=False)
        if self.head is None:
            logits = output.logits.flatten(0, 1).float()
            targets = token_ids[:, 1:].flatten().clamp(min=-1)
            losses = nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
            if token_losses is not None:
                token_losses.view(-1).copy_(losses.detach())
            summed_loss = losses.sum()
            if self.training and isinstance(router_loss := output.get("aux_loss"), torch.Tensor):
                # It reaches the gradients only, so that the logged loss is comparable with the validation loss.
                router_loss = self._router_loss_weight * len(targets) * router_loss
                summed_loss = summed_loss + (router_loss - router_loss.detach())
            return summed_loss
        loss: torch.Tensor = self.head(output.last_hidden_state, token_ids[:, 1:], token_losses)
        return loss
