"""The low-rank path's kernels against a plain PyTorch loop."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import raysim
from raysim.core.deltas import DeltaSum
from raysim.training.compiled import library
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.low_rank_kernels import DenseKernels
from tests.support import flat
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
    """Give test_builds.py the calls of some clients, whose scratch memory is no larger than they need and holds NaN."""
    for number, case in enumerate(CASES):
        _, preprocessor, kernels, request = prepared(*case, dtype=torch.float32)
        lengths, order, _ = request.plan_steps()
        batch = next(preprocessor.batches(request.data, order, len(order)))
        *arguments, rows, histories = kernels._make_training(tuple(lengths))[0].calls[0].arguments[:-4]
        sizes = (len(histories), len(histories), 16 * rows, rows * rows, 2 * CLASSES * max(lengths))
        histories, *scratch = (torch.full([size], torch.nan) for size in sizes)
        total = torch.ones(kernels.size)
        calls = [
            Call("pack_dense", (*kernels._network, request.base.parameters, kernels._packed)),
            Call("train_dense", (*arguments, rows, histories, *scratch)),
            Call("add_dense_delta", (*kernels._network, histories, rows, len(order), total)),
        ]
        fields = {"inputs": batch.inputs, "labels": batch.targets}
        addresses = {name: values.data_ptr() for name, values in fields.items()}
        step = StepState(**addresses, learning_rate=0.05, prox_mu=number % 2, gradient_weight=3)
        program = Program(kernels._library, calls)
        recording.add([program], step, fields)
        program.run(step)
        assert total.isfinite().all()
        recording.expected[recording.pointer(total)] = total.numpy()


@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize("case", CASES)
def test_they_equal_a_plain_loop(case, mu):
    module, preprocessor, kernels, request = prepared(*case, mu)
    parameters, loss = train_in_pytorch(module, preprocessor, request)
    trained = kernels.train(request)
    kernels.train(replace(request, seed=4, steps=1))  # which uses the first client's memory again
    total = DeltaSum(torch.ones_like(parameters))
    trained.as_sent()[0].add_to(total, 3)
    torch.testing.assert_close(total.total(), 1 + 3 * (flat(module) - parameters), rtol=0, atol=1e-9)
    torch.testing.assert_close(trained.weights.parameters, parameters, rtol=0, atol=1e-9)
    assert trained.loss == pytest.approx(loss, abs=1e-9)


def test_a_client_that_diverges_shows_it_and_leaves_no_trace_in_the_next():
    *_, kernels, request = prepared(*CASES[2])
    expected = kernels.train(request).delta
    spoilt = examples((40,), 50)
    spoilt.views[0].inputs[7] = np.nan
    diverged = kernels.train(replace(request, data=spoilt))
    assert np.isnan(diverged.loss)
    assert diverged.delta.isnan().any()
    assert kernels.train(request).delta.equal(expected)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_that_is_no_class_is_refused(label):
    *_, kernels, request = prepared(*CASES[0])
    request.data.views[0].labels[2] = label
    with pytest.raises(IndexError, match=f"Target {label} "):
        kernels.train(request)


def test_a_machine_without_the_kernels_never_takes_the_path(train, monkeypatch):
    def refuse(real_type):
        raise library.UnavailableError("there is no C++ compiler")

    monkeypatch.setattr(library, "load_kernels", refuse)
    assert train("quickstart", {"rounds": 0}).config.resources.path not in ("low_rank", "compiled")
    with pytest.raises(raysim.ConfigError, match="low_rank cannot run on this machine"):
        train("quickstart", {"rounds": 0, "resources.path": "low_rank"})


@pytest.mark.parametrize(("weight_decay", "path"), [(0, "low_rank"), (0.1, "compiled")])
def test_stale_clients_take_the_path_only_in_the_kernels(train, weight_decay, path):
    overrides = {"asynchrony": {"kind": "fedbuff", "concurrency": 8, "buffer": 2}, "devices.seconds_per_example": 1}
    config = {"data": {"source": "digits", "limit": 100}, "partition.clients": 10, "model": "mlp", "rounds": 0}
    assert train(config, overrides | {"client.weight_decay": weight_decay}).config.resources.path == path
