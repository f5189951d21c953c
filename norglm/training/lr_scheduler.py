"""The learning rate as a pure function of the step, so that a checkpoint needs no scheduler state."""

import math

from norglm.training.config import ScheduleConfig


def compute_learning_rate(step: int, total_steps: int, peak_learning_rate: float, schedule: ScheduleConfig) -> float:
    """Return the learning rate of `step`, which counts from 1.

    The decay would reach `schedule.final_lr` one step after the last, so no step has a learning rate of 0.
    """
    warmup_steps = math.ceil(round(schedule.warmup_share * total_steps, 6))
    if step <= warmup_steps:
        return peak_learning_rate * step / warmup_steps
    remaining_steps = total_steps - step + 1
    if schedule.name == "cosine":
        factor = (1 - math.cos(math.pi * remaining_steps / (total_steps - warmup_steps))) / 2
    else:
        decay_steps = min(schedule.decay_steps or schedule.decay_share * total_steps, total_steps - warmup_steps)
        factor = min(1.0, remaining_steps / decay_steps)
    return schedule.final_lr + (peak_learning_rate - schedule.final_lr) * factor
