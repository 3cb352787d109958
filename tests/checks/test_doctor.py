"""`raysim doctor`, and a dry run's estimate."""

import collections
import shutil

import pytest

import raysim
from raysim.checks import node, output_locations
from raysim.checks.cluster import compare_versions
from raysim.training.trainers import stacked_optimizer
from raysim.tuning import estimates
from tests.engine.gpus.pretend import pretend_gpu
from tests.support import command


def statuses(findings):
    return {finding.check: finding.status for finding in findings}


@pytest.mark.slow
def test_a_sound_machine_passes_and_a_folder_that_cannot_be_made_fails(tmp_path):
    (tmp_path / "file").touch()
    done = command("doctor", "--out", tmp_path / "file" / "runs")
    lines = [line.split()[:2] for line in done.stdout.splitlines()]
    assert ["ok", "compiled"] in lines and ["ok", "versions"] in lines
    assert [line for line in lines if line[0] == "failure"] == [["failure", "disk,"]]
    assert done.returncode == 1 and "choose another --out" in done.stdout


def test_on_a_gpu_each_fast_path_is_held_to_the_plain_one(monkeypatch):
    with pretend_gpu():
        sound = statuses(node.examine_node(1, trains=False).findings)
        move = stacked_optimizer.apply_step
        monkeypatch.setattr(
            stacked_optimizer, "apply_step", lambda *given, **more: [move(*given, **more) for _ in range(2)]
        )
        broken = statuses(node.examine_node(2, trains=False).findings)
    checks = ("GPUs", "low_rank path", "stacked path")
    assert [sound[check] for check in checks] == ["ok", "ok", "ok"]
    assert [broken[check] for check in checks] == ["failure", "ok", "failure"]


@pytest.mark.parametrize(
    ("head", "worker", "status", "text"),
    [
        ("2.9", "2.9", "ok", "torch 2.9."),
        ("2.9", "2.10", "failure", "torch is 2.9 on head; 2.10 on worker."),
        (None, None, "failure", "torch is missing on head"),
        ("2.10", "2.10", "warning", "torch is 2.9 here, and 2.10 on head"),
    ],
)
def test_versions_are_compared_between_the_nodes_and_with_the_submitter(head, worker, status, text):
    (found,) = compare_versions({"head": {"torch": head}, "worker": {"torch": worker}}, {"torch": "2.9"})
    assert found.status == status and found.text.startswith(text)


@pytest.mark.parametrize(("free", "status"), [(5e8, "failure"), (5e9, "warning"), (5e10, "ok")])
def test_a_full_disk(tmp_path, monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(free))
    assert output_locations.check_folder("results", tmp_path / "new", "move").status == status


def test_an_estimate_counts_every_round_and_evaluation_and_times_each_kind_once(monkeypatch):
    timed = []
    pace = estimates.Pace(round_seconds=36, evaluation_seconds=3.6, device="cpu", path="plain")
    monkeypatch.setattr(estimates, "_measure_pace", lambda config, split: timed.append(config.model.name) or pace)
    study = {"base": {"rounds": 10, "evaluation.every": 4}, "seeds": 3}
    study["axes"] = {"model.name": ["linear", "mlp"], "client.lr": [0.1, 0.01]}
    # Rounds 0, 4, 8 and 10 are evaluated.
    assert [cell.worker_hours for cell in raysim.plan_study(study, timed=True)] == pytest.approx([3 * 0.104] * 4)
    assert timed == ["linear", "mlp"]
    searched = study | {"axes": {"model.name": ["mlp"]}, "search": {"trials": 5}, "tune_on": {"rounds": 4}}
    # ASHA has these trials evaluated at every round.
    assert raysim.plan_study(searched, timed=True)[0].worker_hours == pytest.approx(3 * 0.104 + (5 + 3) * 0.045)


def test_a_cell_that_cannot_be_timed_says_why(tmp_path):
    study = {"base": "quickstart", "axes": {"data.source": ["digits", str(tmp_path / "absent")]}}
    here, absent = raysim.plan_study(study, timed=True)
    assert here.round_seconds > 0 and here.worker_hours > 0 and here.problem is None
    assert absent.worker_hours is None and "absent" in absent.problem
