"""How a CSV file is written, and its rows. CleverCSV finds the delimiter, and `csv` the cells."""

import csv
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Final

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.data.readers.headers import Header, OneColumnError, Row, find_header
from raysim.data.readers.quoting import has_quoted_cells
from raysim.data.readers.remembered import remembered
from raysim.data.readers.streams import find_encoding, open_bytes, open_lines, open_text
from raysim.storage.formats import format_of
from raysim.storage.tables import SettingNeededError

_SAMPLED_CHARACTERS = 1 << 14


@dataclass(frozen=True)
class Dialect(Header):
    """How a CSV file is written."""

    encoding: str
    delimiter: str
    quotes: bool = True
    """Whether quotation marks enclose cells. Otherwise they are text."""


def find_dialect(path: Path, data: DataConfig) -> Dialect:
    _refuse_archive(path)
    encoding = find_encoding(path, data)
    delimiter = data.delimiter or _delimiter(path, encoding)
    quotes = data.quotes
    if quotes is None:
        quotes = delimiter != "\t" or has_quoted_cells(path, encoding)
    try:
        header = find_header(path, partial(read_rows, path, encoding, delimiter, quotes), data)
    except OneColumnError:
        raise SettingNeededError(
            f"{path} needs two or more columns, parted by , ; | or a tab.", "For another, set data.delimiter."
        ) from None
    return Dialect(**asdict(header), encoding=encoding, delimiter=delimiter, quotes=quotes)


def read_rows(path: Path, encoding: str, delimiter: str, quotes: bool) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    quoting: Final = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    with open_lines(path, encoding) as lines:
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
        number = 1
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    yield number, row
                number = reader.line_num + 1
        except csv.Error as error:
            raise SettingNeededError(
                f"{path}, row {number}: {error}. Is a quote left open, or the file cut off?",
                "If its quotation marks are plain text, set data.quotes: false." if quotes else "",
            ) from None


def data_rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    """Yield the rows below the header, with as many cells as it has."""
    width = dialect.width
    for number, cells in read_rows(path, dialect.encoding, dialect.delimiter, dialect.quotes):
        if number <= dialect.header_row:
            continue
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            hint = "Is the file cut off?" if len(cells) < width else "Does a cell hold the delimiter without quotes?"
            raise DataError(f"{path}, row {number}: {len(cells)} cells, but the header has {width}. {hint}")
        yield number, cells[:width]


def _refuse_archive(path: Path) -> None:
    with open_bytes(path) as file:
        if file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise DataError(f"{path} is no text, but an archive or a workbook. Unpack it, or save it as .xlsx.")


def _delimiter(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        sample = file.read(_SAMPLED_CHARACTERS).replace("\0", "")
    present = [sign for sign in ",;\t|" if sign in sample]
    if len(present) == 1 and format_of(path):
        return present[0]
    # Sentences have commas and quotation marks enough to mislead CleverCSV.
    lines = [line for line in sample.split("\n")[:-1] if line.strip()]
    is_on_every_line = [sign for sign in present if len({line.count(sign) for line in lines}) == 1 and sign in lines[0]]
    if "\t" in present and (is_on_every_line == ["\t"] or ".tsv" in path.name.lower()):
        return "\t"

    def sniff_delimiter() -> str | None:
        import clevercsv  # which takes most of a second

        dialect = clevercsv.Sniffer().sniff(sample, delimiters=present)
        return str(dialect.delimiter) if dialect else None

    sniffed = remembered(f"delimiter {sample}", sniff_delimiter) if present else None
    return sniffed or ("," if format_of(path) else " ")
