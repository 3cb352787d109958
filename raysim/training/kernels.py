"""The `kernels` path: one client at a time, with quicker equivalents of some layers on the CPU.

Images travel channels-last. A convolution on a small map is one matrix product, over just the taps that
meet real pixels: on a 1×1 map that is a ninth of a 3×3 kernel. A large linear layer's gradient is added straight
into its weights.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Measured on ResNet-18 and SqueezeNet. Above this many output pixels, the stock kernel is the quicker.
SMALL_MAP = 64
LARGE_LINEAR = 1 << 16
_CACHED = 1 << 18


@dataclass(frozen=True)
class Layout:
    contiguous: tuple[str, ...] = ()
    """The convolutions whose output must not be channels-last, as where the model calls `Tensor.view` on it."""


@dataclass(frozen=True)
class Deferred:
    """A share of a weight's gradient that is never made at the weight's full size."""

    weight: Tensor
    add_to: Callable[[Tensor, float], object]
    """Adds a multiple of it to something shaped like the weight."""


class Kernels:
    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.deferred: list[Deferred] | None = None
        """While this is a list, a backward pass leaves what it can there, and not in the weights' `grad`."""
        for name, layer in module.named_modules():
            if is_known_convolution(layer):
                layer.forward = functools.partial(self._convolve, layer, name in layout.contiguous)
            elif _is_large_linear(layer):
                layer.forward = functools.partial(self._linear, layer)
            elif _is_spelled_out_gelu(layer):
                layer.forward = functools.partial(functional.gelu, approximate="tanh")

    def _defers(self, weight: Tensor) -> bool:
        return self.deferred is not None and weight.requires_grad and weight.is_leaf and torch.is_grad_enabled()

    def _defer(self, weight: Tensor, values: Tensor, add: Callable[[Tensor, Tensor, float], object]) -> None:
        """`add` gets the target, the gradient at `values`, and the multiple."""
        deferred = self.deferred
        assert deferred is not None
        values.register_hook(lambda at: deferred.append(Deferred(weight, lambda to, alpha: add(to, at, alpha))))

    def _linear(self, layer: Any, inputs: Tensor) -> Tensor:
        if not self._defers(layer.weight):
            return nn.Linear.forward(layer, inputs)
        rows = inputs.reshape(-1, layer.in_features)
        output, kept = functional.linear(rows, layer.weight.detach(), layer.bias), rows.detach()
        if not output.requires_grad:
            output = output.requires_grad_().clone()  # an in-place activation cannot follow a leaf
        self._defer(layer.weight, output, lambda to, gradient, alpha: to.addmm_(gradient.T, kept, alpha=alpha))
        return _reshaped(output, (*inputs.shape[:-1], -1))

    def _convolve(self, layer: Any, as_contiguous: bool, images: Tensor) -> Tensor:
        if images.ndim != 4:
            return nn.Conv2d.forward(layer, images)
        plan = _plan(images.shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        if plan is None:
            output = self._slide(layer, images.contiguous(memory_format=torch.channels_last))
        else:
            output = self._multiply(layer, images, plan)
        return output.contiguous() if as_contiguous else output

    def _slide(self, layer: Any, images: Tensor) -> Tensor:
        """The stock kernel, except for the weight's gradient, at which it runs at half a matrix product's speed."""
        if not (self._defers(layer.weight) and images.requires_grad and layer.dilation == (1, 1)):
            return nn.Conv2d.forward(layer, images)
        weight, bias, deferred, kept = layer.weight, layer.bias, self.deferred, images.detach()
        output = functional.conv2d(
            images, weight.detach(), None if bias is None else bias.detach(), layer.stride, layer.padding
        )
        assert deferred is not None

        def note(gradient: Tensor) -> None:
            shares = [(weight, _weight_gradient(layer, kept, gradient))]
            if bias is not None and bias.requires_grad:
                shares.append((bias, gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(dim=0)))
            deferred.extend(Deferred(to, functools.partial(_add, share)) for to, share in shares)

        output.register_hook(note)
        return output

    def _multiply(self, layer: nn.Conv2d, images: Tensor, plan: "_Plan") -> Tensor:
        pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
        if plan.meets_padding:
            pixels = functional.pad(pixels, (0, 0, 0, 1))
        if plan.sources is not None:
            pixels = pixels.index_select(1, plan.sources)
        weight = self._used_part(layer.weight, plan.window).flatten(1)
        output = functional.linear(pixels.reshape(-1, weight.shape[1]), weight, layer.bias)
        result: Tensor = _ChannelsFirst.apply(_reshaped(output, (len(images), *plan.size, -1)))
        return result

    def _used_part(self, weight: Tensor, window: tuple[slice, slice]) -> Tensor:
        if not self._defers(weight):
            return _part(weight, window)
        used = _part(weight.detach(), window).contiguous().requires_grad_()
        self._defer(weight, used, lambda to, gradient, alpha: _part(to, window).add_(gradient, alpha=alpha))
        return used


def _add(share: Tensor, to: Tensor, alpha: float) -> None:
    to.add_(share, alpha=alpha)


def _weight_gradient(layer: Any, images: Tensor, gradient: Tensor) -> Tensor:
    """A few images at a time, so that their patches stay in the cache."""
    (height, width), (down, across), (top, left) = layer.kernel_size, layer.stride, layer.padding
    pixels = images.permute(0, 2, 3, 1)
    pixels = functional.pad(pixels, (0, 0, left, left, top, top)) if top or left else pixels
    patches = pixels.unfold(1, height, down).unfold(2, width, across).permute(0, 1, 2, 4, 5, 3)
    total, count = images.new_zeros(patches[0, 0, 0].numel(), layer.out_channels), max(1, _CACHED // patches[0].numel())
    for some, own in zip(patches.split(count), gradient.permute(0, 2, 3, 1).split(count), strict=True):
        total.addmm_(some.reshape(-1, len(total)).T, own.flatten(0, 2))
    return total.view(height, width, -1, layer.out_channels).permute(3, 2, 0, 1)


def _reshaped(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Not as a view, since autograd is slow to follow an in-place activation through one."""
    reshaped: Tensor = torch.ops.aten._unsafe_view(values, shape)
    return reshaped


class _ChannelsFirst(torch.autograd.Function):
    """A permutation that autograd does not treat as a view."""

    @staticmethod
    def forward(context: object, values: Tensor) -> Tensor:
        return values.permute(0, 3, 1, 2).data

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return gradient.permute(0, 2, 3, 1)


def is_known_convolution(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and not isinstance(layer.padding, str)
    )


def is_quickened(layer: nn.Module) -> bool:
    return is_known_convolution(layer) or _is_large_linear(layer) or _is_spelled_out_gelu(layer)


def _is_large_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.weight.numel() >= LARGE_LINEAR


def _is_spelled_out_gelu(layer: nn.Module) -> bool:
    """GPT-2's activation, which transformers computes in eight passes."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.activations", "NewGELUActivation")


def _part(kernel: Tensor, window: tuple[slice, slice]) -> Tensor:
    return kernel[:, :, window[0], window[1]].permute(0, 2, 3, 1)


@dataclass(frozen=True)
class _Plan:
    size: tuple[int, int]
    """Of the output."""
    window: tuple[slice, slice]
    sources: Tensor | None
    """For each output pixel and tap, the input pixel; one past the last stands for padding. None: all, in order."""
    meets_padding: bool


@functools.cache
def _plan(*sizes: tuple[int, int]) -> _Plan | None:
    """From the map's size and the kernel's size, stride, padding and dilation. None leaves it to the stock kernel."""
    (height, width), kernel = sizes[:2]
    (rows, row_taps), (columns, column_taps) = (_along(*each) for each in zip(*sizes, strict=True))
    if not (rows.numel() and columns.numel()) or (len(rows) * len(columns) > SMALL_MAP and kernel != (1, 1)):
        return None
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    sources = torch.where((rows < 0) | (columns < 0), height * width, rows * width + columns)
    is_in_order = sources.flatten().equal(torch.arange(height * width))
    size, meets_padding = (sources.shape[0], sources.shape[1]), bool((sources == height * width).any())
    return _Plan(size, (row_taps, column_taps), None if is_in_order else sources.flatten(), meets_padding)


def _along(length: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[Tensor, slice]:
    """In one direction: each output's input under each used tap, or -1 for padding; and the range of those taps."""
    count = max(0, (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1)
    places = torch.arange(count)[:, None] * stride - padding + torch.arange(kernel) * dilation
    is_real = (places >= 0) & (places < length)
    used = is_real.any(dim=0).nonzero().flatten().tolist()
    taps = slice(used[0], used[-1] + 1) if used else slice(0)
    return places.where(is_real, -1)[:, taps], taps
