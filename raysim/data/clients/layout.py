"""The examples of a split in client order, and the blocks that they are cut into."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raysim.data.caching.decoded import Decoded
from raysim.data.clients.skews import InputSkew

BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class Block:
    inputs: np.ndarray
    labels: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.labels.nbytes

    def rows(self, start: int, stop: int) -> "Block":
        return Block(self.inputs[start:stop], self.labels[start:stop])


@dataclass(frozen=True)
class Span:
    """A run of consecutive examples in a layout: all that a worker needs to find them."""

    layout: str
    block_rows: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def blocks(self) -> range:
        return range(self.start // self.block_rows, -(-self.stop // self.block_rows))


@dataclass(frozen=True)
class Spans:
    layout: str
    block_rows: int
    starts: list[int]
    stops: list[int]

    def __iter__(self) -> Iterator[Span]:
        return (Span(self.layout, self.block_rows, *ends) for ends in zip(self.starts, self.stops, strict=True))


@dataclass(frozen=True)
class Index:
    """Where each client's examples lie in a layout."""

    layout: str
    block_rows: int
    offsets: np.ndarray
    holders: np.ndarray | None = None
    owners: np.ndarray | None = None
    """As in `Layout`."""

    @property
    def clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def examples(self) -> int:
        return int(self.offsets[-1])

    def span(self, start: int, stop: int) -> Span:
        return Span(self.layout, self.block_rows, start, stop)

    def holders_of(self, span: Span) -> np.ndarray | None:
        """Each example's client, or None where there is only one."""
        if self.holders is not None:
            return self.holders[span.start : span.stop]
        places = np.arange(span.start, span.stop)
        return np.searchsorted(self.offsets, places, side="right") - 1 if self.clients > 1 else None

    def client_sizes(self, clients: list[int]) -> list[int]:
        places = np.array(clients, np.int64)
        return list((self.offsets[places + 1] - self.offsets[places]).tolist())

    def client_spans(self, clients: list[int]) -> Spans:
        places = np.array(clients, np.int64)
        return Spans(self.layout, self.block_rows, self.offsets[places].tolist(), self.offsets[places + 1].tolist())

    def client_span(self, client: int) -> Span:
        return self.span(int(self.offsets[client]), int(self.offsets[client + 1]))


@dataclass(frozen=True)
class Layout:
    data: Decoded
    rows: np.ndarray
    """Rows of the decoded data, client by client."""
    offsets: np.ndarray
    codes: np.ndarray | None = None
    """Each client's code in the client column, where the clients are natural."""
    holders: np.ndarray | None = None
    """Of a pooled sample of the training data, the client that holds each example."""
    owners: np.ndarray | None = None
    """Of pooled held-out data, the training client whose result each example counts towards."""
    names: list[str | int] | None = None
    """Of the clients, where the data does not name them."""
    skew: InputSkew | None = None
    noisy_labels: np.ndarray | None = None
    """In the order of `rows`."""
    mask: str | None = None
    """As in `Description`. A skew then turns the targets too."""

    @classmethod
    def pooled(cls, data: Decoded, rows: np.ndarray) -> "Layout":
        return cls(data, rows, np.array([0, len(rows)]))

    @classmethod
    def by_owner(
        cls,
        data: Decoded,
        rows: np.ndarray,
        owners: np.ndarray,
        clients: int,
        codes: np.ndarray | None = None,
    ) -> "Layout":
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
        """Noise, and a client's own scale, make floats of pixels."""
        is_changed = (self.skew and self.skew.noise) or self.data.client_scales
        return self.data.row_bytes * (4 if is_changed and self.data.dtype == "uint8" else 1)

    @property
    def labels(self) -> np.ndarray:
        return self.data.labels[self.rows] if self.noisy_labels is None else self.noisy_labels

    def owners_of(self, rows: np.ndarray) -> np.ndarray:
        """The client that holds each of these rows."""
        owners = np.zeros(len(self.data.labels), np.int32)
        owners[self.rows] = np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)
        return np.asarray(owners[rows])

    def without_clients(self, clients: list[int]) -> "Layout":
        """They keep their numbers, and have no examples."""
        sizes, owners = self.sizes, self.owners_of(self.rows)
        sizes[clients] = 0
        return replace(self, rows=self.rows[sizes[owners] > 0], offsets=np.concatenate([[0], sizes.cumsum()]))

    def with_further_windows(self) -> "Layout":
        """Return the layout with each text followed by its later windows, which so share its client and its split."""
        if not self.data.further_windows:
            return self
        sources = self.data.windows[:, 0]
        first = np.searchsorted(sources, self.rows)
        counts = 1 + np.searchsorted(sources, self.rows, side="right") - first
        starts = np.concatenate([[0], counts.cumsum()])
        window = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
        further = self.data.source_rows + np.repeat(first, counts) + window - 1
        return replace(
            self,
            rows=np.where(window == 0, np.repeat(self.rows, counts), further),
            offsets=starts[self.offsets],
            holders=None if self.holders is None else np.repeat(self.holders, counts),
            owners=None if self.owners is None else np.repeat(self.owners, counts),
        )

    def pooled_sample(self, rows: np.ndarray) -> "Layout":
        return replace(Layout.pooled(self.data, rows), holders=self.owners_of(rows))

    def client_names(self) -> list[str | int]:
        if self.codes is not None:
            return self.data.client_names(self.codes)
        return self.names or list(range(len(self.offsets) - 1))

    @cached_property
    def index(self) -> Index:
        # Equal content gives an equal key, so that runs on the same data share its blocks.
        key = hashlib.sha256(self.data.content_key.encode() + self.rows.tobytes())
        if self.skew:
            key.update(f"{self.skew!r}{self.mask or ''}".encode() + self.offsets.tobytes())
        if self.noisy_labels is not None:
            key.update(self.noisy_labels.tobytes())
        block_rows = max(1, BLOCK_BYTES // self._row_bytes)
        return Index(key.hexdigest()[:24], block_rows, self.offsets, self.holders, self.owners)

    def block(self, number: int) -> Block:
        size = self.index.block_rows
        return self._take(np.arange(number * size, min((number + 1) * size, len(self.rows))))

    def gathered(self, spans: Sequence[Span]) -> Block:
        """Just these examples, one span after another."""
        return self._take(np.concatenate([np.arange(span.start, span.stop) for span in spans]))

    def _take(self, places: np.ndarray) -> Block:
        rows = self.rows[places]
        inputs = self.data.take(rows)
        labels = self.data.labels[rows] if self.noisy_labels is None else self.noisy_labels[places]
        if self.skew:
            owners = np.searchsorted(self.offsets, places, side="right") - 1
            if self.mask:
                labels = self.skew.turned_masks(labels, self.mask, inputs.shape[2:], owners)
            inputs = self.skew.apply(inputs, rows, owners)
        if self.data.client_scales:
            inputs = self.data.client_scales.apply(inputs, rows)
        return Block(inputs, labels)
