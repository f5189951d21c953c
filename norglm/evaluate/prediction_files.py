"""Reads predictions for `norglm score`, from an evaluation or from any program's table."""

from pathlib import Path
from typing import Any

from norglm.errors import UserError
from norglm.io import files
from norglm.io.readers import find_single_file
from norglm.io.remote_files import DataFile
from norglm.io.schemas import find_prediction_files
from norglm.metrics.intervals import MetricChange, compute_paired_changes
from norglm.metrics.scores import build_metrics, get_group_keys
from norglm.tasks import labels, reading

PredictionRecord = dict[str, Any]

# The NorGLM authors' files have this text where generation failed.
_OVERFLOW_PLACEHOLDER = "Token indices sequence length is longer than 2048."
_LIKELIHOOD_COLUMNS = ("log_likelihood", "tokens", "bytes")
_MODEL_SCORE_COLUMNS = (*_LIKELIHOOD_COLUMNS, "paper_perplexity", "entailment", "paper_entailment")
_BOOLEAN_DIGITS = {"false": "0", "true": "1"}


def read_predictions(location: str, columns: dict[str, str | None], as_paper: bool = False) -> list[PredictionRecord]:
    """Read the file at `location`.

    `columns` maps each record key, which is also the name of a command-line option, to its column or None.
    `as_paper` drops the rows that the NorGLM paper dropped.
    """
    file = find_single_file(location)
    selected_columns = {key: column for key, column in columns.items() if column}
    optional_keys = [
        key for key in ("group", "cut", "references", *_MODEL_SCORE_COLUMNS) if key not in selected_columns
    ]
    candidates = {key: [column] for key, column in selected_columns.items()} | {key: [key] for key in optional_keys}
    try:
        located_rows = reading.collect_rows(reading.read_columns(file, candidates, optional_keys), file)
    except reading.MissingColumnError as error:
        raise UserError(f"{error.cause} Select the column with --{error.field}.") from None
    _parse_reference_lists([cells for _, cells in located_rows])

    records = []
    for source_location, cells in located_rows:
        record = _build_record(cells, selected_columns, source_location)
        if not record["reference"].strip() and not as_paper:
            raise UserError(f"{source_location}: {columns['reference']} is empty. Every row needs a reference.")
        records.append(record)
    if as_paper:
        records = _drop_incomplete_rows(records, file, list(selected_columns.values()))
    if not records:
        raise UserError(f"--as-paper drops every row of {file}. Omit that option.")
    return _drop_unrelated_score_columns(records)


def _build_record(cells: dict[str, Any], columns: dict[str, str], source_location: str) -> PredictionRecord:
    if isinstance(cells["prediction"], list) and len(cells["prediction"]) > 1:
        column = columns["prediction"]
        raise UserError(
            f"{source_location}: {column} is a list, and a row must have one output. "
            f"Select an item with --prediction {column}.0, or join them with --prediction {column}.lines."
        )
    # Texts are not trimmed, since the paper's ROUGE counts whitespace after the last period as a word.
    record: PredictionRecord = {
        key: reading.convert_to_text(cells[key], f"{source_location}: {key}", trim=key == "group")
        for key in (*columns, "group")
    }
    # In another program's file, the columns `references` and `group` may mean anything.
    is_from_evaluation = cells["cut"] is not None
    if not is_from_evaluation and "group" not in columns:
        record["group"] = ""
    uses_stored_alternatives = is_from_evaluation and columns["reference"] == "reference" and cells["references"]
    references = cells["references"] if uses_stored_alternatives else cells["reference"]
    record["references"] = reading.get_alternatives(references, f"{source_location}: reference", trim=False)
    record["reference"] = record["references"][0]
    record["cut"] = str(cells["cut"]).lower() == "true"
    return record | {key: cells[key] for key in _MODEL_SCORE_COLUMNS}


def _parse_reference_lists(table_rows: list[dict[str, Any]]) -> None:
    """Parse in place the references that pandas wrote to CSV as list reprs, if all are lists and no prediction is."""
    if all(
        reading.parse_list_repr(row["reference"]) and not reading.parse_list_repr(row["prediction"])
        for row in table_rows
    ):
        for row in table_rows:
            row["reference"] = reading.parse_list_repr(row["reference"])


def _drop_incomplete_rows(
    records: list[PredictionRecord], file: DataFile, headers: list[str]
) -> list[PredictionRecord]:
    """Drop the records whose row has an empty cell or the overflow placeholder in any column, as the paper did."""
    return [
        record
        for record, (_, cells) in zip(records, reading.read_valid_records(file, headers), strict=False)
        if not any(cell in ("", None, _OVERFLOW_PLACEHOLDER) for cell in cells.values())
    ]


def _drop_unrelated_score_columns(records: list[PredictionRecord]) -> list[PredictionRecord]:
    """Keep the model score columns only if an evaluation wrote them. In other files, those names may mean anything."""
    if all(isinstance(record[key], int | float) for record in records for key in _LIKELIHOOD_COLUMNS):
        return records
    return [{key: value for key, value in record.items() if key not in _MODEL_SCORE_COLUMNS} for record in records]


def convert_to_labels(records: list[PredictionRecord]) -> list[PredictionRecord]:
    """Normalize the predictions and references as class labels, and mark the records as classification."""
    if any(len(record["references"]) > 1 for record in records):
        raise UserError("The reference column contains lists of labels, and a row must have one label.")
    predictions = [labels.normalize_label(record["prediction"]) for record in records]
    references = [labels.normalize_label(record["reference"]) for record in records]
    if {*predictions, *references} <= {"", *_BOOLEAN_DIGITS, *_BOOLEAN_DIGITS.values()}:
        predictions = [_BOOLEAN_DIGITS.get(label, label) for label in predictions]
        references = [_BOOLEAN_DIGITS.get(label, label) for label in references]
    if len({*predictions, *references}) > labels.MAX_CLASSES:
        raise UserError(
            f"These columns contain over {labels.MAX_CLASSES:,} distinct values. For texts, use `norglm score text`."
        )
    # Disjoint labels are plausible only for a few rows of a single class.
    if set(predictions).isdisjoint(references) and (len(records) > 9 or len(set(references)) > 1):
        raise UserError(
            f"No class is in both columns: the first row has {records[0]['prediction'][:40]!r} and "
            f"{records[0]['reference'][:40]!r}. Use the same label names in both."
        )
    return [
        record | {"prediction": prediction, "reference": reference, "probabilities": None, "references": None}
        for record, prediction, reference in zip(records, predictions, references, strict=True)
    ]


def read_common_predictions(first_run: Path, second_run: Path) -> dict[str, list[list[PredictionRecord]]]:
    """Return the first and the second run's predictions for each task that both have."""
    first_paths = find_prediction_files(first_run)
    second_paths = find_prediction_files(second_run)
    task_names = [name for name in first_paths if name in second_paths]
    if not task_names:
        raise UserError(
            f"{first_run} and {second_run} have no task in common. Pass two evaluation directories, or two files."
        )
    return {
        name: [files.read_json_lines(first_paths[name]), files.read_json_lines(second_paths[name])]
        for name in task_names
    }


def compare_predictions(
    first_records: list[PredictionRecord], second_records: list[PredictionRecord], description: str
) -> dict[str, MetricChange]:
    """Run a paired test on each metric. `description` names both inputs in error messages."""
    if list(map(_get_example_key, first_records)) != list(map(_get_example_key, second_records)):
        raise UserError(f"{description} do not contain the same examples in the same order, so they cannot be paired.")
    groups = get_group_keys(first_records)
    if len(set(groups)) < 2:
        raise UserError(f"{description} have only one example or group, and a paired test needs at least two.")
    return compute_paired_changes(build_metrics(first_records), build_metrics(second_records), groups)


def _get_example_key(record: PredictionRecord) -> tuple[set[str], Any]:
    references = record.get("references") or [record["reference"]]
    return {reference.strip() for reference in references}, record.get("group")
