"""Walking the tensors in nested dataclasses, dicts, lists and tuples."""

import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Holder = TypeVar("Holder")

_BYTES_PER_NUMBER = 8
# Most leaves are of these types, and need no further look.
_PLAIN_TYPES = frozenset({int, float, bool, str, np.ndarray})


def is_dataclass_instance(value: Any) -> bool:
    """Return whether a value is an instance of a dataclass."""
    return hasattr(type(value), "__dataclass_fields__")


def get_fields(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name, without copying their values as `dataclasses.asdict` does."""
    return {name: getattr(record, name) for name in _list_field_names(record.__class__)}


@lru_cache(maxsize=1024)
def _list_field_names(record_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record_class))


def replace_fields(record: Any, values: Mapping[str, Any]) -> Any:
    """Return a copy with these attributes changed, as `dataclasses.replace` does, but without running ``__init__``."""
    changed = copy.copy(record)
    for name, value in values.items():
        object.__setattr__(changed, name, value)
    return changed


def tree_leaves(tree: Any) -> Iterator[Any]:
    """Yield every value in a tree that is neither a container nor None."""
    if tree is None:
        return
    if type(tree) is Tensor or type(tree) in _PLAIN_TYPES:
        yield tree
        return
    if is_dataclass_instance(tree):
        tree = get_fields(tree)
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple | deque):
        for branch in tree:
            yield from tree_leaves(branch)
    else:
        yield tree


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Return a copy of a tree, with `function` applied to each tensor. Other leaves are shared with the original."""
    if tree is None or type(tree) in _PLAIN_TYPES:
        return tree
    if isinstance(tree, Tensor):
        return function(tree)
    if is_dataclass_instance(tree):
        return replace_fields(tree, map_tensors(function, get_fields(tree)))
    if type(tree) is dict:
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, branch) for branch in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):  # a named tuple
        return tree._make(map_tensors(function, branch) for branch in tree)
    if isinstance(tree, dict | list | deque):  # such as an OrderedDict, whose copy keeps its class
        changed = copy.copy(tree)
        branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
        for key, branch in branches:
            changed[key] = map_tensors(function, branch)
        return changed
    return tree


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Return a copy of a tree, with its tensors detached and on the device."""
    return map_tensors(lambda tensor: tensor.detach().to(device), tree)


def copy_to_device(holder: Holder, device: torch.device) -> Holder:
    """Return a copy of a user's task, method or stage, with the tensors and modules in its attributes on the device."""
    if isinstance(holder, nn.Module):
        return copy.deepcopy(holder).to(device)
    moved = {}
    for name in _list_attribute_names(holder):
        value = inspect.getattr_static(holder, name)
        if isinstance(value, MemberDescriptorType):  # in `__slots__`
            value = getattr(holder, name, None)
        if isinstance(value, nn.Module):
            moved[name] = copy.deepcopy(value).to(device)
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            moved[name] = to_device(value, device)
    holder_on_device: Holder = replace_fields(holder, moved)
    return holder_on_device


def _list_attribute_names(holder: object) -> list[str]:
    """Return the names of the attributes of an object and of its classes, apart from Python's special ones."""
    owners = [*reversed(type(holder).__mro__), holder]
    return [name for owner in owners for name in getattr(owner, "__dict__", ()) if not name.startswith("__")]


def nbytes(tree: Any) -> int:
    """Return the size of a tree's tensors and arrays, with 8 bytes for any other leaf."""
    return sum(
        leaf.nbytes if isinstance(leaf, Tensor | np.ndarray) else _BYTES_PER_NUMBER for leaf in tree_leaves(tree)
    )
