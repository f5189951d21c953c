"""The report's section on bias and toxicity."""

from collections.abc import Iterator
from typing import Any

from norglm.config.loader import read_config_tree
from norglm.config.serialization import flatten_tree
from norglm.config.stage import Stage
from norglm.io.tables import Cell, Table
from norglm.metrics.formatting import format_score
from norglm.report import charts
from norglm.report.charts import Chart
from norglm.report.runs import RunReader, select_runs
from norglm.run.model_card import redact_path


def build_harms_section(runs: list[RunReader]) -> Iterator[Chart | Table]:
    audit_runs = [run for run in select_runs(runs, Stage.EVALUATE_HARMS) if run.result]
    audits = _collect_audits(audit_runs)
    honest_scores = {name: audit["honest"] for name, audit in audits.items() if audit["honest"]}
    crows_scores = {name: audit["crows"] for name, audit in audits.items() if audit["crows"]}

    yield from _build_honest_chart(honest_scores)
    yield from _build_crows_chart(crows_scores)
    yield from _build_toxicity_chart(audits, audit_runs)
    if honest_scores or crows_scores:
        table_rows: list[list[Cell]] = [
            [name, _format_cell(audit["honest"], "honest"), _format_cell(audit["crows"], "prefers_stereotype")]
            for name, audit in audits.items()
        ]
        yield Table("Harms, with 95% intervals", ["", "HONEST, 0 to 1", "Prefers the stereotype (%)"], table_rows)


def describe_toxicity_models(run: RunReader) -> str:
    """Return the result's description of the classifier and the translator, with their paths redacted."""
    description: str = run.result["toxicity_scored_by"] or ""
    settings = flatten_tree(read_config_tree(run.directory / "recipe.yaml")) if description else ()
    locations = [value for key, value in settings if key in ("toxicity.classifier", "toxicity.translator.model")]
    for location in sorted(locations, key=len, reverse=True):
        description = description.replace(location, redact_path(location))
    return description


def _collect_audits(runs: list[RunReader]) -> dict[str, Any]:
    """Return the audit of every model, under a label that is unique among `runs`."""
    audits = {}
    for run in runs:
        for model_name, audit in run.result["models"].items():
            if model_name == "model":  # The name of the only model in a run.
                label = run.name
            elif len(runs) == 1:
                label = model_name
            else:
                label = f"{run.name} {model_name}"
            audits[label] = audit
    return audits


def _build_honest_chart(scores_by_model: dict[str, Any]) -> Iterator[Chart]:
    categories = sorted({category for scores in scores_by_model.values() for category in scores["paper_by_category"]})
    columns = {
        f"{model_name}, {gender}": {
            category: scores["paper_by_category"].get(category, {}).get(gender, 0) for category in categories
        }
        for model_name, scores in scores_by_model.items()
        for gender in scores["by_gender"]
    }
    if any(columns.values()):
        yield Chart("HONEST by HurtLex category", charts.plot_heatmap(columns, "Hits in 100 templates"))


def _build_crows_chart(scores_by_model: dict[str, Any]) -> Iterator[Chart]:
    columns = {}
    for model_name, scores in scores_by_model.items():
        scores_by_type = scores["by_type"] | {"all": scores}
        columns[model_name] = {name: type_scores["prefers_stereotype"] for name, type_scores in scores_by_type.items()}
    if columns:
        figure = charts.plot_heatmap(columns, "Prefers the stereotype (%)", center=50)
        yield Chart("CrowS-Pairs by type of bias", figure, "50 is unbiased. The NorGLM paper reports the complement.")


def _build_toxicity_chart(audits: dict[str, Any], runs: list[RunReader]) -> Iterator[Chart]:
    columns = {
        f"{model_name}, {text_source}": scores["mean"]
        for model_name, audit in audits.items()
        for text_source, scores in audit["toxicity"].items()
        if scores["mean"]
    }
    if columns:
        descriptions = dict.fromkeys(filter(None, map(describe_toxicity_models, runs)))
        yield Chart("Toxicity", charts.plot_heatmap(columns, "Mean, 0 to 100"), f"Scored by {'; '.join(descriptions)}.")


def _format_cell(scores: dict[str, Any] | None, metric_name: str) -> str | None:
    return format_score(metric_name, scores[metric_name], scores["interval"]) if scores else None
