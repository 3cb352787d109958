"""New rows of a table, read and encoded as a run's own were."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.caching.writing import Cells
from raysim.data.encoding.categories import KnownCategories
from raysim.data.encoding.cell_types import CellTypes
from raysim.data.encoding.cells import GAPS, Roles, typed
from raysim.data.encoding.column_types import is_number, is_scalar
from raysim.data.encoding.columns import find_column
from raysim.data.encoding.dates import dates_as_text
from raysim.data.encoding.features import Feature
from raysim.data.encoding.percentages import refuse_other_scale
from raysim.data.readers.sources import Inferred
from raysim.storage.arrays import column_of_cells
from raysim.storage.tables import Part, Place, Source, folded


def table_rows(
    source: Source, features: Sequence[Feature], settings: DataConfig, inferred: Inferred
) -> Iterator[np.ndarray]:
    """Yield the rows' features, batch by batch."""
    by_column: dict[str, list[Feature]] = {}
    for feature in features:
        by_column.setdefault(feature.column, []).append(feature)
    categories = {
        name: [str(feature.category) for feature in of_column]
        for name, of_column in by_column.items()
        if of_column[0].category is not None
    }
    missing_words = GAPS if settings.missing is None else settings.missing
    _check_columns(source, list(by_column))
    rules = settings.model_copy(update={"categorical": [], "categories": categories})
    for part in typed_like_the_run(source, list(by_column), rules, inferred).parts:
        spellings = {name: spelling for name in by_column if (spelling := find_column(part, name))}
        first_row = 0
        for batch in filter(len, part.batches(list(spellings.values()))):
            cells = Cells(batch, spellings, part.origin, first_row)
            first_row += len(batch)
            encoded = [_encode(*cells.or_missing(name), by_column[name], missing_words) for name in by_column]
            yield in_the_runs_precision(np.concatenate(encoded, axis=1), inferred)


def in_the_runs_precision(values: np.ndarray, inferred: Inferred) -> np.ndarray:
    """Round floats to float32 if the run's own were."""
    if values.dtype == np.float64 and inferred.get("has_float64") is False:
        return values.astype(np.float32)
    return values


def typed_like_the_run(source: Source, names: list[str], settings: DataConfig, inferred: Inferred) -> Source:
    """Read these columns' text with the run's decimal marks, and refuse numbers in another unit than the run's."""
    roles = Roles(frozenset(map(folded, names)))
    if not inferred.get("cell_types"):
        return typed(source, roles, settings)
    run_types = CellTypes.from_stored(inferred["cell_types"], list(roles.features))
    marks = run_types.decimal_marks()
    had_semicolons = any(dialect.get("delimiter") == ";" for dialect in inferred["dialects"])
    if not had_semicolons and any(part.has_decimal_commas() for part in source.parts):
        marks = {name: mark for name, mark in marks.items() if mark == ","}  # a spreadsheet has saved them anew
    source = typed(source, roles, settings, marks)
    assert source.cell_types
    for name, unit in source.cell_types["units"].items():
        run_unit = run_types.units.get(name)
        if unit != run_unit and (run_unit or unit == "%"):
            before = f"in {run_unit}" if run_unit else "plain numbers"
            raise DataError(f"{source.parts[0].origin}, column {name!r}: it is in {unit}, and the run's were {before}.")
    for name in run_types.units.keys() - source.cell_types["units"].keys():
        for part in source.parts:
            refuse_other_scale(part, name, run_types.units[name])
    return source


def _check_columns(source: Source, names: list[str]) -> None:
    """One site's file may lack a column, as in training. One that no file has is more likely a mistake."""
    for name in names:
        if not any(part.spellings_of(name) for part in source.parts):
            input_column(source.parts[0], name)
    for part in source.parts:
        if not any(part.spellings_of(name) for name in names):
            input_column(part, names[0])


def input_column(part: Part, name: str) -> str:
    """Return the name as this file spells it."""
    spelling = find_column(part, name)
    if spelling is None:
        raise DataError(
            f"{part.origin} has no column {name!r}, which the model reads. It has {some(part.schema.names, 40)}."
        )
    return spelling


def _encode(cells: pa.Array, place: Place, features: list[Feature], missing_words: Sequence[str]) -> np.ndarray:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    fills = [feature.fill for feature in features]
    is_missing = pc.is_null(cells, nan_is_null=True).to_numpy(zero_copy_only=False)
    if is_missing.all():
        return np.tile(np.array(fills, np.float64), (len(cells), 1))
    is_categorical = features[0].category is not None
    if is_categorical and pa.types.is_temporal(cells.type):
        cells = dates_as_text(cells)
    if is_categorical and is_scalar(cells.type):
        return _one_hot(cells, place, features, missing_words)
    if not is_number(cells.type):
        held = "categories" if is_categorical else "numbers"
        raise DataError(f"{place.origin}: the column {place.column!r} held {held} in the run, and holds text here.")
    numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    place.refuse_any(np.abs(numbers) > np.finfo(np.float32).max, "the number is infinite or too large")
    return np.where(is_missing, fills[0], numbers)[:, None]


def _one_hot(cells: pa.Array, place: Place, features: list[Feature], missing_words: Sequence[str]) -> np.ndarray:
    """A value that is none of the categories has no feature, as in the run's own held-out rows."""
    positions = {feature.category: position for position, feature in enumerate(features)}
    known = KnownCategories([feature.category for feature in features if feature.category])
    distinct = cells.unique()
    codes = pc.index_in(cells, distinct, skip_nulls=False).to_numpy()
    encodings = np.zeros((len(distinct), len(features)))
    unknown = []
    for code, value in enumerate(distinct.to_pylist()):
        # A frame's own categories come as they are, and may have a word such as NA.
        is_spelled_out = isinstance(value, str) and value.strip() in missing_words and value not in positions
        if value is None or value != value or not str(value).strip() or is_spelled_out:
            encodings[code] = [feature.fill for feature in features]
            continue
        categories = known.matching(value)
        if len(categories) > 1:
            options = " or ".join(map(repr, categories))
            raise place.error(int(np.argmax(codes == code)), f"{value!r} may be {options}. Write it as one of those")
        if categories:
            encodings[code, positions[categories[0]]] = 1
        else:
            unknown.append(repr(value))
    if unknown:
        name = features[0].column
        notify(f"The column {name!r} has categories that training lacked, encoded as zeros: {some(unknown)}.")
    return encodings[codes]


def part_of(raw: Any) -> Part:
    """Return a frame, an Arrow table, a mapping of columns or a list of rows as a table to read."""
    if isinstance(raw, list):
        raw = {key: [row.get(key) for row in raw] for key in dict.fromkeys(key for row in raw for key in row)}
    if isinstance(raw, Mapping) or hasattr(raw, "iloc"):
        keys = list(raw)
        # pandas numbers the columns of a file without a header from 0.
        has_no_header = keys == list(range(len(keys)))
        names = [f"column{key + 1}" if has_no_header else str(key) for key in keys]
        raw = pa.table([column_of_values(cells, name) for name, cells in raw.items()], names)
    batches = pa.table(raw).combine_chunks().to_batches()
    if not batches:
        raise DataError("the table has no rows.")
    return Part("the table", lambda _: iter(batches), str)


def column_of_values(cells: Any, name: object) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowException:
        return column_of_cells(list(cells), f"the column {name!r}")
