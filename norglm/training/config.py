"""The recipe keys that all training stages share."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from norglm.config.base import Config, Count, Fixed, FixedByContent, Free, Replaces
from norglm.errors import UserError
from norglm.run.config import Precision, RunRecipe
from norglm.training import step_ranges


class OptimizerConfig(Config):
    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer: `adamw`, or in pretraining also `muon`."""
    lr: float = Field(gt=0)
    """The peak learning rate. In pretraining, [`auto`](pretraining.md#scaling-rules) derives it."""
    weight_decay: float = Field(0.01, ge=0)
    """The decoupled weight decay of matrices and embeddings. Norms and biases have none. In pretraining, `auto`
    derives it."""
    clip: float = Field(1.0, ge=0)
    """The maximum global gradient norm. 0 disables clipping."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of AdamW's first moment."""
    beta2: float = Field(0.95, ge=0, lt=1)
    """The decay rate of AdamW's second moment."""
    epsilon: float = Field(1e-8, gt=0)
    """The constant that AdamW adds to its denominator."""
    momentum: float = Field(0.95, ge=0, lt=1)
    """The coefficient of Muon's Nesterov momentum."""
    ns_steps: Count = Field(5, le=20)
    """The number of Newton-Schulz iterations in Muon. Fewer are faster, which matters only at small batch sizes."""


class ScheduleConfig(Config):
    name: Literal["cosine", "wsd"] = "cosine"
    """The learning rate schedule: `cosine`, or `wsd` for warm-up, stable and linear decay."""
    warmup_share: float = Field(0.01, ge=0, le=1)
    """The fraction of the steps in which the learning rate warms up linearly."""
    decay_share: Annotated[float, Replaces("decay_steps")] = Field(0.2, gt=0, le=1)
    """The fraction of the steps in which `wsd` decays. It replaces an inherited `decay_steps`."""
    decay_steps: Count | None = None
    """The number of final steps in which `wsd` decays. It overrides `decay_share`."""
    final_lr: float = Field(0.0, ge=0)
    """The learning rate that the decay approaches."""

    @model_validator(mode="after")
    def _check_decay_steps(self) -> Self:
        if self.decay_steps and self.name != "wsd":
            raise ValueError(f"decay_steps needs schedule.name=wsd, but the name is {self.name}")
        return self


class ZeroConfig(Config):
    # Stage 0 is excluded: in bf16, DeepSpeed cannot accumulate its gradients in fp32.
    stage: int = Field(2, ge=1, le=3)
    """The ZeRO stage: 1, 2 or 3. In pretraining, stage 1 reduces gradients once per step, and stages 2 and 3 once per
    micro-batch."""
    offload: bool = False
    """Whether the master weights and the optimizer state are kept in host memory."""
    reduce_dtype: Precision = "fp32"
    """The dtype in which gradients are reduced across processes. `bf16` halves the traffic and rounds the sum over
    processes. Micro-batches are always accumulated in fp32."""


class CheckpointConfig(Config):
    every: Count = 1000
    """The number of steps between checkpoints. The last step is always saved."""
    keep: Count = 2
    """The number of most recent checkpoints to keep."""
    milestone_every: Count | None = None
    """The number of steps between checkpoints that are never deleted."""

    def is_milestone(self, step: int) -> bool:
        return self.milestone_every is not None and step % self.milestone_every == 0

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or self.is_milestone(step)


class TrainConfig(Config):
    steps: Free[Annotated[Count | None, Replaces("tokens")]] = None
    """The number of optimizer steps. It replaces an inherited `tokens`, and overrides `tokens` or `epochs` in the same
    recipe."""
    batch_size: Fixed[Count] = Field(le=1_000_000)
    """The global batch size: sequences or examples per step, over all processes. At least one per process. In
    pretraining, `auto` derives it."""
    max_skipped: Free[Count] = 20
    """The number of consecutive steps with non-finite gradients that ends the run."""
    skip_steps: FixedByContent[Annotated[list[str], BeforeValidator(step_ranges.normalize_step_ranges)]] = []
    """Steps whose batches are [not trained on](experiments.md#skip-a-range-of-data), as `100-120` or
    `[100-120, 500]`. Every other step keeps its batch and its learning rate."""

    def is_skipped(self, step: int) -> bool:
        return any(step in steps for steps in step_ranges.parse_step_ranges(self.skip_steps))

    def list_skipped_ranges(self, last_step: int) -> list[range]:
        """Return the ranges of `skip_steps` up to and including `last_step`."""
        return step_ranges.truncate_step_ranges(step_ranges.parse_step_ranges(self.skip_steps), last_step)


class ValidationConfig(Config):
    every: Count | None = None
    """The number of steps between validations. The last step is always validated. By default a fifth of the run, and
    at most 1,000."""


class TrainingRecipe(RunRecipe):
    train: TrainConfig
    optimizer: Fixed[OptimizerConfig]
    schedule: Fixed[ScheduleConfig] = ScheduleConfig()
    zero: Free[ZeroConfig] = ZeroConfig()
    compile: Free[bool | None] = None
    """Whether each block is compiled with torch.compile. By default on a GPU, except in pretraining with ZeRO 3 and no
    activation checkpointing, where it would retain every gathered weight. Fine-tuning compiles from 500 steps, except
    with QLoRA, ZeRO 3, or a model outside the fast path. On a GPU, the hidden and intermediate sizes must be multiples
    of 8."""
    validation: Free[ValidationConfig] = ValidationConfig()
    checkpoint: Free[CheckpointConfig] = CheckpointConfig()
    log_every: Free[Count | None] = None
    """The number of steps between writes to the metrics log. By default 10 on a GPU and 1 on a CPU."""

    @model_validator(mode="after")
    def _check_final_lr(self) -> Self:
        if self.schedule.final_lr > self.optimizer.lr:
            key = self.format_key("optimizer.lr")
            raise ValueError(f"schedule.final_lr {self.schedule.final_lr} should not exceed {key} {self.optimizer.lr}")
        return self

    def check_world_size(self, world_size: int) -> None:
        check_batch_size(self.format_key("train.batch_size"), self.train.batch_size, world_size)


def check_batch_size(key: str, batch_size: int, world_size: int) -> None:
    """Raise `UserError`, naming the recipe key `key`, if some process would get no example."""
    if batch_size < world_size:
        raise UserError(
            f"{key} {batch_size} leaves some of {world_size} processes idle. Raise it, or use fewer processes."
        )
