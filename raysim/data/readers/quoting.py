"""Whether the quotation marks of tab-separated text enclose cells, as pandas and Excel write them, or are plain text.

Text that is simply joined by tabs, as GLUE's is, may open a quotation in one row and close it many rows later. Read as
quoting, that would make one cell of all the rows between.
"""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from raysim.data.readers.remembered import remembered
from raysim.data.readers.streams import digest_of, open_lines
from raysim.storage.tables import SettingNeededError

_SAMPLED_RECORDS = 200

_Record = tuple[int, list[str] | None, list[str]]
"""A row as it reads with quoting: its first line's number, its cells or None if they are malformed, and its lines."""


def has_quoted_cells(path: Path, encoding: str) -> bool:
    """Return which reading the whole file allows. Refuse one that allows both, with different rows."""
    return bool(remembered(f"quoting {digest_of([path], encoding)()}", lambda: _weigh_readings(path, encoding)))


def _weigh_readings(path: Path, encoding: str) -> bool:
    with open_lines(path, encoding) as all_lines:
        if not any('"' in line for line in all_lines):
            return True
    records = _records(path, encoding)
    first_records = list(islice(records, _SAMPLED_RECORDS))
    width = _usual_width(first_records)
    has_plain_quotes = False
    doubtful_row = None
    for number, cells, lines in chain(first_records, records):
        if cells is None:
            return False
        if not any('"' in line for line in lines):
            continue
        plain_widths = [line.count("\t") + 1 for line in lines]
        if plain_widths == [len(cells)]:
            has_plain_quotes |= _has_unquoted_mark(lines[0])
        elif plain_widths[0] != width or plain_widths[-1] != width:
            if len(cells) == width:  # only quoting explains this row
                return True
        elif len(cells) == width:
            doubtful_row = doubtful_row or number
        else:
            has_plain_quotes = True
    if doubtful_row and not has_plain_quotes:
        raise SettingNeededError(
            f"{path}, row {doubtful_row}: a quotation mark opens here and closes on a later line, so those lines could "
            "be one row or several.",
            "Set data.quotes: false if each line is a row, or true if the marks enclose a cell.",
            "Save the table as a CSV file with commas.",
        )
    return not has_plain_quotes


def _records(path: Path, encoding: str) -> Iterator[_Record]:
    pending: list[str] = []

    def noted(lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line

    with open_lines(path, encoding) as lines:
        reader = csv.reader(noted(lines), delimiter="\t", strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                if cells:
                    yield reader.line_num - len(pending) + 1, cells, pending.copy()
                pending.clear()
        except csv.Error:
            yield reader.line_num, None, pending


def _usual_width(records: list[_Record]) -> int:
    widths = Counter(len(cells) for _, cells, _ in records if cells)
    return widths.most_common(1)[0][0] if widths else 0


def _has_unquoted_mark(line: str) -> bool:
    """A program that quotes at all puts quotes around every cell that has a quotation mark."""
    return any('"' in cell and not cell.lstrip(" ").startswith('"') for cell in line.split("\t"))
