"""The `stacked` path: each client has a row of weights, and `vmap` steps many rows in the same kernels.

Clients step together only while their batches are of one length. So there is no padding, and each one's
result, BatchNorm included, is what it would be alone. Nothing waits for the device until the last step.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from raysim.training.client import Client, Equipment, Trained
from raysim.training.resident import Resident
from raysim.training.steps import Moments, direction_of, move
from raysim.training.together import GroupSteps
from raysim.training.weights import Weights

# What steps at once is bounded by these, and not by the free memory, which would change the bits.
_WEIGHTS_AT_ONCE = 1 << 27
_INPUT_VALUES_AT_ONCE = 1 << 23


def train_stacked(equipment: Equipment, clients: Sequence[Client], input_shape: Sequence[int]) -> Iterator[Trained]:
    """In the order of `clients`."""
    batch_values = max(min(client.batch_size, client.examples) for client in clients) * math.prod(input_shape)
    count = max(1, min(_WEIGHTS_AT_ONCE // len(equipment.model.flat), _INPUT_VALUES_AT_ONCE // batch_values))
    for start in range(0, len(clients), count):
        yield from _train(equipment, clients[start : start + count])


def stacked_losses(
    equipment: Equipment, weights: Tensor, buffers: dict[str, Tensor], inputs: Tensor, targets: Tensor
) -> Tensor:
    """Each client's mean loss. All four have a first dimension of clients, and `buffers` change in place."""
    model = equipment.model
    shapes = {name: p.shape for name, p in model.module.named_parameters() if p.requires_grad}
    pieces = weights.split([shape.numel() for shape in shapes.values()], dim=1)
    tensors = {name: piece.view(len(weights), *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}

    def loss(place: Tensor, own: dict[str, Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
        with model.dropout.at_place(place):
            return equipment.task.mean_loss(functional_call(model.module, own, inputs), targets)

    places = torch.arange(len(weights), device=weights.device)
    losses: Tensor = vmap(loss, randomness="same")(places, tensors | buffers, inputs, targets)
    return losses


def stacked_buffers(model: Resident, count: int) -> dict[str, Tensor]:
    return {name: buffer.expand(count, *buffer.shape).clone() for name, buffer in model.module.named_buffers()}


def _train(equipment: Equipment, clients: Sequence[Client]) -> Iterator[Trained]:
    model, start, solver = equipment.model, clients[0].weights, clients[0].solver()
    plan = GroupSteps.of(clients, equipment.preprocessor)
    model.load(start)
    model.module.train()
    weights, buffers = start.parameters.repeat(len(clients), 1), stacked_buffers(model, len(clients))
    first, second = (
        torch.zeros_like(weights) if used else None for used in (solver.momentum or solver.adam, solver.adam)
    )
    losses = weights.new_zeros(plan.lengths.shape)
    for step, lengths in enumerate(plan.lengths.T):
        for rows, length in _runs(lengths):
            model.dropout.begin_step(plan.seeds[rows], step)
            own = weights[rows].detach().requires_grad_()
            each = stacked_losses(
                equipment, own, {n: b[rows] for n, b in buffers.items()}, *plan.take(rows, step, slice(length))
            )
            (gradient,) = torch.autograd.grad(each.sum(), own)
            with torch.no_grad():
                losses[rows, step] = each
                moments = Moments(step, *(None if vector is None else vector[rows] for vector in (first, second)))
                move(weights[rows], direction_of(gradient, weights[rows], solver), solver, moments)
    means = (losses.double().cpu().numpy() * plan.lengths).sum(axis=1) / plan.lengths.sum(axis=1)
    statistics, counters = model.join_stacked(buffers, len(clients))
    for place, steps in enumerate(plan.steps):
        trained = Weights(weights[place], statistics[place], counters[place])
        yield Trained(trained, start.parameters - weights[place], steps, float(means[place]), Moments())


def _runs(lengths: np.ndarray) -> Iterator[tuple[slice, int]]:
    """Neighbours with batches of one length. A group is in order of size, so these are few."""
    start = 0
    for length, same in groupby(lengths.tolist()):
        rows = slice(start, start := start + len(list(same)))
        if length:
            yield rows, length
