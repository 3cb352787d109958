"""Which models get the compiled path, and what a user hears where it cannot be had."""

import random
import shutil
import subprocess

import pytest
import torch
from torch import nn
from torch.nn import functional

import raysim
from raysim.engine.server import dispatch
from raysim.training.compiled import library
from raysim.training.compiled.graph import UnsupportedError
from raysim.training.compiled.tracing import trace_graph
from raysim.training.requests import Request
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.support import ROOT, outcome
from tests.training.compiled.networks import CLASSES, equipped, examples
from tests.training.equal_runs import ALL_TERMS, UNEQUAL, assert_equal_runs

SMALL = UNEQUAL | {"model": "tiny_cnn"}


class Usual(nn.Module):
    """As tutorials write it."""

    def __init__(self, input_shape=None, num_classes=10):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 10, 3, padding=1), nn.Conv2d(10, 20, 3, padding=1)
        self.norm, self.drop = nn.BatchNorm2d(20), nn.Dropout2d()
        self.hidden, self.head = nn.Linear(80, 50), nn.Linear(50, num_classes)
        self.double()

    def forward(self, x, return_features=False):
        x = functional.relu(functional.max_pool2d(self.first(x), 2))
        x = functional.relu(functional.max_pool2d(self.drop(self.norm(self.second(x))), 2))
        x = functional.dropout(self.hidden(x.view(-1, 80)).relu(), training=self.training)
        return x if return_features else functional.log_softmax(self.head(self.between(x)), dim=1)

    def between(self, x):
        return x


class Focal(raysim.Task):
    def loss(self, outputs, targets):
        each = functional.nll_loss(outputs, targets, reduction="none")
        return (1 - (-each).exp()) ** 2 * each


class Calibrated(raysim.Algorithm):
    def train_client(self, client, state):
        def loss(outputs, batch):
            return functional.cross_entropy(outputs + 0.1 * client.id * torch.arange(10), batch.targets)

        def on_module(module, batch):
            return loss(module(batch.inputs), batch) + module.head.weight.square().sum()

        first = client.train(output_loss=loss, mask=self.part("body"))
        return raysim.ClientUpdate(client.train(first.weights, loss=on_module, steps=1))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        ALL_TERMS,
        {"task": Focal, "client.optimizer": "adam", "client.eps": 1e-3},
        {"model.trainable": "last_layer"},
        {"algorithm": "scaffold", "algorithm.option": 1},
        {"algorithm": Calibrated},
        {"privacy.noise_multiplier": 0.1, "privacy.seed": 0, "model.trainable": "last_layer"},
    ],
    ids=["bare", "all terms", "task", "frozen", "scaffold", "losses", "private"],
)
def test_a_users_own_network_gets_it_and_ends_where_the_plain_path_does(train, overrides):
    fast, plain = (train(UNEQUAL, overrides | {"model": Usual, "resources.path": path}) for path in ("auto", "plain"))
    assert fast.settings["resources"]["path"] == "compiled"
    assert_equal_runs(fast, plain)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view(len(x), -1))
    backward = staticmethod(lambda _, gradient: -gradient)


def without_gradients(model, x):
    with torch.no_grad():
        return x.relu()


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda _, x: x.cumsum(1), "calls cumsum"),
        (lambda _, x: x.detach(), "calls detach"),
        (lambda _, x: x + torch.arange(len(x))[:, None], "position in the batch"),
        (lambda _, x: x - x.mean(0), "across examples"),
        (lambda _, x: x.flip(0), "across examples"),
        (lambda _, x: x[:32], "size of the batch|across examples"),
        (lambda _, x: x[:, None] + x, "across examples"),
        (lambda _, x: x.view(-1, 5, 10).squeeze().flip(1).view(-1, 50), "a batch of one"),
        (lambda _, x: (x[:, :9].mul_(2), x)[1], "in place, and then uses a view"),
        (lambda _, x: (x.view(-1, 5, 10), x.relu_())[0].flatten(1), "in place, and then uses a view"),
        (lambda _, x: torch.zeros(len(x), 50).add_(x), "into a parameter, a buffer or a constant"),
        (lambda _, x: x * (x > 0), "compares a layer's output"),
        (lambda _, x: x.float().double(), "converts a tensor"),
        (lambda model, x: x + next(model.parameters()).detach().sum(), "does not take by its name"),
        (lambda model, x: functional.linear(x, model.head.weight.repeat(5, 1)), "computes a layer's weights"),
        (lambda _, x: x if x.relu() else None, "cannot be traced"),
        (lambda model, x: functional.dropout(x, min(0.5, len(x) / 100), model.training), "size of the batch"),
        (lambda _, x: x.relu() if random.random() < 1e-9 else x, "random numbers"),
        (lambda model, x: x.relu() if model.training else x, "other layers in evaluation"),
        (lambda _, x: functional.dropout(x), "during evaluation"),
        (lambda model, x: x + model.norm.running_mean, "buffer norm.running_mean"),
        (lambda model, x: (model.norm(x[:, :20, None, None]), x)[1], "does not return"),
        (lambda _, x: x.view(2, -1).view(-1, 50), "across examples"),
        (lambda _, x: Reversal.apply(x), "gradients of its own"),
        (without_gradients, "without gradients"),
    ],
)
def test_what_a_graph_cannot_say_is_refused(between, reason):
    with pytest.raises(UnsupportedError, match=reason):
        trace_graph(type("Odd", (Usual,), {"between": between})(), (1, 8, 8), 32)


class Cumulative(Usual):
    def between(self, x):
        return x.cumsum(1)


class AsksItsType(Usual):
    def between(self, x):
        return x + x if isinstance(x, torch.Tensor) else x


def with_a_rare_layer(input_shape, num_classes):
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Sequential(nn.Flatten(), nn.Softshrink()), nn.Linear(144, 10))


def test_a_default_run_says_in_one_line_why_a_users_model_lacks_it_and_nothing_if_it_is_on_its_best_path(train):
    run = train(UNEQUAL, {"rounds": 0, "model": with_a_rare_layer})
    assert run.record["notices"] == [
        "The compiled path is not for this model: it calls softshrink, in 1.1 (Softshrink). So the path is kernels."
    ]
    for model in (Usual, "mlp"):
        assert train(UNEQUAL, {"rounds": 0, "model": model}).notices == []


@pytest.mark.parametrize(
    ("model", "reason"), [(Cumulative, "it calls cumsum"), (AsksItsType, "differs from ordinary autograd")]
)
def test_a_model_that_does_not_suit_takes_another_path_and_says_why(train, model, reason):
    run = train(UNEQUAL, {"rounds": 0, "model": model, "resources.path": "compiled"})
    assert run.settings["resources"]["path"] == "plain"
    assert reason in " ".join(run.notices)


@pytest.fixture
def cold(monkeypatch, tmp_path):
    """A node that has compiled nothing."""
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path / "cache")
    library.load_kernels.cache_clear()
    yield
    library.load_kernels.cache_clear()


def test_with_no_compiler_a_new_run_says_so_once_and_a_stored_one_is_refused(train, request, monkeypatch):
    stored = train(SMALL)
    request.getfixturevalue("cold")
    monkeypatch.setattr(library, "find_compilers", lambda target: [])
    run = train(SMALL)
    assert (stored.settings["resources"]["path"], run.settings["resources"]["path"]) == ("compiled", "kernels")
    assert ["there is no C++ compiler" in notice for notice in run.notices].count(True) == 1
    with pytest.raises(raysim.ConfigError, match=r"resources\.path: compiled cannot run on this machine"):
        raysim.resume(stored.path, {"rounds": 3}, progress=False)


def test_a_worker_that_cannot_compile_is_an_error(train, request, monkeypatch):
    def lose_the_compiler(*arguments):
        request.getfixturevalue("cold")
        monkeypatch.setattr(library, "find_compilers", lambda target: [["false"]])

    monkeypatch.setattr("raysim.engine.launch.results.write_frozen", lose_the_compiler)
    with pytest.raises(raysim.ConfigError, match=r"the node .* cannot run: false failed"):
        train(SMALL)


@pytest.mark.slow
def test_the_compiler_that_pip_installs_gives_the_same_bits(train, request, monkeypatch):
    overrides = SMALL | {"model": "resnet8", "rounds": 1, "client.momentum": 0.9}
    usual = train(overrides)
    request.getfixturevalue("cold")
    monkeypatch.setattr(library.shutil, "which", lambda name: None)
    assert outcome(train(overrides)) == outcome(usual)


def test_on_ray_it_gives_the_same_bits_and_so_do_sums_that_travel_apart(train, warm_ray, monkeypatch):
    overrides = UNEQUAL | {"model": "small_cnn", "algorithm": "scaffold", "resources.group_clients": 2}
    expected = outcome(train(overrides))
    assert outcome(train(overrides, workers=2)) == expected
    monkeypatch.setattr(dispatch, "_LARGE_MODEL", 1)
    assert outcome(train(overrides)) == expected


def test_a_run_of_0_2_0_on_the_low_rank_head_path_resumes_on_the_path_that_auto_gives(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "low_rank_head", tmp_path / "run")
    run = raysim.resume(tmp_path / "run", progress=False, report=False)
    assert run.settings["resources"]["path"] == "compiled"
    assert run.final["test_loss"] == pytest.approx(2.21771, rel=1e-5)  # where 0.2.0 ended


def test_a_damaged_library_is_built_again_and_leaves_a_loaded_one_whole(cold, monkeypatch):
    """A library of one function stands in for the kernels, which take seconds to build."""

    def build(target, flags, path):
        command = [*library.find_compilers(target)[0], "-shared", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=b"int answer(void) { return 42; }", check=True)

    monkeypatch.setattr(library, "_compile", build)
    first = library.load_kernels("float")
    [path] = library.cache_folder().rglob("*.so")
    content = path.read_bytes()
    for damaged in (b"", content[: len(content) // 2], content[:4096] + bytes(len(content) - 4096)):
        path.write_bytes(damaged)
        assert first.answer() == 42
        library.load_kernels.cache_clear()
        assert library.load_kernels("float").answer() == 42


def test_the_kernels_for_float_and_for_double_share_nothing_in_one_process():
    for dtype in (torch.float32, torch.float64):
        module = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), nn.LayerNorm(3), nn.Linear(3, CLASSES)).to(dtype)
        model_cache, weights = equipped(lambda module=module: module, (4,))
        request = Request(examples((4,), 3), 0, 1, 3, False, weights, weights, None)
        found, expected = (next(kind(model_cache).run([request])).delta for kind in (CompiledTrainer, PlainTrainer))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
