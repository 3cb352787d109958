"""Which row of a CSV file or a sheet is the header, and the rows below it."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify
from raysim.data.encoding.columns import LABEL_NAMES
from raysim.storage.tables import folded

UNNAMED = "column{}"
_TEXT_COLUMNS = ("messages", "conversations", "text")
_SAMPLED_ROWS = 200
_SAMPLED_CELLS = 100_000
_WORDS_OF_A_SENTENCE = 4
_NUMBER_OR_GAP = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|\?|NA|NaN|nan|")

Row = tuple[int, list[str]]
"""Its number in the file, from 1, and its cells."""
ReadRows = Callable[[], Iterator[Row]]
"""Streams a file's rows from the start, without the blank ones."""


@dataclass(frozen=True)
class Header:
    """Where a file's table begins, and how wide it is."""

    header_row: int
    """The rows up to this one are no examples."""
    has_header: bool
    width: int


class OneColumnError(DataError):
    """No row has the two cells that a table needs."""


def find_header(path: Path, read_rows: ReadRows, data: DataConfig) -> Header:
    rows = _first_rows(path, read_rows)
    # A spreadsheet pads every row, a title too, to the widest. So only the cells up to the last filled one count.
    widths = [max(place for place, cell in enumerate(cells) if cell) + 1 for _, cells in rows]
    usual = max(Counter(widths).most_common(), key=lambda entry: (entry[1], entry[0]))[0]
    counts = [sum(map(bool, cells)) for _, cells in rows]
    used = _used_columns([cells for (_, cells), count in zip(rows, counts, strict=True) if count > 1], max(widths))
    full = [at for at, width in enumerate(widths) if width >= usual and counts[at] >= max(2, used[width - 1] - 1)]
    label = folded(data.label) if isinstance(data.label, str) and not data.label.isdecimal() else None
    named = [at for at, (_, cells) in enumerate(rows) if label and widths[at] > 1 and label in map(folded, cells)]
    # New rows, and those of a language model, need no label.
    may_have_one_column = data.header or (data.tokenizer and folded(rows[0][1][0]) in _TEXT_COLUMNS)
    if may_have_one_column and max(counts) == 1 and min(widths) == usual:
        full = [0]
    if not (named or full):
        raise OneColumnError(f"{path} needs two or more columns.")
    place = (named or full)[0]
    number, cells = rows[place]
    below = [row for _, row in rows[place + 1 :]]
    header = Header(number, has_header=True, width=widths[place])
    is_open = data.header is None and not named
    if data.header is False or (is_open and _is_an_example(cells, below)):
        # The first examples may lack most of their values.
        place = next(at for at, (_, row) in enumerate(rows) if len(row) >= usual and counts[at] > 1)
        header = Header(rows[place][0] - 1, has_header=False, width=max(widths[place:]))
        if is_open:
            last_name = UNNAMED.format(header.width)
            notify(f"{path.name} has no header, so its columns are column1 to {last_name}. See data.header.")
    elif is_open and (reason := _reason_to_doubt(cells[: header.width], below, data)):
        raise DataError(
            f"data.header: row {number} of {path} {reason}, so it could be the header or an example. "
            "Set data.header to true or false."
        )
    if place:
        notify(f"{path.name} has {place} {'rows' if place > 1 else 'row'} above its table, left out as a title.")
    return header


def column_names(path: Path, read_rows: ReadRows, header: Header) -> list[str]:
    if not header.has_header:
        return [UNNAMED.format(at + 1) for at in range(header.width)]
    for number, cells in read_rows():
        if number == header.header_row:
            return [cell.strip() or f"column {at + 1}" for at, cell in enumerate(cells[: header.width])]
    raise DataError(f"{path} has no header in row {header.header_row}.")


def _first_rows(path: Path, read_rows: ReadRows) -> list[Row]:
    rows: list[Row] = []
    with contextlib.suppress(DataError):  # it comes again when the rows are read
        for number, cells in islice(read_rows(), _SAMPLED_ROWS):
            rows.append((number, [cell.strip() for cell in cells]))
            if len(rows) > 8 and len(rows) * len(cells) > _SAMPLED_CELLS:
                break
    if len(rows) < 2:
        list(islice(read_rows(), 2))
        raise DataError(f"{path} has no rows below a header.")
    return rows


def _used_columns(rows: list[list[str]], width: int) -> list[int]:
    """Return, for each column, how many up to it have a value in any row. A sheet may have empty ones as margins."""
    filled = {place for cells in rows for place, cell in enumerate(cells) if cell}
    return list(accumulate(int(place in filled) for place in range(width)))


def _reason_to_doubt(cells: list[str], below: list[list[str]], data: DataConfig) -> str | None:
    """Return why a row that names no label may be an example, although it has a text of its own."""
    labels = [data.label] if isinstance(data.label, str) else data.label or LABEL_NAMES
    if set(map(folded, labels)) & set(map(folded, cells)) or _counts_columns(cells):
        return None
    if 2 * sum(bool(cell and _NUMBER_OR_GAP.fullmatch(cell)) for cell in cells) >= len(cells):
        return "is mostly numbers"
    has_sentence = any(len(cell.split()) >= _WORDS_OF_A_SENTENCE for cell in cells)
    for at, cell in enumerate(cells):
        if cell and (has_sentence or len(cells) == 2) and _recurs(cells, at, below):
            return f"has {cell!r:.42} as the rows below it do"
    return None


def _counts_columns(cells: list[str]) -> bool:
    """Whether they are 0, 1, 2 and so on, as pandas names columns."""
    filled = [cell for cell in cells if cell]
    return filled == [str(number) for number in range(len(filled))]


def _is_an_example(first: list[str], below: list[list[str]]) -> bool:
    """A column's name is a word that the column does not hold, or else its number, as pandas writes it."""
    if _counts_columns(first):
        return False
    return all(_recurs(first, at, below) for at, cell in enumerate(first) if not _NUMBER_OR_GAP.fullmatch(cell))


def _recurs(first: list[str], column: int, below: list[list[str]]) -> bool:
    """Whether a cell of the first row is in its column again, other than in a repeated header."""
    return any(row[column : column + 1] == [first[column]] and row != first for row in below)
