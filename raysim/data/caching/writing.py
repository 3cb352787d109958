"""Streaming a source into a folder of the cache."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.caching.decoded import NO_CLIENT
from raysim.data.caching.recipe import Recipe
from raysim.data.encoding import categories
from raysim.data.encoding.columns import class_names, find_column, is_number, require_column
from raysim.data.encoding.decode import ColumnDecoder, Storage
from raysim.data.encoding.labels import LabelDecoder, Labels
from raysim.data.encoding.raw_table import RawTable
from raysim.data.encoding.text import targets_in
from raysim.data.encoding.words import WordDecoder
from raysim.storage.tables import WHERE, Part, Place, Source, folded

# Several inputs share a row of float32, which holds whole numbers exactly up to here.
_LARGEST_PACKED_ID = 1 << 24


def write_decoded(folder: Path, source: Source, recipe: Recipe, storage: Storage) -> dict[str, Any]:
    """Returns the fields of a `Decoded`."""
    columns = recipe.columns
    with (folder / "inputs.bin").open("wb") as file:
        stream = _Stream(file, recipe, source, storage)
        splits = {split: stream.add_split(parts, split) for split, parts in source.splits.items()}
        file.flush()
        os.fsync(file.fileno())
    labels = stream.labels.finish() if columns.labels else Labels(np.concatenate(stream.lengths))
    np.save(folder / "labels.npy", labels.values)
    stream.content.update(labels.values.tobytes())
    if columns.client:
        codes, distinct = categories.number(stream.clients, columns.client)
        clients = np.full(len(labels.values), NO_CLIENT)
        clients[np.concatenate(stream.has_client)] = codes
        np.save(folder / "clients.npy", clients)
        pq.write_table(pa.table({"client": distinct}), folder / "clients.parquet")
        stream.content.update(clients.tobytes())
    stream.content.update(json.dumps([splits, stream.shape]).encode())
    if table := stream.table and stream.table.summary(len(source.parts)):
        stream.content.update(json.dumps([column["categories"] for column in table]).encode())
    if stream.words:
        stream.words.finish()
        (folder / "words.json").write_text(words := json.dumps(list(stream.words.ids)))
        stream.content.update(words.encode())
    if recipe.tokenizer:
        recipe.tokenizer.finish()
    parts = [
        {
            "kind": form.kind,
            "shape": decoder.shape,
            "pixel_max": source.pixel_max if decoder.has_pixels else None,
            "top": top,
        }
        for form, decoder, top in zip(recipe.forms, stream.arrays, stream.largest_ids, strict=True)
    ]
    return {
        "fingerprint": stream.content.hexdigest(),
        "stored_shape": stream.shape,
        "dtype": stream.dtype,
        "pixel_max": source.pixel_max if stream.dtype == "uint8" else None,
        "splits": splits,
        "classes": labels.classes,
        "tags": labels.tags,
        "has_clients": bool(columns.client),
        "parts": parts,
        "is_resized": stream.arrays[0].storage.resized,
        "framing": recipe.framing and asdict(recipe.framing),
        **(recipe.tokenizer.facts() if recipe.tokenizer else {}),
        "table": table,
        "text": stream.words and {"unit": stream.words.unit, "longest": stream.words.longest},
    }


class _Stream:
    """Sends inputs to the file as they are decoded, and gathers the small columns."""

    def __init__(self, file: BinaryIO, recipe: Recipe, source: Source, storage: Storage) -> None:
        data, columns, first = recipe.data, recipe.columns, source.parts[0]
        self.table = RawTable(columns.inputs, data.categorical, data.reading) if columns.kind == "table" else None
        self.words = WordDecoder(recipe.text_unit, recipe.max_tokens, storage) if recipe.text_unit else None
        if len(recipe.forms) > 1:  # a packed row cannot be resized later
            storage = replace(storage, resized=bool(data.size))
        self.arrays = [ColumnDecoder(storage, form, data.size, data.shape, recipe.framing) for form in recipe.forms]
        self.largest_ids = [0] * len(recipe.forms)
        self.labels = LabelDecoder(columns.labels, recipe.task, class_names(first.schema).get(columns.label or ""))
        self.lengths: list[np.ndarray] = []
        self.clients: list[pa.Array] = []
        self.has_client: list[np.ndarray] = []
        self.content = hashlib.sha256()
        self.shape: tuple[int, ...] = ()
        self.dtype = ""
        self._file, self._recipe, self._columns = file, recipe, columns
        self._known = set(map(folded, first.schema.names))
        self._count = 0

    def add_split(self, parts: list[Part], split: str) -> tuple[int, int]:
        start = self._count
        for part in parts:
            spellings, row = self._spellings(part, split), 0
            for batch in part.batches(list(spellings.values())):
                if batch.num_rows:
                    self._add(Cells(batch, spellings, part.origin, row))
                row += batch.num_rows
            self._count += row
        if self._count == start:
            raise DataError(f"{parts[0].origin} has no rows.")
        return start, self._count

    def _spellings(self, part: Part, split: str) -> dict[str, str]:
        columns = self._columns
        if extra := [repr(name) for name in part.schema.names if folded(name) not in self._known]:
            notify(f"{Path(part.origin).name} has columns that the first file lacks, left out: {some(extra)}.")
        keys = dict.fromkeys(columns.inputs, "input") | dict.fromkeys(columns.labels, "label")
        is_left_out = columns.client and split != "train" and not find_column(part, columns.client)
        wanted = [name for name in columns.names if not (is_left_out and name == columns.client)]
        return {name: require_column(part, keys.get(name, "client"), name) for name in wanted}

    def _add(self, cells: "Cells") -> None:
        columns = self._columns
        for values in self._inputs(cells):
            self.shape, self.dtype = values.shape[1:], values.dtype.name
            self._file.write(raw := values.tobytes())
            self.content.update(raw)
        if columns.labels:
            self.labels.add(*(cells.stacked(columns.labels) if len(columns.labels) > 1 else cells[columns.labels[0]]))
        else:
            self.lengths.append(targets_in(values))
        has_client = columns.client in cells.spellings
        self.has_client.append(np.full(cells.rows, has_client))
        if columns.client and has_client:
            self.clients.append(categories.as_categories(*cells[columns.client]))

    def _inputs(self, cells: "Cells") -> Iterator[np.ndarray]:
        names = self._columns.inputs
        if self.table:
            yield self.table.decode(cells.__getitem__, cells.rows)
        elif tokenizer := self._recipe.tokenizer:
            yield tokenizer.rows([cells[name] for name in names])
        elif self.words:
            yield self.words.decode(*cells[names[0]])
        elif len(self.arrays) == 1:
            yield from self._arrays(0, *(cells.stacked(names) if self._columns.kind == "stacked" else cells[names[0]]))
        else:
            parts = [np.concatenate(list(self._arrays(at, *cells[name]))) for at, name in enumerate(names)]
            if max(self.largest_ids) > _LARGEST_PACKED_ID:
                raise DataError(
                    f"{cells.origin}: among several inputs, the limit for a token id is {_LARGEST_PACKED_ID:,}."
                )
            yield np.concatenate([part.reshape(cells.rows, -1).astype(np.float32) for part in parts], axis=1)

    def _arrays(self, at: int, cells: pa.Array, place: Place) -> Iterator[np.ndarray]:
        for values in self.arrays[at].decode(cells, place):
            if values.dtype == np.int32:
                self.largest_ids[at] = max(self.largest_ids[at], int(values.max()))
            yield values


class Cells:
    """One batch, by the names that the first file gave its columns."""

    def __init__(self, batch: pa.RecordBatch, spellings: dict[str, str], origin: str, first_row: int) -> None:
        self.spellings, self.origin, self.rows, self._first_row = spellings, origin, batch.num_rows, first_row
        self._columns = dict(zip(batch.schema.names, batch.columns, strict=True))

    def __getitem__(self, name: str) -> tuple[pa.Array, Place]:
        place = Place(self.origin, own := self.spellings[name], self._first_row, self._columns.get(WHERE))
        if own not in self._columns:
            raise place.error(0, "the value is missing")
        return self._columns[own], place

    def stacked(self, names: Sequence[str]) -> tuple[pa.Array, Place]:
        """A column for each value, as one column of arrays."""
        values = np.empty((len(names), self.rows))
        for row, (cells, place) in zip(values, map(self.__getitem__, names), strict=True):
            place.refuse_missing(cells)
            if not is_number(cells.type):
                raise place.error(0, "it holds text, where a number is needed. Leave the column out with data.exclude")
            row[:] = cells.cast(pa.float64(), safe=False).to_numpy()
        # Pixels from 0 to 255 were integers before a table's numbers all became floats.
        is_whole = values.max() > 1 and np.abs(values).max() < 2**53 and (values % 1 == 0).all()
        flat = pa.array(values.T.ravel().astype(np.int64 if is_whole else np.float64))
        return pa.FixedSizeListArray.from_arrays(flat, len(names)), replace(place, column=f"{names[0]} … {names[-1]}")
