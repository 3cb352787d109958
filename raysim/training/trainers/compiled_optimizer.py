"""The packed weights and the optimizer's state of one request on the `compiled` path."""

import numpy as np
import torch
from torch import Tensor

from raysim.core.weights import Moments, Weights
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.packed_deltas import PackedDelta
from raysim.training.requests import Request, Trained

# The settings of `LocalOptimizer` that `PackedTraining` passes on to the kernels.
OPTIMIZER_SETTINGS = frozenset(
    {
        "lr",
        "momentum",
        "weight_decay",
        "clip",
        "mu",
        "anchor",
        "shift",
        "adam",
        "nesterov",
        "decoupled_decay",
        "lr_factors",
    }
)


class PackedTraining:
    """Loads a request into a network, keeps count of its steps, and makes its result."""

    def __init__(self, network: CompiledNetwork, request: Request, steps_move_idle: bool = False) -> None:
        """With `steps_move_idle`, the caller's own steps move the idle weights too, as noise does."""
        self.network = network
        self.request = request
        self.trained_names = request.mask.names if request.mask else network.all_names
        self.resting_names: frozenset[str] = frozenset()
        """The parameters among those that sit out every step, since the loss does not reach them."""
        self.steps_taken = 0
        self.examples = 0
        self.loss_sum = 0.0
        """The sum of the examples' losses."""
        self.counter_gains = np.zeros(request.start.counters.shape, np.int64)
        """What the steps have added to the model's counters, such as BatchNorm's `num_batches_tracked`."""

        self._moves_idle = _moves_idle_weights(request) and not steps_move_idle
        self._size = network.packing.trained_size if self._moves_idle or steps_move_idle else network.packing.live_size
        start = request.start
        self.step = network.load(start, self._size, keep_copy=start.parameters is request.base.parameters)
        self._anchor: Tensor | None = None
        self._packed_moments: list[Tensor] = []
        if request.optimizer:
            self._configure_optimizer()

    def begin_step(self, examples: int) -> None:
        """Give the kernels the next step's learning rate or, for a mean gradient, the batch's weight."""
        optimizer = self.request.optimizer
        if optimizer:
            self.step.learning_rate = optimizer.get_step_lr(self.steps_taken)
        else:
            self.step.gradient_weight = examples

    def end_step(self, examples: int, loss: float) -> None:
        self.steps_taken += 1
        self.step.steps_before += 1
        self.examples += examples
        self.loss_sum += examples * loss

    def finish(self) -> Trained:
        """Return the result of the steps so far. No further step may be taken."""
        network = self.network
        request = self.request
        start = request.start
        if self._moves_idle and self.steps_taken:
            self._move_idle_weights()
        if self.resting_names:  # No step has cleared their gradient, which is NaN if the features were.
            network.vectors.gradient.zero_()
        trained = network.vectors.weights[: self._size]
        view = network.delta_views.track(PackedDelta(network, request.base.parameters, start.parameters, trained))
        buffers = self.read_buffers()
        mean_loss = self.loss_sum / max(1, self.examples)
        if not request.optimizer:
            gradient = network.take_gradient().div_(max(1, self.examples))
            return Trained.unread(view.parameters, buffers, gradient, 0, mean_loss, Moments())
        return Trained.unread(view.parameters, buffers, view, self.steps_taken, mean_loss, self._read_moments())

    def read_buffers(self) -> Weights:
        """Return the request's start, with the buffers as they are now."""
        start = self.request.start
        if not start.statistics.numel():
            return start
        counters = start.counters + torch.from_numpy(self.counter_gains)
        return self.request.restore_frozen_buffers(self.network.statistics.clone(), counters)

    def _read_moments(self) -> Moments:
        moments = self.request.moments or Moments()
        if not (self._packed_moments and self.steps_taken):
            return moments.copy()
        first, *second = map(self.network.unpack, self._packed_moments)
        skipped = None
        if self.resting_names:
            names = [slot.name for slot in self.network.graph.slots if slot.vector == "parameters"]
            skipped = tuple(self.steps_taken if name in self.resting_names else 0 for name in names)
        return Moments(moments.steps + self.steps_taken, first, second[0] if second else None, skipped)

    def _configure_optimizer(self) -> None:
        """Give `step` the optimizer's settings and the addresses of its vectors."""
        request = self.request
        optimizer = request.optimizer
        assert optimizer
        moments = request.moments or Moments()
        step = self.step
        step.learning_rate = optimizer.lr
        step.momentum = optimizer.momentum
        step.weight_decay = optimizer.weight_decay
        step.decoupled_decay = optimizer.decoupled_decay
        step.is_nesterov = optimizer.nesterov
        step.clip_norm = optimizer.clip or 0
        step.prox_mu = optimizer.mu
        step.steps_before = moments.steps
        if optimizer.mu:
            if optimizer.anchor is request.base.parameters:
                self._anchor = self.network.pack_cached(request.base.parameters, self._size)
            else:
                assert optimizer.anchor is not None
                self._anchor = self._pack("anchor", optimizer.anchor)
            step.anchor = self._anchor.data_ptr()
        if optimizer.shift is not None:
            step.shift = self._pack("shift", optimizer.shift).data_ptr()
        if optimizer.momentum or optimizer.adam:
            self._packed_moments.append(self._pack("first", moments.first))
            step.first_moments = self._packed_moments[0].data_ptr()
        if optimizer.adam:
            self._packed_moments.append(self._pack("second", moments.second))
            step.second_moments = self._packed_moments[1].data_ptr()
            step.is_adam = True
            step.beta1, step.beta2, step.epsilon = optimizer.adam

    def _pack(self, purpose: str, values: Tensor | None) -> Tensor:
        """Return the scratch vector for `purpose`, filled with `values` in the kernels' order or with zeros."""
        vector = self.network.reserve_vector(purpose)[: self._size]
        return vector.zero_() if values is None else self.network.packing.pack(values, vector)

    def _move_idle_weights(self) -> None:
        """Take all the steps at once for the idle weights, which meet only padding and so get no gradient."""
        optimizer = self.request.optimizer
        assert optimizer
        step = self.step
        step.steps_before -= self.steps_taken
        step.repeats = self.steps_taken
        step.learning_rate = optimizer.lr
        if optimizer.lr_factors:
            lrs = np.array([optimizer.get_step_lr(number) for number in range(self.steps_taken)])
            step.learning_rates = lrs.ctypes.data
        self.network.plan_update(self.trained_names - self.resting_names, is_idle=True).run(step)


def _moves_idle_weights(request: Request) -> bool:
    """Return whether the optimizer moves even the weights whose gradient is always zero."""
    optimizer = request.optimizer
    if not optimizer:
        return False
    decays = optimizer.weight_decay or optimizer.decoupled_decay
    return bool(decays or optimizer.mu or request.moments) or optimizer.shift is not None
