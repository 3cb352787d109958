"""A graph with its memory and programs: what a worker holds in place of a module."""

import ctypes
import functools
import math
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.core.allocation import allocate_zeros
from raysim.core.randomness import derive_seed
from raysim.core.weights import Weights
from raysim.training.compiled import library
from raysim.training.compiled.graph import BLOCK, FeatureMap, Graph
from raysim.training.compiled.memory import Pointer, place_buffers
from raysim.training.compiled.packing import Packing
from raysim.training.compiled.passes import Mode, PackedVectors, PassBuilder
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.compiled.token_ids import IdRanges
from raysim.training.delta_views import DeltaViews

C_TYPES = {torch.float32: "float", torch.float64: "double"}
"""The C type for each dtype that the kernels can be compiled for."""
_CACHED_PLANS = 256
# Evaluation takes so many examples at once that its largest map stays in the cache. Results do not depend on that.
# The more weights each pass reads, the more examples should share it.
_LEAST_EVALUATION_VALUES = 1 << 17
_MOST_EVALUATION_VALUES = 1 << 20
_MIN_EVALUATION_EXAMPLES = 12


class ExecutionPlan:
    """The programs for one mode. Its tensors are views of the arena, which the next plan to run overwrites."""

    @torch.inference_mode(False)  # It outlives its caller's mode.
    def __init__(
        self, network: "CompiledNetwork", mode: Mode, arena_number: int = 0, graph: Graph | None = None
    ) -> None:
        """Calls of the network whose backward passes are still to come need arenas of different numbers.

        A `graph` of some of the network's layers runs in place of the whole.
        """
        graph = graph or network.graph
        self._ending = graph.ending
        vectors = network.vectors
        passes = PassBuilder(graph, vectors, mode)
        classes = math.prod(graph.output_shape)
        loss_call = Call("cross_entropy", (passes.outputs, passes.output_gradient, mode.examples, classes))
        all_calls = [*passes.forward_calls, loss_call, *passes.backward_calls]
        ranges = tabulate_ranges(vectors.packing.live, passes.trained_names - passes.updated_in_backward)
        update_call = Call("update", (vectors.weights, vectors.gradient, ranges, len(ranges)))

        persistent = [passes.outputs.buffer, *(mask.values.buffer for mask in passes.torch_masks)]
        if mode.features:
            persistent += [passes.features.buffer, passes.feature_gradient.buffer]
        arena = network.reserve_arena(place_buffers([call.buffers for call in all_calls], persistent), arena_number)

        self.forward = Program(network.library, passes.forward_calls, arena)
        self.backward = Program(network.library, passes.backward_calls, arena)
        """Starts from `output_gradient`, for a loss that PyTorch computes."""
        self.whole = Program(network.library, all_calls, arena)
        """Runs both passes, with the cross-entropy between them."""
        self.update = Program(network.library, [update_call], arena)
        """Takes the optimizer's step."""

        def view_batch(pointer: Pointer, *shape: int) -> Tensor:
            return arena[pointer.buffer.start : pointer.buffer.stop].view(mode.examples, *shape)

        self.outputs = view_batch(passes.outputs, *graph.output_shape)
        self.output_gradient = view_batch(passes.output_gradient, *graph.output_shape)
        feature_count = mode.features.size if mode.features else 0
        self.features = view_batch(passes.features, feature_count)
        """The values of `Mode.features`, with a row for each example."""
        self._feature_gradient = view_batch(passes.feature_gradient, feature_count)
        self.torch_masks = [
            (mask, arena[mask.values.buffer.start : mask.values.buffer.stop]) for mask in passes.torch_masks
        ]
        """The dropout masks that PyTorch must draw before each step, each with the tensor to draw it into."""
        self.seed_keys = passes.seed_keys
        """For each of the step's seeds, the key that it is derived from."""
        self.counter_increments = _count_tracked_batches(graph, passes.measuring_norms)
        """What one step adds to the model's counters."""
        self._draws_by_layer = Counter(position for position, _ in self.seed_keys)

    def draw_masks(self, step: StepState, seed: int, step_number: int, earlier_calls: int = 0) -> np.ndarray | None:
        """Draw the masks that come from PyTorch's generator, and give `step` the seeds of the others.

        `earlier_calls` counts the step's calls of the network before this one. `step` has only the address of the
        seeds, so the caller must hold the result until the step has run.
        """
        for mask, values in self.torch_masks:
            mask.draw(values, 0)
        if not self.seed_keys:
            return None
        keys = [(layer, draw + earlier_calls * self._draws_by_layer[layer]) for layer, draw in self.seed_keys]
        seeds = np.array([derive_seed(seed, "dropout", step_number, *key) for key in keys])
        step.seeds = seeds.ctypes.data
        return seeds

    def load_output_gradient(self, gradient: Tensor | None) -> None:
        """Set where the backward pass starts, from the gradient of the model's outputs. None stands for zeros."""
        if gradient is None:
            self.output_gradient.zero_()
            return
        if self._ending:
            last_layers = self.outputs.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(getattr(last_layers, self._ending)(1), last_layers, gradient)
        self.output_gradient.copy_(gradient)

    def load_feature_gradient(self, gradient: Tensor | None) -> None:
        """Set the loss's own share of the gradient of `features`. None stands for zeros."""
        if gradient is None:
            self._feature_gradient.zero_()
        else:
            self._feature_gradient.view_as(gradient).copy_(gradient)


def _count_tracked_batches(graph: Graph, measuring_norms: list[str]) -> np.ndarray:
    counters = [slot for slot in graph.slots if slot.vector == "counters"]
    increments = [measuring_norms.count(slot.name.removesuffix(".num_batches_tracked")) for slot in counters]
    return np.repeat(np.array(increments, np.int64), [slot.size for slot in counters])


def tabulate_ranges(slices: Mapping[str, slice], names: frozenset[str]) -> np.ndarray:
    """Return the slices of these parameters as the table [range, (start, stop)] that the `update` kernel takes."""
    return np.array([(part.start, part.stop) for name, part in slices.items() if name in names], np.int64)


class _PackedCopy(NamedTuple):
    """A packed copy of a flat vector, with what shows that the vector has not changed since."""

    source: weakref.ref[Tensor]
    version: int
    values: Tensor

    def is_copy_of(self, parameters: Tensor, size: int) -> bool:
        return self.source() is parameters and self.version == parameters._version and self.values.shape[0] >= size


class CompiledNetwork:
    """Holds a graph's packed weights, its gradient, its running statistics and the arena of its feature maps."""

    def __init__(self, graph: Graph, frozen: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.graph = graph
        self.dtype = dtype
        self.all_names = frozenset(slot.name for slot in graph.slots)
        self.input_type = torch.int64 if graph.takes_ids else dtype
        self._id_ranges = IdRanges.of_input(graph) if graph.takes_ids else None
        self._counter_ranges = IdRanges.of_counters(graph)
        self.example_bytes = graph.input_size * dtype.itemsize
        self.library = library.load_kernels(C_TYPES[dtype])
        self.packing = Packing(graph, self.library, dtype)

        self._all_statistics, statistic_offsets = _join_statistics(graph, frozen, dtype)
        self._statistics_size = sum(slot.size for slot in graph.slots if slot.vector == "statistics")
        self.statistics = self._all_statistics[: self._statistics_size]
        """The running statistics that are part of the model's `Weights`."""
        counters_size = sum(slot.size for slot in graph.mirrored_counters)
        self._counters = self._all_statistics[self._statistics_size :][:counters_size] if counters_size else None

        weights = allocate_zeros(self.packing.size, dtype)
        self.packing.pack_frozen(frozen, weights)
        self.vectors = PackedVectors(
            self.packing, weights, allocate_zeros(self.packing.live_size, dtype), statistic_offsets
        )
        self.delta_views = DeltaViews()
        """The results that still point to the packed weights."""
        self.plan = functools.lru_cache(_CACHED_PLANS)(functools.partial(ExecutionPlan, weakref.proxy(self)))
        """Returns the plan for a `Mode`."""
        self._updates: dict[tuple[frozenset[str], bool], Program] = {}
        self._arenas: dict[int, Tensor] = {}
        self._scratch_vectors: dict[str, Tensor] = {}
        self._packed_copy: _PackedCopy | None = None
        largest_map = max(layer.output.blocks * layer.output.pixels for layer in graph.layers) * BLOCK
        evaluation_values = min(max(self.packing.live_size, _LEAST_EVALUATION_VALUES), _MOST_EVALUATION_VALUES)
        self._evaluation_examples = max(_MIN_EVALUATION_EXAMPLES, evaluation_values // largest_map)

    def reserve_arena(self, size: int, number: int = 0) -> Tensor:
        """Return an arena with at least so many values. Growing one drops the plans, which may use the old one."""
        if number in self._arenas and len(self._arenas[number]) < size:
            self.plan.cache_clear()
            del self._arenas[number]
        if number not in self._arenas:
            self._arenas[number] = allocate_zeros(size, self.dtype)
        return self._arenas[number]

    def reserve_vector(self, purpose: str) -> Tensor:
        """Return a scratch vector that is laid out like the trained weights. It is the same one for each purpose."""
        if purpose not in self._scratch_vectors:
            self._scratch_vectors[purpose] = allocate_zeros(self.packing.trained_size, self.dtype)
        return self._scratch_vectors[purpose]

    def plan_update(self, names: frozenset[str], is_idle: bool = False) -> Program:
        """Return the optimizer's step for these parameters: for their live weights, or for their idle ones."""
        if (names, is_idle) not in self._updates:
            ranges = tabulate_ranges(self.packing.idle if is_idle else self.packing.live, names)
            gradient = None if is_idle else self.vectors.gradient
            call = Call("update", (self.vectors.weights, gradient, ranges, len(ranges)))
            self._updates[names, is_idle] = Program(self.library, [call])
        return self._updates[names, is_idle]

    def take_gradient(self) -> Tensor:
        """Return the gradient in PyTorch's order, and reset it to zero."""
        gradient = self.unpack(self.vectors.gradient)
        self.vectors.gradient.zero_()
        return gradient

    def unpack(self, vector: Tensor) -> Tensor:
        """Return a copy in PyTorch's order of a packed vector, with zeros for the idle weights if it has none."""
        is_whole = vector.shape[0] >= self.packing.trained_size
        allocate = vector.new_empty if is_whole else vector.new_zeros
        return self.packing.unpack(vector, allocate(self.packing.flat_size))

    def pack_cached(self, parameters: Tensor, size: int) -> Tensor:
        """Return the first `size` packed values. The last copy is kept, since all of a round's clients ask for it."""
        if self._packed_copy is None or not self._packed_copy.is_copy_of(parameters, size):
            self._packed_copy = None  # frees the old one first
            values = self.packing.pack(parameters, allocate_zeros(size, self.dtype))
            self._packed_copy = _PackedCopy(weakref.ref(parameters), parameters._version, values)
        return self._packed_copy.values[:size]

    def load(self, weights: Weights, size: int, keep_copy: bool = False) -> StepState:
        """Load the first `size` packed values and the statistics, and return a fresh state for steps on them.

        `keep_copy` keeps a packed copy, which pays if many clients start from these weights.
        """
        step = self.load_statistics(weights)
        target = self.vectors.weights[:size]
        if keep_copy:
            target.copy_(self.pack_cached(weights.parameters, size))
        else:
            self.packing.pack(weights.parameters, target)
        return step

    def load_statistics(self, weights: Weights) -> StepState:
        """Do as `load`, for a caller that writes the packed parameters itself."""
        self.delta_views.copy_on_write()
        if self._statistics_size:
            self.statistics.copy_(weights.statistics)
        if self._counters is not None:
            self._counters.copy_(self._counter_ranges.check(weights.counters))
        return StepState(statistics=self._all_statistics.data_ptr(), repeats=1, gradient_weight=1)

    def takes(self, inputs: Any) -> bool:
        """Return whether this is an ordinary tensor, with one or more examples such as the graph was traced for."""
        is_ordinary = type(inputs) is Tensor and inputs.is_cpu and inputs.layout == torch.strided and inputs.ndim
        return bool(is_ordinary and self._has_traced_form(inputs) and inputs.shape[0])

    def _has_traced_form(self, inputs: Tensor) -> bool:
        return inputs.shape[1:] == self.graph.input_shape and inputs.dtype == self.input_type

    def check_inputs(self, inputs: Tensor) -> Tensor:
        """Return a batch as the kernels read it. Raises `ValueError` unless it is what the graph was traced for."""
        if not (self._has_traced_form(inputs) and inputs.is_cpu):
            raise ValueError(
                f"the model takes {self.input_type} {self.graph.input_shape}, and got {inputs.dtype} {inputs.shape[1:]}"
            )
        if self._id_ranges:
            return self._id_ranges.check(inputs).to(self.dtype).contiguous()
        return inputs.contiguous()

    def apply_ending(self, outputs: Tensor) -> Tensor:
        """Return the model's outputs from the last layer's, by applying the graph's last function if it has one."""
        if self.graph.ending is None:
            return outputs
        return getattr(outputs, self.graph.ending)(1)

    def evaluate(
        self, step: StepState, inputs: Tensor, feature_map: FeatureMap | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the model's outputs in evaluation mode, under the weights that `load` returned `step` for.

        If a `feature_map` is given, its values come second, with a row for each example.
        """
        inputs = self.check_inputs(inputs)
        count = inputs.shape[0]
        outputs = torch.empty(count, *self.graph.output_shape, dtype=self.dtype)
        features = torch.empty(count, feature_map.size, dtype=self.dtype) if feature_map else None
        for first in range(0, count, self._evaluation_examples):
            plan = self.plan(Mode(min(self._evaluation_examples, count - first), features=feature_map))
            step.inputs = inputs.data_ptr() + first * self.example_bytes
            plan.forward.run(step)
            _copy_rows(plan.outputs, outputs, first)
            if features is not None:
                _copy_rows(plan.features, features, first)
        return self.apply_ending(outputs), features


def _copy_rows(source: Tensor, target: Tensor, first: int) -> None:
    """Copy a contiguous tensor into another's rows from `first` on. PyTorch would take several times as long."""
    ctypes.memmove(target.data_ptr() + first * source.nbytes // source.shape[0], source.data_ptr(), source.nbytes)


def _join_statistics(graph: Graph, frozen: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[Tensor, dict[str, int]]:
    """Return one vector for all running statistics, and where each begins. The frozen ones come last, filled in."""
    parts = {slot.name: torch.empty(slot.size, dtype=dtype) for slot in graph.slots if slot.vector == "statistics"}
    parts |= {slot.name: torch.empty(slot.size, dtype=dtype) for slot in graph.mirrored_counters}
    for layer in graph.layers:
        for name in layer.statistic_names:
            if name not in parts:
                parts[name] = frozen[name].to(dtype)
    offsets = {}
    size = 0
    for name, values in parts.items():
        offsets[name] = size
        size += len(values)
    return torch.cat([torch.empty(0, dtype=dtype), *parts.values()]), offsets
