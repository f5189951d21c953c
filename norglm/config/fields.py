"""Looks up the fields of a config class, and their annotations, by dotted key."""

import inspect
from collections.abc import Iterable, Iterator
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from norglm.config.base import FieldMarker, Replaces, ResumePolicy


def iterate_keys(config_class: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, type[BaseModel], str]]:
    """Yield each dotted key, the class that has its field, and the field's name. `NAME` stands for any entry name."""
    for name, field in config_class.model_fields.items():
        yield prefix + name, config_class, name
        if section_class := get_section_class(field):
            yield from iterate_keys(section_class, f"{prefix}{name}.")
        elif entry_class := get_entry_class(field):
            yield from iterate_keys(entry_class, f"{prefix}{name}.NAME.")


def find_field(config_class: type[BaseModel], key: str) -> FieldInfo | None:
    name, _, subkey = key.partition(".")
    field = config_class.model_fields.get(name)
    if field is None or not subkey:
        return field
    if section_class := get_section_class(field):
        return find_field(section_class, subkey)
    if entry_class := get_entry_class(field):
        return find_field(entry_class, subkey.partition(".")[2])
    return None


def get_section_class(field: FieldInfo) -> type[BaseModel] | None:
    """Return `C` if `field` has the type `C` or `C | None`, where `C` is a config class."""
    return _find_config_class([field.annotation, *get_args(field.annotation)[:1]])


def get_entry_class(field: FieldInfo) -> type[BaseModel] | None:
    """Return `C` if `field` has the type `dict[str, C | None]`: sections under names that the user chooses."""
    if get_origin(field.annotation) is not dict:
        return None
    return _find_config_class(get_args(get_args(field.annotation)[1]))


def _find_config_class(annotations: Iterable[object]) -> type[BaseModel] | None:
    for annotation in annotations:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return annotation
    return None


def has_marker(config_class: type[BaseModel], key: str, marker: FieldMarker) -> bool:
    field = find_field(config_class, key)
    return field is not None and marker in field.metadata


def get_replaced_names(config_class: type[BaseModel], key: str) -> list[str]:
    """Return the names of the sibling fields that `key` is declared to replace."""
    field = find_field(config_class, key)
    return [item.key for item in field.metadata if isinstance(item, Replaces)] if field else []


def get_resume_policies(config_class: type[BaseModel]) -> dict[str, ResumePolicy | None]:
    """Return the policy of each dotted key that takes a value, or None if neither it nor its section declares one."""
    policies: dict[str, ResumePolicy | None] = {}
    section_keys = set()
    for key, section_class, name in iterate_keys(config_class):
        parent_key = key.rpartition(".")[0].removesuffix(".NAME")
        section_keys.add(parent_key)
        policies[key] = _get_declared_policy(section_class, name) or policies.get(parent_key)
    return {key: policy for key, policy in policies.items() if key not in section_keys}


def get_keys_with_policy(config_class: type[BaseModel], policy: ResumePolicy) -> list[str]:
    return [key for key, key_policy in get_resume_policies(config_class).items() if key_policy is policy]


def _get_declared_policy(section_class: type[BaseModel], name: str) -> ResumePolicy | None:
    """Return the policy of the field `name`. A subclass that redeclares it without one inherits its base class's."""
    for base_class in section_class.__mro__:
        if issubclass(base_class, BaseModel) and name in inspect.get_annotations(base_class):
            policies = [item for item in base_class.model_fields[name].metadata if isinstance(item, ResumePolicy)]
            if policy := next(iter(policies), vars(base_class).get("resume_policy")):
                return policy
    return None
