"""A partition in numbers, for tables and figures."""

from dataclasses import dataclass

import numpy as np

from raysim.data.clients import grouping
from raysim.data.clients.layout import Layout

SHOWN_CLIENTS = 400


@dataclass(frozen=True)
class PartitionSummary:
    clients: int
    examples: int
    size_mean: float
    size_std: float
    classes_mean: float
    classes_std: float
    class_names: list[str]
    counts: list[list[int]]
    """Examples by class for the first clients; one column for a regression."""
    client_names: list[str] | None = None
    """Of those, unless they count from 0."""


def classes_by_client(layout: Layout) -> np.ndarray:
    """How many classes each client holds; 0 for a regression."""
    if not layout.data.classes:
        return np.zeros(layout.index.clients, dtype=np.int64)
    count = len(layout.data.classes)
    pairs = np.unique(grouping.owners_from_sizes(layout.sizes) * count + layout.labels)
    return np.bincount(pairs // count)


def summarize(layout: Layout) -> PartitionSummary:
    sizes, classes = layout.sizes, classes_by_client(layout)
    names = layout.data.classes or []
    shown = sizes[:SHOWN_CLIENTS]
    counts = shown[:, None]
    if names:
        counts = np.zeros((len(shown), len(names)), dtype=np.int64)
        np.add.at(counts, (grouping.owners_from_sizes(shown), layout.labels[: shown.sum()]), 1)
    called = layout.client_names()[:SHOWN_CLIENTS]
    clients = None if called == list(range(len(called))) else list(map(str, called))
    spreads = (*_mean_and_std(sizes), *_mean_and_std(classes))
    return PartitionSummary(len(sizes), len(layout.rows), *spreads, names, counts.tolist(), clients)


def _mean_and_std(values: np.ndarray) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else 0.0
