"""Hung workers, dead coordinators, lost results and lack of memory. Lost nodes are in tests/cluster."""

import os
import time

import numpy as np
import psutil
import pytest
import ray
import torch
from hypothesis import given, strategies

import raysim
from raysim.engine import faults
from raysim.engine.server.sum_tree import SumTree
from raysim.engine.transport import hosts, ray_pool
from raysim.engine.work.pool import LocalPool
from tests.support import flat, outcome

DYN = {
    "base": "quickstart",
    "rounds": 5,
    "algorithm": "feddyn",
    "checkpoint": {"every": 2},
    "resources": {"group_clients": 1},
}


def model_that(misbehave):
    class Model(torch.nn.Linear):
        def __init__(self, input_shape, num_classes):
            super().__init__(64, num_classes)

        def forward(self, x):
            misbehave(self.training)
            return super().forward(x.flatten(1))

    return {"model.name": Model}


def test_a_hung_worker_and_a_dead_coordinator_and_block_store_change_nothing(warm_ray, train, tmp_path):
    fuse, seen = tmp_path / "fuse", []

    def hang_once(training):
        if training and fuse.exists():
            try:
                fuse.unlink()
            except FileNotFoundError:
                return
            time.sleep(600)

    def kill_in_round_three(row):
        seen.append(row["round"])
        for process in psutil.Process().children(recursive=True) if row["round"] == 3 else ():
            if process.name().startswith(("ray::Coordinat", "ray::BlockStore")):
                process.kill()

    overrides = model_that(hang_once) | {"resources.timeout": 2}
    expected = outcome(train(DYN, overrides))
    fuse.touch()
    run = train(DYN, overrides, workers=1, callback=kill_in_round_three)
    assert outcome(run) == expected
    assert seen == [0, 1, 2, 3, 4, 5]
    assert run.events["workers_hung"] >= 1
    assert run.events["coordinator_restarts"] == 1


@pytest.mark.slow
def test_a_group_that_kills_every_worker_ends_the_run_with_its_cause(warm_ray, train, tmp_path):
    driver = os.getpid()
    overrides = model_that(lambda training: training and os.getpid() != driver and os._exit(1))
    with pytest.raises(raysim.RaysimError, match=rf"died {ray_pool.MAX_ATTEMPTS} times while training client \d"):
        train(DYN, overrides | {"server.cohort": 1}, workers=2, out=tmp_path / "out")
    assert raysim.load(tmp_path / "out").events["workers_lost"] == ray_pool.MAX_ATTEMPTS


@pytest.mark.parametrize(("when_training", "setting"), [(True, "client.batch_size"), (False, "evaluation.batch_size")])
def test_running_out_of_memory_names_the_setting_to_lower(train, tmp_path, when_training, setting):
    overrides = model_that(lambda training: training == when_training and torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(raysim.TrainingError, match=f"^Out of memory while .* Lower {setting}"):
        train(DYN, overrides, out=tmp_path / "out")
    assert raysim.load(tmp_path / "out").events["out_of_memory"] == 1


def test_a_round_whose_sums_are_lost_is_repeated_with_the_same_client_state(train, monkeypatch):
    overrides, losses = {"resources.fan_in": 2}, iter([False, True, False, True, True])
    expected = outcome(train(DYN, overrides))

    def open_sum(pool, partial_sum):
        if next(losses, False):
            raise faults.ResultsLostError("the node left")
        return partial_sum

    monkeypatch.setattr(LocalPool, "open_sum", open_sum)
    run = train(DYN, overrides)
    assert outcome(run) == expected
    assert run.events["rounds_repeated"] == 3


@pytest.mark.slow
def test_a_lost_payload_has_the_round_repeated(warm_ray):
    class Owner:
        def promise(self):
            return [ray.get_runtime_context().current_actor.hang.remote()]

        def hang(self):
            time.sleep(600)

    owner = ray.remote(num_cpus=0)(Owner).remote()
    references = ray.get(owner.promise.remote())
    ray.kill(owner)
    with pytest.raises(faults.ResultsLostError):
        hosts._fetch_payloads(references)


@given(strategies.integers(1, 90), strategies.integers(2, 5))
def test_the_tree_adds_each_group_once(count, fan_in):
    tree = SumTree(LocalPool(None), fan_in)
    for row in np.eye(count):
        tree.include({"delta": row})
    assert tree.total()["delta"].tolist() == [1] * count


def test_sums_in_a_tree_equal_sums_in_a_row(train):
    overrides = {"algorithm.name": "scaffold", "rounds": 2, "diagnostics.every": 1}
    row, tree = (train(DYN, overrides | {"resources.fan_in": fan_in}) for fan_in in (0, 2))
    torch.testing.assert_close(flat(tree.model()), flat(row.model()))
    assert tree.final["gradient_diversity"] == pytest.approx(row.final["gradient_diversity"], rel=1e-5)
