"""HierFAVG (Liu et al. 2019): edge servers average their own clients R times before the server does.

edge e   z_e ← x;   R times: its clients train from z_e, and z_e ← z_e − (their mean Δ)
server   G = Σ P_e·(x − z_e) goes to the server optimizer, where P_e is the edge's share of the cohort's weight

A config asks for it with `hierarchy`, around any method that sends a plain update.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from torch import nn

import raysim

_EDGE_TITLE = {"edge_bytes": "Bytes between the edge servers and the server"}


@cache
def add_edge_servers(method: type[raysim.Algorithm]) -> type[raysim.Algorithm]:
    """Return a class with the clients and the server optimizer of `method`, and the round of `Hierarchy`."""
    attributes = {
        "__module__": method.__module__,
        "traits": method.traits.but(fixed_destinations=True),
        "metric_titles": {**method.metric_titles, **_EDGE_TITLE},
        "draws_globally": method.draws_globally,
        "fixed_work": method.fixed_work,
    }
    return type(method.__name__, (Hierarchy, method), attributes)


class Hierarchy:
    """The hooks that edge servers add to a method."""

    def check_model(self: Any, module: nn.Module) -> None:
        super().check_model(module)  # type: ignore[misc]
        self.train_calls = self.setup.config.hierarchy.rounds
        self._edge_of = _assign_edges(self.setup, self.rng("edges"))

    def train_for_edge(self: Any, client: raysim.Client, state: Any) -> raysim.ClientUpdate:
        update = self.train_client(client, state)
        if update.trained is None:
            return update
        if update.to != "server":
            raise raysim.ConfigError(f"hierarchy: {type(self).__name__} names destinations of its own.")
        return replace(update, to=int(self._edge_of[client.id]))

    def run_round(self: Any, server: raysim.Server, state: Any) -> raysim.ServerUpdate:
        if self.setup.config.hierarchy.rounds == 1 and self._edges_take_means:
            results = server.train(self.train_client)  # the mean of the edges' means is the clients' mean
        else:
            results = self._run_edge_rounds(server)
        update = raysim.ServerUpdate(server.weights) if results.is_empty else self.update_server(results, state)
        active_edges = len(set(self._edge_of[server.cohort]))
        return replace(update, metrics={**update.metrics, "edge_bytes": 2 * active_edges * self._transfer_bytes})

    def time_round(self: Any, timing: raysim.RoundTiming) -> dict[int, float]:
        """Each edge round waits for the edge's slowest client. The edges do not wait for each other."""
        settings = self.setup.config.hierarchy
        links = [bandwidth for bandwidth in (settings.edge_down, settings.edge_up) if bandwidth]
        transfer_seconds = sum(self._transfer_bytes / bandwidth for bandwidth in links)
        seconds_by_edge = defaultdict(list)
        for client, costs in timing.costs.items():
            seconds = [timing.seconds(client, cost) for cost in costs]
            # Under `fixed_work`, one cost stands for those of all the edge rounds.
            seconds_by_edge[self._edge_of[client]].append(np.resize(seconds, settings.rounds))
        ends = {edge: np.max(rows, axis=0).sum() + transfer_seconds for edge, rows in seconds_by_edge.items()}
        return {client: float(ends[self._edge_of[client]]) for client in timing.costs}

    def _run_edge_rounds(self: Any, server: raysim.Server) -> raysim.Round:
        """Return the results as the server gets them, in which each edge's delta is x − z_e."""
        edges: dict[int, raysim.Aggregate] = {}
        for _ in range(self.setup.config.hierarchy.rounds):
            models = {edge: aggregate.applied_to(server.weights) for edge, aggregate in edges.items()}
            start = {client: models.get(self._edge_of[client], server.weights) for client in server.cohort}
            results = server.train(self.train_for_edge, start=start if edges else None)
            for edge, latest in results.means.items():
                edges[edge] = replace(latest, delta=edges[edge].delta + latest.delta) if edge in edges else latest
        if not edges:
            return results
        overall = raysim.Aggregate.weighted_mean(list(edges.values()))
        return replace(results, mean_delta=overall.delta, weight=overall.weight, means={})

    @cached_property
    def _edges_take_means(self: Any) -> bool:
        return not self.setup.has_effect(raysim.Effect.READS_SINGLE_UPDATES)

    @cached_property
    def _transfer_bytes(self: Any) -> int:
        """The size of what passes between an edge server and the server, in each direction."""
        sent = self.part(self.sends) if isinstance(self.sends, str) else self.sends
        return int(sent.take(self.initial_weights()).nbytes)


def _assign_edges(setup: raysim.Setup, rng: np.random.Generator) -> np.ndarray:
    """Return the number of each client's edge."""
    settings = setup.config.hierarchy
    if isinstance(settings.assign, list):
        if len(settings.assign) != setup.clients:
            raise raysim.ConfigError(
                f"hierarchy.assign: it lists {len(settings.assign):,} edges, for {setup.clients:,} clients."
            )
        names, numbers = np.unique(list(map(str, settings.assign)), return_inverse=True)
        if settings.edges not in (None, len(names)):
            raise raysim.ConfigError(f"hierarchy.edges: it is {settings.edges}, and hierarchy.assign has {len(names)}.")
        return numbers
    assert settings.edges is not None
    if settings.edges > setup.clients:
        raise raysim.ConfigError(f"hierarchy.edges: {settings.edges:,} are more than the {setup.clients:,} clients.")
    blocks = np.arange(setup.clients) * settings.edges // setup.clients
    return blocks if settings.assign == "ordered" else rng.permutation(blocks)
