"""The `low_rank` path's commonest case in C++: a classifier of linear layers and ReLU, on one core of a CPU.

compiled/kernels/low_rank.h has the arithmetic. One call takes all of a client's steps, so clients need not share a
version of the model to be quick.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raysim.core.deltas import Delta, DeltaSum
from raysim.core.weights import Moments
from raysim.tasks.base import Task
from raysim.tasks.supervised import Classification
from raysim.training.batches import Preprocessor
from raysim.training.compiled import library
from raysim.training.compiled.graph import pad_to_blocks
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.program import Call, Program, StepState, allocate_zeros
from raysim.training.delta_views import DeltaViews
from raysim.training.requests import Request, Trained
from raysim.training.trainers.dense_networks import list_dense_layers

MOST_EXAMPLES_SEEN = 256
"""A client's correction grows with the square of the examples that it sees in a request."""
_OPTIMIZER_SETTINGS = frozenset({"lr", "mu", "anchor"})
# With a stride of whole blocks of rows, the blocks of a history would compete for the same lines of the cache.
_SPARE_ROWS = 4
_CACHED_PROGRAMS = 256


def suits_kernels(module: nn.Module, task: Task) -> bool:
    """Return whether the kernels can train this dense network."""
    kinds = [type(layer) for layer in list_dense_layers(module)]
    has_known_layers = set(kinds) <= {nn.Linear, nn.ReLU} and kinds[0] is kinds[-1] is nn.Linear
    return has_known_layers and type(task) is Classification and not task.label_smoothing


class _LayerEntry(NamedTuple):
    """Mirrors `DenseLayer` in kernels/low_rank.h."""

    inputs: int
    outputs: int
    has_bias: bool
    has_relu: bool
    flat_offset: int
    forward_offset: int
    backward_offset: int
    bias_offset: int


class DenseKernels:
    """Holds the server's packed weights and one client's histories, and trains a client at a time."""

    def __init__(self, module: nn.Module, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self.dtype = next(module.parameters()).dtype
        self.size = sum(parameter.numel() for parameter in module.parameters())
        self._library = library.load_kernels(C_TYPES[self.dtype])
        self._layers, packed_size = _lay_out(list_dense_layers(module))
        self._network = (np.array(self._layers, np.int64), len(self._layers))
        self._packed = allocate_zeros(packed_size, self.dtype)
        self._packed_source: tuple[weakref.ref[Tensor], int] | None = None

        rows = _count_rows(MOST_EXAMPLES_SEEN)
        classes = pad_to_blocks(self._layers[-1].outputs)
        self._row_size = sum(pad_to_blocks(layer.inputs) + pad_to_blocks(layer.outputs) for layer in self._layers)
        self._histories = allocate_zeros(rows * self._row_size, self.dtype)
        self._scratch = [
            allocate_zeros(rows * width, self.dtype) for width in (self._row_size, classes, rows, 2 * classes)
        ]
        self._views = DeltaViews()
        self._get_training = functools.lru_cache(_CACHED_PROGRAMS)(self._make_training)

    @staticmethod
    def accepts(request: Request) -> bool:
        """Return whether a request of the `low_rank` path is for SGD on the server's whole model."""
        optimizer = request.optimizer
        assert optimizer
        base = request.base.parameters
        stays_at_base = request.start.parameters is base and (not optimizer.mu or optimizer.anchor is base)
        return stays_at_base and not request.mask and optimizer.uses_only(_OPTIMIZER_SETTINGS)

    def train(self, request: Request) -> Trained:
        optimizer = request.optimizer
        assert optimizer
        lengths, order, augmentations = request.plan_steps()
        batch = next(self._preprocessor.batches(request.data, order, len(order), augmentations))
        inputs = batch.inputs.contiguous()
        labels = batch.targets.contiguous()
        self._check_examples(inputs, labels, len(order))

        self._views.copy_on_write()
        self._pack(request.base.parameters)
        program, histories = self._get_training(tuple(lengths))
        step = StepState(
            inputs=inputs.data_ptr(), labels=labels.data_ptr(), learning_rate=optimizer.lr, prox_mu=optimizer.mu
        )
        program.run(step)
        delta = self._views.track(_HistoryDelta(self, request.base.parameters, histories, len(order)))
        return Trained.unread(delta.parameters, request.start, delta, len(lengths), step.loss, Moments())

    def add_delta(self, histories: Tensor, examples: int, total: Tensor, weight: float) -> None:
        """Add the weighted delta of a client with these histories to a flat vector."""
        self._check_vector(total)
        call = Call("add_dense_delta", (*self._network, histories, _count_rows(examples), examples, total))
        Program(self._library, [call]).run(StepState(gradient_weight=weight))

    def _pack(self, parameters: Tensor) -> None:
        """Pack the server's parameters, unless the last client had the same."""
        source = self._packed_source
        if source and source[0]() is parameters and source[1] == parameters._version:
            return
        self._check_vector(parameters)
        call = Call("pack_dense", (*self._network, parameters.contiguous(), self._packed))
        Program(self._library, [call]).run(StepState())
        self._packed_source = (weakref.ref(parameters), parameters._version)

    def _make_training(self, lengths: tuple[int, ...]) -> tuple[Program, Tensor]:
        """Return the program for batches of these lengths, and the histories that it fills."""
        assert min(lengths) > 0 and sum(lengths) <= MOST_EXAMPLES_SEEN
        rows = _count_rows(sum(lengths))
        histories = self._histories[: rows * self._row_size]
        batch_ends = np.cumsum(lengths, dtype=np.int64)
        arguments = (*self._network, self._packed, batch_ends, len(lengths), rows, histories, *self._scratch)
        return Program(self._library, [Call("train_dense", arguments)]), histories

    def _check_examples(self, inputs: Tensor, labels: Tensor, count: int) -> None:
        features = self._layers[0].inputs
        if inputs.numel() != count * features or inputs.dtype != self.dtype:
            raise ValueError(
                f"the model takes {features} {self.dtype} values, and got {inputs.dtype} {inputs.shape[1:]}"
            )
        if labels.shape != (count,) or labels.dtype != torch.int64:
            raise ValueError(f"each example needs one class, and got {labels.dtype} {labels.shape[1:]}")
        classes = labels.tolist()
        for label in (min(classes), max(classes)):
            if not 0 <= label < self._layers[-1].outputs:
                raise IndexError(f"Target {label} is out of bounds.")

    def _check_vector(self, vector: Tensor) -> None:
        if vector.shape != (self.size,) or vector.dtype != self.dtype or not vector.is_cpu:
            raise ValueError(f"the model has {self.size} {self.dtype} values, and got {vector.dtype} {vector.shape}")


@dataclass(eq=False)
class _HistoryDelta(Delta):
    """A client's delta, as the factors that the kernels have left."""

    kernels: DenseKernels
    base: Tensor
    trained: Tensor
    """The histories, under the name by which `DeltaViews` copies them."""
    examples: int

    def parameters(self) -> Tensor:
        return self.subtract_from(self.base.clone())

    def dense(self) -> Tensor:
        total = DeltaSum(torch.zeros_like(self.base))
        self.add_to(total, 1)
        return total.vector

    def add_to(self, total: DeltaSum, weight: float) -> None:
        self.kernels.add_delta(self.trained, self.examples, total.vector, weight)


def _count_rows(examples: int) -> int:
    return pad_to_blocks(examples) + _SPARE_ROWS


def _lay_out(modules: Sequence[nn.Module]) -> tuple[list[_LayerEntry], int]:
    """Return an entry for each linear layer, and the size of the packed vector."""
    entries: list[_LayerEntry] = []
    flat_offset = 0
    packed_offset = 0
    for module in modules:
        if not isinstance(module, nn.Linear):
            entries[-1] = entries[-1]._replace(has_relu=True)
            continue
        outputs, inputs = module.weight.shape
        if entries and inputs != entries[-1].outputs:
            raise ValueError(f"a layer of {inputs} inputs follows one of {entries[-1].outputs} outputs")
        weight_size = pad_to_blocks(inputs) * pad_to_blocks(outputs)
        backward_offset = packed_offset + weight_size
        bias_offset = backward_offset + weight_size if entries else backward_offset
        has_bias = module.bias is not None
        entries.append(
            _LayerEntry(inputs, outputs, has_bias, False, flat_offset, packed_offset, backward_offset, bias_offset)
        )
        flat_offset += sum(parameter.numel() for parameter in module.parameters())
        packed_offset = bias_offset + pad_to_blocks(outputs)
    return entries, packed_offset
