"""RL stops when the policy diverges or collapses."""

import pytest

from norglm.rlhf.early_stopping import get_early_stop_reason
from tests.pretrain.support import read_metric_column
from tests.rlhf.support import load_rlhf_recipe, run_default_chain


def test_a_diverging_policy_stops_permanently_and_is_not_exported(overrides_before_rl, tmp_path, run_cli):
    overrides = [*overrides_before_rl, "rl.lr=0.3", "rl.steps=30", "rl.max_kl=0.2"]
    result = run_default_chain(overrides)
    logged_steps = read_metric_column(tmp_path / "run", "step")
    assert result.stopped_early.startswith("KL reached")
    assert len(logged_steps) < 10
    assert result.best_step < logged_steps[-1]

    (tmp_path / "run/rl/result.json").unlink()  # As after a kill during the export.
    assert "RL stopped early" in run_cli("rlhf", *overrides).out
    assert read_metric_column(tmp_path / "run", "step") == logged_steps


@pytest.mark.parametrize(
    ("initial_metrics", "final_metrics", "expected_reason"),
    [
        ({}, {"length": 30, "kl": 0.9, "diversity": 0.5}, None),
        ({}, {"length": 19}, "length went from 40.00 to 19.00"),
        ({}, {"length": 81}, "length went"),
        ({}, {"diversity": 0.3}, "diversity went"),
        ({}, {"eos_rate": 0.4}, "eos_rate went"),
        ({"eos_rate": 0.1}, {"eos_rate": 0}, None),
    ],
)
def test_collapse_is_detected_over_a_window_of_steps(initial_metrics, final_metrics, expected_reason):
    config = load_rlhf_recipe([]).rl
    default_metrics = {"kl": 0, "length": 40, "eos_rate": 0.9, "diversity": 0.8}
    initial_steps = [default_metrics | initial_metrics] * 5
    final_step = default_metrics | final_metrics
    assert get_early_stop_reason([*initial_steps, final_step], config) is None

    reason = get_early_stop_reason(initial_steps + [final_step] * 3, config)
    if expected_reason:
        assert reason.startswith(expected_reason)
    else:
        assert reason is None
