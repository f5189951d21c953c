"""The recipe keys that select tasks of lm-evaluation-harness."""

from typing import Annotated

from norglm.config.base import Config, FixedByContent, Free, Location, OneOrMore
from norglm.tasks.config import Name


class TaskSelectionConfig(Config):
    only: Free[Annotated[list[Name], OneOrMore]] = []
    """Names of the tasks to use: NorEval's tasks, datasets, formulations, single prompts or categories, or any other
    task of lm-evaluation-harness. Defaults to all tasks of NorEval, or of `tasks_path`."""
    exclude: Free[Annotated[list[Name], OneOrMore]] = []
    """Names to remove from the selection, in the same form as `only`."""
    tasks_path: FixedByContent[Location | None] = None
    """Directory of task definitions, such as a clone of NorEval's repository. Its Python files are executed. Defaults
    to the pinned release of NorEval, which is downloaded."""
    data_path: FixedByContent[Location | None] = None
    """Directory with copies of dataset repositories, as `OWNER/NAME`. Other datasets are downloaded from the hub."""
