"""Document shuffling, document masking, and the warning about repeated data."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, BloomConfig

from norglm.errors import UserError
from norglm.models import attention, factory, projections
from norglm.models.architecture import ArchitectureConfig
from norglm.models.optimizations import NextTokenLoss
from norglm.pretrain.document_masking import pack_documents
from norglm.pretrain.preflight import open_corpus
from norglm.pretrain.stage import run_pretraining
from tests.models import family_checks
from tests.models.checks import compute_relative_error
from tests.operator_counts import record_compilations
from tests.pretrain import reference
from tests.pretrain.support import assert_same_run, inspect_after_step, rewind_run, select_multi_rank_engine
from tests.support import build_small_overrides, load_small_recipe


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_masked_loss_and_gradients_match_each_document_run_alone(family):
    torch.manual_seed(0)
    kv_heads = None if family == "gpt2" else 1
    architecture = ArchitectureConfig(family=family, layers=2, heads=2, kv_heads=kv_heads, width=24, context=16)
    config = factory.build_hf_config(architecture, 50, 0)
    model = factory.build_empty_model(config, torch.float32, attention.IMPLEMENTATION_NAME)
    hf_model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in hf_model.parameters():
        parameter.data.mul_(3)  # The initial weights give uniform attention.
    model.load_state_dict(hf_model.state_dict())
    projections.optimize_projections(model, use_fp8=False)
    check_masked_step(model, hf_model)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text", "olmo3"])
def test_masking_combines_with_sliding_windows(model_type):
    check_masked_step(*family_checks.build_model_pair(model_type))


def check_masked_step(model, hf_model):
    sequences = torch.randint(1, 50, (4, 17))
    sequences[0, [0, 5, 6, 15]] = 0  # EOS as the first input, twice in a row, and as the last input.
    sequences[2, [9, 16]] = 0
    sequences[3, 7] = 0
    sequences[3, 12:] = -1

    expected_loss = reference.compute_masked_reference_loss(hf_model, sequences)
    expected_loss.backward()
    loss_module = NextTokenLoss(model, 20, compiled=False, activation_checkpointing=True)
    loss = loss_module(sequences, **pack_documents(sequences, 0, torch.device("cpu"))) / (sequences[:, 1:] >= 0).sum()
    loss.backward()

    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-6)
    assert loss.item() != pytest.approx(reference.compute_reference_loss(hf_model, sequences).item(), rel=1e-4)
    for (name, actual), expected in zip(model.named_parameters(), hf_model.parameters(), strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < 1e-4, name


@pytest.mark.parametrize(
    "case",
    [
        "architecture.family=qwen3 zero.stage=1",
        pytest.param("architecture.family=llama zero.stage=2 activation_checkpointing=true", marks=pytest.mark.slow),
        pytest.param("architecture.family=gpt2 zero.stage=3 activation_checkpointing=true", marks=pytest.mark.slow),
    ],
)
def test_masked_blocks_share_one_graph_for_any_number_of_documents(corpus, tmp_path, monkeypatch, case):
    _, counters = record_compilations(monkeypatch)
    select_multi_rank_engine(monkeypatch)
    overrides = ["document_masking=true", "compile=true", "architecture.context=128", "train.micro_batch=2"]
    recipe = load_small_recipe(corpus, tmp_path, *overrides, "validation.every=6", *case.split())
    is_eos = torch.cat([reference.read_batch(recipe, step) for step in (1, 2, 3)])[:, :-2] == 0
    assert len(is_eos.reshape(6, -1).sum(1).unique()) > 1

    inspect_after_step(recipe, 3, lambda trainer: None)

    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1  # A CPU does not compile the loss.


def test_masking_is_rejected_for_a_model_without_packed_attention(tmp_path, run_cli):
    BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=1).save_pretrained(tmp_path / "model")
    overrides = [f"model={tmp_path}/model", f"data={tmp_path}/data", f"out={tmp_path}/run", "document_masking=true"]
    message = run_cli("pretrain", "continue", *overrides, expected_status=2).err
    assert "document_masking=true needs packed attention, which this bloom model does not support" in message


def test_a_run_resumes_exactly_and_only_with_the_same_options(corpus, tmp_path):
    overrides = ["shuffle=documents", "document_masking=true", "checkpoint.every=3"]
    run_pretraining(load_small_recipe(corpus, tmp_path / "expected", *overrides))
    run_directory = shutil.copytree(tmp_path / "expected", tmp_path / "resumed")
    rewind_run(run_directory, 3)
    with pytest.raises(UserError, match="shuffle was documents and is now sequences; document_masking was True"):
        run_pretraining(load_small_recipe(corpus, run_directory))
    run_pretraining(load_small_recipe(corpus, run_directory, *overrides))
    assert_same_run(run_directory, tmp_path / "expected")


def test_only_document_shuffling_needs_the_offsets(corpus, tmp_path):
    directory = shutil.copytree(corpus, tmp_path / "data")
    next(directory.glob("shards/train/*/*/*.offsets")).unlink()
    _, mixture = open_corpus(load_small_recipe(directory, tmp_path))
    assert mixture.read_sequences([0]).shape == (1, 17)
    with pytest.raises(UserError, match=r"\.offsets is missing or has the wrong size"):
        open_corpus(load_small_recipe(directory, tmp_path, "shuffle=documents"))


def test_plan_and_training_warn_about_more_than_four_epochs(corpus, tmp_path, run_cli, capsys):
    manifest, _ = open_corpus(load_small_recipe(corpus, tmp_path))
    steps_per_epoch = manifest.count_tokens("train") / 64
    for epoch_count, expected_epochs in [(4, {}), (5, {"news": 5})]:
        length_override = f"train.steps={round(epoch_count * steps_per_epoch)}"
        arguments = ["plan", "norgpt-tiny", *build_small_overrides(corpus, tmp_path, length_override)]
        estimates = json.loads(run_cli(*arguments, "--json").out)
        assert estimates["sources_over_four_epochs"] == pytest.approx(expected_epochs, abs=0.01)
        assert ("More than 4 epochs" in run_cli(*arguments).out) == bool(expected_epochs)
    inspect_after_step(load_small_recipe(corpus, tmp_path, length_override), 1, lambda trainer: None)
    assert "More than 4 epochs: news 5." in capsys.readouterr().err
