"""RLHF with a GPU's attention kernels."""

import pytest

from tests.pretrain.support import read_metric_column
from tests.rlhf.reference import check_policy, check_reward_model
from tests.rlhf.support import build_small_overrides, finetune_model, load_rlhf_recipe, run_default_chain

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("model_type", "algorithm"), [("gpt2", "rloo"), ("llama", "dpo")])
def test_rlhf_matches_the_reference_and_starts_at_zero_kl(get_base_model, tmp_path, model_type, algorithm):
    model = finetune_model(get_base_model(model_type), tmp_path)
    encoder = get_base_model("bert")
    overrides = build_small_overrides(model, encoder, tmp_path, tmp_path / "fp32", f"rl.algorithm={algorithm}")
    run_default_chain(overrides)
    recipe = load_rlhf_recipe(overrides)
    check_reward_model(recipe, model)
    check_policy(recipe, model)

    run_default_chain([*overrides, "precision=bf16", f"out={tmp_path}/bf16"])
    assert read_metric_column(tmp_path / "bf16", "kl")[0] == pytest.approx(0, abs=1e-3)
