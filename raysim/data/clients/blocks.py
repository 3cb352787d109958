"""Keeping blocks under a budget, and reading examples out of them without a copy."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Generic, Protocol, TypeVar

import numpy as np

from raysim.data.clients.layout import Block, Layout, Span

BlockKey = tuple[str, int]
Value = TypeVar("Value")

# Whole blocks are fetched while they are at most this many times the examples wanted. Beyond that, as with a
# few small clients of a huge population, only those examples travel.
_WASTE_IF_KEPT, _WASTE_IF_DROPPED = 1000, 2


class BudgetedCache(Generic[Value]):
    """Forgets what was used longest ago once it holds more than `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._entries: OrderedDict[BlockKey, tuple[Value, int]] = OrderedDict()

    def get(self, key: BlockKey) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: BlockKey, value: Value, size: int) -> None:
        self._entries[key] = (value, size)
        self.used += size
        while self.used > self.budget:
            self.used -= self._entries.popitem(last=False)[1][1]


class Examples:
    """The examples of a span, as views into one block or several."""

    def __init__(self, views: Sequence[Block], is_public: bool = False) -> None:
        self.views = views
        self.is_public = is_public
        """Whether they come from `data.public`, and so are no client's own."""
        self._starts = np.array([0, *accumulate(len(view.labels) for view in views)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def tokens(self) -> int:
        """Of text, whose labels count them."""
        return sum(int(view.labels.sum()) for view in self.views)

    def take(self, indices: np.ndarray) -> Block:
        first = self.views[0]
        if len(self.views) == 1:
            return Block(first.inputs[indices], first.labels[indices])
        inputs = np.empty((len(indices), *first.inputs.shape[1:]), first.inputs.dtype)
        labels = np.empty((len(indices), *first.labels.shape[1:]), first.labels.dtype)
        homes = np.searchsorted(self._starts, indices, side="right") - 1
        for home in np.unique(homes):
            places = np.flatnonzero(homes == home)
            local = indices[places] - self._starts[home]
            inputs[places], labels[places] = self.views[home].inputs[local], self.views[home].labels[local]
        return Block(inputs, labels)


class BlockSource(Protocol):
    def blocks(self, keys: list[BlockKey]) -> list[Block]: ...

    def gathered(self, spans: Sequence[Span]) -> Block: ...


class LocalBlocks:
    """Straight from the decoded data on this machine's disk."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.layouts = {layout.index.layout: layout for layout in layouts}

    def __contains__(self, layout: str) -> bool:
        return layout in self.layouts

    def blocks(self, keys: list[BlockKey]) -> list[Block]:
        return [self.layouts[layout].block(number) for layout, number in keys]

    def gathered(self, spans: Sequence[Span]) -> Block:
        return self.layouts[spans[0].layout].gathered(spans)


def cache_budget(layouts: Sequence[Layout], budget: int) -> int:
    """A cache smaller than the data would only churn, and a block that a worker holds stays in the object store."""
    return budget if sum(layout.nbytes for layout in layouts) <= budget else 0


class BlockReader:
    """A worker's cache of blocks."""

    def __init__(self, source: BlockSource, budget: int) -> None:
        self._source = source
        self._cache: BudgetedCache[Block] = BudgetedCache(budget)

    def examples(self, span: Span) -> Examples:
        return self.each([span])[0]

    def each(self, spans: Sequence[Span]) -> list[Examples]:
        """The spans are of one layout."""
        layout, size = spans[0].layout, spans[0].block_rows
        numbers = {number for span in spans for number in span.blocks}
        blocks = {number: block for number in numbers if (block := self._cache.get((layout, number)))}
        if missing := sorted(numbers - blocks.keys()):
            waste = _WASTE_IF_KEPT if self._cache.budget else _WASTE_IF_DROPPED
            if len(missing) * size > waste * sum(map(len, spans)):
                return self._gathered(spans)
            for number, block in zip(missing, self._source.blocks([(layout, n) for n in missing]), strict=True):
                blocks[number] = block
                self._cache.put((layout, number), block, block.nbytes)
        return [
            Examples([blocks[n].rows(max(span.start - n * size, 0), span.stop - n * size) for n in span.blocks])
            for span in spans
        ]

    def _gathered(self, spans: Sequence[Span]) -> list[Examples]:
        block = self._source.gathered(spans)
        return [Examples([block.rows(*ends)]) for ends in pairwise(accumulate(map(len, spans), initial=0))]
