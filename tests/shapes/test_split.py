import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import raysim
from raysim.data.description import Description
from tests import reference
from tests.support import MODELS, flat, outcome, write_splits

MODES = ("relay", "parallel", "shared")


def split(**settings):
    return {"algorithm": {"name": "split", **settings}}


class Factor(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([value], dtype=torch.float64))

    def forward(self, inputs):
        return inputs * self.value


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = Factor(2.0)
        self.b = Factor(1.0)

    def forward(self, inputs):
        return self.b(self.a(torch.ones_like(inputs)))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("relay", [1.789078, 0.566661]), ("parallel", [1.812617, 0.605467]), ("shared", [1.888090, 0.517122])],
)
def test_the_worked_example(train, quadratic, mode, expected):
    run = train(quadratic([0, 1], steps=[1, 4]) | split(mode=mode, cut="a"), {"rounds": 1, "model": Product})
    assert flat(run.model()) == pytest.approx(expected, abs=6e-7)


def train_across_the_cut(front, back, data, steps):
    """The protocol itself: only a detached activation goes up, and only its gradient comes down."""
    optimizers = [torch.optim.SGD(half.parameters(), lr=0.1, momentum=0.5) for half in (front, back)]
    for rows in steps:
        front.zero_grad()
        back.zero_grad()
        activations = front(data[0][rows])
        received = activations.detach().requires_grad_()
        functional.cross_entropy(back(received), data[1][rows]).backward()
        optimizers[1].step()
        activations.backward(received.grad)
        optimizers[0].step()


def average(modules, sizes):
    states = [module.state_dict() for module in modules]
    return {
        name: sum(n * state[name].double() for n, state in zip(sizes, states, strict=True)) / sum(sizes)
        for name in states[0]
    }


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cut", [0, 1])
def test_each_mode_equals_the_protocol_with_a_batch_norm_on_either_side(train, vectors, mode, cut):
    config, clients = vectors(sizes=(4, 8, 14, 6))
    overrides = {"client": {"lr": 0.1, "momentum": 0.5, "batch_size": 4}, "server.cohort": 3}
    run = train(config | split(mode=mode, cut=cut), overrides | {"model": f"{MODELS}:batch_norm64"})

    model = run.model(0).train()
    front, back = model[: cut + 1], model[cut + 1 :]
    for number, cohort in enumerate(run.metrics.cohort[1:], 1):
        fronts = [front if mode == "relay" else copy.deepcopy(front) for _ in cohort]
        backs = [copy.deepcopy(back) if mode == "parallel" else back for _ in cohort]
        sizes = [len(clients[client][1]) for client in cohort]
        for client, size, own_front, own_back in zip(cohort, sizes, fronts, backs, strict=True):
            train_across_the_cut(own_front, own_back, clients[client], reference.batches(size, 4, number, client, 2))
        front.load_state_dict(average(fronts, sizes))
        back.load_state_dict(average(backs, sizes))
    for name, tensor in run.model().state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, model.state_dict()[name], rtol=0, atol=1e-10)


def test_parallel_is_fedavg_and_a_relay_does_not_depend_on_the_cut(train):
    def digest(**settings):
        return outcome(train(["quickstart", {"rounds": 2} | settings]))[0]

    assert digest(**split()) == digest()
    assert digest(**split(mode="relay", cut=1)) == digest(**split(mode="relay", cut=3))
    assert digest(**split(mode="relay", shuffle=True)) != digest(**split(mode="relay"))


@pytest.mark.parametrize("mode", MODES)
def test_the_bytes_and_the_time_of_the_2nn(train, tmp_path, mode):
    columns = {"x": torch.rand(30, 784).tolist(), "label": list(range(10)) * 3, "owner": [0] * 10 + [1] * 20}
    data = {"source": write_splits(tmp_path / "data", train=columns, test=columns), "client": "owner"}
    config = {"rounds": 1, "model": "mlp", "data": data, "client": {"epochs": 2, "batch_size": 8}}
    run = train(config | split(mode=mode), {"devices": {"seconds_per_example": 1, "up": 1e5, "down": 1e6}})
    assert run.final["bytes_up"] == 2 * 628_000 + 60 * 808
    assert run.final["bytes_down"] == 2 * 628_000 + 60 * 800
    share = 784 * 200 / (784 * 200 + 200 * 200 + 200 * 10)
    seconds = [n * share + (628_000 + n * 808) / 1e5 + (628_000 + n * 800) / 1e6 for n in (20, 40)]
    assert run.final["sim_seconds"] == pytest.approx(max(seconds) if mode == "parallel" else sum(seconds))


@pytest.mark.parametrize("name", ["small_cnn", "tiny_cnn_bn", "resnet18", "squeezenet1_0"])
def test_the_zoo_has_a_default_cut(name):
    from raysim.models.zoo import make_model_builder

    data = Description((3, 32, 32), 10, None, 255, [0.0], [1.0])
    cut = raysim.find_cut(make_model_builder(name, "batch", data)(), data, None)
    assert 0 < cut.share < 0.5 and cut.front


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.twice = (nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 3)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.head(self.twice(self.twice(hidden + self.inner(hidden))))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"algorithm.cut": "inner"}, "skip connection"),
        ({"algorithm.cut": "twice"}, "runs 2 times"),
        ({"algorithm.cut": "head"}, "the server would hold nothing"),
        ({"algorithm.cut": "frist"}, "no layer 'frist'.*first"),
        ({"algorithm.shuffle": True}, "would be ignored"),
        ({"client.clip": 1}, "client.clip"),
        ({"compression": "sign"}, "activations and labels"),
        ({"aggregation": "median"}, "activations and labels"),
        ({"adversary": "sign_flip"}, "activations and labels"),
        ({"secure": True}, "activations and labels"),
        ({"privacy": {"noise_multiplier": 1, "clip": 1, "assume_public": True}}, "activations and labels"),
        (
            {"privacy": {"unit": "example", "noise_multiplier": 1, "clip": 1, "assume_public": True}},
            "activations and labels",
        ),
        ({"asynchrony": "fedasync"}, "split"),
    ],
)
def test_what_split_learning_cannot_do_is_refused(train, vectors, overrides, reason):
    with pytest.raises(raysim.ConfigError, match=reason):
        train(vectors()[0] | split() | {"model": Skipping}, overrides)
