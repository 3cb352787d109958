"""The compiled_low_rank path's kernels against a plain PyTorch loop."""

import copy
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import raysim
from raysim.core.deltas import DeltaSum
from raysim.training.compiled import library
from raysim.training.compiled.program import Program
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers import low_rank_kernels
from raysim.training.trainers.low_rank_kernels import DenseKernels
from tests.support import flat, vector_clients
from tests.training.compiled.networks import CLASSES, equipped, examples

# The widths of the inputs and the hidden layers, a client's examples, its batch size and its steps.
CASES = [
    ((7,), 5, 2, 3),
    ((16, 32), 16, 16, 1),
    ((40, 17, 3, 50), 23, 5, 12),
    ((350, 20), 60, 10, 6),
    ((3, 330, 9), 100, 64, 4),
    ((5, 6), 256, 1, 256),
]


def dense_network(widths, dtype):
    """Every third layer lacks a bias, and the third lacks a ReLU too."""
    torch.manual_seed(0)
    layers = []
    for number, (inputs, outputs) in enumerate(itertools.pairwise([*widths, CLASSES])):
        layers += [nn.ReLU()] * (number in (1, 2))
        layers.append(nn.Linear(inputs, outputs, bias=number % 3 != 1))
    return nn.Sequential(*layers).to(dtype)


def prepared(widths, count, batch_size, steps, mu=0.0, dtype=torch.float64):
    module = dense_network(widths, dtype)
    model_cache, weights = equipped(lambda: copy.deepcopy(module), widths[:1])
    optimizer = LocalOptimizer(0.05, mu=mu, anchor=weights.parameters)
    request = Request(examples(widths[:1], count), 3, steps, batch_size, False, weights, weights, optimizer)
    return module, model_cache.preprocessor, DenseKernels(module, model_cache.preprocessor), request


def train_in_pytorch(module, preprocessor, request):
    module, losses = copy.deepcopy(module), []
    anchors = [parameter.detach().clone() for parameter in module.parameters()]
    optimizer = torch.optim.SGD(module.parameters(), request.optimizer.lr)
    for batch in request.batches(preprocessor):
        loss = nn.functional.cross_entropy(module(batch.inputs), batch.targets)
        distance = sum((now - then).square().sum() for now, then in zip(module.parameters(), anchors, strict=True))
        optimizer.zero_grad()
        (loss + request.optimizer.mu / 2 * distance).backward()
        optimizer.step()
        losses += [loss.item()] * len(batch)
    return flat(module), np.mean(losses)


def record_dense_clients(recording):
    """Give test_builds.py the calls that train and add some clients, on scratch memory that holds NaN."""

    class RecordedProgram(Program):
        def run(self, step):
            recording.add([self], step, {})
            super().run(step)

    for number, case in enumerate(CASES):
        *_, kernels, request = prepared(*case, mu=number % 2, dtype=torch.float32)
        kernels._allocate = lambda size: torch.full([size], torch.nan)
        total = DeltaSum(torch.ones_like(request.base.parameters))
        with mock.patch.object(low_rank_kernels, "Program", RecordedProgram):
            for trained in kernels.train([replace(request, steps=1), request]):
                trained.as_sent()[0].add_to(total, 3)
            assert total.total().isfinite().all()
        recording.expected[recording.pointer(total.vector)] = total.vector.numpy()


@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize("case", CASES)
def test_they_equal_a_plain_loop(case, mu):
    module, preprocessor, kernels, request = prepared(*case, mu)
    parameters, loss = train_in_pytorch(module, preprocessor, request)
    other_version = request.base.with_parameters(request.base.parameters / 2)
    other = replace(request, steps=1, base=other_version, start=other_version, optimizer=LocalOptimizer(0.05))
    _, trained, _ = kernels.train([other, request, other])
    total = DeltaSum(torch.ones_like(parameters))
    trained.as_sent()[0].add_to(total, 3)
    torch.testing.assert_close(total.total(), 1 + 3 * (flat(module) - parameters), rtol=0, atol=1e-9)
    torch.testing.assert_close(trained.weights.parameters, parameters, rtol=0, atol=1e-9)
    assert trained.loss == pytest.approx(loss, abs=1e-9)


def test_a_sum_over_several_chunks_has_each_client_once(monkeypatch):
    module, preprocessor, kernels, request = prepared(*CASES[0])
    requests = [replace(request, seed=seed, steps=1 + seed % 3) for seed in range(7)]
    monkeypatch.setattr(low_rank_kernels, "_CHUNK_BYTES", 16_000)
    total, expected = DeltaSum(torch.zeros_like(flat(module))), 0
    for weight, trained in enumerate(kernels.train(requests), 1):
        trained.as_sent()[0].add_to(total, weight)
        expected += weight * (flat(module) - train_in_pytorch(module, preprocessor, requests[weight - 1])[0])
    torch.testing.assert_close(total.total(), expected, rtol=0, atol=1e-9)


def test_a_client_that_diverges_shows_it_and_leaves_no_trace_in_the_next():
    *_, kernels, request = prepared(*CASES[2])
    expected = next(kernels.train([request])).delta
    spoilt = examples((40,), 50)
    spoilt.views[0].inputs[7] = np.nan
    diverged, sound = kernels.train([replace(request, data=spoilt), request])
    assert np.isnan(diverged.loss)
    assert diverged.delta.isnan().any()
    assert sound.delta.equal(expected)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_that_is_no_class_is_refused(label):
    *_, kernels, request = prepared(*CASES[0])
    request.data.views[0].labels[2] = label
    with pytest.raises(IndexError, match=f"Target {label} "):
        next(kernels.train([request]))


def test_a_machine_without_the_kernels_takes_the_path_in_pytorch(train, monkeypatch):
    def refuse(*arguments):
        raise library.UnavailableError("there is no C++ compiler")

    monkeypatch.setattr(library, "load_kernels", refuse)
    assert train("quickstart", {"rounds": 0}).config.resources.path == "low_rank"
    with pytest.raises(raysim.ConfigError, match="compiled_low_rank cannot run on this machine"):
        train("quickstart", {"rounds": 0, "resources.path": "compiled_low_rank"})


@pytest.mark.parametrize(("weight_decay", "path"), [(0, "compiled_low_rank"), (0.1, "compiled")])
def test_stale_clients_take_the_path_only_in_the_kernels(train, weight_decay, path):
    overrides = {"asynchrony": {"kind": "fedbuff", "concurrency": 8, "buffer": 2}, "devices.seconds_per_example": 1}
    config = {"data": {"source": "digits", "limit": 100}, "partition.clients": 10, "model": "mlp", "rounds": 0}
    assert train(config, overrides | {"client.weight_decay": weight_decay}).config.resources.path == path


def dense64(input_shape, num_classes):
    return nn.Sequential(nn.Linear(input_shape[0], 20), nn.ReLU(), nn.Linear(20, num_classes)).double()


class AlsoFromElsewhere(raysim.Algorithm):
    """Its second request has a start of its own, and so goes to PyTorch."""

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train(client.train(mu=0.5).weights))


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm": AlsoFromElsewhere, "server.cohort": 4},
        {"asynchrony": {"kind": "fedbuff", "concurrency": 4, "buffer": 3}, "devices.seconds_per_example": 1},
    ],
)
def test_a_run_equals_the_plain_path(train, tmp_path, overrides):
    config, _ = vector_clients(tmp_path / "data", sizes=(3, 8, 13, 1, 5))
    config |= {"rounds": 4, "model": dense64, "client": {"batch_size": 4, "lr": 0.1}}
    fast, plain = train(config, overrides), train(config, overrides | {"resources.path": "plain"})
    assert fast.config.resources.path == "compiled_low_rank"
    torch.testing.assert_close(flat(fast.model()), flat(plain.model()), rtol=0, atol=1e-9)


@pytest.mark.parametrize("augment", [False, True])
def test_pixels_are_read_as_the_plain_path_reads_them(train, tmp_path, augment):
    images = np.random.default_rng(0).integers(0, 256, (30, 3, 9, 9), np.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(30) % 3)
    config = {"data": {"source": tmp_path / "images.npz", "augment": augment}, "partition.clients": 3, "rounds": 2}
    config |= {"model": "mlp", "client": {"batch_size": 3, "lr": 0.01}}
    fast, plain = (train(config, {"resources.path": path}) for path in ("auto", "plain"))
    assert fast.config.resources.path == "compiled_low_rank"
    torch.testing.assert_close(flat(fast.model()), flat(plain.model()), rtol=0, atol=1e-6)
