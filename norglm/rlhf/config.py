"""The recipe of `norglm rlhf`, and the recipes that it derives for its steps."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from norglm.config.base import Config, Count, Fixed, FixedByContent, Free, Location, Metadata, Replaces
from norglm.config.stage import Stage
from norglm.finetune.config import FinetuneRecipe, LoraConfig
from norglm.run.config import Precision, RunRecipe
from norglm.tasks.config import Task
from norglm.training.config import CheckpointConfig, check_batch_size

MAX_COMPLETIONS_PER_PROMPT = 64  # All completions of a prompt are in one micro-batch.
# Maps a key of a fine-tuning recipe to the key that sets it in a step's section.
_STEP_KEYS = {"train.steps": "steps", "train.epochs": "epochs", "train.batch_size": "batch_size", "optimizer.lr": "lr"}


class EvaluationSplitConfig(Config):
    held_out: float = Field(0.15, gt=0, le=0.4)
    """Fraction of the prompts that is held out for the final comparison."""
    most_held_out: Count = Field(1000, ge=2)
    """Maximum number of held-out prompts."""
    validation: float = Field(0.1, gt=0, le=0.3)
    """Fraction of the prompts that is used for validation, which selects the best checkpoint."""
    most_validation: Count = 200
    """Maximum number of validation prompts."""


class SplitConfig(EvaluationSplitConfig):
    sft: float = Field(2, gt=0)
    """Relative weight of fine-tuning when the remaining articles are divided."""
    reward: float = Field(1, gt=0)
    """Relative weight of the reward model when the remaining articles are divided."""
    rl: float = Field(1, gt=0)
    """Relative weight of RL when the remaining articles are divided."""


class StepConfig(Config):
    steps: Count | None = None
    """Number of optimizer steps. It overrides `epochs`. In summarisation, `reward.steps` also limits the articles that
    get candidates."""
    epochs: Annotated[float, Replaces("steps")] = Field(1, gt=0)
    """Number of epochs over this step's split."""
    batch_size: Fixed[Count] = Field(8, le=100_000)
    """Number of prompts per optimizer step, over all processes. Each process needs at least one."""
    lr: Fixed[float] = Field(gt=0)
    """Peak learning rate of AdamW, after a warm-up of 3% of the steps and before a cosine decay."""
    validate_every: Free[Count | None] = None
    """Number of optimizer steps between validations. By default a fifth of the steps, and at most 1,000."""


class SftConfig(StepConfig):
    skip: bool | None = None
    """Whether to skip fine-tuning. By default it is skipped if the model is already fine-tuned on the task."""


class CandidatesConfig(Config):
    count: Count = Field(4, ge=2, le=MAX_COMPLETIONS_PER_PROMPT)
    """Number of candidate summaries sampled per article."""
    temperature: float = Field(1.0, ge=0.01)
    """Sampling temperature of the candidates."""
    data: FixedByContent[Location | None] = None
    """Files with [your own candidates](rlhf.md#preferences), which replace sampling."""


class RewardConfig(StepConfig):
    encoder: FixedByContent[Location]
    """Hub id, directory or run of the model that embeds summaries for the similarity."""
    allow_remote_code: Free[bool] = False
    """Whether the encoder may run the custom code in its repository."""
    min_gap: float = Field(0.01, ge=0, lt=2)
    """Difference in similarity that two candidates must exceed to form a preference pair."""
    preferences: FixedByContent[Location | None] = None
    """Files with [your own preference pairs](rlhf.md#preferences), which replace sampling and ranking."""


class RlConfig(StepConfig):
    algorithm: Fixed[Literal["rloo", "grpo", "dpo"]] = "rloo"
    """Policy loss: `rloo`, `grpo` or `dpo`."""
    samples: Fixed[Count] = Field(4, ge=2, le=MAX_COMPLETIONS_PER_PROMPT)
    """Number of completions sampled per prompt in each optimizer step."""
    temperature: Fixed[float] = Field(1.0, ge=0.01)
    """Sampling temperature of those completions."""
    kl: Fixed[float] = Field(0.05, gt=0)
    """Coefficient of the KL penalty (beta)."""
    unfinished_penalty: Fixed[float] = Field(1.0, ge=0)
    """Amount subtracted from the reward of a completion that has no EOS token."""
    max_kl: float = Field(1.0, gt=0)
    """KL divergence, in nats per token, above which RL stops early."""
    collapse: float = Field(0.5, ge=0, lt=1)
    """Fraction of the initial length, EOS rate or diversity below which RL stops early. 0 disables this check."""

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if self.algorithm == "dpo" and self.samples % 2:
            raise ValueError(f"rl.samples should be even for dpo, which pairs the samples, but is {self.samples}")
        return self


class SftRecipe(FinetuneRecipe):
    """The recipe of the fine-tuning step. Its error messages name the keys of the `sft` section."""

    detects_chat_model = False  # The later steps use the recipe's prompt as it is.

    def format_key(self, key: str) -> str:
        return _format_step_key("sft", key)


class TrainingStepRecipe(FinetuneRecipe):
    """The recipe of the `reward` or `rl` step, which trains an adapter as fine-tuning does."""

    stage: Stage  # type: ignore[assignment]

    def format_key(self, key: str) -> str:
        return _format_step_key(self.stage.removeprefix("rlhf "), key)


class BaseRlhfRecipe(RunRecipe):
    """The keys that RLHF has for any task, and the recipes that it derives for its steps."""

    model: FixedByContent[Location]
    """Hub id, directory or run of the model to start from."""
    data: FixedByContent[Location]
    """[Files or a hub id](tasks.md#files) with articles and their reference summaries, or with prompts for chat."""
    data_licence: Metadata[str | None] = None
    """Licence of `data`, for the model card."""
    rl: Free[RlConfig]
    lora: Fixed[LoraConfig] = LoraConfig()
    checkpoint: Free[CheckpointConfig] = CheckpointConfig()
    activation_checkpointing: Free[bool | None] = None
    """Whether to recompute each block's activations in the backward pass. By default only if memory requires it."""
    export_precision: Fixed[Precision | None] = None
    """Precision of each exported `model/`: `fp32` or `bf16`. By default that of the base model."""

    def build_inference_recipe(self, step_name: str) -> RunRecipe:
        """Return the recipe of a step that trains nothing, and therefore logs nothing to wandb."""
        return RunRecipe.model_validate(self._build_run_settings(step_name) | {"stage": Stage(f"rlhf {step_name}")})

    def build_training_recipe(self, step_name: str, model: str, task: Task) -> TrainingStepRecipe:
        """Return the recipe of the `reward` or `rl` step."""
        settings = self._build_training_settings(step_name, model, task)
        settings["stage"] = Stage(f"rlhf {step_name}")
        # Dropout would make the policy differ from its reference before any update.
        settings["lora"] = self.lora.model_copy(update={"dropout": 0.0})
        settings["log_every"] = 1
        return TrainingStepRecipe.model_validate(settings)

    def _build_run_settings(self, step_name: str) -> dict[str, Any]:
        settings = {key: getattr(self, key) for key in ("seed", "precision", "stop", "energy")}
        return settings | {"out": str(Path(self.out, step_name))}

    def _build_training_settings(self, step_name: str, model: str, task: Task) -> dict[str, Any]:
        step_config: StepConfig = getattr(self, step_name)
        wandb_name = f"{self.wandb.name or Path(self.out).resolve().name}-{step_name}"
        shared_keys = ("data", "data_licence", "lora", "checkpoint", "activation_checkpointing", "export_precision")
        return {
            **self._build_run_settings(step_name),
            **{key: getattr(self, key) for key in shared_keys},
            "model": model,
            "task": task,
            "train": step_config.model_dump(include={"steps", "epochs", "batch_size"}),
            "optimizer": {"lr": step_config.lr, "weight_decay": 0, "beta2": 0.999},
            "schedule": {"warmup_share": 0.03},
            "validation": {"every": step_config.validate_every},
            "wandb": self.wandb.model_copy(update={"name": wandb_name}),
        }


class RlhfRecipe(BaseRlhfRecipe):
    stage: Literal[Stage.RLHF] = Stage.RLHF
    task: FixedByContent[Task]
    split: FixedByContent[SplitConfig] = SplitConfig()
    sft: Fixed[SftConfig]
    candidates: Fixed[CandidatesConfig] = CandidatesConfig()
    reward: Fixed[RewardConfig]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.task.label:
            raise ValueError("task should have an answer to generate, not a label")
        if self.candidates.data and self.reward.preferences:
            raise ValueError("set candidates.data or reward.preferences, not both")
        return self

    def check_world_size(self, world_size: int) -> None:
        for step_name in ("sft", "reward", "rl"):
            check_batch_size(f"{step_name}.batch_size", getattr(self, step_name).batch_size, world_size)

    def build_sft_recipe(self, task: Task, train_path: Path, validation_path: Path) -> SftRecipe:
        settings = self._build_training_settings("sft", self.model, task)
        settings["data"] = str(train_path)
        settings["validation"]["data"] = str(validation_path)
        return SftRecipe.model_validate(settings)


def _format_step_key(step_name: str, key: str) -> str:
    return f"{step_name}.{_STEP_KEYS[key]}" if key in _STEP_KEYS else key
