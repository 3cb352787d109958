"""The random masks of dropout and stochastic depth: who draws one, in which order, and its way to a feature map."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.training.compiled.bernoulli import fill_bernoulli
from raysim.training.compiled.graph import BLOCK, FeatureMap, count_blocks, pad_to_blocks
from raysim.training.compiled.library import load_kernels
from raysim.training.compiled.memory import Pointer, allocate_scratch
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.passes import PassBuilder, TorchMask
from raysim.training.compiled.tensors import Shape, TracedTensor

# A value of the arena has room for at least so many of a mask's flags.
_FLAGS_PER_VALUE = 4


class SeededDraw(NamedTuple):
    """The draw of an `nn.Dropout`, which a kernel makes from a seed of its own."""

    probability: float
    key: tuple[int, int]
    """The layer's position among the model's dropouts, and the number of its call."""


class BernoulliDraw(NamedTuple):
    """A call of `bernoulli_` on PyTorch's global generator."""

    survival_rate: float

    def fill(self, flags: Tensor, model_dtype: torch.dtype) -> None:
        fill_bernoulli(load_kernels(C_TYPES[model_dtype]), flags, self.survival_rate)


class UniformDraw(NamedTuple):
    """A call of `torch.rand` on the global generator. A value stays if `rand + offset` compares so with the bound."""

    dtype: torch.dtype | None
    """None stands for the model's."""
    offset: float = 0
    comparison: str = "ge"
    bound: float = 1

    @property
    def survival_rate(self) -> float:
        share_below = self.bound - self.offset
        return share_below if self.comparison in ("lt", "le") else 1 - share_below

    def fill(self, flags: Tensor, model_dtype: torch.dtype) -> None:
        values = torch.rand(len(flags), dtype=self.dtype or model_dtype) + self.offset
        flags.copy_(getattr(values, self.comparison)(self.bound))


Draw = SeededDraw | BernoulliDraw | UniformDraw


@dataclass(frozen=True)
class Mask:
    """A mask for a tensor that fills a feature map."""

    draw: Draw
    scale: float
    """The factor of the values that stay."""
    sizes: Shape
    """The tensor's sizes for one example."""
    batch_dim: int
    batch_step: int
    channel_coordinates: tuple[Shape, ...]
    """The coordinates in the tensor of each channel's first pixel."""
    pixel_coordinates: tuple[Shape, ...]
    """What each pixel adds to those."""
    shared_dims: frozenset[int] = frozenset()
    """The dimensions along which values are dropped together."""
    memory_order: Shape | None = None
    """The dimensions from the slowest to the fastest in the order of drawing, unless that is their own order."""

    @property
    def draws_globally(self) -> bool:
        return not isinstance(self.draw, SeededDraw)


def fit_mask(tensor: TracedTensor, draw: Draw, scale: float, shared_dims: frozenset[int] = frozenset()) -> Mask | None:
    """Return the mask for a tensor that has each value of its map once.

    The result is None unless a value's coordinates are the sum of its channel's and its pixel's.
    """
    content = tensor.content
    assert isinstance(content, FeatureMap) and tensor.batch_dim is not None
    positions = np.empty(content.size, np.int64)
    positions[tensor.indices.ravel()] = np.arange(content.size)
    positions = positions.reshape(content.shape)
    if (positions != positions[:, :1] + positions[:1]).any():
        return None
    sides = [np.stack(np.unravel_index(side, tensor.sizes), axis=-1) for side in (positions[:, 0], positions[0])]
    # No sum may carry into another dimension, or from one of an example's runs of `batch_step` positions to the next.
    largest = sum(side.max(axis=0) for side in sides)
    largest_in_run = sum((side[:, tensor.batch_dim] % tensor.batch_step).max() for side in sides)
    if np.any(largest >= np.array(tensor.sizes)) or largest_in_run >= tensor.batch_step:
        return None
    by_channel, by_pixel = (tuple(map(tuple, side.tolist())) for side in sides)
    return Mask(draw, scale, tensor.sizes, tensor.batch_dim, tensor.batch_step, by_channel, by_pixel, shared_dims)


def emit_mask(builder: PassBuilder, mask: Mask) -> Pointer:
    """Emit the calls that draw a mask, and return where it lies, arranged like its map.

    If the builder draws for each example, the step's seeds are [seed key][example].
    """
    examples = builder.mode.examples
    draws = examples if builder.draws_for_each_example else 1
    size, strides = _lay_out(mask, examples // draws)
    drawn_size = pad_to_blocks(size) + BLOCK  # `arrange_mask` reads a whole block from each place
    drawn = allocate_scratch(draws * drawn_size // _FLAGS_PER_VALUE)
    if isinstance(mask.draw, SeededDraw):
        for number in range(draws):
            seed_index = len(builder.seed_keys) * draws + number
            builder.call("draw_mask", drawn, number * drawn_size, drawn_size, seed_index, float(mask.draw.probability))
        builder.seed_keys.append(mask.draw.key)
    else:
        builder.torch_masks.append(TorchMask(drawn, functools.partial(_draw_in_pytorch, mask.draw, size, drawn_size)))

    def find_offsets(listed: tuple[Shape, ...]) -> np.ndarray:
        coordinates = np.array(listed, np.int64)
        runs = coordinates[:, mask.batch_dim] // mask.batch_step
        coordinates[:, mask.batch_dim] += runs * mask.batch_step * (examples // draws - 1)
        return coordinates @ strides

    channel_offsets = find_offsets(mask.channel_coordinates)
    pixel_offsets = find_offsets(mask.pixel_coordinates)
    example_stride = drawn_size if draws > 1 else strides[mask.batch_dim] * mask.batch_step
    assert (
        channel_offsets.max() + pixel_offsets.max() + (examples - 1) * example_stride < (draws - 1) * drawn_size + size
    )
    blocks = count_blocks(len(channel_offsets))
    # The lanes past the last channel go on counting, so that consecutive channels are still copied at once.
    spare_offsets = channel_offsets[-1] + np.arange(1, blocks * BLOCK - len(channel_offsets) + 1)
    is_consecutive = (np.diff(channel_offsets[(blocks - 1) * BLOCK :]) == 1).all()
    channel_offsets = np.concatenate([channel_offsets, spare_offsets if is_consecutive else 0 * spare_offsets])
    arranged = allocate_scratch(blocks * len(pixel_offsets) * examples * BLOCK // _FLAGS_PER_VALUE)
    shape = (blocks, len(pixel_offsets), examples)
    builder.call("arrange_mask", arranged, drawn, *shape, channel_offsets, pixel_offsets, example_stride)
    return arranged


def _lay_out(mask: Mask, examples: int) -> tuple[int, np.ndarray]:
    """Return the number of flags that PyTorch draws for a batch, and each dimension's stride among them."""
    sizes = list(mask.sizes)
    sizes[mask.batch_dim] *= examples
    order = [dim for dim in mask.memory_order or range(len(sizes)) if dim not in mask.shared_dims]
    strides = np.zeros(len(sizes), np.int64)
    for position, dim in enumerate(order):
        strides[dim] = math.prod(sizes[later] for later in order[position + 1 :])
    return math.prod(sizes[dim] for dim in order), strides


def _draw_in_pytorch(draw: BernoulliDraw | UniformDraw, size: int, stride: int, memory: Tensor, number: int) -> None:
    flags = memory.view(torch.uint8)[number * stride : (number + 1) * stride]
    flags[size:] = 0
    draw.fill(flags[:size], memory.dtype)
