"""The tables and the calls of the kernel `move_values`, which copies or adds values between pairs of positions.

A table pairs values of a "near" feature map with values of a "far" map or flat vector. From far to near it rearranges
or broadcasts. From near to far it takes the gradient of that, or sums.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from raysim.training.compiled.graph import BLOCK, FeatureMap
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import PassBuilder
from raysim.training.compiled.tensors import ZERO

Far = MapView | Tensor | int
"""A map, a flat vector, or the offset of a vector among the step's statistics."""


class Moves(NamedTuple):
    """The pairs of positions between two arrays."""

    table: np.ndarray
    """A row for each `Move` of kernels/moves.h."""
    transpositions: np.ndarray
    """A row for each `Transposition`. Those take the pairs that the table leaves out."""
    pairs: int
    repeats_far: bool
    """Whether some far value is in several pairs."""


@functools.cache
def tabulate_moves(near: FeatureMap, indices: bytes, far: FeatureMap | int) -> Moves:
    """Return the moves for an int32 array [channel, pixel] of indices into a map, or into a vector of this size."""
    table = np.frombuffer(indices, np.int32).reshape(near.shape)
    assert table.min() >= ZERO and table.max() < (far if isinstance(far, int) else far.size)
    padded = np.pad(table, ((0, -near.channels % BLOCK), (0, 0)), constant_values=ZERO)
    blocked = padded.reshape(-1, BLOCK, near.pixels).transpose(0, 2, 1)
    far_indices = table[table != ZERO]
    near_positions = np.indices(blocked.shape, np.int32)
    if isinstance(far, int):
        far_positions = (np.zeros_like(blocked), np.zeros_like(blocked), blocked)
    else:
        channels, pixels = np.divmod(blocked, far.pixels)
        far_positions = (channels // BLOCK, pixels, channels % BLOCK)
    pairs = np.stack([*near_positions, *far_positions], axis=-1).reshape(-1, BLOCK, 6)
    is_pending = blocked.reshape(-1, BLOCK) != ZERO
    squares = np.empty((0, BLOCK), int) if isinstance(far, int) else _find_squares(pairs, is_pending)
    is_pending[squares.ravel()] = False
    transpositions = np.stack([pairs[squares, 0, :3], pairs[squares[:, 0], :, 3:]], axis=1).copy()
    joined = min((_join_lanes(pairs[is_pending], far_step) for far_step in (1, 0)), key=len)
    return Moves(joined, transpositions, len(far_indices), bool((np.bincount(far_indices) > 1).any()))


def _find_squares(pairs: np.ndarray, is_paired: np.ndarray) -> np.ndarray:
    """Return the sets of near rows [square, far lane] that are together the transpose of as many far rows.

    `pairs` is [near row, lane, the near and the far position].
    """
    far_lanes = pairs[:, :, 5]
    candidates = np.flatnonzero((is_paired & (far_lanes == far_lanes[:, :1])).all(axis=1))
    rows_by_far_rows: dict[bytes, dict[int, int]] = {}
    for row in candidates.tolist():
        rows_by_far_rows.setdefault(pairs[row, :, 3:5].tobytes(), {})[int(far_lanes[row, 0])] = row
    squares = [[rows[lane] for lane in range(BLOCK)] for rows in rows_by_far_rows.values() if len(rows) == BLOCK]
    return np.array(squares, int).reshape(-1, BLOCK)


def _join_lanes(pairs: np.ndarray, far_step: int) -> np.ndarray:
    """Return one move for each run of pairs in which the near lane advances by 1, and the far one by this step."""
    begins_run = np.ones(len(pairs), bool)
    begins_run[1:] = (np.diff(pairs, axis=0) != (0, 0, 1, 0, 0, far_step)).any(axis=1)
    starts = np.flatnonzero(begins_run)
    lanes = np.diff(starts, append=len(pairs))
    return np.column_stack([pairs[starts], lanes, np.full_like(lanes, far_step)]).astype(np.int32)


def emit_gather(
    builder: PassBuilder,
    near: FeatureMap,
    target: MapView,
    sources: Sequence[tuple[Far, Moves]],
    accumulates: bool = False,
    scale: float = 1,
) -> None:
    """Emit the calls that fill a near map from far arrays, or add to it. No near value may be in two pairs."""
    if not accumulates:
        _emit_zeros(builder, near, target, is_filled=sum(moves.pairs for _, moves in sources) == near.size)
    for far, moves in sources:
        builder.call("move_values", *_list_arguments(target, far, moves), False, accumulates, float(scale), False)


def emit_scatter(
    builder: PassBuilder,
    source: MapView,
    far: FeatureMap,
    target: MapView,
    moves: Moves,
    accumulates: bool = False,
    scale: float = 1,
) -> None:
    """Emit the calls that write to each value of a far map the sum of its near values, or add that to it."""
    if not accumulates:
        _emit_zeros(builder, far, target, is_filled=moves.pairs == far.size and not moves.repeats_far)
    adds = accumulates or moves.repeats_far
    builder.call("move_values", *_list_arguments(source, target, moves), True, adds, float(scale), False)


def emit_parameter_scatter(builder: PassBuilder, source: MapView, gradient: Tensor, moves: Moves) -> None:
    """Emit the call that adds a near map's gradient to that of the parameter which the map was gathered from."""
    builder.call("move_values", *_list_arguments(source, gradient, moves), True, True, 1.0, True)


def _emit_zeros(builder: PassBuilder, feature_map: FeatureMap, view: MapView, is_filled: bool) -> None:
    """Clear a map. If all its values will be overwritten, only the lanes past its last channel need that."""
    first_channel = feature_map.channels // BLOCK * BLOCK if is_filled else 0
    if first_channel < feature_map.channels:
        builder.call("clear_map", view.narrow(first_channel, feature_map.channels - first_channel))


def _list_arguments(near: MapView, far: Far, moves: Moves) -> tuple[Any, ...]:
    """Return the fields of `MoveArguments` up to `examples`."""
    if isinstance(far, MapView):
        far_fields = (*_list_strides(far), 0)
    elif isinstance(far, Tensor):
        far_fields = (far, 0, 0, 0, 0)
    else:
        far_fields = (None, 0, 0, 0, far)
    tables = (moves.table, len(moves.table), moves.transpositions, len(moves.transpositions))
    return *_list_strides(near), *far_fields, *tables, near.examples


def _list_strides(view: MapView) -> tuple[Any, ...]:
    """Return the fields of a `Strided`."""
    return view.values, view.block_stride, view.examples * BLOCK, BLOCK
