"""Watching what a model does with tensors. It may make new ones and ask for shapes, but not read or keep values."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from raysim.core.trees import tree_leaves
from raysim.training.purity.batch_sizes import DEPENDS_ON_SIZE, SizeRange, SymbolicSize, make_shape
from raysim.training.purity.errors import ImpureError
from raysim.training.purity.reachable import ReachableValues, identify_storage

_SIZE_QUERIES = ("shape", "size", "numel", "nelement", "__len__")
_METADATA_QUERIES = ("dim", "ndim", "ndimension", "dtype", "device", "is_floating_point", "is_complex", "type")
_WITHOUT_RESULT = ("__setitem__", "_set_grad_enabled")
# The frames between a model's call of an operation and `__torch_function__` belong to these Python modules.
_DISPATCHING_MODULES = ("torch.overrides", "torch._tensor", __name__)


class TensorWatch(TorchFunctionMode):
    """Sees each of PyTorch's operations in one call of a model."""

    def __init__(
        self,
        reachable: ReachableValues,
        batch_size: int,
        size_range: SizeRange,
        smaller_batch: "TensorWatch | None" = None,
    ) -> None:
        """`smaller_batch` has watched a batch with one example less. Sizes that differ from it become symbolic."""
        super().__init__()
        self.operations: list[str] = []
        """The names of the operations that gave tensors, in order."""
        self.answers: list[Any] = []
        """All that the user's code has learnt about tensors' sizes and types, in order."""
        self.may_know_size = False
        """Whether the user's code has learnt anything that may follow the size of the batch."""
        self._reachable = reachable
        self._batch_size = batch_size
        self._size_range = size_range
        self._smaller_batch = smaller_batch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_operation_name(function)
        args, kwargs = _substitute_sizes((args, kwargs or {}))
        is_from_user = self._reachable.is_followed(_find_caller().f_code)
        if is_from_user:
            self._check_writes(name, args, kwargs)
        result = function(*args, **kwargs)
        values = list(tree_leaves(result))
        if values and all(isinstance(value, Tensor) for value in values):
            self.operations.append(name)
            if is_from_user and not isinstance(result, Tensor):  # it may count the pieces of a split
                self.may_know_size = True
        elif is_from_user and name in (*_SIZE_QUERIES, *_METADATA_QUERIES):
            return self._answer_query(name, result)
        elif is_from_user and name not in _WITHOUT_RESULT:
            raise ImpureError(f"uses a tensor's {name}")
        return result

    @contextmanager
    def replacing_len(self) -> Iterator[None]:
        """Give the user's code a `len` of its own for this block, since Python's returns only an `int`."""

        def length(sized: Any) -> Any:
            return sized.__len__() if isinstance(sized, Tensor) else len(sized)

        vars(length)["stands_for"] = len
        namespaces = [namespace for namespace in self._reachable.namespaces.values() if "len" not in namespace]
        for namespace in namespaces:
            namespace["len"] = length
        try:
            yield
        finally:
            for namespace in namespaces:
                del namespace["len"]

    def _check_writes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse an operation that writes to a tensor which outlives the model's call."""
        is_in_place = name.endswith("_") and not name.endswith("__")
        if name == "requires_grad_" and args[1:] == (False,) and not args[0].requires_grad:
            return
        is_assignment = name.startswith(("__i", "__set")) and name not in ("__invert__", "__iter__")
        written = [kwargs.get("out")]
        if is_in_place or is_assignment or kwargs.get("inplace"):
            written.append(args[:1])
        for tensor in tree_leaves(written):
            if not isinstance(tensor, Tensor):
                continue
            label = self._reachable.storage_labels.get(identify_storage(tensor))
            if label is not None:
                raise ImpureError(f"changes {label} as it runs")

    def _answer_query(self, name: str, result: Any) -> Any:
        """Return what the user's code gets for a size or a type, with the sizes that follow the batch symbolic."""
        position = len(self.answers)
        self.answers.append(result)
        self.may_know_size = True
        if self._smaller_batch is None:
            return result
        if position >= len(self._smaller_batch.answers):
            raise ImpureError(DEPENDS_ON_SIZE)
        smaller_result = self._smaller_batch.answers[position]
        if smaller_result == result:
            return result
        if name not in _SIZE_QUERIES:
            raise ImpureError(DEPENDS_ON_SIZE)
        if isinstance(result, int):
            return self._make_symbolic(smaller_result, result)
        return make_shape(tuple(self._make_symbolic(*pair) for pair in zip(smaller_result, result, strict=True)))

    def _make_symbolic(self, smaller_size: int, size: int) -> SymbolicSize | int:
        """Return a size as a linear function of the batch size, from its values for two batches."""
        slope = size - smaller_size
        if slope == 0:
            return size
        return SymbolicSize(slope, size - slope * self._batch_size, self._batch_size, self._size_range)


def _get_operation_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `shape`
        return str(function.__self__.__name__)
    return str(name)


def _find_caller() -> FrameType:
    """Return the frame that has called the operation."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHING_MODULES:
        frame = frame.f_back
    return frame


def _substitute_sizes(arguments: Any) -> Any:
    """Return the arguments of a call with each symbolic size replaced by its value."""
    if isinstance(arguments, SymbolicSize):
        return arguments.value
    if isinstance(arguments, slice):
        return slice(*_substitute_sizes((arguments.start, arguments.stop, arguments.step)))
    if type(arguments) is dict:
        return {name: _substitute_sizes(value) for name, value in arguments.items()}
    if type(arguments) is list:
        return [_substitute_sizes(value) for value in arguments]
    if isinstance(arguments, tuple) and not hasattr(arguments, "_fields"):
        return tuple(_substitute_sizes(value) for value in arguments)
    return arguments
