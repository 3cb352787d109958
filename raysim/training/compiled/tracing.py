"""From a module to its graph, through `torch.fx`. No arithmetic is done, so a trace takes milliseconds."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from raysim.core.environment import CPU, next_draws, seed_globals
from raysim.core.errors import brief
from raysim.training.compiled.fusing import fused, without_dropout
from raysim.training.compiled.graph import Graph, UnsupportedError
from raysim.training.compiled.lowering import Lowering, Memory, Parameter, Value, require
from raysim.training.flat_model import FlatModel
from raysim.training.layers import set_mode
from raysim.training.purity.batch_sizes import DEPENDS_ON_SIZE

_LEAVES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.Dropout, nn.GroupNorm, nn.LayerNorm)
_LARGE_BATCH = 1_000_003


def traced(
    module: nn.Module, input_shape: tuple[int, ...], largest_batch: float = math.inf, is_built_in: bool = False
) -> Graph:
    """Return the module's graph. Raises `UnsupportedError` unless it has one for both modes and every batch size.

    The module must be pure, and take the same branches for all batches of up to `largest_batch` examples, as
    `purity/` shows. This disturbs the global generators.
    """
    slots = tuple(FlatModel(module).slots)
    large_batch = int(min(largest_batch, _LARGE_BATCH))
    seed_globals(0, CPU)
    graph = _trace_mode(module, True, input_shape, large_batch)
    evaluated = _trace_mode(module, False, input_shape, large_batch)
    # A size may still be an operation's argument, or equal one that is written in the code.
    if not is_built_in:
        require(_trace_mode(module, True, input_shape, 1) == graph, DEPENDS_ON_SIZE)
        require(_trace_mode(module, False, input_shape, 1) == evaluated, DEPENDS_ON_SIZE)
    draws = next_draws()
    seed_globals(0, CPU)
    require(draws == next_draws(), "draws random numbers as it runs")
    require(without_dropout(graph) == without_dropout(evaluated), "has other layers in evaluation than in training")
    read = {source for layer in graph.layers for source in layer.inputs}
    require(all(layer.output in read for layer in graph.layers[:-1]), "computes something that it does not return")
    used = {name for layer in graph.layers for name in layer.tensors}
    unused = [slot.name for slot in slots if slot.vector == "parameters" and slot.name not in used]
    require(not unused, f"does not use its parameter {next(iter(unused), '')}")
    return replace(graph, layers=fused(graph.layers), slots=slots)


def _trace_mode(module: nn.Module, trains: bool, input_shape: tuple[int, ...], batch: int) -> Graph:
    set_mode(module, trains)
    tracer = _Tracer(module, batch)
    given = _Proxy.of(Value(Memory(np.arange(math.prod(input_shape))), input_shape), tracer)
    try:
        tracer.trace(_Call(module, given))
    except UnsupportedError:
        raise
    except Exception as error:  # from anywhere in the user's code
        raise UnsupportedError(f"cannot be traced ({type(error).__name__}: {brief(str(error))})") from None
    result, layers = tracer.result, tracer.lowering.layers
    if not (isinstance(result, Value) and layers and result.memory.content is layers[-1].output):
        raise UnsupportedError("returns more than its last layer's tensor")
    return Graph(tuple(layers), input_shape, result.shape, result.ending, ())


class _Call(nn.Module):
    """Calls the model with one argument, so that its others keep their defaults."""

    def __init__(self, model: nn.Module, given: "_Proxy") -> None:
        super().__init__()
        self.model, self.given = model, given

    def forward(self) -> None:
        self.given.tracer.result = getattr(self.model(self.given), "held", None)


class _Proxy(fx.Proxy):
    """Knows its shape, so that code which asks for it takes the branch that it would on a tensor."""

    tracer: "_Tracer"
    held: Value | Parameter

    @classmethod
    def of(cls, held: Value | Parameter, tracer: "_Tracer") -> "_Proxy":
        proxy = cls(tracer.nodes.placeholder("value"), tracer)
        proxy.held = held
        return proxy

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.tracer.batch] * isinstance(self.held, Value) + list(self.held.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __iadd__(self, other: Any) -> Any:
        return self.add_(other)


class _Tracer(fx.Tracer):
    """Lowers each call as it is made."""

    proxy_buffer_attributes = True

    def __init__(self, module: nn.Module, batch: int) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.batch, self.lowering, self.nodes = batch, Lowering(module, batch), fx.Graph()
        self.result: Any = None
        self._module, self._shapes = module, {name: tuple(p.shape) for name, p in module.named_parameters()}

    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return type(layer) in _LEAVES

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any) -> fx.Proxy:
        given, named = fx.node.map_aggregate((args, kwargs), _held)
        if kind == "get_attr":
            require((name := target.removeprefix("model.")) in self._shapes, f"uses its buffer {name}")
            return _Proxy.of(Parameter(name, self._shapes[name]), self)
        require(torch.is_grad_enabled(), "has a part without gradients, or with gradients of its own")
        require(not torch.is_autocast_enabled("cpu"), "uses autocast")
        if kind == "call_module":
            name = target.removeprefix("model").removeprefix(".")
            return _Proxy.of(self.lowering._module(self._module.get_submodule(name), name, *given, **named), self)
        return _Proxy.of(self._rule(target)(*given, **named), self)

    def _rule(self, target: Any) -> Callable[..., Value]:
        name = target if isinstance(target, str) else target.__name__
        is_known = isinstance(target, str) or any(
            getattr(home, name, None) is target for home in (torch, nn.functional, operator)
        )
        require(is_known and callable(vars(Lowering).get(name)) and not name.startswith("_"), f"calls {name}")
        rule: Callable[..., Value] = getattr(self.lowering, name)
        return rule


def _held(argument: Any) -> Any:
    require(
        isinstance(argument, _Proxy) or not isinstance(argument, fx.Proxy | torch.Tensor), "computes with a constant"
    )
    return argument.held if isinstance(argument, _Proxy) else argument
