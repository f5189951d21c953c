"""Builds pairs of completions from a candidates file or from two evaluation runs."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import ItemFields
from norglm.annotate.tasks.sources import read_values
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import find_prediction_files
from norglm.tasks import conversations, reading
from norglm.tasks.config import Task
from norglm.tasks.reading import convert_to_text

MAX_CANDIDATES = 64
_INPUT_COLUMNS = {
    "system": ["system"],
    "prompt": ["prompt", "messages"],
    "article": ["article"],
    "instruction": ["instruction"],
    "input": ["input"],
}
_COLUMNS = _INPUT_COLUMNS | {
    "candidates": ["candidates", "candidate", "completions", "completion"],
    "model": ["models", "model"],
}
_TEMPLATES = [Task.model_validate({"name": name}) for name in ("summarization", "instruction")]


class _Candidate(NamedTuple):
    source_location: str
    inputs: dict[str, Any]
    """The fields of the prompt. Each is a text, or a list of messages."""
    text: str
    model: str


def read_pairs(config: ProjectConfig, skipped_counts: Counter[str]) -> Iterator[ItemFields]:
    """Yield an item for every two candidates of a prompt."""
    has_runs = any(find_prediction_files(Path(location)) for location in config.data)
    if config.evaluation_task and not has_runs:
        raise UserError("evaluation_task is set, but data has no evaluation run with predictions.")
    groups: dict[str, dict[tuple[str, str], _Candidate]] = {}
    for candidate in reading.collect_rows(_read_runs(config) if has_runs else _read_candidates(config), "data"):
        group = groups.setdefault(json.dumps(candidate.inputs, sort_keys=True), {})
        group.setdefault((candidate.model, "" if has_runs else candidate.text), candidate)
        if len(group) > MAX_CANDIDATES:
            raise UserError(f"{candidate.source_location}: a prompt may have at most {MAX_CANDIDATES} candidates.")

    for group in groups.values():
        if len(group) < 2:
            skipped_counts["single_completion"] += 1
        for first, second in itertools.combinations(group.values(), 2):
            if not (first.text and second.text):
                skipped_counts["empty_completion"] += 1
            elif first.text == second.text:
                skipped_counts["identical_completions"] += 1
            else:
                pair = sorted([first, second], key=lambda candidate: (candidate.model, candidate.text))
                yield {
                    "prompt": _build_prompt(first.inputs),
                    "inputs": first.inputs,
                    "completions": [candidate.text for candidate in pair],
                    "models": [candidate.model for candidate in pair],
                }


def _read_candidates(config: ProjectConfig) -> Iterator[_Candidate]:
    for location, values in read_values(config, _COLUMNS, optional=[*_INPUT_COLUMNS, "model"]):
        inputs = {name: _convert_input(values[name], f"{location}: {name}") for name in _INPUT_COLUMNS}
        if not (inputs["prompt"] or inputs["article"] or inputs["instruction"]):
            raise UserError(f"{location} has no prompt, article or instruction. Add one, or set columns.prompt=COLUMN.")
        # An instruction's `input` is kept even if empty, since readers take the columns from the first row.
        inputs = {name: value for name, value in inputs.items() if value or (name == "input" and inputs["instruction"])}
        texts = values["candidates"] if isinstance(values["candidates"], list) else [values["candidates"]]
        models = values["model"] if isinstance(values["model"], list) else [values["model"]] * len(texts)
        if len(models) != len(texts):
            raise UserError(f"{location} has {len(texts)} candidates and {len(models)} models, expected equally many.")
        for text, model in zip(texts, models, strict=True):
            candidate_text = convert_to_text(text, f"{location}: candidate")
            yield _Candidate(location, inputs, candidate_text, convert_to_text(model, f"{location}: model"))


def _read_runs(config: ProjectConfig) -> Iterator[_Candidate]:
    run_directories = [Path(location).resolve() for location in config.data]
    paths_by_run = list(map(find_prediction_files, run_directories))
    if len(run_directories) != 2 or len(set(run_directories)) != 2 or not all(paths_by_run) or config.columns:
        raise UserError("data should be two different evaluation runs, with no columns key, or else candidates files.")
    common_names = [name for name in paths_by_run[0] if name in paths_by_run[1]]
    task_name = config.evaluation_task or (common_names[0] if len(common_names) == 1 else None)
    if task_name not in common_names:
        raise UserError(f"evaluation_task should be a task that both runs have: {', '.join(common_names) or 'none'}.")

    has_distinct_names = run_directories[0].name != run_directories[1].name
    for location, directory, paths in zip(config.data, run_directories, paths_by_run, strict=True):
        model = directory.name if has_distinct_names else location
        for line_number, record in enumerate(files.read_json_lines(paths[task_name]), start=1):
            inputs = {key.removeprefix("input."): value for key, value in record.items() if key.startswith("input.")}
            if inputs.keys() == {"messages"}:  # A conversation is stored as JSON.
                conversation = json.loads(inputs["messages"])
                tools = {"tools": json.dumps(conversation["tools"])} if conversation["tools"] else {}
                inputs = {"prompt": conversation["messages"]} | tools
            yield _Candidate(f"{paths[task_name]}, line {line_number}", inputs, record["prediction"].strip(), model)


def _convert_input(value: Any, description: str) -> str | list[conversations.Message]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        return convert_to_text(value, description)
    try:
        return conversations.parse_messages(value)
    except conversations.InvalidConversationError as error:
        raise UserError(f"{description} is not a valid conversation: {error.cause}.") from None


def _build_prompt(inputs: dict[str, Any]) -> Any:
    """Return the `prompt` column of the export. An article or an instruction gets the template of fine-tuning."""
    if "prompt" in inputs:
        return inputs["prompt"]
    inputs = {name: value for name, value in inputs.items() if name != "system"}  # It has its own column.
    for task in _TEMPLATES:
        if inputs.keys() == set(task.field_names):
            return task.prompt.format_map(inputs)
    values = list(inputs.values())
    return values[0] if len(values) == 1 else "\n\n".join(map(str, filter(None, values)))
