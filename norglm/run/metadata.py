"""Applies new values of metadata fields, such as `data_licence` and `energy.pue`, to a finished run."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from norglm.config.base import Recipe, ResumePolicy
from norglm.config.fields import get_resume_policies
from norglm.config.loader import load_config
from norglm.config.serialization import describe_changes, update_dumped_recipe
from norglm.config.stage import RLHF_STAGES
from norglm.energy import records as energy_records
from norglm.energy.config import EnergyConfig, GridConfig
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import CorruptFileError
from norglm.run import lineage, model_card
from norglm.run.progress import log_info


def update_metadata(recipe: Recipe, is_same_run: bool = True) -> None:
    """Update the recipe, energy records, result and model cards in `recipe.out`, if that run is finished.

    Unless the caller has verified `is_same_run`, any other changed key leaves the directory as it is: the earlier
    launches keep their own PUE when a run is extended on another cluster.
    """
    run_directory = Path(recipe.out)
    if (stored_recipe := _load_finished_recipe(recipe)) is None:
        return
    policies = get_resume_policies(type(recipe))
    other_keys = [key.partition(".NAME")[0] for key, policy in policies.items() if policy is not ResumePolicy.METADATA]
    if not is_same_run and describe_changes(stored_recipe, recipe, [key for key in other_keys if key != "out"]):
        return
    metadata_keys = [key for key, policy in policies.items() if policy is ResumePolicy.METADATA]
    # An omitted key keeps its value, which may have come from a site file.
    values = {
        key: value
        for key, value in _get_explicit_values(recipe).items()
        if key in metadata_keys and describe_changes(stored_recipe, recipe, [key])
    }
    if not values:
        return

    # RLHF has a directory for each step.
    directories = list(dict.fromkeys([*energy_records.find_energy_directories(run_directory), run_directory]))
    if energy_keys := {key.removeprefix("energy.") for key in values if key.startswith("energy.")}:
        for directory in directories:
            _update_energy(directory, dict(recipe)["energy"], energy_keys)
    for directory in directories:
        update_dumped_recipe(directory / "recipe.yaml", values)
        model_card.write_run_cards(directory)
    log_info(f"Applied the new {', '.join(values)} to {run_directory}.")


def _load_finished_recipe(recipe: Recipe) -> Recipe | None:
    run_directory = Path(recipe.out).resolve()
    is_finished = any((run_directory / name).is_file() for name in ("result.json", "manifest.json"))
    with suppress(UserError):  # The stage reports a corrupt recipe.yaml if it needs the file.
        if is_finished and not _is_rlhf_step(run_directory):
            return load_config(type(recipe), run_directory / "recipe.yaml")
    return None


def _is_rlhf_step(directory: Path) -> bool:
    """The enclosing run updates its steps, since only it can tell whether another key has changed."""
    with suppress(CorruptFileError, OSError):  # The parent directory may hold another program's run.json.
        parent = lineage.read_run_info(directory.parent)
        return parent is not None and parent.stage in RLHF_STAGES
    return False


def _get_explicit_values(recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_unset=True)
    energy = values.pop("energy", {})
    if energy.keys() & GridConfig.model_fields.keys():  # The source and year describe one intensity.
        energy = dict.fromkeys(GridConfig.model_fields) | energy
    return values | {f"energy.{name}": value for name, value in energy.items()}


def _update_energy(directory: Path, config: EnergyConfig, changed_keys: set[str]) -> None:
    update: dict[str, Any] = {}
    if "pue" in changed_keys:
        update["pue"] = config.pue
    if "watts" in changed_keys and config.watts:
        update |= {"watts": config.watts, "power_basis": "set by the user"}
    if changed_keys & GridConfig.model_fields.keys():
        update["grid"] = config.grid
    for path in (directory / energy_records.DIRECTORY_NAME).glob("attempt-*.json"):
        record = energy_records.EnergyRecord.read(path)
        record.model_copy(update={"logged_kwh": record.logged_kwh or record.kwh, **update}).write(path)
    if (result_path := directory / "result.json").is_file():
        result = json.loads(result_path.read_bytes()) | {"kwh": energy_records.compute_total_kwh(directory)}
        files.write_text(result_path, json.dumps(result, indent=2, ensure_ascii=False) + "\n")
