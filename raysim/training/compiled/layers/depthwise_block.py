"""A depthwise convolution between two batch norms, which is the middle of a MobileNet's or an EfficientNet's block.

All three treat each channel alone, and have the network's largest maps. So they take a band of channels at a time,
which stays in the cache from one to the next. The first norm's output is not kept, but computed again backwards.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raysim.training.compiled.graph import BLOCK, FeatureMap, Layer, PackedShape, count_readers
from raysim.training.compiled.layers.grouped import DepthwiseCalls, DepthwiseConvolution
from raysim.training.compiled.layers.norms import Norm, NormCalls, allocate_statistics
from raysim.training.compiled.memory import MapView, Pointer
from raysim.training.compiled.packing import skip_values
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer

# In rows of one block: the size of a band, and that of a map which the cache holds whole.
_BAND_ROWS = 2048
_CACHED_ROWS = 8192


@dataclass(frozen=True)
class DepthwiseBlock(Layer):
    """Three layers, of which each is the only reader of the one before it."""

    before: Norm
    convolution: DepthwiseConvolution
    after: Norm

    @property
    def parts(self) -> tuple[Layer, ...]:
        return self.before, self.convolution, self.after

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.parameter_names)

    def describe_parameters(self, uses: Counter[str]) -> list[tuple[str, PackedShape]]:
        return [description for part in self.parts for description in part.describe_parameters(uses)]

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return self.before.statistic_names + self.after.statistic_names

    @property
    def multiplications(self) -> int:
        return self.convolution.multiplications


def fuse_depthwise_blocks(layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers with a `DepthwiseBlock` in the place of any three in a row that make one."""
    readers = count_readers(layers)
    fused: list[Layer] = []
    for layer in layers:
        fused.append(layer)
        match fused[-3:]:
            case [Norm() as before, DepthwiseConvolution(has_relu=False) as convolution, Norm() as after]:
                are_plain = all(norm.is_batch_norm and not norm.has_residual for norm in (before, after))
                is_chain = convolution.inputs == (before.output,) and after.inputs == (convolution.output,)
                if are_plain and is_chain and readers[before.output] == readers[convolution.output] == 1:
                    fused[-3:] = [DepthwiseBlock(before.inputs, after.output, before, convolution, after)]
    return fused


class _Kept(NamedTuple):
    """What the forward calls of all bands leave for the backward ones. Few buffers are quicker to place than many."""

    statistics_before: Pointer
    convolved: MapView
    statistics_after: Pointer


class _Band:
    """Emits a block's calls for a range of its channels."""

    def __init__(self, block: DepthwiseBlock, builder: PassBuilder, channels: range, kept: _Kept) -> None:
        self._block = block
        self._builder = builder
        self._channels = channels
        self._normalized = self._allocate(block.before.output)
        is_kept = builder.needs_gradient(block.output)
        self._convolved = self._narrow(kept.convolved) if is_kept else self._allocate(block.convolution.output)
        source = self._narrow(builder.get_view(block.inputs[0]))
        self._before = NormCalls(block.before, builder, source, channels, kept.statistics_before)
        self._convolution = DepthwiseCalls(block.convolution, builder, channels.start)
        self._after = NormCalls(block.after, builder, self._convolved, channels, kept.statistics_after)

    def emit_forward(self) -> None:
        self._before.emit_forward(self._normalized)
        self._convolution.emit_forward(self._normalized, self._convolved)
        self._after.emit_forward(self._narrow(self._builder.get_view(self._block.output)))

    def emit_backward(self, whole_gradient: MapView, input_gradient: MapView | None, accumulates: bool) -> None:
        """The two maps have all the channels."""
        block = self._block
        gradient = self._narrow(whole_gradient)
        self._after.emit_backward(gradient, gradient.values)
        bias_gradient = skip_values(self._builder.get_parameter_gradient(block.convolution.bias), self._channels.start)
        if bias_gradient is not None:
            self._builder.call("relu_bias_backward", gradient, None, bias_gradient)
        normalized = self._normalized
        if len(self._channels) < block.output.channels:
            normalized = self._allocate(block.before.output)
            self._before.emit_again(normalized)
        # The kernel reads each value of its input just before it writes that value's gradient.
        self._convolution.emit_backward(normalized, gradient, normalized.values)
        target = self._narrow(input_gradient).values if input_gradient else None
        self._before.emit_backward(normalized, target, accumulates)

    def _allocate(self, feature_map: FeatureMap) -> MapView:
        return self._builder.allocate_like(feature_map._replace(channels=len(self._channels)))

    def _narrow(self, view: MapView) -> MapView:
        return view.narrow(self._channels.start, len(self._channels))


@emit_layer.register
def emit_depthwise_block(layer: DepthwiseBlock, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs
    view = builder.get_view(source)
    band_blocks = source.blocks if source.blocks * view.rows <= _CACHED_ROWS else max(1, _BAND_ROWS // view.rows)
    width = band_blocks * BLOCK
    channels = range(source.channels)
    kept = _Kept(
        allocate_statistics(layer.before, view.examples),
        builder.allocate_like(layer.convolution.output),
        allocate_statistics(layer.after, view.examples),
    )
    bands = [_Band(layer, builder, channels[first : first + width], kept) for first in channels[::width]]
    for band in bands:
        band.emit_forward()

    def emit_backward(gradient: MapView) -> None:
        input_gradient, accumulates = (
            builder.claim_gradient(source) if builder.needs_gradient(source) else (None, False)
        )
        for band in bands:
            band.emit_backward(gradient, input_gradient, accumulates)

    return emit_backward
