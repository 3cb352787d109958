"""Convolutions as matrix products, on channels-last images.

On a small map, only the taps that meet real pixels take part: on a 1×1 map that is a ninth of a 3×3 kernel.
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
_CACHED_VALUES = 1 << 18


@dataclass(frozen=True)
class Deferred:
    """A share of a weight's gradient that is never made as a tensor of the weight's size and layout."""

    weight: Tensor
    add_to: Callable[[Tensor, float], object]
    """Adds a multiple of it to something shaped like the weight."""


@dataclass(frozen=True)
class Plan:
    size: tuple[int, int]
    """Of the output."""
    window: tuple[slice, slice]
    sources: Tensor | None
    """For each output pixel and tap, the input pixel; one past the last stands for padding. None: all, in order."""
    meets_padding: bool

    def taps(self, kernel: Tensor) -> Tensor:
        return kernel[:, :, self.window[0], self.window[1]].permute(0, 2, 3, 1)

    def patches(self, images: Tensor) -> Tensor:
        """One row for each output pixel of each image."""
        pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
        if self.meets_padding:
            pixels = functional.pad(pixels, (0, 0, 0, 1))
        if self.sources is not None:
            pixels = pixels.index_select(1, self.sources)
        return pixels.reshape(len(images) * self.size[0] * self.size[1], -1)

    def spread(self, patches: Tensor, shape: torch.Size) -> Tensor:
        """The transpose of `patches`."""
        count, channels, height, width = shape
        pixels = patches.view(count, -1, channels)
        if self.sources is not None:
            pixels = pixels.new_zeros(count, height * width + 1, channels).index_add_(1, self.sources, pixels)[:, :-1]
        return pixels.reshape(count, height, width, channels).permute(0, 3, 1, 2)


def convolve(layer: Any, images: Tensor, deferred: list[Deferred] | None) -> Tensor:
    """With `deferred`, the backward pass leaves the layer's gradients there, and not in their `grad`."""
    plan = _plan(images.shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    if plan is None:
        images = images.contiguous(memory_format=torch.channels_last)
    # For a first layer's few channels, the stock weight gradient is as quick.
    if deferred is not None and (plan or (images.requires_grad and layer.dilation == (1, 1))):
        output: Tensor = _Deferring.apply(images, layer.weight, layer.bias, layer, plan, deferred)
        return output
    if plan is None:
        return nn.Conv2d.forward(layer, images)
    rows = functional.linear(plan.patches(images), plan.taps(layer.weight).flatten(1), layer.bias)
    return rows.view(len(images), *plan.size, -1).permute(0, 3, 1, 2)


def convolve_windows(layer: Any, images: Tensor) -> Tensor:
    """The same product on a map of any size, from operations that `vmap` knows and that repeat exactly on GPUs."""
    if images.ndim != 4:
        return nn.Conv2d.forward(layer, images)
    windows, weight = images, layer.weight
    sizes = zip(images.shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    for axis, (length, kernel, stride, padding, dilation) in enumerate(sizes, start=2):
        places, taps = _along(length, kernel, stride, padding, dilation)
        if not places.numel():
            return nn.Conv2d.forward(layer, images)
        span, before = (places.shape[1] - 1) * dilation + 1, padding - taps.start * dilation
        after = (len(places) - 1) * stride + span - length - before
        if before or after > 0:
            windows = functional.pad(windows, (0, 0) * (windows.ndim - 1 - axis) + (before, max(after, 0)))
        windows = windows.unsqueeze(-1) if span == stride == 1 else windows.unfold(axis, span, stride)
        windows = windows[..., ::dilation] if dilation > 1 else windows
        weight = weight if places.shape[1] == kernel else weight.narrow(axis, taps.start, places.shape[1])
    columns = windows.permute(1, 4, 5, 0, 2, 3)  # channel and tap, then image and pixel
    output: Tensor = weight.flatten(1) @ columns.flatten(3).flatten(0, 2)
    output = output if layer.bias is None else output + layer.bias[:, None]
    return output.view(-1, *columns.shape[3:]).transpose(0, 1).contiguous()


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(
        kept: Any, images: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, plan: Plan | None, deferred: Any
    ) -> Tensor:
        kept.layer, kept.weight, kept.bias, kept.plan, kept.deferred = layer, weight, bias, plan, deferred
        if plan is None:
            kept.save_for_backward(images)
            return functional.conv2d(images, weight, bias, layer.stride, layer.padding)
        kept.shape, kept.taps = images.shape, plan.taps(weight).flatten(1)
        kept.save_for_backward(patches := plan.patches(images))
        rows = functional.linear(patches, kept.taps, bias)
        # `data`, since autograd is slow to follow an in-place activation through a view.
        return rows.view(len(images), *plan.size, -1).permute(0, 3, 1, 2).data

    @staticmethod
    def backward(kept: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The list must not lead back to the graph: no garbage collector sees a cycle through autograd's nodes.
        inputs, deferred = kept.saved_tensors[0].detach(), vars(kept).pop("deferred")
        layer, plan, weight = kept.layer, kept.plan, kept.weight
        rows, backwards = gradient.permute(0, 2, 3, 1).flatten(0, 2), None
        if kept.needs_input_grad[2]:
            total = rows.sum(dim=0)
            deferred.append(Deferred(kept.bias, lambda to, alpha: to.add_(total, alpha=alpha)))
        if plan is None:
            share = _weight_gradient(layer, inputs, rows)
            deferred.append(Deferred(weight, lambda to, alpha: to.add_(share, alpha=alpha)))
            settings = (None, layer.stride, layer.padding, (1, 1), False, (0, 0), 1, (True, False, False))
            backwards = torch.ops.aten.convolution_backward(gradient, inputs, weight, *settings)[0]
        else:
            deferred.append(Deferred(weight, functools.partial(_add_product, plan, rows, inputs)))
            backwards = plan.spread(rows @ kept.taps, kept.shape) if kept.needs_input_grad[0] else None
        return backwards, None, None, None, None, None


def _add_product(plan: Plan, rows: Tensor, patches: Tensor, to: Tensor, alpha: float) -> None:
    if (taps := plan.taps(to)).is_contiguous():
        taps.view(len(taps), -1).addmm_(rows.T, patches, alpha=alpha)
    else:
        taps.add_((rows.T @ patches).view(taps.shape), alpha=alpha)


def _weight_gradient(layer: Any, images: Tensor, rows: Tensor) -> Tensor:
    """A few images at a time, so that their patches stay in the cache. The stock kernel takes twice as long."""
    (height, width), (down, across), (top, left) = layer.kernel_size, layer.stride, layer.padding
    pixels = images.permute(0, 2, 3, 1)
    pixels = functional.pad(pixels, (0, 0, left, left, top, top)) if top or left else pixels
    patches = pixels.unfold(1, height, down).unfold(2, width, across).permute(0, 1, 2, 4, 5, 3)
    total = images.new_zeros(patches[0, 0, 0].numel(), layer.out_channels)
    count = max(1, _CACHED_VALUES // patches[0].numel())
    for some, own in zip(patches.split(count), rows.split(count * len(rows) // len(images)), strict=True):
        total.addmm_(some.reshape(-1, len(total)).T, own)
    return total.view(height, width, -1, layer.out_channels).permute(3, 2, 0, 1)


@functools.cache
def _plan(*sizes: tuple[int, int]) -> Plan | None:
    """From the map's size and the kernel's size, stride, padding and dilation. None leaves it to the stock kernel."""
    (height, width), kernel = sizes[:2]
    (rows, row_taps), (columns, column_taps) = (_along(*each) for each in zip(*sizes, strict=True))
    if not (rows.numel() and columns.numel()) or (len(rows) * len(columns) > SMALL_MAP and kernel != (1, 1)):
        return None
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    sources = torch.where((rows < 0) | (columns < 0), height * width, rows * width + columns)
    is_in_order = sources.flatten().equal(torch.arange(height * width))
    size, meets_padding = (sources.shape[0], sources.shape[1]), bool((sources == height * width).any())
    return Plan(size, (row_taps, column_taps), None if is_in_order else sources.flatten(), meets_padding)


@functools.cache
def _along(length: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[Tensor, slice]:
    """In one direction: each output's input under each used tap, or -1 for padding; and the range of those taps."""
    count = max(0, (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1)
    places = torch.arange(count)[:, None] * stride - padding + torch.arange(kernel) * dilation
    is_real = (places >= 0) & (places < length)
    used = is_real.any(dim=0).nonzero().flatten().tolist()
    taps = slice(used[0], used[-1] + 1) if used else slice(0)
    return places.where(is_real, -1)[:, taps], taps
