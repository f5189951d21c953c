"""Recipe sections that the model backends and the scorers use."""

import string
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from norglm.config.base import Config, Count, Location, OneOrMore, Template
from norglm.tasks.config import Name, Task

NameList = Annotated[list[Name], OneOrMore]
EntryName = Annotated[str, Field(pattern=r"^\w[\w-]*$")]
"""The name of a task or a model in a recipe. It becomes part of a file name."""


def get_template_fields(template: str) -> set[str]:
    return {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}


class EvalTaskConfig(Task):
    """A task with its test data and its generation settings."""

    data: Location | None = None
    """Files or hub id of the test data. A task also accepts the keys of `task` in `finetune`, and `tasks.NAME=null`
    removes it."""
    file: Name | None = None
    """Name of the file to use, if the dataset has several."""
    split: Literal["test", "validation"] = "test"
    """Split to evaluate: `test` or `validation`. If the data lacks it, the other one is used, or else all rows."""
    model: Location | None = None
    """Model to use for this task in place of `model`."""
    adapter: Location | None = None
    """PEFT adapter to apply to the model for this task."""
    new_tokens: Count | None = None
    """Maximum number of generated tokens. A truncated prompt reserves this many, up to half of `max_tokens`, unless
    the model was fine-tuned with fewer. Defaults to the longest answer in fine-tuning, or twice `answer_tokens`."""
    stop: NameList = ["\n"]
    """Stop strings, for a model that was not fine-tuned on the task."""
    no_repeat: int = Field(0, ge=0)
    """Size in tokens of the n-grams that may not repeat, as `no_repeat_ngram_size` in transformers. 0 disables it."""
    source: Name | None = None
    """Prompt field that should entail the prediction."""
    question: Template[Name | None] = None
    """Prompt of a classification task, for a model without a classification head."""
    label_words: NameList = []
    """Word that stands for each class, for a model without a classification head."""
    # These are not dumped at their defaults, so that the fingerprints of stored predictions stay valid.
    choices: NameList = Field([], exclude_if=lambda value: not value)
    """Column with each row's list of [choices](evaluation.md#multiple-choice), or one column for each choice. `label`
    is then the correct choice's text, index or letter."""
    num_fewshot: int = Field(0, ge=0, le=100, exclude_if=lambda value: not value)
    """Number of [few-shot examples](evaluation.md#few-shot-examples) in each prompt."""
    fewshot_data: Location | None = Field(None, exclude_if=lambda value: not value)
    """Files or hub id of the few-shot examples. Defaults to the training split of `data`, or else its other rows."""
    fewshot_delimiter: str = Field("\n\n", exclude_if=lambda value: value == "\n\n")
    """Text after each few-shot example, unless the examples are turns in a chat template."""

    _key_prefix: str = PrivateAttr("task.")

    @property
    def key_prefix(self) -> str:
        return self._key_prefix

    def copy_with_key_prefix(self, key_prefix: str) -> Self:
        """Return a copy whose recipe keys start with `key_prefix`, such as `tasks.boolq.`."""
        task = self.model_copy()
        task._key_prefix = key_prefix
        return task

    @model_validator(mode="after")
    def _check_field_references(self) -> Self:
        if self.source not in (None, *self.field_names):
            raise ValueError(f"source should be one of {', '.join(self.field_names)}")
        if self.question and not get_template_fields(self.question) <= set(self.field_names):
            raise ValueError(f"question should use only the fields {', '.join(self.field_names)}")
        return self

    @model_validator(mode="after")
    def _check_prompting_options(self) -> Self:
        if (self.num_fewshot or self.choices) and self.name in ("chat", "multi_qa"):
            raise ValueError(f"the {self.name} task takes neither num_fewshot nor choices")
        if self.choices and (self.answer or self.label_words):
            raise ValueError("choices needs label, the column with the correct choice, and no answer or label_words")
        return self


class MauveConfig(Config):
    featurizer: Location | None = None
    """Text encoder for the `mauve` metric. `null` disables the metric."""
    paper_featurizer: Location | None = None
    """GPT-2 model for the `paper_mauve` metric."""
    seeds: Count = Field(3, le=100)
    """Number of clustering seeds over which the score is averaged."""
    samples: Count = 5000
    """Maximum number of predictions to compare with their references."""


class EntailmentConfig(Config):
    model: Location | None = None
    """Natural language inference (NLI) classifier for the `entailment` metric."""
    label: Name | None = None
    """The classifier's label for entailment, if it has a non-standard name."""
