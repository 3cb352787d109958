"""A part of a model: fixed ranges of its flat vectors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from raysim.core.weights import Weights

# The fields of `Weights`.
VECTORS = ("parameters", "statistics", "counters")


@dataclass(frozen=True)
class Slot:
    """One of a model's tensors: its name, which of the `VECTORS` holds it, and its number of values."""

    name: str
    vector: str
    size: int


@dataclass(frozen=True)
class Part:
    """Some of a model's tensors, buffers included. Parts combine with `~`, `|` and `&`."""

    names: frozenset[str]
    slots: tuple[Slot, ...]
    """All the model's tensors, in the order of the vectors."""

    def __invert__(self) -> "Part":
        return Part(frozenset(slot.name for slot in self.slots) - self.names, self.slots)

    def __or__(self, other: "Part") -> "Part":
        return Part(self.names | other.names, self.slots)

    def __and__(self, other: "Part") -> "Part":
        return Part(self.names & other.names, self.slots)

    def __repr__(self) -> str:
        return f"Part({', '.join(slot.name for slot in self.slots if slot.name in self.names)})"

    def take(self, weights: Weights) -> Weights:
        """Return a copy of this part's values alone."""
        return Weights(*(self.pick(getattr(weights, vector), vector) for vector in VECTORS))

    def put(self, weights: Weights, values: Weights) -> Weights:
        """Return a copy of the whole model's weights, with `values`, as `take` gives them, in this part's place."""
        return Weights(*(self.place(getattr(weights, vector), getattr(values, vector), vector) for vector in VECTORS))

    def pick(self, whole: Tensor, vector: str = "parameters") -> Tensor:
        """Return a copy of this part's values in one flat vector of the whole model, such as a delta."""
        model_size = self._model_sizes[vector]
        if whole.shape[0] != model_size:
            raise ValueError(f"this part is of a model with {model_size} {vector}, and was given {len(whole)}")
        pieces = [whole[span] for span in self.runs[vector]]
        return torch.cat(pieces) if pieces else whole.new_empty((0, *whole.shape[1:]))

    def place(self, whole: Tensor, values: Tensor, vector: str = "parameters") -> Tensor:
        """Return a copy of one flat vector of the whole model, with `values` in this part's place."""
        spans = self.runs[vector]
        sizes = [span.stop - span.start for span in spans]
        if values.shape[0] != sum(sizes):
            raise ValueError(f"this part has {sum(sizes)} {vector}, and was given {len(values)}")
        result = whole.clone()
        pieces = [values] if len(spans) == 1 else values.split_with_sizes(sizes)
        for span, piece in zip(spans, pieces, strict=True):
            result[span] = piece
        return result

    def clear(self, rows: Tensor) -> Tensor:
        """Set this part's parameters to zero along the last dimension, in place, and return the tensor."""
        for span in self.runs["parameters"]:
            rows[..., span] = 0
        return rows

    @cached_property
    def runs(self) -> dict[str, list[slice]]:
        """The ranges that this part covers in each vector. Neighbouring tensors share one range."""
        return {vector: self._find_ranges(vector) for vector in VECTORS}

    @cached_property
    def _model_sizes(self) -> dict[str, int]:
        return {vector: sum(slot.size for slot in self.slots if slot.vector == vector) for vector in VECTORS}

    def _find_ranges(self, vector: str) -> list[slice]:
        ranges: list[slice] = []
        stop = 0
        for slot in self.slots:
            if slot.vector != vector:
                continue
            start = stop
            stop += slot.size
            if slot.name not in self.names:
                continue
            if ranges and ranges[-1].stop == start:
                ranges[-1] = slice(ranges[-1].start, stop)
            else:
                ranges.append(slice(start, stop))
        return ranges
