"""The layers that bring a view into the layout in which another layer reads it. `GraphBuilder.gather` adds them."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from raysim.training.compiled.graph import Layer, PackedShape
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.moves import Far, emit_gather, emit_parameter_scatter, emit_scatter, tabulate_moves
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import Stored


@dataclass(frozen=True)
class Rearrangement(Layer):
    """Takes each value from anywhere in one of its inputs, or makes it zero."""

    indices: tuple[bytes, ...]
    """For each input, an int32 array [channel, pixel] of indices into it, with -1 where it gives no value."""


@emit_layer.register
def emit_rearrangement(layer: Rearrangement, builder: PassBuilder) -> EmitBackward:
    parts = [
        (source, tabulate_moves(layer.output, indices, source))
        for source, indices in zip(layer.inputs, layer.indices, strict=True)
    ]
    sources = [(builder.get_view(source), moves) for source, moves in parts]
    emit_gather(builder, layer.output, builder.get_view(layer.output), sources)

    def emit_backward(gradient: MapView) -> None:
        for source, moves in parts:
            if builder.needs_gradient(source):
                source_gradient, accumulates = builder.claim_gradient(source)
                emit_scatter(builder, gradient, source, source_gradient, moves, accumulates)

    return emit_backward


@dataclass(frozen=True)
class ChannelRange(Layer):
    """Some whole blocks of its input's channels, which are read where they lie."""

    first_channel: int


@emit_layer.register
def emit_channel_range(layer: ChannelRange, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs

    def narrow(view: MapView) -> MapView:
        return view.narrow(layer.first_channel, layer.output.channels)

    builder.alias(layer.output, narrow(builder.get_view(source)))
    is_split = _is_part_of_split(layer, builder)
    if is_split:
        whole = builder.gradient_places.setdefault(source, builder.allocate_like(source))
        builder.gradient_places[layer.output] = narrow(whole)

    def emit_backward(gradient: MapView) -> None:
        source_gradient, accumulates = builder.claim_gradient(source)
        part = narrow(source_gradient)
        if is_split:
            builder.copy(gradient, part)
            return
        if not accumulates:
            builder.call("clear_map", source_gradient)
        builder.call("add", part, part.values, gradient.values, False)

    return emit_backward


def _is_part_of_split(layer: ChannelRange, builder: PassBuilder) -> bool:
    """Return whether the range's input is read only in ranges, which have each of its channels once."""
    (source,) = layer.inputs
    channels: list[int] = []
    for reader in builder.graph.layers:
        if source not in reader.inputs:
            continue
        if not isinstance(reader, ChannelRange):
            return False
        channels += range(reader.first_channel, reader.first_channel + reader.output.channels)
    return sorted(channels) == list(range(source.channels))


@dataclass(frozen=True)
class Load(Layer):
    """Copies values of a parameter or of a buffer to a feature map, once for each example."""

    source: Stored
    indices: bytes
    """An int32 array [channel, pixel] of indices into the flattened tensor, with -1 for a zero."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (self.source.name,) if self.source.is_parameter else ()

    @property
    def buffer_names(self) -> tuple[str, ...]:
        return () if self.source.is_parameter else (self.source.name,)

    def describe_parameters(self, uses: Counter[str]) -> list[tuple[str, PackedShape]]:
        return [(name, PackedShape(self.source.size)) for name in self.parameter_names]


@emit_layer.register
def emit_load(layer: Load, builder: PassBuilder) -> EmitBackward:
    name = layer.source.name
    moves = tabulate_moves(layer.output, layer.indices, layer.source.size)
    values: Far = builder.get_parameter(name) if layer.source.is_parameter else builder.vectors.statistic_offsets[name]
    emit_gather(builder, layer.output, builder.get_view(layer.output), [(values, moves)])

    def emit_backward(gradient: MapView) -> None:
        parameter_gradient = builder.get_parameter_gradient(name)
        assert parameter_gradient is not None
        emit_parameter_scatter(builder, gradient, parameter_gradient, moves)

    return emit_backward


@dataclass(frozen=True)
class LoadConstant(Layer):
    """Copies constant values to a feature map, once for each example."""

    values: bytes
    """A float64 array [channel, pixel]."""


@emit_layer.register
def emit_load_constant(layer: LoadConstant, builder: PassBuilder) -> None:
    output = layer.output
    # With the channels last, those of a block are consecutive.
    indices = np.arange(output.size, dtype=np.int32).reshape(output.pixels, output.channels).T
    moves = tabulate_moves(output, indices.tobytes(), output.size)
    values = _put_channels_last(layer, builder.vectors.weights.dtype)
    emit_gather(builder, output, builder.get_view(output), [(values, moves)])


@functools.cache
def _put_channels_last(layer: LoadConstant, dtype: torch.dtype) -> torch.Tensor:
    values = np.frombuffer(layer.values).reshape(layer.output.shape)
    return torch.from_numpy(values.T.flatten()).to(dtype)
