"""`norglm download`: downloads every remote resource of a recipe, with the code that will later open it."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from transformers import AutoModel

from norglm.config.base import Recipe
from norglm.config.serialization import flatten_tree
from norglm.config.stage import Stage
from norglm.corpus.config import NOREVAL_NAME, CorpusRecipe
from norglm.corpus.decontamination import find_noreval_test_sets
from norglm.corpus.inputs import get_sources
from norglm.evaluate.backends.peft_adapter import PeftAdapter, is_adapter
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.evaluate.harms.resources import ResourceStore, list_required_resources
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.harness.config import TaskSelectionConfig
from norglm.harness.validation_config import BenchmarkValidationConfig
from norglm.harness.validation_tasks import load_benchmarks
from norglm.io.hub import is_hub_id
from norglm.io.remote_files import download_to_cache
from norglm.models.loading import ModelSource
from norglm.run.progress import log_info
from norglm.tasks.config import SavedTask
from norglm.tasks.sources import find_data_files, is_hub_dataset
from norglm.tokenizer.conversion import convert_tokenizer

# These match the last component of a recipe key.
_MODEL_FIELDS = ("model", "adapter", "encoder", "featurizer", "paper_featurizer", "classifier")
_DATA_FIELDS = ("data", "fewshot_data", "preferences", "prompts")
_NOREVAL_DESCRIPTION = "NorEval's task definitions and datasets"


class RemoteResource(NamedTuple):
    recipe_key: str
    location: str
    download: Callable[[], object]


def download_resources(recipe: Recipe) -> dict[str, str]:
    """Download the resources into the caches, and return their comma-separated locations by recipe key."""
    locations_by_key: dict[str, list[str]] = {}
    for resource in list_remote_resources(recipe):
        log_info(f"Downloading {resource.location}")
        resource.download()
        locations_by_key.setdefault(resource.recipe_key, []).append(resource.location)
    return {key: ", ".join(locations) for key, locations in locations_by_key.items()}


def list_remote_resources(recipe: Recipe) -> Iterator[RemoteResource]:
    return _list_corpus_resources(recipe) if isinstance(recipe, CorpusRecipe) else _list_run_resources(recipe)


def _list_corpus_resources(recipe: CorpusRecipe) -> Iterator[RemoteResource]:
    patterns_by_key = {f"sources.{name}.input": source.input for name, source in get_sources(recipe).items()}
    patterns_by_key["decontaminate.against"] = recipe.decontaminate.against
    for key, patterns in patterns_by_key.items():
        for pattern in patterns:
            if "://" in pattern:
                yield RemoteResource(key, pattern, functools.partial(download_to_cache, key, pattern))
    if NOREVAL_NAME in recipe.decontaminate.against:
        download = functools.partial(find_noreval_test_sets, recipe.decontaminate)
        yield RemoteResource("decontaminate.against", _NOREVAL_DESCRIPTION, download)
    location = recipe.tokenizer.path
    if location and is_hub_id(location) and not _is_pending_output(location, recipe):
        yield RemoteResource("tokenizer.path", location, functools.partial(convert_tokenizer, location))


def _list_run_resources(recipe: Recipe) -> Iterator[RemoteResource]:
    settings = dict(flatten_tree(_remove_unused_sections(recipe).model_dump()))
    sources = settings["data"] if isinstance(settings.get("data"), list) else []
    for key, location in [*settings.items(), *(("data", source["path"]) for source in sources)]:
        if not isinstance(location, str) or _is_pending_output(location, recipe):
            continue
        section, _, field_name = key.rpartition(".")
        if field_name in _MODEL_FIELDS:
            endpoint_key = "endpoint.url" if key == "model" or key.startswith("tasks.") else f"{section}.endpoint.url"
            if not settings.get(endpoint_key) and (is_hub_id(location) or is_adapter(location)):
                allow_remote_code = key == "reward.encoder" and settings["reward.allow_remote_code"]
                download = functools.partial(_download_model, key, location, allow_remote_code)
                yield RemoteResource(key, location, download)
        elif field_name in _DATA_FIELDS:
            if "://" in location:
                yield RemoteResource(key, location, functools.partial(download_to_cache, key, location))
            elif recipe.stage != Stage.PRETRAIN and is_hub_dataset(location):
                yield RemoteResource(key, location, functools.partial(find_data_files, key, location))
    if isinstance(recipe, NorevalRecipe):
        yield RemoteResource("only", _NOREVAL_DESCRIPTION, functools.partial(_download_tasks, recipe))
    if (
        isinstance(validation := getattr(recipe, "validation", None), BenchmarkValidationConfig)
        and validation.benchmarks
    ):
        description = f"the definitions and datasets of {', '.join(validation.benchmarks)}"
        yield RemoteResource("validation.benchmarks", description, functools.partial(load_benchmarks, validation))
    if isinstance(recipe, HarmsRecipe) and not recipe.resources:
        for name in list_required_resources(recipe):
            yield RemoteResource("resources", name, functools.partial(ResourceStore(None).resolve_path, name))


def _download_model(key: str, location: str, allow_remote_code: bool) -> None:
    SavedTask.from_model(location)  # Without its task file, a fine-tuned model would get another prompt.
    if is_adapter(location):
        adapter = PeftAdapter.from_location(key, location)
        if key.endswith("adapter"):  # The recipe names the base model under another key.
            return
        source = adapter.resolve_base_source()
    else:
        source = ModelSource(location, key, allows_remote_code=allow_remote_code).pin_revision()
    source.load_tokenizer()
    source.download_weights()
    if allow_remote_code:
        source.load_model(AutoModel)  # Only loading the model downloads its code.


def _download_tasks(selection: TaskSelectionConfig) -> None:
    from norglm.harness.catalog import TaskCatalog
    from norglm.harness.task import PromptOptions, check_tasks

    check_tasks(TaskCatalog(selection), PromptOptions())


def _remove_unused_sections(recipe: Recipe) -> Recipe:
    """Return `recipe` without the tasks and probes that `only` excludes."""
    if isinstance(recipe, NlebenchRecipe):
        # The top-level `data` replaces each task's own.
        task_updates = {"data": None} if recipe.data else {}
        tasks = {name: task.model_copy(update=task_updates) for name, task in recipe.selected_tasks.items()}
        return recipe.model_copy(update={"tasks": tasks})
    if isinstance(recipe, HarmsRecipe) and "toxicity" not in recipe.only:
        return recipe.model_copy(update={"toxicity": None})
    return recipe


def _is_pending_output(location: str, recipe: Recipe) -> bool:
    """Return whether `location` is probably the missing output of an earlier stage, although it looks like a hub id."""
    output_roots = ("runs", "data", "downloads", *Path(recipe.out).parts[:1])
    return location.partition("/")[0] in output_roots and not Path(location).exists()
