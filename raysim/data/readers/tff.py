"""TensorFlow Federated's HDF5 and SQLite files."""

import json
import logging
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError, suggest
from raysim.core.files import cache_folder, made_once
from raysim.core.randomness import generator
from raysim.data.readers.streams import check_expansion, digest_of, open_bytes
from raysim.data.readers.tf_example import parse_example
from raysim.storage.arrays import as_text, column_of, column_of_cells, rows_at_once
from raysim.storage.formats import COMPRESSED
from raysim.storage.split_names import split_in
from raysim.storage.tables import BATCH_ROWS, WHERE, Part

log = logging.getLogger("raysim")

CLIENT = "client"


def read_hdf5(path: Path, split: str, data: DataConfig) -> Part:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        import h5py

        try:
            with h5py.File(path, "r") as file:
                examples = _child(file, "examples", h5py.Group, path)
                for client in _chosen(sorted(examples), split, data):
                    yield from _client_batches(_child(examples, client, h5py.Group, path), client, columns, path)
        except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
            raise DataError(f"{path} is cut off, or is not HDF5: {error}") from None

    digest = digest_of([path], data.users and (split, data.users, data.seed))
    return Part(str(path), batches, digest, [path])


def _child(group: Any, name: str, kind: type, path: Path) -> Any:
    """Links and external storage would read other files."""
    import h5py

    child = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(child, kind) or getattr(child, "external", None) or getattr(child, "is_virtual", False):
        raise DataError(f"{path} should hold arrays at examples/CLIENT/FEATURE, but {name!r} is missing or is not so.")
    return child


def _client_batches(group: Any, client: str, columns: Sequence[str], path: Path) -> Iterator[pa.RecordBatch]:
    import h5py

    origin = f"{path}, client {client!r}"
    arrays = {name: _child(group, name, h5py.Dataset, path) for name in group if name in columns or not columns}
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise DataError(f"{origin}: its arrays differ in length.")
    check_expansion(origin, path.stat().st_size, sum(array.nbytes for array in arrays.values()))
    step = min((rows_at_once(a.shape[1:], a.dtype.itemsize, origin) for a in arrays.values()), default=1)
    for start in range(0, count := max(lengths, default=0), step):
        rows = range(start, min(start + step, count))
        batch = {name: column_of(array[start : rows.stop], f"{origin}, {name}") for name, array in arrays.items()}
        where = [f"client {client!r}, row {row} (from 0)" for row in rows]
        yield pa.record_batch(batch | {CLIENT: [as_text(client)] * len(rows), WHERE: where})


def read_sqlite(path: Path, data: DataConfig) -> list[tuple[str, Part]]:
    database = _unpacked(path)
    with _connected(database, path) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not tables >= {"examples", "client_metadata"}:
            raise DataError(f"{path} lacks TensorFlow Federated's tables, examples and client_metadata.")
        names = [str(name) for (name,) in connection.execute("SELECT DISTINCT split_name FROM client_metadata")]
    variants: dict[str, dict[str, str]] = {}
    for name in names:
        if (found := split_in(name))[0]:
            variants.setdefault(found[1], {})[found[0]] = name
    if data.variant is None and len(variants) > 1:
        raise DataError(f"data.variant: {path} can be read as {' or '.join(sorted(variants))}. Choose one.")
    if not (splits := variants.get(next(iter(variants), "") if data.variant is None else data.variant)):
        raise DataError(f"data.variant: {path} has no such training split. {suggest(data.variant or '', variants)}")
    return [(split, _sqlite_part(database, path, name, split, data)) for split, name in splits.items()]


def _sqlite_part(database: Path, path: Path, name: str, split: str, data: DataConfig) -> Part:
    origin = f"{path} ({name})"

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with _connected(database, path) as connection:
            listed = "SELECT CAST(client_id AS TEXT), num_examples FROM client_metadata WHERE split_name = ?"
            counts = {str(client): count for client, count in connection.execute(listed, [name])}
            chosen = _chosen(sorted(counts), split, data)
            query = "SELECT rowid, client_id, serialized_example_proto FROM examples WHERE split_name = ?"
            if data.users:
                query += " AND client_id IN (SELECT value FROM json_each(?))"
            cursor = connection.execute(f"{query} ORDER BY rowid", [name, *[json.dumps(chosen)] * bool(data.users)])
            total = 0
            while records := cursor.fetchmany(BATCH_ROWS):
                rows = [parse_example(content, f"{origin}, row {number}") for number, _, content in records]
                features = columns or sorted({key for row in rows for key in row})
                batch = {
                    key: column_of_cells([row.get(key) for row in rows], f"{origin}, feature {key!r}")
                    for key in features
                }
                total += len(rows)
                yield pa.record_batch(batch | {CLIENT: [str(r[1]) for r in records], WHERE: [r[0] for r in records]})
            declared = [counts[client] for client in chosen]
            if all(isinstance(count, int) for count in declared) and sum(declared) != total:
                raise DataError(f"{origin} has {total:,} examples, but its client_metadata lists {sum(declared):,}.")

    digest = digest_of([path], name, data.users and (data.users, data.seed))
    return Part(origin, batches, digest, [path])


@contextmanager
def _connected(database: Path, origin: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeError) as error:
        raise DataError(f"{origin} is cut off, or is not SQLite: {error}.") from None


def _unpacked(path: Path) -> Path:
    if path.suffix not in COMPRESSED:
        return path

    def unpack(target: Path) -> None:
        log.info("Unpacking %s into the cache.", path)
        with open_bytes(path) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)

    return made_once(cache_folder() / f"{digest_of([path])()[:32]}.sqlite", unpack)


def _chosen(clients: list[str], split: str, data: DataConfig) -> list[str]:
    """The seeded subset that `data.users` asks for."""
    if not data.users or (count := data.users[split != "train"]) >= len(clients):
        return clients
    return [clients[place] for place in sorted(generator(data.seed, "users", split).choice(len(clients), count, False))]
