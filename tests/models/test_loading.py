"""`ModelSource` corrects a config that ties the output layer to embeddings that differ from it."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from norglm.models.loading import ModelSource


@pytest.fixture
def wrongly_tied_directory(get_base_model, tmp_path):
    directory = shutil.copytree(get_base_model("llama"), tmp_path / "model")
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": True}))
    return directory


def test_config_is_untied_if_the_stored_matrices_differ(wrongly_tied_directory):
    assert not ModelSource(str(wrongly_tied_directory)).load_config().tie_word_embeddings


def test_config_stays_tied_if_the_stored_matrices_are_equal(get_base_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(get_base_model("gpt2"))
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")  # Unlike safetensors, it stores both names.
    assert ModelSource(str(tmp_path)).load_config().tie_word_embeddings
    assert ModelSource(str(get_base_model("gpt2"))).load_config().tie_word_embeddings


def test_output_layer_survives_a_config_read_before_the_download(wrongly_tied_directory):
    config = AutoConfig.from_pretrained(wrongly_tied_directory)
    model = ModelSource(str(wrongly_tied_directory)).load_model(AutoModelForCausalLM, config=config)
    model.tie_weights()
    assert not torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)
