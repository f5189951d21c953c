"""Summarisation as a task for RL."""

from collections.abc import Sequence
from typing import Any

from norglm.models.base_model import BaseModelInfo
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.dataset import Article
from norglm.rlhf.environment import Environment, Reward, Samples
from norglm.rlhf.scoring import REWARD_CLASS_NAMES, compute_rewards


class SummaryEnvironment(Environment[Article]):
    pairs_ties = True  # As in release 0.1.0. A reward model's scores are equal only for equal texts.

    def __init__(self, context: RlhfContext, reward_model_info: BaseModelInfo) -> None:
        self.train_prompts = context.splits.rl
        self.validation_prompts = context.splits.validation
        # The reward model only approximates the similarity, and a policy can exploit it. For the user's own
        # preferences, the reward model is the only available measure.
        self.selection_metric = "reward" if context.recipe.reward.preferences else "similarity"
        self._context = context
        self._reward_model = context.load_inference_model(reward_model_info, REWARD_CLASS_NAMES)

    def sample_completions(self, policy: Any, prompts: Sequence[Article], step: int) -> Samples:
        config = self._context.recipe.rl
        return self._context.generate_summaries(policy, prompts, config.samples, config.temperature, step)

    def compute_rewards(
        self, prompts: Sequence[Article], samples: Samples, micro_batch_size: int
    ) -> list[list[Reward]]:
        values_by_prompt = compute_rewards(self._context, self._reward_model, prompts, samples, micro_batch_size)
        return [list(map(Reward, values)) for values in values_by_prompt]

    def evaluate_policy(self, policy: Any, prompts: Sequence[Article], micro_batch_size: int) -> list[Reward]:
        """Score greedy summaries by the reward model and by their similarity to the references."""
        context = self._context
        samples = context.generate_summaries(policy, prompts)
        summaries = [[context.decode_summary(token_ids)] for (token_ids,) in samples]
        similarities = context.encoder.similarities([article.summary for article in prompts], summaries)
        rewards = self.compute_rewards(prompts, samples, micro_batch_size)
        return [
            Reward(reward.value, {"similarity": similarity})
            for (reward,), (similarity,) in zip(rewards, similarities, strict=True)
        ]
