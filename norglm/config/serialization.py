"""Writes recipes as YAML, and compares them by dotted key."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML

from norglm.config.base import ConfigTree, Recipe
from norglm.io import files


def dump_recipe(recipe: Recipe) -> str:
    return _format_yaml(recipe.model_dump(mode="json"))


def update_dumped_recipe(path: Path, values: ConfigTree) -> None:
    """Set dotted keys in a file that holds the output of `dump_recipe`. Keys that the file lacks are not added."""
    tree = YAML(typ="safe", pure=True).load(path)
    for key, value in values.items():
        *section_names, name = key.split(".")
        section = tree
        for section_name in section_names:
            section = section.get(section_name, {})
        if name in section:
            section[name] = value
    files.write_text(path, _format_yaml(tree))


def _format_yaml(tree: ConfigTree) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # Quotes `no` and `12:00:00`, so that PyYAML reads the same values as the loader.
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    buffer = io.StringIO()
    yaml.dump(tree, buffer)
    return buffer.getvalue()


def flatten_tree(tree: ConfigTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf value with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten_tree(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def describe_changes(before: BaseModel, after: BaseModel, keys: Sequence[str]) -> list[str]:
    """Return a description of each value at or under `keys` that differs between `before` and `after`."""
    old_values = dict(flatten_tree(before.model_dump(mode="json")))
    new_values = dict(flatten_tree(after.model_dump(mode="json")))
    descriptions = []
    for key in old_values | new_values:
        is_selected = any(f"{key}.".startswith(f"{parent_key}.") for parent_key in keys)
        if is_selected and old_values.get(key) != new_values.get(key):
            display_key = after.format_key(key) if isinstance(after, Recipe) else key
            descriptions.append(f"{display_key} was {old_values.get(key)} and is now {new_values.get(key)}")
    return descriptions
