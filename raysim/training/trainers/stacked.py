"""The `stacked` path: each client has a row of weights, and `vmap` steps many rows in the same kernels.

Clients step together only while their batches are of one length. So there is no padding, and each one's
result, BatchNorm included, is what it would be alone. Nothing waits for the device until the last step.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from raysim.core.environment import CPU, seed_globals
from raysim.data.clients.blocks import Examples
from raysim.models.freezing import run_on_sample
from raysim.training.batches import Batch
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.steps import OutputLoss
from raysim.training.trainers.base import GroupSize, Prepared, TrainingFacts, Unsupported
from raysim.training.trainers.client_stack import ClientStack, find_equal_runs, using_batchable_layers
from raysim.training.trainers.group_batches import GroupBatches, pad_lengths
from raysim.training.trainers.plain import train_module
from raysim.training.trainers.stacked_optimizer import StackedOptimizer, StackedTorchOptimizer
from raysim.training.trainers.suitability import FastTrainer

# The settings of `LocalOptimizer` that `StackedOptimizer` applies to rows of clients.
_OPTIMIZER_SETTINGS = frozenset(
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
        "torch_class",
    }
)
# What steps at once is bounded by these, and not by the free memory, which would change the result.
_WEIGHTS_AT_ONCE = 1 << 28
_INPUT_VALUES_AT_ONCE = 1 << 22
# A client's vectors of the model's size: its weights, its gradient twice, two moments, and its room in a piece.
_VECTORS_PER_CLIENT = 7
# This share of `resources.group_memory_mb` is for the inputs and the dropout draws of CUDA graphs.
_REPLAYS_SHARE = 0.25
# A client's activations are measured on so many examples.
_MEASURED_EXAMPLES = 4


class StackedTrainer(FastTrainer):
    """Trains a group of clients under `vmap`. Its stack grows to the most clients that have stepped at once."""

    path = "stacked"
    group_sizes: ClassVar = {"cpu": GroupSize(3072, 128), "cuda": GroupSize(65_536, 1024)}
    steps_together = True

    def __init__(self, model_cache: ModelCache) -> None:
        self._model_cache = model_cache
        self._runner = model_cache.fastest
        self._values_per_example = math.prod(model_cache.data.input_shape)
        self._stack: ClientStack | None = None

    @classmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        """Keep a group within `resources.group_memory_mb`, unless the config says how many clients it has."""
        prepared = super().prepare(model, other_models, facts)
        resources = facts.config.resources
        if isinstance(prepared, Unsupported) or resources.group_clients != "auto":
            return prepared
        budget_bytes = int((1 - _REPLAYS_SHARE) * (resources.group_memory_mb << 20))
        clients_in_budget = budget_bytes // _measure_client_bytes(model, facts)
        if clients_in_budget < 2 and not cls.is_named(facts):
            budget = f"resources.group_memory_mb, {resources.group_memory_mb:,}"
            return Unsupported(f"has no room for two clients of this model in {budget}", is_notable=True)
        examples, clients = prepared.group_size
        return replace(prepared, group_size=GroupSize(examples, max(1, min(clients, clients_in_budget))))

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        if facts.device != "cpu" and any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            return Unsupported("could not keep cuDNN's layout of a recurrent layer")
        return cls.reject_if_impure(model, facts) or [model]

    @staticmethod
    def accepts(request: Request) -> bool:
        if request.optimizer is None or not request.optimizer.uses_only(_OPTIMIZER_SETTINGS):
            return False
        has_uneven_moments = request.moments and (request.mask or request.moments.skipped)
        return not (request.has_module_loss or request.gradient_source or request.alter or has_uneven_moments)

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        if any(request.loss for request in requests) and not self._has_one_output:
            # A loss might ignore an output, and the layers that lead only there must then sit the step out.
            yield from (train_module(self._model_cache.plain, request) for request in requests)
            return
        count = self._count_clients_at_once(requests)
        if self._stack is None or len(self._stack.weights) < count:
            self._stack = None  # This frees the old one first.
            self._stack = ClientStack(self._runner, count, int(_REPLAYS_SHARE * self._model_cache.group_bytes))
        for first in range(0, len(requests), count):
            with self._runner.model.masked(requests[0].mask):
                results = list(self._train(self._stack, requests[first : first + count]))
            results.reverse()
            while results:  # A result that is still held when the stack is filled again has to be copied.
                yield results.pop()

    def _count_clients_at_once(self, requests: Sequence[Request]) -> int:
        largest_batch = max(min(request.batch_size, len(request.data)) for request in requests)
        room_for_weights = _WEIGHTS_AT_ONCE // len(self._runner.model.flat)
        room_for_inputs = _INPUT_VALUES_AT_ONCE // (largest_batch * self._values_per_example)
        return max(1, min(room_for_weights, room_for_inputs, len(requests)))

    @cached_property
    def _has_one_output(self) -> bool:
        return isinstance(run_on_sample(self._model_cache.build(), self._model_cache.data), Tensor)

    def _train(self, stack: ClientStack, requests: Sequence[Request]) -> Iterator[Trained]:
        model = self._runner.model
        count = len(requests)
        stack.fill([request.start for request in requests])
        model.begin_training()
        has_class = requests[0].optimizer and requests[0].optimizer.torch_class
        optimizer = (StackedTorchOptimizer if has_class else StackedOptimizer)(stack, requests, model)
        has_own_losses = any(request.loss for request in requests)
        take_steps = self._step_on_own_losses if has_own_losses else self._step_on_tasks_loss
        lengths, losses = take_steps(stack, requests, optimizer)
        mean_losses = (losses.double().cpu().numpy() * lengths).sum(axis=1) / lengths.sum(axis=1)
        stacked_buffers = {name: buffer[:count] for name, buffer in stack.buffers.items()}
        statistics, counters = model.buffers.join_stacked(stacked_buffers, count)
        for client, steps in enumerate(np.count_nonzero(lengths, axis=1).tolist()):
            view = stack.delta_views.create(requests[0].base.parameters, stack.weights[client])
            buffers = requests[client].restore_frozen_buffers(statistics[client].clone(), counters[client].clone())
            moments = optimizer.read_moments(client, steps)
            yield Trained.unread(view.parameters, buffers, view, steps, float(mean_losses[client]), moments)

    def _step_on_tasks_loss(
        self, stack: ClientStack, requests: Sequence[Request], optimizer: StackedOptimizer
    ) -> tuple[np.ndarray, Tensor]:
        """Move the stack's rows through all their batches. Return their lengths and losses, as [clients, steps]."""
        batches = GroupBatches(requests, self._runner.preprocessor)
        losses = stack.weights.new_zeros(batches.lengths.shape)
        for step, rows, length in _iterate_steps(batches.lengths):
            for piece in stack.cut_into_pieces(rows):
                self._runner.model.dropout.begin_step(batches.seeds[piece], step)
                stack.differentiate(piece, *batches.take(piece, step, slice(length)), requests[0].mask)
            losses[rows, step] = stack.losses[rows]
            optimizer.step(rows, step)
        return batches.lengths, losses

    def _step_on_own_losses(
        self, stack: ClientStack, requests: Sequence[Request], optimizer: StackedOptimizer
    ) -> tuple[np.ndarray, Tensor]:
        """Do the same where a loss needs its client's own `Batch`."""
        lengths = pad_lengths([request.plan_steps() for request in requests])
        all_batches = [request.batches(self._runner.preprocessor) for request in requests]
        losses = stack.weights.new_zeros(lengths.shape)
        for step, rows, _ in _iterate_steps(lengths):
            batches = list(map(next, all_batches[rows]))
            self._runner.model.dropout.begin_step([request.seed for request in requests[rows]], step)
            own_losses = [partial(self._compute_loss, *pair) for pair in zip(requests[rows], batches, strict=True)]
            stack.differentiate_own_losses(rows, torch.stack([batch.inputs for batch in batches]), own_losses)
            losses[rows, step] = stack.losses[rows]
            optimizer.step(rows, step)
        return lengths, losses

    def _compute_loss(self, request: Request, batch: Batch, outputs: Tensor) -> Tensor:
        if isinstance(request.loss, OutputLoss):
            return request.loss.of_outputs(outputs, batch)
        return self._runner.task.mean_loss(outputs, batch.targets)


def _iterate_steps(lengths: np.ndarray) -> Iterator[tuple[int, slice, int]]:
    """Yield each step's number with each range of rows whose batches have one length, and that length."""
    for step, step_lengths in enumerate(lengths.T):
        yield from ((step, rows, length) for rows, length in find_equal_runs(step_lengths.tolist()) if length)


def _measure_client_bytes(model: ModelSpec, facts: TrainingFacts) -> int:
    """Return the memory that one client takes. It follows from shapes alone, so it is the same on any machine.

    It counts the client's vectors, the activations that its backward pass needs, and two gradients of the largest.
    """
    runner = model.model_cache(facts, CPU).plain
    runner.load(model.weights)
    module = runner.model.module
    activations: dict[int, Tensor] = {}

    def record_activation(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        activations[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    batches = runner.preprocessor.batches(Examples([facts.sample]), np.arange(_MEASURED_EXAMPLES), _MEASURED_EXAMPLES)
    batch = next(batches)
    seed_globals(0, CPU)
    with using_batchable_layers(module), torch.autograd.graph.saved_tensors_hooks(record_activation, lambda x: x):
        runner.mean_loss(module.train(), batch)
    for parameter in module.parameters():
        activations.pop(parameter.untyped_storage().data_ptr(), None)
    sizes = [tensor.untyped_storage().nbytes() for tensor in activations.values()]
    batch_size = facts.config.client.batch_size
    examples = facts.largest_client if batch_size == "full" else min(batch_size, facts.largest_client)
    activation_bytes = (sum(sizes) + 2 * max(sizes, default=0)) * examples // _MEASURED_EXAMPLES
    return _VECTORS_PER_CLIENT * runner.model.flat.nbytes + activation_bytes
