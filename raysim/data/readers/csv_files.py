"""CSV and TSV as columns of text."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raysim.config.data_schema import DataConfig
from raysim.data.readers.delimited import Dialect, data_rows, find_dialect, read_rows
from raysim.data.readers.headers import Row, column_names
from raysim.data.readers.streams import digest_of
from raysim.data.readers.text_cells import TextCells
from raysim.storage.formats import COMPRESSED
from raysim.storage.tables import Part

_HELD_BYTES = 32 << 20


def read_csv(path: Path, data: DataConfig, stored_dialect: Mapping[str, Any] | None = None) -> Part:
    dialect = functools.cache(lambda: Dialect(**stored_dialect) if stored_dialect else find_dialect(path, data))

    def all_rows() -> Iterator[Row]:
        return read_rows(path, dialect().encoding, dialect().delimiter, dialect().quotes)

    cells = TextCells(
        path,
        lambda: column_names(path, all_rows, dialect()),
        lambda: data_rows(path, dialect()),
        may_be_held=lambda: path.stat().st_size < _HELD_BYTES and path.suffix not in COMPRESSED,
    )
    return Part(
        str(path),
        cells.batches,
        digest_of([path]),
        [path],
        cells.schema,
        has_decimal_commas=lambda: dialect().delimiter == ";",
        dialect=lambda: asdict(dialect()),
    )
