"""Writes a Hugging Face model directory one shard at a time, so that no process needs the whole model in memory."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from norglm.errors import UserError
from norglm.io import files
from norglm.models import export_record
from norglm.models.factory import build_empty_model
from norglm.models.generation_assets import ASSET_NAMES


@contextmanager
def open_export_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `directory`, preserving the user's files and edits."""
    try:
        with files.write_atomically(directory, export_record.find_generated_files) as temporary_directory:
            yield temporary_directory
            export_record.record_export(temporary_directory, directory)
    except SafetensorError as error:  # safetensors raises no OSError for a full disk.
        raise UserError(f"Could not write {directory} ({error}). Free some disk space, and try again.") from None


def export_model(
    directory: Path,
    config: PreTrainedConfig,
    get_weight: Callable[[str], torch.Tensor],
    tokenizer_directory: Path,
    dtype: torch.dtype,
    buffers: Mapping[str, torch.Tensor] | None = None,
    max_shard_bytes: int = 5_000_000_000,
) -> None:
    """Write a causal language model to `directory`. `get_weight` returns a parameter's values, given its name."""
    with torch.device("meta"):
        model = build_empty_model(config, dtype)
    parameters = dict(model.named_parameters())  # A tied weight occurs once, as transformers stores it.
    buffers = {name: buffer for name, buffer in (buffers or {}).items() if name in model.state_dict()}
    shards = split_state_dict_into_shards_factory(
        {**parameters, **buffers},
        get_storage_size=lambda parameter: parameter.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )

    def load_tensor(name: str) -> torch.Tensor:
        return buffers[name] if name in buffers else get_weight(name).view(parameters[name].shape).to(dtype)

    with open_export_directory(directory) as temporary_directory:
        temporary_directory.mkdir()
        weight_map: dict[str, str] = {}
        for file_name, tensor_names in shards.filename_to_tensors.items():
            # Restore the names of the original checkpoint format, which programs other than transformers expect.
            tensors = revert_weight_conversion(model, {name: load_tensor(name) for name in tensor_names})
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            weight_map |= dict.fromkeys(tensors, file_name)
            save_file(tensors, temporary_directory / file_name, metadata={"format": "pt"})
            del tensors  # Otherwise two shards would be in memory at once.
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": weight_map}
            (temporary_directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(temporary_directory)
        _build_generation_config(config).save_pretrained(temporary_directory)
        _copy_tokenizer_files(tokenizer_directory, temporary_directory, config)


def _build_generation_config(config: PreTrainedConfig) -> GenerationConfig:
    eos_token_id = config.eos_token_id
    pad_token_id = eos_token_id[0] if isinstance(eos_token_id, list) else eos_token_id
    return GenerationConfig(bos_token_id=config.bos_token_id, eos_token_id=eos_token_id, pad_token_id=pad_token_id)


def _copy_tokenizer_files(source: Path, destination: Path, config: PreTrainedConfig) -> None:
    """Copy the tokenizer and any inherited assets. An inherited generation config replaces that in `destination`."""
    for name in ("tokenizer.json", *ASSET_NAMES):
        if (source / name).is_dir():
            shutil.copytree(source / name, destination / name)
        elif (source / name).is_file() or name not in ASSET_NAMES:
            shutil.copyfile(source / name, destination / name)
    tokenizer_config = json.loads((source / "tokenizer_config.json").read_text())
    if max_length := getattr(config, "max_position_embeddings", None):
        tokenizer_config["model_max_length"] = max_length
    (destination / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
