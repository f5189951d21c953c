"""Adequacy and fluency ratings of translations (section 5.8 of the NorGLM paper)."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import Annotation, ItemFields
from norglm.annotate.tasks.base import AnnotationTask, Content, Statistics, compute_percent
from norglm.annotate.tasks.sources import read_texts
from norglm.errors import UserError
from norglm.io.tables import Cell, Table
from norglm.metrics.agreement import compute_kappa_from_counts, count_agreement
from norglm.translate.ratings import ASPECTS

ErrorTag = Literal["wrong_word", "missing_word", "word_order", "extra_word"]
Score = Annotated[int, Field(ge=1, le=5)]

_SET_FIELDS = ("dataset", "system")


class Rating(Content):
    adequacy: Score | None = None
    fluency: Score | None = None
    errors: tuple[ErrorTag, ...] = ()

    def normalize(self) -> Self:
        errors = tuple(tag for tag in get_args(ErrorTag) if tag in self.errors)
        return super().normalize().model_copy(update={"errors": errors})

    def find_problem(self) -> str | None:
        return None if self.adequacy and self.fluency else "missing_score"


class RatingTask(AnnotationTask[Rating]):
    content_class = Rating
    preview_field = "source"
    export_names = ("ratings",)

    def read_items(self, config: ProjectConfig, skipped_counts: Counter[str]) -> Iterator[ItemFields]:
        columns = {"source": ["original", "source"], "translation": ["translation", "target"]}
        columns |= {name: [name] for name in _SET_FIELDS}
        first_fields = None
        for location, fields in read_texts(config, columns, optional=_SET_FIELDS):
            if not (fields["source"] and fields["translation"]):
                skipped_counts["empty_translation" if fields["source"] else "empty_source"] += 1
                continue
            first_fields = first_fields or fields
            for name in _SET_FIELDS:
                if bool(fields[name]) != bool(first_fields[name]):
                    raise UserError(f"{location}: {name} should have a value in every row or in none.")
            yield fields

    def compute_statistics(self, fields: ItemFields, annotations: list[Annotation]) -> Statistics:
        statistics: Statistics = defaultdict(Counter)
        set_name = " / ".join(filter(None, (fields[name] for name in _SET_FIELDS)))
        ratings = [self.parse_content(annotation.content) for annotation in annotations]
        for name in {"", set_name}:  # The empty name stands for all sets.
            statistics["totals", name].update(items=1, ratings=len(ratings))
            statistics["totals", name].update(tag for rating in ratings for tag in rating.errors)
            for aspect in ASPECTS:
                scores = [getattr(rating, aspect) for rating in ratings]
                statistics["totals", name][aspect] += sum(scores)
                statistics[aspect, name] = count_agreement(scores)
        return statistics

    def build_tables(
        self, statistics: Statistics, suggestion_counts: dict[str, int], messages: Mapping[str, str]
    ) -> list[Table]:
        score_rows = []
        error_rows = []
        for name in sorted(name for group, name in statistics if group == "totals"):
            totals = statistics["totals", name]
            label = name or messages["all"]
            score_row: list[Cell] = [label, totals["items"], totals["ratings"]]
            for aspect in ASPECTS:
                score_row += [totals[aspect] / totals["ratings"], compute_kappa_from_counts(statistics[aspect, name])]
            score_rows.append(score_row)
            error_rows.append([label, *(compute_percent(totals[tag], totals["ratings"]) for tag in get_args(ErrorTag))])
        score_keys = ["set", "items", "ratings", "adequacy", "kappa", "fluency", "kappa"]
        return [
            Table(messages["scores"], [messages[key] for key in score_keys], score_rows, [messages["kappa_note"]]),
            Table(messages["error_percent"], [messages[key] for key in ("set", *get_args(ErrorTag))], error_rows),
        ]

    def build_export_records(
        self, item_id: int, fields: ItemFields, annotations: list[Annotation], is_complete: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for annotation in annotations:
            record = {"item": item_id, "rater": annotation.annotator_id, "rater_name": annotation.annotator_name}
            yield "ratings", record | self.parse_content(annotation.content).model_dump() | fields
