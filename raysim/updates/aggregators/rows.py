"""A round's updates as the rows of a matrix, which is whole in memory only for a rule that asks for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import psutil
import torch
from torch import Tensor

from raysim.core.errors import ConfigError
from raysim.updates.update import Update


@dataclass(frozen=True)
class Updates:
    """A round's updates, with one row each, in the order of their clients. Those that were not finite are gone."""

    mean: Update
    """By weight. An aggregator that `adds` gets nothing else."""
    clients: list[int]
    """Of a row that mixes several, the first. `members` has them all."""
    weights: list[float]
    statistics: Tensor
    """A row for each client, whatever has been mixed."""
    blocks: Callable[[], Iterator[Tensor]]
    """The deltas, some columns at a time. They are read from disk, so a cohort need not fit in memory."""
    mixed_from: list[set[int]] | None = None

    @classmethod
    def summed(cls, mean: Update) -> "Updates":
        def blocks() -> Iterator[Tensor]:
            raise ConfigError("aggregation.rule: an aggregator with `adds = True` gets only updates.mean.")

        return cls(mean, list(mean.clients), [], torch.empty(0), blocks)

    def __len__(self) -> int:
        return len(self.clients)

    def members(self, rows: list[int]) -> tuple[int, ...]:
        return tuple(sorted(set().union(*(self.mixed_from[r] if self.mixed_from else {self.clients[r]} for r in rows))))

    def reduced(self, reduce: Callable[[Tensor], Tensor], *, coordinatewise: bool = False) -> Update:
        """Return the update that `reduce` makes of the whole rows, of the deltas and of the statistics alike.

        `coordinatewise` promises that each column's result depends on that column alone, as a median's does. `reduce`
        then gets some columns at a time, so the rows need not fit in memory.
        """
        delta = self.by_column(reduce) if coordinatewise else _reduce_rows(reduce, self.matrix())
        statistics = self._reduce_statistics(reduce) if self.statistics.numel() else self.mean.statistics
        return replace(self.mean.with_delta(delta), statistics=statistics)

    def matrix(self) -> Tensor:
        """Return all the deltas as a new matrix."""
        like = self.mean.delta.dense()
        needed = len(self) * like.nbytes
        if needed > psutil.virtual_memory().total // 2:  # a rule makes at least one copy
            raise ConfigError(
                f"aggregation.rule: the {len(self):,} updates take {needed / 1e9:,.1f} GB, too much to hold as whole "
                "rows. Lower server.cohort, or use updates.reduced(..., coordinatewise=True) or updates.blocks()."
            )
        rows = like.new_empty(len(self), len(like))
        start = 0
        for block in self.blocks():
            rows[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return rows

    def by_column(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Return one vector, from what `reduce` makes of some of the deltas' columns at a time."""
        # Small results that lay between the freed blocks would keep the heap from reusing those.
        result = self.mean.delta.dense()
        start = 0
        for block in self.blocks():
            result[start : start + block.shape[1]] = _reduce_rows(reduce, block)
            start += block.shape[1]
        return result

    def _reduce_statistics(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Statistics are values and not changes, so a rule that rescales its rows would make nonsense of them.

        That shows as a result outside the range of the clients' values, and the median is then taken.
        """
        result = _reduce_rows(reduce, self.statistics.clone())
        within_range = result.clamp(self.statistics.amin(dim=0), self.statistics.amax(dim=0))
        return result if torch.allclose(result, within_range) else median(self.statistics)

    def combined(self, factors: Tensor) -> Tensor:
        """The sum of the rows, each times its factor."""
        return self.by_column(lambda block: factors.to(block.dtype) @ block)

    def result(self, delta: Tensor, chosen: list[int] | None = None) -> Update:
        """That delta, with the median of the statistics. `chosen` are the rows of a rule that selects."""
        clients = self.mean.clients if chosen is None else self.members(chosen)
        return replace(self.mean.with_delta(delta), statistics=median(self.statistics), clients=clients)

    @cached_property
    def gram(self) -> Tensor:
        """The rows' inner products, in float64."""
        total = torch.zeros(len(self), len(self), dtype=torch.float64)
        for block in map(Tensor.double, self.blocks()):
            total.addmm_(block, block.T)
        return total

    def squared_distances(self) -> Tensor:
        """Between each two deltas."""
        squares = self.gram.diagonal()
        return (squares[:, None] + squares - 2 * self.gram).clamp_(min=0).nan_to_num_(torch.inf, torch.inf)

    def distances_to(self, point: Tensor | None) -> Tensor:
        """In float64. None is the origin."""
        total, start = torch.zeros(len(self), dtype=torch.float64), 0
        for block in map(Tensor.double, self.blocks()):
            columns = slice(start, start := start + block.shape[1])
            total += (block if point is None else block - point[columns]).square().sum(dim=1)
        return total.sqrt_()

    def scaled(self, factors: Tensor) -> "Updates":
        return replace(self, blocks=lambda: (block * factors.to(block.dtype)[:, None] for block in self.blocks()))

    def averaged(self, groups: list[Tensor]) -> "Updates":
        """A new row for each group of rows."""
        shares = torch.zeros(len(groups), len(self), dtype=torch.float64)
        for row, group in zip(shares, groups, strict=True):
            row[group] = 1 / len(group)
        return replace(
            self,
            clients=[self.clients[group[0]] for group in groups],
            weights=(shares @ shares.new_tensor(self.weights)).tolist(),
            blocks=lambda: (shares.to(block.dtype) @ block for block in self.blocks()),
            mixed_from=[set(self.members(group.tolist())) for group in groups],
        )

    def with_mean(self) -> "Updates":
        """After its rows have changed."""
        weights = torch.tensor(self.weights, dtype=torch.float64)
        return replace(self, mean=self.result(self.combined(weights / weights.sum())))


def _reduce_rows(reduce: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    result = reduce(rows)
    if not (isinstance(result, Tensor) and result.shape == rows.shape[1:]):
        shown = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ConfigError(f"aggregation.rule: it must make one row of many, and made {shown}.")
    return result.to(rows.dtype)


def ordered(rows: Tensor) -> Tensor:
    """Each column sorted. NumPy does that several times as fast as PyTorch, given the columns as rows."""
    columns = np.array(rows.numpy().T, order="C")
    columns.sort()
    return torch.from_numpy(columns).T


def median(rows: Tensor) -> Tensor:
    """Of an even number, the mean of the middle two. PyTorch's own gives the lower."""
    return median_of_ordered(ordered(rows))


def median_of_ordered(rows: Tensor) -> Tensor:
    return rows[(len(rows) - 1) // 2] / 2 + rows[len(rows) // 2] / 2
