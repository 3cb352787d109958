"""The decoded data set on disk. It is written once, and then mapped into memory."""

import hashlib
import json
import logging
import os
import shutil
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from raysim.data import categories
from raysim.data.columns import Columns, class_names, is_image, is_number, is_vector
from raysim.data.decode import ColourFoundError, ColumnDecoder, Place
from raysim.data.tables import Source
from raysim.errors import DataError
from raysim.files import cache_folder, write_atomically

log = logging.getLogger("raysim")

CACHE_VERSION = 1
NO_CLIENT = -1


@dataclass(frozen=True)
class Decoded:
    """All splits of a source, one after another."""

    folder: Path
    fingerprint: str
    """A hash of the decoded content, the same wherever the files are."""
    input_shape: tuple[int, ...]
    pixel_max: int | None
    """None for vectors."""
    splits: dict[str, tuple[int, int]]
    classes: list[str] | None
    """None where the labels are values to regress on."""
    has_clients: bool

    def rows(self, split: str) -> np.ndarray:
        return np.arange(*self.splits[split])

    @cached_property
    def inputs(self) -> np.ndarray:
        count = max(stop for _, stop in self.splits.values())
        dtype = np.uint8 if self.pixel_max else np.float32
        return np.asarray(np.memmap(self.folder / "inputs.bin", dtype, "r", shape=(count, *self.input_shape)))

    @cached_property
    def labels(self) -> np.ndarray:
        return np.asarray(np.load(self.folder / "labels.npy", mmap_mode="r"))

    @cached_property
    def clients(self) -> np.ndarray | None:
        return np.asarray(np.load(self.folder / "clients.npy", mmap_mode="r")) if self.has_clients else None

    def client_names(self, codes: np.ndarray) -> list[str | int]:
        return list(pq.read_table(self.folder / "clients.parquet").column(0).take(codes).to_pylist())

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)  # without the mapped arrays, which would be copied


def decoded(source: Source, columns: Columns, regression: bool) -> Decoded:
    digests = {split: [part.digest() for part in parts] for split, parts in source.splits.items()}
    key = json.dumps([CACHE_VERSION, digests, asdict(columns), regression])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    if found := _open(folder):
        return found
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return _open(folder) or _build(folder, source, columns, regression)
    except OSError as error:
        raise DataError(
            f"cannot write the data cache {folder.parent}: {error.strerror}. Set RAYSIM_CACHE to another folder."
        ) from None


def _open(folder: Path) -> Decoded | None:
    """None if the entry is absent, unfinished or cut short."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        if any((folder / name).stat().st_size != size for name, size in meta.pop("sizes").items()):
            return None
    except (OSError, ValueError):
        return None
    return Decoded(folder, **meta | {"input_shape": tuple(meta["input_shape"])})


def _build(folder: Path, source: Source, columns: Columns, regression: bool) -> Decoded:
    log.info("Decoding %s; later runs read it from the cache.", source.parts[0].origin)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        try:
            meta = _write(folder, source, columns, regression, colour=False)
        except ColourFoundError:
            meta = _write(folder, source, columns, regression, colour=True)
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        write_atomically(folder / "meta.json", json.dumps(meta | {"sizes": sizes}))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Decoded(folder, **meta)


def _write(folder: Path, source: Source, columns: Columns, regression: bool, colour: bool) -> dict[str, Any]:
    first = source.parts[0]
    names = None if regression else class_names(first.schema, columns.label)
    with (folder / "inputs.bin").open("wb") as file:
        stream = _Stream(file, columns, regression, names, colour)
        splits = {split: stream.add_split(source, split) for split in source.splits}
        file.flush()
        os.fsync(file.fileno())

    classes = None
    if regression:
        labels = np.concatenate(stream.labels)
    else:
        labels, classes = categories.number_classes(stream.labels, columns.label, names)
    np.save(folder / "labels.npy", labels)
    stream.content.update(labels.tobytes())
    if columns.client:
        codes, distinct = categories.number(stream.clients, columns.client)
        clients = np.full(len(labels), NO_CLIENT)
        clients[np.concatenate(stream.has_client)] = codes
        np.save(folder / "clients.npy", clients)
        pq.write_table(pa.table({"client": distinct}), folder / "clients.parquet")
        stream.content.update(clients.tobytes())
    stream.content.update(json.dumps([splits, stream.inputs.shape]).encode())
    return {
        "fingerprint": stream.content.hexdigest(),
        "input_shape": stream.inputs.shape,
        "pixel_max": source.pixel_max if is_image(first.schema.field(columns.input).type) else None,
        "splits": splits,
        "classes": classes,
        "has_clients": bool(columns.client),
    }


class _Stream:
    """Sends inputs to the file as they are decoded, and gathers the small columns."""

    def __init__(
        self, file: BinaryIO, columns: Columns, regression: bool, names: list[str] | None, colour: bool
    ) -> None:
        self.inputs = ColumnDecoder(colour)
        self.labels: list[Any] = []
        self.clients: list[pa.Array] = []
        self.has_client: list[np.ndarray] = []
        self.content = hashlib.sha256()
        self._file, self._columns, self._names = file, columns, names
        self._targets = ColumnDecoder() if regression else None
        self._count = 0

    def add_split(self, source: Source, split: str) -> tuple[int, int]:
        start = self._count
        for part in source.splits[split]:
            wanted = [name for name in dict.fromkeys(asdict(self._columns).values()) if name in part.schema.names]
            row = 0
            for batch in part.batches(wanted):
                if batch.num_rows:
                    self._add(batch, part.origin, row)
                row += batch.num_rows
            self._count += row
        if self._count == start:
            raise DataError(f"{source.splits[split][0].origin} has no rows.")
        return start, self._count

    def _add(self, batch: pa.RecordBatch, origin: str, row: int) -> None:
        columns = self._columns
        inputs = self.inputs.decode(batch[columns.input], Place(origin, columns.input, row)).tobytes()
        self._file.write(inputs)
        self.content.update(inputs)
        self.labels.append(self._labels(batch[columns.label], Place(origin, columns.label, row)))
        has_client = columns.client in batch.schema.names
        self.has_client.append(np.full(batch.num_rows, has_client))
        if columns.client and has_client:
            place = Place(origin, columns.client, row)
            self.clients.append(categories.as_categories(batch[columns.client], place))

    def _labels(self, cells: pa.Array, place: Place) -> Any:
        if self._targets:
            if not (is_number(cells.type) or is_vector(cells.type)):
                raise place.error(0, "regression needs numbers as labels")
            return self._targets.decode(cells, place)
        cells = categories.as_categories(cells, place)
        if self._names and pa.types.is_integer(cells.type):
            values, count = cells.to_numpy(), len(self._names)
            place.refuse_any((values < 0) | (values >= count), f"the label is none of the file's {count} classes")
        return cells
