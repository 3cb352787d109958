"""The low-rank path against the plain one."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import MODELS, flat, vector_clients

SHORT = {"base": "quickstart", "rounds": 0}


def nested64(input_shape, num_classes):
    inner = nn.Sequential(nn.Linear(np.prod(input_shape), 6, bias=False), nn.GELU(), nn.Linear(6, 7), nn.ReLU())
    return nn.Sequential(nn.Flatten(), nn.Tanh(), inner, nn.Linear(7, num_classes)).double()


@pytest.mark.parametrize(
    "overrides",
    [
        {"client.epochs": 2, "server.optimizer": "momentum", "client.lr_decay": 0.9},
        {"client.optimizer": "nova", "heterogeneity.fraction": 0.5, "model.name": nested64},
        {"client.steps": 5, "server.weighting": "uniform", "task": "regression"},
        {"client.batch_size": "full", "client.epochs": 3, "resources.group_clients": 2},
        {"data": {"source": "digits", "client": None, "augment": True}, "partition.clients": 100, "model": nested64},
    ],
)
def test_it_equals_the_plain_path(train, tmp_path, overrides):
    config, _ = vector_clients(tmp_path / "data", sizes=(3, 8, 13, 1, 5))
    config |= {"rounds": 3, "model": f"{MODELS}:tanh64", "client": {"batch_size": 4, "lr": 0.1}}
    config |= {"server.cohort": 4, "diagnostics.every": 1}
    fast, plain = train(config, overrides), train(config, overrides | {"resources.path": "plain"})
    assert [run.settings["resources"]["path"] for run in (fast, plain)] == ["low_rank", "plain"]
    torch.testing.assert_close(flat(fast.model()), flat(plain.model()), rtol=0, atol=1e-9)
    ours, theirs = (run.metrics.drop(columns=["seconds", "evaluation_seconds", "cohort"]) for run in (fast, plain))
    np.testing.assert_allclose(ours[theirs.columns], theirs, rtol=0, atol=1e-9)


def tied(input_shape, num_classes):
    shared = nn.Linear(64, 64)
    return nn.Sequential(nn.Flatten(), shared, nn.ReLU(), shared, nn.Linear(64, num_classes))


def hooked(input_shape, num_classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))
    model[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


@pytest.mark.parametrize(
    "overrides",
    [
        {"client.momentum": 0.5},
        {"client.clip": 1},
        {"client.optimizer": "gd"},
        {"client.epochs": 4},
        {"model.name": "small_cnn"},
        {"model.name": tied},
        {"model.name": hooked},
    ],
)
def test_what_it_does_not_know_takes_the_plain_path(train, overrides):
    run = train(SHORT, overrides | {"resources.path": "low_rank"})
    assert run.settings["resources"]["path"] == "plain"
    assert "low_rank" in run.notices[0] and "the path is plain" in run.notices[0]
