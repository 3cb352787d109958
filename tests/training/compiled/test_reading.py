"""The kernels that read stored examples and take their cross-entropy, against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from raysim.core.environment import CPU
from raysim.core.parts import Part
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.data.description import Description
from raysim.training.batches import Preprocessor
from raysim.training.compiled.frozen_body import split_off_head
from raysim.training.compiled.library import load_kernels
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.training.compiled.networks import CLASSES, equipped

SHAPE = (3, 5, 7)
DATA = Description(SHAPE, CLASSES, None, 255.0, [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])


def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(60, CLASSES))


@pytest.mark.parametrize("stored_type", [np.uint8, np.float32])
@pytest.mark.parametrize("optimizer", [None, LocalOptimizer(0.1), LocalOptimizer(0.1, momentum=0.5)])
def test_reading_in_the_kernels_gives_the_bits_of_prepared_batches(stored_type, optimizer):
    model_cache, weights = equipped(build, SHAPE)
    trainer = CompiledTrainer(replace(model_cache, data=DATA))
    rng = np.random.default_rng(0)
    block = Block(rng.integers(0, 256, (11, *SHAPE)).astype(stored_type), rng.integers(0, CLASSES, 11, np.int32))
    whole = Request(Examples([block]), 1, 7, 4, False, weights, weights, optimizer)
    in_two_blocks = replace(whole, data=Examples([block.rows(0, 5), block.rows(5, 11)]))
    unknown_class = replace(whole, data=Examples([Block(block.inputs, block.labels + CLASSES - 1)]))
    assert [trainer._stored_steps.accepts(each) for each in (whole, in_two_blocks, unknown_class)] == [1, 0, 0]

    read, prepared = trainer.run([whole, in_two_blocks])
    assert read.delta.any() and read.delta.equal(prepared.delta)
    assert read.weights.statistics.equal(prepared.weights.statistics)
    assert (read.loss, read.steps, read.weights.counters) == (prepared.loss, prepared.steps, prepared.weights.counters)


@pytest.mark.parametrize(
    ("layer", "trained_layers", "runs_body_once"),
    [
        (nn.ReLU(), "4", True),
        (nn.ReLU(), "04", False),
        (nn.Dropout(), "4", False),
        (nn.BatchNorm2d(4), "4", True),
        (nn.GroupNorm(2, 4), "4", True),
        (nn.BatchNorm2d(4, affine=False), "14", False),
    ],
)
def test_epochs_of_the_head_on_kept_features_equal_autograd(layer, trained_layers, runs_body_once):
    body = nn.Conv2d(3, 4, 3, padding=1), layer, nn.MaxPool2d(2), nn.Flatten()
    model_cache, weights = equipped(nn.Sequential(*body, nn.Linear(24, CLASSES)).double, SHAPE)
    model_cache = replace(model_cache, data=DATA)
    slots = model_cache.graph.slots
    mask = Part(frozenset(slot.name for slot in slots if slot.name[0] in trained_layers), slots)
    assert bool(split_off_head(model_cache.graph, mask.names)) == runs_body_once
    rng = np.random.default_rng(0)
    data = Examples([Block(rng.integers(0, 256, (11, *SHAPE), np.uint8), rng.integers(0, CLASSES, 11))])
    optimizer = LocalOptimizer(0.01, momentum=0.5, weight_decay=0.1)
    request = Request(data, 1, 8, 4, False, weights, weights, optimizer, mask=mask)
    (compiled,) = CompiledTrainer(model_cache).run([request])
    (plain,) = PlainTrainer(model_cache).run([request])
    torch.testing.assert_close(compiled.delta, plain.delta, rtol=0, atol=1e-12)
    assert compiled.loss == pytest.approx(plain.loss, rel=1e-12) and compiled.delta.any()


def plan_cross_entropy(logits):
    labels = torch.tensor([0, logits.shape[1] // 2, logits.shape[1] - 1])
    gradient = torch.full_like(logits, torch.nan)
    library = load_kernels("float" if logits.dtype == torch.float32 else "double")
    program = Program(library, [Call("cross_entropy", (logits, gradient, *logits.shape))])
    return program, StepState(labels=labels.data_ptr()), labels, gradient


@pytest.mark.parametrize("classes", [1, 2, 16, 17, 62, 64])
@pytest.mark.parametrize("extreme", [None, 1e4, -torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_cross_entropy_equals_autograd(classes, extreme, dtype, tolerance):
    logits = 4 * torch.randn(3, classes, dtype=dtype, generator=torch.Generator().manual_seed(classes))
    if extreme:
        logits[2, 0] = extreme
    program, step, labels, gradient = plan_cross_entropy(logits)
    program.run(step)
    leaf = logits.double().requires_grad_()
    loss = functional.cross_entropy(leaf, labels)
    loss.backward()
    torch.testing.assert_close(gradient.double(), leaf.grad, rtol=0, atol=tolerance, equal_nan=True)
    assert step.loss == pytest.approx(loss.item(), rel=tolerance, nan_ok=True)


def record_reading_and_losses(recording):
    """Add these kernels' calls to those that test_builds.py replays."""
    scales = Preprocessor(DATA, CPU, torch.float32).find_scale_of_each_value()
    for stored_type in (np.uint8, np.float32):
        stored = np.random.default_rng(0).integers(0, 256, (4, *SHAPE)).astype(stored_type)
        batch = torch.full((2, *SHAPE), torch.nan)
        arguments = (stored, stored_type is np.uint8, stored[0].size, np.array([3, 0]), 2, *scales, batch)
        program = Program(load_kernels("float"), [Call("read_examples", arguments)])
        recording.add([program], StepState(), {})
        program.run(StepState())
        recording.expected[recording.pointer(batch)] = batch.numpy()
    for classes in (16, 17, 62):
        program, step, labels, gradient = plan_cross_entropy(torch.linspace(-9, 9, 3 * classes).view(3, -1).sin() * 5)
        recording.add([program], step, {"labels": labels})
        program.run(step)
        recording.expected[recording.pointer(gradient)] = gradient.numpy()
