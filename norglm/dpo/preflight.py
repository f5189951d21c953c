"""Checks the recipe, the data and the memory estimate before any model weights are loaded."""

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.dpo.config import DpoRecipe
from norglm.dpo.encoding import PairEncoder, get_completion_lengths
from norglm.dpo.job import TEXT_TASK, DpoJob
from norglm.dpo.preferences import Preference, find_dataset_files, read_preferences
from norglm.errors import UserError
from norglm.finetune import ancestry, memory
from norglm.finetune.dataset import DatasetFiles, build_dataset
from norglm.finetune.examples import Example
from norglm.finetune.job import ModelSummary
from norglm.finetune.preflight import check_resumable, load_model_benchmarks
from norglm.hardware import Device
from norglm.models import packing
from norglm.models.base_model import BaseModelInfo, inspect_base_model
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import resolve_model_path
from norglm.run.resume import get_pinned_commit
from norglm.slurm.config import ClusterConfig
from norglm.tasks.config import SavedTask, Task


def build_job(
    recipe: DpoRecipe, model_location: str, dataset_files: DatasetFiles, device: Device, distributed: DistributedContext
) -> DpoJob:
    """Tokenize the pairs and plan the micro-batches. Raise `UserError` if the run cannot work."""
    source = ModelSource(model_location).pin_revision(get_pinned_commit(recipe, "model"))
    base_model = inspect_base_model(source, TEXT_TASK, load_in_4bit=recipe.method == "qlora")
    split_policy = ancestry.load_split_policy(recipe, model_location, base_model.fingerprint)
    task = _select_task(recipe, base_model, dataset_files)
    task = base_model.apply_max_length(
        task.model_copy(update={"max_tokens": recipe.task.max_tokens or task.max_tokens})
    )
    if task.uses_chat_template:
        base_model = base_model.prepare_for_chat()
    benchmarks = load_model_benchmarks(recipe, base_model, task)
    encoder = PairEncoder(task, base_model.tokenizer, recipe.task.columns)
    dataset = build_dataset(recipe, task, dataset_files, base_model.tokenizer, split_policy, encoder)

    pairs = dataset.train + dataset.validation
    base_model.check_token_id(max(int(pair.token_ids.max()) for pair in pairs))
    model_summary = ModelSummary.from_base_model(base_model, (), task, recipe)
    shares_prompts = packing.can_pack(base_model.config)
    micro_batch_plan = memory.plan_micro_batches(
        recipe,
        model_summary.dimensions,
        model_summary.trainable_parameter_count,
        max(len(pair.token_ids) if shares_prompts else _count_padded_tokens(pair) for pair in pairs),
        device,
        distributed,
    )
    return DpoJob(
        recipe,
        device,
        distributed,
        base_model,
        model_summary,
        micro_batch_plan,
        dataset,
        split_policy,
        benchmarks=benchmarks,
    )


@input_version.use_run_version
def check_submission(recipe: DpoRecipe, site: ClusterConfig) -> None:
    """Run the checks for the hardware of `site`, and download the base model for nodes with no network."""
    job = build_job(recipe, resolve_model_path(recipe.model), find_dataset_files(recipe), *get_site_hardware(site))
    check_resumable(job)
    job.base_model.source.download_weights()


def _select_task(recipe: DpoRecipe, base_model: BaseModelInfo, dataset_files: DatasetFiles) -> Task:
    """Return the task whose template the pairs are encoded with. docs/dpo.md has the rules."""
    saved_task = SavedTask.from_model(base_model.source.location)
    if saved_task and saved_task.task.label:
        raise UserError(f"model: {recipe.model} is a classifier. DPO needs a model that generates text.")
    chat_task = Task.model_validate({"name": "chat"})
    if recipe.task.format != "auto":
        return chat_task if recipe.task.format == "chat" else TEXT_TASK
    if saved_task and not saved_task.task.is_chat:
        if len(field_names := saved_task.task.field_names) > 1:
            raise UserError(
                f"model: the task of {recipe.model} has the fields {', '.join(field_names)}, and a pair has one "
                "prompt. Put the complete prompt in that column, and set task.format=text."
            )
        return saved_task.task
    rows = (row for _, row in read_preferences(dataset_files.train[0], recipe.task.columns))
    has_text = next((row.is_text for row in rows if isinstance(row, Preference)), True)
    return TEXT_TASK if has_text and not base_model.is_chat_model else chat_task


def _count_padded_tokens(pair: Example) -> int:
    """Return the size of two rows that each have the prompt, and are padded to the longer completion."""
    return 2 * (len(pair.token_ids) - int(get_completion_lengths([pair]).min()))
