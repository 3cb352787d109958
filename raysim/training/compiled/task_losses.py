"""The losses of classification and segmentation in the kernels, each as one operation of autograd."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from raysim.data.encoding.mask_classes import IGNORED
from raysim.tasks.base import Task
from raysim.tasks.segmentation import DICE_EPSILON, Segmentation
from raysim.tasks.supervised import Classification
from raysim.training.compiled.graph import BLOCK
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.compiled.replays import Replay, make_leaf
from raysim.training.torch_modes import has_unusual_modes

# With more logits than this, PyTorch's arithmetic for the cross-entropy outweighs the cost of its calls.
_MOST_LOGITS = 2048
_CACHED_SHAPES = 32


def are_class_labels(labels: Tensor, examples: int, classes: int) -> bool:
    """Return whether the kernels can read these as one class for each example."""
    if not _are_indices(labels, (examples,)):
        return False
    values = labels.tolist()
    return bool(min(values) >= 0 and max(values) < classes)


def _are_masks(labels: Tensor, shape: tuple[int, ...], classes: int) -> bool:
    if not _are_indices(labels, shape):
        return False
    values = labels.numpy()
    return bool(values.max() < classes and (values.min() >= 0 or (values[values < 0] == IGNORED).all()))


def _are_indices(labels: Tensor, shape: tuple[int, ...]) -> bool:
    is_readable = type(labels) is Tensor and labels.dtype == torch.int64 and labels.is_cpu and labels.is_contiguous()
    return is_readable and labels.shape == shape and 0 not in shape


class TaskLoss:
    """Computes a task's mean loss: in a kernel where there is one, and otherwise by the task itself."""

    def __init__(self, task: Task, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._task = task
        self._dtype = dtype
        self._has_kernel = type(task) in (Classification, Segmentation) and not task.label_smoothing
        self.get_kernel = functools.lru_cache(_CACHED_SHAPES)(functools.partial(_Kernel, task, library, dtype))
        """Returns the kernel's call for logits of a shape."""

    def compute_mean(self, outputs: Any, targets: Tensor) -> Tensor:
        if not (self._has_kernel and self._suits_kernel(outputs, targets)) or has_unusual_modes():
            return self._task.mean_loss(outputs, targets)
        loss: Tensor = _apply_loss(outputs, (targets, self.get_kernel(outputs.shape)))
        return loss

    def _suits_kernel(self, logits: Any, labels: Tensor) -> bool:
        """Return whether the kernel takes these. If not, the task does, or says what is wrong with them."""
        if not (type(logits) is Tensor and logits.dtype == self._dtype and logits.requires_grad and logits.ndim > 1):
            return False
        examples, classes, *size = logits.shape
        if isinstance(self._task, Segmentation):
            has_classes = classes > 1 and self._task.class_count in (None, classes)
            return has_classes and bool(size) and _are_masks(labels, (examples, *size), classes)
        return not size and examples * classes <= _MOST_LOGITS and are_class_labels(labels, examples, classes)


class _Kernel:
    """The call for logits of one shape, with its memory."""

    @torch.inference_mode(False)  # It outlives its caller's mode.
    def __init__(self, task: Task, library: ctypes.CDLL, dtype: torch.dtype, shape: torch.Size) -> None:
        self.task = task
        self.logits = torch.empty(shape, dtype=dtype)
        self.gradient = torch.empty(shape, dtype=dtype)
        self.step = StepState()
        examples, classes, *size = shape
        arguments = (self.logits, self.gradient, examples, classes)
        if isinstance(task, Segmentation):
            settings = (float(task.ce_weight), float(task.dice_weight), DICE_EPSILON)
            sums = torch.empty(classes, 4 * BLOCK, dtype=dtype)
            call = Call("segmentation_loss", (*arguments, math.prod(size), *settings, sums))
        else:
            call = Call("cross_entropy", arguments)
        self.program = Program(library, [call])


class _KernelLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Tensor, _Kernel]) -> Tensor:
        labels, kernel = arguments
        kernel.logits.copy_(logits)
        kernel.step.labels = labels.data_ptr()
        kernel.program.run(kernel.step)
        ctx.saved = (kernel.gradient.clone(), kernel.task, logits, labels, logits._version)
        return torch.scalar_tensor(kernel.step.loss, dtype=logits.dtype)

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, None]:
        gradient, task, logits, labels, version = ctx.saved
        if not torch.is_grad_enabled():
            return gradient * factors[0], None
        # The gradient will itself be differentiated, so it must be a function of the logits.
        if logits._version != version:
            raise RuntimeError("the logits were modified by an inplace operation, and a second derivative needs them")
        leaf = make_leaf(logits)
        return Replay([task.mean_loss(leaf, labels)], [leaf], [logits]).differentiate(factors)[0], None


# `Function.apply` only adds what `torch.func` needs, and no call under that gets here.
_apply_loss = super(torch.autograd.Function, _KernelLoss).apply
