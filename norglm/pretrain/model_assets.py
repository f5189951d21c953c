"""A run's `blueprint/` directory: the config, tokenizer and buffers of its model, without the weights.

With them, a checkpoint can be resumed and exported when the corpus has moved or the initial model is unavailable.
"""

import shutil
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedConfig

from norglm.errors import UserError
from norglm.io import files
from norglm.models import factory, generation_assets, pretrained
from norglm.models.architecture import ArchitectureConfig
from norglm.models.embedding_transfer import transfer_embeddings
from norglm.models.export import export_model, open_export_directory
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import resolve_model_path
from norglm.models.rope import apply_rope
from norglm.models.rope_config import describe_rope
from norglm.pretrain import run_options
from norglm.pretrain.job import PretrainJob
from norglm.pretrain.run_options import ASSETS_DIRECTORY, RunOptions
from norglm.run.config import Precision
from norglm.run.progress import log_info
from norglm.training.checkpoint.averaging import CheckpointMean
from norglm.training.checkpoint.format import METADATA_FILE, CheckpointMetadata, TensorShard, write_shards
from norglm.training.checkpoint.paths import list_checkpoint_steps

_BUFFERS_FILE = "buffers.safetensors"
# A shard is read in full to verify its checksum. With small shards, each rank reads little beyond its own partition.
_INITIAL_SHARD_NUMEL = 2**20


def get_initial_weights_directory(run_directory: Path) -> Path:
    """Return where the main process stages the weights of `recipe.model`, for each rank to load its partition."""
    return run_directory / ".first-weights"


def write_assets(job: PretrainJob) -> None:
    """Write `blueprint/`, and stage the weights of `recipe.model`. A run that has a checkpoint is left unchanged."""
    if list_checkpoint_steps(job.run_directory):
        return
    recipe = job.recipe
    tokenizer_directory = Path(recipe.data) / "tokenizer"
    buffers: dict[str, torch.Tensor] = {}
    if isinstance(recipe.architecture, ArchitectureConfig):
        tokenizer_info = job.manifest.tokenizer
        config = factory.build_hf_config(recipe.architecture, tokenizer_info.vocab_size, tokenizer_info.eos_id)
    else:
        location = resolve_model_path(recipe.model or "")
        # The weights are loaded first, since the config depends on the downloaded files.
        weights, buffers = pretrained.load_weights(location, recipe.rope, recipe.architecture.context)
        config, is_new_vocabulary = pretrained.build_continued_config(location, tokenizer_directory)
        description = "its own tokenizer"
        if is_new_vocabulary:
            old_tokenizer = ModelSource(location).load_tokenizer()
            random_init = recipe.embeddings.init == "random"
            transfer_embeddings(weights, config, old_tokenizer, tokenizer_directory, random_init, recipe.seed)
            description = f"the corpus's tokenizer, and new embeddings ({recipe.embeddings.init})"
        log_info(f"Continuing from {location}, with {description}")
        _write_initial_weights(job.run_directory, weights)
    config = apply_rope(config, recipe.rope, recipe.architecture.context)
    if recipe.rope.is_set:
        log_info(describe_rope(config.to_dict()))
    with open_export_directory(job.run_directory / ASSETS_DIRECTORY) as directory:
        shutil.copytree(tokenizer_directory, directory, copy_function=shutil.copyfile)
        directory.chmod(job.run_directory.stat().st_mode)  # The corpus may be read-only.
        if recipe.model:
            generation_assets.write_assets(location, directory, config, is_new_vocabulary)
            fingerprint = ModelSource(location).pin_revision().compute_fingerprint()
            options = RunOptions(
                data_seed=xxhash.xxh3_64_intdigest(fingerprint.encode(), recipe.seed),
                balances_experts=bool(getattr(config, "router_aux_loss_coef", 0)),
            )
            options.write(directory / run_options.FILE_NAME)
        config.save_pretrained(directory)
        save_file(buffers, directory / _BUFFERS_FILE)


def _write_initial_weights(run_directory: Path, weights: dict[str, torch.Tensor]) -> None:
    shards = [
        TensorShard(f"{name}/weight", tuple(weight.shape), index * _INITIAL_SHARD_NUMEL, values)
        for name, weight in weights.items()
        for index, values in enumerate(weight.flatten().split(_INITIAL_SHARD_NUMEL))
    ]
    with files.write_atomically(get_initial_weights_directory(run_directory)) as directory:
        directory.mkdir()
        metadata = CheckpointMetadata(step=0, updates=0, slices=write_shards(directory, 0, shards))
        metadata.write(directory / METADATA_FILE)


def read_assets(run_directory: Path) -> tuple[PreTrainedConfig, dict[str, torch.Tensor]]:
    """Return the model's config and its persistent buffers."""
    directory = run_directory / ASSETS_DIRECTORY
    if not (directory / "config.json").is_file():
        raise UserError(f"{directory} is missing, and the checkpoints cannot be loaded without it. Restore it.")
    return AutoConfig.from_pretrained(directory), load_file(directory / _BUFFERS_FILE)


def export_checkpoint(run_directory: Path, step: int, output_directory: Path, precision: Precision) -> None:
    """Write the checkpoint of `step` as a Hugging Face model directory."""
    export_mean(CheckpointMean(run_directory, [step]), output_directory, precision)


def export_mean(checkpoints: CheckpointMean, output_directory: Path, precision: Precision) -> None:
    """Write the mean of `checkpoints` as a Hugging Face model directory."""
    config, buffers = read_assets(checkpoints.run_directory)
    assets_directory = checkpoints.run_directory / ASSETS_DIRECTORY
    dtype = factory.DTYPES[precision]
    export_model(output_directory, config, checkpoints.read_weight, assets_directory, dtype, buffers)
