"""Checking a batch of ids before the kernels look them up."""

import numpy as np
from torch import Tensor

from raysim.training.compiled.graph import Graph, Input


class IdRanges:
    """For each position in an example, the ids that all the embeddings which read it have a row for."""

    def __init__(self, graph: Graph) -> None:
        unlimited = np.iinfo(np.int64).max
        id_counts = np.full(graph.input_size, unlimited)
        producers = {layer.output: layer for layer in graph.layers}
        for layer in graph.layers:
            if layer.id_count is not None:
                source = producers[layer.inputs[0]]
                assert isinstance(source, Input)
                positions = np.frombuffer(source.indices, np.int32)
                np.minimum.at(id_counts, positions[positions >= 0], layer.id_count)
        self._largest = id_counts - 1
        self._smallest = np.where(id_counts == unlimited, -unlimited, 0)

    def check(self, ids: Tensor) -> Tensor:
        """Return the ids. Raises `IndexError`, as PyTorch does, if one is out of range."""
        values = ids.numpy().reshape(-1, len(self._largest))
        is_unknown = (values < self._smallest) | (values > self._largest)
        if is_unknown.any():
            raise IndexError(f"index out of range: the model's embedding has no row {values[is_unknown][0]}")
        return ids
