"""The kernel calls that sum a batch's gradients with a factor for each example, which follows from its gradient's norm.

One backward pass over the whole batch computes only the gradients of the feature maps. On its way, each layer that
trains adds its share to the examples' squared norms, and keeps what it needs. Once the factors are known, a second list
of calls adds up the parameters' gradients from that. How a layer does both is its rule, `emit_example_gradients`.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raysim.training.compiled.graph import FeatureMap, Graph, Layer, require
from raysim.training.compiled.memory import Buffer, MapView, Pointer, allocate_scratch
from raysim.training.compiled.passes import EmitBackward, Mode, PackedVectors, PassBuilder
from raysim.training.compiled.program import Call


class _SplitPassBuilder(PassBuilder):
    """Emits a layer's backward calls in two parts: for the gradients of its inputs, and for those of its parameters."""

    def __init__(self, graph: Graph, vectors: PackedVectors, mode: Mode) -> None:
        self._asked_names: set[str] | None = None
        """While the part for the parameters is emitted, those whose gradient the layer has asked for."""
        super().__init__(graph, vectors, mode)

    def get_parameter_gradient(self, name: str | None) -> Tensor | None:
        if name is None or self._asked_names is None:
            return None
        self._asked_names.add(name)
        return super().get_parameter_gradient(name)

    def needs_gradient(self, feature_map: FeatureMap) -> bool:
        return self._asked_names is None and super().needs_gradient(feature_map)

    def list_trained(self, layer: Layer) -> list[str]:
        """Return the names of the layer's parameters that train."""
        return [name for name in dict.fromkeys(layer.parameter_names) if name in self.trained_names]

    def list_parameter_calls(self, layer: Layer, emit_backward: EmitBackward, gradient: MapView) -> list[Call]:
        """Return the calls that add to the gradients of the layer's parameters, and do nothing for its inputs."""
        pass_calls = self._calls
        parameter_calls: list[Call] = []
        self._calls = parameter_calls
        self._asked_names = set()
        emit_backward(gradient)
        require(self._asked_names.issuperset(self.list_trained(layer)), "has a layer whose backward pass is one piece")
        self._calls = pass_calls
        self._asked_names = None
        return parameter_calls

    def list_known_maps(self, layer: Layer, gradient: MapView) -> list[MapView]:
        """Return the maps that the passes have left for a layer's backward calls, its inputs and its output last."""
        argmax = self.pooled_argmax.get(layer.output)
        pooled = [] if argmax is None else [gradient._replace(values=argmax)]
        return [gradient, *pooled, *map(self.get_view, layer.inputs), self.get_view(layer.output)]

    def _emit_layer(self, layer: Layer) -> EmitBackward | None:
        first = len(self.forward_calls)
        emit_backward = super()._emit_layer(layer)
        if emit_backward is None or not self.list_trained(layer):
            return emit_backward
        forward_calls = self.forward_calls[first:]

        def emit_both_parts(gradient: MapView) -> None:
            self._emit_for_parameters(layer, forward_calls, emit_backward, gradient)
            if any(map(self.needs_gradient, layer.inputs)):
                emit_backward(gradient)

        return emit_both_parts

    def _emit_for_parameters(
        self, layer: Layer, forward_calls: list[Call], emit_backward: EmitBackward, gradient: MapView
    ) -> None:
        """Deal with the parameters of a layer, before the part for its inputs may change `gradient`."""
        raise NotImplementedError


class LayerAlone(NamedTuple):
    """How to get one example's gradient of a layer's parameters."""

    maps: list[MapView | None]
    """Where the example's part of each of `list_known_maps` must be copied, or None if the calls do not read it."""
    calls: list[Call]


class SingleExampleBuilder(_SplitPassBuilder):
    """Lists each trained layer's calls for a batch of one example. They add to the gradient in `vectors`."""

    def __init__(self, graph: Graph, vectors: PackedVectors, trained_names: frozenset[str]) -> None:
        self.layers: dict[FeatureMap, LayerAlone] = {}
        """By the layer's output."""
        super().__init__(graph, vectors, Mode(1, trained_names))

    def _emit_for_parameters(
        self, layer: Layer, forward_calls: list[Call], emit_backward: EmitBackward, gradient: MapView
    ) -> None:
        maps = self.list_known_maps(layer, gradient)
        calls = self.list_parameter_calls(layer, emit_backward, gradient)
        known = {view.values.buffer for view in maps}
        from_forward = _collect_buffers(forward_calls) - known
        from_others = _collect_buffers([*self.forward_calls, *self.backward_calls]) - known - from_forward
        require(not _collect_buffers(calls) & from_others, "has a layer that reads the scratch memory of another")
        if _collect_buffers(calls) & from_forward:
            # The backward calls read more than maps, such as a norm's means. So the forward calls run again.
            other_calls = [call for call in self.forward_calls if not any(call is own for own in forward_calls)]
            require(not from_forward & _collect_buffers(other_calls), "has layers that share scratch memory")
            require(not any(call.kernel == "draw_mask" for call in forward_calls), "has a trained layer that draws")
            calls = forward_calls + calls
        read = _collect_buffers(calls)
        self.layers[layer.output] = LayerAlone([view if view.values.buffer in read else None for view in maps], calls)


class ExamplePassBuilder(_SplitPassBuilder):
    """Lists the calls for one batch size. Raises `UnsupportedError` where examples must go through one at a time.

    The backward calls leave `squared_norms`, and `summing_calls` read `factors`. Each of the step's seeds is repeated
    for every example, as [seed key][example].
    """

    draws_for_each_example = True

    def __init__(self, single: SingleExampleBuilder, total: Tensor, examples: int) -> None:
        """`total` is the packed vector to which the scaled gradients are added."""
        self.single = single
        self.squared_norms = np.zeros(examples)
        self.factors = np.zeros(examples)
        self.summing_calls: list[Call] = []
        self.kept_values = 0
        """The values of each example's gradient that are stored until the factors are known."""
        self._kept: dict[str, Pointer] = {}
        self._shares_to_come = Counter(name for layer in single.graph.layers for name in single.list_trained(layer))
        self._example = np.zeros(1, np.int64)
        super().__init__(single.graph, replace(single.vectors, gradient=total), Mode(examples, single.trained_names))
        require(not self.measuring_norms, "has a batch norm, which mixes the examples of a batch")

    def emit_one_at_a_time(self, layer: Layer, gradient: MapView) -> None:
        """Emit a loop that makes and keeps each example's own gradient of the layer's parameters."""
        examples = self.mode.examples
        alone = self.single.layers[layer.output]
        body = []
        for view, single_view in zip(self.list_known_maps(layer, gradient), alone.maps, strict=True):
            if single_view:
                require(view[1:4] == (*single_view[1:3], examples), "has a map without a row for each example")
                body.append(Call("pick_example", (view, single_view, self._example)))
        body += alone.calls
        body += [self._keep_gradient(name) for name in self.list_trained(layer)]
        body.append(Call("next_example", (self._example, examples, self.graph.input_size)))
        self.backward_calls += body * examples

    def _keep_gradient(self, name: str) -> Call:
        """Return the call that keeps an example's gradient of a parameter, and see to the sum of those."""
        examples = self.mode.examples
        span = self.vectors.packing.live[name]
        size = span.stop - span.start
        accumulates = name in self._kept
        if not accumulates:
            self._kept[name] = allocate_scratch(examples * size)
            self.kept_values += size
            arguments = (self._kept[name], size, examples, self.factors, self.vectors.gradient[span])
            self.summing_calls.append(Call("add_kept_gradients", arguments))
        self._shares_to_come[name] -= 1
        norms = None if self._shares_to_come[name] else self.squared_norms
        share = self.single.vectors.gradient[span]
        return Call("keep_gradient", (share, size, self._kept[name], accumulates, norms, self._example))

    def _emit_for_parameters(
        self, layer: Layer, forward_calls: list[Call], emit_backward: EmitBackward, gradient: MapView
    ) -> None:
        emit_example_gradients(layer, self, emit_backward, gradient)


@functools.singledispatch
def emit_example_gradients(
    layer: Layer, builder: ExamplePassBuilder, emit_backward: EmitBackward, gradient: MapView
) -> None:
    """Emit the calls that add a layer's share to the examples' squared norms, and those that sum its gradients.

    This rule runs the layer's own kernels on one example at a time, and so suits any layer. A kind of layer may
    register a quicker one. It must leave `gradient` as it is.
    """
    builder.emit_one_at_a_time(layer, gradient)


def _collect_buffers(calls: Iterable[Call]) -> set[Buffer]:
    return {buffer for call in calls for buffer in call.buffers}
