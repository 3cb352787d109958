"""A trial shares data with the ones before it, and stores only what a resume could gain from."""

import contextlib

import pytest

import raysim
from raysim.engine.transport.backend import LocalBackend
from raysim.runs.directory import RunDirectory
from raysim.tuning.data_cache import DataCache
from raysim.tuning.execution import SteppedRun

BASE = {
    "rounds": 5,
    "data": {"source": "digits", "validation": 0.1, "limit": 200},
    "partition": {"kind": "dirichlet", "alpha": 1, "clients": 4},
    "model": "mlp",
    "algorithm": "feddyn",
    "checkpoint": {"every": 2},
    "diagnostics": {"every": 0},
    "resources": {"workers": 0, "path": "plain"},
}


@pytest.mark.parametrize(
    ("fixed", "changed", "is_shared"),
    [
        ({}, {"client.lr": 0.3, "client.weight_decay": 0.01}, True),
        ({"partition.seed": 0}, {"seed": 1}, True),
        ({}, {"seed": 1}, False),
        ({}, {"partition.alpha": 0.5}, False),
        ({}, {"algorithm.name": "local"}, False),
        ({"server.cohort": 0.5}, {"server.cohort": 0.75}, False),
    ],
)
def test_trials_share_their_data_only_if_it_would_be_the_same(fixed, changed, is_shared):
    cache = DataCache()
    first = cache.read(raysim.load_config(BASE, fixed))
    assert (cache.read(raysim.load_config(BASE, fixed | changed)) is first) == is_shared


def train_to(path, round_number):
    run = SteppedRun(raysim.load_config(BASE), path, LocalBackend(), DataCache(), "validation")
    with contextlib.closing(run):
        return len(run.rows), run.advance_to(round_number)["validation_loss"]


def test_a_trial_goes_on_from_its_checkpoint_and_begins_anew_without_one(tmp_path):
    _, loss = train_to(tmp_path / "ended", 5)
    assert RunDirectory(tmp_path / "ended").find_newest_checkpoint() == 4
    assert train_to(tmp_path / "ended", 5) == (5, loss)

    train_to(tmp_path / "damaged", 0)
    assert not (tmp_path / "damaged" / "checkpoints").exists()
    (tmp_path / "damaged" / "run.json").write_bytes(b"")  # as a power cut may leave a file that was not flushed
    assert train_to(tmp_path / "damaged", 5) == (1, loss)
