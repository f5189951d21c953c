"""Reads a task's test split."""

from collections import Counter
from collections.abc import Callable, Iterable

from norglm.errors import UserError
from norglm.evaluate.config import EvalTaskConfig
from norglm.io.remote_files import DataFile
from norglm.tasks import reading, sources
from norglm.tasks.reading import Row


def read_test_split[T](
    data_key: str, task: EvalTaskConfig, read_file: Callable[[EvalTaskConfig, DataFile], Iterable[T]]
) -> tuple[list[T], str]:
    """Return the items that `read_file` yields for the split's files, and a description of those files.

    The split is `task.split`, or else the other non-training split, or else all files. `data_key` is the recipe key of
    `task.data`, for error messages.
    """
    if not task.data:
        raise UserError(f"{data_key} is missing. Set it to a file or a hub id.")
    dataset = sources.find_splits(data_key, task.data, task.file)
    split_name = next(name for name in (task.split, "test", "validation", "train") if name in dataset.splits)
    split_files = dataset.splits[split_name]

    is_explicit_file = len(split_files) == 1 and task.data.endswith(split_files[0].name.name)
    has_only_training_data = list(dataset.splits) == ["train"] and any(map(sources.is_named_train, split_files))
    if has_only_training_data and not (is_explicit_file or dataset.test_ratio):
        raise UserError(
            f"{data_key}: {task.data} has only training data. Set it to test data, or name one file to use it anyway."
        )

    all_items = (item for file in split_files for item in read_file(task, file))
    items = reading.collect_rows(all_items, f"{data_key}: {task.data}")
    description = ", ".join(file.name.name for file in split_files[:3])
    if len(split_files) > 3:
        description += ", ..."
    if not dataset.test_ratio:
        return items, description
    test_start = sources.compute_test_start(dataset.test_ratio, len(items))
    return items[test_start:], f"the last {dataset.test_ratio:.0%} of {description}"


def read_fewshot_split[T](
    data_key: str, task: EvalTaskConfig, read_file: Callable[[EvalTaskConfig, DataFile], Iterable[T]]
) -> list[T] | None:
    """Return the items of `task.fewshot_data`, or else of the training split of `task.data`.

    Return None if `task.data` has only the rows that are evaluated.
    """
    key = f"{task.key_prefix}fewshot_data" if task.fewshot_data else data_key
    location = task.fewshot_data or task.data or ""
    dataset = sources.find_splits(key, location, None if task.fewshot_data else task.file)
    has_training_split = "train" in dataset.splits and (len(dataset.splits) > 1 or dataset.test_ratio)
    if not (task.fewshot_data or has_training_split):
        return None
    split_files = next(dataset.splits[name] for name in ("train", "validation", "test") if name in dataset.splits)
    items = reading.collect_rows((item for file in split_files for item in read_file(task, file)), f"{key}: {location}")
    return items[: sources.compute_test_start(dataset.test_ratio, len(items))]


def drop_incomplete_examples(examples: Iterable[Row], task: EvalTaskConfig) -> tuple[list[Row], Counter[str]]:
    """Return the examples that have no empty required field, and the number of skipped examples by reason."""
    complete_examples = []
    skipped_counts: Counter[str] = Counter()
    for example in examples:
        if empty_field := reading.find_empty_field(example, task):
            skipped_counts[f"empty_{empty_field}"] += 1
        elif task.choices and (len(example.choices) < 2 or "" in example.choices):
            skipped_counts["empty_choice"] += 1
        else:
            complete_examples.append(example)
    return complete_examples, skipped_counts
