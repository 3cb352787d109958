"""What a stand-in must know of the real module, and of the moment at which it is called."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raysim.models.introspection import list_layers_with_parameters
from raysim.models.stand_ins import derive_stand_in_class
from raysim.models.state.shared import SharedState
from raysim.training.compiled.graph import FeatureMap, Graph, Input, count_parameter_uses
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.layers import guard_batch_norm, set_mode
from raysim.training.torch_modes import default_modes

_PROBE_EXAMPLES = 2


class Head(NamedTuple):
    """The last layer with parameters to run, where the outputs depend on the other layers only through its input."""

    name: str
    parameter_names: tuple[str, ...]
    source: FeatureMap
    """The map that holds its input."""
    input_shape: tuple[int, ...]
    """The shape of that input for one example."""


@dataclass(frozen=True)
class ModuleProfile:
    """The facts about a model's module that its graph does not hold."""

    stand_in_class: type[nn.Module]
    parameter_shapes: dict[str, torch.Size]
    """The shapes of the parameters that train."""
    head: Head | None
    """None where only the real module can give `raysim.features`."""
    shared_state: SharedState
    """The globals and the like that the model reads. The graph has their values built in."""
    largest_batch: float
    """Beyond this size, the model's Python may take other branches than the graph's."""


def profile_module(
    copy_module: Callable[[], nn.Module], graph: Graph, input_type: torch.dtype, largest_batch: float
) -> ModuleProfile | None:
    """Run a copy of the module on made-up examples, and return its profile, or None if it can have no stand-in."""
    with default_modes():
        try:
            module = copy_module()
            stand_in_class = derive_stand_in_class(type(module))
        except Exception:  # The user's class may forbid copies or subclasses.
            return None
        guard_batch_norm(module)
        # Among ids, zeros would be nothing but padding.
        inputs = torch.ones(int(min(_PROBE_EXAMPLES, largest_batch)), *graph.input_shape, dtype=input_type)
        version = inputs._version
        # Which client comes first differs from worker to worker, so that one must not notice these draws.
        try:
            with torch.random.fork_rng(devices=[]):
                heads = {_find_head(module, graph, inputs, trains) for trains in (True, False)}
        except (IndexError, RuntimeError):  # The made-up examples need not suit the model.
            return None
    if inputs._version != version:  # The kernels would leave the caller's tensor as it is.
        return None
    shapes = {name: parameter.shape for name, parameter in module.named_parameters() if parameter.requires_grad}
    head = heads.pop() if len(heads) == 1 else None
    return ModuleProfile(stand_in_class, shapes, head, SharedState(module), largest_batch)


def _find_head(module: nn.Module, graph: Graph, inputs: Tensor, trains: bool) -> Head | None:
    """Run the module in one mode, and return its head if the graph holds that layer's input as PyTorch has it."""
    set_mode(module, trains)
    calls = []

    def record_call(layer: nn.Module, layer_inputs: tuple[Any, ...]) -> None:
        calls.append((layer, layer_inputs))

    with ExitStack() as hooks, torch.no_grad():
        for layer in list_layers_with_parameters(module):
            hooks.enter_context(layer.register_forward_pre_hook(record_call))
        module(inputs)
    if not calls:
        return None
    layer, layer_inputs = calls[-1]
    if not (type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d) and layer_inputs):
        return None
    name = next(name for name, other in module.named_modules() if other is layer)
    names = tuple(name for name, parameter in module.named_parameters() if _owns(layer, parameter))
    source = _find_source(graph, layer, names, layer_inputs[0].shape[1:])
    if source is None or len(layer_inputs[0]) != len(inputs) or not _is_only_route(module, layer, inputs):
        return None
    return Head(name, names, source, tuple(layer_inputs[0].shape[1:]))


def _owns(layer: nn.Module, parameter: Tensor) -> bool:
    return any(parameter is other for other in layer.parameters())


def _find_source(graph: Graph, head: nn.Module, names: tuple[str, ...], shape: torch.Size) -> FeatureMap | None:
    """Return the map that the head reads, if its channels and pixels are the axes of an input of this shape."""
    uses = count_parameter_uses(graph.layers)
    if any(uses[name] != 1 for name in names):
        return None
    layer = next(layer for layer in graph.layers if names[0] in layer.parameter_names)
    source = layer.inputs[0]
    producer = next(other for other in graph.layers if other.output == source)
    if type(layer) is not Convolution or isinstance(producer, Input) or source.size != math.prod(shape):
        return None
    has_same_layout = len(shape) == 1 if isinstance(head, nn.Linear) else source.channels == shape[0]
    return source if has_same_layout else None


def _is_only_route(module: nn.Module, head: nn.Module, inputs: Tensor) -> bool:
    """Return whether the outputs depend on the other parameters only through the head's input, which stays as it is."""
    seen = []

    def cut_route(layer: nn.Module, layer_inputs: tuple[Tensor, ...]) -> Tensor:
        seen.append((layer_inputs[0], layer_inputs[0]._version))
        return layer_inputs[0].detach().requires_grad_()

    with head.register_forward_pre_hook(cut_route):
        outputs = module(inputs)
    ((features, version),) = seen
    others = [parameter for parameter in module.parameters() if parameter.requires_grad and not _owns(head, parameter)]
    gradients = torch.autograd.grad(outputs.sum(), others, allow_unused=True) if others else ()
    return features._version == version and all(gradient is None for gradient in gradients)
