import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from norglm.energy.records import read_energy_records
from norglm.run.metrics_log import read_metrics
from norglm.training.checkpoint.paths import list_checkpoint_steps
from tests import support

SHELL_METACHARACTERS = "a b; `touch x` $(touch x) 'c' \"d\" #e %j"
GPU_SITE = """
partition: accel
account: nn1234k
time: 12:00:00
gpus_per_node: 4
gpu_type: a100
modules: [CUDA/12.8, "x; touch x"]
pue: 1.1
grid_intensity: 30
"""
TEST_CLUSTER_SITE = f"""
time: 1
gpus_per_node: 0
cores_per_process: 1
pue: 1.1
grid_intensity: 30
environment: {{GLOO_SOCKET_IFNAME: lo}}
command_prefix: env -u PYTHONHOME
python: {sys.executable}
"""


@pytest.fixture
def site_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site.yaml").write_text(GPU_SITE)
    return Path("site.yaml")


def test_a_dry_run_prints_the_job_and_writes_nothing(run_cli, site_path):
    site_path.write_text(GPU_SITE + "options:\n  exclusive:\n")
    script = run_cli("submit", "norgpt-23b", "--site", site_path, "--nodes", 7, "--dry-run").out
    directives = re.findall("^#SBATCH --(.*)", script, re.MULTILINE)
    expected = ["nodes=7", "ntasks-per-node=4", "gpus-per-node=a100:4", "time=12:00:00", "account=nn1234k", "requeue"]
    assert {*expected, "exclusive"} <= set(directives)
    assert "WORLD_SIZE=28" in script and "pue: 1.1" in script and "module load CUDA/12.8" in script
    assert list(Path().iterdir()) == [site_path]


def test_the_shell_does_not_interpret_user_values(run_cli, site_path):
    site_path.write_text(GPU_SITE + f"environment: {json.dumps({'NOTE': SHELL_METACHARACTERS})}\n")
    overrides = [f"out={SHELL_METACHARACTERS}", f"wandb.name={SHELL_METACHARACTERS}"]
    script = run_cli("submit", "norgpt-3b", *overrides, "--site", site_path, "--dry-run").out
    mocks = 'module() { echo "$2"; }; squeue() { :; }; srun() { echo "$NOTE"; cat "${@: -1}"; }; SLURM_JOB_ID=1\n'
    output = subprocess.run(["bash", "-c", mocks + script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[:3] == ["CUDA/12.8", "x; touch x", SHELL_METACHARACTERS]
    assert output.count("`touch x`") == 3
    assert sorted(path.name for path in Path().iterdir()) == [SHELL_METACHARACTERS, "site.yaml"]


@pytest.mark.parametrize(
    ("site_line", "overrides", "message"),
    [
        ("partiton: a", [], "unknown key partiton. Did you mean partition?"),
        ('qos: "a\\n#SBATCH --x"', [], "contains a line break"),
        ("options: {nodes: 2}", [], "options.nodes is a Slurm option that norglm sets"),
        ("processes_per_node: 5", [], "processes_per_node is 5, but gpus_per_node is 4"),
        ("nodes: 3", [], "12 processes"),
        ("", ["data=nowhere"], "is not a prepared corpus"),
        ("gpu: A100-40G", ["architecture.width=30000"], "GiB of memory on each of 4 x A100-40G"),
    ],
)
def test_a_job_that_would_fail_is_rejected_before_submission(run_cli, corpus, site_path, site_line, overrides, message):
    site_path.write_text(GPU_SITE + site_line)
    overrides = support.build_small_overrides(corpus, "run", *overrides)
    assert message in run_cli("submit", "norgpt-tiny", *overrides, "--site", site_path, expected_status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("srun_body", "expected_requeue_count"),
    [
        ("return 75", 1),
        ("save; return 0", 0),
        ("save; return 1", 1),
        ("return 1", 0),
        ("save; return 2", 0),
        ("save; return 3", 0),
        pytest.param("save; until [ -s calls ]; do sleep 0.1; done; return 3", 1, id="time-limit-before-exit"),
    ],
)
def test_the_job_requeues_when_out_of_time_or_after_progress(run_cli, site_path, srun_body, expected_requeue_count):
    script = run_cli("submit", "norgpt-3b", "out=run", "--site", site_path, "--dry-run").out
    remaining_seconds = 7 if "until" in srun_body else 30  # The timer fires 5 seconds before the limit.
    mocks = f"""
        module() {{ :; }}; scontrol() {{ echo "$@" >> calls; }}; save() {{ mkdir -p run/checkpoints/step-1; }}
        srun() {{ {srun_body}; }}; SLURM_JOB_ID=1; SLURM_JOB_END_TIME=$(($(date +%s) + {remaining_seconds}))
        touch calls
    """
    subprocess.run(["bash", "-c", mocks + script], check=False, timeout=20)
    assert Path("calls").read_text() == "requeue 1\n" * expected_requeue_count


@pytest.mark.slow
def test_a_two_node_job_requeues_at_its_limit_saves_on_scancel_and_finishes_on_one_node(
    slurm_environment, run_cli, corpus, site_path, monkeypatch
):
    for name in ("SLURM_CONF", "PATH"):
        monkeypatch.setenv(name, slurm_environment[name])
    site_path.write_text(TEST_CLUSTER_SITE)
    run_directory = Path(SHELL_METACHARACTERS)

    def submit_run(step_count, node_count, expected_status=0):
        overrides = support.build_small_overrides(
            corpus, run_directory, f"train.steps={step_count}", "checkpoint.every=1e6"
        )
        options = ["--site", site_path, "--nodes", node_count]
        return run_cli("submit", "norgpt-tiny", *overrides, *options, expected_status=expected_status)

    def read_logs():
        return "".join(path.read_text() for path in run_directory.glob("slurm/*.log"))

    def read_logged_steps():
        return [record["step"] for record in read_metrics(run_directory)]

    def has_resumed_training():
        return "Resuming from" in read_logs() and read_logged_steps()[-1] > list_checkpoint_steps(run_directory)[-1]

    def wait_for_empty_queue():
        support.wait_until(lambda: not support.run_command(["squeue", "--noheader"]).stdout, 200, read_logs, 0.5)

    job_id = re.search(r"job (\d+)", submit_run(10**6, node_count=2).out)[1]
    assert "is already queued" in submit_run(10**6, node_count=1, expected_status=2).err
    support.wait_until(has_resumed_training, 240, read_logs, 0.5)
    support.run_command(["scancel", job_id])
    wait_for_empty_queue()
    assert re.findall(r"stopped because of ([\w ]+)\.", read_logs()) == ["the deadline", "SIGTERM"]
    saved_step = list_checkpoint_steps(run_directory)[-1]
    assert read_logged_steps() == list(range(1, saved_step + 1))

    submit_run(saved_step + 2, node_count=1)
    wait_for_empty_queue()
    assert (run_directory / "result.json").exists(), read_logs()
    # Two launches on two nodes, and one launch on one node.
    assert [(record.pue, record.grid.intensity) for record in read_energy_records(run_directory)] == [(1.1, 30)] * 5
    assert sorted(path.name for path in Path().iterdir()) == [SHELL_METACHARACTERS, "site.yaml"]
    energy = json.loads(run_cli("energy", run_directory, "--json").out)["runs"][0]
    assert energy["kg_co2e"] == pytest.approx(0.03 * energy["kwh"])
