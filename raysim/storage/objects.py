"""Data given from Python. It is written to the cache as Arrow files, which the config then names.

So a resume, a search's trials and a submitted job all find it as they would any other folder.
"""

import filecmp
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.core.errors import DataError
from raysim.core.files import cache_folder
from raysim.core.notices import notify, some
from raysim.storage.arrays import column_of, column_of_cells, has_objects
from raysim.storage.split_names import split_in
from raysim.storage.tables import BATCH_ROWS

_EXPECTED = "an Arrow table, a pandas frame, a Hugging Face data set or a torch Dataset"
_POSITIONS = ("input", "label", "client")
_ITEMS_AT_ONCE = 256


def spooled(source: Any) -> Path:
    """`source` is one table, or a mapping from splits to tables."""
    tables = _by_file_name(source) if isinstance(source, Mapping) else {"train": source}
    root, total = cache_folder() / "tables", hashlib.sha256()
    root.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=root))
    try:
        for split, table in sorted(tables.items()):
            _write(staging / f"{split}.arrow", _tables(table), f"data.source ({split})")
            with (staging / f"{split}.arrow").open("rb") as file:
                total.update(str(split).encode() + hashlib.file_digest(file, "sha256").digest())
        folder = root / total.hexdigest()[:32]
        folder.mkdir(exist_ok=True)
        for written in staging.iterdir():
            kept = folder / written.name
            if not (kept.exists() and filecmp.cmp(written, kept, shallow=False)):
                written.replace(kept)
    finally:
        shutil.rmtree(staging)
    return folder


def _by_file_name(source: Mapping[Any, Any]) -> dict[str, Any]:
    """Several tables of a held-out split, as MNLI's matched and mismatched ones, become its shards."""
    keys = [key for key in source if key != "unsupervised"]
    by_split: dict[str | None, list[Any]] = {}
    for key in keys:
        by_split.setdefault(split_in(str(key))[0], []).append(key)
    if None in by_split or "train" not in by_split:
        raise DataError(f"data.source: a mapping has the keys train, test and validation (got {some(keys, 10)}).")
    if len(by_split["train"]) > 1:
        raise DataError(f"data.source: the keys {some(by_split['train'], 10)} name one split. Join their tables.")
    if len(keys) < len(source):
        notify("Not read from data.source: the split unsupervised.")
    tables = {}
    for split, own_keys in by_split.items():
        for number, key in enumerate(own_keys):
            shard = f"-{number:05}-of-{len(own_keys):05}" if len(own_keys) > 1 else ""
            tables[f"{split}{shard}"] = source[key]
    return tables


def _write(path: Path, tables: Iterator[pa.Table], origin: str) -> None:
    try:
        if (first := next(tables, None)) is None:
            raise DataError(f"{origin} has no rows.")
        with pa.ipc.new_stream(str(path), first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema), BATCH_ROWS)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"{origin} cannot be made a table: {error}") from None


def _tables(source: Any) -> Iterator[pa.Table]:
    library = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if isinstance(source, pa.Table | pa.RecordBatch):
        yield pa.table(source)
    elif "pandas" in library and hasattr(source, "columns"):
        yield _table_of_frame(source.rename(columns=str))
    elif "datasets" in library:
        from datasets.table import embed_table_storage  # an image may be only a path until then

        yield from map(embed_table_storage, source.with_format("arrow").iter(BATCH_ROWS))
    elif "torch" in library and hasattr(source, "__add__") and not hasattr(source, "shape"):
        items = iter(source) if hasattr(source, "__iter__") else map(source.__getitem__, range(len(source)))
        while rows := list(map(_named, islice(items, _ITEMS_AT_ONCE))):
            names = dict.fromkeys(name for row in rows for name in row)
            yield pa.table({name: _column([row.get(name) for row in rows], name) for name in names})
    else:
        raise DataError(f"data.source: should be a name, a path, {_EXPECTED} (got {source!r:.80}).")


def _table_of_frame(frame: Any) -> pa.Table:
    """A column of objects, such as chats, keeps them as they are."""
    nested = {
        place: column_of_cells(cells.where(cells.notna(), None).tolist(), f"data.source, column {name!r}")
        for place, (name, cells) in enumerate(frame.items())
        if cells.dtype == object and any(map(has_objects, cells))
    }
    plain = frame.assign(**{frame.columns[place]: None for place in nested}) if nested else frame
    table = pa.Table.from_pandas(plain, preserve_index=False).replace_schema_metadata()
    for place, cells in nested.items():
        table = table.set_column(place, frame.columns[place], cells)
    return table


def _named(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise DataError("data.source: a Dataset's items should be (input, label), (input, label, client) or dicts.")
    return dict(zip(_POSITIONS, item, strict=False))


def _column(cells: list[Any], name: str) -> pa.Array:
    origin = f"data.source, column {name!r}"
    if any(cell is None for cell in cells):
        return column_of_cells([cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells], origin)
    if hasattr(cells[0], "save"):  # Pillow's images, which may differ in size
        return pa.array(map(_encoded, cells), pa.large_binary())
    if not hasattr(cells[0], "shape"):
        return column_of_cells(cells, origin)
    arrays = [cell.numpy(force=True) if hasattr(cell, "detach") else np.asarray(cell) for cell in cells]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(f"{origin}: the items differ in shape: {sorted(shapes)[:2]}.")
    return column_of(np.stack(arrays), origin)


def _encoded(image: Any) -> bytes:
    content = BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()
