"""`norglm doctor`: checks the libraries, devices and tools of this installation."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

import norglm
from norglm import hardware
from norglm.energy import sensors

_LISTED_LIBRARIES = ("torch", "transformers", "deepspeed", "trl", "peft", "accelerate")
_PACKAGES_BY_EXTRA = {"wandb": "wandb", "ray": "ray", "qlora": "bitsandbytes"}


class Finding(NamedTuple):
    state: Literal["ok", "off", "problem"]
    """`problem` would stop a run. `off` costs speed or a feature."""
    subject: str
    detail: str
    fix: str = ""


def run_checks() -> Iterator[Finding]:
    yield Finding("ok", "norglm", f"{norglm.__version__}, Python {platform.python_version()}, {platform.machine()}")
    yield from _check_libraries()
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding("problem", "torch", f"cannot be imported: {error}", "pip install --force-reinstall torch")
        return
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        yield from _check_gpus()
    else:
        yield _diagnose_missing_gpu()
        yield from _check_cpu()
    yield _check_compiler(has_gpu)
    fix = "Run `norglm submit` on a cluster's login node."
    yield _report_feature("Slurm", shutil.which("sbatch"), "no sbatch", fix)


def _report_feature(subject: str, detail: str | None, off_detail: str, fix: str) -> Finding:
    """Return the finding for an optional feature, which is off if `detail` is None."""
    return Finding("ok", subject, detail) if detail else Finding("off", subject, off_detail, fix)


def _get_installed_version(package: str) -> str | None:
    return next((distribution.version for distribution in metadata.distributions(name=package)), None)


def _list_requirements() -> list[Requirement]:
    """Return the requirements without those of extras. They are unknown if norglm runs without being installed."""
    if not _get_installed_version("norglm"):
        return []
    return [
        requirement
        for requirement in map(Requirement, metadata.requires("norglm") or ())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    ]


def _check_libraries() -> Iterator[Finding]:
    for requirement in _list_requirements():
        version = _get_installed_version(requirement.name)
        if not (version and requirement.specifier.contains(version, prereleases=True)):
            detail = f"{version or 'missing'}, but norglm needs {requirement.specifier}"
            fix = f"pip install '{requirement.name}{requirement.specifier}'"
            yield Finding("problem", requirement.name, detail, fix)
        elif requirement.name in _LISTED_LIBRARIES:
            yield Finding("ok", requirement.name, version)
    for extra, package in _PACKAGES_BY_EXTRA.items():
        fix = f"For {extra}: pip install {package}"
        yield _report_feature(package, _get_installed_version(package), "not installed", fix)


def _diagnose_missing_gpu() -> Finding:
    import torch

    if shutil.which("rocm-smi") or shutil.which("amd-smi"):
        fix = "Use a ROCm build of torch, in a job that has a GPU. Check ROCR_VISIBLE_DEVICES."
        return Finding("off", "GPU", "ROCm is installed, but torch detects no GPU", fix)
    if not shutil.which("nvidia-smi"):
        fix = "On a cluster, run this inside a job that has a GPU: srun --gpus 1 norglm doctor"
        return Finding("off", "GPU", "none", fix)
    if not torch.version.cuda:
        return Finding("problem", "GPU", "this torch is built without CUDA", "Install a CUDA build of torch.")
    fix = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a driver for CUDA {torch.version.cuda}."
    return Finding("off", "GPU", "a driver is installed, but torch detects no GPU", fix)


def _check_cpu() -> Iterator[Finding]:
    cpu = hardware.get_local_cpu()
    yield Finding("ok", "CPU", f"{cpu.cores} cores, {cpu.memory / hardware.GIB:.0f} GiB")
    yield _report_feature("bf16", "on" if cpu.bf16 else None, "fp32 is used", "Use a CPU with AVX-512 BF16 or AMX.")
    has_glibc = platform.libc_ver()[0] == "glibc"
    yield _report_feature("memory reuse", "on" if has_glibc else None, "no glibc", "Use a Linux system with glibc.")
    has_sensor = bool(sensors.create_cpu_counters(cpu.cores or 0))
    fix = f"Requires all cores of the machine, and read access to {sensors.POWERCAP_DIRECTORY}/*/energy_uj."
    yield _report_feature("energy sensor", "RAPL" if has_sensor else None, "energy is only estimated", fix)


def _check_gpus() -> Iterator[Finding]:
    import torch
    from torch.backends import cuda

    from norglm.energy import devices

    gpu_indices = range(torch.cuda.device_count())
    for index in gpu_indices:
        gpu = devices.get_gpu_device(index)
        detail = f"{gpu.name}, {gpu.memory / hardware.GIB:.0f} GiB, {gpu.watts:g} W by its {gpu.power_basis}"
        if gpu.watts:
            yield Finding("ok", f"GPU {index}", detail)
        else:
            yield Finding("problem", f"GPU {index}", detail, "Set energy.watts= in each recipe.")

    fix = "Requires an A100 or a newer GPU."
    yield _report_feature("bf16", "on" if devices.get_gpu_device(0).bf16 else None, "fp32 is used", fix)
    query = torch.empty(1, 1, 8, 64, dtype=torch.bfloat16, device="cuda")
    has_flash = cuda.can_use_flash_attention(cuda.SDPAParams(query, query, query, None, 0.0, True, False))
    yield _report_feature("flash attention", "on" if has_flash else None, "a slower kernel is used", fix)

    has_sensor = bool(sensors.create_gpu_counters(list(map(devices.get_sensor_id, gpu_indices))))
    if torch.version.hip:
        sensor_name = "AMD SMI"
        fix = "Requires amdsmi, and both dies of each MI250X."
    else:
        sensor_name = "NVML"
        fix = "Requires an unpartitioned V100 or a newer GPU."
    yield _report_feature("energy sensor", sensor_name if has_sensor else None, "energy is only estimated", fix)

    if not torch.distributed.is_nccl_available():
        yield Finding("problem", "NCCL", "this torch is built without it", "Install an official CUDA build of torch.")


def _check_compiler(has_gpu: bool) -> Finding:
    """Triton builds its launchers with a C compiler, and torch builds its CPU kernels with a C++ compiler."""
    variable = "CC" if has_gpu else "CXX"
    default_compiler = "gcc" if has_gpu else "g++"
    compiler_path = shutil.which(os.environ.get(variable, default_compiler))

    fixes = []
    if not compiler_path:
        fixes.append(f"Install {default_compiler}, load its module, or set {variable}")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        fixes.append("Install Python's headers (python3-dev)")
    # Look for the module, because ROCm and NGC give the distribution another name.
    if has_gpu and not importlib.util.find_spec("triton"):
        fixes.append("pip install triton")
    if fixes:
        fix = f"{'. '.join(fixes)}. Alternatively, set compile=false."
        return Finding("problem" if has_gpu else "off", "compiler", "torch.compile cannot work", fix)
    condition = "by default" if has_gpu else "with compile=true"
    return Finding("ok", "compiler", f"{compiler_path}; compilation is on {condition}")
