"""Writes `adapter/` and `model/` from the base model and the trained weights."""

import copy
import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig

from norglm.errors import UserError
from norglm.finetune import lora
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.job import FinetuneJob
from norglm.models import base_record, generation_assets, multimodal
from norglm.models.base_model import BaseModelInfo
from norglm.models.export import open_export_directory
from norglm.models.factory import DTYPES
from norglm.models.rounding import round_stochastically
from norglm.tasks.config import TASK_FILE, SavedTask
from norglm.training.checkpoint.averaging import CheckpointMean

_MAX_SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class ExportJob:
    """The part of a `FinetuneJob` that an export needs. It does not depend on the data."""

    recipe: FinetuneRecipe
    base_model: BaseModelInfo
    class_names: Sequence[str]
    saved_task: SavedTask | None
    training_dtype: torch.dtype
    device: torch.device
    """The device that quantizes the base model, for QLoRA."""


@torch.no_grad()
def export_model(job: FinetuneJob, get_weight: Callable[[str], torch.Tensor], saved_task: SavedTask | None) -> None:
    """Export the merged model and any adapter. `get_weight` returns a trained parameter's values, given its name."""
    base_model = job.base_model
    if base_model.source.compute_fingerprint() != base_model.fingerprint:
        raise UserError(f"model: {job.recipe.model} changed during the run. Restore it, and run the command again.")
    gc.collect()  # Reference cycles in the engine keep the trained model alive.
    class_names = job.model_summary.class_names
    export_job = ExportJob(job.recipe, base_model, class_names, saved_task, job.dtype, job.distributed.device)
    model, dtype = _load_adapted_model(export_job)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = get_weight(name)
    if job.recipe.method != "full":
        _save_model(export_job, job.run_directory / "adapter", model, save_embedding_layers=False)
    _save_model(export_job, job.run_directory / "model", _merge_adapter(model, dtype), max_shard_size=_MAX_SHARD_SIZE)


def export_mean(job: ExportJob, checkpoints: CheckpointMean, directory: Path) -> None:
    """Write the mean of the merged models of `checkpoints` to `directory`."""
    _save_model(job, directory, load_mean_model(job, checkpoints), max_shard_size=_MAX_SHARD_SIZE)


@torch.no_grad()
def load_mean_model(job: ExportJob, checkpoints: CheckpointMean) -> Any:
    """Return the mean of the merged models of `checkpoints`, on the host and in the export's dtype."""
    model, dtype = _load_adapted_model(job)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            parameter.data = checkpoints.read_weight(name)
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            _merge_mean_update(name, module, checkpoints)
    return _merge_adapter(model, dtype)


def _merge_mean_update(name: str, layer: Any, checkpoints: CheckpointMean) -> None:
    """Add the mean of the products BA to the layer's base weight, so that a bf16 weight is rounded only once.

    The sum of the products is one product, of the factors concatenated along their rank dimension.
    """
    rank = layer.r["default"]
    readers = checkpoints.readers
    factor_a = torch.stack([reader.read_weight(f"{name}.lora_A.default.weight") for reader in readers])
    factor_b = torch.stack([reader.read_weight(f"{name}.lora_B.default.weight") for reader in readers])
    # For stacked experts, A is (expert, rank, input) and B is (output, rank, expert). Other layers have one expert.
    layer.lora_A["default"].weight.data = torch.unflatten(factor_a, 1, (-1, rank)).transpose(0, 1).flatten(0, 2)
    layer.lora_B["default"].weight.data = factor_b.transpose(0, 1).flatten(1)
    layer.scaling["default"] /= len(readers)
    _merge_layer(name, layer)
    for factors in (layer.lora_A, layer.lora_B):
        factors["default"].weight.data = torch.empty(0)


def _load_adapted_model(job: ExportJob) -> tuple[Any, torch.dtype]:
    """Return the base model on the host with any untrained adapter, and the dtype to export in."""
    model, new_parameter_names, dtype = _load_base_model(job)
    if not job.class_names:
        # transformers may reject the base model's generation config when saving, so `_save_model` writes it.
        model.generation_config = GenerationConfig()
    model = lora.attach_adapter(
        model,
        job.recipe,
        new_parameter_names,
        adapter_in_fp32=True,
        revision=job.base_model.source.commit,
        trainable_token_ids=job.base_model.chat_tokens.untrained_ids,
    )
    return model, dtype


def _load_base_model(job: ExportJob) -> tuple[Any, set[str], torch.dtype]:
    """Return the base model on the host, the names of the parameters without weights, and the dtype to export in."""
    recipe = job.recipe
    precision = recipe.export_precision or ("fp32" if recipe.method == "full" else None)
    dtype: Any = DTYPES[precision] if precision else job.base_model.config.dtype
    if recipe.method == "qlora":
        # The adapter was trained to correct the 4-bit weights, so it is merged into those.
        model, new_parameter_names = job.base_model.load_model(job.class_names, job.device, dtype=job.training_dtype)
        return _dequantize_model(model), new_parameter_names, dtype or job.training_dtype
    model, new_parameter_names = job.base_model.load_model(job.class_names, dtype=dtype or "auto")
    return model, new_parameter_names, model.dtype


def _dequantize_model(model: Any) -> Any:
    """Return a copy on the host, built one layer at a time because the complete model would not fit on the device."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn.modules import Linear4bit

    config = copy.deepcopy(model.config)
    del config.quantization_config
    with torch.device("meta"):
        dequantized_model = type(model)(config)
    state_dict = {name: parameter.cpu() for name, parameter in model.named_parameters(remove_duplicate=False)}
    for name, module in model.named_modules():
        if isinstance(module, Linear4bit):
            weight = dequantize_4bit(module.weight.data, module.quant_state).cpu()
            is_transposed = not isinstance(dequantized_model.get_submodule(name), torch.nn.Linear)  # GPT-2's Conv1D.
            state_dict[f"{name}.weight"] = weight.T.contiguous() if is_transposed else weight
    state_dict |= {name: buffer.cpu() for name, buffer in model.named_buffers()}
    dequantized_model.load_state_dict(state_dict, strict=False, assign=True)
    dequantized_model.tie_weights()
    dequantized_model.name_or_path = model.name_or_path
    if model.can_generate():
        dequantized_model.generation_config = model.generation_config
    return dequantized_model


def _build_generation_settings(base_model: BaseModelInfo) -> dict[str, Any]:
    """Return the base model's generation settings, with the EOS token that ends an answer in training."""
    eos_token_ids = base_model.eos_token_ids
    return (
        {"bos_token_id": getattr(base_model.config, "bos_token_id", None)}
        | generation_assets.read_generation_settings(base_model.source)
        | {"eos_token_id": eos_token_ids if len(eos_token_ids) > 1 else eos_token_ids[0]}
        | {"pad_token_id": base_model.pad_token_id}
    )


def _merge_layer(name: str, layer: Any) -> None:
    """Merge the adapter of the peft layer `layer` in fp32, and round its base weights to their dtype again."""
    dtypes = {parameter: parameter.dtype for parameter in layer.get_base_layer().parameters(recurse=False)}
    for parameter in dtypes:
        parameter.data = parameter.data.float()
    layer.merge()
    for parameter, dtype in dtypes.items():
        parameter.data = round_stochastically(parameter.data, dtype, name)


def _merge_adapter(model: Any, dtype: torch.dtype) -> Any:
    if isinstance(model, PeftModel):
        for name, module in model.named_modules():
            if isinstance(module, LoraLayer) and not module.merged:
                _merge_layer(name, module)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*already merged")
            model = model.merge_and_unload()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _save_model(job: ExportJob, directory: Path, model: Any, **options: Any) -> None:
    """Write `model`, its tokenizer and its task to `directory` atomically. `options` go to `save_pretrained`."""
    base_model = job.base_model
    is_classifier = bool(job.class_names)
    tokenizer = base_model.tokenizer
    if is_classifier or not tokenizer.pad_token:
        tokenizer = base_model.build_padding_tokenizer()
    with open_export_directory(directory) as temporary_directory:
        model.save_pretrained(temporary_directory, **options)
        # peft writes an empty model card template. The run's model card is written with the result.
        (temporary_directory / "README.md").unlink(missing_ok=True)
        tokenizer.save_pretrained(temporary_directory)
        if isinstance(model, PeftModel):
            base_record.write_base_record(temporary_directory, base_model.source)
            if base_model.source.is_multimodal():
                multimodal.retarget_adapter(temporary_directory, base_model.source.read_stored_config())
        elif not is_classifier:
            generation_assets.write_generation_settings(temporary_directory, _build_generation_settings(base_model))
        if job.saved_task:
            job.saved_task.write(temporary_directory / TASK_FILE)
