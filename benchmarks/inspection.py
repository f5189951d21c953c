"""Inputs for timing `norglm inspect`: a run of 25 billion tokens, on a corpus of hard links to a few files."""

import shutil
import uuid

import numpy as np
import pyarrow as pa

from norglm.config.loader import load_config
from norglm.corpus.parquet import open_parquet_writer
from norglm.io.schemas import Manifest
from norglm.pretrain.config import PretrainRecipe
from norglm.run import metrics_log
from norglm.run.directory import write_launch_record

_DOCUMENT_COUNT = 50_000_000
_DOCUMENT_TOKENS = 500
_ROW_GROUP_DOCUMENTS = 2000
_MAX_STORED_TOKENS = 5_000_000  # The rest of a larger shard is sparse.


def write_large_corpus(small_corpus, directory, file_count):
    """Write 50 million training documents with distinct ids in each file, and the tokenizer of `small_corpus`."""
    shutil.copytree(small_corpus / "tokenizer", directory / "tokenizer")
    manifest = Manifest.read(small_corpus / "manifest.json")
    generator = np.random.default_rng(0)
    train_count = _DOCUMENT_COUNT // file_count
    validation_count = train_count // 1000
    with (directory / "tokens").open("wb") as file:
        file.write(generator.integers(1, manifest.tokenizer.vocab_size, _MAX_STORED_TOKENS).astype(manifest.dtype))
        file.truncate(train_count * _DOCUMENT_TOKENS * np.dtype(manifest.dtype).itemsize)
    (_DOCUMENT_TOKENS * np.arange(train_count + 1, dtype="<u8")).tofile(directory / "offsets")
    row_count = train_count + validation_count
    columns = {"id": [str(uuid.uuid4()) for _ in range(row_count)], "lang": ["nb"] * row_count}
    table = pa.table(columns | {"draw": generator.random(row_count)})
    np.sort(np.argsort(table["draw"].to_numpy())[validation_count:]).astype("<u4").tofile(directory / "rows")
    with open_parquet_writer(directory / "parquet", table.schema) as writer:
        writer.write_table(table, _ROW_GROUP_DOCUMENTS)

    shard_directory = directory / "shards/train/web/nb"
    shard_directory.mkdir(parents=True)
    (directory / "documents/web").mkdir(parents=True)
    shards = []
    for name in map(str, range(file_count)):
        for suffix in ("tokens", "offsets", "rows"):
            (shard_directory / f"{name}.{suffix}").hardlink_to(directory / suffix)
        (directory / f"documents/web/{name}.parquet").hardlink_to(directory / "parquet")
        for split, count in (("train", train_count), ("validation", validation_count)):
            fields = {"name": name, "split": split, "documents": count, "tokens": count * _DOCUMENT_TOKENS}
            shards.append(manifest.shards[0].model_copy(update=fields | {"source": "web", "lang": "nb"}))
    manifest.model_copy(update={"shards": shards}).write(directory / "manifest.json")
    return directory


def write_long_run(corpus, directory, shuffle, template_record):
    """Write the recipe and the metrics log of a finished run of norqwen-400m, and return its last step."""
    recipe = load_config(PretrainRecipe, "norqwen-400m", data=corpus, out=directory, shuffle=shuffle)
    write_launch_record(recipe, {}, {"data": Manifest.read(corpus / "manifest.json").fingerprint})
    records = (template_record | {"step": step} for step in range(1, recipe.total_steps + 1))
    metrics_log.append_metrics(directory, records)
    return recipe.total_steps
