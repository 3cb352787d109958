"""The tasks' losses in the kernels, against the tasks' own PyTorch code."""

import pytest
import torch

from raysim.data.encoding.mask_classes import IGNORED
from raysim.tasks.segmentation import Segmentation
from raysim.tasks.supervised import Classification
from raysim.training.compiled.library import load_kernels
from raysim.training.compiled.task_losses import TaskLoss

CASES = [
    (Classification(), (3, 4)),
    (Segmentation(), (2, 2, 4, 4)),
    (Segmentation(dice_weight=0.3, ce_weight=2), (3, 5, 19, 15)),
    (Segmentation(ce_weight=0), (2, 3, 1, 3)),
]


def make_case(shape, dtype=torch.float64):
    """Logits, and labels. Of masks, some pixels are ignored, and the whole of the last image."""
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(shape, dtype=dtype, generator=generator)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), generator=generator)
    if len(shape) > 2:
        labels[torch.rand(labels.shape, generator=generator) < 0.2] = IGNORED
        labels[-1] = IGNORED
    return logits.requires_grad_(), labels


def in_kernel(task):
    return TaskLoss(task, load_kernels("double"), torch.float64).compute_mean


@pytest.mark.parametrize(("task", "shape"), CASES)
def test_two_losses_of_one_shape_have_the_tasks_values_and_first_two_derivatives(task, shape):
    results = []
    for mean_loss in (in_kernel(task), task.mean_loss):
        logits, labels = make_case(shape)
        loss = mean_loss(logits, labels) * mean_loss(2 * logits, labels.flip(0))
        (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (again,) = torch.autograd.grad(loss, logits, create_graph=True)
        results.append([loss, first, again, *torch.autograd.grad(again.square().sum(), logits)])
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11)
    assert "KernelLoss" in in_kernel(task)(logits, labels).grad_fn.name()


@pytest.mark.parametrize(("task", "shape"), CASES[:2])
@pytest.mark.parametrize("label", [9, -2])
def test_a_label_out_of_range_gets_pytorchs_error(task, shape, label):
    logits, labels = make_case(shape)
    labels.view(-1)[0] = label
    with pytest.raises(IndexError, match="out of bounds"):
        in_kernel(task)(logits, labels)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_gives_the_tasks_loss(value):
    task, shape = CASES[2]
    logits, labels = make_case(shape)
    logits.data[0, 1, 0, :4] = value
    torch.testing.assert_close(in_kernel(task)(logits, labels), task.mean_loss(logits, labels), equal_nan=True)


def record_segmentation_losses(recording):
    """Add the kernel's calls to those that test_builds.py replays."""
    for task, shape in CASES[1:]:
        logits, labels = make_case(shape, torch.float32)
        kernel = TaskLoss(task, load_kernels("float"), torch.float32).get_kernel(logits.shape)
        kernel.logits.copy_(logits.detach())
        kernel.gradient.fill_(torch.nan)
        kernel.step.labels = labels.data_ptr()
        recording.add([kernel.program], kernel.step, {"labels": labels})
        kernel.program.run(kernel.step)
        recording.expected[recording.pointer(kernel.gradient)] = kernel.gradient.numpy()
