"""Operations that only change a tensor's shape, order or type. They make another view, and so become no layer."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raysim.training.compiled.graph import UnsupportedError, require
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.tensors import TracedTensor, recognize_batch


@lowers("reshape", "view")
def lower_reshape(builder: GraphBuilder, input: TracedTensor, *sizes: Any, shape: Any = None) -> TracedTensor:
    new_sizes = list(unpack_integers(sizes) if shape is None else shape)
    size = math.prod(input.get_full_shape(builder.batch_size))
    if -1 in new_sizes:
        new_sizes[new_sizes.index(-1)] = size // -math.prod(new_sizes)
    require(math.prod(new_sizes) == size, "reshapes across examples")
    if input.batch_dim is None:
        return input.view(input.indices.reshape(new_sizes))
    # In the flattened tensor, so many values in a row belong to one example.
    run_length = input.batch_step * math.prod(input.sizes[input.batch_dim + 1 :])
    for dim, length in enumerate(new_sizes):
        stride = math.prod(new_sizes[dim + 1 :])
        if run_length % stride == 0 and length * stride % (run_length * builder.batch_size) == 0:
            new_sizes[dim] //= builder.batch_size
            return input.view_with_batch(input.indices.reshape(new_sizes), dim, run_length // stride)
    raise UnsupportedError("reshapes across examples")


@lowers("reshape_as", "view_as")
def lower_reshape_as(builder: GraphBuilder, input: TracedTensor, other: TracedTensor) -> TracedTensor:
    return lower_reshape(builder, input, other.get_full_shape(builder.batch_size))


@lowers("flatten")
def lower_flatten(builder: GraphBuilder, input: TracedTensor, start_dim: int = 0, end_dim: int = -1) -> TracedTensor:
    shape = input.get_full_shape(builder.batch_size)
    start = start_dim % len(shape)
    stop = end_dim % len(shape) + 1
    return lower_reshape(builder, input, *shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@lowers("unflatten")
def lower_unflatten(builder: GraphBuilder, input: TracedTensor, dim: int, sizes: Sequence[int]) -> TracedTensor:
    shape = input.get_full_shape(builder.batch_size)
    dim %= len(shape)
    return lower_reshape(builder, input, *shape[:dim], *sizes, *shape[dim + 1 :])


@lowers("squeeze")
def lower_squeeze(builder: GraphBuilder, input: TracedTensor, dim: Any = None) -> TracedTensor:
    dims = range(input.rank) if dim is None else [axis % input.rank for axis in unpack_integers((dim,))]
    if input.batch_dim in dims:
        builder.squeezes_batch = True
    shape = input.get_full_shape(builder.batch_size)
    return lower_reshape(builder, input, [size for axis, size in enumerate(shape) if size > 1 or axis not in dims])


@lowers("unsqueeze")
def lower_unsqueeze(builder: GraphBuilder, input: TracedTensor, dim: int) -> TracedTensor:
    dim %= input.rank + 1
    return input.splice(dim, 1, np.expand_dims(input.indices, dim))


@lowers("expand", "broadcast_to")
def lower_expand(builder: GraphBuilder, input: TracedTensor, *sizes: Any) -> TracedTensor:
    new_sizes = unpack_integers(sizes)
    input = input.add_leading_dims(len(new_sizes))
    shape = input.get_full_shape(builder.batch_size)
    new_sizes = [old if new == -1 else new for old, new in zip(shape, new_sizes, strict=True)]
    if input.batch_dim is not None:
        require(new_sizes[input.batch_dim] == shape[input.batch_dim], "repeats examples")
        new_sizes[input.batch_dim] = input.sizes[input.batch_dim]
    return _view_repeated(builder, input, np.broadcast_to(input.indices, new_sizes))


@lowers("expand_as")
def lower_expand_as(builder: GraphBuilder, input: TracedTensor, other: TracedTensor) -> TracedTensor:
    return lower_expand(builder, input, other.get_full_shape(builder.batch_size))


@lowers("repeat", "tile")
def lower_repeat(builder: GraphBuilder, input: TracedTensor, *repeats: Any) -> TracedTensor:
    counts = list(unpack_integers(repeats))
    input = input.add_leading_dims(len(counts))
    counts = [1] * (input.rank - len(counts)) + counts
    # Along the batch's dimension the copies follow each other, so each example keeps its `batch_step`.
    return _view_repeated(builder, input, np.tile(input.indices, counts)).clone()


@lowers("repeat_interleave")
def lower_repeat_interleave(builder: GraphBuilder, input: TracedTensor, repeats: int, dim: int) -> TracedTensor:
    require(isinstance(repeats, int), "calls repeat_interleave with a tensor of counts")
    indices = input.indices.repeat(repeats, dim)
    if dim % input.rank == input.batch_dim:
        return input.view_with_batch(indices, input.batch_dim, input.batch_step * repeats).clone()
    return _view_repeated(builder, input, indices).clone()


@lowers("permute")
def lower_permute(builder: GraphBuilder, input: TracedTensor, *order: Any, dims: Any = None) -> TracedTensor:
    new_order = [dim % input.rank for dim in (unpack_integers(order) if dims is None else dims)]
    batch_dim = None if input.batch_dim is None else new_order.index(input.batch_dim)
    return input.view_with_batch(input.indices.transpose(new_order), batch_dim, input.batch_step)


@lowers("transpose", "swapaxes", "swapdims")
def lower_transpose(builder: GraphBuilder, input: TracedTensor, dim0: int, dim1: int) -> TracedTensor:
    order = list(range(input.rank))
    order[dim0] = dim1
    order[dim1] = dim0
    return lower_permute(builder, input, order)


@lowers("t")
def lower_reverse_dims(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    return lower_permute(builder, input, range(input.rank)[::-1])


@lowers("movedim", "moveaxis")
def lower_movedim(builder: GraphBuilder, input: TracedTensor, source: Any, destination: Any) -> TracedTensor:
    # An empty array whose sizes are the numbers of its dimensions tells the new order.
    order = np.moveaxis(np.empty(range(input.rank)), source, destination).shape
    return lower_permute(builder, input, order)


@lowers("channel_shuffle")
def lower_channel_shuffle(builder: GraphBuilder, input: TracedTensor, groups: int) -> TracedTensor:
    grouped = input.indices.reshape(groups, input.shape[0] // groups, -1)
    return input.view(grouped.swapaxes(0, 1).reshape(input.sizes)).clone()


@lowers("pixel_shuffle")
def lower_pixel_shuffle(builder: GraphBuilder, input: TracedTensor, upscale_factor: int) -> TracedTensor:
    _, height, width = input.shape
    tiles = input.indices.reshape(-1, upscale_factor, upscale_factor, height, width).transpose(0, 3, 1, 4, 2)
    return input.view(tiles.reshape(1, -1, height * upscale_factor, width * upscale_factor)).clone()


@lowers("pixel_unshuffle")
def lower_pixel_unshuffle(builder: GraphBuilder, input: TracedTensor, downscale_factor: int) -> TracedTensor:
    channels, height, width = input.shape
    height //= downscale_factor
    width //= downscale_factor
    tiles = input.indices.reshape(channels, height, downscale_factor, width, downscale_factor)
    return input.view(tiles.transpose(0, 2, 4, 1, 3).reshape(1, -1, height, width)).clone()


@lowers("contiguous")
def lower_contiguous(builder: GraphBuilder, input: TracedTensor, memory_format: Any = None) -> TracedTensor:
    return input if input.ending else input.view(input.indices)


@lowers("clone")
def lower_clone(builder: GraphBuilder, input: TracedTensor, memory_format: Any = None) -> TracedTensor:
    return input.clone()


@lowers("detach")
def lower_detach(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    require(not builder.depends_on_parameters(input), "calls detach")
    return input.view(input.indices)


@lowers("requires_grad_")
def lower_requires_grad(builder: GraphBuilder, input: TracedTensor, requires_grad: bool = True) -> TracedTensor:
    require(not (requires_grad or builder.depends_on_parameters(input)), "calls requires_grad_")
    return input


@lowers("full_like")
def lower_full_like(builder: GraphBuilder, input: TracedTensor, fill_value: float, **options: Any) -> torch.Tensor:
    require(isinstance(fill_value, int | float), "gives full_like a tensor as its value")
    return torch.full(input.get_full_shape(builder.batch_size), fill_value, dtype=options.get("dtype") or input.dtype)


lowers("zeros_like")(functools.partial(lower_full_like, fill_value=0))
lowers("ones_like")(functools.partial(lower_full_like, fill_value=1))


@lowers("to", "type", "type_as", "cpu")
def lower_to(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **options: Any) -> TracedTensor:
    dtype = input.dtype
    for argument in (*arguments, *(options.pop(name, None) for name in ("dtype", "device", "other"))):
        if isinstance(argument, TracedTensor | torch.dtype):
            dtype = argument.dtype if isinstance(argument, TracedTensor) else argument
        elif argument is not None:
            require(str(argument) == "cpu", f"converts a tensor to {argument}")
    require(not options.get("copy"), "asks `to` for a copy")
    if dtype == input.dtype:
        return input
    # The kernels hold whole numbers and truth values as floating-point numbers, so only these conversions are exact.
    is_exact = not input.dtype.is_floating_point and dtype in (torch.int32, torch.int64, torch.float32, torch.float64)
    require(is_exact, f"converts a tensor from {input.dtype} to {dtype}")
    return replace(input.clone(), dtype=dtype)


def _register_conversion(name: str, dtype: torch.dtype) -> None:
    lowers(name)(lambda builder, input: lower_to(builder, input, dtype))


_register_conversion("float", torch.float32)
_register_conversion("double", torch.float64)
_register_conversion("int", torch.int32)
_register_conversion("long", torch.int64)


def unpack_integers(arguments: tuple[Any, ...]) -> Sequence[int]:
    """Return the integers of a call, which PyTorch takes both one by one and as a single sequence."""
    return arguments if isinstance(arguments[0], int | np.integer) else arguments[0]


def _view_repeated(builder: GraphBuilder, tensor: TracedTensor, indices: np.ndarray) -> TracedTensor:
    """Return a view with repeated values. A tensor without a batch, such as a class token, may gain one so."""
    if tensor.batch_dim is not None:
        return tensor.view(indices)
    return tensor.view_with_batch(*recognize_batch(indices, builder.batch_size), batch_step=1)
