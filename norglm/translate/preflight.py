"""Reads the dataset and checks the translation model before the run directory is created."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from norglm.distributed.context import DistributedContext
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.hardware import Device
from norglm.inference.translators import Translator
from norglm.io import files
from norglm.io.readers import Record, strip_compression_suffix
from norglm.io.remote_files import DataFile
from norglm.models.factory import DTYPES
from norglm.run.directory import read_existing_run
from norglm.tasks import reading, sources
from norglm.translate.columns import find_matching_keys
from norglm.translate.config import TranslateRecipe

_OUTPUT_DIRECTORY_NAME = "translated"


@dataclass(frozen=True)
class TranslateJob(Job):
    recipe: TranslateRecipe
    translator: Translator
    records_by_output_path: dict[Path, list[Record]]
    input_fingerprints: dict[str, str]


def build_job(recipe: TranslateRecipe, device: Device, distributed: DistributedContext) -> TranslateJob:
    input_files = _find_input_files(recipe.data)
    records_by_output_path = {
        Path(recipe.out, _OUTPUT_DIRECTORY_NAME, name): _read_records(file, recipe.columns)
        for name, file in input_files.items()
    }
    dtype = DTYPES[recipe.resolve_precision(device)]
    translator = Translator(recipe, recipe.source, distributed.device, dtype, key_prefix="", source_key="source")
    record_hashes = [
        xxhash.xxh3_64_intdigest(files.encode_json_line(record))
        for records in records_by_output_path.values()
        for record in records
    ]
    input_fingerprints = {
        "data": files.hash_values(list(input_files), record_hashes, recipe.columns),
        "model": translator.fingerprint,
    }
    return TranslateJob(recipe, device, distributed, translator, records_by_output_path, input_fingerprints)


def check_resumable(job: TranslateJob) -> None:
    """Reject a run directory that contains translations of other inputs."""
    existing_run = read_existing_run(job.recipe)
    if not existing_run:
        return
    has_other_inputs = any(existing_run.inputs.get(key) != value for key, value in job.input_fingerprints.items())
    output_paths = job.run_directory.glob(f"{_OUTPUT_DIRECTORY_NAME}/**/*")
    if has_other_inputs and any(path.is_file() and path.stat().st_size for path in output_paths):
        raise UserError(
            f"Cannot resume {job.run_directory}: it contains a translation of other data or columns, or with another "
            "model or other settings. Choose another out=."
        )


def _find_input_files(location: str) -> dict[str, DataFile]:
    """Return the files by their relative output paths, which keep the dataset's splits separate."""
    data_files, _ = sources.find_data_files("data", location)
    root = os.path.commonpath([PurePosixPath(file.location).parent for file in data_files])
    files_by_output_name = {
        str(strip_compression_suffix(PurePosixPath(file.location).relative_to(root)).with_suffix(".jsonl")): file
        for file in data_files
    }
    if len(files_by_output_name) < len(data_files):
        raise UserError(f"data: {location} has files that differ only in their suffix. Select among them with a glob.")
    return files_by_output_name


def _read_records(file: DataFile, columns: list[str]) -> list[Record]:
    records = [record for _, record in reading.collect_rows(reading.read_valid_records(file, columns), f"data: {file}")]
    keys = list(dict.fromkeys(key for record in records for key in record))
    for column in columns:
        if not find_matching_keys(keys, [column]):
            available_columns = ", ".join(key[:40] for key in keys[:30])
            raise UserError(f"columns: {file} has no column {column}. It has: {available_columns}.")
    try:
        for record in records:
            files.encode_json_line(record)
    except UnicodeEncodeError:
        raise UserError(f"{file} has text that is not UTF-8.") from None
    return records
