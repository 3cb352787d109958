"""Gossip (Lian et al. 2017): there is no server, and each client averages its model with its neighbours'.

plain         yᵢ trains from xᵢ;   xᵢ ← Σⱼ Wᵢⱼ·yⱼ, where Wᵢⱼ = 1/(1 + max(deg i, deg j)) and Wᵢᵢ takes the rest
tracking      x ← W·(y + c);   c ← W·(c + u) − u, where u = y − x
compressed    x̂ᵢ ← x̂ᵢ + C(yᵢ − x̂ᵢ);   xᵢ ← yᵢ + step·Σⱼ Wᵢⱼ·(x̂ⱼ − x̂ᵢ)      (CHOCO, Koloskova et al. 2019)

The run's model is the mean of the xᵢ, which no client has. The round's server only stands in for the network. It mixes
one client at a time, and keeps each xᵢ on disk as that client's reply.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

import raysim
from raysim.algorithms.shapes import _graphs
from raysim.algorithms.shapes._exchanges import ChocoExchange, Exchange, PlainExchange, TrackingExchange, Vectors

_NO_SERVER = "gossip has no server, so it cannot work with {}."
_CACHED_OFFERS = 8


class Gossip(raysim.Algorithm):
    class Settings(raysim.Settings):
        topology: str | list[tuple[int | str, int | str]] = "ring"
        """`ring`, `torus`, `complete`, `regular`, `exponential`, a CSV file of pairs of clients, or a list of pairs."""
        degree: raysim.Count | None = None
        """Each client's neighbours on a `regular` graph. By default 4."""
        redraw: bool = False
        """Draw a new `regular` graph in every round."""
        tracking: bool = False
        """Gradient tracking, which corrects for skewed data, and doubles the traffic."""
        step: Annotated[float, Field(gt=0, le=1), raysim.Range(0.01, 1, needs=raysim.Effect.COMPRESSES)] = 1.0
        """Under compression, how far a client moves to its neighbours' public copies."""

    traits = raysim.Traits(
        ignores=("server.weighting",),
        requires={"server.cohort": 1.0},
        defaults={"compression.error_feedback": True, "resources.fan_in": 0},
        features=(raysim.Effect.DESTINATIONS,),
        fixed_destinations=True,
        refuses={
            raysim.Effect.READS_SINGLE_UPDATES: _NO_SERVER,
            raysim.Effect.CHOSEN_COHORT: _NO_SERVER,
            raysim.Effect.OVER_SELECTION: _NO_SERVER,
            raysim.Effect.ASYNCHRONY: _NO_SERVER,
            raysim.Effect.NO_ERROR_FEEDBACK: "under gossip, {} needs error_feedback, or the public copies drift away.",
        },
    )
    draws_globally = False
    fixed_work = True
    metric_titles = {"consensus_distance": "Consensus distance", "spectral_gap": "Spectral gap of the mixing matrix"}

    def check_model(self, module: nn.Module) -> None:
        self._is_compressed = self.setup.has_effect(raysim.Effect.COMPRESSES)
        self._check_settings()
        is_listed = self.settings.topology not in ("complete", "exponential")
        self._neighbours = self._link_clients(0) if is_listed else []

    def init_client(self, weights: raysim.Weights) -> Tensor | None:
        """Under compression a client keeps its last y, which is empty until it has trained."""
        return weights.parameters[:0] if self._is_compressed else None

    def personalize(self, client: raysim.Client, state: Tensor | None) -> raysim.Weights:
        if client.reply is None:  # nobody has trained yet
            return client.weights
        return raysim.Weights(client.reply["model"], client.reply["statistics"], client.reply["counters"])

    def train_client(self, client: raysim.Client, last_trained: Tensor | None) -> raysim.ClientUpdate:
        own = self.personalize(client, None)
        trained = client.train(own)
        parameters = trained.weights.parameters
        before = own.parameters if last_trained is None or not len(last_trained) else last_trained
        traffic = client.message[client.id]
        return raysim.ClientUpdate(
            replace(trained, delta=before - parameters),
            state=parameters if self._is_compressed else None,
            weight=1,
            to=client.id,
            bytes_up=traffic,
            bytes_down=traffic,
        )

    def run_round(self, server: raysim.Server, state: Any) -> raysim.ServerUpdate:
        matrix = self._make_matrix(server.round, server.cohort)
        results = server.train(self.train_client, self._count_traffic(matrix))
        consensus = _Consensus(server.weights)
        for client, vectors in self._mix(server, matrix, results):
            server.reply(client, vectors)
            consensus.add(vectors)
        for client in sorted(set(range(self.setup.clients)) - matrix.keys()):
            vectors = server.read_reply(client)
            if vectors is None:  # it has yet to train, and must not start from a later mean
                vectors = _as_vectors(server.weights)
                server.reply(client, vectors)
            consensus.add(vectors)
        metrics = {"consensus_distance": consensus.distance, "spectral_gap": _graphs.compute_spectral_gap(matrix)}
        return raysim.ServerUpdate(consensus.mean, metrics=metrics)

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        """It follows the round's graph, so `time_round` adds it."""
        return 0, 0

    def time_round(self, timing: raysim.RoundTiming) -> dict[int, float]:
        traffic = self._count_traffic(self._make_matrix(timing.round, sorted(timing.costs)))
        return {
            client: timing.seconds(client, cost.plus_bytes(traffic[client], traffic[client]))
            for client, (cost,) in timing.costs.items()
        }

    def stored_bytes(self) -> int:
        """The vectors that are kept for a client, and its delta until that has been mixed."""
        return (self._exchange_class.kept_vectors + 1) * self.setup.model_bytes

    def _mix(
        self, server: raysim.Server, matrix: _graphs.Matrix, results: raysim.Round
    ) -> Iterator[tuple[int, Vectors]]:
        """Yield each active client with its new vectors."""
        if self._is_compressed:
            exchange: Exchange = ChocoExchange(self.settings.step, self.initial_weights().parameters, server.read_state)
        else:
            exchange = TrackingExchange() if self.settings.tracking else PlainExchange()

        @lru_cache(_CACHED_OFFERS)
        def read_offer(client: int) -> Vectors:
            own = server.read_reply(client) or _as_vectors(server.weights)
            sent = results.means[client]
            statistics = own["statistics"] if sent.statistics is None else sent.statistics
            return exchange.offer(own, sent.delta) | {"statistics": statistics}

        last_row = None
        for client, row in matrix.items():
            if row is not last_row:
                mixed = _sum_weighted((weight, read_offer(other)) for other, weight in row.items())
                last_row = row
            sent = results.means[client]
            vectors = exchange.adopt(client, read_offer(client), mixed, partial(getattr, sent, "delta"))
            yield client, vectors | {"counters": sent.with_buffers(server.weights).counters}

    def _make_matrix(self, round_number: int, active: list[int]) -> _graphs.Matrix:
        if self.settings.topology == "complete":
            return _graphs.weigh_complete_graph(active)
        if self.settings.topology == "exponential":
            return _graphs.weigh_exponential_graph(self.setup.clients, active, round_number)
        return _graphs.weigh_links(
            self._link_clients(round_number) if self.settings.redraw else self._neighbours, active
        )

    def _link_clients(self, round_number: int) -> list[set[int]]:
        rng = self.rng("graph", round_number)
        return _graphs.link_clients(self.settings.topology, self.setup.clients, self.settings.degree or 4, rng)

    def _count_traffic(self, matrix: _graphs.Matrix) -> dict[int, int]:
        """Return each active client's bytes, in each direction."""
        if self._is_compressed:  # a neighbour that is away still needs every change to the public copy
            everyone = self.setup.clients - 1
            links = {client: len(self._neighbours[client]) if self._neighbours else everyone for client in matrix}
        else:
            links = {client: len(row) - 1 for client, row in matrix.items()}
        further_vectors = self._exchange_class.sent_vectors - 1
        message_bytes = self.setup.update_bytes + further_vectors * self.initial_weights().parameters.nbytes
        return {client: count * message_bytes for client, count in links.items()}

    @property
    def _exchange_class(self) -> type[Exchange]:
        if self._is_compressed:
            return ChocoExchange
        return TrackingExchange if self.settings.tracking else PlainExchange

    def _check_settings(self) -> None:
        settings = self.settings
        if isinstance(settings.topology, str) and settings.topology not in _graphs.TOPOLOGIES:
            raise raysim.ConfigError(
                f"algorithm.topology: {settings.topology!r} is none of {', '.join(_graphs.TOPOLOGIES)}, "
                "and is no .csv file."
            )
        if any(isinstance(client, str) for pair in settings.topology if isinstance(pair, tuple) for client in pair):
            raise raysim.ConfigError(
                "algorithm.topology: a list takes the clients' numbers. A CSV file takes their names."
            )
        if settings.topology != "regular" and (settings.degree or settings.redraw):
            key = "algorithm.degree" if settings.degree else "algorithm.redraw"
            raise raysim.ConfigError(f"{key}: it would be ignored without algorithm.topology=regular.")
        if not self._is_compressed:
            if settings.step != 1:
                raise raysim.ConfigError("algorithm.step: it would be ignored without compression.")
        elif settings.redraw or settings.topology == "exponential":
            raise raysim.ConfigError("compression: a client's neighbours hold its public copy, so they cannot change.")
        elif settings.tracking:
            raise raysim.ConfigError("algorithm.tracking: its corrections have no public copies, so no compression.")
        elif self.setup.has_effect(raysim.Effect.ALTERS_UPDATES):
            raise raysim.ConfigError(
                "compression: under gossip, what is compressed is a change to a public copy, and not a client's "
                "update. So it goes with neither privacy nor an attack."
            )


class _Consensus:
    """The mean x̄ of the clients' models, and the mean of ‖xᵢ − x̄‖². It adds up differences from the last mean."""

    def __init__(self, last_mean: raysim.Weights) -> None:
        self._last_mean = last_mean
        self._count = 0
        self._differences = torch.zeros_like(last_mean.parameters, dtype=torch.float64)
        self._squares = 0.0
        self._statistics = torch.zeros_like(last_mean.statistics, dtype=torch.float64)
        self._counters = last_mean.counters

    def add(self, vectors: Vectors) -> None:
        self._count += 1
        self._statistics += vectors["statistics"]
        self._counters = torch.maximum(self._counters, vectors["counters"])
        if vectors["model"] is not self._last_mean.parameters:
            difference = (vectors["model"] - self._last_mean.parameters).double()
            self._differences += difference
            self._squares += float(difference.dot(difference))

    @property
    def mean(self) -> raysim.Weights:
        last = self._last_mean
        parameters = (last.parameters + self._differences / self._count).to(last.parameters)
        return raysim.Weights(parameters, (self._statistics / self._count).to(last.statistics), self._counters)

    @property
    def distance(self) -> float:
        shift = self._differences / self._count
        return max(0.0, self._squares / self._count - float(shift.dot(shift)))


def _as_vectors(weights: raysim.Weights) -> Vectors:
    return {"model": weights.parameters, "statistics": weights.statistics, "counters": weights.counters}


def _sum_weighted(terms: Iterator[tuple[float, Vectors]]) -> Vectors:
    first_weight, first = next(terms)
    total = {name: first_weight * vector for name, vector in first.items()}
    for weight, vectors in terms:
        for name, vector in vectors.items():
            total[name].add_(vector, alpha=weight)
    return total
