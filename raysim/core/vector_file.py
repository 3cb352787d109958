"""Vectors in a temporary file, which take memory only while they are in use."""

import weakref
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor


class VectorFile:
    """Appends vectors to a file, which it closes once none of them is left."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        weakref.finalize(self, file.close)

    def append(self, vector: Tensor) -> "FiledVector":
        filed = FiledVector(self, self._size, vector.nbytes, vector.dtype)
        self._file.seek(self._size)
        self._file.write(vector.contiguous().view(torch.uint8).numpy().data)
        self._file.flush()
        self._size += vector.nbytes
        return filed

    def map_bytes(self, start: int, count: int) -> np.ndarray:
        return np.memmap(self._file, np.uint8, "r+", start, count)


@dataclass(frozen=True)
class FiledVector:
    """One vector's place in a `VectorFile`."""

    file: VectorFile
    start: int
    nbytes: int
    dtype: torch.dtype

    def open(self) -> Tensor:
        """Return the vector, mapped into memory until it is dropped. A change to it changes the file."""
        return torch.from_numpy(self.file.map_bytes(self.start, self.nbytes)).view(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot read the file, so it gets the values."""
        return torch.clone, (self.open(),)
