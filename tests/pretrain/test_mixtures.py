"""Data mixtures and phases, and validation by source and language."""

import json

import numpy as np
import pytest

from norglm.pretrain.dataloader import TrainingBatchLoader
from tests.corpus.support import PARAGRAPHS, write_jsonl
from tests.pretrain.support import read_metric_column
from tests.support import build_small_overrides


@pytest.fixture
def run_subcommand(run_cli, two_source_corpus, tmp_path):
    def run_with_overrides(subcommand, *overrides, expected_status=0):
        arguments = build_small_overrides(two_source_corpus, tmp_path, *overrides)
        return run_cli(subcommand, "norgpt-tiny", *arguments, expected_status=expected_status)

    return run_with_overrides


def read_tokens(corpus_directory, split, source):
    return np.fromfile(corpus_directory / "shards" / split / source / "nb" / f"{source}.tokens", "<u2")


def test_phases_select_the_data_and_the_epochs_are_reported_in_advance(run_subcommand, two_source_corpus, monkeypatch):
    news_tokens = read_tokens(two_source_corpus, "train", "news")
    web_tokens = read_tokens(two_source_corpus, "train", "web")
    is_news = []
    load_batch = TrainingBatchLoader.load_batch

    def load_and_classify(loader, step):
        batch = load_batch(loader, step)
        is_news.extend(sequence.numpy().astype("<u2").tobytes() in news_tokens.tobytes() for sequence in batch)
        return batch

    monkeypatch.setattr(TrainingBatchLoader, "load_batch", load_and_classify)
    overrides = ["weights.sources.news=0", "phases.last.from_tokens=256", "phases.last.sources.web=0"]
    epochs = json.loads(run_subcommand("plan", *overrides, "--json").out)["epochs"]
    assert epochs == {"news": 8 * 16 / len(news_tokens), "web": 16 * 16 / len(web_tokens)}
    assert f"Epochs: news {epochs['news']:.3g}, web {epochs['web']:.3g}" in run_subcommand("pretrain", *overrides).err
    assert is_news == [False] * 16 + [True] * 8


def test_a_phase_can_be_added_only_after_the_completed_steps(run_subcommand):
    run_subcommand("pretrain")
    assert "weights.sources.web was None" in run_subcommand("pretrain", "weights.sources.web=2", expected_status=2).err
    overrides = ["train.steps=8", "phases.last.sources.web=0"]
    output = run_subcommand("pretrain", *overrides, "phases.last.from_step=6", expected_status=2)
    assert "phases differ up to step 6" in output.err
    run_subcommand("pretrain", *overrides, "phases.last.from_step=7")


def test_the_validation_loss_weights_each_source_by_its_size(run_subcommand, two_source_corpus, tmp_path):
    result = json.loads(run_subcommand("pretrain", "--json").out)
    sizes = {source: len(read_tokens(two_source_corpus, "validation", source)) - 1 for source in ("news", "web")}
    losses = [read_metric_column(tmp_path, f"val_loss/{source}")[-1] for source in sizes]
    assert losses[0] != losses[1]
    assert result["val_loss"] == pytest.approx(np.average(losses, weights=list(sizes.values())))
    assert list(result["val_bpb_by_source"]) == ["news", "web"]
    assert result["val_bpb_by_language"] == {}


def test_validation_does_not_depend_on_the_mixture_and_is_reported_by_language(run_cli, tmp_path):
    records = [{"text": f"{index}. {PARAGRAPHS[language]}"} for language in ("nb", "nn") for index in range(20)]
    write_jsonl(tmp_path / "mixed.jsonl", records)
    corpus_overrides = ["tokenizer.vocab_size=300", "validation_share=0.3", "workers=1", "dedup=none"]
    run_cli("prepare", "corpus", f"input={tmp_path}/mixed.jsonl", f"out={tmp_path}/data", *corpus_overrides)
    results = []
    for weight in (0, 1):
        # At this learning rate both runs keep the initial weights, so only the validation data could differ.
        overrides = [f"weights.languages.nn={weight}", "train.steps=1", "optimizer.lr=1e-12"]
        arguments = build_small_overrides(tmp_path / "data", tmp_path / f"run-{weight}", *overrides)
        results.append(json.loads(run_cli("pretrain", "norgpt-tiny", *arguments, "--json").out))
    assert results[0]["val_bpb"] == pytest.approx(results[1]["val_bpb"], rel=1e-6)
    bpb_by_language = results[0]["val_bpb_by_language"]
    assert bpb_by_language == pytest.approx(results[1]["val_bpb_by_language"], rel=1e-6)
    assert list(bpb_by_language) == ["nb", "nn"]
    assert bpb_by_language["nb"] != bpb_by_language["nn"]
