"""Restricts attention to each token's own document, by packing the documents of a micro-batch into one row."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from norglm.errors import UserError
from norglm.models import packing


def check_model_support(config: PreTrainedConfig) -> None:
    if not packing.can_pack(config):
        raise UserError(
            f"document_masking=true needs packed attention, which this {config.model_type} model does not support. "
            "Set document_masking=false."
        )


def pack_documents(sequences: torch.Tensor, eos_token_id: int, device: torch.device) -> dict[str, Any]:
    """Return the model's inputs on `device`, for `sequences` of shape (sequences, sequence length + 1).

    `sequences` is in host memory, so finding the boundaries does not synchronize with the device. The corpus has
    `eos_token_id` only at the end of a document.
    """
    input_ids = sequences.numpy()[:, :-1]
    is_last_token = input_ids == eos_token_id
    is_last_token[:, -1] = True
    documents = np.split(input_ids.clip(min=0).ravel(), np.flatnonzero(is_last_token)[:-1] + 1)
    return packing.pack_sequences(documents, device)
