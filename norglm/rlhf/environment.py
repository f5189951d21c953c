"""The interface through which a task gives its prompts, sampling and rewards to the `rl` step."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from norglm.errors import UserError

type Samples = list[list[list[int]]]
"""For each prompt, the token ids of each of its completions."""

_MAX_UNSCORED_RATIO = 0.9
_MIN_CHECKED_REWARDS = 16  # Fewer may all be missing by chance.


class Reward(NamedTuple):
    value: float | None
    """None if the completion could not be scored. It then has no effect on training."""
    metrics: Mapping[str, float | None] = {}
    """Other scores of the completion by name, such as the terms of `value`."""
    failure: str = ""
    """The reason why `value` is None."""


class Environment[PromptType](ABC):
    """A task for RL. A prompt has its token ids in `prompt_ids`. Each rank calls the methods on its own prompts."""

    train_prompts: Sequence[PromptType]
    validation_prompts: Sequence[PromptType]
    selection_metric = "reward"
    """The validation metric that selects the weights to export."""
    pairs_ties = False
    """Whether DPO also pairs two completions of equal reward."""

    @abstractmethod
    def sample_completions(self, policy: Any, prompts: Sequence[PromptType], step: int) -> Samples:
        """Return `rl.samples` completions for each of `prompts`. They must not depend on the rank or the batch."""

    @abstractmethod
    def compute_rewards(
        self, prompts: Sequence[PromptType], samples: Samples, micro_batch_size: int
    ) -> list[list[Reward]]:
        """Return the reward of each completion in `samples`."""

    @abstractmethod
    def evaluate_policy(self, policy: Any, prompts: Sequence[PromptType], micro_batch_size: int) -> list[Reward]:
        """Generate one completion for each of `prompts`, and return its reward."""


def summarize_rewards(rewards: Sequence[Reward]) -> dict[str, float]:
    """Return the mean reward and the mean of each metric, over the completions that have one, or else NaN."""
    means = {"reward": _compute_mean(reward.value for reward in rewards)}
    return means | {name: _compute_mean(reward.metrics[name] for reward in rewards) for name in rewards[0].metrics}


def count_unscored(rewards: Iterable[Reward]) -> int:
    return sum(reward.value is None for reward in rewards)


def check_unscored_count(unscored_count: int, total_count: int, latest_rewards: Iterable[Reward]) -> None:
    """Raise `UserError` if nearly all of `total_count` completions got no reward. It quotes one of `latest_rewards`."""
    if total_count >= _MIN_CHECKED_REWARDS and unscored_count >= _MAX_UNSCORED_RATIO * total_count:
        failure = next((reward.failure for reward in latest_rewards if reward.failure), "")
        message = f"{unscored_count:,} of the last {total_count:,} completions got no reward, so RL cannot learn."
        raise UserError(f"{message} {failure}".rstrip())


def _compute_mean(values: Iterable[float | None]) -> float:
    return statistics.fmean([value for value in values if value is not None] or [math.nan])
