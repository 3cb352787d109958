"""CSV and TSV as columns of text. What the cells mean is settled later, as for every other table."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.data.readers.delimited import data_rows, find_shape
from raysim.data.readers.streams import digest_of
from raysim.storage.formats import COMPRESSED
from raysim.storage.tables import WHERE, Part

# Each column of a batch has a cost of its own, which a wide table spreads over more rows.
_BATCH_CELLS, _FEWEST_ROWS = 200_000, 64
# A file up to this size is parsed once for both passes over it.
_HELD_BYTES = 32 << 20


def read_csv(path: Path, data: DataConfig) -> Part:
    shape = functools.cache(lambda: find_shape(path, data))

    def chunks() -> Iterator[tuple[pa.Array, pa.Array]]:
        """Cells row after row, and the rows' numbers."""
        rows = data_rows(path, shape(), data)
        while chunk := list(islice(rows, max(_FEWEST_ROWS, _BATCH_CELLS // len(shape().names)))):
            numbers, cells = zip(*chunk, strict=True)
            yield pa.array(list(chain.from_iterable(cells)), pa.large_string()), pa.array(numbers)

    whole = functools.cache(lambda: list(chunks()))

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        places = {name: place for place, name in enumerate(shape().names)}
        wanted, is_small = np.array([places[name] for name in columns]), path.stat().st_size < _HELD_BYTES
        for cells, numbers in whole() if is_small and len(columns) > 1 and path.suffix not in COMPRESSED else chunks():
            by_column = cells.take((wanted[:, None] + np.arange(0, len(cells), len(shape().names))).ravel())
            arrays = [by_column.slice(start, len(numbers)) for start in range(0, len(by_column), len(numbers))]
            yield pa.record_batch([*arrays, numbers], [*columns, WHERE])

    def schema() -> pa.Schema:
        return pa.schema([(name, pa.large_string()) for name in shape().names])

    return Part(str(path), batches, digest_of([path]), [path], schema, lambda: shape().delimiter == ";")
