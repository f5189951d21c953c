"""The recipe of `norglm rlhf rlhf_chat`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from norglm.config.base import Config, Count, Fixed, FixedByContent, Location, Replaces, Template
from norglm.config.stage import Stage
from norglm.corpus.text.language_codes import LANGUAGE_CODES
from norglm.inference.endpoint_config import EndpointConfig
from norglm.rlhf.config import BaseRlhfRecipe, EvaluationSplitConfig, StepConfig
from norglm.training.config import check_batch_size


class JudgeConfig(Config):
    model: FixedByContent[Location | None] = None
    """Hub id, directory or run of a chat model that [grades each reply](rlhf.md#an-llm-judge). With `endpoint.url`,
    the name of the served model."""
    rubric: Template[str] = Field(min_length=1)
    """Instructions that tell the judge what a good reply is."""
    min_score: int = Field(1, ge=0)
    """Lowest score on the judge's scale, which becomes the reward 0."""
    max_score: int = 10
    """Highest score on the judge's scale, which becomes the reward 1."""
    new_tokens: Count = 256
    """Maximum length of a judgement, in tokens."""
    endpoint: FixedByContent[EndpointConfig] = EndpointConfig()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.min_score >= self.max_score:
            raise ValueError(f"min_score {self.min_score} should be below max_score {self.max_score}")
        if self.endpoint.url and not self.model:
            raise ValueError("endpoint.url needs model, the name of the served model")
        return self


class RewardWeights(Config):
    model: float = 1
    """Weight of the reward model's score."""
    judge: float = 1
    """Weight of the judge's score."""
    language: float = 1
    """Weight of the language score."""
    function: float = 1
    """Weight of the function's score."""


class ChatRewardConfig(StepConfig):
    preferences: FixedByContent[Annotated[Location | None, Replaces("model")]] = None
    """Files with `prompt`, `chosen` and `rejected`, on which [a reward model](rlhf.md#a-reward-model) is trained."""
    model: FixedByContent[Annotated[Location | None, Replaces("preferences")]] = None
    """Hub id or directory of a reward model that is already trained."""
    language: str | None = None
    """[Language](rlhf.md#the-language-reward) that a reply should be in: `no` for Bokmål or Nynorsk, a code such as
    `nn` or `se`, or `prompt` for that of the last user turn. `null` disables this reward."""
    function: FixedByContent[Location | None] = None
    """[Python function](rlhf.md#a-python-function) that scores replies: `FILE.py:NAME` or `MODULE:NAME`."""
    judge: JudgeConfig
    weights: RewardWeights = RewardWeights()

    @field_validator("language")
    @classmethod
    def _check_language(cls, language: str | None) -> str | None:
        if language not in (None, "no", "prompt", *LANGUAGE_CODES):
            raise ValueError(f"should be no, prompt, null or one of {', '.join(LANGUAGE_CODES)}")
        return language

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.preferences and self.model:
            raise ValueError("set preferences or model, not both")
        if not any(self.enabled_weights.values()):
            raise ValueError("set language, judge.model, function, model or preferences, with a weight other than 0")
        for name in self.weights.model_fields_set - self.enabled_weights.keys():
            if getattr(self.weights, name) not in (0, 1):
                raise ValueError(f"weights.{name} is {getattr(self.weights, name)}, but that reward is not configured")
        return self

    @property
    def enabled_weights(self) -> dict[str, float]:
        """The weight of each reward that is configured, by name."""
        settings = {
            "model": self.model or self.preferences,
            "judge": self.judge.model,
            "language": self.language,
            "function": self.function,
        }
        return {name: getattr(self.weights, name) for name, setting in settings.items() if setting}


class ChatRlhfRecipe(BaseRlhfRecipe):
    stage: Literal[Stage.RLHF_CHAT] = Stage.RLHF_CHAT
    max_tokens: FixedByContent[Count | None] = None
    """Maximum length of a prompt plus its reply, in tokens. By default the model's context length, at most 2,048."""
    reply_tokens: Fixed[Count] = 512
    """Maximum length of a sampled reply, in tokens. It must be below `max_tokens`."""
    split: FixedByContent[EvaluationSplitConfig] = EvaluationSplitConfig()
    reward: Fixed[ChatRewardConfig]

    def check_world_size(self, world_size: int) -> None:
        check_batch_size("rl.batch_size", self.rl.batch_size, world_size)
        if self.reward.preferences:
            check_batch_size("reward.batch_size", self.reward.batch_size, world_size)
