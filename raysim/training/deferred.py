"""Gradients that are added straight into the weights, and never made as tensors of their own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Adds a multiple of a gradient to something shaped like the weight.
AddTo = Callable[[Tensor, float], object]


@dataclass(frozen=True)
class Deferred:
    """A share of a weight's gradient."""

    weight: Tensor
    add_to: AddTo


def tap_major(weight: Tensor) -> Tensor:
    """A copy of a convolution's weight that lies in memory as [height, width, in, out], as products want it."""
    return weight.permute(2, 3, 1, 0).clone(memory_format=torch.contiguous_format).permute(3, 2, 0, 1)


def as_matrix(taps: Tensor) -> Tensor:
    """From [height, width, in, out]."""
    return taps.reshape(-1, taps.shape[3])


def add_product(taps: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """In place. `taps` is [height, width, in, out], and the product has the same values in the same order."""
    if taps.is_contiguous() or (taps.shape[:2] == (1, 1) and taps.stride(2) == 1):
        taps.view(left.shape[0], -1).addmm_(left, right, alpha=alpha)
    else:
        taps.add_((left @ right).view(taps.shape), alpha=alpha)
