"""A pretend GPU. Its tensors say that they are on `cuda`, compute on the CPU, and raise where a real one would.

A mark on a tensor's storage says where it is. CUDA's own kernels, streams and graphs are not exercised.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from raysim.core.trees import tree_leaves
from raysim.training.trainers import client_stack, replays

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_MAY_MIX = ("copy_", "view_as", "expand_as", "reshape_as", "__set__", "__deepcopy__", "_parse_to")
_MAY_MIX += ("_has_compatible_shallow_copy_type", "backward", "_pack_padded_sequence", "_pad_packed_sequence")


def _holder(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def is_on_gpu(value):
    return getattr(_holder(value) if isinstance(value, Tensor) else value, "on_gpu", False)


def _placed(result, on_gpu):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            _holder(tensor).on_gpu = on_gpu
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator

    @property
    def device(self):
        return GPU if self.on_gpu else CPU


def _check_mixing(name, args, kwargs, on_gpu):
    values = tree_leaves((args, kwargs))
    if name in ("__getitem__", "__setitem__"):
        indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
        # A GPU takes indices from the CPU, and assigning to a slice is a copy.
        values = [args[0], *filter(is_on_gpu, indices), *args[2:] * bool(indices)]
        on_gpu = any(map(is_on_gpu, values))
    is_written = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
    for place, value in enumerate(values):
        is_placed = isinstance(value, Tensor) and (value.ndim or (is_written and not place))
        if (is_placed or isinstance(value, torch._C.Generator)) and is_on_gpu(value) != on_gpu:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found cuda:0 and cpu")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and (field := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            on_gpu = is_on_gpu(args[0])
            return {"device": GPU if on_gpu else CPU, "is_cuda": on_gpu, "is_cpu": not on_gpu}[field]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("numpy", "__array__") and is_on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _MAY_MIX:
            result = function(*args, **kwargs)
            return _placed(result, is_on_gpu(args[0])) if name == "__deepcopy__" else result
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if kwargs.get("device") is not None and name != "device":
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", _real(kwargs["device"])
            _check_mixing(name, (), {"generator": kwargs.get("generator")}, on_gpu)
            result = function(*args, **kwargs)
            return _placed(result.clone() if name in ("as_tensor", "asarray") else result, on_gpu)
        _check_mixing(name, args, kwargs, on_gpu := any(map(is_on_gpu, tensors)))
        result = function(*args, **kwargs)
        return _placed(result, True) if on_gpu else result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = (name, None) if name in ("cpu", "cuda") else torch._C._nn._parse_to(*args, **kwargs)[:2]
        if args and isinstance(args[0], Tensor):
            device = GPU if is_on_gpu(args[0]) else device
        on_gpu = is_on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
        form = kwargs.get("memory_format", torch.preserve_format)
        copy = copy or on_gpu != is_on_gpu(tensor)
        return _placed(tensor.to(_real(device or tensor.device), dtype, copy=copy, memory_format=form), on_gpu)


def _real(device):
    return CPU if torch.device(device).type == "cuda" else device


@contextlib.contextmanager
def pretend_gpu():
    """Yields the shares of memory that the process has been held to."""
    shares = []
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda *_: "pretend",
        "is_current_stream_capturing": lambda: False,
        "manual_seed": lambda seed: None,
        "get_rng_state": lambda device: torch.zeros(1),
        "set_rng_state": lambda state, device: None,
        "set_per_process_memory_fraction": shares.append,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.backends.cuda, "is_built", lambda: True),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(client_stack, "Replays", lambda device, most_bytes: replays.Replays(CPU, most_bytes)),
        _Mode(),
    ):
        yield shares
