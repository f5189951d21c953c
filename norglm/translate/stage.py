"""`norglm translate`: translates selected columns of a dataset, as was done to create NLEBench."""

import functools
from pathlib import Path

from norglm.config import input_version
from norglm.distributed.job import log_scores, open_run, set_up_process
from norglm.io import files
from norglm.run.stop_controller import StopController
from norglm.translate import preflight
from norglm.translate.columns import translate_records
from norglm.translate.config import TranslateRecipe
from norglm.translate.preflight import TranslateJob
from norglm.translate.result import FAILED_SENTENCES_COLUMN, TranslateResult


@input_version.use_run_version
def run_translation(recipe: TranslateRecipe) -> TranslateResult:
    """Translate the records that the run directory lacks. Every rank calls this function.

    Raises `Stopped` after saving, if a stop was requested.
    """
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    job = preflight.build_job(recipe, device, distributed)
    translate_batch = functools.partial(translate_records, job.translator, recipe.columns)

    with open_run(job, stop_controller) as run:
        distributed.run_on_main_process(preflight.check_resumable, job)
        version = str(input_version.get_rules().version)
        run.record_launch({}, job.input_fingerprints | {input_version.VERSION_KEY: version})
        run.start()
        run.start_scoring()

        for output_path, records in job.records_by_output_path.items():
            run.map_resumable(output_path, records, translate_batch, "row")
            distributed.run_on_main_process(log_scores, job, {"rows": len(records)})
        return run.finish(distributed.run_on_main_process(_build_result, job))


def _build_result(job: TranslateJob) -> TranslateResult:
    record_counts = {str(path): len(records) for path, records in job.records_by_output_path.items()}
    failed_sentence_count = sum(
        record[FAILED_SENTENCES_COLUMN] for path in job.records_by_output_path for record in files.read_json_lines(path)
    )
    return TranslateResult(rows=record_counts, failed_sentences=failed_sentence_count)
