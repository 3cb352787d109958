"""The tables that go with the data, a device trace and a partition file, read by the rules of the data's own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.files import as_given
from raysim.data.encoding.cell_types import as_names
from raysim.data.encoding.cells import Roles, are_numbers, typed
from raysim.data.readers.sources import open_table
from raysim.storage import uploads
from raysim.storage.buckets import downloaded, is_url
from raysim.storage.tables import WHERE, Part, SettingNeededError, Source, folded


@dataclass(frozen=True)
class Entries:
    """A column's values, of which a cell that holds a list has several."""

    values: list[Any]
    rows: np.ndarray
    """The index of each value's row."""


def locate_file(place: str, key: str) -> Path:
    path = downloaded(place, key) if is_url(place) else uploads.located(place)
    if not path.is_file():
        raise DataError(f"{key}: there is no file {path}.")
    return path


def plain_column_name(name: str) -> str:
    """Return a column's name as a key of the config is written: `Seconds Per Example` is `seconds_per_example`."""
    return re.sub(r"[\s-]+", "_", folded(name))


class SideTable:
    """A table that is held whole. Its errors begin with the key that names the file."""

    def __init__(self, key: str, part: Part) -> None:
        self.key = key
        self.origin = part.origin
        self._part = part
        self._cells: dict[str, list[Any]] = {}
        self._where: list[Any] = []

    @classmethod
    def open(cls, path: Path, key: str) -> "SideTable":
        with _blaming(key):
            return cls(key, open_table(path, DataConfig(header=True)).parts[0])

    @cached_property
    def columns(self) -> list[str]:
        with _blaming(self.key):
            return list(self._part.schema.names)

    @property
    def has_decimal_commas(self) -> bool:
        return self._part.has_decimal_commas()

    def read(self, names: Sequence[str]) -> Mapping[str, list[Any]]:
        """Read those of these columns that the table has, and return their cells as the file holds them."""
        spellings: dict[str, str] = {}
        for column in self.columns:
            name = plain_column_name(column)
            if name in spellings:
                raise DataError(f"{self.key}: {self.origin} has several columns named {name!r}.")
            if name in names:
                spellings[name] = column
        self._cells = {name: [] for name in names if name in spellings}
        self._where = []
        with _blaming(self.key):
            for batch in self._part.batches(list(spellings.values())) if spellings else ():
                first = len(self._where) + 1
                has_places = WHERE in batch.schema.names
                self._where += batch[WHERE].to_pylist() if has_places else range(first, first + len(batch))
                for name, column in spellings.items():
                    self._cells[name] += batch[column].to_pylist()
        if spellings and not self._where:
            raise DataError(f"{self.key}: {self.origin} has no rows.")
        return self._cells

    def names(self, column: str) -> list[str]:
        """Return a column of clients, spelled as the data's own are."""
        names = [as_given(name) for name in as_names(_as_texts(self._cells[column])).to_pylist()]
        if "" in names:
            raise DataError(f"{self.locate(names.index(''))}: the {column} is missing.")
        return names

    def entries(self, column: str) -> Entries:
        return Entries(self._cells[column], np.arange(len(self._where)))

    def numbers(self, columns: Mapping[str, Entries]) -> dict[str, np.ndarray]:
        """Return the entries as numbers, with a percentage as a fraction. One column's decimal mark settles others'."""
        texts = {name: _as_texts(entries.values) for name, entries in columns.items()}
        for name, cells in texts.items():
            is_number = are_numbers(cells)
            if not is_number.all():
                raise self.error(name, columns[name].rows[is_number.argmin()], "is not a number")
        # The entries of all columns are batches of one table, so that they may differ in number.
        batches = []
        where = pa.array(self._where)
        for name, entries in columns.items():
            cells = dict.fromkeys(columns, pa.nulls(len(entries.rows), pa.large_string())) | {name: texts[name]}
            batches.append(pa.record_batch(cells | {WHERE: where.take(entries.rows)}))
        part = Part(self.origin, lambda _: iter(batches), str, has_decimal_commas=self._part.has_decimal_commas)
        with _blaming(self.key):
            source = typed(Source({"train": [part]}, format="csv"), Roles(frozenset(columns)), DataConfig())
        converted = source.parts[0].batches(list(columns))
        numbers = {}
        for name, cells in texts.items():
            values = next(converted)[name].to_numpy() if len(cells) else np.empty(0)
            is_percentage = pc.match_substring(cells, "%").to_numpy(zero_copy_only=False)
            numbers[name] = np.where(is_percentage, values / 100, values)
        return numbers

    def error(self, column: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.locate(row)}: {column} {self._cells[column][row]!r:.60} {problem}.")

    def locate(self, row: int) -> str:
        """Return the start of a message about a row."""
        where = self._where[row]
        return f"{self.key}: {self.origin}, {where if isinstance(where, str) else f'row {where}'}"


def _as_texts(cells: list[Any]) -> pa.Array:
    return pa.array(map(_as_text, cells), pa.large_string())


def _as_text(cell: Any) -> str:
    """A number that the file stores as one is written so that it has only one reading."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.16e}"
    return "" if cell is None else str(cell)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        problem = error.without_keys if isinstance(error, SettingNeededError) else error
        raise DataError(f"{key}: {problem}") from None
