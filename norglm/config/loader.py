"""Loads a config: reads a YAML file and those it `extends`, applies `key=value` overrides, and validates the result."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from norglm.config.base import Config, ConfigTree, FieldMarker, Location, Recipe
from norglm.config.fields import find_field, get_entry_class, get_replaced_names, has_marker
from norglm.config.validation_errors import format_validation_error
from norglm.errors import UserError

_MAX_FILE_BYTES = 1_000_000


def load_config[C: Config](
    config_class: type[C], name: str | Path, overrides: Sequence[str] = (), /, **settings: Any
) -> C:
    """Load the YAML file or bundled recipe `name`. Apply the `key=value` `overrides`, and then `settings`."""
    tree = read_config_tree(name, config_class)
    _check_repeated_overrides(config_class, overrides)
    for override in overrides:
        _check_entry_removal(config_class, tree, override)
        tree = _merge_trees(config_class, tree, _parse_override(config_class, override))
    serialized_settings = to_jsonable_python(settings, fallback=_serialize_unknown_value)
    tree = _merge_trees(config_class, tree, _normalize_tree(config_class, serialized_settings))

    stage = config_class.model_fields["stage"].default if issubclass(config_class, Recipe) else None
    if stage and tree.get("stage", stage) != stage:
        raise UserError(f"{name} is a recipe for `norglm {tree['stage']}`, not for `norglm {stage}`.")
    try:
        return config_class.model_validate(tree)
    except ValidationError as error:
        messages = dict.fromkeys(format_validation_error(config_class, details) for details in error.errors())
        raise UserError(f"{'Recipe ' if stage else ''}{name}: " + "\n  ".join(messages)) from None


def read_config_tree(name: str | Path, config_class: type[Config] = Config) -> ConfigTree:
    """Return the file `name` merged with those it extends, unvalidated and with every scalar as a string.

    The annotations of `config_class` affect merging. It can be omitted for a run's `recipe.yaml`, which is complete.
    """
    return _read_file(config_class, _find_file(str(name)), ())


def read_stage(name: str | Path) -> Any:
    """Return the unvalidated `stage` of the recipe `name`, or None if it has none."""
    return read_config_tree(name).get("stage")


def get_bundled_directory(name: str) -> Path:
    """Return `recipes`, `launch` or `data_prep`. They are inside the package in a wheel, and beside it in a clone."""
    package_directory = Path(__file__).parents[1]
    return package_directory / name if (package_directory / name).is_dir() else package_directory.parent / name


def list_bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_bundled_directory("recipes").glob("*.yaml"))}


def _find_file(name: str, child_path: Path | None = None) -> Path:
    """Resolve `name`. If `child_path` extends it, a file beside `child_path` has precedence over a bundled recipe."""
    path = (child_path.parent if child_path else Path()) / Path(name).expanduser()
    if path.is_file():
        return path
    sibling_path = Path(f"{path}.yaml")
    if child_path and sibling_path.is_file() and not sibling_path.samefile(child_path):
        return sibling_path
    bundled_recipes = list_bundled_recipes()
    if name in bundled_recipes:
        return bundled_recipes[name]
    hint = " The recipe comes before the overrides." if "=" in name else ""
    raise UserError(f"There is no recipe {name}.{hint} Pass a YAML file or one of: {', '.join(bundled_recipes)}.")


def _read_file(config_class: type[Config], path: Path, child_paths: tuple[Path, ...]) -> ConfigTree:
    if path.resolve() in child_paths:
        raise UserError(f"{path} extends itself. Remove one `extends` from the cycle.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} has over {_MAX_FILE_BYTES:,} bytes, so it is not a recipe. Pass data as key=PATH.")
    try:
        document = _parse_yaml(path)
    except YAMLError as error:
        # ruamel ends some messages with advice on how to turn its checks off.
        cause = str(error).partition("To suppress this check")[0].strip()
        cause = re.sub(r" with value .*", "", cause)  # A duplicate key's values may be secret.
        advice = "\nQuote a value that starts with *." if "alias" in cause else ""
        raise UserError(f"{path} is not valid YAML in UTF-8: {cause}{advice}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} should contain `key: value` lines.")
    tree = _normalize_tree(config_class, document)
    if (parent_name := tree.pop("extends", None)) is None:
        return tree
    parent_tree = _read_file(config_class, _find_file(str(parent_name), path), (*child_paths, path.resolve()))
    return _merge_trees(config_class, parent_tree, tree)


def _parse_yaml(source: Path | str) -> Any:
    """Parse every scalar as a string, so that `no`, `007` and `1.10` are preserved in paths and names."""
    return YAML(typ="base", pure=True).load(source)


def _normalize_tree(config_class: type[Config], document: ConfigTree, prefix: str = "") -> ConfigTree:
    """Expand dotted keys into sections, convert `null` to None, and drop the keys that have no value."""
    tree: ConfigTree = {}
    for key, value in document.items():
        if isinstance(value, dict):
            if has_marker(config_class, f"{prefix}{key}", FieldMarker.ALLOWS_EMPTY_VALUES):
                value = {name: item or "null" for name, item in value.items()}
            value = _normalize_tree(config_class, value, f"{prefix}{key}.")
        elif value in ("null", "~"):
            value = None
        elif value == "":
            continue
        for name in reversed(str(key).split(".")):
            value = {name: value}
        # Keys of one document do not replace each other, so no annotations apply.
        tree = _merge_trees(Config, tree, value)
    return tree


def _merge_trees(config_class: type[Config], base: ConfigTree, update: ConfigTree, prefix: str = "") -> ConfigTree:
    """Return `base` with `update` applied recursively, and without the keys that those in `update` replace."""
    replaced_names: list[str] = []
    for name, value in update.items():
        if value is not None:
            replaced_names += get_replaced_names(config_class, prefix + name)
    merged = {name: value for name, value in base.items() if name not in replaced_names}
    for name, value in update.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            merged[name] = _merge_trees(config_class, base[name], value, f"{prefix}{name}.")
        else:
            merged[name] = value
    return merged


def _parse_override(config_class: type[Config], override: str) -> ConfigTree:
    key, _, text = override.partition("=")
    if not (key and text):
        raise UserError(f"'{override}' is not a key=value setting. Quote globs: input='news/*.jsonl'.")
    is_collection = text[0] + text[-1] in ("[]", "{}") and not has_marker(config_class, key, FieldMarker.TEMPLATE)
    try:
        return _normalize_tree(config_class, {key: _parse_yaml(text) if is_collection else text})
    except YAMLError:
        raise UserError(f"The value of {key} is not a list or a mapping. Quote items that contain *.") from None


def _check_repeated_overrides(config_class: type[Config], overrides: Sequence[str]) -> None:
    """Reject a repeated key whose value is a list of files. It looks like appending, but only the last would apply."""
    for key, count in Counter(override.partition("=")[0] for override in overrides).items():
        if count > 1 and (field := find_field(config_class, key)) and field.annotation == list[Location]:
            raise UserError(f"{key}= is given twice, and only the last would be read. List the files: {key}='[a, b]'.")


def _check_entry_removal(config_class: type[Config], tree: ConfigTree, override: str) -> None:
    """Reject `SECTION.NAME=null` if the section has no entry `NAME`, since a typo would leave the entry in use."""
    removal = re.fullmatch(r"([^.]+)\.([^.]+)=null", override)
    if removal and (field := find_field(config_class, removal[1])) and get_entry_class(field):
        entry_names = tree.get(removal[1]) or {}
        if removal[2] not in entry_names:
            raise UserError(f"{override} removes nothing. The recipe has: {', '.join(entry_names)}.")


def _serialize_unknown_value(value: Any) -> Any:
    """Convert NumPy values. Any other object becomes a mapping, which validation rejects with the key's name."""
    return value.tolist() if hasattr(value, "tolist") else {"unusable": repr(value)}
