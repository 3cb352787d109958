"""Whole runs whose losses and teachers get stand-ins, against the plain path."""

import math

import pytest
import torch
from torch import nn

import raysim
from raysim.models.stand_ins import find_backend
from tests.support import outcome
from tests.training.equal_runs import UNEQUAL, assert_equal_runs
from tests.training.test_any_method import convolutional


class Late(raysim.Algorithm):
    """From round 2 on, one client's loss hooks a layer in its second step, and relies on that in a later call."""

    def train_client(self, client, state):
        teacher = client.module(client.weights)
        seen = []
        hidden = []
        handles = []

        def teach(batch):
            return batch.through(teacher)

        def loss(module, batch):
            if client.round > 1 and client.id == 2 and len(seen) == 1:
                handles.append(module[2].register_forward_hook(lambda layer, inputs, result: hidden.append(result)))
            outputs, features = raysim.features(module, batch.inputs)
            seen.append(bool(find_backend(module)))
            total = client.mean_loss(outputs, batch) + raysim.distillation(outputs, batch.per_example(teach), 2)
            return total + features.square().mean() + (hidden[-1].square().mean() if hidden else 0)

        trained = client.train(client.train(loss=loss, steps=3).weights, loss=loss, steps=2)
        for handle in handles:
            handle.remove()
        if self.setup.config.resources.path == "compiled" and client.round:
            assert seen == ([True] + 4 * [False] if handles else 5 * [True]) and find_backend(teacher)
        return raysim.ClientUpdate(trained, metrics={"calls": len(seen), "hooked": len(hidden)})


LATE = {"algorithm": Late, "model": convolutional, "server.cohort": 5}


def test_a_loss_that_needs_the_module_late_and_on_one_client_gets_the_plain_result(train):
    compiled = train(UNEQUAL, LATE)
    assert compiled.settings["resources"]["path"] == "compiled"
    assert list(compiled.metrics["calls"][1:]) == [5, 5] and compiled.metrics["hooked"].iloc[-1] > 0
    assert_equal_runs(compiled, train(UNEQUAL, LATE | {"resources.path": "plain"}))


@pytest.mark.slow
def test_that_result_has_the_same_bits_on_any_number_of_workers(train, warm_ray):
    overrides = LATE | {"resources.group_clients": 2, "rounds": 3}
    assert outcome(train(UNEQUAL, overrides | {"resources.workers": 2})) == outcome(train(UNEQUAL, overrides))


class Perturbing(raysim.Algorithm):
    def train_client(self, client, state):
        def direction(step):
            total = step.gradient()
            noises = []
            for _ in range(2):
                noises.append(0.01 * torch.randn_like(total))
                total = total + step.gradient(step.parameters + noises[-1])
            assert not torch.equal(*noises)
            return total

        return raysim.ClientUpdate(client.train(direction=direction))


def test_a_direction_draws_anew_between_its_gradients_on_both_paths(train):
    overrides = {"algorithm": Perturbing, "model": convolutional, "rounds": 1}
    assert_equal_runs(*(train(UNEQUAL, overrides | {"resources.path": path}) for path in ("compiled", "plain")))


class Teaching(raysim.Algorithm):
    class Settings(raysim.Settings):
        habit: str = ""

    def train_client(self, client, state):
        habit, teacher, scale = self.settings.habit, client.module(client.weights), 1.0

        def teach(batch):
            return scale * batch.through(teacher) if habit != "gives a mean" else batch.through(teacher).mean()

        def loss(module, batch):
            nonlocal scale
            scale += habit == "changes a number"
            if habit == "changes its teacher":
                next(teacher.parameters()).data.mul_(0.5)
            if habit == "changes the inputs":
                batch.inputs.mul_(0.5)
            if habit == "changes the result":
                batch.per_example(teach).mul_(3)
            return raysim.distillation(module(batch.inputs), batch.per_example(teach))

        return raysim.ClientUpdate(client.train(loss=loss, steps=3))


@pytest.mark.parametrize("habit", ["a number", "its teacher", "the inputs", "the result"])
def test_what_a_loss_changes_reaches_a_function_of_each_example(train, habit):
    config = {"algorithm": {"name": Teaching, "habit": f"changes {habit}"}, "model": convolutional, "rounds": 1}
    fast, plain = (train(UNEQUAL, config | {"resources.path": path}) for path in ("compiled", "plain"))
    assert fast.settings["resources"]["path"] == "compiled"
    torch.testing.assert_close(fast.model().state_dict(), plain.model().state_dict(), rtol=0, atol=1e-9)


def test_a_function_of_each_example_must_give_a_row_for_each(train):
    with pytest.raises(raysim.ConfigError, match="a row for each example"):
        train(UNEQUAL, {"algorithm": {"name": Teaching, "habit": "gives a mean"}, "model": convolutional})


class Switching(raysim.Algorithm):
    class Settings(raysim.Settings):
        switches: bool = False

    def train_client(self, client, state):
        def loss(module, batch):
            if self.settings.switches:
                module.eval().train()
            return client.mean_loss(module(batch.inputs), batch)

        return raysim.ClientUpdate(client.train(loss=loss, mask=self.part("head")))


@pytest.mark.parametrize("path", ["compiled", "plain"])
def test_a_loss_that_switches_modes_leaves_a_masked_batch_norm_frozen(train, path):
    def normalized(input_shape, num_classes):
        size = math.prod(input_shape)
        return nn.Sequential(nn.Flatten(), nn.Linear(size, 4), nn.BatchNorm1d(4), nn.Linear(4, num_classes)).double()

    config = {"model": normalized, "rounds": 1, "resources.path": path}
    switched, kept = (train(UNEQUAL, config | {"algorithm": {"name": Switching, "switches": s}}) for s in (True, False))
    torch.testing.assert_close(switched.model().state_dict(), kept.model().state_dict(), rtol=0, atol=1e-9)
