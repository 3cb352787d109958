"""Local steps whose gradient a method replaces, as sharpness-aware minimisation does by one from another point."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from raysim.core.environment import save_generator_states
from raysim.core.weights import Weights
from raysim.training.batches import Batch
from raysim.training.worker_model import WorkerModel


class GradResult(NamedTuple):
    """One batch's flat gradient and its loss."""

    gradient: Tensor
    loss: Tensor
    weight: int
    """The number of examples or tokens in the batch."""
    unreached: set[int]
    """The positions of the parameters that the loss does not depend on."""


class GradientOracle(Protocol):
    """A model in training, as a trainer offers it to code that makes its own gradients."""

    may_draw: bool
    """Whether a gradient may draw from the global generators."""
    works_in_place: bool
    """Whether it or its trainer writes to the memory of the parameters, and to that of a step's direction."""

    def compute_gradient(self, parameters: Tensor, batch: Batch, number: int) -> GradResult:
        """Return the gradient of the batch's loss at these parameters. The batch's `number` seeds the dropout masks."""
        ...

    def read_buffers(self) -> list[Tensor]:
        """Return a copy of the model's statistics and of its counters."""
        ...

    def load_buffers(self, weights: Weights) -> None:
        """Give the model the statistics and the counters of `weights`."""
        ...


class LocalStep:
    """What `Client.train(direction=)` is called with, once for each step."""

    def __init__(
        self,
        parameters: Tensor,
        lr: float,
        oracle: GradientOracle,
        batches: Iterator[tuple[int, Batch]],
        has_buffers: bool,
    ) -> None:
        self.parameters = parameters
        """The parameters at which the step starts."""
        self.lr = lr
        """The step's learning rate."""
        self.examples_seen = 0
        """The examples of all the gradients that the step has taken so far."""
        self._oracle = oracle
        self._batches = batches
        self._has_buffers = has_buffers
        self._first_result: GradResult | None = None
        self.next_batch()

    def next_batch(self) -> None:
        """Take later gradients on a fresh batch. The number of steps stays the same."""
        self._batch_number, self.batch = next(self._batches)
        self._rewind_generators: Callable[[], None] | None = None

    def gradient(self, at: Tensor | Weights | None = None) -> Tensor:
        """Return the gradient of the batch's loss, `at` other parameters or at the step's own.

        A batch keeps its dropout masks. Only the step's first call updates the model's running statistics, and gives
        its recorded loss. A later call that is given `Weights` updates theirs, in place.
        """
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.gradient(at)
        oracle = self._oracle
        if self._first_result is None:
            result = self._differentiate(at)
            self._first_result = result._replace(gradient=self.parameters)  # so as not to keep the gradient alive
            return result.gradient
        if not self._has_buffers:
            return self._differentiate(at).gradient
        model_buffers = Weights(self.parameters, *oracle.read_buffers())
        result = self._differentiate(at)
        if isinstance(at, Weights):
            statistics, counters = oracle.read_buffers()
            at.statistics.copy_(statistics)
            at.counters.copy_(counters)
        oracle.load_buffers(model_buffers)
        return result.gradient

    def _differentiate(self, point: Tensor | Weights | None) -> GradResult:
        if isinstance(point, Weights):
            parameters = point.parameters
            if self._has_buffers:
                self._oracle.load_buffers(point)
        else:
            parameters = self.parameters if point is None else point
        self.examples_seen += len(self.batch)
        restore_generators = self._repeat_draws() if self._oracle.may_draw else None
        result = self._oracle.compute_gradient(parameters, self.batch, self._batch_number)
        if restore_generators:
            restore_generators()
        return result

    def _repeat_draws(self) -> Callable[[], None] | None:
        """Put the generators where they were before the batch's first gradient, and return how to undo that."""
        present = save_generator_states(self.parameters.device)
        if self._rewind_generators is None:
            self._rewind_generators = present
            return None
        self._rewind_generators()
        return present


Direction = Callable[[LocalStep], Tensor]


def evaluate_direction(
    direction: Direction, parameters: Tensor, oracle: GradientOracle, batches: Iterable[Batch], lrs: Iterable[float]
) -> Iterator[GradResult]:
    """Yield each step's direction, with the loss of its first gradient. In between, the caller moves `parameters`."""
    numbered_batches = enumerate(batches)
    has_buffers = any(vector.numel() for vector in oracle.read_buffers())
    for lr in lrs:
        start = parameters.clone() if oracle.works_in_place else parameters.detach()
        step = LocalStep(start, lr, oracle, numbered_batches, has_buffers)
        vector = direction(step)
        if not (isinstance(vector, Tensor) and vector.shape == start.shape and step._first_result):
            raise ValueError(f"direction must call step.gradient, and return a vector of {len(start)} values")
        vector = vector.detach()  # This also lets go of the tensor that the oracle has lent.
        if oracle.works_in_place:
            parameters.copy_(start)
            vector = vector.clone()
        yield step._first_result._replace(gradient=vector)


class ModuleOracle:
    """A `GradientOracle` on a worker's module, by autograd. `defer` is as in `WorkerModel.gradients`."""

    may_draw = True
    works_in_place = True

    def __init__(self, model: WorkerModel, loss: Callable[..., Tensor], seed: int, defer: bool) -> None:
        self._model = model
        self._loss = loss
        self._seed = seed
        self._defer = defer

    def compute_gradient(self, parameters: Tensor, batch: Batch, number: int) -> GradResult:
        model = self._model
        with torch.no_grad():
            model.flat.copy_(parameters)
            model.scatter()
        model.dropout.begin_step([self._seed], number)
        batch = replace(batch, inputs=batch.copied_inputs())
        loss, gradients = model.differentiate_batch(self._loss, batch, self._defer)
        unreached = model.find_unreached(gradients)
        return GradResult(model.flatten(gradients).clone(), loss, batch.weight, unreached)

    def read_buffers(self) -> list[Tensor]:
        return self._model.buffers.read()

    def load_buffers(self, weights: Weights) -> None:
        self._model.buffers.load(weights)
