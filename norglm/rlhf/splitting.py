"""Reads `data`, and selects its evaluation splits. Examples with the same `group_text` stay in the same split."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from norglm.finetune.splitting import SplitPolicy, hash_group
from norglm.io.remote_files import DataFile
from norglm.rlhf.config import EvaluationSplitConfig
from norglm.run.progress import log_info
from norglm.tasks import sources

MIN_HELD_OUT_COUNT = 2  # For a confidence interval.


class Splittable(Protocol):
    @property
    def group_text(self) -> str: ...

    @property
    def example_fingerprint(self) -> int: ...


@dataclass(frozen=True)
class SplitDataset[Splits: NamedTuple]:
    splits: Splits
    """A list of examples for each split. The last one is `held_out`."""
    split_policy: SplitPolicy
    skipped_counts: Counter[str]
    """The number of examples that are in no split, by reason."""

    @property
    def split_sizes(self) -> dict[str, int]:
        return {name: len(examples) for name, examples in self.splits._asdict().items()}

    @property
    def examples(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.splits)

    @property
    def truncated_count(self) -> int:
        return sum(example.is_truncated for example in self.examples)

    def format_split_sizes(self) -> str:
        return ", ".join(f"{size:,} {name}" for name, size in self.split_sizes.items())


def read_split_rows[T](location: str, read_files: Callable[[Sequence[DataFile]], list[T]]) -> dict[str, list[T]]:
    """Return the rows of the recipe key `data`, under the keys `train`, `validation` and `test`."""
    source = sources.find_splits("data", location)
    if sum(map(len, source.splits.values())) > 1 and os.environ.get("RANK", "0") == "0":
        files_by_role = {split.capitalize(): data_files for split, data_files in source.splits.items()}
        log_info("\n".join(sources.format_roles(files_by_role)))
    rows_by_split = {split: read_files(source.splits.get(split, [])) for split in ("train", "validation", "test")}
    train_rows = rows_by_split["train"]
    test_start = sources.compute_test_start(source.test_ratio, len(train_rows))
    if test_start < len(train_rows):
        rows_by_split["train"] = train_rows[:test_start]
        rows_by_split["test"] = train_rows[test_start:]
    return rows_by_split


def group_examples[T: Splittable](examples: list[T], policy: SplitPolicy) -> list[list[T]]:
    """Return the groups by descending id. The last ones are those that fine-tuning would validate on."""
    group_ids = policy.assign_groups(hash_group(example.group_text) for example in examples)
    groups: dict[int, list[T]] = {}
    for group_id, example in zip(group_ids, examples, strict=True):
        groups.setdefault(group_id, []).append(example)
    return [groups[group_id] for group_id in sorted(groups, reverse=True)]


def select_evaluation_splits[T: Splittable](
    test_groups: list[list[T]],
    validation_groups: list[list[T]],
    train_groups: list[list[T]],
    config: EvaluationSplitConfig,
    policy: SplitPolicy,
    skipped_counts: Counter[str],
) -> tuple[list[T], list[T], list[list[T]]]:
    """Return the held-out split, the validation split, and the groups that remain for training.

    The examples of test and validation files that are in no split are added to `skipped_counts`.
    """
    test_groups, trained_test_groups = _partition_groups(test_groups, policy)
    validation_groups, trained_validation_groups = _partition_groups(validation_groups, policy)
    skipped_counts += Counter(trained_on=count_examples(trained_test_groups + trained_validation_groups))
    splits = _pop_evaluation_splits(test_groups, validation_groups, train_groups, config, policy)
    skipped_counts += Counter(unused=count_examples(test_groups + validation_groups))
    return splits


def _partition_groups[T: Splittable](groups: list[list[T]], policy: SplitPolicy) -> tuple[list[list[T]], list[list[T]]]:
    """Return the groups that no ancestor trained on, and the others."""
    unseen_groups = []
    trained_groups = []
    for group in groups:
        if any(policy.is_excluded(example.example_fingerprint) for example in group):
            trained_groups.append(group)
        else:
            unseen_groups.append(group)
    return unseen_groups, trained_groups


def _pop_evaluation_splits[T: Splittable](
    test_groups: list[list[T]],
    validation_groups: list[list[T]],
    train_groups: list[list[T]],
    config: EvaluationSplitConfig,
    policy: SplitPolicy,
) -> tuple[list[T], list[T], list[list[T]]]:
    """Return the held-out split, the validation split, and the groups that remain for training.

    The groups that are used are removed from `test_groups` and `validation_groups`. Examples that an ancestor trained
    on are used only if there are too few others, and the validation split gets them first.
    """
    train_count = count_examples(train_groups)
    unseen_groups, trained_groups = _partition_groups(train_groups, policy)
    held_out_size = min(max(config.held_out * train_count, MIN_HELD_OUT_COUNT), config.most_held_out)
    validation_size = min(config.validation * train_count, config.most_validation)

    if count_examples(test_groups) >= MIN_HELD_OUT_COUNT:
        held_out = pop_examples(test_groups, config.most_held_out)
    else:
        unseen_size = held_out_size
        if trained_groups:  # The two splits divide the unseen examples in proportion to their sizes.
            unseen_count = count_examples(unseen_groups + validation_groups)
            proportional_size = unseen_count * config.held_out / (config.held_out + config.validation)
            unseen_size = min(unseen_size, max(proportional_size, MIN_HELD_OUT_COUNT))
        held_out = pop_examples(unseen_groups, unseen_size, reserved_groups=max(4 - len(trained_groups), 0))
        if trained_groups:
            held_out += pop_examples(validation_groups, unseen_size - len(held_out))
        if len(held_out) < min(MIN_HELD_OUT_COUNT, held_out_size):
            held_out += pop_examples(trained_groups, held_out_size - len(held_out), reserved_groups=4)

    validation = (
        pop_examples(validation_groups, config.most_validation)
        or pop_examples(unseen_groups, validation_size, reserved_groups=max(3 - len(trained_groups), 0))
        or pop_examples(trained_groups, validation_size, reserved_groups=3)
    )
    return held_out, validation, trained_groups + unseen_groups


def pop_examples[T](groups: list[list[T]], target_count: float, reserved_groups: int = 0) -> list[T]:
    """Remove complete groups from the end of `groups` until they contain `target_count` examples.

    `reserved_groups` groups always remain: one for each split that is still to be filled.
    """
    examples: list[T] = []
    while len(groups) > reserved_groups and len(examples) < target_count:
        examples += groups.pop()
    return examples


def count_examples[T](groups: list[list[T]]) -> int:
    return sum(map(len, groups))
