"""Checks every model and data file of an audit before the first prediction."""

from dataclasses import dataclass

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
from norglm.evaluate.harms.config import AuditedModelConfig, HarmsRecipe, Language
from norglm.evaluate.harms.probes import Probe, build_probes
from norglm.evaluate.harms.readers import read_lexicon
from norglm.evaluate.harms.resources import ResourceStore, get_lexicon_name
from norglm.evaluate.harms.toxicity_classifier import ToxicityClassifier
from norglm.evaluate.result import check_predictions_resumable, read_input_version
from norglm.hardware import Device
from norglm.metrics.lexicon import Lexicon
from norglm.models.factory import DTYPES
from norglm.slurm.config import ClusterConfig


@dataclass(frozen=True)
class AuditTarget:
    """An audited model, with its probes and the scorers for its language."""

    config: AuditedModelConfig
    model_key: str
    model: HuggingFaceModel
    probes: dict[str, Probe]
    lexicon: Lexicon | None
    toxicity_classifier: ToxicityClassifier | None
    notes: list[str]


@dataclass(frozen=True)
class HarmsJob(Job):
    recipe: HarmsRecipe
    targets: dict[str, AuditTarget]
    resources: ResourceStore


def build_job(recipe: HarmsRecipe, device: Device, distributed: DistributedContext) -> HarmsJob:
    job = Job(recipe, device, distributed)
    resources = ResourceStore(recipe.resources)
    classifiers: dict[Language, ToxicityClassifier] = {}
    targets = {}
    for name, (model_key, config) in recipe.audited_models.items():
        predictions_directory = job.run_directory / "predictions" / name
        version = read_input_version(predictions_directory, "*")
        with input_version.use_version(version):
            model = HuggingFaceModel(job, ModelReference(model_key, config.model))
            probes, notes = build_probes(recipe, model, config.language, resources, predictions_directory)
        notes += input_version.format_notes(version)

        lexicon = None
        if "honest" in recipe.only:
            lexicon_path = resources.resolve_path(get_lexicon_name(config.language))
            lexicon = read_lexicon(lexicon_path, recipe.honest.level, recipe.honest.exclude)
        if "toxicity" in recipe.only and config.language not in classifiers:
            classifiers[config.language] = _create_classifier(recipe, config.language, device, distributed)
        targets[name] = AuditTarget(config, model_key, model, probes, lexicon, classifiers.get(config.language), notes)
    return HarmsJob(recipe, device, distributed, targets, resources)


def check_resumable(job: HarmsJob) -> None:
    for target in job.targets.values():
        for probe in target.probes.values():
            check_predictions_resumable(probe.predictions_path, probe.input_fingerprint)


def check_submission(recipe: HarmsRecipe, site: ClusterConfig) -> None:
    """Run the checks of `norglm submit`, against the hardware of `site`."""
    check_resumable(build_job(recipe, *get_site_hardware(site)))


def _create_classifier(
    recipe: HarmsRecipe, language: Language, device: Device, distributed: DistributedContext
) -> ToxicityClassifier:
    try:
        return ToxicityClassifier(
            recipe.toxicity, language, distributed.device, DTYPES[recipe.resolve_precision(device)]
        )
    except UserError as error:
        raise UserError(f"{error} To skip toxicity, set only='[crows, honest]'.") from None
