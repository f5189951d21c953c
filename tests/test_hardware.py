import pytest

from norglm.hardware import GPUS, get_device_by_name


@pytest.mark.parametrize("device", GPUS.values(), ids=lambda device: device.name)
def test_every_gpu_has_the_fields_that_planning_needs(device):
    assert get_device_by_name(device.name.lower()) is device
    assert device.is_gpu
    assert device.gpus_per_node in (4, 8)
    assert 1e9 < device.inter_node_bandwidth <= device.intra_node_bandwidth < 1e12


def test_a_lumi_node_adds_up_to_four_mi250x_modules():
    die = get_device_by_name("MI250X")
    assert die.gpus_per_node * die.watts == 4 * 500
    assert die.gpus_per_node * die.peak_flops == 4 * 383e12
