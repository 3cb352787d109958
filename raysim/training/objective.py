"""The loss that a client trains on: the task's or the user's, with class weights, smoothed labels and mixed labels."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError
from raysim.core.trees import replace_fields, tree_leaves
from raysim.core.weights import widen_half_precision
from raysim.data.encoding.labels import IGNORED_LABEL
from raysim.models.outputs import main_logits_of, mask_classes
from raysim.tasks.base import Task, has_own_forward
from raysim.training.batches import Batch
from raysim.training.client_code import LossShapes
from raysim.training.mixing import MixedBatch
from raysim.training.steps import ForwardLoss, Loss, OutputLoss

MeanLoss = Callable[[Any, Tensor], Tensor]


class Objective:
    """One client's training loss. Evaluation never uses it."""

    def __init__(
        self,
        task: Task,
        users_loss: MeanLoss | None = None,
        label_smoothing: float = 0.0,
        class_counts: Tensor | None = None,
        loss_shapes: LossShapes | None = None,
        open_classes: range | None = None,
    ) -> None:
        """With `class_counts`, each example is weighted so that all of the client's classes count the same."""
        self._task: Task = replace_fields(task, {"label_smoothing": label_smoothing}) if label_smoothing else task
        self._users_loss = None if users_loss is None else UsersLoss(users_loss, loss_shapes)
        self._open_classes = open_classes
        self._class_weights = None if class_counts is None else _compute_balanced_weights(class_counts)

    def of_targets(self, outputs: Any, targets: Tensor) -> Tensor:
        """Return the mean loss of outputs and targets, as the task's `run_model` gives them."""
        outputs = mask_classes(outputs, self._open_classes)
        if self._users_loss:
            return self._users_loss(outputs, targets)
        if self._class_weights is None:
            return self._task.mean_loss(outputs, targets)
        losses = self._task.loss(outputs, targets).reshape(len(targets), -1).mean(dim=1)
        return (losses * self._class_weights.to(losses)[targets]).mean()

    def of_outputs(self, outputs: Any, batch: Batch) -> Tensor:
        """Return the mean loss of the model's outputs for a batch, which may be a mixed one."""
        if not isinstance(batch, MixedBatch):
            return self.of_targets(outputs, batch.targets)
        targets, partner_targets, share = batch.blend
        return share * self.of_targets(outputs, targets) + (1 - share) * self.of_targets(outputs, partner_targets)

    def as_loss(self) -> Loss:
        """Return the objective as a request's loss, in the form that allows the fastest execution path."""
        if has_own_forward(self._task):
            return ForwardLoss(self._of_module)
        return OutputLoss(self.of_outputs, is_the_tasks=self._users_loss is None)

    def _of_module(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.of_targets(*self._task.run_model(module, batch.inputs, batch.targets))


class UsersLoss:
    """Calls `client.loss`. A module is copied first, so that nothing it keeps passes from one client to the next."""

    def __init__(self, loss: MeanLoss, shapes: LossShapes | None = None) -> None:
        self._loss = loss
        self._shapes = shapes or LossShapes()
        self._ignore_index = _find_ignore_index(loss)
        self._needs_copy = isinstance(loss, nn.Module)
        is_torch_function = getattr(loss, "__module__", None) == nn.functional.__name__
        self._takes_logits = is_torch_function or isinstance(loss, nn.modules.loss._Loss)

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        if self._takes_logits:
            outputs = widen_half_precision(main_logits_of(outputs))
        if isinstance(outputs, Tensor) and targets.is_floating_point() and outputs.numel() == targets.numel():
            outputs = outputs.flatten() if self._shapes.flat_outputs else outputs.reshape(targets.shape)
        if self._shapes.flat_targets:
            targets = targets.flatten()
        if self._ignore_index != IGNORED_LABEL and not targets.is_floating_point():
            targets = targets.masked_fill(targets == IGNORED_LABEL, self._ignore_index)
        if self._needs_copy:
            self._loss = _copy_for(self._loss, outputs, targets.device)
            self._needs_copy = False
        value = self._loss(outputs, targets)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            actual = f"a tensor of the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ConfigError(f"client.loss: it must return the batch's mean as a tensor of one value, not {actual}.")
        return value.reshape(())


def _find_ignore_index(loss: MeanLoss) -> int:
    """Return the target that a loss skips, if it says so, or if all the modules inside it that say so agree."""
    if isinstance(loss, partial):
        values = [loss.keywords.get("ignore_index")]
    else:
        members = loss.modules() if isinstance(loss, nn.Module) else [loss]
        values = [getattr(member, "ignore_index", None) for member in members]
    indices = {value for value in values if type(value) is int}
    return indices.pop() if len(indices) == 1 else IGNORED_LABEL


def _copy_for(loss: Any, outputs: Any, device: torch.device) -> MeanLoss:
    """Return a copy of a module on the device. Its class weights, for example, must be as wide as the outputs."""
    is_float64 = any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(outputs))
    copied: MeanLoss = copy.deepcopy(loss).to(device, torch.float64 if is_float64 else torch.float32)
    return copied


def _compute_balanced_weights(class_counts: Tensor) -> Tensor:
    """Return scikit-learn's `balanced` weights, over the classes that occur. The examples' mean weight is 1."""
    counts = class_counts.double()
    return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))


def can_smooth_labels(task: Task) -> bool:
    """Tell whether the class that gives a task its loss also declares `label_smoothing`, and so reads it."""
    for task_class in type(task).__mro__:
        members = vars(task_class)
        if "label_smoothing" in members or "loss" in members or "mean_loss" in members:
            return "label_smoothing" in members and task.label_smoothing is not None
    return False
