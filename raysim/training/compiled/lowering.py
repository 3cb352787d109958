"""Lowering: the means by which the functions in `layers/` turn PyTorch's operations into a graph's layers."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import nn

from raysim.models.freezing import get_input_dtype
from raysim.training.compiled.copies import ChannelRange, Load, LoadConstant, Rearrangement
from raysim.training.compiled.graph import BLOCK, FeatureMap, Input, Layer, require
from raysim.training.compiled.tensors import (
    ZERO,
    Constant,
    Content,
    Memory,
    ModelInput,
    Shape,
    Stored,
    TracedParameter,
    TracedTensor,
    find_channel_dims,
)

Lowering = Callable[..., Any]
_LoweringT = TypeVar("_LoweringT", bound=Lowering)

FUNCTION_LOWERINGS: dict[str, Lowering] = {}
MODULE_LOWERINGS: dict[type[nn.Module] | str, Lowering] = {}


def lowers(*names: str) -> Callable[[_LoweringT], _LoweringT]:
    """Register a lowering for PyTorch's functions and tensor methods of these names.

    It takes the `GraphBuilder`, and then PyTorch's own arguments under PyTorch's own names.
    """

    def register(lowering: _LoweringT) -> _LoweringT:
        FUNCTION_LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lowers_module(*classes: type[nn.Module] | str) -> Callable[[_LoweringT], _LoweringT]:
    """Register a lowering for modules of exactly these classes, whose `forward` is then not traced.

    It takes the `GraphBuilder`, the module, its name in the model, and then the arguments of its call. A class of a
    library that may be missing is given by its full name.
    """

    def register(lowering: _LoweringT) -> _LoweringT:
        MODULE_LOWERINGS.update(dict.fromkeys(classes, lowering))
        return lowering

    return register


class GraphBuilder:
    """Collects the layers of one trace of a model."""

    trace_call: Callable[..., Any]
    """Traces a call of a module or a function on traced tensors, and returns its result. The tracer sets this."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        self.model = model
        self.batch_size = batch_size
        self.is_training = model.training
        self.dtype = get_input_dtype(model)
        self.layers: list[Layer] = []
        """The layers so far. A feature map's `number` is the position of its layer here."""
        self.squeezes_batch = False
        """Whether the model would drop the batch's dimension if it had one example. The graph keeps it."""
        self._parameter_names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._module_calls = Counter[nn.Module]()
        self._gathered: dict[tuple[Content, Shape, bytes], FeatureMap] = {}
        self._count_to = functools.cache(functools.partial(np.arange, dtype=np.int32))

    def read_map(self, tensor: TracedTensor, allow_reshaped: bool = False) -> FeatureMap:
        """Return a tensor whose batch comes first as a feature map, with its second dimension as the channels.

        With `allow_reshaped`, any tensor will do, and its values come in any order. That suits an elementwise layer.
        """
        if not allow_reshaped:
            return self.read_as(tensor, [1] if tensor.shape else [])
        content = self.arrange(tensor).content
        assert isinstance(content, FeatureMap)
        return content

    def read_as(
        self, tensor: TracedTensor, channel_dims: Sequence[int], pixel_dims: Sequence[int] | None = None
    ) -> FeatureMap:
        """Return a tensor as a feature map with these dimensions as its channels, and by default the rest as pixels."""
        require(not tensor.ending, f"goes on after a {tensor.ending}")
        order = _order_dims(tensor.rank, channel_dims, pixel_dims)
        channels = math.prod(tensor.sizes[dim] for dim in channel_dims)
        return self.gather(tensor.content, tensor.indices.transpose(order).reshape(channels, -1))

    def arrange(self, tensor: TracedTensor) -> TracedTensor:
        """Return the tensor as a view that has each value of a feature map exactly once."""
        if self._covers_map(tensor):
            return tensor.view(tensor.indices)
        channel_dims = find_channel_dims(tensor)
        content = self.read_as(tensor, channel_dims)
        indices = self.number_values(tensor.sizes, channel_dims)
        return TracedTensor(content, indices, tensor.dtype, tensor.batch_dim, tensor.batch_step)

    def gather(self, content: Content, table: np.ndarray) -> FeatureMap:
        """Return a feature map with the content's values at the indices [channel, pixel], copied only if need be."""
        if isinstance(content, FeatureMap) and table.shape == content.shape and self._is_consecutive(table, 0):
            return content
        key = (content, table.shape, table.astype(np.int32).tobytes())
        if key not in self._gathered:
            self._gathered[key] = self._add_copy(content, table, key[2])
        return self._gathered[key]

    def add_layer(
        self, layer_class: type[Layer], inputs: Sequence[FeatureMap], shape: Shape, **settings: Any
    ) -> TracedTensor:
        """Add a layer whose output has this shape for an example, and return that. `settings` are its own fields."""
        output = self._append(layer_class, inputs, (shape[0], math.prod(shape[1:])), **settings)
        return TracedTensor(output, self._count_to(output.size).reshape(1, *shape), self.dtype)

    def add_layer_as(
        self,
        layer_class: type[Layer],
        inputs: Sequence[FeatureMap],
        like: TracedTensor,
        sizes: Sequence[int],
        channel_dims: Sequence[int],
        pixel_dims: Sequence[int] | None = None,
        **settings: Any,
    ) -> TracedTensor:
        """Add a layer and return its output, which has these sizes, and its batch where `like` has it.

        This is the inverse of `read_as`.
        """
        channels = math.prod(sizes[dim] for dim in channel_dims)
        output = self._append(layer_class, inputs, (channels, math.prod(sizes) // channels), **settings)
        indices = self.number_values(sizes, channel_dims, pixel_dims)
        return TracedTensor(output, indices, self.dtype, like.batch_dim, like.batch_step)

    def add_elementwise_layer(
        self, layer_class: type[Layer], inputs: Sequence[FeatureMap], like: TracedTensor, inplace: bool, **settings: Any
    ) -> TracedTensor:
        """Add a layer whose output is shaped like its first input, and return it.

        That input is what `read_map` returns for `like` with `allow_reshaped`.
        """
        arranged = self.arrange(like)
        if inputs[0] != arranged.content:  # It was read with its second dimension as the channels.
            assert inputs[0] == self.read_map(like)
            arranged = like.view(self.number_values(like.sizes, [1] if like.shape else []))
        output = self._append(layer_class, inputs, inputs[0].shape, **settings)
        result = TracedTensor(output, arranged.indices, self.dtype, like.batch_dim, like.batch_step)
        return self.overwrite(like, result) if inplace else result

    def overwrite(self, tensor: TracedTensor, result: TracedTensor) -> TracedTensor:
        """Give a tensor the result of an operation in place, and return it. Its other views can no longer be used."""
        require(tensor.memory.is_writable, "writes a layer's output into a parameter, a buffer or a constant")
        has_same_batch = (tensor.batch_dim, tensor.batch_step) == (result.batch_dim, result.batch_step)
        require(has_same_batch and tensor.sizes == result.sizes, "changes a tensor's shape in place")
        tensor.content = result.content
        tensor.indices = result.indices
        tensor.memory.version += 1
        tensor.version = tensor.memory.version
        return tensor

    def number_values(
        self, sizes: Sequence[int], channel_dims: Sequence[int], pixel_dims: Sequence[int] | None = None
    ) -> np.ndarray:
        """Return the indices of a tensor of these sizes that fills a feature map, as `read_as` would lay it out."""
        order = _order_dims(len(sizes), channel_dims, pixel_dims)
        return self._count_to(math.prod(sizes)).reshape([sizes[dim] for dim in order]).transpose(np.argsort(order))

    def trace_parameter(self, parameter: nn.Parameter) -> TracedParameter:
        """Return the stand-in for one of the model's parameters."""
        content = Stored(self._parameter_names[id(parameter)], parameter.numel(), is_parameter=True)
        indices = self._count_to(content.size).reshape(parameter.shape)
        return TracedParameter(content, indices, parameter.dtype, batch_dim=None, memory=Memory(is_writable=False))

    def get_parameter(self, module: nn.Module, attribute: str) -> TracedParameter | None:
        """Return the stand-in for a parameter of a module, or None if that parameter is None."""
        # During a trace, `getattr` would give a proxy.
        parameter = module._parameters.get(attribute)
        return None if parameter is None else self.trace_parameter(parameter)

    def find_parameter_name(self, module: nn.Module, attribute: str) -> str | None:
        """Return the model's name for a parameter of a module, or None if that parameter is None."""
        return self._parameter_names.get(id(module._parameters[attribute]))

    def depends_on_parameters(self, tensor: TracedTensor) -> bool:
        """Return whether a gradient could flow from the tensor to a parameter."""
        if isinstance(tensor.content, Stored):
            return tensor.content.is_parameter
        dependent: set[Content] = set()
        for layer in self.layers:
            if layer.parameter_names or dependent.intersection(layer.inputs):
                dependent.add(layer.output)
        return tensor.content in dependent

    def count_call(self, module: nn.Module) -> int:
        """Note a call of a module, and return its number, from 1."""
        self._module_calls[module] += 1
        return self._module_calls[module]

    def _append(
        self, layer_class: type[Layer], inputs: Sequence[FeatureMap], shape: Shape, **settings: Any
    ) -> FeatureMap:
        output = FeatureMap(len(self.layers), *shape)
        self.layers.append(layer_class(tuple(inputs), output, **settings))
        return output

    def _add_copy(self, content: Content, table: np.ndarray, indices: bytes) -> FeatureMap:
        if isinstance(content, ModelInput):
            return self._append(Input, [], table.shape, indices=indices)
        if isinstance(content, Constant):
            values = content.take(table).astype(np.float64).tobytes()
            return self._append(LoadConstant, [], table.shape, values=values)
        if isinstance(content, Stored):
            return self._append(Load, [], table.shape, source=content, indices=indices)
        channels, pixels = table.shape
        first_channel = int(table[0, 0]) // content.pixels
        # The lanes past a range's last channel must be zero.
        ends_well = channels % BLOCK == 0 or first_channel + channels == content.channels
        is_whole_blocks = pixels == content.pixels and first_channel % BLOCK == 0 and ends_well
        if is_whole_blocks and self._is_consecutive(table, first_channel * pixels):
            return self._append(ChannelRange, [content], table.shape, first_channel=first_channel)
        return self._append(Rearrangement, [content], table.shape, indices=(indices,))

    def _is_consecutive(self, indices: np.ndarray, start: int) -> bool:
        return np.array_equal(indices.ravel(), self._count_to(start + indices.size)[start:])

    def _covers_map(self, tensor: TracedTensor) -> bool:
        if not isinstance(tensor.content, FeatureMap) or tensor.indices.size != tensor.content.size:
            return False
        indices = tensor.indices.ravel("K")
        return self._is_consecutive(indices, 0) or (indices.min() > ZERO and np.bincount(indices).max() == 1)


def _order_dims(rank: int, channel_dims: Sequence[int], pixel_dims: Sequence[int] | None) -> list[int]:
    """Return all dimensions in the order of a feature map: the channels', the pixels', and then any others."""
    named_dims = [dim % rank for dim in (*channel_dims, *(pixel_dims or ()))]
    return named_dims + [dim for dim in range(rank) if dim not in named_dims]


def repeat_for_axes(setting: Any, axis_count: int) -> tuple[Any, ...]:
    """Return a setting such as a stride with a value for each axis. PyTorch also takes one value for them all."""
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    return values * axis_count if len(values) == 1 else values
