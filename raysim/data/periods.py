"""The interface of data that changes as a run goes on. It is fixed within each period of rounds."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raysim.data.clients.layout import DataLayout


@dataclass(frozen=True)
class Calendar:
    """When the periods end. The model is evaluated then, whatever `evaluation.every` is."""

    last_rounds: list[int]

    def find_period(self, round_number: int) -> int:
        """Return a round's period, counted from 0. Round 0 is in the first, and any extra round in the last."""
        return min(bisect_left(self.last_rounds, round_number), len(self.last_rounds) - 1)

    def summarize(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Return further metrics for a round that ends a period, from those of all the rounds up to it."""
        return {}


class DataChanges(ABC):
    """Derives each period's examples from the whole data."""

    calendar: Calendar

    @abstractmethod
    def select_training(self, clients: DataLayout, period: int) -> DataLayout:
        """Return what the clients train on. One that is left without examples is unavailable."""

    @abstractmethod
    def select_held_out(self, layout: DataLayout, period: int) -> DataLayout:
        """Return what a split is evaluated on."""
