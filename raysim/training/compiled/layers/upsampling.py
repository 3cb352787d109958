"""Upsampling and other interpolation, where each output pixel is a weighted sum of a few input pixels."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.lowering import GraphBuilder, Shape, TracedTensor, lowers, repeat_for_axes
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.pixel_sums import AxisMatrix, PixelSums, emit_pixel_sums, multiply_axes

_NEAREST_MODES = ("nearest", "nearest-exact")
# `_probe_axis` holds a value for each pair of an input position and an input or output position.
_LONGEST_PROBED_AXIS = 4096


@dataclass(frozen=True)
class Interpolation(Layer):
    """Resizes its input. The settings are those of `functional.interpolate`, with a value for each axis."""

    input_lengths: Shape
    size: Shape | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool | None
    antialias: bool


@lowers("interpolate")
def lower_interpolate(
    builder: GraphBuilder,
    input: TracedTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> TracedTensor:
    input_lengths = input.shape[1:]
    require(len(input_lengths) in (1, 2), "interpolates something that is neither a series nor an image")
    # PyTorch checks the settings, and works out the output's size.
    resized = functional.interpolate(
        torch.zeros(1, 1, *input_lengths), size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    output_lengths = tuple(resized.shape[2:])
    can_be_probed = max(*input_lengths, *output_lengths) <= _LONGEST_PROBED_AXIS
    require(mode in _NEAREST_MODES or can_be_probed, f"interpolates over {_LONGEST_PROBED_AXIS:,} values along an axis")
    follows_size = scale_factor is None or recompute_scale_factor
    return builder.add_layer(
        Interpolation,
        [builder.read_map(input)],
        (input.shape[0], *output_lengths),
        input_lengths=input_lengths,
        size=output_lengths if follows_size else None,
        scale_factor=None if follows_size else repeat_for_axes(scale_factor, len(input_lengths)),
        mode=mode,
        align_corners=align_corners,
        antialias=antialias,
    )


@emit_layer.register
def emit_interpolation(layer: Interpolation, builder: PassBuilder) -> EmitBackward:
    return emit_pixel_sums(layer, _find_pixel_sums(layer, builder.vectors.weights.dtype), builder)


@functools.cache
def _find_pixel_sums(layer: Interpolation, dtype: torch.dtype) -> PixelSums:
    """Return the layer's weights. They come from PyTorch itself, whose rules for rounding and for borders are many."""
    if layer.mode not in _NEAREST_MODES:
        return multiply_axes([_probe_axis(layer, axis) for axis in range(len(layer.input_lengths))], dtype)
    # Which pixel is the nearest can depend on the dtype and on the other axis, so this resizes a whole image.
    pixel_count = math.prod(layer.input_lengths)
    numbers = torch.arange(pixel_count, dtype=dtype).view(1, 1, *layer.input_lengths)
    nearest = functional.interpolate(numbers, layer.size, layer.scale_factor, layer.mode).flatten().long().numpy()
    return PixelSums(np.arange(len(nearest)), nearest, np.ones(len(nearest)), pixel_count, dtype)


def _probe_axis(layer: Interpolation, axis: int) -> AxisMatrix:
    """Return the matrix [output position, input position] of one axis, by resizing an impulse at each position."""
    length = layer.input_lengths[axis]
    other_axes = (1,) * (len(layer.input_lengths) - 1)
    impulses = torch.eye(length, dtype=torch.float64).view(1, length, *other_axes, length)
    size = layer.size and (*other_axes, layer.size[axis])
    scale_factor = layer.scale_factor and (*other_axes, layer.scale_factor[axis])
    responses = functional.interpolate(
        impulses, size, scale_factor, layer.mode, layer.align_corners, antialias=layer.antialias
    )
    matrix = responses.reshape(length, -1).T.numpy()
    rows, columns = np.nonzero(matrix)
    return AxisMatrix(rows, columns, matrix[rows, columns], matrix.shape)
