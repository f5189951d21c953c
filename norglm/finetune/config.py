"""The recipe of `norglm finetune`."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from norglm.config.base import Config, Count, Fixed, FixedByContent, Free, Location, Metadata, OneOrMore, Replaces
from norglm.config.stage import Stage
from norglm.harness.validation_config import BenchmarkValidationConfig
from norglm.run.config import Precision
from norglm.tasks.config import Task
from norglm.training.config import TrainConfig, TrainingRecipe


class LoraConfig(Config):
    rank: Count = Field(16, le=4096)
    """Rank of each LoRA update matrix."""
    alpha: Count = 32
    """Scaling factor. The adapter's output is multiplied by `alpha / rank`."""
    dropout: float = Field(0.05, ge=0, lt=1)
    """Dropout probability on the adapter's input. In RLHF it applies only to supervised fine-tuning."""
    targets: Annotated[list[str], OneOrMore, Field(min_length=1)] = ["attention"]
    """Layers to adapt: `attention`, `all` or a list of layer names. `attention` is peft's default for the architecture
    (the paper's `c_attn`, or `q_proj` and `v_proj`), or every attention layer if peft has no default. `all` is every
    linear layer of the blocks, including any experts and their router, which get no dropout."""


class FinetuneTrainConfig(TrainConfig):
    epochs: Free[Annotated[float, Replaces("steps")]] = Field(1, gt=0)
    """Length of the run in epochs. Setting it removes an inherited `steps`."""
    micro_batch: Free[Count | None] = None
    """Maximum number of examples per micro-batch on one device. By default it is derived from the device's memory."""

    def compute_total_steps(self, example_count: int) -> int:
        return self.steps or math.ceil(self.epochs * example_count / self.batch_size)


class FinetuneValidationConfig(BenchmarkValidationConfig):
    data: FixedByContent[Location | None] = None
    """Files or hub id of the validation data."""
    share: FixedByContent[float] = Field(0.05, gt=0, le=0.5)
    """Fraction of `data` to hold out if there are no validation files, up to `examples`."""
    examples: FixedByContent[Count] = 500
    """Maximum number of examples to validate on."""


class DataSource(Config):
    path: Location
    """Files or a hub id."""
    weight: float = Field(1, gt=0, le=1000)
    """Number of times that each example occurs in an epoch, on average."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class FinetuneRecipe(TrainingRecipe):
    detects_chat_model: ClassVar[bool] = True
    """Whether a chat model's template applies to a task that does not set `chat_template`."""

    stage: Literal[Stage.FINETUNE] = Stage.FINETUNE
    model: Fixed[Location]
    """Base model: a hub id, a model directory or a run directory."""
    data: FixedByContent[Location | list[DataSource]]
    """Training data: [files or a hub id](tasks.md#files), or a [list of them with weights](chat.md#several-files)."""
    data_licence: Metadata[str | None] = None
    """Licence of the training data, for the model card."""
    task: FixedByContent[Task]
    method: Fixed[Literal["lora", "qlora", "full"]] = "lora"
    """Fine-tuning method: `lora`, `qlora` or `full`."""
    lora: Fixed[LoraConfig] = LoraConfig()
    train: FinetuneTrainConfig
    validation: FinetuneValidationConfig = FinetuneValidationConfig()
    activation_checkpointing: Free[bool | None] = None
    """Whether to recompute each block's activations in the backward pass. By default only if memory requires it."""
    export_precision: Free[Precision | None] = None
    """Precision of `model/`: `fp32` or `bf16`. By default that of the base model, or `fp32` with `method=full`."""

    @property
    def data_sources(self) -> list[DataSource]:
        return self.data if isinstance(self.data, list) else [DataSource.model_construct(path=self.data, weight=1)]

    @property
    def data_description(self) -> str:
        return ", ".join(source.path for source in self.data_sources)

    @field_validator("data", mode="wrap")
    @classmethod
    def _validate_data(cls, value: Any, unused_handler: Any) -> Any:
        """Validate one alternative of the union, so that an error does not also list the other."""
        if isinstance(value, dict) or value == []:
            raise ValueError("should be a path, or a list such as [a.jsonl, {path: b.jsonl, weight: 2}]")
        return TypeAdapter(list[DataSource] if isinstance(value, list) else Location).validate_python(value)

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.method == "qlora" and self.zero.stage == 3:
            raise ValueError("zero.stage=3 cannot shard 4-bit weights. Use method=lora with it, or zero.stage=2")
        if self.optimizer.name != "adamw":
            raise ValueError(f"optimizer.name should be adamw, but is {self.optimizer.name}. Muon is for pretraining")
        return self
