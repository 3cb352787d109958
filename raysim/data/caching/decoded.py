"""A data set as the cache holds it, read without keeping it in memory."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from raysim.data.caching.windows import WINDOWS_FILE
from raysim.data.encoding.features import Encoding
from raysim.data.encoding.words import Vocabulary
from raysim.data.scales import ClientScales

NO_CLIENT = -1
UNLABELLED_FILE = "unlabelled.npy"
# Every page of a mapped file that is touched stays in the process's memory, so a larger file is read instead.
_MAPPED_BYTES = 64 << 20
_CHUNK_VALUES = 1 << 21


@dataclass(frozen=True)
class Decoded:
    """All splits of a source, one after another."""

    folder: Path
    fingerprint: str
    """A hash of the decoded content, the same wherever the files are."""
    stored_shape: tuple[int, ...]
    dtype: str
    pixel_max: int | None
    """None for anything but 8-bit images."""
    splits: dict[str, tuple[int, int]]
    classes: list[str] | None
    """None for values to regress on, for tags, and for a language model's text."""
    has_clients: bool
    parts: list[dict[str, Any]]
    """Each input's `kind`; for arrays also its `shape`, its `pixel_max`, and as `top` its largest token id."""
    tags: list[str] | None = None
    """The labels of which an example may have any number."""
    has_named_classes: bool = False
    """Whether the source's metadata names the classes or the tags, and not its rows."""
    target_shape: list[int] | None = None
    """The shape of an example's regression targets, which are stored flat."""
    further_windows: int = 0
    """How many rows follow the splits, each with a later window of a long text."""
    unlabelled: int = 0
    """How many rows have no label or no answer, and so belong to no split."""
    is_resized: bool = False
    text: dict[str, Any] | None = None
    """Of labelled text, its `unit`, and the length of the `longest`."""
    vocabulary: int | None = None
    """For text, whose labels are each sentence's number of predicted tokens."""
    is_chat: bool = False
    tokenizer: dict[str, Any] | None = None
    """Of labelled text that went through one: its `digest`, its `vocabulary` and the id of its `padding`."""
    framing: dict[str, Any] | None = None
    table: list[dict[str, Any]] | None = None
    inferred: dict[str, Any] | None = None
    """How the files were read, where neither they nor the config said. A run stores it."""
    encoding: Encoding | Vocabulary | None = None
    class_of: list[int] | None = None
    """Under `data.classes`, by the number that the cache gives a label."""
    group_of: np.ndarray | None = None
    """Under `partition.group_size`, by the number that the cache gives a client."""
    client_scales: ClientScales | None = None
    """Where each client is standardised by its own rows. A `Layout` applies them, after any skew."""

    def rows(self, split: str) -> np.ndarray:
        """Return the rows of a split that have a label."""
        rows = np.arange(*self.splits[split])
        return np.setdiff1d(rows, self._numbers(UNLABELLED_FILE, None), assume_unique=True) if self.unlabelled else rows

    @property
    def source_rows(self) -> int:
        return max(stop for _, stop in self.splits.values())

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.encoding.width,) if self.encoding else self.stored_shape

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.input_shape) * np.dtype(self.dtype).itemsize + self.labels[0].nbytes)

    @property
    def content_key(self) -> str:
        """Equal where `take` gives equal values."""
        if not (self.encoding or self.class_of or self.client_scales):
            return self.fingerprint
        classes = f"{self.class_of}{self.tags or ''}" if self.class_of else ""
        scales = self.client_scales.digest if self.client_scales else ""
        return hashlib.sha256(f"{self.fingerprint}{self.encoding}{classes}{scales}".encode()).hexdigest()

    def encoded_by(self, encoding: Encoding | Vocabulary) -> "Decoded":
        return replace(self, encoding=encoding)

    @cached_property
    def inputs(self) -> np.ndarray:
        shape = (self.source_rows + self.further_windows, *self.stored_shape)
        return np.asarray(np.memmap(self.folder / "inputs.bin", self.dtype, "r", shape=shape))

    @cached_property
    def labels(self) -> np.ndarray:
        if self.further_windows:
            return np.concatenate([self._numbers("labels.npy", None), self.windows[:, 1]])
        if not (self.tags and self.class_of):
            return self._numbers("labels.npy", self.class_of)
        membership = np.eye(len(self.tags), dtype=np.float32)[self.class_of]
        return np.asarray(np.minimum(self._numbers("labels.npy", None) @ membership, 1))

    @cached_property
    def windows(self) -> np.ndarray:
        """For each of the further windows, the row of its text and its number of predicted tokens."""
        return self._numbers(WINDOWS_FILE, None)

    @cached_property
    def clients(self) -> np.ndarray | None:
        return self._numbers("clients.npy", self.group_of) if self.has_clients else None

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The inputs of these rows."""
        values = self.inputs[rows] if self.inputs.nbytes <= _MAPPED_BYTES else self._read(rows)
        return self.encoding.apply(values) if self.encoding else values

    def chunks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        step = max(1, _CHUNK_VALUES // math.prod(self.input_shape))
        return (self.take(rows[start : start + step]) for start in range(0, len(rows), step))

    def words(self) -> list[str]:
        return list(json.loads((self.folder / "words.json").read_bytes()))

    def client_names(self, codes: np.ndarray) -> list[str | int]:
        """A group is named by its first and its last member."""
        names = pq.read_table(self.folder / "clients.parquet").column(0)
        if self.group_of is None:
            return list(names.take(codes).to_pylist())
        members, groups = np.arange(len(names)), self.group_of[:-1]
        ends = (
            dict(zip(groups[order].tolist(), names.take(order).to_pylist(), strict=True))
            for order in (members[::-1], members)
        )
        firsts, lasts = ends
        return [" to ".join(map(str, dict.fromkeys((firsts[code], lasts[code])))) for code in codes.tolist()]

    def _numbers(self, file: str, mapping: np.ndarray | list[int] | None) -> np.ndarray:
        stored = np.asarray(np.load(self.folder / file, mmap_mode="r"))
        return stored if mapping is None else np.asarray(mapping)[stored]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.stored_shape), self.dtype)
        size, target = self.inputs[:1].nbytes, values.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with (self.folder / "inputs.bin").open("rb", buffering=0) as file:
            for start, stop, row in zip(starts, [*starts[1:], len(rows)], rows[starts].tolist(), strict=True):
                file.seek(row * size)
                file.readinto(target[start * size : stop * size])
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # without the mapped arrays
