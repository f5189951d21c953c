"""`norglm export`: checks the arguments, and selects the weights to export and the code that writes the format."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import get_args

from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.export.checkpoints import CheckpointSelection
from norglm.export.options import ExportFormat, ExportPrecision
from norglm.models.path_resolution import ADAPTER_CONFIG_NAME
from norglm.run.lineage import read_run_info
from norglm.run.publishing import check_output_directory, copy_for_publishing
from norglm.training.checkpoint.paths import list_checkpoint_steps


def export_model(
    paths: Sequence[Path],
    output_path: Path | None,
    export_format: ExportFormat | None,
    steps: Sequence[int],
    precision: ExportPrecision | None,
    base_model: str | None,
) -> Path:
    """Export a run, model or adapter, or the mean of several runs, and return the path of the output.

    A run may still be training.
    """
    if not paths or (len(paths) > 1 and not output_path):
        raise UserError("Name one run or model, or several runs and an --out for their mean.")
    path = paths[0]
    for option, value, choices in (
        ("--format", export_format, ExportFormat),
        ("--precision", precision, ExportPrecision),
    ):
        if value and value not in get_args(choices):
            raise UserError(f"{option} should be one of {', '.join(get_args(choices))}, but is {value}.")
    source = CheckpointSelection.from_branches(paths, steps) if len(paths) > 1 else _select_source(path, steps)
    if base_model and not (isinstance(source, Path) and (source / ADAPTER_CONFIG_NAME).is_file()):
        raise UserError(f"--base-model is for an adapter, and {path} is not one.")
    has_gguf_suffix = output_path is not None and output_path.suffix == ".gguf"
    if export_format == "gguf" or (has_gguf_suffix and not export_format):
        if not (output_path and has_gguf_suffix):
            raise UserError("--format gguf needs --out FILE.gguf.")
        if output_path.exists():
            raise UserError(f"{output_path} exists. Delete it, or set --out to a new file.")
        _export_gguf(source, output_path.resolve(), precision, base_model)
        return output_path.resolve()

    if precision == "f16" or precision == "q8_0":
        raise UserError(f"--precision {precision} needs --format gguf. A model directory is in bf16 or fp32.")
    if isinstance(source, Path):
        if precision or not output_path:
            raise UserError(
                f"{source} is copied as it is: pass --out and no --precision, or select a run's checkpoint with --step."
            )
        copy_for_publishing(source, output_path, base_model)
        return output_path.resolve()
    if output_path:
        check_output_directory(output_path)
    directory = output_path.resolve() if output_path else source.default_directory
    source.write_model(directory, precision)
    source.write_card(directory)
    return directory


def _select_source(path: Path, steps: Sequence[int]) -> Path | CheckpointSelection:
    """Return checkpoints for `steps`, a pretraining run or an unfinished run. Otherwise return the model."""
    run_info = read_run_info(path)
    directory = path / "model" if run_info else path
    has_model = any((directory / name).is_file() for name in ("config.json", ADAPTER_CONFIG_NAME))
    if steps and has_model and not run_info:
        raise UserError(f"--step selects a checkpoint of a run, and {path} is a model. Pass the run's directory.")
    has_pretraining_checkpoint = run_info and run_info.stage == Stage.PRETRAIN and list_checkpoint_steps(path)
    if steps or has_pretraining_checkpoint or not has_model:
        return CheckpointSelection.from_steps(path, steps)
    return directory


def _export_gguf(
    source: Path | CheckpointSelection, path: Path, precision: ExportPrecision | None, base_model: str | None
) -> None:
    from norglm.export import gguf_sources
    from norglm.export.gguf_card import read_source_card
    from norglm.export.gguf_file import write_gguf

    with ExitStack() as stack:
        if isinstance(source, Path):
            is_adapter = (source / ADAPTER_CONFIG_NAME).is_file()
            model = gguf_sources.open_adapter(source, base_model) if is_adapter else gguf_sources.open_model(source)
        elif source.is_pretraining and not source.other_runs:
            model = gguf_sources.open_pretraining_checkpoints(source.run_directory, source.steps)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_directory = tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent)
            directory = Path(stack.enter_context(temporary_directory), "model")
            source.write_model(directory, "fp32")
            model = replace(gguf_sources.open_model(directory), location=str(source.run_directory))
        write_gguf(replace(model, card=read_source_card(source, model.config)), path, precision)
