"""Room for a call's sums. There may be one for each client, so past a budget they go to disk."""

from collections.abc import Callable
from functools import cached_property
from typing import BinaryIO

from torch import Tensor

from raysim.core.allocation import allocate_zeros_like
from raysim.core.deltas import DeltaSum, FiledSum
from raysim.core.vector_file import FiledVector, VectorFile

MEMORY_BYTES = 128 << 20
"""A call's sums stay in memory until they take so much. The first always does."""


class SumMemory:
    """Makes the sums of one call. Where a sum lies changes none of its bits."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        self._open_file = open_file
        self._bytes_in_memory = 0

    def allocate_sum(self, like: Tensor) -> DeltaSum:
        """Return a sum of zeros."""
        zeros = allocate_zeros_like(like)
        if self._bytes_in_memory and like.nbytes and self._bytes_in_memory + like.nbytes > MEMORY_BYTES:
            return FiledSum(self._file.append(zeros))
        self._bytes_in_memory += like.nbytes
        return DeltaSum(zeros)

    def keep_result(self, result: Tensor, total: DeltaSum) -> Tensor | FiledVector:
        """Return what was made of a sum, on disk if the sum was. The sum may be overwritten."""
        if not isinstance(total, FiledSum):
            return result
        if result.nbytes != total.filed.nbytes:
            return self._file.append(result)
        total.vector.copy_(result)
        return total.filed

    @cached_property
    def _file(self) -> VectorFile:
        return VectorFile(self._open_file())
