"""Checking a batch of ids, and converting it to the floating-point numbers that the kernels read."""

import numpy as np
import torch
from torch import Tensor

from raysim.training.compiled.graph import Graph, Input

_ID_TYPES = (torch.int32, torch.int64)


class IdConverter:
    """Makes sure that no id which an embedding lacks reaches a kernel."""

    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        self._input_shape = graph.input_shape
        self._dtype = dtype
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

    def convert(self, ids: Tensor) -> Tensor:
        """Return the ids as floating-point numbers. Raises `IndexError`, as PyTorch does, if one is out of range."""
        if ids.shape[1:] != self._input_shape or ids.dtype not in _ID_TYPES:
            raise ValueError(f"the model takes ids {self._input_shape}, and got {ids.dtype} {ids.shape[1:]}")
        values = ids.numpy().reshape(-1, len(self._largest))
        is_unknown = (values < self._smallest) | (values > self._largest)
        if is_unknown.any():
            raise IndexError(f"index out of range: the model's embedding has no row {values[is_unknown][0]}")
        return ids.to(self._dtype)
