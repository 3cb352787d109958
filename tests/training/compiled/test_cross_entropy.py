"""The kernels' cross-entropy as an operation of autograd, against PyTorch's."""

import pytest
import torch
from torch.nn import functional

from raysim.training.compiled.cross_entropy import compute_cross_entropy
from raysim.training.compiled.library import load_kernels

LABELS = torch.tensor([2, 0, 3])


def in_kernel(logits, labels=LABELS):
    return compute_cross_entropy(load_kernels("double"), torch.float64, logits, labels)


def make_logits():
    return torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).T.requires_grad_()


def test_two_losses_of_one_shape_have_pytorchs_values_and_first_two_derivatives():
    results = []
    for cross_entropy in (in_kernel, functional.cross_entropy):
        logits = make_logits()
        loss = cross_entropy(logits, LABELS) * cross_entropy(2 * logits, LABELS.flip(0))
        (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (again,) = torch.autograd.grad(loss, logits, create_graph=True)
        results.append([loss, first, again, *torch.autograd.grad(again.square().sum(), logits)])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("labels", [[2, 0, 4], [2, -100, 1], [2, 0], [2.0, 0.0, 1.0]])
def test_other_labels_are_left_to_pytorch(labels):
    assert in_kernel(make_logits(), torch.tensor(labels)) is None
