"""The kernels' cross-entropy as one operation of autograd, for a loss that builds on it. PyTorch's own takes three."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raysim.training.compiled.program import Call, Program, StepState

# With more logits than this, PyTorch's arithmetic outweighs the cost of its calls.
_MOST_LOGITS = 2048
_CACHED_SHAPES = 64


def are_class_labels(labels: Tensor, examples: int, classes: int) -> bool:
    """Return whether the kernels can read these as one class for each example."""
    if not (labels.dtype == torch.int64 and labels.shape == (examples,) and labels.is_contiguous() and labels.is_cpu):
        return False
    values = labels.tolist()
    return bool(values and min(values) >= 0 and max(values) < classes)


def compute_cross_entropy(library: ctypes.CDLL, dtype: torch.dtype, logits: Any, labels: Tensor) -> Tensor | None:
    """Return the mean cross-entropy, or None if it is better left to PyTorch. `dtype` is that of the library."""
    if not (type(logits) is Tensor and logits.dtype == dtype and logits.ndim == 2 and logits.requires_grad):
        return None
    examples, classes = logits.shape
    if examples * classes > _MOST_LOGITS or not are_class_labels(labels, examples, classes):
        return None
    loss: Tensor = _apply_cross_entropy(logits, (labels, _get_kernel(library, dtype, examples, classes)))
    return loss


class _Kernel:
    """The call for one shape, with its memory."""

    @torch.inference_mode(False)  # It outlives its caller's mode.
    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, examples: int, classes: int) -> None:
        self.logits = torch.empty(examples, classes, dtype=dtype)
        self.gradient = torch.empty(examples, classes, dtype=dtype)
        self.program = Program(library, [Call("cross_entropy", (self.logits, self.gradient, examples, classes))])
        self.step = StepState()


_get_kernel = functools.lru_cache(_CACHED_SHAPES)(_Kernel)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Tensor, _Kernel]) -> Tensor:
        labels, kernel = arguments
        kernel.logits.copy_(logits)
        kernel.step.labels = labels.data_ptr()
        kernel.program.run(kernel.step)
        ctx.saved = (kernel.gradient.clone(), logits, labels, logits._version)
        return torch.scalar_tensor(kernel.step.loss, dtype=logits.dtype)

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor, None]:
        gradient, logits, labels, version = ctx.saved
        if torch.is_grad_enabled():  # The gradient will itself be differentiated.
            if logits._version != version:
                raise RuntimeError(
                    "the logits were modified by an inplace operation, and a second derivative needs them"
                )
            gradient = (logits.softmax(1) - functional.one_hot(labels, logits.shape[1])) / len(labels)
        return gradient * factors[0], None


# `Function.apply` only adds what `torch.func` needs, and no call under that gets here.
_apply_cross_entropy = super(torch.autograd.Function, _CrossEntropy).apply
