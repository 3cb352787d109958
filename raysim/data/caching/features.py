"""A data set whose inputs have been replaced by a frozen body's outputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from raysim.core.trees import fields_of
from raysim.data.caching.decoded import Decoded


@dataclass(frozen=True, kw_only=True)
class Featured(Decoded):
    """It keeps the rows, labels and clients."""

    file: Path
    """An array with a row for each of `computed`. Its name is a digest of all that decides its values."""
    computed: np.ndarray
    """Sorted."""

    @classmethod
    def of(cls, data: Decoded, file: Path, computed: np.ndarray) -> "Featured":
        return cls(**fields_of(replace(data, dtype="float32", client_scales=None)), file=file, computed=computed)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape[1:])

    @property
    def content_key(self) -> str:
        return super().content_key + self.file.name

    def take(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._values[np.searchsorted(self.computed, rows)])

    @cached_property
    def _values(self) -> np.ndarray:
        return np.asarray(np.load(self.file, mmap_mode="r"))
