"""The path follows a method's requests, and whichever it is, the result is the plain path's."""

import contextvars
import copy
import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import raysim
from raysim.algorithms.fedopt import FedOpt
from raysim.training.trainers import stacked
from tests.reference import assign, batches
from tests.support import MODELS, flat, outcome, vector_clients
from tests.training.equal_runs import DITTO, FEDPER, UNEQUAL, Mixed, assert_equal_runs


def dense(input_shape, num_classes):
    inner = nn.Linear(64, 9), nn.Tanh(), nn.Dropout(0.2), nn.Linear(9, 7, bias=False), nn.GELU()
    return nn.Sequential(nn.Flatten(), *inner, nn.Linear(7, num_classes)).double()


def convolutional(input_shape, num_classes):
    trunk = nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 3, padding=1), nn.Flatten()
    return nn.Sequential(*trunk, nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, num_classes)).double()


MODEL_FOR = {"low_rank": dense, "compiled": convolutional, "kernels": Mixed, "stacked": Mixed}


class FedAvg(raysim.Algorithm):
    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())


class InPhases(raysim.Algorithm):
    """Masks, own rates and lengths, a result that is read late, and calls whose number depends on the client."""

    def train_client(self, client, state):
        first = client.train(mask=self.part("head"), epochs=2, mu=0.3)
        shift = client.gradient(first.weights).delta if client.id % 2 else None
        last = client.train(first.weights, mask=self.part("*.weight") & ~self.part("head"), shift=shift, mu=0.2)
        if client.id % 3:
            last = client.train(
                last.weights, steps=3, lr=0.01 * (1 + client.id % 2), anchor=first.weights.parameters, mu=1
            )
        return raysim.ClientUpdate(last, metrics={"first": first.delta.norm().item(), "steps": last.steps})


class Drawing(FedOpt):
    """It does not inherit its parent's promise to leave the global generators alone."""

    def train_client(self, client, state):
        before = torch.rand(()).item() + (np.random.normal() ** 2 if client.id % 2 else 0) + random.random()
        trained = client.train()
        after = torch.rand(()).item() + np.random.normal() + random.random()
        return raysim.ClientUpdate(trained, weight=before, scale=after)


class Editing(raysim.Algorithm):
    """Changes some deltas in place, and leaves the others unread."""

    def train_client(self, client, state):
        trained = client.train()
        if client.id % 2:
            trained.delta.mul_(0.5)
        return raysim.ClientUpdate(trained)


@pytest.mark.parametrize("path", MODEL_FOR)
@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm": "feddyn", "client.weight_decay": 0.05, "algorithm.alpha": 0.5, "rounds": 3},
        {"algorithm": "scaffold", "heterogeneity.fraction": 0.5, "heterogeneity.max_epochs": 2},
        {"algorithm": DITTO, "algorithm.pull": 2},
        {"algorithm": FEDPER},
        {"algorithm": InPhases, "client.weight_decay": 0.1},
        {"algorithm": Drawing, "client.weight_decay": 0.1},
        {"algorithm": Editing},
        {"client.optimizer": "proximal", "client.mu": 50},
    ],
    ids=["feddyn", "scaffold", "ditto", "fedper", "phases", "drawing", "editing", "all forgotten in a step"],
)
def test_a_method_on_a_fast_path_equals_the_plain_one(train, path, overrides):
    overrides = overrides | {"model": MODEL_FOR[path]}
    fast, plain = (train(UNEQUAL, overrides | {"resources.path": name}) for name in (path, "plain"))
    assert fast.settings["resources"]["path"] == path
    assert_equal_runs(fast, plain)


@pytest.mark.parametrize("path", ["low_rank", "compiled"])
@pytest.mark.parametrize("method", [FedAvg, InPhases])
def test_clipping_on_a_low_rank_path_equals_the_plain_one(train, path, method):
    overrides = {"algorithm": method, "model": MODEL_FOR[path], "privacy.noise_multiplier": 0.1, "privacy.clip": 0.02}
    overrides["privacy.seed"] = 0
    fast, plain = (train(UNEQUAL, overrides | {"resources.path": name}) for name in (path, "plain"))
    assert fast.metrics["clipped_share"].max() > 0
    assert_equal_runs(fast, plain)


class Carrying(raysim.Algorithm):
    def init_client(self, weights):
        return {"moments": None}

    def train_client(self, client, state):
        first = client.train(moments=state["moments"])
        second = client.train(first.weights, moments=first.moments)
        third = client.train()
        return raysim.ClientUpdate(second, {"moments": third.moments}, metrics={"first": first.delta.norm().item()})


@pytest.mark.parametrize("optimizer", [{"client.momentum": 0.5}, {"client.optimizer": "adam", "client.eps": 1e-3}])
def test_results_and_moments_outlive_the_stack(train, monkeypatch, optimizer):
    monkeypatch.setattr(stacked, "_INPUT_VALUES_AT_ONCE", 2 * 4 * 64)
    overrides = optimizer | {"algorithm": Carrying, "model": dense}
    fast, plain = (train(UNEQUAL, overrides | {"resources.path": name}) for name in ("stacked", "plain"))
    assert fast.settings["resources"]["path"] == "stacked"
    assert_equal_runs(fast, plain)


@pytest.mark.parametrize(
    ("model", "path"), [("mlp", "compiled_low_rank"), ("small_cnn", "compiled"), ("lenet_zhu", "kernels")]
)
@pytest.mark.parametrize("privacy", [{}, {"privacy.noise_multiplier": 0.7, "privacy.seed": 1}], ids=["open", "private"])
def test_an_own_fedavg_is_the_built_in_one_bit_for_bit(train, model, path, privacy):
    config = privacy | {"model": model, "resources.path": path if path == "kernels" else "auto"}
    own, built_in = (train(UNEQUAL, config | {"algorithm": name}) for name in (FedAvg, "fedopt"))
    assert own.settings["resources"]["path"] == path
    assert ("epsilon" in own.final) == bool(privacy)
    assert outcome(own) == outcome(built_in)


def penalised(module, inputs, targets):
    """Has the gradient of a gradient."""
    loss = functional.cross_entropy(module(inputs), targets)
    gradients = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


class SecondOrder(raysim.Algorithm):
    forward_only = False

    def train_client(self, client, state):
        warm = client.train()
        loss = lambda module, batch: penalised(module, batch.inputs, batch.targets)  # noqa: E731
        return raysim.ClientUpdate(client.train(warm.weights, loss=loss, forward_only=self.forward_only))


@pytest.mark.parametrize("path", ["compiled", "kernels", "stacked"])
def test_a_loss_gets_second_order_gradients_beside_a_fast_path(train, path):
    overrides = {"algorithm": SecondOrder, "model": convolutional}
    fast, plain = (train(UNEQUAL, overrides | {"resources.path": name}) for name in (path, "plain"))
    assert fast.settings["resources"]["path"] == path
    assert_equal_runs(fast, plain)


class Promising(SecondOrder):
    forward_only = True


def test_a_false_promise_of_forward_only_is_an_error_where_it_is_relied_on(train):
    with pytest.raises(raysim.RaysimError, match=r"forward_only|not have been used in the graph"):
        train(UNEQUAL, {"algorithm": Promising, "model": Mixed, "resources.path": "kernels"})
    runs = (train(UNEQUAL, {"algorithm": name, "model": convolutional}) for name in (Promising, SecondOrder))
    assert outcome(next(runs)) == outcome(next(runs))


def contrast(features, anchor, previous):
    similarities = functional.cosine_similarity(features, torch.stack([anchor, previous]), dim=-1)
    return -(similarities / 0.5).log_softmax(0)[0].mean()


class Moon(raysim.Algorithm):
    def init_client(self, weights):
        return weights

    def train_client(self, client, previous):
        others = client.module(client.weights), client.module(previous)

        def loss(module, batch):
            outputs, features = raysim.features(module, batch.inputs)
            with torch.no_grad():
                keys = [raysim.features(other, batch.inputs)[1] for other in others]
            return self.setup.task.mean_loss(outputs, batch.targets) + contrast(features, *keys)

        trained = client.train(loss=loss)
        return raysim.ClientUpdate(trained, trained.weights)


def test_moon_equals_a_plain_loop_and_is_not_fedavg(train, tmp_path):
    config, clients = vector_clients(tmp_path / "data")
    config |= {
        "rounds": 3,
        "model": f"{MODELS}:tanh64",
        "client": {"batch_size": 4, "lr": 0.3},
        "checkpoint.keep": "all",
    }
    run = train(config, {"algorithm": Moon})
    server = run.model(0)
    previous, sizes = [copy.deepcopy(server) for _ in clients], torch.tensor([len(x) for x, _ in clients])
    for number in (1, 2, 3):
        for client, (inputs, labels) in enumerate(clients):
            local = copy.deepcopy(server)
            optimizer = torch.optim.SGD(local.parameters(), 0.3)
            for rows in batches(len(inputs), 4, number, client):
                keys = [other[:2](inputs[rows]).detach() for other in (server, previous[client])]
                optimizer.zero_grad()
                loss = functional.cross_entropy(local(inputs[rows]), labels[rows])
                (loss + contrast(local[:2](inputs[rows]), *keys)).backward()
                optimizer.step()
            previous[client] = local
        assign(server, sum(size * flat(local) for size, local in zip(sizes, previous, strict=True)) / sizes.sum())
    torch.testing.assert_close(flat(run.model()), flat(server), rtol=0, atol=1e-10)
    assert (flat(run.model()) - flat(train(config).model())).abs().max() > 1e-3


class Vandal(raysim.Algorithm):
    def train_client(self, client, state):
        first, second = client.module(client.weights), client.module(client.weights)
        assert all(parameter.requires_grad for parameter in first.parameters())
        first.requires_grad_(False).train()
        for parameter in first.parameters():
            parameter.zero_()
        trained = client.train()
        assert not second.training
        assert torch.equal(flat(second), client.weights.parameters)
        return raysim.ClientUpdate(trained)


def weight_normed(input_shape, num_classes):
    """Cannot be deep-copied."""
    return nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(64, num_classes)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("model", ["mlp", weight_normed])
def test_what_is_done_to_a_lent_module_reaches_nothing_else(train, model):
    vandal = train(UNEQUAL, {"algorithm": Vandal, "model": model})
    same_path = {"model": model, "resources.path": vandal.settings["resources"]["path"]}
    assert outcome(vandal) == outcome(train(UNEQUAL, same_path))


class Nested(raysim.Algorithm):
    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train(loss=lambda module, batch: client.gradient().delta.sum()))


def test_training_inside_a_loss_is_refused(train):
    with pytest.raises(raysim.ConfigError, match=r"A loss called client\.train"):
        train(UNEQUAL, {"algorithm": Nested})


WHO = contextvars.ContextVar("who")


class SetsAContextVariable(raysim.Algorithm):
    def train_client(self, client, state):
        WHO.set(client.id)
        return raysim.ClientUpdate(client.train(), weight=WHO.get() + 1)


class UnderAutocast(raysim.Algorithm):
    def train_client(self, client, state):
        assert not torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=client.id == 2):
            return raysim.ClientUpdate(client.train())


@pytest.mark.parametrize("method", [SetsAContextVariable, UnderAutocast])
def test_clients_that_wait_for_each_other_do_not_disturb_each_other(train, method):
    overrides = {"algorithm": method, "model": dense}
    run = train(UNEQUAL, overrides)
    assert run.settings["resources"]["path"] == "low_rank"
    assert_equal_runs(run, train(UNEQUAL, overrides | {"resources.path": "plain"}))


def test_an_exception_names_its_client_and_unwinds_the_others(train):
    begun, ended = [], []

    class Failing(raysim.Algorithm):
        def train_client(self, client, state):
            begun.append(client.id)
            try:
                trained = client.train()
                assert client.id != 2
            finally:
                ended.append(client.id)
            return raysim.ClientUpdate(trained)

    with pytest.raises(raysim.TrainingError, match="in round 1, on client 2"):
        train(UNEQUAL, {"algorithm": Failing, "server.cohort": 5})
    assert sorted(begun) == sorted(ended) == [0, 0, 1, 2, 3, 4]


class NeedsARealRound(raysim.Algorithm):
    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train(lr=0.1 / client.round))


class UntilTheLossFalls(raysim.Algorithm):
    def train_client(self, client, state):
        trained = client.train()
        while trained.loss == 1:
            trained = client.train(trained.weights)
        return raysim.ClientUpdate(trained)


def test_the_trial_visit_neither_stops_a_run_nor_hangs(train):
    run = train(UNEQUAL, {"algorithm": NeedsARealRound})
    assert run.settings["resources"]["path"] == "plain"
    assert "ZeroDivisionError" in run.notices[0]
    assert train(UNEQUAL, {"algorithm": UntilTheLossFalls}).settings["resources"]["path"] == "compiled_low_rank"


def test_groups_are_smaller_where_waiting_clients_hold_large_vectors(train):
    def wide(input_shape, num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 2**14), nn.Linear(2**14, num_classes))

    bare, stateful = (train(UNEQUAL, {"model": wide, "rounds": 0, "algorithm": name}) for name in ("fedopt", "feddyn"))
    assert bare.settings["resources"]["group_clients"] == 128
    assert stateful.settings["resources"]["group_clients"] == 2**26 // bare.record["parameters"] < 128


class UploadsItAll(raysim.Algorithm):
    def train_client(self, client, state):
        trained = client.train()
        return raysim.ClientUpdate(trained, upload=pickle.loads(pickle.dumps(dataclasses.replace(trained, loss=0.0))))

    def update_server(self, round, state):
        for trained in round.uploads.values():
            torch.testing.assert_close(trained.delta, round.weights.parameters - trained.weights.parameters)
        return raysim.ServerUpdate(round.weights.parameters - round.mean_delta)


def test_a_result_can_be_replaced_pickled_and_uploaded(train):
    own, built_in = (train(UNEQUAL, {"algorithm": name, "model": dense}) for name in (UploadsItAll, "fedopt"))
    torch.testing.assert_close(flat(own.model()), flat(built_in.model()), rtol=0, atol=1e-12)


@pytest.mark.parametrize("optimizer", ["nova", "gd"])
def test_an_optimizer_that_the_method_does_not_carry_out_is_refused(train, optimizer):
    class Allowing(FedAvg):
        traits = raysim.Traits(("sgd", optimizer), ("sgd",))

    with pytest.raises(raysim.ConfigError, match=r"client\.optimizer: .*Allowing"):
        train(UNEQUAL, {"algorithm": Allowing, "client.optimizer": optimizer})
    assert not train(UNEQUAL, {"client.optimizer": optimizer}).notices


@pytest.mark.parametrize("name", ["local_loss", "test_accuracy", "round", "pairwise_cosine", "clipped_share"])
def test_a_metric_with_a_taken_name_is_renamed_in_every_round(train, name):
    class Reporting(raysim.Algorithm):
        def train_client(self, client, state):
            return raysim.ClientUpdate(client.train(), metrics={name: 0.125, "train_steps": 2})

    overrides = {
        "privacy.noise_multiplier": 0.1,
        "privacy.seed": 0,
        "diagnostics.every": 0,
        "server.cohort": 5,
        "rounds": 3,
    }
    run = train(UNEQUAL, overrides | {"algorithm": Reporting})
    model, rows = outcome(run)
    assert [(row.pop(f"method_{name}"), row.pop("train_steps")) for row in rows[1:]] == [(0.125, 2)] * 3
    assert (model, rows) == outcome(train(UNEQUAL, overrides))
    assert run.notices == [f"The method's metric {name} is recorded as method_{name}, since that name is taken."]
