"""The `task` section of a recipe, and the `task.json` file that is saved with a fine-tuned model."""

import re
import string
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from norglm.config.base import Config, Count, OneOrMore, Template
from norglm.io.hub import find_model_file
from norglm.io.schemas import VersionedModel
from norglm.tasks.builtin import RELEASED_PROMPTS, TASKS

TASK_FILE = "task.json"
Name = Annotated[str, Field(min_length=1)]
LabelAliases = Annotated[
    list[Name],
    Field(min_length=1),
    BeforeValidator(lambda value: value.split("|") if isinstance(value, str) else value),
]
"""The name of a class, followed by the other labels that mean this class in the data."""


def escape_braces(text: str) -> str:
    """Return the part of a prompt template that stands for the literal `text`."""
    return text.replace("{", "{{").replace("}", "}}")


# Dumps of this class are hashed into fingerprints: changing the fields or their order breaks resuming.
class Task(Config):
    name: str | None = None
    """Name of an NLEBench task or `chat`, which provides defaults for the keys below."""
    released_prompt: bool = False
    """Whether to use the prompt that NorGLM's released adapter for this task was trained with."""
    prompt: Template[Name]
    """[Prompt template](tasks.md#a-task-of-your-own), with column names in braces."""
    answer: Name | None = None
    """Column with the text to generate. Set either this or `label`."""
    label: Name | None = None
    """Column with the class label."""
    labels: list[LabelAliases] = []
    """Class names, each followed by any aliases after a `|`. By default they are inferred from the data."""
    columns: dict[str, Annotated[list[Name], OneOrMore]] = {}
    """Column for each field, or a list of columns to try in order: `task.columns.article=tekst`."""
    optional: Annotated[list[Name], OneOrMore] = []
    """Fields that may be empty or absent."""
    group: Name | None = None
    """Column that groups rows. Rows with the same value stay in the same split."""
    cut: Literal["end", "start"] = "end"
    """Side from which a long field is truncated: `end` or `start`."""
    max_tokens: Count | None = None
    """Maximum length of a prompt plus its answer, in tokens. By default the model's context length, at most 2,048."""
    answer_tokens: Count | None = None
    """Number of tokens that truncation reserves for the answer. By default the 95th percentile of the first 2,000
    answers, at most half of `max_tokens`."""
    chat_template: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether the prompt is a user turn in the model's [chat template](chat.md#templates), and the answer an assistant
    turn. By default only for a chat model, and a prompt that has no special tokens."""

    @model_validator(mode="before")
    @classmethod
    def _apply_builtin_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if isinstance(values.get("prompt"), dict):
            raise ValueError('put the prompt in quotes, as in prompt: "{text}"')
        name = values.get("name")
        if name is not None and str(name) not in TASKS:
            raise ValueError(f"name {name} should be one of {', '.join(TASKS)}. A custom task needs no name")
        defaults = TASKS.get(str(name), {})
        if str(values.get("released_prompt")).lower() in ("true", "1", "yes", "on"):
            if name not in RELEASED_PROMPTS:
                raise ValueError(f"released_prompt is only available for {', '.join(RELEASED_PROMPTS)}")
            if values.get("prompt", defaults["prompt"]) not in (defaults["prompt"], RELEASED_PROMPTS[name]):
                raise ValueError("set prompt or released_prompt, not both")
            values = values | {"prompt": RELEASED_PROMPTS[name]}
        columns = values.get("columns", {})
        if isinstance(columns, dict):
            columns = defaults.get("columns", {}) | columns
        return defaults | values | {"columns": columns}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.answer is None) == (self.label is None):
            raise ValueError("set exactly one of answer (the column to generate) and label (the column with the class)")
        if self.is_chat and (self.prompt != TASKS["chat"]["prompt"] or self.chat_template is False or self.group):
            raise ValueError("the chat task always uses the model's chat template, and takes no prompt or group")
        if not self.field_names:
            raise ValueError("the prompt should name a column in braces, as in {text}")
        if self.target_field.casefold() in map(str.casefold, self.field_names):
            raise ValueError(f"the prompt should not contain {{{self.target_field}}}, which is the training target")
        task_fields = [*self.field_names, self.target_field]
        builtin_columns = TASKS.get(self.name or "", {}).get("columns", {})
        if unknown_fields := self.columns.keys() - {*task_fields, *builtin_columns}:
            raise ValueError(f"columns.{min(unknown_fields)} should be one of {', '.join(task_fields)}")
        aliases = [alias.strip().casefold() for label in self.labels for alias in label]
        if self.labels and (self.answer or len(self.labels) < 2 or len(set(aliases)) < len(aliases)):
            raise ValueError("labels requires label, and should list two or more different classes")
        return self

    @property
    def is_chat(self) -> bool:
        return self.name == "chat"

    @property
    def uses_chat_template(self) -> bool:
        return self.is_chat or bool(self.chat_template)

    @property
    def key_prefix(self) -> str:
        """The prefix of this task's keys in its recipe, for error messages."""
        return "task."

    @property
    def template(self) -> list[tuple[str, str | None]]:
        """The prompt as pairs of a literal text and the name of the field that follows it, if any."""
        try:
            parsed_items = list(string.Formatter().parse(self.prompt))
            if any(name == "" or format_spec or conversion for _, name, format_spec, conversion in parsed_items):
                raise ValueError
        except ValueError:
            raise ValueError("braces in the prompt should contain a column name. Double any literal brace") from None
        return [(literal, name) for literal, name, _, _ in parsed_items]

    @property
    def field_names(self) -> list[str]:
        """The distinct fields of the prompt, in order of appearance."""
        return list(dict.fromkeys(name for _, name in self.template if name))

    @property
    def target_field(self) -> str:
        return self.answer or self.label or ""

    @property
    def class_names(self) -> list[str]:
        return [aliases[0] for aliases in self.labels]


class SavedTask(VersionedModel):
    """The `task.json` of a model directory, including the values that were inferred from the data and the model."""

    task: Task
    longest_answer: int
    """The length of the longest training answer in tokens, including the EOS token."""

    @classmethod
    def from_model(cls, location: str) -> Self | None:
        """Read the task of the model at `location`, a directory or hub id. Return None if it has none."""
        path = find_model_file(location, TASK_FILE)
        return cls.read(path) if path else None

    def matches_task(self, task: Task) -> bool:
        """Return whether the model was fine-tuned on `task`, possibly with another prompt."""
        if self.task.field_names != task.field_names or bool(self.task.label) != bool(task.label):
            return False
        has_same_name = task.name is not None and self.task.name == task.name
        # Training takes the first of `answers.text`, so that column is the same target as `answers.0.text`.
        targets = {re.sub(r"\.0(?=\.|$)", "", name) for name in (self.task.target_field, task.target_field)}
        return has_same_name or len(targets) == 1

    def apply_to_task[T: Task](self, task: T) -> T:
        """Return `task` with the values that the model was fine-tuned with, except those that the recipe overrides."""
        default_prompt = TASKS.get(task.name or "", {}).get("prompt")
        keys = []
        if task.prompt in (default_prompt, self.task.prompt):
            keys += ["name", "released_prompt", "prompt", "cut"]
        keys += [key for key in ("max_tokens", "answer_tokens", "labels") if not getattr(task, key)]
        keys += ["chat_template"] if task.chat_template is None else []
        return task.model_copy(update={key: getattr(self.task, key) for key in keys})
