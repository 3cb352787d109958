"""Dropout of single values, of whole channels, and of whole examples, which is stochastic depth."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from raysim.training.compiled.graph import FeatureMap, Layer, require
from raysim.training.compiled.lowering import GraphBuilder, lowers, lowers_module
from raysim.training.compiled.masks import BernoulliDraw, Draw, Mask, SeededDraw, emit_mask, fit_mask
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor


@dataclass(frozen=True)
class Dropout(Layer):
    """Multiplies its first input by a random mask in training. A second input is a residual, which is then added."""

    mask: Mask
    follows_memory: bool = False
    """Whether PyTorch draws the mask in the order in which the input lies in memory, as `F.dropout` does."""

    @property
    def draws_globally(self) -> bool:
        return self.mask.draws_globally

    def for_evaluation(self) -> None:
        return None


@lowers_module(nn.Dropout)
def lower_dropout_module(builder: GraphBuilder, module: nn.Dropout, name: str, input: TracedTensor) -> TracedTensor:
    dropouts = [layer for layer in builder.model.modules() if type(layer) is nn.Dropout]
    if not _has_layer(builder, module.p, module.training):
        return input
    draw = SeededDraw(module.p, (dropouts.index(module), builder.count_call(module)))
    return add_dropout(builder, input, draw, 1 / (1 - module.p) if module.p < 1 else 0)


@lowers("dropout")
def lower_dropout(
    builder: GraphBuilder, input: TracedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> TracedTensor:
    if not _has_layer(builder, p, training):
        return input
    output = add_dropout(builder, input, *describe_torch_dropout(p), follows_memory=True)
    return builder.overwrite(input, output) if inplace else output


def _lower_channel_dropout(
    rank: int, builder: GraphBuilder, input: TracedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> TracedTensor:
    require(input.rank == rank, f"calls dropout{rank - 2}d on a tensor of {input.rank} dimensions")
    if not _has_layer(builder, p, training):
        return input
    output = add_dropout(builder, input, *describe_torch_dropout(p), shared_dims=range(2, rank))
    return builder.overwrite(input, output) if inplace else output


lowers("dropout1d")(functools.partial(_lower_channel_dropout, 3))
lowers("dropout2d")(functools.partial(_lower_channel_dropout, 4))
lowers("dropout3d")(functools.partial(_lower_channel_dropout, 5))


@lowers("stochastic_depth")
def lower_stochastic_depth(
    builder: GraphBuilder, input: TracedTensor, p: float, mode: str, training: bool = True
) -> TracedTensor:
    if not _has_layer(builder, p, training):
        return input
    shared_dims = range(1 if mode == "row" else 0, input.rank)
    return add_dropout(builder, input, BernoulliDraw(1 - p), 1 / (1 - p) if p < 1 else 1, shared_dims)


def describe_torch_dropout(probability: float) -> tuple[Draw, float]:
    """Return the draw and the scale of PyTorch's own dropout."""
    require(0 < probability < 1, f"drops out with a probability of {probability}")
    return BernoulliDraw(1 - probability), 1 / (1 - probability)


def add_dropout(
    builder: GraphBuilder,
    input: TracedTensor,
    draw: Draw,
    scale: float,
    shared_dims: Iterable[int] = (),
    follows_memory: bool = False,
) -> TracedTensor:
    """Add a `Dropout` layer, and return its output."""
    require(input.batch_dim is not None, "drops out values of a tensor that has no batch")
    fit = functools.partial(fit_mask, draw=draw, scale=float(scale), shared_dims=frozenset(shared_dims))
    arranged = builder.arrange(input)
    mask = fit(arranged)
    if mask is None:
        content = builder.read_as(input, [-1])
        arranged = replace(input.clone(), content=content, indices=builder.number_values(input.sizes, [-1]))
        mask = fit(arranged)
    assert isinstance(arranged.content, FeatureMap) and mask is not None
    settings = {"mask": mask, "follows_memory": follows_memory}
    return builder.add_elementwise_layer(Dropout, [arranged.content], arranged, inplace=False, **settings)


def _has_layer(builder: GraphBuilder, probability: float, is_active: bool) -> bool:
    """Return whether a dropout becomes a layer. It does in evaluation too, so that both traces copy alike."""
    require(builder.is_training or not is_active or not probability, "drops out during evaluation")
    return bool(probability) and (is_active or not builder.is_training)


@emit_layer.register
def emit_dropout(layer: Dropout, builder: PassBuilder) -> EmitBackward | None:
    source = builder.get_view(layer.inputs[0])
    residual = builder.get_view(layer.inputs[1]).values if len(layer.inputs) > 1 else None
    if builder.mode.trained_names is None:
        if residual is None:
            builder.alias(layer.output, source)
        else:
            builder.call("add", builder.get_view(layer.output), source.values, residual, False)
        return None
    mask = emit_mask(builder, layer.mask)
    builder.call("apply_mask", builder.get_view(layer.output), source.values, residual, mask, layer.mask.scale)

    def emit_backward(gradient: MapView) -> None:
        if builder.needs_gradient(layer.inputs[0]):
            share = gradient if residual is None else builder.allocate_like(layer.output)
            builder.call("apply_mask", share, gradient.values, None, mask, layer.mask.scale)
            builder.add_gradient(layer.inputs[0], share)
        if residual is not None:
            builder.add_gradient(layer.inputs[1], gradient)

    return emit_backward
