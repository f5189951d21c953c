"""The recipe of `norglm evaluate nlebench`."""

from typing import Literal, Self

from pydantic import model_validator

from norglm.config.base import Config, Count, FixedByContent, Free, Location, Template
from norglm.config.stage import Stage
from norglm.evaluate.config import (
    EntailmentConfig,
    EntryName,
    EvalTaskConfig,
    MauveConfig,
    NameList,
    get_template_fields,
)
from norglm.inference.endpoint_config import EndpointConfig
from norglm.run.config import RunRecipe
from norglm.tasks.config import Name


class MultiQaConfig(Config):
    summary: Template[Name] = "Artikkel:\n{article}\n\nSammendrag:"
    """Prompt for a zero-shot summary."""
    answer: Template[Name] = "Artikkel:\n{article}\n\nSpørsmål: {question}\nSvar:"
    """Prompt for a zero-shot answer."""
    cot_summary: Template[Name] = "Artikkel:\n{article}\n\n{dialogue}\n\nSammendrag:"
    """Prompt for a chain-of-thought summary, which follows the model's own answers."""
    cot_answer: Template[Name] = "Artikkel:\n{article}\n\nSammendrag: {summary}\n\nSpørsmål: {question}\nSvar:"
    """Prompt for a chain-of-thought answer, which follows the model's own summary."""
    turn: Template[Name] = "Spørsmål: {question}\nSvar: {answer}"
    """Format of each question and answer in `{dialogue}`."""
    answer_tokens: Count = 100
    """Maximum number of generated tokens in an answer to a question."""

    @model_validator(mode="after")
    def _check_template_fields(self) -> Self:
        for name, field in type(self).model_fields.items():
            if not isinstance(field.default, str):
                continue
            expected_fields = get_template_fields(field.default)
            if get_template_fields(getattr(self, name)) != expected_fields:
                placeholders = " and ".join(f"{{{field_name}}}" for field_name in sorted(expected_fields))
                raise ValueError(f"{name} should have {placeholders}, and no other field")
        return self


class NlebenchRecipe(RunRecipe):
    stage: Literal[Stage.EVALUATE] = Stage.EVALUATE
    model: FixedByContent[Location]
    """Model to evaluate: a run, a directory, a hub id, an adapter, or the model's name at the endpoint."""
    endpoint: FixedByContent[EndpointConfig] = EndpointConfig()
    tasks: FixedByContent[dict[EntryName, EvalTaskConfig | None]]
    only: Free[NameList] = []
    """Names of the tasks to run. Defaults to all tasks."""
    data: FixedByContent[Location | None] = None
    """Files or hub id of the test data, for a single task."""
    limit: FixedByContent[Count | None] = None
    """Number of examples to evaluate from the start of each task. For NO-Multi-QA-Sum, it counts articles."""
    multi_qa: FixedByContent[MultiQaConfig] = MultiQaConfig()
    perplexity: FixedByContent[bool] = True
    """Whether to compute perplexity, which takes one more forward pass over each prompt."""
    chat_template: FixedByContent[bool | None] = None
    """Whether to format each prompt as a user turn in a local model's chat template. By default only for a
    [chat model](chat.md#templates). Ignored for a task on which the model was fine-tuned."""
    mauve: Free[MauveConfig] = MauveConfig()
    entailment: Free[EntailmentConfig] = EntailmentConfig()

    @property
    def selected_tasks(self) -> dict[str, EvalTaskConfig]:
        return {name: task for name, task in self.tasks.items() if task and name in (self.only or self.tasks)}

    @model_validator(mode="after")
    def _check_task_selection(self) -> Self:
        if unknown_names := [name for name in self.only if not self.tasks.get(name)]:
            raise ValueError(f"only: {unknown_names[0]} should be one of {', '.join(self.tasks)}")
        if self.data and len(self.only) > 1:
            raise ValueError("data is for one task. For several, set tasks.NAME.data for each")
        return self
