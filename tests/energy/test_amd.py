"""AMD's counters, against a mock of the amdsmi 7.0 interface and of a node's sysfs with two MI250X modules."""

import sys
from types import SimpleNamespace

import pytest
import torch

from norglm.energy import amd, devices
from norglm.energy.config import EnergyConfig
from norglm.energy.monitor import track_energy
from norglm.energy.records import read_energy_records
from norglm.hardware import get_device_by_name

DIES = ["0000:c1:00.0", "0000:c6:00.0", "0000:c9:00.0", "0000:ce:00.0"]
MI300X = "0000:05:00.0"
MICROJOULES_PER_TICK = 15.3
TICKS_PER_KWH = 3.6e12 / MICROJOULES_PER_TICK


class AmdSmiException(Exception):
    pass


@pytest.fixture
def ticks(tmp_path, monkeypatch):
    """Return the accumulators by PCI address. One secondary die reports zero, and the other an error."""
    accumulators = {DIES[0]: 1000, DIES[1]: 0, DIES[2]: 2000, MI300X: 3000}
    for address in [*DIES, MI300X]:
        hwmon_directory = tmp_path / "amdgpu" / address / "hwmon/hwmon1"
        hwmon_directory.mkdir(parents=True)
        (tmp_path / "amdgpu" / address / "device").write_text("0x7408\n" if address in DIES else "0x74a1\n")
        if accumulators.get(address):
            (hwmon_directory / "power1_cap").write_text("560000000\n")

    def get_energy_count(handle):
        if handle not in accumulators:
            raise AmdSmiException
        return {"energy_accumulator": accumulators[handle], "counter_resolution": MICROJOULES_PER_TICK}

    amdsmi = SimpleNamespace(
        AmdSmiException=AmdSmiException,
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=str,
        amdsmi_get_energy_count=get_energy_count,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setattr(amd, "DRIVER_DIRECTORY", tmp_path / "amdgpu")
    return accumulators


def measure_energy(run_directory, ticks, addresses):
    with track_energy(run_directory, 1, "node", EnergyConfig(), get_device_by_name("MI250X"), addresses):
        for address, kwh in {DIES[0]: 1, DIES[2]: 2, MI300X: 4}.items():
            ticks[address] += kwh * TICKS_PER_KWH
    (record,) = read_energy_records(run_directory)
    assert record.processors == len(addresses)
    return record.measured_kwh


@pytest.mark.parametrize(
    ("addresses", "expected_kwh"),
    [(DIES, 3), (DIES[2:], 2), ([MI300X], 4), (DIES[:1], None), (DIES[1:3], None), (DIES[:3], None)],
)
def test_each_module_counts_once_and_only_if_the_job_has_all_its_dies(tmp_path, ticks, addresses, expected_kwh):
    assert measure_energy(tmp_path, ticks, addresses) == pytest.approx(expected_kwh)


def test_without_amdsmi_energy_is_only_estimated(tmp_path, ticks, monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    assert measure_energy(tmp_path, ticks, DIES) is None


@pytest.mark.parametrize(
    ("name", "bus_id", "expected"),
    [
        ("AMD Instinct MI250X", 0xC6, (250, "TDP")),
        ("AMD Instinct MI250X / MI250", 0xC6, (280, "power limit")),
        ("AMD Radeon Graphics", 0x05, (560, "power limit")),
    ],
)
def test_an_amd_gpu_has_a_power_rating(ticks, monkeypatch, name, bus_id, expected):
    gpu = SimpleNamespace(name=name, total_memory=1, major=9, pci_domain_id=0, pci_bus_id=bus_id, pci_device_id=0)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    device = devices.get_gpu_device(0)
    assert (device.watts, device.power_basis) == expected
