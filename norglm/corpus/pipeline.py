"""The steps of `prepare`, in order. Each step runs only for the partitions whose record is missing or stale."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import get_args

from norglm.corpus import tokenizing
from norglm.corpus.category_check import check_category_patterns
from norglm.corpus.decontamination import BenchmarkIndex
from norglm.corpus.deduplication import EXACT_HASH_COLUMN, HASH_COLUMNS, DocumentOrder, DuplicateIndex
from norglm.corpus.executors.executor import TaskExecutor
from norglm.corpus.executors.job_array import Task
from norglm.corpus.filtering import filter_partition
from norglm.corpus.inputs import InputPartition, get_sources
from norglm.corpus.preflight import CorpusJob
from norglm.corpus.selecting import select_partition
from norglm.corpus.statistics import CorpusStatistics, compute_tokens_per_word
from norglm.corpus.text.quality import Profile
from norglm.corpus.workspace import EncodeRecord, FilterRecord, LanguageStatistics, SelectRecord, TokenizerRecord
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import DocumentCounts, InputFile, Manifest, Shard, TokenizerInfo
from norglm.run.progress import log_info
from norglm.shards import store
from norglm.tokenizer.vocabulary import read_tokenizer_info

_MAX_DOCUMENTS_TO_MATCH_IN_PROCESS = 200_000  # Sorting this many hashes is faster than starting workers.
_HASH_COLUMNS_BY_METHOD = {"near": HASH_COLUMNS, "exact": (EXACT_HASH_COLUMN,), "none": ()}


def run_pipeline(
    job: CorpusJob, cached_records: Mapping[str, FilterRecord], executor: TaskExecutor, until: str
) -> Manifest | None:
    """Run the steps up to and including `until`. Return the manifest if that is the last step."""
    recipe = job.recipe
    benchmarks = BenchmarkIndex.from_files(job.workspace, job.benchmark_fingerprints, recipe.decontaminate.ngram)
    filter_records = _filter_partitions(job, cached_records, benchmarks, executor)
    statistics = CorpusStatistics(job.workspace, filter_records)
    statistics.check_counts(recipe.max_bad_share)
    try:
        check_category_patterns(job, filter_records)
    except UserError:
        statistics.write_samples()  # The error message refers to them.
        raise

    duplicates = _find_duplicates(job, filter_records, executor)
    select_records = _select_documents(job, filter_records, duplicates, benchmarks, executor)
    statistics = CorpusStatistics(job.workspace, filter_records, select_records)
    statistics.check_counts(recipe.max_bad_share)
    statistics.write_samples()
    _remove_stale_files(job, duplicates, benchmarks)
    if until == "filter":
        return None

    language_statistics = _sum_language_statistics(select_records)
    validation_cutoff = tokenizing.compute_validation_cutoff(language_statistics, recipe.validation_share)
    tokenizer = _prepare_tokenizer(job, select_records, language_statistics, validation_cutoff, executor)
    if until == "tokenizer":
        return None

    shards = _encode_partitions(job, select_records, tokenizer, validation_cutoff, executor)
    store.remove_stale_shards(job.workspace.root, shards)
    manifest = _build_manifest(job, statistics, tokenizer, shards)
    manifest.write(job.workspace.manifest_path)
    return manifest


def _sort_largest_first(job: CorpusJob) -> list[InputPartition]:
    """Order the partitions so that no worker starts a large one when the other workers are about to finish."""
    return sorted(job.partitions, key=lambda partition: -partition.size)


def _filter_partitions(
    job: CorpusJob, cached_records: Mapping[str, FilterRecord], benchmarks: BenchmarkIndex, executor: TaskExecutor
) -> dict[str, FilterRecord]:
    workspace = job.workspace
    tasks: list[Task] = []
    if benchmarks.files and not benchmarks.directory.exists():
        tasks.append(benchmarks.write_index)  # First, so that an invalid benchmark file is reported early.
    for partition in _sort_largest_first(job):
        record_path = workspace.get_record_path("filter", partition.name)
        record = cached_records.get(partition.name)
        # The cached records were read before the directory was locked, so another job may have replaced them.
        if not record or record != FilterRecord.read_if_valid(record_path):
            tasks.append(partial(filter_partition, partition, workspace))
        elif (refreshed_record := record.refresh_file_versions(partition)) != record:
            refreshed_record.write(record_path)
    executor.run_tasks("filtering", tasks)
    return {
        partition.name: FilterRecord.read(workspace.get_record_path("filter", partition.name))
        for partition in job.partitions
    }


def _find_duplicates(
    job: CorpusJob, filter_records: Mapping[str, FilterRecord], executor: TaskExecutor
) -> DuplicateIndex:
    sources = get_sources(job.recipe)

    def get_preference_key(partition: InputPartition) -> tuple[int, int]:
        return -sources[partition.source].priority, get_args(Profile).index(filter_records[partition.name].profile)

    names = [partition.name for partition in sorted(job.partitions, key=get_preference_key)]
    columns = _HASH_COLUMNS_BY_METHOD[job.recipe.dedup]
    key = files.hash_values([(name, filter_records[name].key) for name in names], columns)
    duplicates = DuplicateIndex(job.workspace, key, columns)
    starts = [0, *itertools.accumulate(filter_records[name].candidate_count for name in names)]
    DocumentOrder(key=key, parts=names, starts=starts).write(duplicates.order_path)
    tasks = [
        partial(duplicates.write_pairs, column) for column in columns if not duplicates.get_pairs_path(column).exists()
    ]
    if starts[-1] > _MAX_DOCUMENTS_TO_MATCH_IN_PROCESS:
        executor.run_tasks("matching", tasks)
    else:
        executor.run_in_process(tasks)
    return duplicates


def _select_documents(
    job: CorpusJob,
    filter_records: Mapping[str, FilterRecord],
    duplicates: DuplicateIndex,
    benchmarks: BenchmarkIndex,
    executor: TaskExecutor,
) -> dict[str, SelectRecord]:
    workspace = job.workspace
    seed = job.recipe.seed
    key = files.hash_values(duplicates.key, benchmarks.key, seed)
    tasks = []
    for partition in _sort_largest_first(job):
        name = partition.name
        record = SelectRecord.read_if_valid(workspace.get_record_path("select", name))
        if not (record and record.key == key and workspace.get_documents_path(name).exists()):
            tasks.append(partial(select_partition, name, key, filter_records[name].key, duplicates, benchmarks, seed))
    executor.run_tasks("selecting", tasks)
    return {name: SelectRecord.read(workspace.get_record_path("select", name)) for name in filter_records}


def _remove_stale_files(job: CorpusJob, duplicates: DuplicateIndex, benchmarks: BenchmarkIndex) -> None:
    """Delete the outputs of partitions that are no longer in the input, and the superseded indexes."""
    workspace = job.workspace
    current_names = {partition.name for partition in job.partitions}
    for step in ("filter", "select", "shards"):
        for path in list(workspace.steps_directory.glob(f"{step}/*/*")):
            name = f"{path.parent.name}/{path.stem}"
            if name not in current_names:
                # documents/ is not listed directly, because a file there that no step recorded belongs to the user.
                workspace.get_documents_path(name).unlink(missing_ok=True)
                path.unlink()
    for index_directory in (duplicates.directory, benchmarks.directory):
        for stale_directory in set(index_directory.parent.glob("*")) - {index_directory}:
            files.remove_path(stale_directory)


def _sum_language_statistics(select_records: Mapping[str, SelectRecord]) -> dict[str, LanguageStatistics]:
    totals: dict[str, LanguageStatistics] = defaultdict(LanguageStatistics)
    for record in select_records.values():
        for language, statistics in record.extents.items():
            totals[language] += statistics
    return totals


def _prepare_tokenizer(
    job: CorpusJob,
    select_records: Mapping[str, SelectRecord],
    language_statistics: Mapping[str, LanguageStatistics],
    validation_cutoff: float,
    executor: TaskExecutor,
) -> TokenizerInfo:
    """Save the pretrained tokenizer, or train one unless the stored one is up to date."""
    workspace = job.workspace
    config = job.recipe.tokenizer
    pretrained = job.pretrained_tokenizer
    directory = workspace.tokenizer_directory
    definition_path = directory / "tokenizer.json"
    record_path = workspace.steps_directory / "tokenizer.json"

    contents = [record.content for record in select_records.values()]
    key = files.hash_values(pretrained or (contents, validation_cutoff, config.vocab_size, config.sample_characters))
    record = TokenizerRecord.read_if_valid(record_path)
    if record and definition_path.exists() and not pretrained:
        if files.hash_file(definition_path) != record.fingerprint:
            raise UserError(
                f"{directory} has been changed. To use it, set tokenizer.path={directory}. "
                "To train a new one, delete it."
            )
        if record.key == key:
            return read_tokenizer_info(directory)

    tokenizing.back_up_edited_files(directory, record, pretrained)
    record_path.unlink(missing_ok=True)
    if pretrained:
        pretrained.write(directory)
    else:
        log_info(f"Training a tokenizer of {config.vocab_size:,} tokens")
        arguments = (workspace, list(select_records), language_statistics, validation_cutoff, config)
        executor.run_multithreaded("tokenizer", partial(tokenizing.train_corpus_tokenizer, *arguments))
    TokenizerRecord(key=key, fingerprint=files.hash_file(definition_path)).write(record_path)
    return read_tokenizer_info(directory)


def _encode_partitions(
    job: CorpusJob,
    select_records: Mapping[str, SelectRecord],
    tokenizer: TokenizerInfo,
    validation_cutoff: float,
    executor: TaskExecutor,
) -> list[Shard]:
    workspace = job.workspace
    tasks = []
    for partition in _sort_largest_first(job):
        name = partition.name
        key = files.hash_values(select_records[name].content, tokenizer.model_dump(), validation_cutoff)
        record = EncodeRecord.read_if_valid(workspace.get_record_path("shards", name))
        is_up_to_date = (
            record
            and record.key == key
            and all(store.is_shard_complete(workspace.root, shard, tokenizer.vocab_size) for shard in record.shards)
        )
        if not is_up_to_date:
            tasks.append(partial(tokenizing.encode_partition, name, key, workspace, tokenizer, validation_cutoff))
    executor.run_tasks("encoding", tasks)
    records = [EncodeRecord.read(workspace.get_record_path("shards", name)) for name in select_records]
    shards = [shard for record in records for shard in record.shards]
    return sorted(shards, key=lambda shard: (shard.source, shard.lang))


def _build_manifest(
    job: CorpusJob, statistics: CorpusStatistics, tokenizer: TokenizerInfo, shards: list[Shard]
) -> Manifest:
    by_source, by_language = statistics.compute_totals()
    input_files = []
    for partition in job.partitions:
        file_records = statistics.filter_records[partition.name].files
        for name, file in partition.files.items():
            fields = file_records[name].model_dump() | {"path": str(file), "source": partition.source}
            input_files.append(InputFile(**fields))
    return Manifest(
        fingerprint=store.compute_corpus_fingerprint(tokenizer, shards),
        made_from=job.compute_input_fingerprint(statistics.filter_records),
        tokens=sum(shard.tokens for shard in shards),
        documents=sum(by_source.values(), DocumentCounts()),
        by_source=by_source,
        by_language=by_language,
        licences={name: source.licence for name, source in get_sources(job.recipe).items()},
        domains=statistics.count_domains(),
        excluded_domains=len(job.partitions[0].excluded_domains.domains),
        decontaminated_against={str(file): fingerprint for file, fingerprint in job.benchmark_fingerprints.items()},
        decontaminated_tasks=job.decontaminated_tasks,
        tokenizer=tokenizer,
        tokens_per_word=compute_tokens_per_word(shards),
        dtype=store.get_token_dtype(tokenizer.vocab_size),
        inputs=input_files,
        shards=shards,
    )
