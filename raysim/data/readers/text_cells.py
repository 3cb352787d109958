"""Rows of text cells as batches of columns. What the cells mean is settled later, as for every other table."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from raysim.core.errors import DataError
from raysim.data.readers.headers import ReadRows, Row
from raysim.storage.tables import WHERE

# Each column of a batch has a cost of its own, which a wide table spreads over more rows.
_BATCH_CELLS = 200_000
_FEWEST_ROWS = 64
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")


class TextCells:
    def __init__(
        self, path: Path, names: Callable[[], list[str]], read_rows: ReadRows, may_be_held: Callable[[], bool]
    ) -> None:
        """Each row has a cell for each name. A table that `may_be_held` in memory is parsed once for all passes."""
        self._path = path
        self._names = functools.cache(names)
        self._read_rows = read_rows
        self._may_be_held = may_be_held

    def schema(self) -> pa.Schema:
        return pa.schema([(name, pa.large_string()) for name in self._names()])

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        places = {name: place for place, name in enumerate(self._names())}
        wanted = np.array([places[name] for name in columns])
        for cells, numbers in self._held_chunks if len(columns) > 1 and self._may_be_held() else self._chunks():
            by_column = cells.take((wanted[:, None] + np.arange(0, len(cells), len(self._names()))).ravel())
            arrays = [by_column.slice(start, len(numbers)) for start in range(0, len(by_column), len(numbers))]
            yield pa.record_batch([*arrays, numbers], [*columns, WHERE])

    @functools.cached_property
    def _held_chunks(self) -> list[tuple[pa.Array, pa.Array]]:
        return list(self._chunks())

    def _chunks(self) -> Iterator[tuple[pa.Array, pa.Array]]:
        """Yield the cells row after row, and the rows' numbers."""
        rows = self._read_rows()
        last_rows: list[Row] = []
        while chunk := list(islice(rows, max(_FEWEST_ROWS, _BATCH_CELLS // len(self._names())))):
            numbers, cells = zip(*chunk, strict=True)
            last_rows = (last_rows + chunk)[-_FEWEST_ROWS:]
            yield pa.array(list(chain.from_iterable(cells)), pa.large_string()), pa.array(numbers)
        if len(last_rows) > 2 and _is_row_of_totals(last_rows[-1][1], [cells for _, cells in last_rows[:-1]]):
            raise totals_error(self._path, last_rows[-1][0])


def totals_error(path: Path, row: int) -> DataError:
    return DataError(f"{path}, row {row}: it sums up the rows above, and is no example. Delete it.")


def _is_row_of_totals(last: list[str], above: list[list[str]]) -> bool:
    """Return whether a row is the word Total, which no row above it has, and otherwise numbers."""
    words = [cell for cell in last if any(map(str.isalpha, cell))]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0].strip()):
        return False
    return len(last) > 2 and not any(words[0] in cells for cells in above)
