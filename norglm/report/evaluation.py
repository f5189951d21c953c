"""The report's sections on NLEBench scores and on sample outputs."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from norglm.config.loader import read_config_tree
from norglm.config.stage import Stage
from norglm.corpus.text.arrays import to_string_array
from norglm.corpus.text.pii import PiiType, mask_pii
from norglm.io.schemas import find_prediction_files, read_stored_fields
from norglm.io.tables import Cell, Table
from norglm.metrics.formatting import format_score
from norglm.report.runs import RunReader, select_runs
from norglm.run.model_card import redact_path
from norglm.tasks.overlap import Overlap

_SAMPLE_COUNT = 3
_MAX_SAMPLE_CHARACTERS = 600
# By stage: the title of the table, and the label and the record key of its first column.
_RLHF_SAMPLE_LAYOUTS: dict[str, tuple[str, str, str]] = {
    Stage.RLHF: ("Summaries", "Gold", "reference"),
    Stage.RLHF_CHAT: ("Replies", "Prompt", "prompt"),
}


def build_scores_section(runs: list[RunReader]) -> Iterator[Table]:
    """Yield a table for each task, whose columns are the runs and then the paper's models."""
    metadata_by_task: dict[str, dict[str, Any]] = defaultdict(dict)
    for run, path in _list_prediction_files(runs):
        metadata = read_stored_fields(path.with_suffix(".json"))
        if metadata.get("scores"):
            metadata_by_task[path.stem][run.name] = metadata
    paper_tables = read_config_tree(Path(__file__).with_name("paper.yaml")) if metadata_by_task else {}
    for task_name, metadata_by_run in metadata_by_task.items():
        yield _build_score_table(task_name, metadata_by_run, paper_tables.get(task_name.replace(".", "/"), {}))


def build_samples_section(runs: list[RunReader]) -> Iterator[Table]:
    """Yield the first outputs of each run, which avoids selection bias."""
    for run in runs:
        if not (run.stage in _RLHF_SAMPLE_LAYOUTS and run.result):
            continue
        title, input_label, input_key = _RLHF_SAMPLE_LAYOUTS[run.stage]
        before_records = _read_first_records(run.directory / "comparison" / "before.jsonl")
        after_records = _read_first_records(run.directory / "comparison" / "after.jsonl") or before_records
        samples = [
            [before[input_key], before["prediction"], after["prediction"]]
            for before, after in zip(before_records, after_records, strict=False)
        ]
        yield _build_sample_table(f"{title} in {run.name}", [input_label, "Fine-tuned", "After RL"], samples)

    for run, path in _list_prediction_files(runs):
        samples = []
        for record in _read_first_records(path):
            input_text = "\n".join(text for key, text in record.items() if key.startswith("input."))
            samples.append([input_text, record["reference"], record["prediction"]])
        yield _build_sample_table(f"Outputs on {path.stem} in {run.name}", ["Input", "Reference", "Output"], samples)


def _list_prediction_files(runs: list[RunReader]) -> list[tuple[RunReader, Path]]:
    evaluations = select_runs(runs, Stage.EVALUATE)
    return [(run, path) for run in evaluations for path in find_prediction_files(run.directory).values()]


def _build_score_table(task_name: str, metadata_by_run: dict[str, Any], paper_table: dict[str, Any]) -> Table:
    run_scores = [metadata["scores"] for metadata in metadata_by_run.values()]
    paper_models = paper_table.get("models", [])
    table_rows: list[list[Cell]] = []
    for metric_name in dict.fromkeys(name for task_scores in run_scores for name in task_scores["scores"]):
        run_cells = [_format_score_cell(task_scores, metric_name) for task_scores in run_scores]
        paper_cells = paper_table.get("scores", {}).get(metric_name, [None] * len(paper_models))
        table_rows.append([metric_name, *run_cells, *paper_cells])

    notes = [_describe_evaluation(run_name, metadata) for run_name, metadata in metadata_by_run.items()]
    if paper_table:
        note = f"The paper's scores are from its Table {paper_table['table']}, on {paper_table['data']}."
        if any(metadata["task"]["data"] != paper_table["data"] for metadata in metadata_by_run.values()):
            note += " Yours are on other data, so the two are not comparable."
        notes.append(note)
    return Table(f"Scores on {task_name}, with 95% intervals", ["", *metadata_by_run, *paper_models], table_rows, notes)


def _describe_evaluation(run_name: str, metadata: dict[str, Any]) -> str:
    task_scores = metadata["scores"]
    overlap_note = Overlap.model_validate(task_scores.get("overlap") or {}).format_note()
    return (
        f"{run_name}: {redact_path(metadata['model'])} by {metadata['method']}, "
        f"on {task_scores['n']:,} examples of {task_scores['data']}. {overlap_note}"
    )


def _format_score_cell(task_scores: dict[str, Any], metric_name: str) -> str | None:
    if metric_name not in task_scores["scores"]:
        return None
    return format_score(metric_name, task_scores["scores"][metric_name], task_scores["intervals"].get(metric_name))


def _read_first_records(path: Path) -> list[Any]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return list(map(json.loads, itertools.islice(file, _SAMPLE_COUNT)))


def _build_sample_table(title: str, header: list[str], samples: list[list[str]]) -> Table:
    return Table(title, header, list(map(_mask_and_truncate, samples)), is_prose=True)


def _mask_and_truncate(texts: list[str]) -> list[str]:
    # The digits of a phone number may be grouped by no-break spaces.
    texts = [re.sub(r"[^\S\n]", " ", text) for text in texts]
    # PII is masked before truncation, which could leave half of a number unrecognisable.
    texts = mask_pii(to_string_array(texts), get_args(PiiType)).to_pylist()
    return [f"{text[:_MAX_SAMPLE_CHARACTERS]}…" if len(text) > _MAX_SAMPLE_CHARACTERS else text for text in texts]
