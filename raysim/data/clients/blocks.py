"""Keeping blocks under a budget, and reading examples out of them without a copy."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from raysim.core.errors import ConfigError
from raysim.data.clients.layout import Block, DataLayout, ExampleSpan

BlockKey = tuple[str, int]
"""A layout's key, and the number of a block in it."""
Value = TypeVar("Value")

# Whole blocks are fetched while they are at most this many times the examples wanted. Beyond that, as with a
# few small clients of a huge population, only those examples travel.
_MOST_OVERFETCH_WITH_CACHE = 1000
_MOST_OVERFETCH_WITHOUT_CACHE = 2


class BudgetedCache(Generic[Value]):
    """A cache that evicts the least recently used entries once it holds more than `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._entries: OrderedDict[BlockKey, tuple[Value, int]] = OrderedDict()

    def get(self, key: BlockKey) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        value, _ = self._entries[key]
        return value

    def put(self, key: BlockKey, value: Value, size: int) -> None:
        self._entries[key] = (value, size)
        self.used += size
        while self.used > self.budget:
            _, (_, evicted_size) = self._entries.popitem(last=False)
            self.used -= evicted_size


class ExampleSource(Protocol):
    """Gives a layout's examples anew for each epoch, where the blocks hold only one draw of them."""

    @property
    def keeps_changed_labels(self) -> bool:
        """Whether a label that has been changed since it was cached holds for every draw."""

    def draw(self, positions: np.ndarray, seeds: np.ndarray, labels: np.ndarray) -> Block:
        """Return the examples at these positions, each as its seed decides. `labels` are those that they have now."""


class Origin(NamedTuple):
    """Where some examples can be drawn anew."""

    source: ExampleSource
    positions: np.ndarray


class Examples:
    """The examples of a span, as views into one block or several."""

    def __init__(self, views: Sequence[Block], is_public: bool = False, origin: Origin | None = None) -> None:
        self.views = views
        self._origin = origin
        self.is_public = is_public
        """Whether they come from `data.public`, and so are no client's own."""
        self.open_classes: range | None = None
        """The classes that a model chooses among for them, where its other outputs are masked."""
        self._starts = [0, *accumulate(len(view.labels) for view in views)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def tokens(self) -> int:
        """The number of tokens, for a language model's examples, whose labels count them."""
        return sum(int(view.labels.sum()) for view in self.views)

    @property
    def is_random(self) -> bool:
        """Whether training draws them anew in every epoch. `views` and `take` then give one fixed draw."""
        return self._origin is not None

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        """Return examples of one layout, one part after another."""
        origins = [part._origin for part in parts if part._origin]
        origin = Origin(origins[0].source, np.concatenate([each.positions for each in origins])) if origins else None
        return cls([view for part in parts for view in part.views], origin=origin)

    def select(self, indices: np.ndarray) -> "Examples":
        """Return the examples at these indices, which are still drawn anew if these are."""
        origin = self._origin._replace(positions=self._origin.positions[indices]) if self._origin else None
        return Examples([self.take(indices)], origin=origin)

    def as_public(self) -> "Examples":
        """Return the same examples, marked as coming from `data.public`."""
        return Examples(self.views, is_public=True, origin=self._origin)

    def draw(self, indices: np.ndarray, seeds: np.ndarray) -> Block:
        """Return the examples at these indices for training. Random ones are each drawn from their seed."""
        cached = self.take(indices)
        if self._origin is None:
            return cached
        return self._origin.source.draw(self._origin.positions[indices], seeds, cached.labels)

    def adopt_changes(self, changed: "Examples", stage_name: str) -> "Examples":
        """Return what a stage has made of these examples, in such a way that it holds for every draw."""
        adopted = changed if self._origin is None or changed.is_random else self._keep_drawing(changed, stage_name)
        adopted.open_classes = self.open_classes
        return adopted

    def _keep_drawing(self, changed: "Examples", stage_name: str) -> "Examples":
        assert self._origin is not None
        before = self.take(np.arange(len(self)))
        after = changed.take(np.arange(len(changed)))
        labels_hold = self._origin.source.keeps_changed_labels or np.array_equal(before.labels, after.labels)
        if not (labels_hold and np.array_equal(before.inputs, after.inputs)):
            raise ConfigError(
                f"{stage_name}.on_data changes the examples of a random Dataset, which is read anew in every epoch. "
                "It may change their classes, or choose some with data.select(indices). To change anything else, "
                "set a request's alter in on_request."
            )
        return Examples(changed.views, changed.is_public, self._origin)

    def take(self, indices: np.ndarray) -> Block:
        """Return a copy of the examples at these indices."""
        first = self.views[0]
        if len(self.views) == 1:
            return Block(first.inputs[indices], first.labels[indices])
        inputs = np.empty((len(indices), *first.inputs.shape[1:]), first.inputs.dtype)
        labels = np.empty((len(indices), *first.labels.shape[1:]), first.labels.dtype)
        view_numbers = np.searchsorted(self._starts, indices, side="right") - 1
        for number in np.unique(view_numbers):
            view = self.views[number]
            in_batch = np.flatnonzero(view_numbers == number)
            in_view = indices[in_batch] - self._starts[number]
            inputs[in_batch] = view.inputs[in_view]
            labels[in_batch] = view.labels[in_view]
        return Block(inputs, labels)


class BlockSource(Protocol):
    """Where a worker gets its examples from."""

    def blocks(self, keys: list[BlockKey]) -> list[Block]:
        """Return these whole blocks."""

    def gather_spans(self, spans: Sequence[ExampleSpan]) -> Block:
        """Return just these examples of one layout, one span after another."""


class LocalBlocks:
    """A source of blocks that reads straight from the decoded data on this machine's disk."""

    def __init__(self, layouts: Sequence[DataLayout]) -> None:
        self.layouts = {layout.index.layout: layout for layout in layouts}

    def __contains__(self, layout: str) -> bool:
        return layout in self.layouts

    def blocks(self, keys: list[BlockKey]) -> list[Block]:
        return [self.layouts[layout].block(number) for layout, number in keys]

    def gather_spans(self, spans: Sequence[ExampleSpan]) -> Block:
        return self.layouts[spans[0].layout].gather_spans(spans)


def choose_cache_budget(layouts: Sequence[DataLayout], budget: int) -> int:
    """Return the budget of a worker's cache, which is 0 unless all the data fits.

    A smaller cache would only churn, and a block that a worker holds stays in the object store.
    """
    return budget if sum(layout.nbytes for layout in layouts) <= budget else 0


class BlockReader:
    """Reads a worker's examples from a source, through a cache of blocks."""

    def __init__(self, source: BlockSource, budget: int) -> None:
        self._source = source
        self._cache: BudgetedCache[Block] = BudgetedCache(budget)
        self.example_sources: Mapping[str, ExampleSource] = {}
        """By a layout's key, what draws its examples anew."""

    def examples(self, span: ExampleSpan) -> Examples:
        """Return the examples of one span."""
        return self.examples_by_span([span])[0]

    def examples_by_span(self, spans: Sequence[ExampleSpan]) -> list[Examples]:
        """Return the examples of each span. The spans must be of one layout."""
        source = self.example_sources.get(spans[0].layout)
        return [_make_examples(views, span, source) for views, span in zip(self._read_spans(spans), spans, strict=True)]

    def _read_spans(self, spans: Sequence[ExampleSpan]) -> list[list[Block]]:
        layout = spans[0].layout
        numbers = {number for span in spans for number in span.blocks}
        blocks = self._find_cached(layout, numbers)
        if missing := sorted(numbers - blocks.keys()):
            if self._would_overfetch(len(missing), spans):
                return self._fetch_examples(spans)
            blocks |= self._fetch_blocks(layout, missing)
        return [_view_span(span, blocks) for span in spans]

    def _find_cached(self, layout: str, numbers: set[int]) -> dict[int, Block]:
        blocks = {}
        for number in numbers:
            if block := self._cache.get((layout, number)):
                blocks[number] = block
        return blocks

    def _would_overfetch(self, block_count: int, spans: Sequence[ExampleSpan]) -> bool:
        most = _MOST_OVERFETCH_WITH_CACHE if self._cache.budget else _MOST_OVERFETCH_WITHOUT_CACHE
        return block_count * spans[0].block_rows > most * sum(map(len, spans))

    def _fetch_blocks(self, layout: str, numbers: list[int]) -> dict[int, Block]:
        blocks = dict(zip(numbers, self._source.blocks([(layout, number) for number in numbers]), strict=True))
        for number, block in blocks.items():
            self._cache.put((layout, number), block, block.nbytes)
        return blocks

    def _fetch_examples(self, spans: Sequence[ExampleSpan]) -> list[list[Block]]:
        block = self._source.gather_spans(spans)
        offsets = accumulate(map(len, spans), initial=0)
        return [[block.rows(start, stop)] for start, stop in pairwise(offsets)]


def gather_examples(layout: DataLayout, client: int, example_sources: Mapping[str, ExampleSource]) -> Examples:
    """Return all examples of one client, straight from this machine's disk."""
    span = layout.index.client_span(client)
    return _make_examples([layout.gather_spans([span])], span, example_sources.get(span.layout))


def _make_examples(views: Sequence[Block], span: ExampleSpan, source: ExampleSource | None) -> Examples:
    examples = Examples(views, origin=Origin(source, np.arange(span.start, span.stop)) if source else None)
    examples.open_classes = span.open_classes
    return examples


def _view_span(span: ExampleSpan, blocks: dict[int, Block]) -> list[Block]:
    views = []
    for number in span.blocks:
        block_start = number * span.block_rows
        views.append(blocks[number].rows(max(span.start - block_start, 0), span.stop - block_start))
    return views
