"""A pretraining run's outputs, its handling of non-finite steps, and its preflight errors."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm.errors import UserError
from norglm.models.optimizations import NextTokenLoss
from norglm.pretrain.stage import run_pretraining
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory
from tests.pretrain import reference
from tests.pretrain.support import call_after_step, get_model_with_loss, read_metric_column, wrap_train_step
from tests.support import (
    build_deepspeed_command,
    build_small_overrides,
    load_small_recipe,
    run_command,
    write_random_corpus,
)

LOAD_WITHOUT_NORGLM = """
import json, sys, torch
sys.modules["norglm"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
token_ids = json.loads(sys.argv[1])
for directory in sys.argv[2:]:
    model, info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    print(json.dumps({
        "problems": [name for names in info.values() for name in names],
        "is_tied": model.lm_head.weight is model.get_input_embeddings().weight,
        "token_ids": tokenizer(tokenizer.decode(token_ids)).input_ids,
        "logits": model(torch.tensor([token_ids[:16]])).logits[0].tolist(),
    }))
"""


def inject_nan_loss(monkeypatch, steps):
    """Make the loss NaN in `steps`, for a run with one micro-batch per step."""
    forward = NextTokenLoss.forward
    step = 0

    def compute_loss(model, sequences, **options):
        nonlocal step
        step += model.training
        return forward(model, sequences, **options) * (torch.nan if model.training and step in steps else 1)

    monkeypatch.setattr(NextTokenLoss, "forward", compute_loss)


def test_unmodified_transformers_reproduces_the_training_logits_and_token_ids(corpus, tmp_path):
    token_ids = reference.open_token_stream(load_small_recipe(corpus, tmp_path), "train").read(0, 500).tolist()
    expected_logits = {}

    @torch.no_grad()
    def record_logits(trainer):
        model = get_model_with_loss(trainer)
        hidden_states = model.body(torch.tensor([token_ids[:16]])).last_hidden_state[0]
        expected_logits[model.body.config.model_type] = hidden_states @ model.head.weight.T

    with call_after_step(6, record_logits):
        run_pretraining(load_small_recipe(corpus, tmp_path / "gpt2"))
        llama_overrides = ["architecture.family=llama", "architecture.tie_embeddings=false"]
        run_pretraining(load_small_recipe(corpus, tmp_path / "llama", *llama_overrides))
        qwen3_overrides = ["architecture.family=qwen3", "architecture.kv_heads=1", "architecture.tie_embeddings=false"]
        run_pretraining(load_small_recipe(corpus, tmp_path / "qwen3", *qwen3_overrides))
    directories = [tmp_path / family / "model" for family in expected_logits]
    output = run_command([sys.executable, "-c", LOAD_WITHOUT_NORGLM, json.dumps(token_ids), *directories]).stdout
    for family, actual in zip(("gpt2", "llama", "qwen3"), map(json.loads, output.splitlines()), strict=True):
        assert (actual["problems"], actual["is_tied"], actual["token_ids"]) == ([], family == "gpt2", token_ids)
        torch.testing.assert_close(torch.tensor(actual["logits"]), expected_logits[family])


def test_the_result_metrics_log_and_progress_output(run_cli, corpus, tmp_path):
    overrides = build_small_overrides(corpus, tmp_path, "log_every=4", "validation.every=5")
    output = run_cli("pretrain", "norgpt-tiny", *overrides, "--json")
    result = json.loads(output.out)
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert (result["steps"], result["tokens"], result["skipped_steps"]) == (6, 6 * 64, 0)
    assert read_metric_column(tmp_path, "tokens") == [64, 128, 192, 256, 320, 384]
    assert [loss is not None for loss in read_metric_column(tmp_path, "val_bpb")] == [False] * 4 + [True] * 2
    throughputs = read_metric_column(tmp_path, "tokens_per_s")
    assert min(throughputs) <= result["tokens_per_s"] <= max(throughputs)
    assert all(text in output.err for text in ("step 6/6", "loss", "tokens/s", "MFU", "kWh", "left"))
    assert "\x1b" not in output.err
    assert json.loads(run_cli("energy", tmp_path, "--json").out)["kwh"] == result["kwh"] > 0
    assert "6 W for a CPU core is assumed" in run_cli("energy", tmp_path).out
    assert "is finished" in run_cli("pretrain", tmp_path / "recipe.yaml").err


def test_bits_per_byte_is_the_cross_entropy_of_the_validation_text(corpus, tmp_path):
    recipe = load_small_recipe(corpus, tmp_path, "validation.batches=1000", "train.steps=1")
    result = run_pretraining(recipe)
    stream = reference.open_token_stream(recipe, "validation")
    token_ids = torch.from_numpy(stream.read(0, len(stream)))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    sequences = [token_ids[None, start : start + 17] for start in range(0, len(token_ids) - 1, 16)]
    nats = sum(reference.compute_reference_loss(model, ids).item() * (ids.numel() - 1) for ids in sequences)
    text = AutoTokenizer.from_pretrained(tmp_path / "model").decode(token_ids[1:], skip_special_tokens=True)
    assert result.val_bpb == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


@pytest.mark.parametrize("case", ["zero.stage=1 precision=bf16", "zero.offload=true precision=bf16", "zero.stage=3"])
def test_a_non_finite_step_is_skipped_and_counted(corpus, tmp_path, monkeypatch, case):
    inject_nan_loss(monkeypatch, {2})
    overrides = ["train.steps=3", "checkpoint.every=1", "checkpoint.keep=9", "optimizer.name=muon", *case.split()]
    result = run_pretraining(load_small_recipe(corpus, tmp_path, *overrides))
    assert result.skipped_steps == 1
    assert [loss is None for loss in read_metric_column(tmp_path, "loss")] == [False, True, False]
    first, second, third = (CheckpointReader(get_checkpoint_directory(tmp_path, step)).metadata for step in (1, 2, 3))
    assert (second.updates, second.slices) == (first.updates, first.slices)
    assert third.slices != second.slices


def test_consecutive_non_finite_steps_are_an_error(corpus, tmp_path, monkeypatch):
    inject_nan_loss(monkeypatch, {2, 3, 4})
    with pytest.raises(UserError, match="at step 4, the gradients of 3 steps in a row were not finite"):
        run_pretraining(load_small_recipe(corpus, tmp_path, "train.max_skipped=3"))
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "case", ["optimizer.name=muon", "precision=bf16 architecture.family=llama", "document_masking=true"]
)
def test_a_step_does_not_synchronize_with_the_device(corpus, tmp_path, case):
    """On a GPU each read of a tensor's value blocks the host. On a CPU the same operators can be counted."""
    reads = []

    class ReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if any(name in str(operator) for name in ("_local_scalar_dense", "nonzero", "equal")):
                reads.append(operator)
            return operator(*args, **kwargs or {})

    def record_reads(train_step, trainer, step):
        with ReadRecorder():
            loss = train_step(trainer, step)
            loss.item()  # One deliberate read per step shows that the recorder works.
        return loss

    with wrap_train_step(record_reads):
        run_pretraining(load_small_recipe(corpus, tmp_path, "train.steps=3", "train.micro_batch=2", *case.split()))
    assert len(reads) == 3


def test_missing_data_and_insufficient_memory_are_reported_together(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = run_cli("pretrain", "norgpt-23b", expected_status=2).err
    assert "norglm prepare corpus input=FILES out=data/corpus" in message
    assert "It would fit with" in message
    assert " x A100-80G" in message
    assert not list(tmp_path.iterdir())


def test_a_corrupt_or_too_small_corpus_is_rejected(corpus, tmp_path):
    recipe = load_small_recipe(shutil.copytree(corpus, tmp_path / "data"), tmp_path / "run")
    with pytest.raises(UserError, match="too few for one"):
        run_pretraining(load_small_recipe(write_random_corpus(tmp_path / "small", 300, 16), tmp_path / "run"))
    np.zeros(5).tofile(next((tmp_path / "data" / "shards" / "train").rglob("*.tokens")))
    with pytest.raises(UserError, match="missing or has the wrong size"):
        run_pretraining(recipe)
    with (tmp_path / "data" / "tokenizer" / "tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(UserError, match="not the tokenizer that"):
        run_pretraining(recipe)
    assert not (tmp_path / "run").exists()


def test_two_ranks_reject_an_odd_batch_size_with_one_message(corpus, tmp_path):
    overrides = build_small_overrides(corpus, tmp_path, "train.batch_size=9")
    command = build_deepspeed_command(2, "launch/pretrain.py", "norgpt-tiny", *overrides)
    stderr = run_command(command, expected_status=2).stderr
    assert stderr.count("cannot be shared evenly by 2 processes. Use 1 or 3,") == 1
    assert "Traceback" not in stderr


def test_fp8_is_rejected_with_every_unmet_requirement(corpus, tmp_path):
    with pytest.raises(UserError, match=r"fp8=true needs a GPU .*; precision=bf16; compile=true.*multiples of 16"):
        run_pretraining(load_small_recipe(corpus, tmp_path / "run", "fp8=true"))
    assert not (tmp_path / "run").exists()
