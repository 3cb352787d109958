"""The dry run's client, which counts the work that its method asks for and makes up the results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raysim.core.weights import Moments, Weights
from raysim.data.clients.blocks import Examples
from raysim.training.batches import Batch
from raysim.training.client import Client
from raysim.training.compute_cost import ComputeCost
from raysim.training.directions import GradResult
from raysim.training.requests import Request, Trained
from raysim.training.workload import batch_size, count_examples_in_steps

_MADE_UP_STEP = 1e-3


def make_up_result(request: Request) -> Trained:
    """Return a result of the right shapes, in which every parameter has moved a little."""
    weights = request.start.with_parameters(request.start.parameters - _MADE_UP_STEP)
    delta = request.base.parameters - weights.parameters
    optimizer = request.optimizer
    if optimizer is None:
        return Trained(weights, delta, 0, 1.0, Moments())
    moments = Moments()
    if optimizer.momentum or optimizer.adam:
        ones = torch.ones_like(weights.parameters)
        moments = Moments(request.steps, ones, ones if optimizer.adam else None)
    return Trained(weights, delta, request.steps, 1.0, moments)


@dataclass
class _CountingOracle:
    """Stands in for the model in a step of the method's own direction, and counts the gradients that it takes."""

    weights: Weights
    gradients: int = 0
    may_draw = False
    works_in_place = False

    def compute_gradient(self, parameters: Tensor, batch: Batch, number: int) -> GradResult:
        self.gradients += 1
        return GradResult(torch.full_like(parameters, _MADE_UP_STEP), torch.ones(()), len(batch), set())

    def read_buffers(self) -> list[Tensor]:
        return [self.weights.statistics, self.weights.counters]

    def load_buffers(self, weights: Weights) -> None:
        pass


class DryClient(Client):
    """Notes each call in `compute_cost`, and puts no more than one batch through the model."""

    def __init__(self, *arguments: Any, counts_gradients: bool) -> None:
        """`counts_gradients` has one step of a method's own direction run, for the simulated clock."""
        super().__init__(*arguments)
        self.compute_cost = ComputeCost()
        self.has_read_inputs = False
        self._oracle = _CountingOracle(self.weights)
        if counts_gradients:
            self._submit = partial(self._try_first_step, self._submit)

    def train(self, start: Weights | None = None, **options: Any) -> Trained:
        gradients_before = self._oracle.gradients
        trained = super().train(start, **options)
        gradients_a_step = max(1, self._oracle.gradients - gradients_before)
        if options.get("data") is not None:
            size = len(options["data"])
            examples = count_examples_in_steps(trained.steps, size, batch_size(self._workload.client, size))
            self.compute_cost.others += gradients_a_step * examples
        elif options.get("steps"):
            self.compute_cost.steps += [options["steps"]] * gradients_a_step
        elif options.get("epochs"):
            self.compute_cost.epochs += gradients_a_step * options["epochs"]
        else:
            self.compute_cost.usual += gradients_a_step
        return trained

    def gradient(self, at: Weights | None = None, **options: Any) -> Trained:
        self._note_pass(options.get("data"))
        return super().gradient(at, **options)

    def loss(self, at: Weights | None = None) -> float:
        self._note_pass(None)
        self.has_read = True
        return 1.0

    def logits(self, at: Weights | None = None, data: Examples | None = None) -> Tensor:
        self._note_pass(data)
        self.has_read |= data is None
        first = super().logits(at, Examples([self._data.take(np.zeros(1, int))]))
        return first.expand(len(self._resolve_data(data)), *first.shape[1:]).clone()

    def batches(self, *arguments: Any, **options: Any) -> Iterator[Batch]:
        self._note_pass(None)
        self.has_read_inputs = True
        return islice(super().batches(*arguments, **options), 1)

    def shuffled(self, batch_size: int, **length: Any) -> Iterator[Batch]:
        self.has_read_inputs = True
        return super().shuffled(batch_size, **length)

    def module(self, weights: Weights, *, forward_only: bool = False) -> nn.Module:
        return super().module(weights)

    def _try_first_step(self, submit: Callable[[Request], Trained], request: Request) -> Trained:
        if request.gradient_source:
            next(
                request.gradient_source(
                    request, request.start.parameters.clone(), self._oracle, self._model_cache.preprocessor
                )
            )
        return submit(request)

    def _note_pass(self, data: Examples | None) -> None:
        if data is None:
            self.compute_cost.epochs += 1
        else:
            self.compute_cost.others += len(data)
