"""The modules that `Client.module` gives on the compiled path, against a plain copy of the model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import raysim
from raysim.models.stand_ins import find_backend
from raysim.training.flat_model import FlatModel
from raysim.training.passes import ForwardCounter
from tests.training.compiled.networks import equipped
from tests.training.stand_ins.test_losses import SHAPE, Net

INPUTS = torch.randn(7, *SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def net():
    return equipped(Net, SHAPE)


def make_pair(net, shift=0.1):
    """Return a stand-in, and a plain module with the same weights."""
    model_cache, weights = net
    weights = raysim.Weights(weights.parameters + shift, weights.statistics + shift, weights.counters + 3)
    plain = FlatModel(Net().eval())
    plain.load(weights)
    stand_in = model_cache.build_module(weights, forward_only=False)
    weights.parameters.zero_()  # It must have taken a copy.
    return stand_in, plain.module


def teach(module):
    with torch.no_grad():
        return raysim.features(module.eval(), INPUTS)


def infer(module):
    with torch.inference_mode():
        outputs = module(INPUTS[:3])
    return outputs, module(INPUTS[:3]).detach()


def detach(module):
    outputs, features = raysim.features(module, INPUTS)
    return outputs.requires_grad, outputs.detach(), features.detach(), isinstance(module, Net), module.training


def freeze(module):
    outputs = module.requires_grad_(False)(INPUTS)
    return outputs.requires_grad, outputs


def wrap(module):
    return nn.Sequential(module).eval()(INPUTS).detach()


def differentiate(module):
    outputs, features = raysim.features(module, INPUTS)
    (outputs.sin().sum() + features.square().sum() + module(-INPUTS).cos().sum()).backward()
    return [parameter.grad for parameter in module.parameters()]


def explain(module):
    outputs, features = raysim.features(module, INPUTS)
    return torch.autograd.grad(outputs[:, 0].sum(), features)


def differentiate_features(module):
    loss = raysim.features(module, INPUTS)[1].square().sum()
    return torch.autograd.grad(loss, list(module.body.parameters()))


def attack(module):
    inputs = INPUTS.clone().requires_grad_()
    return torch.autograd.grad(module(inputs)[:, 0].sum(), inputs)


def vectorise(module):
    return torch.func.vmap(torch.func.grad(lambda example: module(example[None])[0, 0]))(INPUTS)


def take_apart(module):
    with torch.inference_mode():
        layer = module.body
    return torch.autograd.grad(layer(INPUTS).sum(), layer[0].weight), module.state_dict()


def freeze_and_look(module):
    return [parameter.requires_grad for parameter in module.requires_grad_(False).parameters()]


def copy_and_pickle(module):
    return copy.deepcopy(module).state_dict(), pickle.loads(pickle.dumps(module.head)).weight


def move_statistics(module):
    module.train()(INPUTS)
    return vars(raysim.weights_of(module))


def give_no_examples(module):
    return module(INPUTS[:0]).shape


COMPILED = [teach, infer, detach, freeze, wrap]
REAL = [differentiate, explain, differentiate_features, attack, vectorise, take_apart, freeze_and_look]
REAL += [copy_and_pickle, move_statistics, give_no_examples]


@pytest.mark.parametrize("use", COMPILED + REAL)
def test_a_stand_in_does_as_the_module_and_becomes_it_only_if_it_must(net, use):
    stand_in, plain = make_pair(net)
    torch.testing.assert_close(use(stand_in), use(plain), rtol=1e-9, atol=1e-9)
    assert bool(find_backend(stand_in)) == (use in COMPILED)


def test_teachers_keep_their_weights_while_others_come_and_go(net):
    pairs = [make_pair(net, shift) for shift in (0.1, 0.2, 0.3)]
    del pairs[1]
    pairs += [make_pair(net, shift) for shift in (0.4, 0.5)]
    for stand_in, plain in pairs:
        torch.testing.assert_close(teach(stand_in), teach(plain), rtol=1e-9, atol=1e-9)


def test_changing_one_module_of_the_servers_weights_leaves_the_others(net):
    model_cache, weights = net
    first, second = (model_cache.build_module(weights, False, is_constant=True) for _ in range(2))
    first.head.weight.data.zero_()
    first.body[1].running_mean.add_(1)
    torch.testing.assert_close(teach(second), teach(Net()), rtol=1e-9, atol=1e-9)


def test_the_clock_counts_a_stand_ins_passes_before_and_after_it_turns(net):
    stand_in, _ = make_pair(net)
    with ForwardCounter(stand_in) as counter:
        outputs = stand_in(INPUTS)
        assert counter.examples == 7 and find_backend(stand_in)
        outputs.sum().backward()
        stand_in(INPUTS[:2])
    assert counter.examples == 9
