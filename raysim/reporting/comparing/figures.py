"""Cells of runs compared in figures, each as wide as a paper's column."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from raysim.core.metric_names import mode_of
from raysim.reporting.comparing.comparison import Comparison, mean_and_std
from raysim.reporting.comparing.digits import Digits
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.figures import (
    COLUMN_WIDTH,
    add_legend,
    by_bytes,
    by_round,
    by_time,
    by_uploads,
    legend_rows,
    line_style,
    marker_of,
    new_axes,
    scale_for,
    shortened,
)
from raysim.reporting.pages import title_of
from raysim.reporting.run_report import bytes_sent
from raysim.runs.metrics import Row

Curve = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The places along the horizontal axis, with the mean and the standard deviation at each."""

_AXES = {"round": by_round, "traffic": by_bytes, "uploads": by_uploads, "time": by_time}
_MOST_STACKED = 3
_MARKERS_A_CURVE = 6
_LEGEND_ROW_HEIGHT = 0.17


def _style(place: int) -> dict[str, Any]:
    return line_style(place) | {"marker": marker_of(place)}


def _add_methods(figure: Figure, comparison: Comparison, methods: list[str]) -> None:
    add_legend(figure, [Line2D([], [], **_style(comparison.methods.index(method))) for method in methods], methods)


def score_figure(comparison: Comparison, title: str, against: str = "round") -> Figure | None:
    """Draw the score that ranks the cells, which for some is that of their personal models."""
    curves = {entry: _curve(entry, comparison.scored_key(entry), against) for entry in comparison.entries}
    return _draw_curves(comparison, curves, comparison.metric, title, against)


def curves_figure(comparison: Comparison, key: str, title: str) -> Figure | None:
    """Draw one metric by round. A global model that is incomplete is left out, since its metrics say nothing."""
    is_of_global_model = key.startswith(("test_", "train_"))
    entries = [entry for entry in comparison.entries if entry.has_global_model or not is_of_global_model]
    return _draw_curves(comparison, {entry: _curve(entry, key, "round") for entry in entries}, key, title, "round")


def _draw_curves(
    comparison: Comparison, curves: Mapping[Entry, Curve | None], metric: str, title: str, against: str
) -> Figure | None:
    """Draw the means over seeds, in bands of one standard deviation. Return None if no run has the metric."""
    drawn = list(dict.fromkeys(comparison.method_of(entry) for entry, curve in curves.items() if curve))
    if not drawn:
        return None
    panels = comparison.panels
    columns = 1 if len(panels) <= _MOST_STACKED else 2
    rows = -(-len(panels) // columns)
    height = 0.6 + rows * (1.8 if len(panels) == 1 else 1.5) + _LEGEND_ROW_HEIGHT * legend_rows(drawn)
    figure = Figure((COLUMN_WIDTH, height), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left")
    for place, (name, entries) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, place + 1, sharey=figure.axes[0] if place else None)
        axes.set_title("\n".join(textwrap.wrap(name, 44 // columns)), fontsize=8)
        for entry in entries:
            if curve := curves.get(entry):
                _draw_curve(axes, curve, comparison.methods.index(comparison.method_of(entry)))
        _AXES[against](axes, metric)
        if columns > 1 and against != "uploads":
            axes.locator_params(axis="x", nbins=2)
        if place < len(panels) - columns:
            axes.set_xlabel("")
        axes.tick_params(labelleft=place % columns == 0)
    _add_methods(figure, comparison, drawn)
    return figure


def _draw_curve(axes: Axes, curve: Curve, place: int) -> None:
    along, mean, std = curve
    step = max(1, len(along) // _MARKERS_A_CURVE)
    axes.plot(along, mean, markevery=(place % step, step), **_style(place))
    axes.fill_between(along, mean - std, mean + std, color=_style(place)["color"], alpha=0.12, linewidth=0)


def ranking_figure(comparison: Comparison, axis: str) -> Figure:
    ranks = comparison.ranks(axis)
    methods = comparison.methods
    height = 1 + 0.2 * len(methods) + _LEGEND_ROW_HEIGHT * legend_rows(methods)
    figure, axes = new_axes(f"Rank by {axis}", COLUMN_WIDTH, height)
    for place, method in enumerate(methods):
        axes.plot([column[method][0] or np.nan for column in ranks.values()], **_style(place))
    _name_columns(axes, list(ranks))
    axes.set(yticks=range(1, len(methods) + 1), ylim=(len(methods) + 0.5, 0.5), xlim=(-0.3, len(ranks) - 0.7))
    _add_methods(figure, comparison, methods)
    return figure


def _name_columns(axes: Axes, names: list[str]) -> None:
    shown = [shortened(name, 18) for name in names]
    is_crowded = len(shown) * max(map(len, shown)) > 32
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(len(shown)), shown, **slant)


def grid_figure(comparison: Comparison, metric: str) -> Figure | None:
    """Draw a study of two axes as a table of shades, in which darker is better."""
    samples = {
        entry: list(comparison.scores[entry].values())
        if metric == comparison.metric
        else comparison.values(entry, comparison.scored_key(entry, metric))
        for entry in comparison.entries
    }
    if len(comparison.axes) != 2 or not any(samples.values()):
        return None
    (other,) = comparison.other_axes
    rows = comparison.methods
    columns = comparison.values_of(other)
    digits = Digits.of(metric, samples.values())
    title = f"{title_of(metric)} (%)" if digits.is_percentage else title_of(metric)
    figure, axes = new_axes(title, max(COLUMN_WIDTH, 1.1 + 0.42 * len(columns)), 1.1 + 0.22 * len(rows))
    values = np.full((len(rows), len(columns)), np.nan)
    for entry, sample in samples.items():
        row = rows.index(comparison.method_of(entry))
        column = columns.index(entry.cell.labels[other])
        mean = mean_and_std(sample)[0] if entry.is_whole else None
        values[row, column] = np.nan if mean is None else mean
        axes.text(column, row, digits.write(mean), ha="center", va="center")
    is_lower_better = (
        comparison.sign < 0 if metric == comparison.metric else mode_of(metric.removeprefix("test_")) == "min"
    )
    shades = LinearSegmentedColormap.from_list("shades", ["#f7fbff", "#6baed6"])
    axes.imshow(values, cmap=shades.reversed() if is_lower_better else shades, aspect="auto")
    _name_columns(axes, columns)
    axes.set_yticks(range(len(rows)), [shortened(name, 18) for name in rows])
    axes.set_xlabel(other)
    axes.grid(visible=False)
    return figure


def leak_figure(comparison: Comparison) -> Figure | None:
    """Draw the score above the reconstructions' quality, along the compared axis, if any run was attacked."""
    if "psnr" not in comparison.metrics:
        return None
    names = [*(name or "recovered" for name in comparison.panels), "flat grey"]
    figure = Figure((COLUMN_WIDTH, 3.8 + _LEGEND_ROW_HEIGHT * legend_rows(names)), layout="constrained")
    quality, leak = figure.subplots(2, 1, sharex=True)
    quality.set_title(title_of(comparison.metric))
    leak.set_title("PSNR of the reconstructions, dB")

    def draw(axes: Axes, samples: Mapping[Entry, list[float]], **style: Any) -> Line2D:
        scored = {entry: mean_and_std(sample) for entry, sample in samples.items() if sample}
        places = [comparison.methods.index(comparison.method_of(entry)) for entry in scored]
        means = [mean or 0 for mean, _ in scored.values()]
        axes.errorbar(places, means, [std or 0 for _, std in scored.values()], **style)
        return Line2D([], [], **style)

    lines = []
    for place, entries in enumerate(comparison.panels.values()):
        draw(quality, {entry: list(comparison.scores[entry].values()) for entry in entries}, **_style(place))
        lines.append(draw(leak, {entry: comparison.values(entry, "psnr") for entry in entries}, **_style(place)))
    lines.append(
        draw(
            leak,
            {entry: comparison.values(entry, "baseline_psnr") for entry in entries},
            color="#9aa1ad",
            linestyle="--",
        )
    )
    scale_for(quality.yaxis, comparison.metric)
    _name_columns(leak, comparison.methods)
    leak.set_xlabel(comparison.compared)
    add_legend(figure, lines, names)
    return figure


def _curve(entry: Entry, metric: str, against: str) -> Curve | None:
    """Average over the finished runs; or, where there are none, over what the others have so far.

    A run that stopped earlier than its fellows keeps its last value, or the mean would jump as it drops out.
    """
    runs = (entry.finished or entry.histories).values()
    histories = [rows for rows in runs if any(row.get(metric) is not None for row in rows)]
    if against == "time":
        return _in_time([rows for rows in histories if rows[-1].get("sim_seconds")], metric)
    rounds = sorted({row["round"] for rows in histories for row in rows if row.get(metric) is not None})
    if not rounds or (against != "round" and not any(row["bytes_up"] for row in histories[0])):
        return None
    samples = []
    for number in rounds:
        reached = [rows[min(number, len(rows) - 1)] for rows in histories if entry.finished or number < len(rows)]
        samples.append([row[metric] for row in reached if row.get(metric) is not None])
    means = np.array([np.mean(sample) for sample in samples])
    spreads = np.array([np.std(sample, ddof=1) if len(sample) > 1 else 0 for sample in samples])
    if against == "round":
        return np.array(rounds), means, spreads
    totals = (
        bytes_sent(rows) if against == "traffic" else np.cumsum([row["bytes_up"] for row in rows]) for rows in histories
    )
    return np.mean([np.take(total, rounds, mode="clip") for total in totals], axis=0), means, spreads


def _in_time(histories: list[list[Row]], metric: str) -> Curve | None:
    """Each seed's rounds end at other times, so its curve is read off at common ones, up to the first run's end."""
    if not histories:
        return None
    times = np.linspace(0, min(rows[-1]["sim_seconds"] for rows in histories), 200)
    points = (
        [(row.get("sim_seconds", 0), row[metric]) for row in rows if row.get(metric) is not None] for rows in histories
    )
    values = np.array([np.interp(times, *np.array(own).T) for own in points])
    return times, values.mean(axis=0), values.std(axis=0, ddof=len(values) > 1)
