"""The local optimizer, and one client's steps with it on a worker's model."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raysim.core.parts import Part
from raysim.core.trees import map_tensors
from raysim.core.weights import Moments
from raysim.models.introspection import call_module
from raysim.training.batches import Batch
from raysim.training.directions import GradResult
from raysim.training.torch_optimizer import OptimizerClass, TorchOptimizer
from raysim.training.worker_model import Gradients, WorkerModel

Loss = Callable[[nn.Module, Batch], Tensor]
_FlatGradient = tuple[Tensor, set[int]]
"""A step's gradient, and the positions of the parameters that got none."""


@dataclass(frozen=True)
class OutputLoss:
    """A loss that reads nothing of the model but its outputs for the batch, so that it needs no module."""

    of_outputs: Callable[[Any, Batch], Tensor]
    is_the_tasks: bool = False
    """Whether it is the task's own loss, at most with smoothed labels or class weights, and runs no user's code."""

    def __call__(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.of_outputs(call_module(module, batch.inputs), batch)


@dataclass(frozen=True)
class ForwardLoss:
    """A loss that does no more with the module than call it, as its task does, which allows faster layers."""

    of_module: Loss

    def __call__(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.of_module(module, batch)


@dataclass(frozen=True)
class LocalOptimizer:
    """SGD with momentum, or Adam, along the direction ``clip(g) + weight_decay·y + mu·(y − anchor) + shift``.

    A setting is off if it is None, False or 0. A fast trainer lists the settings that it implements, so a new one sends
    its requests to a slower trainer until it is listed.
    """

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float | None = None
    mu: float = 0.0
    """The strength of the proximal term."""
    anchor: Tensor | None = None
    shift: Tensor | None = None
    adam: tuple[float, float, float] | None = None
    """β₁, β₂ and ε."""
    nesterov: bool = False
    decoupled_decay: float = 0.0
    """AdamW's λ. Each step first multiplies the weights by ``1 − lr·λ``."""
    lr_factors: tuple[float, ...] | None = None
    """Multiplies `lr` in each step, under a schedule by steps. Their mean is 1."""
    torch_class: OptimizerClass | None = None
    """A `torch.optim` class that takes the steps along the direction, in place of SGD or Adam."""

    def get_step_lr(self, step: int) -> float:
        """Return the learning rate of a request's step, counted from 0."""
        return self.lr * self.lr_factors[step] if self.lr_factors else self.lr

    def at_step(self, step: int) -> "LocalOptimizer":
        """Return the optimizer with the learning rate of that step, as `apply_step` needs it."""
        return replace(self, lr=self.get_step_lr(step), lr_factors=None) if self.lr_factors else self

    @property
    def is_bare_sgd(self) -> bool:
        """Whether a step only subtracts the gradient times the learning rate."""
        return self.uses_only(_BARE_SGD_SETTINGS)

    @property
    def shared_settings(self) -> Hashable:
        """The values on which clients must agree to step together."""
        return _get_shared_settings(self)

    def uses_only(self, settings: frozenset[str]) -> bool:
        """Return whether every setting but these is off."""
        for name in _list_other_settings(settings):
            value = getattr(self, name)
            if value is not None and (name in _VECTOR_SETTINGS or value):
                return False
        return True

    def create_moments(self, like: Tensor) -> Moments:
        """Return zeros in the shape of `like` for each vector of state that this optimizer keeps."""
        first = torch.zeros_like(like) if self.momentum or self.adam else None
        second = torch.zeros_like(like) if self.adam else None
        return Moments(0, first, second)


_ALL_SETTINGS = frozenset(setting.name for setting in fields(LocalOptimizer))
_VECTOR_SETTINGS = frozenset({"anchor", "shift"})
_BARE_SGD_SETTINGS = frozenset({"lr", "lr_factors", "anchor"})  # Without `mu`, the anchor does nothing.
_get_shared_settings = attrgetter(*sorted(_ALL_SETTINGS - _VECTOR_SETTINGS - {"mu"}))


@cache
def _list_other_settings(settings: frozenset[str]) -> frozenset[str]:
    return _ALL_SETTINGS - settings


@dataclass(frozen=True)
class StepsResult:
    """What local steps leave besides the new weights."""

    steps: int
    mean_loss: float
    moments: Moments


class BatchGradients(NamedTuple):
    """The gradients of one batch's loss."""

    gradients: Gradients
    loss: Tensor
    weight: int
    """The number of examples or tokens in the batch."""


class _LossHistory:
    """Keeps the steps' losses on the device, so that no step waits for the host."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self.weights: list[int] = []
        """The examples or tokens of each step."""

    def add(self, loss: Tensor, weight: int) -> None:
        self._losses.append(loss)
        self.weights.append(weight)

    def compute_mean(self) -> float:
        losses = torch.stack(self._losses).tolist()
        total_weight = sum(self.weights) or 1  # A Poisson batch may be empty.
        return float(sum(loss * weight for loss, weight in zip(losses, self.weights, strict=True)) / total_weight)

    def summarise(self, moments: Moments) -> StepsResult:
        return StepsResult(len(self.weights), self.compute_mean(), moments)


def run_local_steps(
    model: WorkerModel,
    batches: Iterable[Batch],
    loss: Loss,
    optimizer: LocalOptimizer,
    seed: int,
    moments: Moments | None = None,
    defer: bool = False,
    frozen: Part | None = None,
    step_gradients: Iterable[GradResult] | None = None,
) -> StepsResult:
    """Take one step for each batch, from the model's present weights. `moments` is left unchanged.

    `defer` says that `loss` does not itself differentiate the model, which lets the `kernels` path save work.
    `frozen` is what `WorkerModel.masked` holds still: no weight decay, proximal term or momentum moves it either.
    `step_gradients` replace the batches' gradients.
    """
    moments = moments or Moments()
    model.begin_training()
    if step_gradients is None:
        batch_gradients = differentiate_batches(model, batches, loss, seed, defer=defer)
        return follow_batch_gradients(model, batch_gradients, optimizer, moments, frozen)
    history = _LossHistory()
    take_steps = _take_steps_by_class if optimizer.torch_class else _take_steps
    return history.summarise(take_steps(model, _record_losses(step_gradients, history), optimizer, moments, frozen))


def follow_batch_gradients(
    model: WorkerModel,
    batch_gradients: Iterable[BatchGradients],
    optimizer: LocalOptimizer,
    moments: Moments,
    frozen: Part | None,
) -> StepsResult:
    """Take one step for each batch's gradients. The other arguments are as in `run_local_steps`."""
    history = _LossHistory()
    if optimizer.is_bare_sgd:
        for step, batch in enumerate(batch_gradients):
            history.add(batch.loss, batch.weight)
            model.apply_sgd_step(batch.gradients, optimizer.get_step_lr(step))
        return history.summarise(moments.copy())
    flat_gradients = _flatten_gradients(model, batch_gradients, history)
    take_steps = _take_steps_by_class if optimizer.torch_class else _take_steps
    return history.summarise(take_steps(model, flat_gradients, optimizer, moments, frozen))


def follow_gradients(
    parameters: Tensor, step_gradients: Iterable[GradResult], optimizer: LocalOptimizer, moments: Moments | None = None
) -> StepsResult:
    """Take one step for each gradient, where the loss reaches all the parameters and none is frozen.

    Each step gives `parameters` new memory, and writes neither to the old one nor to the gradient.
    """
    history = _LossHistory()
    moments = (moments or Moments()).copy()
    is_bare_sgd = optimizer.is_bare_sgd
    for step, result in enumerate(step_gradients):
        history.add(result.loss, result.weight)
        if is_bare_sgd:
            parameters.data = parameters.add(result.gradient.to(parameters), alpha=-optimizer.get_step_lr(step))
            continue
        parameters.data = parameters.clone()
        direction = compute_direction(result.gradient.clone(), parameters, optimizer)
        moments = apply_step(parameters, direction, optimizer.at_step(step), moments)
    return history.summarise(moments)


def compute_mean_gradient(
    model: WorkerModel, batches: Iterable[Batch], loss: Loss, seed: int, defer: bool = False
) -> tuple[Tensor, float]:
    """Return the mean gradient and the mean loss over the batches, each weighted by its examples or tokens."""
    model.begin_training()
    return average_gradients(model, differentiate_batches(model, batches, loss, seed, defer=defer))


def average_gradients(model: WorkerModel, batch_gradients: Iterable[BatchGradients]) -> tuple[Tensor, float]:
    """Return the weighted means of the batches' gradients and of their losses."""
    total = torch.zeros_like(model.flat)
    history = _LossHistory()
    for batch in batch_gradients:
        history.add(batch.loss, batch.weight)
        total.add_(model.flatten(batch.gradients), alpha=batch.weight)
    return total.div_(sum(history.weights)), history.compute_mean()


def compute_direction(gradient: Tensor, weights: Tensor, optimizer: LocalOptimizer) -> Tensor:
    """Turn a gradient into the step's direction, in place. It is one client's vector, or a row for each of several."""
    if optimizer.clip:
        norm = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float64)
        gradient.mul_((optimizer.clip / norm).clamp_(max=1).to(gradient.dtype))
    if optimizer.weight_decay:
        gradient.add_(weights, alpha=optimizer.weight_decay)
    if optimizer.mu:
        assert optimizer.anchor is not None
        gradient.add_(weights - optimizer.anchor, alpha=optimizer.mu)
    if optimizer.shift is not None:
        gradient.add_(optimizer.shift)
    return gradient


def apply_step(
    weights: Tensor, direction: Tensor, optimizer: LocalOptimizer, moments: Moments, frozen: Part | None = None
) -> Moments:
    """Take one step, in place in the weights and in the vectors of `moments`, and return the new moments.

    The direction must be zero in the `frozen` part, which then does not decay either.
    """
    steps = moments.steps + 1
    shrinkage = optimizer.lr * optimizer.decoupled_decay
    if shrinkage and frozen:
        weights.sub_(frozen.clear(weights.clone()), alpha=shrinkage)
    elif shrinkage:
        weights.mul_(1 - shrinkage)
    if optimizer.adam:
        beta1, beta2, eps = optimizer.adam
        first = torch.zeros_like(weights) if moments.first is None else moments.first
        second = torch.zeros_like(weights) if moments.second is None else moments.second
        first.lerp_(direction, 1 - beta1)
        second.mul_(beta2).addcmul_(direction, direction, value=1 - beta2)
        denominator = (second / (1 - beta2**steps)).sqrt_().add_(eps)
        weights.addcdiv_(first, denominator, value=-optimizer.lr / (1 - beta1**steps))
        return Moments(steps, first, second)
    if optimizer.momentum:
        if moments.first is None:
            velocity = direction.clone()
        else:
            velocity = moments.first.mul_(optimizer.momentum).add_(direction)
        moments = replace(moments, steps=steps, first=velocity)
        direction = direction.add(velocity, alpha=optimizer.momentum) if optimizer.nesterov else velocity
    weights.add_(direction, alpha=-optimizer.lr)
    return moments


def differentiate_batches(
    model: WorkerModel, batches: Iterable[Batch], loss: Loss, seed: int, first_step: int = 0, defer: bool = False
) -> Iterator[BatchGradients]:
    """Yield each batch's gradients. The steps' numbers, which seed the dropout masks, count from `first_step`."""
    for step, batch in enumerate(batches, first_step):
        model.dropout.begin_step([seed], step)
        value, gradients = model.differentiate_batch(loss, batch, defer)
        yield BatchGradients(gradients, value, batch.weight)


def _flatten_gradients(
    model: WorkerModel, batch_gradients: Iterable[BatchGradients], history: _LossHistory
) -> Iterator[_FlatGradient]:
    for batch in batch_gradients:
        history.add(batch.loss, batch.weight)
        unreached = model.find_unreached(batch.gradients)
        yield model.flatten(batch.gradients), unreached


def _record_losses(step_gradients: Iterable[GradResult], history: _LossHistory) -> Iterator[_FlatGradient]:
    for result in step_gradients:
        history.add(result.loss, result.weight)
        yield result.gradient, result.unreached


def _take_steps(
    model: WorkerModel,
    gradients: Iterable[_FlatGradient],
    optimizer: LocalOptimizer,
    moments: Moments,
    frozen: Part | None,
) -> Moments:
    """Take a step of SGD or Adam for each gradient, and return the new moments."""
    new_moments = moments.copy()
    if frozen:
        map_tensors(frozen.clear, new_moments)
    for step, (gradient, unreached) in enumerate(gradients):
        new_moments = _step_model(model, gradient, unreached, optimizer.at_step(step), new_moments, frozen)
    if not frozen:
        return new_moments
    first = _restore_frozen_values(new_moments.first, moments.first, frozen)
    second = _restore_frozen_values(new_moments.second, moments.second, frozen)
    return replace(new_moments, first=first, second=second)


def _take_steps_by_class(
    model: WorkerModel,
    gradients: Iterable[_FlatGradient],
    optimizer: LocalOptimizer,
    moments: Moments,
    frozen: Part | None,
) -> Moments:
    """Take a step of a `torch.optim` class for each gradient, and return its new state."""
    assert optimizer.torch_class
    stepper = TorchOptimizer(optimizer.torch_class, model.split(model.flat), optimizer.lr, moments)
    frozen_positions = {position for position, slot in enumerate(model.slots) if frozen and slot.name in frozen.names}
    for step, (gradient, unreached) in enumerate(gradients):
        with torch.no_grad():
            direction = compute_direction(gradient, model.flat, optimizer)
            resting = frozen_positions | _find_resting(optimizer, unreached)
            stepper.step(model.split(direction), resting, optimizer.get_step_lr(step))
            model.scatter()
    return stepper.read_state()


def _find_resting(optimizer: LocalOptimizer, unreached: set[int]) -> set[int]:
    """Return the positions of the parameters that sit out a step. A proximal term and a shift reach all of them."""
    return set() if optimizer.mu or optimizer.shift is not None else unreached


@torch.no_grad()
def _step_model(
    model: WorkerModel,
    gradient: Tensor,
    unreached: set[int],
    optimizer: LocalOptimizer,
    moments: Moments,
    frozen: Part | None,
) -> Moments:
    """Take one step along a flat gradient. `unreached` has the positions of the parameters that got none."""
    if unreached or moments.skipped:
        moments = _step_each_parameter(model, gradient, unreached, optimizer, moments, frozen)
    else:
        direction = compute_direction(gradient, model.flat, optimizer)
        if frozen:
            frozen.clear(direction)
        moments = apply_step(model.flat, direction, optimizer, moments, frozen)
    model.scatter()
    return moments


def _step_each_parameter(
    model: WorkerModel,
    gradient: Tensor,
    unreached: set[int],
    optimizer: LocalOptimizer,
    moments: Moments,
    frozen: Part | None,
) -> Moments:
    """Step as `torch.optim` does: a parameter with no gradient gets no decay, and its moments and step count stay."""
    decaying_weights = model.flat.clone()
    for position, piece in enumerate(model.split(decaying_weights)):
        if position in unreached:
            piece.mul_(0)
    direction = compute_direction(gradient, decaying_weights, replace(optimizer, mu=0, shift=None))
    direction = compute_direction(direction, model.flat, replace(optimizer, clip=None, weight_decay=0))
    if frozen:
        frozen.clear(direction)
        frozen.clear(decaying_weights)
    if optimizer.decoupled_decay:
        model.flat.sub_(decaying_weights, alpha=optimizer.lr * optimizer.decoupled_decay)
        optimizer = replace(optimizer, decoupled_decay=0)
    resting = _find_resting(optimizer, unreached)
    skipped = list(moments.skipped or [0] * len(model.parameters))
    first = moments.first
    second = moments.second
    if first is None and (optimizer.momentum or optimizer.adam):
        first = torch.zeros_like(direction)
    if second is None and optimizer.adam:
        second = torch.zeros_like(direction)
    weight_pieces = model.split(model.flat)
    direction_pieces = model.split(direction)
    first_pieces = [None] * len(skipped) if first is None else model.split(first)
    second_pieces = [None] * len(skipped) if second is None else model.split(second)
    for position, weights in enumerate(weight_pieces):
        if position in resting:
            skipped[position] += 1
            continue
        piece_moments = Moments(moments.steps - skipped[position], first_pieces[position], second_pieces[position])
        apply_step(weights, direction_pieces[position], optimizer, piece_moments)
    return moments if first is None else Moments(moments.steps + 1, first, second, tuple(skipped))


def _restore_frozen_values(new: Tensor | None, old: Tensor | None, frozen: Part) -> Tensor | None:
    """Return a new vector of moments in which the frozen part has its old values again."""
    if new is None or old is None:
        return new
    return frozen.place(new, frozen.pick(old))
