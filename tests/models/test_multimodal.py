"""The text model of a multimodal checkpoint trains and exports as if it had been published alone."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from norglm.errors import UserError
from norglm.finetune.stage import run_finetuning
from norglm.models.loading import ModelSource
from norglm.pretrain.stage import run_pretraining
from norglm.tokenizer.training import train_tokenizer
from tests.finetune.support import build_small_arguments, load_finetune_recipe, write_summarization_data
from tests.models.family_checks import build_config, perturb_weights
from tests.models.test_conformance import EXAMPLES, PROMPT, assert_matches_reference, evaluate_examples
from tests.support import load_small_recipe

_VISION_SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGE_SIZES = _VISION_SIZES | {"image_size": 8, "patch_size": 4}
CHECKPOINTS = {
    "gemma3": ("gemma3_text", {"vision_config": _IMAGE_SIZES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {"vision_config": _VISION_SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}},
    ),
    "mistral3": ("mistral", {"vision_config": _IMAGE_SIZES | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
}
TOKEN_IDS = torch.arange(5, 25)[None]


def save_checkpoint(directory, model_type, tokenizer_directory):
    text_type, options = CHECKPOINTS[model_type]
    # Gemma 3's multimodal class ignores that key, which its published configs leave unset.
    overrides = {"final_logit_softcapping": None} if model_type == "gemma3" else {}
    text_config = build_config(text_type, len(AutoTokenizer.from_pretrained(tokenizer_directory)), **overrides)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text_config, **options)
    model = perturb_weights(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(directory)
    shutil.copytree(tokenizer_directory, directory, dirs_exist_ok=True)
    return model.eval()


def assert_is_text_model(directory, expected_model, tolerance):
    model, loading_info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not hasattr(model.config, "text_config")
    assert not any(loading_info.values())
    assert load_file(directory / "model.safetensors").keys() <= model.state_dict().keys()
    torch.testing.assert_close(model(TOKEN_IDS).logits, expected_model(TOKEN_IDS).logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize("model_type", CHECKPOINTS)
def test_pretraining_continues_from_the_text_model(corpus, tmp_path, model_type):
    base_model = save_checkpoint(tmp_path / "base", model_type, corpus / "tokenizer")
    overrides = [f"model={tmp_path}/base", "train.steps=1", "optimizer.lr=1e-7", "schedule.final_lr=0", "zero.stage=3"]
    run_pretraining(load_small_recipe(corpus, tmp_path / "run", *overrides))
    assert_is_text_model(tmp_path / "run" / "model", base_model, 1e-3)


@pytest.mark.parametrize(
    ("model_type", "stage"),
    [
        ("gemma3", 2),
        pytest.param("gemma4", 3, marks=pytest.mark.slow),
        pytest.param("mistral3", 2, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_applies_to_its_multimodal_base(corpus, tmp_path, model_type, stage):
    base_model = save_checkpoint(tmp_path / "base", model_type, corpus / "tokenizer")
    base_logits = base_model(TOKEN_IDS).logits
    run_directory = tmp_path / "run"
    arguments = build_small_arguments(
        "lora-summarization", tmp_path / "base", write_summarization_data(tmp_path), run_directory
    )
    run_finetuning(load_finetune_recipe([*arguments, "train.steps=2", f"zero.stage={stage}", "lora.targets=all"]))

    adapted_model = peft.PeftModel.from_pretrained(base_model, run_directory / "adapter")
    assert (adapted_model(TOKEN_IDS).logits - base_logits).abs().max() > 0.01
    assert_is_text_model(run_directory / "model", adapted_model, 1e-4)
    predictions = evaluate_examples(run_directory / "adapter", tmp_path / "evaluation")
    merged_model = AutoModelForCausalLM.from_pretrained(run_directory / "model")
    tokenizer = AutoTokenizer.from_pretrained(run_directory / "model")
    assert_matches_reference(predictions, merged_model, tokenizer, [PROMPT.format(**example) for example in EXAMPLES])


def test_a_new_tokenizer_replaces_the_per_layer_embeddings_too(corpus, tmp_path):
    train_tokenizer([example["article"] for example in EXAMPLES], 300, tmp_path / "tokenizer")
    save_checkpoint(tmp_path / "base", "gemma4", tmp_path / "tokenizer")
    run_pretraining(load_small_recipe(corpus, tmp_path / "run", f"model={tmp_path}/base", "train.steps=1"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model").model
    vocab_size = len(AutoTokenizer.from_pretrained(corpus / "tokenizer"))
    assert len(model.embed_tokens_per_layer.weight) == len(model.embed_tokens.weight) == vocab_size


def test_a_separate_output_weight_overrides_the_default_of_tying(corpus, tmp_path):
    base_model = save_checkpoint(tmp_path, "mistral3", corpus / "tokenizer")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = ModelSource(str(tmp_path))
    assert not source.load_config().tie_word_embeddings
    torch.testing.assert_close(source.load_model(AutoModelForCausalLM)(TOKEN_IDS).logits, base_model(TOKEN_IDS).logits)


def test_missing_text_weights_are_rejected(corpus, tmp_path):
    save_checkpoint(tmp_path, "mistral3", corpus / "tokenizer")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"model\.layers\.2\."):
        ModelSource(str(tmp_path)).load_model(AutoModelForCausalLM)


def test_a_model_without_a_causal_text_model_is_rejected(tmp_path):
    AutoConfig.for_model("clip").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="multimodal clip"):
        ModelSource(str(tmp_path)).load_config()
