"""Specifications of the known GPUs and of the local CPU."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from norglm.errors import UserError
from norglm.io.schemas import PowerBasis

GIB = 2**30
CPU_PROCESS_BYTES = GIB  # Memory of Python and torch, whose CUDA build needs this much even without a GPU.
WATTS_PER_CORE = 6.0  # An assumption; docs/energy.md gives the reasoning.


@dataclass(frozen=True)
class Device:
    """One GPU, or all the CPU cores that a job may use on one node. The fields are stored in `run.json`."""

    name: str
    memory: int
    """Memory size in bytes."""
    watts: float
    """Power of one processor, which is a GPU or a CPU core."""
    power_basis: PowerBasis
    peak_flops: float | None = None
    """Dense bf16 FLOP/s, from the data sheet."""
    bf16: bool = True
    """Whether the hardware computes in bf16 natively."""
    cores: int | None = None
    """Number of CPU cores, or None for a GPU."""
    gpus_per_node: int | None = None
    """Devices in a typical node. This field and both bandwidths are None for a device that is not in `GPUS`."""
    intra_node_bandwidth: float | None = None
    """Bus bandwidth of a large ring collective within one node, in bytes/s per GPU, as nccl-tests defines it."""
    inter_node_bandwidth: float | None = None
    """Bus bandwidth of the same collective over several full nodes. It uses all of a node's network adapters."""

    @property
    def is_gpu(self) -> bool:
        return self.cores is None


def _define_gpu(
    name: str, *, gib: int, watts: float, tflops: float, per_node: int, intra_gb_s: float, inter_gb_s: float
) -> Device:
    return Device(
        name,
        memory=gib * GIB,
        watts=watts,
        power_basis="TDP",
        peak_flops=tflops * 1e12,
        gpus_per_node=per_node,
        intra_node_bandwidth=intra_gb_s * 1e9,
        inter_node_bandwidth=inter_gb_s * 1e9,
    )


# Keyed by the name that torch reports. docs/energy.md cites the power and FLOP rates, docs/clusters.md the bandwidths.
GPUS = {
    "NVIDIA A100-PCIE-40GB": _define_gpu(
        "A100-40G", gib=40, watts=250, tflops=312, per_node=4, intra_gb_s=15, inter_gb_s=10
    ),
    "NVIDIA A100 80GB PCIe": _define_gpu(
        "A100-80G", gib=80, watts=300, tflops=312, per_node=4, intra_gb_s=15, inter_gb_s=10
    ),
    "NVIDIA A100-SXM4-40GB": _define_gpu(
        "A100-40G-SXM", gib=40, watts=400, tflops=312, per_node=4, intra_gb_s=200, inter_gb_s=40
    ),
    "NVIDIA A100-SXM4-80GB": _define_gpu(
        "A100-80G-SXM", gib=80, watts=400, tflops=312, per_node=4, intra_gb_s=200, inter_gb_s=40
    ),
    "NVIDIA H100 80GB HBM3": _define_gpu(
        "H100", gib=80, watts=700, tflops=989, per_node=8, intra_gb_s=360, inter_gb_s=320
    ),
    "NVIDIA H100 PCIe": _define_gpu(
        "H100-PCIe", gib=80, watts=350, tflops=756, per_node=4, intra_gb_s=30, inter_gb_s=20
    ),
    "NVIDIA H200": _define_gpu("H200", gib=140, watts=700, tflops=989, per_node=8, intra_gb_s=360, inter_gb_s=320),
    # 120GB is the memory of the Grace CPU; the GPU has 96 GB.
    "NVIDIA GH200 120GB": _define_gpu(
        "GH200", gib=95, watts=700, tflops=989, per_node=4, intra_gb_s=300, inter_gb_s=90
    ),
    "NVIDIA B200": _define_gpu("B200", gib=178, watts=1000, tflops=2250, per_node=8, intra_gb_s=680, inter_gb_s=375),
    "NVIDIA L40S": _define_gpu("L40S", gib=44, watts=350, tflops=362, per_node=4, intra_gb_s=15, inter_gb_s=10),
    # One of the module's two dies, which Slurm and ROCm each count as a GPU.
    "AMD Instinct MI250X": _define_gpu(
        "MI250X", gib=64, watts=250, tflops=191.5, per_node=8, intra_gb_s=100, inter_gb_s=80
    ),
    "AMD Instinct MI300X": _define_gpu(
        "MI300X", gib=192, watts=750, tflops=1307, per_node=8, intra_gb_s=310, inter_gb_s=310
    ),
}


def get_device_by_name(name: str) -> Device:
    """Return the GPU in `GPUS` with this name, or the local CPU for `cpu`."""
    for device in (*GPUS.values(), get_local_cpu()):
        if device.name.casefold() == name.casefold():
            return device
    names = ", ".join(device.name for device in GPUS.values())
    raise UserError(f"There is no device {name} in the table. Choose cpu or one of: {names}.")


def count_cpu_cores() -> int:
    """Return the number of physical cores, limited by Slurm's affinity mask or a container's quota."""
    import joblib  # It imports NumPy, which takes longer than the rest of `norglm plan`.

    return int(joblib.cpu_count(only_physical_cores=True))


def get_local_cpu() -> Device:
    # Without these instructions bf16 is emulated, several times slower than fp32.
    has_bf16 = not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return Device(
        "CPU",
        memory=psutil.virtual_memory().total,
        watts=WATTS_PER_CORE,
        power_basis="assumed",
        bf16=has_bf16,
        cores=count_cpu_cores(),
    )
