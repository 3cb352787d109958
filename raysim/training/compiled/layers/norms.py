"""Batch norm, group norm and instance norm."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from raysim.models.freezing import FROZEN_MARK
from raysim.training.compiled.graph import BLOCK, SQUARE, FeatureMap, Layer, pad_to_blocks, require
from raysim.training.compiled.layers.activations import Activation, Kind
from raysim.training.compiled.lowering import GraphBuilder, lowers, lowers_module
from raysim.training.compiled.memory import MapView, Pointer, allocate_scratch
from raysim.training.compiled.packing import skip_values
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedParameter, TracedTensor

# The kernels take these as hardtanhs, in which NaN is no bound.
_RELU = Activation(Kind.HARDTANH, 0.0, math.nan)
_IDENTITY = Activation(Kind.HARDTANH, math.nan, math.nan)
# The pixels of a run and of a tile in kernels/norms.h. With several examples, each pixel of a run is a stream from
# memory of its own, so runs are short. They set the order of sums, and so must not depend on the batch's size.
_BATCH_NORM_TILING = (32, 128)
_GROUP_NORM_TILING = (8, 8)


@dataclass(frozen=True)
class Norm(Layer):
    """Normalizes its first input. A second input is a residual, which is added before its ReLU or other activation."""

    weight: str | None
    bias: str | None
    epsilon: float
    group_size: int = 0
    """The channels of a group, or 0 for batch norm."""
    module_name: str = ""
    """The name of a batch norm in the model, which begins the names of its buffers."""
    momentum: float | None = None
    """None unless it is a batch norm that may move its running statistics."""
    activation: Activation | None = None

    can_fuse_relu = True

    @property
    def is_batch_norm(self) -> bool:
        return self.group_size == 0

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) > 1

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weight, self.bias) if name)

    @property
    def statistic_names(self) -> tuple[str, ...]:
        if not self.is_batch_norm:
            return ()
        return f"{self.module_name}.running_mean", f"{self.module_name}.running_var"

    def for_evaluation(self) -> Self:
        return replace(self, momentum=None)


@lowers("group_norm")
def lower_group_norm(
    builder: GraphBuilder,
    input: TracedTensor,
    num_groups: int,
    weight: TracedParameter | None = None,
    bias: TracedParameter | None = None,
    eps: float = 1e-5,
) -> TracedTensor:
    source = builder.read_map(input)
    require(source.channels % num_groups == 0, "gives a group norm the wrong shape")
    return builder.add_layer(
        Norm,
        [source],
        input.shape,
        weight=_check_affine_parameter(weight, source),
        bias=_check_affine_parameter(bias, source),
        epsilon=eps,
        group_size=source.channels // num_groups,
    )


def _check_affine_parameter(parameter: TracedParameter | None, source: FeatureMap) -> str | None:
    """Return the name of a norm's weight or bias, if there is one."""
    if parameter is None:
        return None
    require(isinstance(parameter, TracedParameter), "computes the weight or bias of a norm")
    require(parameter.shape == (source.channels,), f"gives {parameter.name} the wrong shape")
    return parameter.name


@lowers_module(nn.InstanceNorm1d, nn.InstanceNorm2d)
def lower_instance_norm(
    builder: GraphBuilder, module: nn.InstanceNorm1d | nn.InstanceNorm2d, name: str, input: TracedTensor
) -> TracedTensor:
    source = builder.read_map(input)
    rank = 2 if isinstance(module, nn.InstanceNorm1d) else 3
    require(len(input.shape) == rank and module.num_features == source.channels, f"gives {name} the wrong shape")
    require(not module.track_running_stats, "has an instance norm with running statistics")
    return _add_norm(builder, module, source, input.shape, group_size=1)


@lowers_module(nn.BatchNorm1d, nn.BatchNorm2d)
def lower_batch_norm(
    builder: GraphBuilder, module: nn.BatchNorm1d | nn.BatchNorm2d, name: str, input: TracedTensor
) -> TracedTensor:
    source = builder.read_map(input)
    require(module.num_features == source.channels, f"gives {name} the wrong shape")
    require(module.track_running_stats and module.momentum is not None, "has a batch norm without a moving average")
    require(builder.is_training or not module.training, "has a batch norm that trains during evaluation")
    may_move_statistics = module.training and not hasattr(module, FROZEN_MARK)
    momentum = module.momentum if may_move_statistics else None
    return _add_norm(builder, module, source, input.shape, module_name=name, momentum=momentum)


@lowers_module("timm.layers.norm_act.BatchNormAct2d")
def lower_batch_norm_with_activation(builder: GraphBuilder, module: Any, name: str, input: TracedTensor) -> Any:
    normalized = lower_batch_norm(builder, module, name, input)
    return builder.trace_call(module.act, builder.trace_call(module.drop, normalized))


def _add_norm(
    builder: GraphBuilder, module: nn.Module, source: FeatureMap, shape: tuple[int, ...], **settings: Any
) -> TracedTensor:
    weight = builder.find_parameter_name(module, "weight")
    bias = builder.find_parameter_name(module, "bias")
    return builder.add_layer(Norm, [source], shape, weight=weight, bias=bias, epsilon=module.eps, **settings)


def allocate_statistics(layer: Norm, examples: int) -> Pointer:
    """Return the memory in which a norm's forward calls leave its means and deviations for the backward ones."""
    return allocate_scratch(2 * layer.output.blocks * pad_to_blocks(1 if layer.is_batch_norm else examples) * BLOCK)


class NormCalls:
    """Emits the calls of a norm for a range of its channels. Only a batch norm's range may be less than all."""

    def __init__(
        self, layer: Norm, builder: PassBuilder, source: MapView, channels: range, statistics: Pointer
    ) -> None:
        """`source` and the methods' maps hold just those channels. `statistics` are from `allocate_statistics`."""
        self._layer = layer
        self._builder = builder
        self._first_channel = channels.start
        # As in `guard_batch_norm`, one value has no variance.
        self._moves_statistics = (
            layer.momentum is not None and source.rows > 1 and builder.trained_names.issuperset(layer.statistic_names)
        )
        if layer.is_batch_norm:
            source = source._replace(pixels=source.rows, examples=1)
        group_size = layer.group_size or 1
        band_blocks = min(math.lcm(group_size, BLOCK) // BLOCK, source.blocks)
        run_pixels, tile_pixels = _BATCH_NORM_TILING if layer.is_batch_norm else _GROUP_NORM_TILING
        self._cells = source.blocks * pad_to_blocks(source.examples) * BLOCK
        self._scratch_size = max(tile_pixels * source.examples * BLOCK, 2 * band_blocks * SQUARE)
        self._residual = builder.get_view(layer.inputs[1]).values if layer.has_residual else None
        first_cell = 2 * channels.start * pad_to_blocks(source.examples)
        self._shared_arguments = (
            source,
            len(channels),
            group_size,
            band_blocks,
            run_pixels,
            tile_pixels,
            self._moves_statistics or not layer.is_batch_norm,
            *(layer.activation or (_RELU if layer.has_relu else _IDENTITY)),
            self._get_affine_vector(layer.weight, default=1),
            self._get_affine_vector(layer.bias, default=0),
            statistics._replace(offset=first_cell),
            statistics._replace(offset=first_cell + self._cells),
        )

    def emit_forward(self, output: MapView) -> None:
        layer = self._layer
        if self._moves_statistics and self._first_channel == 0:
            self._builder.measuring_norms.append(layer.module_name)
        offsets = [
            self._builder.vectors.statistic_offsets[name] + self._first_channel for name in layer.statistic_names
        ]
        settings = (float(layer.epsilon), float(layer.momentum or 0))
        self._call("normalize", self._residual, output.values, *(offsets or (-1, -1)), *settings)

    def emit_again(self, output: MapView) -> None:
        """Emit the call that writes the output once more, from the statistics that the forward call has left."""
        self._call("normalize_again", self._residual, output.values)

    def emit_backward(self, gradient: MapView, input_gradient: Pointer | None, accumulates: bool = False) -> None:
        layer = self._layer
        self._call(
            "normalize_backward",
            self._residual if layer.has_relu or layer.activation else None,  # otherwise its memory may be free by now
            gradient.values,
            input_gradient,
            accumulates,
            skip_values(self._builder.get_parameter_gradient(layer.weight), self._first_channel),
            skip_values(self._builder.get_parameter_gradient(layer.bias), self._first_channel),
            allocate_scratch(self._cells),
            allocate_scratch(self._cells),
        )

    def _call(self, kernel: str, *arguments: Any) -> None:
        self._builder.call(kernel, *self._shared_arguments, allocate_scratch(self._scratch_size), *arguments)

    def _get_affine_vector(self, name: str | None, default: float) -> Tensor:
        """Return the norm's weight or bias, or a vector of the default if it has none."""
        if name:
            return self._builder.get_parameter(name)[self._first_channel :]
        return self._builder.vectors.weights.new_full([pad_to_blocks(self._layer.output.channels)], default)


@emit_layer.register
def emit_norm(layer: Norm, builder: PassBuilder) -> EmitBackward:
    source = layer.inputs[0]
    view = builder.get_view(source)
    calls = NormCalls(layer, builder, view, range(source.channels), allocate_statistics(layer, view.examples))
    calls.emit_forward(builder.get_view(layer.output))

    def emit_backward(gradient: MapView) -> None:
        if not layer.has_residual and builder.readers[source] == 1 and builder.needs_gradient(source):
            calls.emit_backward(gradient, gradient.values)
            builder.add_gradient(source, gradient)
            return
        calls.emit_backward(gradient, *builder.claim_optional_gradient(source))
        if layer.has_residual:
            builder.add_gradient(layer.inputs[1], gradient)

    return emit_backward
