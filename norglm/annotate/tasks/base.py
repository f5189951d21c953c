"""The interface of an annotation task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import Annotation, ItemFields
from norglm.io.tables import Table

Statistics = dict[tuple[str, ...], Counter[Any]]
"""Counters by group. They are sums over items, so a submission updates them without reading other items."""


class Content(BaseModel, extra="forbid", frozen=True, strict=True):
    """The values of a task's form. Every field has a default, since a draft may be incomplete."""

    comment: str = ""

    def normalize(self) -> Self:
        """Return the content as it is stored on submission."""
        return self.model_copy(update={"comment": self.comment.strip()})

    def find_problem(self) -> str | None:
        """Return the key of the message that says why the normalized content cannot be submitted, if it cannot."""
        raise NotImplementedError

    def swap_sides(self) -> Self:
        """Convert between the stored order of two completions and the opposite display order."""
        return self


class AnnotationTask[C: Content](ABC):
    content_class: type[C]
    is_shared: ClassVar[bool] = False
    """Whether annotators edit and approve one annotation per item. Otherwise each has a private one."""
    preview_field: ClassVar[str]
    """The field whose beginning represents an item in a list."""
    export_names: ClassVar[tuple[str, ...]]

    def parse_content(self, serialized_content: str) -> C:
        return self.content_class.model_validate_json(serialized_content)

    @abstractmethod
    def read_items(self, config: ProjectConfig, skipped_counts: Counter[str]) -> Iterator[ItemFields]:
        """Yield the items of `config.data`, and add the unusable ones to `skipped_counts` by reason."""

    @abstractmethod
    def compute_statistics(self, fields: ItemFields, annotations: list[Annotation]) -> Statistics:
        """Return the contribution of an item that has at least one annotation."""

    @abstractmethod
    def build_tables(
        self, statistics: Statistics, suggestion_counts: dict[str, int], messages: Mapping[str, str]
    ) -> list[Table]:
        """Return the results on the coordinator's overview page."""

    @abstractmethod
    def build_export_records(
        self, item_id: int, fields: ItemFields, annotations: list[Annotation], is_complete: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield an item's records, each with the one of `export_names` that it belongs in."""


def compute_percent(count: float, total: float) -> float | None:
    return 100 * count / total if total else None
