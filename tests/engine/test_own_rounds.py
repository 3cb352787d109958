"""Methods that write their own round, from public names alone, against plain loops and closed forms."""

import ast
import copy
import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant

import raysim
from raysim.runs.checkpoints import Checkpoints
from tests import reference
from tests.fixed_updates import QUIET
from tests.support import MODELS, ROOT, StopAfter, flat, outcome, vector_clients
from tests.updates.points import aggregates, sending

TWO_LEVEL = f"{ROOT}/examples/two_level.py:TwoLevel"
RING = f"{ROOT}/examples/ring_gossip.py:RingGossip"
SIZES = (3, 8, 13, 5, 4)
PARAMETERS = 15
NOISE = {"privacy.noise_multiplier": 2, "privacy.seed": 0}


@pytest.fixture
def problem(train, tmp_path):
    """A config of two full-batch steps a visit, each client's data, and the initial model."""
    config, clients = vector_clients(tmp_path / "data", SIZES)
    config |= {"rounds": 3, "model": lambda input_shape, num_classes: torch.nn.Linear(4, 3, dtype=torch.float64)}
    config |= {"client": {"lr": 0.1, "epochs": 2, "batch_size": "full"}, "server.cohort": 1.0}
    return config, clients, train(config, {"rounds": 0}).model()


def trained_from(model, vector, data):
    model = copy.deepcopy(model)
    reference.assign(model, vector)
    everything = [slice(None)] * 2
    return flat(reference.local_training(model, data, everything, lambda parameters: torch.optim.SGD(parameters, 0.1)))


class TopFive:
    """Top-k with error feedback, for the plain loops."""

    def __init__(self, is_on):
        self.is_on = is_on
        self.errors = {}

    def __call__(self, client, delta):
        if not self.is_on:
            return delta
        wanted = delta + self.errors.get(client, 0)
        sent = wanted * (wanted.abs() >= wanted.abs().topk(5).values[-1])
        self.errors[client] = wanted - sent
        return sent


def compression(is_on):
    return {"compression": {"kind": "topk", "share": 0.33}} if is_on else {}


@pytest.mark.parametrize("name", [TWO_LEVEL, RING])
def test_the_examples_are_short_and_use_only_public_names(name):
    source = Path(name.rpartition(":")[0]).read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(source)))
    used = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "raysim"
    }
    assert used <= set(raysim.__all__)
    assert "from raysim" not in source
    assert source.count("\n") < 60


@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.parametrize("resources", [{}, {"resources.group_clients": 1, "resources.fan_in": 2}])
def test_two_level_fedavg_equals_a_plain_loop(train, problem, compresses, resources):
    config, clients, model = problem
    run = train(config, {"algorithm": TWO_LEVEL} | compression(compresses) | resources)

    x, compress = flat(model), TopFive(compresses)
    for _ in range(3):
        total = 0
        for members in ([0, 2, 4], [1, 3]):
            z, examples = x, sum(SIZES[i] for i in members)
            for _ in range(2):
                z = z - sum(SIZES[i] * compress(i, z - trained_from(model, z, clients[i])) for i in members) / examples
            total += examples * z
        x = total / sum(SIZES)
    torch.testing.assert_close(flat(run.model()), x, rtol=0, atol=1e-12)
    assert run.final["bytes_up"] == 2 * 5 * (5 * 12 if compresses else 8 * PARAMETERS)
    assert run.final["bytes_down"] == 2 * 5 * 8 * PARAMETERS


@pytest.mark.parametrize("compresses", [False, True])
def test_ring_gossip_equals_a_plain_loop(train, problem, compresses):
    config, clients, model = problem
    run = train(config, {"algorithm": RING} | compression(compresses))

    models, compress = [flat(model)] * 5, TopFive(compresses)
    for _ in range(3):
        mean = sum(models) / 5
        sent = [mean - compress(i, mean - trained_from(model, models[i], clients[i])) for i in range(5)]
        models = [(sent[i - 1] + sent[i] + sent[(i + 1) % 5]) / 3 for i in range(5)]
    torch.testing.assert_close(flat(run.model()), sum(models) / 5, rtol=0, atol=1e-12)
    assert run.final["bytes_up"] == 5 * 2 * (5 * 12 if compresses else 8 * PARAMETERS)


@pytest.mark.parametrize("name", [TWO_LEVEL, RING])
def test_an_own_round_is_bit_identical_on_ray_and_after_a_resume(warm_ray, train, tmp_path, name):
    config = {"base": "quickstart", "rounds": 3, "data.limit": 200, "model": f"{MODELS}:Noisy", "algorithm": name}
    config |= {"partition.clients": 6, "server.cohort": 4, "checkpoint.every": 1, "resources.group_clients": 2}
    config |= {"stages": [{"kind": "topk", "share": 0.1}, "qsgd"]}
    whole = train(config)
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(1))
    assert outcome(raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, **QUIET)) == outcome(whole)


def test_one_edge_round_is_fedavg_with_its_running_statistics(train):
    config = {"base": "quickstart", "rounds": 2, "data.limit": 200, "model": "tiny_cnn_bn", "partition.size_sigma": 1}
    flat_run = train(config, {"partition.kind": "dirichlet"})
    two_level = train(config, {"partition.kind": "dirichlet", "algorithm": {"name": TWO_LEVEL, "edge_rounds": 1}})
    torch.testing.assert_close(two_level.model().state_dict(), flat_run.model().state_dict(), rtol=1e-4, atol=1e-5)


def test_a_robust_rule_acts_at_each_edge(train, tmp_path):
    config = sending(tmp_path, [[1], [10], [2], [20], [9], [90]])
    run = train(config, {"algorithm": {"name": TWO_LEVEL, "edge_rounds": 1}, "aggregation": "median"})
    assert aggregates(run).tolist() == [[(2 + 20) / 2]]


class KeptModels(raysim.Algorithm):
    """Its state holds one object for all the clients that have not trained yet, which a resume reads as several."""

    def init_server(self, weights):
        return [weights] * self.setup.clients

    def visit(self, client, state):
        return raysim.ClientUpdate(client.train())

    def run_round(self, server, models):
        mean = server.train(self.visit, start=dict(enumerate(models))).means["server"].applied_to(server.weights)
        return raysim.ServerUpdate(mean, [mean if i in server.cohort else old for i, old in enumerate(models)])


def test_groups_follow_the_values_of_the_starting_models_and_so_survive_a_resume(train, tmp_path):
    config = {"base": "quickstart", "rounds": 3, "data.limit": 400, "partition.clients": 40, "server.cohort": 20}
    config |= {"algorithm": KeptModels, "checkpoint.every": 1}
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(1))
    assert outcome(raysim.resume(tmp_path / "stopped", {"algorithm.name": KeptModels}, **QUIET)) == outcome(
        train(config)
    )


class Counting(raysim.Algorithm):
    """Its first call sends no delta, and only counts in the clients' states."""

    def init_client(self, weights):
        return 0

    def count(self, client, visits):
        return raysim.ClientUpdate(state=visits + client.message, sums={"clients": 1})

    def tell(self, client, visits):
        return visits

    def train_client(self, client, visits):
        return raysim.ClientUpdate(client.train())

    def run_round(self, server, state):
        counted = server.train(self.count, 10)
        server.train(self.count, 1, clients=server.cohort[:1])
        told = server.gather(self.tell, None)
        metrics = {"counted": counted.sums["clients"], "named": len(counted.cohort), "first": told[0], "last": told[2]}
        return dataclasses.replace(self.update_server(server.train(self.train_client), state), metrics=metrics)


def test_a_delta_is_optional_and_later_calls_see_a_clients_new_state(train, tmp_path):
    run = train(sending(tmp_path, [[1], [2], [6]]), {"algorithm": Counting, "rounds": 2})
    assert [run.final[key] for key in ("counted", "named", "first", "last")] == [3, 3, 22, 20]
    assert aggregates(run).tolist() == [[3], [3]]
    assert run.final["bytes_up"] == 8 * (3 + 1 + 3 + 3)  # sums, sums, answers and deltas
    assert run.final["bytes_down"] == 8 * (3 + 3 + 1)  # the model once, and the messages


def repeating(calls, **attributes):
    def run_round(self, server, state):
        weights = server.weights
        for _ in range(calls(server.round) if callable(calls) else calls):
            results = server.train(self.train_client, start=weights)
            weights = weights.with_parameters(weights.parameters - results.mean_delta)
        return raysim.ServerUpdate(weights)

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())

    return type("Repeating", (raysim.Algorithm,), {"run_round": run_round, "train_client": train_client, **attributes})


def opacus_epsilon(multiplier, rate, steps):
    accountant = RDPAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(1e-5)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_every_train_call_is_accounted_and_gets_noise_of_its_own(train, tmp_path):
    config = sending(tmp_path, [[0] * 2000] * 4) | NOISE | {"rounds": 2, "server.cohort": 2, "algorithm": repeating(4)}
    run = train(config)
    # Four releases from one sample of clients are one release with half the noise.
    assert run.final["epsilon"] == pytest.approx(opacus_epsilon(1, 0.5, 2))
    assert np.std(aggregates(run)) == pytest.approx(2 * 4**0.5 / 2, rel=0.05)
    at_client = train(config, {"privacy.noise_at": "client"})
    assert at_client.final["epsilon"] == pytest.approx(opacus_epsilon(2, 1, 8))
    fitted = train(config, {"privacy.noise_multiplier": None, "privacy.epsilon": 5})
    assert 4.98 < fitted.final["epsilon"] <= 5


def test_a_round_with_more_calls_than_were_accounted_is_refused(train, tmp_path):
    config = sending(tmp_path, [[0]] * 4) | NOISE | {"rounds": 2}
    with pytest.raises(raysim.ConfigError, match=r"round 2 trains a client more often than the 1 .* train_calls"):
        train(config, {"algorithm": repeating(lambda number: max(1, number))})
    declared = train(config, {"algorithm": repeating(lambda number: max(1, number), train_calls=2)})
    assert declared.final["epsilon"] == train(config, {"algorithm": repeating(2)}).final["epsilon"]


def test_the_clock_times_each_call(train, tmp_path):
    config = sending(tmp_path, [[1], [2]], sizes=[3, 5])
    run = train(config, {"algorithm": repeating(3), "devices": {"seconds_per_example": 1, "up": 8, "down": 4}})
    assert run.final["sim_seconds"] == 3 * (2 + 5 + 1)


def method(run_round, **attributes):
    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())

    def step(self, server, state):
        run_round(self, server)
        return self.update_server(server.train(self.train_client), state)

    members = {"run_round": step, "train_client": train_client, "size": lambda self, client, state: client.examples}
    return type("Own", (raysim.Algorithm,), members | attributes)


def late(action):
    """Acts only in round 2, where no dry run sees it, and hides the refusal."""

    def run_round(self, server):
        try:
            if server.round == 2:
                action(self, server)
        except raysim.ConfigError:
            pass

    return method(run_round)


def sending_to(to):
    return method(lambda *_: None, train_client=lambda self, client, state: raysim.ClientUpdate(client.train(), to=to))


def naming_models(models):
    return method(lambda *_: None, models=lambda self: models)


class Relay(raysim.Algorithm):
    """The model goes from one client to the next."""

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())

    def run_round(self, server, state):
        weights = server.weights
        for client in torch.tensor(server.cohort):
            weights = (
                server.train(self.train_client, start=weights, clients=[client]).means["server"].applied_to(weights)
            )
        return raysim.ServerUpdate(weights)


NO_DELTA = method(lambda *_: None, train_client=lambda self, client, state: raysim.ClientUpdate())
CLIENT_NOISE = NOISE | {"privacy.noise_at": "client"}


@pytest.mark.parametrize(
    ("algorithm", "overrides", "reason"),
    [
        (method(lambda self, server: server.gather(self.size)), NOISE, "privacy: Own asks its clients"),
        (late(lambda self, server: server.gather(self.size)), CLIENT_NOISE, "privacy: Own asks its clients"),
        (late(lambda self, server: server.gather(self.size)), NOISE | {"privacy.unit": "example"}, "Own asks"),
        (late(lambda self, server: server.gather_pooled(self.size)), NOISE, "measures the clients' statistics"),
        (late(lambda self, server: server.cohort), NOISE, "cohort kept secret"),
        (NO_DELTA, CLIENT_NOISE, "each must send one"),
        (NO_DELTA, {"compression": "half"}, "sends no update"),
        (sending_to(1), CLIENT_NOISE, "fixed_destinations"),
        (RING, NOISE, "one sum at the server"),
        (TWO_LEVEL, {"secure": True}, "several sums"),
        (TWO_LEVEL, {"aggregation": "centered_clipping"}, "follows one aggregate"),
        (TWO_LEVEL, {"asynchrony.kind": "fedbuff", "server.cohort": None}, "server step of its own"),
        (repeating(2), NOISE | {"privacy.mechanism": "tree"}, "one update a pass"),
        (late(lambda self, server: server.weights.parameters.add_(1)), {"devices.up": 1}, "server.weights in place"),
        (late(lambda self, server: server.train(self.train_client, clients=0)), {}, "takes a list"),
        (sending_to([0, 1]), {}, "as a dict of their weights"),
        (Relay, {"secure": True}, "one at a time"),
        (Relay, {"adversary": {"kind": "ipm", "share": 0.4}}, "only some of the cohort"),
        (Relay, NOISE, "cohort kept secret|calls only some"),
        (naming_models({"global": lambda **_: None, "other": "linear"}), {"model": "mlp"}, "as model.name"),
        (naming_models({"global": "mlp", "other": f"{MODELS}:Noisy"}), {"model": "mlp"}, "Import the function"),
        (naming_models({"global": "linear"}), {}, "model.name: it would be ignored"),
        (sending_to(1), {}, "reads round.means"),
        (sending_to(1.5), {}, "whole number or a text"),
        (sending_to({1: -1}), {}, "a number from 0"),
        (method(lambda self, server: server.train(lambda client, state: None)), {}, "a method of its own"),
        (late(lambda self, server: server.train(self.train_client, start={0: server.weights})), {}, "for client 1"),
        (late(lambda self, server: server.train(self.train_client, start=server.weights.parameters)), {}, "Weights"),
        (late(lambda self, server: server.train(self.train_client, clients=[7])), {}, "names 7"),
        (late(lambda self, server: server.train(self.train_client, model="big")), {}, "models has no 'big'"),
        (type("Own", (raysim.Algorithm,), {"run_round": lambda *_: None}), {}, "must take|must return"),
    ],
)
def test_an_unsound_or_mistaken_round_is_refused_with_the_reason(train, tmp_path, algorithm, overrides, reason):
    config = sending(tmp_path, [[1], [2], [3]]) | {"rounds": 2, "algorithm": algorithm} | overrides
    with pytest.raises(raysim.ConfigError, match=reason):
        train({key: value for key, value in config.items() if value is not None})


def test_noise_at_the_clients_goes_with_edge_servers(train, tmp_path):
    config = sending(tmp_path, [[0] * 2000] * 4) | CLIENT_NOISE | {"algorithm": TWO_LEVEL}
    assert np.std(aggregates(train(config))) == pytest.approx(2 * (2 / 4) ** 0.5, rel=0.05)


class TwoModels(raysim.Algorithm):
    """FedAvg on the run's model, and beside it on a second one that the server keeps in its state."""

    def models(self):
        return {"global": "mlp", "small": "linear"}

    def init_server(self, weights):
        return self.initial_weights("small")

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())

    def run_round(self, server, small):
        small = server.train(self.train_client, start=small, model="small").means["server"].applied_to(small)
        large = server.train(self.train_client).means["server"].applied_to(server.weights)
        return raysim.ServerUpdate(large, small, metrics={"values": server.on_worker(self.count_values, small)})

    def count_values(self, worker, small):
        return sum(parameter.numel() for parameter in worker.module(small, "small").parameters())

    def evaluated_models(self, weights, small):
        yield raysim.Candidate(weights)
        yield raysim.Candidate(small, "small", model="small")


def test_a_method_trains_and_scores_its_models_by_name(train):
    config = {"base": "quickstart", "rounds": 2, "data.limit": 200, "client.batch_size": "full"}
    both = train(config, {"algorithm": TwoModels})
    alone = {name: train(config, {"model": name}) for name in ("mlp", "linear")}
    assert both.final["small_test_loss"] == pytest.approx(alone["linear"].final["test_loss"], rel=1e-5)
    assert both.final["test_loss"] == pytest.approx(alone["mlp"].final["test_loss"], rel=1e-5)
    assert both.final["bytes_up"] == sum(run.final["bytes_up"] for run in alone.values())
    assert both.final["values"] == len(Checkpoints(alone["linear"].directory.checkpoints).weights(2).parameters)


def test_a_further_model_costs_its_bytes_without_a_start(train):
    def train_small(self, server):
        server.train(self.train_client, model="small")

    run = train("quickstart", {"rounds": 1, "algorithm": method(train_small, models=TwoModels.models)})
    assert run.final["bytes_up"] == run.final["bytes_down"] == 5 * 4 * (55210 + 650)


def test_in_a_relay_each_client_ends_after_those_before_it(train, tmp_path):
    config = sending(tmp_path, [[1], [2], [4]], sizes=[10, 14, 18]) | {"algorithm": Relay}
    run = train(config, {"devices.seconds_per_example": 1, "selection.deadline": 30})
    assert [entry[2:] for entry in run.final["timeline"]] == [[10, "arrived"], [24, "arrived"], [30, "late"]]
    assert aggregates(run).tolist() == [[pytest.approx(1 + 2, abs=1e-12)]]


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_a_relay_is_charged_one_release_a_client(train, tmp_path):
    run = train(sending(tmp_path, [[0]] * 3) | CLIENT_NOISE | {"algorithm": Relay, "rounds": 2})
    assert run.final["epsilon"] == pytest.approx(opacus_epsilon(2, 1, 2))


def test_the_mean_delta_is_that_of_the_edges_where_the_server_gets_none(train, tmp_path):
    class Edges(Relay):
        def train_client(self, client, state):
            return raysim.ClientUpdate(client.train(), to=client.id % 2)

        def run_round(self, server, state):
            return raysim.ServerUpdate(server.weights.parameters - server.train(self.train_client).mean_delta)

    run = train(sending(tmp_path, [[1], [2], [4]], sizes=[1, 2, 5]), {"algorithm": Edges})
    assert aggregates(run)[0] == pytest.approx([(1 + 4 + 20) / 8])


def test_bare_parameters_never_get_the_running_statistics_of_only_some_clients(train):
    class BareRelay(Relay):
        def run_round(self, server, state):
            return raysim.ServerUpdate(super().run_round(server, state).model.parameters)

    config = {"base": "quickstart", "rounds": 1, "data.limit": 100, "algorithm": BareRelay}
    with pytest.raises(raysim.ConfigError, match="last call's clients alone"):
        train(config, {"model": "tiny_cnn_bn"})


def test_a_mean_of_edges_leaves_the_unsent_part_exactly_as_it_was(train):
    body_only = type("BodyOnly", (runpy.run_path(TWO_LEVEL.rpartition(":")[0])["TwoLevel"],), {"sends": "body"})
    config = {"base": "quickstart", "data.limit": 100, "algorithm": {"name": body_only, "edges": 3}}
    before, after = (flat(train(config, {"rounds": rounds}).model()) for rounds in (0, 2))
    assert after[-2010:].equal(before[-2010:])
    assert not after[:-2010].equal(before[:-2010])


class CountsInPlace(raysim.Algorithm):
    server_trains = True

    def init_server(self, weights):
        return {"rounds": torch.zeros(())}

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())

    def update_server(self, round, state):
        state["rounds"] += 1
        return raysim.ServerUpdate(round.weights, metrics={"counted": state["rounds"]})


def test_a_server_on_a_worker_keeps_a_state_that_it_has_changed_in_place(train, tmp_path):
    assert train(sending(tmp_path, [[1]]), {"algorithm": CountsInPlace, "rounds": 3}).final["counted"] == 3
