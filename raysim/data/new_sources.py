"""A source that a trained model is to be used on. It needs no labels, and nothing is inferred from it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from raysim.config.data_schema import DataConfig, as_place
from raysim.core.errors import DataError
from raysim.core.files import UNICODE
from raysim.core.notices import notify, silenced
from raysim.data.caching.writing import Cells
from raysim.data.description import Description
from raysim.data.encoding.cells import GAPS, Roles, typed
from raysim.data.encoding.column_types import is_array, is_image, is_text
from raysim.data.encoding.decode import ColumnDecoder, Form, Storage, as_arrays
from raysim.data.new_rows import as_stored, stored_pieces, tokenizer_of
from raysim.data.new_tables import input_column, part_of, table_rows, typed_like_the_run
from raysim.data.readers import image_folders
from raysim.data.readers.sources import FORMAT_KEYS, Inferred, open_source
from raysim.storage import formats
from raysim.storage.tables import WHERE, Part, Place, Source, folded

# A number without a unit or a leading zero. With more than 15 digits, a whole one is a code that a float would damage.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)*([eE][-+]?\d{1,2})?")


def opened(given: Any, data: Description, settings: DataConfig, inferred: Inferred) -> Source | None:
    """None for a bare batch of arrays, images or texts."""
    is_rows = isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)
    if is_rows or hasattr(given, "iloc") or (isinstance(given, Mapping) and "train" not in given):
        return Source({"train": [part_of(given)]})
    if isinstance(given, list | tuple | np.ndarray | Tensor):
        return None
    place = as_place(given)
    if os.path.isdir(place) and any(formats.images_in(Path(place))):  # noqa: PTH112 (it never raises)
        return Source({"train": [image_folders.read_unlabelled(Path(place))]}, format="images")
    if os.path.isfile(place) and place.lower().endswith(formats.IMAGE_SUFFIXES):  # noqa: PTH113
        return Source({"train": [image_folders.read_unlabelled(Path(place))]}, format="images")
    names = [feature.column for feature in data.features or ()] or data.columns or [""]
    # A single row would leave that open.
    header = not all(name.startswith("column") and name[6:].isdigit() for name in names)
    changes = {"source": place, "client": None, "header": header if settings.header is None else settings.header}
    settings = settings.model_copy(update=changes)
    settings = _without_absent_sheet(settings)
    settings = _with_the_runs_dialect(settings, names, inferred.get("dialects", []))
    return open_source(settings, unsuited=FORMAT_KEYS)


def _without_absent_sheet(settings: DataConfig) -> DataConfig:
    """New rows may be on the only sheet of another workbook, whatever its name."""
    if not settings.sheet:
        return settings
    with silenced(), suppress(DataError):
        if all(part.schema for part in open_source(settings, unsuited=FORMAT_KEYS).parts):
            return settings
    return settings.model_copy(update={"sheet": None})


def _with_the_runs_dialect(settings: DataConfig, names: list[str], dialects: list[Inferred]) -> DataConfig:
    """Prefer the run's encoding and delimiter to a guess, which a few new rows give little to go on."""
    code_pages = {dialect["encoding"] for dialect in dialects if "encoding" in dialect} - set(UNICODE)
    delimiters = {dialect["delimiter"] for dialect in dialects if "delimiter" in dialect}
    if len(code_pages) == 1 and not settings.encoding:
        with silenced(), suppress(DataError):
            parts = open_source(settings, unsuited=FORMAT_KEYS).parts
            if all(part.dialect().get("encoding") not in (None, *UNICODE) for part in parts):
                settings = settings.model_copy(update={"encoding": code_pages.pop()})
    if len(delimiters) == 1 and not settings.delimiter:
        as_before = settings.model_copy(update={"delimiter": delimiters.pop()})
        with silenced(), suppress(DataError):
            header = open_source(as_before, unsuited=FORMAT_KEYS).header
            if all(header.spellings_of(name) for name in names):
                return as_before
    return settings


def stored_batches(source: Source, data: Description, settings: DataConfig, inferred: Inferred) -> Iterator[Tensor]:
    """The rows in order, as the cache held the run's own."""
    if data.features:
        yield from map(torch.from_numpy, table_rows(source, data.features, settings, inferred))
        return
    names = data.columns or [""]
    tokenizer = tokenizer_of(data, settings) if data.tokenizer else None
    if tokenizer or data.words is not None:
        texts = Roles(frozenset(), texts=frozenset(map(folded, names)))
        source = typed(source, texts, settings) if source.format == "csv" else source
    elif len(names) > 1 and not data.parts:
        source = typed_like_the_run(source, names, settings, inferred)
    for part in source.parts:
        spellings, row = {name: _spelled(part, name, len(names) == 1, data) for name in names}, 0
        for batch in filter(len, part.batches(list(spellings.values()))):
            cells, row = Cells(batch, spellings, part.origin, row), row + len(batch)
            if tokenizer:
                yield torch.from_numpy(tokenizer.rows([cells[name] for name in names]))
            elif data.parts:
                pieces = (
                    torch.cat(list(_stored(*cells[name], own, settings, inferred)))
                    for name, own in zip(names, data.parts, strict=True)
                )
                yield torch.cat([piece.flatten(1).double() for piece in pieces], dim=1)
            else:
                yield from _stored(
                    *(cells.stacked(names) if len(names) > 1 else cells[names[0]]), data, settings, inferred
                )
    if tokenizer:
        tokenizer.finish()


def copied_columns(source: Source, names: list[str]) -> dict[str, list[Any]]:
    """What tells the rows apart: these columns, each row's split if there are several, and an image's file."""
    columns: dict[str, list[Any]] = {}
    for split, parts in source.splits.items():
        for part in parts if names or len(source.splits) > 1 or "images" in source.format else ():
            for name in (name for name in names if not part.spellings_of(name)):
                raise DataError(f"keep: {part.origin} has no column {name!r}.")
            spellings = {name: part.spellings_of(name)[0] for name in names}
            for batch in part.batches(list(spellings.values()) or part.schema.names[:1]):
                own = {"split": [split] * len(batch)} if len(source.splits) > 1 else {}
                own |= {"file": batch[WHERE].to_pylist()} if "images" in source.format else {}
                for name, cells in (own | {name: batch[at].to_pylist() for name, at in spellings.items()}).items():
                    columns.setdefault(name, []).extend(cells)
    if source.format == "csv":
        columns |= {name: _as_numbers(source, name) or columns[name] for name in names if name in columns}
    return columns


def _as_numbers(source: Source, name: str) -> list[Any] | None:
    """Return a column of text as numbers, or None if that could change it. Codes such as 007 or +4930 stay text."""
    texts = (cell.strip() for cell in _cells_of(source, name))
    if not all(_PLAIN_NUMBER.fullmatch(text) for text in texts if text and text not in GAPS):
        return None
    try:
        with silenced():
            cells = _cells_of(typed(source, Roles(frozenset([folded(name)])), DataConfig()), name)
    except DataError:
        return None
    if not all(cell is None or isinstance(cell, float) for cell in cells):
        return None
    is_whole = all(cell is not None and cell.is_integer() for cell in cells)
    return [int(cell) for cell in cells] if is_whole else cells


def _cells_of(source: Source, name: str) -> list[Any]:
    cells = []
    for part in source.parts:
        spelling = part.spellings_of(name)[0]
        for batch in part.batches([spelling]):
            cells += batch[spelling].to_pylist()
    return cells


def _spelled(part: Part, name: str, is_only: bool, data: Description) -> str:
    """Each format has its own name for a column of images or arrays."""
    if is_only and not part.spellings_of(name) and data.kind != "text":
        arrays = [own for own, kind in part.types.items() if is_image(kind) or is_array(kind)]
        if len(arrays) == 1:
            notify(f"{part.origin} has no column {name!r}, so the model reads {arrays[0]!r}.")
            return arrays[0]
    return input_column(part, name)


def _stored(
    cells: pa.Array, place: Place, data: Description, settings: DataConfig, inferred: Inferred
) -> Iterator[Tensor]:
    place.refuse_missing(cells)
    if data.words is not None:
        if not is_text(cells.type):
            raise place.error(0, f"it holds {cells.type}, and the model reads text")
        yield from stored_pieces(cells.to_pylist(), data, settings, inferred)
    elif is_image(cells.type) and data.is_image:
        for row in range(len(cells)):  # they may differ in size
            yield as_stored(_pixels(cells[row : row + 1], place, row, data, settings), data, settings, inferred)
    else:
        yield as_stored(as_arrays(cells, place), data, settings, inferred)


def _pixels(cell: pa.Array, place: Place, row: int, data: Description, settings: DataConfig) -> np.ndarray:
    channels, *size = data.input_shape
    storage, resize = (Storage(), None) if data.framing else (Storage(resized=data.is_resized), settings.size)
    decoder = ColumnDecoder(storage, Form("image"), resize)
    where = None if place.where is None else place.where[row : row + 1]
    pixels = next(decoder.decode(cell, Place(place.origin, place.column, place.first_row + row, where)))
    if list(pixels.shape[2:]) != size and not (settings.size or data.framing):
        notify(f"Images of another size are resized to the run's, {size[1]}×{size[0]}.")
    if pixels.shape[1] > channels:
        notify("Colour images are made grey, as the run's were.")
        return np.asarray(Image.fromarray(pixels[0].transpose(1, 2, 0)).convert("L"))[None, None]
    return pixels
