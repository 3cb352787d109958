"""A workbook's sheets, read by openpyxl, with each cell as the text that a CSV file of the sheet would have."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from raysim.core.errors import DataError
from raysim.data.readers.remembered import remembered
from raysim.data.readers.streams import check_expansion, digest_of

# openpyxl's streaming mode has no merged cells, and its other mode takes a kilobyte a cell.
_MERGED_RANGE = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
_FORMULA_TAG = re.compile(rb"<(?:\w+:)?f[\s>]")
# It also gives the same for a formula whose value is the empty text and one that has none, as R's openxlsx writes it.
_FORMULA_WITHOUT_VALUE = re.compile(rb'<c r="([A-Z]+\d+)"[^>]*><f[^>]*>[^<]*</f></c>')
_TOTAL = re.compile(r"=(?:SUM\(|AVERAGE\(|SUBTOTAL\(\d+,)(?:([A-Z]+)(\d+):\1(\d+)|\w*\[.+\])\)")
_LITERAL_IN_FORMAT = re.compile(r'"[^"]*"|[\\_*].')
# XlsxWriter, which pandas prefers, marks its workbooks so, and stores 0 as the value of every formula.
_CALCULATION_BY_XLSXWRITER = 124519
_MOST_CELLS = 100_000_000


@dataclass
class Sheet:
    name: str
    is_visible: bool
    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    """Those that are not blank, each with its number from 1 and its cells up to the last filled one."""
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    """Each merged range's first column, from 0, and its first and last row."""
    uncalculated: list[tuple[int, int]] = field(default_factory=list)
    """The row and the column of each formula that has no value."""
    totals: list[int] = field(default_factory=list)
    """The rows with a formula that sums up the cells above it."""
    last_plain_numbers: list[int] = field(default_factory=list)
    """By column, the last row with a number that is not shown as a percentage, or 0."""


def read_sheets(path: Path, decimal: str) -> list[Sheet]:
    """Return the sheets that are not empty. Parsing is slow, so the cache keeps them."""
    key = f"sheets {digest_of([path], decimal)()}"
    return [Sheet(**values) for values in remembered(key, lambda: [vars(each) for each in _parse(path, decimal)])]


def _parse(path: Path, decimal: str) -> list[Sheet]:
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        with _open(path, data_only=True) as values, _open(path, data_only=False) as formulas:
            may_have_placeholders = getattr(values.calculation, "calcId", None) == _CALCULATION_BY_XLSXWRITER
            sheets = []
            for with_values, with_formulas in zip(values.worksheets, formulas.worksheets, strict=True):
                sheet = _read_values(path, with_values, decimal)
                with with_values._get_source() as source:
                    content = source.read()
                sheet.merged = [_merged_range(found) for found in _MERGED_RANGE.findall(content)]
                if _FORMULA_TAG.search(content):
                    _note_formulas(sheet, with_values, with_formulas, content, may_have_placeholders)
                sheets.append(sheet)
    return [sheet for sheet in sheets if sheet.rows]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            yield
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise DataError(
            f"{path} cannot be read as an Excel workbook: {error}. It may be damaged, protected by a password, or of "
            "another format than its name says. Save it again as .xlsx or CSV, without a password."
        ) from None


def _open(path: Path, data_only: bool) -> closing[Any]:
    import openpyxl  # slow to import

    return closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False))


def _stored_rows(worksheet: Any) -> Iterator[tuple[Any, ...]]:
    worksheet.reset_dimensions()  # some programs declare a size that would cut the table off
    return iter(worksheet.rows)


def _read_values(path: Path, worksheet: Any, decimal: str) -> Sheet:
    sheet = Sheet(worksheet.title, is_visible=worksheet.sheet_state == "visible")
    cell_count = 0
    for number, cells in enumerate(_stored_rows(worksheet), 1):
        cell_count += len(cells)
        if cell_count > _MOST_CELLS:
            raise DataError(f"{path} is over the limit of {_MOST_CELLS:,} cells a sheet. Save its table as CSV.")
        texts = [_text_of(cell, decimal) for cell in cells]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            sheet.rows.append((number, texts))
        sheet.last_plain_numbers += [0] * (len(texts) - len(sheet.last_plain_numbers))
        for column, text in enumerate(texts):
            if text and cells[column].data_type == "n" and not text.endswith("%"):
                sheet.last_plain_numbers[column] = number
    return sheet


def _merged_range(reference: bytes) -> tuple[int, int, int]:
    from openpyxl.worksheet.cell_range import CellRange

    cells = CellRange(reference.decode())
    return cells.min_col - 1, cells.min_row, cells.max_row


def _note_formulas(
    sheet: Sheet, with_values: Any, with_formulas: Any, content: bytes, may_have_placeholders: bool
) -> None:
    without_value = {place.decode() for place in _FORMULA_WITHOUT_VALUE.findall(content)}
    results = {}
    for values, formulas in zip(_stored_rows(with_values), _stored_rows(with_formulas), strict=True):
        for result, cell in zip(values, formulas, strict=True):
            if cell.data_type != "f":
                continue
            is_empty_text = result.data_type == "str" and cell.coordinate not in without_value
            results[cell.row, cell.column - 1] = "" if is_empty_text else result.value
            if _is_total(cell):
                sheet.totals.append(cell.row)
    are_placeholders = may_have_placeholders and all(value == 0 and value is not False for value in results.values())
    sheet.uncalculated = [place for place, value in results.items() if value is None or are_placeholders]


def _is_total(cell: Any) -> bool:
    """Return whether a formula sums or averages its own column's cells above it."""
    formula = str(cell.value).replace("$", "").upper()
    found = _TOTAL.fullmatch(formula)
    if not found:
        return False
    if not found[1]:  # the totals row of an Excel table names the column
        return formula.startswith("=SUBTOTAL")
    return bool(found[1] == cell.column_letter and int(found[2]) < int(found[3]) < cell.row)


def _text_of(cell: Any, decimal: str) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if not isinstance(value, int | float):
        return str(value)
    number_format = _number_format_of(cell)
    if "%" in number_format and "%" in _LITERAL_IN_FORMAT.sub("", number_format):
        return number_text(Decimal(repr(value)) * 100, decimal) + "%"
    if isinstance(value, int) and value >= 0 and not number_format.strip("0"):  # a code such as 007
        return str(value).zfill(len(number_format))
    return number_text(Decimal(repr(value)), decimal)


def _number_format_of(cell: Any) -> str:
    try:
        return str(cell.number_format or "")
    except IndexError:  # some programs name styles that they do not write, which Excel accepts
        return ""


def number_text(number: Decimal, decimal: str) -> str:
    """Return all of a number's digits, in a form that cannot be taken for thousands."""
    text = f"{number.normalize():f}"
    whole, _, fraction = text.lstrip("-").partition(".")
    if len(fraction) == 3 and len(whole) <= 3 and whole != "0":
        text += "0"
    return text.replace(".", decimal)
