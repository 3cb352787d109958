"""Drawing free clients, in time that follows the number wanted and not the population."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from raysim.data.clients.layout import LayoutIndex

_MOST_BATCHES = 50
# Where candidates may be turned down, each batch has so many more than are wanted.
_SPARE_CANDIDATES = 200


@dataclass(frozen=True)
class Population:
    """All the clients, and which of them are free to be chosen."""

    offsets: np.ndarray
    """Where each client's examples start, followed by the number of all examples."""
    free_filter: Callable[[int], bool] | None = None
    """Says whether a client is free. It is None where everyone is."""

    @classmethod
    def of(cls, index: LayoutIndex) -> "Population":
        """Return the population in which a client is free if it has any examples."""
        offsets = index.offsets
        if not index.has_empty_clients:
            return cls(offsets)
        return cls(offsets, lambda client: bool(offsets[client + 1] > offsets[client]))

    def is_free(self, client: int) -> bool:
        return self.free_filter is None or self.free_filter(client)

    def draw(
        self, count: int, rng: np.random.Generator, by_size: bool = False, besides: Collection[int] = ()
    ) -> list[int]:
        """Return `count` different free clients in the order drawn, or fewer where fewer are free."""
        chosen: dict[int, None] = {}  # a set that keeps its order

        def accept_free(candidates: np.ndarray) -> None:
            for client in candidates.tolist():
                if len(chosen) == count:
                    return
                if client not in chosen and client not in besides and self.is_free(client):
                    chosen[client] = None

        for _ in range(min(_MOST_BATCHES, self._size // max(count, 1))):
            if len(chosen) == count:
                break
            spare = _SPARE_CANDIDATES if chosen or self.free_filter else 0
            accept_free(self._draw_with_replacement(count + spare, rng, by_size))
        if len(chosen) < count:  # so few are free that all must be looked at
            accept_free(self._shuffle_clients(rng, by_size))
        return list(chosen)

    @property
    def _size(self) -> int:
        return len(self.offsets) - 1

    def _draw_with_replacement(self, count: int, rng: np.random.Generator, by_size: bool) -> np.ndarray:
        if not by_size:
            return rng.integers(self._size, size=count)
        examples = rng.integers(self.offsets[-1], size=count)
        return np.asarray(np.searchsorted(self.offsets, examples, side="right") - 1)

    def _shuffle_clients(self, rng: np.random.Generator, by_size: bool) -> np.ndarray:
        """Return all the clients. Sorting exponential keys is the same as drawing them one by one."""
        keys = rng.exponential(size=self._size)
        if by_size:
            keys /= np.diff(self.offsets).clip(min=1)  # a client without examples is not free anyway
        return keys.argsort()
