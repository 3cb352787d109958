"""The figures of a search: its trials' scores against their number, the round and the searched keys."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from raysim.config.space import Dimension, Space
from raysim.reporting.figures import GREY, label_round_axes, new_axes
from raysim.reporting.formatting import format_number
from raysim.runs.trials import TrialRecord

SCORED_STATUSES = ("complete", "pruned")
"""The statuses of the trials that have a score."""


class _Mark(NamedTuple):
    marker: str
    colour: str


_MARKS = {
    "complete": _Mark("o", "#1f77b4"),
    "pruned": _Mark("v", GREY),
    "diverged": _Mark("x", "#d62728"),
    "failed": _Mark("+", "k"),
}
_WINNER_COLOUR = "#2ca02c"
_MAX_TICK_LENGTH = 24
# These two are shares of an axis.
_MARGIN = 0.04
_HEIGHT_WITHOUT_SCORE = 0.02


@dataclass(frozen=True)
class SearchResults:
    """What a search's figures and tables are made from."""

    trials: list[TrialRecord]
    best: TrialRecord | None
    """The winner, or until there is one the trial that leads."""
    space: Space
    score_name: str
    """The split and the metric, such as "validation accuracy"."""
    maximize: bool


def draw_scores_by_trial(results: SearchResults) -> Figure:
    """Draw each trial's score against its number, with a line for the best score so far."""
    trials = results.trials
    figure, axes = new_axes("Score by trial")
    _scatter_scores(axes, results, [trial.number for trial in trials])
    if complete := [trial for trial in trials if trial.status == "complete"]:
        better = np.maximum if results.maximize else np.minimum
        best_so_far = better.accumulate(np.array([trial.score for trial in complete]))
        numbers = [*(trial.number for trial in complete), trials[-1].number]
        scores = [*best_so_far, best_so_far[-1]]
        axes.step(numbers, scores, where="post", color=_WINNER_COLOUR, label="best so far", zorder=1)
    axes.set_xlabel("trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=5, columnspacing=0.8, handletextpad=0.2)
    return figure


def draw_trial_curves(results: SearchResults) -> Figure:
    """Draw each trial's score against the round."""
    figure, axes = new_axes("Each trial by round; the winner in green")
    for trial in results.trials:
        if not trial.curve:
            continue
        rounds, scores = zip(*sorted(trial.curve.items()), strict=True)
        if trial is results.best:
            axes.plot(rounds, scores, ".-", color=_WINNER_COLOUR, lw=2, zorder=3)
        else:
            colour = _MARKS[trial.status].colour if trial.status in _MARKS else GREY
            axes.plot(rounds, scores, ".-", color=colour, lw=0.8, zorder=2)
    axes.set_ylabel(results.score_name)
    label_round_axes(axes, results.score_name)
    return figure


def draw_scores_by_key(results: SearchResults, key: str) -> Figure:
    """Draw each trial's score against its value of one searched key."""
    figure, axes = new_axes(f"Score against {key}")
    _scatter_scores(axes, results, _set_up_key_axis(axes, "x", key, results))
    return figure


def draw_score_map(results: SearchResults, x_key: str, y_key: str) -> Figure:
    """Draw the trials in the plane of two searched keys, each in the colour of its score."""
    figure, axes = new_axes(f"{x_key} against {y_key}; the winner is ringed")
    trials = results.trials
    best = results.best
    xs = np.array(_set_up_key_axis(axes, "x", x_key, results), float)
    ys = np.array(_set_up_key_axis(axes, "y", y_key, results), float)
    scores = np.array([trial.score if trial.status in SCORED_STATUSES else np.nan for trial in trials], float)
    scale = Normalize(np.nanmin(scores), np.nanmax(scores)) if best else None
    for status, mark in _MARKS.items():
        has_status = np.array([trial.status == status for trial in trials])
        if not has_status.any():
            continue
        colours: Any = {"c": scores[has_status], "norm": scale} if status in SCORED_STATUSES else {"color": mark.colour}
        dots = axes.scatter(xs[has_status], ys[has_status], 55, marker=mark.marker, **colours)
        if best and status == best.status:
            ticks = PercentFormatter(1) if "accuracy" in results.score_name else None
            figure.colorbar(dots, label=results.score_name, format=ticks)
            index = trials.index(best)
            axes.scatter(xs[index], ys[index], 220, facecolor="none", edgecolor=_WINNER_COLOUR, linewidth=1.5)
    return figure


def draw_importances(importances: dict[str, float]) -> Figure:
    """Draw a bar for each searched key, with the first on top."""
    figure, axes = new_axes("Importance of each parameter")
    axes.barh(list(importances)[::-1], list(importances.values())[::-1], height=0.5)
    axes.set(xlim=(0, 1), xlabel="share, over all trials")
    return figure


def _scatter_scores(axes: Axes, results: SearchResults, positions: list[Any]) -> None:
    """Mark each trial that has a horizontal position. One without a score sits on the axis."""
    for status, mark in _MARKS.items():
        pairs = zip(positions, results.trials, strict=True)
        points = [(x, trial.score) for x, trial in pairs if trial.status == status and x is not None]
        if not points:
            continue
        xs, ys = map(np.array, zip(*points, strict=True))
        transform = axes.transData
        if status not in SCORED_STATUSES:
            ys = np.full(len(xs), _HEIGHT_WITHOUT_SCORE)
            transform = axes.get_xaxis_transform()
        axes.plot(xs, ys, mark.marker, color=mark.colour, label=status, transform=transform)
        axes.update_datalim([(x, 0) for x in xs], updatey=False)
    axes.set_ylabel(results.score_name)
    if "accuracy" in results.score_name:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _set_up_key_axis(axes: Axes, side: Literal["x", "y"], key: str, results: SearchResults) -> list[Any]:
    """Set up one axis for a searched key. Return each trial's position on it, or None where it has none."""
    dimension = results.space[key]
    values = [trial.parameters.get(key) for trial in results.trials]
    axis = getattr(axes, f"{side}axis")
    axis.set_label_text(key)
    if dimension.kind != "choice":
        _set_up_range_axis(axes, side, dimension)
        return [value if dimension.is_on_scale(value) else None for value in values]
    numbers = [choice for choice in dimension.values if isinstance(choice, int | float)]
    names = list(dict.fromkeys(map(format_number, [*numbers, *values])))
    axis.set_ticks(range(len(names)), [name[-_MAX_TICK_LENGTH:] for name in names])
    axes.set(**{f"{side}lim": (-0.5, len(names) - 0.5)})
    return [names.index(format_number(value)) for value in values]


def _set_up_range_axis(axes: Axes, side: Literal["x", "y"], dimension: Dimension) -> None:
    low, high = dimension.values
    if dimension.kind != "log":
        margin = (high - low) * _MARGIN
        axes.set(**{f"{side}lim": (low - margin, high + margin)})
        return
    factor = (high / low) ** _MARGIN
    axes.set(**{f"{side}scale": "log", f"{side}lim": (low / factor, high * factor)})
    axis = getattr(axes, f"{side}axis")
    axis.set_major_formatter(FuncFormatter(_format_tick))
    if high / low > 10:
        axis.set_minor_locator(NullLocator())  # the grid shows the powers of ten, and each tick takes long to draw
    else:
        axis.set_minor_formatter(FuncFormatter(_format_tick))


def _format_tick(value: float, _position: int) -> str:
    return f"{value:g}"
