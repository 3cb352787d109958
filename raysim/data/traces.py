"""`devices.trace`: a table of the clients' devices."""

import hashlib
import math
import re
import unicodedata
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.config.time_schema import DEVICE_KEYS, DevicesConfig
from raysim.core.errors import DataError
from raysim.core.files import as_given
from raysim.core.notices import notify, some
from raysim.data.clients.layout import Layout
from raysim.data.description import Trace
from raysim.data.readers.csv_files import read_csv
from raysim.data.readers.parquet import read_parquet
from raysim.storage import uploads
from raysim.storage.buckets import downloaded, is_url
from raysim.storage.tables import WHERE, Part, folded

KEY = "devices.trace"
_PERIODIC = ("active", "inactive", "finish_time")
# FedScale has milliseconds for a forward pass, and takes a step for three of those; and kilobits a second.
_FEDSCALE = {
    "seconds_per_example": ("computation", 0.003),
    "up": ("communication", 128),
    "down": ("communication", 128),
}


@dataclass(frozen=True)
class _Table:
    path: Path
    part: Part
    cells: dict[str, list[Any]]
    rows: list[int]

    def numbers(self, column: str) -> np.ndarray:
        values = np.array([self._number(column, place, cell) for place, cell in enumerate(self.cells[column])])
        is_bad = (values > 1) if column in ("availability", "dropout") else values == 0
        if column not in ("seconds_per_example", "computation") and is_bad.any():
            raise self.error(column, int(is_bad.argmax()), "is out of range")
        return values

    def lists(self, column: str) -> list[list[float]]:
        def pieces(cell: Any) -> list[Any]:
            return (
                re.findall(r"[^\s,;\[\]]+", cell)
                if isinstance(cell, str)
                else cell
                if isinstance(cell, list)
                else [cell]
            )

        return [[self._number(column, at, each) for each in pieces(cell)] for at, cell in enumerate(self.cells[column])]

    def error(self, column: str, place: int, problem: str) -> DataError:
        return DataError(
            f"{KEY}: {self.path}, row {self.rows[place]}: {column} {self.cells[column][place]!r:.60} {problem}."
        )

    def _number(self, column: str, place: int, cell: Any) -> float:
        try:
            value = float(cell.replace(",", ".") if isinstance(cell, str) and self.part.has_decimal_commas() else cell)
        except (TypeError, ValueError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise self.error(column, place, "is not a number of 0 or more")
        return value


def read_trace(settings: DevicesConfig, clients: Layout) -> Trace:
    table, columns = _read(str(settings.trace)), dict[str, np.ndarray]()
    for key in DEVICE_KEYS:
        column, factor = (key, 1.0) if key in table.cells else _FEDSCALE.get(key, (key, 1.0))
        if column in table.cells:
            if getattr(settings, key) is not None:
                raise DataError(f"devices.{key}: {table.path} gives that too, as {column}. Remove one of them.")
            columns[key] = factor * table.numbers(column)
            if column != key:
                notify(f"{KEY}: devices.{key} is {factor:g} times {column}, which is read in FedScale's units.")
    periods = _periods(table) if table.cells.keys() & set(_PERIODIC) else None
    if not (columns or periods):
        raise DataError(f"{KEY}: {table.path} has none of the columns {', '.join((*DEVICE_KEYS, *_PERIODIC))}.")
    rows = _rows_by_name(table, clients) if "client" in table.cells else None
    return Trace(columns, periods, rows, len(table.rows), hashlib.sha256(repr(table.cells).encode()).hexdigest())


def _read(place: str) -> _Table:
    path = downloaded(place, KEY) if is_url(place) else uploads.located(place)
    if not path.is_file():
        raise DataError(f"{KEY}: there is no file {path}.")
    if path.suffix.lower() not in (".parquet", ".csv", ".tsv", ".txt", ".gz"):
        raise DataError(f"{KEY}: {path} should be CSV or Parquet. raysim opens no pickle, as FedScale's traces are.")
    part = read_parquet(path) if path.suffix.lower() == ".parquet" else read_csv(path, DataConfig(header=True))
    wanted = ("client", *DEVICE_KEYS, *_PERIODIC, "computation", "communication")
    spelled = _spellings(part, wanted)
    cells, rows = {name: list[Any]() for name in spelled}, list[int]()
    for batch in part.batches(list(spelled.values())) if spelled else ():
        rows += (
            batch[WHERE].to_pylist()
            if WHERE in batch.schema.names
            else range(len(rows) + 1, len(rows) + len(batch) + 1)
        )
        for name, column in spelled.items():
            cells[name] += batch[column].to_pylist()
    if spelled and not rows:
        raise DataError(f"{KEY}: {path} has no rows.")
    return _Table(path, part, cells, rows)


def _spellings(part: Part, wanted: tuple[str, ...]) -> dict[str, str]:
    """Return how the table spells the wanted columns. One that is nearly such a name is refused, and not left out."""
    keys = {column: re.sub(r"[\s-]+", "_", folded(column)) for column in part.schema.names}
    spelled = {name: column for name in wanted for column, key in keys.items() if key == name}
    absent = [name for name in wanted if name not in spelled]
    unread = [column for column in keys if column not in spelled.values()]
    for column in unread:
        key = keys[column]
        alike = get_close_matches(key, absent, cutoff=0.8) or [
            name for name in absent if re.match(rf"{name}(load|link)?(_|$)", key)
        ]
        if alike:
            raise DataError(
                f"{KEY}: {part.origin} has the column {column!r}, which would be left out. Name it {alike[0]} if it "
                "holds that, or else remove it."
            )
    if unread:
        notify(f"{KEY}: these columns are not read: {some(unread)}.")
    return spelled


def _periods(table: _Table) -> list[tuple[list[float], list[float], float]]:
    if not table.cells.keys() >= set(_PERIODIC):
        raise DataError(f"{KEY}: {table.path} needs all of {', '.join(_PERIODIC)}, or none.")
    periods = list(
        zip(table.lists("active"), table.lists("inactive"), table.numbers("finish_time").tolist(), strict=True)
    )
    for place, (starts, ends, _) in enumerate(periods):
        times = [time for pair in zip(starts, ends, strict=False) for time in pair]
        if len(starts) != len(ends) or times != sorted(times):
            raise table.error("inactive", place, "should end each time of active, in order")
    return periods


def _rows_by_name(table: _Table, clients: Layout) -> np.ndarray:
    places: dict[str, int] = {}
    for place, cell in enumerate(table.cells["client"]):
        if places.setdefault(_composed(as_given(str(cell).strip())), place) != place:
            raise table.error("client", place, "is given twice")
    names = [_composed(str(name)) for name in clients.client_names()]
    if missing := [name for name in names if name not in places]:
        raise DataError(
            f"{KEY}: {table.path} has no row for {some(missing)}. Without the column client, rows are drawn."
        )
    return np.array([places[name] for name in names], np.int32)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
