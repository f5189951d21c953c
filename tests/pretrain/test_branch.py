"""Branches, skipped steps and loss spikes."""

import errno
import json
import os
import shutil
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard

from norglm import api
from norglm.config.loader import load_config
from norglm.energy.estimate import NORWAY_GRID
from norglm.errors import UserError
from norglm.pretrain import config
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.preflight import open_corpus
from norglm.registry import pin_inputs
from norglm.run.metrics_log import read_metrics
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory
from tests.corpus.support import make_articles, write_jsonl
from tests.pretrain.support import load_exported_weights, read_data_rows, read_metric_column, wrap_train_step
from tests.support import build_small_overrides, find_free_port, load_small_recipe, read_directory_files, run_command

PARENT_OVERRIDES = [
    "train.steps=12",
    "optimizer.name=muon",
    "schedule.decay_share=0.25",
    "checkpoint.milestone_every=4",
    "validation.every=4",
    "shuffle=documents",
    "weights.sources.news=3",
    "phases.second.from_step=3",
    "phases.second.sources.web=0.3",
]


@pytest.fixture(scope="module")
def parent(two_source_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    api.pretrain("norgpt-tiny", *build_small_overrides(two_source_corpus, directory, *PARENT_OVERRIDES))
    return directory


def build_branch_arguments(parent, step, output_directory, *overrides):
    return [
        parent / "recipe.yaml",
        f"branch.run={parent}",
        f"branch.step={step}",
        f"out={output_directory}",
        *overrides,
    ]


def load_branch_recipe(*arguments):
    recipe_path, *overrides = build_branch_arguments(*arguments)
    return load_config(PretrainRecipe, recipe_path, overrides)


def read_trained_tokens(model_directory):
    """Return the card's tokens trained on, by source. A source must have one row."""
    rows = read_data_rows(model_directory / "README.md")
    assert len({row[1] for row in rows}) == len(rows)
    return {row[1]: int(row[5].replace(",", "")) for row in rows}


def count_batch_tokens(run_directory, steps):
    return Counter(item.source for step in steps for item in api.inspect(run_directory, step=step).sequences * 16)


def read_card_kwh(model_directory):
    grams = ModelCard.load(model_directory / "README.md").data.co2_eq_emissions["emissions"]
    return grams / 1000 / NORWAY_GRID.compute_kg_co2e(1)


def assert_continues_run(branch, expected_run, step):
    for key in ("step", "tokens", "lr", "loss", "grad_norm", "val_loss"):
        assert read_metric_column(branch, key) == read_metric_column(expected_run, key)[step:], key
    torch.testing.assert_close(load_exported_weights(branch), load_exported_weights(expected_run), rtol=0, atol=0)


def test_a_branch_and_its_branch_reproduce_the_parent_and_count_its_energy_once(parent, tmp_path):
    parent_files = read_directory_files(parent)
    first = tmp_path / "first"
    second = tmp_path / "second"
    first_result = api.pretrain(*build_branch_arguments(parent, 4, first))
    second_result = api.pretrain(*build_branch_arguments(first, 8, second))
    assert_continues_run(first, parent, 4)
    assert_continues_run(second, parent, 8)
    assert read_directory_files(parent) == parent_files

    report = api.energy(first, second, lineage=True)
    energy_by_run = {run.run: run for run in report.runs}
    assert list(energy_by_run) == ["data", parent.name, "first", "second"]
    shared_kwh = energy_by_run["data"].kwh + read_metric_column(parent, "kwh")[3]
    assert report.kwh == pytest.approx(shared_kwh + first_result.kwh + second_result.kwh)
    expected_kwh = shared_kwh + read_metric_column(first, "kwh")[3] + second_result.kwh
    assert api.energy(second, lineage=True).kwh == pytest.approx(expected_kwh)
    assert read_card_kwh(second / "model") == pytest.approx(expected_kwh, rel=1e-4)
    assert api.energy(parent, second, lineage=True).runs[1].kwh == pytest.approx(api.energy(parent).kwh)
    assert read_trained_tokens(second / "model") == count_batch_tokens(parent, range(1, 13))
    assert energy_by_run["second"].tokens_per_s * 3600 * energy_by_run["second"].hours == pytest.approx(4 * 64)
    rates = read_metric_column(second, "tokens_per_s")
    assert min(rates) <= second_result.tokens_per_s <= max(rates)
    assert str(tmp_path) not in (second / "model/README.md").read_text()
    assert api.inspect(second, step=2).sequences == api.inspect(parent, step=2).sequences


def test_an_export_and_its_descendants_count_only_the_exported_steps(parent, tmp_path):
    run_directory = shutil.copytree(parent, tmp_path / "parent")
    export_directory = api.export(run_directory, steps=[4])
    assert read_trained_tokens(export_directory) == count_batch_tokens(parent, range(1, 5))
    api.pretrain(parent / "recipe.yaml", "train.steps=3", model=export_directory, out=tmp_path / "continued")
    expected_kwh = read_metric_column(parent, "kwh")[3]
    assert api.energy(tmp_path / "continued", lineage=True).runs[1].kwh == pytest.approx(expected_kwh)

    pue = api.energy(parent).runs[0].pue
    api.pretrain(parent / "recipe.yaml", f"energy.pue={2 * pue}", out=run_directory)
    assert api.energy(tmp_path / "continued", lineage=True).runs[1].kwh == pytest.approx(2 * expected_kwh)


def test_only_related_runs_are_averaged(parent, two_source_corpus, tmp_path):
    runs = [tmp_path / "first", tmp_path / "second"]
    api.pretrain(*build_branch_arguments(parent, 8, runs[0], "train.steps=9", "seed=1"))
    api.pretrain(*build_branch_arguments(runs[0], 9, runs[1], "train.steps=10"))
    api.export([parent, *runs], tmp_path / "mean/model")
    weights = list(map(load_exported_weights, [parent, *runs]))
    expected = {name: sum(run_weights[name] for run_weights in weights) / 3 for name in weights[0]}
    torch.testing.assert_close(load_exported_weights(tmp_path / "mean"), expected)
    assert "first at step 9; second at step 10" in (tmp_path / "mean/model/README.md").read_text()
    assert sum(read_trained_tokens(tmp_path / "mean/model").values()) == (12 + 1 + 1) * 64
    assert api.export(runs, tmp_path / "mean.gguf").stat().st_size > 0

    api.pretrain("norgpt-tiny", *build_small_overrides(two_source_corpus, tmp_path / "unrelated", "train.steps=1"))
    for other, message in [(tmp_path / "unrelated", "not branches of one pretraining run"), (runs[0], "named twice")]:
        with pytest.raises(UserError, match=message):
            api.export([runs[0], other], tmp_path / "rejected")


def test_a_branch_of_a_continued_run_keeps_its_sample_order_unless_reseeded(parent, two_source_corpus, tmp_path):
    base_model = shutil.copytree(parent / "model", tmp_path / "base")
    continued = tmp_path / "continued"
    overrides = build_small_overrides(two_source_corpus, continued, "train.steps=2", "checkpoint.every=1")
    api.pretrain("norgpt-tiny", *overrides, model=base_model)
    shutil.rmtree(base_model)
    api.pretrain(*build_branch_arguments(continued, 1, tmp_path / "same"))
    api.pretrain(*build_branch_arguments(continued, 1, tmp_path / "reseeded", "seed=1"))
    assert_continues_run(tmp_path / "same", continued, 1)
    batches = [api.inspect(tmp_path / name, step=2).sequences for name in ("continued", "same", "reseeded")]
    assert batches[0] == batches[1] != batches[2]


def test_a_cooldown_outlives_its_parent_and_equals_a_shorter_run(parent, two_source_corpus, tmp_path):
    overrides = ["train.steps=7", "schedule.decay_steps=3"]
    copied_parent = shutil.copytree(parent, tmp_path / "parent")
    recipe = load_branch_recipe(copied_parent, 4, tmp_path / "cooldown", *overrides)
    with mock.patch.object(os, "link", side_effect=OSError(errno.EXDEV, "Invalid cross-device link")):
        pin_inputs(recipe)  # As `norglm submit` does.
    shutil.rmtree(copied_parent)
    branch_overrides = [f"branch.run={copied_parent}", "branch.step=4", *overrides]
    api.pretrain(parent / "recipe.yaml", *branch_overrides, out=tmp_path / "cooldown")
    api.pretrain(parent / "recipe.yaml", *overrides, out=tmp_path / "short")
    assert_continues_run(tmp_path / "cooldown", tmp_path / "short", 4)
    assert read_trained_tokens(tmp_path / "cooldown/model") == count_batch_tokens(parent, range(1, 8))
    assert "The ancestor parent is not counted" in (tmp_path / "cooldown/model/README.md").read_text()
    assert read_metric_column(tmp_path / "cooldown", "lr") == pytest.approx([0.01, 0.02 / 3, 0.01 / 3])
    assert (
        api.pretrain(parent / "recipe.yaml", *branch_overrides, "train.steps=8", out=tmp_path / "cooldown").steps == 8
    )


@pytest.mark.parametrize("has_new_corpus", [False, True])
def test_each_source_continues_from_the_parents_position(parent, two_source_corpus, tmp_path, has_new_corpus):
    overrides = ["phases.second=null", "weights.sources.web=0"]
    if has_new_corpus:
        write_jsonl(tmp_path / "web.jsonl", make_articles(100, 120))
        inputs = f"input=[{two_source_corpus.parent}/news.jsonl, {tmp_path}/web.jsonl]"
        tokenizer = {"path": two_source_corpus / "tokenizer"}
        api.prepare("corpus", inputs, tokenizer=tokenizer, validation_share=0.2, workers=1, out=tmp_path / "corpus")
        overrides.append(f"data={tmp_path}/corpus")

    def read_sequences(name, source, steps, *overrides):
        batches = [api.inspect(source, *overrides, step=step) for step in steps]
        return [sequence.token_ids for batch in batches for sequence in batch.sequences if sequence.source == name]

    recipe_path, *branch_overrides = build_branch_arguments(parent, 4, tmp_path / "branch", *overrides)
    branch_sequences = read_sequences("news", recipe_path, [5], *branch_overrides)
    assert len(branch_sequences) == 4
    assert branch_sequences == read_sequences("news", parent, range(5, 13))[:4]

    api.pretrain(recipe_path, *branch_overrides, "train.steps=5")
    expected_tokens = count_batch_tokens(parent, range(1, 5)) + Counter(news=64)
    assert read_trained_tokens(tmp_path / "branch/model") == expected_tokens

    overrides = [f"data={two_source_corpus}", "weights.sources.web=1", "weights.sources.news=0", "train.steps=6"]
    recipe_path, *branch_overrides = build_branch_arguments(tmp_path / "branch", 5, tmp_path / "second", *overrides)
    web_sequences = read_sequences("web", recipe_path, [6], *branch_overrides)
    assert web_sequences == read_sequences("web", parent, range(5, 13))[:4]


def test_auto_values_are_the_parents_and_are_read_once(parent, tmp_path):
    overrides = ["architecture.context=16", "train.steps=100000", f"out={tmp_path}"]
    derived = load_config(PretrainRecipe, "norqwen-tiny", overrides)
    assert (derived.train.batch_size, derived.optimizer.lr, derived.optimizer.weight_decay) != (4, 0.01, 0.1)
    with mock.patch.object(config, "read_config_tree", wraps=config.read_config_tree) as read_config_tree:
        recipe = load_config(PretrainRecipe, "norqwen-tiny", [*overrides, f"branch.run={parent}", "branch.step=4"])
    assert (recipe.train.batch_size, recipe.optimizer.lr, recipe.optimizer.weight_decay) == (4, 0.01, 0.1)
    assert read_config_tree.call_count == 1
    with pytest.raises(UserError, match=r"branch\.run should be a pretraining run"):
        load_config(PretrainRecipe, "norqwen-tiny", [*overrides, f"branch.run={tmp_path}/typo", "branch.step=4"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("branch.step=5", "no checkpoint of step 5. It has 4, 8, 12"),
        ("branch.step=null", "set both run and step"),
        ("branch.run={corpus}", "is not a pretraining run"),
        ("train.steps=4", "should exceed branch.step 4, but is 4 steps"),
        ("train.batch_size=8", "train.batch_size was 4 and is now 8"),
        ("architecture.width=60", "architecture.width was 30 and is now 60"),
        ("optimizer.name=adamw", "optimizer.name was muon and is now adamw"),
        ("train.skip_steps=4-6", r"train.skip_steps was \[\] and is now \[4\]"),
        ("weights.sources.news=4", "new weights would have no effect, since the parent's phases.second is active"),
        ("data={corpus}", "has another tokenizer"),
        ("out={parent}", "out and branch.run are both"),
    ],
)
def test_an_invalid_branch_is_rejected(parent, corpus, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        open_corpus(load_branch_recipe(parent, 4, tmp_path, override.format(corpus=corpus, parent=parent)))


def test_skipped_steps_change_no_weights_and_no_other_batch(parent, tmp_path, run_cli):
    arguments = build_branch_arguments(parent, 4, tmp_path, "train.skip_steps=[5-8, 12]")
    result = api.pretrain(*arguments)
    records = list(read_metrics(tmp_path))
    assert [record["step"] for record in records if record.get("skipped")] == [5, 6, 7, 8, 12]
    assert [record["step"] for record in records if "loss" in record] == [9, 10, 11]
    assert (result.steps, result.skipped_steps, result.tokens) == (12, 5, 7 * 64)
    assert read_trained_tokens(tmp_path / "model") == count_batch_tokens(parent, [1, 2, 3, 4, 9, 10, 11])
    weights = [
        CheckpointReader(get_checkpoint_directory(directory, step)).read_weight("transformer.wte.weight")
        for directory, step in [(parent, 4), (tmp_path, 8)]
    ]
    assert torch.equal(*weights)
    assert read_metric_column(tmp_path, "lr")[4:7] == read_metric_column(parent, "lr")[8:11]
    assert api.inspect(tmp_path, step=9).sequences == api.inspect(parent, step=9).sequences
    assert "skipped by train.skip_steps" in run_cli("inspect", tmp_path, "--step", 6).out
    with pytest.raises(UserError, match=r"was \[5-8, 12\] and is now \[5-8\] up to step 12"):
        api.pretrain(*arguments, "train.skip_steps=[5-8, 14]", "train.steps=15")


@pytest.mark.parametrize(
    ("value", "expected"),
    [("7", ["7"]), ("[9, 3-5, 4-8, 20]", ["3-9", "20"]), ("3-4, 10", ["3-4", "10"]), ("null", [])],
)
def test_skipped_ranges_are_normalized(value, expected):
    assert load_small_recipe("data", "out", f"train.skip_steps={value}").train.skip_steps == expected


@pytest.mark.parametrize("value", ["0", "5-3", "3..5", "[-1]", "1.5"])
def test_an_invalid_skipped_range_is_rejected(value):
    with pytest.raises(UserError, match=r"train\.skip_steps should list steps from 1"):
        load_small_recipe("data", "out", f"train.skip_steps={value}")


def test_a_loss_spike_is_logged_using_the_parents_losses(parent, tmp_path, run_cli):
    with wrap_train_step(lambda train_step, trainer, step: train_step(trainer, step) + 5 * (step == 14)):
        output = run_cli("pretrain", *build_branch_arguments(parent, 12, tmp_path, "train.steps=15", "log_every=5"))
    assert read_metric_column(tmp_path, "loss_spike") == [None, True, None]
    assert '"loss_spike": true' in (tmp_path / "metrics.jsonl").read_text()
    assert f"norglm inspect {tmp_path} --step 14" in output.err
    assert "The learning rate jumps from 0.00333 to 0.008" in output.err
    assert json.loads(run_cli("inspect", tmp_path, "--step", 14, "--json").out)["loss_spike"]


@pytest.mark.slow
def test_a_sweep_of_branches_with_skipped_steps_runs_on_two_ranks(parent, tmp_path):
    arguments = build_branch_arguments(parent, 4, tmp_path, "train.skip_steps=10", "log_every=3")
    launcher = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    command = [sys.executable, "-m", *launcher, find_free_port(), "-m", "norglm", "sweep", *arguments]
    process = run_command([*command, "--grid", "optimizer.lr=1e30,0.01", "--json"])
    assert [entry["runs"][0]["state"] for entry in json.loads(process.stdout)["ranking"]] == ["finished", "diverged"]
    losses = read_metric_column(tmp_path / "optimizer.lr-0.01", "loss")
    assert losses[:5] == pytest.approx(read_metric_column(parent, "loss")[4:9], abs=1e-4)
    assert [loss is None for loss in losses[5:]] == [True, False, False]
