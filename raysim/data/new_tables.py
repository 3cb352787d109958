"""New rows of a table, read and encoded as a run's own were."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.cells import GAPS, Roles, typed
from raysim.data.encoding.columns import find_column, is_text
from raysim.data.encoding.features import Feature
from raysim.storage.arrays import column_of_cells
from raysim.storage.tables import Part, Source, folded


def table_rows(source: Source, features: Sequence[Feature], settings: DataConfig) -> Iterator[np.ndarray]:
    """Batch by batch."""
    by_column: dict[str, list[Feature]] = {}
    for feature in features:
        by_column.setdefault(feature.column, []).append(feature)
    categories = {feature.category for feature in features}
    missing = [word for word in (GAPS if settings.missing is None else settings.missing) if word not in categories]
    forced = [name for name, own in by_column.items() if own[0].category is not None]
    for part, name in product(source.parts, by_column):
        input_column(part, name)
    rules = settings.model_copy(update={"missing": missing, "categorical": forced, "reading": 2})
    for part in typed(source, Roles(frozenset(map(folded, by_column))), rules).parts:
        spelled = {input_column(part, name): own for name, own in by_column.items()}
        for batch in filter(len, part.batches(list(spelled))):
            yield _encoded(batch, spelled, part.origin)


def input_column(part: Part, name: str) -> str:
    """As this file spells it."""
    if (found := find_column(part, name)) is None:
        raise DataError(
            f"{part.origin} has no column {name!r}, which the model reads. It has {some(part.schema.names, 40)}."
        )
    return found


def _encoded(batch: pa.RecordBatch, by_column: dict[str, list[Feature]], origin: str) -> np.ndarray:
    encoded = []
    for name, own in by_column.items():
        cells = batch[name] if name in batch.schema.names else pa.nulls(len(batch))
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        if own[0].category is not None:
            values = _one_hot(cells, own)
        elif is_text(cells.type) and cells.null_count < len(cells):
            raise DataError(f"{origin}: the column {name!r} held numbers in the run, and holds text here.")
        else:
            values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)[:, None]
        is_gap = pc.is_null(cells, nan_is_null=True).to_numpy(zero_copy_only=False)
        encoded.append(np.where(is_gap[:, None], [feature.fill for feature in own], values))
    return np.concatenate(encoded, axis=1).astype(np.float32)


def part_of(raw: Any) -> Part:
    if isinstance(raw, list):
        raw = {key: [row.get(key) for row in raw] for key in dict.fromkeys(key for row in raw for key in row)}
    if isinstance(raw, Mapping) or hasattr(raw, "iloc"):
        # pandas numbers the columns of a file without a header from 0.
        names = [f"column{name + 1}" if list(raw) == list(range(len(list(raw)))) else str(name) for name in raw]
        raw = pa.table([column_of_values(cells, name) for name, cells in raw.items()], names)
    if not (batches := pa.table(raw).combine_chunks().to_batches()):
        raise DataError("the table has no rows.")
    return Part("the table", lambda _: iter(batches), str)


def column_of_values(cells: Any, name: object) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowException:
        return column_of_cells(list(cells), f"the column {name!r}")


def _one_hot(cells: pa.Array, features: list[Feature]) -> np.ndarray:
    """A frame may hold as a number or a truth what the run's file spelled as 01, 1.0 or TRUE."""
    places: dict[Any, list[int]] = {}
    for place, feature in enumerate(features):
        places.setdefault(text := str(feature.category), []).append(place)
        with contextlib.suppress(ValueError):
            value = (
                {"true": 1, "false": 0}[text.lower()]
                if text.lower() in ("true", "false")
                else float(text.replace(",", "."))
            )
            places.setdefault(value, []).append(place)
    values, name = cells.to_pylist(), features[0].column
    encoded = np.zeros((len(values), len(features)))
    for row, value in enumerate(values):
        if len(found := places.get(value, [])) > 1:
            spellings = " or ".join(repr(features[place].category) for place in found)
            raise DataError(f"the column {name!r} holds {value!r}, which may be {spellings}. Read it as text.")
        encoded[row, found] = 1
    if unknown := [repr(value) for value in dict.fromkeys(values) if value == value and value not in (None, *places)]:
        notify(f"The column {name!r} has categories that training lacked, encoded as zeros: {some(unknown)}.")
    return encoded
