"""What a client asks of a trainer, and what it gets back."""

import math
from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from raysim.config.augment_schema import Augment
from raysim.core.deltas import Delta, DenseDelta
from raysim.core.errors import ConfigError
from raysim.core.parts import Part
from raysim.core.trees import get_fields, tree_leaves
from raysim.core.weights import Moments, Weights
from raysim.data.clients.blocks import Examples
from raysim.training.augmentation import Draws
from raysim.training.batches import Batch, Preprocessor, draw_epochs, find_chunk_size
from raysim.training.directions import Direction, GradientOracle, GradResult, evaluate_direction
from raysim.training.edits import Fingerprint, OriginalResult, is_delta_of, is_edited
from raysim.training.mixing import Mixing
from raysim.training.steps import ForwardLoss, LocalOptimizer, Loss, OutputLoss

GradientSource = Callable[["Request", Tensor, GradientOracle, Preprocessor], Iterator[GradResult]]
"""Yields a gradient for each of a request's steps, at parameters that the trainer moves in place in between."""


class PlannedSteps(NamedTuple):
    """A request's batches, as indices of its examples."""

    lengths: list[int]
    """The number of examples in each batch."""
    order: np.ndarray
    """The batches' examples, one batch after another."""
    augmentations: Draws | None
    """The augmentation of each of those."""


@dataclass(frozen=True)
class Request:
    """One call of `Client.train` or `Client.gradient`. It decides the result, whichever trainer carries it out."""

    data: Examples
    seed: int
    steps: int
    batch_size: int
    augment: Augment
    base: Weights
    """The server's model, which the delta is measured from."""
    start: Weights
    optimizer: LocalOptimizer | None
    """None asks for the mean gradient over the batches, and no step."""
    loss: Loss | None = None
    """None stands for the task's mean loss."""
    forward_only: bool = False
    """Whether `loss` only calls the model, and neither differentiates it nor reads its tensors."""
    needs_real_module: bool = False
    """Whether an earlier loss of the client has used more of the module than its calls, and so may have kept a part."""
    mask: Part | None = None
    """The part of the model that trains, or None for all of it."""
    moments: Moments | None = None
    """The optimizer's state to start from."""
    gradient_source: GradientSource | None = None
    """Replaces the batches' gradients, as DP-SGD does."""
    alter: Callable[[Batch], Batch] | None = None
    """Is applied to each batch, as the model would get it."""
    mixing: Mixing | None = None
    """Blends the examples of each batch, after `alter`. `loss` then gets a `MixedBatch`."""

    @property
    def is_standard(self) -> bool:
        """Whether it asks for the task's gradients on unaltered batches, from a fresh optimizer."""
        return not (self.loss or self.moments or self.gradient_source or self.alter or self.mixing)

    @property
    def has_module_loss(self) -> bool:
        """Whether its loss takes the module, and not just the outputs."""
        return not (self.loss is None or isinstance(self.loss, OutputLoss))

    @property
    def only_calls_model(self) -> bool:
        """Whether its loss is known to do no more with the module than call it."""
        return self.loss is None or self.forward_only or isinstance(self.loss, OutputLoss | ForwardLoss)

    def batches(self, preprocessor: Preprocessor) -> Iterator[Batch]:
        """Return a batch for each step. They have no end under a `GradientSource`, whose step may take several."""
        endless = preprocessor.shuffled_epochs(self.data, self.batch_size, self.seed, self.augment)
        batches = endless if self.gradient_source else islice(endless, self.steps)
        if self.alter:
            batches = map(self.alter, batches)
        return self.mixing.mix_batches(batches, self.seed) if self.mixing else batches

    def iterate_chunks(self, preprocessor: Preprocessor) -> Iterator[Batch]:
        """Yield the examples of `batches`, several batches at a time. Only the last batch of a chunk may be short."""
        if self.alter or self.mixing:
            yield from self.batches(preprocessor)
            return
        steps_left = self.steps
        for epoch in draw_epochs(self.data, self.seed, self.augment):
            order, augmentations = epoch.truncate(steps_left * self.batch_size)
            yield from preprocessor.batches(self.data, order, find_chunk_size(self.batch_size), augmentations)
            steps_left -= math.ceil(len(order) / self.batch_size)
            if steps_left <= 0:
                return

    def plan_steps(self) -> PlannedSteps:
        """Return which examples `batches` would yield, without reading them."""
        count = len(self.data)
        epoch_lengths = [min(self.batch_size, count - start) for start in range(0, count, self.batch_size)]
        endless = draw_epochs(self.data, self.seed, self.augment)
        if self.steps == len(epoch_lengths):  # One whole epoch is the commonest request, and needs no joining.
            return PlannedSteps(epoch_lengths, *next(endless))
        drawn = list(islice(endless, math.ceil(self.steps / len(epoch_lengths))))
        lengths = (epoch_lengths * len(drawn))[: self.steps]
        order = np.concatenate([epoch.order for epoch in drawn])[: sum(lengths)]
        augmentations = [epoch.augmentations for epoch in drawn if epoch.augmentations is not None]
        return PlannedSteps(lengths, order, Draws.join(augmentations)[: len(order)] if augmentations else None)

    def restore_frozen_buffers(self, statistics: Tensor, counters: Tensor) -> Weights:
        """Return the start with these trained buffers, but for those outside the mask.

        They need restoring because a layer may update its buffers in any mode.
        """
        start = self.start
        mask = self.mask
        if mask:
            statistics = mask.place(start.statistics, mask.pick(statistics, "statistics"), "statistics")
            counters = mask.place(start.counters, mask.pick(counters, "counters"), "counters")
        return Weights(start.parameters, statistics, counters)


@dataclass(frozen=True)
class DirectionSource:
    """A `GradientSource` that gives each step's gradient by a method's direction."""

    direction: Direction
    takes_any_order: bool = False
    """Whether the direction's vectors may be in a trainer's own order, with zeros between their values."""

    def __call__(
        self, request: Request, parameters: Tensor, oracle: GradientOracle, preprocessor: Preprocessor
    ) -> Iterator[GradResult]:
        assert request.optimizer
        lrs = map(request.optimizer.get_step_lr, range(request.steps))
        return evaluate_direction(self.direction, parameters, oracle, request.batches(preprocessor), lrs)


class _LazyWeights(NamedTuple):
    """Trained weights whose parameters are still in a trainer's memory."""

    make_parameters: Callable[[], Tensor]
    buffers: Weights

    def dense(self) -> Weights:
        return self.buffers.with_parameters(self.make_parameters())


class _LazyField:
    """A field of `Trained` that may hold a `Delta` or `_LazyWeights`, and makes tensors of it when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            raise AttributeError(self._name)  # This tells `dataclass` that the field has no default.
        value = vars(instance)[self._name]
        if isinstance(value, Delta | _LazyWeights):
            value = value.dense()
            vars(instance)[self._name] = value
            instance._take_fingerprint(value)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


@dataclass(frozen=True)
class Trained:
    """The result of local training. `weights` and `delta` are computed lazily, and cost nothing unless they are read.

    To send something else, replace either of the two with `dataclasses.replace`, or edit it in place.
    """

    # The methods below use `vars(self)` to look at these two fields without computing them.
    weights: Weights = _LazyField()  # type: ignore[assignment]
    delta: Tensor = _LazyField()  # type: ignore[assignment]
    """The server's parameters minus the trained ones. It points like a gradient."""
    steps: int  # type: ignore[misc]
    loss: float  # type: ignore[misc]
    """The mean loss over the examples seen."""
    moments: Moments  # type: ignore[misc]
    """The optimizer's state. Keep it in the client's state to carry it to a later round."""
    # `dataclasses.replace` passes an InitVar on, but it is no field, so it is neither stored nor sent.
    _original: InitVar[OriginalResult | None] = None

    def __post_init__(self, original: OriginalResult | None) -> None:
        """Let the delta follow where `dataclasses.replace` has given new weights."""
        vars(self)["_original"] = original
        if original and self._has_new_weights() and not self._has_new_delta():
            vars(self)["delta"] = original.base - _validate_weights(self.weights, original.base).parameters
            self.watch_for_edits(original.base)

    @classmethod
    def unread(
        cls,
        parameters: Callable[[], Tensor],
        buffers: Weights,
        delta: Tensor | Delta,
        steps: int,
        loss: float,
        moments: Moments,
    ) -> Self:
        """Return a result whose vectors are made only if they are read, as by calling `parameters`. For trainers."""
        return cls(_LazyWeights(parameters, buffers), delta, steps, loss, moments)  # type: ignore[arg-type]

    def watch_for_edits(self, base: Tensor) -> None:
        """Remember this result as it is, before the method gets it. `base` is the server's parameters."""
        vars(self)["_original"] = OriginalResult(base)
        self._take_fingerprint(vars(self)["weights"])
        self._take_fingerprint(vars(self)["delta"])

    def reconciled(self, base: Weights) -> "Trained":
        """Return a result whose delta follows whichever of the two the method has changed. This is for the engine."""
        has_new_weights = self._has_new_weights()
        has_new_delta = self._has_new_delta()
        if not (has_new_weights or has_new_delta):
            return self
        weights = _validate_weights(base if self.weights is None else self.weights, base.parameters)
        if has_new_delta and self.delta is not None:
            delta = _validate_vector(self.delta, base.parameters, "delta")
        else:
            delta = base.parameters - weights.parameters
        # The server's own weights only stand in for the buffers, as beside a gradient.
        has_both = has_new_weights and has_new_delta and not weights.parameters.equal(base.parameters)
        if has_both and not is_delta_of(delta, base.parameters, weights.parameters):
            raise ConfigError(
                "train_client returned new weights and a new delta that contradict each other: the delta is the "
                "server's parameters minus the trained ones. Change only one, as in replace(trained, delta=...)."
            )
        return Trained(weights, delta, self.steps, self.loss, self.moments)

    def as_sent(self) -> tuple[Delta, Weights]:
        """Return the delta, and weights of which only the buffers count. Nothing is computed that has not been read."""
        delta = vars(self)["delta"]
        weights = vars(self)["weights"]
        buffers = weights.buffers if isinstance(weights, _LazyWeights) else weights
        return delta if isinstance(delta, Delta) else DenseDelta(delta), buffers

    def tensors_read(self) -> list[Tensor]:
        """Return the tensors of `weights` and `delta` that have been computed so far."""
        return list(tree_leaves([value for value in vars(self).values() if isinstance(value, Tensor | Weights)]))

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self)

    def _take_fingerprint(self, value: Any) -> None:
        original = vars(self).get("_original")
        if original and isinstance(value, Weights):
            original.parameters = Fingerprint(value.parameters)
        elif original and isinstance(value, Tensor):
            original.delta = Fingerprint(value)

    def _has_new_weights(self) -> bool:
        weights = vars(self)["weights"]
        original = vars(self).get("_original")
        if isinstance(weights, _LazyWeights):
            return False
        if original and isinstance(weights, Weights):
            return is_edited(weights.parameters, original.parameters)
        return True

    def _has_new_delta(self) -> bool:
        delta = vars(self)["delta"]
        original = vars(self).get("_original")
        if isinstance(delta, Delta):
            return False
        if original and isinstance(delta, Tensor):
            return is_edited(delta, original.delta)
        return True


def _validate_vector(vector: Any, like: Tensor, name: str) -> Tensor:
    """Return a method's vector on the device and in the type of `like`. Another shape would be broadcast silently."""
    if not (isinstance(vector, Tensor) and vector.shape == like.shape):
        actual = f"of the shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else f"a {type(vector).__name__}"
        raise ConfigError(f"Trained.{name} must be one vector of {len(like)} values, and is {actual}.")
    return vector.detach().to(like) if vector.requires_grad else vector.to(like)


def _validate_weights(weights: Any, like: Tensor) -> Weights:
    if not isinstance(weights, Weights):
        raise ConfigError(
            f"Trained.weights must be raysim.Weights, and is a {type(weights).__name__}. "
            "See Weights.with_parameters and raysim.weights_of."
        )
    return weights.with_parameters(_validate_vector(weights.parameters, like, "weights.parameters"))
