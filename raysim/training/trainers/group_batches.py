"""All the batches of a group of clients, laid out in advance so that their data reaches the device in one piece."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raysim.training.batches import Preprocessor
from raysim.training.requests import PlannedSteps, Request


class GroupBatches:
    """The very batches that each client would step through alone, padded to one shape: [clients, steps, batch]."""

    def __init__(self, requests: Sequence[Request], preprocessor: Preprocessor) -> None:
        plans = [request.plan_steps() for request in requests]
        self._preprocessor = preprocessor
        self.seeds = [request.seed for request in requests]
        self.lengths = pad_lengths(plans)
        """[clients, steps]: the examples in each batch, or 0 once a client has finished."""
        self.batch_size = int(self.lengths.max())
        self.step_counts: list[int] = (self.lengths > 0).sum(axis=1).tolist()
        self._is_real = np.arange(self.batch_size) < self.lengths[:, :, None]

        # Padding repeats the client's first example, since another client's might not be finite.
        first_rows = np.cumsum([0, *(len(request.data) for request in requests)])[:-1]
        rows = np.broadcast_to(first_rows[:, None, None], self._is_real.shape).astype(np.int64, order="C")
        rows[self._is_real] = np.concatenate(
            [first + plan.order for first, plan in zip(first_rows, plans, strict=True)]
        )
        self._rows = preprocessor.send(rows)

        draws = [plan.augmentations for plan in plans if plan.augmentations]
        self._augmentation = draws[0].augmentation if draws else None
        if self._augmentation:
            self._parameters = preprocessor.send(self._pad([drawn.parameters for drawn in draws]))

        self._examples = [request.data for request in requests]
        self._is_random = any(examples.is_random for examples in self._examples)
        if self._is_random:
            self._clients = self._pad([np.full_like(plan.order, number) for number, plan in enumerate(plans)])
            self._indices = self._pad([plan.order for plan in plans])
            self._item_seeds = self._pad(
                [plan.augmentations.item_seeds if plan.augmentations else np.zeros_like(plan.order) for plan in plans]
            )

        blocks = [block for request in requests for block in request.data.views]
        self._raw_inputs = preprocessor.send(np.concatenate([block.inputs for block in blocks]))
        self._targets = preprocessor.targets(np.concatenate([block.labels for block in blocks]))

    def take(self, *index: int | slice) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets at an index of client, step and position in the batch."""
        rows = self._rows[index]
        raw_inputs = self._raw_inputs.index_select(0, rows.flatten())
        targets = self._targets[rows.flatten()]
        if self._is_random:
            raw_inputs, targets = self._draw_anew(index, raw_inputs, targets)
        if self._augmentation:
            parameters = self._parameters[index].flatten(0, -2)
            raw_inputs, targets = self._preprocessor.augment(raw_inputs, targets, self._augmentation, parameters)
        inputs = self._preprocessor.normalize(raw_inputs)
        targets = self._preprocessor.resize_masks(targets)
        return inputs.unflatten(0, rows.shape), targets.unflatten(0, rows.shape)

    def locate(self, clients: slice) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the stored inputs, the rows of some clients' batches among them, and their targets.

        None means that an augmentation or a new draw comes in between.
        """
        if self._is_random or self._augmentation:
            return None
        rows = self._rows[clients]
        return self._raw_inputs, rows, self._targets[rows]

    def compute_loss_shares(self, like: Tensor) -> Tensor:
        """Return each example's share of its batch's loss, as [clients, steps, batch]. Padding has none."""
        return torch.from_numpy(self._is_real / np.maximum(self.lengths[:, :, None], 1)).to(like)

    def _pad(self, values_by_client: Sequence[np.ndarray]) -> np.ndarray:
        """Return whole numbers for each client's examples as [clients, steps, batch, ...], with zeros for padding."""
        values = np.concatenate(values_by_client)
        padded = np.zeros((*self._is_real.shape, *values.shape[1:]), np.int64)
        padded[self._is_real] = values
        return padded

    def _draw_anew(self, index: tuple[int | slice, ...], raw_inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return these cached examples with a new draw in place of each that is no padding."""
        is_real = self._is_real[index]
        clients = self._clients[index][is_real]
        indices = self._indices[index][is_real]
        seeds = self._item_seeds[index][is_real]
        blocks = [
            self._examples[client].draw(indices[clients == client], seeds[clients == client])
            for client in np.unique(clients)
        ]
        drawn = self._preprocessor.send(np.concatenate([block.inputs for block in blocks]))
        real_rows = self._preprocessor.send(np.flatnonzero(is_real))
        raw_inputs = raw_inputs.to(drawn.dtype)
        raw_inputs[real_rows] = drawn
        targets[real_rows] = self._preprocessor.targets(np.concatenate([block.labels for block in blocks]))
        return raw_inputs, targets


def pad_lengths(plans: Sequence[PlannedSteps]) -> np.ndarray:
    """Return the examples in each batch, as [clients, steps], with 0 once a client has finished."""
    lengths = np.zeros((len(plans), max(len(plan.lengths) for plan in plans)), np.int64)
    for client, plan in enumerate(plans):
        lengths[client, : len(plan.lengths)] = plan.lengths
    return lengths
