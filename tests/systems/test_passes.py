"""The simulated clock against closed forms. The clients have 3, 8, 13 and 5 examples, and each takes a second."""

import copy

import pytest
import torch
from torch.nn import functional

import raysim
from raysim.config.methods import BUILT_IN
from raysim.engine.preparation import prepare_data
from tests.methods import METHODS
from tests.support import MODELS, StopAfter, outcome, vector_clients


@pytest.fixture
def timed(train, tmp_path):
    config = vector_clients(tmp_path / "data")[0] | {"rounds": 1, "model": f"{MODELS}:tanh64"}
    config |= {"client.batch_size": 5, "devices.seconds_per_example": 1, "resources.path": "plain"}

    def run(overrides, **options):
        return train(config, overrides, **options)

    return run


def round_lengths(run):
    return run.metrics.sim_seconds.diff()[1:].tolist()


@pytest.mark.parametrize(
    ("overrides", "lengths"),
    [
        ({"algorithm": "moon"}, [13, 3 * 13, 3 * 13]),
        ({"algorithm": "fedntd"}, [2 * 13]),
        ({"algorithm": "fedproto"}, [2 * 13, 2 * 13]),
        # With no step in its fit the loss stands still, so the first fit takes 11 passes over 10 of 13 examples.
        ({"algorithm": {"name": "fedala", "lr": 1e-9}}, [13, 13 + 11 * 10, 13 + 10]),
        # Each of three steps takes two fresh batches, so that makes two epochs.
        ({"algorithm": "per_fedavg"}, [2 * 13]),
    ],
    ids=str,
)
def test_a_baselines_further_passes_take_time(timed, overrides, lengths):
    run = timed(overrides | {"rounds": len(lengths)})
    assert round_lengths(run) == lengths
    assert not [notice for notice in run.notices if "clock" in notice]


def train_longer_each_round(client):
    return client.train(epochs=max(1, client.round))


def train_in_many_calls(client):
    return [client.train() for _ in range(20)][-1]


def forward_twice(client):
    return client.train(loss=lambda module, batch: (batch.through(module) * batch.through(module)).mean())


def ask_a_copied_teacher(client):
    teacher = copy.deepcopy(client.module(client.weights))
    return client.train(output_loss=lambda outputs, batch: functional.mse_loss(outputs, teacher(batch.inputs)))


def call_layer_by_layer(client):
    first, second, third = client.module(client.weights)
    inputs = next(client.batches()).inputs
    for _ in range(3):
        third(second(first(inputs)))
    return client.train()


def train_in_an_own_loop(client):
    module = client.module(client.weights)
    for batch in client.shuffled(4, epochs=3):
        client.mean_loss(batch.through(module), batch).backward()
    return raysim.Trained(raysim.weights_of(module), None, 1, 1.0, raysim.Moments())


def evaluate_in_every_way(client):
    client.loss()
    client.logits()
    client.gradient(data=client.subset([0, 1]))
    return client.finetune(client.weights, 2, 0.1)


def method_of(visit):
    class Own(raysim.Algorithm):
        def train_client(self, client, state):
            return raysim.ClientUpdate(visit(client))

    return Own


@pytest.mark.parametrize(
    ("visit", "lengths"),
    [
        (train_longer_each_round, [13, 26, 39]),
        (train_in_many_calls, [20 * 13]),
        (forward_twice, [2 * 13]),
        (ask_a_copied_teacher, [2 * 13]),
        (call_layer_by_layer, [4 * 13]),
        (train_in_an_own_loop, [3 * 13]),
        (evaluate_in_every_way, [4 * 13 + 2]),
    ],
)
def test_a_users_passes_take_time(timed, visit, lengths):
    assert round_lengths(timed({"algorithm": method_of(visit), "rounds": len(lengths)})) == lengths


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_teacher_takes_time(timed):
    def scripted(input_shape, num_classes):
        return torch.jit.script(torch.nn.Linear(input_shape[0], num_classes))

    assert round_lengths(timed({"algorithm": "fedntd", "model": scripted})) == [2 * 13]


def test_further_passes_make_a_client_late_and_leave_it_no_state(timed):
    run = timed({"algorithm": "moon", "rounds": 3, "selection.deadline": 20})
    assert list(run.metrics.cohort[1:]) == [[0, 1, 2, 3], [0, 3], [0, 3]]
    assert run.final["wasted_examples"] == 3 * (8 + 13)
    assert sorted(path.stem for path in run.directory.client_state.glob("state-1-*")) == ["state-1-round-1"]


def test_under_asynchrony_a_visit_follows_the_one_that_waits_in_the_buffer(timed):
    run = timed({"algorithm": "moon", "asynchrony": {"kind": "fedbuff", "buffer": 4}, "rounds": 1})
    assert [span[:3] for span in run.final["timeline"]] == [[0, 0, 3], [3, 0, 5], [1, 0, 8], [0, 3, 12]]


def test_measuring_changes_no_bit_on_ray_or_after_a_stop(warm_ray, train, tmp_path):
    config = {"rounds": 3, "algorithm": "moon", "data.limit": 60, "partition.clients": 3, "checkpoint.every": 1}
    whole = train(config, {"devices.seconds_per_example": 1})
    assert outcome(whole)[0] == outcome(train(config))[0]
    with pytest.raises(KeyboardInterrupt):
        train(config, {"devices.seconds_per_example": 1}, out=tmp_path / "stopped", callback=StopAfter(1))
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, progress=False, report=False)
    assert outcome(resumed) == outcome(whole)


class AsksTheSmallestMost(raysim.Algorithm):
    def ask_client(self, client, state):
        return torch.tensor([client.loss() for _ in range(10 if client.examples == 3 else 1)], dtype=torch.float64)

    def reply_to_all(self, answers, state):
        return 1.0

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train())


def test_training_waits_for_the_slowest_answer(timed):
    run = timed({"algorithm": AsksTheSmallestMost, "devices.down": 8, "devices.up": 4})
    model_bytes = 344
    asking = model_bytes / 8 + 10 * 3 + 10 * 8 / 4
    assert round_lengths(run) == [asking + 8 / 8 + 13 + model_bytes / 4]


def test_a_schedule_pays_for_the_losses_that_it_reads(timed):
    class Polling(raysim.Schedule):
        def plan(self, outlook, state):
            outlook.losses([1, 2])
            return raysim.Plan.of([0]), None

    run = timed({"selection": Polling})
    assert (round_lengths(run), run.final["bytes_down"]) == ([13 + 3], 3 * 344)


DISTILLING = {"rounds": 2, "model": "linear", "data": {"limit": 20, "public": 0.02}, "partition.clients": 2}
DISTILLING |= {"algorithm": {"name": "feddf", "server_steps": 3, "server_batch_size": 4}}


@pytest.mark.parametrize(("server", "factor"), [(None, 2), (0.5, 0.5)])
def test_the_servers_training_takes_time(train, server, factor):
    run = train(DISTILLING, {"devices": {"seconds_per_example": 2, "server_seconds_per_example": server}})
    public = prepare_data(run.config).public.index.examples
    assert round_lengths(run) == [2 * 10 + factor * (2 * public + 3 * 4)] * 2


def test_a_server_step_that_ends_after_the_budget_does_not_count(train):
    run = train(DISTILLING, {"devices.seconds_per_example": 1, "stopping.sim_seconds": 15})
    assert list(run.metrics.sim_seconds) == [0, 15]
    assert run.final["test_loss"] == run.metrics.test_loss[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if BUILT_IN[name].load().fixed_work])
def test_a_baseline_with_fixed_work_keeps_to_its_forecast(train, method):
    """A visit that differed from the forecast would raise an error."""
    config = {"rounds": 2, "algorithm": method, "data": {"limit": 40, "public": 0.01}, "client.batch_size": 4}
    config |= {"partition": {"kind": "quantity", "sizes": [7, 13, 20]}, "heterogeneity.fraction": 0.5}
    config |= {"algorithm.server_model": "resnet11"} if method == "fedgkt" else {"model": "tiny_cnn_bn"}
    least_seconds = 2 if method == "split" else 2 * 20  # a front is only a share of the work
    assert (
        train(config, {"devices.seconds_per_example": 1, "evaluation.limit": 10}).final["sim_seconds"] >= least_seconds
    )


def test_a_false_promise_of_fixed_work_is_an_error(timed):
    class Promising(method_of(train_longer_each_round)):
        fixed_work = True

    with pytest.raises(raysim.ConfigError, match="Promising sets fixed_work, but in round 2"):
        timed({"algorithm": Promising, "rounds": 2})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"asynchrony": {"kind": "fedbuff", "buffer": 10**8}}, r"asynchrony\.buffer: .* at most 400"),
        ({"algorithm": {"name": "ifca", "clusters": 10**8}}, r"algorithm\.clusters: .* population of 4"),
        ({"algorithm": {"name": "pfedme", "inner_steps": 10**8}}, r"algorithm\.inner_steps"),
    ],
)
def test_a_count_that_would_never_end_is_refused(timed, overrides, message):
    with pytest.raises(raysim.ConfigError, match=message):
        timed(overrides)
