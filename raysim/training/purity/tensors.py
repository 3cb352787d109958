"""Watching what a model does with tensors. It may make new ones and ask for shapes, but not read or keep values."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from raysim.core.trees import leaves
from raysim.training.purity.batch_sizes import DEPENDS_ON_SIZE, SizeRange, SymbolicSize, shape_of
from raysim.training.purity.reach import ImpureError, Reach, address_of

_SIZES = ("shape", "size", "numel", "nelement", "__len__")
_PROPERTIES = ("dim", "ndim", "ndimension", "dtype", "device", "is_floating_point", "is_complex", "type")
_WITHOUT_RESULT = ("__setitem__", "_set_grad_enabled")
# The frames between a model's call and the mode.
_DISPATCHERS = ("torch.overrides", "torch._tensor", __name__)


class TensorWatch(TorchFunctionMode):
    """Sees each of PyTorch's operations in one call of a model."""

    def __init__(self, reach: Reach, batch_size: int, sizes: SizeRange, smaller: "TensorWatch | None" = None) -> None:
        """`smaller` has watched a batch with one example less. Sizes that differ from its own become symbolic."""
        super().__init__()
        self.operations: list[str] = []
        """The names of the operations that gave tensors, in order."""
        self.answers: list[Any] = []
        """All that the user's code has learnt about tensors' sizes and types, in order."""
        self.may_know_size = False
        """Whether the user's code has learnt anything that may follow the size of the batch."""
        self._reach = reach
        self._batch_size = batch_size
        self._sizes = sizes
        self._smaller = smaller

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(function)
        args, kwargs = _with_numbers((args, kwargs or {}))
        is_from_user = self._reach.is_followed(_find_caller())
        if is_from_user:
            self._check_writes(name, args, kwargs)
        result = function(*args, **kwargs)
        values = list(leaves(result))
        if values and all(isinstance(value, Tensor) for value in values):
            self.operations.append(name)
            if is_from_user and not isinstance(result, Tensor):  # it may count the pieces of a split
                self.may_know_size = True
        elif is_from_user and name in (*_SIZES, *_PROPERTIES):
            return self._answer(name, result)
        elif is_from_user and name not in _WITHOUT_RESULT:
            raise ImpureError(f"uses a tensor's {name}")
        return result

    @contextmanager
    def replacing_len(self) -> Iterator[None]:
        """Give the user's code a `len` of its own for this block, since Python's returns only an `int`."""

        def length(sized: Any) -> Any:
            return sized.__len__() if isinstance(sized, Tensor) else len(sized)

        vars(length)["stands_for"] = len
        namespaces = [namespace for namespace in self._reach.namespaces.values() if "len" not in namespace]
        for namespace in namespaces:
            namespace["len"] = length
        try:
            yield
        finally:
            for namespace in namespaces:
                del namespace["len"]

    def _check_writes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_assignment = name.startswith(("__i", "__set")) and name not in ("__invert__", "__iter__")
        written = [kwargs.get("out")]
        if is_in_place or is_assignment or kwargs.get("inplace"):
            written.append(args[:1])
        for tensor in leaves(written):
            if isinstance(tensor, Tensor) and address_of(tensor) in self._reach.storages:
                raise ImpureError(f"changes {self._reach.storages[address_of(tensor)]} as it runs")

    def _answer(self, name: str, result: Any) -> Any:
        position = len(self.answers)
        self.answers.append(result)
        self.may_know_size = True
        if self._smaller is None:
            return result
        if position >= len(self._smaller.answers):
            raise ImpureError(DEPENDS_ON_SIZE)
        earlier = self._smaller.answers[position]
        if earlier == result:
            return result
        if name not in _SIZES:
            raise ImpureError(DEPENDS_ON_SIZE)
        if isinstance(result, int):
            return self._symbolic(earlier, result)
        return shape_of(tuple(self._symbolic(*pair) for pair in zip(earlier, result, strict=True)))

    def _symbolic(self, earlier: int, size: int) -> SymbolicSize | int:
        slope = size - earlier
        if slope == 0:
            return size
        return SymbolicSize(slope, size - slope * self._batch_size, self._batch_size, self._sizes)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _find_caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHERS:
        frame = frame.f_back
    return frame


def _with_numbers(arguments: Any) -> Any:
    """Return the arguments of a call with each symbolic size replaced by its value."""
    if isinstance(arguments, SymbolicSize):
        return arguments.value
    if isinstance(arguments, slice):
        return slice(*_with_numbers((arguments.start, arguments.stop, arguments.step)))
    if type(arguments) is dict:
        return {name: _with_numbers(value) for name, value in arguments.items()}
    if type(arguments) is list:
        return [_with_numbers(value) for value in arguments]
    if isinstance(arguments, tuple) and not hasattr(arguments, "_fields"):
        return tuple(_with_numbers(value) for value in arguments)
    return arguments
