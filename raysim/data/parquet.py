"""Parquet files, and folders of them named by split."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import pyarrow as pa
import pyarrow.parquet as pq

from raysim.data.tables import Part, Source
from raysim.errors import DataError

BATCH_ROWS = 1024
_SPLIT_NAME = re.compile(r"(train|validation|test)(?:-.*|_\d+.*)?")


def split_of(path: PurePath) -> str | None:
    """The split of `train.parquet`, `train-00000-of-00002.parquet` or `train/0000.parquet`."""
    if path.suffix.lower() != ".parquet" or path.name.startswith("."):
        return None
    match = _SPLIT_NAME.fullmatch(path.stem.lower()) or _SPLIT_NAME.fullmatch(path.parent.name.lower())
    return match[1] if match else None


def read_folder(folder: Path) -> Source:
    files = [*folder.glob("*"), *(f for f in folder.glob("*/*") if _SPLIT_NAME.fullmatch(f.parent.name))]
    return read_splits(folder, [file.relative_to(folder) for file in files])


def read_splits(folder: Path, names: Iterable[PurePath]) -> Source:
    splits: dict[str, list[Part]] = {"train": [], "validation": [], "test": []}
    for name in sorted(names):
        if split := split_of(name):
            splits[split].append(read_file(folder / name))
    if not splits["train"]:
        raise DataError(f"data.source: {folder} holds no train.parquet.")
    return Source({split: parts for split, parts in splits.items() if parts})


def read_file(path: Path) -> Part:
    def unreadable(error: Exception) -> DataError:
        return DataError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}")

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(path) as file:
                yield from file.iter_batches(BATCH_ROWS, columns=list(columns))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from None

    def digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        with pq.ParquetFile(path) as file:
            return Part(str(path), file.schema_arrow, batches, digest, [path])
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise unreadable(error) from None
