"""Generation and log-likelihoods with the GPU attention kernels."""

import pytest

from norglm.inference.log_likelihood import compute_log_likelihoods
from norglm.inference.sampler import GenerationRequest, Sampler
from tests.models.support import build_question_prompts, build_token_ids, load_model_pair

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gptj"])
def test_shared_prefixes_match_unmodified_transformers_on_a_cpu(get_base_model, model_type):
    model, hf_model = load_model_pair(get_base_model(model_type))
    model = model.cuda()
    sampler = Sampler(completion_count=2, temperature=1, eos_token_ids=0, max_cache_tokens=600)
    requests = [GenerationRequest(prompt, max_new_tokens=9, seed=[1]) for prompt in build_question_prompts()]
    assert sampler.generate_completions(model, requests) == sampler.generate_completions(hf_model, requests)
    pairs = [(prompt, build_token_ids(4)) for prompt in build_question_prompts()]
    assert compute_log_likelihoods(model, pairs) == pytest.approx(compute_log_likelihoods(hf_model, pairs), rel=1e-4)
