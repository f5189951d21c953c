"""Plots figures that are one column of a paper wide, in colours that colour-blind readers can distinguish."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from norglm.io.tables import format_cell, replace_unprintable
from norglm.report.runs import Series

_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")  # The Okabe-Ito palette.
_BACKGROUND_STYLE: dict[str, Any] = {"color": "#b8b8b8", "linewidth": 0.6, "zorder": 1.9}
_SPIKE_STYLE: dict[str, Any] = {"marker": "v", "markersize": 5, "linestyle": "", "markeredgecolor": "black"}
_MIN_LOG_RANGE = 20
_LEGEND_CHARACTERS = 65
# Sizes in inches.
_COLUMN_WIDTH = 3.6
_PLOT_HEIGHT = 2.6
_ROW_HEIGHT = 0.22
RC_PARAMS: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 7,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A run's name may contain "$".
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.hashsalt": "norglm",
}


YScale = Literal["linear", "from_zero", "log_if_wide", "cropped"]


class Chart(NamedTuple):
    title: str
    figure: Figure
    caption: str = ""

    @property
    def column_span(self) -> float:
        """The figure's width, as a multiple of the default width."""
        return self.figure.get_figwidth() / _COLUMN_WIDTH

    def render_figure(self, file_format: str) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=file_format)
        return buffer.getvalue()


class Curve(NamedTuple):
    name: str
    style: dict[str, Any] | None
    """None for a curve in the grey background."""
    line: Series
    validation_points: Series = Series.create_empty()
    spikes: Series = Series.create_empty()


def get_line_style(index: int, run_count: int) -> dict[str, Any] | None:
    """Return the style of the run at `index`. If there are more runs than colours, only the first few have one."""
    color_count = len(_COLORS) if run_count <= len(_COLORS) else len(_COLORS) - 1  # The last colour is grey.
    return {"color": _COLORS[index], "linewidth": 1.2, "zorder": 2.9 - index / 10} if index < color_count else None


def plot_curves(
    curves: Sequence[Curve], x_label: str, y_label: str, y_scale: YScale = "linear", is_smoothed: bool = False
) -> Figure:
    """Plot each curve, with open circles for its validation points and triangles for its loss spikes."""
    figure = Figure((_COLUMN_WIDTH, _PLOT_HEIGHT))
    axes = figure.subplots()
    legend_entries = []
    for curve in curves:
        style = curve.style or _BACKGROUND_STYLE
        color = style["color"]
        x, y = curve.line
        marker = "o" if len(x) < (25 if curve.style else 2) else ""
        if is_smoothed and curve.style:
            axes.plot(x, y, color=color, linewidth=0.6, alpha=0.25)
        line_values = _compute_moving_average(y, radius=len(x) // 40) if is_smoothed else y
        (handle,) = axes.plot(x, line_values, marker=marker, markersize=2.5, **style)
        if curve.style:
            legend_entries.append((handle, _format_label(curve.name, 50)))
            axes.plot(*curve.validation_points, "o", markersize=3.5, color=color, markerfacecolor="white", zorder=3)
    if background_count := sum(curve.style is None for curve in curves):
        legend_entries.append((Line2D([], [], **_BACKGROUND_STYLE), f"{background_count} more"))
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
    axes.grid()
    _set_compact_ticks(axes.xaxis)
    _scale_y_axis(axes, curves, y_scale)
    if any(len(curve.spikes.x) for curve in curves):
        _mark_spikes(axes, curves)
        legend_entries.append((Line2D([], [], color="black", **_SPIKE_STYLE), "loss spike"))
    _add_legend(figure, legend_entries)
    return figure


def plot_position_losses(curves: Sequence[Curve]) -> Figure:
    """Plot the loss at the end of each range of positions, on a logarithmic axis."""
    figure = plot_curves(curves, "Position in the sequence", "Validation loss")
    axes = figure.axes[0]
    positions = np.concatenate([curve.line.x for curve in curves])
    axes.set_xlim(positions.min() / 1.2, positions.max() * 1.2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def _scale_y_axis(axes: Axes, curves: Sequence[Curve], y_scale: YScale) -> None:
    values = np.concatenate([curve.line.y for curve in curves])
    if y_scale == "log_if_wide":
        medians = [float(np.median(curve.line.y)) for curve in curves]
        if min(medians) > 0 and values.max() > _MIN_LOG_RANGE * min(medians):
            axes.set_yscale("log", nonpositive="mask")
            # The default labels are mathtext, which is disabled.
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
            axes.set_ylim(bottom=max(axes.get_ylim()[0], min(medians) / _MIN_LOG_RANGE))
            return
    if y_scale in ("from_zero", "log_if_wide"):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    elif y_scale == "cropped" and len(curves) > 1:
        # The first steps or a diverged run would compress the range in which the other runs differ.
        lines = [curve.line.y for curve in curves if curve.style] or [values]
        typical_top = float(np.median([line[len(line) // 5 :].max() for line in lines]))
        top = max(
            [
                typical_top,
                *(np.quantile(line[len(line) // 2 :], 0.9) for line in lines if line[-1] < 1.25 * typical_top),
            ]
        )
        if margin := 0.08 * (top - values.min()):
            axes.set_ylim(values.min() - margin, top + margin)
    _set_compact_ticks(axes.yaxis)


def _mark_spikes(axes: Axes, curves: Sequence[Curve]) -> None:
    """A spike above the axis is marked at its upper edge."""
    bottom, top = axes.get_ylim()
    for curve in reversed(curves):
        color = (curve.style or _BACKGROUND_STYLE)["color"]
        heights = np.minimum(curve.spikes.y, top)
        axes.plot(curve.spikes.x, heights, color=color, clip_on=False, zorder=4, label="spikes", **_SPIKE_STYLE)
    axes.set_ylim(bottom, top)


def _add_legend(figure: Figure, entries: Sequence[tuple[Line2D, str]]) -> None:
    handles, labels = zip(*entries, strict=True)
    column_count = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 6))
    figure.set_figheight(_PLOT_HEIGHT + 0.15 * math.ceil(len(labels) / column_count))
    figure.legend(handles, labels, loc="outside upper left", ncols=column_count, handlelength=1.4, columnspacing=1.2)


def plot_waterfall(read_count: int, dropped_counts: Mapping[str, int]) -> Figure:
    """Plot the documents that were read, a bar that each reason subtracts from them, and the documents kept."""
    remaining_counts = read_count - np.cumsum([0, *dropped_counts.values()])
    counts = {"read": read_count, **dropped_counts, "kept": int(remaining_counts[-1])}
    colors = [_COLORS[-1], *[_COLORS[1]] * len(dropped_counts), _COLORS[0]]
    return plot_bars(counts, "Documents", offsets=[0, *remaining_counts[1:], 0], colors=colors)


def plot_bars(values: Mapping[str, float], x_label: str, offsets: Any = 0, colors: Any = _COLORS[0]) -> Figure:
    names = list(values)
    widths = np.array(list(values.values()))
    figure = Figure((_COLUMN_WIDTH, 0.7 + _ROW_HEIGHT * len(names)))
    axes = figure.subplots()
    bars = axes.barh(range(len(names)), widths, left=offsets, color=colors, edgecolor=colors, linewidth=0.4)
    axes.bar_label(bars, [format_cell(width) for width in widths.tolist()], padding=3, fontsize=7)
    axes.set_yticks(range(len(names)), list(map(_format_label, names)))
    axes.set(xlabel=x_label, xlim=(0, 1.3 * widths.max() or 1), ylim=(len(names) - 0.4, -0.6))
    axes.tick_params(left=False)
    _set_compact_ticks(axes.xaxis, max_bins=4)
    return figure


def plot_token_mix(token_counts: Mapping[str, Mapping[str, int]]) -> Figure:
    """Plot `token_counts[language][source]`, with the languages on an inner ring and their sources around them."""
    language_counts = {language: sum(source_counts.values()) for language, source_counts in token_counts.items()}
    total_count = sum(language_counts.values())
    language_colors = [_COLORS[index % len(_COLORS)] for index in range(len(token_counts))]

    source_sizes = []
    source_labels = []
    source_colors: list[Any] = []
    for color, source_counts in zip(language_colors, token_counts.values(), strict=True):
        for index, (source, count) in enumerate(source_counts.items()):
            label = f"{_format_label(source, 18)}\n{count / total_count:.0%}"
            alpha = 0.7 - 0.5 * index / len(source_counts)
            source_sizes.append(count)
            source_labels.append(label if count > 0.04 * total_count else "")
            source_colors.append((color, alpha))

    figure = Figure((_COLUMN_WIDTH, _PLOT_HEIGHT + 0.13 * len(language_counts)))
    axes = figure.subplots()
    edge_style = {"edgecolor": "white", "linewidth": 0.6}
    orientation: Any = {"startangle": 90, "counterclock": False}
    axes.pie(
        source_sizes,
        labels=source_labels,
        labeldistance=1.2,
        colors=source_colors,
        wedgeprops=edge_style | {"width": 0.3},
        textprops={"size": 7},
        **orientation,
    )
    language_wedges = axes.pie(
        list(language_counts.values()),
        colors=language_colors,
        radius=0.7,
        wedgeprops=edge_style | {"width": 0.35},
        **orientation,
    )[0]
    legend_labels = [f"{name}: {count:,} tokens, {count / total_count:.1%}" for name, count in language_counts.items()]
    figure.legend(language_wedges, legend_labels, loc="outside lower center")
    return figure


def plot_heatmap(columns: Mapping[str, Mapping[str, float]], unit: str, center: float | None = None) -> Figure:
    """Plot `columns[column_name][row_name]`. With `center`, the colours diverge from that value."""
    row_names = list(dict.fromkeys(row_name for column in columns.values() for row_name in column))
    values = np.array([[column.get(row_name, np.nan) for column in columns.values()] for row_name in row_names])
    deviations = abs(values - (center or 0))
    color_range = max(float(np.nanmax(deviations)), 1 if center is None else 20)

    figure = Figure((max(_COLUMN_WIDTH, 2 + 0.7 * len(columns)), max(0.9 + _ROW_HEIGHT * len(row_names), 1.8)))
    axes = figure.subplots()
    mesh = axes.pcolormesh(
        values,
        cmap=matplotlib.colormaps["Oranges" if center is None else "RdBu_r"],
        vmin=0 if center is None else center - color_range,
        vmax=(center or 0) + color_range,
        edgecolors="white",
        linewidth=0.6,
    )
    for row, column in np.argwhere(np.isfinite(values)):
        text_color = "white" if deviations[row, column] > 0.6 * color_range else "black"
        text = f"{values[row, column]:.1f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=text_color, size=7)
    column_labels = [textwrap.fill(_format_label(name, 36), 13) for name in columns]
    axes.set_xticks(np.arange(len(columns)) + 0.5, column_labels, size=7)
    axes.set_yticks(np.arange(len(row_names)) + 0.5, list(map(_format_label, row_names)))
    axes.invert_yaxis()
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, label=unit).outline.set_linewidth(0)
    return figure


def _compute_moving_average(values: NDArray[np.float64], radius: int) -> list[float]:
    """Average over a centred window that narrows towards both ends, so that a steep start keeps its height."""
    averages = []
    for index in range(len(values)):
        local_radius = min(radius, index, len(values) - 1 - index)
        averages.append(float(values[index - local_radius : index + local_radius + 1].mean()))
    return averages


def _format_label(name: str, max_length: int = 26) -> str:
    return replace_unprintable(name if len(name) <= max_length else f"…{name[1 - max_length :]}")


def _set_compact_ticks(axis: Any, max_bins: int = 5) -> None:
    axis.set_major_locator(ticker.MaxNLocator(max_bins, steps=[1, 2, 2.5, 5, 10]))
    if max(map(abs, axis.get_view_interval())) >= 10_000:
        axis.set_major_formatter(lambda value, _: ticker.EngFormatter(sep="")(value).replace("G", "B"))
    else:
        axis.get_major_formatter().set_powerlimits((-3, 5))
