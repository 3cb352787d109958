"""The algorithms that can run a convolution, and the choice among them.

The choice follows from the shapes alone, so it is the same on every processor.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raysim.training.compiled.graph import BLOCK, SQUARE, PackedShape, count_blocks, pad_to_blocks
from raysim.training.compiled.memory import MapView, allocate_scratch
from raysim.training.compiled.windows import Axis, tabulate_runs, tabulate_tiles, tabulate_windows

# This mirrors `CHUNK_ROWS` in kernels/convolution.h.
_DIRECT_CHUNK_ROWS = 192
_WINOGRAD_CHUNK_ROWS = 96
# `PANEL_BLOCKS` in kernels/gemm.h is at most this, on any processor.
_MAX_PANEL_BLOCKS = 2
# By the filter's side, the sides of the output tiles that there are Winograd kernels for.
_WINOGRAD_TILE_SIDES = {3: (4, 3), 5: (2,)}
# In multiply-adds: transforming one value of a map, and one weight, whose cost a usual batch shares.
_MAP_TRANSFORM_COST = 8
_FILTER_TRANSFORM_COST = 0.12


@dataclass(frozen=True)
class ConvolutionAlgorithm(ABC):
    """One way to run a convolution. It supplies the arguments that follow those which all of their kernels share."""

    axes: tuple[Axis, ...]
    taps: tuple[int, ...]
    """The taps that the packed weight holds."""
    input_channels: int
    output_channels: int

    kernel: ClassVar[str]
    """The name of the forward kernel. That of the backward one adds `_backward`."""

    @abstractmethod
    def estimate_cost(self) -> float:
        """Return the multiply-adds of one example's forward pass."""

    @abstractmethod
    def fits_one_chunk(self, source: MapView) -> bool:
        """Return whether the kernels take all the rows of this input at once."""

    @abstractmethod
    def make_forward_arguments(self, source: MapView) -> tuple[Any, ...]: ...

    @abstractmethod
    def make_backward_arguments(self, source: MapView) -> tuple[Any, ...]: ...

    def make_sparse_arguments(self, source: MapView) -> tuple[Any, ...]:
        """Return the last arguments of `sparse_backward`, which can stand in for any algorithm's backward kernel."""
        grid = tabulate_padded_grid(self.axes, self.taps)
        padded_size = source.blocks * grid.pixels * source.examples * BLOCK
        padded_maps = [allocate_scratch(padded_size) if grid.pixels > source.pixels else None for _ in range(2)]
        size = self._count_weights(source.blocks)
        return *grid, len(self.taps), *padded_maps, allocate_scratch(size), allocate_scratch(size)

    @property
    def _channel_pairs(self) -> int:
        return pad_to_blocks(self.input_channels) * pad_to_blocks(self.output_channels)

    def _count_weights(self, input_blocks: int) -> int:
        """Return the number of packed weights for so many blocks of input channels."""
        return input_blocks * len(self.taps) * count_blocks(self.output_channels) * SQUARE


@dataclass(frozen=True)
class DirectAlgorithm(ConvolutionAlgorithm):
    """An implicit GEMM over the taps that meet real pixels, as in kernels/convolution.h."""

    kernel = "convolve"

    def estimate_cost(self) -> float:
        pixel_pairs = int((tabulate_windows(self.axes) >= 0).sum())
        return pixel_pairs * self._channel_pairs

    def fits_one_chunk(self, source: MapView) -> bool:
        return source.rows <= _DIRECT_CHUNK_ROWS

    def make_forward_arguments(self, source: MapView) -> tuple[Any, ...]:
        runs = tabulate_runs(self.axes, self.taps, of_inputs=False)
        return runs, len(runs), len(self.taps)

    def make_backward_arguments(self, source: MapView) -> tuple[Any, ...]:
        runs = tabulate_runs(self.axes, self.taps, of_inputs=True)
        transposed_blocks = _MAX_PANEL_BLOCKS if self.fits_one_chunk(source) else source.blocks
        return runs, len(runs), len(self.taps), allocate_scratch(self._count_weights(transposed_blocks))


@dataclass(frozen=True)
class WinogradAlgorithm(ConvolutionAlgorithm):
    """Winograd's algorithm over square tiles, as in kernels/winograd.h."""

    tile_side: int
    """The outputs along each side of a tile."""

    kernel = "convolve_winograd_tiles"

    @property
    def _filter_side(self) -> int:
        return self.axes[0].kernel_size

    @property
    def _points(self) -> int:
        """The values in a transformed tile, each of which has a GEMM of its own."""
        return (self.tile_side + self._filter_side - 1) ** 2

    @property
    def _tiles(self) -> np.ndarray:
        return tabulate_tiles(self.axes, self.tile_side)

    def estimate_cost(self) -> float:
        input_channels = pad_to_blocks(self.input_channels)
        output_channels = pad_to_blocks(self.output_channels)
        tile_cost = self._channel_pairs + _MAP_TRANSFORM_COST * (input_channels + output_channels)
        filter_cost = _FILTER_TRANSFORM_COST * input_channels * output_channels
        return self._points * (len(self._tiles) * tile_cost + filter_cost)

    def fits_one_chunk(self, source: MapView) -> bool:
        return len(self._tiles) * source.examples <= _WINOGRAD_CHUNK_ROWS

    def make_forward_arguments(self, source: MapView) -> tuple[Any, ...]:
        return self._make_tile_table(source.examples, self.input_channels)

    def make_backward_arguments(self, source: MapView) -> tuple[Any, ...]:
        return self._make_tile_table(source.examples, self.output_channels)

    def _make_tile_table(self, examples: int, summed_channels: int) -> tuple[Any, ...]:
        """Return the fields of a `TileTable`, for GEMMs that sum over so many channels."""
        blocks = count_blocks(summed_channels)
        rows = min(_WINOGRAD_CHUNK_ROWS, len(self._tiles) * examples)
        # A kernel takes three `PointMatrices` from the scratch memory, each with a spare row for each point.
        matrix_sizes = (blocks * rows * BLOCK, _MAX_PANEL_BLOCKS * blocks * SQUARE, _MAX_PANEL_BLOCKS * rows * BLOCK)
        scratch = allocate_scratch(self._points * sum(size + BLOCK for size in matrix_sizes))
        return self._tiles, len(self._tiles), self.tile_side, self._filter_side, _WINOGRAD_CHUNK_ROWS, scratch


class PaddedGrid(NamedTuple):
    """The pixels of an input with its padding around it. kernels/sparse_backward.h explains the fields."""

    pixels: int
    places: np.ndarray
    origins: np.ndarray
    steps: np.ndarray


@functools.cache
def tabulate_padded_grid(axes: tuple[Axis, ...], taps: tuple[int, ...]) -> PaddedGrid:
    """Return where the input's pixels, the windows and these taps lie, once the padding counts as pixels."""
    lengths = [axis.padding_before + axis.length + axis.padding_after for axis in axes]
    numbers = np.arange(np.prod(lengths)).reshape(lengths)
    places = numbers[tuple(slice(axis.padding_before, axis.padding_before + axis.length) for axis in axes)]
    origins = numbers[tuple(slice(0, axis.output_length * axis.stride, axis.stride) for axis in axes)]
    steps = numbers[tuple(slice(0, axis.kernel_size * axis.dilation, axis.dilation) for axis in axes)]
    tables = (places.ravel(), origins.ravel(), steps.ravel()[list(taps)])
    return PaddedGrid(numbers.size, *(table.astype(np.int32) for table in tables))


def choose_algorithm(axes: tuple[Axis, ...], weight_shape: PackedShape) -> ConvolutionAlgorithm:
    """Return the algorithm with the lowest estimated cost."""
    convolution = (axes, weight_shape.taps, weight_shape.inputs, weight_shape.outputs)
    candidates: list[ConvolutionAlgorithm] = [DirectAlgorithm(*convolution)]
    filter_side = axes[0].kernel_size
    is_square = len(axes) == 2 and axes[1].kernel_size == filter_side
    is_dense = all(axis.stride == 1 and axis.dilation == 1 for axis in axes)
    if is_square and is_dense and len(weight_shape.taps) == weight_shape.all_taps:
        candidates += [WinogradAlgorithm(*convolution, side) for side in _WINOGRAD_TILE_SIDES.get(filter_side, ())]
    return min(candidates, key=lambda candidate: candidate.estimate_cost())
