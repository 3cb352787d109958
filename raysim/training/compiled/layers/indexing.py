"""Indexing, splitting, padding and the like. They pick some of a tensor's values, and so make only another view."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raysim.training.compiled.graph import UnsupportedError, require
from raysim.training.compiled.layers.arithmetic import lower_masked_fill
from raysim.training.compiled.layers.embedding import lower_embedding
from raysim.training.compiled.layers.reshaping import lower_unsqueeze, unpack_integers
from raysim.training.compiled.lowering import GraphBuilder, lowers, repeat_for_axes
from raysim.training.compiled.tensors import MIXES_EXAMPLES, ZERO, Constant, TracedParameter, TracedTensor
from raysim.training.compiled.windows import Axis, index_patches

# For each of PyTorch's modes of padding, NumPy's.
_PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@lowers("getitem", "__getitem__")
def lower_getitem(builder: GraphBuilder, input: TracedTensor, key: Any) -> TracedTensor:
    if isinstance(key, TracedTensor):
        return lower_index_select(builder, input, 0, key)
    items = key if isinstance(key, tuple) else (key,)
    require(sum(isinstance(item, list | TracedTensor) for item in items) <= 1, "indexes with several tensors")
    indexed_count = sum(item is not None and item is not Ellipsis for item in items)
    output = input.view(input.indices)
    dim = 0
    for item in items:
        rank_before = output.rank
        if item is Ellipsis:
            dim += input.rank - indexed_count
            continue
        if item is None:
            output = lower_unsqueeze(builder, output, dim)
            dim += 1
            continue
        if isinstance(item, slice):
            output = _slice(builder, output, dim, item)
        elif isinstance(item, list | TracedTensor):
            output = lower_index_select(builder, output, dim, item)
        else:
            output = lower_select(builder, output, dim, item)
        dim += 1 + output.rank - rank_before
    return output


@lowers("select")
def lower_select(builder: GraphBuilder, input: TracedTensor, dim: int, index: int) -> TracedTensor:
    require(not isinstance(index, bool), "indexes with a truth value")
    dim = input.resolve_dim(dim)
    return input.splice(dim, -1, input.indices.take(index, dim))


@lowers("index_select")
def lower_index_select(builder: GraphBuilder, input: TracedTensor, dim: int, index: Any) -> TracedTensor:
    is_traced = isinstance(index, TracedTensor)
    positions = index.constant if is_traced else np.array(index)
    if positions is None and isinstance(input, TracedParameter) and (input.rank, dim) == (2, 0):
        return lower_embedding(builder, index, input)
    require(positions is not None and positions.dtype.kind == "i", "indexes with a mask, a buffer or computed values")
    require(not is_traced or index.batch_dim is None, "indexes with a tensor that has a batch")
    dim = input.resolve_dim(dim)
    output = input.splice(dim, positions.ndim - 1, input.indices.take(positions, dim))
    # PyTorch takes a tensor of no dimensions as a number, and then returns a view.
    return output.clone() if positions.ndim else output


@lowers("narrow")
def lower_narrow(builder: GraphBuilder, input: TracedTensor, dim: int, start: int, length: int) -> TracedTensor:
    dim = input.resolve_dim(dim)
    start %= input.sizes[dim]
    return _slice(builder, input, dim, slice(start, start + length))


@lowers("split")
def lower_split(
    builder: GraphBuilder, input: TracedTensor, split_size: int | Sequence[int], dim: int = 0
) -> tuple[TracedTensor, ...]:
    dim = input.resolve_dim(dim)
    starts = (
        range(split_size, input.sizes[dim], split_size) if isinstance(split_size, int) else np.cumsum(split_size)[:-1]
    )
    return tuple(input.view(part) for part in np.split(input.indices, list(starts), dim))


@lowers("chunk")
def lower_chunk(builder: GraphBuilder, input: TracedTensor, chunks: int, dim: int = 0) -> tuple[TracedTensor, ...]:
    return lower_split(builder, input, (input.sizes[dim] + chunks - 1) // chunks, dim)


@lowers("unbind")
def lower_unbind(builder: GraphBuilder, input: TracedTensor, dim: int = 0) -> tuple[TracedTensor, ...]:
    return tuple(lower_select(builder, input, dim, index) for index in range(input.sizes[dim]))


@lowers("unfold")
def lower_unfold(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **options: Any) -> TracedTensor:
    # The tensor's method takes three arguments. `functional.unfold` passes on its last three by name.
    if "dilation" in options:
        return _unfold_patches(input, *arguments, **options)
    return _unfold_windows(input, *arguments, **options)


def _unfold_windows(input: TracedTensor, dimension: int, size: int, step: int) -> TracedTensor:
    dim = input.resolve_dim(dimension)
    windows = np.lib.stride_tricks.sliding_window_view(input.indices, size, dim)
    return input.view(windows[(slice(None),) * dim + (slice(None, None, step),)])


def _unfold_patches(input: TracedTensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> TracedTensor:
    channels, *lengths = input.shape
    settings = (repeat_for_axes(setting, 2) for setting in (kernel_size, stride, padding, padding, dilation))
    axes = tuple(Axis(*values) for values in zip(lengths, *settings, strict=True))
    return input.view(index_patches(input.indices.reshape(channels, -1), axes)[None]).clone()


@lowers("torchvision.transforms.functional.center_crop")
def lower_center_crop(builder: GraphBuilder, img: TracedTensor, output_size: Any) -> TracedTensor:
    output = img
    for dim, size in zip((-2, -1), repeat_for_axes(output_size, 2), strict=True):
        require(size <= img.sizes[dim], "crops to a larger size")
        output = lower_narrow(builder, output, dim, round((img.sizes[dim] - size) / 2), size)
    return output


@lowers("roll")
def lower_roll(builder: GraphBuilder, input: TracedTensor, shifts: Any, dims: Any = None) -> TracedTensor:
    require(dims is not None, MIXES_EXAMPLES)
    axes = [input.resolve_dim(dim) for dim in unpack_integers((dims,))]
    return input.view(np.roll(input.indices, shifts, axes)).clone()


@lowers("flip")
def lower_flip(builder: GraphBuilder, input: TracedTensor, *listed: Any, dims: Any = None) -> TracedTensor:
    axes = [input.resolve_dim(dim) for dim in unpack_integers(listed or (dims,))]
    return input.view(np.flip(input.indices, tuple(axes))).clone()


@lowers("pad")
def lower_pad(
    builder: GraphBuilder, input: TracedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> TracedTensor:
    widths = np.zeros((input.rank, 2), int)
    widths[input.rank - len(pad) // 2 :] = np.reshape(pad, (-1, 2))[::-1]
    require(input.batch_dim is None or not widths[input.batch_dim].any(), MIXES_EXAMPLES)
    if mode != "constant":
        require(widths.min() >= 0, f"crops with {mode} padding")
        return input.view(np.pad(input.indices, widths, _PADDING_MODES[mode])).clone()

    def pad_with_zeros(indices: np.ndarray) -> np.ndarray:
        padded = np.pad(indices, widths.clip(min=0), constant_values=ZERO)
        crops = (-widths).clip(min=0)
        return padded[tuple(slice(left, size - right) for (left, right), size in zip(crops, padded.shape, strict=True))]

    output = input.view(pad_with_zeros(input.indices)).clone()
    if not value:
        return output
    is_padding = pad_with_zeros(np.zeros(input.sizes, np.int32)) == ZERO
    truth_values = Constant(np.array([False, True]))
    mask = TracedTensor(truth_values, is_padding.astype(np.int32), torch.bool, input.batch_dim, input.batch_step)
    return lower_masked_fill(builder, output, mask, value)


def _slice(builder: GraphBuilder, tensor: TracedTensor, dim: int, item: slice) -> TracedTensor:
    if dim != tensor.batch_dim:
        return tensor.view(tensor.indices[(slice(None),) * dim + (item,)])
    length = tensor.get_full_shape(builder.batch_size)[dim]
    if item.start or item.stop not in (None, length) or item.step not in (None, 1):
        raise UnsupportedError(MIXES_EXAMPLES)
    return tensor
