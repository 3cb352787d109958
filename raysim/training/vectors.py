"""Directions that only add and scale vectors, so that a trainer can keep the vectors in an order of its own."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from raysim.training.directions import Direction, LocalStep

Scalar = float | Tensor
"""A number, or a tensor with no dimensions."""


class Vector:
    """A value for each parameter, such as a gradient. It has the operations whose results depend on no order."""

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def add(self, other: "Vector", alpha: Scalar = 1) -> "Vector":
        """Return ``self + alpha·other``, in one pass."""
        factor = _check_scalar(alpha)
        if isinstance(factor, Tensor):
            return Vector(self._values.addcmul(_unwrap(other), factor))
        return Vector(self._values.add(_unwrap(other), alpha=factor))

    def dot(self, other: "Vector") -> Tensor:
        return self._values.dot(_unwrap(other))

    def norm(self) -> Tensor:
        return self.dot(self).sqrt()

    def __add__(self, other: "Vector") -> "Vector":
        return self.add(other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self.add(other, alpha=-1)

    def __mul__(self, factor: Scalar) -> "Vector":
        return Vector(self._values * _check_scalar(factor))

    def __rmul__(self, factor: Scalar) -> "Vector":
        return self * factor

    def __truediv__(self, divisor: Scalar) -> "Vector":
        return Vector(self._values / _check_scalar(divisor))

    def __neg__(self) -> "Vector":
        return self * -1


class VectorStep:
    """What `Client.train(vector_direction=)` is called with. It is a `LocalStep` with `Vector`s for tensors."""

    def __init__(self, step: LocalStep) -> None:
        self._step = step
        self.parameters = Vector(step.parameters)
        """The parameters at which the step starts."""
        self.lr = step.lr
        """The step's learning rate."""

    def next_batch(self) -> None:
        """Take later gradients on a fresh batch. The number of steps stays the same."""
        self._step.next_batch()

    def gradient(self, at: Vector | None = None) -> Vector:
        """Return the gradient of the batch's loss, `at` other parameters or at the step's own."""
        return Vector(self._step.gradient(None if at is None else _unwrap(at)))


VectorDirection = Callable[[VectorStep], Vector]


def adapt_vector_direction(direction: VectorDirection) -> Direction:
    """Return the same direction for tensors, in which the values may have any order, with zeros between them."""
    return lambda step: _unwrap(direction(VectorStep(step)))


def _unwrap(vector: Any) -> Tensor:
    if not isinstance(vector, Vector):
        raise TypeError(f"vector_direction needs a raysim.Vector here, not a {type(vector).__name__}. See direction=")
    return vector._values


def _check_scalar(value: Scalar) -> Scalar:
    if not (value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, Real)):
        raise TypeError("a raysim.Vector can be scaled only by a single number. For more than that, see direction=")
    return value
