import pytest
import torch
from transformers import AutoModelForCausalLM

from norglm.config.loader import load_config
from norglm.models import factory, pretrained
from norglm.models.architecture import ArchitectureConfig
from norglm.pretrain.config import PretrainRecipe

# The parameter count, then layers, heads, hidden size, context, learning rate and batch size from the paper's Table 7.
TABLE_7 = {
    "norgpt-369m": (369_944_576, 24, 16, 1024, 2048, 1.5e-4, 24),
    "norgpt-3b": (2_953_192_704, 32, 32, 2688, 2048, 1.5e-4, 16),
    "norllama-3b": (3_069_225_600, 32, 32, 2688, 2048, 5.6e-5, 16),
    "norgpt-23b": (22_999_197_696, 49, 32, 6144, 2048, 9.7e-5, 112),
}


@pytest.mark.parametrize(
    "name", [*TABLE_7, "norgpt-tiny", "norllama-tiny", "norqwen-tiny", "norqwen-400m", "norqwen-3b"]
)
def test_bundled_recipes_build_the_documented_models(name):
    recipe = load_config(PretrainRecipe, name)
    architecture = recipe.architecture
    with torch.device("meta"):
        model = factory.build_empty_model(factory.build_hf_config(architecture, 64_000, 0), torch.float32)
    assert architecture.compute_dimensions(64_000) == pretrained.measure_dimensions(model, architecture.context)
    assert not any(module.p for module in model.modules() if isinstance(module, torch.nn.Dropout))
    assert architecture.family != "gpt2" or model.config.activation_function == "gelu_pytorch_tanh"
    if name in TABLE_7:
        sizes = (architecture.layers, architecture.heads, architecture.width, architecture.context)
        assert (model.num_parameters(), *sizes, recipe.optimizer.lr, recipe.train.batch_size) == TABLE_7[name]


@pytest.mark.parametrize(("family", "head_size"), [("llama", 8), ("llama", 12), ("qwen3", 8), ("qwen3", 12)])
def test_dimensions_with_grouped_query_attention_are_those_of_the_built_model(family, head_size):
    architecture = ArchitectureConfig(
        family=family, layers=2, heads=4, kv_heads=2, head_size=head_size, width=64, context=32
    )
    with torch.device("meta"):
        model = factory.build_empty_model(factory.build_hf_config(architecture, 304, 0), torch.float32)
    assert architecture.compute_dimensions(304) == pretrained.measure_dimensions(model, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "gpt2", "kv_heads": 2}, "need family llama or qwen3"),
        ({"family": "qwen3", "kv_heads": 3}, "heads 4 should be a multiple of kv_heads 3"),
        ({"family": "qwen3", "head_size": 7}, "head_size should be even"),
    ],
)
def test_invalid_head_settings_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ArchitectureConfig(layers=1, heads=4, width=64, context=32, **options)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_initial_weights_have_the_distribution_of_transformers(family):
    torch.manual_seed(0)
    architecture = ArchitectureConfig(family=family, layers=3, heads=2, width=128, context=128, tie_embeddings=False)
    hf_model = AutoModelForCausalLM.from_config(factory.build_hf_config(architecture, 300, 0))
    for name, expected in hf_model.named_parameters():
        actual = torch.full((expected.numel(),), torch.nan)
        factory.initialize_shard(actual, name, 0, expected.ndim == 2, architecture.layers, seed=0)
        assert actual.mean().item() == pytest.approx(expected.mean().item(), abs=1e-3), name
        assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.05), name


def build_shard(start, stop, name="a.weight", seed=0):
    values = torch.empty(stop - start)
    factory.initialize_shard(values, name, start, is_matrix=True, layer_count=2, seed=seed)
    return values


def test_initial_weights_are_independent_of_sharding():
    shards = [build_shard(0, 5), build_shard(5, 2**18), build_shard(2**18, 600_001), build_shard(600_001, 700_000)]
    assert torch.equal(torch.cat(shards), build_shard(0, 700_000))


def test_initial_weights_are_uncorrelated_across_blocks_names_and_seeds():
    shards = [
        build_shard(0, 9999),
        build_shard(2**18, 2**18 + 9999),
        build_shard(0, 9999, name="b.weight"),
        build_shard(0, 9999, seed=1),
    ]
    assert (torch.corrcoef(torch.stack(shards)) - torch.eye(4)).abs().max() < 0.05
