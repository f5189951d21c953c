"""The ranking and the curves of the report, on synthetic runs."""

import json

import matplotlib
import pytest

from norglm.io.schemas import RunInfo
from norglm.io.units import ENERGY_UNITS, MASS_UNITS, TIME_UNITS, format_quantity
from norglm.report import charts
from norglm.report.curves import build_curve_chart
from norglm.report.quality import build_headlines, build_quality_section
from norglm.report.ranking import rank_runs
from norglm.report.runs import RunReader
from norglm.run.comparison import group_by_validation_data
from norglm.run.lineage import find_parents
from norglm.run.metrics_log import append_metrics
from tests.corpus.support import read_manifest


def write_run(directory, loss, settings=(), steps=range(1, 5), is_finished=True, fingerprint="a", parents=()):
    run_info = RunInfo(
        stage="pretrain",
        id=directory.name,
        created="",
        attempts=1,
        versions={},
        hardware={},
        inputs={"data": fingerprint},
        parents=find_parents(directory, dict(parents)),
    )
    run_info.write(directory / "run.json")
    recipe = {"out": str(directory), "architecture.context": 16, "train.batch_size": 4, "validation.batches": 2}
    (directory / "recipe.yaml").write_text(json.dumps(recipe | dict(settings)))
    for index, step in enumerate(steps, start=1):
        record = {"step": step, "tokens": 64 * step, "kwh": index / 1000, "loss": loss + 1, "lr": 20.0**-step}
        append_metrics(directory, [record | {"val_loss": loss + steps[-1] - step}])
    if is_finished:
        (directory / "result.json").write_text(json.dumps({"format_version": 1, "val_loss": loss}))
    return RunReader(directory.name, directory)


def test_only_finished_runs_with_the_same_validation_data_are_ranked(tmp_path):
    runs = [
        write_run(tmp_path / "second", 2.00002, {"optimizer.lr": 0.1, "data": "/home/kari/corpus"}),
        write_run(tmp_path / "first", 2.00001, {"optimizer.lr": 0.2, "data": "/home/ola/corpus"}),
        write_run(tmp_path / "running", 1.0, is_finished=False),
        write_run(tmp_path / "other", 0.5, fingerprint="b"),
    ]
    append_metrics(tmp_path / "running", [{"step": 5, "grad_norm": float("nan")}])
    rankings = rank_runs(runs)
    table = next(build_quality_section(rankings))
    columns = dict(zip(table.header, zip(*table.rows, strict=True), strict=True))
    assert columns["Run"] == ("first", "second", "running", "other")
    assert columns["Validation set"] == (1, 1, 1, 2)
    assert columns["Rank"] == (1, 2, None, None)
    assert columns["Validation loss"] == ("2.00001", "2.00002", "1.00000", "0.50000")
    assert columns["optimizer.lr"] == ("0.2", "0.1", None, None)
    assert columns["data"][:2] == ("corpus", "corpus (2)")
    assert columns["State"][2] == "not finite at step 5"
    assert {"out", "train.batch_size"}.isdisjoint(columns)
    assert list(build_headlines(rankings)) == [("Validation loss", "2.00001", "Pretraining: first, best of 2")]


def test_pretraining_runs_are_grouped_by_their_validation_sequences(tmp_path, corpus):
    settings = {
        "base": {},
        "same_product": {"train.batch_size": 8, "validation.batches": 1},
        "same_sequences": {"train.batch_size": 16, "validation.sequences": 8},
        "zero_weight": {"weights.sources.web": 0, "shuffle": "sequences"},
        "released_zero_weight": {"weights.sources.web": 0, "phases.last.from_step": 3},
        "larger_batch": {"train.batch_size": 8},
        "longer_context": {"architecture.context": 32},
        "entire_split": {"validation.batches": 10_000},
        "entire_split_again": {"validation.batches": 20_000},
    }
    for name, values in settings.items():
        write_run(tmp_path / name, 1, values, fingerprint=read_manifest(corpus).fingerprint, parents={"data": corpus})
    assert group_by_validation_data({name: tmp_path / name for name in settings}) == [
        ["base", "same_product", "same_sequences", "zero_weight"],
        ["entire_split", "entire_split_again"],
        ["released_zero_weight"],
        ["larger_batch"],
        ["longer_context"],
    ]


def test_thirty_runs_have_the_best_in_colour_and_legible_axes(tmp_path):
    runs = [write_run(tmp_path / f"run{index}", 40.0 - index) for index in range(30)]
    ranked_runs = rank_runs(runs)[0].runs
    with matplotlib.rc_context(charts.RC_PARAMS):
        (chart,) = build_curve_chart("", ranked_runs, "kwh", "lr")
        chart.figure.draw_without_rendering()
    axes = chart.figure.axes[0]
    expected_labels = [*(f"run{index}" for index in range(29, 23, -1)), "24 more"]
    assert [text.get_text() for text in chart.figure.legends[0].texts] == expected_labels
    assert (axes.get_yscale(), axes.get_xlabel()) == ("log", "Estimated energy (Wh)")
    assert "0.01" in [label.get_text() for label in axes.get_yticklabels()]


def test_spikes_and_benchmarks_of_a_long_run_are_plotted(tmp_path):
    run = write_run(tmp_path / "long", 2.0, steps=range(1, 3))
    records = [{"step": step, "tokens": 64 * step, "loss": 3.0, "kwh": step} for step in range(3, 2000)]
    records[500] |= {"loss": 9.0, "loss_spike": True, "val_benchmark/norquad/f1": 41.5}
    records[600] |= {"loss": float("nan"), "loss_spike": True}
    append_metrics(run.directory, records)
    (chart,) = build_curve_chart("", [run], "tokens", "loss")
    (markers,) = [line for line in chart.figure.axes[0].lines if line.get_label() == "spikes"]
    assert list(markers.get_xdata()) == [64 * 503, 64 * 603]
    assert markers.get_ydata()[1] == chart.figure.axes[0].get_ylim()[1]

    table, *section_charts = build_quality_section(rank_runs([run]))
    assert table.rows[0][table.header.index("norquad/f1")] == "41.5000"
    points = [chart.figure.axes[0].lines[0].get_xydata().tolist() for chart in section_charts if "f1" in chart.title]
    assert points == [[[64 * 503, 41.5]], [[503, 41.5]]]


def test_the_energy_of_a_branch_continues_from_its_parent(tmp_path):
    write_run(tmp_path / "parent", 2.0)
    write_run(tmp_path / "child", 2.0, steps=range(4, 7), parents={"branch.run": tmp_path / "parent"})
    run = write_run(tmp_path / "grandchild", 2.0, steps=range(6, 8), parents={"branch.run": tmp_path / "child"})
    assert list(run.read_series("kwh", "val_loss").x) == pytest.approx([0.006, 0.007])
    run = write_run(tmp_path / "same_step", 2.0, steps=range(4, 5), parents={"branch.run": tmp_path / "child"})
    assert run.inherited_kwh == pytest.approx(0.003)


def test_quantities_have_readable_units():
    quantities = [(0.0398, TIME_UNITS), (0.000754, ENERGY_UNITS), (0.0212, MASS_UNITS), (4321.0, ENERGY_UNITS)]
    assert [format_quantity(*quantity) for quantity in quantities] == ["2.39 min", "0.754 Wh", "21.2 g", "4.32 MWh"]
