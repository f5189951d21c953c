"""What NorEval's definitions say about a task, which is the unit that scores are reported in."""

from pydantic import BaseModel


class TaskInfo(BaseModel, frozen=True):
    """A task has one variant for each prompt and formulation. In the harness, each variant is a task of its own."""

    name: str
    is_partitioned: bool = False
    """Whether the variants are disjoint subsets of the examples, and not prompts for the same examples."""
    weight_by_size: bool = True
    """Whether those subsets are weighted by their numbers of examples, and not equally."""
    primary_metric: str | None = None
    """None selects the first metric of the definition."""
    category: str | None = None
    """None for a task without NorEval's metadata, whose score is neither normalized nor averaged with others."""
    languages: tuple[str, ...] = ()
    random_baseline: float = 0.0
    max_score: float = 1.0
    """The maximum of the primary metric, on the scale of `random_baseline`."""
