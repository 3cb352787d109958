"""What a call of clients adds up to. A worker adds its group's clients, and the coordinator adds the groups."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.algorithms.messages import Destination
from raysim.core.allocation import allocate_zeros_like
from raysim.core.deltas import DeltaSum, DenseDelta
from raysim.core.timing import Cost
from raysim.core.weights import Weights, widen_half_precision
from raysim.engine.work.partial_sums import PartialSum
from raysim.updates.diagnostics import UpdateDiversity
from raysim.updates.update import Update

MetricKey = tuple[str, str]
"""The part that reports a metric, and the metric's name."""
ENGINE = ""
"""The owner of raysim's own metrics."""


def add_sums(sums: dict[Any, Any], values: Mapping[Any, Any]) -> None:
    """Add each value to the sum of its name, in place."""
    for name, value in values.items():
        sums[name] = sums.get(name, 0) + widen_half_precision(value)


@dataclass
class UpdateSum:
    """The weighted sum of the updates that go to one destination."""

    delta: DeltaSum
    statistics: Tensor
    """This is float64, so that a buffer which no client changes comes back exactly."""
    counters: Tensor
    """The largest of each integer buffer."""
    statistics_type: torch.dtype
    clients: list[int] = field(default_factory=list)
    weight: float = 0.0
    buffer_weight: float = 0.0

    @classmethod
    def zero(cls, like: Weights, delta: DeltaSum | None = None) -> "UpdateSum":
        """Return an empty sum. `delta` is a zero sum to use in place of a new one in memory."""
        return cls(
            delta=DeltaSum(allocate_zeros_like(like.parameters)) if delta is None else delta,
            statistics=torch.zeros_like(like.statistics, dtype=torch.float64),
            counters=torch.full_like(like.counters, torch.iinfo(torch.int64).min),
            statistics_type=like.statistics.dtype,
        )

    def add_update(self, update: Update, weight: float, counters: Tensor, buffer_weight: float) -> None:
        update.delta.add_to(self.delta, weight)
        self.clients += update.clients
        self.weight += weight
        self.buffer_weight += buffer_weight
        if update.statistics is not None and (update.statistics.numel() or counters.numel()):
            self.statistics.add_(update.statistics, alpha=buffer_weight)
            self.counters = torch.maximum(self.counters, counters)

    def add(self, other: "UpdateSum") -> None:
        if other.delta.vector.numel():  # a large model's vector travels apart
            self.delta.vector.add_(other.delta.total())
        self.clients += other.clients
        self.weight += other.weight
        self.buffer_weight += other.buffer_weight
        if other.statistics.numel() or other.counters.numel():
            self.statistics += other.statistics
            self.counters = torch.maximum(self.counters, other.counters)

    def into_mean(self) -> Update:
        """Return the weighted mean, which takes over the sum's memory."""
        delta = self.delta.total().div_(self.weight or 1)
        statistics = None
        if self.buffer_weight:
            statistics = (self.statistics / self.buffer_weight).to(self.statistics_type)
        return Update(DenseDelta(delta), statistics, self.weight, tuple(sorted(self.clients)))


class SingleUpdate(NamedTuple):
    """One client's update, for an aggregation rule that reads them one by one."""

    client: int
    weight_by_destination: dict[Destination, float]
    delta: Tensor
    statistics: Tensor


@dataclass
class ClientReports:
    """What clients report of their work. It adds up over all the calls of a round."""

    bytes_up: int = 0
    bytes_down: int = 0
    metric_sums: dict[MetricKey, Any] = field(default_factory=dict)
    metric_weights: Counter[MetricKey] = field(default_factory=Counter)
    losses: dict[int, float] = field(default_factory=dict)
    """Each client's training loss."""
    costs: dict[int, Cost] = field(default_factory=dict)
    """Each client's cost, where the simulated clock measures it."""
    non_finite: int = 0
    """How many clients had an update or a loss that was not finite, and that did not end the run."""
    notices: set[str] = field(default_factory=set)

    def add_metrics(self, owner: str, metrics: Mapping[str, float], weight: int = 1) -> None:
        for name, value in metrics.items():
            self.metric_sums[owner, name] = self.metric_sums.get((owner, name), 0) + float(value) * weight
            self.metric_weights[owner, name] += weight

    def add(self, other: "ClientReports") -> None:
        self.bytes_up += other.bytes_up
        self.bytes_down += other.bytes_down
        add_sums(self.metric_sums, other.metric_sums)
        self.metric_weights.update(other.metric_weights)
        self.losses |= other.losses
        self.costs |= other.costs
        self.non_finite += other.non_finite
        self.notices |= other.notices

    def mean_metrics(self) -> dict[MetricKey, float]:
        return {key: total / self.metric_weights[key] for key, total in self.metric_sums.items()}


@dataclass
class CallResults:
    """The results of one group's clients, or of a whole call's. They add."""

    diversity: UpdateDiversity | None = None
    update_sums: dict[Destination, UpdateSum] = field(default_factory=dict)
    clients_without_delta: list[int] = field(default_factory=list)
    sums: dict[str, Any] = field(default_factory=dict)
    """The method's further sums."""
    stage_sums: dict[str, dict[str, Any]] = field(default_factory=dict)
    stage_notes: dict[str, dict[int, Any]] = field(default_factory=dict)
    reports: ClientReports = field(default_factory=ClientReports)

    def sum_at(self, destination: Destination, like: Weights) -> UpdateSum:
        """Return a destination's sum, which begins as zeros shaped like `like`."""
        if destination not in self.update_sums:
            self.update_sums[destination] = UpdateSum.zero(like)
        return self.update_sums[destination]

    def add(self, other: "CallResults", like: Weights) -> None:
        for destination, update_sum in other.update_sums.items():
            self.sum_at(destination, like).add(update_sum)
        if self.diversity and other.diversity:
            self.diversity.merge(other.diversity)
        self.clients_without_delta += other.clients_without_delta
        add_sums(self.sums, other.sums)
        for stage, sums in other.stage_sums.items():
            add_sums(self.stage_sums.setdefault(stage, {}), sums)
        for stage, notes in other.stage_notes.items():
            all_notes = self.stage_notes.get(stage, {}) | notes
            self.stage_notes[stage] = dict(sorted(all_notes.items()))
        self.reports.add(other.reports)

    # A large model's vectors are added where they lie in the object store, or by other tasks.

    def detach_vectors(self) -> PartialSum:
        """Take out the model-sized sums, and leave empty vectors in their place."""
        vectors: dict[tuple[str, Any], Tensor] = {}
        for name in [name for name, value in self.sums.items() if isinstance(value, Tensor)]:
            vectors["sums", name] = self.sums.pop(name)
        for destination, update_sum in self.update_sums.items():
            vectors["delta", destination] = update_sum.delta.total()
            update_sum.delta = DeltaSum(update_sum.delta.vector.new_empty(0))
        if self.diversity:
            for name in ("total", "directions"):
                vectors["diversity", name] = getattr(self.diversity, name)
                setattr(self.diversity, name, vectors["diversity", name].new_empty(0))
        return {key: vector.cpu().numpy() for key, vector in vectors.items()}

    def add_vectors(self, partial_sum: PartialSum) -> None:
        """Add the vectors that were detached from one group's results, without copying them first."""
        for (kind, name), values in partial_sum.items():
            if kind == "sums":
                add_sums(self.sums, {name: torch.tensor(values)})
                continue
            total = self.update_sums[name].delta.vector if kind == "delta" else getattr(self.diversity, name)
            np.add(total.numpy(), values, out=total.numpy())

    def attach_vectors(self, partial_sum: PartialSum, dtype: torch.dtype) -> None:
        """Take the total of all the groups' detached vectors in place of empty ones."""
        for (kind, name), values in partial_sum.items():
            vector = torch.tensor(values)
            if kind == "sums":
                add_sums(self.sums, {name: vector})
            elif kind == "delta":
                self.update_sums[name].delta = DeltaSum(vector.to(dtype))
            else:
                setattr(self.diversity, name, vector.to(dtype))


@dataclass
class GroupOutput:
    """What a group's job returns: its results, and what the coordinator writes to disk without adding it."""

    results: CallResults
    new_states: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)
    """The clients' encoded states, by kind and client."""
    single_updates: list[SingleUpdate] = field(default_factory=list)
    has_uploads: bool = False
