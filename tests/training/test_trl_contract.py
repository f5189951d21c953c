"""What norglm/training/trl_adapter.py assumes about TRL and accelerate. Run these first when upgrading either."""

import os
from contextlib import contextmanager
from datetime import timedelta

import peft
import pytest
import torch
from accelerate import PartialState
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl.trainer import base_trainer

from norglm.distributed.context import DistributedContext, init_distributed
from norglm.training.trl_adapter import add_fused_lm_head, open_policy_loss

BETA = 0.3
MASK = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1]], dtype=torch.bool)
ADVANTAGES = torch.tensor([0.5, -1.0, 2.0, -1.5])


def build_model(model_type, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 20}
    config = AutoConfig.for_model(model_type, num_attention_heads=2, num_key_value_heads=2, **sizes, **options)
    return AutoModelForCausalLM.from_config(config)


def sample_log_probs():
    torch.manual_seed(0)
    policy_log_probs = (-torch.rand(MASK.shape) * MASK).requires_grad_()
    return policy_log_probs, -torch.rand(MASK.shape) * MASK


def assert_same_loss_and_gradient(actual, expected, policy_log_probs):
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, policy_log_probs)[0][MASK] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.fixture
def open_loss(tmp_path):
    @contextmanager
    def open_for_algorithm(algorithm, model_type="llama"):
        init_distributed(DistributedContext.from_environment(), timedelta(minutes=1))
        model = peft.get_peft_model(build_model(model_type), peft.LoraConfig(target_modules=["q_proj"]))
        backend = Tokenizer(models.WordLevel({"</s>": 0}, "</s>"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
        parameter_names = list(model.state_dict())
        original_environment = dict(os.environ)
        options = {"beta": BETA, "num_generations": 2, "output_directory": tmp_path}
        with open_policy_loss(algorithm, model, tokenizer, **options) as policy_loss:
            assert list(model.state_dict()) == parameter_names  # TRL added no reference adapter.
            assert dict(os.environ) == original_environment
            yield policy_loss
        assert not PartialState._shared_state
        assert not list(tmp_path.iterdir())

    return open_for_algorithm


# TRL would add the load-balancing loss of a mixture of experts, for which the adapter has no router logits.
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_the_rloo_loss_is_the_policy_gradient(open_loss, model_type):
    policy_log_probs, reference_log_probs = sample_log_probs()
    with open_loss("rloo", model_type) as policy_loss:
        actual = policy_loss.compute_online_loss(policy_log_probs, reference_log_probs, MASK, ADVANTAGES)
    ratio = (policy_log_probs - policy_log_probs.detach()).sum(1).exp()
    assert_same_loss_and_gradient(actual, -(ratio * ADVANTAGES).mean(), policy_log_probs)


def test_the_grpo_loss_is_a_mean_over_sequences_with_a_kl_penalty(open_loss):
    policy_log_probs, reference_log_probs = sample_log_probs()
    with open_loss("grpo") as policy_loss:
        actual = policy_loss.compute_online_loss(policy_log_probs, reference_log_probs, MASK, ADVANTAGES)
    ratio = (policy_log_probs - policy_log_probs.detach()).exp()
    log_ratio = reference_log_probs - policy_log_probs
    token_losses = ratio * (BETA * (log_ratio.exp() - log_ratio - 1) - ADVANTAGES[:, None])
    assert_same_loss_and_gradient(actual, ((token_losses * MASK).sum(1) / MASK.sum(1)).mean(), policy_log_probs)


def test_the_dpo_loss_is_the_sigmoid_loss_of_each_pair(open_loss):
    policy_log_probs, reference_log_probs = sample_log_probs()
    with open_loss("dpo") as policy_loss:
        actual = policy_loss.compute_preference_loss(policy_log_probs, reference_log_probs, MASK)
    chosen, rejected = (policy_log_probs - reference_log_probs).sum(1).chunk(2)
    expected = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()
    assert_same_loss_and_gradient(actual, expected, policy_log_probs)


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "dpo"])
def test_a_loss_sends_no_telemetry_runs_no_collective_and_retains_no_metrics(open_loss, monkeypatch, algorithm):
    def fail_test(*args, **kwargs):
        pytest.fail("TRL sent telemetry or gathered a metric.")

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(base_trainer, "send_telemetry", fail_test)
    monkeypatch.setattr("accelerate.accelerator.gather", fail_test)
    monkeypatch.setattr("accelerate.accelerator.reduce", fail_test)
    with open_loss(algorithm) as policy_loss:
        if algorithm == "dpo":
            policy_loss.compute_preference_loss(*sample_log_probs(), MASK)
        else:
            policy_loss.compute_online_loss(*sample_log_probs(), MASK, ADVANTAGES)
        assert not any(policy_loss._trl_trainer._metrics.values())


def test_the_fused_head_returns_the_log_probabilities_of_capped_logits():
    model = build_model("gemma2", final_logit_softcapping=0.05)
    token_ids = torch.arange(3, 11).view(2, 4)
    labels = token_ids.masked_fill(token_ids == 5, -100)
    logits = model(token_ids).logits[:, :-1]
    expected = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
    add_fused_lm_head(model)
    torch.testing.assert_close(model(input_ids=token_ids, labels=labels, fused_lm_head=True).log_probs, expected)
