"""The recipe of `norglm dpo`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from norglm.config.base import Config, Count, Fixed, FixedByContent, OneOrMore
from norglm.config.stage import Stage
from norglm.finetune.config import FinetuneRecipe
from norglm.tasks.config import Name

LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "apo_zero",
    "apo_down",
    "discopop",
    "udpo",
    "sft",
]
_SORTING_TYPES = {"aot", "aot_unpaired"}
_SMOOTHED_TYPES = {"exo_pair", "robust", "udpo", *_SORTING_TYPES}
_REVERSE_KL_TYPES = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", *_SORTING_TYPES}


class LossConfig(Config):
    type: Annotated[list[LossType], OneOrMore, Field(min_length=1)] = ["sigmoid"]
    """[TRL's name of the loss](dpo.md#losses), or a list of losses to add."""
    weights: list[Annotated[float, Field(gt=0)]] = []
    """Weight of each item of `type`. By default all are 1."""
    beta: float = Field(0.1, gt=0)
    """Scale of the implicit reward. A higher value keeps the model closer to the reference."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """Assumed probability that a label is flipped, for `robust`, `udpo`, `exo_pair`, `aot` and `aot_unpaired`."""
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    """Divergence from the reference: `reverse_kl`, `forward_kl`, `js_divergence` or `alpha_divergence`."""
    f_alpha_divergence_coef: float = 0.5
    """The alpha of `alpha_divergence`."""
    discopop_tau: float = Field(0.05, gt=0)
    """Temperature of the `discopop` loss."""
    ld_alpha: float | None = Field(None, ge=0, le=1)
    """Weight of the tokens by which the longer completion exceeds the shorter (LD-DPO). By default 1."""

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.weights and len(self.weights) != len(self.type):
            raise ValueError(f"weights should have {len(self.type)} items, as type has, but has {len(self.weights)}")
        if "exo_pair" in self.type and not self.label_smoothing:
            raise ValueError("type exo_pair needs label_smoothing above 0, such as 0.001")
        if self.label_smoothing and _SMOOTHED_TYPES.isdisjoint(self.type):
            raise ValueError(f"label_smoothing applies only to the types {', '.join(sorted(_SMOOTHED_TYPES))}")
        if self.f_divergence_type != "reverse_kl" and (types := _REVERSE_KL_TYPES.intersection(self.type)):
            raise ValueError(f"type {min(types)} needs f_divergence_type reverse_kl, not {self.f_divergence_type}")
        return self

    @property
    def sorts_batch(self) -> bool:
        """Whether the loss compares quantiles of the batch, so that it is not a sum over pairs."""
        return not _SORTING_TYPES.isdisjoint(self.type)


class PreferenceColumns(Config):
    prompt: Name = "prompt"
    """Column with the prompt, as text or messages."""
    chosen: Name = "chosen"
    """Column with the preferred completion."""
    rejected: Name = "rejected"
    """Column with the other completion."""


class PreferenceTask(Config):
    format: Literal["auto", "chat", "text"] = "auto"
    """[How rows are encoded](dpo.md#data): `chat` applies the chat template, `text` applies no template, and `auto`
    applies the template that the model was fine-tuned with."""
    columns: PreferenceColumns = PreferenceColumns()
    max_tokens: Count | None = None
    """Maximum length of a prompt plus one completion, in tokens. By default the model's context length, at most
    2,048."""

    @property
    def answer(self) -> str:
        """The field that the model generates, as in `Task`."""
        return "chosen"

    @property
    def uses_chat_template(self) -> bool:
        """Whether a chat template may apply, which the memory estimate must allow for."""
        return self.format != "text"


class DpoRecipe(FinetuneRecipe):
    stage: Literal[Stage.DPO] = Stage.DPO  # type: ignore[assignment]
    task: FixedByContent[PreferenceTask] = PreferenceTask()  # type: ignore[assignment]
    loss: Fixed[LossConfig] = LossConfig()

    @model_validator(mode="after")
    def _check_dropout(self) -> Self:
        if self.loss.sorts_batch and self.method != "full" and self.lora.dropout:
            raise ValueError(f"lora.dropout should be 0 for the aot losses, but is {self.lora.dropout}")
        return self
