"""From a module to its graph. No arithmetic is done, so a trace takes milliseconds."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from raysim.core.environment import CPU, draw_from_global_generators, seed_globals
from raysim.core.parts import Slot
from raysim.training.compiled.attention_fusing import fuse_attention
from raysim.training.compiled.drawing import fold_rescalings, follow_memory_orders
from raysim.training.compiled.fusing import fuse_layers
from raysim.training.compiled.graph import FeatureMap, Graph, Layer, UnsupportedError, count_parameter_uses, require
from raysim.training.compiled.lowering import GraphBuilder
from raysim.training.compiled.proxies import Tracer
from raysim.training.compiled.pruning import prune_pixels
from raysim.training.compiled.tensors import ModelInput, TracedTensor
from raysim.training.flat_model import FlatModel
from raysim.training.layers import set_mode
from raysim.training.purity.batch_sizes import DEPENDS_ON_SIZE

# No other size in a model is likely to equal these primes. They are small, since a model may make real tensors for a
# whole batch while it is traced.
_BATCH_SIZES = (211, 199)
# In a batch of one, the batch's dimension could not be told from others.
_SMALLEST_BATCH = 2
# The relative difference that float32 may leave between an example's outputs in two batches.
_ROUNDING = 1e-4


def trace_graph(
    module: nn.Module,
    input_shape: tuple[int, ...],
    largest_batch: float = math.inf,
    is_built_in: bool = False,
    takes_ids: bool = False,
) -> Graph:
    """Return the module's graph. Raises `UnsupportedError` unless it has one for both modes and every batch size.

    The module must be pure, and take the same branches for all batches of up to `largest_batch` examples, as
    `purity/` shows. This disturbs the global generators.
    """
    slots = tuple(FlatModel(module).slots)
    batch_size = int(min(largest_batch, _BATCH_SIZES[0]))
    other_batch_size = min(batch_size - 1, _BATCH_SIZES[1])
    require(other_batch_size >= _SMALLEST_BATCH, DEPENDS_ON_SIZE)

    def trace(batch_size: int, is_training: bool) -> Graph:
        set_mode(module, is_training)
        builder = GraphBuilder(module, batch_size)
        graph = _trace_once(builder, input_shape, takes_ids, slots)
        if builder.squeezes_batch:
            _require_harmless_squeeze(module, input_shape, torch.int64 if takes_ids else builder.dtype)
        return graph

    seed_globals(0, CPU)
    training = trace(batch_size, is_training=True)
    evaluation = trace(batch_size, is_training=False)
    # The batch size may still be an operation's argument, or equal a number that is written in the code.
    if not is_built_in:
        require(trace(other_batch_size, is_training=True) == training, DEPENDS_ON_SIZE)
        require(trace(other_batch_size, is_training=False) == evaluation, DEPENDS_ON_SIZE)
    draws_after_tracing = draw_from_global_generators()
    seed_globals(0, CPU)
    require(draws_after_tracing == draw_from_global_generators(), "draws random numbers as it runs")
    require(
        _convert_to_evaluation(training) == _convert_to_evaluation(evaluation),
        "has other layers in evaluation than in training",
    )
    _require_parameters_used(training)
    layers = fuse_attention(follow_memory_orders(training, module))
    return replace(training, layers=fuse_layers(prune_pixels(layers)))


def _trace_once(builder: GraphBuilder, input_shape: tuple[int, ...], takes_ids: bool, slots: tuple[Slot, ...]) -> Graph:
    """Return the unfused graph for one mode and one batch size."""
    indices = builder.number_values((1, *input_shape), channel_dims=[])
    inputs = TracedTensor(ModelInput(), indices, torch.int64 if takes_ids else builder.dtype)
    output = Tracer(builder, slots).run(inputs)
    if not isinstance(output, TracedTensor):
        raise UnsupportedError("returns something other than one tensor")
    require(output.is_batch_first, "returns a tensor whose first dimension is not the batch")
    require(output.dtype == builder.dtype, f"returns {output.dtype}")
    layers = _keep_needed_layers(builder.layers, _read_output(builder, replace(output, ending=None)))
    return Graph(fold_rescalings(layers), input_shape, output.shape, output.ending, slots, takes_ids)


def _read_output(builder: GraphBuilder, output: TracedTensor) -> FeatureMap:
    """Return a feature map whose channels and pixels, one after the other, are in the order of the output's values."""
    content = output.content
    if isinstance(content, FeatureMap) and output.indices.size == content.size:
        in_order = builder.number_values(output.sizes, channel_dims=[])
        if (output.indices == in_order).all():
            return content
    # Whole blocks then stay together, if the last dimension is a map's channels, as for the logits of each token.
    return builder.read_as(output, range(output.rank))


def _keep_needed_layers(layers: Sequence[Layer], output: FeatureMap) -> tuple[Layer, ...]:
    """Return the layers that the output depends on. The others must have no effect of their own."""
    needed = {output}
    for layer in reversed(layers):
        if layer.output in needed:
            needed.update(layer.inputs)
        else:
            require(not (layer.draws_globally or layer.statistic_names), "computes something that it does not return")
    return tuple(layer for layer in layers if layer.output in needed)


@torch.no_grad()
def _require_harmless_squeeze(module: nn.Module, input_shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Refuse a model that gives one example other outputs alone than in a pair, having lost the batch's dimension.

    Most such models give the same values, or else fail, as they would on the plain path.
    """
    module = copy.deepcopy(module)
    set_mode(module, False)
    generator = torch.Generator().manual_seed(0)
    pair = (2 * torch.rand(2, *input_shape, generator=generator)).to(dtype)
    try:
        expected = module(pair.clone())[0].flatten()
        alone = module(pair[:1]).flatten()
    except Exception:  # from anywhere in the user's code
        return
    is_same = alone.shape == expected.shape and (alone - expected).norm() <= _ROUNDING * expected.norm()
    require(is_same, "calls squeeze in a way that changes the outputs for a batch of one")


def _convert_to_evaluation(graph: Graph) -> Graph:
    """Return the graph as evaluation runs it, with its maps numbered anew so that two graphs can be compared."""
    renumbered: dict[FeatureMap, FeatureMap] = {}
    remaining: list[Layer] = []
    for layer in graph.layers:
        evaluated = layer.for_evaluation()
        if evaluated is None:
            renumbered[layer.output] = renumbered[layer.inputs[0]]
            continue
        renumbered[layer.output] = layer.output._replace(number=len(remaining))
        inputs = tuple(renumbered[source] for source in layer.inputs)
        remaining.append(replace(evaluated, inputs=inputs, output=renumbered[layer.output]))
    return replace(graph, layers=tuple(remaining))


def _require_parameters_used(graph: Graph) -> None:
    uses = count_parameter_uses(graph.layers)
    for slot in graph.slots:
        if slot.vector == "parameters":
            require(slot.name in uses, f"does not use its parameter {slot.name}")
