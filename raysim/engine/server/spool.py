"""A round's single updates on disk, for an aggregator that reads them all."""

from collections.abc import Iterator
from typing import BinaryIO

import torch
from torch import Tensor

from raysim.engine.work.messages import Single
from raysim.updates.aggregators.rows import Updates
from raysim.updates.update import Update

_VALUES_A_BLOCK = 1 << 22


class Spool:
    def __init__(self, file: BinaryIO, like: Tensor) -> None:
        self._file, self._like = file, like
        self._rows: list[tuple[int, int, float, Tensor]] = []

    def append(self, single: Single) -> None:
        self._file.write(single.delta.view(torch.uint8).numpy().data)
        self._rows.append((single.client, len(self._rows), single.weight, single.statistics))

    def updates(self, mean: Update) -> Updates:
        clients, places, weights, statistics = zip(*sorted(self._rows), strict=True)
        return Updates(mean, list(clients), list(weights), torch.stack(statistics), lambda: self._blocks(places))

    def _blocks(self, places: tuple[int, ...]) -> Iterator[Tensor]:
        size, width = len(self._like), max(1, _VALUES_A_BLOCK // len(places))
        for start in range(0, size or 1, width):
            block = self._like.new_empty(len(places), min(width, size - start))
            for row, place in zip(block, places, strict=True):
                self._file.seek((place * size + start) * block.itemsize)
                self._file.readinto(row.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
            yield block
