"""The model card: the README.md that the hub shows.

The generated sentences are data. Existing cards are merged with them line by line, and some are found by exact text.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from norglm.config.loader import read_config_tree
from norglm.config.serialization import flatten_tree
from norglm.config.stage import RLHF_STAGES, Stage
from norglm.energy.report import EnergyReport
from norglm.errors import UserError
from norglm.io import files
from norglm.io.hub import matches_hub_id
from norglm.io.schemas import RunInfo, VersionedModel, read_stored_fields
from norglm.io.tables import Cell, Table, escape_markdown
from norglm.io.units import ENERGY_UNITS, MASS_UNITS, TIME_UNITS, format_quantity
from norglm.metrics.preferences import describe_preference_accuracy
from norglm.models import export_record
from norglm.models.rope_config import describe_rope
from norglm.redaction import redact_url
from norglm.run.comparison import OPERATIONAL_KEYS
from norglm.run.licence import find_base_licence
from norglm.run.lineage import Lineage, find_source_run, read_run_info, resolve_lineage
from norglm.run.model_card_data import build_data_tables
from norglm.run.model_card_merge import estimate_original, merge_edits
from norglm.run.progress import log_info
from norglm.tasks.overlap import Overlap

FILE_NAME = "README.md"
_UNMEASURED_NOTE = "<!-- unmeasured -->Its scores and harms are not measured yet."
_OUTDATED_NOTE = "**These scores are of earlier weights: the model has been exported again since. Evaluate it again.**"
_SCORES_BLOCK = re.compile(r"<!-- scores (\w+) -->.*?<!-- end \1 -->", re.DOTALL)
_LOCATION_FIELDS = ("model", "data", "encoder", "function", "preferences", "run", "tasks_path", "data_path")
_TRAINING_METHODS: dict[str, str] = {
    Stage.PRETRAIN: "Pretrained",
    Stage.FINETUNE: "Fine-tuned",
    Stage.DPO: "Tuned by DPO",
    Stage.RLHF: "Tuned by RLHF",
    Stage.RLHF_CHAT: "Tuned for chat by RL",
    Stage.RLHF_REWARD: "A reward model",
}
# By stage: the metric that the comparison is judged by, its label, and what is held out.
_RLHF_METRICS: dict[str, tuple[str, str, str]] = {
    Stage.RLHF: ("similarity", "Similarity to the held-out summaries", "articles"),
    Stage.RLHF_CHAT: ("reward", "The mean reward on the held-out prompts", "prompts"),
}


class _CardState(VersionedModel):
    """The generated text of a card, from which the user's edits can be distinguished."""

    text: str
    weights_fingerprint: str | None


def write_run_cards(run_directory: Path, result: dict[str, Any] | None = None) -> None:
    """Write the cards of the run's `model/` and `adapter/`, where they exist. Pass `result` if it is not stored yet."""
    if RunInfo.read(run_directory / "run.json").stage == Stage.RLHF_RL:
        return  # Its model is also that of the enclosing run, which writes the card.
    for model_directory in (run_directory / "model", run_directory / "adapter"):
        if model_directory.is_dir():
            write_model_card(model_directory, run_directory, result=result)


def write_model_card(
    model_directory: Path,
    run_directory: Path,
    note: str = "",
    result: dict[str, Any] | None = None,
    exported_steps: Mapping[Path, int] | None = None,
) -> None:
    """Write the card of a model or an adapter that the run produced. An existing card keeps its edits and scores.

    For an export, `exported_steps` has the last step of each run in the weights. Later steps are not counted.
    """
    run_directories = list(exported_steps or [run_directory])
    try:
        lineage = resolve_lineage(run_directories, exported_steps=exported_steps)
        text = _generate_text(model_directory, run_directory, lineage, note, result)
    except (UserError, OSError) as error:  # An unreadable ancestor must not fail a finished run.
        log_info(f"The model card omits the run's ancestors: {error}")
        lineage = resolve_lineage(run_directories, include_ancestors=False, exported_steps=exported_steps)
        lineage = lineage._replace(notes=["Its ancestors could not be read, and are not counted."])
        text = _generate_text(model_directory, run_directory, lineage, note, result)
    state = _CardState(text=text, weights_fingerprint=export_record.get_weights_fingerprint(model_directory))
    state_path = None
    if model_directory.is_relative_to(run_directory):
        # Inside the model directory, the state would publish the lines that the user has removed.
        state_path = run_directory / ".cards" / f"{model_directory.relative_to(run_directory)}.json"
    card_path = model_directory / FILE_NAME
    if card_path.exists():
        previous_state = _CardState.read_if_exists(state_path) if state_path else None
        text = _merge_with_existing_card(card_path, previous_state, state)
    _write_text(card_path, text)
    if state_path:
        state.write(state_path)


def add_scores(model_location: str, evaluation_directory: Path, subtask_name: str, table: Table) -> None:
    """Add `table` to the card of a model that a run produced. It replaces the same evaluation's earlier table."""
    directory = Path(model_location).expanduser()
    candidate_paths = (directory / "model" / FILE_NAME, directory / FILE_NAME)
    card_path = next((path for path in candidate_paths if path.is_file()), None)
    if not (card_path and (run_directory := find_source_run(directory))):
        return
    block_id = files.hash_values(RunInfo.read(evaluation_directory / "run.json").id, subtask_name)[:12]
    start_marker = f"<!-- scores {block_id} -->"
    end_marker = f"<!-- end {block_id} -->"
    block = "\n\n".join([start_marker, table.as_format("markdown"), end_marker])
    block_pattern = f"{re.escape(start_marker)}.*{re.escape(end_marker)}"
    try:
        with FileLock(run_directory / ".card.lock"):  # Several evaluations may finish at the same time.
            text = _read_text(card_path).replace(_UNMEASURED_NOTE, "")
            text, replacement_count = re.subn(block_pattern, lambda _: block, text, flags=re.DOTALL)
            _write_text(card_path, text if replacement_count else f"{text.rstrip()}\n\n{block}\n")
    except OSError as error:  # Another user's model may be read-only.
        log_info(f"Could not add the scores to {card_path}: {error.strerror}.")


def redact_path(location: str | list[dict[str, Any]] | None) -> str:
    """Reduce a path or a URL to its last component, because cards are published. A hub id is returned unchanged."""
    if isinstance(location, list):  # A fine-tuning recipe's `data`, with weights.
        return ", ".join(f"{redact_path(source['path'])} (weight {source['weight']})" for source in location)
    location = redact_url(location or "")  # Runs of release 0.1.0 stored credentials.
    if not location or location.startswith("hf://") or matches_hub_id(location, require_namespace=True):
        return location
    path = Path(location.partition("?")[0])
    return f"{path.parent.name}/{path.name}" if path.name in ("model", "adapter") else path.name


def _merge_with_existing_card(card_path: Path, previous_state: _CardState | None, state: _CardState) -> str:
    edited = _read_text(card_path)
    if previous_state:
        text = merge_edits(previous_state.text, edited, state.text)
    else:
        original = estimate_original(_SCORES_BLOCK.sub("", edited), state.text)
        text = merge_edits(original, edited, state.text)
        if _UNMEASURED_NOTE not in edited:
            text = text.replace(_UNMEASURED_NOTE, "")
        if text != edited:
            backup_path = files.find_backup_path(card_path)
            _write_text(backup_path, edited)
            log_info(f"Updated {card_path}. Its tables may have been edited, so it is backed up as {backup_path.name}.")
    if state.weights_fingerprint != (previous_state and previous_state.weights_fingerprint):
        unmarked_scores = rf"<!-- scores \w+ -->(?!\n\n{re.escape(_OUTDATED_NOTE)})"
        text = re.sub(unmarked_scores, rf"\g<0>\n\n{_OUTDATED_NOTE}", text)
    return text


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="surrogateescape")


def _write_text(path: Path, text: str) -> None:
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="surrogateescape")


def _generate_text(
    model_directory: Path, run_directory: Path, lineage: Lineage, note: str, result: dict[str, Any] | None
) -> str:
    run_info = RunInfo.read(run_directory / "run.json")
    recipe = read_config_tree(run_directory / "recipe.yaml")
    runs: dict[str, Path] = {}
    for directory in lineage.runs.values():  # Without parent directories, whose names could identify a user.
        name = f"{directory.name} ({len(runs) + 1})" if directory.name in runs else directory.name
        runs[name] = directory
    lineage = lineage._replace(runs=runs)
    energy_report = lineage.build_energy_report()

    front_matter = _format_front_matter(model_directory, run_info, recipe, runs, energy_report)
    training_method, weights_note = _describe_training(run_info.stage, run_directory)
    if note:  # An exported checkpoint need not be the best one, which that description is of.
        training_method = _TRAINING_METHODS[run_info.stage]
    origin = f", from {redact_path(recipe['model'])}" if recipe.get("model") else ""
    paragraphs = [f"{training_method} with norglm {run_info.versions['norglm']}{origin}.", note or weights_note]
    is_final_dpo_model = run_info.stage == Stage.DPO and not note
    if is_final_dpo_model and (dpo_result := result or read_stored_fields(run_directory / "result.json")):
        paragraphs.append(describe_preference_accuracy(dpo_result))
    if any(recipe.get("rope", {}).values()):
        paragraphs.append(describe_rope(json.loads((model_directory / "config.json").read_bytes())))
    paragraphs.append(_describe_compute(energy_report))
    tables = [
        *build_data_tables(lineage, result, redact_path),
        Table("Settings", ["Key", "Value"], list(_iterate_setting_rows(recipe)), is_prose=True),
        energy_report.table(),
    ]
    sections = [
        front_matter,
        f"# {escape_markdown(run_directory.resolve().name)}",
        *(escape_markdown(paragraph) for paragraph in paragraphs if paragraph),
        *(table.as_format("markdown") for table in tables),
        _UNMEASURED_NOTE,
    ]
    return "\n\n".join(sections) + "\n"


def _format_front_matter(
    model_directory: Path, run_info: RunInfo, recipe: dict[str, Any], runs: dict[str, Path], energy_report: EnergyReport
) -> str:
    from huggingface_hub import ModelCardData  # Slow to import, and not needed to read a result.

    is_adapter = not (model_directory / "config.json").exists()
    is_classifier = run_info.stage == Stage.RLHF_REWARD or bool(recipe.get("task", {}).get("label"))
    # The hub rejects a card whose base model is a path, and would load an adapter onto whichever model is named.
    hub_models = [info.hub_model for info in map(read_run_info, runs.values()) if info and info.hub_model]
    hardware = dict.fromkeys(f"{run.processors:.3g} x {run.device}" for run in energy_report.runs)
    metadata = ModelCardData(
        language="no",
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if is_classifier else "text-generation",
        tags=["norglm"],
        base_model=run_info.hub_model if is_adapter else next(iter(hub_models), None),
        co2_eq_emissions={
            "emissions": float(f"{1000 * energy_report.kg_co2e:.6g}"),
            "source": f"norglm's estimate, for all the runs below, at {energy_report.grid}",
            "training_type": "pre-training" if run_info.stage == Stage.PRETRAIN else "fine-tuning",
            "hardware_used": ", ".join(hardware),
        },
        **find_base_licence(reversed(runs.values())),
    )
    return f"---\n{metadata.to_yaml()}\n---"


def _describe_training(stage: str, run_directory: Path) -> tuple[str, str]:
    """Return the training method and, for RLHF, a description of the checkpoint that the weights are from."""
    policy_result = read_stored_fields(run_directory / "rl" / "result.json") if stage in RLHF_STAGES else {}
    if not policy_result:
        return _TRAINING_METHODS[stage], ""
    if not policy_result["best_step"]:
        return _TRAINING_METHODS[Stage.FINETUNE], (
            "These are the weights of the fine-tuned model that RL started from, unchanged: "
            "no RL checkpoint beat it in validation."
        )
    description = f"These are the weights of RL step {policy_result['best_step']:,}, the best in validation."
    comparison = read_stored_fields(run_directory / "comparison" / "result.json")
    metric_name, label, unit = _RLHF_METRICS[stage]
    if change := comparison.get("changes", {}).get(metric_name):
        low, high = change["interval"]
        description += (
            f" {label} went from {change['before']:.3f} to {change['after']:.3f} "
            f"(95% interval of the change: {low:+.3f} to {high:+.3f}). "
            + Overlap.model_validate(comparison.get("overlap", {})).format_note(f"held-out {unit}")
        )
    return _TRAINING_METHODS[stage], description


def _describe_compute(energy_report: EnergyReport) -> str:
    processor_hours = defaultdict[str, float](float)
    for run in energy_report.runs:
        processor_hours["CPU core" if run.device == "CPU" else run.device or ""] += run.hours * run.processors
    times = [f"{format_quantity(hours, TIME_UNITS)} of {device} time" for device, hours in processor_hours.items()]
    return (
        f"Compute: {' and '.join(times)} for all the runs below, with an estimated "
        f"{format_quantity(energy_report.kwh, ENERGY_UNITS)} and "
        f"{format_quantity(energy_report.kg_co2e, MASS_UNITS)} CO2e."
    )


def _iterate_setting_rows(recipe: dict[str, Any]) -> Iterator[list[Cell]]:
    for key, value in flatten_tree(recipe):
        if key.partition(".")[0] not in OPERATIONAL_KEYS and (text := _format_setting(key, value)):
            yield [key, text]


def _format_setting(key: str, value: Any) -> str:
    if ".endpoint." in key:  # A URL would disclose details of the cluster.
        return ""
    if key.rpartition(".")[2] in _LOCATION_FIELDS:
        return redact_path(value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else value or ""
    return json.dumps(text, ensure_ascii=False) if key.endswith((".prompt", ".rubric")) else text
