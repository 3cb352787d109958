"""Run these on a machine with a GPU. All but the last use `workers: 0`, and so need no Ray."""

import pytest
import torch

import raysim
from raysim.training.trainers import replays
from tests.support import StopAfter, flat, outcome
from tests.training.equal_runs import ALL_TERMS, UNEQUAL, Mixed, assert_equal_runs, dense_with_dropout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT = {"base": "quickstart", "rounds": 2, "data.augment": True, "client.lr": 0.01}
ON_GPU = {"resources.gpus_per_worker": 1}
CASES = [
    {},
    {"model.name": "resnet8", "resources.path": "plain"},
    {"model.name": "resnet8", "server.optimizer": "momentum"},
    {"algorithm.name": "feddyn", "client.clip": 1},
    {"algorithm.name": "centralized", "client.momentum": 0.5},
]


@pytest.mark.parametrize("overrides", [*CASES, {"model.name": "small_cnn"}, {"algorithm.name": "fedgkt"}])
def test_a_deterministic_run_repeats(train, overrides):
    assert outcome(train(SHORT, overrides | ON_GPU)) == outcome(train(SHORT, overrides | ON_GPU))


@pytest.mark.parametrize("overrides", CASES)
def test_a_run_without_dropout_is_close_to_the_cpus(train, overrides):
    on_gpu, on_cpu = train(SHORT, overrides | ON_GPU), train(SHORT, overrides)
    assert on_gpu.record["device"] == "cuda"
    moved = flat(on_cpu.model()) - flat(on_cpu.model(0))
    assert (flat(on_gpu.model()) - flat(on_cpu.model())).norm() < 0.02 * moved.norm()


@pytest.fixture
def replayed(monkeypatch):
    """Grows by one with each replay of a CUDA graph."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(id(graph)), replay(graph)))
    return graphs


class WaitsForDevice(Mixed):
    def forward(self, x):
        return super().forward(x * torch.tensor([0.5], device=x.device))


@pytest.mark.parametrize(
    ("path", "model", "overrides"),
    [
        ("stacked", Mixed, {}),
        ("stacked", Mixed, ALL_TERMS | {"heterogeneity.fraction": 0.5, "server.optimizer": "momentum"}),
        ("stacked", WaitsForDevice, {}),
        ("low_rank", dense_with_dropout, {}),
    ],
)
def test_the_default_path_equals_the_plain_one(train, replayed, path, model, overrides):
    overrides = overrides | {"model": model, "resources.gpus_per_worker": 1}
    fast, plain = train(UNEQUAL, overrides), train(UNEQUAL, overrides | {"resources.path": "plain"})
    assert fast.settings["resources"]["path"] == path
    assert bool(replayed) == (model is Mixed)
    assert_equal_runs(fast, plain)


@pytest.mark.parametrize("model", ["small_cnn", "resnet8"])
def test_what_a_worker_has_recorded_does_not_show_in_the_bits(train, replayed, model, monkeypatch, tmp_path):
    overrides = ON_GPU | {"model.name": model, "rounds": 4, "checkpoint.every": 1}
    whole = outcome(train(SHORT, overrides))
    assert replayed
    with pytest.raises(KeyboardInterrupt):
        train(SHORT, overrides, out=tmp_path / "stopped", callback=StopAfter(2))
    assert outcome(raysim.resume(tmp_path / "stopped", progress=False, report=False)) == whole
    monkeypatch.setattr(replays, "MAX_RECORDINGS", 0)
    assert outcome(train(SHORT, overrides)) == whole


def test_an_attack_and_a_private_run_work_and_repeat(train):
    overrides = ON_GPU | {"model.name": "lenet_zhu", "privacy.noise_multiplier": 0.001, "privacy.noise_at": "client"}
    overrides["privacy.seed"] = 1
    first, second = train(SHORT, overrides), train(SHORT, overrides)
    assert outcome(first) == outcome(second)
    settings = {"images": 1, "iterations": 200, "round": 0}
    found = [raysim.attack(run, settings, progress=False) for run in (first, second)]
    assert found[0].psnr == found[1].psnr > found[0].baseline_psnr


def test_two_workers_that_share_the_gpu_give_the_bits_of_none(train):
    pytest.importorskip("ray")
    overrides = ON_GPU | {"model.name": "resnet8", "resources.gpus_per_worker": 0.5, "resources.group_clients": 2}
    assert outcome(train(SHORT, overrides, workers=2)) == outcome(train(SHORT, overrides))
