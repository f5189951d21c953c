"""Reads the rows of a project's `data`."""

from collections.abc import Collection, Iterator
from typing import Any

from norglm.annotate.config import ProjectConfig
from norglm.errors import UserError
from norglm.io.remote_files import DataFile
from norglm.tasks import reading, sources


def find_data_files(config: ProjectConfig) -> list[DataFile]:
    return [file for location in config.data for file in sources.find_data_files("data", location)[0]]


def read_values(
    config: ProjectConfig, default_columns: dict[str, list[str]], optional: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's source location and its values by field. `config.columns` overrides `default_columns`."""
    if unknown_fields := config.columns.keys() - default_columns.keys():
        raise UserError(f"columns.{min(unknown_fields)} should be one of {', '.join(default_columns)}.")
    columns = default_columns | {name: [column] for name, column in config.columns.items()}
    for file in find_data_files(config):
        yield from reading.read_columns(file, columns, set(optional) - config.columns.keys(), key_prefix="")


def read_texts(
    config: ProjectConfig, default_columns: dict[str, list[str]], optional: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """As `read_values`, with every value as text."""
    for location, values in read_values(config, default_columns, optional):
        yield location, {name: reading.convert_to_text(value, f"{location}: {name}") for name, value in values.items()}
