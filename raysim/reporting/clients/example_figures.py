"""Figures of a run's test examples: what is taken for what, ROC curves, and the spread over clients."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from raysim.metrics.ranked import Auc, Levels, one_against_rest
from raysim.reporting.figures import add_legend, legend_rows, line_style, new_axes, scale_for, shortened
from raysim.reporting.pages import title_of
from raysim.runs.outcomes.predictions import Predictions

_MOST_NAMED, _MOST_COUNTED, _MOST_CURVES, _MOST_POINTS = 26, 12, 10, 400


def confusion_figure(model: Predictions, classes: list[str], title: str) -> Figure | None:
    """Colours are shares of each true class."""
    if (
        model.outputs is None
        or model.targets is None
        or model.targets.ndim > 1
        or model.outputs.shape[1] != len(classes)
    ):
        return None
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (model.targets, model.outputs.argmax(axis=1)), 1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure, axes = new_axes(title, height=3.2 if len(classes) < 5 else 4.4)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    axes.set(xlabel="predicted", ylabel="true")
    axes.grid(visible=False)
    if len(classes) <= _MOST_NAMED:
        names = [shortened(name, 16) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (sum(map(len, names)) + len(names) > 45))
        axes.set_yticks(range(len(names)), names)
    for row, column in (
        np.argwhere(counts > 0 if len(classes) > 4 else counts >= 0) if len(classes) <= _MOST_COUNTED else ()
    ):
        colour = "white" if shares[row, column] > 0.55 else "#1d2330"
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, fontsize="small")
    if len(classes) > _MOST_COUNTED:
        figure.colorbar(axes.images[0], format=PercentFormatter(1))
    return figure


def roc_figure(model: Predictions, classes: list[str], title: str) -> Figure | None:
    """Of two classes, a curve for each of a few clients. Of more, one for each class against the rest."""
    if model.outputs is None or model.targets is None or model.outputs.shape[1] != len(classes):
        return None
    curves = {classes[label]: pair for label, *pair in one_against_rest(model.outputs, model.targets)}
    if len(curves) == 1:
        ((positive, (scores, is_positive)),) = curves.items()
        few = model.clients if 1 < len(model.clients) < _MOST_CURVES else []
        curves = {name: [scores[model.groups == at], is_positive[model.groups == at]] for at, name in enumerate(few)}
        curves, title = {"all together": [scores, is_positive]} | curves, f"{title}, for {shortened(positive)}"
    curves = {name: pair for name, pair in curves.items() if 0 < pair[1].sum() < len(pair[1])}
    if not curves:
        return None
    figure, axes = new_axes(title, height=3.2 if len(classes) < 5 else 4.4)
    axes.plot([0, 1], [0, 1], color="#c4c9d2", linewidth=1, linestyle="--")
    for place, (name, (scores, is_positive)) in enumerate(curves.items()):
        levels = Levels.of(scores, is_positive, np.zeros(len(scores), int), 1)
        points = np.array([np.append(0, own.cumsum() / own.sum()) for own in (levels.negatives, levels.positives)])
        # By the way along the curve, so that its steep start keeps its shape.
        kept = np.unique(
            np.searchsorted(points.sum(axis=0), np.linspace(0, 2, _MOST_POINTS)).clip(max=points.shape[1] - 1)
        )
        style = line_style(place) if len(curves) <= _MOST_CURVES else {"color": "tab:blue", "alpha": 0.25}
        axes.plot(
            *points[:, kept], linewidth=1.3, label=f"{shortened(name)}: AUC {Auc().area(levels, 1)[0]:.3f}", **style
        )
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    if len(curves) <= _MOST_CURVES:
        axes.legend(
            axes.lines[1:], [str(line.get_label()) for line in axes.lines[1:]], loc="lower right", fontsize="small"
        )
    return figure


def spread_figure(values: dict[str, np.ndarray], metric: str) -> Figure | None:
    """Each model's clients, from the lowest value to the highest."""
    defined = {name: np.sort(own[~np.isnan(own)]) for name, own in values.items()}
    if not (defined := {name: own for name, own in defined.items() if len(own) > 1}):
        return None
    figure, axes = new_axes(f"{title_of(metric)} over the clients", height=3 + 0.2 * legend_rows(list(defined)))
    for place, own in enumerate(defined.values()):
        own = own if len(own) <= _MOST_POINTS else np.quantile(own, np.linspace(0, 1, _MOST_POINTS))
        axes.plot(np.linspace(0, 1, len(own) + 1), np.append(own, own[-1]), drawstyle="steps-post", **line_style(place))
    axes.set_xlabel("share of the clients, from the lowest")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    scale_for(axes.yaxis, metric)
    if len(defined) > 1:
        add_legend(figure, axes.lines, list(defined))
    return figure
