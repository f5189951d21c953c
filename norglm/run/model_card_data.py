"""The model card's account of the training data of a run and its ancestors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from norglm.config.loader import read_config_tree
from norglm.config.stage import Stage
from norglm.io.schemas import DomainCounts, RunInfo, read_stored_fields
from norglm.io.tables import Cell, Table
from norglm.run.comparison import read_training_manifest
from norglm.run.lineage import Lineage, read_run_info
from norglm.run.metrics_log import read_step_metrics
from norglm.run.training_data import SourceSummary, TrainingData

_LICENCE_UNKNOWN = "not stated"
_MAX_DOMAINS = 20


@dataclass
class _PretrainingRun:
    name: str
    data: TrainingData
    last_step: int | None
    """None if all steps count."""


@dataclass
class _SourceUsage:
    summary: SourceSummary
    run_names: list[str] = field(default_factory=list)
    sampled_tokens: Counter[str] = field(default_factory=Counter)
    """By language. It is empty if unknown."""


def build_data_tables(
    lineage: Lineage, last_result: dict[str, Any] | None, redact_path: Callable[[str], str]
) -> list[Table]:
    """Return a table of the sources that the runs trained on, and one of their domains if any are known.

    `last_result` replaces the stored result of the last run.
    """
    task_rows: list[list[Cell]] = []
    run_notes = []
    # A run and its branches are one group, by the id of that run and then by their own ids.
    branch_groups: dict[str, dict[str, _PretrainingRun]] = {}
    run_infos = {name: run_info for name, path in lineage.runs.items() if (run_info := read_run_info(path))}
    for name, run_info in run_infos.items():
        directory = lineage.runs[name]
        last_step = lineage.last_steps.get(directory)
        if run_info.stage == Stage.PRETRAIN:
            if data := _read_training_data(directory, run_info):
                _add_pretraining_run(branch_groups, run_info.id, _PretrainingRun(name, data, last_step))
            else:
                run_notes.append(f"The data of {name} is unknown: its corpus was changed, moved or deleted.")
        elif (recipe := read_config_tree(directory / "recipe.yaml")).get("data"):
            is_last = name == next(reversed(run_infos))
            result = last_result if is_last and last_result else read_stored_fields(directory / "result.json")
            example_count = _count_training_examples(result)
            token_count = (read_step_metrics(directory, last_step) if last_step else result).get("tokens")
            licence = recipe.get("data_licence") or _LICENCE_UNKNOWN
            task_rows.append([name, redact_path(recipe["data"]), licence, example_count, None, token_count, None])

    source_rows = []
    distinct_sources: dict[tuple[str, str], SourceSummary] = {}
    for group in branch_groups.values():
        usages = _sum_source_usage(group.values())
        source_rows += [_build_source_row(source_name, usage) for (source_name, _), usage in usages.items()]
        run_notes += _describe_pretraining(list(group.values()), usages.values())
        distinct_sources |= {key: usage.summary for key, usage in usages.items()}
    header = [
        "Run",
        "Source",
        "Licence",
        "Documents or examples",
        "Tokens in the source",
        "Tokens trained on",
        "Languages",
    ]
    tables = [Table("Data", header, source_rows + task_rows, [*run_notes, *lineage.notes], is_prose=True)]
    if any(source.domains.documents for source in distinct_sources.values()):
        tables.append(_build_domain_table(list(distinct_sources.values())))
    return tables


def _count_training_examples(result: dict[str, Any]) -> int | None:
    if split_sizes := result.get("articles") or result.get("prompts"):  # RLHF has a split for each of its steps.
        return sum(size for name, size in split_sizes.items() if name not in ("validation", "held_out"))
    example_count: int | None = result.get("examples", {}).get("train")
    return example_count


def _add_pretraining_run(groups: dict[str, dict[str, _PretrainingRun]], run_id: str, run: _PretrainingRun) -> str:
    """Add `run` after the ancestors whose data it has stored, which may be deleted. Return the id of its group."""
    group_id = run_id
    if parent := run.data.parent:
        parent_run = _PretrainingRun(parent.run_name, parent.data, parent.last_step)
        group_id = _add_pretraining_run(groups, parent.run_id, parent_run)
    known_run = groups.setdefault(group_id, {}).setdefault(run_id, run)
    if known_run.last_step is not None and (run.last_step is None or run.last_step > known_run.last_step):
        known_run.last_step = run.last_step
        known_run.data = run.data  # The run may have been extended since the other copy was stored.
    elif not known_run.data.sampling:
        known_run.data = run.data
    return group_id


def _sum_source_usage(runs: Iterable[_PretrainingRun]) -> dict[tuple[str, str], _SourceUsage]:
    """Return the usage of each sampled source, by its name and fingerprint."""
    usages: dict[tuple[str, str], _SourceUsage] = {}
    for run in runs:
        token_counts = run.data.sampling.count_tokens(run.last_step) if run.data.sampling else {}
        for name, summary in run.data.sources.items():
            if name in token_counts or not run.data.sampling:
                usage = usages.setdefault((name, summary.fingerprint), _SourceUsage(summary))
                usage.run_names.append(run.name)
                usage.sampled_tokens.update(token_counts.get(name, {}))
    return usages


def _read_training_data(run_directory: Path, run_info: RunInfo) -> TrainingData | None:
    data = TrainingData.read_from_run(run_directory)
    manifest = read_training_manifest(run_directory, run_info)
    if data is None:  # Release 0.1.0 did not store the file.
        return TrainingData.from_manifest(manifest) if manifest else None
    for name, source in data.sources.items():
        if manifest:  # A licence can be corrected after training.
            source.licence = manifest.licences.get(name, source.licence)
    return data


def _build_source_row(source_name: str, usage: _SourceUsage) -> list[Cell]:
    source = usage.summary
    return [
        ", ".join(usage.run_names),
        source_name,
        source.licence or _LICENCE_UNKNOWN,
        source.documents,
        sum(source.tokens.values()),
        usage.sampled_tokens.total() or None,
        _format_languages(usage.sampled_tokens or Counter(source.tokens)),
    ]


def _describe_pretraining(runs: Sequence[_PretrainingRun], usages: Iterable[_SourceUsage]) -> list[str]:
    """Return the notes on a run and its branches, which all have one architecture."""
    notes = []
    token_counts = sum((usage.sampled_tokens for usage in usages), Counter[str]())
    flops_per_token = max(run.data.flops_per_token or 0 for run in runs)
    if token_counts and flops_per_token:
        run_names = " and ".join(f"{run.name} to step {run.last_step:,}" if run.last_step else run.name for run in runs)
        notes.append(
            f"{run_names} trained on {token_counts.total():,} tokens ({_format_languages(token_counts)}), "
            f"and took {token_counts.total() * flops_per_token:.2e} FLOPs."
        )
    for run in runs:
        if run.data.excluded_domains:
            notes.append(f"Domains excluded from the corpus of {run.name}: {run.data.excluded_domains:,}.")
    return notes


def _format_languages(token_counts: Counter[str]) -> str:
    return ", ".join(
        f"{name} {_format_ratio(count / token_counts.total())}" for name, count in token_counts.most_common()
    )


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.1%}" if ratio >= 0.001 else "under 0.1%"


def _build_domain_table(sources: list[SourceSummary]) -> Table:
    domains = DomainCounts.merge_counts((source.domains for source in sources), _MAX_DOMAINS)
    document_count = sum(source.documents for source in sources)
    rows: list[list[Cell]] = [
        [domain, count, _format_ratio(count / document_count)] for domain, count in domains.most_frequent.items()
    ]
    note = (
        f"The domain is known for {domains.documents:,} of the {document_count:,} documents in the pretraining sources."
    )
    return Table("Most frequent domains", ["Domain", "Documents", "Of all documents"], rows, [note])
