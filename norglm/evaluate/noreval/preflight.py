"""Checks the tasks, their datasets and metrics, and then the model, before any weights are loaded."""

import functools
from dataclasses import dataclass

from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.evaluate.noreval.model import inspect_model
from norglm.evaluate.noreval.variant_metadata import VariantMetadata, get_variant_path
from norglm.hardware import Device
from norglm.harness.backend import render_chat
from norglm.harness.catalog import TaskCatalog, TaskVariant
from norglm.harness.task import Example, LoadedTask, PromptOptions, check_tasks
from norglm.io import files
from norglm.slurm.config import ClusterConfig


@dataclass(frozen=True)
class NorevalJob(Job):
    recipe: NorevalRecipe
    catalog: TaskCatalog
    variants: list[TaskVariant]
    skipped_tasks: list[str]
    model: HuggingFaceModel
    prompt_options: PromptOptions

    @property
    def settings_fingerprint(self) -> str:
        options = self.prompt_options
        chat_template = self.model.base_model.tokenizer.chat_template if options.apply_chat_template else None
        return files.hash_values(
            self.model.fingerprint, options.num_fewshot, options.limit, options.seed, chat_template
        )

    def build_metadata(self, variant: TaskVariant, examples: list[Example]) -> VariantMetadata:
        examples_fingerprint = _hash_records([example[0].doc for example in examples])
        requests_fingerprint = _hash_records([[request.args for request in example] for example in examples])
        return VariantMetadata(
            name=variant.name,
            task=variant.task,
            settings_fingerprint=self.settings_fingerprint,
            input_fingerprint=files.hash_values(variant.fingerprint, examples_fingerprint, requests_fingerprint),
            examples_fingerprint=examples_fingerprint,
            release=self.catalog.definitions.release,
        )


def build_job(recipe: NorevalRecipe, device: Device, distributed: DistributedContext) -> NorevalJob:
    catalog = TaskCatalog(recipe)
    options = PromptOptions(recipe.num_fewshot, recipe.limit, recipe.seed)
    variants, skipped_tasks = check_tasks(catalog, options)
    model = inspect_model(Job(recipe, device, distributed), recipe.model, recipe.step)
    tokenizer = model.base_model.tokenizer
    if recipe.chat_template and tokenizer.chat_template:
        options = options._replace(apply_chat_template=functools.partial(render_chat, tokenizer))
    return NorevalJob(recipe, device, distributed, catalog, variants, skipped_tasks, model, options)


def find_finished_variants(job: NorevalJob) -> set[str]:
    """Return the selected variants that already have scores. Reject predictions that came from other inputs."""
    variants = {variant.name: variant for variant in job.variants}
    finished_names = set()
    for metadata_path in sorted(job.run_directory.glob("predictions/[!.]*.json")):
        stored = VariantMetadata.read(metadata_path)
        path = get_variant_path(job.run_directory, stored.name)
        if not any(candidate.stat().st_size for candidate in path.parent.glob(f"{path.name}*")):
            continue
        if stored.settings_fingerprint != job.settings_fingerprint:
            raise UserError(
                f"{job.recipe.out} has predictions from another model, step, precision, num_fewshot, limit, seed or "
                "chat_template. Restore that setting, or choose another out=."
            )
        if variant := variants.get(stored.name):
            expected = job.build_metadata(variant, LoadedTask(variant).build_examples(job.prompt_options))
            if stored.input_fingerprint != expected.input_fingerprint:
                raise UserError(
                    f"The definition or the dataset of {stored.name} has changed since {path} was written. Restore "
                    f"it, choose another out=, or delete {path.name}* to predict again."
                )
            if stored.scores and path.exists():
                finished_names.add(stored.name)
    return finished_names


def check_submission(recipe: NorevalRecipe, site: ClusterConfig) -> None:
    """Run the checks of `norglm submit`, against the hardware of `site`. They also download every input."""
    find_finished_variants(build_job(recipe, *get_site_hardware(site)))


def _hash_records(records: list[object]) -> str:
    return files.hash_values([files.hash_values(files.encode_json_line(record).decode()) for record in records])
