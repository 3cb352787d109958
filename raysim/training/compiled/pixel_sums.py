"""Weighted sums of pixels, such as averages and interpolations, as the tables that the `sum_pixels` kernel follows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.training.compiled.graph import Layer
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder


class SumTable(NamedTuple):
    """The terms of each pixel of the map that is written."""

    starts: np.ndarray
    members: np.ndarray
    weights: Tensor

    @property
    def windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The `WindowTable` of kernels/pooling.h."""
        return self.starts, self.members


class PixelSums:
    """A sparse matrix [output pixel, input pixel]. The forward pass reads rows, and the backward columns."""

    def __init__(
        self, outputs: np.ndarray, inputs: np.ndarray, weights: np.ndarray, input_pixels: int, dtype: torch.dtype
    ) -> None:
        """Take the row, the column and the value of each entry. Every output pixel has at least one."""
        self.by_output = _group_terms(outputs, outputs.max() + 1, inputs, torch.from_numpy(weights).to(dtype))
        self.by_input = _group_terms(inputs, input_pixels, outputs, torch.from_numpy(weights).to(dtype))


class AxisMatrix(NamedTuple):
    """The entries of a sparse matrix [output position, input position] along one axis, row by row."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


def multiply_axes(matrices: Sequence[AxisMatrix], dtype: torch.dtype) -> PixelSums:
    """Return the sums whose weights are products, from a matrix for each axis."""
    outputs = np.zeros(1, np.int64)
    inputs = np.zeros(1, np.int64)
    weights = np.ones(1)
    input_pixels = 1
    for matrix in matrices:
        output_length, input_length = matrix.shape
        outputs = np.add.outer(outputs * output_length, matrix.rows).ravel()
        inputs = np.add.outer(inputs * input_length, matrix.columns).ravel()
        weights = np.multiply.outer(weights, matrix.values).ravel()
        input_pixels *= input_length
    return PixelSums(outputs, inputs, weights, input_pixels, dtype)


def emit_pixel_sums(layer: Layer, sums: PixelSums, builder: PassBuilder) -> EmitBackward:
    """Do as `emit_layer`, for a layer whose output is these sums of its input's pixels."""
    (source,) = layer.inputs
    output = builder.get_view(layer.output)
    builder.call("sum_pixels", builder.get_view(source), output, *sums.by_output, False, layer.has_relu)

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient)
        input_gradient, accumulates = builder.claim_gradient(source)
        builder.call("sum_pixels", gradient, input_gradient, *sums.by_input, accumulates, False)

    return emit_backward


def _group_terms(written: np.ndarray, written_pixels: int, read: np.ndarray, weights: Tensor) -> SumTable:
    order = np.argsort(written, kind="stable")
    starts = np.searchsorted(written[order], np.arange(written_pixels + 1))
    return SumTable(starts.astype(np.int32), read[order].astype(np.int32), weights[order])
