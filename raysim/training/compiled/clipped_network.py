"""The programs and the memory with which a compiled network sums its examples' clipped gradients."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from raysim.core.allocation import allocate_zeros
from raysim.training.compiled import gram_norms  # noqa: F401  (It registers its rules.)
from raysim.training.compiled.example_passes import ExamplePassBuilder, SingleExampleBuilder
from raysim.training.compiled.memory import Buffer, Pointer, place_buffers
from raysim.training.compiled.network import CompiledNetwork, tabulate_ranges
from raysim.training.compiled.noise import NoiseVector
from raysim.training.compiled.program import Call, Program

# A larger batch goes through in pieces. That bounds the number of plans too, as a Poisson batch may have any size.
_MOST_EXAMPLES = 32
# The most values of the examples' own gradients that are kept at once.
_MOST_KEPT_VALUES = 1 << 24


class ClippingPlan:
    """The programs for one number of examples. Its tensors are views of the arena, which the next plan overwrites."""

    def __init__(self, network: CompiledNetwork, passes: ExamplePassBuilder) -> None:
        examples = passes.mode.examples
        output_shape = network.graph.output_shape
        loss_arguments = (passes.outputs, passes.output_gradient, examples, math.prod(output_shape))
        measuring_calls = [*passes.forward_calls, Call("example_cross_entropy", loss_arguments), *passes.backward_calls]
        persistent = [passes.outputs.buffer, *(mask.values.buffer for mask in passes.torch_masks)]
        timeline = _list_buffers_by_call([*measuring_calls, *passes.summing_calls])
        size = place_buffers(timeline, persistent)
        # Growing the arena drops all plans, so it grows with room for larger batches. What is not used takes no memory.
        self.arena = network.reserve_arena(size if size <= len(network.reserve_arena(0)) else 2 * size)

        self.whole = Program(network.library, measuring_calls, self.arena)
        """Runs both passes, with the cross-entropy between them, and adds to `squared_norms`."""
        self.add_up = Program(network.library, passes.summing_calls, self.arena)
        """Adds the examples' gradients to the total, each times its value of `factors` and the `gradient_weight`."""
        self.squared_norms: np.ndarray = passes.squared_norms
        self.factors: np.ndarray = passes.factors

        def view_batch(pointer: Pointer, *shape: int) -> Tensor:
            return self.arena[pointer.buffer.start : pointer.buffer.stop].view(examples, *shape)

        self.outputs = view_batch(passes.outputs, *output_shape)
        self.output_gradient = view_batch(passes.output_gradient, *output_shape)
        self.torch_masks = [
            (mask, self.arena[mask.values.buffer.start : mask.values.buffer.stop]) for mask in passes.torch_masks
        ]
        self.seed_keys = passes.seed_keys
        self._loss_position = len(passes.forward_calls)
        self._library = network.library

    @cached_property
    def forward(self) -> Program:
        return Program(self._library, self.whole.calls[: self._loss_position], self.arena)

    @cached_property
    def backward(self) -> Program:
        """Starts from `output_gradient`, for a loss that PyTorch computes."""
        return Program(self._library, self.whole.calls[self._loss_position + 1 :], self.arena)


class ClippedNetwork:
    """A network's plans for one set of trained tensors. Raises `UnsupportedError` if its layers mix the examples."""

    def __init__(self, network: CompiledNetwork, trained_names: frozenset[str]) -> None:
        packing = network.packing
        self._network = network
        self.total = allocate_zeros(packing.trained_size, network.dtype)
        """The step's gradient in the kernels' order. It has the idle taps too, since noise moves those."""
        self.noise = NoiseVector(network.library, packing.flat_size, network.dtype)
        self.load_noise = packing.plan_pack(self.noise.values, self.total)
        """Sets `total` to the noise that was drawn last."""
        vectors = replace(network.vectors, gradient=allocate_zeros(packing.live_size, network.dtype))
        self._single = SingleExampleBuilder(network.graph, vectors, trained_names)
        kept_values = ExamplePassBuilder(self._single, self.total, examples=2).kept_values
        self.most_examples = min(_MOST_EXAMPLES, max(1, _MOST_KEPT_VALUES // max(1, kept_values)))
        """The most examples that a plan may take."""
        tables = [tabulate_ranges(stretch, trained_names).reshape(-1, 2) for stretch in (packing.live, packing.idle)]
        ranges = np.concatenate(tables)
        self.update = Program(network.library, [Call("update", (vectors.weights, self.total, ranges, len(ranges)))])
        """Takes the optimizer's step along `total`."""
        self._plans: dict[int, ClippingPlan] = {}
        self._arena = network.reserve_arena(0)

    def get_plan(self, examples: int) -> ClippingPlan:
        """Return the plan for so many examples, which is made when it is first asked for."""
        if examples not in self._plans:
            plan = ClippingPlan(self._network, ExamplePassBuilder(self._single, self.total, examples))
            if plan.arena is not self._arena:  # It has grown, and the other plans would keep the old one alive.
                self._plans.clear()
                self._arena = plan.arena
            self._plans[examples] = plan
        return self._plans[examples]


def _list_buffers_by_call(calls: list[Call]) -> list[list[Buffer]]:
    """Return the buffers of each call. Of a call in a loop, only the first and the last turn decide what is in use."""
    last_turns = {id(call): position for position, call in enumerate(calls)}
    first_turns = {id(call): position for position, call in reversed(list(enumerate(calls)))}
    return [calls[position].buffers for position in sorted({*first_turns.values(), *last_turns.values()})]
