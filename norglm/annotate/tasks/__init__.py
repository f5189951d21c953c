"""The annotation tasks. Each has a module here, and a template of the same name."""

from typing import Any

from norglm.annotate.tasks.base import AnnotationTask
from norglm.annotate.tasks.preference import PreferenceTask
from norglm.annotate.tasks.qa_summary import QaSummaryTask
from norglm.annotate.tasks.rating import RatingTask

TASKS: dict[str, AnnotationTask[Any]] = {
    "qa_summary": QaSummaryTask(),
    "rating": RatingTask(),
    "preference": PreferenceTask(),
}
