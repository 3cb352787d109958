"""Depthwise convolutions, and other convolutions whose channels fall into groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from raysim.training.compiled.graph import BLOCK, PackedShape, pad_to_blocks
from raysim.training.compiled.layers.convolution_algorithms import ConvolutionAlgorithm, choose_algorithm
from raysim.training.compiled.layers.sliding import SlidingLayer
from raysim.training.compiled.memory import MapView, Pointer, allocate_scratch
from raysim.training.compiled.packing import skip_values
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.windows import tabulate_partners


@dataclass(frozen=True)
class GroupedConvolution(SlidingLayer):
    """A convolution in which each group of output channels reads one group of input channels."""

    groups: int

    can_fuse_relu = True

    @property
    def group_inputs(self) -> int:
        return self.inputs[0].channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.output.channels // self.groups

    def describe_weight(self, is_shared: bool) -> PackedShape:
        taps = self.list_packed_taps(keeps_all=is_shared)
        return PackedShape(self.output.channels, self.group_inputs, self.tap_count, taps, is_grouped=True)

    @property
    def multiplications(self) -> int:
        return self.group_inputs * self.tap_count * self.output.size


@dataclass(frozen=True)
class DepthwiseConvolution(GroupedConvolution):
    """A convolution with one input channel and one output channel in each group."""


class DepthwiseCalls:
    """Emits the calls of a depthwise convolution for maps that hold its channels from `first_channel` on."""

    def __init__(self, layer: DepthwiseConvolution, builder: PassBuilder, first_channel: int = 0) -> None:
        self._layer = layer
        self._builder = builder
        self._first_channel = first_channel
        self._taps = builder.vectors.packing.shapes[layer.weight].taps
        self._first_weight = first_channel * len(self._taps)

    def emit_forward(self, source: MapView, output: MapView) -> None:
        layer = self._layer
        bias = self._builder.get_parameter(layer.bias)[self._first_channel :] if layer.bias else None
        self._builder.call(
            "convolve_depthwise", source, output, *self._describe_window(of_inputs=False), bias, layer.has_relu
        )

    def emit_backward(
        self, source: MapView, gradient: MapView, input_gradient: Pointer | None, accumulates: bool = False
    ) -> None:
        """Emit the call for the gradients of the input and the weight, but not of the bias."""
        self._builder.call(
            "convolve_depthwise_backward",
            source,
            gradient,
            *self._describe_window(of_inputs=True),
            input_gradient,
            accumulates,
            skip_values(self._builder.get_parameter_gradient(self._layer.weight), self._first_weight),
            allocate_scratch(len(self._taps) * BLOCK),
        )

    def _describe_window(self, of_inputs: bool) -> tuple[Any, ...]:
        weight = self._builder.get_parameter(self._layer.weight)[self._first_weight :]
        return weight, len(self._taps), *tabulate_partners(self._layer.axes, self._taps, of_inputs)


@emit_layer.register
def emit_depthwise_convolution(layer: DepthwiseConvolution, builder: PassBuilder) -> EmitBackward:
    source = builder.get_view(layer.inputs[0])
    calls = DepthwiseCalls(layer, builder)
    calls.emit_forward(source, builder.get_view(layer.output))

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient, layer.bias)
        calls.emit_backward(source, gradient, *builder.claim_optional_gradient(layer.inputs[0]))

    return emit_backward


class _Bundle(NamedTuple):
    """The fewest groups that fill whole blocks. They run as one dense convolution with block-diagonal weights."""

    layer: GroupedConvolution
    first_group: int
    groups: int
    algorithm: ConvolutionAlgorithm

    @property
    def first_output(self) -> int:
        return self.first_group * self.layer.group_outputs

    def narrow_input(self, view: MapView) -> MapView:
        return view.narrow(self.first_group * self.layer.group_inputs, self.algorithm.input_channels)

    def narrow_output(self, view: MapView) -> MapView:
        return view.narrow(self.first_output, self.algorithm.output_channels)

    def emit_spreading(self, builder: PassBuilder, grouped: Tensor | None) -> Pointer:
        """Emit the call that makes dense weights of the layer's grouped ones, or zeros of None, and return those."""
        channel_pairs = pad_to_blocks(self.algorithm.input_channels) * pad_to_blocks(self.algorithm.output_channels)
        dense = allocate_scratch(channel_pairs * len(self.algorithm.taps))
        self.emit_transfer(builder, "spread_groups", grouped, dense)
        return dense

    def emit_transfer(self, builder: PassBuilder, kernel: str, grouped: Tensor | None, dense: Pointer) -> None:
        """Emit a call that moves values between the layer's grouped weights and the bundle's dense ones."""
        layer = self.layer
        tap_count = len(self.algorithm.taps)
        own_part = skip_values(grouped, self.first_output * tap_count * layer.group_inputs)
        builder.call(kernel, own_part, dense, self.groups, layer.group_inputs, layer.group_outputs, tap_count)


def _list_bundles(layer: GroupedConvolution, weight_shape: PackedShape) -> Iterator[_Bundle]:
    bundle_groups = BLOCK // math.gcd(BLOCK, layer.group_inputs, layer.group_outputs)
    algorithms: dict[int, ConvolutionAlgorithm] = {}
    for first_group in range(0, layer.groups, bundle_groups):
        groups = min(bundle_groups, layer.groups - first_group)
        if groups not in algorithms:
            inputs = groups * layer.group_inputs
            outputs = groups * layer.group_outputs
            dense_shape = PackedShape(outputs, inputs, weight_shape.all_taps, weight_shape.taps)
            algorithms[groups] = choose_algorithm(layer.axes, dense_shape)
        yield _Bundle(layer, first_group, groups, algorithms[groups])


@emit_layer.register
def emit_grouped_convolution(layer: GroupedConvolution, builder: PassBuilder) -> EmitBackward:
    whole_source = builder.get_view(layer.inputs[0])
    weight = builder.get_parameter(layer.weight)
    bundles = list(_list_bundles(layer, builder.vectors.packing.shapes[layer.weight]))
    for bundle in bundles:
        source = bundle.narrow_input(whole_source)
        builder.call(
            bundle.algorithm.kernel,
            source,
            bundle.narrow_output(builder.get_view(layer.output)),
            bundle.algorithm.input_channels,
            bundle.emit_spreading(builder, weight),
            builder.get_parameter(layer.bias)[bundle.first_output :] if layer.bias else None,
            layer.has_relu,
            *bundle.algorithm.make_forward_arguments(source),
        )

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient, layer.bias)
        input_gradient, accumulates = builder.claim_optional_gradient(layer.inputs[0])
        weight_gradient = builder.get_parameter_gradient(layer.weight)
        if weight_gradient is None and input_gradient is None:
            return
        for bundle in bundles:
            source = bundle.narrow_input(whole_source)
            dense_gradient = None if weight_gradient is None else bundle.emit_spreading(builder, None)
            builder.call(
                f"{bundle.algorithm.kernel}_backward",
                source,
                bundle.narrow_output(gradient),
                bundle.algorithm.input_channels,
                bundle.algorithm.output_channels,
                bundle.narrow_input(whole_source._replace(values=input_gradient)).values if input_gradient else None,
                accumulates,
                bundle.emit_spreading(builder, weight),
                dense_gradient,
                *bundle.algorithm.make_backward_arguments(source),
            )
            if dense_gradient is not None:
                bundle.emit_transfer(builder, "collect_groups", weight_gradient, dense_gradient)

    return emit_backward
