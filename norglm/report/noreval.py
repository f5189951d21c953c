"""The report's section on NorEval."""

from collections.abc import Iterator

from norglm.config.stage import Stage
from norglm.evaluate.noreval.result import NorevalResult, Score
from norglm.io.tables import Cell, Table
from norglm.report.runs import RunReader, select_runs
from norglm.run.model_card import redact_path


def build_noreval_section(runs: list[RunReader]) -> Iterator[Table]:
    """Yield a table of the normalized averages and one of the tasks, with a column for each finished evaluation."""
    results = {
        run.name: NorevalResult.model_validate(run.result)
        for run in select_runs(runs, Stage.EVALUATE_NOREVAL)
        if run.result
    }
    if not results:
        return
    averages = {name: result.averages for name, result in results.items()}
    if any(averages.values()):
        note = "0 is the random baseline and 100 the maximum. Averages over different tasks are not comparable."
        yield _build_table("NorEval's normalized averages, with 95% intervals", averages, [note])
    task_scores = {
        name: {f"{task_name} ({task.metric})": task.score for task_name, task in result.tasks.items()}
        for name, result in results.items()
    }
    notes = [_describe_evaluation(name, result) for name, result in results.items()]
    yield _build_table("NorEval's tasks, with 95% intervals", task_scores, notes)


def _build_table(title: str, scores_by_run: dict[str, dict[str, Score]], notes: list[str]) -> Table:
    rows: list[list[Cell]] = [
        [name, *(scores[name].format_cell() if name in scores else None for scores in scores_by_run.values())]
        for name in dict.fromkeys(name for scores in scores_by_run.values() for name in scores)
    ]
    return Table(title, ["", *scores_by_run], rows, notes)


def _describe_evaluation(run_name: str, result: NorevalResult) -> str:
    step = f" at step {result.step:,}" if result.step else ""
    return " ".join([f"{run_name}: {redact_path(result.model)}{step}.", *result.format_notes()])
