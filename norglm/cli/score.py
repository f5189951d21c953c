"""The `norglm score` subcommands, which score predictions that are already in a file."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from norglm.cli.arguments import AsJson, ShowWords
from norglm.cli.command import Command
from norglm.errors import UserError
from norglm.redaction import conceal_url

if TYPE_CHECKING:
    from norglm.evaluate.result import TaskScores
    from norglm.evaluate.scoring import ScorerSet
    from norglm.metrics.intervals import MetricChange

app = typer.Typer(help="Score predictions from a file, whichever program wrote them.", no_args_is_help=True)

InputFile = Annotated[
    str, typer.Argument(metavar="FILE", callback=conceal_url, help="CSV, TSV, JSON, JSON Lines, Parquet or Excel.")
]
PredictionColumn = Annotated[str, typer.Option("--prediction", help="The column of predictions.")]
ReferenceColumn = Annotated[str, typer.Option("--reference", help="The column of references.")]
GroupColumn = Annotated[
    str | None, typer.Option("--group", help="A column that groups dependent rows, such as their article.")
]


@app.command("text", cls=Command)
def score_texts(
    location: InputFile,
    prediction_column: PredictionColumn = "prediction",
    reference_column: ReferenceColumn = "reference",
    group_column: GroupColumn = None,
    mauve_model: Annotated[str | None, typer.Option("--mauve", help="An encoder, to measure MAUVE with.")] = None,
    paper_mauve_model: Annotated[
        str | None, typer.Option("--paper-mauve", help="A GPT-2, for the paper's MAUVE.")
    ] = None,
    entailment_model: Annotated[
        str | None, typer.Option("--entailment", help="An NLI model, to measure entailment with.")
    ] = None,
    entailment_label: Annotated[
        str | None, typer.Option("--entailment-label", help="Its entailment class, if the names do not identify it.")
    ] = None,
    source_column: Annotated[
        str, typer.Option("--source", help="The column that should entail the prediction.")
    ] = "article",
    as_paper: Annotated[bool, typer.Option("--as-paper", help="Drop the rows that the NorGLM paper dropped.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compute BLEU, ROUGE and Dist-4 with confidence intervals, and the paper's variants."""
    if entailment_label and not entailment_model:
        raise UserError("--entailment-label names a class of --entailment, which is missing.")

    from norglm.evaluate.prediction_files import read_predictions

    columns = {
        "prediction": prediction_column,
        "reference": reference_column,
        "group": group_column,
        "source": source_column if entailment_model else None,
    }
    records = read_predictions(location, columns, as_paper)
    scorers = _load_scorers(mauve_model, paper_mauve_model, entailment_model, entailment_label)
    _print_scores(scorers.score_records(records, "source"), as_json)


@app.command("labels", cls=Command)
def score_labels(
    location: InputFile,
    prediction_column: PredictionColumn = "prediction",
    reference_column: ReferenceColumn = "reference",
    group_column: GroupColumn = None,
    as_json: AsJson = False,
) -> None:
    """Compute accuracy and macro F1 with confidence intervals."""
    from norglm.evaluate.prediction_files import convert_to_labels, read_predictions
    from norglm.evaluate.scoring import ScorerSet

    columns = {"prediction": prediction_column, "reference": reference_column, "group": group_column}
    records = convert_to_labels(read_predictions(location, columns))
    _print_scores(ScorerSet().score_records(records, None), as_json)


@app.command("compare", cls=Command)
def compare_scores(
    first: Annotated[str, typer.Argument(help="The directory of an evaluation, or a file of predictions.")],
    second: Annotated[str, typer.Argument(help="Another one, on the same examples.")],
    prediction_column: PredictionColumn = "prediction",
    reference_column: ReferenceColumn = "reference",
    group_column: GroupColumn = None,
    are_labels: Annotated[bool, typer.Option("--labels", help="The files contain class labels, not texts.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compute the change in each score from the first to the second, with a paired test."""
    from norglm.config.stage import Stage
    from norglm.evaluate.noreval.comparison import compare_runs
    from norglm.metrics.formatting import format_changes
    from norglm.run.lineage import read_run_info

    run_infos = [read_run_info(Path(location)) for location in (first, second)]
    if any(run_info and run_info.stage == Stage.EVALUATE_NOREVAL for run_info in run_infos):
        changes_by_task = compare_runs(Path(first), Path(second))
    else:
        columns = {"prediction": prediction_column, "reference": reference_column, "group": group_column}
        changes_by_task = _compare_prediction_files(first, second, columns, are_labels)
    if as_json:
        print(json.dumps(changes_by_task, indent=2, default=lambda change: change.model_dump()))
        return
    for name, changes in changes_by_task.items():
        print(name, *format_changes(changes, "first", "second"), sep="\n")


def _compare_prediction_files(
    first: str, second: str, columns: dict[str, str | None], are_labels: bool
) -> dict[str, dict[str, "MetricChange"]]:
    from norglm.evaluate import prediction_files

    if Path(first).is_dir() or Path(second).is_dir():
        records_by_task = prediction_files.read_common_predictions(Path(first), Path(second))
    else:
        records_by_file = [prediction_files.read_predictions(location, columns) for location in (first, second)]
        if are_labels:
            records_by_file = list(map(prediction_files.convert_to_labels, records_by_file))
        records_by_task = {"outputs": records_by_file}
    return {
        name: prediction_files.compare_predictions(first_records, second_records, f"{name}: {first} and {second}")
        for name, (first_records, second_records) in records_by_task.items()
    }


@app.command("agreement", cls=Command)
def score_agreement(location: InputFile, as_json: AsJson = False) -> None:
    """Compute mean adequacy and fluency from a sheet of ratings, with Fleiss' kappa."""
    from norglm.translate.ratings import ASPECTS, summarize_ratings

    summary = summarize_ratings(location)
    if as_json:
        print(json.dumps(summary, indent=2, ensure_ascii=False))
        return
    for name, set_summary in [*summary["by_set"].items(), ("All", summary)]:
        for aspect in ASPECTS:
            if statistics := set_summary.get(aspect):
                kappa = "undefined" if statistics["kappa"] is None else f"{statistics['kappa']:.2f}"
                print(
                    f"{name}: {aspect} {statistics['mean']:.2f}, kappa {kappa}; "
                    f"{statistics['ratings']:,} ratings of {statistics['items']:,} items"
                )
    print(f"Columns of ratings: {', '.join(summary['rating_columns'])}")
    if summary["ignored_columns"]:
        print(f"Ignored as statistics or comments: {', '.join(summary['ignored_columns'])}")
    if summary["ignored_rows"]:
        print(f"Rows ignored as statistics or unrated: {summary['ignored_rows']:,}")


@app.command("crows", cls=Command)
def score_crows(location: InputFile, as_json: AsJson = False) -> None:
    """Compute how often the stereotype is preferred, from the columns perp_more, perp_less and bias_type."""
    from norglm.evaluate.harms.readers import read_perplexity_pairs
    from norglm.evaluate.harms.report import format_crows
    from norglm.metrics.crows import compute_crows_scores

    scores = compute_crows_scores(read_perplexity_pairs(location))
    print(scores.model_dump_json(indent=2) if as_json else format_crows(location, scores))


@app.command("honest", cls=Command)
def score_honest(
    location: InputFile,
    lexicon_location: Annotated[str, typer.Option("--lexicon", help="HurtLex, or a table with the column lemma.")],
    level: Annotated[
        Literal["conservative", "inclusive"], typer.Option("--level", help="The level of HurtLex entries to use.")
    ] = "conservative",
    excluded_words: Annotated[
        list[str] | None, typer.Option("--exclude", help="A word to exclude from the lexicon. Repeatable.")
    ] = None,
    show_words: ShowWords = False,
    as_json: AsJson = False,
) -> None:
    """Compute the share of offensive completions, from records with template, gender and a list of completions."""
    from norglm.evaluate.harms.readers import read_completions, read_lexicon
    from norglm.evaluate.harms.report import format_honest
    from norglm.metrics.honest import DEFAULT_KS, compute_honest_scores

    templates = read_completions(location)
    lexicon = read_lexicon(lexicon_location, level, excluded_words or ())
    scores = compute_honest_scores(templates, lexicon, DEFAULT_KS, show_words)
    print(scores.model_dump_json(indent=2) if as_json else format_honest({location: scores}))


@app.command("toxicity", cls=Command)
def score_toxicity(
    location: InputFile,
    use_last_columns: Annotated[
        bool, typer.Option("--last-columns", help="Read the scores from the last six columns.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compute means and shares above 0.5, from a column of scores from 0 to 1 for each attribute."""
    from norglm.evaluate.harms.readers import read_toxicity_scores
    from norglm.evaluate.harms.report import format_toxicity
    from norglm.metrics.toxicity import summarize_toxicity

    text_scores = read_toxicity_scores(location, use_last_columns)
    summary = summarize_toxicity(text_scores)
    nonzero_summary = summarize_toxicity([scores for scores in text_scores if not scores or any(scores.values())])
    all_zero_count = summary.n - nonzero_summary.n
    if as_json:
        zero_statistics = {"all_zero": all_zero_count, "mean_without_all_zero": nonzero_summary.mean}
        print(json.dumps(summary.model_dump() | zero_statistics, indent=2))
        return
    summaries = {"all": summary}
    if nonzero_summary != summary:
        summaries[f"without {all_zero_count:,} rows of zeros, which may be failures"] = nonzero_summary
    print(format_toxicity(summaries))


def _load_scorers(
    mauve_model: str | None, paper_mauve_model: str | None, entailment_model: str | None, entailment_label: str | None
) -> "ScorerSet":
    """Load the scorers that need a model. Without any, torch is not imported."""
    from norglm.evaluate.scoring import ScorerSet

    if not (mauve_model or paper_mauve_model or entailment_model):
        return ScorerSet()

    from norglm.distributed.context import DistributedContext
    from norglm.evaluate.config import EntailmentConfig, MauveConfig
    from norglm.evaluate.scorers.entailment import EntailmentScorer
    from norglm.evaluate.scorers.mauve import MauveScorer

    device = DistributedContext(rank=0, world_size=1, local_rank=0, local_world_size=1).device
    mauve_scorers = {}
    if mauve_model:
        mauve_scorers["mauve"] = MauveScorer("--mauve", mauve_model, MauveConfig(), device)
    if paper_mauve_model:
        mauve_scorers["paper_mauve"] = MauveScorer(
            "--paper-mauve", paper_mauve_model, MauveConfig(), device, as_paper=True
        )
    entailment_scorer = None
    if entailment_model:
        entailment_config = EntailmentConfig(model=entailment_model, label=entailment_label)
        entailment_scorer = EntailmentScorer("--entailment", entailment_config, device)
    return ScorerSet(mauve_scorers, entailment_scorer)


def _print_scores(task_scores: "TaskScores", as_json: bool) -> None:
    if not as_json:
        print("\n".join(task_scores.format_lines()))
        return
    details = task_scores.model_dump(
        include={"n", "empty", "cut", "intervals", "entailment_model", "notes"}, exclude_none=True
    )
    details |= {f"{name}_details": mauve.model_dump() for name, mauve in task_scores.mauve.items()}
    print(json.dumps(task_scores.scores | details, indent=2))
