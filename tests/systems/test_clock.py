"""Devices, and synchronous rounds on the simulated clock."""

import numpy as np
import pandas as pd
import pytest
import torch

import raysim
from raysim.config.time_schema import DevicesConfig
from raysim.systems.devices import Devices
from tests.support import MODELS, StopAfter, flat, outcome, vector_clients, write_splits
from tests.systems.three import iterates, three


@pytest.mark.parametrize(
    ("overrides", "seconds", "cohort", "x"),
    [
        ({}, 7, [0, 1, 2], 2 - 0.5 / 3),
        ({"selection.deadline": 5}, 5, [0, 1], 1.25),
        ({"selection.deadline": 3}, 3, [0, 1], 1.25),
        ({"selection.over": 1.3, "server.cohort": 2}, 3, [0, 1], 1.25),
        ({"selection.deadline": 1, "server.optimizer": "momentum"}, 1, [], 2),
    ],
)
def test_the_worked_rounds(train, tmp_path, overrides, seconds, cohort, x):
    run = train(three(tmp_path), overrides)
    final, late = run.final, 3 - len(cohort)
    assert (final["sim_seconds"], final["cohort"], iterates(run)) == (seconds, cohort, [pytest.approx(x)])
    assert (final["late_clients"], final["wasted_examples"]) == (late, late)
    assert (final["bytes_down"], final["bytes_up"]) == (3 * 8, len(cohort) * 8)
    assert final["participation"] == (pytest.approx(len(cohort) / 3) if cohort else None)


def test_a_dropout_is_noticed_at_its_time_and_changes_no_state(train, tmp_path):
    config = three(tmp_path, "client,seconds_per_example,dropout\nA,2,0\nB,3,0\nC,7,1\n", rounds=2)
    run = train(config, {"algorithm": "moon", "algorithm.mu": 0})
    assert list(run.metrics.sim_seconds) == [0, 7, 14] and list(run.metrics.dropped_clients[1:]) == [1, 1]
    assert sorted(path.name[:7] for path in run.directory.client_state.iterdir()) == ["state-0", "state-1"]
    assert run.final["timeline"] == [[0, 7, 9, "arrived"], [1, 7, 10, "arrived"], [2, 7, 14, "dropped"]]


@pytest.mark.parametrize(
    ("overrides", "passes", "down", "up"),
    [
        ({}, 2, 344, 344),
        ({"client.steps": 4}, 20 / 13, 344, 344),
        ({"compression": {"kind": "topk", "share": 0.1}}, 2, 344, 5 * 12),
        ({"secure.bits": 8}, 2, 344 + 3 * 128, 43 + 4 * 96),
        ({"algorithm": {"name": "ditto", "personal_epochs": 1}}, 3, 344, 344),
        ({"algorithm": "fedrep"}, 7, 200, 200),
        ({"algorithm": "fedsam"}, 4, 344, 344),
        ({"algorithm": "mime_lite"}, 3, 688, 688),
        ({"algorithm": "ifca"}, 4, 688, 352),
        ({"algorithm": "afl"}, 3, 344, 352),
        ({"algorithm": "heterofl"}, 2, 152, 152),
    ],
)
def test_time_follows_all_of_a_methods_passes_and_bytes(train, tmp_path, overrides, passes, down, up):
    config = vector_clients(tmp_path / "data")[0] | {
        "rounds": 1,
        "model": f"{MODELS}:tanh64",
        "resources.path": "plain",
    }
    config |= {"client": {"epochs": 2, "batch_size": 5}, "devices": {"seconds_per_example": 100, "down": 4, "up": 2}}
    run = train(config, overrides)
    assert run.final["sim_seconds"] == pytest.approx(1300 * passes + down / 4 + up / 2)


def test_devices_that_are_always_there_change_no_bit(train):
    config = {"rounds": 3, "server.cohort": 4, "heterogeneity.fraction": 0.5}
    assert outcome(train(config, {"devices.up": {"median": 1e5, "sigma": 1}}))[0] == outcome(train(config))[0]


def test_devices_follow_their_distributions_and_the_client_alone():
    settings = {"up": {"median": 50, "sigma": 0.7}, "dropout": {"low": 0.1, "high": 0.3}, "availability": 0.4}
    devices, clients = Devices(DevicesConfig(**settings), None, 0), range(10**9, 10**9 + 5000)
    logs, chances = np.log([devices.value("up", c) for c in clients]), [devices.value("dropout", c) for c in clients]
    assert (np.exp(logs.mean()), logs.std()) == pytest.approx((50, 0.7), rel=0.04)
    assert (min(chances), max(chances)) == pytest.approx((0.1, 0.3), abs=1e-3) and abs(
        np.corrcoef(logs, chances)[0, 1]
    ) < 0.05
    assert np.mean([devices.drops_out(c, 1) for c in clients]) == pytest.approx(0.2, abs=0.02)
    assert np.mean([devices.is_free(7, turn, 0) for turn in range(5000)]) == pytest.approx(0.4, abs=0.02)


def test_the_clock_waits_for_someone_to_come_on(train, tmp_path):
    trace = "client,seconds_per_example,active,inactive,finish_time\n"
    trace += 'A,2,"[10, 30]","[11, 31]",50\nB,3,30,35,50\nC,7,[],[],50\n'
    rows = train(three(tmp_path, trace), {"rounds": 4}).metrics[1:]
    assert (list(rows.cohort), list(rows.sim_seconds)) == ([[0], [0, 1], [1], [0]], [12, 33, 36, 62])


def test_a_round_with_nobody_free_leaves_the_model(train, tmp_path):
    run = train(three(tmp_path), {"devices.availability": 0, "rounds": 2})
    assert iterates(run) == [2, 2] and run.final["sim_seconds"] == 0


def test_fedscales_columns_are_read_in_its_units_and_rows_are_drawn_whole(train, tmp_path):
    table = pd.DataFrame({"computation": [100.0, 300.0], "communication": [1 / 16, 1 / 32]})
    table.to_parquet(tmp_path / "capacity.parquet")
    config = three(tmp_path) | {"devices.trace": tmp_path / "capacity.parquet"}
    runs = [train(config, {"seed": seed}) for seed in range(3)]
    assert {end for run in runs for _, _, end, _ in run.final["timeline"]} == {2.3, 4.9}
    assert "FedScale's units" in " ".join(runs[0].notices)
    table.mul(2).to_parquet(tmp_path / "capacity.parquet")
    with pytest.raises(raysim.DataError, match="not the table that this run began with"):
        raysim.resume(runs[0].path, runs[0].python_objects | {"rounds": 2})


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ("client,up\nA,1\nB,fast\nC,1\n", "row 3: up 'fast' is not a number"),
        ("client,up\nA,1\nB,0\nC,1\n", "row 3: up '0' is out of range"),
        ("client,dropout\nA,1\nB,2\nC,1\n", "out of range"),
        ("client,up\nA,1\nB,1\n", "no row for C"),
        ("client,up\nA,1\nA,1\n", "given twice"),
        ("speed,size\n1,2\n", "none of the columns"),
        ("active,inactive\n1,2\n", "needs all of"),
        ("active,inactive,finish_time\n3,2,9\n", "should end each time"),
    ],
)
def test_a_bad_trace_is_refused(train, tmp_path, trace, message):
    with pytest.raises(raysim.DataError, match=message):
        train(three(tmp_path, trace))


def test_a_budget_ends_the_run_with_the_last_model_that_came_in_time(train, tmp_path):
    run = train(three(tmp_path), {"rounds": 99, "stopping.sim_seconds": 20})
    assert list(run.metrics.sim_seconds) == [0, 7, 14, 20] and run.final["round"] == 3
    assert torch.equal(flat(run.model()), flat(run.model(2)))
    assert "before stopping.sim_seconds" in " ".join(train(three(tmp_path), {"stopping.sim_seconds": 20}).notices)


@pytest.mark.parametrize(
    "more",
    [
        {"privacy.noise_at": "server"},
        {"privacy.noise_at": "client", "server.optimizer": "momentum"},
        {"privacy.noise_at": "client", "asynchrony.kind": "fedasync"},
    ],
)
def test_the_round_that_a_budget_cuts_off_adds_no_noise_and_spends_nothing(train, more):
    timed = {"devices.seconds_per_example": 0.01, "stopping.sim_seconds": 2, "evaluation.every": 1, "model": "linear"}
    privacy = {"clip": 1, "noise_multiplier": 1, "seed": 0, "assume_public": True}
    rows = train("quickstart", {"privacy": privacy} | timed | more).metrics
    before, last = rows.iloc[-2], rows.iloc[-1]
    assert last.sim_seconds == 2 and last.epsilon > 0
    assert (last.test_loss, last.epsilon) == (before.test_loss, before.epsilon)


@pytest.mark.parametrize("kind", ["uniform", "by_size", "round_robin", "power_of_choice", "oort"])
def test_every_selection_has_the_same_bits_after_a_stop_and_on_ray(warm_ray, train, tmp_path, kind):
    config = {"rounds": 6, "data.limit": 200, "partition": {"kind": "quantity", "clients": 20}, "server.cohort": 4}
    config |= {"devices": {"seconds_per_example": {"median": 1, "sigma": 1}, "availability": 0.7, "dropout": 0.2}}
    config |= {"selection": {"kind": kind, "over": 1.5, "deadline": 30}, "algorithm": "fedper", "checkpoint.every": 2}
    whole = train(config)
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(3))
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, progress=False, report=False)
    assert outcome(resumed) == outcome(whole)


def test_the_report_of_a_run_on_the_clock_has_a_timeline(train):
    devices = {"seconds_per_example": {"median": 1, "sigma": 1}, "availability": 0.7, "dropout": 0.2}
    run = train({"rounds": 3, "data.limit": 200, "devices": devices, "selection.deadline": 30}, report=True)
    assert "Timeline" in (run.path / "report.html").read_text()


SLOW, NOISE = {"devices.up": 1e6}, {"privacy.noise_multiplier": 1}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"selection.deadline": 5}, "needs simulated time"),
        ({"stopping.sim_seconds": 5}, "needs simulated time"),
        ({"devices.dropout": 2}, "is a chance"),
        ({"devices.up": 0}, "above 0"),
        (SLOW | NOISE | {"selection.over": 1.3}, "depends on the others"),
        (NOISE | {"selection": "by_size"}, "equal chance"),
        (NOISE | {"selection": "oort", "privacy.noise_at": "client"}, "asks for the clients' losses"),
        (SLOW | NOISE | {"selection.deadline": 1, "privacy.unit": "example"}, "not counted"),
        (NOISE | {"asynchrony": "fedasync"}, "more often"),
        (NOISE | {"asynchrony": "fedbuff", "privacy.noise_at": "client"}, "one update a round"),
        ({"secure": True, "selection": "power_of_choice"}, "only the sum"),
        ({"secure": True, "asynchrony": "fedasync"}, "of one client"),
        (SLOW | {"asynchrony": "fedbuff", "selection.over": 2}, "would be ignored"),
        ({"asynchrony": "fedbuff", "algorithm": "scaffold"}, "server step of its own"),
        ({"asynchrony": "fedbuff", "client.optimizer": "nova"}, "step counts"),
        ({"asynchrony": "fedasync", "algorithm": "fedgkt"}, "mixes weights"),
    ],
)
def test_what_is_unsound_or_pointless_is_refused(overrides, message):
    with pytest.raises(raysim.ConfigError, match=message):
        raysim.load_config(overrides)


def test_under_privacy_nobody_takes_an_absent_clients_place(train):
    config = {"rounds": 8, "server.cohort": 3, "model": "linear", "data.limit": 50, "privacy.seed": 0, **NOISE}
    for mechanism in ("gaussian", "tree"):
        everyone, some = (train(config, {"privacy.mechanism": mechanism, "devices.availability": p}) for p in (1, 0.5))
        assert all(set(a) <= set(b) for a, b in zip(some.metrics.cohort, everyone.metrics.cohort, strict=True))
        assert 0 < some.metrics.cohort.map(len).sum() < everyone.metrics.cohort.map(len).sum()
        assert some.final["epsilon"] == everyone.final["epsilon"]


def test_a_trace_finds_a_client_whose_accent_is_written_apart(train, tmp_path):
    config = three(tmp_path, "client,seconds_per_example\nA,2\nB,3\nC\u0327,7\n")
    columns = {"x": [[0.0]] * 3, "label": [0.0, 1.0, 4.0], "owner": ["A", "B", "\u00c7"]}
    source = write_splits(tmp_path / "accents", train=columns, test=columns)
    assert train(config, {"data.source": source}).final["sim_seconds"] == 7
