"""The four Dirichlet partitions. Each returns the client of every example.

Shares are kept as logarithms of gamma variates, so that no α underflows.
"""

import numpy as np

from raysim.config.data_schema import PartitionConfig
from raysim.data.clients import grouping

_CHUNK_VALUES = 1 << 22


def dirichlet(labels: np.ndarray, clients: int, config: PartitionConfig, rng: np.random.Generator) -> np.ndarray:
    _, labels = np.unique(labels, return_inverse=True)
    by_class = grouping.members(labels, rng)
    log_shares = _log_gamma(config.alpha, (clients, len(by_class)), rng)
    if config.scheme in ("balanced", "sequential"):
        turns = grouping.owners_from_sizes(_sizes(len(labels), clients, config.size_sigma, rng))
        if config.scheme == "balanced":
            turns = _interleaved(turns, rng)
        drawn = _draw_until_exhausted(turns, log_shares, np.bincount(labels), rng)
        owners = np.empty(len(labels), dtype=np.int64)
        owners[np.concatenate(by_class)] = turns[np.argsort(drawn, kind="stable")]
        return owners

    if config.scheme == "per_client":
        log_shares -= log_shares.max(axis=1, keepdims=True)
        log_shares -= np.log(np.exp(log_shares).sum(axis=1, keepdims=True))
    owners = np.empty(len(labels), dtype=np.int64)
    for examples, column in zip(by_class, log_shares.T, strict=True):
        counts = grouping.apportion(len(examples), np.exp(column - column.max()))
        owners[examples] = grouping.owners_from_sizes(counts)
    return _without_empty_clients(owners, clients, rng)


def _log_gamma(alpha: float, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Gamma(α) has the law of Gamma(α + 1)·U^(1/α)."""
    alpha = min(max(alpha, 1e-300), 1e300)
    return np.log(rng.standard_gamma(alpha + 1, shape)) - rng.standard_exponential(shape) / alpha


def _sizes(total: int, clients: int, sigma: float, rng: np.random.Generator) -> np.ndarray:
    if not sigma:
        return grouping.even_sizes(total, clients)
    logs = rng.normal(0, sigma, clients)
    return 1 + grouping.apportion(total - clients, np.exp(logs - logs.max()))


def _interleaved(turns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each turn goes to a random client that is not yet full: the order of their Poisson arrivals."""
    clock = rng.standard_exponential(len(turns)).cumsum()
    sizes = np.bincount(turns)
    starts = np.concatenate([[0.0], clock[sizes.cumsum()[:-1] - 1]])
    return turns[np.argsort(clock - starts[turns], kind="stable")]


def _draw_until_exhausted(
    turns: np.ndarray, log_shares: np.ndarray, stock: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The class taken at each turn, where a class that runs out leaves the draw.

    All turns draw at once. When a class runs out, only the later turns that chose it draw again,
    which gives the same law as renormalising turn by turn.
    """
    is_open = np.ones(len(stock), dtype=bool)
    drawn = _draw(turns, log_shares, is_open, rng)
    while (over := np.flatnonzero(np.bincount(drawn, minlength=len(stock)) > stock)).size:
        order = np.argsort(drawn.astype(np.min_scalar_type(len(stock))), kind="stable")
        starts = np.searchsorted(drawn[order], np.arange(len(stock) + 1))
        exhausted = over[order[starts[over] + stock[over]].argmin()]
        is_open[exhausted] = False
        late = order[starts[exhausted] + stock[exhausted] : starts[exhausted + 1]]
        drawn[late] = _draw(turns[late], log_shares, is_open, rng)
    return drawn


def _draw(turns: np.ndarray, log_shares: np.ndarray, is_open: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    classes = np.flatnonzero(is_open)
    drawn = []
    for chunk in np.array_split(turns, 1 + len(turns) * len(is_open) // _CHUNK_VALUES):
        logs = log_shares[chunk][:, classes]
        cumulative = np.exp(logs - logs.max(axis=1, keepdims=True)).cumsum(axis=1)
        points = rng.random((len(chunk), 1)) * cumulative[:, -1:]
        drawn.append(classes[(cumulative[:, :-1] <= points).sum(axis=1)])
    return np.concatenate(drawn)


def _without_empty_clients(owners: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Each empty client takes one example from whichever client is then the largest."""
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    if empty.size:
        ranks = grouping.random_rank_in_group(owners, rng)
        owners[np.argsort(ranks, kind="stable")[-empty.size :]] = empty
    return owners
