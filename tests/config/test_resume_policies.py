"""Every config field declares whether it may change when a run is resumed."""

import pytest

from norglm.config.base import Config, Free, Recipe, ResumePolicy
from norglm.config.fields import get_keys_with_policy, get_resume_policies
from norglm.config.serialization import dump_recipe
from norglm.errors import UserError
from norglm.io.schemas import RunInfo
from norglm.registry import STAGES, load_any_recipe
from norglm.rlhf.config import RlhfRecipe
from norglm.run.metrics_log import append_metrics
from norglm.training.resume import check_resumable, load_previous_launch


@pytest.mark.parametrize("stage", STAGES)
def test_every_field_has_a_policy(stage):
    policies = get_resume_policies(STAGES[stage].recipe_class)
    unclassified_keys = [key for key, policy in policies.items() if policy is None]
    assert not unclassified_keys, "Wrap each type in Fixed, FixedByContent, Free or Metadata from norglm.config.base."


def test_a_field_without_a_policy_is_detected():
    class InnerConfig(Config):
        value: int = 0

    class OuterRecipe(Recipe):
        classified: Free[InnerConfig]
        unclassified: InnerConfig

    policies = get_resume_policies(OuterRecipe)
    assert (policies["classified.value"], policies["unclassified.value"]) == (ResumePolicy.FREE, None)


def test_rlhf_checks_each_fixed_key_at_one_of_its_steps():
    from norglm.rlhf.preflight import RESUME_RULES

    checked_keys = {"stage", *(key for keys in RESUME_RULES.keys_by_step.values() for key in keys)}
    fixed_keys = get_keys_with_policy(RlhfRecipe, ResumePolicy.FIXED)
    assert [key for key in fixed_keys if checked_keys.isdisjoint({key, key.partition(".")[0]})] == []


@pytest.mark.parametrize(
    ("name", "fixed_override"),
    [("norgpt-tiny", "fp8=true"), ("norgpt-tiny", "weights.languages.nn=2"), ("lora-summarization", "lora.alpha=4")],
)
def test_only_a_fixed_field_prevents_resuming(tmp_path, name, fixed_override):
    def check_resume(*overrides):
        recipe = load_any_recipe(name, [f"out={tmp_path}", *overrides])
        check_resumable(recipe, load_previous_launch(recipe), 5, content_differences=[])

    stored_recipe = load_any_recipe(name, [f"out={tmp_path}"])
    (tmp_path / "recipe.yaml").write_text(dump_recipe(stored_recipe))
    run_info = RunInfo(stage=stored_recipe.stage, id="1", created="", attempts=1, versions={}, hardware={}, inputs={})
    run_info.write(tmp_path / "run.json")
    append_metrics(tmp_path, [{"step": 1}])
    check_resume("zero.stage=1", "train.micro_batch=1", "energy.pue=1.1")
    with pytest.raises(UserError, match=f"{fixed_override.partition('=')[0]} was"):
        check_resume(fixed_override)
