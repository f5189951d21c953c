"""Computes a sequence classifier's logits and probabilities for many prompts."""

from collections.abc import Sequence
from typing import Any

import torch

from norglm.models import attention, batching
from norglm.tasks.prompts import Prompt


def compute_probabilities(model: Any, prompts: Sequence[Prompt]) -> torch.Tensor:
    """Return a CPU tensor of shape (prompts, classes)."""
    return compute_logits(model, prompts).softmax(1)


@torch.no_grad()
def compute_logits(model: Any, prompts: Sequence[Prompt]) -> torch.Tensor:
    """Return a CPU tensor of shape (prompts, classes)."""
    logits = torch.zeros(len(prompts), model.config.num_labels)
    pad_token_id = model.config.pad_token_id
    # Without a pad token, a causal model cannot find the end of a padded sequence, so each batch has one prompt.
    max_tokens = 0 if pad_token_id is None else batching.get_batch_token_budget(model.device)
    for indices in batching.batch_by_token_budget([len(prompt.token_ids) for prompt in prompts], max_tokens):
        inputs = batching.pad_batch([prompts[index].token_ids for index in indices], pad_token_id or 0, model.device)
        mask = inputs["attention_mask"]
        second_segment_starts = mask.new_tensor([[prompts[index].second_segment_start] for index in indices])
        token_type_ids = mask * (mask.cumsum(1) > second_segment_starts)
        if token_type_ids.any():
            inputs["token_type_ids"] = token_type_ids
        with attention.disable_cudnn_attention():
            logits[indices] = model(**inputs).logits.float().cpu()
    return logits
