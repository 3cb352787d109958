"""The built-in metrics whose tallies are sums. Each equals scikit-learn's, where that has it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raysim.metrics.base import Metric, Values
from raysim.models.outputs import logits_of

CONFIDENCE_BINS = 15
# A sum of squared deviations below this share of the sum of squares is rounding.
_LEAST_RELATIVE_VARIATION = 1e-13


def _tally_confusions(outputs: Any, targets: Tensor) -> dict[str, Tensor]:
    """Return the diagonal and the two margins of the confusion matrix. Targets with several columns are tags."""
    logits = logits_of(outputs)
    if targets.ndim > 1:
        predicted = logits.reshape(targets.shape) > 0
        actual = targets.bool()
    else:
        classes = torch.arange(logits.shape[1], device=logits.device)
        predicted = logits.argmax(dim=1)[:, None] == classes
        actual = targets[:, None] == classes
    return {"correct": predicted & actual, "predicted": predicted, "actual": actual}


def _average_defined(values: np.ndarray) -> np.ndarray:
    """Return each row's mean over the values that are not NaN. `np.nanmean` would warn of a row that has none."""
    return np.asarray(np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1))


class F1(Metric):
    """The F1 score of the second of two classes, or else a macro average.

    That average is over the classes that occur or are predicted, or over all the tags.
    """

    def __init__(self, are_tags: bool) -> None:
        self._are_tags = are_tags

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return _tally_confusions(outputs, targets)

    def value(self, sums: Values) -> np.ndarray:
        by_label = 2 * sums["correct"] / (sums["predicted"] + sums["actual"])
        if self._are_tags:
            return np.where(np.isnan(by_label).all(axis=1), np.nan, np.nan_to_num(by_label).mean(axis=1))
        if by_label.shape[1] == 2:
            return np.asarray(by_label[:, 1])
        return _average_defined(by_label)


class GroupAccuracy(Metric):
    """The accuracy on the examples of some classes. The model is not told that an example is of those."""

    def __init__(self, classes: range) -> None:
        self._classes = classes

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        is_member = (targets >= self._classes.start) & (targets < self._classes.stop)
        return {"correct": is_member & (logits_of(outputs).argmax(dim=1) == targets), "members": is_member}

    def value(self, sums: Values) -> np.ndarray:
        return np.asarray(sums["correct"] / sums["members"])


class BalancedAccuracy(Metric):
    """The mean recall of the classes that occur."""

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        confusions = _tally_confusions(outputs, targets)
        return {"correct": confusions["correct"], "actual": confusions["actual"]}

    def value(self, sums: Values) -> np.ndarray:
        return _average_defined(sums["correct"] / sums["actual"])


class CalibrationError(Metric):
    """The gap between the top class's probability and its accuracy, in bins of equal width (Guo et al. 2017)."""

    mode = "min"

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        logits = logits_of(outputs)
        confidence = logits.double().softmax(dim=1).amax(dim=1).nan_to_num()
        bins = ((confidence * CONFIDENCE_BINS).ceil().long() - 1).clamp(0, CONFIDENCE_BINS - 1)
        gaps = (logits.argmax(dim=1) == targets).double() - confidence
        return {"gap": functional.one_hot(bins, CONFIDENCE_BINS) * gaps[:, None], "count": torch.ones_like(gaps)}

    def value(self, sums: Values) -> np.ndarray:
        return np.asarray(np.abs(sums["gap"]).sum(axis=1) / sums["count"])


class Top5(Metric):
    """The share of examples whose class is among the five with the highest logits."""

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        logits = logits_of(outputs)
        target_logits = logits.gather(1, targets[:, None])
        is_later_class = torch.arange(logits.shape[1]).to(targets) > targets[:, None]
        wins_tie = (logits == target_logits) & is_later_class
        classes_ahead = ((logits > target_logits) | wins_tie).sum(dim=1)
        return {"hits": classes_ahead < 5, "count": torch.ones_like(targets)}

    def value(self, sums: Values) -> np.ndarray:
        return np.asarray(sums["hits"] / sums["count"])


class RootMeanSquareError(Metric):
    """The root of the mean squared error of each target, averaged over the targets."""

    mode = "min"

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        errors = logits_of(outputs).reshape(targets.shape).double() - targets.double()
        return {"errors": errors.square(), "count": torch.ones_like(errors)}

    def value(self, sums: Values) -> np.ndarray:
        return np.asarray(np.sqrt(sums["errors"] / sums["count"]).mean(axis=1))


class R2(Metric):
    """The coefficient of determination, averaged over the targets. A target that does not vary leaves it undefined."""

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        errors = RootMeanSquareError().tally(outputs, targets)
        return errors | {"targets": targets, "squares": targets.double().square()}

    def value(self, sums: Values) -> np.ndarray:
        variation = sums["squares"] - sums["targets"] ** 2 / sums["count"]
        varies = variation > _LEAST_RELATIVE_VARIATION * sums["squares"]
        return np.asarray(np.where(varies, 1 - sums["errors"] / variation, np.nan).mean(axis=1))
