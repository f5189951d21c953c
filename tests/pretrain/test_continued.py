"""Continued pretraining, from tiny models of several architectures."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from norglm import api
from norglm.errors import UserError
from norglm.models.embedding_transfer import map_to_old_token_ids
from norglm.pretrain.dataloader import TrainingBatchLoader
from norglm.pretrain.stage import run_pretraining
from norglm.tokenizer.training import train_tokenizer
from tests.corpus.support import PARAGRAPHS
from tests.pretrain import reference
from tests.pretrain.support import (
    assert_same_run,
    call_after_step,
    get_model_with_loss,
    launch_recipes,
    load_exported_weights,
    read_metric_column,
    rewind_run,
)
from tests.support import build_small_overrides, load_small_recipe

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
GROUPED_QUERY_OPTIONS = {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURE_OPTIONS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # It also has dropout by default.
    "llama": GROUPED_QUERY_OPTIONS | {"tie_word_embeddings": True},
    "mistral": GROUPED_QUERY_OPTIONS | {"sliding_window": 5},
    "gptj": {"rotary_dim": 6},  # Its output layer has a bias.
    "gemma2": GROUPED_QUERY_OPTIONS | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "qwen3": GROUPED_QUERY_OPTIONS | {"head_dim": 8},
    "gpt_neox": {"intermediate_size": 48},  # Its files and its parameters have different names.
    "mixtral": GROUPED_QUERY_OPTIONS
    | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},  # Here they also differ in shape.
}


def save_model(directory, model_type, tokenizer):
    torch.manual_seed(0)
    token_options = {
        "vocab_size": len(AutoTokenizer.from_pretrained(tokenizer)) + 7,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = AutoConfig.for_model(
        model_type, **SIZES, **ARCHITECTURE_OPTIONS.get(model_type, {}), **token_options, pad_token_id=None
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory, max_shard_size="50KB")
    return shutil.copytree(tokenizer, directory, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def english_tokenizer(tmp_path_factory):
    """The directory of a tokenizer that differs from that of the corpus."""
    directory = tmp_path_factory.mktemp("english") / "tokenizer"
    train_tokenizer([PARAGRAPHS["en"], PARAGRAPHS["da"]], 330, directory)
    return directory


@pytest.mark.parametrize(
    ("model_type", "stage"),
    [(model_type, 3) for model_type in ARCHITECTURE_OPTIONS] + [("gpt2", 2), ("gemma2", 2), ("mixtral", 2)],
)
def test_a_model_with_its_own_tokenizer_matches_the_reference_loop(corpus, tmp_path, model_type, stage):
    base = save_model(tmp_path / "base", model_type, corpus / "tokenizer")
    recipe = load_small_recipe(corpus, tmp_path / "run", f"model={base}", f"zero.stage={stage}", "train.micro_batch=2")
    result = run_pretraining(recipe)
    reference.check_against_reference_loop(recipe)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    original_weight_map = json.loads((base / "model.safetensors.index.json").read_text())["weight_map"]
    assert load_exported_weights(tmp_path / "run").keys() == original_weight_map.keys()
    assert result.parameters == exported.num_parameters()
    assert exported.config.to_diff_dict() == AutoConfig.from_pretrained(base).to_diff_dict()


@pytest.mark.parametrize("stage", [2, 3])
def test_gptj_in_bf16_trains_with_the_rotary_tables_of_the_exported_model(corpus, tmp_path, stage):
    base = save_model(tmp_path / "base", "gptj", corpus / "tokenizer")
    overrides = [f"model={base}", "precision=bf16", f"zero.stage={stage}", "train.steps=1"]
    training_buffers = []
    with call_after_step(1, lambda trainer: training_buffers.extend(get_model_with_loss(trainer).body.buffers())):
        run_pretraining(load_small_recipe(corpus, tmp_path / "run", *overrides))
    exported_buffers = list(AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model").buffers())
    assert exported_buffers
    torch.testing.assert_close(training_buffers, exported_buffers, rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_load_their_partitions_of_the_initial_model(corpus, tmp_path, subtests):
    cases = [("gpt2", 3), ("llama", 2), ("gptj", 3), ("gptj", 1), ("gemma2", 3)]
    bases = {model_type: save_model(tmp_path / model_type, model_type, corpus / "tokenizer") for model_type, _ in cases}
    runs = [
        (
            tmp_path / f"{model_type}-{stage}",
            f"model={bases[model_type]}",
            f"zero.stage={stage}",
            "activation_checkpointing=true",
        )
        for model_type, stage in cases
    ]
    launch_recipes(2, tmp_path, [build_small_overrides(corpus, *run) for run in runs])
    for run in runs:
        with subtests.test(run[0].name):
            reference.check_against_reference_loop(load_small_recipe(corpus, *run))


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "gptj"])
def test_new_embeddings_average_the_old_ones_and_can_be_trained_first(corpus, english_tokenizer, tmp_path, model_type):
    base = save_model(tmp_path / "base", model_type, english_tokenizer)
    before = dict(AutoModelForCausalLM.from_pretrained(base).named_parameters())
    overrides = [f"model={base}", "embeddings.alone_steps=3", "optimizer.name=muon", "optimizer.lr=1e-4"]
    run_pretraining(load_small_recipe(corpus, tmp_path / "run", *overrides, "train.steps=3"))
    after = load_exported_weights(tmp_path / "run")
    old_tokenizer = AutoTokenizer.from_pretrained(base)
    new_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    (new_token_id,) = new_tokenizer(" til").input_ids
    old_token_ids = old_tokenizer(" til").input_ids
    assert len(old_token_ids) > 1
    for name, weight in before.items():
        if len(weight) == len(old_tokenizer) + 7:
            assert len(after[name]) == len(new_tokenizer) == 401
            assert 0 < (after[name][new_token_id] - weight[old_token_ids].mean(0)).abs().max() < 1e-3
        else:
            assert torch.equal(after[name], weight), name
    run_pretraining(load_small_recipe(corpus, tmp_path / "run", *overrides, "train.steps=4"))
    final_weights = load_exported_weights(tmp_path / "run")
    assert not any(torch.equal(final_weights[name], weight) for name, weight in after.items() if weight.ndim == 2)


def test_the_mapping_to_a_sentencepiece_tokenizer_distinguishes_word_initial_tokens(corpus):
    vocabulary = [("</s>", 0.0), *((token, -1.0) for token in ["▁t", "i", "l", "▁", "e", "r"])]
    backend = Tokenizer(models.Unigram(vocabulary, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    old_tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    new_tokenizer = Tokenizer.from_file(str(corpus / "tokenizer" / "tokenizer.json"))
    config = AutoConfig.for_model("llama", bos_token_id=0, eos_token_id=0)
    mapping = map_to_old_token_ids(old_tokenizer, new_tokenizer, config)
    old_token_ids = [mapping[new_tokenizer.token_to_id(token)] for token in ("Ġtil", "er", "<|endoftext|>")]
    assert old_token_ids == [[1, 2, 3], [5, 6], [0]]


def test_a_continued_run_resumes_exactly_after_its_initial_model_is_deleted(corpus, english_tokenizer, tmp_path):
    base = save_model(tmp_path / "base", "gpt2", english_tokenizer)
    recipe = load_small_recipe(
        corpus, tmp_path / "run", f"model={base}", "checkpoint.every=3", "embeddings.init=random"
    )
    run_pretraining(recipe)
    shutil.copytree(tmp_path / "run", tmp_path / "expected")
    rewind_run(tmp_path / "run", 3)
    shutil.rmtree(base)
    run_pretraining(recipe)
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_the_continue_recipe_continues_a_run_and_records_it_as_the_parent(run_cli, corpus, tmp_path):
    parent_result = run_pretraining(load_small_recipe(corpus, tmp_path / "first", "train.steps=30"))
    overrides = [
        f"model={tmp_path}/first",
        f"data={corpus}",
        f"out={tmp_path}/second",
        "train.steps=2",
        "train.batch_size=4",
    ]
    assert "maximum sequence length is 16 tokens" in run_cli("pretrain", "continue", *overrides, expected_status=2).err
    overrides.append("architecture.context=16")
    assert json.loads(run_cli("plan", "continue", *overrides, "--json").out)["parameters"] == parent_result.parameters
    assert "with its own tokenizer" in run_cli("pretrain", "continue", *overrides).err
    assert read_metric_column(tmp_path / "second", "val_loss")[0] == pytest.approx(parent_result.val_loss, rel=0.05)
    assert json.loads((tmp_path / "second" / "run.json").read_text())["parents"]["model"]["path"] == str(
        tmp_path / "first"
    )


def test_a_continued_run_does_not_replay_the_sample_order_of_its_ancestors(corpus, tmp_path, monkeypatch):
    batches = []
    load_batch = TrainingBatchLoader.load_batch

    def load_and_record(loader, step):
        batches.append(load_batch(loader, step))
        return batches[-1]

    monkeypatch.setattr(TrainingBatchLoader, "load_batch", load_and_record)
    model = "null"
    for generation in range(3):
        run_pretraining(load_small_recipe(corpus, tmp_path / f"run-{generation}", f"model={model}", "train.steps=1"))
        # A copy has no lineage.
        model = shutil.copytree(tmp_path / f"run-{generation}" / "model", tmp_path / f"model-{generation}")
    assert len({batch.numpy().tobytes() for batch in batches}) == 3


def test_an_output_layer_that_the_config_wrongly_declares_tied_is_kept(corpus, tmp_path):
    base = save_model(tmp_path / "base", "qwen3", corpus / "tokenizer")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    result = run_pretraining(
        load_small_recipe(corpus, tmp_path / "run", f"model={base}", "train.steps=1", "optimizer.lr=1e-9")
    )
    expected, actual = map(AutoModelForCausalLM.from_pretrained, (base, tmp_path / "run" / "model"))
    assert not torch.equal(expected.lm_head.weight, expected.model.embed_tokens.weight)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert result.parameters == expected.num_parameters()


@pytest.mark.parametrize("vocabulary", ["own", "extended", "other"])
def test_the_generation_config_chat_template_and_control_tokens_are_inherited(
    corpus, english_tokenizer, tmp_path, vocabulary
):
    tokenizer = AutoTokenizer.from_pretrained(english_tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    base = save_model(tmp_path / "base", "llama", tmp_path / "tokenizer")
    old_turn_id = tokenizer.convert_tokens_to_ids("<turn>")
    generation_config = {"eos_token_id": [0, old_turn_id], "temperature": 0.3, "repetition_penalty": 1.1}
    (base / "generation_config.json").write_text(json.dumps(generation_config))
    data = corpus
    if vocabulary != "other":
        tokenizer.add_tokens([f"ord{index}" for index in range(80)] if vocabulary == "extended" else [])
        tokenizer.save_pretrained(tmp_path / "corpus-tokenizer")
        overrides = [f"input={corpus.parent}/news.jsonl", f"tokenizer.path={tmp_path}/corpus-tokenizer", "workers=1"]
        api.prepare("corpus", *overrides, "validation_share=0.1", f"out={tmp_path}/prepared")
        data = tmp_path / "prepared"

    run_pretraining(load_small_recipe(data, tmp_path / "run", f"model={base}", "train.steps=1", "optimizer.lr=1e-9"))

    before, after = map(AutoModelForCausalLM.from_pretrained, (base, tmp_path / "run" / "model"))
    chat_template = AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template
    assert (after.generation_config.temperature, after.generation_config.repetition_penalty) == (0.3, 1.1)
    if vocabulary == "other":
        assert (after.generation_config.eos_token_id, chat_template) == ([0], None)
    else:
        assert (after.generation_config.eos_token_id, chat_template) == ([0, old_turn_id], tokenizer.chat_template)
        torch.testing.assert_close(*(model.lm_head.weight[: old_turn_id + 1] for model in (after, before)))


def test_a_model_that_is_not_causal_or_lacks_weights_is_rejected(corpus, tmp_path):
    bert = save_model(tmp_path / "bert", "bert", corpus / "tokenizer")
    with pytest.raises(UserError, match="attends to later tokens"):
        run_pretraining(load_small_recipe(corpus, tmp_path / "run", f"model={bert}"))
    headless = save_model(tmp_path / "body", "mistral", corpus / "tokenizer")
    AutoModelForCausalLM.from_pretrained(headless).base_model.save_pretrained(headless)
    with pytest.raises(UserError, match="has no weights for lm_head"):
        run_pretraining(load_small_recipe(corpus, tmp_path / "run", f"model={headless}"))


def test_a_new_tokenizer_that_transformers_would_rebuild_is_rejected(corpus, english_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURE_OPTIONS, "qwen2", GROUPED_QUERY_OPTIONS)
    base = save_model(tmp_path / "base", "qwen2", english_tokenizer)
    with pytest.raises(UserError, match="its own pre-tokenizer"):
        run_pretraining(load_small_recipe(corpus, tmp_path / "run", f"model={base}"))
