"""A table as the cache keeps it: each cell as a float, and a summary of each column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.data.encoding.columns import ROW_NUMBER_NAMES, is_free_text, is_scalar, is_text
from raysim.storage.tables import Place, folded

MAX_CATEGORIES = 1000
_FLOAT = pa.float64()
_TRACKED_CATEGORIES = 100_000
# In fewer rows, a real feature might count upwards or never repeat by chance.
_MIN_ROWS_TO_TELL = 10


class RawTable:
    """Turns each cell into a float: the number, or the category's code, or NaN for a gap."""

    def __init__(self, names: Sequence[str], categorical: Sequence[str], reading: int) -> None:
        forced = set(map(folded, categorical))
        self._names, self._is_forced, self._reading = names, [folded(name) in forced for name in names], reading
        self._is_categorical: list[bool | None] = [None] * len(names)
        self._categories: dict[int, _Categories] = defaultdict(_Categories)
        self._counting = _Counting(len(names))

    def decode(self, cells_of: Callable[[str], tuple[pa.Array, Place]], rows: int) -> np.ndarray:
        values = np.full((len(self._names), rows), np.nan)
        for at, name in enumerate(self._names):
            cells, place = cells_of(name)
            if pa.types.is_dictionary(cells.type):
                cells = cells.dictionary_decode()
            if cells.null_count == rows:
                continue
            is_float = cells.type == _FLOAT
            is_category = self._is_forced[at] or (not is_float and is_text(cells.type))
            if self._is_categorical[at] not in (None, is_category) or not (is_float or is_scalar(cells.type)):
                raise place.error(0, "this column holds both numbers and text. Add it to data.categorical")
            self._is_categorical[at] = is_category
            if is_category:
                values[at] = self._categories[at].codes_of(cells.cast(pa.large_string()))
            else:
                values[at] = (cells if is_float else cells.cast(_FLOAT, safe=False)).to_numpy(zero_copy_only=False)
        for at, row in np.argwhere(np.abs(values) > np.finfo(np.float32).max)[:1].tolist():
            raise cells_of(self._names[at])[1].error(row, "the number is infinite or too large")
        self._counting.include(values)
        return values.T.astype(np.float32)

    def summary(self, files: int) -> list[dict[str, Any]]:
        is_id = np.array([folded(name) in ROW_NUMBER_NAMES for name in self._names])
        rows, counts_rows = self._counting.rows, self._counting.counts_rows(files, is_id, self._reading)
        columns = []
        for at, name in enumerate(self._names):
            column: dict[str, Any] = {
                "name": name,
                "categories": None,
                "numbers_rows": bool(counts_rows[at]),
                "is_free_text": False,
            }
            if self._is_categorical[at]:
                counts = self._categories[at].counts
                # Names and dates repeat now and then. Past the tracked ones, no category can be told to repeat.
                is_unique = len(counts) == rows or (len(counts) > _TRACKED_CATEGORIES and max(counts.values()) == 1)
                is_rare = len(counts) >= 20 and len(counts) > 0.9 * sum(counts.values())
                column["categories"] = list(counts) if len(counts) <= MAX_CATEGORIES else []
                column["numbers_rows"] = is_unique and not (self._reading > 1 and self._is_forced[at])
                column["is_free_text"] = (
                    self._reading > 1 and not self._is_forced[at] and (is_rare or is_free_text(counts))
                )
            column["numbers_rows"] = column["numbers_rows"] and rows >= _MIN_ROWS_TO_TELL
            columns.append(column)
        return columns


@dataclass
class _Categories:
    codes: dict[str, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def codes_of(self, cells: pa.Array) -> np.ndarray:
        if len(self.codes) > _TRACKED_CATEGORIES:
            return np.full(len(cells), np.nan)
        distinct, counts = pc.value_counts(cells.drop_null()).flatten()
        self.counts.update(dict(zip(values := distinct.to_pylist(), counts.to_pylist(), strict=True)))
        codes = pa.array([self.codes.setdefault(value, len(self.codes)) for value in values], _FLOAT)
        return np.asarray(codes.take(pc.index_in(cells, distinct)).to_numpy(zero_copy_only=False))


class _Counting:
    """For each column, whether its numbers only count the rows."""

    def __init__(self, columns: int) -> None:
        self.rows, self._is_whole = 0, np.ones(columns, bool)
        self._restarts, self._total, self._squares = np.zeros((3, columns))
        self._low, self._high, self._last = np.full((3, columns), [[np.inf], [-np.inf], [np.nan]])

    def include(self, values: np.ndarray) -> None:
        self.rows += values.shape[1]
        self._is_whole &= (values == values.round()).all(axis=1)
        self._restarts += (np.diff(values, prepend=self._last[:, None]) != 1).sum(axis=1)
        self._total += values.sum(axis=1)
        self._squares += np.square(values).sum(axis=1)
        self._low, self._high = np.minimum(self._low, values.min(axis=1)), np.maximum(self._high, values.max(axis=1))
        self._last = values[:, -1]

    def counts_rows(self, files: int, is_named_so: np.ndarray, reading: int) -> np.ndarray:
        span, middle = self._high - self._low + 1, (self._low + self._high) / 2
        is_shuffled = (span == self.rows) & (self._total == self.rows * middle)
        if reading > 1:  # among thousands of columns of counts, some have that span and sum by chance
            is_shuffled &= np.isclose(self._squares / self.rows, middle**2 + (self.rows**2 - 1) / 12, rtol=1e-12)
        return np.asarray(
            self._is_whole & ((self._restarts <= files) | is_shuffled | (is_named_so & (span >= self.rows / files)))
        )
