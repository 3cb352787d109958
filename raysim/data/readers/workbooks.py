"""An Excel workbook's table as columns of text, by the rules of a CSV file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError, suggest
from raysim.core.notices import notify, some
from raysim.data.readers.headers import Header, Row, column_names, find_header
from raysim.data.readers.sheets import Sheet, number_text, read_sheets
from raysim.data.readers.streams import digest_of
from raysim.data.readers.text_cells import TextCells, totals_error
from raysim.storage.tables import Part, SettingNeededError, folded


@dataclass(frozen=True)
class SheetDialect(Header):
    """Where a workbook has its table."""

    sheet: str


def read_workbook(path: Path, data: DataConfig, stored_dialect: Mapping[str, Any] | None = None) -> Part:
    table = _Table(path, data, SheetDialect(**stored_dialect) if stored_dialect else None)
    return Part(
        str(path), table.batches, digest_of([path]), [path], table.schema, dialect=lambda: asdict(table.dialect)
    )


class _Table:
    def __init__(self, path: Path, data: DataConfig, stored_dialect: SheetDialect | None) -> None:
        self._path = path
        self._data = data
        self._stored_dialect = stored_dialect
        self._decimal = data.decimal or "."
        self._cells = TextCells(path, lambda: list(self._names.values()), self._data_rows, may_be_held=lambda: True)

    def schema(self) -> pa.Schema:
        return self._cells.schema()

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        wanted = set(columns)
        for number, column in self._sheet.uncalculated:
            if number > self.dialect.header_row and self._names.get(column) in wanted:
                raise DataError(
                    f"{self._path}, row {number}, column {self._names[column]!r}: the formula has not been calculated. "
                    "Recalculate the workbook in a spreadsheet program and save it, or save the sheet as CSV."
                )
        return self._cells.batches(columns)

    @cached_property
    def dialect(self) -> SheetDialect:
        if self._stored_dialect:
            return self._stored_dialect
        header = find_header(self._path, self._rows, self._data)
        if header.has_header:
            # In a header of two rows, the lower names the columns, and cells that span both show where it ends.
            ends = [last for _, first, last in self._sheet.merged if first <= header.header_row <= last]
            number = max(ends, default=header.header_row)
            widths = [len(cells) for row, cells in self._sheet.rows if header.header_row <= row <= number]
            header = replace(header, header_row=number, width=max(widths))
        return SheetDialect(**asdict(header), sheet=self._sheet.name)

    @cached_property
    def _sheet(self) -> Sheet:
        name = self._stored_dialect.sheet if self._stored_dialect else self._data.sheet
        sheets = read_sheets(self._path, self._decimal)
        sheet = _named_sheet(self._path, sheets, name) if name else _only_table(self._path, sheets)
        _fill_merged_cells(sheet)
        return sheet

    @cached_property
    def _names(self) -> dict[int, str]:
        """By their places, the columns other than the empty ones that have no name, such as a sheet's margin."""
        names = column_names(self._path, self._rows, self.dialect)
        if not self.dialect.has_header:
            return dict(enumerate(names))
        rows = (cells for number, cells in self._sheet.rows if number >= self.dialect.header_row)
        filled = {place for cells in rows for place, cell in enumerate(cells) if cell.strip()}
        return {place: name for place, name in enumerate(names) if place in filled}

    def _rows(self) -> Iterator[Row]:
        width = max(len(cells) for _, cells in self._sheet.rows)
        for number, cells in self._sheet.rows:
            yield number, cells + [""] * (width - len(cells))

    def _data_rows(self) -> Iterator[Row]:
        header_row = self.dialect.header_row
        totals = set(self._sheet.totals)
        with_plain_numbers = {place for place, row in enumerate(self._sheet.last_plain_numbers) if row > header_row}
        for number, cells in self._rows():
            if number <= header_row:
                continue
            if number in totals:
                raise totals_error(self._path, number)
            if cell := next(filter(str.strip, cells[self.dialect.width :]), None):
                raise DataError(
                    f"{self._path}, row {number}: {cell!r:.42} is to the right of the table. Give its column a name in "
                    f"row {header_row}, or delete it."
                )
            row = [self._as_fraction(cells[at]) if at in with_plain_numbers else cells[at] for at in self._names]
            yield number, row

    def _as_fraction(self, cell: str) -> str:
        """Beside 0.25, a cell that is shown as 50% is 0.5."""
        if cell.endswith("%") and re.fullmatch(rf"-?\d+([{self._decimal}]\d+)?%", cell):
            return number_text(Decimal(cell[:-1].replace(",", ".")) / 100, self._decimal)
        return cell


def _named_sheet(path: Path, sheets: list[Sheet], name: str) -> Sheet:
    for sheet in sheets:
        if folded(sheet.name) == folded(name):
            return sheet
    hint = suggest(name, [sheet.name for sheet in sheets])
    raise DataError(f"data.sheet: {path} has no sheet {name!r} with data. {hint}")


def _only_table(path: Path, sheets: list[Sheet]) -> Sheet:
    """Return the one visible sheet that has a table. A sheet of notes has no two rows of several cells."""
    visible = [sheet for sheet in sheets if sheet.is_visible]
    tables = [sheet for sheet in visible if _has_table(sheet)] or visible
    if not tables:
        raise DataError(f"{path} has no visible sheet with data.")
    if len(tables) > 1:
        raise SettingNeededError(
            f"{path} has data on several sheets: {some([repr(sheet.name) for sheet in tables])}.",
            "Name one with data.sheet, or save each as a file of its own.",
            "Save the one to read as a file of its own.",
        )
    if others := [repr(sheet.name) for sheet in sheets if sheet is not tables[0]]:
        notify(f"{path.name} is read from its sheet {tables[0].name!r}, and not from {some(others)}.")
    return tables[0]


def _has_table(sheet: Sheet) -> bool:
    return sum(len(cells) - cells.count("") > 1 for _, cells in sheet.rows) > 1


def _fill_merged_cells(sheet: Sheet) -> None:
    """Give a merged cell's value to each of its rows, as a site's name beside its patients. Only the first holds it."""
    rows = dict(sheet.rows)
    for column, first, last in sheet.merged:
        value = rows.get(first, [])[column : column + 1]
        for number in range(first + 1, min(last, sheet.rows[-1][0]) + 1) if value else ():
            if number in rows:
                rows[number] += [""] * (column + 1 - len(rows[number]))
                rows[number][column] = value[0]
