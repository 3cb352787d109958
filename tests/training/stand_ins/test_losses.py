"""Losses of the module on the compiled path, against the plain path: those that stay there, and those that cannot."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import raysim
from raysim.config.schema import ResourcesConfig
from raysim.core.environment import CPU, isolated, seed_globals
from raysim.core.parts import Part
from raysim.core.trees import tree_leaves
from raysim.models.stand_ins import find_backend
from raysim.training.requests import DirectionSource, Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.training.compiled.families import build_network, list_networks
from tests.training.compiled.networks import CLASSES, VOCABULARY, Ids, equipped, examples
from tests.training.compiled.test_against_autograd import random_request

SHAPE = (2, 3, 3)
SETTINGS = {"doubles": False}


class Net(nn.Module):
    """Has running statistics, both kinds of dropout, one of them twice, taps that meet only padding, and an ending."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(2, 9, 3), nn.BatchNorm2d(9), nn.ReLU(), nn.Conv2d(9, 6, 3, padding=1))
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(6, CLASSES)
        self.double()

    def forward(self, x):
        x = functional.dropout(self.drop(self.body(x)), 0.1, self.training)
        if SETTINGS["doubles"]:
            x = x + x
        return self.head(self.drop(x.flatten(1))).log_softmax(1)


@pytest.fixture(autouse=True)
def one_thread():
    with isolated(ResourcesConfig()):
        yield


@pytest.fixture(scope="module")
def net():
    return equipped(Net, SHAPE)


def fit(module, batch):
    return functional.cross_entropy(module(batch.inputs), batch.targets)


def penalise_features(module, batch):
    outputs, features = raysim.features(module, batch.inputs)
    return functional.cross_entropy(outputs, batch.targets) + features.sin().mean()


def use_only_features(module, batch):
    return raysim.features(module, batch.inputs)[1].sin().mean()


def compare_views(module, batch):
    with torch.no_grad():
        target = module(batch.inputs.flip(-1))
    outputs, first = raysim.features(module, batch.inputs)
    _, second = raysim.features(module, batch.inputs + torch.randn_like(batch.inputs))
    module(batch.inputs[:1])
    joined = module(torch.cat([batch.inputs, -batch.inputs]))
    return (outputs - target).sin().mean() + (first * second).sin().mean() + joined.cos().mean()


def edit_in_place(module, batch):
    assert module.training and isinstance(module, Net) and type(module).__name__ == "Net"
    outputs = module(batch.inputs).clone()
    outputs /= 2
    outputs.register_hook(lambda gradient: 3 * gradient)
    (slope,) = torch.autograd.grad(outputs.square().sum(), outputs, create_graph=True)
    return (slope * outputs).mean()


def decay_by_hand(module, batch):
    return compare_views(module, batch) + 0.1 * sum(parameter.square().sum() for parameter in module.parameters())


def differentiate_twice(module, batch):
    loss = penalise_features(module, batch)
    gradients = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
    return loss + 0.1 * sum(gradient.square().sum() for gradient in gradients)


def penalise_input_gradient(module, batch):
    first = fit(module, batch)
    inputs = batch.inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(module(inputs)[:, 0].sum(), inputs, create_graph=True)
    return first + slope.square().mean()


def penalise_feature_gradient(module, batch):
    outputs, features = raysim.features(module, batch.inputs)
    loss = functional.cross_entropy(outputs, batch.targets) + features.square().mean()
    (slope,) = torch.autograd.grad(loss, features, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.square().sum(), features, create_graph=True)
    return loss + slope.square().sum() + curvature.square().sum()


def hook_features(module, batch):
    outputs, features = raysim.features(module, batch.inputs)
    features.register_hook(lambda gradient: -2 * gradient)
    return functional.cross_entropy(outputs, batch.targets)


def hook_node(module, batch):
    outputs, features = raysim.features(module, batch.inputs)
    features.grad_fn.register_prehook(lambda gradients: (-2 * gradients[0],))
    return functional.cross_entropy(outputs, batch.targets)


def hook_parameter(module, batch):
    loss = penalise_features(module, batch)
    handle = module.head.weight.register_hook(lambda gradient: (handle.remove(), 3 * gradient)[1])
    return loss


def hook_layer(module, batch):
    loss = fit(module, batch)
    with module.body.register_forward_hook(lambda layer, inputs, outputs: 2 * outputs):
        return loss + fit(module, batch)


def hook_all_modules(module, batch):
    loss = fit(module, batch)
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, outputs: 0.9 * outputs):
        return loss + fit(module, batch)


def read_in_backward(module, batch):
    outputs, features = raysim.features(module, batch.inputs)
    other = module(-batch.inputs)
    outputs.register_hook(lambda gradient: gradient * module.head.bias.detach())
    return outputs.sin().mean() + features.mean() + other.sin().mean()


def call_backward(module, batch):
    fit(module, batch).backward()
    return penalise_features(module, batch)


def call_layers(module, batch):
    return fit(module, batch) + module.body[:2](batch.inputs).sin().mean()


def switch_mode(module, batch):
    loss = fit(module, batch)
    module.eval()
    return loss + fit(module, batch)


def read_statistics(module, batch):
    with torch.no_grad():
        module(batch.inputs)
    batch.inputs.mul_(2)
    return fit(module, batch) * module.body[1].running_var.mean()


def clamp_weights(module, batch):
    module.head.weight.data.clamp_(-0.1, 0.1)
    return fit(module, batch)


def copy_module(module, batch):
    loss = fit(module, batch)
    return loss * copy.deepcopy(module).head.bias.sum().detach()


def transform(module, batch):
    loss = fit(module, batch)
    with torch.no_grad():
        module.eval()
    return loss + torch.func.grad(lambda inputs: module(inputs).sin().sum())(batch.inputs).square().mean()


def recompute(module, batch):
    return fit(module, batch) + checkpoint(module, batch.inputs, use_reentrant=False).sin().mean()


def set_global(module, batch):
    loss = fit(module, batch)
    SETTINGS["doubles"] = True
    loss = loss + fit(module, batch)
    SETTINGS["doubles"] = False
    return loss


def call_often(module, batch):
    return sum(module(batch.inputs * scale).sin().mean() for scale in range(1, 11))


COMPILED = [fit, penalise_features, use_only_features, compare_views, edit_in_place]
HANDED_OVER = [
    decay_by_hand,
    differentiate_twice,
    penalise_input_gradient,
    penalise_feature_gradient,
    hook_features,
    hook_node,
    hook_parameter,
    hook_layer,
    hook_all_modules,
    read_in_backward,
    call_backward,
    call_layers,
    switch_mode,
    read_statistics,
    clamp_weights,
    copy_module,
    transform,
    recompute,
    set_global,
    call_often,
]


def sharpen(step):
    return step.gradient(step.parameters + 0.1 * step.gradient())


def make_request(kind, model_cache, weights):
    request = Request(examples(SHAPE, 14), 5, 3, 5, False, weights, weights, LocalOptimizer(0.05))
    adam = LocalOptimizer(0.01, weight_decay=0.1, clip=0.5, adam=(0.8, 0.9, 0.01), lr_factors=(0.5, 1.7, 0.8))
    momentum = LocalOptimizer(0.05, momentum=0.5, weight_decay=0.1)
    slots = model_cache.graph.slots
    mask = Part(frozenset(slot.name for slot in slots if not slot.name.startswith("body.0")), slots)
    changes = {
        "sgd": {},
        "adam": {"optimizer": adam},
        "masked": {"optimizer": momentum, "mask": mask},
        "gradient": {"optimizer": None},
        "direction": {"optimizer": momentum, "gradient_source": DirectionSource(sharpen)},
        "proximal": {"optimizer": replace(momentum, mu=0.3, anchor=0.5 * weights.parameters)},
    }
    return replace(request, **changes[kind])


def compare_paths(model_cache, request, choose_loss):
    """Assert that both paths give one result, and return whether the compiled one needed the real module.

    `choose_loss(n)` is the loss for the nth call. Both paths must also make as many calls, and draw as much.
    """
    results = []
    handovers = model_cache.handovers.count
    for trainer in (PlainTrainer, CompiledTrainer):
        numbers = itertools.count()

        def loss(module, batch, numbers=numbers):
            return choose_loss(next(numbers))(module, batch)

        seed_globals(1, CPU)
        (trained,) = trainer(model_cache).run([replace(request, loss=loss)])
        leaves = tree_leaves((trained.weights, trained.moments))
        results.append([trained.delta, trained.steps, trained.loss, *leaves, next(numbers), torch.rand(())])
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)
    return model_cache.handovers.count > handovers


@pytest.mark.parametrize("kind", ["sgd", "adam", "masked", "gradient", "direction"])
@pytest.mark.parametrize("loss", COMPILED)
def test_a_loss_that_only_calls_the_module_stays_in_the_kernels(net, loss, kind):
    assert not compare_paths(net[0], make_request(kind, *net), lambda number: loss)


@pytest.mark.parametrize(("kind", "first_step"), [("sgd", 0), ("adam", 1), ("gradient", 2), ("direction", 3)])
@pytest.mark.parametrize("loss", HANDED_OVER)
def test_a_loss_that_does_more_from_some_step_on_gets_the_plain_result(net, loss, kind, first_step):
    request = make_request(kind, *net)
    assert compare_paths(net[0], request, lambda number: loss if number >= first_step else penalise_features)


@pytest.mark.parametrize("loss", [penalise_feature_gradient, hook_features, call_layers])
def test_a_mask_holds_after_the_handover(net, loss):
    assert compare_paths(net[0], make_request("masked", *net), lambda number: loss if number else fit)


@pytest.mark.parametrize("kind", ["adam", "masked", "proximal"])
@pytest.mark.parametrize("losses", [(use_only_features, fit, fit), (fit, use_only_features, fit)])
def test_a_head_that_the_loss_reaches_only_at_times_rests_as_in_pytorch(net, kind, losses):
    compare_paths(net[0], make_request(kind, *net), losses.__getitem__)


def call_twice(module, batch):
    outputs, features = raysim.features(module, batch.inputs.flip(0)[:3])
    return penalise_features(module, batch) + outputs.sin().mean() + features.cos().mean()


NETWORKS = [
    pytest.param(family, seed, marks=pytest.mark.slow if seed else ()) for family, seed in list_networks() if seed < 16
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("family", "seed"), NETWORKS)
def test_a_random_network_gives_its_features_and_their_gradient(family, seed):
    module, shape = build_network(family, seed, torch.float64)
    model_cache, weights = equipped(lambda: module, shape)
    request = random_request(seed, model_cache, weights, shape)
    needs_module = compare_paths(model_cache, request, lambda number: call_twice)
    assert not (needs_module and model_cache.profile.head)
    compare_paths(model_cache, request, lambda number: read_parameters if number else call_twice)


def read_parameters(module, batch):
    return call_twice(module, batch) + next(module.parameters()).sin().mean()


@pytest.mark.parametrize(("kind", "needs_module"), [("sgd", False), ("masked", True)])
def test_train_mode_is_a_change_only_under_a_mask(net, kind, needs_module):
    def loss(module, batch):
        return fit(module.train(), batch)

    assert compare_paths(net[0], make_request(kind, *net), lambda number: loss) == needs_module


def test_another_module_in_the_loss_gets_its_gradient(net):
    model_cache, _ = net
    gradients = []
    for trainer in (PlainTrainer, CompiledTrainer):
        scale = torch.ones(6, dtype=torch.float64, requires_grad=True)

        def loss(module, batch, scale=scale):
            return (raysim.features(module, batch.inputs)[1] * scale).sin().mean()

        seed_globals(1, CPU)
        next(trainer(model_cache).run([replace(make_request("sgd", *net), loss=loss)]))
        gradients.append(scale.grad)
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


def test_a_module_that_is_kept_has_the_trained_weights(net):
    kept = []
    request = replace(make_request("adam", *net), loss=lambda module, batch: fit(kept.append(module) or module, batch))
    (trained,) = CompiledTrainer(net[0]).run([request])
    assert kept[0] is kept[2] and find_backend(kept[0])
    assert torch.equal(nn.utils.parameters_to_vector(kept[0].parameters()), trained.weights.parameters)
    assert type(kept[0]) is Net


def test_outputs_of_an_earlier_step_are_refused(net):
    outputs = []

    def loss(module, batch):
        outputs.append(module(batch.inputs))
        return torch.cat(outputs).mean()

    with pytest.raises(RuntimeError, match="outputs of an earlier step"):
        next(CompiledTrainer(net[0]).run([replace(make_request("sgd", *net), loss=loss)]))


def test_what_a_loss_leaves_on_the_module_reaches_no_later_request():
    model_cache, weights = equipped(Net, SHAPE)

    def train(loss):
        seed_globals(1, CPU)
        request = replace(make_request("sgd", model_cache, weights), loss=loss)
        return next(CompiledTrainer(model_cache).run([request])).delta

    def vandalise(module, batch):
        module.drop.p = 0
        module.body.register_forward_hook(lambda layer, inputs, outputs: 0.5 * outputs)
        module.head.weight.register_hook(torch.zeros_like)
        module.head.bias.requires_grad_(False)
        return fit(module, batch)

    before = train(call_layers)
    assert not torch.equal(train(vandalise), before)
    assert torch.equal(train(call_layers), before)


class Skipping(nn.Module):
    """Its head's input also goes past the head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(18, CLASSES).double()
        self.head = nn.Linear(CLASSES, CLASSES).double()

    def forward(self, x):
        hidden = self.first(x.flatten(1))
        return self.head(hidden) + hidden


class Overwriting(Skipping):
    def forward(self, x):
        return self.head(self.first(functional.dropout(x, 0.5, self.training, inplace=True).flatten(1)))


def test_a_head_with_a_bypass_gives_its_features_by_the_real_module():
    model_cache, weights = equipped(Skipping, SHAPE)
    request = make_request("sgd", model_cache, weights)
    assert not compare_paths(model_cache, request, lambda number: fit)
    assert compare_paths(model_cache, request, lambda number: penalise_feature_gradient)


def test_a_model_that_changes_its_inputs_does_so_for_a_loss_too():
    model_cache, weights = equipped(Overwriting, SHAPE)
    request = make_request("sgd", model_cache, weights)
    compare_paths(model_cache, request, lambda number: lambda module, batch: fit(module, batch) * batch.inputs.std())


def test_inputs_that_changed_since_the_call_are_refused_as_by_pytorch():
    model_cache, weights = equipped(Skipping, SHAPE)

    def loss(module, batch):
        value = fit(module, batch)
        batch.inputs.mul_(2)
        return value + module.head.bias.sum()

    for trainer in (PlainTrainer, CompiledTrainer):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            next(trainer(model_cache).run([replace(make_request("sgd", model_cache, weights), loss=loss)]))


def test_a_model_of_ids_has_a_stand_in_that_checks_them():
    module = nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Flatten(), nn.Linear(12, CLASSES)).double()
    model_cache, weights = equipped(lambda: module, Ids((3,)))
    request = replace(make_request("sgd", model_cache, weights), data=examples(Ids((3,)), 14))
    assert not compare_paths(model_cache, request, lambda number: call_twice)
    assert compare_paths(model_cache, request, lambda number: read_parameters if number else call_twice)
    beyond = replace(request, loss=lambda module, batch: module(batch.inputs + VOCABULARY).sum())
    with pytest.raises(IndexError, match="no row"):
        next(CompiledTrainer(model_cache).run([beyond]))
