"""Pretraining with the `rope` section, and the use of an extended export."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm import api
from norglm.errors import UserError
from norglm.inference import generation
from norglm.pretrain.stage import run_pretraining
from tests.corpus.support import PARAGRAPHS
from tests.finetune.support import write_rows
from tests.models.test_conformance import MAX_NEW_TOKENS, assert_evaluation_conforms
from tests.models.test_rope import HYBRID_ATTENTION, LLAMA3, build_config
from tests.pretrain.support import assert_same_run, call_after_step, get_model_with_loss, rewind_run
from tests.support import load_small_recipe

OVERRIDES = ["architecture.context=256", "train.steps=2", "train.batch_size=2", "checkpoint.every=1"]


def save_base_model(directory, corpus, model_type, **options):
    """Save a model with a maximum sequence length of 64, whose weights are large enough for RoPE to matter."""
    torch.manual_seed(0)
    config = build_config(model_type, intermediate_size=16, **options)
    config.vocab_size = len(AutoTokenizer.from_pretrained(corpus / "tokenizer"))
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return shutil.copytree(corpus / "tokenizer", directory, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def extended_run(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("extended")
    base = save_base_model(directory / "base", corpus, "qwen3")
    run_pretraining(load_small_recipe(corpus, directory / "run", f"model={base}", *OVERRIDES, "rope.scaling=yarn"))
    return directory / "run"


@pytest.mark.parametrize(
    ("model_type", "options", "overrides"),
    [
        ("qwen3", {}, "rope.scaling=yarn"),
        ("llama", {"rope_parameters": LLAMA3}, "rope.scaling=yarn rope.theta=5e5"),
        ("gemma3_text", HYBRID_ATTENTION, "rope.scaling=yarn zero.stage=3"),
        (None, {}, "architecture.family=qwen3 rope.theta=1e6"),
    ],
)
def test_the_export_has_the_hidden_states_of_training(corpus, tmp_path, model_type, options, overrides):
    base = save_base_model(tmp_path / "base", corpus, model_type, **options) if model_type else "null"
    recipe = load_small_recipe(corpus, tmp_path / "run", f"model={base}", *OVERRIDES, *overrides.split())
    input_ids = torch.arange(256)[None]
    training_states = []

    @torch.no_grad()
    def record_hidden_states(trainer):
        norm = next(module for name, module in get_model_with_loss(trainer).named_modules() if name.endswith(".norm"))
        with norm.register_forward_hook(lambda module, inputs, output: training_states.append(output.clone())):
            trainer.engine(torch.arange(257)[None])

    with call_after_step(2, record_hidden_states):
        run_pretraining(recipe)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    torch.testing.assert_close(training_states, [exported.model(input_ids).last_hidden_state], atol=1e-4, rtol=1e-4)
    if recipe.rope.theta:
        assert exported.config.rope_parameters["rope_theta"] == recipe.rope.theta


def test_bf16_training_has_the_fp32_frequencies_of_the_export(corpus, extended_run, tmp_path):
    overrides = [f"model={extended_run}", *OVERRIDES, "architecture.context=512", "rope.scaling=yarn", "precision=bf16"]
    training_buffers = []
    with call_after_step(1, lambda trainer: training_buffers.extend(get_model_with_loss(trainer).buffers())):
        run_pretraining(load_small_recipe(corpus, tmp_path, *overrides, "train.steps=1"))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.config.rope_parameters["factor"] == 8
    torch.testing.assert_close(training_buffers, list(exported.buffers()), rtol=0, atol=0)


def test_the_config_tokenizer_and_card_state_the_extension(extended_run):
    config = json.loads((extended_run / "model" / "config.json").read_text())
    expected = {"rope_type": "yarn", "rope_theta": 10_000, "factor": 4, "original_max_position_embeddings": 64}
    assert (config["max_position_embeddings"], config["rope_parameters"]) == (256, expected)
    assert AutoTokenizer.from_pretrained(extended_run / "model").model_max_length == 256
    card = (extended_run / "model" / "README.md").read_text()
    assert "256 tokens, with a RoPE base of 10,000 and yarn scaling by a factor of 4" in card


def test_an_extension_resumes_exactly_and_only_with_its_rope_settings(corpus, extended_run, tmp_path):
    run_directory = shutil.copytree(extended_run, tmp_path / "run")
    rewind_run(run_directory, 1)
    overrides = [f"model={extended_run.parent}/base", *OVERRIDES, "rope.scaling=yarn"]
    with pytest.raises(UserError, match=r"rope\.theta was None"):
        run_pretraining(load_small_recipe(corpus, run_directory, *overrides, "rope.theta=1e6"))
    run_pretraining(load_small_recipe(corpus, run_directory, *overrides))
    assert_same_run(run_directory, extended_run)


def test_generation_and_evaluation_use_the_extended_context(extended_run, tmp_path):
    directory = extended_run / "model"
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt = PARAGRAPHS["en"][:200]
    input_ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert input_ids.shape[1] > 64
    expected = tokenizer.decode(model.generate(input_ids, max_new_tokens=MAX_NEW_TOKENS)[0], skip_special_tokens=True)
    assert generation.generate_text(str(directory), prompt, generation.SamplingConfig(MAX_NEW_TOKENS, 0)) == expected
    assert_evaluation_conforms(directory, tmp_path / "evaluation", prompt=prompt[:100] + "\n{article}\nKort:\n")


def test_finetuning_uses_the_extended_context(extended_run, tmp_path):
    rows = [{"article": f"{index}. {PARAGRAPHS['en'][:200]}", "summary": f"Sak {index}"} for index in range(20)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    overrides = [f"model={extended_run}", f"data={data}", f"out={tmp_path}/run", "train.steps=1", "train.batch_size=2"]
    assert api.finetune("lora-summarization", *overrides).tokens > 2 * 128
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert (tuned.config.max_position_embeddings, tuned.config.rope_parameters["factor"]) == (256, 4)


@pytest.mark.parametrize(
    ("override", "message"), [("rope.scaling=yarn", "Set model="), ("rope.theta=1e6", "but it is gpt2")]
)
def test_rope_settings_that_a_new_model_cannot_use_are_rejected(corpus, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        load_small_recipe(corpus, tmp_path, override)
