"""Which pixels meet which under a sliding window, as the index tables that the kernels follow.

A tap is one position of the window. Pixels and taps are numbered in row-major order, and -1 stands for padding.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PADDING = -1


class Axis(NamedTuple):
    """How a window slides along one spatial axis of its input."""

    length: int
    kernel_size: int
    stride: int = 1
    padding_before: int = 0
    padding_after: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def output_length(self) -> int:
        window_span = self.dilation * (self.kernel_size - 1) + 1
        travel = self.padding_before + self.length + self.padding_after - window_span
        if not self.ceil_mode:
            return travel // self.stride + 1
        windows = (travel + self.stride - 1) // self.stride + 1
        last_begins_past_input = (windows - 1) * self.stride >= self.padding_before + self.length
        return windows - 1 if last_begins_past_input else windows


def tabulate_axis(axis: Axis) -> np.ndarray:
    """Return the table [output position, tap] of input positions along one axis."""
    starts = np.arange(axis.output_length) * axis.stride - axis.padding_before
    positions = starts[:, None] + np.arange(axis.kernel_size) * axis.dilation
    return np.where((positions >= 0) & (positions < axis.length), positions, PADDING)


def combine_axes(tables: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    """Return the table [output pixel, tap] of input pixels, from such a table for each axis and the input's lengths."""
    combined = np.zeros((1, 1), np.int64)
    for table, length in zip(tables, lengths, strict=True):
        outer = combined[:, None, :, None]
        inner = table[None, :, None, :]
        pixels = np.where((outer < 0) | (inner < 0), PADDING, outer * length + inner)
        combined = pixels.reshape(len(combined) * len(table), -1)
    return combined


@functools.cache
def tabulate_windows(axes: tuple[Axis, ...]) -> np.ndarray:
    """Return the table [output pixel, tap] of input pixels."""
    return combine_axes([tabulate_axis(axis) for axis in axes], [axis.length for axis in axes])


def find_live_taps(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """Return the taps that meet a real pixel anywhere. On a 1×1 map that is a ninth of a 3×3 kernel."""
    is_live = (tabulate_windows(axes) >= 0).any(axis=0)
    return tuple(np.flatnonzero(is_live).tolist())


@functools.cache
def tabulate_runs(axes: tuple[Axis, ...], taps: tuple[int, ...], of_inputs: bool) -> np.ndarray:
    """Return the `RunTable` of kernels/convolution.h for these taps, over the output's pixels or the input's."""
    partners = tabulate_windows(axes)[:, taps]
    if of_inputs:
        partners = _invert_table(partners, math.prod(axis.length for axis in axes))
    successors = np.where(partners[:-1] < 0, PADDING, partners[:-1] + 1)
    continues_run = (partners[1:] == successors).all(axis=1)
    first_pixels = np.flatnonzero(np.concatenate([[True], ~continues_run]))
    run_lengths = np.diff(first_pixels, append=len(partners))
    return np.column_stack([first_pixels, run_lengths, partners[first_pixels]]).astype(np.int32, order="C")


@functools.cache
def tabulate_partners(axes: tuple[Axis, ...], taps: tuple[int, ...], of_inputs: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the `PartnerTable` of kernels/grouped.h for these taps, over the output's pixels or the input's."""
    partners = tabulate_windows(axes)[:, taps]
    if of_inputs:
        partners = _invert_table(partners, math.prod(axis.length for axis in axes))
    pixels, met_taps = np.nonzero(partners >= 0)
    starts = np.searchsorted(pixels, np.arange(len(partners) + 1))
    pairs = np.column_stack([met_taps, partners[pixels, met_taps]])
    return starts.astype(np.int32), pairs.astype(np.int32, order="C")


def _invert_table(table: np.ndarray, input_pixels: int) -> np.ndarray:
    """Return the table [input pixel, tap] of output pixels, from the table [output pixel, tap] of input pixels."""
    outputs, taps = np.nonzero(table >= 0)
    inverse = np.full((input_pixels, table.shape[1]), PADDING)
    inverse[table[outputs, taps], taps] = outputs
    return inverse


@functools.cache
def tabulate_tiles(axes: tuple[Axis, ...], side: int) -> np.ndarray:
    """Return the `TileTable` of kernels/winograd.h, for tiles with `side` outputs along each axis."""
    input_tables = []
    output_tables = []
    for axis in axes:
        tile_count = (axis.output_length + side - 1) // side
        # A tile is a window that moves by its side. The added padding lets the last one reach past the map.
        over_input = Axis(
            axis.length, side + axis.kernel_size - 1, side, axis.padding_before, axis.padding_after + side
        )
        over_output = Axis(axis.output_length, side, side, padding_after=side)
        input_tables.append(tabulate_axis(over_input)[:tile_count])
        output_tables.append(tabulate_axis(over_output)[:tile_count])
    inputs = combine_axes(input_tables, [axis.length for axis in axes])
    outputs = combine_axes(output_tables, [axis.output_length for axis in axes])
    return np.hstack([inputs, outputs]).astype(np.int32, order="C")


def index_patches(indices: np.ndarray, axes: tuple[Axis, ...]) -> np.ndarray:
    """Return the im2col matrix [channel and tap, output pixel] of the indices [channel, input pixel]."""
    pixels = tabulate_windows(axes).T
    patches = np.where(pixels < 0, PADDING, indices[:, pixels])
    return patches.reshape(-1, pixels.shape[1])
