"""`devices.trace`: a table of the clients' devices."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np

from raysim.config.time_schema import DEVICE_KEYS, DevicesConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.clients.layout import Layout
from raysim.data.description import Trace
from raysim.data.encoding.categories import known_spellings
from raysim.data.encoding.cell_types import as_names
from raysim.data.side_tables import Entries, SideTable, locate_file, plain_column_name
from raysim.storage.tables import folded

KEY = "devices.trace"
_LISTS = ("active", "inactive")
_PERIODIC = (*_LISTS, "finish_time")
_COLUMNS = ("client", *DEVICE_KEYS, *_PERIODIC, "computation", "communication")
_CHANCES = ("availability", "dropout")
_MAY_BE_ZERO = (*_CHANCES, *_LISTS, "seconds_per_example", "computation")
# FedScale has milliseconds for a forward pass, and takes a step for three of those; and kilobits a second.
_FEDSCALE = {
    "seconds_per_example": ("computation", 0.003),
    "up": ("communication", 128),
    "down": ("communication", 128),
}
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[\d.]+,\d+")

Periods = list[tuple[list[float], list[float], float]]


def read_trace(settings: DevicesConfig, clients: Layout, client_column: str | None) -> Trace:
    table = SideTable.open(locate_file(str(settings.trace), KEY), KEY)
    _refuse_clients_under_another_name(table, clients, client_column)
    cells = table.read(_COLUMNS)
    _check_other_columns(table, cells)
    sources = _sources_of_keys(table, cells, settings)
    periodic = [column for column in _PERIODIC if column in cells]
    if periodic and len(periodic) < len(_PERIODIC):
        raise DataError(f"{KEY}: {table.origin} needs all of {', '.join(_PERIODIC)}, or none.")
    if not (sources or periodic):
        raise DataError(f"{KEY}: {table.origin} has none of the columns {', '.join((*DEVICE_KEYS, *_PERIODIC))}.")
    entries = {
        column: _list_entries(table, column) if column in _LISTS else table.entries(column)
        for column in (*(column for column, _ in sources.values()), *periodic)
    }
    numbers = table.numbers(entries)
    for column, values in numbers.items():
        _check_range(table, column, entries[column], values)
    return Trace(
        {key: factor * numbers[column] for key, (column, factor) in sources.items()},
        _periods(table, entries, numbers) if periodic else None,
        _rows_by_name(table, clients) if "client" in cells else None,
        len(next(iter(cells.values()))),
        hashlib.sha256(repr(cells).encode()).hexdigest(),
    )


def _refuse_clients_under_another_name(table: SideTable, clients: Layout, client_column: str | None) -> None:
    """The rows would be drawn at random, although the table says whose each one is."""
    spellings = {plain_column_name(column): column for column in table.columns}
    others = [name for name in spellings if name not in _COLUMNS]
    if "client" in spellings or not others or client_column is None:
        return
    names = {folded(name) for name in clients.client_names() if isinstance(name, str)}
    for name, cells in table.read(others).items():
        named = names.intersection(folded(cell) for cell in cells if isinstance(cell, str))
        if name == plain_column_name(client_column) or 2 * len(named) > len(names):
            raise DataError(f"{KEY}: {table.origin} names the clients in {spellings[name]!r}. Call that column client.")


def _check_other_columns(table: SideTable, present: Collection[str]) -> None:
    """Refuse a column whose name is nearly that of an absent one, and name the others that are left out."""
    absent = [name for name in _COLUMNS if name not in present]
    unread = [column for column in table.columns if plain_column_name(column) not in present]
    for column in unread:
        plain_name = plain_column_name(column)
        alike = get_close_matches(plain_name, absent, cutoff=0.8)
        alike += [name for name in absent if re.match(rf"{name}(load|link)?(_|\W|$)", plain_name)]
        if alike:
            raise DataError(
                f"{KEY}: {table.origin} has the column {column!r}, which would be left out. Name it {alike[0]} if it "
                "holds that, or else remove it."
            )
    if unread:
        notify(f"{KEY}: these columns are not read: {some(unread)}.")


def _sources_of_keys(
    table: SideTable, present: Collection[str], settings: DevicesConfig
) -> dict[str, tuple[str, float]]:
    """Return, for each key of `devices` that the table gives, its column and the factor on that."""
    sources = {}
    for key in DEVICE_KEYS:
        column, factor = (key, 1.0) if key in present else _FEDSCALE.get(key, (key, 1.0))
        if column not in present:
            continue
        if getattr(settings, key) is not None:
            raise DataError(f"devices.{key}: {table.origin} gives that too, as {column}. Remove one of them.")
        if column != key:
            notify(f"{KEY}: devices.{key} is {factor:g} times {column}, which is read in FedScale's units.")
        sources[key] = column, factor
    return sources


def _list_entries(table: SideTable, column: str) -> Entries:
    has_decimal_commas = table.has_decimal_commas
    one_number = _DECIMAL_COMMA if has_decimal_commas else _GROUPED_THOUSANDS
    lists = []
    for row, cell in enumerate(table.entries(column).values):
        if isinstance(cell, str) and one_number.fullmatch(cell.strip()):
            raise table.error(column, row, "could be one number or a list. Write it as [1000.5] or as [10, 30]")
        lists.append(_items_of(cell, has_decimal_commas))
    return Entries(list(chain.from_iterable(lists)), np.repeat(np.arange(len(lists)), list(map(len, lists))))


def _items_of(cell: Any, has_decimal_commas: bool) -> list[Any]:
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    # In [10,5; 30] and in [10,5 30], the comma does not part the items.
    is_comma_in_number = ";" in cell or (has_decimal_commas and re.search(r"\d\s+\d", cell))
    return re.findall(r"[^\s;\[\]]+" if is_comma_in_number else r"[^\s,\[\]]+", cell)


def _check_range(table: SideTable, column: str, entries: Entries, values: np.ndarray) -> None:
    is_valid = np.isfinite(values) & (values >= 0 if column in _MAY_BE_ZERO else values > 0)
    if column in _CHANCES:
        is_valid &= values <= 1
    if not is_valid.all():
        raise table.error(column, entries.rows[is_valid.argmin()], "is out of range")


def _periods(table: SideTable, entries: dict[str, Entries], numbers: dict[str, np.ndarray]) -> Periods:
    periods: Periods = [([], [], length) for length in numbers["finish_time"].tolist()]
    for row, time in zip(entries["active"].rows.tolist(), numbers["active"].tolist(), strict=True):
        periods[row][0].append(time)
    for row, time in zip(entries["inactive"].rows.tolist(), numbers["inactive"].tolist(), strict=True):
        periods[row][1].append(time)
    for row, (starts, ends, _) in enumerate(periods):
        times = [time for pair in zip(starts, ends, strict=False) for time in pair]
        if len(starts) != len(ends) or times != sorted(times):
            raise table.error("inactive", row, "should end each time of active, in order")
    return periods


def _rows_by_name(table: SideTable, clients: Layout) -> np.ndarray:
    rows: dict[str, int] = {}
    for row, name in enumerate(table.names("client")):
        if rows.setdefault(name, row) != row:
            raise table.error("client", row, "is given twice")
    names = as_names([str(name) for name in clients.client_names()]).to_pylist()
    spellings = known_spellings(names, list(rows))
    takers = Counter(spellings)
    missing = [
        name
        for name, spelling in zip(names, spellings, strict=True)
        if spelling not in rows or (spelling != name and takers[spelling] > 1)
    ]
    if missing:
        raise DataError(
            f"{KEY}: {table.origin} has no row for {some(missing)}. Without the column client, rows are drawn."
        )
    return np.array([rows[spelling] for spelling in spellings], np.int32)
