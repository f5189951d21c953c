"""Tiny models of each family with the fast path, and comparisons with eager attention that CPU and GPU tests share."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from norglm.inference.log_likelihood import compute_log_likelihoods
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.models import attention, factory, packing
from norglm.models.optimizations import NextTokenLoss
from norglm.models.shared_prefix import CompletionGroup, build_completion_batch, compute_log_probs
from tests.models.checks import compute_relative_error

VOCAB_SIZE = 61
SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 6}
_ALTERNATING_LAYERS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _ALTERNATING_LAYERS | {"head_dim": 8, "final_logit_softcapping": 2.0}
_GEMMA_4 = _GEMMA | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "head_dim": 8}
_POSITION_SCALING = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 3, "attn_logit_softcapping": 0.5},  # It ignores that cap.
    "gemma4_text": _GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * _ALTERNATING_LAYERS["layer_types"],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
    },
    "gemma4_unified_text": _GEMMA_4,
    "olmo2": {},
    "olmo3": _ALTERNATING_LAYERS,
    "mistral": _WINDOW,
    "ministral": _ALTERNATING_LAYERS | {"head_dim": 8},
    "ministral3": {"head_dim": 8, "rope_parameters": _POSITION_SCALING | {"llama_4_scaling_beta": 0.5}},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.7, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.5},
    "cohere2": _ALTERNATING_LAYERS | {"logit_scale": 0.5},
}


def build_config(model_type, vocab_size=VOCAB_SIZE, **overrides):
    options = {"num_hidden_layers": 2, "max_position_embeddings": 256, "vocab_size": vocab_size}
    options |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    if model_type == "gemma4_text":
        options["vocab_size_per_layer_input"] = vocab_size
    return AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | options | FAMILIES[model_type] | overrides))


def perturb_weights(model):
    """The initial weights give uniform attention, which would hide a wrong window, scale or cap."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma 4's scale. Without it bf16 is very inaccurate.
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.8)
    return model


def build_model_pair(model_type, device="cpu", dtype=torch.float32, **overrides):
    """Return a model with norglm's attention, and one in fp32 with eager attention and the same weights."""
    torch.manual_seed(0)
    config = build_config(model_type, **overrides)
    hf_model = perturb_weights(AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager"))
    assert packing.can_pack(config)
    model = factory.build_empty_model(config, dtype, attention.IMPLEMENTATION_NAME)
    model.load_state_dict(hf_model.state_dict())
    return model.to(device).eval(), hf_model.to(device).eval()


def build_token_ids(length, seed=0):
    return torch.randint(2, VOCAB_SIZE, (length,), generator=torch.manual_seed(1000 * seed + length)).tolist()


def assert_same_gradients(model, hf_model):
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.3
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name, expected in hf_model.named_parameters():
        assert compute_relative_error(gradients[name], expected.grad) < tolerance, name


def check_pretraining_step(model, hf_model, compiled=False, activation_checkpointing=False):
    token_ids = torch.tensor([build_token_ids(41, seed) for seed in range(2)], device=model.device)
    logits = hf_model(token_ids[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), token_ids[:, 1:].flatten(), reduction="sum")
    with torch.no_grad():
        actual_logits = model(token_ids[:, :-1], use_cache=False).logits
    loss = NextTokenLoss(model, 40, compiled, activation_checkpointing).train()(token_ids)
    (loss + expected).backward()
    tolerance = 1e-5 if model.dtype == torch.float32 else 0.1
    assert compute_relative_error(actual_logits, logits) < tolerance
    assert compute_relative_error(loss, expected) < tolerance
    assert_same_gradients(model, hf_model)


def check_shared_prefixes(model, hf_model):
    """Prompts and completions are both shorter and longer than the window."""
    completions = [build_token_ids(11), [5], build_token_ids(4)]
    groups = [CompletionGroup(build_token_ids(23), completions), CompletionGroup(build_token_ids(3), completions[::2])]
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    logits = [
        hf_model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
        for prompt, completion in pairs
    ]

    def compute_expected(temperature):
        log_probs = [
            (pair_logits / temperature).log_softmax(1)[range(len(completion)), completion]
            for pair_logits, (_, completion) in zip(logits, pairs, strict=True)
        ]
        return torch.nn.utils.rnn.pad_sequence(log_probs, batch_first=True)

    actual = compute_log_probs(model, build_completion_batch(model, groups), temperature=0.8)
    expected = compute_expected(0.8)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    (actual.sum() + expected.sum()).backward()
    assert_same_gradients(model, hf_model)
    expected_sums = compute_expected(1).sum(1).tolist()
    torch.testing.assert_close(compute_log_likelihoods(model, pairs), expected_sums, atol=1e-3, rtol=1e-4)


@torch.no_grad()
def check_decoding(model, hf_model, temperature=0):
    """Compare with `generate` of transformers, on prompts that share a prefix and completions that pass the window."""
    prefix = build_token_ids(20)
    prompts = [prefix + build_token_ids(8), [9], prefix + build_token_ids(2), build_token_ids(14)]
    requests = [
        GenerationRequest(prompt, count, [count]) for prompt, count in zip(prompts, (10, 9, 10, 2), strict=True)
    ]
    sampler = Sampler(1, temperature, (), 10_000)
    assert sampler.generate_completions(model, requests) == sampler.generate_completions(hf_model, requests)
