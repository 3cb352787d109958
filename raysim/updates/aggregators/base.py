"""The interface of an aggregator, and the steps that may come before any rule."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from raysim.config.protection_schema import RuleSettings
from raysim.core.errors import ConfigError
from raysim.core.notices import notify
from raysim.data.description import Federation
from raysim.updates.aggregators.rows import Updates
from raysim.updates.update import ActsOnUpdates, Context, Update


class Aggregator(ActsOnUpdates, ABC):
    """`clip`, `bucketing` and `nnm` come with these `Settings`, or a subclass of them."""

    _interface = "Aggregator"
    Settings = RuleSettings
    adds = False
    """It reads only `Updates.mean`, which the workers add up, so that single updates never travel."""
    selects: ClassVar[bool] = False
    """Its result's `clients` are those that it chose, so that the hostile ones among them can be counted."""

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._first = first = settings if isinstance(settings, RuleSettings) else RuleSettings()
        self.adds = self.adds and not (first.clip or first.bucketing or first.nnm)
        self.byzantine = 1 if first.byzantine is None else first.byzantine
        rows, needed = math.ceil(federation.cohort / (first.bucketing or 1)), self.fewest(self.byzantine)
        if rows < max(needed, (self.byzantine + 1) * first.nnm):
            raise ConfigError(
                f"aggregation.byzantine: allowing for {self.byzantine} needs {max(needed, self.byzantine + 1)} "
                f"{'buckets' if first.bucketing else 'updates'} a round, and server.cohort gives {rows}."
            )
        if first.byzantine is not None and not (first.nnm or needed > 1):
            notify("aggregation.byzantine has no effect: only krum, multi_krum, bulyan and nnm read it.")

    def fewest(self, byzantine: int) -> int:
        """The updates that the rule needs, to allow for so many hostile ones."""
        return 1

    @abstractmethod
    def combine(self, updates: Updates, state: Any, at: Context) -> tuple[Update, Any]:
        """Called in every round that has an update."""

    def prepared(self, updates: Updates, at: Context) -> Updates:
        first = self._first
        if first.clip:
            factors = (first.clip / updates.distances_to(None)).clamp(max=1)
            at.metrics["norm_clipped_share"] = (factors < 1).double().mean().item()
            updates = updates.scaled(factors)
        if first.bucketing:
            buckets = torch.randperm(len(updates), generator=at.generator("buckets")).split(first.bucketing)
            updates = updates.averaged(list(buckets))
        if first.nnm:
            nearest = updates.squared_distances().fill_diagonal_(-1).argsort(stable=True)
            updates = updates.averaged(list(nearest[:, : max(1, len(updates) - self.byzantine)]))
        return updates
