"""Selects which of a recipe's tasks to run."""

import itertools
from collections.abc import Iterator
from typing import Any

from norglm.errors import UserError
from norglm.evaluate.config import EvalTaskConfig
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.nlebench.dataset import read_test_split
from norglm.io.remote_files import DataFile
from norglm.tasks import conversations, reading
from norglm.tasks.builtin import TASKS
from norglm.tasks.config import SavedTask, Task

TasksByName = dict[str, EvalTaskConfig]


def depends_on_model(recipe: NlebenchRecipe) -> bool:
    """Return whether the selection depends on the task that `recipe.model` was fine-tuned on."""
    if recipe.only:
        return False
    return bool(recipe.data) or not any(task.model or task.adapter for task in recipe.selected_tasks.values())


def select_tasks(recipe: NlebenchRecipe, saved_task: SavedTask | None) -> TasksByName:
    """Return the tasks in `recipe.only`, or else the one that fits `recipe.data` or a classifier, or else all.

    `saved_task` is that of `recipe.model` if `depends_on_model(recipe)`, and otherwise None.
    """
    tasks = recipe.selected_tasks
    if recipe.data:
        tasks = {name: task.model_copy(update={"data": recipe.data}) for name, task in tasks.items()}
        return tasks if recipe.only else _select_task_by_columns(recipe.data, tasks, saved_task)
    if saved_task and saved_task.task.label:
        return _select_finetuned_tasks(tasks, saved_task)
    return tasks


def _select_finetuned_tasks(tasks: TasksByName, saved_task: SavedTask) -> TasksByName:
    matching_tasks = {name: task for name, task in tasks.items() if saved_task.matches_task(task)}
    return matching_tasks or {
        "chat" if saved_task.task.is_chat else "own": EvalTaskConfig.model_validate(saved_task.task.model_dump())
    }


def _select_task_by_columns(location: str, tasks: TasksByName, saved_task: SavedTask | None) -> TasksByName:
    """Return the first task whose columns the data has.

    The fine-tuned task is tried first, then tasks whose file name matches, then those with the most fields.
    """

    def get_sort_key(candidate: tuple[str, EvalTaskConfig]) -> tuple[bool, int]:
        _, task = candidate
        matches_file_name = task.file and location.endswith(task.file)
        return not matches_file_name, -len(task.field_names)

    candidates = []
    if saved_task:
        for name, task in _select_finetuned_tasks(tasks, saved_task).items():
            candidates.append((name, _apply_training_columns(task, saved_task.task, location)))
    candidates += sorted(tasks.items(), key=get_sort_key)
    candidates.append(("chat", EvalTaskConfig.model_validate({"name": "chat"}).model_copy(update={"data": location})))

    causes = []
    for name, task in candidates:
        try:
            read_test_split("data", task.model_copy(update={"file": None}), _read_first_row)
        except reading.MissingColumnError as error:
            causes.append(f"For {name}, {error.cause}")
        else:
            return {name: task}
    raise UserError(
        f"data: no task has these columns. {causes[0]} "
        "Set only=TASK, and map its columns as in tasks.TASK.columns.article=COLUMN."
    )


def _read_first_row(task: EvalTaskConfig, file: DataFile) -> Iterator[Any]:
    if task.is_chat:
        conversations.check_layout(task, file)
        return iter([file])
    return itertools.islice(reading.read_task_columns(task, file), 1)


def _apply_training_columns(task: EvalTaskConfig, training_task: Task, location: str) -> EvalTaskConfig:
    """Use the columns that the recipe overrides, or else those of fine-tuning followed by the defaults."""
    default_columns = TASKS.get(task.name or "", {}).get("columns", {})
    training_columns = {
        name: [*columns, *default_columns.get(name, [name])] for name, columns in training_task.columns.items()
    }
    overridden_columns = {
        name: columns for name, columns in task.columns.items() if columns != default_columns.get(name)
    }
    return task.model_copy(
        update={
            "optional": training_task.optional,
            "group": training_task.group,
            "columns": default_columns | training_columns | overridden_columns,
            "data": location,
        }
    )
