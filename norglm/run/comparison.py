"""Compares runs: which of them have the same validation data, and which of their settings differ."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from norglm.config.loader import read_config_tree
from norglm.config.serialization import flatten_tree
from norglm.config.stage import Stage
from norglm.io import files
from norglm.io.schemas import Manifest, RunInfo
from norglm.run.lineage import find_parent_directory, read_run_info

OPERATIONAL_KEYS = ("stage", "out", "stop", "wandb", "energy", "plan", "checkpoint", "log_every", "data_licence")
"""The top-level recipe keys that do not affect the weights. Some would disclose details of the cluster."""
# The fingerprints in `run.json` that cover the validation data, from the most specific.
_VALIDATION_INPUTS = ("validation", "preferences", "data")
_MIN_DECIMALS = 4
_MAX_DECIMALS = 8


def compute_validation_key(run_directory: Path, metric: str = "val_loss") -> str | None:
    """Return a key that is equal for runs whose `metric` is measured on the same tokens, or None if it is unknown."""
    run_info = read_run_info(run_directory)
    if run_info is None:
        return None
    fingerprint = next(filter(None, map(run_info.inputs.get, _VALIDATION_INPUTS)), None)
    if fingerprint is None:
        return None
    if run_info.stage == Stage.DPO and not metric.endswith("accuracy"):
        # Its loss and rewards also depend on the reference model and the loss settings.
        loss_settings = read_config_tree(run_directory / "recipe.yaml")["loss"]
        return files.hash_values(run_info.stage, fingerprint, run_info.inputs["model"], loss_settings)
    if run_info.stage != Stage.PRETRAIN:
        return files.hash_values(run_info.stage, fingerprint)
    recipe = read_config_tree(run_directory / "recipe.yaml")
    sequence_length = int(recipe["architecture"]["context"])
    validation = recipe["validation"]
    sequence_count = int(validation.get("sequences") or int(validation["batches"]) * int(recipe["train"]["batch_size"]))
    if manifest := read_training_manifest(run_directory, run_info):
        sequence_count = _count_validation_sequences(manifest, sequence_length, sequence_count)
    excluded_keys = _list_validation_exclusions(recipe)
    return files.hash_values(
        run_info.stage, fingerprint, sequence_length, sequence_count, manifest is None, excluded_keys
    )


def group_by_validation_data(runs: Mapping[str, Path], metric: str = "val_loss") -> list[list[str]]:
    """Partition the names of `runs` into the groups that can be ranked by `metric`, with the largest group first."""
    groups: dict[str | Path, list[str]] = defaultdict(list)
    for name, run_directory in runs.items():
        groups[compute_validation_key(run_directory, metric) or run_directory].append(name)
    return sorted(groups.values(), key=len, reverse=True)


def read_training_manifest(run_directory: Path, run_info: RunInfo) -> Manifest | None:
    """Return the manifest of a pretraining run's corpus, or None if the corpus is missing or has other tokens now."""
    parent = run_info.parents.get("data")
    corpus_directory = find_parent_directory(parent, run_directory) if parent else None
    manifest = Manifest.read_if_exists(corpus_directory / "manifest.json") if corpus_directory else None
    return manifest if manifest and manifest.fingerprint == run_info.inputs.get("data") else None


def find_differing_settings(run_directories: Sequence[Path]) -> dict[str, list[str | None]]:
    """Return each run's value of the recipe keys that differ. A key that a run does not set has the value None."""
    settings = [_read_settings(directory) for directory in run_directories]
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    values_by_key = {key: [run_settings.get(key) for run_settings in settings] for key in keys}
    return {key: values for key, values in values_by_key.items() if len(set(values)) > 1}


def count_ranking_decimals(values: Sequence[float]) -> int:
    """Return the number of decimals, from 4 to 8, at which the distinct `values` are all displayed differently."""
    distinct_values = set(values)
    for decimals in range(_MIN_DECIMALS, _MAX_DECIMALS):
        if len({f"{value:.{decimals}f}" for value in distinct_values}) == len(distinct_values):
            return decimals
    return _MAX_DECIMALS


def _count_validation_sequences(manifest: Manifest, sequence_length: int, requested_count: int) -> int:
    """Return the number of sequences that pretraining validates on. A small split is used completely by any batch."""
    token_counts = Counter[str]()
    for shard in manifest.shards:
        if shard.split == "validation" and shard.tokens > 1:
            token_counts[shard.source] += shard.tokens
    max_per_source = math.ceil(requested_count / len(token_counts))
    return sum(min(max_per_source, math.ceil((count - 1) / sequence_length)) for count in token_counts.values())


def _list_validation_exclusions(recipe: dict[str, Any]) -> list[str]:
    """Return the keys with weight 0, if release 0.1.0 stored `recipe`: it did not validate on the text they exclude."""
    if "shuffle" in recipe:  # That release had no such key.
        return []
    mixture_settings = flatten_tree({key: recipe.get(key) for key in ("weights", "phases")})
    return sorted(key for key, value in mixture_settings if value and float(value) == 0)


def _read_settings(run_directory: Path) -> dict[str, str | None]:
    recipe = read_config_tree(run_directory / "recipe.yaml")
    return {
        key: _format_value(value)
        for key, value in flatten_tree(recipe)
        if key.partition(".")[0] not in OPERATIONAL_KEYS
    }


def _format_value(value: Any) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value and isinstance(value, list) else value or None
