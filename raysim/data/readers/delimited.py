"""Which row of a CSV file is the header, and the rows below it. CleverCSV finds the delimiter, and `csv` the cells."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify
from raysim.data.encoding.columns import LABEL_NAMES
from raysim.data.readers.remembered import remembered
from raysim.data.readers.streams import find_encoding, open_text
from raysim.storage.formats import format_of
from raysim.storage.tables import folded

UNNAMED = "column{}"
_SAMPLED_ROWS, _SAMPLED_CELLS, _SAMPLED_CHARACTERS = 200, 100_000, 1 << 14
_MAX_LINE_CHARACTERS = 16 << 20
_NUMBER_OR_GAP = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|\?|NA|NaN|nan|")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written."""

    encoding: str
    delimiter: str
    header_row: int
    """The rows up to this one are no examples."""
    has_header: bool
    width: int


def find_dialect(path: Path, data: DataConfig) -> Dialect:
    encoding = find_encoding(path, data)
    delimiter = data.delimiter or _delimiter(path, encoding)
    rows = _first_rows(path, delimiter, encoding)
    # A spreadsheet pads every row, a title too, to the widest. So only the cells up to the last filled one count.
    widths = [max(place for place, cell in enumerate(cells) if cell) + 1 for _, cells in rows]
    usual = max(Counter(widths).most_common(), key=lambda entry: (entry[1], entry[0]))[0]
    counts = [sum(map(bool, cells)) for _, cells in rows]
    full = [at for at, width in enumerate(widths) if width >= usual and counts[at] >= max(2, width - 1, usual - 1)]
    label = folded(data.label) if isinstance(data.label, str) and not data.label.isdecimal() else None
    named = [at for at, (_, cells) in enumerate(rows) if label and widths[at] > 1 and label in map(folded, cells)]
    if data.header and max(widths) == 1:  # new rows need no label
        full = [0]
    if not (named or full):
        raise DataError(f"{path} needs two or more columns, parted by , ; | or a tab. For another, set data.delimiter.")
    place = (named or full)[0]
    number, cells = rows[place]
    dialect = Dialect(encoding, delimiter, number, has_header=True, width=widths[place])
    is_open = data.header is None and not named
    if data.header is False or (is_open and _is_an_example(cells, [row for _, row in rows[place + 1 :]])):
        # The first examples may lack most of their values.
        place = next(at for at, (_, row) in enumerate(rows) if len(row) >= usual and counts[at] > 1)
        dialect = Dialect(encoding, delimiter, rows[place][0] - 1, has_header=False, width=max(widths[place:]))
        if is_open:
            last_name = UNNAMED.format(dialect.width)
            notify(f"{path.name} has no header, so its columns are column1 to {last_name}. See data.header.")
    elif is_open and _may_be_an_example(cells[: dialect.width], data):
        raise DataError(
            f"data.header: row {number} of {path} is mostly numbers, so it could be the header or an example. "
            "Set data.header to true or false."
        )
    if place:
        notify(f"{path.name} has {place} {'rows' if place > 1 else 'row'} above its table, left out as a title.")
    return dialect


def column_names(path: Path, dialect: Dialect) -> list[str]:
    if not dialect.has_header:
        return [UNNAMED.format(at + 1) for at in range(dialect.width)]
    for number, cells in _rows(path, dialect.delimiter, dialect.encoding):
        if number == dialect.header_row:
            return [cell.strip() or f"column {at + 1}" for at, cell in enumerate(cells[: dialect.width])]
    raise DataError(f"{path} has no header in row {dialect.header_row}.")


def _first_rows(path: Path, delimiter: str, encoding: str) -> list[Row]:
    rows: list[Row] = []
    with contextlib.suppress(DataError):  # it comes again when the rows are read
        for number, cells in islice(_rows(path, delimiter, encoding), _SAMPLED_ROWS):
            rows.append((number, [cell.strip() for cell in cells]))
            if len(rows) > 8 and len(rows) * len(cells) > _SAMPLED_CELLS:
                break
    if len(rows) < 2:
        list(islice(_rows(path, delimiter, encoding), 2))
        raise DataError(f"{path} has no rows below a header.")
    return rows


def _may_be_an_example(cells: list[str], data: DataConfig) -> bool:
    """Whether a row that has a word of its own, such as an identifier, is otherwise numbers and names no label."""
    labels = [data.label] if isinstance(data.label, str) else data.label or LABEL_NAMES
    if set(map(folded, labels)) & set(map(folded, cells)) or _counts_columns(cells):
        return False
    return 2 * sum(bool(cell and _NUMBER_OR_GAP.fullmatch(cell)) for cell in cells) >= len(cells)


def _counts_columns(cells: list[str]) -> bool:
    """Whether they are 0, 1, 2 and so on, as pandas names columns."""
    filled = [cell for cell in cells if cell]
    return filled == [str(number) for number in range(len(filled))]


def data_rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    """Each row's number in the file, from 1, and as many cells as the header has."""
    width = dialect.width
    for number, cells in _rows(path, dialect.delimiter, dialect.encoding):
        if number <= dialect.header_row:
            continue
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            hint = "Is the file cut off?" if len(cells) < width else "Does a cell hold the delimiter without quotes?"
            raise DataError(f"{path}, row {number}: {len(cells)} cells, but the header has {width}. {hint}")
        yield number, cells[:width]


def _delimiter(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        sample = file.read(_SAMPLED_CHARACTERS).replace("\0", "")
    if len(present := [sign for sign in ",;\t|" if sign in sample]) == 1 and format_of(path):
        return present[0]

    def sniff_delimiter() -> str | None:
        import clevercsv  # which takes most of a second

        dialect = clevercsv.Sniffer().sniff(sample, delimiters=present)
        return str(dialect.delimiter) if dialect else None

    sniffed = remembered(f"delimiter {sample}", sniff_delimiter) if present else None
    return sniffed or ("," if format_of(path) else " ")


def _rows(path: Path, delimiter: str, encoding: str) -> Iterator[Row]:
    """Without the blank ones."""
    with open_text(path, encoding) as file:
        lines = iter(lambda: file.readline(_MAX_LINE_CHARACTERS), "")
        reader, number = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 1
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    yield number, row
                number = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{path}, row {number}: {error}. Is a quote left open, or the file cut off?") from None


def _is_an_example(first: list[str], below: list[list[str]]) -> bool:
    """A column's name is a word that the column does not hold, or else its number, as pandas writes it."""
    if _counts_columns(first):
        return False
    others = [row for row in below if row != first]
    words = ((at, cell) for at, cell in enumerate(first) if not _NUMBER_OR_GAP.fullmatch(cell))
    return all(any(row[at : at + 1] == [cell] for row in others) for at, cell in words)
