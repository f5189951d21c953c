import math

import numpy as np
import pytest

from norglm.training.loss_spikes import LossSpikeDetector


def find_spikes(losses, previous_losses=()):
    detector = LossSpikeDetector(previous_losses)
    return [index for index, loss in enumerate(losses) if detector.detect_spike(loss)]


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_only_an_increase_far_above_the_noise_is_a_spike(noise):
    losses = (2.5 + 8 / np.sqrt(np.arange(1, 2001)) + np.random.default_rng(0).normal(0, noise, 2000)).tolist()
    assert find_spikes(losses) == []
    losses[300] += 15 * noise
    losses[600] -= 15 * noise
    losses[900] = None
    losses[901] = math.nan
    losses[902] += 15 * noise
    assert find_spikes(losses) == [300, 901, 902]
    assert find_spikes(losses[300:], previous_losses=losses[:300]) == [0, 601, 602]


def test_a_converged_loss_has_no_spike_from_a_negligible_increase():
    assert find_spikes([0.0] * 50 + [0.01, 0.0, 1.0]) == [52]
