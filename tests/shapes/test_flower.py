import subprocess
import sys

import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp import strategy

import raysim
from tests.support import MODELS, StopAfter, flat, outcome


def flower(make, **options):
    return {"algorithm": {"name": "flower", "strategy": make, "options": options}}


@pytest.mark.parametrize(
    ("make", "options", "ours"),
    [
        (strategy.FedAvg, {}, {}),
        ("FedMedian", {}, {"aggregation": "median"}),
        (strategy.FedProx, {"proximal_mu": 0.5}, {"client.optimizer": "proximal", "client.mu": 0.5}),
        (strategy.FedAvgM, {"server_momentum": 0.9}, {"server.optimizer": "momentum"}),
    ],
)
def test_flowers_strategies_give_raysims_models(train, vectors, make, options, ours):
    config, _ = vectors()
    run = train(config | flower(make, **options), {"client.batch_size": 3})
    expected = train(config, {"client.batch_size": 3} | ours)
    torch.testing.assert_close(flat(run.model()), flat(expected.model()), rtol=0, atol=1e-12)
    assert run.metrics[["bytes_up", "bytes_down"]].equals(expected.metrics[["bytes_up", "bytes_down"]])


def test_buffers_go_through_the_strategy_on_the_fast_path(train):
    config = ["quickstart", {"rounds": 2, "model": "tiny_cnn_bn", "server.cohort": 1.0}]
    run, expected = train([*config, flower(strategy.FedAvg)]), train(config)
    assert run.config.resources.path == expected.config.resources.path
    for name, tensor in run.model().state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, expected.model().state_dict()[name], rtol=0, atol=1e-4)


def test_flowers_fedadam_on_the_worked_example(train, quadratic):
    run = train(quadratic([0, 1], steps=[1, 4]) | flower(strategy.FedAdam), {"rounds": 1})
    assert run.model().x.item() == pytest.approx(1.928387, abs=6e-7)


class Halving(strategy.FedAvg):
    """Sends a learning rate of its own, and skips the second round's step."""

    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord({"lr": 0.5 / server_round}), grid)

    def aggregate_train(self, server_round, replies):
        return (None, None) if server_round == 2 else super().aggregate_train(server_round, replies)


def test_a_strategy_sets_the_learning_rate_and_may_leave_the_model(train, quadratic):
    run = train(quadratic([0, 1]) | flower(Halving), {"rounds": 3})
    assert [run.model(number).x.item() for number in (1, 2, 3)] == pytest.approx([1.25, 1.25, 1.125])
    assert "the strategy returned no model" in " ".join(run.notices)
    assert run.metrics.flower_train_loss[1] == pytest.approx(1.25)


def test_a_strategy_from_a_file_draws_seeded_cohorts_and_replays_on_a_resume(train, vectors, tmp_path):
    source = "from flwr.serverapp.strategy import FedAdam\ndef make():\n    return FedAdam(fraction_train=0.5)\n"
    (tmp_path / "mine.py").write_text(source)
    config = vectors()[0] | flower(f"{tmp_path}/mine.py:make") | {"rounds": 5, "devices": {"seconds_per_example": 1}}
    whole = train(config)
    assert len({tuple(cohort) for cohort in whole.metrics.cohort[1:]}) > 1
    assert all(len(cohort) == 3 for cohort in whole.metrics.cohort[1:])
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(3))
    assert outcome(raysim.resume(tmp_path / "stopped", progress=False, report=False)) == outcome(whole)


class Chatty(strategy.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord({"local-epochs": 3}), grid)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"algorithm.strategy": None}, "algorithm.strategy: should be file.py:name"),
        ({"algorithm.strategy": f"{MODELS}:Path"}, "algorithm.strategy"),
        ({"algorithm.strategy": Chatty}, "'local-epochs', which raysim's clients would ignore"),
        ({"algorithm.options": {"fraction_fit": 0.5}}, "algorithm.options.*fraction_fit"),
        ({"compression": "sign"}, "aggregates it"),
        ({"aggregation": "median"}, "aggregates it"),
        ({"privacy": {"noise_multiplier": 1, "clip": 1, "assume_public": True}}, "flower"),
        ({"selection": "by_size"}, "chooses its own clients"),
        ({"asynchrony": "fedasync"}, "(?i)flower"),
        ({"server.cohort": 2}, "server.cohort"),
    ],
)
def test_what_a_strategy_cannot_do_is_refused(train, vectors, overrides, reason):
    with pytest.raises(raysim.ConfigError, match=reason):
        train(vectors()[0] | flower(strategy.FedAvg), overrides)


@pytest.mark.slow
def test_a_run_with_flower_connects_to_nothing(tmp_path):
    script = f"""
import sys
calls = []
sys.addaudithook(lambda event, arguments: event in ("socket.connect", "socket.getaddrinfo") and calls.append(arguments))
import raysim
from flwr.serverapp.strategy import FedAvg
algorithm = {{"name": "flower", "strategy": FedAvg}}
raysim.run("quickstart", {{"rounds": 1, "algorithm": algorithm, "resources.workers": 0}}, out={str(tmp_path / "run")!r})
assert not calls, calls
"""
    subprocess.run([sys.executable, "-c", script], check=True)
