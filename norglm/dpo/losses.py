"""TRL's DPO losses for one micro-batch, weighted so that the split of a step into micro-batches has no effect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.dpo.config import LossConfig
from norglm.dpo.encoding import get_completion_lengths
from norglm.finetune.examples import Example
from norglm.models.batching import build_length_mask, copy_to_device
from norglm.training.trl_adapter import PolicyLoss


def build_trl_options(config: LossConfig) -> dict[str, Any]:
    """Return the arguments of TRL's `DPOConfig`."""
    return config.model_dump(exclude={"type", "weights"}) | {"loss_type": config.type}


def sum_log_probs(log_probs: torch.Tensor, pairs: Sequence[Example], config: LossConfig) -> torch.Tensor:
    """Reduce `log_probs` of shape (pairs, 2, tokens) to (pairs, 2), with `config.ld_alpha` applied as TRL does."""
    if config.ld_alpha is None:
        return log_probs.sum(2)
    shared_lengths = get_completion_lengths(pairs).min(1)
    weights = np.where(np.arange(log_probs.shape[2]) < shared_lengths[:, None, None], 1, config.ld_alpha)
    return (log_probs * copy_to_device(weights.astype(np.float32), log_probs.device)).sum(2)


def compute_pair_loss(
    trl_loss: PolicyLoss,
    config: LossConfig,
    pairs: Sequence[Example],
    log_probs: torch.Tensor,
    reference_log_probs: NDArray[np.float32],
    batch_chosen_length: float | None = None,
) -> torch.Tensor:
    """Return the mean loss of `pairs`.

    Args:
        log_probs: The policy's, of shape (pairs, 2, tokens).
        reference_log_probs: The result of `sum_log_probs` for the reference model.
        batch_chosen_length: If `pairs` are part of a batch, the mean length of that batch's chosen completions.
            The `sft` loss is a mean over tokens, so a micro-batch's weight in it depends on its lengths.
    """
    lengths = get_completion_lengths(pairs)
    sft_factor = float(lengths[:, 0].mean() / batch_chosen_length) if batch_chosen_length else 1.0
    loss_weights = [
        weight * (sft_factor if loss_type == "sft" else 1)
        for loss_type, weight in zip(config.type, config.weights or [1.0] * len(config.type), strict=True)
    ]
    # TRL has all chosen completions first.
    mask = copy_to_device(build_length_mask(lengths.T.ravel()), log_probs.device)
    reference = copy_to_device(reference_log_probs.T.flatten()[:, None], log_probs.device)
    return trl_loss.compute_preference_loss(log_probs.transpose(0, 1).flatten(0, 1), reference, mask, loss_weights)
