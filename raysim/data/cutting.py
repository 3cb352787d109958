"""Giving the rows of each split to clients."""

from dataclasses import dataclass, replace

import numpy as np

from raysim.config.schema import Config
from raysim.core.errors import ConfigError
from raysim.core.notices import notify, some
from raysim.core.randomness import derive_seed, generator
from raysim.data.assignments import Assignment
from raysim.data.caching.decoded import NO_CLIENT, Decoded
from raysim.data.clients import grouping, partition
from raysim.data.clients.layout import Layout
from raysim.data.clients.skews import InputSkew, noisy_labels

DEFAULT_CLIENTS = 10
# Under these, a source's own test clients are replaced by as many of the same scheme.
_CUT_ANEW = ("iid", "dirichlet", "shards", "unbalanced_shards")


def with_population(config: Config, data: Decoded, training: np.ndarray) -> Config:
    if config.partition.kind in ("natural", "file"):
        return config
    clients = config.partition.clients or _natural_count(data, training) or DEFAULT_CLIENTS
    if clients > len(training):
        limited = " (see data.limit)" if config.data.limit else ""
        raise ConfigError(
            f"partition.clients: {clients:,} clients are more than the {len(training):,} training examples{limited}."
        )
    return config.filled("partition", clients=clients)


def without_clients_of(assignment: Assignment, rows: np.ndarray) -> Assignment:
    """Return the assignment without the clients that hold these rows."""
    kept = np.setdiff1d(np.arange(len(assignment.names)), assignment.owners[rows])
    owners = np.where(np.isin(assignment.owners, kept), np.searchsorted(kept, assignment.owners), NO_CLIENT)
    return Assignment(owners, [assignment.names[client] for client in kept])


def pooled_by_site(data: Decoded, rows: np.ndarray) -> Layout:
    """With results for the clients that the data names, if any."""
    if not _natural_count(data, rows):
        return Layout.pooled(data, rows)
    sites = _natural(data, rows)
    return replace(Layout.pooled(data, rows), owners=sites.owners_of(rows), names=sites.client_names())


@dataclass(frozen=True)
class Cutter:
    data: Decoded
    config: Config
    assignment: Assignment | None
    mask: str | None
    """As in `Description`."""

    def training(self, rows: np.ndarray) -> Layout:
        settings = self.config.partition
        if self.assignment and not self._assigns_as_named(self.assignment):
            owners, names = self.assignment.owners[rows], self.assignment.names
            layout = replace(Layout.by_owner(self.data, rows, owners, len(names)), names=names)
        else:
            layout = self._cut(rows, settings.clients, "train") if settings.clients else _natural(self.data, rows)
        if settings.skews_inputs:
            noise = settings.feature_noise and settings.feature_noise * (self.data.pixel_max or 1)
            skew = InputSkew(len(layout.sizes), settings.rotation, noise, derive_seed(self._seed, "partition", "skew"))
            layout = replace(layout, skew=skew, mask=self.mask)
        if settings.label_noise:
            owners, classes = grouping.owners_from_sizes(layout.sizes), len(self.data.classes or ())
            labels, noisy = noisy_labels(layout.labels, owners, classes, settings.label_noise, self._rng("labels"))
            names = layout.client_names()
            changed = f"{(labels != layout.labels).sum():,} training labels"
            notify(f"partition.label_noise changes {changed}, on the clients {some([names[at] for at in noisy], 20)}.")
            layout = replace(layout, noisy_labels=labels)
        return layout

    def evaluated(self, training: Layout, rows: np.ndarray, split: str) -> Layout:
        """What the global model is scored on. It has no skew."""
        settings, natural = self.config.partition, _natural_count(self.data, rows)
        if training.codes is not None and natural:
            return _natural(self.data, rows) if split == "test" else pooled_by_site(self.data, rows)
        if split == "test" and (clients := settings.test_clients or natural * (settings.kind in _CUT_ANEW)):
            return self._test_clients(rows, clients)
        is_partly_named = training.codes is not None and self._names_clients(rows)
        if settings.skews_inputs or is_partly_named:
            return Layout.pooled(self.data, rows)
        names = training.names if training.codes is None else training.client_names()
        return replace(Layout.pooled(self.data, rows), owners=self._dealt(training, rows, split), names=names)

    def rows_without_model(self, training: Layout, rows: np.ndarray) -> np.ndarray:
        """Return the held-out rows that belong to none of the training clients, and are not dealt out to them."""
        if training.codes is None or self.data.clients is None or not self._names_clients(rows):
            return rows[:0]
        return rows[~np.isin(self.data.clients[rows], training.codes)]

    def refuse_rows_without_model(self, training: Layout, rows: np.ndarray, split: str) -> None:
        """Refuse held-out rows that no personal model would score, since a global model is scored on them all."""
        unscored = self.rows_without_model(training, rows)
        if self.data.clients is None or not unscored.size:
            return
        unseen = self.data.clients[unscored]
        key = "evaluation.finetune" if self.config.evaluation.finetune else "algorithm.name"
        problem = f"{key}: this run scores each client's own model on that client's {split} examples, and "
        problem += f"{len(unseen):,} of the {len(rows):,}"
        if (unseen == NO_CLIENT).any():
            raise ConfigError(f"{problem} have no such model. Some name no client: give each of them one.")
        names = some([repr(name) for name in self.data.client_names(np.unique(unseen))])
        if len(unseen) == len(rows):
            remedy = "Hold out examples of the training clients, with data.holdout: examples and no data.test_clients."
        elif self.config.data.limit:
            remedy = "data.limit leaves out whole clients. Set data.drop_unseen_clients: true for all compared methods."
        else:
            remedy = "Give them training examples, or set data.drop_unseen_clients: true for all compared methods."
        raise ConfigError(f"{problem} belong to clients that do not train, and so have no model: {names}. {remedy}")

    def own(self, training: Layout, rows: np.ndarray, split: str) -> Layout:
        """Each training client's share of the held-out rows."""
        if training.codes is not None and self.data.clients is not None and self._names_clients(rows):
            rows = rows[np.isin(self.data.clients[rows], training.codes)]
            if not rows.size:
                raise ConfigError(
                    f"This run evaluates each client on its own {split} data, but no client has both training "
                    f"and {split} examples. Give data.source one file, with data.holdout: examples and no "
                    "data.test_clients."
                )
            owners = np.searchsorted(training.codes, self.data.clients[rows])
        else:
            owners = self._dealt(training, rows, split)
        layout = Layout.by_owner(self.data, rows, owners, len(training.sizes), training.codes)
        return replace(layout, names=training.names, skew=training.skew, mask=training.mask)

    def _assigns_as_named(self, assignment: Assignment) -> bool:
        """Such a file is the natural partition, so held-out rows keep their clients."""
        rows = np.flatnonzero(assignment.owners != NO_CLIENT)
        if not _natural_count(self.data, rows):
            return False
        named = _natural(self.data, rows)
        is_alike = list(map(str, named.client_names())) == list(map(str, assignment.names))
        return is_alike and np.array_equal(named.owners_of(rows), assignment.owners[rows])

    def _names_clients(self, rows: np.ndarray) -> bool:
        return self.data.clients is not None and bool((self.data.clients[rows] != NO_CLIENT).any())

    def _dealt(self, training: Layout, rows: np.ndarray, split: str) -> np.ndarray:
        if self.assignment and (self.assignment.owners[rows] != NO_CLIENT).all():
            return np.asarray(self.assignment.owners[rows])
        if training.codes is not None:
            notify(
                f"The {split} examples name no client. Each client's own are dealt out by the classes that it holds."
            )
        classes = self.data.labels if self.data.classes else np.zeros(len(self.data.labels), dtype=np.int64)
        holders = grouping.owners_from_sizes(training.sizes)
        return partition.assign_alike(classes[rows], classes[training.rows], holders, self._rng("personal", split))

    def _test_clients(self, rows: np.ndarray, clients: int) -> Layout:
        if clients > len(rows):
            if len(rows) != self.config.evaluation.limit:
                raise ConfigError(
                    f"partition.test_clients: {clients:,} clients are more than the {len(rows):,} test examples."
                )
            notify(f"evaluation.limit leaves room for only {len(rows)} of the {clients} test clients.")
        return self._cut(rows, min(clients, len(rows)), "test")

    def _cut(self, rows: np.ndarray, clients: int, split: str) -> Layout:
        owners = partition.assign(self.data.labels[rows], clients, self.config.partition, self._rng(split))
        return Layout.by_owner(self.data, rows, owners, clients)

    @property
    def _seed(self) -> int:
        return self.config.seed if self.config.partition.seed is None else self.config.partition.seed

    def _rng(self, *key: str) -> np.random.Generator:
        return generator(self._seed, "partition", *key)


def _natural(data: Decoded, rows: np.ndarray) -> Layout:
    assert data.clients is not None
    codes, owners = np.unique(data.clients[rows], return_inverse=True)
    return Layout.by_owner(data, rows, owners, len(codes), codes)


def _natural_count(data: Decoded, rows: np.ndarray) -> int:
    """0 where some of the rows have no client."""
    if data.clients is None or (data.clients[rows] == NO_CLIENT).any():
        return 0
    return len(np.unique(data.clients[rows]))
