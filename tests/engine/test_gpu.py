"""Run these on a machine with a GPU. They use `workers: 0`, and so need no Ray."""

import pytest
import torch

from tests.support import flat, outcome

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT = {"base": "quickstart", "rounds": 2, "data.augment": True, "client.lr": 0.01}
ON_GPU = {"resources.gpus_per_worker": 1, "resources.deterministic": True}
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
