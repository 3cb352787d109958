"""Sums, means, variances, norms and maxima along any dimensions but the batch's."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from raysim.training.compiled.graph import FeatureMap, Layer, UnsupportedError, require
from raysim.training.compiled.layers.arithmetic import lower_div, lower_mul, lower_sub
from raysim.training.compiled.layers.pooling import Pooling
from raysim.training.compiled.layers.reshaping import lower_squeeze, unpack_integers
from raysim.training.compiled.lowering import FUNCTION_LOWERINGS, GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.moves import emit_gather, emit_scatter, tabulate_moves
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor, find_channel_dims

# As in PyTorch, a norm or a deviation of zero passes no gradient on, where that of a root would be infinite.
_SMALLEST_ROOT = math.sqrt(torch.finfo(torch.float32).tiny)


@dataclass(frozen=True)
class Sum(Layer):
    """Adds each of its input's values to one of its output's."""

    indices: bytes
    """An int32 array in the input's shape [channel, pixel], of indices into the output."""
    scale: float


@lowers("sum")
def lower_sum(builder: GraphBuilder, input: TracedTensor, dim: Any = None, keepdim: bool = False) -> TracedTensor:
    output = _add_sum(builder, input, _resolve_dims(input, dim), keepdim, scale=1)
    return replace(output, dtype=input.dtype if input.dtype.is_floating_point else torch.int64)


@lowers("mean")
def lower_mean(builder: GraphBuilder, input: TracedTensor, dim: Any = None, keepdim: bool = False) -> TracedTensor:
    require(input.dtype == builder.dtype, f"computes in {input.dtype}")
    dims = _resolve_dims(input, dim)
    return _add_sum(builder, input, dims, keepdim, scale=1 / math.prod(input.sizes[axis] for axis in dims))


@lowers("var")
def lower_var(
    builder: GraphBuilder,
    input: TracedTensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> TracedTensor:
    require(not isinstance(dim, bool), "takes a variance across examples")
    dims = _resolve_dims(input, dim)
    divisor = math.prod(input.sizes[axis] for axis in dims) - (int(unbiased) if correction is None else correction)
    require(divisor > 0, "takes the variance of a single value")
    deviations = lower_sub(builder, input, lower_mean(builder, input, dims, keepdim=True))
    return _add_sum(builder, lower_mul(builder, deviations, deviations), dims, keepdim, scale=1 / divisor)


@lowers("std")
def lower_std(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **options: Any) -> TracedTensor:
    return _take_root(builder, lower_var(builder, input, *arguments, **options), _SMALLEST_ROOT)


@lowers("normalize")
def lower_normalize(
    builder: GraphBuilder, input: TracedTensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> TracedTensor:
    require(p == 2 and out is None, "normalizes by another norm than L2")
    squares = lower_sum(builder, lower_mul(builder, input, input), dim, keepdim=True)
    return lower_div(builder, input, _take_root(builder, squares, at_least=eps))


@lowers("norm")
def lower_norm(
    builder: GraphBuilder,
    input: TracedTensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    **options: Any,
) -> TracedTensor:
    require(p in (2, "fro") and all(option is None for option in options.values()), "takes another norm than L2")
    return _take_root(builder, lower_sum(builder, lower_mul(builder, input, input), dim, keepdim), _SMALLEST_ROOT)


class _Maximum(NamedTuple):
    """What `max` returns along a dimension. The kernels keep no indices that a model could use."""

    values: TracedTensor
    indices: "_UnknownIndices"


class _UnknownIndices:
    def lower_operation(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("uses the indices of a maximum")


@lowers("max")
def lower_max(builder: GraphBuilder, input: TracedTensor, dim: Any = None, keepdim: bool = False) -> _Maximum:
    require(isinstance(dim, int), "calls max without a dimension")
    dim = input.resolve_dim(dim)
    length = input.sizes[dim]
    channel_dims = [axis for axis in range(input.rank) if axis != dim]
    sizes = [1 if axis == dim else size for axis, size in enumerate(input.sizes)]
    source = builder.read_as(input, channel_dims)
    window = tuple(range(length))
    output = builder.add_layer_as(
        Pooling, [source], input, sizes, channel_dims, windows=((window,),), input_lengths=(length,), divisors=None
    )
    output = replace(output, dtype=input.dtype)
    return _Maximum(output if keepdim else lower_squeeze(builder, output, dim), _UnknownIndices())


def _take_root(builder: GraphBuilder, squares: TracedTensor, at_least: float) -> TracedTensor:
    return FUNCTION_LOWERINGS["sqrt"](builder, FUNCTION_LOWERINGS["clamp"](builder, squares, min=at_least**2))


def _resolve_dims(tensor: TracedTensor, dim: Any) -> list[int]:
    """Return the dimensions that a reduction runs along. PyTorch takes an empty list, too, for all of them."""
    listed_dims = () if dim is None else unpack_integers((dim,))
    return [tensor.resolve_dim(axis) for axis in listed_dims or range(tensor.rank)]


def _add_sum(builder: GraphBuilder, input: TracedTensor, dims: list[int], keepdim: bool, scale: float) -> TracedTensor:
    arranged = builder.arrange(input)
    source = arranged.content
    assert isinstance(source, FeatureMap)
    sizes = [1 if dim in dims else size for dim, size in enumerate(input.sizes)]
    channel_dims = find_channel_dims(arranged)
    indices = np.empty(source.size, np.int32)
    indices[arranged.indices] = builder.number_values(sizes, channel_dims)
    output = builder.add_layer_as(Sum, [source], input, sizes, channel_dims, indices=indices.tobytes(), scale=scale)
    return output if keepdim else lower_squeeze(builder, output, dims)


@emit_layer.register
def emit_sum(layer: Sum, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs
    moves = tabulate_moves(source, layer.indices, layer.output)
    output = builder.get_view(layer.output)
    emit_scatter(builder, builder.get_view(source), layer.output, output, moves, scale=layer.scale)

    def emit_backward(gradient: MapView) -> None:
        source_gradient, accumulates = builder.claim_gradient(source)
        emit_gather(builder, source, source_gradient, [(gradient, moves)], accumulates, layer.scale)

    return emit_backward
