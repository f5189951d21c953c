"""Expands a grid of settings into one validated recipe for each combination."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from norglm.config.serialization import flatten_tree
from norglm.errors import UserError
from norglm.io import files
from norglm.pretrain.config import PretrainRecipe
from norglm.registry import STAGES, load_any_recipe
from norglm.run.model_card import redact_path
from norglm.training.config import TrainingRecipe
from norglm.training.resume import load_previous_launch

Grid = Mapping[str, Sequence[str]]
"""The values of each dotted key, as they are written in a `key=value` override."""

MAX_COMBINATIONS = 1000
_MAX_VALUE_CHARACTERS = 40
_MAX_NAME_CHARACTERS = 200  # File systems allow 255 bytes.


@dataclass(frozen=True)
class Trial:
    """One combination of the grid."""

    settings: dict[str, Any]
    """The validated value of each key of the grid, or `auto`."""
    recipe: TrainingRecipe

    @property
    def run_directory(self) -> Path:
        return Path(self.recipe.out)


def parse_grid_options(options: Iterable[str]) -> dict[str, list[str]]:
    """Parse the `KEY=A,B` values of `--grid`. A comma inside brackets or braces belongs to its value."""
    grid = {}
    for option in options:
        key, _, text = option.partition("=")
        values = [""]
        depth = 0
        for character in text:
            depth += (character in "[{") - (character in "]}")
            if character == "," and not depth:
                values.append("")
            else:
                values[-1] += character
        grid_values = [value.strip() for value in values]
        if not (key and all(grid_values)):
            raise UserError(f"--grid should be KEY=A,B with no empty value, but is {option!r}.")
        if key in grid:
            raise UserError(f"--grid {key} is given twice. List all of its values once: --grid {key}=A,B.")
        grid[key] = grid_values
    return grid


def format_grid(grid: Mapping[str, Iterable[Any]]) -> Grid:
    """Convert the Python values of `grid` to the text of overrides."""
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise UserError(f"grid: {key} should have a list of values, but has {values!r}.")
    return {key: list(map(format_value, values)) for key, values in grid.items()}


def format_value(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if isinstance(value, str | Path) else json.dumps(value, ensure_ascii=False, default=str)


def build_trials(
    recipe_name: str | Path, overrides: Sequence[str], settings: Mapping[str, Any], grid: Grid
) -> list[Trial]:
    """Load the recipe of every combination. Each has its own directory in the recipe's `out`."""
    _check_grid(grid, overrides, settings)
    trials: dict[str, Trial] = {}
    for values in itertools.product(*grid.values()):
        texts = dict(zip(grid, values, strict=True))
        trial_overrides = [*overrides, *(f"{key}={text}" for key, text in texts.items())]
        base_recipe = _load_training_recipe(recipe_name, trial_overrides, settings)
        trial_settings = {key: text if text == "auto" else get_setting(base_recipe, key) for key, text in texts.items()}
        name = _build_directory_name(trial_settings)
        if name in trials:
            raise UserError(
                f"The grid has {format_settings(trial_settings)} twice, so two runs would be the same. "
                "Remove the repeated value, or the key that the recipe ignores."
            )
        # It is loaded again, because an `auto` value depends on the run that is already in `out`.
        recipe = _load_training_recipe(recipe_name, trial_overrides, {**settings, "out": Path(base_recipe.out, name)})
        if recipe.wandb.name:
            wandb_config = recipe.wandb.model_copy(update={"name": f"{recipe.wandb.name}-{name}"})
            recipe = recipe.model_copy(update={"wandb": wandb_config})
        trials[name] = Trial(trial_settings, recipe)
    return _equalize_validation(list(trials.values()))


def get_setting(recipe: TrainingRecipe, key: str) -> Any:
    """Return the value of the dotted `key` as JSON data, or None if the recipe has none."""
    value: Any = recipe.model_dump(mode="json")
    for name in key.split("."):
        value = (value or {}).get(name)
    return value


def format_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def _check_grid(grid: Grid, overrides: Sequence[str], settings: Mapping[str, Any]) -> None:
    combination_count = math.prod(map(len, grid.values()))
    if not (grid and combination_count):
        raise UserError("The grid has no combination. Give each key at least one value: --grid optimizer.lr=1e-3,2e-3.")
    if combination_count > MAX_COMBINATIONS:
        raise UserError(f"The grid has {combination_count:,} combinations, and the limit is {MAX_COMBINATIONS:,}.")
    fixed_keys = {override.partition("=")[0] for override in overrides} | dict(flatten_tree(dict(settings))).keys()
    for key in grid:
        if key in ("out", "stage"):
            raise UserError(f"{key} cannot be in the grid. All runs have one stage, and are written to one out=.")
        if key in fixed_keys:
            raise UserError(f"{key} is both in the grid and set to a single value. Remove one of them.")


def _load_training_recipe(name: str | Path, overrides: Sequence[str], settings: Mapping[str, Any]) -> TrainingRecipe:
    recipe = load_any_recipe(name, overrides, **settings)
    if not (isinstance(recipe, TrainingRecipe) and STAGES[recipe.stage].train):
        stages = ", ".join(stage for stage, spec in STAGES.items() if spec.train)
        raise UserError(f"{name} is a recipe for `norglm {recipe.stage}`, but a sweep takes one for: {stages}.")
    return recipe


def _build_directory_name(settings: Mapping[str, Any]) -> str:
    """Return a name that does not depend on the order of the keys or on how a number is written.

    Paths are redacted, because the name is the title of the run's model card.
    """
    texts = {key: format_value(settings[key]) for key in sorted(settings)}
    name = "_".join(f"{key}-{text}" for key, text in texts.items())
    short_name = "_".join(f"{key}-{redact_path(text)[-_MAX_VALUE_CHARACTERS:]}" for key, text in texts.items())
    safe_name = re.sub(r"[^A-Za-z0-9_.+-]+", "-", short_name)[:_MAX_NAME_CHARACTERS]
    return name if safe_name == name else f"{safe_name}-{files.hash_values(texts)[:8]}"


def _equalize_validation(trials: list[Trial]) -> list[Trial]:
    """Make pretraining runs validate on equally many sequences, unless the grid sets their number."""
    recipes = [trial.recipe for trial in trials if isinstance(trial.recipe, PretrainRecipe)]
    if not recipes or {"validation.batches", "validation.sequences"} & trials[0].settings.keys():
        return trials
    sequence_counts = {recipe.validation_sequence_count for recipe in recipes}
    if len(sequence_counts) == 1:
        return trials
    # Finished runs are not validated again, so the runs that are added to a sweep take their count.
    launches = filter(None, map(load_previous_launch, recipes))
    sequence_count = max({launch.recipe.validation_sequence_count for launch in launches} or sequence_counts)
    equalized_trials = []
    for trial, recipe in zip(trials, recipes, strict=True):
        validation = recipe.validation.model_copy(update={"sequences": sequence_count})
        equalized_trials.append(replace(trial, recipe=recipe.model_copy(update={"validation": validation})))
    return equalized_trials
