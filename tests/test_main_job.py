"""Pretraining at realistic sizes, through the commands that users type."""

import json
import re

import pyarrow.parquet as pq
import pytest

from norglm.run.metrics_log import read_metrics
from tests import support
from tests.support import build_command, run_command


@pytest.mark.parametrize(
    ("shard_pattern", "steps", "max_loss"),
    [
        pytest.param("train-00", 100, 7.5, marks=pytest.mark.slow),
        pytest.param("*", 500, 6, marks=pytest.mark.full),
    ],
)
def test_two_ranks_learn_norwegian_from_real_reviews(tmp_path, reviews, shard_pattern, steps, max_loss):
    data = tmp_path / "data"
    run_directory = tmp_path / "run"
    input_pattern = reviews.replace("*", shard_pattern)
    run_command(
        build_command("prepare", "corpus", f"input={input_pattern}", f"out={data}", "tokenizer.vocab_size=8192")
    )
    arguments = [
        support.ROOT / "recipes" / "norqwen-tiny.yaml",
        "architecture.context=128",
        "train.batch_size=16",
        f"train.steps={steps}",
    ]
    arguments += [f"data={data}", f"out={run_directory}"]
    run_command(support.build_deepspeed_command(2, "launch/pretrain.py", *arguments))
    losses = [record["val_loss"] for record in read_metrics(run_directory) if "val_loss" in record]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < max_loss

    generation = run_command(build_command("generate", run_directory / "model", "--prompt", "Filmen er")).stdout
    generated_words = re.findall(r"\w+", generation)
    documents = pq.read_table(data / "documents")["text"].to_pylist()
    corpus_words = {word for text in documents for word in re.findall(r"\w+", text)}
    assert sum(word in corpus_words for word in generated_words) >= 0.8 * len(generated_words) > 10
    energy_report = json.loads(run_command(build_command("energy", run_directory, "--json")).stdout)
    (energy_record,) = energy_report["runs"][0]["ledger"]
    assert energy_record["kwh"] > 0


@pytest.mark.full
def test_norgpt_369m_trains_on_a_cpu(tmp_path):
    data = support.write_random_corpus(tmp_path / "data", 64_000, 10_000)
    overrides = [f"data={data}", f"out={tmp_path}/run", "train.steps=2", "train.batch_size=1", "validation.batches=1"]
    result = json.loads(run_command(build_command("pretrain", "norgpt-369m", *overrides, "--json")).stdout)
    assert result["parameters"] == 369_944_576
    assert result["val_loss"] < next(read_metrics(tmp_path / "run"))["loss"] - 0.1
