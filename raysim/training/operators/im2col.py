"""A convolution by im2col: one matrix product, with a row for the patch under each output pixel.

A tap is one position of the kernel. Only the taps that meet real pixels take part: on a 1×1 map that is a ninth of a
3×3 kernel.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def convolve_windows(layer: Any, images: Tensor) -> Tensor:
    """Return an `nn.Conv2d`'s output by im2col, on a map of any size.

    It uses only operations that `vmap` knows, and that are deterministic on GPUs.
    """
    if images.ndim != 4:
        return nn.Conv2d.forward(layer, images)
    windows = images
    weight = layer.weight
    axes = zip(images.shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    for dim, (length, kernel_size, stride, padding, dilation) in enumerate(axes, start=2):
        positions, live_taps = _tabulate_axis(length, kernel_size, stride, padding, dilation)
        if positions.numel() == 0:
            return nn.Conv2d.forward(layer, images)
        output_length, tap_count = positions.shape
        span = (tap_count - 1) * dilation + 1
        padding_before = padding - live_taps.start * dilation
        padding_after = max(0, (output_length - 1) * stride + span - length - padding_before)
        if padding_before or padding_after:
            later_dims = windows.ndim - 1 - dim
            windows = functional.pad(windows, (0, 0) * later_dims + (padding_before, padding_after))
        windows = windows.unsqueeze(-1) if span == stride == 1 else windows.unfold(dim, span, stride)
        if dilation > 1:
            windows = windows[..., ::dilation]
        if tap_count < kernel_size:
            weight = weight.narrow(dim, live_taps.start, tap_count)
    columns = windows.permute(1, 4, 5, 0, 2, 3)  # channel and tap, then image and pixel
    output: Tensor = weight.flatten(1) @ columns.flatten(3).flatten(0, 2)
    if layer.bias is not None:
        output = output + layer.bias[:, None]
    return output.view(-1, *columns.shape[3:]).transpose(0, 1).contiguous()


@functools.cache
def _tabulate_axis(length: int, kernel_size: int, stride: int, padding: int, dilation: int) -> tuple[Tensor, slice]:
    """Return the table [output position, live tap] of input positions, with -1 for padding, and the live taps."""
    output_length = max(0, (length + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1)
    positions = torch.arange(output_length)[:, None] * stride - padding + torch.arange(kernel_size) * dilation
    is_inside = (positions >= 0) & (positions < length)
    used_taps = is_inside.any(dim=0).nonzero().flatten().tolist()
    live_taps = slice(used_taps[0], used_taps[-1] + 1) if used_taps else slice(0)
    return positions.where(is_inside, -1)[:, live_taps], live_taps
