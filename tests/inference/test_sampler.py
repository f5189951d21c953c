"""Batched generation with shared prefixes gives what unmodified transformers gives for each request alone."""

import numpy as np
import pytest
import torch

from norglm.inference.sampler import GenerationRequest, Sampler
from tests.finetune.support import save_model
from tests.models.support import build_question_prompts, build_token_ids, load_model_pair
from tests.rlhf.reference import sample_without_cache


# Token selection is independent of the architecture, so every setting runs once with each of the two decoding loops.
@pytest.mark.parametrize(
    ("model_type", "temperature", "max_cache_tokens"),
    [
        ("gpt2", 0, 1000),
        ("llama", 0.7, 1000),
        ("qwen3", 1, 1),
        ("gptj", 1, 1),
        ("mistral", 0.7, 1000),
        ("gemma2", 0, 1000),
    ],
)
def test_samples_are_independent_of_batching_and_generation_config(
    get_base_model, model_type, temperature, max_cache_tokens
):
    model, hf_model = load_model_pair(get_base_model(model_type))
    model.generation_config.update(top_k=1, do_sample=True, repetition_penalty=9.0, no_repeat_ngram_size=1)
    requests = [
        GenerationRequest(build_token_ids(length), max_new_tokens, seed=[length])
        for length, max_new_tokens in ((150, 10), (1, 14), (40, 3), (9, 2))
    ]
    # A token that is sampled, so that some completions end early.
    eos_token_id = sample_without_cache(hf_model, requests[1], 3, temperature, None)[0][4]
    expected = [sample_without_cache(hf_model, request, 3, temperature, eos_token_id) for request in requests]
    assert Sampler(3, temperature, eos_token_id, max_cache_tokens).generate_completions(model, requests) == expected
    assert len(expected[1][0]) <= 5


def test_samples_follow_the_full_distribution(get_base_model):
    model, hf_model = load_model_pair(get_base_model("gpt2"))
    prompt = build_token_ids(5)
    requests = [GenerationRequest(prompt, 1, [seed]) for seed in range(200)]
    completions = Sampler(50, 1, 0, 10_000).generate_completions(model, requests)
    expected = 10_000 * hf_model(torch.tensor([prompt])).logits[0, -1].softmax(0).detach().numpy()
    counts = np.bincount(np.ravel(completions), minlength=len(expected))
    assert ((counts - expected) ** 2 / expected).mean() == pytest.approx(1, abs=0.25)


def test_head_size_need_not_be_a_multiple_of_8(tmp_path):
    model, hf_model = load_model_pair(save_model(tmp_path, "gpt2", hidden_size=20))
    request = GenerationRequest(build_token_ids(11), 6, [0])
    expected = sample_without_cache(hf_model, request, 2, 1, 0)
    assert Sampler(2, 1, 0, 100).generate_completions(model, [request]) == [expected]


@pytest.mark.parametrize(
    ("model_type", "no_repeat_ngram_size"),
    [("gpt2", 2), ("llama", 3), ("qwen3", 0), ("gptj", 0), ("mistral", 3), ("gemma2", 2)],
)
def test_greedy_decoding_with_shared_prefixes_matches_transformers(get_base_model, model_type, no_repeat_ngram_size):
    model, hf_model = load_model_pair(get_base_model(model_type))
    requests = [GenerationRequest(prompt, 10 - len(prompt) % 2) for prompt in build_question_prompts()]

    def is_complete(completion):
        return completion[-1] % 7 == 0

    def generate_reference(request):
        input_ids = torch.tensor([request.prompt])
        output_ids = hf_model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=request.max_new_tokens,
            no_repeat_ngram_size=no_repeat_ngram_size,
        )
        completion = output_ids[0, len(request.prompt) :].tolist()
        stops = (length for length in range(1, len(completion)) if is_complete(completion[:length]))
        return completion[: next(stops, None)]

    sampler = Sampler(1, 0, 0, 600, no_repeat_ngram_size, is_complete)
    assert sampler.generate_completions(model, requests) == [[generate_reference(request)] for request in requests]
