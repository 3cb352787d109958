"""Calling the C++ of the `compiled_low_rank` path, which trains a classifier of linear layers and ReLU.

compiled/kernels/low_rank.h has the arithmetic. It takes one client after another, so they need not share a version of
the model to be quick.
"""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raysim.core.allocation import allocate_zeros
from raysim.core.deltas import Delta, DeltaSum
from raysim.core.weights import Moments
from raysim.training.batches import Preprocessor, Scales
from raysim.training.compiled import library
from raysim.training.compiled.graph import pad_to_blocks
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.requests import Request, Trained
from raysim.training.trainers.dense_networks import list_dense_layers
from raysim.training.trainers.group_batches import GroupBatches

# With a stride of whole blocks of rows, the blocks of a history would compete for the same lines of the cache.
_SPARE_ROWS = 4
# The kernels drive Python out of the core's caches, and so train a chunk of clients at once, whose histories stay in
# the last cache.
_CHUNK_BYTES = 6 << 20


def load_dense_kernels(dtype: torch.dtype) -> ctypes.CDLL:
    """Return these kernels, compiled if need be. Raises `UnavailableError`."""
    return library.load_kernels(C_TYPES[dtype], "-DONLY_LOW_RANK")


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


class _Source(NamedTuple):
    """The examples that some clients' steps read. `rows` and `labels` are [client, step, example]."""

    inputs: Tensor
    rows: Tensor
    labels: Tensor
    scales: Scales


class _Chunk(NamedTuple):
    """What is left of some clients' training."""

    histories: Tensor
    rows: int
    """The room for examples in each history."""
    examples: np.ndarray
    """How many each client has seen."""
    losses: np.ndarray


class DenseKernels:
    """Holds the server's packed weights, and trains a group's clients a few at a time."""

    def __init__(self, module: nn.Module, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._scales = preprocessor.find_scale_of_each_value()
        self._dtype = next(module.parameters()).dtype
        self._size = sum(parameter.numel() for parameter in module.parameters())
        self._library = load_dense_kernels(self._dtype)
        self._layers, packed_size = _lay_out(list_dense_layers(module))
        self._network = (np.array(self._layers, np.int64), len(self._layers))
        self._packed = allocate_zeros(packed_size, self._dtype)
        self._packed_source: tuple[weakref.ref[Tensor], int] | None = None
        self._row_size = sum(pad_to_blocks(layer.inputs) + pad_to_blocks(layer.outputs) for layer in self._layers)

    def train(self, requests: Sequence[Request]) -> Iterator[Trained]:
        """Yield the results of requests that have one learning rate."""
        batches = GroupBatches(requests, self._preprocessor)
        client_bytes = _count_rows(batches.lengths) * self._row_size * self._dtype.itemsize
        chunk_count = math.ceil(len(requests) / max(1, _CHUNK_BYTES // client_bytes))
        bounds = [len(requests) * number // chunk_count for number in range(chunk_count + 1)]
        for clients in map(slice, bounds, bounds[1:]):
            chunk = self._train_chunk(
                requests[clients], batches.lengths[clients], self._choose_source(batches, clients)
            )
            results = zip(requests[clients], chunk.losses.tolist(), strict=True)
            for position, (request, loss) in enumerate(results):
                delta = _HistoryDelta(self, chunk, position, request.base.parameters)
                yield Trained.unread(delta.parameters, request.start, delta, request.steps, loss, Moments())

    def add_deltas(self, chunk: _Chunk, weights: dict[int, float], total: Tensor) -> None:
        """Add the weighted deltas of the clients at these positions to a flat vector."""
        self._check_vector(total)
        terms = (len(weights), np.array(list(weights), np.int64), np.array(list(weights.values()), np.float64))
        arguments = (*self._network, chunk.histories, chunk.rows, *terms, chunk.examples, total)
        Program(self._library, [Call("add_dense_deltas", arguments)]).run(StepState())

    def _choose_source(self, batches: GroupBatches, clients: slice) -> _Source:
        """Return the stored examples if the kernels can standardise them, and otherwise the prepared batches."""
        located = batches.locate(clients)
        if located and self._scales:
            stored = located[0]
            if stored.dtype in (torch.uint8, self._dtype) and stored.shape[1:] == self._scales.mean.shape:
                return _Source(*located, self._scales)
        inputs, labels = batches.take(clients)
        if inputs.dtype != self._dtype:
            raise ValueError(f"the model takes values of {self._dtype}, and got {inputs.dtype}")
        rows = torch.arange(math.prod(inputs.shape[:3])).view(inputs.shape[:3])
        unscaled = Scales(inputs.new_zeros(inputs.shape[3:]), inputs.new_ones(inputs.shape[3:]))
        return _Source(inputs.flatten(0, 2), rows, labels, unscaled)

    def _train_chunk(self, requests: Sequence[Request], lengths: np.ndarray, source: _Source) -> _Chunk:
        """Train these clients in one call of C++."""
        self._check_examples(source, lengths)
        optimizers = [request.optimizer for request in requests if request.optimizer]
        mus = np.array([float(optimizer.mu) for optimizer in optimizers])
        rows = _count_rows(lengths)
        classes = pad_to_blocks(self._layers[-1].outputs)
        histories = self._allocate(len(requests) * rows * self._row_size)
        chunk = _Chunk(histories, rows, lengths.sum(axis=1), np.empty(len(requests)))
        scratch = [self._allocate(rows * width) for width in (self._row_size, classes, rows, 2 * classes)]
        features = self._layers[0].inputs
        stored = (source.inputs.contiguous(), source.inputs.dtype == torch.uint8, features)
        reading = (*stored, source.rows.contiguous(), 1, *source.scales, self._allocate(features))
        arguments = (*source.labels.shape[1:], *reading, source.labels.contiguous(), lengths, mus, chunk.losses)
        arguments += (histories, rows, *scratch)

        calls = []
        packed_source = self._packed_source
        self._packed_source = None  # until the calls have run
        for _, neighbours in groupby(range(len(requests)), lambda position: id(requests[position].base.parameters)):
            positions = list(neighbours)
            base = requests[positions[0]].base.parameters
            if not (packed_source and packed_source[0]() is base and packed_source[1] == base._version):
                self._check_vector(base)
                calls.append(Call("pack_dense", (*self._network, base.contiguous(), self._packed)))
                packed_source = (weakref.ref(base), base._version)
            calls.append(
                Call("train_dense", (*self._network, self._packed, positions[0], positions[-1] + 1, *arguments))
            )
        Program(self._library, calls).run(StepState(learning_rate=optimizers[0].lr))
        self._packed_source = packed_source
        return chunk

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self._dtype)

    def _check_examples(self, source: _Source, lengths: np.ndarray) -> None:
        features = self._layers[0].inputs
        labels = source.labels
        if math.prod(source.inputs.shape[1:]) != features:
            raise ValueError(f"the model takes {features} values, and got {tuple(source.inputs.shape[1:])}")
        if labels.ndim != 3 or labels.dtype != torch.int64:
            raise ValueError(f"each example needs one class, and got {labels.dtype} {tuple(labels.shape[3:])}")
        assert source.scales.mean.dtype == self._dtype
        assert source.rows.shape == labels.shape and labels.shape[:2] == lengths.shape
        for label in map(int, torch.aminmax(labels)):
            if not 0 <= label < self._layers[-1].outputs:
                raise IndexError(f"Target {label} is out of bounds.")

    def _check_vector(self, vector: Tensor) -> None:
        if vector.shape != (self._size,) or vector.dtype != self._dtype or not vector.is_cpu:
            raise ValueError(
                f"the model has {self._size} values of {self._dtype}, and got {vector.dtype} {vector.shape}"
            )


@dataclass(frozen=True)
class _HistoryDelta(Delta):
    """A client's delta, as the factors that the kernels have left."""

    kernels: DenseKernels
    chunk: _Chunk
    position: int
    base: Tensor

    def parameters(self) -> Tensor:
        return self.subtract_from(self.base.clone())

    def dense(self) -> Tensor:
        vector = torch.zeros_like(self.base)
        self.kernels.add_deltas(self.chunk, {self.position: 1}, vector)
        return vector

    def add_to(self, total: DeltaSum, weight: float) -> None:
        """Put off the product until the sum comes to another chunk, so that one call adds all of this one."""
        terms = total.postponed.get(self.kernels)
        if terms is None or terms.chunk is not self.chunk:
            total.total()
            terms = total.postponed[self.kernels] = _ChunkSum(self.kernels, self.chunk, {})
        terms.weights[self.position] = terms.weights.get(self.position, 0) + weight


class _ChunkSum(NamedTuple):
    """A weighted sum of one chunk's deltas."""

    kernels: DenseKernels
    chunk: _Chunk
    weights: dict[int, float]
    """By the client's position in the chunk."""

    def add_to(self, total: Tensor) -> None:
        self.kernels.add_deltas(self.chunk, self.weights, total)


def _count_rows(lengths: np.ndarray) -> int:
    """Return the rows of a history that holds the batches of any of these clients."""
    return pad_to_blocks(int(lengths.sum(axis=1).max())) + _SPARE_ROWS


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
