"""State that a model's code keeps outside its layers' attributes, and the random generators that it owns.

A worker trains many clients in one process. A counter in a global, a closure or a helper object would carry over from
one to the next, and the result would depend on the number of workers.
"""

import copy
import dis
import functools
import itertools
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raysim.core.randomness import derive_seed
from raysim.models.state.origins import (
    get_defining_module,
    is_users_module_name,
    list_users_classes,
    unwrap_functions,
    walk_code,
)
from raysim.models.state.snapshots import Mutable, Snapshot, Variable

Generator = torch._C.Generator | np.random.Generator | np.random.RandomState | random.Random

# Copying a larger table for every client would cost more than the training.
_MOST_VALUES = 1 << 20
_MOST_ITEMS = 10_000
_RECORDING_METHODS = ("append", "add", "extend", "update")
_NOT_RUN_IN_TRAINING = ("__init__", "__new__", "__post_init__", "__init_subclass__")


class SharedState:
    """What the model's code reads outside its layers. A log that it only writes to is left alone."""

    def __init__(self, model: nn.Module) -> None:
        self._mutables: list[Mutable] = []
        self._generators: list[Generator] = []
        self._iterators: list[Variable] = []
        self._visited: dict[int, Any] = {}
        self._holders: list[Any] = []
        self._attribute_names = {"forward", "train", "eval"}
        self._visit(model)

    def take_snapshot(self) -> Snapshot:
        """Return the present content of all that the model's code reads."""
        snapshot = Snapshot()
        for mutable in (*self._mutables, *self._iterators):
            snapshot.add("", mutable)
        return snapshot

    @contextmanager
    def isolated(self, seed: int | None = None) -> Iterator[None]:
        """Seed the model's generators for this block, and undo afterwards what the block has changed.

        With no `seed`, they follow PyTorch's global generator.
        """
        snapshot = self.take_snapshot()
        for variable in self._iterators:
            variable.write(copy.copy(variable.read()))
        states = [_get_state(generator) for generator in self._generators]
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self._generators else 0
        for position, generator in enumerate(self._generators):
            _seed_generator(generator, derive_seed(seed, "own generator", position))
        try:
            yield
        finally:
            snapshot.restore()
            for generator, state in zip(self._generators, states, strict=True):
                _set_state(generator, state)

    def _visit(self, value: Any, is_in_layer: bool = False) -> None:
        """Collect the state that the model's code can reach through a value.

        Containers and tensors that are a layer's attributes (`is_in_layer`) are left to the trainer, which resets them.
        """
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, Generator):
            if not isinstance(value, random.SystemRandom):
                self._generators.append(value)
        elif isinstance(value, Tensor | np.ndarray):
            if not is_in_layer and _is_small_state(value):
                self._mutables.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, is_in_layer)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, tuple(value.keywords.values())))
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._visit((value.__self__, getattr(value, "__func__", None)))
        elif isinstance(value, nn.Module):
            self._visit_layer(value)
        elif _is_users_namespace(value):
            self._add_holder(value)
            value_class = value if isinstance(value, type) else type(value)
            for users_class in list_users_classes(value_class):
                self._visit(users_class)
        else:
            for function in unwrap_functions(value):
                if is_users_module_name(get_defining_module(function)):
                    self._visit_function(function)

    def _visit_container(self, container: Any, is_in_layer: bool) -> None:
        if len(container) > _MOST_ITEMS:
            return
        if not (is_in_layer or isinstance(container, tuple)):
            self._mutables.append(container)
        items = container.values() if isinstance(container, dict) else container
        for item in list(items):
            self._visit(item, is_in_layer)

    def _visit_layer(self, layer: nn.Module) -> None:
        layer_classes = list_users_classes(type(layer))
        for users_class in layer_classes:
            self._visit(users_class)
        if layer_classes:
            self._add_holder(layer)
        for name, value in vars(layer).items():
            if name.endswith("_hooks") or name in ("_modules", "forward"):
                self._visit(value, is_in_layer=True)

    def _visit_function(self, function: FunctionType) -> None:
        names_read = _find_names_read(function.__code__)
        for name in names_read.global_names:
            self._visit_variable(Variable(function.__globals__, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in names_read.cell_names:
                self._visit_variable(Variable(cell, name))
        self._visit(function.__defaults__)
        self._add_holder(function)
        for name in names_read.attribute_names:
            self._add_attribute_name(name)

    def _add_attribute_name(self, name: str) -> None:
        """Add a name that the code reads as an attribute. Bytecode does not say of what, so every holder is tried."""
        if name in self._attribute_names:
            return
        self._attribute_names.add(name)
        for holder in list(self._holders):
            self._visit_variable(Variable(holder, name))

    def _add_holder(self, holder: Any) -> None:
        """Add an object whose attributes the code may read by their names."""
        self._holders.append(holder)
        for name, value in list(vars(holder).items()):
            is_operator = name.startswith("__") and isinstance(value, FunctionType)
            if name in self._attribute_names or (is_operator and name not in _NOT_RUN_IN_TRAINING):
                self._visit_variable(Variable(holder, name))

    def _visit_variable(self, variable: Variable) -> None:
        if not variable.is_set:
            return
        value = variable.read()
        is_in_layer = isinstance(variable.owner, nn.Module)
        if _is_iterator(value):
            variable.write(itertools.tee(value, 1)[0])  # which, unlike most iterators, can be copied
            self._iterators.append(variable)
        elif not (is_in_layer or isinstance(value, ModuleType | FunctionType | type)):
            self._mutables.append(variable)
        self._visit(value, is_in_layer)


class _NamesRead(NamedTuple):
    """The names that a function reads: of globals, of attributes, and of its closure's cells."""

    global_names: list[str]
    attribute_names: list[str]
    cell_names: list[str]


@functools.lru_cache(256)
def _find_names_read(code: CodeType) -> _NamesRead:
    """Return the names that a function reads, other than to update them as in `calls += 1`."""
    names = _NamesRead([], [], [])
    for inner_code in walk_code(code):
        instructions = list(dis.get_instructions(inner_code))
        updates = {_get_source_position(instruction) for instruction in instructions if _is_update(instruction)}
        for instruction in instructions:
            if _get_source_position(instruction) in updates:
                continue
            if instruction.opname == "LOAD_GLOBAL":
                names.global_names.append(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names.attribute_names.append(instruction.argval)
            elif instruction.opname == "LOAD_DEREF":
                names.cell_names.append(instruction.argval)
    return names


def _is_update(instruction: dis.Instruction) -> bool:
    """Return whether an instruction writes to something, as in `log.append(x)`, `calls += 1` or `table[key] = x`."""
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.argval in _RECORDING_METHODS
    is_augmented = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_augmented or instruction.opname in ("STORE_ATTR", "STORE_SUBSCR")


def _get_source_position(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    """Return where an instruction's expression begins. An update and the loading of its target begin together."""
    if instruction.positions is None:
        return None
    return instruction.positions.lineno, instruction.positions.col_offset


def _is_users_namespace(value: Any) -> bool:
    """Return whether a value is a Python module, a class or an object of the user's, whose attributes may be state."""
    if isinstance(value, ModuleType):
        return is_users_module_name(value.__name__)
    if isinstance(value, type):
        return is_users_module_name(get_defining_module(value))
    return isinstance(value, SimpleNamespace) or (
        is_users_module_name(get_defining_module(type(value))) and hasattr(value, "__dict__")
    )


def _is_iterator(value: Any) -> bool:
    is_standard = isinstance(value, GeneratorType) or get_defining_module(type(value)) in ("itertools", "builtins")
    return is_standard and isinstance(value, Iterator)


def _is_small_state(array: Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.size <= _MOST_VALUES
    return not isinstance(array, nn.Parameter) and array.numel() <= _MOST_VALUES


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed_generator(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        bit_generator_class: Any = type(generator.bit_generator)
        generator.bit_generator.state = bit_generator_class(seed).state
    elif isinstance(generator, torch._C.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
