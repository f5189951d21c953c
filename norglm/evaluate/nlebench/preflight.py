"""Checks every model and data file of an evaluation before the first prediction."""

from dataclasses import dataclass
from pathlib import Path

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.base import ModelBackend
from norglm.evaluate.backends.endpoint import EndpointBackend
from norglm.evaluate.backends.huggingface import HuggingFaceBackend
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
from norglm.evaluate.config import EvalTaskConfig
from norglm.evaluate.nlebench import task_selection
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.nlebench.multi_qa import build_multi_qa_subtasks
from norglm.evaluate.nlebench.subtasks import Subtask, build_single_subtask
from norglm.evaluate.result import check_predictions_resumable, read_input_version
from norglm.evaluate.scorers.entailment import EntailmentScorer
from norglm.evaluate.scorers.mauve import MauveScorer
from norglm.evaluate.scoring import ScorerSet
from norglm.hardware import Device
from norglm.io.schemas import get_predictions_path
from norglm.slurm.config import ClusterConfig
from norglm.tasks import labels
from norglm.tasks.overlap import TrainingExamples


@dataclass(frozen=True)
class NlebenchJob(Job):
    recipe: NlebenchRecipe
    subtasks: list[Subtask]
    scorers: ScorerSet
    input_fingerprints: dict[str, str]
    """The fingerprint of each local base model, by recipe key."""
    training_examples: dict[str, TrainingExamples]
    """The training examples of each local model, by backend name."""


class _BackendCache:
    """Creates one backend for each combination of model, adapter and input version, which tasks then share."""

    def __init__(self, recipe: NlebenchRecipe, device: Device, distributed: DistributedContext) -> None:
        self.input_fingerprints: dict[str, str] = {}
        self.training_examples: dict[str, TrainingExamples] = {}
        self._recipe = recipe
        self._job = Job(recipe, device, distributed)
        self._backends: dict[object, ModelBackend] = {}

    def get_backend(self, model: ModelReference, adapter: ModelReference | None = None) -> ModelBackend:
        cache_key = (model, adapter, input_version.get_rules().version)
        if cache_key not in self._backends:
            self._backends[cache_key] = self._create_backend(model, adapter)
        return self._backends[cache_key]

    def _create_backend(self, model: ModelReference, adapter: ModelReference | None) -> ModelBackend:
        recipe = self._recipe
        if recipe.endpoint.url:
            if adapter:
                raise UserError(f"{adapter.key}: an endpoint serves adapters as models. Set the task's model= instead.")
            return EndpointBackend(recipe.endpoint, model.location)
        local_model = HuggingFaceModel(self._job, model, adapter)
        self.input_fingerprints[model.key] = local_model.base_model.fingerprint
        self.training_examples[local_model.name] = _load_training_examples(local_model)
        return HuggingFaceBackend(
            local_model, computes_perplexity=recipe.perplexity, uses_chat_template=recipe.chat_template
        )


def build_job(recipe: NlebenchRecipe, device: Device, distributed: DistributedContext) -> NlebenchJob:
    backends = _BackendCache(recipe, device, distributed)
    default_model = ModelReference("model", recipe.model)
    predictions_directory = Path(recipe.out, "predictions")
    oldest_version = read_input_version(predictions_directory, "*")
    with input_version.use_version(oldest_version):
        saved_task = backends.get_backend(default_model).saved_task if task_selection.depends_on_model(recipe) else None
        tasks = task_selection.select_tasks(recipe, saved_task)

    subtasks = []
    for name, task in tasks.items():
        key_prefix = f"tasks.{name}."
        model = ModelReference(f"{key_prefix}model", task.model) if task.model else default_model
        adapter = ModelReference(f"{key_prefix}adapter", task.adapter) if task.adapter else None
        # The version is per task, so that a task without predictions gets the latest rules in any run directory.
        with input_version.use_version(read_input_version(predictions_directory, name, f"{name}.*")):
            backend = backends.get_backend(model, adapter)
            subtasks += _build_subtasks(recipe, name, task.copy_with_key_prefix(key_prefix), backend)

    with input_version.use_version(min((subtask.input_version for subtask in subtasks), default=oldest_version)):
        scorers = _build_scorers(recipe, subtasks, distributed)
    return NlebenchJob(
        recipe, device, distributed, subtasks, scorers, backends.input_fingerprints, backends.training_examples
    )


def check_resumable(job: NlebenchJob) -> None:
    for subtask in job.subtasks:
        check_predictions_resumable(get_predictions_path(job.run_directory, subtask.name), subtask.input_fingerprint)


def check_submission(recipe: NlebenchRecipe, site: ClusterConfig) -> None:
    """Run the checks of `norglm submit`, against the hardware of `site`."""
    check_resumable(build_job(recipe, *get_site_hardware(site)))


def _build_subtasks(recipe: NlebenchRecipe, name: str, task: EvalTaskConfig, backend: ModelBackend) -> list[Subtask]:
    if labels.get_word_fields(task.label_words, task.key_prefix) and input_version.get_rules().version == 1:
        raise UserError(
            f"{task.key_prefix}label_words has braces, which norglm 0.1.0 scored literally, so its predictions "
            f"cannot be resumed. Choose another out=, or delete predictions/{name}.jsonl* in {recipe.out}."
        )
    data_key = "data" if recipe.data else f"{task.key_prefix}data"
    if task.name == "multi_qa":
        return build_multi_qa_subtasks(name, data_key, task, backend, recipe.limit, recipe.multi_qa)
    return [build_single_subtask(name, data_key, task, backend, recipe.limit, recipe.seed)]


def _load_training_examples(model: HuggingFaceModel) -> TrainingExamples:
    from norglm.finetune import ancestry  # An endpoint's evaluation does not need the fine-tuning stage.

    examples = ancestry.load_training_examples(model.base_model.source.location)
    if model.adapter:
        examples = examples.merge(ancestry.load_training_examples(model.adapter.location))
    # Without any fingerprints, as for another publisher's model, overlap cannot be checked.
    return examples if examples.fingerprints else TrainingExamples(is_complete=False)


def _build_scorers(recipe: NlebenchRecipe, subtasks: list[Subtask], distributed: DistributedContext) -> ScorerSet:
    generation_tasks = [subtask.predictor.task for subtask in subtasks if subtask.predictor.task.answer]
    mauve_scorers = {}
    for metric_name, key, featurizer in (
        ("mauve", "mauve.featurizer", recipe.mauve.featurizer),
        ("paper_mauve", "mauve.paper_featurizer", recipe.mauve.paper_featurizer),
    ):
        if generation_tasks and featurizer:
            as_paper = metric_name == "paper_mauve"
            try:
                mauve_scorers[metric_name] = MauveScorer(key, featurizer, recipe.mauve, distributed.device, as_paper)
            except UserError as error:
                raise UserError(f"{error} To skip this metric, set {key}=null.") from None

    entailment_scorer = None
    if recipe.entailment.model and any(task.source for task in generation_tasks):
        entailment_scorer = EntailmentScorer("entailment.model", recipe.entailment, distributed.device)
    return ScorerSet(mauve_scorers, entailment_scorer)
