"""Packs sequences into one row without padding, and applies the output layer only at the positions that need it."""

import types
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedModel

from norglm.models import attention, batching, families, long_rope, varlen_attention
from norglm.models.loss import ChunkedLossHead


def can_pack(config: PreTrainedConfig) -> bool:
    return families.supports_attention(config) and long_rope.get_threshold(config) is None


def pack_sequences(sequences: Sequence[NDArray[np.int32]], device: torch.device) -> dict[str, Any]:
    """Return the model's inputs for `sequences`, concatenated in one row."""
    lengths = list(map(len, sequences))
    return {
        "input_ids": batching.copy_to_device(np.concatenate(sequences, dtype=np.int64)[None], device),
        "position_ids": batching.copy_to_device(batching.concatenate_ranges(0, lengths)[None], device),
        "layout": attention.PackedLayout(varlen_attention.build_segments([[length] for length in lengths], device)),
    }


def find_last_token_index(token_ids: Sequence[int] | NDArray[np.int32], pad_token_id: int) -> int:
    """Return the index of the last non-padding token, where a transformers classifier pools a sequence."""
    return int(max(np.flatnonzero(np.asarray(token_ids) != pad_token_id)[-1:], default=0))


def enable_packed_forward(model: Any, chunk_size: int) -> None:
    """Replace the forward of `model` with one that takes the result of `pack_sequences`, and `output_indices`.

    A language model then returns the summed loss of `targets` at those indices, and a classifier its logits there.
    """
    output_layer = model.get_output_embeddings()
    if output_layer is not None and isinstance(output_layer.weight, torch.nn.Parameter):
        model.loss_head = ChunkedLossHead.from_model(model, chunk_size)
    elif output_layer is not None:  # With trainable tokens, peft computes the weight on each access.
        model.loss_head = lambda *inputs: ChunkedLossHead.from_model(model, chunk_size)(*inputs)
    model.forward = types.MethodType(_run_packed_forward, model)


def _run_packed_forward(
    self: PreTrainedModel,
    input_ids: torch.Tensor,
    position_ids: torch.Tensor,
    layout: attention.PackedLayout,
    output_indices: torch.Tensor,
    targets: torch.Tensor | None = None,
    **unused: object,
) -> Any:
    output = self.base_model(input_ids=input_ids, position_ids=position_ids, layout=layout, use_cache=False)
    hidden_states = output.last_hidden_state.squeeze(0).index_select(0, output_indices)
    if targets is None:
        return self.get_submodule("score")(hidden_states)
    return cast(Any, self).loss_head(hidden_states, targets)
