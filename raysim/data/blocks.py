"""Keeping blocks under a budget, and reading examples out of them without a copy."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from raysim.data.layout import Block, Span

BlockKey = tuple[str, int]
Value = TypeVar("Value")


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

    def __init__(self, views: Sequence[Block]) -> None:
        self.views = views
        self._starts = np.cumsum([0, *(len(view.labels) for view in views)])

    def __len__(self) -> int:
        return int(self._starts[-1])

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


class BlockReader:
    """A worker's cache of blocks. `fetch` brings those that it lacks."""

    def __init__(self, fetch: Callable[[list[BlockKey]], list[Block]], budget: int) -> None:
        self._fetch = fetch
        self._cache: BudgetedCache[Block] = BudgetedCache(budget)

    def examples(self, span: Span) -> Examples:
        keys = [(span.layout, number) for number in span.blocks]
        blocks = {key: block for key in keys if (block := self._cache.get(key))}
        if missing := [key for key in keys if key not in blocks]:
            for key, block in zip(missing, self._fetch(missing), strict=True):
                blocks[key] = block
                self._cache.put(key, block, block.nbytes)
        views = []
        for key in keys:
            first = key[1] * span.block_rows
            rows = slice(max(span.start - first, 0), span.stop - first)
            views.append(Block(blocks[key].inputs[rows], blocks[key].labels[rows]))
        return Examples(views)
