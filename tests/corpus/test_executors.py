import gzip
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from norglm.corpus import pipeline
from norglm.corpus.config import CorpusRecipe
from norglm.corpus.executors.executor import TaskExecutor
from norglm.energy.records import read_energy_records
from norglm.errors import UserError
from tests import support
from tests.corpus.support import (
    find_rewritten_files,
    get_modification_times,
    make_articles,
    read_corpus_files,
    read_manifest,
    write_jsonl,
)

OVERRIDES = ("input=raw", "tokenizer.vocab_size=400", "decontaminate.against=task.jsonl")
RUN_INFO = SimpleNamespace(id="0" * 32, attempts=1)


@pytest.fixture
def expected_files(run_prepare):
    """The corpus that a single process builds from three files with duplicates and contaminated documents."""
    write_jsonl("raw/news-2.jsonl", make_articles(180, 260))
    write_jsonl("task.jsonl", make_articles(0, 3))
    run_prepare(*OVERRIDES, "out=reference")
    assert read_manifest("reference").documents.dropped == {"contaminated": 3, "exact_duplicate": 20}
    return read_corpus_files("reference")


def build_prepare_command(*overrides):
    return support.build_command("prepare", "corpus", *OVERRIDES, *overrides)


def create_shell_task(script):
    """Return a picklable task in whose `script` $PPID is the worker."""
    return partial(subprocess.run, ["sh", "-c", script], check=True)


def find_filter_records():
    return list(Path("data/steps/filter").glob("*/[!.]*.json"))


def wait_for_exit(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    support.wait_until(lambda: not any(map(is_running, processes)))


def test_local_workers_write_identical_bytes(run_prepare, expected_files, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_DOCUMENTS_TO_MATCH_IN_PROCESS", 0)
    stderr = run_prepare(*OVERRIDES, "workers=3").err
    assert read_corpus_files("data") == expected_files
    assert "matching 15/15" in stderr and "INFO" not in stderr
    assert not Path("data/logs").exists()


def test_one_worker_is_metered_as_one_core(run_prepare, monkeypatch):
    monkeypatch.setattr("norglm.hardware.count_cpu_cores", lambda: 16)
    run_prepare("input=raw", "workers=1")
    assert [record.processors for record in read_energy_records(Path("data"))] == [1]


def test_task_failures_and_killed_processes_are_reported(tmp_path):
    recipe = CorpusRecipe(input=["unused"], out=str(tmp_path), workers=2)
    with TaskExecutor(recipe, partition_count=2) as executor, executor.attach_to_run(RUN_INFO):
        with pytest.raises(UserError, match=r"(?s)A worker failed.*CalledProcessError"):
            executor.run_tasks("exception", [create_shell_task("exit 1")])
        with pytest.raises(UserError, match=r"No such file.*missing\.jsonl"):
            executor.run_tasks("os-error", [(tmp_path / "missing.jsonl").read_bytes])
        with pytest.raises(UserError, match="A worker was killed"):
            executor.run_tasks("killed-worker", [create_shell_task("kill -9 $PPID"), create_shell_task("true")])

        pid_path = tmp_path / "worker.pid"
        kill_driver = create_shell_task(f"echo $PPID > {pid_path}; kill -9 {executor._driver.pid}; sleep 600")
        with pytest.raises(UserError, match="The local executor stopped in step killed-driver"):
            executor.run_tasks("killed-driver", [kill_driver])
    worker_pid = int(pid_path.read_text())
    wait_for_exit([process for process in psutil.process_iter() if process.pid == worker_pid])


@pytest.mark.slow
def test_ray_writes_identical_bytes(run_prepare, expected_files):
    run_prepare(*OVERRIDES, "executor=ray", "workers=2")
    assert read_corpus_files("data") == expected_files
    assert len(list(Path("data/energy").glob("*-filtering-*"))) == 4


@pytest.mark.slow
def test_ray_retries_a_crashed_worker_three_times(tmp_path):
    recipe = CorpusRecipe(input=["unused"], out=str(tmp_path), executor="ray", workers=1)
    crash_once = f"test -e {tmp_path}/crashed || {{ touch {tmp_path}/crashed; kill -9 $PPID; }}"
    with TaskExecutor(recipe, partition_count=1) as executor, executor.attach_to_run(RUN_INFO):
        executor.run_tasks("transient", [create_shell_task(crash_once)])
        with pytest.raises(UserError, match="A worker was killed"):
            executor.run_tasks("permanent", [create_shell_task(f"echo crash >> {tmp_path}/log; kill -9 $PPID")])
    assert (tmp_path / "crashed").exists()
    assert (tmp_path / "log").read_text().split() == ["crash"] * 4


@pytest.mark.slow
def test_slurm_writes_identical_bytes_and_quotes_paths(
    run_prepare, expected_files, slurm_environment, tmp_path_factory, monkeypatch
):
    output_directory = "a b; $(touch x) 'c' \"d\" %j"
    site_directory = tmp_path_factory.mktemp("site")
    log_line = "$FROM_SITE $FROM_SHELL $FROM_OPTION $SLURM_ARRAY_TASK_ID"
    (site_directory / "image.sh").write_text(f'echo "{log_line}" >> {site_directory}/log; exec "$@"')
    site = {
        "time": 1,
        "gpus_per_node": 4,
        "partition": "gpus",
        "pue": 1.1,
        "environment": {"FROM_SITE": "$(touch x)"},
        "command_prefix": "bash {container}",
        "python": sys.executable,
        "prepare": {"partition": "work", "max_array_size": 2, "options": {"export": "ALL,FROM_OPTION=b"}},
    }
    (site_directory / "site.yaml").write_text(json.dumps(site))
    site_overrides = [f"slurm.site={site_directory}/site.yaml", f"slurm.container={site_directory}/image.sh"]
    for name, value in (slurm_environment | {"SBATCH_EXPORT": "NONE", "FROM_SHELL": "a"}).items():
        monkeypatch.setenv(name, value)

    run_prepare(
        *OVERRIDES, f"out={output_directory}", "executor=slurm", "workers=2", "tokenizer.cores=2", *site_overrides
    )
    assert read_corpus_files(output_directory) == expected_files
    assert set((site_directory / "log").read_text().splitlines()) == {"$(touch x) a b 0", "$(touch x) a b 1"}
    assert sorted(path.name for path in Path().iterdir()) == [output_directory, "raw", "reference", "task.jsonl"]
    energy_records = read_energy_records(Path(output_directory))
    assert {record.pue for record in energy_records} == {1.1}
    assert 2 in [record.processors for record in energy_records]

    stderr = run_prepare(*OVERRIDES, "executor=slurm", "slurm.partition=nowhere", expected_status=2).err
    assert "invalid partition" in stderr and "Traceback" not in stderr


@pytest.mark.slow
def test_killing_the_command_cancels_its_slurm_jobs(run_prepare, slurm_environment):
    def list_queued_jobs():
        return support.run_command(["squeue", "--noheader"], env=slurm_environment).stdout

    write_jsonl("task.jsonl", make_articles(0, 3))
    command = build_prepare_command("out=data", "executor=slurm", "tokenizer.cores=1", "slurm.options.hold=null")
    with subprocess.Popen(command, env=slurm_environment) as process:
        support.wait_until(list_queued_jobs)
        process.kill()
    support.wait_until(lambda: not list_queued_jobs())
    assert not Path("data/steps/filter").exists()


def test_a_corrupt_file_is_reported_and_completed_work_is_kept(run_prepare):
    compressed = gzip.compress("".join(json.dumps(record) + "\n" for record in make_articles(200, 900)).encode())
    write_jsonl("raw/news-0.jsonl", make_articles(1000, 2000))
    Path("raw/z.jsonl.gz").write_bytes(compressed[:-50])
    # With more workers, the corruption could be found before the other file is complete.
    assert "z.jsonl.gz is corrupt" in run_prepare("input=raw", "workers=1", expected_status=2).err
    previous_times = get_modification_times()
    assert "steps/filter/raw/news-0.parquet" in previous_times and not Path("data/manifest.json").exists()
    Path("raw/z.jsonl.gz").write_bytes(compressed)
    run_prepare("input=raw")
    assert read_manifest().documents.kept == 1800
    assert not find_rewritten_files(previous_times) & previous_times.keys()


@pytest.mark.slow
def test_killed_launches_leave_no_process_and_resume_without_repeating_a_file(run_prepare):
    write_jsonl("task.jsonl", make_articles(0, 3))
    for index in range(14):
        write_jsonl(f"raw/more-{index}.jsonl", make_articles(1000 * index + 200, 1000 * index + 230) * 100)

    completed_times = {}
    for victim in ("command", "workers"):
        command = build_prepare_command("out=data", "workers=2")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                support.wait_until(lambda: len(find_filter_records()) > len(completed_times), poll_interval=0.005)
                (driver,) = psutil.Process(process.pid).children()
                workers = driver.children()
                for victim_process in [process] if victim == "command" else workers[:1]:
                    victim_process.kill()
                _, stderr = process.communicate(timeout=60)
            finally:
                process.kill()
        assert victim == "command" or (process.returncode == 2 and "A worker was killed" in stderr)
        wait_for_exit([driver, *workers])
        modification_times = get_modification_times()
        for record_path in find_filter_records():
            name = f"steps/filter/raw/{record_path.stem}.parquet"
            completed_times.setdefault(name, modification_times[name])

    assert 1 < len(completed_times) < 16
    run_prepare(*OVERRIDES)
    assert not find_rewritten_files(completed_times) & completed_times.keys()
    run_prepare(*OVERRIDES, "out=uninterrupted")
    assert read_corpus_files("data") == read_corpus_files("uninterrupted")
