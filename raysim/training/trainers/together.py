"""A group's local steps laid out in advance, so that its data reaches the device in one piece."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raysim.training.batches import Preprocessor
from raysim.training.requests import Request


@dataclass(frozen=True)
class GroupSteps:
    seeds: list[int]
    lengths: np.ndarray
    """[clients, steps]: the examples in each batch, or 0 once a client has finished."""
    _rows: Tensor
    """[clients, steps, batch]. Padding repeats the client's first example, since another's might not be finite."""
    _raw: Tensor
    _targets: Tensor
    _moves: Tensor | None
    _preprocessor: Preprocessor

    @classmethod
    def of(cls, requests: Sequence[Request], preprocessor: Preprocessor) -> "GroupSteps":
        """The very batches that each client would step through alone."""
        plans = [request.planned() for request in requests]
        lengths = np.zeros((len(plans), max(len(plan.lengths) for plan in plans)), np.int64)
        for own, plan in zip(lengths, plans, strict=True):
            own[: len(plan.lengths)] = plan.lengths
        is_real = np.arange(lengths.max()) < lengths[:, :, None]
        starts = np.cumsum([0, *(len(request.data) for request in requests)])
        rows = np.broadcast_to(starts[:-1, None, None], is_real.shape).astype(np.int64, order="C")
        rows[is_real] = np.concatenate([start + plan.order for start, plan in zip(starts, plans, strict=False)])
        moves = None
        if plans[0].moves is not None:
            moves = np.zeros((*rows.shape, 3), np.int64)
            moves[is_real] = np.concatenate([plan.moves for plan in plans])
        views = [view for request in requests for view in request.data.views]
        raw, labels = (np.concatenate([getattr(view, name) for view in views]) for name in ("inputs", "labels"))
        send = preprocessor.send
        on_device = None if moves is None else send(moves)
        seeds = [request.seed for request in requests]
        return cls(seeds, lengths, send(rows), send(raw), preprocessor.targets(labels), on_device, preprocessor)

    @property
    def steps(self) -> list[int]:
        return list((self.lengths > 0).sum(axis=1).tolist())

    def take(self, *where: int | slice) -> tuple[Tensor, Tensor]:
        """Inputs and targets, indexed by client, step and place in the batch."""
        rows = self._rows[where]
        raw = self._raw.index_select(0, rows.flatten())
        targets = self._targets[rows.flatten()]
        if self._moves is not None:
            raw, targets = self._preprocessor.augment(raw, targets, self._moves[where].flatten(0, -2))
        return self._preprocessor.normalize(raw).unflatten(0, rows.shape), targets.unflatten(0, rows.shape)

    def shares(self, like: Tensor) -> Tensor:
        """[clients, steps, batch]: each example's share of its batch's loss. Padding has none."""
        lengths = self.lengths[:, :, None]
        return torch.from_numpy((np.arange(lengths.max()) < lengths) / np.maximum(lengths, 1)).to(like)
