"""Each shape has the same bits for any number of workers, after a stop, and when a round has to be repeated."""

import pytest
from flwr.serverapp.strategy import FedYogi

import raysim
from raysim.engine.faults import ResultsLostError
from raysim.engine.server.round_server import RoundServer
from tests.support import StopAfter, outcome

BASE = {"rounds": 4, "data": {"source": "digits", "limit": 300}, "model": "tiny_cnn_bn", "checkpoint.every": 1}
BASE |= {"devices.seconds_per_example": {"median": 0.01, "sigma": 1}}
CLIENTS = {"partition.clients": 6, "resources.group_clients": 2}
SHAPES = {
    "hierarchy": CLIENTS | {"hierarchy": {"edges": 2, "rounds": 2}, "server.cohort": 4, "compression": "topk"},
    "gossip": CLIENTS | {"algorithm": {"name": "gossip", "topology": "regular", "redraw": True, "tracking": True}},
    "choco": CLIENTS
    | {"algorithm": {"name": "gossip", "step": 0.3}, "compression": "qsgd", "devices.availability": 0.7},
    "split": CLIENTS | {"algorithm": {"name": "split", "mode": "shared", "shuffle": True}, "server.cohort": 3},
    "vertical": {"algorithm": "vertical", "client.momentum": 0.9, "model": "mlp"},
    "classes": CLIENTS | {"stream": {"kind": "classes", "stages": 2, "lwf": True, "memory": 5}},
    "concept": CLIENTS | {"stream": {"kind": "concept", "stages": 3}, "algorithm": "scaffold"},
    "flower": CLIENTS | {"algorithm": {"name": "flower", "strategy": FedYogi}},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_workers_and_a_stop_change_no_bit(warm_ray, train, tmp_path, shape):
    config = [BASE, SHAPES[shape]]
    with pytest.raises(KeyboardInterrupt):
        train(config, workers=2, out=tmp_path / "stopped", callback=StopAfter(2))
    code = {"algorithm.strategy": FedYogi} if shape == "flower" else {}
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 1} | code, progress=False, report=False)
    assert outcome(resumed) == outcome(train(config, report=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_round_that_loses_its_results_is_repeated_with_the_same_bits(train, monkeypatch, shape):
    expected = outcome(train([BASE, SHAPES[shape]]))
    real_train = RoundServer.train
    failing_rounds = {1, 3}

    def train_and_fail(server, *arguments, **options):
        results = real_train(server, *arguments, **options)
        if type(server) is RoundServer and server.round in failing_rounds:
            failing_rounds.remove(server.round)
            raise ResultsLostError("the node left")
        return results

    monkeypatch.setattr(RoundServer, "train", train_and_fail)
    run = train([BASE, SHAPES[shape]])
    assert outcome(run) == expected
    assert run.events["rounds_repeated"] == 2
