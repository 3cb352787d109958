"""A client's update, which need not exist as a vector until something reads it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raysim.core.vector_file import FiledVector


def norm(vector: Tensor) -> float:
    """Return the Euclidean norm, computed in float64."""
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def all_finite(vector: Tensor) -> bool:
    """Return whether no value is NaN or infinite. The extremes show that in one pass, and without a mask."""
    return not vector.numel() or all(map(math.isfinite, torch.aminmax(vector)))


@dataclass
class DeltaSum:
    """A weighted sum of deltas."""

    vector: Tensor
    postponed: dict[Hashable, Any] = field(default_factory=dict)
    """Terms that are cheaper to add together, by their kind. Each has `add_to(vector)`."""

    def total(self) -> Tensor:
        """Add the postponed terms, and return the vector."""
        for terms in self.postponed.values():
            terms.add_to(self.vector)
        self.postponed.clear()
        return self.vector


class FiledSum(DeltaSum):
    """A sum that lies in a file, and is mapped into memory for each use."""

    def __init__(self, filed: FiledVector) -> None:
        self.filed = filed
        self.postponed = {}

    @property
    def vector(self) -> Tensor:  # type: ignore[override]
        return self.filed.open()


class Delta(ABC):
    """The change that local training made to the parameters, in whatever form is cheapest to keep."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Return a new flat vector, which the caller may change."""

    def norm(self) -> float:
        return norm(self.dense())

    def scaled(self, factor: float) -> "Delta":
        return self if factor == 1 else _ScaledDelta(self, factor)

    def add_to(self, total: DeltaSum, weight: float) -> None:
        """Add this delta, times `weight`, to a sum."""
        total.vector.add_(self.dense(), alpha=weight)

    def subtract_from(self, vector: Tensor) -> Tensor:
        """Subtract this delta from a vector, in place, and return the vector."""
        difference = DeltaSum(vector)
        self.add_to(difference, -1)
        return difference.total()


@dataclass(frozen=True)
class DenseDelta(Delta):
    """A delta that is held as a flat vector."""

    vector: Tensor

    def dense(self) -> Tensor:
        return self.vector.clone()

    def norm(self) -> float:
        return norm(self.vector)

    def add_to(self, total: DeltaSum, weight: float) -> None:
        total.vector.add_(self.vector, alpha=weight)


@dataclass(frozen=True)
class SparseDelta(Delta):
    """A delta of `size` values, which is zero but for `values` at the indices `places`."""

    places: Tensor
    values: Tensor
    size: int

    def dense(self) -> Tensor:
        return self.values.new_zeros(self.size).index_copy_(0, self.places, self.values)

    def norm(self) -> float:
        return norm(self.values)

    def add_to(self, total: DeltaSum, weight: float) -> None:
        total.vector.index_add_(0, self.places, self.values, alpha=weight)


@dataclass(frozen=True)
class _ScaledDelta(Delta):
    """Another delta times a factor, which is applied only when it is read."""

    delta: Delta
    factor: float

    def dense(self) -> Tensor:
        return self.delta.dense().mul_(self.factor)

    def norm(self) -> float:
        return self.delta.norm() * abs(self.factor)

    def add_to(self, total: DeltaSum, weight: float) -> None:
        self.delta.add_to(total, weight * self.factor)
