"""An object that takes a module's place while it is only called, and becomes the real one on any other use."""

import functools
from abc import ABC, abstractmethod
from typing import Any, Protocol

from torch import Tensor, nn

from raysim.models.introspection import FEATURES_METHOD, features

_BACKEND = "_raysim_backend"


class CallWatcher(Protocol):
    """Follows a stand-in's calls without hooks, which would turn it into the real module."""

    def count_call(self, examples: int) -> None: ...

    def watch(self, module: nn.Module) -> None:
        """Follow the real module from now on."""


class Backend(ABC):
    """Answers a stand-in's calls, and makes the real module if that is needed."""

    is_training: bool
    """The mode of the module that it stands for."""

    def __init__(self) -> None:
        self.module: nn.Module | None = None
        """The real module, once it has been needed."""
        self.watchers: list[CallWatcher] = []

    def call(self, inputs: Any, with_features: bool) -> tuple[Tensor, Tensor | None] | None:
        """Return the outputs and, if asked, the head's input. None means that only the real module can do this."""
        result = None if self.module is not None else self._call_network(inputs, with_features)
        if result:
            for watcher in self.watchers:
                watcher.count_call(len(inputs))
        return result

    def realize(self) -> nn.Module:
        """Return the real module, in the state that it would have if it had got all the calls so far."""
        if self.module is None:
            self.module = self._make_module()
            for watcher in self.watchers:
                watcher.watch(self.module)
        return self.module

    def has_mode(self, trains: bool) -> bool:
        """Return whether `module.train(trains)` would change nothing."""
        return trains is self.is_training

    def freeze(self) -> None:
        """Do as `module.requires_grad_(False)`."""
        self.realize().requires_grad_(False)

    @abstractmethod
    def _call_network(self, inputs: Any, with_features: bool) -> tuple[Tensor, Tensor | None] | None: ...

    @abstractmethod
    def _make_module(self) -> nn.Module: ...


def make_stand_in(stand_in_class: type[nn.Module], backend: Backend) -> nn.Module:
    """Return a stand-in of a class from `derive_stand_in_class`."""
    stand_in = object.__new__(stand_in_class)
    object.__setattr__(stand_in, _BACKEND, backend)
    return stand_in


def find_backend(module: nn.Module) -> Backend | None:
    """Return the backend of a stand-in whose real module has not been needed, and None for any other module."""
    backend = _get_backend(module) if hasattr(type(module), FEATURES_METHOD) else None
    return backend if backend and backend.module is None else None


def is_compiled_teacher(module: nn.Module) -> bool:
    """Return whether this is a stand-in in eval mode, which neither changes its inputs nor needs them afterwards."""
    backend = find_backend(module)
    return bool(backend and not backend.is_training)


def derive_stand_in_class(real_class: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass whose instances have no attributes of their own.

    So whatever method of the real class runs on one, even an operator such as `module[0]`, it soon asks for an
    attribute. That is the moment at which the instance becomes the real module.
    """

    def get_attribute(self: nn.Module, name: str) -> Any:
        if name == "__class__":  # Every `isinstance` that fails asks for this.
            return real_class
        backend = find_backend(self)
        if backend and name == "training":
            return backend.is_training
        if backend and name in _SHORTCUTS and getattr(real_class, name) is getattr(nn.Module, name):
            return functools.partial(_SHORTCUTS[name], self)
        return getattr(_become_real(self), name)

    members = {
        "__slots__": (),
        "__module__": real_class.__module__,
        "__qualname__": real_class.__qualname__,
        "__new__": lambda cls, *args, **kwargs: real_class(*args, **kwargs),
        "__getattribute__": get_attribute,
        "__setattr__": lambda self, name, value: setattr(_become_real(self), name, value),
        "__delattr__": lambda self, name: delattr(_become_real(self), name),
        "__call__": _call,
        FEATURES_METHOD: _call_with_features,
    }
    return type(real_class.__name__, (real_class,), members)


def _get_backend(stand_in: nn.Module) -> Backend:
    backend: Backend = object.__getattribute__(stand_in, _BACKEND)
    return backend


def _become_real(stand_in: nn.Module) -> nn.Module:
    """Give the stand-in the real module's class and its very dict of attributes, and return it."""
    if hasattr(type(stand_in), FEATURES_METHOD):
        module = _get_backend(stand_in).realize()
        object.__setattr__(stand_in, "__dict__", vars(module))
        object.__setattr__(stand_in, "__class__", type(module))
    return stand_in


def _call(stand_in: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        result = _get_backend(stand_in).call(args[0], with_features=False)
        if result:
            return result[0]
    return _become_real(stand_in)(*args, **kwargs)


def _call_with_features(stand_in: nn.Module, inputs: Any) -> Any:
    return _get_backend(stand_in).call(inputs, with_features=True) or features(_become_real(stand_in), inputs)


def _train(stand_in: nn.Module, mode: bool = True) -> nn.Module:
    backend = find_backend(stand_in)
    if backend and backend.has_mode(mode):
        return stand_in
    return _become_real(stand_in).train(mode)


def _require_gradients(stand_in: nn.Module, requires_grad: bool = True) -> nn.Module:
    backend = find_backend(stand_in)
    if backend and requires_grad is False:
        backend.freeze()
        return stand_in
    return _become_real(stand_in).requires_grad_(requires_grad)


# What is commonly done to a module, and needs no real module.
_SHORTCUTS: dict[str, Any] = {
    "eval": lambda stand_in: stand_in.train(False),
    "train": _train,
    "requires_grad_": _require_gradients,
}
