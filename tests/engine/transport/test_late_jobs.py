"""An idle worker repeats a late job. tests/cluster/test_hosts.py cuts a link."""

import math
import os
import time
from types import SimpleNamespace

import pytest

import raysim
from raysim.engine.transport.pace import Durations, Pace
from tests.support import outcome, wait_until

SMALL = {"base": "quickstart", "rounds": 4, "model": "linear", "resources": {"group_clients": 1, "path": "plain"}}


def hanging_once(fuse):
    class Hanging(raysim.Algorithm):
        def train_client(self, client, state):
            if client.round == 2 and os.getpid() != driver:
                try:
                    fuse.unlink()
                except FileNotFoundError:
                    pass
                else:
                    time.sleep(600)
            return raysim.ClientUpdate(client.train())

    driver = os.getpid()
    return Hanging


@pytest.mark.parametrize("overrides", [{}, {"resources.fan_in": 2, "compression": "topk"}])
def test_a_run_ends_without_a_worker_that_hangs_and_the_next_has_it_back(warm_ray, train, tmp_path, overrides):
    config = SMALL | overrides | {"algorithm": hanging_once(tmp_path / "fuse")}
    expected = outcome(train(config))
    (tmp_path / "fuse").touch()
    run = train(config, workers=2)
    assert outcome(run) == expected
    assert run.events["jobs_repeated"] >= 1 and not run.events.get("workers_hung")
    assert outcome(train(config, workers=2)) == expected


def job_of(size):
    return SimpleNamespace(size=size)


def test_a_job_is_judged_by_its_peers_and_before_them_by_earlier_calls():
    pace, peers = Pace(), Durations()
    assert pace.compute_patience(job_of(10), peers) == math.inf
    pace.remember(job_of(10), 1)
    assert pace.compute_patience(job_of(20), peers) == 3 * 2 + 2
    pace.record(0, job_of(10), peers, on_worker=1, in_all=4)
    assert [pace.compute_patience(job_of(size), peers) for size in (1, 10, 30)] == pytest.approx([6.3, 6.3, 18.3])


def test_a_worker_is_slow_after_two_slow_jobs_and_good_again_after_one():
    pace = Pace()
    verdicts = []
    for seconds in (10, 1, 10, 10, 10, 2):
        peers = Durations()
        pace.record(0, job_of(5), peers, 1, 1)
        pace.record(1, job_of(5), peers, seconds, seconds)
        verdicts.append(pace.is_slow(1))
    assert verdicts == [False, False, False, True, True, False] and not pace.is_slow(0)


@pytest.mark.parametrize("overrides", [{}, {"compression": "topk", "selection": "power_of_choice"}])
def test_the_next_round_trains_while_the_driver_is_busy_with_a_checkpoint(warm_ray, train, tmp_path, overrides):
    log = tmp_path / "calls"

    class Counting(raysim.Algorithm):
        def train_client(self, client, state):
            with log.open("a") as file:
                file.write(f"{client.round}\n")
            return raysim.ClientUpdate(client.train())

    def wait_for_next_round(row):
        if 1 <= row["round"] < 4:
            wait_until(lambda: str(row["round"] + 1) in log.read_text().split(), seconds=20)

    config = SMALL | overrides | {"checkpoint.every": 1, "algorithm": Counting}
    expected = outcome(train(config))
    log.unlink()
    run = train(config, workers=2, callback=wait_for_next_round)
    assert outcome(run) == expected
    later_calls = [number for number in log.read_text().split() if number != "1"]
    assert len(later_calls) <= 3 * 5 + run.events["jobs_repeated"]
