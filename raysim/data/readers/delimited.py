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
from raysim.data.readers.streams import open_text
from raysim.storage.formats import format_of
from raysim.storage.tables import folded

UNNAMED = "column{}"
_SAMPLED_ROWS, _SAMPLED_CELLS, _SAMPLED_CHARACTERS = 200, 100_000, 1 << 14
_MAX_LINE_CHARACTERS = 16 << 20
_NUMBER_OR_GAP = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|\?|NA|NaN|nan|")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Shape:
    delimiter: str
    header_row: int
    """The rows up to this one are no examples."""
    names: list[str]


def find_shape(path: Path, data: DataConfig) -> Shape:
    delimiter, rows = data.delimiter or _delimiter(path, data), list[Row]()
    with contextlib.suppress(DataError):  # it comes again when the rows are read
        for number, cells in islice(_rows(path, delimiter, data), _SAMPLED_ROWS):
            rows.append((number, [cell.strip() for cell in cells]))
            if len(rows) > 8 and len(rows) * len(cells) > _SAMPLED_CELLS:
                break
    if len(rows) < 2:
        list(islice(_rows(path, delimiter, data), 2))
        raise DataError(f"{path} has no rows below a header.")
    # A spreadsheet pads every row, a title too, to the widest. So only the cells up to the last filled one count.
    widths = [max(place for place, cell in enumerate(cells) if cell) + 1 for _, cells in rows]
    usual = max(Counter(widths).most_common(), key=lambda entry: (entry[1], entry[0]))[0]
    counts = [sum(map(bool, cells)) for _, cells in rows]
    full = [at for at, width in enumerate(widths) if width >= usual and counts[at] >= max(2, width - 1, usual - 1)]
    label = folded(data.label) if isinstance(data.label, str) and not data.label.isdecimal() else None
    named = [at for at, (_, cells) in enumerate(rows) if label and widths[at] > 1 and label in map(folded, cells)]
    if not (named or full):
        raise DataError(f"{path} needs two or more columns, parted by , ; | or a tab. For another, set data.delimiter.")
    place = (named or full)[0]
    (number, cells), below = rows[place], [cells for _, cells in rows[place + 1 :]]
    names = [cell or f"column {at + 1}" for at, cell in enumerate(cells[: widths[place]])]
    is_open = data.header is None and not named and data.reading > 1
    if data.header is False or (is_open and _is_an_example(cells, below)):
        place = next(at for at, (_, cells) in enumerate(rows) if len(cells) >= usual and counts[at] > 1)
        number, names = rows[place][0] - 1, [UNNAMED.format(at + 1) for at in range(max(widths[place:]))]
        if is_open:
            notify(f"{path.name} has no header, so its columns are column1 to {names[-1]}. See data.header.")
    elif is_open and sum(bool(cell and _NUMBER_OR_GAP.fullmatch(cell)) for cell in cells) * 2 >= len(names):
        notify(f"Row {number} of {path.name} is taken for the header. If it is an example, set data.header: false.")
    if place:
        notify(f"{path.name} has {place} row{'s' * (place > 1)} above its table, left out as a title.")
    return Shape(delimiter, number, names)


def data_rows(path: Path, shape: Shape, data: DataConfig) -> Iterator[Row]:
    """Each row's number in the file, from 1, and as many cells as the header has."""
    width = len(shape.names)
    for number, cells in _rows(path, shape.delimiter, data):
        if number <= shape.header_row:
            continue
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            hint = "Is the file cut off?" if len(cells) < width else "Does a cell hold the delimiter without quotes?"
            raise DataError(f"{path}, row {number}: {len(cells)} cells, but the header has {width}. {hint}")
        yield number, cells[:width]


def _delimiter(path: Path, data: DataConfig) -> str:
    with open_text(path, data) as file:
        sample = file.read(_SAMPLED_CHARACTERS).replace("\0", "")
    if len(present := [sign for sign in ",;\t|" if sign in sample]) == 1 and format_of(path):
        return present[0]
    import clevercsv  # which takes most of a second

    dialect = clevercsv.Sniffer().sniff(sample, delimiters=present) if present else None
    return (dialect and dialect.delimiter) or ("," if format_of(path) else " ")


def _rows(path: Path, delimiter: str, data: DataConfig) -> Iterator[Row]:
    """Without the blank ones."""
    with open_text(path, data) as file:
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
    if [cell for cell in first if cell] == list(map(str, range(sum(map(bool, first))))):
        return False
    others = [row for row in below if row != first]
    words = ((at, cell) for at, cell in enumerate(first) if not _NUMBER_OR_GAP.fullmatch(cell))
    return all(any(row[at : at + 1] == [cell] for row in others) for at, cell in words)
