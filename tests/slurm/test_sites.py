"""The shipped sites, command prefixes, and Slurm failures."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from norglm.errors import UserError
from norglm.slurm import client
from norglm.slurm.config import PrepareSlurmConfig, SlurmConfig
from norglm.slurm.sites import load_site

IMAGE = "my image; $(touch x) `touch x` 'a'.sif"
# `srun` runs one task. The container runtime records its arguments, and runs those after the image.
MOCK_FUNCTIONS = """
SLURM_JOB_ID=1; export SLURM_PROCID=5 SLURM_LOCALID=1
squeue() { :; }
module() { echo "$2" >> modules; EBROOTLIBFABRIC="/host/lib fabric"; EBROOTAWSMINOFIMINNCCL=/host/plugin; }
srun() { while [[ $1 = --* ]]; do echo "$1" >> srun-options; shift; done; "$@"; }
"""
MOCK_RUNTIME = 'printf "%s\\n" "$@" > runtime-arguments; until [[ $1 = *.sif ]]; do shift; done; shift; exec "$@"'


@pytest.fixture
def write_executable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()

    def write_script(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write_script


@pytest.fixture
def run_job_script(run_cli, write_executable):
    """Run a site's job script under bash. Return its directives, and the interpreter's arguments and environment."""
    for runtime in ("apptainer", "singularity"):
        write_executable(runtime, MOCK_RUNTIME)
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    write_executable("python3", f'exec {sys.executable} -c "{report}" "$@"')

    def run_script(site, *arguments):
        options = ["--site", site, "--account", "project", "--container", IMAGE, "--nodes", 2, "--dry-run"]
        script = run_cli("submit", "norgpt-3b-fast", "out=run", *arguments, *options).out
        output = subprocess.check_output(["bash", "-c", MOCK_FUNCTIONS + script], text=True)
        assert not Path("x").exists()
        return dict(re.findall("^#SBATCH --([^=\n]*)=(.*)", script, re.MULTILINE)), *json.loads(output)

    return run_script


def read_lines(name):
    return Path(name).read_text().splitlines()


def test_olivia_runs_the_containers_python_with_the_network_configured(run_job_script, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/image/lib")
    directives, arguments, environment = run_job_script("olivia", "site.time=2:00:00")
    expected = {"partition": "accel", "account": "project", "gpus-per-node": "4", "time": "2:00:00"}
    assert expected.items() <= directives.items()
    assert arguments == ["-m", "norglm", "pretrain", str(Path("run/slurm/1.yaml").absolute())]
    assert {"--nv", "/host/lib fabric/lib:/opt/libfabric/lib", IMAGE} <= set(read_lines("runtime-arguments"))
    expected = {"RANK": "5", "WORLD_SIZE": "8", "NCCL_PROTO": "^LL128", "FI_CXI_RDZV_PROTO": "alt_read"}
    assert expected.items() <= environment.items()
    assert environment["LD_LIBRARY_PATH"] == "/opt/aws-ofi-nccl/lib:/opt/libfabric/lib:/usr/lib64:/image/lib"


def test_lumi_requests_only_usable_cores_and_records_the_finnish_grid(run_job_script):
    directives, _, environment = run_job_script("lumi")
    assert int(directives["ntasks-per-node"]) * int(directives["cpus-per-task"]) == 56
    assert environment["WORLD_SIZE"] == "16"
    assert read_lines("runtime-arguments")[:3] == ["run", IMAGE, "python3"]
    assert read_lines("modules") == ["Local-LAIF", "lumi-aif-singularity-bindings"]
    masks = [int(mask, 16) for mask in re.findall("0x[0-9a-f]+", Path("srun-options").read_text())]
    assert [mask.bit_count() for mask in masks] == [7] * 8
    assert sum(masks) == int("fe" * 8, 16)  # The first core of every eight is reserved.
    assert "Finland" in Path("run/slurm/1.yaml").read_text()


def test_the_default_core_count_fits_lumi(tmp_path):
    (tmp_path / "site.yaml").write_text("time: 1\ngpus_per_node: 8\n")
    site = load_site(str(tmp_path / "site.yaml"))
    assert site.local_world_size * site.cores_per_process <= 56


def test_gpus_per_task_does_not_hide_the_other_gpus(run_job_script):
    run_job_script("olivia", "site.options.gpus-per-task=1")
    assert "--gpu-bind=none" in read_lines("srun-options")


def test_an_unset_variable_in_the_prefix_ends_the_job():
    config = SlurmConfig(command_prefix="echo ${NORGLM_UNSET}/lib")
    process = subprocess.run(["bash", "-c", client.format_python_command(config, [])], capture_output=True, text=True)
    assert (process.returncode != 0, process.stdout) == (True, "")
    assert "NORGLM_UNSET" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--site saga", "There is no site saga. Give a YAML file or one of: lumi, olivia."),
        ("--site lumi", "container is not set"),
        ("--site lumi --container missing.sif", "missing.sif, which does not exist"),
        ("--site lumi --container a.sif site.command_prefix=nice", "command_prefix has no {container}"),
        ("--site lumi site.tiem=1", "Did you mean time?"),
    ],
)
def test_an_incomplete_site_is_rejected(run_cli, arguments, message):
    assert message in run_cli("submit", "norgpt-3b-fast", *arguments.split(), expected_status=2).err


def test_a_copied_site_can_be_extended(run_cli, tmp_path):
    run_cli("init", tmp_path)
    assert sorted(path.name for path in (tmp_path / "sites").iterdir()) == ["lumi.yaml", "olivia.yaml"]
    (tmp_path / "sites/mine.yaml").write_text("extends: lumi\naccount: project\n")
    assert load_site(str(tmp_path / "sites/mine.yaml")) == load_site("lumi", ["account=project"])


def test_prepare_takes_the_recipes_keys_then_the_prepare_section_then_the_site():
    site = load_site("olivia", ["account=project", "container=arm.sif", "options.exclusive=null"])
    config = site.apply_prepare_defaults(PrepareSlurmConfig(container="x86.sif", environment={"NAME": "value"}))
    assert (config.account, config.partition, config.modules) == ("project", "small", [])
    assert (config.time, config.options) == (None, {})
    assert config.environment == site.environment | {"NAME": "value"}
    assert client.format_python_command(config, []) == "apptainer exec --bind /cluster x86.sif python3"


def test_a_failing_squeue_is_an_error_after_the_timeout(write_executable):
    write_executable("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    with pytest.raises(UserError, match=r"state of job name is unknown: Unable to contact"):
        client.is_queued("name", timeout_seconds=0.1)


@pytest.mark.parametrize(("output", "expected"), [("", False), ("123", True)])
def test_a_transient_squeue_failure_is_retried(write_executable, output, expected):
    write_executable("squeue", f"[ -e failed ] || {{ touch failed; exit 1; }}; echo {output}")
    assert client.is_queued("name", timeout_seconds=60) is expected
