"""A table as the cache keeps it: each cell as a float, and a summary of each column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.data.encoding.column_types import is_free_text, is_scalar, is_text
from raysim.data.encoding.dates import dates_as_text, holds_dates
from raysim.data.encoding.identifiers import MIN_ROWS_TO_TELL, NumberPatterns, is_sorted_by
from raysim.storage.tables import Place, folded

MAX_CATEGORIES = 1000
_FLOAT = pa.float64()
_TRACKED_CATEGORIES = 100_000


class RawTable:
    """Turns each cell into a float64: the number, or the category's code, or NaN for a missing value."""

    def __init__(self, names: Sequence[str], categorical: Sequence[str]) -> None:
        forced = set(map(folded, categorical))
        self._names = names
        self._is_forced = [folded(name) in forced for name in names]
        self._is_categorical: list[bool | None] = [None] * len(names)
        self._categories: dict[int, _Categories] = defaultdict(_Categories)
        self._temporal: set[int] = set()
        """The columns that a file stores with a type for dates or times."""
        self._patterns = NumberPatterns(names)

    def decode(self, cells_of: Callable[[str], tuple[pa.Array, Place]], rows: int) -> np.ndarray:
        values = np.full((len(self._names), rows), np.nan)
        for at, name in enumerate(self._names):
            cells, place = cells_of(name)
            if pa.types.is_dictionary(cells.type):
                cells = cells.dictionary_decode()
            if cells.null_count == rows:
                continue
            if pa.types.is_temporal(cells.type):
                cells = dates_as_text(cells)
                self._temporal.add(at)
            is_float = cells.type == _FLOAT
            is_category = self._is_forced[at] or (not is_float and is_text(cells.type))
            if self._is_categorical[at] not in (None, is_category) or not (is_float or is_scalar(cells.type)):
                raise place.error(0, "this column holds both numbers and text. Add it to data.categorical")
            self._is_categorical[at] = is_category
            if is_category:
                if pa.types.is_floating(cells.type):
                    cells = pc.if_else(pc.is_nan(cells), None, cells)
                values[at] = self._categories[at].codes_of(cells.cast(pa.large_string()))
            else:
                values[at] = (cells if is_float else cells.cast(_FLOAT, safe=False)).to_numpy(zero_copy_only=False)
        for at, row in np.argwhere(np.abs(values) > np.finfo(np.float32).max)[:1].tolist():
            raise cells_of(self._names[at])[1].error(row, "the number is infinite or too large")
        self._patterns.include(values)
        return values.T

    def summary(self, files: int, labels: np.ndarray) -> list[dict[str, Any]]:
        """Return, for each column, what decides whether it is a feature, and its categories if it has any."""
        rows = self._patterns.rows
        are_identifiers = self._patterns.are_identifiers(files)
        follow_label = self._patterns.are_in_order(files) & is_sorted_by(labels, files)
        columns = []
        for at, name in enumerate(self._names):
            column: dict[str, Any] = {"name": name, "categories": None}
            column |= dict.fromkeys(("is_free_text", "holds_dates", "follows_label"), False)
            if self._is_categorical[at]:
                counts = self._categories[at].counts
                # Names and dates repeat now and then. Past the tracked ones, no category can be told to repeat.
                is_unique = len(counts) == rows or (len(counts) > _TRACKED_CATEGORIES and max(counts.values()) == 1)
                is_rare = len(counts) >= 20 and len(counts) > 0.9 * sum(counts.values())
                is_identifier = is_unique and not self._is_forced[at]
                column["categories"] = list(counts) if len(counts) <= MAX_CATEGORIES else []
                column["is_free_text"] = not self._is_forced[at] and (is_rare or is_free_text(counts))
                column["holds_dates"] = not self._is_forced[at] and (at in self._temporal or holds_dates(counts))
            else:
                is_identifier = bool(are_identifiers[at])
                column["follows_label"] = bool(follow_label[at]) and not is_identifier
            column["numbers_rows"] = is_identifier and rows >= MIN_ROWS_TO_TELL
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
