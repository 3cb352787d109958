"""Cutting examples into clients. Every scheme gives each example one client and leaves no client empty."""

import numpy as np

from raysim.config.data_schema import PartitionConfig
from raysim.core.errors import ConfigError
from raysim.data.clients import grouping
from raysim.data.clients.dirichlet import dirichlet


def assign(labels: np.ndarray, clients: int, config: PartitionConfig, rng: np.random.Generator) -> np.ndarray:
    """The client of each example, under a scheme other than `natural` and `file`."""
    if config.kind == "iid":
        return rng.permutation(grouping.owners_from_sizes(grouping.even_sizes(len(labels), clients)))
    if config.kind == "dirichlet":
        return dirichlet(labels, clients, config, rng)
    if config.kind == "quantity":
        return rng.permutation(grouping.owners_from_sizes(_skewed_sizes(len(labels), clients, config, rng)))
    if config.kind == "classes":
        return _by_classes(labels, clients, config.classes_per_client, rng)

    shards = min(clients * config.shards_per_client, len(labels))
    if config.kind == "shards":
        counts = grouping.even_sizes(shards, clients)
    else:
        counts = _unbalanced_counts(shards, clients, rng)
    shard_owners = rng.permutation(grouping.owners_from_sizes(counts))
    owners = np.empty(len(labels), dtype=np.int64)
    owners[np.argsort(labels, kind="stable")] = np.repeat(shard_owners, grouping.even_sizes(len(labels), shards))
    return owners


def assign_alike(
    classes: np.ndarray, train_classes: np.ndarray, train_owners: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Deal out held-out examples so that each client's classes follow those of its training data."""
    owners = np.empty(len(classes), dtype=np.int64)
    for label, examples in enumerate(grouping.members(classes, rng)):
        holders = train_owners[train_classes == label]
        holders = np.sort(holders if holders.size else train_owners)
        owners[examples] = holders[((np.arange(len(examples)) + 0.5) * len(holders) / len(examples)).astype(int)]
    return owners


def _skewed_sizes(total: int, clients: int, config: PartitionConfig, rng: np.random.Generator) -> np.ndarray:
    """One example each, and the rest by largest remainders."""
    if config.sizes and len(config.sizes) != clients:
        raise ConfigError(f"partition.sizes: has {len(config.sizes)} shares, and partition.clients is {clients}.")
    shares = np.array(config.sizes) if config.sizes else rng.dirichlet(np.full(clients, min(config.alpha, 1e12)))
    exact = (total - clients) * shares / shares.sum()
    sizes = 1 + exact.astype(np.int64)
    sizes[np.argsort(-(exact % 1), kind="stable")[: total - sizes.sum()]] += 1
    return sizes


def _by_classes(labels: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Each client takes the classes that have the fewest holders so far."""
    members = [examples for examples in grouping.members(labels, rng) if len(examples)]
    if not each <= len(members) <= clients * each:
        raise ConfigError(
            f"partition.classes_per_client: {clients:,} clients cannot share {len(members):,} classes with {each} each."
        )
    holders: list[list[int]] = [[] for _ in members]
    counts = np.zeros(len(members))
    for client in range(clients):
        for chosen in np.argsort(counts + rng.random(len(counts)))[:each]:
            holders[chosen].append(client)
            counts[chosen] += 1
    owners = np.empty(len(labels), np.int64)
    for examples, own in zip(members, holders, strict=True):
        if len(examples) < len(own):
            raise ConfigError(
                f"partition.classes_per_client: class {labels[examples[0]]} has {len(examples):,} examples for its "
                f"{len(own):,} holders. Lower that, or the number of clients."
            )
        owners[examples] = np.repeat(own, grouping.even_sizes(len(examples), len(own)))
    return owners


def _unbalanced_counts(shards: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Shards a client, in proportion to a draw from 1 to 20, as in Cagnasso, Galilei and Vergaro's code."""
    draws = rng.integers(1, 21, clients)
    counts = np.round(shards * draws / draws.sum()).astype(np.int64)
    owed = int((counts == 0).sum())
    counts = np.maximum(counts, 1)
    while owed and (donors := np.flatnonzero(counts > 1)).size:
        taken = rng.choice(donors, min(owed, donors.size), replace=False)
        counts[taken] -= 1
        owed -= len(taken)
    counts = 1 + np.diff(np.minimum((counts - 1).cumsum(), shards - clients), prepend=0)
    counts[counts.argmin()] += shards - counts.sum()
    return counts
