"""A user's method, stage, rule or schedule gets what it asks for, or an error."""

from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn import functional

import raysim
from tests.support import MODELS, flat, vector_clients


@pytest.fixture
def small(train, tmp_path):
    """Runs one round of full-batch steps in float64, on clients of 3, 8, 13 and 5 examples."""
    config = vector_clients(tmp_path / "data")[0] | {"rounds": 1, "model": f"{MODELS}:tanh64"}
    config |= {"client": {"batch_size": "full", "lr": 0.1}, "resources.path": "plain"}

    def run(overrides):
        return train(config, overrides)

    return run


def method_of(visit):
    class Own(raysim.Algorithm):
        def train_client(self, client, state):
            return raysim.ClientUpdate(visit(client))

    return Own


FedAvg = method_of(lambda client: client.train())


def all_ones(client):
    return client.weights.with_parameters(torch.ones_like(client.weights.parameters))


def replace_weights(client):
    return replace(client.train(), weights=all_ones(client))


def replace_delta(client):
    return replace(client.train(), delta=client.weights.parameters - 1)


def replace_both_alike(client):
    return replace(client.train(), weights=all_ones(client), delta=client.weights.parameters - 1)


def replace_weights_and_then_delta(client):
    trained = replace(client.train(), weights=client.weights.with_parameters((client.weights.parameters + 1) / 2))
    return replace(trained, delta=2 * trained.delta)


def take_another_results_weights(client):
    unmoved = client.train(all_ones(client), lr=0)
    return replace(client.train(), weights=unmoved.weights)


def edit_weights(client):
    trained = client.train()
    trained.weights.parameters.fill_(1)
    return trained


def edit_weights_through_data(client):
    trained = client.train()
    assert trained.delta.any()
    trained.weights.parameters.data.fill_(1)
    return trained


def edit_delta(client):
    trained = client.train()
    trained.delta.copy_(trained.weights.parameters + trained.delta - 1)
    return trained


def build_by_hand(client):
    return raysim.Trained(all_ones(client), None, 1, 1.0, raysim.Moments())


@pytest.mark.parametrize("path", ["plain", "low_rank"])
@pytest.mark.parametrize(
    "visit",
    [
        replace_weights,
        replace_delta,
        replace_both_alike,
        replace_weights_and_then_delta,
        take_another_results_weights,
        edit_weights,
        edit_weights_through_data,
        edit_delta,
        build_by_hand,
    ],
)
def test_whichever_of_weights_and_delta_was_changed_is_sent(small, visit, path):
    parameters = flat(small({"algorithm": method_of(visit), "resources.path": path}).model())
    torch.testing.assert_close(parameters, torch.ones_like(parameters), rtol=0, atol=1e-12)


def loop_without_end(client):
    for _ in client.shuffled(100):
        pass


def set_batch_size(client):
    client.batch_size = 2


@pytest.mark.parametrize(
    ("visit", "message"),
    [
        (lambda client: replace(client.train(), weights=all_ones(client), delta=all_ones(client).parameters), "contra"),
        (lambda client: raysim.Trained(all_ones(client), client.train().delta, 1, 1.0, raysim.Moments()), "contra"),
        (lambda client: replace(client.train(), delta=torch.ones(1)), r"Trained\.delta must be one vector of 43"),
        (lambda client: replace(client.train(), weights=all_ones(client).parameters), r"must be raysim\.Weights"),
        (lambda client: client.train(data=client.subset([])), "data= holds no examples"),
        (lambda client: client.train(anchor=client.weights.parameters), "anchor has no effect without mu"),
        (loop_without_end, r"client\.shuffled never ends"),
        (set_batch_size, "batch_size"),
    ],
)
def test_what_has_no_clear_meaning_is_an_error(small, visit, message):
    with pytest.raises(raysim.RaysimError, match=message):
        small({"algorithm": method_of(visit)})


def test_shuffled_batches_have_the_length_that_is_asked_for(small):
    def visit(client):
        assert sum(map(len, client.shuffled(2, epochs=3))) == 3 * client.examples
        assert len(list(client.shuffled(2, steps=9))) == len(list(islice(client.shuffled(2), 9))) == 9
        assert len(client.subset(torch.arange(client.examples) < 2)) == 2
        return client.train()

    torch.testing.assert_close(flat(small({"algorithm": method_of(visit)}).model()), flat(small({}).model()))


def cross_entropy(outputs, batch):
    return functional.cross_entropy(outputs, batch.targets)


class TrainsOnTheServer(FedAvg):
    server_trains = True

    def update_server(self, round, state):
        return raysim.ServerUpdate(round.public.train(epochs=20).weights)


@pytest.mark.parametrize(
    "method",
    [
        TrainsOnTheServer,
        method_of(lambda client: client.train(data=client.public(), epochs=20)),
        method_of(lambda client: client.train(data=client.public(), epochs=20, output_loss=cross_entropy)),
        method_of(lambda client: client.train(data=client.public(200), epochs=20, output_loss=client.mean_loss)),
    ],
)
def test_public_examples_have_their_own_labels(train, method):
    config = {"rounds": 1, "model": "linear", "client.lr": 0.1, "data.public": 0.2, "server.cohort": 1}
    assert train(config, {"algorithm": method}).final["test_accuracy"] > 0.85


def test_class_weights_that_a_loss_leaves_out_are_refused(small):
    careless = method_of(lambda client: client.train(output_loss=cross_entropy))
    with pytest.raises(raysim.ConfigError, match=r"client\.class_weights: it would be ignored"):
        small({"algorithm": careless, "client.class_weights": "balanced"})


def test_a_backdoor_that_would_miss_a_methods_own_loop_is_refused(train):
    def visit(client):
        next(client.batches())
        return build_by_hand(client)

    with pytest.raises(raysim.ConfigError, match=r"adversary: Backdoor acts on calls of client\.train"):
        train({"rounds": 1, "data.limit": 20, "algorithm": method_of(visit), "adversary": "backdoor"})


class CountsOnSelf(FedAvg):
    def train_client(self, client, state):
        if client.round == 2:
            self.visits = getattr(self, "visits", 0) + 1
        return super().train_client(client, state)


class DrawsOnSelf(FedAvg):
    def check_model(self, module):
        self.rng = np.random.default_rng(0)

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train(), scale=self.rng.random())


class KeepsMomentumOnSelf(FedAvg):
    def check_model(self, module):
        self.momentum = torch.zeros(43, dtype=torch.float64)

    def update_server(self, round, state):
        return raysim.ServerUpdate(round.weights.parameters - self.momentum.add_(round.mean_delta))


class RememberingRule(raysim.Aggregator):
    def combine(self, updates, state, at):
        self.last = updates.mean
        return updates.mean, None


class RememberingStage(raysim.Stage):
    def __init__(self, settings, federation):
        super().__init__(settings, federation)
        self.errors = {}

    def on_client(self, update, state, at):
        self.errors[at.client] = update.delta.dense()
        return update, None


class RememberingSchedule(raysim.Schedule):
    turn = 0

    def plan(self, outlook, state):
        self.turn += 1
        return raysim.Plan.of([self.turn]), None


@pytest.mark.parametrize(
    ("overrides", "attribute"),
    [
        ({"algorithm": CountsOnSelf, "resources.path": "low_rank"}, "visits"),
        ({"algorithm": DrawsOnSelf}, "rng"),
        ({"algorithm": KeepsMomentumOnSelf}, "momentum"),
        ({"aggregation": RememberingRule}, "last"),
        ({"compression": RememberingStage}, "errors"),
        ({"selection": RememberingSchedule, "devices.up": 1}, "turn"),
    ],
)
def test_state_on_self_is_refused(small, overrides, attribute):
    with pytest.raises(raysim.ConfigError, match=rf"changes self\.{attribute} during the run"):
        small(overrides | {"rounds": 2})


def test_helpers_and_cached_values_are_no_mistake(small):
    class Tidy(raysim.Algorithm):
        @cached_property
        def factor(self):
            return torch.tensor(1.0)

        def aggregate(self, round):
            return self.factor * round.mean_delta

        def train_client(self, client, state):
            return raysim.ClientUpdate(client.train())

        def update_server(self, round, state):
            return raysim.ServerUpdate(round.weights.parameters - self.aggregate(round))

    assert flat(small({"algorithm": Tidy}).model()).equal(flat(small({}).model()))


def unused(*arguments):
    raise AssertionError


@pytest.mark.parametrize(
    ("section", "base", "members", "message"),
    [
        ("algorithm", FedAvg, {"update_sever": unused}, "Did you mean update_server"),
        ("algorithm", FedAvg, {"server_update": unused}, "Did you mean update_server"),
        ("algorithm", FedAvg, {"send": "body"}, "Did you mean sends"),
        ("algorithm", FedAvg, {"aggregate_fit": unused}, "Override update_server"),
        ("algorithm", FedAvg, {"reply_to_all": unused}, "lacks ask_client"),
        ("compression", raysim.Stage, {"on_clients": unused}, "Did you mean on_client"),
        ("compression", raysim.Stage, {"compress": unused}, r"raysim\.Compressor"),
        ("aggregation", raysim.Aggregator, {"combine": unused, "init": unused}, "a rule has init_server"),
    ],
)
def test_a_hook_that_would_never_be_called_is_refused(section, base, members, message):
    with pytest.raises(raysim.ConfigError, match=f"raysim would never .*{message}"):
        raysim.load_config({section: type("Own", (base,), members)})


def test_a_server_rule_from_a_mixin_does_not_ignore_the_servers_learning_rate():
    class OwnServer:
        update_server = unused

    with pytest.raises(raysim.ConfigError, match=r"server\.lr"):
        raysim.load_config({"algorithm": type("Own", (OwnServer, FedAvg), {}), "server.lr": 0.5})


def test_the_first_phase_has_the_servers_reply_and_the_adversarys_labels(small):
    class Asking(raysim.Algorithm):
        def ask_client(self, client, state):
            return client.reply, client.class_counts

        def train_client(self, client, state):
            reply, counts = client.message[client.id]
            assert reply == client.reply == (client.id if client.round > 1 else None)
            assert counts.equal(client.class_counts)
            return raysim.ClientUpdate(client.train())

        def update_server(self, round, state):
            return raysim.ServerUpdate(round.weights, replies={client: client for client in round.cohort})

    assert small({"algorithm": Asking, "adversary": {"kind": "label_flip", "share": 0.75}, "rounds": 2}).adversaries


class RemembersItsAnswer(FedAvg):
    def init_client(self, weights):
        return {"answer": 0.0}

    def ask_client(self, client, state):
        state["answer"] = client.loss()


class RepliesToNobody(FedAvg):
    def update_server(self, round, state):
        return raysim.ServerUpdate(round.weights, replies={"0": 1})


class Discounting(raysim.Schedule):
    def plan(self, outlook, state):
        return raysim.Plan([raysim.Visit(0, discount=0.5)]), None

    def close(self, outlook, delta, losses, state):
        return delta.mean(), None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm": RemembersItsAnswer}, "ask_client changes the client's state"),
        ({"algorithm": RepliesToNobody}, "replies to '0'"),
        ({"selection": Discounting}, r"Discounting\.close must return a delta"),
        ({"selection": Discounting, "asynchrony": "fedasync"}, "raysim sets each visit's version and discount"),
    ],
)
def test_a_value_that_would_be_dropped_is_an_error(small, overrides, message):
    with pytest.raises(raysim.ConfigError, match=message):
        small(overrides)


def test_statistics_follow_a_weight_of_zero_and_a_stage_that_sends_none(small):
    class OnlyTheFirst(raysim.Algorithm):
        def train_client(self, client, state):
            return raysim.ClientUpdate(client.train(), weight=float(client.id == 0))

    class First(raysim.Schedule):
        def plan(self, outlook, state):
            return raysim.Plan.of([0]), None

    class Withholding(raysim.Stage):
        def on_client(self, update, state, at):
            return replace(update, statistics=None), None

    def variances(overrides):
        return small(overrides | {"model": f"{MODELS}:batch_norm64"}).model()[1].running_var

    torch.testing.assert_close(variances({"algorithm": OnlyTheFirst}), variances({"selection": First}))
    assert variances({"compression": Withholding}).tolist() == [1] * 5
