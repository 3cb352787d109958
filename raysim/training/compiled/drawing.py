"""Following a model's own draws from PyTorch's generator while it is traced, as in hand-written stochastic depth.

Random numbers that become zeros and ones, and then multiply a tensor, are a dropout. Any other use of them is refused.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from raysim.models.freezing import get_input_dtype
from raysim.training.compiled.graph import Graph, Layer, UnsupportedError, count_readers, require
from raysim.training.compiled.layers.arithmetic import Affine
from raysim.training.compiled.layers.dropout import Dropout, add_dropout
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.masks import BernoulliDraw, SeededDraw, UniformDraw
from raysim.training.compiled.tensors import Shape, TracedTensor

DRAWS = "draws random numbers other than the masks of dropout or stochastic depth"
_COMPARISONS = ("lt", "le", "gt", "ge")
_RESHAPES = ("view", "reshape", "unsqueeze", "getitem")
_CONVERSIONS = ("to", "type", "type_as", "float", "double", "detach")
_SCALINGS: dict[str, Callable[..., Tensor]] = {"mul": torch.mul, "div": torch.div, "truediv": torch.div}


class DrawWatch(TorchFunctionMode):
    """Gives the model a stand-in for the random numbers that it asks for."""

    def __init__(self, builder: GraphBuilder, wrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self._builder = builder
        self._wrap = wrap
        self._pending_since: int | None = None
        """The number of layers at the last draw, until that has become a mask."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name not in ("rand", "rand_like", "uniform_", "bernoulli", "bernoulli_"):
            return function(*args, **(kwargs or {}))
        self.require_nothing_pending()
        self._pending_since = len(self._builder.layers)
        return self._wrap(self._make_noise(name, args, dict(kwargs or {})))

    def require_nothing_pending(self) -> None:
        require(self._pending_since is None, DRAWS)

    def note_use(self) -> None:
        """Note that the last draw becomes a mask now. It is drawn at that layer, so no other may have come between."""
        require(self._pending_since is not None, "uses one random mask twice")
        require(not any(layer.draws_globally for layer in self._builder.layers[self._pending_since :]), DRAWS)
        self._pending_since = None

    def _make_noise(self, name: str, arguments: Any, options: dict[str, Any]) -> "_Noise":
        require("generator" not in options, DRAWS)
        if name == "rand":
            like = torch.empty(*arguments, **options)
        else:
            like = torch.empty(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype)
        # The parity check turns the model to float64, and the model's own draws with it.
        follows_model = like.dtype == self._builder.dtype and (name != "rand" or "dtype" in options)
        uniform = UniformDraw(None if follows_model else like.dtype)
        if not name.startswith("bernoulli"):
            require(name != "uniform_" or (arguments[1:] in ((), (0, 1)) and not options), DRAWS)
            return _Noise(self, like.shape, like.new_ones(()), uniform, is_mask=False)
        rate = options.get("p", arguments[1] if len(arguments) > 1 else None)
        if isinstance(rate, int | float):
            return _Noise(self, like.shape, like.new_ones(()), BernoulliDraw(rate), is_mask=True)
        rates = arguments[0]
        require(name == "bernoulli" and not isinstance(rates, fx.Proxy) and rates.min() == rates.max(), DRAWS)
        draw = uniform._replace(comparison="lt", bound=rates.max().item())
        return _Noise(self, like.shape, like.new_ones(()), draw, is_mask=True)


@lowers("new_empty")
def lower_new_empty(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **options: Any) -> Tensor:
    return torch.empty(0, dtype=input.dtype).new_empty(*arguments, **options)


@dataclass
class _Noise:
    """Stands for random numbers, which are uniform until they become a mask."""

    watch: DrawWatch
    shape: Shape
    kept: Tensor
    """The value of a mask where it is not zero."""
    draw: BernoulliDraw | UniformDraw
    is_mask: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.kept.dtype

    def get_full_shape(self, batch_size: int) -> Shape:
        return self.shape

    def lower_operation(self, builder: GraphBuilder, name: str, *arguments: Any, **options: Any) -> Any:
        """Return the result of an operation that has this among its arguments."""
        operation = name.removesuffix("_")
        others = [argument for argument in arguments if argument is not self]
        if operation == "mul" and others and isinstance(others[0], TracedTensor):
            output = self._add_dropout(builder, others[0])
            return output if name == operation else builder.overwrite(others[0], output)
        require(arguments[0] is self or operation in ("add", "mul"), DRAWS)
        result = self._transform(operation, others, options)
        if name == operation:
            return result
        vars(self).update(vars(result))
        return self

    def _transform(self, operation: str, others: list[Any], options: dict[str, Any]) -> "_Noise":
        if operation in _RESHAPES:
            shaped = getattr(torch.empty(self.shape), operation.replace("getitem", "__getitem__"))(*others, **options)
            require(shaped.numel() == math.prod(self.shape), DRAWS)
            return replace(self, shape=shaped.shape)
        if operation in _CONVERSIONS:
            samples = [
                torch.empty(0, dtype=other.dtype) if isinstance(other, TracedTensor) else other for other in others
            ]
            kept = getattr(self.kept, operation)(*samples, **options)
            require(self.is_mask or kept.dtype == self.dtype, DRAWS)
            return replace(self, kept=kept)
        require(not options and all(isinstance(other, int | float) for other in others), DRAWS)
        if self.is_mask and operation in _SCALINGS:
            return replace(self, kept=_SCALINGS[operation](self.kept, *others))
        if self.is_mask or not isinstance(self.draw, UniformDraw):
            raise UnsupportedError(DRAWS)
        if operation == "add" and not self.draw.offset:
            return replace(self, draw=self.draw._replace(offset=others[0]))
        if operation == "floor" and 0 <= self.draw.offset <= 1:
            return replace(self, is_mask=True)
        require(operation in _COMPARISONS, DRAWS)
        draw = self.draw._replace(comparison=operation, bound=others[0])
        return replace(self, kept=self.kept.bool(), draw=draw, is_mask=True)

    def _add_dropout(self, builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
        full_shape = input.get_full_shape(builder.batch_size)
        require(self.is_mask and torch.broadcast_shapes(self.shape, full_shape) == full_shape, DRAWS)
        require(builder.is_training, "drops out during evaluation")
        self.watch.note_use()
        shape = (1,) * (input.rank - len(self.shape)) + tuple(self.shape)
        shared_dims = [dim for dim, size in enumerate(shape) if size == 1]
        return add_dropout(builder, input, self.draw, self.kept.item(), shared_dims)


def fold_rescalings(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Return the layers with each division by a mask's survival rate joined to that mask, as evaluation has neither."""
    folded = list(layers)
    readers = count_readers(layers)
    producers = {layer.output: layer for layer in layers}
    for second in layers:
        first = producers[second.inputs[0]] if second.inputs and readers[second.inputs[0]] == 1 else None
        dropout, scaling = (first, second) if isinstance(first, Dropout) else (second, first)
        if not (isinstance(dropout, Dropout) and isinstance(scaling, Affine) and first in folded):
            continue
        mask = dropout.mask
        if isinstance(mask.draw, SeededDraw) or mask.scale != 1 or scaling.shift:
            continue
        if math.isclose(scaling.scale * mask.draw.survival_rate, 1, rel_tol=1e-6):
            joined = replace(
                dropout, inputs=first.inputs, output=second.output, mask=replace(mask, scale=scaling.scale)
            )
            folded[folded.index(dropout)] = joined
            folded.remove(scaling)
    return tuple(folded)


def follow_memory_orders(graph: Graph, model: nn.Module) -> tuple[Layer, ...]:
    """Return the layers with the order in which each `F.dropout` draws, which is that of its input in memory.

    That order depends on how each of PyTorch's operations lays out its result, so a copy of the model is run to see it.
    """
    layers = graph.layers
    dropouts = [layer for layer in layers if isinstance(layer, Dropout) and layer.follows_memory]
    if not dropouts:
        return layers
    model = copy.deepcopy(model)
    model.train()
    for module in model.modules():
        if type(module) is nn.Dropout:  # whose masks have seeds of their own
            module.eval()
    with _OrderWatch() as watch:
        model(torch.zeros(2, *graph.input_shape, dtype=torch.int64 if graph.takes_ids else get_input_dtype(model)))
    require(len(watch.orders) == len(dropouts), DRAWS)
    ordered = {
        dropout.output: replace(dropout, mask=replace(dropout.mask, memory_order=order))
        for dropout, order in zip(dropouts, watch.orders, strict=True)
    }
    return tuple(ordered.get(layer.output, layer) for layer in layers)


class _OrderWatch(TorchFunctionMode):
    """Notes the dimensions of each input of `F.dropout`, from the slowest in memory to the fastest."""

    def __init__(self) -> None:
        super().__init__()
        self.orders: list[Shape] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            strides = torch.empty_like(args[0]).stride()
            self.orders.append(tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim])))
        return function(*args, **(kwargs or {}))
