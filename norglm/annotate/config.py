"""The project file of `norglm annotate`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from norglm.config.base import Config, Count, Location, OneOrMore, Template
from norglm.evaluate.config import get_template_fields
from norglm.inference.endpoint_config import EndpointConfig
from norglm.tasks.config import Name

Language = Literal["nb", "en"]
SuggestionKind = Literal["question", "answer", "summary"]
AnnotatorName = Annotated[str, Field(pattern=r"^\w([\w .'’@-]*[\w.])?$", max_length=60)]

REQUIRED_APPROVALS = 3
"""Number of annotators who must approve a dialogue and its summary, including the one who wrote them."""
MAX_ANNOTATORS = 200


class SuggestionEndpointConfig(EndpointConfig):
    retries: int = Field(1, ge=0, le=100)  # An annotator is waiting for the response.


class SuggestionConfig(Config):
    model: Location
    """A run, a model directory, a hub id, or the model's name at the endpoint."""
    endpoint: SuggestionEndpointConfig = SuggestionEndpointConfig()
    question: Template[Name] = (
        "Artikkel:\n{article}\n\nTidligere spørsmål:\n{questions}\n\n"
        "Skriv ett nytt spørsmål som artikkelen svarer på, og ikke noe annet.\nSpørsmål:"
    )
    """Prompt for a question. `{questions}` has the questions so far, one per line."""
    answer: Template[Name] = "Artikkel:\n{article}\n\nSvar kort, ut fra artikkelen.\nSpørsmål: {question}\nSvar:"
    """Prompt for an answer."""
    summary: Template[Name] = "Artikkel:\n{article}\n\nSkriv et sammendrag på to til fire setninger.\nSammendrag:"
    """Prompt for a summary."""
    new_tokens: Count = 200
    """Maximum number of generated tokens in a suggestion."""

    @model_validator(mode="after")
    def _check_template_fields(self) -> Self:
        for name in ("question", "answer", "summary"):
            allowed_fields = get_template_fields(type(self).model_fields[name].default)
            if not {"article"} <= get_template_fields(getattr(self, name)) <= allowed_fields:
                placeholders = " and ".join(f"{{{field_name}}}" for field_name in sorted(allowed_fields))
                raise ValueError(f"{name} should have {{article}}, and no field other than {placeholders}")
        return self


class ProjectConfig(Config):
    reference_page = "docs/annotate.md"

    task: Literal["qa_summary", "rating", "preference"]
    """The annotation task."""
    data: Annotated[list[Location], OneOrMore, Field(min_length=1)]
    """Files or hub ids of the items. For `preference`, it may instead be two evaluation runs."""
    out: Location
    """Directory of the database and the exports."""
    annotators: Annotated[list[AnnotatorName], OneOrMore, Field(min_length=1, max_length=MAX_ANNOTATORS)]
    """Names of the annotators."""
    columns: dict[str, Name] = {}
    """Column for each of the task's fields, if it has another name."""
    evaluation_task: Name | None = None
    """Task whose predictions are compared, if two evaluation runs have several in common."""
    annotations_per_item: Count | None = None
    """Number of ratings or votes that complete an item. By default, every annotator gets every item."""
    instructions: str = ""
    """Text that is shown in addition to the task's instructions."""
    language: Language = "nb"
    """Language of the interface, until an annotator selects the other."""
    suggestions: SuggestionConfig | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        annotator_count = len(self.annotators)
        if len({name.casefold() for name in self.annotators}) < annotator_count:
            raise ValueError("annotators should not list a name twice")
        if "coordinator" in self.annotators:
            raise ValueError("annotators should not list coordinator, which is the name of the coordinator's login")
        if self.task == "qa_summary" and annotator_count < REQUIRED_APPROVALS:
            raise ValueError(
                f"annotators has {annotator_count} names, and qa_summary needs at least {REQUIRED_APPROVALS}: "
                "an author and two reviewers"
            )
        if (self.annotations_per_item or 0) > annotator_count:
            raise ValueError(
                f"annotations_per_item is {self.annotations_per_item}, but annotators has {annotator_count} names"
            )
        tasks_by_key = {
            "suggestions": ["qa_summary"],
            "evaluation_task": ["preference"],
            "annotations_per_item": ["rating", "preference"],
        }
        for key, task_names in tasks_by_key.items():
            if getattr(self, key) and self.task not in task_names:
                raise ValueError(f"{key} applies to task {' or '.join(task_names)}, but task is {self.task}")
        return self

    @property
    def required_count(self) -> int:
        """The number of annotators who complete an item."""
        return REQUIRED_APPROVALS if self.task == "qa_summary" else self.annotations_per_item or len(self.annotators)
