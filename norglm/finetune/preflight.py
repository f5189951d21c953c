"""Checks the recipe, the data and the memory estimate before any model weights are loaded."""

import functools

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.errors import UserError
from norglm.finetune import ancestry, memory
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import DatasetFiles, build_dataset, find_dataset_files
from norglm.finetune.job import ModelSummary, TaskJob
from norglm.hardware import Device
from norglm.harness.validation_tasks import BenchmarkExamples, load_benchmarks
from norglm.models.base_model import BaseModelInfo, inspect_base_model
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import resolve_model_path
from norglm.run.resume import get_pinned_commit
from norglm.slurm.config import ClusterConfig
from norglm.tasks.chat_template import can_wrap_prompt
from norglm.tasks.config import Task
from norglm.training import resume


def build_job(
    recipe: FinetuneRecipe,
    model_location: str,
    dataset_files: DatasetFiles,
    device: Device,
    distributed: DistributedContext,
) -> TaskJob:
    """Tokenize the data and plan the micro-batches. Raise `UserError` if the run cannot work."""
    source = ModelSource(model_location).pin_revision(get_pinned_commit(recipe, "model"))
    base_model = inspect_base_model(source, recipe.task, load_in_4bit=recipe.method == "qlora")
    split_policy = ancestry.load_split_policy(recipe, model_location, base_model.fingerprint)
    task = _resolve_chat_template(recipe, base_model, base_model.apply_max_length(recipe.task))
    if task.uses_chat_template:
        base_model = base_model.prepare_for_chat()
    benchmarks = load_model_benchmarks(recipe, base_model, task)
    dataset = build_dataset(recipe, task, dataset_files, base_model.tokenizer, split_policy)

    examples = dataset.train + dataset.validation
    base_model.check_token_id(max(int(example.token_ids.max()) for example in examples))
    _check_classification_head(recipe, base_model, len(dataset.task.class_names))

    model_summary = ModelSummary.from_base_model(base_model, dataset.task.class_names, dataset.task, recipe)
    max_example_length = int(examples.get_column("token_count").max())
    micro_batch_plan = memory.plan_micro_batches(
        recipe,
        model_summary.dimensions,
        model_summary.trainable_parameter_count,
        max_example_length,
        device,
        distributed,
    )
    return TaskJob(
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


def load_model_benchmarks(recipe: FinetuneRecipe, base_model: BaseModelInfo, task: Task) -> BenchmarkExamples:
    """Read `validation.benchmarks`, with the prompts in the chat template if those of `task` are."""
    if recipe.validation.benchmarks and task.label:
        raise UserError("validation.benchmarks needs a language model, but task.label trains a classifier. Unset it.")
    if not (recipe.validation.benchmarks and task.uses_chat_template):
        return load_benchmarks(recipe.validation)
    from norglm.harness.backend import render_chat  # Other runs do not need the harness.

    return load_benchmarks(recipe.validation, functools.partial(render_chat, base_model.tokenizer))


def check_resumable(job: TaskJob) -> None:
    """Raise `UserError` if the run directory has progress from another recipe, dataset or base model."""
    previous_launch = resume.load_previous_launch(job.recipe)
    if previous_launch is None:
        return
    stored_fingerprints = previous_launch.run_info.inputs
    differences = []
    advice = ""
    if stored_fingerprints["data"] != job.input_fingerprints["data"]:
        differences.append("its examples came from other data, another task or another validation split")
        advice = input_version.format_mismatch_advice(job.split_policy.version)
    if stored_fingerprints["model"] != job.input_fingerprints["model"]:
        differences.append(f"{job.recipe.model} is not the model that it started from")
    resume.check_resumable(job.recipe, previous_launch, job.total_steps, content_differences=differences, advice=advice)


@input_version.use_run_version
def check_submission(recipe: FinetuneRecipe, site: ClusterConfig) -> None:
    """Run the checks for the hardware of `site`, and download the base model for nodes with no network."""
    model_location = resolve_model_path(recipe.model)
    dataset_files = find_dataset_files(recipe)
    device, distributed = get_site_hardware(site)
    job = build_job(recipe, model_location, dataset_files, device, distributed)
    check_resumable(job)
    job.base_model.source.download_weights()


def _resolve_chat_template(recipe: FinetuneRecipe, base_model: BaseModelInfo, task: Task) -> Task:
    if task.label and task.chat_template:
        raise UserError("task.chat_template is for a task with answers. A classification head needs no template.")
    if task.is_chat or task.label or task.chat_template is not None or not recipe.detects_chat_model:
        return task
    if input_version.get_rules().ignores_chat_template or not can_wrap_prompt(task, base_model.tokenizer):
        return task
    return task.model_copy(update={"chat_template": True}) if base_model.is_chat_model else task


def _check_classification_head(recipe: FinetuneRecipe, base_model: BaseModelInfo, class_count: int) -> None:
    config = base_model.config
    has_head = any("Classification" in name for name in config.architectures or ())
    if recipe.zero.stage == 3 and class_count and has_head and config.num_labels != class_count:
        raise UserError(
            f"zero.stage=3 cannot replace the head of {recipe.model}, which has {config.num_labels} classes, "
            f"with one for {class_count}. Use zero.stage=2."
        )
