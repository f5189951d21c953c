"""Models whose weights are read from a checkpoint of a run, without an export."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from norglm.config.loader import read_config_tree
from norglm.config.stage import Stage
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
from norglm.finetune.export import load_mean_model
from norglm.finetune.export_settings import load_export_job
from norglm.io import files
from norglm.models import attention, factory, long_rope, packing
from norglm.models.base_model import BaseModelInfo
from norglm.models.loading import ModelSource
from norglm.pretrain.model_assets import read_assets
from norglm.pretrain.run_options import ASSETS_DIRECTORY
from norglm.run.lineage import find_checkpoint_run, read_run_info
from norglm.training.checkpoint.averaging import CheckpointMean
from norglm.training.checkpoint.format import METADATA_FILE, CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory, list_checkpoint_steps


class PretrainCheckpointModel(HuggingFaceModel):
    """The master weights of a pretraining run at `step`."""

    def __init__(self, job: Job, run_directory: Path, step: int) -> None:
        self._run_directory = run_directory
        self._checkpoint_directory = get_checkpoint_directory(run_directory, step)
        super().__init__(job, ModelReference("model", str(run_directory / ASSETS_DIRECTORY)))

    def load_model(self, class_names: Sequence[str] = ()) -> Any:
        if self._loaded_model is None:
            config, buffers = read_assets(self._run_directory)
            read_weight = CheckpointReader(self._checkpoint_directory).read_weight
            model = _build_model(config, factory.DTYPES[self._precision], read_weight, buffers)
            self._loaded_model = model.to(self._job.distributed.device)
        return self._loaded_model

    def _inspect_base_model(self, source: ModelSource) -> BaseModelInfo:
        fingerprint = _hash_checkpoint(self._checkpoint_directory)
        return BaseModelInfo(source, source.load_config(), source.load_tokenizer(), fingerprint)

    def _download_weights(self) -> None:
        """The directory of the config and the tokenizer has no weights."""


class FinetuneCheckpointModel(HuggingFaceModel):
    """The merged model that `norglm export --step` would write for a fine-tuning, DPO or RL run."""

    def __init__(self, job: Job, run_directory: Path, step: int) -> None:
        self._run_directory = run_directory
        self._step = step
        self._checkpoint_directory = get_checkpoint_directory(run_directory, step)
        export_precision = read_config_tree(run_directory / "recipe.yaml")["export_precision"]
        self._export_job = load_export_job(run_directory, export_precision)
        super().__init__(job, ModelReference("model", str(self._checkpoint_directory)))

    @property
    def has_classification_head(self) -> bool:
        return bool(self._export_job.class_names)

    def load_model(self, class_names: Sequence[str] = ()) -> Any:
        if self._loaded_model is None:
            merged_model = load_mean_model(self._export_job, CheckpointMean(self._run_directory, [self._step]))
            config = merged_model.config
            weights = merged_model.state_dict()
            buffers = {name: buffer for name, buffer in merged_model.named_buffers() if name in weights}
            del merged_model  # Each weight is then freed once it is copied.
            model = _build_model(config, factory.DTYPES[self._precision], weights.pop, buffers)
            self._loaded_model = model.to(self._job.distributed.device)
        return self._loaded_model

    def _resolve_source(self, model: ModelReference) -> ModelSource:
        return self._export_job.base_model.source

    def _inspect_base_model(self, source: ModelSource) -> BaseModelInfo:
        base_model = self._export_job.base_model
        fingerprint = files.hash_values(base_model.fingerprint, _hash_checkpoint(self._checkpoint_directory))
        return dataclasses.replace(base_model, fingerprint=fingerprint)


def inspect_checkpoint(job: Job, location: str, step: int) -> HuggingFaceModel:
    run_directory = find_checkpoint_run(Path(location).expanduser())
    if not (run_info := read_run_info(run_directory)):
        raise UserError(f"step={step} needs the out= directory of a training run as model=, not {location}.")
    if step not in (steps := list_checkpoint_steps(run_directory)):
        available_steps = ", ".join(map(str, steps)) or "none"
        raise UserError(f"step: {location} has no checkpoint of step {step}. It has {available_steps}.")
    model_class = PretrainCheckpointModel if run_info.stage == Stage.PRETRAIN else FinetuneCheckpointModel
    return model_class(job, run_directory, step)


@torch.no_grad()
def _build_model(
    config: Any, dtype: torch.dtype, get_weight: Callable[[str], torch.Tensor], buffers: Mapping[str, torch.Tensor]
) -> Any:
    """Return a model on the host in evaluation mode, with norglm's attention if it supports packing."""
    config = factory.optimize_config(config)
    implementation = attention.IMPLEMENTATION_NAME if packing.can_pack(config) else None
    model = factory.build_empty_model(config, dtype, implementation)
    for name, parameter in model.named_parameters():
        parameter.copy_(get_weight(name).view_as(parameter))
    model.load_state_dict(buffers, strict=False)
    long_rope.select_table_per_sequence(model)
    return model.eval()


def _hash_checkpoint(checkpoint_directory: Path) -> str:
    return files.hash_file(checkpoint_directory / METADATA_FILE)  # It has the checksum of every shard.
