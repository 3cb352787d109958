"""Max pooling and average pooling, with sliding or adaptive windows, and means over pixels."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.layers.reshaping import lower_squeeze, lower_unsqueeze
from raysim.training.compiled.lowering import GraphBuilder, Lowering, TracedTensor, lowers, repeat_for_axes
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.pixel_sums import AxisMatrix, PixelSums, emit_pixel_sums, multiply_axes
from raysim.training.compiled.windows import Axis, tabulate_axis

AxisWindows = tuple[tuple[int, ...], ...]
"""For each output position along one axis, the input positions in its window."""

# The settings with which a pooling leaves an axis of length 1 as it is.
_NEUTRAL_SETTINGS = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}
# A sparse backward pass pays only if a pooling has at least so many input pixels for each of its output's.
_MIN_SPARSE_SHRINKAGE = 3


@dataclass(frozen=True)
class Pooling(Layer):
    """Takes the maximum or the average of each window of pixels."""

    windows: tuple[AxisWindows, ...]
    """The windows along each spatial axis."""
    input_lengths: tuple[int, ...]
    divisors: tuple[tuple[int, ...], ...] | None
    """For an average, its divisor's factor for each axis and output position. None for a maximum."""

    can_fuse_relu = True

    @property
    def is_maximum(self) -> bool:
        return self.divisors is None


@lowers("max_pool2d")
def lower_max_pool2d(
    builder: GraphBuilder,
    input: TracedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> TracedTensor:
    require(not return_indices, "asks a pooling for its indices")
    axes = _make_axes(input, kernel_size, stride, padding, dilation, ceil_mode)
    return _add_pooling(builder, input, [_list_sliding_windows(axis) for axis in axes], divisors=None)


@lowers("avg_pool2d")
def lower_avg_pool2d(
    builder: GraphBuilder,
    input: TracedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> TracedTensor:
    require(divisor_override is None, "overrides a pooling's divisor")
    axes = _make_axes(input, kernel_size, stride, padding, dilation=1, ceil_mode=ceil_mode)
    windows = [_list_sliding_windows(axis) for axis in axes]
    counted_windows = [_list_padded_windows(axis) for axis in axes] if count_include_pad else windows
    return _add_pooling(builder, input, windows, _count_members(counted_windows))


@lowers("adaptive_max_pool2d")
def lower_adaptive_max_pool2d(
    builder: GraphBuilder, input: TracedTensor, output_size: Any, return_indices: bool = False
) -> TracedTensor:
    require(not return_indices, "asks a pooling for its indices")
    windows = _list_adaptive_windows(input, repeat_for_axes(output_size, 2))
    return _add_pooling(builder, input, windows, divisors=None)


@lowers("adaptive_avg_pool2d")
def lower_adaptive_avg_pool2d(builder: GraphBuilder, input: TracedTensor, output_size: Any) -> TracedTensor:
    windows = _list_adaptive_windows(input, repeat_for_axes(output_size, 2))
    return _add_pooling(builder, input, windows, _count_members(windows))


def _adapt_to_1d(lower_2d: Lowering) -> Lowering:
    """Return the lowering of a 1D pooling, which is the 2D one over an image of one row."""
    setting_names = list(inspect.signature(lower_2d).parameters)[2:]

    def lower_1d(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **keywords: Any) -> TracedTensor:
        settings = keywords | dict(zip(setting_names, arguments, strict=False))
        for name, neutral in _NEUTRAL_SETTINGS.items():
            if settings.get(name):
                settings[name] = (neutral, *repeat_for_axes(settings[name], 1))
        image = lower_unsqueeze(builder, input, dim=2)
        return lower_squeeze(builder, lower_2d(builder, image, **settings), dim=2)

    return lower_1d


lowers("max_pool1d")(_adapt_to_1d(lower_max_pool2d))
lowers("avg_pool1d")(_adapt_to_1d(lower_avg_pool2d))
lowers("adaptive_max_pool1d")(_adapt_to_1d(lower_adaptive_max_pool2d))
lowers("adaptive_avg_pool1d")(_adapt_to_1d(lower_adaptive_avg_pool2d))


def _add_pooling(
    builder: GraphBuilder,
    input: TracedTensor,
    windows: Sequence[AxisWindows],
    divisors: tuple[tuple[int, ...], ...] | None,
) -> TracedTensor:
    for axis_windows in windows:
        require(axis_windows and all(axis_windows), "has a pooling with an empty window")
    shape = (input.shape[0], *map(len, windows))
    source = builder.read_map(input)
    return builder.add_layer(
        Pooling, [source], shape, windows=tuple(windows), input_lengths=input.shape[1:], divisors=divisors
    )


def _make_axes(
    input: TracedTensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Axis]:
    """Return both axes of a 2D pooling, from PyTorch's arguments."""
    settings = (repeat_for_axes(setting, 2) for setting in (kernel_size, stride or kernel_size, padding, dilation))
    return [
        Axis(length, size, axis_stride, axis_padding, axis_padding, axis_dilation, ceil_mode)
        for length, size, axis_stride, axis_padding, axis_dilation in zip(input.shape[1:], *settings, strict=True)
    ]


def _list_sliding_windows(axis: Axis) -> AxisWindows:
    return tuple(tuple(positions[positions >= 0].tolist()) for positions in tabulate_axis(axis))


def _list_padded_windows(axis: Axis) -> AxisWindows:
    """Return the windows of an axis whose padding counts as input."""
    padded_length = axis.padding_before + axis.length + axis.padding_after
    padded = Axis(padded_length, axis.kernel_size, axis.stride, ceil_mode=axis.ceil_mode)
    return _list_sliding_windows(padded)[: axis.output_length]


def _list_adaptive_windows(input: TracedTensor, output_lengths: Sequence[int | None]) -> list[AxisWindows]:
    """Return the windows along each axis. An output length of None is the input's."""
    windows = []
    for length, output_length in zip(input.shape[1:], output_lengths, strict=True):
        count = output_length or length
        axis_windows = []
        for position in range(count):
            start = position * length // count
            stop = ((position + 1) * length + count - 1) // count
            axis_windows.append(tuple(range(start, stop)))
        windows.append(tuple(axis_windows))
    return windows


def _count_members(windows: Sequence[AxisWindows]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(len, axis_windows)) for axis_windows in windows)


@emit_layer.register
def emit_pooling(layer: Pooling, builder: PassBuilder) -> EmitBackward:
    return _emit_maximum(layer, builder) if layer.is_maximum else _emit_average(layer, builder)


def _emit_average(layer: Pooling, builder: PassBuilder) -> EmitBackward:
    return emit_pixel_sums(layer, _find_pixel_sums(layer, builder.vectors.weights.dtype), builder)


def _emit_maximum(layer: Pooling, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs
    windows = _find_pixel_sums(layer, builder.vectors.weights.dtype)
    argmax = builder.allocate_like(layer.output).values if builder.needs_gradient(layer.output) else None
    output = builder.get_view(layer.output)
    builder.call("max_pool", builder.get_view(source), output, *windows.by_output.windows, argmax, layer.has_relu)

    def emit_backward(gradient: MapView) -> None:
        assert argmax
        builder.emit_relu_backward(layer, gradient)
        if _suits_sparse_backward(layer, builder):
            # The convolution before this layer takes the gradient as it is, still pooled.
            builder.pooled_argmax[source] = argmax
            builder.add_gradient(source, gradient)
            return
        input_gradient, accumulates = builder.claim_gradient(source)
        builder.call("max_pool_backward", gradient, input_gradient, *windows.by_input.windows, argmax, accumulates)

    return emit_backward


def _suits_sparse_backward(layer: Pooling, builder: PassBuilder) -> bool:
    """Return whether a max pooling is the only reader of a convolution's output, and keeps few of its pixels."""
    (source,) = layer.inputs
    producer = builder.producers[source]
    if not isinstance(producer, Convolution) or producer.is_linear or producer.has_relu or builder.readers[source] > 1:
        return False
    return _MIN_SPARSE_SHRINKAGE * layer.output.pixels <= source.pixels


@functools.cache
def _find_pixel_sums(layer: Pooling, dtype: torch.dtype) -> PixelSums:
    """Return the pixels of each window, with the weights of an average."""
    matrices = []
    for axis, axis_windows in enumerate(layer.windows):
        rows = np.repeat(np.arange(len(axis_windows)), [len(window) for window in axis_windows])
        values = 1 / np.array(layer.divisors[axis])[rows] if layer.divisors else np.ones(len(rows))
        shape = (len(axis_windows), layer.input_lengths[axis])
        matrices.append(AxisMatrix(rows, np.concatenate(axis_windows), values, shape))
    return multiply_axes(matrices, dtype)
