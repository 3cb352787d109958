"""Seeded subsets of rows: held-out data and limits."""

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.randomness import derive_seed, generator
from raysim.data.caching.decoded import NO_CLIENT
from raysim.data.clients import grouping


def hold_out(
    rows: np.ndarray, clients: np.ndarray | None, key: str, data: DataConfig, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split `rows` into those kept and the share `data.<key>`. Every client that is kept has an example.

    With `classes`, by row of the data, each keeps its share to within one example.
    """
    share = getattr(data, key)
    rng = generator(data.seed, "holdout", key)
    owners = np.zeros(len(rows), dtype=np.int64) if clients is None else clients[rows]
    if data.holdout == "clients":
        if clients is None:
            raise DataError("data.holdout: holding out whole clients needs a client column, data.client.")
        present = np.unique(owners)
        count = min(max(1, round(share * len(present))), len(present) - 1)
        is_held = np.isin(owners, rng.choice(present, count, replace=False))
    else:
        sizes = np.bincount(owners)
        # Rounding the running total keeps the overall share, however small the clients are.
        counts = np.minimum(grouping.apportion(max(1, round(share * len(rows))), sizes), sizes - 1)
        if classes is None:
            is_held = grouping.random_rank_in_group(owners, rng) < counts[owners]
        else:
            is_held = _evenly_spaced(owners, classes[rows], counts, rng)
    if not is_held.any():
        hint = "" if clients is None else " Try the other value of data.holdout."
        raise DataError(f"data.{key}: there is too little data to hold any out and keep some.{hint}")
    return rows[~is_held], rows[is_held]


def hold_out_separately(
    rows: np.ndarray, clients: np.ndarray | None, key: str, data: DataConfig, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split as `hold_out` does, but so that no client's rows affect which of another's are held out."""
    if clients is None or data.holdout == "clients":
        return hold_out(rows, clients, key, data, classes)
    share = getattr(data, key)
    seed = derive_seed(data.seed, "holdout", key)
    owners = clients[rows]
    places = grouping.rank_in_group(owners, np.argsort(owners, kind="stable"))
    shuffled = grouping.hashed_uniform(seed, owners, places + 1)
    strata = np.zeros(len(rows)) if classes is None else classes[rows]
    ranks = grouping.rank_in_group(owners, np.lexsort((shuffled, strata, owners)))
    # Every 1/share-th example is held out. A random start keeps the overall share, however small the clients are.
    passed = ranks * share + grouping.hashed_uniform(seed, owners, np.zeros_like(owners))
    is_held = np.floor(passed + share) > np.floor(passed)
    keeps_none = np.bincount(owners, ~is_held) == 0
    is_held &= ~(keeps_none[owners] & (ranks == 0))
    if not is_held.any():
        raise DataError(f"data.{key}: there is too little data to hold any out and keep some.")
    return rows[~is_held], rows[is_held]


def _evenly_spaced(owners: np.ndarray, classes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`counts` of each owner's examples, at equal steps along them in the order of their classes."""
    sizes, order = np.bincount(owners), grouping.shuffled_by_group(owners * (classes.max() + 1) + classes, rng)
    ranks = grouping.rank_in_group(owners, order)
    passed = ranks * counts[owners] + rng.integers(np.maximum(sizes, 1))[owners]
    return np.asarray((passed + counts[owners]) // sizes[owners] > passed // sizes[owners])


def first_of_each(rows: np.ndarray, clients: np.ndarray | None, limit: int | None) -> np.ndarray:
    if clients is None or limit is None:
        return rows
    owners = clients[rows]
    order = np.argsort(owners, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(owners[order], owners[order])
    return rows[(ranks < limit) | (owners == NO_CLIENT)]


def sample(rows: np.ndarray, limit: int | None, rng: np.random.Generator) -> np.ndarray:
    if limit is None or limit >= len(rows):
        return rows
    return rows[np.sort(rng.choice(len(rows), limit, replace=False))]


def limit_training(rows: np.ndarray, clients: np.ndarray | None, data: DataConfig) -> np.ndarray:
    rng = generator(data.seed, "limit")
    if clients is None or data.limit is None:
        return sample(rows, data.limit, rng)
    sizes = np.bincount(clients[rows])
    fitting = rng.permutation(np.flatnonzero((sizes > 0) & (sizes <= data.limit)))
    if not fitting.size:
        raise DataError(
            f"data.limit: {data.limit} is below the smallest client, which has {sizes[sizes > 0].min()} examples."
        )
    return rows[np.isin(clients[rows], fitting[sizes[fitting].cumsum() <= data.limit])]
