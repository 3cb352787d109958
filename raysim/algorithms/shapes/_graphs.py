"""Gossip's graphs, and the mixing matrix W of each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import raysim

Matrix = dict[int, dict[int, float]]
"""The entries of W that are not zero, by row and then by column. Equal rows may be one object."""

TOPOLOGIES = ("ring", "torus", "complete", "regular", "exponential")
_LEAST_TORUS_SIDE = 3
# The spectral gap needs the whole matrix, and time with the cube of its side.
_MOST_CLIENTS_WITH_GAP = 2000


def link_clients(topology: Any, clients: int, degree: int, rng: np.random.Generator) -> list[set[int]]:
    """Return each client's neighbours on a ring, on a torus, on a regular graph, or by a list of pairs."""
    import networkx  # which is slow to import

    graph = networkx.empty_graph(clients)
    if topology == "regular":
        _check_degree(clients, degree)
        while not networkx.is_connected(graph):
            graph = networkx.random_regular_graph(degree, clients, int(rng.integers(1 << 62)))
    elif topology == "ring":
        graph.add_edges_from((client, (client + 1) % clients) for client in range(clients) if clients > 1)
    else:
        graph.add_edges_from(_list_torus_pairs(clients) if topology == "torus" else _check_pairs(topology, clients))
    if not networkx.is_connected(graph):
        apart = min(graph.nodes - networkx.node_connected_component(graph, 0))
        raise raysim.ConfigError(
            f"algorithm.topology: the graph is not connected. No path leads from client number 0 to number {apart}."
        )
    return [set(graph[client]) for client in range(clients)]


def weigh_links(neighbours: Sequence[set[int]], active: list[int]) -> Matrix:
    """Return the Metropolis weights among the active clients."""
    active_set = set(active)
    links = {client: sorted(neighbours[client] & active_set) for client in active}
    matrix = {}
    for client, others in links.items():
        row = {other: 1 / (1 + max(len(others), len(links[other]))) for other in others}
        matrix[client] = {client: 1 - math.fsum(row.values())} | row
    return matrix


def weigh_complete_graph(active: list[int]) -> Matrix:
    return dict.fromkeys(active, dict.fromkeys(active, 1 / len(active)))


def weigh_exponential_graph(clients: int, active: list[int], round_number: int) -> Matrix:
    """Each client takes half from the one a stride before it, or from the next such that is active.

    So each also gives away half, which keeps the mean.
    """
    stride = 1 << (round_number - 1) % max(1, (clients - 1).bit_length())
    active_set = set(active)
    matrix = {}
    for client in active:
        source = (client - stride) % clients
        while source not in active_set:
            source = (source - stride) % clients
        matrix[client] = {client: 1.0} if source == client else {client: 0.5, source: 0.5}
    return matrix


def compute_spectral_gap(matrix: Matrix) -> float:
    """Return 1 − |λ₂(W)|, or NaN for a matrix that is too large."""
    first_row = next(iter(matrix.values()))
    if all(row is first_row for row in matrix.values()):
        return 1.0
    if len(matrix) > _MOST_CLIENTS_WITH_GAP:
        return math.nan
    place_of = {client: place for place, client in enumerate(matrix)}
    array = np.zeros((len(matrix), len(matrix)))
    for client, row in matrix.items():
        array[place_of[client], [place_of[other] for other in row]] = list(row.values())
    dense = torch.from_numpy(array)
    eigenvalues = torch.linalg.eigvalsh(dense) if dense.equal(dense.T) else torch.linalg.eigvals(dense)
    return max(0.0, 1 - float(eigenvalues.abs().sort().values[-2]))


def _list_torus_pairs(clients: int) -> list[tuple[int, int]]:
    side = math.isqrt(clients)
    if side * side != clients or side < _LEAST_TORUS_SIDE:
        raise raysim.ConfigError(
            f"algorithm.topology: a torus needs 9, 16, 25, ... clients, and there are {clients:,}."
        )
    along_rows = [(client, client - client % side + (client + 1) % side) for client in range(clients)]
    along_columns = [(client, (client + side) % clients) for client in range(clients)]
    return along_rows + along_columns


def _check_degree(clients: int, degree: int) -> None:
    if degree >= clients or degree * clients % 2 or (degree == 1 and clients > 2):
        raise raysim.ConfigError(
            f"algorithm.degree: no connected graph gives each of {clients:,} clients {degree} neighbours. The degree "
            "must be from 2 and below the number of clients, and one of the two must be even."
        )


def _check_pairs(pairs: Sequence[Sequence[int]], clients: int) -> Sequence[Sequence[int]]:
    for first, second in pairs:
        if first == second or not (0 <= first < clients and 0 <= second < clients):
            raise raysim.ConfigError(
                f"algorithm.topology: [{first}, {second}] is no pair of two of the clients 0 to {clients - 1}."
            )
    return pairs
