"""Packing: copying the parameters from PyTorch's flat vector into the layout that the kernels read, and back.

The packed vector has three stretches. The live one holds all that the loss can reach. The idle one holds the taps of
convolutions that meet only padding, which get no gradient but may still decay. The last holds the frozen parameters.
"""

import ctypes
from collections.abc import Mapping
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from raysim.training.compiled.graph import (
    BLOCK,
    SQUARE,
    Graph,
    PackedShape,
    count_parameter_uses,
    pad_to_blocks,
    require,
)
from raysim.training.compiled.program import Call, Program, SingleCall, StepState


class _Transfer(IntEnum):
    """Mirrors `Transfer` in kernels/packing.h."""

    PACK = 0
    UNPACK = 1
    UNPACK_ADDING = 2


def find_packed_shapes(graph: Graph) -> dict[str, PackedShape]:
    """Return the packed shape of each parameter. Raises `UnsupportedError` if its layers disagree about it."""
    uses = count_parameter_uses(graph.layers)
    shapes: dict[str, PackedShape] = {}
    for layer in graph.layers:
        for name, shape in layer.describe_parameters(uses):
            require(shapes.setdefault(name, shape) == shape, f"uses {name} twice, in ways that need two layouts of it")
    return shapes


class Packing:
    """Knows where each of a graph's parameters lies in a packed vector, and moves values there and back.

    A packed vector may end after its live stretch. `pack` and `unpack` then leave the idle taps out.
    """

    def __init__(self, graph: Graph, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._tap_arrays: dict[tuple[int, ...], np.ndarray] = {}
        self.shapes = find_packed_shapes(graph)

        flat_offsets: dict[str, int] = {}
        self.flat_size = 0
        for slot in graph.slots:
            if slot.vector == "parameters":
                assert self.shapes[slot.name].flat_size == slot.size
                flat_offsets[slot.name] = self.flat_size
                self.flat_size += slot.size

        live_shapes = {name: self.shapes[name] for name in flat_offsets}
        idle_shapes = _find_idle_taps(live_shapes)
        frozen_shapes = {name: shape for name, shape in self.shapes.items() if name not in flat_offsets}
        self.size = 0
        self.live = self._append_stretch(live_shapes)
        self.live_size = self.size
        self.idle = self._append_stretch(idle_shapes)
        self.trained_size = self.size
        self._frozen = self._append_stretch(frozen_shapes)
        self.slices = self.live | self._frozen
        """Where the kernels find each parameter."""

        entries = [self._make_entry(flat_offsets[name], self.live[name], shape) for name, shape in live_shapes.items()]
        entries += [self._make_entry(flat_offsets[name], self.idle[name], shape) for name, shape in idle_shapes.items()]
        self._entries = np.array(entries, np.int64)
        self._entries_address = self._entries.ctypes.data
        self._repack = SingleCall(library, "repack")

    def pack(self, flat: Tensor, packed: Tensor) -> Tensor:
        """Copy the flat parameters into `packed`, and return that."""
        if flat.dtype != self._dtype or flat.shape != (self.flat_size,) or not flat.is_contiguous():
            flat = flat.detach().to(self._dtype).broadcast_to(self.flat_size).contiguous()
        self._transfer_trained(flat, packed, _Transfer.PACK)
        return packed

    def plan_pack(self, flat: Tensor, packed: Tensor) -> Program:
        """Return a program that does what `pack` does, with the idle taps, for two vectors that are used many times."""
        assert flat.shape == (self.flat_size,) and len(packed) >= self.trained_size
        assert flat.dtype == packed.dtype == self._dtype
        call = Call("repack", (self._entries, len(self._entries), flat, packed, _Transfer.PACK))
        return Program(self._library, [call])

    def unpack(self, packed: Tensor, flat: Tensor, adding: bool = False) -> Tensor:
        """Copy the packed parameters into `flat`, or add them to it, and return it."""
        self._transfer_trained(flat, packed, _Transfer.UNPACK_ADDING if adding else _Transfer.UNPACK)
        return flat

    def pack_frozen(self, tensors: Mapping[str, Tensor], packed: Tensor) -> None:
        """Copy the frozen parameters into their stretch of a whole packed vector."""
        for name, packed_slice in self._frozen.items():
            values = tensors[name].to(self._dtype).contiguous()
            shape = self.shapes[name]
            assert values.numel() == shape.flat_size and len(packed) == self.size
            entries = np.array([self._make_entry(0, packed_slice, shape)], np.int64)
            self._run_repack(entries, values, packed, _Transfer.PACK)

    def _transfer_trained(self, flat: Tensor, packed: Tensor, transfer: _Transfer) -> None:
        packed_size = packed.shape[0]
        assert flat.shape == (self.flat_size,) and packed_size >= self.live_size
        assert flat.dtype == packed.dtype == self._dtype and flat.is_contiguous() and packed.is_contiguous()
        count = len(self._entries) if packed_size >= self.trained_size else len(self.live)
        self._repack.run_with(self._entries_address, count, flat.data_ptr(), packed.data_ptr(), transfer)

    def _run_repack(self, entries: np.ndarray, flat: Tensor, packed: Tensor, transfer: _Transfer) -> None:
        assert flat.dtype == packed.dtype == self._dtype
        call = Call("repack", (entries, len(entries), flat, packed, transfer))
        Program(self._library, [call]).run(StepState())

    def _append_stretch(self, shapes: Mapping[str, PackedShape]) -> dict[str, slice]:
        """Lengthen the packed vector by these parameters, and return where each lies."""
        slices = {}
        for name, shape in shapes.items():
            slices[name] = slice(self.size, self.size + shape.packed_size)
            self.size += shape.packed_size
        return slices

    def _make_entry(self, flat_offset: int, packed_slice: slice, shape: PackedShape) -> list[int]:
        """Return the fields of a `PackingEntry` of kernels/packing.h."""
        # The entry holds only the address of this array, so it is kept.
        taps = self._tap_arrays.setdefault(shape.taps, np.array(shape.taps, np.int64))
        values_per_tap = BLOCK * (shape.inputs if shape.is_grouped else pad_to_blocks(shape.inputs))
        if shape.is_flattened:
            tap_stride = SQUARE
            input_stride = len(taps) * SQUARE
        else:
            tap_stride = values_per_tap
            input_stride = SQUARE
        output_stride = len(taps) * values_per_tap
        return [
            flat_offset,
            packed_slice.start,
            shape.outputs,
            shape.inputs,
            shape.all_taps,
            len(taps),
            taps.ctypes.data,
            tap_stride,
            input_stride,
            output_stride,
        ]


def skip_values(packed: Tensor | None, count: int) -> Tensor | None:
    """Return a packed parameter or gradient without its first values, or None if there is none."""
    return None if packed is None else packed[count:]


def _find_idle_taps(shapes: Mapping[str, PackedShape]) -> dict[str, PackedShape]:
    """Return the shape of the taps that are left out, for each weight that has any."""
    idle_shapes = {}
    for name, shape in shapes.items():
        if 0 < len(shape.taps) < shape.all_taps:
            idle_taps = tuple(tap for tap in range(shape.all_taps) if tap not in shape.taps)
            idle_shapes[name] = shape._replace(taps=idle_taps)
    return idle_shapes
