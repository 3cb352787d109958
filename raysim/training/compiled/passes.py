"""From a graph to the kernel calls of its forward and backward passes, for one batch size."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from raysim.training.compiled.graph import BLOCK, FeatureMap, Graph, Input, Layer, count_parameter_uses, count_readers
from raysim.training.compiled.memory import MapView, Pointer, allocate_scratch
from raysim.training.compiled.packing import Packing
from raysim.training.compiled.program import Call
from raysim.training.compiled.windows import PADDING

EmitBackward = Callable[[MapView], None]
"""Emits a layer's backward calls, given the gradient of its output."""


@dataclass(frozen=True)
class PackedVectors:
    """The memory that the calls of all batch sizes point to."""

    packing: Packing
    weights: Tensor
    gradient: Tensor
    statistic_offsets: Mapping[str, int]
    """Where each running statistic begins in the step's vector of them."""


@dataclass(frozen=True)
class Mode:
    """All that the calls depend on, besides the graph."""

    examples: int
    trained_names: frozenset[str] | None = None
    """The parameters and buffers that change. None means evaluation."""
    is_plain_sgd: bool = False
    """Whether the step is SGD with no other term, which a layer may take as soon as it has its gradient."""
    features: FeatureMap | None = None
    """A map that a loss reads besides the outputs, and adds to the gradient of."""


class TorchMask(NamedTuple):
    """A dropout mask that PyTorch must draw before each step."""

    values: Pointer
    draw: Callable[[Tensor, int], None]
    """Takes the memory of `values`, and the number of an example if each gets its own draw, or else 0."""


@functools.singledispatch
def emit_layer(layer: Layer, builder: "PassBuilder") -> EmitBackward | None:
    """Emit a layer's forward calls, and return the function that emits its backward ones, unless it has none.

    Each kind of layer registers its own version of this.
    """
    raise NotImplementedError(f"{type(layer).__name__} has no kernel calls")


class PassBuilder:
    """Lists the calls of both passes, and keeps track of where each feature map and each gradient lies.

    Making one runs `emit_layer` for every layer. The public methods are for the versions of that function.
    """

    draws_for_each_example = False
    """Whether each example gets the dropout masks that it would get in a batch of its own."""

    def __init__(self, graph: Graph, vectors: PackedVectors, mode: Mode) -> None:
        self.graph = graph
        self.vectors = vectors
        self.mode = mode
        self.trained_names = mode.trained_names or frozenset()
        self.parameter_uses = count_parameter_uses(graph.layers)
        self.readers = count_readers(graph.layers)
        self.producers = {layer.output: layer for layer in graph.layers}

        self.updated_in_backward: set[str] = set()
        """The parameters that take their step in the backward pass."""
        self.measuring_norms: list[str] = []
        """The batch norms that move their running statistics, once for each call."""
        self.seed_keys: list[tuple[int, int]] = []
        """For each of the step's seeds, the key that it is derived from."""
        self.torch_masks: list[TorchMask] = []
        self.pooled_argmax: dict[FeatureMap, Pointer] = {}
        """The argmax of a pooling, by the map whose gradient it has left pooled for a sparse backward pass."""
        self.gradient_places: dict[FeatureMap, MapView] = {}
        """Where a map's gradient is best written, if that is inside another's."""

        self.outputs = allocate_scratch(mode.examples * graph.output.size)
        """The model's outputs, in PyTorch's layout."""
        self.output_gradient = allocate_scratch(mode.examples * graph.output.size)
        self.features = allocate_scratch(mode.examples * mode.features.size if mode.features else 0)
        """The values of `Mode.features`, in PyTorch's layout."""
        self.feature_gradient = allocate_scratch(self.features.buffer.size)
        self.forward_calls: list[Call] = []
        self.backward_calls: list[Call] = []

        self._calls = self.forward_calls
        self._views: dict[FeatureMap, MapView] = {}
        self._gradients: dict[FeatureMap, MapView] = {}
        self._needs_gradient = self._find_maps_needing_gradients()
        # Maps of one shape share a layout, so all with the pixels of a flattened one are dense.
        self._dense_pixels = {layer.inputs[0].pixels for layer in graph.layers if layer.flattens_input}
        self._embed_inputs()
        backward_emitters = self._emit_forward()
        self._calls = self.backward_calls
        self._emit_backward(backward_emitters)

    def call(self, kernel: str, *arguments: Any) -> None:
        """Append a call to the pass that is being emitted. The arguments are the fields of the kernel's struct."""
        self._calls.append(Call(kernel, arguments))

    def copy(self, source: MapView, target: MapView) -> None:
        """Emit a copy from one view to another, unless they are the same."""
        if source != target:
            self.call("add", target, source.values, None, False)

    def allocate_like(self, feature_map: FeatureMap) -> MapView:
        """Return a view of a new buffer with the layout of a feature map."""
        return MapView.allocate(feature_map, self.mode.examples, is_dense=feature_map.pixels in self._dense_pixels)

    def get_view(self, feature_map: FeatureMap) -> MapView:
        """Return where a feature map lies. It gets its buffer when it is first asked for."""
        if feature_map not in self._views:
            self._views[feature_map] = self.allocate_like(feature_map)
        return self._views[feature_map]

    def alias(self, feature_map: FeatureMap, view: MapView) -> None:
        """Give a feature map the values of a view. They are copied only if the map has its own place already."""
        self.copy(view, self._views.setdefault(feature_map, view))

    def get_parameter(self, name: str) -> Tensor:
        """Return a parameter's packed values."""
        return self.vectors.weights[self.vectors.packing.slices[name]]

    def get_parameter_gradient(self, name: str | None) -> Tensor | None:
        """Return a parameter's packed gradient, or None if there is no such parameter or it does not train."""
        if name is None or name not in self.trained_names:
            return None
        return self.vectors.gradient[self.vectors.packing.live[name]]

    def needs_gradient(self, feature_map: FeatureMap) -> bool:
        return feature_map in self._needs_gradient

    def claim_gradient(self, feature_map: FeatureMap) -> tuple[MapView, bool]:
        """Return where a kernel is to write a map's gradient, and whether it must add to another layer's share."""
        accumulates = feature_map in self._gradients
        if not accumulates:
            self._gradients[feature_map] = self.gradient_places.get(feature_map) or self.allocate_like(feature_map)
        return self._gradients[feature_map], accumulates

    def claim_optional_gradient(self, feature_map: FeatureMap) -> tuple[Pointer | None, bool]:
        """Do as `claim_gradient`, for a kernel that takes a pointer, which is null if the map needs no gradient."""
        if not self.needs_gradient(feature_map):
            return None, False
        gradient, accumulates = self.claim_gradient(feature_map)
        return gradient.values, accumulates

    def add_gradient(self, feature_map: FeatureMap, share: MapView, is_last_use: bool = True) -> None:
        """Add a share to a map's gradient. A first share that nothing else will read becomes that gradient."""
        if not self.needs_gradient(feature_map):
            return
        if is_last_use and feature_map not in self._gradients:
            self._gradients[feature_map] = share
            return
        gradient, accumulates = self.claim_gradient(feature_map)
        self.call("add", gradient, share.values, gradient.values if accumulates else None, False)

    def emit_relu_backward(self, layer: Layer, gradient: MapView, bias: str | None = None) -> None:
        """Take a gradient back through the layer's fused ReLU, if it has one, and add it to the gradient of `bias`."""
        bias_gradient = self.get_parameter_gradient(bias)
        if layer.has_relu or bias_gradient is not None:
            output = self.get_view(layer.output).values if layer.has_relu else None
            self.call("relu_bias_backward", gradient, output, bias_gradient)

    def _find_maps_needing_gradients(self) -> set[FeatureMap]:
        """Return the feature maps that depend on a parameter which trains."""
        maps: set[FeatureMap] = set()
        for layer in self.graph.layers:
            if self.trained_names.intersection(layer.parameter_names) or maps.intersection(layer.inputs):
                maps.add(layer.output)
        return maps

    def _embed_inputs(self) -> None:
        """Place maps inside later ones, so that the parts of a concatenation are computed where they belong."""
        for layer in reversed(self.graph.layers):
            for source, first_channel in layer.embedded_inputs:
                self._views.setdefault(source, self.get_view(layer.output).narrow(first_channel, source.channels))

    def _emit_layer(self, layer: Layer) -> EmitBackward | None:
        return emit_layer(layer, self)

    def _emit_forward(self) -> dict[FeatureMap, EmitBackward | None]:
        backward_emitters = {layer.output: self._emit_layer(layer) for layer in self.graph.layers}
        output = self.graph.output
        self.call("reorder", self.get_view(output), self.outputs, output.channels, False)
        if features := self.mode.features:
            self.call("reorder", self.get_view(features), self.features, features.channels, False)
        return backward_emitters

    def _emit_backward(self, emitters: dict[FeatureMap, EmitBackward | None]) -> None:
        output = self.graph.output
        if self.needs_gradient(output):
            gradient, _ = self.claim_gradient(output)
            self.call("reorder", gradient, self.output_gradient, output.channels, True)
        if (features := self.mode.features) and self.needs_gradient(features):
            gradient, _ = self.claim_gradient(features)
            self.call("reorder", gradient, self.feature_gradient, features.channels, True)
        for feature_map, emit_backward in reversed(emitters.items()):
            if self.needs_gradient(feature_map):
                assert emit_backward is not None
                emit_backward(self._gradients[feature_map])


@emit_layer.register
def _emit_input(layer: Input, builder: PassBuilder) -> None:
    indices = _block_indices(layer)
    assert indices.max() < builder.graph.input_size
    transposed = allocate_scratch((builder.graph.input_size + 1) * BLOCK)
    builder.call("gather", builder.get_view(layer.output), builder.graph.input_size, indices, transposed)


@functools.cache
def _block_indices(layer: Input) -> np.ndarray:
    """Return the layer's indices as [block, pixel, channel in the block]."""
    channels, pixels = layer.output.shape
    indices = np.frombuffer(layer.indices, np.int32).reshape(channels, pixels)
    padded = np.pad(indices, ((0, -channels % BLOCK), (0, 0)), constant_values=PADDING)
    return padded.reshape(-1, BLOCK, pixels).transpose(0, 2, 1).copy()
