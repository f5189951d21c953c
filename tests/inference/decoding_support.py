"""Tiny models and requests for the decoding tests."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from norglm.inference.sampler import GenerationRequest
from norglm.models import attention

VOCAB_SIZE = 61
CONFIGS = {
    "gpt2": {"hidden_size": 168, "num_attention_heads": 2, "pad_token_id": 3},  # Head size 84.
    "llama": {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 32},
    "qwen3": {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 32},
}


def build_model(model_type, implementation=attention.IMPLEMENTATION_NAME, **overrides):
    options = {"num_hidden_layers": 2, "max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 0}
    config = AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE, **options | CONFIGS[model_type] | overrides)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def build_prompt(length, seed=0):
    return torch.randint(4, VOCAB_SIZE, (length,), generator=torch.manual_seed(1000 * seed + length)).tolist()


def build_requests(max_new_tokens):
    """Return two prompts with a shared prefix, a single token and an unrelated prompt, with different token limits."""
    prefix = build_prompt(140)
    prompts = [prefix + build_prompt(5), [9], prefix + build_prompt(2), build_prompt(20)]
    limits = [max_new_tokens, max_new_tokens - 1, 3, 2]
    return [GenerationRequest(prompt, limit, [len(prompt)]) for prompt, limit in zip(prompts, limits, strict=True)]
