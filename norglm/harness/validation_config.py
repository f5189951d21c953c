"""The recipe keys that score tasks of lm-evaluation-harness during training."""

from typing import Annotated

from pydantic import Field

from norglm.config.base import Count, Location, OneOrMore
from norglm.harness.config import TaskSelectionConfig
from norglm.tasks.config import Name
from norglm.training.config import ValidationConfig


class BenchmarkValidationConfig(ValidationConfig):
    benchmarks: Annotated[list[Name], OneOrMore] = []
    """Names of the [tasks to score at each validation](noreval.md#during-training), as in `only` of `noreval`."""
    benchmark_examples: Count = 500
    """Number of examples to score from the start of each benchmark's test set, with each of its prompts."""
    num_fewshot: int | None = Field(None, ge=0, le=1000)
    """Number of few-shot examples in the prompts of `benchmarks`. Defaults to each task's own setting."""
    tasks_path: Location | None = None
    """Directory of task definitions for `benchmarks`. Its Python files are executed. Defaults to the pinned release of
    NorEval, which is downloaded."""
    data_path: Location | None = None
    """Directory with copies of the datasets of `benchmarks`, as `OWNER/NAME`. Others are downloaded from the hub."""

    @property
    def task_selection(self) -> TaskSelectionConfig:
        return TaskSelectionConfig(only=self.benchmarks, tasks_path=self.tasks_path, data_path=self.data_path)
