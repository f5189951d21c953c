"""Chat as a task for RL: samples replies, and sums their weighted rewards."""

import itertools
from collections.abc import Sequence
from typing import Any

from norglm.inference.sampler import GenerationRequest
from norglm.rlhf.chat import judge
from norglm.rlhf.chat.context import ChatContext
from norglm.rlhf.chat.dataset import ChatPrompt
from norglm.rlhf.chat.judge import Unscored
from norglm.rlhf.chat.reward_model import RewardModelScorer
from norglm.rlhf.environment import Environment, Reward, Samples
from norglm.rlhf.scoring import REWARD_CLASS_NAMES, split_by_lengths
from norglm.tasks.conversations import format_message


class ChatEnvironment(Environment[ChatPrompt]):
    def __init__(self, context: ChatContext) -> None:
        self.train_prompts = context.splits.rl
        self.validation_prompts = context.splits.validation
        self._context = context
        self._config = context.recipe.reward
        self._judge_backend = _create_judge_backend(context) if self._config.judge.model else None
        self._model_scorer = None
        if model_info := context.reward_model:
            reward_model = context.load_inference_model(model_info, REWARD_CLASS_NAMES)
            self._model_scorer = RewardModelScorer(model_info, reward_model)

    def sample_completions(self, policy: Any, prompts: Sequence[ChatPrompt], step: int) -> Samples:
        return self._sample_replies(policy, prompts, self._context.recipe.rl.samples, step)

    def sample_evaluation_replies(self, policy: Any, prompts: Sequence[ChatPrompt]) -> Samples:
        """Sample one reply to each prompt, with the same random numbers for every checkpoint.

        Greedy decoding would measure another policy than the one that RL optimises.
        """
        return self._sample_replies(policy, prompts, completion_count=1, step=0)

    def evaluate_policy(self, policy: Any, prompts: Sequence[ChatPrompt], micro_batch_size: int) -> list[Reward]:
        samples = self.sample_evaluation_replies(policy, prompts)
        return [reward for (reward,) in self.compute_rewards(prompts, samples, micro_batch_size)]

    def compute_rewards(
        self, prompts: Sequence[ChatPrompt], samples: Samples, micro_batch_size: int
    ) -> list[list[Reward]]:
        if not prompts:  # A rank may get no validation prompt, and a user's function need not accept that.
            return []
        replies_by_prompt = [list(map(self.decode_reply, completions)) for completions in samples]
        scores_by_name = self._compute_scores(prompts, replies_by_prompt, micro_batch_size)
        rewards = [
            self._combine_scores({name: scores[index] for name, scores in scores_by_name.items()}, token_ids)
            for index, token_ids in enumerate(itertools.chain.from_iterable(samples))
        ]
        return split_by_lengths(rewards, list(map(len, samples)))

    def decode_reply(self, token_ids: list[int]) -> str:
        token_ids = token_ids[:-1] if self._context.ends_with_eos(token_ids) else token_ids
        return str(self._context.base_model.tokenizer.decode(token_ids, skip_special_tokens=True)).strip()

    def _sample_replies(self, policy: Any, prompts: Sequence[ChatPrompt], completion_count: int, step: int) -> Samples:
        recipe = self._context.recipe
        requests = [
            GenerationRequest(prompt.prompt_ids.tolist(), recipe.reply_tokens, [recipe.seed, step, prompt.key])
            for prompt in prompts
        ]
        return self._context.generate_completions(policy, requests, completion_count, recipe.rl.temperature)

    def _compute_scores(
        self, prompts: Sequence[ChatPrompt], replies_by_prompt: list[list[str]], micro_batch_size: int
    ) -> dict[str, Sequence[float | Unscored]]:
        """Return each configured reward's scores of all the replies, concatenated."""
        replies = list(itertools.chain.from_iterable(replies_by_prompt))
        repeated_prompts = [prompt for prompt, texts in zip(prompts, replies_by_prompt, strict=True) for _ in texts]
        conversations = [prompt.conversation for prompt in repeated_prompts]
        scores: dict[str, Sequence[float | Unscored]] = {}
        if self._model_scorer:
            distinct_conversations = [prompt.conversation for prompt in prompts]
            scores["model"] = self._model_scorer.score_replies(
                distinct_conversations, replies_by_prompt, micro_batch_size
            )
        if self._judge_backend:
            scores["judge"] = judge.judge_replies(self._judge_backend, self._config.judge, conversations, replies)
        if language := self._config.language:
            scores["language"] = [
                _score_language(language, *pair) for pair in zip(repeated_prompts, replies, strict=True)
            ]
        if function := self._context.reward_function:
            messages = [conversation.messages for conversation in conversations]
            values = function.score_replies(messages, replies, [prompt.row for prompt in repeated_prompts])
            scores["function"] = [
                Unscored("reward.function returned None or NaN.") if value is None else value for value in values
            ]
        return scores

    def _combine_scores(self, scores: dict[str, float | Unscored], token_ids: list[int]) -> Reward:
        """Return the weighted sum, which is missing if any term is. A score of weight 0 is only logged."""
        metrics = {f"reward_{name}": None if isinstance(score, Unscored) else score for name, score in scores.items()}
        total = -self._context.get_unfinished_penalty(token_ids)
        for name, weight in self._config.enabled_weights.items():
            score = scores[name]
            if not isinstance(score, Unscored):
                total += weight * score
            elif weight:
                return Reward(None, metrics, score.cause)
        return Reward(total, metrics)


def _score_language(language: str, prompt: ChatPrompt, reply: str) -> float | Unscored:
    from norglm.rlhf.chat import language_reward  # The other rewards need not import numba.

    language_codes = language_reward.resolve_languages(language, prompt.last_user_turn)
    if not language_codes:
        return Unscored("reward.language is prompt, and a prompt has no identifiable language.")
    prompt_text = "\n".join(map(format_message, prompt.conversation.messages))
    return language_reward.score_language(reply, prompt_text, language_codes)


def _create_judge_backend(context: ChatContext) -> judge.JudgeBackend:
    config = context.recipe.reward.judge
    if not (model_info := context.local_judge):
        return judge.create_endpoint_backend(config)
    model = context.load_inference_model(model_info)
    # The cache was planned for the policy, whose tokens may take less memory than the judge's.
    policy_size, judge_size = (
        info.config.num_hidden_layers * info.config.hidden_size for info in (context.base_model, model_info)
    )
    max_cache_tokens = int(context.get_max_cache_tokens(model) * min(policy_size / judge_size, 1))
    return judge.create_local_backend(config, model_info, model, max_cache_tokens)
