"""The documented installation into a container, on Python 3.12.

The container's torch is a distribution with metadata only, so the test downloads no CUDA libraries.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, run_command, write_news_items

pytestmark = pytest.mark.slow

NGC_26_05_TORCH = "2.12.0a0+5aff3928d8.nv26.5"
NGC_25_06_TORCH = "2.8.0a0+5228986c39.nv25.6"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """A virtual environment of Python 3.12."""
    directory = tmp_path_factory.mktemp("container")
    command = ["env", "PYENV_VERSION=3.12", "python3.12"]
    if subprocess.run([*command, "--version"], capture_output=True).returncode:
        pytest.skip("needs python3.12 on PATH or in pyenv")
    run_command([*command, "-m", "venv", directory])
    return directory


def build_environment(container):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return environment | {"PATH": f"{container}/bin:{os.environ['PATH']}", "PIP_COMPILE": "false"}


def run_documented_installation(container, torch_version, expected_status):
    metadata_path = container / "lib/python3.12/site-packages/torch.dist-info/METADATA"
    metadata_path.parent.mkdir(exist_ok=True)
    metadata_path.write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch_version}\n")
    commands = re.search(r"%post\n(.*?)```", (ROOT / "docs/installing.md").read_text(), re.DOTALL)[1]
    commands = commands.replace("/opt/norglm", str(ROOT)).replace("/opt/", f"{container}/")
    process = run_command(["sh", "-ec", commands], expected_status, env=build_environment(container))
    packages = run_command([container / "bin/pip", "list", "--format=freeze"], env=build_environment(container)).stdout
    assert re.findall(r"^torch==(.*)", packages, re.MULTILINE) == [torch_version]
    return process


def test_a_torch_that_is_too_old_fails_the_installation_and_is_not_replaced(container):
    process = run_documented_installation(container, NGC_25_06_TORCH, expected_status=1)
    assert "depends on torch>=" in process.stdout + process.stderr


def test_norglm_installs_and_runs_on_python_3_12_with_the_containers_torch(container, tmp_path):
    run_documented_installation(container, NGC_26_05_TORCH, expected_status=0)
    write_news_items(tmp_path / "news.jsonl", range(30))
    for command in (
        f"python3 -m compileall -q {container}/lib/python3.12/site-packages/norglm",
        "norglm prepare corpus input=news.jsonl out=data tokenizer.vocab_size=400 workers=1",
        "norglm plan norgpt-3b-fast --gpu MI250X --gpus 32",
        "norglm submit norgpt-3b-fast --site lumi --container image.sif --dry-run",
    ):
        run_command(command.split(), cwd=tmp_path, env=build_environment(container))
    assert Path(tmp_path, "data/manifest.json").is_file()
