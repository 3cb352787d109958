"""Any module trains as in a plain PyTorch loop, on whichever path it gets."""

import copy
import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies
from torch import nn
from torch.nn import functional

import raysim
from raysim.models.outputs import logits_of
from tests import reference
from tests.support import StopAfter, flat, outcome, vector_clients, write_splits
from tests.training import unusual_models as models

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Please use quant"
)

QUICK = {"rounds": 2, "client": {"lr": 0.1, "batch_size": 3}, "evaluation.train_limit": 0, "diagnostics.every": 0}
SIZES = (5, 8, 6)


def seeded(build, dtype=torch.float64):
    def make(input_shape=None, num_classes=None):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build().double() if dtype == torch.float64 else build().to(dtype)

    return make


def fedavg(make, clients, rounds=2, optimizer=torch.optim.SGD, **options):
    """The mean of every dense floating-point tensor. Each client starts from a new module."""
    mean, total = {}, sum(len(labels) for _, labels in clients)
    for number in range(1, rounds + 1):
        start, mean = mean, {}
        for client, (inputs, labels) in enumerate(clients):
            model = make()
            if start and hasattr(model, "qconfig"):
                model(inputs.float())  # which gives the integer buffers their shapes
            for name, value in start.items():
                owner, _, attribute = name.rpartition(".")
                if (held := getattr(model.get_submodule(owner), attribute)) is None or held.shape != value.shape:
                    setattr(model.get_submodule(owner), attribute, value.clone())
                else:
                    held.data.copy_(value)
            stepper = optimizer([p for p in model.parameters() if p.requires_grad], **{"lr": 0.1} | options)
            for rows in reference.batches(len(labels), 3, number, client):
                stepper.zero_grad()
                outputs = model(inputs[rows].to(next(p for p in model.parameters() if not p.is_complex()).dtype))
                functional.cross_entropy(logits_of(outputs), labels[rows]).backward()
                stepper.step()
            for name, value in (*model.named_parameters(), *model.named_buffers()):
                if not value.is_sparse and (value.is_floating_point() or value.is_complex()):
                    mean[name] = mean.get(name, 0) + value.detach() * (len(labels) / total)
    return mean


def assert_tensors(run, expected, tolerance=1e-9):
    state = run.model().state_dict()
    torch.testing.assert_close({name: state[name] for name in expected}, expected, rtol=0, atol=tolerance)


@pytest.fixture
def data(tmp_path):
    return vector_clients(tmp_path / "data", SIZES)


@pytest.mark.parametrize(
    ("build", "notice"),
    [
        (models.InputGradient, None),
        (models.Strided, None),
        (models.MeanTeacher, "combined like buffers: teacher.0.weight"),
        (models.MaxNorm, None),
        (models.WarmingUp, "changes its attribute calls"),
        (models.OnAGraph, "as they were built: adjacency"),
        (models.LateBuffer, None),
        (models.Conditioned, None),
        (models.Fourier, None),
        (models.Forgetful, None),
        (models.parametrised, None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_model_with_a_habit_equals_a_plain_loop(train, data, build, notice):
    run = train([data[0], QUICK], {"model": seeded(build), "client.momentum": 0.5})
    assert_tensors(run, fedavg(seeded(build), data[1], momentum=0.5))
    others = [text for text in run.notices if not text.startswith("The compiled path")]
    assert any(notice in text for text in others) if notice else others == []
    torch.testing.assert_close(flat(run.model(2)), flat(run.model()))


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({}, {}),
        ({"client.momentum": 0.9}, {"momentum": 0.9}),
        ({"client.optimizer": "adam", "client.lr": 0.1}, {"optimizer": torch.optim.Adam}),
    ],
    ids=["sgd", "momentum", "adam"],
)
def test_a_parameter_without_a_gradient_stands_still_as_in_torch_optim(train, data, overrides, options):
    run = train([data[0], QUICK], {"model": seeded(models.Experts), "client.weight_decay": 0.1} | overrides)
    assert_tensors(run, fedavg(seeded(models.Experts), data[1], weight_decay=0.1, **options))
    assert run.model().spare.weight.equal(seeded(models.Experts)().spare.weight)


def test_a_path_that_gives_other_values_is_left_with_a_notice(train, data):
    def build():
        model = models.Base()
        model.spare = nn.Linear(4, 3)
        return model

    run = train([data[0], QUICK], {"model": seeded(build), "client.weight_decay": 0.1, "resources.path": "stacked"})
    assert run.settings["resources"]["path"] == "plain"
    assert "differs from ordinary autograd on this model, in spare.weight" in run.notices[0]
    assert_tensors(run, fedavg(seeded(build), data[1], weight_decay=0.1))


def test_a_model_that_insists_on_float32_is_proven_in_it(train, data):
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.float().view(-1, 1, 2, 2))

    make = seeded(lambda: Casting(nn.Conv2d(1, 4, 2), nn.Flatten(), nn.Linear(4, 3)), torch.float32)
    run = train([data[0], QUICK], {"model": make})
    assert run.settings["resources"]["path"] == "compiled"
    assert_tensors(run, fedavg(make, data[1]), 1e-6)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_dropout_has_one_mask_in_both_passes(train, data, use_reentrant):
    runs = [
        train([data[0], QUICK], {"model": seeded(partial(models.Checkpointed, each)), "resources.path": path})
        for each, path in ((use_reentrant, "auto"), (None, "plain"))
    ]
    assert flat(runs[0].model()).equal(flat(runs[1].model()))


def test_a_scripted_model_trains_whole_or_in_its_last_layer(train, data):
    make = seeded(lambda: torch.jit.script(models.with_batch_norm()))
    assert_tensors(train([data[0], QUICK], {"model": make}), fedavg(seeded(models.with_batch_norm), data[1]))
    trained = train([data[0], QUICK], {"model": make, "model.trainable": "last_layer"}).model().state_dict()
    assert [name for name, value in make().state_dict().items() if not value.equal(trained[name])] == [
        "3.weight",
        "3.bias",
    ]


def test_the_last_layer_may_be_parametrised(train, data):
    def by_hand():
        model = models.parametrised()
        model[0].requires_grad_(False)
        return model

    run = train([data[0], QUICK], {"model": seeded(models.parametrised), "model.trainable": "last_layer"})
    assert_tensors(run, fedavg(seeded(by_hand), data[1]))


def test_quantisation_aware_training_averages_its_observers(train, data):
    make = seeded(models.quantised, torch.float32)
    run = train([data[0], QUICK], {"model": make})
    assert_tensors(run, fedavg(make, data[1]), 1e-5)


def test_all_the_habits_give_the_same_bits_on_workers_and_after_a_resume(train, data, tmp_path, warm_ray):
    config = [data[0], QUICK, {"model": f"{models.__file__}:everything", "rounds": 3, "resources.group_clients": 1}]
    with pytest.raises(KeyboardInterrupt):
        train(config, {"checkpoint.every": 1}, workers=2, out=tmp_path / "stopped", callback=StopAfter(2))
    resumed = raysim.resume(tmp_path / "stopped", progress=False, report=False)
    assert outcome(resumed) == outcome(train(config))


def test_a_habit_that_the_trial_misses_is_an_error_with_its_name(train, data):
    class Late(models.MeanTeacher):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x) if self.steps > 5 else self.net(x)

    with pytest.raises(raysim.TrainingError, match=r"(?s)round 1, on client \d.*frozen parameter teacher\.0\.weight"):
        train([data[0], QUICK], {"model": seeded(Late), "client.epochs": 4})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_steps_as_torch_does_and_small_server_steps_add_up(train, tmp_path, dtype):
    class Same(raysim.Algorithm):
        def train_client(self, client, state):
            return raysim.ClientUpdate(dataclasses.replace(client.train(), delta=torch.ones(67)))

    (config, clients), make = vector_clients(tmp_path / "one", (8,)), seeded(models.net, dtype)
    run = train([config, QUICK], {"model": make, "rounds": 1})
    assert_tensors(run, fedavg(make, clients, rounds=1), torch.finfo(dtype).eps)
    assert "sums and state are float32" in run.notices[0]
    # Each of Adam's steps is its rate, which is under half a unit in the last place of most weights.
    rate = torch.finfo(dtype).eps / 32
    run = train(
        [config, QUICK], {"model": make, "algorithm": Same, "rounds": 32, "server": {"optimizer": "adam", "lr": rate}}
    )
    torch.testing.assert_close(flat(run.model()), (flat(make()).float() - 32 * rate).to(dtype))


def test_an_exception_in_an_evaluation_names_the_client(train, tmp_path):
    class Picky(models.Base):
        def forward(self, x):
            assert x.max() < 100, "out of range"
            return self.net(x)

    columns = {
        "x": [[1000.0 * (row == 9)] * 4 for row in range(12)],
        "y": [0, 1, 2] * 4,
        "client": sorted([0, 1, 2] * 4),
    }
    source = write_splits(tmp_path / "data", train=columns, test={name: own[:8] for name, own in columns.items()})
    with pytest.raises(raysim.TrainingError, match=r"^AssertionError in round 0, .* an example of client 2:"):
        train({"data": {"source": source, "client": "client", "normalize": False}, "model": seeded(Picky)})


@pytest.mark.parametrize("model", [lambda input_shape, num_classes: nn.Linear(10**5, 10**8), "mlp"])
def test_a_model_that_is_too_large_is_refused_by_its_setting(train, model, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 1 << 30}))
    with pytest.raises(raysim.ConfigError, match=r"model\.name: the model is too large .* data\.resize"):
        train({"model": model, "data.resize": 1024})


SPATIAL = [
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 1, bias=False),
    lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2),
    lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2),
    lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    lambda: nn.ConvTranspose2d(4, 4, 3, padding=1),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.InstanceNorm2d(4, affine=True),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.ReLU(),
    lambda: nn.PReLU(),
]
DENSE = [
    *(lambda bias=bias: nn.Linear(16, 16, bias) for bias in (True, False)),
    lambda: nn.LayerNorm(16),
    nn.GELU,
    nn.Tanh,
    nn.ELU,
]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    spatial=strategies.lists(strategies.sampled_from(SPATIAL), max_size=3),
    dense=strategies.lists(strategies.sampled_from(DENSE), max_size=3),
    options=strategies.sampled_from([{}, {"weight_decay": 0.1}, {"momentum": 0.5, "weight_decay": 0.01}]),
)
def test_every_path_equals_a_plain_loop_on_random_modules(spatial, dense, options):
    def build():
        front = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 3, padding=1), *(layer() for layer in spatial)]
        trunk = [*front, nn.Flatten()] if spatial else [nn.Linear(4, 16)]
        return nn.Sequential(*trunk, *(layer() for layer in dense), nn.Linear(16, 40), nn.SiLU(), nn.Linear(40, 3))

    with tempfile.TemporaryDirectory() as folder:
        config, clients = vector_clients(Path(folder, "data"), SIZES)
        expected, taken = fedavg(seeded(build), clients, **options), set()
        for path in ("plain", "kernels", "compiled", "low_rank", "stacked"):
            overrides = {"model": seeded(build), "resources": {"workers": 0, "gpus_per_worker": 0, "path": path}}
            overrides |= {f"client.{key}": value for key, value in options.items()}
            run = raysim.run(
                [copy.deepcopy(config), QUICK], overrides, out=Path(folder, path), progress=False, report=False
            )
            assert_tensors(run, expected)
            taken.add(run.settings["resources"]["path"])
        assert taken >= ({"stacked", "kernels"} if spatial else {"stacked"})
