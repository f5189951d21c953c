"""Stopping and resuming a fine-tuning run, rejecting invalid input, and using the exported model."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from norglm.config.loader import list_bundled_recipes, load_config, read_stage
from norglm.config.serialization import dump_recipe
from norglm.distributed.context import DistributedContext
from norglm.errors import UserError
from norglm.finetune import validation
from norglm.finetune.collator import MicroBatch
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.memory import MicroBatchPlan, plan_micro_batches
from norglm.finetune.stage import run_finetuning
from norglm.hardware import get_device_by_name
from norglm.io import files
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.stage import run_pretraining
from norglm.training.trainer import Trainer
from tests import support as commands
from tests.finetune import support
from tests.finetune.support import NEWS_ITEMS, load_finetune_recipe, load_trained_weights, run_arguments
from tests.pretrain.support import read_metric_column

DROPOUT_OVERRIDES = ["lora.dropout=0.2", "train.steps=7", "train.micro_batch=3", "checkpoint.every=2"]


def assert_same_run(expected_directory, actual_directory):
    for key in ("step", "tokens", "loss", "lr"):
        assert read_metric_column(actual_directory, key) == read_metric_column(expected_directory, key)
    expected_weights = load_trained_weights(expected_directory)
    torch.testing.assert_close(load_trained_weights(actual_directory), expected_weights, rtol=0, atol=0)
    expected = support.read_result(expected_directory)
    actual = support.read_result(actual_directory)
    assert actual["val_loss_before"] == expected["val_loss_before"] != expected["val_loss"] == actual["val_loss"]


def test_resuming_with_dropout_equals_an_uninterrupted_run(build_summarization_arguments, tmp_path, run_cli):
    run_arguments(build_summarization_arguments(*DROPOUT_OVERRIDES, run_name="uninterrupted"))
    arguments = build_summarization_arguments(*DROPOUT_OVERRIDES, "activation_checkpointing=true")
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    for step in (1, 2):
        (run_directory / "STOP").touch()
        assert f"Saved step {step} and stopped" in run_cli("finetune", *arguments, expected_status=3).err
    next(run_directory.glob("checkpoints/step-00000002/*.safetensors")).write_bytes(b"")  # Corrupts the checkpoint.
    assert "step-00000001" in run_cli("finetune", *arguments, "stop.after_hours=1e-9", expected_status=75).err
    assert "validation loss" in run_cli("finetune", *arguments).out
    assert_same_run(tmp_path / "uninterrupted", run_directory)
    assert len(list(run_directory.glob("energy/attempt-*"))) == 4
    assert "is finished" in run_cli("finetune", *arguments).err

    shutil.rmtree(run_directory / "model")  # As after a kill between the last save and the export.
    run_cli("finetune", *arguments)
    assert_same_run(tmp_path / "uninterrupted", run_directory)


def test_a_run_survives_sigkill_and_saves_on_sigusr1(build_summarization_arguments, tmp_path, run_cli, monkeypatch):
    arguments = build_summarization_arguments(*DROPOUT_OVERRIDES, "train.steps=50", "checkpoint.every=5")
    with subprocess.Popen(commands.build_command("finetune", *arguments)) as process:
        commands.wait_until(lambda: len(read_metric_column(tmp_path / "run", "step")) > 7)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    train_step = Trainer.train_step

    def signal_and_train(trainer, step):
        signal.raise_signal(signal.SIGUSR1)
        return train_step(trainer, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", signal_and_train)
        assert "SIGUSR1" in run_cli("finetune", *arguments, expected_status=75).err
    run_arguments(arguments)
    run_arguments([*arguments, f"out={tmp_path}/uninterrupted"])
    expected_losses = read_metric_column(tmp_path / "uninterrupted", "loss")
    assert read_metric_column(tmp_path / "run", "loss") == pytest.approx(expected_losses, rel=1e-3)


def test_a_changed_run_is_rejected_and_more_steps_resume(
    build_summarization_arguments, get_base_model, tmp_path, run_cli
):
    model = shutil.copytree(get_base_model("gpt2"), tmp_path / "base")
    arguments = build_summarization_arguments(f"model={model}")
    run_cli("finetune", *arguments)
    original_files = commands.read_directory_files(tmp_path / "run")
    for override, message in {
        "lora.rank=8": "lora.rank was 4 and is now 8",
        "task.released_prompt=true": "another task",
        "task.max_tokens=100": "another task",
        "train.steps=2": "it is at step 4",
    }.items():
        assert message in run_cli("finetune", *arguments, override, expected_status=2).err
    assert commands.read_directory_files(tmp_path / "run") == original_files
    run_cli("finetune", *arguments, "train.epochs=2", "wandb.mode=offline")
    assert read_metric_column(tmp_path / "run", "step") == list(range(1, 10))
    assert list((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))
    support.save_model(model, "gpt2", torch.bfloat16)
    assert (
        "is not the model that it started from"
        in run_cli("finetune", *arguments, "train.steps=20", expected_status=2).err
    )


def test_a_non_finite_step_is_skipped_and_counted(build_summarization_arguments, monkeypatch):
    compute_loss = MicroBatch.compute_loss
    training_calls = itertools.count(1)

    def compute_nan_in_second_step(micro_batch, model):
        loss, logits = compute_loss(micro_batch, model)
        if torch.is_grad_enabled() and next(training_calls) == 2:
            loss = loss * torch.nan
        return loss, logits

    monkeypatch.setattr(MicroBatch, "compute_loss", compute_nan_in_second_step)
    result = run_finetuning(load_finetune_recipe(build_summarization_arguments()))
    assert result.skipped_steps == 1 and result.val_loss < 20


def test_a_local_run_sends_no_hub_requests(build_summarization_arguments):
    assert commands.record_hub_requests("finetune", *build_summarization_arguments("method=qlora")) == []


def test_the_environment_is_restored(build_summarization_arguments):
    environment = dict(os.environ)
    run_arguments(build_summarization_arguments())
    assert not [name for name in os.environ.keys() - environment.keys() if re.match("ACCELERATE|MASTER|WORLD", name)]


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_overfitted_answers_end_with_eos_and_generate_uses_the_saved_prompt(
    get_base_model, tmp_path, run_cli, model_type
):
    """The padding id equals the EOS id here."""
    answers = ["NA", "null", "Ja, to ganger", "12", "Blåbær fra Bodø"]
    rows = [
        {"Article": item["text"][:40], "summary": answer} for item, answer in zip(NEWS_ITEMS, answers, strict=False)
    ]
    data = support.write_rows(tmp_path / "five.jsonl", rows)
    overrides = ["method=full", "train.steps=150", "train.batch_size=5", "optimizer.clip=1"]
    overrides += [f"validation.data={shutil.copy(data, tmp_path / 'again.jsonl')}"]
    arguments = support.build_small_arguments("lora-summarization", get_base_model(model_type), data, tmp_path / "run")
    output = run_cli("finetune", *arguments, *overrides)
    assert "5 of the validation examples are also trained on" in output.err
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    for row in rows:
        assert run_cli("generate", tmp_path / "run", "--prompt", row["Article"]).out == row["summary"] + "\n"
        prompt = tokenizer(f"Artikkel:\n{row['Article'].strip()}\n\nSammendrag:", return_tensors="pt")
        generated_ids = model.generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(generated_ids).strip() == row["summary"] + "</s>"
    assert run_cli("generate", tmp_path / "run", "--prompt", "Hei", "--raw").out.startswith("Hei")
    assert "was truncated" in run_cli("generate", tmp_path / "run", "--field", "article=" + "ord " * 500).err


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_generate_classifies_like_a_transformers_pipeline(
    build_classification_arguments, tmp_path, run_cli, model_type
):
    assert "the majority class gets" in run_cli("finetune", *build_classification_arguments(model_type=model_type)).out
    assert (
        "--field claim=TEXT" in run_cli("generate", tmp_path / "run", "--prompt", "Det regner.", expected_status=2).err
    )
    output = run_cli("generate", tmp_path / "run", "--prompt", "Det regner.", "--field", "claim=Det er vått.").out
    text = (
        {"text": "Det regner.", "text_pair": "Det er vått."}
        if model_type == "bert"
        else "Det regner. [SEP] Det er vått."
    )
    expected = pipeline("text-classification", tmp_path / "run/model", top_k=None)([text])[0]
    assert output == "".join(f"{prediction['label']}\t{prediction['score']:.3f}\n" for prediction in expected)


def test_a_pretraining_run_is_fine_tuned_and_named_as_the_parent(corpus, tmp_path, run_cli):
    run_pretraining(commands.load_small_recipe(corpus, tmp_path / "first", "architecture.context=128"))
    arguments = support.build_small_arguments(
        "lora-summarization", tmp_path / "first", support.write_summarization_data(tmp_path), tmp_path / "run"
    )
    result = json.loads(run_cli("finetune", *arguments, "--json").out)
    assert result["examples"]["cut"] > 0
    assert json.loads((tmp_path / "run/run.json").read_text())["parents"]["model"]["path"] == str(tmp_path / "first")
    support.check_exported_models(load_finetune_recipe(arguments))
    assert json.loads(run_cli("energy", tmp_path / "run", "--json").out)["kwh"] == result["kwh"] > 0


@pytest.mark.parametrize(
    ("model_type", "override", "message"),
    [
        ("bert", "seed=0", "a task with answers needs a causal model"),
        ("gpt2", "lora.targets=q_proj", "q_proj is not attention, all or any of: attn.c_attn"),
        ("llama", "lora.targets=lm_head", "lm_head is not attention"),
        ("gpt2", "task.max_tokens=161", "maximum sequence length is 160 tokens"),
        ("gpt2", "task.max_tokens=12", "no row of"),
        ("gpt2", "task.columns.article=tekst", "has no column tekst. It has: article, summary"),
        ("gpt2", "task.group=kilde", "has no column kilde"),
        ("gpt2", "model=nobody/nothing", "download from the hub failed"),
        ("gpt2", "data=missing.csv", "matches no file"),
        ("gpt2", "model=/nowhere/model", "has no config.json"),
        ("gpt2", "zero.stage=3 method=qlora", "cannot shard 4-bit weights"),
    ],
)
def test_invalid_input_is_rejected_before_the_run_directory_is_created(
    build_summarization_arguments, tmp_path, run_cli, model_type, override, message
):
    arguments = build_summarization_arguments(*override.split(), model_type=model_type)
    assert message in run_cli("finetune", *arguments, expected_status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("targets", "layer_count"), [("attention", 2), ("all", 7), ("[o_proj, mlp.up_proj]", 2)])
def test_targets_are_found_from_the_architecture(build_summarization_arguments, tmp_path, targets, layer_count):
    recipe = run_arguments(build_summarization_arguments(f"lora.targets={targets}", model_type="llama"))
    assert len(load_trained_weights(tmp_path / "run")) == 2 * 2 * layer_count
    support.check_exported_models(recipe)


def test_an_eos_token_outside_the_vocabulary_is_rejected(
    build_summarization_arguments, get_base_model, tmp_path, run_cli
):
    model = shutil.copytree(get_base_model("gpt2"), tmp_path / "base")
    AutoTokenizer.from_pretrained(model, eos_token="<slutt>").save_pretrained(model)
    assert (
        "maps <slutt> to the id 500"
        in run_cli("finetune", *build_summarization_arguments(f"model={model}"), expected_status=2).err
    )


def test_generation_settings_are_kept_without_foreign_eos_ids(build_summarization_arguments, get_base_model, tmp_path):
    """Id 300 is a word here, as GPT-2's 50256 is in a vocabulary of 64,000."""
    model = shutil.copytree(get_base_model("gpt2"), tmp_path / "base")
    (model / "generation_config.json").write_text('{"eos_token_id": [300, 2], "temperature": 0.3, "top_k": 3}')
    run_arguments(build_summarization_arguments(f"model={model}"))
    generation_config = json.loads((tmp_path / "run/model/generation_config.json").read_text())
    assert (generation_config["eos_token_id"], generation_config["temperature"], generation_config["top_k"]) == (
        [0, 2],
        0.3,
        3,
    )


def test_a_hub_model_keeps_its_commit_and_its_task(
    build_summarization_arguments, get_base_model, tmp_path, run_cli, monkeypatch
):
    def add_to_hub_cache(directory, commit):
        shutil.copytree(directory, tmp_path / "cache/models--lab--tiny/snapshots" / commit)
        files.write_text(tmp_path / "cache/models--lab--tiny/refs/main", commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    add_to_hub_cache(get_base_model("gpt2"), "a" * 40)
    run_cli("finetune", *build_summarization_arguments("model=lab/tiny", "stop.after_hours=1e-9"), expected_status=75)
    add_to_hub_cache(get_base_model("llama"), "b" * 40)
    run_cli("finetune", *build_summarization_arguments("model=lab/tiny"))
    support.check_against_reference_loop(load_finetune_recipe(build_summarization_arguments()))
    add_to_hub_cache(tmp_path / "run/model", "c" * 40)
    assert run_cli("generate", "lab/tiny", "--prompt", "Hei") == run_cli(
        "generate", tmp_path / "run", "--prompt", "Hei"
    )


def test_macro_f1_averages_over_the_classes_that_occur():
    confusion_matrix = torch.tensor([[3.0, 1, 0, 0], [2, 2, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    expected = {"val_accuracy": 100 * 5 / 9, "val_macro_f1": 100 * (6 / 10 + 4 / 7 + 0) / 3}
    assert validation.score_confusion_matrix(confusion_matrix, "val") == pytest.approx(expected)


def test_activation_checkpointing_is_enabled_only_when_memory_requires_it():
    def plan_for_model(recipe_name, gpu_count, *overrides):
        recipe = load_config(FinetuneRecipe, "lora-summarization", overrides)
        dimensions = load_config(PretrainRecipe, recipe_name).architecture.compute_dimensions(64_000)
        distributed = DistributedContext(0, gpu_count, 0, gpu_count)
        return plan_micro_batches(recipe, dimensions, 20_000_000, 2048, get_device_by_name("A100-40G"), distributed)

    merged_plan = MicroBatchPlan.merge_plans([MicroBatchPlan(8, 1, True), MicroBatchPlan(4, 2, False)])
    assert merged_plan == MicroBatchPlan(4, 2, True)
    assert plan_for_model("norgpt-369m", 1) == MicroBatchPlan(8, 1, False)
    assert plan_for_model("norgpt-3b", 1) == MicroBatchPlan(4, 2, False)
    assert plan_for_model("norgpt-3b", 1, "train.micro_batch=8").activation_checkpointing
    with pytest.raises(UserError, match=r"method=qlora, or zero\.stage=3"):
        plan_for_model("norgpt-23b", 4)
    assert plan_for_model("norgpt-23b", 4, "zero.stage=3").activation_checkpointing
    assert plan_for_model("norgpt-23b", 1, "method=qlora").activation_checkpointing


def test_every_bundled_recipe_loads_and_survives_a_dump(tmp_path):
    names = [name for name in list_bundled_recipes() if read_stage(name) == "finetune" and name != "lora"]
    assert len(names) == 10
    for name in names:
        recipe = load_config(FinetuneRecipe, name, [] if name.startswith("lora-") else ["data=mine.csv"])
        (tmp_path / "dumped.yaml").write_text(dump_recipe(recipe))
        assert load_config(FinetuneRecipe, tmp_path / "dumped.yaml") == recipe


@pytest.mark.slow
def test_a_submitted_job_fine_tunes(slurm_environment, build_summarization_arguments, tmp_path):
    (tmp_path / "site.yaml").write_text("time: '10:00'\ngpus_per_node: 0\ncores_per_process: 1\n")
    arguments = build_summarization_arguments()
    command = commands.build_command("submit", *arguments, "--site", tmp_path / "site.yaml")
    rejected_process = commands.run_command([*command, "task.columns.article=tekst"], 2, env=slurm_environment)
    assert "has no column tekst" in rejected_process.stderr
    commands.run_command(command, env=slurm_environment, cwd=tmp_path)

    def read_logs():
        return [path.read_text() for path in tmp_path.glob("run/slurm/*.log")]

    commands.wait_until((tmp_path / "run/result.json").exists, 300, read_logs)
    support.check_against_reference_loop(load_finetune_recipe(arguments))
