import pytest
import torch

from norglm.inference.log_likelihood import compute_log_likelihoods
from tests.models.support import MODEL_TYPES, build_question_prompts, build_token_ids, load_model_pair


@torch.no_grad()
def compute_reference(hf_model, context, continuation):
    logits = hf_model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(1)[range(len(continuation)), continuation].sum().item()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_log_likelihoods_match_those_of_each_pair_alone(get_base_model, model_type):
    model, hf_model = load_model_pair(get_base_model(model_type))
    continuations = ([5], [6], build_token_ids(4))
    pairs = [(context, continuation) for context in build_question_prompts() for continuation in continuations]
    expected = [compute_reference(hf_model, *pair) for pair in pairs]
    assert compute_log_likelihoods(model, pairs) == pytest.approx(expected, rel=1e-5)
