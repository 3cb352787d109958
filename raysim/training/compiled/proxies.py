"""Running a model's Python on proxies of `torch.fx`, and lowering each of its operations as it is called."""

import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from raysim.core.environment import CPU
from raysim.core.errors import shorten_message
from raysim.core.parts import Slot
from raysim.core.trees import tree_leaves
from raysim.training.compiled import layers
from raysim.training.compiled.drawing import DrawWatch
from raysim.training.compiled.graph import UnsupportedError, require
from raysim.training.compiled.lowering import FUNCTION_LOWERINGS, MODULE_LOWERINGS, GraphBuilder
from raysim.training.compiled.tensors import Constant, Memory, Stored, TracedTensor, recognize_batch
from raysim.training.purity.reachable import identify_storage

# Each module of `layers/` registers its lowerings as it is imported.
for _module in pkgutil.iter_modules(layers.__path__):
    importlib.import_module(f"{layers.__name__}.{_module.name}")

_LIBRARIES = (torch, nn.functional, torch._C._nn, torch.special, operator)
_TRANSFORMS = "torchvision.transforms.functional"
# PyTorch also takes NumPy's names for these arguments.
_ARGUMENT_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_BYPASSES_NAME = "computes with a parameter or a buffer that it does not take by its name"


class Tracer(fx.Tracer):
    """Lowers the operations of one call of a model."""

    def __init__(self, builder: GraphBuilder, slots: Sequence[Slot]) -> None:
        # torchvision's transforms would take a proxy for a PIL image, so those with a lowering are replaced.
        transforms = sys.modules.get(_TRANSFORMS)
        replaced = [
            getattr(transforms, name) for name in dir(transforms) if f"{_TRANSFORMS}.{name}" in FUNCTION_LOWERINGS
        ]
        super().__init__(autowrap_modules=(), autowrap_functions=tuple(replaced))  # type: ignore[arg-type]
        self._autowrap_search = [transforms] if transforms else []
        self.builder = builder
        builder.trace_call = self._trace_call
        self.placeholders = fx.Graph()
        """Holds the node that `torch.fx` wants behind each proxy. Nothing reads them."""
        model = builder.model
        sent_names = {slot.name for slot in slots}
        buffers = model.named_buffers(remove_duplicate=False)
        self._sent_buffers = {id(buffer): (name, buffer) for name, buffer in buffers if name in sent_names}
        """The buffers that are part of the model's weights. The others never change, and so are constants."""
        self._parameter_ids = {id(parameter) for parameter in model.parameters()}
        self._module_names = {module: name for name, module in model.named_modules()}
        weights = [*model.parameters(), *(buffer for _, buffer in self._sent_buffers.values())]
        self._weight_storages = {identify_storage(weight) for weight in weights}
        self._running_modules: list[nn.Module] = []

    def run(self, inputs: TracedTensor) -> Any:
        """Return the model's output for these inputs. Raises `UnsupportedError`, which says where the trace ended."""
        call = _ModelCall(self.builder.model, self.wrap(inputs))
        try:
            with _WeightGuard(self._weight_storages), DrawWatch(self.builder, self.wrap) as draws:
                self.trace(call)
            draws.require_nothing_pending()
            return self._unwrap(call.outputs[0])
        except UnsupportedError as error:
            reason = str(error)
        except Exception as error:  # from anywhere in the user's code
            reason = f"cannot be traced ({type(error).__name__}: {shorten_message(str(error))})"
        raise UnsupportedError(reason + self._describe_place())

    def wrap(self, value: Any) -> Any:
        """Return a lowering's result as the model is to see it, with a proxy for each traced value."""
        if isinstance(value, TracedTensor) or hasattr(value, "lower_operation"):
            proxy = _Proxy(self.placeholders.placeholder("value"), self)
            proxy.traced_value = value
            return proxy
        return fx.node.map_aggregate(value, self.wrap) if isinstance(value, tuple | list) else value

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        is_weight = id(attr_val) in self._parameter_ids or id(attr_val) in self._sent_buffers
        return self.wrap(self._trace_tensor(attr_val)) if is_weight else attr_val

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._running_modules.append(m)
        module_class = type(m)
        full_name = f"{module_class.__module__}.{module_class.__qualname__}"
        lowering = MODULE_LOWERINGS.get(module_class) or MODULE_LOWERINGS.get(full_name)
        if lowering is None:
            output = forward(*args, **kwargs)
        else:
            require(m in self._module_names, f"calls a {module_class.__name__} that is not one of its layers")
            arguments, keywords = self._begin_operation(args, kwargs)
            output = self.wrap(lowering(self.builder, m, self._module_names[m], *arguments, **keywords))
        self._running_modules.pop()  # After an error it stays, for the message.
        return output

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *unused: Any, **options: Any) -> Any:
        name = _get_operation_name(target)
        if _is_wrapped_helper(target):
            return target(*args, **kwargs)  # `fx.wrap` has hidden its operations, which can be traced after all.
        arguments, keywords = self._begin_operation(args, kwargs)
        # A lowering may have put off its work, and returned an object that lowers what is done with it next.
        for argument in (*arguments, *keywords.values()):
            if hasattr(argument, "lower_operation"):
                return self.wrap(argument.lower_operation(self.builder, name, *arguments, **keywords))
        require(name in FUNCTION_LOWERINGS, f"calls {name}")
        return self.wrap(FUNCTION_LOWERINGS[name](self.builder, *arguments, **keywords))

    def _trace_call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        keywords = {name: self.wrap(value) for name, value in options.items()}
        return self._unwrap(function(*self.wrap(arguments), **keywords))

    def _begin_operation(self, args: Any, kwargs: Any) -> Any:
        """Check the state in which an operation is called, and return its arguments as a lowering takes them."""
        require(torch.is_grad_enabled(), "has a part without gradients, or with gradients of its own")
        require(not torch.is_autocast_enabled("cpu"), "uses autocast")
        arguments, keywords = fx.node.map_aggregate((args, kwargs), self._unwrap)
        return arguments, {_ARGUMENT_NAMES.get(name, name): value for name, value in keywords.items()}

    def _unwrap(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._trace_tensor(argument)
        if not isinstance(argument, _Proxy):
            require(not isinstance(argument, fx.Proxy), "uses an unknown attribute of a tensor")
            return argument
        value = argument.traced_value
        if isinstance(value, TracedTensor):
            require(value.version == value.memory.version, "changes a tensor in place, and then uses a view of it")
        return value

    def _trace_tensor(self, tensor: Tensor) -> TracedTensor:
        """Return the stand-in for a real tensor: a parameter, a buffer or a constant."""
        if id(tensor) in self._parameter_ids:
            assert isinstance(tensor, nn.Parameter)
            return self.builder.trace_parameter(tensor)
        if id(tensor) in self._sent_buffers:
            return self._trace_buffer(*self._sent_buffers[id(tensor)])
        require(not (tensor.requires_grad or tensor.is_complex()), "computes with a complex or unregistered tensor")
        require(identify_storage(tensor) not in self._weight_storages, _BYPASSES_NAME)
        values, batch_dim = recognize_batch(tensor.numpy(force=True), self.builder.batch_size)
        indices = self.builder.number_values(values.shape, channel_dims=[])
        return TracedTensor(Constant(values.flatten()), indices, tensor.dtype, batch_dim, memory=Memory(False))

    def _trace_buffer(self, name: str, buffer: Tensor) -> TracedTensor:
        owner = self.builder.model.get_submodule(name.rpartition(".")[0])
        is_readable = buffer.dtype in (self.builder.dtype, torch.bool, torch.int64)
        require(is_readable and not isinstance(owner, nn.modules.batchnorm._NormBase), f"uses its buffer {name}")
        indices = self.builder.number_values(buffer.shape, channel_dims=[])
        content = Stored(name, buffer.numel(), is_parameter=False)
        return TracedTensor(content, indices, buffer.dtype, batch_dim=None, memory=Memory(is_writable=False))

    def _describe_place(self) -> str:
        """Return the words that name the module which is running, unless that is the model itself."""
        for module in reversed(self._running_modules):
            if self._module_names.get(module):
                return f", in {self._module_names[module]} ({type(module).__name__})"
        return ""


class _ModelCall(nn.Module):
    """Calls the model with one argument, so that its others keep their defaults."""

    def __init__(self, model: nn.Module, inputs: "_Proxy") -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.outputs: list[Any] = []

    def forward(self) -> None:
        self.outputs.append(self.model(self.inputs))


class _WeightGuard(TorchFunctionMode):
    """Refuses what is computed from the real weights, as after `self.parameters()`. It would pass for a constant."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(value, Tensor | np.ndarray) for value in tree_leaves(result)):
            for value in tree_leaves((args, kwargs)):
                is_weight = isinstance(value, Tensor) and identify_storage(value) in self._storages
                require(not is_weight, _BYPASSES_NAME)
        return result


class _Proxy(fx.Proxy):
    """A proxy that knows its shape and type, so that code which asks for them takes the branch that it really would."""

    tracer: Tracer
    traced_value: TracedTensor

    device = CPU
    is_cpu = True
    is_cuda = False
    is_nested = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.traced_value.get_full_shape(self.tracer.builder.batch_size))

    @property
    def dtype(self) -> torch.dtype:
        return self.traced_value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Any:
        return self.t()

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def new_zeros(self, *arguments: Any, **options: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype).new_zeros(*arguments, **options)

    def new_full(self, *arguments: Any, **options: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype).new_full(*arguments, **options)

    def new_tensor(self, *arguments: Any, **options: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype).new_tensor(*arguments, **options)

    def new_ones(self, *arguments: Any, **options: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype).new_ones(*arguments, **options)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedError("assigns to a part of a tensor")

    def __iadd__(self, other: Any) -> Any:
        return self.add_(other)

    def __isub__(self, other: Any) -> Any:
        return self.sub_(other)

    def __imul__(self, other: Any) -> Any:
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Any:
        return self.div_(other)

    def __iand__(self, other: Any) -> Any:
        return self.logical_and_(other)

    def __ior__(self, other: Any) -> Any:
        return self.logical_or_(other)

    def __ipow__(self, other: Any) -> Any:
        return self.pow_(other)


def _get_operation_name(target: Any) -> str:
    """Return the name of a method or of one of PyTorch's operations, and the full name of any other function."""
    if isinstance(target, str):
        return target
    name: str = target.__name__
    is_standard = any(getattr(library, name, None) is target for library in _LIBRARIES)
    if is_standard or str(target.__module__).startswith("torchvision.ops."):
        return name
    return f"{target.__module__}.{name}"


def _is_wrapped_helper(target: Any) -> bool:
    """Return whether this is a Python function of one of torchvision's models."""
    return isinstance(target, FunctionType) and target.__module__.startswith("torchvision.models.")
