"""Identifiers and power ratings of the GPUs that are visible to torch."""

import dataclasses

import torch

from norglm import hardware
from norglm.energy import sensors
from norglm.hardware import Device


def get_gpu_uuid(index: int) -> str:
    """Return the UUID of the visible GPU `index`, in NVML's format."""
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def get_sensor_id(index: int) -> str:
    """Return the identifier that `sensors` takes: an NVIDIA GPU's UUID, or an AMD GPU's PCI address."""
    if not torch.version.hip:
        return get_gpu_uuid(index)
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def get_gpu_device(index: int) -> Device:
    """Describe the visible GPU `index`. A GPU that is not in `hardware.GPUS` is rated at its power limit."""
    gpu = torch.cuda.get_device_properties(index)
    if gpu.name in hardware.GPUS:
        return dataclasses.replace(hardware.GPUS[gpu.name], memory=gpu.total_memory)
    watts = sensors.read_power_limit(get_sensor_id(index))
    return Device(gpu.name, gpu.total_memory, watts, "power limit", bf16=gpu.major >= 8)
