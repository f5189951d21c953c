"""The state that the steps of a chat RL run share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from norglm.io import files
from norglm.models.base_model import BaseModelInfo
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.chat.dataset import ChatPrompt, PromptDataset, PromptSplits, hash_prompts
from norglm.rlhf.chat.function_reward import RewardFunction
from norglm.rlhf.chat.preference_dataset import ChatPreferences
from norglm.rlhf.context import StepContext
from norglm.tasks.chat_encoding import ChatEncoder


@dataclass(frozen=True, kw_only=True)
class ChatContext(StepContext):
    recipe: ChatRlhfRecipe
    chat_encoder: ChatEncoder
    dataset: PromptDataset
    preferences: ChatPreferences | None
    reward_model: BaseModelInfo | None
    """The model at `reward.model`, or after the `reward` step the one that it trained."""
    local_judge: BaseModelInfo | None
    reward_function: RewardFunction | None

    @property
    def eos_token_ids(self) -> list[int]:
        return [*self.chat_encoder.end_of_turn_ids, *self.base_model.eos_token_ids]

    @property
    def splits(self) -> PromptSplits:
        return self.dataset.splits

    @property
    def parent_locations(self) -> dict[str, str | None]:
        return super().parent_locations | {"reward.model": self.recipe.reward.model}

    def hash_examples(self, examples: Iterable[ChatPrompt]) -> str:
        return hash_prompts(examples)

    def build_split_record(self, example: ChatPrompt) -> dict[str, Any]:
        return vars(example.conversation)

    def compute_reward_fingerprints(self) -> dict[str, str]:
        fingerprints = {}
        judge_config = self.recipe.reward.judge
        if self.preferences:
            fingerprints["reward.preferences"] = self.preferences.dataset.fingerprint
        if self.reward_model:
            fingerprints["reward.model"] = self.reward_model.fingerprint
        if self.reward_function:
            rows = [repr(prompt.row) for prompt in self.dataset.examples]
            fingerprints["reward.function"] = files.hash_values(self.reward_function.fingerprint, rows)
        if self.local_judge:
            fingerprints["reward.judge.model"] = self.local_judge.fingerprint
        elif judge_config.model:
            endpoint = judge_config.endpoint
            fingerprints["reward.judge.model"] = files.hash_values(judge_config.model)
            fingerprints["reward.judge.endpoint.identity"] = files.hash_values(
                endpoint.identity or endpoint.url, endpoint.chat
            )
        return fingerprints

    def format_data_summary(self) -> list[str]:
        dataset = self.dataset
        rewards = " + ".join(f"{weight:g} x {name}" for name, weight in self.recipe.reward.enabled_weights.items())
        truncation = f"{dataset.truncated_count:,} lost their oldest turns."
        summary = f"Prompts: {dataset.format_split_sizes()}. {truncation} Reward: {rewards}."
        return [summary, *dataset.notes, *(self.preferences.notes if self.preferences else [])]
