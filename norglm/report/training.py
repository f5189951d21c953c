"""The report's overview, and its sections on the corpus, training and RLHF."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from norglm.config.stage import RLHF_STAGES, Stage
from norglm.io.schemas import DomainCounts, Manifest
from norglm.io.tables import Cell, Table
from norglm.metrics.formatting import format_score
from norglm.report import charts
from norglm.report.charts import Chart
from norglm.report.curves import VALIDATION_CAPTION, build_curve_chart
from norglm.report.ranking import StageRanking
from norglm.report.runs import EXTERNAL_STAGE, RunReader, include_training_steps, select_runs

_MAX_DOMAINS = 10


def build_overview_section(runs: list[RunReader]) -> Iterator[Table]:
    header = ["Run", "Stage", "State", "Parameters", "Steps", "Tokens"]
    yield Table("Runs", header, [_build_overview_row(run) for run in include_training_steps(runs)])


def build_corpus_section(runs: list[RunReader]) -> Iterator[Chart | Table]:
    for run in runs:
        manifest_path = run.directory / "manifest.json"
        if not manifest_path.is_file():
            continue
        manifest = Manifest.read(manifest_path)
        dropped_counts = dict(Counter(manifest.documents.dropped).most_common())
        waterfall = charts.plot_waterfall(manifest.documents.read, dropped_counts)
        yield Chart(f"Documents dropped from {run.name}, by reason", waterfall)

        token_counts = _count_tokens_by_language(manifest)
        caption = "The inner ring shows languages, and the outer ring their sources."
        yield Chart(f"Tokens of {run.name}", charts.plot_token_mix(token_counts), caption)

        table_rows: list[list[Cell]] = []
        for source, documents in manifest.by_source.items():
            token_count = sum(source_counts.get(source, 0) for source_counts in token_counts.values())
            table_rows.append([source, documents.read, documents.kept, token_count, manifest.licences.get(source)])
        yield Table(f"Sources of {run.name}", ["Source", "Read", "Kept", "Tokens", "Licence"], table_rows)
        if domains := DomainCounts.merge_counts(manifest.domains.values(), _MAX_DOMAINS).most_frequent:
            yield Table(f"Most frequent domains of {run.name}", ["Domain", "Documents"], list(domains.items()))


def build_training_section(rankings: list[StageRanking]) -> Iterator[Chart]:
    """Yield the charts of each stage, with a curve for each of its runs."""
    for ranking in rankings:
        title = ranking.title
        runs = ranking.runs
        yield from build_curve_chart(f"{title}: training loss", runs, "tokens", "loss", VALIDATION_CAPTION)
        yield from build_curve_chart(f"{title}: learning rate", runs, "tokens", "lr")
        yield from build_curve_chart(f"{title}: gradient norm", runs, "tokens", "grad_norm", "Before clipping.")
        caption = "Excludes the time for validation and checkpoints."
        yield from build_curve_chart(f"{title}: throughput", runs, "step", "tokens_per_s", caption)


def build_rlhf_section(runs: list[RunReader]) -> Iterator[Chart | Table]:
    policy_runs = select_runs(runs, Stage.RLHF_RL)
    yield from build_curve_chart("Reward", policy_runs, "step", "reward", VALIDATION_CAPTION)
    yield from build_curve_chart("KL from the fine-tuned model", policy_runs, "step", "kl")
    yield from build_curve_chart("Similarity to the gold summaries", policy_runs, "step", "val_similarity")
    yield from (_build_change_table(run) for run in runs if run.stage in RLHF_STAGES and run.result)


def _build_overview_row(run: RunReader) -> list[Cell]:
    is_training_run = run.get_latest_value("loss") is not None
    latest_values = [run.get_latest_value(name) if is_training_run else None for name in ("step", "tokens")]
    state = None if run.stage == EXTERNAL_STAGE else run.state
    return [run.name, run.stage, state, run.result.get("parameters"), *latest_values]


def _count_tokens_by_language(manifest: Manifest) -> dict[str, dict[str, int]]:
    """Return the token counts by language and then by source, both in descending order."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for shard in manifest.shards:
        counts[shard.lang][shard.source] += shard.tokens
    languages = sorted(counts, key=lambda language: -counts[language].total())
    return {language: dict(counts[language].most_common()) for language in languages}


def _build_change_table(run: RunReader) -> Table:
    table_rows = [
        [
            name,
            format_score(name, change["before"], None),
            format_score(name, change["after"], None),
            format_score(name, change["after"] - change["before"], change["interval"]),
        ]
        for name, change in run.result["changes"].items()
    ]
    notes = [run.result["verdict"], *run.result["caveats"]]
    if (accuracy := (run.result.get("reward_model") or run.result).get("reward_accuracy")) is not None:
        notes.append(f"The reward model's accuracy is {accuracy:.1f}% on held-out pairs.")
    header = ["", "Fine-tuned", "Final", "Change (95% interval)"]
    return Table(f"What RL changed in {run.name}", header, table_rows, notes)
