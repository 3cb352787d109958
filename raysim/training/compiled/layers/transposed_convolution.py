"""Transposed convolutions, which are ordinary ones with the two passes swapped."""

from dataclasses import dataclass
from typing import Any

from raysim.training.compiled.graph import PackedShape, require
from raysim.training.compiled.layers.convolution_algorithms import choose_algorithm
from raysim.training.compiled.layers.sliding import SlidingLayer
from raysim.training.compiled.lowering import GraphBuilder, TracedParameter, TracedTensor, lowers, repeat_for_axes
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.windows import Axis


@dataclass(frozen=True)
class TransposedConvolution(SlidingLayer):
    """Computes the gradient that a convolution would give its input, and adds a bias.

    Its axes are those of that convolution, which leads from this layer's output to its input.
    """

    def describe_weight(self, is_shared: bool) -> PackedShape:
        taps = self.list_packed_taps(keeps_all=True)
        return PackedShape(self.inputs[0].channels, self.output.channels, self.tap_count, taps)

    @property
    def multiplications(self) -> int:
        return self.output.channels * self.tap_count * self.inputs[0].size


@lowers("conv_transpose1d", "conv_transpose2d")
def lower_transposed_convolution(
    builder: GraphBuilder,
    input: TracedTensor,
    weight: TracedParameter,
    bias: TracedParameter | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> TracedTensor:
    require(groups == 1, "has a grouped transposed convolution")
    input_channels, output_channels, *kernel_sizes = weight.shape
    axis_count = len(kernel_sizes)
    has_right_shape = input.shape[0] == input_channels and len(input.shape) == axis_count + 1
    require(has_right_shape, f"gives {weight.name} the wrong shape")
    require(bias is None or bias.shape == (output_channels,), "has a bias of an unusual shape")
    settings = (repeat_for_axes(setting, axis_count) for setting in (stride, padding, output_padding, dilation))
    axes = tuple(_make_axis(*values) for values in zip(input.shape[1:], kernel_sizes, *settings, strict=True))
    return builder.add_layer(
        TransposedConvolution,
        [builder.read_map(input)],
        (output_channels, *(axis.length for axis in axes)),
        weight=weight.name,
        bias=bias.name if bias else None,
        axes=axes,
    )


def _make_axis(length: int, kernel_size: int, stride: int, padding: int, output_padding: int, dilation: int) -> Axis:
    """Return the axis of a convolution whose output has this length."""
    span = (length - 1) * stride + dilation * (kernel_size - 1) + 1
    output_length = span - 2 * padding + output_padding
    require(output_length > 0, "leaves a transposed convolution no pixel")
    return Axis(output_length, kernel_size, stride, padding, padding - output_padding, dilation)


@emit_layer.register
def emit_transposed_convolution(layer: TransposedConvolution, builder: PassBuilder) -> EmitBackward:
    algorithm = choose_algorithm(layer.axes, builder.vectors.packing.shapes[layer.weight])
    source = builder.get_view(layer.inputs[0])
    output = builder.get_view(layer.output)
    weight = builder.get_parameter(layer.weight)
    channels = (algorithm.input_channels, algorithm.output_channels)
    backward_kernel = f"{algorithm.kernel}_backward"

    if layer.bias:
        builder.call("fill_rows", output, builder.get_parameter(layer.bias))
    # Where no weight gets a gradient, the kernel reads only the layout of its first map.
    builder.call(
        backward_kernel,
        *(output, source, *channels, output.values, layer.bias is not None, weight, None),
        *algorithm.make_backward_arguments(output),
    )

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient, layer.bias)
        if builder.needs_gradient(layer.inputs[0]):
            share = builder.allocate_like(layer.inputs[0])
            builder.call(
                algorithm.kernel,
                *(gradient, share, algorithm.input_channels, weight, None, False),
                *algorithm.make_forward_arguments(gradient),
            )
            builder.add_gradient(layer.inputs[0], share)
        weight_gradient = builder.get_parameter_gradient(layer.weight)
        if weight_gradient is not None:
            builder.call(
                backward_kernel,
                *(gradient, source, *channels, None, False, weight, weight_gradient),
                *algorithm.make_backward_arguments(gradient),
            )

    return emit_backward
