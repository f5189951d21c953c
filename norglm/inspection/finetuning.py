"""Decodes a fine-tuning or DPO batch, and marks the tokens that carry loss. It loads the tokenizer, but no weights."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from norglm.config import input_version
from norglm.distributed.device import get_site_hardware
from norglm.dpo import preferences
from norglm.dpo import preflight as dpo_preflight
from norglm.dpo.config import DpoRecipe
from norglm.dpo.encoding import split_pair
from norglm.errors import UserError
from norglm.finetune import preflight
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import find_dataset_files
from norglm.finetune.examples import Example
from norglm.finetune.job import TaskJob
from norglm.finetune.sampler import EpochSampler
from norglm.inspection.result import Batch, FinetuneSequence, TextSegment
from norglm.io.schemas import RunInfo
from norglm.models.path_resolution import resolve_model_path
from norglm.run.lineage import find_parent_directory
from norglm.slurm.config import ClusterConfig

# A site that names no GPU has unlimited memory, so a login node can inspect a model that it could not train.
_UNLIMITED_SITE = ClusterConfig(time="UNLIMITED", gpus_per_node=0)


@input_version.use_run_version
def decode_batch(recipe: FinetuneRecipe, run_info: RunInfo | None, step: int) -> Batch:
    """Return the batch of `step`. `run_info` is that of the run in `recipe.out`, or None for a recipe alone."""
    job = _build_job(recipe, _find_base_model(recipe, run_info))
    if run_info and job.input_fingerprints["data"] != run_info.inputs["data"]:
        raise UserError(
            f"{recipe.data} does not give the examples that {recipe.out} trained on. Pass the original files as data=."
        )
    examples = EpochSampler(job.dataset.train, recipe.train.batch_size, recipe.seed).get_batch(step)
    if isinstance(recipe, DpoRecipe):
        examples = [example for pair in examples for example in _separate_completions(pair)]
    sequences = [_decode_example(example, job) for example in examples]
    return Batch(step=step, total_steps=job.total_steps, sequences=sequences, notes=job.dataset.notes)


def _build_job(recipe: FinetuneRecipe, model_location: str) -> TaskJob:
    hardware = get_site_hardware(_UNLIMITED_SITE)
    # Benchmarks do not affect a batch, and loading them may need a download.
    recipe = recipe.model_copy(update={"validation": recipe.validation.model_copy(update={"benchmarks": []})})
    if isinstance(recipe, DpoRecipe):
        return dpo_preflight.build_job(recipe, model_location, preferences.find_dataset_files(recipe), *hardware)
    return preflight.build_job(recipe, model_location, find_dataset_files(recipe), *hardware)


def _separate_completions(pair: Example) -> Iterator[Example]:
    """Yield the prompt with the chosen completion, and then with the rejected one."""
    prompt, chosen, rejected = split_pair(pair)
    for name, completion in (("chosen", chosen), ("rejected", rejected)):
        yield pair._replace(
            token_ids=np.concatenate([prompt, completion]),
            answer_length=len(completion),
            source_location=f"{pair.source_location}, {name}",
        )


def _find_base_model(recipe: FinetuneRecipe, run_info: RunInfo | None) -> str:
    """`recipe.model` may be relative to another working directory."""
    parent = run_info.parents.get("model") if run_info and not Path(recipe.model).exists() else None
    parent_directory = find_parent_directory(parent, Path(recipe.out)) if parent else None
    return resolve_model_path(str(parent_directory or recipe.model), key="model")


def _decode_example(example: Example, job: TaskJob) -> FinetuneSequence:
    class_names = job.dataset.task.class_names
    token_ids = example.token_ids.tolist()
    loss_mask = np.isin(np.arange(len(token_ids)), example.target_positions).tolist()
    return FinetuneSequence(
        source=example.source_location,
        segments=list(_decode_segments(token_ids, loss_mask, job.base_model.tokenizer)),
        label=class_names[example.label] if class_names else None,
        is_truncated=example.is_truncated,
        token_ids=token_ids,
        loss_mask=loss_mask,
    )


def _decode_segments(
    token_ids: list[int], loss_mask: list[bool], tokenizer: PreTrainedTokenizerBase
) -> Iterator[TextSegment]:
    """Yield each run of tokens with or without loss. Decoding prefixes keeps the space at the start of a run."""
    stop = 0
    decoded_length = 0
    for has_loss, group in itertools.groupby(loss_mask):
        stop += len(list(group))
        text = str(tokenizer.decode(token_ids[:stop], clean_up_tokenization_spaces=False))
        yield TextSegment(text=text[decoded_length:], has_loss=has_loss)
        decoded_length = len(text)
