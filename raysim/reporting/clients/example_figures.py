"""Figures of a run's test examples: a confusion matrix, ROC curves, and a metric's spread over the clients."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from raysim.metrics.ranked import Auc, ScoreCounts, split_one_vs_rest
from raysim.reporting.figures import (
    TEXT_COLOUR,
    add_legend,
    choose_line_style,
    count_legend_rows,
    format_metric_axis,
    new_axes,
)
from raysim.reporting.formatting import shorten, title_metric
from raysim.runs.outcomes.predictions import Predictions

_FEW_CLASSES = 4
_MAX_NAMED_CLASSES = 26
_MAX_CLASSES_WITH_COUNTS = 12
_AXIS_CHARACTERS = 45
"""How many characters fit side by side below a confusion matrix."""
_DARK_SHARE = 0.55
"""Above this share, a cell of the matrix is so dark that it needs white text."""
_MAX_NAMED_CURVES = 10
_MAX_POINTS = 400
_UNNAMED_CURVES: dict[str, Any] = {"color": "tab:blue", "alpha": 0.25, "linewidth": 1.3}


class _BinaryScores(NamedTuple):
    """The examples behind one ROC curve."""

    scores: np.ndarray
    is_positive: np.ndarray


def draw_confusion_matrix(predictions: Predictions, classes: list[str], title: str) -> Figure | None:
    """Draw the matrix in shades of each true class's shares. Return None unless each example has one class."""
    outputs = predictions.outputs
    targets = predictions.targets
    if outputs is None or targets is None or targets.ndim > 1 or outputs.shape[1] != len(classes):
        return None
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (targets, outputs.argmax(axis=1)), 1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    figure, axes = new_axes(title, height=_choose_height(classes))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    axes.set(xlabel="predicted", ylabel="true")
    axes.grid(visible=False)
    if len(classes) <= _MAX_NAMED_CLASSES:
        names = [shorten(name, 16) for name in classes]
        is_crowded = sum(len(name) + 1 for name in names) > _AXIS_CHARACTERS
        axes.set_xticks(range(len(names)), names, rotation=90 if is_crowded else 0)
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= _MAX_CLASSES_WITH_COUNTS:
        _write_counts(axes, counts, shares)
    else:
        figure.colorbar(axes.images[0], axes.inset_axes((1.03, 0, 0.04, 1)), format=PercentFormatter(1))
    return figure


def _choose_height(classes: list[str]) -> float:
    return 3.2 if len(classes) <= _FEW_CLASSES else 4.4


def _write_counts(axes: Axes, counts: np.ndarray, shares: np.ndarray) -> None:
    """Write each count into its cell. Only a small matrix shows its zeros."""
    for (row, column), count in np.ndenumerate(counts):
        if count or len(counts) <= _FEW_CLASSES:
            colour = "white" if shares[row, column] > _DARK_SHARE else TEXT_COLOUR
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, fontsize="small")


def draw_roc_curves(predictions: Predictions, classes: list[str], title: str) -> Figure | None:
    """Draw a curve for each class against the rest; or, with two classes, for all clients and each of a few."""
    outputs = predictions.outputs
    targets = predictions.targets
    if outputs is None or targets is None or outputs.shape[1] != len(classes):
        return None
    curves = {
        classes[label]: _BinaryScores(scores, is_positive)
        for label, scores, is_positive in split_one_vs_rest(outputs, targets)
    }
    if len(curves) == 1:
        positive_class, examples = curves.popitem()
        curves = {"all together": examples} | _split_by_client(examples, predictions)
        title = f"{title}, for {shorten(positive_class)}"
    curves = {name: examples for name, examples in curves.items() if _has_both_outcomes(examples)}
    if not curves:
        return None

    figure, axes = new_axes(title, height=_choose_height(classes))
    axes.plot([0, 1], [0, 1], color="#c4c9d2", linewidth=1, linestyle="--")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    counts = {name: _count_scores(examples) for name, examples in curves.items()}
    if len(counts) > _MAX_NAMED_CURVES:
        axes.add_collection(LineCollection([_trace_roc_curve(levels) for levels in counts.values()], **_UNNAMED_CURVES))
        return figure
    for index, (name, levels) in enumerate(counts.items()):
        label = f"{shorten(name)}: AUC {Auc().area(levels, 1)[0]:.3f}"
        axes.plot(*_trace_roc_curve(levels).T, linewidth=1.3, label=label, **choose_line_style(index))
    lines = axes.lines[1:]  # without the diagonal
    axes.legend(lines, [str(line.get_label()) for line in lines], loc="lower right", fontsize="small")
    return figure


def _split_by_client(examples: _BinaryScores, predictions: Predictions) -> dict[str, _BinaryScores]:
    """Return each client's examples, or nothing where there is one client or too many for a legend."""
    if not 1 < len(predictions.clients) < _MAX_NAMED_CURVES:
        return {}
    by_client = {}
    for index, name in enumerate(predictions.clients):
        belongs = predictions.groups == index
        by_client[name] = _BinaryScores(examples.scores[belongs], examples.is_positive[belongs])
    return by_client


def _has_both_outcomes(examples: _BinaryScores) -> bool:
    return bool(0 < examples.is_positive.sum() < len(examples.is_positive))


def _count_scores(examples: _BinaryScores) -> ScoreCounts:
    return ScoreCounts.of(examples.scores, examples.is_positive, np.zeros(len(examples.scores), int), 1)


def _trace_roc_curve(levels: ScoreCounts) -> np.ndarray:
    """Return a row for each corner of the curve, with its false and its true positive rate."""
    false_rates = np.append(0, levels.negatives.cumsum() / levels.negatives.sum())
    true_rates = np.append(0, levels.positives.cumsum() / levels.positives.sum())
    # The points are spaced evenly along the curve, so that its steep start keeps its shape.
    distances = false_rates + true_rates
    kept = np.unique(np.searchsorted(distances, np.linspace(0, 2, _MAX_POINTS)).clip(max=len(distances) - 1))
    points = np.column_stack([false_rates[kept], true_rates[kept]])
    is_on_straight_stretch = (points[:-2] == points[2:]).any(axis=1)
    return np.delete(points, 1 + np.flatnonzero(is_on_straight_stretch), axis=0)


def draw_client_spread(values_by_model: dict[str, np.ndarray], metric: str) -> Figure | None:
    """Draw each model's value for each client, from the lowest to the highest. It takes two clients."""
    defined = {name: np.sort(values[~np.isnan(values)]) for name, values in values_by_model.items()}
    curves = {name: values for name, values in defined.items() if len(values) > 1}
    if not curves:
        return None
    height = 3 + 0.2 * count_legend_rows(list(curves))
    figure, axes = new_axes(f"{title_metric(metric)} over the clients", height=height)
    for index, values in enumerate(curves.values()):
        steps = values if len(values) <= _MAX_POINTS else np.quantile(values, np.linspace(0, 1, _MAX_POINTS))
        shares = np.linspace(0, 1, len(steps) + 1)
        axes.plot(shares, np.append(steps, steps[-1]), drawstyle="steps-post", **choose_line_style(index))
    axes.set_xlabel("share of the clients, from the lowest")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    format_metric_axis(axes.yaxis, metric)
    if len(curves) > 1:
        add_legend(figure, axes.lines, list(curves))
    return figure
