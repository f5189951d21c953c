"""Processing a shared prefix once gives what unmodified transformers gives for each sequence alone."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from norglm.models.prefix_tree import build_prefix_trees
from norglm.models.shared_prefix import CompletionGroup, build_completion_batch, compute_log_probs, compute_scores
from tests.models.support import MODEL_TYPES, build_question_prompts, build_token_ids, load_model_pair


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_log_probs_and_gradients_match_transformers(get_base_model, model_type):
    model, hf_model = load_model_pair(get_base_model(model_type))
    completions = [build_token_ids(9), [5], build_token_ids(4)]
    groups = [
        CompletionGroup(build_token_ids(1), completions),
        CompletionGroup(build_token_ids(23), completions),
        CompletionGroup(build_token_ids(40), [build_token_ids(2)]),
        CompletionGroup(build_token_ids(7), [build_token_ids(3), build_token_ids(12)]),
    ]
    actual = compute_log_probs(model, build_completion_batch(model, groups), temperature=0.8)
    expected = []
    for group in groups:
        for completion in group.completions:
            logits = hf_model(torch.tensor([group.prompt + completion])).logits[0, len(group.prompt) - 1 : -1]
            expected.append((logits / 0.8).log_softmax(1)[range(len(completion)), completion])
    expected = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True)
    torch.testing.assert_close(actual, expected)
    (actual.mean() + expected.mean()).backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()], [parameter.grad for parameter in hf_model.parameters()]
    )


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("pad_token_id", [0, 3])
def test_scores_do_not_depend_on_other_completions(get_base_model, model_type, pad_token_id):
    model, hf_model = load_model_pair(
        get_base_model(model_type), AutoModelForSequenceClassification, num_labels=1, pad_token_id=pad_token_id
    )
    completions = [[*build_token_ids(9), 0], [0], [*build_token_ids(2), 0]]
    groups = [CompletionGroup(build_token_ids(length), completions) for length in (17, 5)]
    sequences = [group.prompt + completion for group in groups for completion in completions]
    expected = torch.cat([hf_model(torch.tensor([sequence])).logits[0] for sequence in sequences])
    torch.testing.assert_close(compute_scores(model, groups), expected)


def test_prefix_trees_contain_each_article_once():
    prompts = build_question_prompts()
    groups = list(build_prefix_trees(prompts))
    assert sorted(sorted(indices) for _, indices in groups) == [[0, 3, 7], [1], [2, 5], [4], [6], [8]]
    assert sum(tree.token_count for tree, _ in groups) == sum(map(len, prompts)) - 2 * 119 - 60
