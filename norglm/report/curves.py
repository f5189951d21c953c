"""Builds a chart that overlays one metric of several runs."""

from collections.abc import Iterator

from norglm.io.schemas import BENCHMARK_PREFIX
from norglm.io.units import ENERGY_UNITS, select_unit
from norglm.report import charts
from norglm.report.charts import Chart, Curve
from norglm.report.runs import RunReader, Series

VALIDATION_CAPTION = "Open circles are on validation data. A faint line shows the values before smoothing."
METRIC_LABELS = {
    "step": "Step",
    "tokens": "Tokens",
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "val_loss": "Validation loss",
    "val_bpb": "Bits per byte",
    "val_accuracy": "Accuracy (%)",
    "val_macro_f1": "Macro F1 (%)",
    "tokens_per_s": "Tokens/s",
    "reward": "Reward",
    "kl": "KL, nats per token",
    "val_similarity": "Validation similarity",
}
_Y_SCALES: dict[str, charts.YScale] = {
    "tokens_per_s": "from_zero",
    "lr": "log_if_wide",
    "grad_norm": "log_if_wide",
    "loss": "cropped",
    "val_loss": "cropped",
    "val_bpb": "cropped",
}


def get_metric_label(metric: str) -> str:
    return METRIC_LABELS.get(metric) or metric.removeprefix(BENCHMARK_PREFIX)


def build_curve_chart(
    title: str, runs: list[RunReader], x_metric: str, y_metric: str, caption: str = ""
) -> Iterator[Chart]:
    """Yield a chart with a curve for each run that logged both metrics, or nothing if no run did.

    A run's index in `runs` determines its colour, and only the first few have one.
    """
    lines = [run.read_series(x_metric, y_metric) for run in runs]
    if not any(len(line.x) for line in lines):
        return
    x_label = get_metric_label(x_metric)
    x_unit_size = 1.0
    if x_metric == "kwh":
        unit = select_unit(max(line.x.max(initial=0) for line in lines), ENERGY_UNITS)
        x_label = f"Estimated energy ({unit.symbol})"
        x_unit_size = unit.size

    curves = []
    for index, (run, line) in enumerate(zip(runs, lines, strict=True)):
        if len(line.x):
            validation_points = run.read_series(x_metric, f"val_{y_metric}")
            spikes = run.read_loss_spikes(x_metric) if y_metric == "loss" else Series.create_empty()
            series = [Series(x / x_unit_size, y) for x, y in (line, validation_points, spikes)]
            curves.append(Curve(run.name, charts.get_line_style(index, len(runs)), *series))
    # Validation values are exact, and the schedule has corners.
    is_smoothed = not y_metric.startswith("val_") and y_metric != "lr"
    y_scale = _Y_SCALES.get(y_metric, "linear")
    yield Chart(title, charts.plot_curves(curves, x_label, get_metric_label(y_metric), y_scale, is_smoothed), caption)
