"""Stale clients that start a round early, and old versions that workers keep, change no result."""

import psutil
import pytest
import ray
import torch

import raysim
from raysim.core.weights import Weights
from raysim.engine.server import dispatch
from raysim.engine.transport.retention import HeldValues, Retention
from raysim.engine.work.pool import LocalPool, execute
from tests.support import StopAfter, outcome

FEDBUFF = {
    "rounds": 14,
    "data": {"source": "digits", "limit": 300},
    "partition": {"kind": "iid", "clients": 15},
    "model": "mlp",
    "client": {"lr": 0.05, "batch_size": 8, "lr_decay": 0.9},
    "devices": {"seconds_per_example": {"median": 0.01, "sigma": 1}, "dropout": 0.1},
    "asynchrony": {"kind": "fedbuff", "concurrency": 10, "buffer": 3},
    "evaluation": {"every": 5, "limit": 50, "train_limit": 0},
    "diagnostics": {"every": 3},
    "checkpoint": {"every": 4},
}
STATEFUL = {"client.momentum": 0.5, "client.keep_state": True, "model": "linear", "resources.group_clients": 2}


class Finished:
    """A job that has run already."""

    def __init__(self, result, taken):
        self._result, self._taken = result, taken

    def run(self, worker, shared, payloads):
        self._taken.append(self)
        return self._result


@pytest.mark.parametrize("overrides", [{}, STATEFUL])
def test_early_results_are_taken_unless_a_state_has_changed(train, monkeypatch, overrides):
    expected = outcome(train(FEDBUFF, overrides))
    started, taken = [], []

    def start_early(pool, job, shared):
        started.append(Finished(execute(job, pool._worker, shared, []), taken))
        return started[-1]

    start_groups_early = dispatch.Dispatcher.start_groups_early
    monkeypatch.setattr(LocalPool, "runs_ahead", True)
    monkeypatch.setattr(LocalPool, "start_early", start_early)
    # Even the clients that are still training start early, so that some results must be thrown away.
    monkeypatch.setattr(
        dispatch.Dispatcher, "start_groups_early", lambda *arguments: start_groups_early(*arguments[:-2], set(), False)
    )
    assert outcome(train(FEDBUFF, overrides)) == expected
    assert len(taken) >= 8
    assert (len(taken) < len(started)) == bool(overrides)


def test_on_ray_the_bits_survive_a_stop(warm_ray, train, tmp_path):
    expected = outcome(train(FEDBUFF))
    with pytest.raises(KeyboardInterrupt):
        train(FEDBUFF, workers=2, out=tmp_path / "stopped", callback=StopAfter(9))
    assert outcome(raysim.resume(tmp_path / "stopped", ["resources.workers=2"], report=False)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "workers"), [({}, 2), (STATEFUL, 1)])
def test_workers_may_die_with_early_jobs_and_old_versions(warm_ray, train, overrides, workers):
    def kill_workers(row):
        for process in psutil.Process().children(recursive=True) if row["round"] == 6 else ():
            if process.name().startswith("ray::WorkerAct"):
                process.kill()

    run = train(FEDBUFF, overrides, workers=workers, callback=kill_workers)
    assert outcome(run) == outcome(train(FEDBUFF, overrides))
    assert run.events["workers_lost"] >= 1


@pytest.mark.parametrize("workers", [2, 64])
def test_a_worker_gets_a_version_once_and_keeps_it_only_while_it_is_retained(warm_ray, workers):
    old, new = (Weights(torch.full((2000,), value), torch.empty(0), torch.empty(0)) for value in (1.0, 2.0))
    retention, worker = Retention(workers), HeldValues()

    def send(weights):
        """Return how many versions travel apart from the shared value, and how many the worker then holds."""
        shared = retention.share(weights)
        keys, new_keys, arguments = retention.deliver(shared, 0)
        assert all(isinstance(argument, bytes) == (workers == 2) for argument in arguments)
        values = arguments if workers == 2 else ray.get(arguments)
        assert worker.receive(keys, dict(zip(new_keys, values, strict=True)))
        assert worker.take_shared(keys[0]).parameters.equal(weights.parameters)
        assert not retention.deliver(shared, 0).arguments
        return len(new_keys) - 1, len(keys) - 1

    retention.retain([new, old])
    assert [send(old), send(new), send(old)] == [(1, 1), (1, 2), (0, 2)]
    retention.retain([new])
    assert send(new) == (0, 1)
    new.parameters.add_(1)
    assert send(new) == (0, 1)
