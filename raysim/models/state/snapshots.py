"""The content of mutable objects at one moment, to notice a change and to undo it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MISSING = object()


@dataclass(frozen=True)
class Variable:
    """One name in a namespace: a global, an attribute of an object or of a class, or a cell of a closure."""

    owner: Any
    name: str

    def read(self) -> Any:
        """Return the value, or a marker if the variable is not set."""
        if isinstance(self.owner, CellType):
            try:
                return self.owner.cell_contents
            except ValueError:
                return _MISSING
        namespace = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return namespace.get(self.name, _MISSING)

    def write(self, value: Any) -> None:
        """Set the variable to a value that `read` has returned."""
        if isinstance(self.owner, CellType | type):
            name = "cell_contents" if isinstance(self.owner, CellType) else self.name
            if value is _MISSING:
                delattr(self.owner, name)
            else:
                setattr(self.owner, name, value)
            return
        namespace = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        if value is _MISSING:
            del namespace[self.name]
        else:
            namespace[self.name] = value

    @property
    def is_set(self) -> bool:
        return self.read() is not _MISSING


@dataclass(frozen=True)
class Attributes:
    """All the attributes of a layer, except its mode."""

    layer: nn.Module

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.layer).items() if name != "training"}


Mutable = Variable | Attributes | dict[Any, Any] | list[Any] | set[Any] | deque[Any] | np.ndarray | Tensor


class _SavedContent(NamedTuple):
    """A mutable object, what messages call it, and its content when it was added to a snapshot."""

    label: str
    mutable: Mutable
    content: Any


class Snapshot:
    """Shallow copies of variables, containers, arrays and tensors. What a container holds is added separately."""

    def __init__(self) -> None:
        self._copies: list[_SavedContent] = []

    def add(self, label: str, mutable: Mutable) -> None:
        """Note the present content of `mutable`, which messages call `label`."""
        self._copies.append(_SavedContent(label, mutable, _copy_content(mutable)))

    def find_change(self) -> str | None:
        """Return the label of the first thing that has changed since it was added."""
        return next((label for label, mutable, content in self._copies if not _has_content(mutable, content)), None)

    def has_changed(self) -> bool:
        return bool(self._copies) and self.find_change() is not None

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo all changes for the length of a block."""
        present = Snapshot()
        for label, mutable, _ in self._copies:
            present.add(label, mutable)
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def restore(self) -> None:
        """Undo all changes, in place."""
        for _, mutable, content in self._copies:
            if not _has_content(mutable, content):
                _put_content(mutable, content)


def _copy_content(mutable: Any) -> Any:
    """Return a copy of a tensor or an array, or else a list of what is held. A dict's keys and values alternate."""
    if isinstance(mutable, Variable):
        return [mutable.read()]
    if isinstance(mutable, Attributes):
        return _copy_content(mutable.read())
    if isinstance(mutable, Tensor):
        return mutable.detach().clone()
    if isinstance(mutable, np.ndarray):
        return mutable.copy()
    if isinstance(mutable, dict):
        return [item for pair in mutable.items() for item in pair]
    return list(mutable)


def _has_content(mutable: Any, content: Any) -> bool:
    if isinstance(mutable, Tensor):
        values = mutable.detach().to_dense()
        if values.shape != content.shape:
            return False
        return torch.allclose(values, content.to_dense(), rtol=0, atol=0, equal_nan=True)
    if isinstance(mutable, np.ndarray):
        return mutable.shape == content.shape and mutable.tobytes() == content.tobytes()
    items = _copy_content(mutable)
    return len(items) == len(content) and all(map(_is_same, items, content))


def _is_same(first: Any, second: Any) -> bool:
    """Compare numbers and strings by their values, and anything else by its identity."""
    is_scalar = type(first) is type(second) and isinstance(first, int | float | str)
    return first is second or (is_scalar and first == second)


def _put_content(mutable: Any, content: Any) -> None:
    if isinstance(mutable, Variable):
        mutable.write(content[0])
    elif isinstance(mutable, Attributes):
        _put_content(vars(mutable.layer), [*content, "training", mutable.layer.training])
    elif isinstance(mutable, Tensor):
        mutable.data = content.clone()
    elif isinstance(mutable, np.ndarray):
        np.copyto(mutable, content)
    elif isinstance(mutable, dict):
        mutable.clear()
        mutable.update(dict(zip(content[::2], content[1::2], strict=True)))
    elif isinstance(mutable, set):
        mutable.clear()
        mutable.update(content)
    else:
        mutable.clear()
        mutable.extend(content)
