"""From what the workers measured to a split's metrics, in all and by client."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from raysim.core.metric_names import mode_of
from raysim.data.clients import grouping
from raysim.data.clients.layout import Index
from raysim.metrics.base import Metric, Metrics, Ranked, Values, values_of

TOKENS = "\0tokens"
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Tally:
    """Of a run of consecutive examples."""

    values: Values
    """For each example. For text each is a sum over its tokens, which `TOKENS` counts."""
    groups: np.ndarray
    """Those that the rows of `sums` are for."""
    sums: dict[str, Values]
    """By metric."""
    kept: tuple[np.ndarray, np.ndarray] | None
    """The outputs and the targets."""
    within_clients: Values | None = None
    """Where the task couples a batch: `values` again, with each client's examples as a batch of their own."""


@dataclass(frozen=True)
class Groups:
    """The clients that have examples in a split, numbered from 0."""

    clients: np.ndarray
    of_examples: np.ndarray
    stored: np.ndarray
    """Each example's client in the layout. The split's sums are taken client by client."""

    @classmethod
    def of(cls, index: Index) -> "Groups":
        stored = grouping.owners_from_sizes(np.diff(index.offsets))
        clients, of_examples = np.unique(stored if index.owners is None else index.owners, return_inverse=True)
        return cls(clients, of_examples, stored)


@dataclass(frozen=True)
class Results:
    """One kind of model on one split."""

    clients: np.ndarray
    by_client: Values
    groups: np.ndarray
    """Each example's place in `clients`."""
    by_example: Values
    kept: tuple[np.ndarray, np.ndarray] | None


@dataclass
class Scores:
    """Of one model, or the mean of several."""

    groups: Groups
    merged: Metrics
    _values: list[Values] = field(default_factory=list)
    _within_clients: list[Values] = field(default_factory=list)
    _merged: list[dict[str, tuple[float, np.ndarray]]] = field(default_factory=list)
    _kept: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, tallies: Sequence[Tally]) -> None:
        """One model's, in the order of the examples."""
        self._values.append(values := _joined([tally.values for tally in tallies]))
        self._within_clients.append(_joined([tally.within_clients or tally.values for tally in tallies]))
        if kept := [tally.kept for tally in tallies if tally.kept]:
            self._kept = np.concatenate([own[0] for own in kept]), np.concatenate([own[1] for own in kept])
        # A task's own mean of that name comes first.
        wanted = {name: metric for name, metric in self.merged.items() if name not in values}
        self._merged.append(
            {
                name: self._ranked(metric) if isinstance(metric, Ranked) else self._summed(name, metric, tallies)
                for name, metric in wanted.items()
            }
        )

    def metrics(self, prefix: str) -> dict[str, float]:
        row = {name: float(mean) for name, mean in self._means(self.groups.stored, in_all=True).items()}
        if TOKENS in self._values[0]:
            row["perplexity"] = math.exp(min(row["loss"], _LARGEST_EXPONENT))
        row |= {name: float(np.mean([own[name][0] for own in self._merged])) for name in self._merged[0]}
        for name, values in self.by_client().items() if len(self.groups.clients) > 1 else ():
            if name != "loss":
                mode = self.merged[name].mode if name in self._merged[0] else mode_of(name)
                row |= {f"{name}_{kind}": value for kind, value in spread_of(values, mode).items()}
        return {f"{prefix}_{name}": float(value) for name, value in row.items()}

    def by_client(self) -> Values:
        merged = {name: np.mean([own[name][1] for own in self._merged], axis=0) for name in self._merged[0]}
        return self._means(self.groups.of_examples, in_all=False) | merged

    def results(self) -> Results:
        by_example, kept = (self._values[0], self._kept) if len(self._values) == 1 else ({}, None)
        return Results(self.groups.clients, self.by_client(), self.groups.of_examples, by_example, kept)

    def _means(self, groups: np.ndarray, in_all: bool) -> Values:
        values = self._values if in_all else self._within_clients
        groups = np.tile(groups, len(values))
        sums = {name: np.bincount(groups, column) for name, column in _joined(values).items()}
        counts = sums.pop(TOKENS) if TOKENS in sums else np.bincount(groups)
        with np.errstate(invalid="ignore"):
            return {name: total.sum() / counts.sum() if in_all else total / counts for name, total in sums.items()}

    def _ranked(self, metric: Ranked) -> tuple[float, np.ndarray]:
        assert self._kept
        groups, count = self.groups.of_examples, len(self.groups.clients)
        in_all = metric.by_group(*self._kept, np.zeros_like(groups), 1)
        return in_all[0], metric.by_group(*self._kept, groups, count) if count > 1 else in_all

    def _summed(self, name: str, metric: Metric, tallies: Sequence[Tally]) -> tuple[float, np.ndarray]:
        sums = {
            part: np.zeros((len(self.groups.clients), *own.shape[1:])) for part, own in tallies[0].sums[name].items()
        }
        for tally in tallies:
            for part, own in tally.sums[name].items():
                sums[part][tally.groups] += own
        in_all = values_of(metric, {part: own.sum(axis=0, keepdims=True) for part, own in sums.items()})
        return in_all[0], values_of(metric, sums)


def spread_of(values: np.ndarray, mode: str | None) -> dict[str, float]:
    """Over the clients for which it is defined. `worst` is the mean of the worst tenth, rounded up."""
    values = values[~np.isnan(values)]
    if not len(values):
        return dict.fromkeys(["std", "min", "max", "mean", *["worst"] * bool(mode)], math.nan)
    spread = {"std": values.std(ddof=1) if len(values) > 1 else math.nan, "min": values.min(), "max": values.max()}
    worst = np.sort(values)[:: 1 if mode == "max" else -1][: -(-len(values) // 10)]
    return spread | {"mean": values.mean()} | ({"worst": worst.mean()} if mode else {})


def _joined(pieces: Sequence[Values]) -> Values:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
