"""The checks of a pretraining recipe that run before a model is built.

`norglm plan` uses this module and must start quickly, so torch and transformers are imported inside the functions.
"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from norglm.errors import UserError
from norglm.hardware import GIB, Device, get_device_by_name
from norglm.harness.validation_tasks import load_benchmarks
from norglm.io.schemas import Manifest, Shard
from norglm.models.architecture import ArchitectureConfig, ModelDimensions
from norglm.models.path_resolution import resolve_model_path
from norglm.pretrain import branch, memory
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.run_options import ASSETS_DIRECTORY
from norglm.shards.mixture import DataMixture, MixtureWeightsConfig
from norglm.shards.store import find_corruption
from norglm.training.checkpoint.paths import list_checkpoint_steps
from norglm.training.resume import check_resumable, load_previous_launch

if TYPE_CHECKING:
    from norglm.distributed.context import DistributedContext
    from norglm.pretrain.job import PretrainJob
    from norglm.slurm.config import ClusterConfig

DEFAULT_VOCAB_SIZE = 64_000


def build_job(recipe: PretrainRecipe, device: Device, distributed: DistributedContext) -> PretrainJob:
    """Check `recipe` against its corpus and this hardware. Data and memory problems are reported in one error."""
    from norglm.pretrain.job import PretrainJob

    manifest = None
    mixture = None
    problems: list[str | None] = []
    try:
        manifest, mixture = open_corpus(recipe)
    except UserError as error:
        problems.append(str(error))
    dimensions = resolve_dimensions(recipe, manifest)
    if recipe.compile and device.is_gpu and not dimensions.is_compilable:
        raise UserError(
            "compile=true needs a GPT-2 or Llama architecture whose hidden and intermediate sizes are multiples of 8. "
            "Unset it."
        )
    if recipe.fp8:
        _check_fp8(recipe, dimensions, device, distributed.world_size)
    process_count = distributed.world_size if device.is_gpu else distributed.local_world_size
    problems.append(memory.check_memory(recipe, dimensions, device, process_count))
    if device.is_gpu and recipe.zero.offload:
        problems.append(_check_host_memory(recipe, dimensions, distributed))
    if manifest is None or mixture is None or any(problems):
        raise UserError("\n".join(filter(None, problems)))
    return PretrainJob(recipe, device, distributed, manifest, mixture, dimensions, load_benchmarks(recipe.validation))


def check_submission(recipe: PretrainRecipe, site: ClusterConfig) -> None:
    """Run the checks that need no GPU, and download the initial model, before a Slurm job is queued."""
    manifest, _ = open_corpus(recipe)
    check_same_run(recipe, manifest)
    dimensions = resolve_dimensions(recipe, manifest)
    if site.gpu and (problem := memory.check_memory(recipe, dimensions, get_device_by_name(site.gpu), site.world_size)):
        raise UserError(problem)
    load_benchmarks(recipe.validation)
    if recipe.model and not recipe.branch.run and not Path(recipe.out, ASSETS_DIRECTORY).exists():
        from norglm.models.loading import ModelSource

        ModelSource(resolve_model_path(recipe.model)).download_weights()


def open_corpus(recipe: PretrainRecipe) -> tuple[Manifest, DataMixture]:
    """Check the corpus at `recipe.data`, and return its manifest and the recipe's mixture of it."""
    directory = Path(recipe.data)
    if not (directory / "manifest.json").is_file():
        raise UserError(f"data: {directory} is not a prepared corpus. {_format_corpus_advice(directory, recipe.model)}")
    manifest = Manifest.read(directory / "manifest.json")
    if corruption := find_corruption(directory, manifest, needs_offsets=recipe.shuffle == "documents"):
        raise UserError(f"{corruption} Copy the corpus again, or repeat the `norglm prepare` that made it.")
    mixture = branch.build_mixture(recipe, directory, manifest, branch.check_branch(recipe, manifest))
    if not list_validation_shards(manifest):
        raise UserError(f"data: {directory} has no validation text. Prepare it with a larger validation_share.")
    return manifest, mixture


def list_validation_shards(manifest: Manifest) -> list[Shard]:
    return [shard for shard in manifest.shards if shard.split == "validation" and shard.tokens > 1]


def resolve_dimensions(recipe: PretrainRecipe, manifest: Manifest | None) -> ModelDimensions:
    """Return the dimensions of the recipe's architecture, or of the model that it continues.

    Without a `manifest`, a new model has `DEFAULT_VOCAB_SIZE` tokens and a continued one keeps its tokenizer.
    """
    if isinstance(recipe.architecture, ArchitectureConfig):
        return recipe.architecture.compute_dimensions(manifest.tokenizer.vocab_size if manifest else DEFAULT_VOCAB_SIZE)
    from norglm.models import pretrained, rope
    from norglm.pretrain import document_masking

    assets_directory = (branch.find_parent_files(recipe) if recipe.branch.run else Path(recipe.out)) / ASSETS_DIRECTORY
    if (list_checkpoint_steps(Path(recipe.out)) or recipe.branch.run) and assets_directory.is_dir():
        config, _ = pretrained.build_continued_config(str(assets_directory), None)  # A resumed run needs no hub access.
    else:
        tokenizer_directory = Path(recipe.data) / "tokenizer" if manifest else None
        config, _ = pretrained.build_continued_config(resolve_model_path(recipe.model or ""), tokenizer_directory)
        config = rope.apply_rope(config, recipe.rope, recipe.architecture.context)
    if recipe.document_masking:
        document_masking.check_model_support(config)
    return pretrained.compute_dimensions(config, recipe.architecture.context)


def check_same_run(recipe: PretrainRecipe, manifest: Manifest) -> None:
    """Raise `UserError` if `recipe.out` contains a run that this recipe and corpus do not continue."""
    previous = load_previous_launch(recipe)
    if previous is None:
        return
    step = previous.saved_step
    differences = []
    if _list_started_phases(previous.recipe, step) != _list_started_phases(recipe, step):
        differences.append(f"phases differ up to step {step}, which is already trained")
    if previous.run_info.inputs["data"] != manifest.fingerprint:
        differences.append(f"the tokens in {recipe.data} are not those that it was trained on")
    check_resumable(recipe, previous, recipe.total_steps, differences)


def _list_started_phases(recipe: PretrainRecipe, completed_steps: int) -> list[tuple[int, MixtureWeightsConfig]]:
    """Return the first sample and the weights of each entry of `recipe.phases` that has started."""
    sample_count = completed_steps * recipe.train.batch_size
    later_phases = recipe.get_sorted_phases()[1:]
    return [(phase.first_sample, phase.weights) for phase in later_phases if phase.first_sample < sample_count]


def _format_corpus_advice(path: Path, model: str | None) -> str:
    """Return how to get a corpus, given that `path` is not one."""
    if (path.parent / "manifest.json").is_file() and path.exists():
        return f"Use data={path.parent}."
    if (path / "run.json").is_file():
        return f"It contains an unfinished run, or a run of another stage: see {path / 'recipe.yaml'}."
    command = ["norglm", "prepare", "corpus"]
    if path.exists() or "*" in str(path):
        command += [f"input={path}", "out=data/corpus"]
    else:
        command += ["input=FILES", f"out={path}"]
    if model:
        command.append(f"tokenizer.path={model}")
    return f"Create one with\n  {shlex.join(command)}\nand pass that directory as data=."


def _check_host_memory(
    recipe: PretrainRecipe, dimensions: ModelDimensions, distributed: DistributedContext
) -> str | None:
    """Return a message if the offloaded state of this node's ranks exceeds the job's host memory."""
    from norglm.distributed.device import get_host_memory_bytes

    bytes_per_rank = memory.estimate_host_memory(recipe, dimensions, distributed.world_size)
    required_bytes = distributed.local_world_size * bytes_per_rank
    available_bytes = get_host_memory_bytes()
    if required_bytes <= available_bytes:
        return None
    return (
        f"zero.offload needs about {required_bytes / GIB:.0f} GiB of host memory, and the job has "
        f"{available_bytes / GIB:.0f} GiB on this node. Request more memory, or use more nodes."
    )


def _check_fp8(recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int) -> None:
    import torch

    from norglm.models import fp8

    is_nvidia = device.is_gpu and torch.version.hip is None  # ROCm reports a capability too, with other meanings.
    micro_batch_tokens = recipe.get_micro_batch_size(world_size) * dimensions.sequence_length
    sizes = (dimensions.hidden_size, dimensions.intermediate_size, micro_batch_tokens)
    requirements = []
    if not (is_nvidia and torch.cuda.get_device_capability() >= fp8.MIN_COMPUTE_CAPABILITY):
        requirements.append("a GPU that supports it, such as an H100")
    if recipe.resolve_precision(device) != "bf16":
        requirements.append("precision=bf16")
    if not recipe.should_compile(device, dimensions):
        requirements.append("compile=true, or it is slower than bf16")
    if any(size % fp8.SIZE_MULTIPLE for size in sizes):
        requirements.append(
            f"a hidden size, an intermediate size and tokens per micro-batch that are multiples of {fp8.SIZE_MULTIPLE}"
        )
    if requirements:
        raise UserError(f"fp8=true needs {'; '.join(requirements)}.")
