"""The entry point of `norglm prepare`."""

from collections.abc import Mapping
from typing import Literal

from norglm import hardware
from norglm.corpus import preflight
from norglm.corpus.config import CorpusRecipe
from norglm.corpus.executors.executor import TaskExecutor
from norglm.corpus.workspace import FilterRecord
from norglm.io.schemas import Manifest
from norglm.run.directory import lock_run_directory, read_existing_run, write_launch_record
from norglm.run.metadata import update_metadata
from norglm.shards import store

LastStep = Literal["filter", "tokenizer", "shards"]


def prepare_corpus(recipe: CorpusRecipe, until: LastStep = "shards") -> Manifest | None:
    """Create, resume or update the corpus in `recipe.out`.

    Return its manifest, or None if `until` stops the pipeline before the last step.
    """
    read_existing_run(recipe)  # Rejects an output directory that contains anything else.
    job = preflight.create_job(recipe)
    cached_records = job.read_cached_filter_records()
    if manifest := _read_up_to_date_manifest(job, cached_records):
        update_metadata(recipe)
        return manifest

    with TaskExecutor(recipe, len(job.partitions)) as executor:
        preflight.check_input_files(job, cached_records)
        preflight.check_same_corpus(job)
        # This imports numba, which is slow, so it follows the checks.
        from norglm.corpus.pipeline import run_pipeline

        with lock_run_directory(recipe):
            cpu = {"device": hardware.get_local_cpu().name, "cores": hardware.count_cpu_cores()}
            run_info = write_launch_record(recipe, cpu, input_fingerprints={})
            job.workspace.manifest_path.unlink(missing_ok=True)
            with executor.attach_to_run(run_info):
                return run_pipeline(job, cached_records, executor, until)


def _read_up_to_date_manifest(job: preflight.CorpusJob, filter_records: Mapping[str, FilterRecord]) -> Manifest | None:
    """Return the stored manifest if the corpus is complete and was built from the inputs and settings of `job`."""
    workspace = job.workspace
    if len(filter_records) < len(job.partitions) or not workspace.manifest_path.exists():
        return None
    manifest = Manifest.read(workspace.manifest_path)
    has_documents = all(workspace.get_documents_path(partition.name).exists() for partition in job.partitions)
    is_complete = has_documents and not store.find_corruption(workspace.root, manifest)
    return manifest if is_complete and manifest.made_from == job.compute_input_fingerprint(filter_records) else None
