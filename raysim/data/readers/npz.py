"""NumPy's `.npz`: arrays of one length, as columns. Names like `x_train` say the split. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import LABEL_NAMES
from raysim.data.readers.streams import check_expansion, digest_of
from raysim.storage.arrays import column_of, rows_at_once
from raysim.storage.split_names import split_in
from raysim.storage.tables import Part, folded

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, tokenize.TokenError)


def read_npz(path: Path, split: str) -> list[tuple[str, Part]]:
    """`split` is that of the arrays whose names give none."""
    with _opened(path) as archive:
        for member in archive.infolist():
            check_expansion(path, member.compress_size, member.file_size)
        members = _by_split(archive.namelist(), path)
    if len(members) > 1 and None in members:
        named_columns = {name for own, columns in members.items() if own for name in columns}
        if not named_columns <= members[None].keys():  # they describe the data, as a list of class names does
            notify(f"{path.name} has arrays whose names give no split, left out: {some(list(members.pop(None)))}.")
        elif split in members:
            name = min(members[split])
            raise DataError(f"{path} has both {members[None][name]} and {members[split][name]}. Keep one of them.")
    return [(own or split, _part(path, own, columns)) for own, columns in members.items()]


def _by_split(filenames: list[str], path: Path) -> dict[str | None, dict[str, str]]:
    """Return the members by their split and their column. A lone `test_score` is a column, and no split."""
    named = {filename: split_in(filename.removesuffix(".npy")) for filename in filenames}
    splits_by_column = Counter(column for _, column in named.values())
    real_splits = {split for split, column in named.values() if splits_by_column[column] > 1}
    is_all_named = all(split for split, _ in named.values())
    has_training_data = sum(split == "train" for split, _ in named.values()) > 1
    members: dict[str | None, dict[str, str]] = {}
    for filename, (split, column) in named.items():
        if not (split in real_splits or is_all_named or has_training_data):
            split = None
            column = filename.removesuffix(".npy")
        first = members.setdefault(split, {}).setdefault(column, filename)
        if first != filename:
            raise DataError(f"{path} has both {first} and {filename} for one split. Keep one of them.")
    return members


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        raise DataError(f"{path} is cut off, or is not an .npz file: {error}.") from None


def _part(path: Path, split: str | None, members: dict[str, str]) -> Part:
    origin = f"{path} ({split})" if split else str(path)

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with _opened(path) as archive, ExitStack() as stack:
            arrays = {
                name: _Array(stack.enter_context(archive.open(member)), f"{path}, array {member[:-4]!r}")
                for name, member in members.items()
                if name in columns or not columns
            }
            unread = {name: arrays.pop(name).fault for name in list(arrays) if arrays[name].fault}
            # Beside arrays of inputs such a one is a note. In a table it is a feature, and it may be the label.
            is_table = all(len(array.shape) < 2 for array in arrays.values())
            is_label = any(folded(name) in LABEL_NAMES for name in unread)
            if unread and (columns or len(arrays) < 2 or is_table or is_label):
                raise DataError(next(iter(unread.values())))
            for fault in unread.values():
                notify(f"{fault.replace(str(path), path.name)} It is left out.")
            lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
            if columns and len(set(lengths.values())) > 1:
                raise DataError(f"{origin}: the arrays differ in length: {lengths}.")
            step = min((arrays[name].step for name in lengths), default=1)
            count = min(lengths.values(), default=0)
            for start in range(0, count, step):
                yield pa.record_batch({name: arrays[name].read(min(step, count - start)) for name in lengths})

    return Part(origin, batches, digest_of([path], split), [path])


class _Array:
    """Reads a member a few rows at a time."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        self._file, self._origin = file, origin
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
        )
        self.shape, is_fortran, self._kind = read_header(file)
        self.fault = ""
        if self._kind.hasobject:
            self.fault = f"{origin} holds pickled Python objects, which are not loaded. Save numbers or text."
        elif self._kind.kind not in "biufSU":
            self.fault = f"{origin} holds {self._kind}, not numbers or text."
        if self.fault:
            return
        self.step = rows_at_once(self.shape[1:], self._kind.itemsize, origin)
        # Column-major rows are spread over the whole member.
        self._rest = np.frombuffer(file.read(), self._kind).reshape(self.shape, order="F") if is_fortran else None

    def read(self, count: int) -> pa.Array:
        if self._rest is not None:
            rows, self._rest = self._rest[:count], self._rest[count:]
        else:
            raw = self._file.read(count * math.prod(self.shape[1:]) * self._kind.itemsize)
            rows = np.frombuffer(raw, self._kind).reshape(count, *self.shape[1:])
        return column_of(rows, self._origin)
