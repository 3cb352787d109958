import pytest

from tests.quadratic import HalfSquare, Point
from tests.support import MODELS, vector_clients, write_splits

QUIET = {"checkpoint": {"every": 1, "keep": "all"}, "diagnostics": {"every": 0}}


@pytest.fixture
def quadratic(tmp_path, monkeypatch):
    """Makes a config in which client i has the loss (y − optima[i])²/2, and takes steps[i] exact steps of 0.1."""

    def make(optima, steps=None):
        if steps:  # no config gives clients of one size these step counts in every round
            monkeypatch.setattr("raysim.training.workload.draw_local_epochs", lambda _, number, client: steps[client])
        columns = {"x": [[0.0]] * len(optima), "label": list(map(float, optima)), "owner": range(len(optima))}
        data = {"source": write_splits(tmp_path / "points", train=columns, test=columns), "client": "owner"}
        settings = {"rounds": 2, "task": HalfSquare, "model": {"name": Point}, "client": {"lr": 0.1}}
        return QUIET | settings | {"data": data, "evaluation": {"every": 0}}

    return make


@pytest.fixture
def vectors(tmp_path):
    """Makes a config of `tanh64` for `tests.algorithms.loops`, and gives each client's data."""

    def make(sizes=(3, 8, 13, 5, 7, 4), classes=3):
        config, clients = vector_clients(tmp_path / "vectors", sizes, classes=classes)
        settings = {"rounds": 3, "model": f"{MODELS}:tanh64", "client": {"lr": 0.3, "epochs": 2, "batch_size": 64}}
        return config | QUIET | settings, clients

    return make
