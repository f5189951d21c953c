"""Resolves and validates the inputs of `prepare` before any expensive work starts."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from norglm.corpus import inputs, reading
from norglm.corpus.config import NOREVAL_NAME, CorpusRecipe, FormatName
from norglm.corpus.decontamination import find_noreval_test_sets
from norglm.corpus.inputs import InputPartition
from norglm.corpus.source_formats import SOURCE_FORMATS
from norglm.corpus.workspace import FilterRecord, Workspace
from norglm.errors import UserError
from norglm.io import files
from norglm.io.remote_files import DataFile
from norglm.run.progress import log_info
from norglm.tokenizer.conversion import convert_tokenizer
from norglm.tokenizer.vocabulary import TokenizerFiles

# These keys do not affect the corpus, except `exclude_domains` and `tokenizer.path`, whose content is fingerprinted.
_UNFINGERPRINTED_KEYS: dict[str, Any] = {
    **dict.fromkeys(["out", "executor", "workers", "slurm", "ray", "energy", "exclude_domains"], True),
    "tokenizer": {"cores", "path"},
    "decontaminate": {"noreval"},  # The test sets that it selects are fingerprinted.
}
_IO_THREAD_COUNT = 8  # Remote and cluster file systems have high latency.


@dataclass(frozen=True)
class CorpusJob:
    recipe: CorpusRecipe
    workspace: Workspace
    partitions: list[InputPartition]
    benchmark_fingerprints: dict[DataFile, str]
    decontaminated_tasks: list[str]
    pretrained_tokenizer: TokenizerFiles | None
    """The tokenizer at `tokenizer.path`, or None if one is to be trained."""

    def compute_input_fingerprint(self, filter_records: Mapping[str, FilterRecord]) -> str:
        """Return the manifest's `made_from`: a fingerprint of everything that determines the corpus."""
        return files.hash_values(
            self.recipe.model_dump(mode="json", exclude=_UNFINGERPRINTED_KEYS),
            [
                (filter_records[partition.name].key, list(map(str, partition.files.values())))
                for partition in self.partitions
            ],
            list(self.benchmark_fingerprints.values()),
            self.pretrained_tokenizer,
        )

    def read_cached_filter_records(self) -> dict[str, FilterRecord]:
        """Return the records of the partitions whose filter step is up to date, keyed by partition name."""
        records = {}
        for partition in self.partitions:
            record = FilterRecord.read_if_valid(self.workspace.get_record_path("filter", partition.name))
            candidates_path = self.workspace.get_candidates_path(partition.name)
            if record and candidates_path.exists() and record.matches_partition(partition):
                records[partition.name] = record
        return records


def create_job(recipe: CorpusRecipe) -> CorpusJob:
    partitions = inputs.find_partitions(recipe)
    benchmark_files = [
        file
        for pattern in recipe.decontaminate.against
        if pattern != NOREVAL_NAME
        for file in inputs.find_input_files(pattern, "decontaminate.against", recipe)
    ]
    pretrained_tokenizer = convert_tokenizer(recipe.tokenizer.path) if recipe.tokenizer.path else None
    noreval_files, noreval_tasks = find_noreval_test_sets(recipe.decontaminate)
    benchmark_fingerprints = {file: file.compute_fingerprint() for file in benchmark_files + noreval_files}
    workspace = Workspace(Path(recipe.out).absolute())  # A worker on another node has another working directory.
    return CorpusJob(recipe, workspace, partitions, benchmark_fingerprints, noreval_tasks, pretrained_tokenizer)


def check_input_files(job: CorpusJob, cached_records: Mapping[str, FilterRecord]) -> None:
    """Validate the first records of each file that still needs filtering, and log each source's format."""

    def detect_formats(partition: InputPartition) -> tuple[set[FormatName], bool]:
        """Return the formats of the partition's files, and whether they have URLs."""
        if record := cached_records.get(partition.name):
            return {file_record.format for file_record in record.files.values()}, record.url_count > 0
        readers = [reading.create_reader(file, partition.config) for file in partition.files.values()]
        return {reader.format for reader in readers}, any(reader.has_urls for reader in readers)

    formats_by_source: dict[str, set[FormatName]] = defaultdict(set)
    partitions_without_urls = []
    with ThreadPoolExecutor(_IO_THREAD_COUNT) as pool:
        detections = pool.map(detect_formats, job.partitions)
        for partition, (formats, has_urls) in zip(job.partitions, detections, strict=True):
            formats_by_source[partition.source] |= formats
            if not has_urls:
                partitions_without_urls.append(partition)
    _check_excluded_domains(job, partitions_without_urls)
    for name, config in {partition.source: partition.config for partition in job.partitions}.items():
        descriptions = [
            f"{format_name} (profile {config.profile or SOURCE_FORMATS[format_name].default_profile})"
            for format_name in sorted(formats_by_source[name])
        ]
        log_info(f"Reading {name} as {' and '.join(descriptions)}")
    reading.check_format_specific_keys(job.recipe, set().union(*formats_by_source.values()), key_prefix="")
    for name, source in job.recipe.sources.items():
        if source and formats_by_source[name]:
            reading.check_format_specific_keys(source, formats_by_source[name], key_prefix=f"sources.{name}.")


def _check_excluded_domains(job: CorpusJob, partitions_without_urls: list[InputPartition]) -> None:
    """Reject `exclude_domains` if no input has URLs, since the excluded sites would be silently kept."""
    if not job.partitions[0].excluded_domains.domains:
        return
    if len(partitions_without_urls) == len(job.partitions):
        raise UserError(
            "exclude_domains needs each document's URL, and the first records of the input have none. "
            f"The field should be named one of: {', '.join(reading.URL_FIELDS)}."
        )
    for source, count in Counter(partition.source for partition in partitions_without_urls).items():
        log_info(
            f"exclude_domains cannot apply to {count:,} of the files of {source}: their first records have no URL."
        )


def check_same_corpus(job: CorpusJob) -> None:
    """Reject input that has no file in common with the stored corpus, since it would overwrite another corpus."""
    record_paths = (job.workspace.steps_directory / "filter").glob("*/*.json")
    records = [record for path in record_paths if (record := FilterRecord.read_if_valid(path))]
    stored_files = [(name, file_record) for record in records for name, file_record in record.files.items()]
    if job.workspace.manifest_path.exists() and not stored_files:
        raise UserError(
            f"{job.recipe.out} contains a corpus without the steps/ directory that an update needs. "
            "Choose another out=."
        )
    if sum(record.candidate_count for record in records) < 2:  # Too few to have formed a corpus.
        return
    current_files = [(name, file) for partition in job.partitions for name, file in partition.files.items()]
    locations = {file.location for _, file in current_files}
    names_and_sizes = {(name, file.size) for name, file in current_files}
    if not any(file.path in locations or (name, file.bytes) in names_and_sizes for name, file in stored_files):
        raise UserError(
            f"{job.recipe.out} contains a corpus of other files, such as {stored_files[0][1].path}. "
            "Choose another out=, or delete that directory."
        )
