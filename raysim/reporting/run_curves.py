"""The curves of one run: its metrics against the round, the bytes sent and the simulated time."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raysim.core.metric_names import EDGE_BYTES
from raysim.reporting.figures import GREY, label_round_axes, label_time_axes, label_traffic_axes, new_axes
from raysim.reporting.formatting import title_metric
from raysim.runs.metrics_log import Row

SPREAD_TITLES = {
    "_mean": "mean of clients",
    "_within": "within clients",
    "_worst": "worst tenth",
    "_std": "std",
    "_min": "lowest",
    "_max": "highest",
}
"""By the suffix of its key, the title of each statistic of a metric over the clients."""

# Such as `test_loss` or `personal_validation_auc`.
_EVALUATED_KEY = re.compile(r"(?P<source>(?:\w+?_)??(?:test|validation|train))_(?P<metric>.+)")
_MAX_MARKED_POINTS = 30
_FAINT_LINE: dict[str, Any] = {"color": GREY, "linewidth": 1, "zorder": 1}

Series = dict[str, str]
"""The keys of the lines in one figure, each with its label in the legend."""


@dataclass(frozen=True)
class _XAxis:
    """What a curve is drawn against, in place of the round."""

    values: Sequence[float]
    """The value at the end of each round."""
    label_axes: Callable[[Axes, str], None]


def is_spread_key(key: str, keys: Collection[str]) -> bool:
    """Tell whether a key is a statistic over the clients of another key, as `test_loss_std` is of `test_loss`."""
    return key.endswith(tuple(SPREAD_TITLES)) and key.rpartition("_")[0] in keys


def accumulate_traffic(rows: list[Row]) -> list[int]:
    """Return the bytes that had been sent, up and down on all links, by the end of each round."""
    return list(accumulate(row["bytes_up"] + row["bytes_down"] + row.get(EDGE_BYTES, 0) for row in rows))


def draw_learning_curves(rows: list[Row], main_metric: str) -> list[Figure]:
    """Draw each evaluated metric against the round, and the main one against the traffic too."""
    by_metric = _group_by_metric(list(dict.fromkeys(key for row in rows for key in row)), main_metric)
    by_metric.setdefault("loss", {})["local_loss"] = "during local training"
    figures = [_draw_series(title_metric(metric), metric, rows, series) for metric, series in by_metric.items()]
    if any(row["bytes_up"] for row in rows):
        metric, series = next(iter(by_metric.items()))
        traffic = _XAxis(accumulate_traffic(rows), label_traffic_axes)
        figures.append(_draw_series(f"{title_metric(metric)} against traffic", metric, rows, series, traffic))
    return [figure for figure in figures if figure]


def draw_time_curve(rows: list[Row], main_metric: str) -> Figure | None:
    """Draw the main metric against the simulated time."""
    metric, series = next(iter(_group_by_metric(list(rows[0]), main_metric).items()))
    time = _XAxis([row.get("sim_seconds", 0) for row in rows], label_time_axes)
    return _draw_series(f"{title_metric(metric)} against simulated time", metric, rows, series, time)


def draw_diagnostics(rows: list[Row], titles: Mapping[str, str]) -> list[Figure]:
    """Draw each of the metrics in `titles` that the run has a value of."""
    figures = [_draw_series(title, key, rows, {key: ""}) for key, title in titles.items()]
    return [figure for figure in figures if figure]


def _group_by_metric(keys: list[str], main_metric: str) -> dict[str, Series]:
    """Group the keys that evaluations wrote by their metric. The main metric comes first, if it is there."""
    by_metric: dict[str, Series] = {}
    for key in keys:
        match = _EVALUATED_KEY.fullmatch(key)
        if match and not is_spread_key(key, keys):
            by_metric.setdefault(match["metric"], {})[key] = match["source"].replace("_", " ")
    return dict(sorted(by_metric.items(), key=lambda item: item[0] != main_metric))


def _draw_series(
    title: str, metric: str, rows: list[Row], series: Series, x_axis: _XAxis | None = None
) -> Figure | None:
    """Draw a line for each key that has values. Return None if none has."""
    rows_by_key = {key: [row for row in rows if row.get(key) is not None] for key in series}
    if not any(rows_by_key.values()):
        return None
    figure, axes = new_axes(title)
    for key, points in rows_by_key.items():
        if not points:
            continue
        xs = [x_axis.values[row["round"]] if x_axis else row["round"] for row in points]
        style = _FAINT_LINE if key == "local_loss" else {}
        marker = "." if len(points) <= _MAX_MARKED_POINTS else ""
        (line,) = axes.plot(xs, [row[key] for row in points], marker=marker, label=series[key], **style)
        if key == f"test_{metric}" and not x_axis:
            _shade_range_of_clients(axes, points, key, line.get_color())
    label_axes = x_axis.label_axes if x_axis else label_round_axes
    label_axes(axes, metric)
    if any(series.values()):
        axes.legend()
    return figure


def _shade_range_of_clients(axes: Axes, rows: list[Row], key: str, colour: Any) -> None:
    if any(row.get(f"{key}_min") is None for row in rows):
        return
    rounds = [row["round"] for row in rows]
    lowest = [row[f"{key}_min"] for row in rows]
    highest = [row[f"{key}_max"] for row in rows]
    axes.fill_between(rounds, lowest, highest, color=colour, alpha=0.15, lw=0, label="range of clients")
