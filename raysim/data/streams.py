"""The two kinds of `stream`: classes that arrive in stages, and concepts that drift.

With aₛⱼ the accuracy on group j of the classes after stage s, a stream of classes records after each stage S:

    average accuracy = mean over j ≤ S of a_Sj
    forgetting = mean over j < S of (max over s < S of aₛⱼ) − a_Sj
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from raysim.config.shape_schema import StreamConfig
from raysim.core.errors import ConfigError
from raysim.core.metric_names import name_group_accuracy
from raysim.core.randomness import make_generator
from raysim.data.caching.decoded import NO_CLIENT
from raysim.data.clients.layout import DataLayout
from raysim.data.periods import Calendar, DataChanges


class _CalendarOfClasses(Calendar):
    def summarize(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        ends = [rows[number] for number in self.last_rounds if number < len(rows)]
        first_group = name_group_accuracy(0)
        prefixes = [key.removesuffix(first_group) for key in ends[-1] if key.endswith(first_group)]
        summary = {}
        for prefix in prefixes:
            accuracies = [
                [row[prefix + name_group_accuracy(group)] for group in range(stage + 1)]
                for stage, row in enumerate(ends)
            ]
            table = [np.array(row, float) for row in accuracies]  # in which a stored null is NaN
            summary[f"{prefix}average_accuracy"] = float(table[-1].mean())
            if len(table) > 1:
                summary[f"{prefix}forgetting"] = compute_forgetting(table)
        return summary


def compute_forgetting(table: Sequence[np.ndarray]) -> float:
    """Return the forgetting after the last stage. Row s of the table has the accuracies on the groups 0 to s."""
    *earlier, last = table
    return fmean(max(row[group] for row in earlier[group:]) - last[group] for group in range(len(earlier)))


class _Stream(DataChanges):
    """Each training example belongs to one stage. Later, a client may keep it in its memory."""

    def __init__(self, settings: StreamConfig, stage_by_row: np.ndarray, seed: int) -> None:
        self._settings = settings
        self._stage_by_row = stage_by_row
        # A client keeps the earlier examples with the lowest keys. So each sample is uniform, and needs no example
        # that the client has thrown away before.
        self._key_by_row = make_generator(seed, "stream", "memory").random(len(stage_by_row))

    def _select_stage_and_memory(self, clients: DataLayout, stage: int) -> DataLayout:
        stages = self._stage_by_row[clients.rows]
        owners = clients.owners_of(clients.rows)
        is_new = stages == stage
        is_remembered = np.zeros_like(is_new)
        earlier = np.flatnonzero((stages < stage) & np.isin(owners, owners[is_new]))
        ranks = _rank_within_clients(owners[earlier], self._key_by_row[clients.rows[earlier]])
        is_remembered[earlier] = ranks < self._settings.memory
        return clients.select(is_new | is_remembered)


class ClassStream(_Stream):
    """Stage s has only group s of the classes. The classes that are still to come are masked."""

    def __init__(self, settings: StreamConfig, rounds: int, clients: DataLayout, class_count: int, seed: int) -> None:
        if settings.stages > class_count:
            raise ConfigError(f"stream.stages: {settings.stages} stages are more than the {class_count} classes.")
        self._class_count = class_count
        self._groups = settings.group_classes(class_count)
        if settings.loss_over == "current" and len(self._groups[-1]) == 1:
            raise ConfigError(
                f"stream.stages: with {settings.stages} stages, some have only one of the {class_count} classes, and a "
                "loss over that alone is 0. Use fewer stages, or set stream.loss_over=seen."
            )
        stage_by_row = np.zeros(len(clients.data.labels), np.int64)
        stage_by_row[clients.rows] = np.searchsorted([group.stop for group in self._groups], clients.labels, "right")
        super().__init__(settings, stage_by_row, seed)
        self.calendar = _CalendarOfClasses(settings.list_last_rounds(rounds))

    def select_training(self, clients: DataLayout, period: int) -> DataLayout:
        group = self._groups[period]
        first_class = group.start if self._settings.loss_over == "current" else 0
        return self._mask_others(self._select_stage_and_memory(clients, period), range(first_class, group.stop))

    def select_held_out(self, layout: DataLayout, period: int) -> DataLayout:
        seen = range(self._groups[period].stop)
        return self._mask_others(layout.select(layout.labels < seen.stop), seen)

    def _mask_others(self, layout: DataLayout, open_classes: range) -> DataLayout:
        return layout if len(open_classes) == self._class_count else replace(layout, open_classes=open_classes)


class ConceptStream(_Stream):
    """A client's examples are dealt into the stages. In each, its labels follow its concept."""

    def __init__(
        self,
        settings: StreamConfig,
        rounds: int,
        clients: DataLayout,
        class_count: int,
        seed: int,
        owner_by_row: np.ndarray,
    ) -> None:
        """`owner_by_row` has the training client of each example, held-out ones included."""
        self._owner_by_row = owner_by_row
        self._concepts = _choose_concepts(settings, len(clients.sizes), seed)
        if 2 * self._concepts.max() >= class_count:
            concept = self._concepts.max()
            raise ConfigError(
                f"stream.concepts: concept {concept} swaps the labels {2 * concept - 1} and {2 * concept}, and the "
                f"data has the labels 0 to {class_count - 1}."
            )
        keys = make_generator(seed, "stream", "parts").random(len(clients.rows))
        stage_by_row = np.zeros(len(owner_by_row), np.int64)
        stage_by_row[clients.rows] = _rank_within_clients(owner_by_row[clients.rows], keys) % settings.stages
        super().__init__(settings, stage_by_row, seed)
        self.calendar = Calendar(settings.list_last_rounds(rounds))

    def select_training(self, clients: DataLayout, period: int) -> DataLayout:
        selected = self._select_stage_and_memory(clients, period)
        return self._relabel(selected, self._stage_by_row[selected.rows])  # a kept example has the label of its time

    def select_held_out(self, layout: DataLayout, period: int) -> DataLayout:
        concepts = self._concepts[period]
        unowned = np.count_nonzero(self._owner_by_row[layout.rows] == NO_CLIENT)
        if unowned and concepts.min() < concepts.max():
            raise ConfigError(
                f"stream.kind: a held-out example follows its client's concept, and {unowned:,} belong to no client "
                "that trains. Set stream.together=true, or hold out examples of the training clients."
            )
        return self._relabel(layout, period)

    def _relabel(self, layout: DataLayout, stages: np.ndarray | int) -> DataLayout:
        concepts = self._concepts[stages, self._owner_by_row[layout.rows]]
        labels = layout.labels
        is_swapped = (concepts > 0) & ((labels + 1) // 2 == concepts)
        if not is_swapped.any():
            return layout
        return replace(
            layout, noisy_labels=np.where(is_swapped, 4 * concepts - 1 - labels, labels).astype(labels.dtype)
        )


def _choose_concepts(settings: StreamConfig, client_count: int, seed: int) -> np.ndarray:
    """Return the concept of each stage and client."""
    if settings.concepts is not None:
        for number, row in enumerate(settings.concepts, 1):
            if len(row) != client_count:
                raise ConfigError(f"stream.concepts: row {number} has {len(row)} concepts, for {client_count} clients.")
        return np.array(settings.concepts)
    rng = make_generator(seed, "stream", "drift")
    changes = rng.integers(1, max(settings.stages, 2), size=1 if settings.together else client_count)
    has_changed = np.arange(settings.stages)[:, None] >= np.broadcast_to(changes, client_count)
    return has_changed.astype(np.int64)


def _rank_within_clients(owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return how many of the same client's examples have a lower key. Each client's examples are adjacent."""
    ranks = np.empty(len(owners), np.int64)
    ranks[np.lexsort((keys, owners))] = np.arange(len(owners)) - np.searchsorted(owners, owners)
    return ranks
