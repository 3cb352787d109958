"""Semantic segmentation: a class for each pixel.

For one image, with the softmax p and the one-hot mask t, both summed over the pixels that are not ignored:

    loss = ce_weight · mean cross-entropy + dice_weight · (1 − mean over k ≥ 1 of (2·Σ p_k·t_k + ε)/(Σ p_k + Σ t_k + ε))

Class 0 is the background. `dice` and `miou` are those of the argmax.
"""

import copy
import math
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raysim.core.errors import ConfigError
from raysim.data.description import Description
from raysim.data.encoding.mask_classes import IGNORED
from raysim.metrics.base import Metric, Values
from raysim.models.outputs import pixel_logits_of
from raysim.tasks.base import Task

DICE_EPSILON = 1e-5


class Segmentation(Task):
    """Cross-entropy plus the soft Dice loss. It records each image's Dice score, and the mean IoU of all pixels."""

    target_kind = "mask"
    main_metric = "dice"
    label_smoothing: float | None = 0.0
    class_count: int | None = None

    def __init__(self, dice_weight: float = 1.0, ce_weight: float = 1.0) -> None:
        for name, weight in {"dice_weight": dice_weight, "ce_weight": ce_weight}.items():
            if not (isinstance(weight, Real) and 0 <= weight < math.inf):
                raise ConfigError(f"task_options.{name}: should be a number, 0 or more (got {weight!r}).")
        if not (dice_weight or ce_weight):
            raise ConfigError("task_options: with dice_weight and ce_weight both 0, there is no loss.")
        self.dice_weight = dice_weight
        self.ce_weight = ce_weight
        if not ce_weight:  # Only the cross-entropy smooths labels.
            self.label_smoothing = None

    def for_data(self, data: Description) -> Self:
        task = copy.copy(self)
        task.class_count = data.num_classes
        return task

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = pixel_logits_of(outputs, targets.shape[1:])
        if self.class_count not in (None, logits.shape[1]):  # a spare class would score a Dice of 1 on every image
            raise ConfigError(
                f"model.name: the model's outputs are for {logits.shape[1]} classes, and the masks have "
                f"{self.class_count}. Replace its last layer, or give a class or a function with num_classes."
            )
        log_probabilities = functional.log_softmax(logits.flatten(2), dim=1)
        targets = targets.flatten(1)
        is_counted = targets != IGNORED
        pixel_losses = functional.nll_loss(log_probabilities, targets, ignore_index=IGNORED, reduction="none")
        if self.label_smoothing:
            pixel_losses = pixel_losses.lerp(-log_probabilities.mean(dim=1) * is_counted, self.label_smoothing)
        cross_entropy = pixel_losses.sum(dim=1) / is_counted.sum(dim=1).clamp(min=1)

        probabilities = log_probabilities[:, 1:].exp() * is_counted[:, None]
        foreground_classes = torch.arange(1, log_probabilities.shape[1], device=targets.device)
        one_hot = targets[:, None] == foreground_classes[:, None]
        overlap = (probabilities * one_hot).sum(dim=2)
        soft_dice = (2 * overlap + DICE_EPSILON) / (probabilities.sum(dim=2) + one_hot.sum(dim=2) + DICE_EPSILON)
        return self.ce_weight * cross_entropy + self.dice_weight * (1 - soft_dice.mean(dim=1))

    def metrics(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        counts = count_pixels(outputs, targets)
        sizes = counts.predicted + counts.true
        dice_by_class = torch.where(sizes > 0, 2 * counts.both / sizes, 1.0)
        return {"dice": dice_by_class[:, 1:].mean(dim=1)}

    def merged_metrics(self) -> dict[str, Metric]:
        return {"miou": MeanIou()}


class MeanIou(Metric):
    """The intersection over the union of all the images' pixels, as a mean over the classes that occur in either."""

    def tally(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        counts = count_pixels(outputs, targets)
        return {"intersection": counts.both, "union": counts.predicted + counts.true - counts.both}

    def value(self, sums: Values) -> np.ndarray:
        iou_by_class = sums["intersection"] / np.maximum(sums["union"], 1)
        return np.asarray(iou_by_class.sum(axis=1) / np.count_nonzero(sums["union"], axis=1))


class PixelCounts(NamedTuple):
    """For each image and class, how many pixels the model gives that class, how many have it, and how many both."""

    predicted: Tensor
    true: Tensor
    both: Tensor


def count_pixels(outputs: Any, targets: Tensor) -> PixelCounts:
    logits = pixel_logits_of(outputs, targets.shape[1:])
    predictions = logits.argmax(dim=1).flatten(1)
    targets = targets.flatten(1)
    is_counted = targets != IGNORED

    def count_by_class(classes: Tensor, is_included: Tensor) -> Tensor:
        return targets.new_zeros(logits.shape[:2]).scatter_add_(1, classes.clamp(min=0), is_included.long()).double()

    return PixelCounts(
        predicted=count_by_class(predictions, is_counted),
        true=count_by_class(targets, is_counted),
        both=count_by_class(targets, predictions == targets),
    )
