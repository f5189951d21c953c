"""The reward model and the policy match plain training loops, on articles of unequal length."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from norglm.finetune.lora import ATTENTION_TARGETS
from norglm.models import gemma4_classifier
from norglm.rlhf.policy_module import PolicyModule
from tests.pretrain.support import read_metric_column
from tests.rlhf.reference import check_policy, check_reward_model
from tests.rlhf.support import load_rlhf_recipe, run_default_chain


def test_the_reward_model_and_rloo_match_the_reference(finished_run, get_finetuned_model):
    _, overrides = finished_run
    recipe = load_rlhf_recipe(overrides)
    check_reward_model(recipe, get_finetuned_model("gpt2"))
    check_policy(recipe, get_finetuned_model("gpt2"))


def test_dpo_matches_the_reference(overrides_before_rl, get_finetuned_model):
    overrides = [*overrides_before_rl, "rl.algorithm=dpo"]
    run_default_chain(overrides)
    check_policy(load_rlhf_recipe(overrides), get_finetuned_model("gpt2"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", "activation_checkpointing=true rl.temperature=1.2"),
        ("gptj", "rl.samples=3"),
        pytest.param("gemma4_text", "", marks=pytest.mark.slow),
    ],
)
def test_other_architectures_match_the_reference(
    build_overrides, get_finetuned_model, monkeypatch, model_type, settings
):
    if classifier := gemma4_classifier.CLASSES.get(model_type):
        monkeypatch.setattr("tests.rlhf.reference.AutoModelForSequenceClassification", classifier)
        # The reference uses peft's default targets, and it has none for this model type.
        monkeypatch.setitem(ATTENTION_TARGETS, model_type, ["q_proj", "v_proj"])
    overrides = build_overrides(*settings.split(), model_type=model_type)
    run_default_chain(overrides)
    recipe = load_rlhf_recipe(overrides)
    check_reward_model(recipe, get_finetuned_model(model_type))
    check_policy(recipe, get_finetuned_model(model_type))


def test_kl_starts_at_zero_after_lora_finetuning_in_bf16(build_overrides, tmp_path):
    """Disabling the policy's adapter must not also disable that of fine-tuning."""
    run_default_chain(build_overrides("sft.skip=false", "sft.lr=0.05", "lora.dropout=0.3", "precision=bf16"))
    first_kl, *later_kls = read_metric_column(tmp_path / "run", "kl")
    assert first_kl == 0
    assert 0 not in later_kls
    adapter_config = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert adapter_config["base_model_name_or_path"] == str(tmp_path / "run/sft/model")


@pytest.mark.parametrize(("scores", "best_step"), [([0.5, 0.6, 0.9, 0.7], 2), ([0.5, 0.4, 0.5, 0.1], 0)])
def test_the_best_checkpoint_is_exported(overrides_before_rl, tmp_path, monkeypatch, scores, best_step):
    save_if_best = PolicyModule._save_if_best
    input_ids = torch.arange(5, 25)[None]
    logits_by_step = []

    def save_with_fixed_scores(module, step, score):
        logits_by_step.append(module._policy(input_ids=input_ids).logits.detach())
        save_if_best(module, step, scores[step])

    monkeypatch.setattr(PolicyModule, "_save_if_best", save_with_fixed_scores)
    result = run_default_chain(overrides_before_rl)
    assert result.best_step == best_step
    expected_logits = logits_by_step[best_step]
    assert not expected_logits.allclose(logits_by_step[-1], atol=1e-3)
    for auto_class, name in ((AutoModelForCausalLM, "model"), (AutoPeftModelForCausalLM, "adapter")):
        exported_model = auto_class.from_pretrained(tmp_path / "run" / name)
        torch.testing.assert_close(exported_model(input_ids).logits, expected_logits)
    if best_step == 0:
        assert result.verdict.startswith("RL did not help")
        assert result.similarity_before == result.similarity_after
