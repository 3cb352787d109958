"""Large vectors that are made again and again, in memory that the allocator can reuse.

PyTorch asks glibc for aligned memory, which does not fit into the gap that a freed vector of the same size has left. So
the heap would grow from round to round. These come from NumPy, which also asks for huge pages, and begin a cache line.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE_BYTES = 64
_LARGE_BYTES = 1 << 20


def allocate_zeros(size: int, dtype: torch.dtype) -> Tensor:
    """Return a vector of zeros on the CPU. New memory is taken only once it is written."""
    return _allocate(np.zeros, size, dtype) if size else torch.zeros(0, dtype=dtype)


def allocate_zeros_like(vector: Tensor) -> Tensor:
    """Return zeros with the length, the type and the device of a vector."""
    if vector.is_cpu and vector.nbytes >= _LARGE_BYTES:
        return allocate_zeros(len(vector), vector.dtype)
    return torch.zeros_like(vector)


def allocate_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor on the CPU whose values the caller is to write."""
    size = math.prod(shape)
    if size * dtype.itemsize >= _LARGE_BYTES:
        return _allocate(np.empty, size, dtype).view(tuple(shape))
    return torch.empty(shape, dtype=dtype)


def _allocate(make_array: Callable[..., np.ndarray], size: int, dtype: torch.dtype) -> Tensor:
    size_in_bytes = size * dtype.itemsize
    memory = make_array(size_in_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(memory[start : start + size_in_bytes]).view(dtype)
