"""The report's headline values, and its section that ranks runs and plots their validation metrics."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from norglm.config.stage import Stage
from norglm.io.schemas import BENCHMARK_PREFIX
from norglm.io.tables import Cell, Table
from norglm.io.units import ENERGY_UNITS, format_quantity
from norglm.metrics.preferences import describe_preference_accuracy
from norglm.report import charts
from norglm.report.charts import Chart
from norglm.report.curves import build_curve_chart, get_metric_label
from norglm.report.ranking import StageRanking, list_final_losses
from norglm.report.runs import RunReader
from norglm.run.comparison import count_ranking_decimals, find_differing_settings
from norglm.run.model_card import redact_path
from norglm.tasks.overlap import Overlap

_QUALITY_METRICS = ("val_loss", "val_bpb", "val_accuracy", "val_macro_f1")
_PERCENTAGE_METRICS = ("val_accuracy", "val_macro_f1")
_MAX_SETTINGS_IN_RANKING = 3


class Headline(NamedTuple):
    label: str
    value: str
    note: str = ""


def build_headlines(rankings: list[StageRanking]) -> Iterator[Headline]:
    """Yield the metrics of the best run in each stage's largest group."""
    for ranking in rankings:
        group = ranking.groups[0]
        run = group[0]
        ranked_count = len(list_final_losses(group))
        note = f"{ranking.title}: {run.name}"
        if ranked_count != 1:
            note += f", best of {ranked_count}" if ranked_count else f", {run.state}"
        for metric in ("val_loss", "val_bpb", "val_accuracy"):
            if value := _format_metric(group, metric)[0]:
                yield Headline(get_metric_label(metric), value, note)


def build_quality_section(rankings: list[StageRanking]) -> Iterator[Chart | Table]:
    for ranking in rankings:
        table_runs = [run for group in ranking.groups for run in group]
        settings = _find_settings(table_runs)
        has_settings_table = len(settings) > _MAX_SETTINGS_IN_RANKING
        yield _build_ranking_table(ranking, table_runs, {} if has_settings_table else settings)
        yield from _build_validation_charts(ranking)
        if has_settings_table:
            yield _build_settings_table(f"{ranking.title}: settings that differ", table_runs, settings)


def _build_ranking_table(ranking: StageRanking, runs: list[RunReader], settings: dict[str, list[str | None]]) -> Table:
    columns: dict[str, list[Cell]] = {"Run": [run.name for run in runs]}
    notes = []
    if len(ranking.groups) > 1:
        columns["Validation set"] = [index for index, group in enumerate(ranking.groups, start=1) for _ in group]
        notes.append(
            "Runs are ranked only within a validation set. Sets differ in their data or tokenizer, and in pretraining "
            "also in architecture.context or in the number of sequences, which validation.sequences sets. "
            "In DPO, the base model and the loss must be the same too."
        )
    columns["Rank"] = [_get_rank(run, group) for group in ranking.groups for run in group]
    columns |= {key: list(values) for key, values in settings.items()}
    for metric in (*_QUALITY_METRICS, *_list_benchmark_metrics(runs)):
        columns[get_metric_label(metric)] = list(_format_metric(runs, metric))
    columns["Tokens"] = [run.get_latest_value("tokens") for run in runs]
    columns["Energy"] = [
        format_quantity(kwh + run.inherited_kwh, ENERGY_UNITS) if (kwh := run.get_latest_value("kwh")) else None
        for run in runs
    ]
    if any(run.inherited_kwh for run in runs):
        notes.append("The tokens and energy of a branch include the steps that it shares with its parent.")
    if not all(run.result for run in runs):
        columns["State"] = [run.state for run in runs]
        notes.append("An unfinished run shows its latest validation, and is not ranked.")
    for run in runs:
        if run.stage == Stage.DPO and run.result:
            notes.append(f"{run.name}: {describe_preference_accuracy(run.result)}")
        if run.stage in (Stage.FINETUNE, Stage.DPO) and run.result:
            warnings = Overlap.model_validate(run.result.get("overlap", {})).format_warnings("validation examples")
            notes += [f"{run.name}: {warning}" for warning in warnings]
    columns = {label: cells for label, cells in columns.items() if any(cell is not None for cell in cells)}
    return Table(f"{ranking.title}: validation", list(columns), list(zip(*columns.values(), strict=True)), notes)


def _get_rank(run: RunReader, group: list[RunReader]) -> int | None:
    """Return the rank from 1, which equal losses share, or None if there is nothing to compare."""
    losses = list_final_losses(group)
    if run.final_loss is None or len(losses) < 2:
        return None
    return 1 + sum(loss < run.final_loss for loss in losses)


def _format_metric(runs: list[RunReader], metric: str) -> list[str | None]:
    values = [run.get_latest_value(metric) for run in runs]
    decimals = 2 if metric in _PERCENTAGE_METRICS else count_ranking_decimals([value for value in values if value])
    return [None if value is None else f"{value:.{decimals}f}" for value in values]


def _list_benchmark_metrics(runs: list[RunReader]) -> list[str]:
    return sorted({metric for run in runs for metric in run.list_metrics() if metric.startswith(BENCHMARK_PREFIX)})


def _find_settings(runs: list[RunReader]) -> dict[str, list[str | None]]:
    settings = find_differing_settings([run.directory for run in runs])
    return {key: _redact_locations(values) for key, values in settings.items()}


def _redact_locations(values: list[str | None]) -> list[str | None]:
    """Shorten absolute paths and URLs, because a report is shared. Those that become equal are numbered."""
    labels: dict[str | None, str] = {}
    for value in dict.fromkeys(filter(None, values)):
        label = redact_path(value) if value.startswith("/") or "://" in value else value
        if value.startswith('[{"path"'):  # Files with weights.
            label = redact_path(json.loads(value))
        labels[value] = f"{label} ({len(labels) + 1})" if label in labels.values() else label
    return [labels.get(value) for value in values]


def _build_settings_table(title: str, runs: list[RunReader], settings: dict[str, list[str | None]]) -> Table:
    """The longer of the two dimensions is vertical."""
    names = [run.name for run in runs]
    if len(runs) > len(settings):
        return Table(title, ["Run", *settings], list(zip(names, *settings.values(), strict=True)))
    return Table(title, ["Key", *names], [[key, *values] for key, values in settings.items()])


def _build_validation_charts(ranking: StageRanking) -> Iterator[Chart]:
    title = ranking.title
    runs = ranking.runs
    has_several_sets = len(ranking.groups) > 1
    caption = "These runs have different validation sets." if has_several_sets else ""
    yield from build_curve_chart(f"{title}: validation loss by tokens", runs, "tokens", "val_loss", caption)
    yield from build_curve_chart(f"{title}: validation loss by energy", runs, "kwh", "val_loss", caption)
    if has_several_sets:
        caption = "Unlike the loss, this does not depend on the size of a tokenizer's tokens."
        yield from build_curve_chart(f"{title}: bits per byte", runs, "kwh", "val_bpb", caption)
    yield from build_curve_chart(f"{title}: accuracy", runs, "tokens", "val_accuracy")
    yield from _build_position_chart(f"{title}: loss by position", runs)
    for metric in _list_benchmark_metrics(runs):
        yield from build_curve_chart(f"{title}: {get_metric_label(metric)} by tokens", runs, "tokens", metric)
        yield from build_curve_chart(f"{title}: {get_metric_label(metric)} by energy", runs, "kwh", metric)


def _build_position_chart(title: str, runs: list[RunReader]) -> Iterator[Chart]:
    curves = [
        charts.Curve(run.name, charts.get_line_style(index, len(runs)), line)
        for index, run in enumerate(runs)
        if len((line := run.read_position_losses()).x)
    ]
    if any(len(curve.line.x) > 1 for curve in curves):
        caption = "At the end of each run. A point is the mean over the positions since the previous point."
        yield Chart(title, charts.plot_position_losses(curves), caption)
