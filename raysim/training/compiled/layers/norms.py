"""Batch norm and group norm."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from raysim.models.freezing import FROZEN_MARK
from raysim.training.compiled.graph import BLOCK, FeatureMap, Layer, pad_to_blocks, require
from raysim.training.compiled.lowering import GraphBuilder, TracedTensor, lowers_module
from raysim.training.compiled.memory import MapView, allocate_scratch
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer


@dataclass(frozen=True)
class Norm(Layer):
    """Normalizes its first input. A second input is a residual, which is added before the ReLU."""

    weight: str | None
    bias: str | None
    epsilon: float
    group_size: int = 0
    """The channels of a group, or 0 for batch norm."""
    module_name: str = ""
    """The name of a batch norm in the model, which begins the names of its buffers."""
    momentum: float | None = None
    """None unless it is a batch norm that may move its running statistics."""

    can_fuse_relu = True

    @property
    def is_batch_norm(self) -> bool:
        return self.group_size == 0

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


@lowers_module(nn.GroupNorm)
def lower_group_norm(builder: GraphBuilder, module: nn.GroupNorm, name: str, input: TracedTensor) -> TracedTensor:
    source = builder.read_map(input)
    require(module.num_channels == source.channels, f"gives {name} the wrong shape")
    return _add_norm(builder, module, source, input.shape, group_size=source.channels // module.num_groups)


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


def _add_norm(
    builder: GraphBuilder, module: nn.Module, source: FeatureMap, shape: tuple[int, ...], **settings: Any
) -> TracedTensor:
    weight = builder.find_parameter_name(module, "weight")
    bias = builder.find_parameter_name(module, "bias")
    return builder.add_layer(Norm, [source], shape, weight=weight, bias=bias, epsilon=module.eps, **settings)


@emit_layer.register
def emit_norm(layer: Norm, builder: PassBuilder) -> EmitBackward:
    source = builder.get_view(layer.inputs[0])
    output = builder.get_view(layer.output).values
    has_residual = len(layer.inputs) > 1
    # As in `guard_batch_norm`, one value has no variance.
    moves_statistics = (
        layer.momentum is not None and source.rows > 1 and builder.trained_names.issuperset(layer.statistic_names)
    )
    if moves_statistics:
        builder.measuring_norms.append(layer.module_name)
    if layer.is_batch_norm:
        statistic_offsets = [builder.vectors.statistic_offsets[name] for name in layer.statistic_names]
    else:
        statistic_offsets = [0, 0]

    cells = source.blocks * source.examples * BLOCK  # one for each channel of each example
    means = allocate_scratch(cells)
    inverse_stds = allocate_scratch(cells)
    measures = moves_statistics or not layer.is_batch_norm
    weight = _get_affine_vector(builder, layer, layer.weight, default=1)
    shared_arguments = (layer.output.channels, layer.group_size, measures, layer.has_relu, weight, means, inverse_stds)
    builder.call(
        "normalize",
        source,
        output,
        *shared_arguments,
        _get_affine_vector(builder, layer, layer.bias, default=0),
        builder.get_view(layer.inputs[1]).values if has_residual else None,
        *statistic_offsets,
        float(layer.epsilon),
        float(layer.momentum or 0),
    )

    def emit_backward(gradient: MapView) -> None:
        input_gradient, accumulates = builder.claim_optional_gradient(layer.inputs[0])
        sums = allocate_scratch(cells)
        products = allocate_scratch(cells)
        builder.call(
            "normalize_backward",
            source,
            output if layer.has_relu else None,  # otherwise its memory is free by now
            *shared_arguments,
            gradient.values,
            input_gradient,
            accumulates,
            builder.get_parameter_gradient(layer.weight),
            builder.get_parameter_gradient(layer.bias),
            sums,
            products,
        )
        if has_residual:
            builder.add_gradient(layer.inputs[1], gradient)

    return emit_backward


def _get_affine_vector(builder: PassBuilder, layer: Norm, name: str | None, default: float) -> Tensor:
    """Return a norm's weight or bias, or a vector of the default if it has none."""
    if name:
        return builder.get_parameter(name)
    return builder.vectors.weights.new_full([pad_to_blocks(layer.output.channels)], default)
