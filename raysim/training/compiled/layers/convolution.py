"""Convolutions, and linear layers, which run as convolutions over one pixel."""

import functools
from dataclasses import dataclass
from typing import Any

from raysim.training.compiled.graph import BLOCK, PackedShape, pad_to_blocks, require
from raysim.training.compiled.layers.convolution_algorithms import (
    ConvolutionAlgorithm,
    DirectAlgorithm,
    choose_algorithm,
)
from raysim.training.compiled.layers.grouped import DepthwiseConvolution, GroupedConvolution
from raysim.training.compiled.layers.sliding import SlidingLayer
from raysim.training.compiled.lowering import (
    GraphBuilder,
    TracedParameter,
    TracedTensor,
    lowers,
    repeat_for_axes,
)
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.windows import Axis, find_live_taps, index_patches


@dataclass(frozen=True)
class Convolution(SlidingLayer):
    """A convolution or, with no axes, a linear layer over all of its input."""

    can_fuse_relu = True

    @property
    def is_linear(self) -> bool:
        return not self.axes

    @property
    def tap_count(self) -> int:
        """The window of a linear layer is its whole input."""
        return self.inputs[0].pixels if self.is_linear else super().tap_count

    def describe_weight(self, is_shared: bool) -> PackedShape:
        taps = self.list_packed_taps(keeps_all=self.is_linear or is_shared)
        is_flattened = self.is_linear and self.tap_count > 1
        return PackedShape(self.output.channels, self.inputs[0].channels, self.tap_count, taps, is_flattened)

    @property
    def multiplications(self) -> int:
        return self.inputs[0].channels * self.tap_count * self.output.size

    @property
    def flattens_input(self) -> bool:
        return self.is_linear


@lowers("conv1d", "conv2d")
def lower_convolution(
    builder: GraphBuilder,
    input: TracedTensor,
    weight: TracedParameter,
    bias: TracedParameter | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> TracedTensor:
    require(isinstance(weight, TracedParameter), "computes the weight of a convolution")
    output_channels, group_inputs, *kernel_sizes = weight.shape
    input_channels = groups * group_inputs
    axis_count = len(kernel_sizes)
    has_right_shape = input.shape[0] == input_channels and len(input.shape) == axis_count + 1
    require(has_right_shape and output_channels % groups == 0, f"gives {weight.name} the wrong shape")
    settings = (repeat_for_axes(setting, axis_count) for setting in (stride, padding, dilation))
    axes = tuple(_make_axis(*values) for values in zip(input.shape[1:], kernel_sizes, *settings, strict=True))
    shape = (output_channels, *(axis.output_length for axis in axes))
    require(min(shape) > 0 and find_live_taps(axes), f"leaves {weight.name} no pixel")
    names = {"weight": weight.name, "bias": _check_bias(bias, output_channels)}
    if groups > 1:
        layer_class = DepthwiseConvolution if input_channels == output_channels == groups else GroupedConvolution
        return builder.add_layer(layer_class, [builder.read_map(input)], shape, axes=axes, groups=groups, **names)
    if input.is_model_input and 2 * input_channels <= BLOCK:
        # A block would be mostly padding. So the input is gathered as its im2col matrix, for a 1×1 convolution.
        patches = index_patches(input.indices.reshape(input_channels, -1), axes)
        input = input.view(patches[None])
        axes = (Axis(length=patches.shape[1], kernel_size=1),)
    return builder.add_layer(Convolution, [builder.read_map(input)], shape, axes=axes, **names)


def _make_axis(length: int, kernel_size: int, stride: int, padding: int | str, dilation: int) -> Axis:
    if isinstance(padding, str):
        total_padding = {"same": dilation * (kernel_size - 1), "valid": 0}[padding]
    else:
        total_padding = 2 * padding
    padding_before = total_padding // 2
    return Axis(length, kernel_size, stride, padding_before, total_padding - padding_before, dilation)


def _check_bias(bias: TracedParameter | None, output_channels: int) -> str | None:
    """Return the name of the bias, if there is one."""
    if bias is None:
        return None
    require(
        isinstance(bias, TracedParameter) and bias.shape == (output_channels,),
        "has a computed bias, or one of an unusual shape",
    )
    return bias.name


@emit_layer.register
def emit_convolution(layer: Convolution, builder: PassBuilder) -> EmitBackward:
    algorithm = _get_algorithm(layer, builder.vectors.packing.shapes[layer.weight])
    source = builder.get_view(layer.inputs[0])
    if layer.is_linear:
        source = source.flatten()
    weight = builder.get_parameter(layer.weight)
    builder.call(
        algorithm.kernel,
        source,
        builder.get_view(layer.output),
        algorithm.input_channels,
        weight,
        builder.get_parameter(layer.bias) if layer.bias else None,
        layer.has_relu,
        *algorithm.make_forward_arguments(source),
    )

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient, layer.bias)
        input_gradient, accumulates = builder.claim_optional_gradient(layer.inputs[0])
        weight_gradient = builder.get_parameter_gradient(layer.weight)
        if weight_gradient is None and input_gradient is None:
            return
        argmax = builder.pooled_argmax.get(layer.output)
        # If the kernel has each weight's whole gradient at once, it can take a step of plain SGD in place.
        is_single_pass = argmax is not None or algorithm.fits_one_chunk(source)
        has_whole_gradient = is_single_pass and builder.parameter_uses[layer.weight] == 1
        if weight_gradient is not None and builder.mode.is_plain_sgd and has_whole_gradient:
            builder.updated_in_backward.add(layer.weight)
            weight_gradient = weight
        shared_arguments = (
            source,
            gradient,
            algorithm.input_channels,
            algorithm.output_channels,
            input_gradient,
            accumulates,
            weight,
            weight_gradient,
        )
        if argmax is None:
            builder.call(f"{algorithm.kernel}_backward", *shared_arguments, *algorithm.make_backward_arguments(source))
        else:
            builder.call("sparse_backward", *shared_arguments, argmax, *algorithm.make_sparse_arguments(source))

    return emit_backward


@functools.cache
def _get_algorithm(layer: Convolution, weight_shape: PackedShape) -> ConvolutionAlgorithm:
    if not layer.is_linear:
        return choose_algorithm(layer.axes, weight_shape)
    input_channels = weight_shape.inputs
    if weight_shape.is_flattened:
        input_channels = pad_to_blocks(input_channels) * weight_shape.all_taps
    return DirectAlgorithm((Axis(length=1, kernel_size=1),), (0,), input_channels, weight_shape.outputs)
