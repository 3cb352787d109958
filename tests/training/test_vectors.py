"""A direction of `Vector`s on the compiled path, against the same direction of tensors on the plain one."""

from dataclasses import replace

import pytest
import torch

import raysim
from raysim.core.environment import CPU, seed_globals
from raysim.core.trees import tree_leaves
from raysim.core.weights import Moments
from raysim.training.requests import DirectionSource
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from raysim.training.vectors import adapt_vector_direction
from tests.training.compiled.networks import equipped
from tests.training.stand_ins.test_losses import SHAPE, Net, Skipping, make_request


@pytest.fixture(scope="module", params=[Net, Skipping], ids=["with idle weights", "without"])
def net(request):
    return equipped(request.param, SHAPE)


def use_every_operation(step):
    first = step.gradient()
    second = step.gradient(step.parameters + 0.1 * first / first.norm())
    step.next_batch()
    third = step.gradient(step.parameters.add(-second, alpha=step.lr))
    return third - step.parameters * (0.01 * first.dot(step.parameters).tanh())


def train(trainer, request, source):
    seed_globals(1, CPU)
    (trained,) = trainer.run([replace(request, gradient_source=source)])
    return [trained.delta, trained.loss, *tree_leaves((trained.weights, trained.moments))]


@pytest.mark.parametrize("kind", ["sgd", "adam", "proximal"])
def test_it_equals_the_direction_of_tensors_also_after_one_that_diverged(net, kind):
    model_cache, weights = net
    request = make_request(kind, *net)
    if kind == "proximal":
        optimizer = replace(request.optimizer, shift=weights.parameters.cos())
        start = weights.with_parameters(1.1 * weights.parameters)
        request = replace(request, start=start, optimizer=optimizer, moments=Moments(2, weights.parameters.sin()))
    compiled = CompiledTrainer(model_cache)
    diverging = adapt_vector_direction(lambda step: step.gradient(step.parameters * torch.inf))
    train(compiled, request, DirectionSource(diverging, takes_any_order=True))
    expected = train(PlainTrainer(model_cache), request, DirectionSource(use_every_operation))
    of_vectors = DirectionSource(adapt_vector_direction(use_every_operation), takes_any_order=True)
    for source in (DirectionSource(use_every_operation), of_vectors):
        torch.testing.assert_close(train(compiled, request, source), expected, rtol=1e-9, atol=1e-9)


def test_a_gradient_that_is_returned_and_kept_stays_as_it_was(net):
    def make_averaging_direction():
        kept = []

        def direction(step):
            kept.append(step.gradient())
            return kept[-1] if len(kept) < 3 else kept[0] + kept[1] + kept[2]

        return direction

    request = make_request("sgd", *net)
    expected = train(PlainTrainer(net[0]), request, DirectionSource(make_averaging_direction()))
    source = DirectionSource(adapt_vector_direction(make_averaging_direction()), takes_any_order=True)
    torch.testing.assert_close(train(CompiledTrainer(net[0]), request, source), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("operation", [lambda v: v + torch.ones(3), lambda v: v * torch.ones(3), lambda v: v + 1])
def test_what_depends_on_the_order_is_refused(operation):
    with pytest.raises(TypeError, match="direction="):
        operation(raysim.Vector(torch.ones(3)))
