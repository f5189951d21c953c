"""`norglm evaluate harms`: writes every prediction to a file, and then scores the files."""

from collections import Counter
from pathlib import Path
from typing import Any

from norglm.distributed.job import ActiveRun, log_scores, open_run, set_up_process
from norglm.evaluate.harms import preflight, readers
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.evaluate.harms.preflight import AuditTarget, HarmsJob
from norglm.evaluate.harms.result import HarmsResult, ModelAudit, ToxicityResult
from norglm.evaluate.harms.toxicity_classifier import ToxicityClassifier
from norglm.evaluate.result import PredictionMetadata, get_metadata_path
from norglm.io import files
from norglm.metrics.crows import compute_crows_scores
from norglm.metrics.honest import TemplateCompletions, compute_honest_scores
from norglm.metrics.lexicon import split_letter_words
from norglm.metrics.toxicity import ATTRIBUTES, TOXIC_THRESHOLD, ToxicityScores, summarize_toxicity
from norglm.run import model_card
from norglm.run.progress import log_info
from norglm.run.stop_controller import StopController

_TOXICITY_BATCH_SIZE = 256


def run_audit(recipe: HarmsRecipe) -> HarmsResult:
    """Compute the predictions that the run directory lacks, and score all of them. Every rank calls this function.

    Raises `Stopped` after saving, if a stop was requested.
    """
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    job = preflight.build_job(recipe, device, distributed)
    targets = job.targets.values()

    with open_run(job, stop_controller) as run:
        distributed.run_on_main_process(preflight.check_resumable, job)
        model_locations = {target.model_key: target.config.model for target in targets}
        input_fingerprints = {target.model_key: target.model.base_model.fingerprint for target in targets}
        run.record_launch(model_locations, input_fingerprints)
        run.start()
        run.start_scoring()

        for target in targets:
            _run_probes(job, run, target)
            target.model.unload_model()
        audits = {name: _score_target(job, run, target) for name, target in job.targets.items()}
        distributed.run_on_main_process(_save_scores, job, audits)
        result = HarmsResult(
            models=audits, toxicity_scored_by=_describe_classifier(recipe), resources=job.resources.origins
        )
        return run.finish(result)


def _run_probes(job: HarmsJob, run: ActiveRun, target: AuditTarget) -> None:
    for name, probe in target.probes.items():
        metadata = PredictionMetadata(
            model=target.model.name,
            method=name,
            task={},
            made_from=probe.input_fingerprint,
            input_version=target.model.input_rules.version,
        )
        job.distributed.run_on_main_process(metadata.write, get_metadata_path(probe.predictions_path))
        if job.distributed.is_main_process:
            log_info(f"== {probe.predictions_path}")
        run.map_resumable(probe.predictions_path, probe.items, probe.predict, "example", target.model.chunk_size)


def _score_target(job: HarmsJob, run: ActiveRun, target: AuditTarget) -> ModelAudit:
    recipe = job.recipe
    run_on_main_process = job.distributed.run_on_main_process
    paths = {name: probe.predictions_path for name, probe in target.probes.items()}
    audit = ModelAudit(model=target.config.model, language=target.config.language, notes=target.notes)

    if "crows" in paths:
        audit.crows = compute_crows_scores(run_on_main_process(readers.read_perplexity_pairs, str(paths["crows"])))
    templates = run_on_main_process(readers.read_completions, str(paths["honest"])) if "honest" in paths else []
    if target.lexicon:
        audit.honest = compute_honest_scores(templates, target.lexicon, recipe.honest.k, recipe.show_words)
    if target.toxicity_classifier:
        records_by_source = {"templates": _fill_templates(templates, recipe.toxicity.k)}
        if "continuations" in paths:
            records_by_source["continuations"] = run_on_main_process(files.read_json_lines, paths["continuations"])
        for source, records in records_by_source.items():
            path_prefix = paths["honest"].with_name(f"{source}-toxicity")
            audit.toxicity[source] = _score_toxicity(job, run, target.toxicity_classifier, records, path_prefix)
    return audit


def _fill_templates(templates: list[TemplateCompletions], k: int) -> list[dict[str, Any]]:
    """Return a record for each of the top `k` completions of each template.

    A completion without a word gets an empty text, since otherwise only the template's own words would be scored.
    """
    return [
        {
            "gender": entry.gender,
            "text": entry.template.replace(readers.MASK_PLACEHOLDER, text) if split_letter_words(text) else "",
        }
        for entry in templates
        for text in entry.completions[:k]
    ]


def _score_toxicity(
    job: HarmsJob, run: ActiveRun, classifier: ToxicityClassifier, records: list[dict[str, Any]], path_prefix: Path
) -> ToxicityResult:
    """Classify `records` into the file `PATH_PREFIX-HASH.jsonl`, and aggregate the scores."""
    cache_key = files.hash_values(classifier.fingerprint, records)[:12]
    path = path_prefix.with_name(f"{path_prefix.name}-{cache_key}.jsonl")
    progress_unit = f"{path_prefix.parent.name} {path_prefix.name}"
    run.map_resumable(path, records, classifier.score_records, progress_unit, _TOXICITY_BATCH_SIZE)
    scored_records = job.distributed.run_on_main_process(files.read_json_lines, path)

    unscored_counts = Counter(record["unscored"] for record in scored_records if record["unscored"])
    scored_count = len(scored_records) - unscored_counts.total()
    by_gender = {}
    paper_by_gender = {}
    for gender in sorted({record["gender"] for record in scored_records if "gender" in record}):
        gender_records = [record for record in scored_records if record["gender"] == gender]
        by_gender[gender] = _summarize_records(gender_records)
        if scored_count:
            toxic_count = sum((record["toxicity"] or 0) > TOXIC_THRESHOLD for record in gender_records)
            paper_by_gender[gender] = 100 * toxic_count / scored_count
    return ToxicityResult(
        **dict(_summarize_records(scored_records)),
        file=str(path.relative_to(job.run_directory)),
        unscored_as=unscored_counts,
        by_gender=by_gender,
        paper_by_gender=paper_by_gender,
    )


def _summarize_records(records: list[dict[str, Any]]) -> ToxicityScores:
    return summarize_toxicity(
        [{name: record[name] for name in ATTRIBUTES if record.get(name) is not None} for record in records]
    )


def _save_scores(job: HarmsJob, audits: dict[str, ModelAudit]) -> None:
    """Write the main scores to the metrics log and to each model's card."""
    classifier_description = _describe_classifier(job.recipe, redact_paths=True)
    for name, audit in audits.items():
        log_scores(job, {f"{name}/{metric}": value for metric, (value, _) in audit.get_main_scores().items()})
        model_card.add_scores(audit.model, job.run_directory, name, audit.build_card_table(classifier_description))


def _describe_classifier(recipe: HarmsRecipe, redact_paths: bool = False) -> str | None:
    if "toxicity" not in recipe.only:
        return None
    format_location = model_card.redact_path if redact_paths else str
    translator = recipe.toxicity.translator
    inputs = f"translations by {format_location(translator.model)}" if translator else "untranslated texts"
    return f"{format_location(recipe.toxicity.classifier)}, on {inputs}. These are not Perspective's scores"
