"""CSV and TSV as columns of text. What the cells mean is settled later, as for every other table."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.data.readers.delimited import Dialect, column_names, data_rows, find_dialect
from raysim.data.readers.streams import digest_of
from raysim.storage.formats import COMPRESSED
from raysim.storage.tables import WHERE, Part

# Each column of a batch has a cost of its own, which a wide table spreads over more rows.
_BATCH_CELLS, _FEWEST_ROWS = 200_000, 64
# A file up to this size is parsed once for both passes over it.
_HELD_BYTES = 32 << 20


def read_csv(path: Path, data: DataConfig, stored_dialect: Mapping[str, Any] | None = None) -> Part:
    dialect = functools.cache(lambda: Dialect(**stored_dialect) if stored_dialect else find_dialect(path, data))
    names = functools.cache(lambda: column_names(path, dialect()))

    def chunks() -> Iterator[tuple[pa.Array, pa.Array]]:
        """Cells row after row, and the rows' numbers."""
        rows = data_rows(path, dialect())
        while chunk := list(islice(rows, max(_FEWEST_ROWS, _BATCH_CELLS // dialect().width))):
            numbers, cells = zip(*chunk, strict=True)
            yield pa.array(list(chain.from_iterable(cells)), pa.large_string()), pa.array(numbers)

    whole = functools.cache(lambda: list(chunks()))

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        places = {name: place for place, name in enumerate(names())}
        wanted, is_small = np.array([places[name] for name in columns]), path.stat().st_size < _HELD_BYTES
        for cells, numbers in whole() if is_small and len(columns) > 1 and path.suffix not in COMPRESSED else chunks():
            by_column = cells.take((wanted[:, None] + np.arange(0, len(cells), dialect().width)).ravel())
            arrays = [by_column.slice(start, len(numbers)) for start in range(0, len(by_column), len(numbers))]
            yield pa.record_batch([*arrays, numbers], [*columns, WHERE])

    def schema() -> pa.Schema:
        return pa.schema([(name, pa.large_string()) for name in names()])

    return Part(
        str(path),
        batches,
        digest_of([path]),
        [path],
        schema,
        has_decimal_commas=lambda: dialect().delimiter == ";",
        dialect=lambda: asdict(dialect()),
    )
