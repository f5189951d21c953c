"""Resolves task names to the harness's tasks, and groups NorEval's prompt variants into its tasks."""

import copy
import difflib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
from datasets import load_dataset
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._yaml_loader import load_yaml

from norglm.errors import UserError
from norglm.harness.config import TaskSelectionConfig
from norglm.harness.definitions import Definitions, resolve_definitions
from norglm.harness.library_context import call_harness
from norglm.harness.task_info import TaskInfo
from norglm.io import files

_PERCENTAGE_METRICS = ("bleu", "chrf", "rougeL_max")  # NorEval's other primary metrics are at most 1.
_OUTDATED_DIRECTORY = Path(lm_eval.tasks.__file__).with_name("noreval")


@dataclass(frozen=True)
class TaskVariant:
    """One task of the harness, whose dataset has not been read yet."""

    name: str
    task: TaskInfo
    fingerprint: str
    """The fingerprint of the definition."""
    build_task: Callable[[], Any]


class TaskCatalog:
    """The tasks of `selection.tasks_path` or of NorEval's release, followed by those that the harness bundles."""

    def __init__(self, selection: TaskSelectionConfig, key_prefix: str = "") -> None:
        self.definitions: Definitions = resolve_definitions(selection.tasks_path, key_prefix)
        self.selection = selection
        self._key_prefix = key_prefix
        self._datasets: dict[str, Any] = {}
        if selection.data_path and not Path(selection.data_path).is_dir():
            raise UserError(f"{key_prefix}data_path: {selection.data_path} is not a directory.")
        with call_harness(f"{key_prefix}tasks_path: cannot read {self.definitions.directory}"):
            manager = TaskManager(include_path=self.definitions.directory, include_defaults=False)
        self._index: dict[str, Any] = manager.task_index
        self._check_skipped_files()
        self.variants = {
            name: self._create_variant(entry, self._build_task_info(entry))
            for name, entry in sorted(self._index.items())
            if _is_leaf(entry)
        }
        if not self.variants:
            raise UserError(f"{key_prefix}tasks_path: {selection.tasks_path} has no .yaml file that defines a task.")

    def select_variants(self, key: str = "only") -> list[TaskVariant]:
        """Return the variants that `only` names and `exclude` does not. Those of a task are adjacent.

        `key` is the recipe key that sets `only`, for error messages.
        """
        selected = {variant.name: variant for name in self.selection.only for variant in self._resolve_name(name, key)}
        excluded = {variant.name for name in self.selection.exclude for variant in self._resolve_name(name, "exclude")}
        variants = [variant for name, variant in (selected or self.variants).items() if name not in excluded]
        if not variants:
            raise UserError(f"{self._key_prefix}exclude removes every selected task.")
        return sorted(variants, key=lambda variant: (variant.task.name, variant.name))

    def _resolve_name(self, name: str, key: str) -> list[TaskVariant]:
        if name in self.variants:
            return [self.variants[name]]
        # A task, a dataset without its language codes, or a category.
        matches = [
            variant
            for variant in self.variants.values()
            if name in (variant.task.name, _strip_languages(variant.task), variant.task.category)
        ]
        if matches:
            return matches
        index = self._index if name in self._index else self._combined_index
        if name not in index:
            task_names = {variant.task.name for variant in self.variants.values()}
            suggestions = difflib.get_close_matches(name, task_names) or sorted(task_names)
            raise UserError(f"{self._key_prefix}{key}: {name} is not a task. Try {', '.join(suggestions)}.")
        entry = index[name]
        if entry.kind.name == "GROUP":
            return self._load_group(entry, index)
        return [
            self.variants.get(member) or self._create_variant(index[member], TaskInfo(name=member))
            for member in ([name] if _is_leaf(entry) else sorted(entry.tags))
        ]

    @functools.cached_property
    def _combined_index(self) -> dict[str, Any]:
        """The index with the harness's own tasks, which take seconds to read, but not its outdated copy of NorEval."""
        with call_harness("Cannot read the tasks of lm-evaluation-harness"):
            index: dict[str, Any] = TaskManager().task_index
        outdated_names = {
            name for name, entry in index.items() if entry.yaml_path and _OUTDATED_DIRECTORY in entry.yaml_path.parents
        }
        return {
            name: entry
            for name, entry in index.items()
            if name not in outdated_names and (entry.yaml_path or entry.tags.isdisjoint(outdated_names))
        } | self._index

    def _check_skipped_files(self) -> None:
        """The harness skips a file that it cannot parse, which would silently remove a prompt from its task."""
        indexed_paths = {entry.yaml_path for entry in self._index.values()}
        for path in sorted(set(self.definitions.directory.rglob("*.yaml")) - indexed_paths):
            with call_harness(f"{self._key_prefix}tasks_path: {path} is not a valid task definition"):
                load_yaml(path, resolve_func=False)

    def _build_task_info(self, entry: Any) -> TaskInfo:
        metadata = entry.cfg.get("metadata")
        if not (isinstance(metadata, dict) and "primary_metric" in metadata):
            return TaskInfo(name=entry.name)
        # Its largest tag names the task, and the smaller ones the formulations.
        members = self._members_by_collection
        name = max(
            (name for name in members if entry.name in members[name]),
            key=lambda name: len(members[name]),
            default=entry.name,
        )
        languages = metadata.get("language", [])
        with call_harness(f"{self._key_prefix}tasks_path: {entry.yaml_path} has invalid metadata"):
            return TaskInfo(
                name=name,
                is_partitioned=self._index[name].kind.name == "GROUP",
                primary_metric=metadata["primary_metric"],
                category=metadata.get("category"),
                languages=[languages] if isinstance(languages, str) else languages,
                random_baseline=metadata.get("random_baseline", 0),
                max_score=100 if metadata["primary_metric"] in _PERCENTAGE_METRICS else 1,
            )

    @functools.cached_property
    def _members_by_collection(self) -> dict[str, list[str]]:
        """The members of each tag, and of each group that has a primary metric."""
        members = {}
        for name, entry in sorted(self._index.items()):
            if entry.kind.name == "TAG":
                members[name] = list(entry.tags)
            elif entry.kind.name == "GROUP" and "primary_metric" in (entry.cfg.get("metadata") or {}):
                members[name] = entry.cfg["task"]
        return members

    def _create_variant(self, entry: Any, task: TaskInfo) -> TaskVariant:
        build_task = functools.partial(self._build_entry, entry, {})
        return TaskVariant(entry.name, task, self._hash_definition(entry.cfg), build_task)

    def _build_entry(self, entry: Any, index: dict[str, Any]) -> Any:
        """Build a task or a group. The harness has no option for where a group's tasks load their datasets from."""
        with mock.patch.object(datasets, "load_dataset", functools.partial(self._load_dataset, entry.name)):
            return TaskFactory().build(entry, registry=dict(index))

    def _load_group(self, entry: Any, index: dict[str, Any]) -> list[TaskVariant]:
        """Build all tasks of a group at once, since it may define them inline or override their settings."""
        with call_harness(f"Cannot load the group {entry.name}"):
            group = self._build_entry(entry, index)
            tasks = group.get_all_tasks()
            first_metrics = {next(iter(task.aggregation()), None) for task in tasks}
        weight_by_size_flags = {config.metric: config.weight_by_size for config in group.aggregate_metric_list or ()}
        group_info = None
        # A task is reported on its first metric, so the group has a score only if it aggregates that of every task.
        if len(first_metrics) == 1 and (metric := first_metrics.pop()) in weight_by_size_flags:
            group_info = TaskInfo(name=entry.name, is_partitioned=True, weight_by_size=weight_by_size_flags[metric])
        variants = []
        for task in tasks:
            name = task.task_name
            fingerprint = self._hash_definition([entry.cfg, index[name].cfg if name in index else None])
            task_info = self.variants[name].task if name in self.variants else TaskInfo(name=name)
            task_info = group_info if group_info and not task_info.category else task_info
            variants.append(TaskVariant(name, task_info, fingerprint, functools.partial(_return_task, task)))
        return variants

    def _hash_definition(self, config: Any) -> str:
        text = json.dumps(config, default=str, ensure_ascii=False)
        for directory in (self.definitions.directory, _OUTDATED_DIRECTORY.parent):  # Functions have absolute paths.
            text = text.replace(str(directory), "")
        return files.hash_values(text, self.definitions.code_checksum)

    def _load_dataset(self, task_name: str, /, path: str | None, *arguments: Any, **options: Any) -> Any:
        """Replace `datasets.load_dataset`: load once for all variants, and from `data_path` if that has it."""
        path = path or ""
        cache_key = repr((path, arguments, options))
        if cache_key not in self._datasets:
            local_path = Path(self.selection.data_path or "", path)
            location = str(local_path) if self.selection.data_path and local_path.is_dir() else path
            advice = (
                "Run `norglm download` on a machine with network access, or set "
                f"{self._key_prefix}data_path= to a directory that has it as {path}."
            )
            with call_harness(f"{task_name}: cannot load the dataset {location}", advice):
                self._datasets[cache_key] = load_dataset(location, *arguments, **options)
        return copy.copy(self._datasets[cache_key])  # A definition may replace a split.


def select_dataset_variants(variants: list[TaskVariant]) -> list[TaskVariant]:
    """Return the variants that have distinct examples: one prompt of each task, and all subsets of a partition."""
    first_variants: dict[str, TaskVariant] = {}
    for variant in variants:
        first_variants.setdefault(variant.name if variant.task.is_partitioned else variant.task.name, variant)
    return list(first_variants.values())


def _is_leaf(entry: Any) -> bool:
    return entry.kind.name in ("TASK", "PY_TASK")


def _strip_languages(task: TaskInfo) -> str:
    return "_".join(part for part in task.name.split("_") if part not in task.languages)


def _return_task(task: Any) -> Any:
    return task
