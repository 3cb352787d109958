"""Checking ids before the kernels look them up. They are the model's input, or lie in its buffers of integers."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from raysim.training.compiled.copies import Load
from raysim.training.compiled.graph import Graph, Input

_UNLIMITED = np.iinfo(np.int64).max


class IdRanges:
    """For each position in a vector, the ids that all the embeddings which read it have a row for."""

    def __init__(self, size: int) -> None:
        self._smallest = np.full(size, -_UNLIMITED - 1)
        self._largest = np.full(size, _UNLIMITED)

    @classmethod
    def of_input(cls, graph: Graph) -> "IdRanges":
        """Return the ranges for one example."""
        ranges = cls(graph.input_size)
        for source, positions, id_count in _list_lookups(graph):
            if isinstance(source, Input):
                ranges._limit(positions, id_count)
        return ranges

    @classmethod
    def of_counters(cls, graph: Graph) -> "IdRanges":
        """Return the ranges for the counters of the model's `Weights`."""
        offsets = {}
        size = 0
        for slot in graph.mirrored_counters:
            offsets[slot.name] = size
            size += slot.size
        ranges = cls(size)
        for source, positions, id_count in _list_lookups(graph):
            if isinstance(source, Load):
                ranges._limit(offsets[source.source.name] + positions, id_count)
        return ranges

    def check(self, ids: Tensor) -> Tensor:
        """Return the ids. Raises `IndexError`, as PyTorch does, if one is out of range."""
        values = ids.numpy().reshape(-1, len(self._largest))
        is_unknown = (values < self._smallest) | (values > self._largest)
        if is_unknown.any():
            raise IndexError(f"index out of range: the model's embedding has no row {values[is_unknown][0]}")
        return ids

    def _limit(self, positions: np.ndarray, id_count: int) -> None:
        self._smallest[positions] = 0
        self._largest[positions] = self._largest[positions].clip(max=id_count - 1)


def _list_lookups(graph: Graph) -> Iterator[tuple[Input | Load, np.ndarray, int]]:
    """Yield for each embedding the layer that gathers its ids, their positions there, and how many ids it knows."""
    producers = {layer.output: layer for layer in graph.layers}
    for layer in graph.layers:
        if layer.id_count is not None:
            source = producers[layer.inputs[0]]
            assert isinstance(source, Input | Load)
            positions = np.frombuffer(source.indices, np.int32)
            yield source, positions[positions >= 0], layer.id_count
