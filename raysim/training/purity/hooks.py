"""What makes a layer do more than its class says."""

from types import FunctionType

import torch
from torch import Tensor, nn

from raysim.models.anatomy import is_adapter_hook
from raysim.models.state.origins import home_of, is_users

# These hooks run when a model is built, saved or loaded. Every other kind counts, also one that PyTorch adds later.
_HARMLESS = ("state_dict", "registration")


def is_altered(model: nn.Module) -> bool:
    """Return whether the model has hooks, TorchScript, replaced methods or tensors of a class of their own."""
    tensors = (*model.parameters(), *model.buffers())
    return has_global_hooks() or any(map(_is_altered_layer, model.modules())) or not all(map(is_ordinary, tensors))


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all the modules of this process, or a function of theirs is replaced."""
    functions = (value for value in vars(nn.functional).values() if isinstance(value, FunctionType))
    return _holds_hooks(vars(nn.modules.module)) or any(is_users(home_of(function)) for function in functions)


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is of PyTorch's own class, and has no hooks."""
    has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    return type(tensor) in (Tensor, nn.Parameter) and not has_hooks


def _is_altered_layer(layer: nn.Module) -> bool:
    kind = type(layer)
    if isinstance(layer, torch.jit.ScriptModule) or layer._compiled_call_impl is not None:
        return True
    has_replaced_method = any(callable(getattr(kind, name, None)) for name in vars(layer))
    has_patched_class = not is_users(home_of(kind)) and is_users(home_of(kind.forward))
    return has_replaced_method or has_patched_class or _holds_hooks(vars(layer))


def _holds_hooks(namespace: dict[str, object]) -> bool:
    for name, hooks in namespace.items():
        is_registry = name.startswith("_") and name.endswith("_hooks") and isinstance(hooks, dict)
        if not is_registry or any(word in name for word in _HARMLESS):
            continue
        assert isinstance(hooks, dict)
        if not all(map(is_adapter_hook, hooks.values())):
            return True
    return False
