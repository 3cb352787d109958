import pytest
import torch

import raysim
from raysim.runs.checkpoints import Checkpoints
from tests.support import MODELS, StopAfter, flat, outcome
from tests.systems.three import iterates, three

UNEVEN = {"devices": {"seconds_per_example": {"median": 0.1, "sigma": 0.8}, "dropout": 0.1, "availability": 0.8}}


@pytest.mark.parametrize(
    ("asynchrony", "seconds", "staleness", "values"),
    [
        ({"kind": "fedbuff", "buffer": 2}, [3, 6, 7], [0, 0.5, 1.5], [1.25, 0.583947, 0.828428]),
        (
            {"kind": "fedasync"},
            [2, 3, 4, 6, 6, 7, 8],
            [0, 1, 1, 0, 2, 5, 1],
            [1.4, 1.442426, 1.127442, 0.789209, 0.938860, 1.443734, 1.030372],
        ),
    ],
)
def test_the_worked_example(train, tmp_path, asynchrony, seconds, staleness, values):
    run = train(three(tmp_path), {"asynchrony": asynchrony, "rounds": len(values)})
    assert (list(run.metrics.sim_seconds[1:]), list(run.metrics.staleness[1:])) == (seconds, staleness)
    assert iterates(run) == pytest.approx(values, abs=6e-7)


@pytest.mark.parametrize("more", [{}, {"algorithm": "ditto", "compression": "topk", "server.optimizer": "adam"}])
def test_with_equal_clients_and_a_full_buffer_it_is_synchronous(train, more):
    config = {"rounds": 3, "data.limit": 100, "model": f"{MODELS}:Noisy", "devices.seconds_per_example": 1} | more
    run, synchronous = train(config, {"asynchrony": "fedbuff"}), train(config, {"server.weighting": "uniform"})
    assert outcome(run)[0] == outcome(synchronous)[0]
    for key in ("sim_seconds", "bytes_up", "bytes_down"):
        assert run.metrics[key].equals(synchronous.metrics[key])


def test_fedasync_mixes_the_statistics_too(train):
    config = {"rounds": 1, "model": "tiny_cnn_bn", "data.limit": 40, "partition.clients": 1}
    start, end, mixed = (train(config, each).model()[1] for each in ({"rounds": 0}, {}, {"asynchrony": "fedasync"}))
    for name in ("weight", "running_var"):
        torch.testing.assert_close(getattr(mixed, name), getattr(start, name).lerp(getattr(end, name), 0.6))


def test_a_client_compresses_its_update_before_the_server_discounts_it(train, tmp_path):
    config = three(tmp_path, asynchrony={"kind": "fedbuff", "buffer": 2}, rounds=3)
    assert iterates(train(config, {"compression": "half"})) == pytest.approx([1.25, 0.583947, 0.828428], abs=6e-7)
    assert iterates(train(config, {"secure": True})) == pytest.approx([1.25, 0.583947, 0.828428], abs=1e-6)


@pytest.mark.parametrize(
    "more",
    [
        {"algorithm": "fedper", "compression": "sign", "heterogeneity.fraction": 0.5, "client.lr_decay": 0.9},
        {"selection": "oort", "aggregation": "median", "adversary": "alie"},
        {"selection": "power_of_choice"},
        {"selection": "by_size", "secure": True},
        {
            "asynchrony": "fedasync",
            "privacy": {"unit": "example", "noise_multiplier": 0.1, "seed": 0},
            "selection": "round_robin",
        },
    ],
)
def test_clients_in_flight_survive_a_stop_and_reach_ray_workers(warm_ray, train, tmp_path, more):
    base = UNEVEN | {
        "rounds": 10,
        "data.limit": 120,
        "partition.clients": 12,
        "checkpoint.every": 3,
        "model": "tiny_cnn",
    }
    config = [base | {"asynchrony": {"kind": "fedbuff", "concurrency": 6, "buffer": 3}}, more]
    whole = train(config)
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(7))
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, report=False, progress=False)
    assert outcome(resumed) == outcome(whole) and whole.metrics.staleness_most.max() > 1


def test_only_the_versions_in_flight_are_kept(train, tmp_path):
    run = train(three(tmp_path), {"asynchrony": "fedasync", "rounds": 60})
    sizes = [path.stat().st_size for path in sorted(run.directory.checkpoints.glob("*.parts.*"))]
    assert Checkpoints(run.directory.checkpoints).rounds()[-1] == 60 and max(sizes[40:]) < 1.05 * max(sizes[:20])


def test_a_budget_and_clients_that_never_report_end_it(train, tmp_path):
    config = three(tmp_path, asynchrony={"kind": "fedbuff", "buffer": 2}, rounds=99)
    run = train(config, {"stopping.sim_seconds": 6.5})
    assert list(run.metrics.sim_seconds) == [0, 3, 6, 6.5] and iterates(run)[-1] == pytest.approx(0.583947, abs=6e-7)
    for overrides in ({"devices.dropout": 1}, {"devices.availability": 0}):
        assert iterates(train(config, overrides | {"rounds": 2})) == [2, 2]


def test_fedgkts_clients_keep_their_slots_until_the_server_has_answered(train, tmp_path):
    (tmp_path / "speeds.csv").write_text("client,seconds_per_example\n0,0.1\n1,0.15\n")
    config = {
        "base": "asynchronous_fedgkt",
        "rounds": 4,
        "data.limit": 20,
        "partition.clients": 2,
        "evaluation.limit": 10,
    }
    overrides = {"devices": {"seconds_per_example": None, "up": None, "trace": tmp_path / "speeds.csv"}}
    overrides |= {"asynchrony": {"concurrency": 2, "server_seconds_per_example": 0.25}, "checkpoint.every": 1}
    run = train(config, overrides)
    # Each takes two passes, 2 s or 3 s, and the server two epochs, 5 s.
    assert (list(run.metrics.cohort[1:]), list(run.metrics.sim_seconds[1:])) == ([[0], [1], [0], [1]], [7, 12, 17, 22])
    assert [row[0][1:3] for row in run.metrics.timeline[1:]] == [[0, 2], [0, 3], [7, 9], [12, 15]]
    assert run.metrics.client_kd_loss[1:].isna().tolist() == [True, True, False, False] and not run.notices
    with pytest.raises(KeyboardInterrupt):
        train(config, overrides, out=tmp_path / "stopped", callback=StopAfter(2))
    assert torch.equal(flat(raysim.resume(tmp_path / "stopped", report=False).model()), flat(run.model()))


@pytest.mark.slow
def test_a_study_tunes_for_the_score_at_a_budget_and_reports_in_time(warm_ray, tmp_path):
    base = UNEVEN | {
        "rounds": 500,
        "model": "linear",
        "stopping.sim_seconds": 150,
        "evaluation.every": 1,
        "server.cohort": 5,
    }
    axes = {"method": {"synchronous": {}, "FedBuff": {"asynchrony": {"kind": "fedbuff", "buffer": 3}}}}
    study = {"base": base, "axes": axes, "seeds": 1, "search": {"trials": 2, "asha": False}, "target": 0.3}
    study["search"]["space"] = {"client.lr": {"log": [0.05, 0.5]}}
    found = raysim.study(study, out=tmp_path / "study", progress=False)
    assert [cell.seeds[0].run.final["sim_seconds"] for cell in found.cells] == [150, 150]
    assert (tmp_path / "study/report-files/time.pdf").exists()
    rows = found.cells[1].seeds[0].run.metrics
    first = rows.sim_seconds[rows.test_accuracy >= 0.3].iloc[0]
    assert (tmp_path / "study/report-files/summary.csv").read_text().splitlines()[2].endswith(f",{first},")


# A takes 100 s. B and C come on at 5 s and 20 s, and B is off from 9 s to 30 s.
COMING_ON = (
    "client,seconds_per_example,active,inactive,finish_time\n"
    'A,100,0,50,500\nB,3,"[5, 30]","[9, 500]",500\nC,7,20,21,500\n'
)


@pytest.mark.parametrize(
    ("slots", "starts", "seconds"),
    [(3, [5, 8, 20, 30], [8, 11, 27, 33]), (2, [5, 8, 20, 30], [8, 11, 27, 33]), (1, [0, 100], [100, 103])],
)
def test_a_free_slot_is_filled_when_a_client_comes_on(train, tmp_path, slots, starts, seconds):
    config = three(tmp_path, COMING_ON, asynchrony={"kind": "fedasync", "concurrency": slots}, rounds=len(starts))
    rows = train(config).metrics[1:]
    assert [timeline[0][1] for timeline in rows.timeline] == starts
    assert list(rows.sim_seconds) == seconds


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_slots_are_filled_alike_after_a_stop(train, tmp_path, workers):
    config = three(tmp_path, COMING_ON, asynchrony={"kind": "fedbuff", "buffer": 2, "concurrency": 3}, rounds=4)
    config |= {"devices.availability": 0.7}
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(1))
    overrides = {"resources.workers": workers, "task": config["task"], "model.name": config["model"]}
    resumed = raysim.resume(tmp_path / "stopped", overrides, report=False, progress=False)
    assert outcome(resumed) == outcome(train(config))


def test_clients_that_come_on_by_turns_and_are_never_free_end_a_round(train, tmp_path):
    trace = "client,active,inactive,finish_time\nA,0,1,2\nB,1,2,2\nC,1,2,2\n"
    assert iterates(train(three(tmp_path, trace), {"asynchrony": "fedasync", "devices.availability": 0})) == [2]
