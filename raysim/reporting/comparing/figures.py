"""A comparison's figures, each as wide as a paper's column."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from raysim.core.metric_names import get_metric_mode
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.comparing.mean_curves import Against, MeanCurve, average_curves
from raysim.reporting.comparing.number_format import NumberFormat, compute_mean, compute_std
from raysim.reporting.comparing.ranking import rank_methods
from raysim.reporting.figures import (
    COLUMN_WIDTH,
    GREY,
    LEGEND_ROW_HEIGHT,
    add_legend,
    choose_line_style,
    choose_marker,
    count_legend_rows,
    format_metric_axis,
    label_round_axes,
    label_time_axes,
    label_traffic_axes,
    label_upload_axes,
    new_axes,
    use_log_scale_of_bytes,
)
from raysim.reporting.formatting import shorten, title_metric

_LABEL_AXES = {
    "round": label_round_axes,
    "traffic": label_traffic_axes,
    "uploads": label_upload_axes,
    "time": label_time_axes,
}
# Where one method sends so many times what another does, traffic is on a log scale.
_WIDEST_LINEAR_TRAFFIC = 4
_MAX_PANELS_IN_ONE_COLUMN = 3
_MARKERS_PER_CURVE = 6
_MAX_TICK_LENGTH = 18
# How many characters fit side by side in a title, and below an axis.
_TITLE_CHARACTERS = 44
_AXIS_CHARACTERS = 32


def _choose_style(index: int) -> dict[str, Any]:
    return choose_line_style(index) | {"marker": choose_marker(index)}


def _find_method_index(comparison: Comparison, entry: Entry) -> int:
    return comparison.methods.index(comparison.get_method(entry))


def _add_methods_legend(figure: Figure, comparison: Comparison, methods: list[str]) -> None:
    handles = [Line2D([], [], **_choose_style(comparison.methods.index(method))) for method in methods]
    add_legend(figure, handles, methods)


def _label_x_ticks(axes: Axes, names: list[str]) -> None:
    labels = [shorten(name, _MAX_TICK_LENGTH) for name in names]
    is_crowded = len(labels) * max(map(len, labels)) > _AXIS_CHARACTERS
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(len(labels)), labels, **slant)


# Curves


def draw_score_curves(comparison: Comparison, title: str, against: Against = "round") -> Figure | None:
    """Draw the score that ranks the cells, which for some is that of their personal models."""
    curves = {entry: average_curves(entry, comparison.choose_key(entry), against) for entry in comparison.entries}
    return _draw_panels(comparison, curves, comparison.metric, title, against)


def draw_metric_curves(comparison: Comparison, key: str, title: str) -> Figure | None:
    """Draw one metric by round. A global model that is incomplete is left out, since its metrics say nothing."""
    is_of_global_model = key.startswith(("test_", "train_"))
    entries = [entry for entry in comparison.entries if entry.has_global_model or not is_of_global_model]
    curves = {entry: average_curves(entry, key, "round") for entry in entries}
    return _draw_panels(comparison, curves, key, title, "round")


def _draw_panels(
    comparison: Comparison, curves: Mapping[Entry, MeanCurve | None], metric: str, title: str, against: Against
) -> Figure | None:
    """Draw a plot for each panel, with a curve for each method. Return None if there is no curve."""
    methods = list(dict.fromkeys(comparison.get_method(entry) for entry, curve in curves.items() if curve))
    if not methods:
        return None
    panels = comparison.panels
    columns = 1 if len(panels) <= _MAX_PANELS_IN_ONE_COLUMN else 2
    rows = math.ceil(len(panels) / columns)
    panel_height = 1.8 if len(panels) == 1 else 1.5
    height = 0.6 + rows * panel_height + LEGEND_ROW_HEIGHT * count_legend_rows(methods)
    figure = Figure((COLUMN_WIDTH, height), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left")
    for index, (name, entries) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=figure.axes[0] if index else None)
        axes.set_title("\n".join(textwrap.wrap(name, _TITLE_CHARACTERS // columns)), fontsize=8)
        for entry in entries:
            if curve := curves.get(entry):
                _draw_curve(axes, curve, _find_method_index(comparison, entry))
        _LABEL_AXES[against](axes, metric)
        ends = [curve.x[-1] for curve in map(curves.get, entries) if curve]
        if against == "traffic" and ends and max(ends) > _WIDEST_LINEAR_TRAFFIC * min(ends) > 0:
            use_log_scale_of_bytes(axes)
        if columns > 1 and axes.get_xscale() != "log":  # a log scale chooses its own ticks
            axes.locator_params(axis="x", nbins=2)
        has_plot_below = index + columns < len(panels)
        if has_plot_below:
            axes.set_xlabel("")
        axes.tick_params(labelleft=index % columns == 0)
    _add_methods_legend(figure, comparison, methods)
    return figure


def _draw_curve(axes: Axes, curve: MeanCurve, method_index: int) -> None:
    """Draw the mean in a band of one standard deviation. Each method has its markers at other points."""
    style = _choose_style(method_index)
    marker_step = max(1, len(curve.x) // _MARKERS_PER_CURVE)
    axes.plot(curve.x, curve.mean, markevery=(method_index % marker_step, marker_step), **style)
    lower = curve.mean - curve.std
    upper = curve.mean + curve.std
    axes.fill_between(curve.x, lower, upper, color=style["color"], alpha=0.12, linewidth=0)


# Ranks and grids


def draw_ranking(comparison: Comparison, axis: str) -> Figure:
    """Draw each method's rank along the values of another axis."""
    rankings = rank_methods(comparison, axis)
    methods = comparison.methods
    height = 1 + 0.2 * len(methods) + LEGEND_ROW_HEIGHT * count_legend_rows(methods)
    figure, axes = new_axes(f"Rank by {axis}", COLUMN_WIDTH, height)
    for index, method in enumerate(methods):
        axes.plot([ranking[method].rank or np.nan for ranking in rankings.values()], **_choose_style(index))
    _label_x_ticks(axes, list(rankings))
    axes.set(yticks=range(1, len(methods) + 1), ylim=(len(methods) + 0.5, 0.5), xlim=(-0.3, len(rankings) - 0.7))
    _add_methods_legend(figure, comparison, methods)
    return figure


def draw_grid(comparison: Comparison, metric: str) -> Figure | None:
    """Draw a study of two axes as a table of shades, in which darker is better."""
    samples = {
        entry: comparison.collect_values(entry, comparison.choose_key(entry, metric)) for entry in comparison.entries
    }
    if len(comparison.axes) != 2 or not any(samples.values()):
        return None
    (other_axis,) = comparison.other_axes
    methods = comparison.methods
    labels = comparison.list_labels(other_axis)
    number_format = NumberFormat.for_metric(metric, samples.values())
    title = f"{title_metric(metric)} (%)" if number_format.is_percentage else title_metric(metric)
    figure, axes = new_axes(title, max(COLUMN_WIDTH, 1.1 + 0.42 * len(labels)), 1.1 + 0.22 * len(methods))

    means = np.full((len(methods), len(labels)), np.nan)
    for entry, sample in samples.items():
        row = _find_method_index(comparison, entry)
        column = labels.index(entry.cell.labels[other_axis])
        mean = compute_mean(sample) if entry.is_finished else None
        means[row, column] = np.nan if mean is None else mean
        axes.text(column, row, number_format.write(mean), ha="center", va="center")
    shades = LinearSegmentedColormap.from_list("shades", ["#f7fbff", "#6baed6"])
    axes.imshow(means, cmap=shades.reversed() if _is_lower_better(comparison, metric) else shades, aspect="auto")

    _label_x_ticks(axes, labels)
    axes.set_yticks(range(len(methods)), [shorten(method, _MAX_TICK_LENGTH) for method in methods])
    axes.set_xlabel(other_axis)
    axes.grid(visible=False)
    return figure


def _is_lower_better(comparison: Comparison, metric: str) -> bool:
    if metric == comparison.metric:
        return comparison.sign < 0
    return get_metric_mode(metric.removeprefix("test_")) == "min"


# Gradient inversion


def draw_leakage(comparison: Comparison) -> Figure | None:
    """Draw the score above the reconstructions' quality, along the compared axis, if any run was attacked."""
    if "psnr" not in comparison.metrics:
        return None
    names = [*(name or "recovered" for name in comparison.panels), "flat grey"]
    figure = Figure((COLUMN_WIDTH, 3.8 + LEGEND_ROW_HEIGHT * count_legend_rows(names)), layout="constrained")
    score_axes, psnr_axes = figure.subplots(2, 1, sharex=True)
    score_axes.set_title(title_metric(comparison.metric))
    psnr_axes.set_title("PSNR of the reconstructions, dB")

    panels = list(comparison.panels.values())
    styles = [_choose_style(index) for index in range(len(panels))]
    for entries, style in zip(panels, styles, strict=True):
        scores = {entry: list(comparison.scores[entry].values()) for entry in entries}
        psnrs = {entry: comparison.collect_values(entry, "psnr") for entry in entries}
        _draw_error_bars(score_axes, comparison, scores, style)
        _draw_error_bars(psnr_axes, comparison, psnrs, style)
    baseline_style = {"color": GREY, "linestyle": "--"}
    baselines = {entry: comparison.collect_values(entry, "baseline_psnr") for entry in panels[-1]}
    _draw_error_bars(psnr_axes, comparison, baselines, baseline_style)

    format_metric_axis(score_axes.yaxis, comparison.metric)
    _label_x_ticks(psnr_axes, comparison.methods)
    psnr_axes.set_xlabel(comparison.compared_axis)
    add_legend(figure, [Line2D([], [], **style) for style in (*styles, baseline_style)], names)
    return figure


def _draw_error_bars(
    axes: Axes, comparison: Comparison, samples: Mapping[Entry, list[float]], style: dict[str, Any]
) -> None:
    entries = [entry for entry, sample in samples.items() if sample]
    xs = [_find_method_index(comparison, entry) for entry in entries]
    means = [compute_mean(samples[entry]) or 0 for entry in entries]
    stds = [compute_std(samples[entry]) or 0 for entry in entries]
    axes.errorbar(xs, means, stds, **style)
