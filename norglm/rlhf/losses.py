"""The inputs of TRL's policy losses: advantages for RLOO and GRPO, and preference pairs for DPO.

The log-probabilities are computed by the caller. TRL's own batches are padded on the left with no position ids, which
gives GPT-2 the wrong positions, and they repeat the prompt for each completion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.models.batching import copy_to_device
from norglm.rlhf.config import RlConfig
from norglm.training.trl_adapter import PolicyLoss

_STD_EPSILON = 1e-4  # As in TRL's GRPO.


class RolloutGroup(NamedTuple):
    """One prompt, the completions sampled for it and their rewards. An unscored completion has None."""

    prompt: list[int]
    completions: list[list[int]]
    rewards: list[float | None]


class LogProbs(NamedTuple):
    """Per-token tensors of shape (completions, longest completion), which are 0 after a completion's end."""

    policy: torch.Tensor
    reference: torch.Tensor
    mask: torch.Tensor


def compute_policy_loss(
    trl_loss: PolicyLoss, config: RlConfig, groups: Sequence[RolloutGroup], log_probs: LogProbs, pairs_ties: bool
) -> torch.Tensor:
    """Return the mean loss of `groups`, which have equally many completions.

    An unscored completion is in no baseline and adds 0 to the loss. So does a group's only scored completion.
    """
    device = log_probs.mask.device
    if config.algorithm == "dpo":
        pairs = _pair_completions(groups, pairs_ties)
        if not len(pairs):
            return 0 * log_probs.policy.sum()  # The rank must still take part in the gradient reduction.
        row_indices = copy_to_device(pairs.T.ravel(), device)
        policy, reference, mask = (tensor.index_select(0, row_indices) for tensor in log_probs)
        # TRL averages over the pairs that it is given, which would make the micro-batch size matter.
        return pairs.size / len(log_probs.mask) * trl_loss.compute_preference_loss(policy, reference, mask)

    host_rewards = np.array([group.rewards for group in groups], np.float32)
    host_is_scored = np.array([[reward is not None for reward in group.rewards] for group in groups])
    host_is_scored &= host_is_scored.sum(1, keepdims=True) > 1
    rewards = copy_to_device(np.where(host_is_scored, host_rewards, np.float32(0)), device)
    is_scored = copy_to_device(host_is_scored, device)
    log_probs = LogProbs(*(tensor * is_scored.view(-1, 1) for tensor in log_probs))
    if config.algorithm == "rloo":
        advantages = _compute_rloo_advantages(rewards, is_scored, log_probs, config.kl)
    else:
        advantages = _compute_grpo_advantages(rewards, is_scored)
    return trl_loss.compute_online_loss(log_probs.policy, log_probs.reference, log_probs.mask, advantages.flatten())


def _compute_rloo_advantages(
    rewards: torch.Tensor, is_scored: torch.Tensor, log_probs: LogProbs, beta: float
) -> torch.Tensor:
    """Return each KL-penalized reward minus the mean of the other scored ones in its row. Each row is one prompt."""
    kl = (log_probs.policy.detach() - log_probs.reference).sum(1).view_as(rewards)
    returns = rewards - beta * kl
    other_counts = (is_scored.sum(1, keepdim=True) - 1).clamp(min=1)
    return is_scored * (returns - (returns.sum(1, keepdim=True) - returns) / other_counts)


def _compute_grpo_advantages(rewards: torch.Tensor, is_scored: torch.Tensor) -> torch.Tensor:
    """Standardize the scored values in each row of `rewards`. Each row is one prompt."""
    counts = is_scored.sum(1, keepdim=True).clamp(min=2)
    deviations = is_scored * (rewards - rewards.sum(1, keepdim=True) / counts)
    return deviations / ((deviations.square().sum(1, keepdim=True) / (counts - 1)).sqrt() + _STD_EPSILON)


def _pair_completions(groups: Sequence[RolloutGroup], pairs_ties: bool) -> NDArray[np.int64]:
    """Return a row for each pair, with the indices of its chosen and its rejected completion over all `groups`.

    In each group the best is paired with the worst, the second best with the second worst, and so on.
    """
    pairs = []
    for group_index, group in enumerate(groups):
        offset = group_index * len(group.completions)
        ranking = _rank_completions(group)
        for chosen, rejected in zip(ranking[: len(ranking) // 2], reversed(ranking), strict=False):
            if pairs_ties or group.rewards[chosen] != group.rewards[rejected]:
                pairs.append((offset + chosen, offset + rejected))
    return np.array(pairs, np.int64)


def _rank_completions(group: RolloutGroup) -> list[int]:
    """Return the indices of the scored completions by descending reward. Their token ids break ties."""
    indices = [index for index, reward in enumerate(group.rewards) if reward is not None]
    return sorted(indices, key=lambda index: (group.rewards[index], group.completions[index], index), reverse=True)
