"""Models and token ids for comparing norglm's attention with unmodified transformers."""

import torch
from transformers import AutoModelForCausalLM

from norglm.models import attention, packing

# GPT-J falls back to its own attention.
MODEL_TYPES = ["gpt2", "llama", "qwen3", "gptj", "mistral", "gemma2"]


def load_model_pair(directory, auto_class=AutoModelForCausalLM, **options):
    """Return the model with norglm's attention if it supports that, and an unmodified one with the same weights."""
    hf_model = auto_class.from_pretrained(directory, **options)
    implementation = attention.IMPLEMENTATION_NAME if packing.can_pack(hf_model.config) else None
    model = auto_class.from_pretrained(directory, attn_implementation=implementation, **options)
    model.load_state_dict(hf_model.state_dict())
    return model, hf_model


def build_token_ids(length):
    return torch.randint(4, 400, (length,), generator=torch.manual_seed(length)).tolist()


def build_question_prompts():
    """Return questions of unequal length on two articles, prompts that share nothing, and a single token."""
    first_article = build_token_ids(120)
    second_article = build_token_ids(60)
    return [
        first_article + build_token_ids(5),
        build_token_ids(7),
        second_article + build_token_ids(9),
        first_article + build_token_ids(2),
        [9],
        second_article,
        build_token_ids(150),
        first_article[:-1] + build_token_ids(8),
        build_token_ids(3),
    ]
