"""What a method's hooks receive and return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from raysim.core.vector_file import FiledVector
from raysim.core.weights import Weights
from raysim.training.client import Client
from raysim.training.requests import Trained
from raysim.training.worker_model import WorkerModel

Destination = int | str
"""The key of a sum of deltas: the server, an edge server or a client."""
SERVER: Destination = "server"

GLOBAL_MODEL = "global"
"""The name of the run's model."""
CLIENT_MODEL = "client"
"""The name of the model that clients train, where that is another one."""


@dataclass(frozen=True)
class ClientUpdate:
    """What one client hands back."""

    trained: Trained | None = None
    """Its `delta` and its buffers go through the stages to the aggregation rule. None sends no delta."""
    state: Any = None
    """The client's new state. None keeps the one that was passed in."""
    weight: float | None = None
    """The delta's weight in the mean; with 0 its buffers do not count either. By default `server.weighting` decides."""
    scale: float = 1.0
    """Multiplies the delta before any stage, but not in the diagnostics."""
    sums: Mapping[str, Tensor | float] = field(default_factory=dict)
    """Values of which the server needs only the cohort's sum."""
    upload: Any = None
    """What the server needs from each client singly. Unlike sums, this takes memory for the whole cohort."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Values that are recorded as means over the clients that report them."""
    bytes_up: int | None = None
    """Replaces the counted size of what was sent."""
    bytes_down: int | None = None
    """Replaces the counted size of what was received."""
    derived: Callable[[Tensor], Mapping[str, Tensor | float]] | None = None
    """Further `sums`, which the server works out from the delta as it arrives. They cost no bytes."""
    to: Destination | Mapping[Any, float] = SERVER
    """The key in `Round.means` that the delta goes to; or several keys, each with the delta's weight there."""

    def weight_for(self, client: Client) -> float:
        """For raysim: return the delta's weight. With several destinations, each one's weight multiplies it."""
        if self.weight is not None:
            return float(self.weight)
        return 1 if isinstance(self.to, Mapping) else client.mean_weight

    def buffer_weight_for(self, client: Client) -> float:
        """For raysim: return the weight of the client's running statistics, which `weight` can only turn off."""
        if self.weight == 0:
            return 0
        return 1 if isinstance(self.to, Mapping) else client.mean_weight


class _VectorField:
    """A field that may hold a `FiledVector`, and maps that into memory whenever it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Tensor:
        if instance is None:
            raise AttributeError(self._name)  # This tells `dataclass` that the field has no default.
        vector: Tensor | FiledVector = vars(instance)[self._name]
        return vector.open() if isinstance(vector, FiledVector) else vector

    def __set__(self, instance: Any, vector: Tensor | FiledVector) -> None:
        vars(instance)[self._name] = vector


@dataclass(frozen=True)
class Aggregate:
    """The updates that were sent to one destination, combined by the aggregation rule."""

    delta: _VectorField = _VectorField()
    """By default Σ weight·scale·delta / Σ weight. It is zero outside `Algorithm.sends`.

    Where a call has many destinations, it lies on disk, and takes memory only while it is held.
    """
    weight: float  # type: ignore[misc]
    """Σ weight."""
    clients: list[int]  # type: ignore[misc]
    statistics: Tensor | None = None
    """The aggregate of the clients' floating-point buffers, or None where buffers are not combined."""
    counters: Tensor | None = None
    """The largest of the clients' integer buffers, or None likewise."""

    def applied_to(self, weights: Weights) -> Weights:
        """Return FedAvg's step from `weights`: their parameters less the delta, with the aggregate's buffers."""
        return self.with_buffers(weights.with_parameters(weights.parameters - self.delta))

    @classmethod
    def weighted_mean(cls, aggregates: Sequence["Aggregate"]) -> "Aggregate":
        """Return the mean of several aggregates, each weighted by its `weight`."""
        total = sum(aggregate.weight for aggregate in aggregates)
        delta = torch.zeros_like(aggregates[0].delta)
        for aggregate in aggregates:
            delta.add_(aggregate.delta, alpha=aggregate.weight / (total or 1))
        clients = sorted({client for aggregate in aggregates for client in aggregate.clients})

        statistics = []
        counters = []
        weights = []
        for aggregate in aggregates:
            if aggregate.weight and aggregate.statistics is not None and aggregate.counters is not None:
                statistics.append(aggregate.statistics)
                counters.append(aggregate.counters)
                weights.append(aggregate.weight)
        if not weights:
            return cls(delta, total, clients)
        rows = torch.stack(statistics)
        shares = torch.tensor(weights, dtype=torch.float64, device=rows.device) / sum(weights)
        mean_statistics = (rows.double() * shares[:, None]).sum(dim=0).to(rows.dtype)
        return cls(delta, total, clients, mean_statistics, torch.stack(counters).amax(dim=0))

    def with_buffers(self, weights: Weights) -> Weights:
        """Return the parameters of `weights` with the aggregate's buffers."""
        if self.statistics is None or self.counters is None:
            return weights
        return replace(weights, statistics=self.statistics, counters=self.counters)


@dataclass(frozen=True)
class Round:
    """What the server knows once the cohort has trained: the result of `Server.train`."""

    number: int
    cohort: list[int]
    """The clients whose updates count. Under privacy it is empty, since the bound needs that kept from the server."""
    weights: Weights
    """The call's `start` if that was one model, and otherwise the model that the round started from."""
    mean_delta: Tensor
    """The aggregate at the server: by default Σ weight·scale·delta / Σ weight. It is zero outside `Algorithm.sends`.

    If all the deltas went elsewhere, it is the weighted mean of `means`.
    """
    weight: float
    """Σ weight of that aggregate; under privacy, the expected cohort."""
    sums: Mapping[str, Any]
    uploads: Mapping[int, Any]
    """The clients' uploads, in the order of their ids."""
    model: WorkerModel | None = None
    """The worker's copy of the run's model, in an `update_server` under `Algorithm.server_trains`."""
    statistics: Tensor | None = None
    """The aggregate of the clients' floating-point buffers."""
    public: Client | None = None
    """`data.public` as a client, in an `update_server` under `Algorithm.server_trains`."""
    means: Mapping[Any, Aggregate] = field(default_factory=dict)
    """An aggregate for each key that clients have named in `ClientUpdate.to`, in the order of the keys."""

    @property
    def is_empty(self) -> bool:
        """Whether no update has arrived, so that there is nothing to step with."""
        return not (self.cohort or self.weight)


@dataclass(frozen=True)
class ServerUpdate:
    """What `Algorithm.update_server` and `Algorithm.run_round` return."""

    model: Tensor | Weights
    """The new parameters, which get the cohort's aggregate buffers; or the new weights in full."""
    state: Any = None
    """The server's new state. None keeps the one that was passed in."""
    replies: Mapping[int, Any] = field(default_factory=dict)
    """Values that are kept for these clients, as `Client.reply` in their later rounds."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    statistics: Tensor | None = None
    """Running statistics in place of `Round.statistics`, for an aggregation rule of the method's own."""


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate. The results of candidates that share a prefix are averaged."""

    weights: Weights
    prefix: str = ""
    is_client_model: bool = False
    """Whether the weights are of the model that clients train, and not of the run's."""
    model: str | None = None
    """The name of any other of `Algorithm.models` that the weights are of."""
