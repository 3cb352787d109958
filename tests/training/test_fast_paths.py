"""The fast paths against the plain one, in float64."""

import copy

import pytest
import torch
from hypothesis import assume, given, strategies
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from raysim.core.environment import CPU
from raysim.models import imagenet
from raysim.models.small import small_cnn
from raysim.training.operators import fast_layers
from raysim.training.operators.im2col import convolve_windows
from raysim.training.trainers import stacked
from raysim.training.worker_model import WorkerModel
from tests.support import MODELS, flat
from tests.training.equal_runs import ALL_TERMS, UNEQUAL, Mixed, assert_equal_runs, dense_with_dropout


@pytest.mark.parametrize("path", ["kernels", "stacked"])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        ALL_TERMS | {"heterogeneity.fraction": 0.5, "server.optimizer": "momentum"},
        {"client.optimizer": "adam", "client.eps": 1e-3, "client.steps": 4, "model.trainable": "last_layer"},
    ],
    ids=["bare", "all terms", "adam, frozen"],
)
def test_it_equals_the_plain_path(train, path, overrides, monkeypatch):
    monkeypatch.setattr(stacked, "_INPUT_VALUES_AT_ONCE", 3 * 4 * 64)
    fast, plain = (train(UNEQUAL, overrides | {"model": Mixed, "resources.path": p}) for p in (path, "plain"))
    assert [run.settings["resources"]["path"] for run in (fast, plain)] == [path, "plain"]
    assert_equal_runs(fast, plain)


def cnn64(input_shape, num_classes):
    return small_cnn(input_shape, num_classes).double()


@pytest.mark.parametrize(
    ("path", "overrides"),
    [
        ("compiled", {"model": cnn64, "client.optimizer": "nova", "heterogeneity.fraction": 0.5}),
        ("compiled", {"model": cnn64, "data.resize": 14}),
        ("low_rank", {"model": dense_with_dropout}),
    ],
)
def test_the_default_path_equals_the_plain_path(train, path, overrides):
    fast, plain = train(UNEQUAL, overrides), train(UNEQUAL, overrides | {"resources.path": "plain"})
    assert fast.settings["resources"]["path"] == path
    assert_equal_runs(fast, plain)


def test_kernels_serve_stateful_methods_too(train):
    overrides = {"model": Mixed, "algorithm": "feddyn", "resources.path": "kernels"}
    fast, plain = train(UNEQUAL, overrides), train(UNEQUAL, overrides | {"resources.path": "plain"})
    assert fast.settings["resources"]["path"] == "kernels"
    assert_equal_runs(fast, plain)


@pytest.mark.parametrize("build", [imagenet.resnet18, imagenet.squeezenet1_0])
def test_the_zoos_gradients_are_the_same_under_kernels(build):
    torch.manual_seed(0)
    module, images = build((3, 32, 32), 10).double(), torch.randn(4, 3, 32, 32, dtype=torch.float64)
    models = [WorkerModel(copy.deepcopy(module), CPU, layout) for layout in (None, fast_layers.MemoryFormats())]
    plain, fast = (m.flatten(m.gradients(lambda m=m: m.module(images).sin().mean(), defer=True)) for m in models)
    torch.testing.assert_close(fast, plain, rtol=0, atol=1e-9)


def test_a_step_under_kernels_keeps_none_of_its_activations():
    model, seen = WorkerModel(imagenet.squeezenet1_0((3, 32, 32), 10), CPU, fast_layers.MemoryFormats()), []
    model.module.features[3].register_forward_hook(
        lambda *given: seen.append(StorageWeakRef(given[2].untyped_storage()))
    )
    for _ in range(2):
        model.apply_sgd_step(model.gradients(lambda: model.module(torch.ones(2, 3, 32, 32)).sum(), defer=True), 0.1)
    assert seen[0].expired()


SIDES = strategies.tuples(strategies.integers(1, 4), strategies.integers(1, 4))


@given(SIDES, SIDES, SIDES, SIDES, strategies.integers(1, 2))
def test_a_convolution_as_a_product_equals_the_stock_one(size, kernel, stride, padding, dilation):
    layer = nn.Conv2d(2, 3, kernel, stride, [side - 1 for side in padding], dilation).double()
    assume(all(n + 2 * p > dilation * (k - 1) for n, p, k in zip(size, layer.padding, kernel, strict=True)))
    images = torch.randn(2, 2, *size, dtype=torch.float64, requires_grad=True)

    def values(forward=layer):
        output = forward(images)
        return output, *torch.autograd.grad(output.sin().sum(), [images, layer.weight, layer.bias])

    expected = values()
    torch.testing.assert_close(values(lambda x: convolve_windows(layer, x)), expected, rtol=0, atol=1e-12)
    model = WorkerModel(layer, CPU, fast_layers.MemoryFormats())
    torch.testing.assert_close(values(), expected, rtol=0, atol=1e-12)
    deferred = model.flatten(model.gradients(lambda: layer(images).sin().sum(), defer=True))
    torch.testing.assert_close(images.grad, expected[1], rtol=0, atol=1e-12)
    torch.testing.assert_close(deferred, torch.cat([expected[2].flatten(), expected[3]]), rtol=0, atol=1e-12)


class Branching(Mixed):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def hooked(input_shape, num_classes):
    model = Mixed(input_shape, num_classes)
    model.point.weight.register_hook(lambda gradient: 2 * gradient)
    return model


@pytest.mark.parametrize(
    ("path", "model"),
    [(path, model) for path in ("kernels", "stacked") for model in (f"{MODELS}:Noisy", hooked)]
    + [("stacked", Branching)],
)
def test_what_a_path_does_not_know_takes_the_plain_one(train, path, model):
    assert (
        train(UNEQUAL, {"rounds": 0, "model": model, "resources.path": path}).settings["resources"]["path"] == "plain"
    )


def test_bf16_is_an_option_that_changes_the_bits_a_little(train):
    full, half = (train("quickstart", {"rounds": 2, "resources.precision": p}) for p in ("float32", "bf16"))
    assert half.settings["resources"]["path"] == "plain"
    assert 1e-5 < (flat(half.model()) - flat(full.model())).abs().max() < 0.05
