"""A run's `export.json`, with which its checkpoints can be exported without the data, and while it is training."""

import os
from pathlib import Path

from norglm.config import input_version
from norglm.config.loader import read_config_tree
from norglm.distributed.context import DistributedContext
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe, LoraConfig
from norglm.finetune.export import ExportJob
from norglm.finetune.job import FinetuneJob
from norglm.io.schemas import RunInfo, VersionedModel
from norglm.models.base_model import BaseModelInfo
from norglm.models.chat_tokens import ChatTokens
from norglm.models.factory import DTYPES
from norglm.models.loading import ModelSource, is_classifier
from norglm.run import lineage
from norglm.run.config import Precision
from norglm.tasks.config import SavedTask

_FILE_NAME = "export.json"


class ExportSettings(VersionedModel):
    base_directories: list[str]
    """Paths to look for a local base model at. A relative one starts at the run, since runs are moved together."""
    base_fingerprint: str
    class_names: list[str]
    uses_chat_template: bool = False
    saved_task: SavedTask | None
    training_precision: Precision


def save_export_settings(job: FinetuneJob, saved_task: SavedTask | None) -> None:
    source = job.base_model.source
    relative_path = os.path.relpath(source.location, job.run_directory.resolve())
    ExportSettings(
        base_directories=[relative_path, source.location] if source.is_directory else [],
        base_fingerprint=job.base_model.fingerprint,
        class_names=list(job.model_summary.class_names),
        uses_chat_template=job.base_model.chat_tokens != ChatTokens(),
        saved_task=saved_task,
        training_precision=job.recipe.resolve_precision(job.device),
    ).write(job.run_directory / _FILE_NAME)


def load_export_job(run_directory: Path, precision: Precision | None) -> ExportJob:
    """Return the job that exports checkpoints of a fine-tuning, DPO, reward or RL run in `precision`."""
    run_info = RunInfo.read(run_directory / "run.json")
    tree = read_config_tree(run_directory / "recipe.yaml")
    settings = ExportSettings.read_if_exists(run_directory / _FILE_NAME)
    settings = settings or _infer_settings(run_directory, run_info, tree["model"])
    source = _find_base_source(run_directory, settings, tree["model"])
    with input_version.use_version(input_version.get_stored_version(run_info)):
        base_model = BaseModelInfo(source, source.load_config(), source.load_tokenizer(), settings.base_fingerprint)
    # The stages' recipes differ in their other keys, which an export does not read.
    recipe = FinetuneRecipe.model_construct(  # type: ignore[call-arg]
        model=tree["model"],
        out=str(run_directory),
        method=tree["method"],
        lora=LoraConfig.model_validate(tree["lora"]),
        export_precision=precision,
    )
    return ExportJob(
        recipe=recipe,
        base_model=base_model.prepare_for_chat() if settings.uses_chat_template else base_model,
        class_names=settings.class_names,
        saved_task=settings.saved_task,
        training_dtype=DTYPES[settings.training_precision],
        device=DistributedContext.from_environment().device,
    )


def _infer_settings(run_directory: Path, run_info: RunInfo, base_location: str) -> ExportSettings:
    """Release 0.1.0 wrote no `export.json`, but a finished run's `model/` has the same facts."""
    model_directory = run_directory / "model"
    if not (model_directory / "config.json").is_file():
        raise UserError(f"{run_directory} has no {_FILE_NAME}. Resume the run, which writes it, and export again.")
    config = ModelSource(str(model_directory), key=None).read_stored_config()
    directories = [Path(base_location).expanduser().resolve()]
    if (parent := run_info.parents.get("model")) and (path := lineage.find_parent_directory(parent, run_directory)):
        directories += [path, path / "sft"]
    return ExportSettings(
        base_directories=[]
        if run_info.hub_model
        else [str(path / name) for path in directories for name in ("", "model")],
        base_fingerprint=run_info.inputs.get("model") or run_info.inputs["weights"],
        class_names=list((config.id2label or {}).values()) if is_classifier(config) else [],
        saved_task=SavedTask.from_model(str(model_directory)),
        training_precision="bf16" if run_info.hardware.get("precision") == "bf16" else "fp32",
    )


def _find_base_source(run_directory: Path, settings: ExportSettings, base_location: str) -> ModelSource:
    if not settings.base_directories:
        return ModelSource(base_location).pin_revision(settings.base_fingerprint)
    for directory in settings.base_directories:
        source = ModelSource(str((run_directory.resolve() / directory).resolve()))
        if source.compute_fingerprint() == settings.base_fingerprint:
            return source
    raise UserError(
        f"The base model of {run_directory} ({base_location}) was changed, moved or deleted. "
        "Restore it to export a checkpoint."
    )
