"""Following the user's code step by step, and checking all that an instruction can reach before it runs.

Code reaches globals, its closure, and attributes by their names. Each value must be on the lists of `allowed.py`, or
be made of such values. So the code can depend on nothing, and change nothing, but what the snapshot holds.
"""

import dis
import functools
import importlib
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from raysim.models.state.origins import functions_in, home_of, is_users, nested_code, users_classes
from raysim.models.state.snapshots import Attributes, Snapshot, Variable
from raysim.training.purity import allowed
from raysim.training.purity.hooks import is_altered, is_ordinary

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_OF_EVERY_LAYER = frozenset(vars(nn.Module()))


class ImpureError(BaseException):
    """Stops a model that is not known to be pure. It is no `Exception`, so that the model does not catch it."""


class Reach:
    """All that a model's code has been able to reach so far."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot()
        self.executed: dict[CodeType, set[int]] = {}
        """The offsets of the instructions that the last `following` saw, by the user's function."""
        self.storages: dict[int, str] = {}
        """The labels of the tensors that outlive a call, by the address of their memory."""
        self.namespaces: dict[int, dict[str, Any]] = {}
        """The globals of the user's functions."""
        self._layers = set(model.modules())
        self._admitted: dict[int, Any] = {}
        self._holders: list[Any] = []
        self._names: set[str] = set()
        self._stored_names: set[str] = set()
        self._reads_any_name = False
        self._functions: dict[CodeType, list[FunctionType]] = {}
        self._admit("the model", model)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Check the user's code that runs in this block."""
        self.executed = {}
        debugger = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked before
        sys.settrace(self._see_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def is_followed(self, frame: FrameType) -> bool:
        """Return whether a frame runs the model's own code, and not a library's, a signal handler's or an import's."""
        return frame.f_code in self._functions

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.is_followed(frame):
            return None
        waiting = self._functions[frame.f_code]
        with torch._C.DisableTorchFunction():  # the snapshot's copies are not the model's operations
            while waiting:
                self._admit_bound_values(waiting.pop())
        frame.f_trace = self._see_step
        frame.f_trace_opcodes = True
        return self._see_step

    def _see_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        offsets = self.executed.setdefault(frame.f_code, set())
        if event == "opcode" and frame.f_lasti not in offsets:
            offsets.add(frame.f_lasti)
            with torch._C.DisableTorchFunction():
                self._see_instruction(frame, _instructions_by_offset(frame.f_code)[frame.f_lasti])
        elif event == "return" and not offsets:
            _refuse("cannot be followed by this version of Python")
        return self._see_step

    def _see_instruction(self, frame: FrameType, instruction: dis.Instruction) -> None:
        operation = instruction.opname
        name = instruction.argval
        if instruction.opcode not in dis.hasname:
            return
        if operation == "IMPORT_NAME":
            self._admit_import(name)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._admit(name, frame.f_globals.get(name, frame.f_builtins.get(name)))
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self.snapshot.add(f"the global {name}", Variable(frame.f_globals, name))
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            self._stored_names.add(name)
            for holder in list(self._holders):
                self._watch_attribute(holder, name)
        elif name == "__dict__":
            _refuse("uses __dict__")
        elif name not in self._names:
            self._names.add(name)
            for holder in list(self._holders):
                self._admit_attribute(holder, name)

    def _admit(self, label: str, value: Any) -> None:
        """Check a value and all that it leads to, and add what is mutable to the snapshot."""
        if allowed.is_constant(value) or id(value) in self._admitted:
            return
        self._admitted[id(value)] = value
        if isinstance(value, Tensor | np.ndarray):
            self._admit_array(label, value)
        elif isinstance(value, weakref.ref):  # as recurrent layers hold
            self._admit(label, value())
        elif isinstance(value, nn.Module):
            self._admit_layer(label, value)
        elif isinstance(value, ModuleType) and allowed.is_known_module(value):
            self._add_holder(value)
        elif isinstance(value, type) and is_users(home_of(value)) and allowed.is_transparent(value):
            self._admit_class(value)
        elif not self._admit_callable(label, value):
            self._admit_object(label, value)

    def _admit_callable(self, label: str, value: Any) -> bool:
        """Return whether the value is a function that may be called."""
        functions = list(functions_in(value))
        if any(is_users(home_of(function)) for function in functions):
            self._add_functions(value)
            return True
        if value is getattr:
            self._admit_every_attribute()
        parts: list[Any]
        if functions and not isinstance(value, FunctionType):
            parts = functions
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            parts = [value.__self__, value.__func__]
        elif isinstance(value, type | FunctionType) or not allowed.is_transparent(type(value)):
            if allowed.is_pure_callable(value) or getattr(value, "stands_for", None) is len:
                return True
            is_bound = isinstance(value, BuiltinMethodType | MethodWrapperType)
            if not is_bound or isinstance(value.__self__, ModuleType | None):
                return False
            parts = [value.__self__]
        else:
            return False
        for part in parts:
            self._admit(label, part)
        return True

    def _admit_array(self, label: str, array: Tensor | np.ndarray) -> None:
        is_plain = is_ordinary(array) if isinstance(array, Tensor) else not array.dtype.hasobject
        if not is_plain:
            _refuse(f"uses {label}, which has hooks or a class of its own")
        if isinstance(array, Tensor):
            self.storages[address_of(array)] = label
        if not isinstance(array, nn.Parameter):
            self.snapshot.add(label, array)

    def _admit_layer(self, label: str, layer: nn.Module) -> None:
        if layer not in self._layers and is_altered(layer):
            _refuse(f"uses {label}, which has hooks, TorchScript or a replaced forward")
        for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            self._admitted[id(tensor)] = tensor
            self.storages[address_of(tensor)] = name
        for registry in _REGISTRIES:
            self.snapshot.add(f"the parameters, buffers or layers of {label}", vars(layer)[registry])
        self.snapshot.add(f"the attributes of {label}", Attributes(layer))
        self._admit_class(type(layer))
        self._add_holder(layer)
        has_library_code = len(users_classes(type(layer))) < type(layer).__mro__.index(nn.Module)
        if has_library_code:  # which is not followed, so it may use any attribute
            self._admit_attributes(layer)
        for name, child in layer.named_children():
            self._admit(name, child)

    def _admit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is object or any(base is holder for holder in self._holders):
                continue
            if is_users(home_of(base)):
                for member in vars(base).values():
                    self._add_functions(member)
            if is_users(home_of(base)) or base is nn.Module:
                self._add_holder(base)

    def _admit_object(self, label: str, value: Any) -> None:
        if isinstance(value, type | FunctionType | ModuleType) or not allowed.is_transparent(type(value)):
            _refuse(f"uses {label}, which is not known to be pure")
        if isinstance(value, dict | list | set | deque):
            self.snapshot.add(label, value)
        if isinstance(value, dict | list | set | deque | tuple | frozenset):
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                self._admit(label, item)
        self._admit_class(type(value))
        if hasattr(value, "__dict__"):
            self._add_holder(value)

    def _admit_import(self, name: str) -> None:
        try:
            module = importlib.import_module(name)
        except (ImportError, ValueError):
            _refuse("has a relative or failing import")
        self._admit(name, module)
        self._admit(name, sys.modules[name.partition(".")[0]])

    def _add_functions(self, member: Any) -> None:
        """Follow the user's functions behind `member` whenever they are called, and those defined inside them."""
        for function in functions_in(member):
            if is_users(home_of(function)):
                self.namespaces[id(function.__globals__)] = function.__globals__
                for code in nested_code(function.__code__):
                    self._functions.setdefault(code, [])
                self._functions[function.__code__].append(function)

    def _admit_bound_values(self, function: FunctionType) -> None:
        """Admit what a function brings to a call: its closure, its default arguments and its attributes."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            variable = Variable(cell, name)
            self.snapshot.add(name, variable)
            if variable.is_set:
                self._admit(name, variable.read())
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._admit(f"a default argument of {function.__name__}", default)
        self._add_holder(function)

    def _add_holder(self, holder: Any) -> None:
        """Add an object whose attributes the code may name. Which object a name is looked up on is not known."""
        self._holders.append(holder)
        for name in sorted(self._stored_names):
            self._watch_attribute(holder, name)
        for name in sorted(self._names):
            self._admit_attribute(holder, name)
        if self._reads_any_name:
            self._admit_attributes(holder)

    def _watch_attribute(self, holder: Any, name: str) -> None:
        if not isinstance(holder, nn.Module):  # a layer's are all in the snapshot
            self.snapshot.add(f"the attribute {name}", Variable(holder, name))

    def _admit_attribute(self, holder: Any, name: str) -> None:
        if name in vars(holder):
            self._admit(name, vars(holder)[name])

    def _admit_attributes(self, holder: Any) -> None:
        if isinstance(holder, ModuleType) or holder is nn.Module:
            return
        for name, value in list(vars(holder).items()):
            is_method = isinstance(holder, type) and any(functions_in(value))
            if not (is_method or name in _OF_EVERY_LAYER or name.startswith(("__", "_abc_"))):
                self._admit(name, value)

    def _admit_every_attribute(self) -> None:
        self._reads_any_name = True
        for holder in list(self._holders):
            self._admit_attributes(holder)


def address_of(tensor: Tensor) -> int:
    """Return what a tensor shares with its views and its `data`."""
    return id(tensor) if tensor.is_sparse or tensor.is_sparse_csr else tensor.untyped_storage()._cdata


@functools.lru_cache(256)
def _instructions_by_offset(code: CodeType) -> dict[int, dis.Instruction]:
    """Python reports an instruction that has an `EXTENDED_ARG` at the offset of that prefix."""
    by_offset: dict[int, dis.Instruction] = {}
    for instruction in reversed(list(dis.get_instructions(code))):
        is_prefix = instruction.opname == "EXTENDED_ARG"
        by_offset[instruction.offset] = by_offset[instruction.offset + 2] if is_prefix else instruction
    return by_offset


def _refuse(reason: str) -> NoReturn:
    raise ImpureError(reason)
