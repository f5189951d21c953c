import csv
import io
import json
import shutil
import time
from dataclasses import replace
from unittest import mock

import pynvml
import pytest

from norglm import api
from norglm.energy import monitor, sensors
from norglm.energy.config import EnergyConfig
from norglm.energy.estimate import NORWAY_GRID
from norglm.energy.monitor import EnergyReader, track_energy
from norglm.energy.records import (
    EnergyRecord,
    TrainingProgress,
    compute_total_kwh,
    get_progress_path,
    read_energy_records,
)
from norglm.hardware import get_device_by_name, get_local_cpu
from norglm.run.metrics_log import read_metrics
from tests import support

TABLE_11 = [(207.42, 6, 250, 492), (648.22, 4, 300, 1229), (539.36, 4, 300, 1023), (1893.75, 28, 300, 25_134)]
TABLE_12 = [(12.69, 4, 300, 24), (9.00, 4, 300, 17), (109.67, 4, 300, 208), (98.15, 4, 300, 186), (306.84, 4, 300, 581)]


def write_record(run_directory, attempt, node, started_hour, hours, **changes):
    record = EnergyRecord(
        id=f"{run_directory.name}-{attempt}-{node}",
        attempt=attempt,
        node=node,
        started=3600 * started_hour,
        seconds=3600 * hours,
        device="H100",
        processors=2,
        watts=500,
        power_basis="TDP",
        pue=1.2,
        grid=NORWAY_GRID,
    )
    record.model_copy(update=changes).write(run_directory / "energy" / f"attempt-{attempt}-{node}.json")


def get_report(run_cli, *arguments):
    return json.loads(run_cli("energy", *arguments, "--json").out)


@pytest.fixture
def nvml_counters(monkeypatch):
    """Mock NVML with three GPUs, and return their mutable counters in millijoules."""
    counters = {"GPU-a": 5e9, "GPU-b": 7e9, "GPU-c": 0}

    def get_handle(uuid):
        if uuid not in counters:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", get_handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", counters.__getitem__)
    return counters


@pytest.mark.parametrize(("hours", "gpus", "watts", "expected_kwh"), TABLE_11 + TABLE_12)
def test_the_estimate_matches_the_papers_tables(run_cli, hours, gpus, watts, expected_kwh):
    assert get_report(run_cli, "--hours", hours, "--processors", gpus, "--tdp", watts)["kwh"] == pytest.approx(
        expected_kwh, abs=1
    )


def test_the_record_is_updated_during_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "WRITE_INTERVAL_SECONDS", 0.01)
    with track_energy(tmp_path, 1, "node", EnergyConfig(), get_device_by_name("A100-80G"), ["GPU-a", "GPU-b"]):
        support.wait_until(lambda: read_energy_records(tmp_path)[0].seconds > 0.1)
    (record,) = read_energy_records(tmp_path)
    assert record.kwh == pytest.approx(record.seconds / 3600 * 2 * 300 * 1.58 / 1000)


def test_nodes_and_launches_are_summed_without_queue_time(run_cli, tmp_path):
    for attempt, node, started in [(1, "a", 10), (1, "b", 10), (2, "a", 50), (2, "b", 50)]:
        write_record(tmp_path, attempt, node, started, 1)
    TrainingProgress(steps=72, samples=720, tokens=2 * 10**9, ideal_processor_seconds=7200).write(
        get_progress_path(tmp_path)
    )
    (run,) = get_report(run_cli, tmp_path, tmp_path / "energy" / "..")["runs"]
    expected = {"hours": 2, "processors": 4, "tdp": 500, "kwh": 4.8, "steps_per_s": 0.01, "samples_per_s": 0.1}
    expected |= {"mfu": 0.25, "kwh_per_billion_tokens": 2.4, "kg_co2e": 4.8 * 0.02811}
    assert {key: run[key] for key in expected} == pytest.approx(expected)


def test_consecutive_tasks_in_one_launch_add_their_hours(run_cli, tmp_path):
    for task, started in enumerate([0, 0.5, 5]):
        write_record(tmp_path, 1, f"task-{task}", started, 1)
    assert get_report(run_cli, tmp_path)["hours"] == pytest.approx(2.5)


def test_a_copy_counts_only_its_new_records(run_cli, tmp_path):
    write_record(tmp_path / "run", 1, "a", 0, 1)
    write_record(shutil.copytree(tmp_path / "run", tmp_path / "copy"), 2, "a", 5, 1)
    assert (
        get_report(run_cli, tmp_path / "run", tmp_path / "copy")["kwh"] == get_report(run_cli, tmp_path)["kwh"] == 2.4
    )


@pytest.mark.parametrize("names", [("run", "copy"), ("copy", "run")])
def test_a_run_and_its_further_trained_copy_both_appear_with_their_own_rates(run_cli, tmp_path, names):
    write_record(tmp_path / "run", 1, "a", 0, 1)
    TrainingProgress(steps=3600).write(get_progress_path(tmp_path / "run"))
    write_record(shutil.copytree(tmp_path / "run", tmp_path / "copy"), 2, "a", 5, 3)
    TrainingProgress(steps=7200).write(get_progress_path(tmp_path / "copy"))
    report = get_report(run_cli, *(tmp_path / name for name in names))
    assert {run["run"]: (run["hours"], run["steps_per_s"]) for run in report["runs"]} == {
        "run": (1, 1),
        "copy": (3, 0.5),
    }
    assert report["notes"] == ["The history that copy shares with run is counted there."]


def test_two_branches_count_their_shared_history_once(run_cli, tmp_path):
    write_record(tmp_path / "left", 1, "a", 0, 1)
    write_record(shutil.copytree(tmp_path / "left", tmp_path / "right"), 2, "a", 5, 4)
    write_record(tmp_path / "left", 2, "a", 5, 2)
    assert [(run["run"], run["hours"]) for run in get_report(run_cli, tmp_path)["runs"]] == [("left", 3), ("right", 4)]


def test_a_copy_made_during_a_launch_does_not_shorten_it(run_cli, tmp_path):
    write_record(tmp_path / "run", 1, "a", 0, 1)
    write_record(shutil.copytree(tmp_path / "run", tmp_path / "copy"), 2, "a", 50, 20)
    write_record(tmp_path / "run", 1, "a", 0, 10)
    assert get_report(run_cli, tmp_path)["hours"] == pytest.approx(30)


def test_a_requeued_task_adds_a_record(tmp_path):
    for _ in range(2):
        with track_energy(tmp_path, 1, "task", EnergyConfig(), get_local_cpu()):
            pass
    assert len(read_energy_records(tmp_path)) == 2


def test_a_host_counts_once_even_if_several_gpu_records_include_it(run_cli, tmp_path):
    for gpu in ("first", "second"):
        write_record(tmp_path, 1, gpu, 0, 1, measured_kwh=0.5, measured_host_kwh=0.2)
    for path in tmp_path.glob("energy/*"):
        EnergyRecord.read(path).model_copy(update={"node": "shared"}).write(path)
    assert [get_report(run_cli, tmp_path)[key] for key in ("measured_kwh", "measured_host_kwh")] == [1, 0.2]


def test_only_the_jobs_gpus_are_measured_and_without_pue(tmp_path, nvml_counters):
    with track_energy(tmp_path, 1, "node", EnergyConfig(), get_device_by_name("H100"), ["GPU-b", "GPU-c"]):
        for uuid, kwh in {"GPU-a": 100, "GPU-b": 1, "GPU-c": 2}.items():
            nvml_counters[uuid] += kwh * 3.6e9
    assert read_energy_records(tmp_path)[0].measured_kwh == pytest.approx(3)


@pytest.mark.parametrize(("gpus", "delta"), [(["GPU-a", "GPU-slice"], 1e9), (["GPU-a"], -1e9), (["GPU-a"], 0)])
def test_a_missing_reset_or_constant_counter_gives_no_measurement(run_cli, tmp_path, nvml_counters, gpus, delta):
    with track_energy(tmp_path, 1, "node", EnergyConfig(), get_device_by_name("H100"), gpus):
        nvml_counters["GPU-a"] += delta
    assert get_report(run_cli, tmp_path)["measured_kwh"] is None
    assert "not measured" in run_cli("energy", tmp_path).out


def test_a_partly_measured_run_has_no_measured_total(run_cli, tmp_path):
    write_record(tmp_path, 1, "a", 0, 1, measured_kwh=0.7)
    assert get_report(run_cli, tmp_path)["measured_kwh"] == 0.7
    write_record(tmp_path, 2, "a", 2, 1)
    assert get_report(run_cli, tmp_path)["measured_kwh"] is None


@pytest.mark.parametrize(("cores", "expected"), [(8, 3 / 3.6e6), (4, None)])
def test_rapl_counts_each_zone_once_across_a_wraparound_and_only_on_an_exclusive_node(
    tmp_path, monkeypatch, cores, expected
):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:0:1": "dram", "intel-rapl:1": "psys"}
    zones["intel-rapl-mmio:0"] = "package-0"
    for zone, name in zones.items():
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "energy_uj": 9_000_000, "max_energy_range_uj": 10_000_000}.items():
            (tmp_path / zone / file).write_text(f"{text}\n")
    monkeypatch.setattr(sensors, "POWERCAP_DIRECTORY", tmp_path)
    with (
        mock.patch("psutil.cpu_count", return_value=8),
        mock.patch("os.cpu_count", return_value=1),
        track_energy(tmp_path, 1, "node", EnergyConfig(), replace(get_local_cpu(), cores=cores)),
    ):
        for zone in zones:
            (tmp_path / zone / "energy_uj").write_text("500000\n")
    assert read_energy_records(tmp_path)[0].measured_kwh == pytest.approx(expected)


def test_the_grid_is_shown_with_its_source_and_year(run_cli, tmp_path):
    write_record(tmp_path, 1, "a", 0, 1)
    assert "2025" in run_cli("energy", tmp_path).out
    grid_options = ["--grid-intensity", 500, "--grid-source", "Our supplier", "--grid-year", 2026]
    assert "500 g/kWh (Our supplier, 2026)" in run_cli("energy", tmp_path, *grid_options).out
    assert get_report(run_cli, tmp_path, *grid_options)["kg_co2e"] == pytest.approx(0.6)


def test_a_run_name_is_escaped_in_every_format(run_cli, tmp_path):
    run_directory = tmp_path / "=1+1|<b>_\\input{x}%"
    write_record(run_directory, 1, "a", 0, 1)
    rows = list(csv.reader(io.StringIO(run_cli("energy", run_directory, "--format", "csv").out)))
    assert rows[0][1] == f"'{run_directory.name}" and ["Estimated kWh", "1.2"] in rows
    assert r"=1+1\|\<b\>\_\\input{x}%" in run_cli("energy", run_directory, "--format", "markdown").out
    assert r"\_\textbackslash{}input\{x\}\%" in run_cli("energy", run_directory, "--format", "LaTeX").out


def test_a_directory_without_a_log_and_invalid_options_are_rejected(run_cli, tmp_path):
    assert "has no energy log" in run_cli("energy", tmp_path, expected_status=2).err
    assert "all of --hours" in run_cli("energy", "--hours", 1, expected_status=2).err
    assert "finite" in run_cli("energy", "--hours", "inf", "--processors", 1, "--tdp", 1, expected_status=2).err


def test_ancestors_count_once_after_their_common_directory_is_moved(run_cli, corpus, tmp_path):
    project_directory = tmp_path / "project_directory"
    data = shutil.copytree(corpus, project_directory / "data")
    api.pretrain("norgpt-tiny", *support.build_small_overrides(data, project_directory / "first"))
    for name in ("left", "right"):
        api.pretrain(
            "norgpt-tiny",
            *support.build_small_overrides(data, project_directory / name, f"model={project_directory}/first/model"),
        )
    moved = project_directory.rename(tmp_path / "moved")
    report = get_report(run_cli, moved / "left", moved / "right/model", "--lineage")
    assert [run["run"] for run in report["runs"]] == ["data", "first", "left", "right"]
    assert report["kwh"] == pytest.approx(sum(map(compute_total_kwh, moved.iterdir())))
    logged_kwh = [metrics["kwh"] for metrics in read_metrics(moved / "first") if "kwh" in metrics]
    assert 0 < logged_kwh[0] < logged_kwh[-1] <= report["runs"][1]["kwh"] and logged_kwh == sorted(logged_kwh)
    assert report["runs"][1]["tokens_per_s"] * report["runs"][1]["hours"] * 3600 == pytest.approx(6 * 64)

    shutil.rmtree(moved / "first")
    assert "The ancestor first is not counted" in run_cli("energy", moved / "left", "--lineage").out


def test_the_reader_adds_earlier_launches_to_the_running_one(tmp_path):
    write_record(tmp_path, 1, "a", 0, 1)
    for node in "ab":
        write_record(tmp_path, 2, node, time.time() / 3600 - 0.5, 0.1)
    assert EnergyReader(tmp_path).get_metrics() == {"kwh": pytest.approx(1.2 + 1.2, rel=0.05)}
