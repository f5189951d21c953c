"""Maps the labels in a dataset, and their aliases, to class indices."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from norglm.errors import UserError
from norglm.tasks.config import Task
from norglm.tasks.reading import Row

MAX_CLASSES = 1000


def normalize_label(label: str) -> str:
    """Return `label` without letter case, surrounding whitespace or a zero fractional part.

    pandas writes 1 as 1.0 if the column has a missing value, and a Norwegian spreadsheet writes it as 1,0.
    """
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", label.strip().casefold())


def infer_labels[T: Task](task: T, label_counts: Counter[str], class_names: Sequence[str] = ()) -> T:
    """Return `task` with `labels` inferred from the data, unless the recipe sets them.

    The classes are `class_names` if those are usable. Otherwise they are the labels in `label_counts`, each named by
    its most frequent variant.
    """
    if not task.label or task.labels:
        return task
    if 2 <= len(class_names) == len(set(map(normalize_label, class_names))) <= MAX_CLASSES:
        has_numeric_names = any(normalize_label(name).isdecimal() for name in class_names)
        aliases = [[name] if has_numeric_names else [name, str(index)] for index, name in enumerate(class_names)]
        return task.model_copy(update={"labels": aliases})
    canonical_labels: dict[str, str] = {}
    for label, _ in sorted(label_counts.items(), key=lambda item: (-item[1], item[0])):
        canonical_labels.setdefault(normalize_label(label), label)
    canonical_labels.pop("", None)
    if not 2 <= len(canonical_labels) <= MAX_CLASSES:
        raise UserError(
            f"{task.key_prefix}label: the column {task.label} has {len(canonical_labels):,} distinct values, "
            f"expected 2 to {MAX_CLASSES:,}."
        )
    return task.model_copy(update={"labels": [[canonical_labels[key]] for key in sorted(canonical_labels)]})


def build_label_index(task: Task) -> dict[str, int]:
    """Return a mapping from each normalized label alias to its class index."""
    return {normalize_label(alias): index for index, aliases in enumerate(task.labels) for alias in aliases}


def get_class_index(row: Row, task: Task, label_index: dict[str, int]) -> int:
    """Return the class index of `row`. `label_index` is the result of `build_label_index(task)`."""
    if row.class_names and all(normalize_label(name) in label_index for name in row.class_names):
        return label_index[normalize_label(row.class_names[int(row.target)])]
    if normalize_label(row.target) not in label_index:
        raise UserError(
            f"{row.source_location}: the label {row.target[:80]!r} is none of {', '.join(task.class_names)}. "
            f"Correct it, or list the classes with their aliases, as in {task.key_prefix}labels='[no|0, yes|1]'."
        )
    return label_index[normalize_label(row.target)]


def get_word_fields(label_words: Sequence[str], key_prefix: str = "task.") -> list[str]:
    """Return the columns that `label_words` name in braces."""
    try:
        names = [name for word in label_words for _, name, _, _ in string.Formatter().parse(word) if name is not None]
    except ValueError:
        names = [""]
    if "" in names:
        raise UserError(f"{key_prefix}label_words: braces must contain a column name. Double any literal brace.")
    return list(dict.fromkeys(names))


def format_words(label_words: Sequence[str], row: Row) -> list[str]:
    """Return `label_words` with each column in braces replaced by its value in `row`."""
    return [
        "".join(text + (row.fields[name] if name else "") for text, name, _, _ in string.Formatter().parse(word))
        for word in label_words
    ]
