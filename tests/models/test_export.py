import weakref

import torch
from transformers import AutoModelForCausalLM

from norglm.models import factory
from norglm.models.architecture import ArchitectureConfig
from norglm.models.export import export_model


def build_config(layer_count):
    architecture = ArchitectureConfig(family="gpt2", layers=layer_count, heads=2, width=32, context=8)
    return factory.build_hf_config(architecture, 401, 0)


def test_sharded_bf16_export_loads_with_all_weights(tmp_path, corpus):
    config = build_config(layer_count=2)
    weights = AutoModelForCausalLM.from_config(config).state_dict()
    directory = tmp_path / "model"
    export_model(directory, config, weights.__getitem__, corpus / "tokenizer", torch.bfloat16, max_shard_bytes=30_000)
    assert len(list(directory.glob("*.safetensors"))) > 1
    for name, actual in AutoModelForCausalLM.from_pretrained(directory).state_dict().items():
        torch.testing.assert_close(actual, weights[name].bfloat16(), rtol=0, atol=0)


def test_export_keeps_one_shard_in_memory(tmp_path, corpus):
    config = build_config(layer_count=8)
    model = factory.build_empty_model(config, torch.float32)
    live_weights = weakref.WeakValueDictionary()
    live_bytes = []

    def get_weight(name):
        weight = torch.zeros(model.get_parameter(name).numel())
        live_weights[name] = weight
        live_bytes.append(sum(tensor.nbytes for tensor in live_weights.values()))
        return weight

    export_model(tmp_path / "model", config, get_weight, corpus / "tokenizer", torch.float32, max_shard_bytes=60_000)
    model_bytes = 4 * model.num_parameters()
    assert 50_000 < max(live_bytes) <= 60_000 < model_bytes / 5
