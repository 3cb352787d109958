"""PyTorch's modes that change how a module runs, such as autocast, and which the kernels do not follow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_unusual_modes() -> bool:
    """Return whether PyTorch would now run a module in a way that the kernels do not follow."""
    return bool(
        torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or any(_GLOBAL_HOOKS)
    )


@contextmanager
def default_modes() -> Iterator[None]:
    """Run a block as if the caller had changed none of PyTorch's modes, and had no hooks on all modules."""
    saved_hooks = [hooks.copy() for hooks in _GLOBAL_HOOKS]
    with ExitStack() as stack:
        while torch._C._functorch.peek_interpreter_stack():
            stack.callback(torch._C._functorch.push_dynamic_layer_stack, torch._C._functorch.pop_dynamic_layer_stack())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if saved_tensor_hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *saved_tensor_hooks)
        for hooks, saved in zip(_GLOBAL_HOOKS, saved_hooks, strict=True):
            hooks.clear()
            stack.callback(hooks.update, saved)
        yield
