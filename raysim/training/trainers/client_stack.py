"""Several clients' weights as rows, and their gradients under `vmap`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from raysim.core.parts import Part
from raysim.core.weights import Weights
from raysim.models.state.snapshots import Attributes, Snapshot
from raysim.training.delta_views import DeltaViews
from raysim.training.model_cache import ModelRunner
from raysim.training.operators.fast_layers import is_known_convolution
from raysim.training.operators.im2col import convolve_windows
from raysim.training.trainers.replays import Recording, Replays
from raysim.training.worker_model import WorkerModel

# The fastest products need each client's row to begin at a multiple of so many values.
_ALIGNMENT = 64

LossOfOutputs = Callable[[Tensor], Tensor]


class Rows:
    """Room for some clients. It stays at its address from group to group, as a CUDA graph needs."""

    def __init__(self, model: WorkerModel, capacity: int) -> None:
        size = len(model.flat)
        padded_size = math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        self.weights = model.flat.new_zeros(capacity, padded_size)[:, :size]
        self.gradients = model.flat.new_zeros(capacity, padded_size)[:, :size]
        self.buffers = {
            name: buffer.new_empty(capacity, *buffer.shape) for name, buffer in model.module.named_buffers()
        }
        self.losses = model.flat.new_empty(capacity)

    def list_inputs(self, rows: slice) -> list[Tensor]:
        return [vector[rows] for vector in (self.weights, *self.buffers.values())]

    def list_results(self, rows: slice) -> list[Tensor]:
        return [vector[rows] for vector in (self.gradients, self.losses, *self.buffers.values())]


class ClientStack(Rows):
    """The clients that train together.

    A CUDA graph holds addresses, and unequal clients step in ever new ranges of rows. So a range that is not the whole
    group is cut into powers of two, and each piece is copied to the front of a second `Rows`. A few graphs then serve
    them all.
    """

    def __init__(self, runner: ModelRunner, capacity: int, replay_bytes: int) -> None:
        super().__init__(runner.model, capacity)
        self._model = runner.model
        self._task = runner.task
        self._filled = slice(0, 0)
        self._piece: Rows | None = None
        self._replays = Replays(runner.model.device, replay_bytes)
        self.delta_views = DeltaViews()

    def fill(self, starts: Sequence[Weights]) -> None:
        """Give the first rows these weights, one for each."""
        model = self._model
        self.delta_views.copy_on_write()
        self._filled = slice(0, len(starts))
        for rows, _ in find_equal_runs([id(start) for start in starts]):
            model.load(starts[rows.start])
            self.weights[rows] = model.flat
            for name, buffer in model.module.named_buffers():
                self.buffers[name][rows] = buffer

    def cut_into_pieces(self, rows: slice) -> Iterator[slice]:
        """Yield the ranges that `differentiate` takes."""
        if rows == self._filled:
            yield rows
            return
        start = rows.start
        while start < rows.stop:
            stop = start + _round_down_to_power_of_two(rows.stop - start)
            yield slice(start, stop)
            start = stop

    def differentiate(self, rows: slice, inputs: Tensor, targets: Tensor, mask: Part | None) -> None:
        """Set these rows' `losses` and `gradients` for one batch each, and update their `buffers`."""
        if rows == self._filled:
            self._replay(self, inputs, targets, mask)
            return
        self._piece = self._piece or Rows(self._model, _round_down_to_power_of_two(len(self.weights) - 1))
        front = slice(0, len(inputs))
        _copy_each(self._piece.list_inputs(front), self.list_inputs(rows))
        self._replay(self._piece, inputs, targets, mask)
        _copy_each(self.list_results(rows), self._piece.list_results(front))

    def differentiate_own_losses(self, rows: slice, inputs: Tensor, losses: Sequence[LossOfOutputs]) -> None:
        """Do as `differentiate` does, with a loss for each row. Those are Python, so no graph can replay them."""
        parameters, outputs = self._run_model(self, rows, {}, lambda outputs: outputs, inputs)
        output_gradients = []
        for row, (loss, own_outputs) in enumerate(zip(losses, outputs.detach(), strict=True), rows.start):
            value = loss(own_outputs.requires_grad_().clone())
            value.backward()
            self.losses[row] = value.detach()
            output_gradients.append(torch.zeros_like(own_outputs) if own_outputs.grad is None else own_outputs.grad)
        self._backpropagate(outputs, torch.stack(output_gradients), parameters, self.gradients[rows])

    def _replay(self, room: Rows, inputs: Tensor, targets: Tensor, mask: Part | None) -> None:
        self._replays.run(
            key=(room is self, inputs.shape, mask.names if mask else None),
            arguments=[inputs, targets],
            work=partial(self._differentiate, room, slice(0, len(inputs))),
            refresh=lambda recording: self._model.dropout.redraw(recording.draws),
        )

    def _differentiate(self, room: Rows, rows: slice, recording: Recording) -> None:
        parameters, losses = self._run_model(room, rows, recording.draws, self._task.mean_loss, *recording.arguments)
        self._backpropagate(losses.sum(), None, parameters, room.gradients[rows])
        room.losses[rows] = losses.detach()

    def _run_model(
        self, room: Rows, rows: slice, draws: dict[Any, Tensor], finish: Callable[..., Tensor], *batch: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return the rows' parameters, and `finish(outputs, *targets)` of each. `batch` is inputs and any targets."""
        model = self._model
        pieces = self._split_by_name(room.weights[rows])
        parameters = {name: piece.detach().requires_grad_() for name, piece in pieces.items()}
        buffers = {name: buffer[rows] for name, buffer in room.buffers.items()}

        def run_client(client: Tensor, tensors: dict[str, Tensor], inputs: Tensor, *targets: Tensor) -> Tensor:
            with model.dropout.under_vmap(client, draws):
                return finish(functional_call(model.module, tensors, inputs), *targets)

        clients = torch.arange(rows.stop - rows.start, device=model.device)
        attributes = Snapshot()
        for name, layer in model.module.named_modules():
            attributes.add(name, Attributes(layer))
        with using_batchable_layers(model.module):
            results = vmap(run_client, randomness="same")(clients, parameters | buffers, *batch)
        # A model that is pure on the CPU may still move a tensor to the GPU and keep it. The next load frees that one.
        if attributes.find_change() is not None:
            self._replays.stop_capturing()
        return list(parameters.values()), results

    def _backpropagate(self, values: Tensor, factors: Tensor | None, parameters: list[Tensor], into: Tensor) -> None:
        gradients = torch.autograd.grad(values, parameters, factors, materialize_grads=True)
        _copy_each(list(self._split_by_name(into).values()), gradients)

    def _split_by_name(self, rows: Tensor) -> dict[str, Tensor]:
        model = self._model
        return {slot.name: piece for slot, piece in zip(model.slots, model.split(rows), strict=False)}


@contextmanager
def using_batchable_layers(module: nn.Module) -> Iterator[None]:
    """Compute convolutions and attention as matrix products in this block, since `vmap` batches those well.

    It would make a convolution a grouped one, which is slower, and before PyTorch 2.14 it fails on fused attention.
    """
    layers = list(filter(is_known_convolution, module.modules()))
    for layer in layers:
        layer.forward = partial(convolve_windows, layer)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for layer in layers:
            del layer.forward


def find_equal_runs(values: Sequence[Any], start: int = 0) -> Iterator[tuple[slice, Any]]:
    """Yield the rows and the value of each run of equal neighbours, where the first value is that of row `start`.

    A group's clients are in order of size, so the lengths of their batches make few runs.
    """
    for value, run in groupby(values):
        stop = start + len(list(run))
        yield slice(start, stop), value
        start = stop


def _round_down_to_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source.detach())
