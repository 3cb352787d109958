"""DP-SGD's steps in the kernels, against the loop over examples, a plain PyTorch loop and Opacus."""

import copy
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from raysim.config.schema import ResourcesConfig
from raysim.core.environment import isolated
from raysim.core.parts import Part
from raysim.core.secrecy import Secret, standard_normal
from raysim.models import small
from raysim.tasks.supervised import Classification
from raysim.training.clipping import ClippedGradients
from raysim.training.compiled import library
from raysim.training.compiled.clipped_network import ClippedNetwork
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.noise import NoiseVector
from raysim.training.compiled.program import StepState
from raysim.training.objective import Objective
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer, OutputLoss
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.compiled_directions import CompiledOracle
from raysim.training.trainers.plain import PlainTrainer
from raysim.training.trainers.vmapped import VmapTrainer
from tests.training.compiled.families import build_network, list_networks
from tests.training.compiled.networks import CLASSES, Ids, equipped, examples
from tests.training.compiled.recording_clipping import freeze_batch_norms
from tests.training.compiled.test_against_autograd import outcome, random_request

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SECRET = Secret.for_seed(7)
SHAPE = (3, 8, 8)
QUICK_SEEDS = 2
NETWORKS = [
    pytest.param(name, seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS)) for name, seed in list_networks()
]
FAST_TRAINERS = [CompiledTrainer, VmapTrainer]


@pytest.fixture(autouse=True)
def one_thread():
    with isolated(ResourcesConfig()):
        yield


@pytest.fixture
def no_loop(monkeypatch):
    monkeypatch.delattr(CompiledOracle, "compute_gradient")


@pytest.mark.parametrize(("family", "seed"), NETWORKS)
def test_a_random_network_takes_the_steps_of_the_loop(no_loop, family, seed):
    module, shape = build_network(family, seed, torch.float64)
    model_cache, weights = equipped(lambda: freeze_batch_norms(module), shape)
    request = random_request(seed, model_cache, weights, shape)
    rng = random.Random(seed)
    source = ClippedGradients(rng.choice([0.1, 1, 3]), rng.choice([0, 0.1]), Secret.for_seed(rng.choice([0, 7])))
    request = replace(request, gradient_source=source, optimizer=request.optimizer or LocalOptimizer(0.1))
    request = replace(request, batch_size=min(request.batch_size, 7))
    compiled = CompiledTrainer(model_cache)
    expected = outcome(PlainTrainer(model_cache), request)
    torch.testing.assert_close(found := outcome(compiled, request), expected, rtol=1e-9, atol=1e-9)
    model_cache.network.reserve_arena(0).fill_(torch.nan)
    torch.testing.assert_close(outcome(compiled, request), found, rtol=0, atol=0)


def every_rule(dtype=torch.float64, dropout=0.0):
    """It has a sparse backward pass, a norm, Gram matrices over pixels, taps that meet only padding, and a head."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 20, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(4, 20), nn.Dropout(dropout)]
    layers += [nn.Conv2d(20, 40, 3, 2, 1), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(40, 9, 3, padding=1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(9, CLASSES)).to(dtype)


def one_step(weights, data, clip, **changes):
    """Every example joins, so the delta is the mean of the clipped gradients."""
    request = Request(data, 0, 1, len(data), False, weights, weights, LocalOptimizer(1.0))
    return replace(request, gradient_source=ClippedGradients(clip, 0, SECRET), **changes)


def delta_of(trainer, request):
    return next(trainer.run([request])).delta


def gradients_by_loop(module, data):
    block, rows = data.views[0], []
    for image, label in zip(torch.from_numpy(block.inputs), torch.from_numpy(block.labels), strict=True):
        loss = functional.cross_entropy(module(image[None].to(next(module.parameters()))), label[None])
        rows.append(nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(module.parameters()))))
    return torch.stack(rows)


def sum_clipped(gradients, clip):
    norms = gradients.norm(dim=1, keepdim=True)
    return (gradients * torch.where(norms > clip, clip / norms * (1 - 1e-6), 1)).sum(dim=0)


@pytest.mark.parametrize("kind", FAST_TRAINERS)
def test_a_batch_of_two_pieces_is_clipped_as_by_a_pytorch_loop(no_loop, kind):
    model_cache, weights = equipped(every_rule, SHAPE)
    data = examples(SHAPE, 35)
    gradients = gradients_by_loop(every_rule(), data)
    clip = gradients.norm(dim=1).mean().item()
    found = delta_of(kind(model_cache), one_step(weights, data, clip))
    torch.testing.assert_close(found, sum_clipped(gradients, clip) / 35, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAST_TRAINERS)
def test_the_sum_is_that_of_opacus(no_loop, kind):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model_cache, weights = equipped(every_rule, SHAPE)
    data, model = examples(SHAPE, 12), GradSampleModule(every_rule())
    clip = gradients_by_loop(every_rule(), data).norm(dim=1).mean().item()
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), 1), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=12
    )
    inputs, labels = torch.from_numpy(data.views[0].inputs), torch.from_numpy(data.views[0].labels)
    with warnings.catch_warnings(action="ignore"):
        functional.cross_entropy(model(inputs.double()), labels).backward()
    optimizer.step()
    expected = weights.parameters - nn.utils.parameters_to_vector(model.parameters()).detach()
    found = delta_of(kind(model_cache), one_step(weights, data, clip))
    assert (found - expected).norm() < 3e-6 * expected.norm()  # Each leaves a margin of its own below the norm.


@pytest.mark.parametrize("kind", FAST_TRAINERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_example_that_is_not_finite_counts_as_zero_and_leaves_the_others_alone(no_loop, kind, value):
    model_cache, weights = equipped(every_rule, SHAPE)
    data = examples(SHAPE, 5)
    others = gradients_by_loop(every_rule(), data)[[0, 1, 3, 4]]
    data.views[0].inputs[2, 1, 4, 4] = value
    found = delta_of(kind(model_cache), one_step(weights, data, 0.5))
    torch.testing.assert_close(found, sum_clipped(others, 0.5) / 5, rtol=0, atol=1e-12)


def length_of_the_sum(trainer, request):
    """The momentum holds the step's gradient, without the rounding of the weights."""
    trained = next(trainer.run([replace(request, optimizer=LocalOptimizer(0.0, momentum=0.5))]))
    return trained.moments.first.double().norm().item()


@pytest.mark.parametrize("kind", [PlainTrainer, *FAST_TRAINERS])
@pytest.mark.parametrize(("scale", "clip"), [(1e3, 1), (1e25, 1), (1e-25, 1e-28)])
def test_in_float32_an_example_is_clipped_even_if_its_squares_overflow_or_vanish(no_loop, kind, scale, clip):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.Flatten(), nn.Linear(288, CLASSES, bias=False)]
    module, data = nn.Sequential(*layers), examples(SHAPE, 1)
    model_cache, weights = equipped(lambda: module, SHAPE)
    data.views[0].inputs[:] *= scale
    data.views[0].labels[:] = module(torch.from_numpy(data.views[0].inputs)).argmin()
    assert 0.9999 * clip < length_of_the_sum(kind(model_cache), one_step(weights, data, clip)) <= clip


@pytest.mark.parametrize("size", [1, 1e2, 1e4, 1e6, 1e8, 1e33])
@pytest.mark.parametrize("case", ["pixels cancel", "pixels never meet"])
def test_in_float32_rounding_never_takes_an_example_beyond_the_clipping_norm(no_loop, case, size):
    """The gradient is of the same length for any size, but the terms of which Winograd's algorithm makes it are not."""
    torch.manual_seed(0)
    shape = (80, 6, 6)
    model_cache, weights = equipped(lambda: nn.Sequential(nn.Conv2d(80, 80, 3), nn.Flatten()), shape)
    data, direction = examples(shape, 1), torch.randn(80, 4, 4)
    if case == "pixels cancel":
        data.views[0].inputs[:] += size
        direction[:, 2:] = -direction[:, :2]
    else:
        data.views[0].inputs[:, :, 1, 1] *= size
        direction[:, :2, :2] = 0
    loss = OutputLoss(lambda outputs, _: (outputs * direction.flatten()).sum())
    length = length_of_the_sum(CompiledTrainer(model_cache), one_step(weights, data, 1, loss=loss))
    assert (0.999 if size == 1 else 0) <= length <= 1
    clipped = ClippedNetwork(model_cache.network, model_cache.network.all_names)
    kernels = {call.kernel for call in clipped.get_plan(1).add_up.calls}
    assert kernels >= {"scale_examples", "convolve_winograd_tiles_backward"}


@pytest.mark.parametrize("size", [1, 1e4, 1e7])
def test_in_float32_a_repeated_word_whose_gradients_cancel_stays_within_the_clipping_norm(no_loop, size):
    torch.manual_seed(0)
    model_cache, weights = equipped(lambda: nn.Sequential(nn.Embedding(50, 20), nn.Flatten()), Ids((3,)))
    data, large = examples(Ids((3,)), 1), size * torch.randn(20)
    data.views[0].inputs[:] = 4
    direction = torch.cat([large, torch.randn(20), -large])
    loss = OutputLoss(lambda outputs, _: (outputs * direction).sum())
    length = length_of_the_sum(CompiledTrainer(model_cache), one_step(weights, data, 1, loss=loss))
    assert (0.999 if size == 1 else 0) < length <= 1


@pytest.mark.parametrize("kind", FAST_TRAINERS)
def test_poisson_batches_of_every_size_with_dropout_augmentation_noise_and_a_mask(no_loop, kind):
    model_cache, weights = equipped(lambda: every_rule(dropout=0.3), SHAPE)
    source = ClippedGradients(1, 0.05, SECRET)
    optimizer = LocalOptimizer(0.1, momentum=0.5, clip=2)
    request = Request(examples(SHAPE, 20), 3, 14, 2, True, weights, weights, optimizer, gradient_source=source)
    assert {len(sample.rows) for sample in source.draw_samples(request)} >= {0, 1, 2, 3}
    slots = model_cache.graph.slots
    trainer = kind(model_cache)
    for mask in (Part(frozenset(slot.name for slot in slots[1::2]), slots), None):
        expected = outcome(PlainTrainer(model_cache), replace(request, mask=mask))
        torch.testing.assert_close(outcome(trainer, replace(request, mask=mask)), expected, rtol=0, atol=1e-9)


def test_a_loss_or_a_task_of_the_users_gets_one_example_at_a_time(no_loop):
    def mixing_loss(outputs, targets):
        return functional.cross_entropy(outputs + outputs.sum(dim=0), targets)

    class MixingTask(Classification):
        def mean_loss(self, outputs, targets):
            return mixing_loss(outputs, targets)

    class Doubled(nn.Sequential):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    data = examples(SHAPE, 4)
    expected = sum_clipped(gradients_by_loop(Doubled(every_rule()), data), 0.5) / 4
    for task, loss in (
        (MixingTask(), None),
        (None, OutputLoss(lambda outputs, batch: mixing_loss(outputs, batch.targets))),
    ):
        model_cache, weights = equipped(every_rule, SHAPE, task)
        found = delta_of(CompiledTrainer(model_cache), one_step(weights, data, 0.5, loss=loss))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("users_loss", [None, lambda outputs, _: outputs.sum().square()])
def test_smoothed_labels_and_a_loss_in_the_config_take_the_steps_of_the_loop(no_loop, users_loss):
    model_cache, weights = equipped(every_rule, SHAPE)
    loss = Objective(Classification(), users_loss, label_smoothing=0.2).as_loss()
    request = one_step(weights, examples(SHAPE, 5), 5, loss=loss)
    request.data.views[0].inputs[1] = np.nan
    found, expected = (delta_of(kind(model_cache), request) for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_a_batch_norm_that_trains_sees_one_example_at_a_time():
    module = small.tiny_cnn_bn((3, 16, 16), CLASSES).double()
    model_cache, weights = equipped(lambda: module, (3, 16, 16))
    data = examples((3, 16, 16), 3)
    expected = sum_clipped(gradients_by_loop(copy.deepcopy(module), data), 0.5) / 3
    found = delta_of(CompiledTrainer(model_cache), one_step(weights, data, 0.5))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("seed", "size"), [(7, 200_003), (0, 5003), (0, 640), (0, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernels_draw_the_noise_of_the_other_paths(seed, size, dtype):
    like, secret = torch.empty(size, dtype=dtype), Secret.for_seed(seed)
    noise = NoiseVector(library.load_kernels(C_TYPES[dtype]), size, dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-11
    for purpose in ("first", "second"):
        noise.take_over(secret.noise_generator(like.device, 0, purpose), 3.0)
        generator = secret.noise_generator(like.device, 0, purpose)
        for _ in range(3):
            expected = 3 * standard_normal(like, generator)
            torch.testing.assert_close(noise.draw(StepState()), expected, rtol=0, atol=tolerance)
    assert seed == 0 or (expected.abs() > 3 * 3.66).sum() > 20  # These come from the ziggurat's tail.
