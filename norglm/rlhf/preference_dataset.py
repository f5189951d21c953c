"""Reads candidates and preference pairs, in the same way whether a step or the user wrote them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from norglm.errors import UserError
from norglm.rlhf.config import MAX_COMPLETIONS_PER_PROMPT, RlhfRecipe, SplitConfig
from norglm.rlhf.dataset import ArticleDataset, compute_article_key, read_file_rows
from norglm.tasks import reading, sources
from norglm.tasks.config import Task
from norglm.tasks.overlap import compute_fingerprint
from norglm.tasks.reading import Row


@dataclass
class SummaryGroup:
    """One article, with its distinct summaries and the preferences among them."""

    key: int
    fields: dict[str, str]
    reference: str = ""
    summaries: list[str] = field(default_factory=list)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    """The indices in `summaries` of each pair's chosen and rejected summary."""

    def add_summary(self, summary: str, row: Row) -> int:
        """Add `summary`, which was read from `row`, unless it is a duplicate. Return its index."""
        if summary not in self.summaries:
            self.summaries.append(summary)
        if len(self.summaries) > MAX_COMPLETIONS_PER_PROMPT:
            raise UserError(
                f"{row.source_location}: an article may have at most {MAX_COMPLETIONS_PER_PROMPT} summaries. "
                "Remove some of them."
            )
        return self.summaries.index(summary)


class UserData(NamedTuple):
    recipe_key: str
    location: str
    groups: list[SummaryGroup]
    skipped_counts: Counter[str]


def read_candidates(location: str, task: Task) -> tuple[list[SummaryGroup], Counter[str]]:
    """Return the groups, and the number of skipped rows by reason.

    An empty candidate is kept, because a model can generate one.
    """
    groups: dict[int, SummaryGroup] = {}
    skipped_counts = Counter[str]()
    rows = _read_rows("candidates.data", location, task, task.target_field, ["candidate", "candidates"])
    for row in rows:
        fields = _select_task_fields(row, task)
        reference = row.fields[task.target_field]
        if empty_field := reading.find_empty_field(Row(row.source_location, fields, reference, ""), task):
            skipped_counts[f"empty_{empty_field}"] += 1
        else:
            key = compute_article_key(fields)
            group = groups.setdefault(key, SummaryGroup(key, fields, reference))
            group.add_summary(row.target, row)
    reading.check_skipped_rows(f"candidates.data: {location}", skipped_counts, len(rows))
    return list(groups.values()), skipped_counts


def read_preferences(location: str, task: Task) -> tuple[list[SummaryGroup], Counter[str]]:
    """Return the groups, and the number of skipped rows by reason."""
    groups: dict[int, SummaryGroup] = {}
    skipped_counts = Counter[str]()
    rows = _read_rows("reward.preferences", location, task, "rejected", ["chosen"])
    for row in rows:
        fields = _select_task_fields(row, task)
        chosen = row.target
        rejected = row.fields["rejected"]
        if empty_field := reading.find_empty_field(Row(row.source_location, fields, chosen, ""), task):
            skipped_counts[f"empty_{'chosen' if empty_field == task.target_field else empty_field}"] += 1
        elif chosen == rejected:
            skipped_counts["identical"] += 1
        else:
            key = compute_article_key(fields)
            group = groups.setdefault(key, SummaryGroup(key, fields))
            group.pairs.append((group.add_summary(chosen, row), group.add_summary(rejected, row)))
    reading.check_skipped_rows(f"reward.preferences: {location}", skipped_counts, len(rows))
    return list(groups.values()), skipped_counts


def read_user_data(recipe: RlhfRecipe, task: Task) -> UserData | None:
    """Read the recipe's preferences or candidates, if it has any."""
    if location := recipe.reward.preferences:
        return UserData("reward.preferences", location, *read_preferences(location, task))
    if location := recipe.candidates.data:
        return UserData("candidates.data", location, *read_candidates(location, task))
    return None


def split_preferences(
    groups: Sequence[SummaryGroup], dataset: ArticleDataset, config: SplitConfig
) -> tuple[list[SummaryGroup], list[SummaryGroup]]:
    """Return the reward model's training groups and its held-out groups.

    Every article that the policy is evaluated on is held out, and more are added until `config.held_out` is reached.
    """
    evaluation_articles = dataset.splits.validation + dataset.splits.held_out
    held_out_keys = dataset.evaluation_file_keys | {article.key for article in evaluation_articles}
    other_keys = sorted(group.key for group in groups if group.key not in held_out_keys)
    held_out_count = len(groups) - len(other_keys)
    target_count = min(math.ceil(config.held_out * len(groups)), config.most_held_out)

    policy = dataset.split_policy
    trained_keys = {group.key for group in groups if policy.is_excluded(compute_fingerprint(group.fields))}
    # Articles that an ancestor trained on are held out only if nothing else could be.
    if held_out_count or not trained_keys.issuperset(other_keys):
        other_keys = [key for key in other_keys if key not in trained_keys]
    held_out_keys.update(other_keys[: max(target_count - held_out_count, 0)])

    train_groups = [group for group in groups if group.key not in held_out_keys]
    held_out_groups = [group for group in groups if group.key in held_out_keys]
    return train_groups, held_out_groups


def _read_rows(recipe_key: str, location: str, task: Task, extra_field: str, target_columns: list[str]) -> list[Row]:
    """Return rows that have the task's fields and `extra_field`, with one of `target_columns` as their target."""
    field_names = [*task.field_names, extra_field]
    # A field is looked up under the task's column names first, and then under its own name.
    columns = {name: list(dict.fromkeys([*task.columns.get(name, []), name])) for name in field_names}
    reader_task = Task(
        prompt="".join(f"{{{name}}}" for name in field_names),
        answer=target_columns[0],
        columns=columns | {target_columns[0]: target_columns},
        optional=task.optional,
    )
    try:
        data_files, _ = sources.find_data_files(recipe_key, location)
        return read_file_rows(
            recipe_key, reader_task, data_files, expand_answers=len(target_columns) > 1, reference_field=extra_field
        )
    except reading.MissingColumnError as error:
        raise UserError(f"{recipe_key}: {error.cause} Rename one of the columns.") from None


def _select_task_fields(row: Row, task: Task) -> dict[str, str]:
    return {name: row.fields[name] for name in task.field_names}
