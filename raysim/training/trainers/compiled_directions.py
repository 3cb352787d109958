"""Requests that make their own gradients, on the `compiled` path. The kernels differentiate, and PyTorch steps."""

import weakref
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from raysim.core.trees import map_tensors
from raysim.core.weights import Weights
from raysim.training.batches import Batch, Preprocessor
from raysim.training.directions import GradResult
from raysim.training.requests import DirectionSource, Request, Trained
from raysim.training.steps import LocalOptimizer, StepsResult, follow_gradients
from raysim.training.trainers.compiled_steps import CompiledSteps


def train_by_oracle(steps: CompiledSteps, request: Request, preprocessor: Preprocessor) -> Trained:
    """Carry out a request with a `GradientSource` and no mask."""
    source = request.gradient_source
    takes_any_order = isinstance(source, DirectionSource) and source.takes_any_order
    oracle = (PackedOracle if takes_any_order else CompiledOracle)(steps, request)
    try:
        parameters, result = oracle.take_steps(preprocessor)
    except BaseException:
        steps.network.vectors.gradient.zero_()
        raise
    weights = Weights(parameters, *oracle.read_buffers())
    return Trained(weights, request.base.parameters - parameters, result.steps, result.mean_loss, result.moments)


class CompiledOracle:
    """A `GradientOracle` for one request, on a compiled network."""

    works_in_place = False

    def __init__(self, steps: CompiledSteps, request: Request) -> None:
        self._steps = steps
        self._network = steps.network
        self._request = request
        self._step = self._network.load_statistics(request.start)
        self._counters = request.start.counters
        self._weights = self._network.vectors.weights[: self._network.packing.live_size]
        self.may_draw = self._network.graph.draws_globally or request.loss is not None or not steps.has_compiled_loss

    def take_steps(self, preprocessor: Preprocessor) -> tuple[Tensor, StepsResult]:
        """Return the trained parameters, and the rest of the result."""
        request = self._request
        assert request.gradient_source and request.optimizer
        parameters = request.start.parameters.clone()
        step_gradients = request.gradient_source(request, parameters, self, preprocessor)
        return parameters, follow_gradients(parameters, step_gradients, request.optimizer, request.moments)

    def compute_gradient(self, parameters: Tensor, batch: Batch, number: int) -> GradResult:
        self._load_parameters(parameters)
        counter_gains = self._steps.differentiate(self._request, self._step, batch, number)
        if counter_gains.size:
            self._counters = self._counters + torch.from_numpy(counter_gains)
        loss = torch.scalar_tensor(self._step.loss, dtype=torch.float64)
        return GradResult(self._take_gradient(), loss, len(batch), set())

    def read_buffers(self) -> list[Tensor]:
        return [self._network.statistics.clone(), self._counters]

    def load_buffers(self, weights: Weights) -> None:
        self._network.statistics.copy_(weights.statistics)
        self._counters = weights.counters.clone()

    def _load_parameters(self, parameters: Tensor) -> None:
        self._network.packing.pack(parameters, self._weights)

    def _take_gradient(self) -> Tensor:
        return self._network.take_gradient()


class PackedOracle(CompiledOracle):
    """The same with all vectors in the kernels' order, which saves two transposes for each gradient."""

    _lent_gradient: weakref.ref[Tensor] | None = None
    """The last gradient, while it is still the network's own memory."""

    def take_steps(self, preprocessor: Preprocessor) -> tuple[Tensor, StepsResult]:
        network = self._network
        request = self._request
        assert request.gradient_source and request.optimizer
        if request.start.parameters is request.base.parameters:
            parameters = network.pack_cached(request.start.parameters, network.packing.trained_size).detach()
        else:
            parameters = self._pack(request.start.parameters)
        step_gradients = request.gradient_source(request, parameters, self, preprocessor)
        moments = map_tensors(self._pack, request.moments)
        try:
            result = follow_gradients(parameters, step_gradients, self._pack_optimizer(request.optimizer), moments)
        finally:
            self._reclaim_gradient()
            self._weights.zero_()  # A factor that is not finite has also reached the lanes that must stay zero.
        return network.unpack(parameters), replace(result, moments=map_tensors(network.unpack, result.moments))

    def _pack_optimizer(self, optimizer: LocalOptimizer) -> LocalOptimizer:
        anchor, shift = map_tensors(self._pack, (optimizer.anchor if optimizer.mu else None, optimizer.shift))
        return replace(optimizer, anchor=anchor, shift=shift)

    def _pack(self, vector: Tensor) -> Tensor:
        packing = self._network.packing
        return packing.pack(vector, self._weights.new_zeros(packing.trained_size))

    def _load_parameters(self, parameters: Tensor) -> None:
        self._reclaim_gradient()
        has_idle_weights = parameters.shape != self._weights.shape
        self._weights.copy_(parameters[: self._weights.shape[0]] if has_idle_weights else parameters)

    def _take_gradient(self) -> Tensor:
        packing = self._network.packing
        gradient = self._network.vectors.gradient
        idle_size = packing.trained_size - packing.live_size
        result = functional.pad(gradient, (0, idle_size)) if idle_size else gradient.detach()
        self._lent_gradient = weakref.ref(result)
        return result

    def _reclaim_gradient(self) -> None:
        """Reset the network's gradient to zero. If the direction still holds it, that gets a copy first."""
        if self._lent_gradient is None:
            return
        gradient = self._network.vectors.gradient
        held = self._lent_gradient()
        if held is not None and held.data_ptr() == gradient.data_ptr():
            held.data = held.clone()
        self._lent_gradient = None
        gradient.zero_()
