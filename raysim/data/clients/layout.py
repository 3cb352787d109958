"""The examples of a split in client order, and the blocks that they are cut into.

A *row* is an index into the decoded data, and a *position* is an index into a layout.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raysim.data.caching.decoded import Decoded
from raysim.data.clients.skews import InputSkew

BLOCK_BYTES = 4 << 20
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Block:
    """Some examples' inputs and labels, as the cache stores them."""

    inputs: np.ndarray
    labels: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.labels.nbytes

    def rows(self, start: int, stop: int) -> "Block":
        return Block(self.inputs[start:stop], self.labels[start:stop])


@dataclass(frozen=True)
class ExampleSpan:
    """A run of consecutive examples in a layout: all that a worker needs to find them."""

    layout: str
    """The layout's key."""
    block_rows: int
    """How many examples each of its blocks has."""
    start: int
    stop: int
    open_classes: range | None = None
    """As in `DataLayout`."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def blocks(self) -> range:
        """The numbers of the blocks that hold these examples."""
        return range(self.start // self.block_rows, (self.stop + self.block_rows - 1) // self.block_rows)


@dataclass(frozen=True)
class ExampleSpans:
    """Several spans of one layout, in a form that is cheap to send."""

    layout: str
    block_rows: int
    starts: list[int]
    stops: list[int]
    open_classes: range | None = None

    def __iter__(self) -> Iterator[ExampleSpan]:
        for start, stop in zip(self.starts, self.stops, strict=True):
            yield ExampleSpan(self.layout, self.block_rows, start, stop, self.open_classes)


@dataclass(frozen=True)
class LayoutIndex:
    """Where each client's examples lie in a layout. It holds none of the data."""

    layout: str
    block_rows: int
    """Both are as in `ExampleSpan`."""
    offsets: np.ndarray
    holders: np.ndarray | None = None
    owners: np.ndarray | None = None
    open_classes: range | None = None
    """These four are as in `DataLayout`."""

    @property
    def clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def examples(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def has_empty_clients(self) -> bool:
        return not np.diff(self.offsets).all()

    def span(self, start: int, stop: int) -> ExampleSpan:
        return ExampleSpan(self.layout, self.block_rows, start, stop, self.open_classes)

    def find_holders(self, span: ExampleSpan) -> np.ndarray | None:
        """Return the client that holds each of the span's examples, or None where there is only one client."""
        if self.holders is not None:
            return self.holders[span.start : span.stop]
        if self.clients <= 1:
            return None
        return find_clients(self.offsets, np.arange(span.start, span.stop))

    def client_sizes(self, clients: list[int]) -> list[int]:
        numbers = np.array(clients, np.int64)
        return list((self.offsets[numbers + 1] - self.offsets[numbers]).tolist())

    def client_spans(self, clients: list[int]) -> ExampleSpans:
        numbers = np.array(clients, np.int64)
        starts = self.offsets[numbers].tolist()
        return ExampleSpans(self.layout, self.block_rows, starts, self.offsets[numbers + 1].tolist(), self.open_classes)

    def client_span(self, client: int) -> ExampleSpan:
        return self.span(int(self.offsets[client]), int(self.offsets[client + 1]))


@dataclass(frozen=True)
class DataLayout:
    """The examples of one split, ordered client by client, with whatever changes them as they are read."""

    data: Decoded
    rows: np.ndarray
    """Rows of the decoded data, client by client."""
    offsets: np.ndarray
    """The position at which each client's examples start, and last the number of examples."""
    codes: np.ndarray | None = None
    """Each client's code in the client column, where the clients are natural."""
    holders: np.ndarray | None = None
    """The client that holds each example, where this is a pooled sample of the training data."""
    owners: np.ndarray | None = None
    """The training client whose result each example counts towards, where this is pooled held-out data."""
    names: list[str | int] | None = None
    """The clients' names, where the data does not name them."""
    skew: InputSkew | None = None
    noisy_labels: np.ndarray | None = None
    """The labels after `partition.label_noise` or a change of concept, in the order of `rows`."""
    mask: str | None = None
    """Whether the channels come `first` or `last`, where the targets are masks, which a skew rotates too."""
    open_classes: range | None = None
    """The classes that a model chooses among for these examples, where its other outputs are masked."""

    @classmethod
    def pooled(cls, data: Decoded, rows: np.ndarray) -> "DataLayout":
        """Return the layout in which one client has all these rows."""
        return cls(data, rows, np.array([0, len(rows)]))

    @classmethod
    def by_owner(
        cls,
        data: Decoded,
        rows: np.ndarray,
        owners: np.ndarray,
        clients: int,
        codes: np.ndarray | None = None,
    ) -> "DataLayout":
        """Return the layout in which each row goes to the client that `owners` names for it."""
        offsets = np.concatenate([[0], np.bincount(owners, minlength=clients).cumsum()])
        return cls(data, rows[np.argsort(owners, kind="stable")], offsets, codes)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        """The size of an example in a block. Noise, and a client's own scale, make floats of pixels."""
        has_noise = self.skew is not None and bool(self.skew.noise)
        if self.data.dtype == "uint8" and (has_noise or self.data.client_scales):
            return self.data.row_bytes * _FLOAT32_BYTES
        return self.data.row_bytes

    @property
    def labels(self) -> np.ndarray:
        return self.data.labels[self.rows] if self.noisy_labels is None else self.noisy_labels

    def owners_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the client that holds each of these rows."""
        owners = np.zeros(len(self.data.labels), np.int32)
        owners[self.rows] = np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)
        return np.asarray(owners[rows])

    def without_clients(self, clients: list[int]) -> "DataLayout":
        """Return the layout without these clients' examples. All clients keep their numbers."""
        return self.select(~np.isin(self.owners_of(self.rows), clients))

    def select(self, is_kept: np.ndarray) -> "DataLayout":
        """Return the layout with only the examples at these positions. All clients keep their numbers."""
        kept_before = np.concatenate([[0], is_kept.cumsum()])
        return replace(
            self,
            rows=self.rows[is_kept],
            offsets=kept_before[self.offsets],
            holders=None if self.holders is None else self.holders[is_kept],
            owners=None if self.owners is None else self.owners[is_kept],
            noisy_labels=None if self.noisy_labels is None else self.noisy_labels[is_kept],
        )

    def with_further_windows(self) -> "DataLayout":
        """Return the layout with each text followed by its later windows, which so share its client and its split."""
        if not self.data.further_windows:
            return self
        # The data has each text's first window in the text's own row, and all later windows after the source's rows.
        text_of_later_window = self.data.windows[:, 0]
        first_later_window = np.searchsorted(text_of_later_window, self.rows)
        counts = 1 + np.searchsorted(text_of_later_window, self.rows, side="right") - first_later_window
        starts = np.concatenate([[0], counts.cumsum()])
        window_in_text = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
        later_rows = self.data.source_rows + np.repeat(first_later_window, counts) + window_in_text - 1
        return replace(
            self,
            rows=np.where(window_in_text == 0, np.repeat(self.rows, counts), later_rows),
            offsets=starts[self.offsets],
            holders=None if self.holders is None else np.repeat(self.holders, counts),
            owners=None if self.owners is None else np.repeat(self.owners, counts),
        )

    def pool_sample(self, rows: np.ndarray) -> "DataLayout":
        """Return some of the layout's rows as a pooled layout that knows which client holds each."""
        return replace(DataLayout.pooled(self.data, rows), holders=self.owners_of(rows))

    def client_names(self) -> list[str | int]:
        if self.codes is not None:
            return self.data.client_names(self.codes)
        return self.names or list(range(len(self.offsets) - 1))

    @cached_property
    def index(self) -> LayoutIndex:
        # Equal content gives an equal key, so that runs on the same data share its blocks.
        key = hashlib.sha256(self.data.content_key.encode() + self.rows.tobytes())
        if self.skew:
            key.update(f"{self.skew!r}{self.mask or ''}".encode() + self.offsets.tobytes())
        if self.noisy_labels is not None:
            key.update(self.noisy_labels.tobytes())
        block_rows = max(1, BLOCK_BYTES // self._row_bytes)
        return LayoutIndex(key.hexdigest()[:24], block_rows, self.offsets, self.holders, self.owners, self.open_classes)

    def block(self, number: int) -> Block:
        """Read one block of examples."""
        size = self.index.block_rows
        return self._read_examples(np.arange(number * size, min((number + 1) * size, len(self.rows))))

    def gather_spans(self, spans: Sequence[ExampleSpan]) -> Block:
        """Read just these examples, one span after another."""
        return self._read_examples(np.concatenate([np.arange(span.start, span.stop) for span in spans]))

    def _read_examples(self, positions: np.ndarray) -> Block:
        """Read the examples at these positions, with their noisy labels, their skew and their clients' scales."""
        rows = self.rows[positions]
        inputs = self.data.take(rows)
        labels = self.data.labels[rows] if self.noisy_labels is None else self.noisy_labels[positions]
        return self.apply_client_changes(Block(inputs, labels), positions)

    def apply_client_changes(self, examples: Block, positions: np.ndarray) -> Block:
        """Return the examples at these positions with their skew and their clients' scales. This reads no file."""
        rows = self.rows[positions]
        inputs = examples.inputs
        labels = examples.labels
        if self.skew:
            owners = find_clients(self.offsets, positions)
            if self.mask:
                labels = self.skew.rotate_masks(labels, self.mask, inputs.shape[2:], owners)
            elif self.data.mask_classes:
                labels = self.skew.rotate_class_masks(labels, owners)
            inputs = self.skew.apply(inputs, rows, owners)
        if self.data.client_scales:
            inputs = self.data.client_scales.apply(inputs, rows)
        return Block(inputs, labels)


def find_clients(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the client whose examples lie at each of these positions of a layout."""
    return np.searchsorted(offsets, positions, side="right") - 1
