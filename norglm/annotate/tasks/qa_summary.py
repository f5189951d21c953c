"""A dialogue about an article and its summary, as in NO-Multi-QA-Sum (section 4.6 of the NorGLM paper)."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field

from norglm.annotate.config import REQUIRED_APPROVALS, ProjectConfig, SuggestionKind
from norglm.annotate.database import Annotation, ItemFields
from norglm.annotate.tasks.base import AnnotationTask, Content, Statistics, compute_percent
from norglm.annotate.tasks.sources import read_texts
from norglm.io.tables import Cell, Table

MAX_TURNS = 1000
"""A request of the maximum size could otherwise have 300,000 empty turns, and block the server for seconds."""


class Suggestion(BaseModel, extra="forbid", frozen=True, strict=True):
    text: str
    model: str


class TextField(BaseModel, extra="forbid", frozen=True, strict=True):
    text: str = ""
    suggestion: Suggestion | None = None
    """The suggestion that an annotator inserted into the field."""

    @property
    def origin(self) -> Literal["manual", "suggestion", "edited_suggestion"]:
        if not self.suggestion:
            return "manual"
        return "suggestion" if self.text == self.suggestion.text else "edited_suggestion"

    def normalize(self) -> Self:
        text = self.text.strip()
        return self if text == self.text else self.model_copy(update={"text": text})


class Turn(BaseModel, extra="forbid", frozen=True, strict=True):
    question: TextField = TextField()
    answer: TextField = TextField()

    def normalize(self) -> "Turn":
        question = self.question.normalize()
        answer = self.answer.normalize()
        return self if question is self.question and answer is self.answer else Turn(question=question, answer=answer)


class QaSummary(Content):
    turns: tuple[Turn, ...] = Field((), max_length=MAX_TURNS)
    summary: TextField = TextField()
    covers_summary: bool | None = None

    def normalize(self) -> Self:
        turns = map(Turn.normalize, self.turns)
        non_empty_turns = tuple(turn for turn in turns if turn.question.text or turn.answer.text)
        return super().normalize().model_copy(update={"turns": non_empty_turns, "summary": self.summary.normalize()})

    def find_problem(self) -> str | None:
        if not self.turns:
            return "missing_turn"
        if not all(turn.question.text and turn.answer.text for turn in self.turns):
            return "incomplete_turn"
        if not self.summary.text:
            return "missing_summary"
        return "missing_coverage" if self.covers_summary is None else None

    def iterate_fields(self) -> Iterator[tuple[SuggestionKind, TextField]]:
        for turn in self.turns:
            yield "question", turn.question
            yield "answer", turn.answer
        yield "summary", self.summary


class QaSummaryTask(AnnotationTask[QaSummary]):
    content_class = QaSummary
    is_shared = True
    preview_field = "article"
    export_names = ("contain", "not_contain")

    def read_items(self, config: ProjectConfig, skipped_counts: Counter[str]) -> Iterator[ItemFields]:
        for _, fields in read_texts(config, {"article": ["article", "text"]}):
            if fields["article"]:
                yield fields
            else:
                skipped_counts["empty_article"] += 1

    def compute_statistics(self, fields: ItemFields, annotations: list[Annotation]) -> Statistics:
        statistics: Statistics = defaultdict(Counter)
        content = self._parse_latest_content(annotations)
        for kind, field in content.iterate_fields():
            statistics["origins", kind][field.origin] += 1
        statistics["coverage",][content.covers_summary] += 1
        latest_revision_id = max(annotation.revision_id for annotation in annotations)
        approval_count = sum(annotation.revision_id == latest_revision_id for annotation in annotations)
        statistics["approvals",][min(approval_count, REQUIRED_APPROVALS)] += 1
        return statistics

    def build_tables(
        self, statistics: Statistics, suggestion_counts: dict[str, int], messages: Mapping[str, str]
    ) -> list[Table]:
        origin_rows: list[list[Cell]] = []
        for kind in get_args(SuggestionKind):
            origins = statistics.get(("origins", kind), Counter())
            shown_count = suggestion_counts.get(kind, 0)
            counts = [origins["manual"], shown_count, origins["suggestion"], origins["edited_suggestion"]]
            origin_rows.append([messages[kind], *counts, compute_percent(origins["suggestion"], shown_count)])
        origin_keys = ["field", "manual", "shown", "unchanged", "edited", "unchanged_percent"]
        approvals = statistics.get(("approvals",), Counter())
        approval_rows: list[list[Cell]] = [
            [f"{count} / {REQUIRED_APPROVALS}", approvals[count]] for count in range(1, REQUIRED_APPROVALS + 1)
        ]
        coverage = statistics.get(("coverage",), Counter())
        coverage_rows: list[list[Cell]] = [[messages["yes"], coverage[True]], [messages["no"], coverage[False]]]
        return [
            Table(messages["agreement"], [messages["approvals"], messages["items"]], approval_rows),
            Table(messages["covers_summary"], [messages["answer"], messages["items"]], coverage_rows),
            Table(
                messages["suggestions"],
                [messages[key] for key in origin_keys],
                origin_rows,
                [messages["suggestions_note"]],
            ),
        ]

    def build_export_records(
        self, item_id: int, fields: ItemFields, annotations: list[Annotation], is_complete: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        if not is_complete:
            return
        content = self._parse_latest_content(annotations)
        suggestions = [field.suggestion for _, field in content.iterate_fields() if field.suggestion]
        record = {
            "item": item_id,
            "article": fields["article"],
            "summary": content.summary.text,
            "question_answer": [[turn.question.text, turn.answer.text] for turn in content.turns],
            "summary_origin": content.summary.origin,
            "question_answer_origin": [[turn.question.origin, turn.answer.origin] for turn in content.turns],
            "suggestion_models": sorted({suggestion.model for suggestion in suggestions}),
            "annotators": [annotation.annotator_name for annotation in annotations],
        }
        yield "contain" if content.covers_summary else "not_contain", record

    def _parse_latest_content(self, annotations: list[Annotation]) -> QaSummary:
        return self.parse_content(max(annotations, key=lambda annotation: annotation.revision_id).content)
