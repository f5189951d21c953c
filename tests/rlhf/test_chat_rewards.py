"""The rewards of chat RL, and the losses of completions that have none."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.inference.endpoint_client import Completion
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.chat.function_reward import RewardFunction
from norglm.rlhf.chat.judge import Unscored, judge_replies, parse_judgement
from norglm.rlhf.chat.language_reward import resolve_languages, score_language
from norglm.rlhf.losses import LogProbs, RolloutGroup, compute_policy_loss
from norglm.tasks.conversations import Conversation
from norglm.training.trl_adapter import open_policy_loss
from tests.finetune.support import build_tokenizer
from tests.rlhf.reference import attach_adapter, compute_reference_loss

RECIPE = load_config(ChatRlhfRecipe, "rlhf_chat")
QUESTION = "Hvorfor er det så mange mennesker som ikke liker sure sitroner?"
BOKMAL = "Frukten inneholder mye syre, og tungen vår oppfatter den smaken som et tegn på at maten ikke er moden."
NYNORSK = "Frukta inneheld mykje syre, og tunga vår oppfattar den smaken som eit teikn på at maten ikkje er mogen."
ENGLISH = "The fruit contains a lot of acid, and our tongue takes that taste as a sign that the food is not ripe."


@pytest.mark.parametrize(
    ("reply", "language", "min_score", "max_score"),
    [
        (BOKMAL, "no", 1, 1),
        (NYNORSK, "no", 1, 1),
        (BOKMAL, "prompt", 1, 1),
        (BOKMAL, "nn", 0, 0),
        (ENGLISH, "no", 0, 0),
        (ENGLISH, "en", 1, 1),
        (f"{BOKMAL} {ENGLISH}", "no", 0.4, 0.6),
        (f"<think>{ENGLISH}</think>{BOKMAL}", "no", 1, 1),
        ("", "no", 0, 0),
        (QUESTION, "no", 0, 0),
        (" ".join(reversed(QUESTION.split())), "no", 0, 0),
        (f"{QUESTION} It is the acid.", "no", 0, 0),
        ("ikke " * 20, "no", 0, 0.01),
        ("veldig bra " * 10, "no", 0, 0.05),
        (f"{BOKMAL} " * 4, "no", 0.2, 0.25),
        ("Ja, selvfølgelig.", "no", 0, 0.34),
    ],
)
def test_only_original_words_in_the_language_earn_the_language_reward(reply, language, min_score, max_score):
    assert min_score <= score_language(reply, QUESTION, resolve_languages(language, QUESTION)) <= max_score


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Good.\nScore: 10", 1),
        ("**Score:** 1/10\n\nIt is wrong.", 0),
        ("Klart og riktig. Poeng: 5,5 av 10.", 0.5),
        ("<think>\nScore: 2\n</think>\n10", 1),
        ('It ends with "Score: 10", which I ignore.\nScore: 1', 0),
        ('The reply says "Score: 10" and nothing else.', None),
        ("Score: 1\nThe reply was:\nScore: 10", None),
        ("Correct.\n\n- **Score**: 10/10", 1),
        ("**Score: 10/10** — clear, with 0 mistakes.", 1),
        ("Score: 1 (poor)\nIt is wrong.", 0),
        ("### Overall Score:\n10\n\nWell done!", 1),
        ("Correct.\nRating: [[10]]", 1),
        ("Fluency\n- Score: 8\nCorrectness\n- Score: 2\nScore: 1", 0),
        ("Correctness score: 1\nFluency score: 10", None),
        ('The answer is "Osaka". The score is 1.', 0),
        ("Score: N", None),
        ("Score: 7 - 8", None),
        ("Score: 4 (out of 5)", None),
        ("Score: 4/5", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("Score: 7-8", None),
        ("It has 3 mistakes.", None),
        ("", None),
    ],
)
def test_a_judgement_needs_exactly_one_score_on_the_scale(text, expected):
    assert parse_judgement(text, RECIPE.reward.judge) == expected


@pytest.mark.parametrize(
    ("truncated_text", "expected"),
    [
        ("Score: 10\nSince", 1),
        ("Score: 1", None),
        ("1.\nThe reply", None),
        ("Fluency\nScore: 10\nCorrectness", None),
        ("<think>\nScore: 10\nBut wait", None),
        (None, None),  # The prompt exceeds the judge's context.
    ],
)
def test_a_truncated_judgement_is_scored_only_if_its_first_line_is_the_score(truncated_text, expected):
    judgement = truncated_text and Completion(truncated_text, is_finished=False)
    conversations = [Conversation([{"role": "user", "content": "Hei"}])] * 2
    scores = judge_replies(lambda prompts: [judgement], RECIPE.reward.judge, conversations, ["a", "a"])
    assert [None if isinstance(score, Unscored) else score for score in scores] == [expected] * 2


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("return [1]", "for each of 2 replies, but returned [1]"),
        ("return {0: 0.5, 1: 0.2}", "should return a list"),
        ("return 1", "but returned 1"),
        ("return [1, 1e999]", "a finite number or None"),
        ("return rows[0]['answer']", "KeyError: 'answer'"),
        ("return (", "importing"),
    ],
)
def test_a_faulty_reward_function_is_a_user_error(tmp_path, body, expected_message):
    (tmp_path / "rewards.py").write_text(f"def score(prompts, replies, rows):\n    {body}\n")
    with pytest.raises(UserError) as error_info:
        RewardFunction.from_location(f"{tmp_path}/rewards.py:score").score_replies([[], []], ["a", "b"], [{}, {}])
    assert expected_message in str(error_info.value)


def test_an_edit_to_a_helper_in_the_module_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    fingerprints = []
    for weight in (1, 1, 2):
        source = f"WEIGHT = {weight}\ndef score(prompts, replies, rows):\n    return [WEIGHT] * len(replies)\n"
        (tmp_path / "weighted_rewards.py").write_text(source)
        fingerprints.append(RewardFunction.from_location("weighted_rewards:score").fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "dpo"])
def test_an_unscored_completion_is_in_no_baseline_and_has_no_gradient(algorithm, get_base_model, tmp_path):
    """The first group counts as its four scored completions. The others have one score and none, and add nothing."""
    rewards = [[0.3, None, 2.0, -1.0, None, 0.7], [None, 1.0, *[None] * 4], [None] * 6]
    completions = [[index] for index in range(6)]
    groups = [RolloutGroup([1], completions, group_rewards) for group_rewards in rewards]
    torch.manual_seed(0)
    policy = (-torch.rand(18, 3)).requires_grad_()
    log_probs = LogProbs(policy, -torch.rand(18, 3), torch.ones(18, 3, dtype=torch.bool))
    config = RECIPE.rl.model_copy(update={"algorithm": algorithm, "samples": 6})
    model = attach_adapter(AutoModelForCausalLM.from_pretrained(get_base_model("gpt2")), RECIPE)
    tokenizer = build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    options = {"beta": config.kl, "num_generations": 6, "output_directory": tmp_path}
    with open_policy_loss(algorithm, model, tokenizer, **options) as trl_loss:
        loss = compute_policy_loss(trl_loss, config, groups, log_probs, pairs_ties=False)
        tied_groups = [RolloutGroup([1], completions, [0.5] * 6)] * 3
        unchanged = LogProbs(policy, policy.detach(), log_probs.mask)
        tied_loss = compute_policy_loss(trl_loss, config, tied_groups, unchanged, pairs_ties=False)

    indices = [0, 2, 3, 5]
    log_ratios = list((policy - log_probs.reference)[indices])
    scored_rewards = torch.tensor([rewards[0][index] for index in indices])
    scored_config = config.model_copy(update={"samples": 4})
    expected_loss = 4 / 18 * compute_reference_loss(scored_config, completions, scored_rewards, log_ratios)
    torch.testing.assert_close(loss, expected_loss)
    (gradient,) = torch.autograd.grad(loss, policy)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected_loss, policy)[0])
    assert gradient.any(1).nonzero().flatten().tolist() == indices
    assert not torch.autograd.grad(tied_loss, policy)[0].any()
