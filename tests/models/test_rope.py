"""The RoPE base and context extension of transformers configs."""

import copy
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from norglm.errors import UserError
from norglm.models.rope import apply_rope
from norglm.models.rope_config import RopeConfig, describe_rope

YARN = RopeConfig(scaling="yarn")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
HYBRID_ATTENTION = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
ORIGINAL_LENGTH = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL_LENGTH
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 4.0}


def build_config(model_type, **options):
    sizes = {} if model_type in ("gpt2", "gptj", "falcon") else {"num_key_value_heads": 2, "head_dim": 8}
    token_options = {"vocab_size": 32, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    return AutoConfig.for_model(model_type, **SIZES, **sizes, **token_options, **copy.deepcopy(options))


def compute_frequencies(config):
    return dict(AutoModelForCausalLM.from_config(config).base_model.rotary_emb.named_buffers())


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}),
        ({"rope_type": "linear", "factor": 8.0}, {"factor": 32}),
        (LLAMA3, {"factor": 32}),
        ({"rope_type": "yarn", "factor": 4.0} | ORIGINAL_LENGTH, {"factor": 16}),
        ({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}, {"factor": 8}),
        (
            {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1 + 0.1 * math.log(4)} | ORIGINAL_LENGTH,
            {"factor": 16, "attention_factor": 1 + 0.1 * math.log(16)},
        ),
    ],
)
def test_yarn_extends_the_scaling_that_a_model_has(tmp_path, parameters, expected):
    config = build_config("llama", rope_parameters=parameters)
    apply_rope(config, YARN, 256).save_pretrained(tmp_path)
    extended = AutoConfig.from_pretrained(tmp_path)
    assert extended.rope_parameters == pytest.approx(config.rope_parameters | expected)
    assert (config.max_position_embeddings, extended.max_position_embeddings) == (64, 256)


@pytest.mark.parametrize(
    ("model_type", "rope"),
    [
        ("gemma3_text", YARN),
        ("olmo3", YARN),
        ("olmo3", RopeConfig(theta=1e8)),
        ("gemma4_text", RopeConfig(theta=1e8)),
    ],
)
def test_only_the_full_attention_layers_are_extended(model_type, rope):
    options = {"vocab_size_per_layer_input": 32} if model_type == "gemma4_text" else {}
    config = build_config(model_type, intermediate_size=16, **HYBRID_ATTENTION, **options)
    extended = apply_rope(config, rope, 256)
    before = compute_frequencies(config)
    after = compute_frequencies(extended)
    assert torch.equal(after["sliding_attention_inv_freq"], before["sliding_attention_inv_freq"])
    assert after["full_attention_inv_freq"].sum() < before["full_attention_inv_freq"].sum()
    assert describe_rope(extended.to_dict()).endswith("in the full-attention layers.")


@pytest.mark.parametrize(("sequence_length", "expected_length"), [(32, 64), (256, 256)])
def test_theta_replaces_the_base_and_keeps_the_scaling(sequence_length, expected_length):
    config = build_config("phi3", rope_parameters=LONG_ROPE, **ORIGINAL_LENGTH)
    extended = apply_rope(config, RopeConfig(theta=5e5), sequence_length)
    assert extended.rope_parameters == config.rope_parameters | {"rope_theta": 5e5}
    assert extended.max_position_embeddings == expected_length


@pytest.mark.parametrize(
    ("model_type", "options", "rope", "sequence_length", "message"),
    [
        ("llama", {}, RopeConfig(), 65, "is 64 tokens.*rope.scaling=yarn or rope.theta"),
        ("llama", {}, YARN, 64, "nothing to extend"),
        ("gpt2", {}, RopeConfig(), 65, "is 64 tokens.*cannot be extended"),
        ("gpt2", {}, YARN, 256, "configurable RoPE"),
        ("gptj", {}, RopeConfig(theta=1e6), 64, "configurable RoPE"),
        ("falcon", {"alibi": True}, YARN, 256, "configurable RoPE"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, YARN, 256, "no full-attention layers"),
        ("gemma4_text", HYBRID_ATTENTION, YARN, 256, "the model's proportional RoPE"),
        ("phi3", {"rope_parameters": LONG_ROPE, **ORIGINAL_LENGTH}, YARN, 256, "the model's longrope RoPE"),
        ("phi3", {}, YARN, 256, "does not support rope.scaling=yarn for phi3"),
    ],
)
def test_an_unsupported_extension_is_rejected(model_type, options, rope, sequence_length, message):
    with pytest.raises(UserError, match=message):
        apply_rope(build_config(model_type, **options), rope, sequence_length)
