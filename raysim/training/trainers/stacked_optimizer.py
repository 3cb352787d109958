"""The local optimizers of a `ClientStack`'s clients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raysim.core.weights import Moments
from raysim.training.requests import Request
from raysim.training.steps import apply_step, compute_direction
from raysim.training.torch_optimizer import TorchOptimizer
from raysim.training.trainers.client_stack import Rows, find_equal_runs
from raysim.training.worker_model import WorkerModel


class StackedOptimizer:
    """Steps rows by SGD or Adam. The requests share their mask and their optimizers' `shared_settings`."""

    def __init__(self, stack: Rows, requests: Sequence[Request], model: WorkerModel) -> None:
        self._stack = stack
        self._optimizers = [request.optimizer for request in requests if request.optimizer]
        self._starts = [request.moments or Moments() for request in requests]
        self._frozen = ~requests[0].mask if requests[0].mask else None
        # Neighbours with the same proximal term and shift get them in one operation.
        self._extra_terms = [
            (each.mu, id(each.anchor) if each.mu else None, id(each.shift)) for each in self._optimizers
        ]
        self._moments = self._optimizers[0].create_moments(stack.weights[: len(requests)])
        for client, start in enumerate(self._starts):
            for rows, vector in ((self._moments.first, start.first), (self._moments.second, start.second)):
                if rows is not None and vector is not None:
                    rows[client] = vector

    def step(self, rows: slice, step: int) -> None:
        """Move these rows along their gradients. `step` counts from 0 within the request."""
        stack = self._stack
        self._compute_directions(rows)
        optimizer = self._optimizers[0].at_step(step)
        # Only Adam's correction of the bias depends on the earlier steps.
        earlier_steps = [start.steps if optimizer.adam else 0 for start in self._starts[rows]]
        for alike, steps in find_equal_runs(earlier_steps, rows.start):
            moments = self._select_moments(alike, steps + step)
            apply_step(stack.weights[alike], stack.gradients[alike], optimizer, moments, self._frozen)

    def read_moments(self, client: int, steps: int) -> Moments:
        """Return a client's state, after the so many steps of its request."""
        start = self._starts[client]
        return start.copy() if self._moments.first is None else self._select_moments(client, start.steps + steps)

    def _compute_directions(self, rows: slice) -> None:
        stack = self._stack
        for alike, _ in find_equal_runs(self._extra_terms[rows], rows.start):
            gradients = self._clear_frozen(stack.gradients[alike])
            compute_direction(gradients, stack.weights[alike], self._optimizers[alike.start])
        self._clear_frozen(stack.gradients[rows])

    def _clear_frozen(self, gradients: Tensor) -> Tensor:
        return self._frozen.clear(gradients) if self._frozen else gradients

    def _select_moments(self, rows: int | slice, steps: int) -> Moments:
        """Return views of some clients' moments, as they are after so many steps."""
        first = None if self._moments.first is None else self._moments.first[rows]
        second = None if self._moments.second is None else self._moments.second[rows]
        return Moments(steps, first, second)


class StackedTorchOptimizer(StackedOptimizer):
    """Steps each row by its own instance of a `torch.optim` class."""

    def __init__(self, stack: Rows, requests: Sequence[Request], model: WorkerModel) -> None:
        super().__init__(stack, requests, model)
        optimizer = self._optimizers[0]
        assert optimizer.torch_class
        self._split = model.split
        self._instances = [
            TorchOptimizer(optimizer.torch_class, model.split(weights), optimizer.lr, start)
            for weights, start in zip(stack.weights, self._starts, strict=False)
        ]
        frozen_names = self._frozen.names if self._frozen else ()
        self._resting = {position for position, slot in enumerate(model.slots) if slot.name in frozen_names}

    @torch.no_grad()
    def step(self, rows: slice, step: int) -> None:
        self._compute_directions(rows)
        lr = self._optimizers[0].get_step_lr(step)
        for instance, direction in zip(self._instances[rows], self._stack.gradients[rows], strict=True):
            instance.step(self._split(direction), self._resting, lr)

    def read_moments(self, client: int, steps: int) -> Moments:
        return self._instances[client].read_state()
