"""The compiled steps against autograd on random graphs."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from raysim.config.schema import ResourcesConfig
from raysim.core.deltas import DeltaSum
from raysim.core.environment import CPU, isolated, seed_globals
from raysim.core.parts import Part
from raysim.core.trees import tree_leaves
from raysim.core.weights import Moments
from raysim.models import bottleneck, imagenet, small
from raysim.training.compiled.passes import Mode
from raysim.training.evaluation import evaluate
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer, OutputLoss
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.training.compiled.families import build_network, list_networks
from tests.training.compiled.networks import CLASSES, equipped, examples

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def one_thread():
    with isolated(ResourcesConfig()):
        yield


def outcome(trainer, request):
    seed_globals(1, CPU)
    (trained,) = trainer.run([request])
    trained.as_sent()[0].add_to(total := DeltaSum(torch.ones_like(request.base.parameters)), 3)
    return [total.total(), trained.delta, trained.steps, trained.loss, *tree_leaves((trained.weights, trained.moments))]


def random_request(seed, model_cache, weights, shape):
    rng, slots = random.Random(seed), model_cache.graph.slots

    def vector():
        return 0.01 * torch.randn_like(weights.parameters)

    def maybe(value, otherwise=0):
        return value if seed % 2 and rng.random() < 0.5 else otherwise

    optimizer = LocalOptimizer(
        0.02, maybe(0.7), maybe(0.1), maybe(0.5, None), maybe(0.3), weights.parameters, maybe(vector(), None)
    )
    optimizer = replace(optimizer, anchor=maybe(vector(), weights.parameters), adam=maybe((0.8, 0.9, 0.01), None))
    layers = {slot.name.rpartition(".")[0] for slot in slots if rng.random() < 0.3} | {slots[0].name.rpartition(".")[0]}
    names = {slot.name for slot in slots if slot.name.rpartition(".")[0] in layers}
    size = rng.choice([1, 2, 5, 7, 13, 40])
    request = Request(
        examples(shape, size + rng.randint(0, size), seed),
        seed,
        steps=rng.randint(1, 3),
        batch_size=size,
        augment=False,
        base=weights,
        start=weights if rng.random() < 0.6 else weights.with_parameters(weights.parameters + vector()),
        optimizer=None if seed % 7 == 3 else optimizer,
        loss=OutputLoss(lambda outputs, batch: (outputs.sin() * batch.indices[:, None]).mean())
        if seed % 6 == 2
        else None,
        mask=Part(frozenset(names), slots) if seed % 3 == 1 else None,
        moments=maybe(Moments(4, vector(), vector().square() if optimizer.adam else None), None),
    )
    if seed % 4 < 2 or not request.optimizer:
        return request
    optimizer = replace(
        optimizer,
        nesterov=bool(optimizer.momentum) and not optimizer.adam,
        decoupled_decay=maybe(0.4),
        lr_factors=tuple(rng.uniform(0.5, 1.5) for _ in range(request.steps)),
    )
    return replace(request, optimizer=optimizer)


QUICK_SEEDS = 5
NETWORKS = [
    pytest.param(name, seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS)) for name, seed in list_networks()
]


@pytest.mark.parametrize(("family", "seed"), NETWORKS)
def test_a_random_network_trains_and_evaluates_as_under_autograd(family, seed):
    module, shape = build_network(family, seed, torch.float64)
    model_cache, weights = equipped(lambda: module, shape)
    request, compiled = random_request(seed, model_cache, weights, shape), CompiledTrainer(model_cache)
    expected = outcome(PlainTrainer(model_cache), request)
    torch.testing.assert_close(found := outcome(compiled, request), expected, rtol=1e-9, atol=1e-9)
    model_cache.network.reserve_arena(0).fill_(torch.nan)
    torch.testing.assert_close(outcome(compiled, request), found, rtol=0, atol=0)

    (trained,), losses = compiled.run([request]), []
    for runner in (model_cache.evaluator, model_cache.plain):
        runner.load(trained.weights)
        losses.append(evaluate(runner, examples(shape, 9), 4)["loss"])
    torch.testing.assert_close(*losses, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_the_random_networks_reach_every_tiling():
    calls = []
    for seed in range(72):
        module, shape = build_network("classic", seed, torch.float64)
        model_cache, _ = equipped(lambda module=module: module, shape)
        calls += model_cache.network.plan(Mode(3, frozenset(slot.name for slot in model_cache.graph.slots))).whole.calls
    assert {call.arguments[-4:-2] for call in calls if call.kernel == "convolve_winograd_tiles_backward"} == {
        (4, 3),
        (3, 3),
        (2, 5),
    }


ZOO = [small.small_cnn, small.feddyn_cnn, imagenet.squeezenet1_0, imagenet.resnet18, bottleneck.resnet11]


@pytest.mark.parametrize("model", ZOO)
@pytest.mark.slow
def test_in_float32_the_zoos_gradients_are_as_near_to_float64s_as_pytorchs_are(model):
    def build():
        torch.manual_seed(0)
        return model((3, 32, 32), CLASSES)

    def gradient(build, kind, seed):
        model_cache, weights = equipped(build, (3, 32, 32))
        request = Request(examples((3, 32, 32), 8, seed), 0, 1, 8, False, weights, weights, None)
        return next(kind(model_cache).run([request])).delta

    exact = [gradient(lambda: build().double(), PlainTrainer, seed) for seed in range(2)]
    torch.testing.assert_close(gradient(lambda: build().double(), CompiledTrainer, 0), exact[0], rtol=0, atol=1e-9)
    # The better of two batches, since rounding now and then flips a ReLU, on either path.
    ours, theirs = (
        min((gradient(build, kind, seed) - own).norm() / own.norm() for seed, own in enumerate(exact))
        for kind in (CompiledTrainer, PlainTrainer)
    )
    assert ours < min(1e-4, 4 * theirs)


def series():
    torch.manual_seed(0)
    layers = [nn.Conv1d(3, 20, 3, padding=1), nn.BatchNorm1d(20), nn.ReLU(), nn.MaxPool1d(3, 2, 1), nn.Conv1d(20, 7, 2)]
    layers += [nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(3), nn.Flatten(), nn.Linear(21, CLASSES)]
    return nn.Sequential(*layers).double()


def test_a_series_and_a_batch_of_many_chunks():
    model_cache, weights = equipped(series, (3, 30))
    request = Request(examples((3, 30), 700), 0, 2, 450, False, weights, weights, LocalOptimizer(0.1))
    found, expected = (outcome(kind(model_cache), request) for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_a_result_stays_right_once_the_next_client_has_trained_and_after_a_loss_has_raised():
    model_cache, weights = equipped(series, (3, 30))
    request = Request(examples((3, 30), 8), 0, 2, 4, False, weights, weights, LocalOptimizer(0.1, momentum=0.5))
    compiled, calls = CompiledTrainer(model_cache), iter([1])
    (first,) = compiled.run([request])
    with pytest.raises(StopIteration):
        compiled._run(replace(request, optimizer=None, loss=OutputLoss(lambda outputs, _: outputs.sum() * next(calls))))
    (second,) = compiled.run([request])
    next(compiled.run([replace(request, seed=1)]))
    assert first.delta.equal(second.delta)
    torch.testing.assert_close(first.delta, next(PlainTrainer(model_cache).run([request])).delta, rtol=0, atol=1e-9)


def test_a_value_that_is_not_finite_reaches_the_loss():
    model_cache, weights = equipped(lambda: small.small_cnn((1, 8, 8), CLASSES), (1, 8, 8))
    data = examples((1, 8, 8), 2)
    data.views[0].inputs[1, 0, 4, 4] = torch.nan
    (trained,) = CompiledTrainer(model_cache).run(
        [Request(data, 0, 1, 2, False, weights, weights, LocalOptimizer(0.1))]
    )
    assert trained.loss != trained.loss


def test_wrong_shapes_and_labels_never_reach_a_kernel():
    model_cache, weights = equipped(series, (3, 30))
    request = Request(examples((3, 30), 4), 0, 1, 4, False, weights, weights, LocalOptimizer(0.1))
    with pytest.raises(ValueError, match=r"takes torch.float64 \(3, 30\)"):
        next(CompiledTrainer(model_cache).run([replace(request, data=examples((3, 29), 4))]))
    with pytest.raises(RuntimeError, match="size"):
        next(
            CompiledTrainer(model_cache).run(
                [replace(request, optimizer=LocalOptimizer(0.1, shift=weights.parameters[1:]))]
            )
        )
    request.data.views[0].labels[0] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        next(CompiledTrainer(model_cache).run([request]))


def test_the_tables_of_a_long_series_grow_only_with_its_length():
    layers = [nn.Conv1d(1, 2, 1), nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(2, CLASSES)]
    module, shape = nn.Sequential(*layers).double(), (1, 200_000)
    model_cache, weights = equipped(lambda: module, shape)
    request = Request(examples(shape, 1), 0, 1, 1, False, weights, weights, LocalOptimizer(0.1))
    found, expected = (outcome(kind(model_cache), request) for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
