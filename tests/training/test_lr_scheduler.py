import pytest

from norglm.training.config import ScheduleConfig
from norglm.training.lr_scheduler import compute_learning_rate


@pytest.mark.parametrize(
    ("name", "expected_by_step"),
    [
        ("cosine", {1: 1, 10: 10, 11: 10, 41: 7.75, 56: 5.5, 100: 1.0027}),
        ("wsd", {5: 5, 11: 10, 81: 10, 91: 5.5, 100: 1.45}),
    ],
)
def test_the_learning_rate_warms_up_and_decays(name, expected_by_step):
    schedule = ScheduleConfig(name=name, warmup_share=0.1, decay_share=0.2, final_lr=1)
    actual_by_step = {step: compute_learning_rate(step, 100, 10, schedule) for step in expected_by_step}
    assert actual_by_step == pytest.approx(expected_by_step, abs=1e-4)


def test_decay_steps_overrides_decay_share():
    schedule = ScheduleConfig(name="wsd", decay_share=0.9, decay_steps=4)
    assert [compute_learning_rate(step, 100, 8, schedule) for step in range(96, 101)] == [8, 8, 6, 4, 2]
    with pytest.raises(ValueError, match=r"decay_steps needs schedule\.name=wsd"):
        ScheduleConfig(decay_steps=4)
