"""Every method follows the settings of a modern recipe, or refuses them by name."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import raysim
from raysim.config.default_space import build_default_space
from raysim.engine.launch import disk
from tests.methods import METHODS
from tests.reference import assign, full_gradient
from tests.support import flat, outcome
from tests.training.torch_loops import assert_same_model, small_run, take_steps

# Two rounds of three steps, whose learning rates are 0.3 times 1/2, 1, 1 and then 3/4, 1/2, 1/4.
BY_STEPS = {"rounds": 2, "client.lr": 0.3, "client.steps": 3}
BY_STEPS |= {"client.lr_schedule": {"kind": "linear", "warmup": 2, "per": "step"}}
LRS = [[0.15, 0.3, 0.3], [0.225, 0.15, 0.075]]


def gradient_at(model, parameters, data):
    assign(model, parameters)
    return full_gradient(model, data)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_scaffolds_variate_is_the_mean_gradient_by_the_learning_rates_applied(tmp_path, train, momentum):
    config, clients = small_run(tmp_path, (4, 7))
    run = train(config, BY_STEPS | {"algorithm": "scaffold", "client.momentum": momentum})
    model = run.model(0)
    x = flat(model)
    variates = [0, 0]
    for lrs in LRS:
        mean_variate = sum(variates) / 2
        trained = []
        for client, data in enumerate(clients):
            y = x
            velocity = 0
            gradients = []
            for lr in lrs:
                gradients.append(gradient_at(model, y, data))
                velocity = momentum * velocity + gradients[-1] - variates[client] + mean_variate
                y = y - lr * velocity
            weights = [sum(lr * momentum**age for age, lr in enumerate(lrs[step:])) for step in range(len(lrs))]
            variates[client] = sum(map(torch.mul, gradients, weights)) / sum(weights)
            trained.append(y)
        x = sum(trained) / 2
    torch.testing.assert_close(flat(run.model()), x)


def test_fedcm_leans_towards_the_mean_direction_by_the_learning_rates_applied(tmp_path, train):
    config, (data,) = small_run(tmp_path)
    run = train(config, BY_STEPS | {"algorithm": {"name": "fedcm", "alpha": 0.4}})
    model = run.model(0)
    y = flat(model)
    last_direction = 0
    for lrs in LRS:
        x = y
        for lr in lrs:
            y = y - lr * (0.4 * gradient_at(model, y, data) + 0.6 * last_direction)
        last_direction = (x - y) / sum(lrs)
    torch.testing.assert_close(flat(run.model()), y)


def test_fednova_normalises_a_constant_gradient_under_a_schedule(tmp_path, train):
    """With a proximal term the server's step is then the learning rates' sum times that gradient."""

    def linear(input_shape, num_classes):
        return nn.Linear(input_shape[0], num_classes).double()

    config, _ = small_run(tmp_path, model=linear)
    nova = {"client.optimizer": "nova", "client.mu": 0.8, "client.momentum": 0.5}
    run = train(config, BY_STEPS | nova | {"client.loss": lambda outputs, targets: outputs[:, 0].mean()})
    assert (run.model(0).bias - run.model().bias).tolist() == pytest.approx([sum(map(sum, LRS)), 0, 0])


def test_apfl_steps_both_models_with_the_kept_nesterov_momentum(tmp_path, train):
    config, (data,) = small_run(tmp_path)
    recipe = {"client.momentum": 0.7, "client.nesterov": True, "client.keep_state": True}
    run = train(config, BY_STEPS | recipe | {"algorithm": "apfl"})
    model = run.model(0)
    shared = flat(model)
    local = flat(model)
    optimizer = torch.optim.SGD([shared, local], momentum=0.7, nesterov=True)
    alpha = 0.5
    for lr in [*LRS[0], *LRS[1]]:
        mixture_gradient = gradient_at(model, shared.lerp(local, alpha), data)
        shared.grad = gradient_at(model, shared, data)
        local.grad = alpha * mixture_gradient
        alpha -= lr * (local - shared).dot(mixture_gradient).item()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    torch.testing.assert_close(flat(run.model()), shared)
    torch.testing.assert_close(flat(run.model(client=0)), shared.lerp(local, alpha))


def test_ditto_keeps_an_optimizer_for_each_model_and_the_disk_is_counted(tmp_path, train, monkeypatch):
    estimates = []
    estimate = disk.estimate_disk_use
    monkeypatch.setattr(disk, "estimate_disk_use", lambda run: estimates.append(estimate(run)) or estimates[-1])
    config, (data,) = small_run(tmp_path, algorithm={"name": "ditto", "pull": 0.5, "personal_epochs": 2})
    train(config, BY_STEPS | {"client.optimizer": "adamw"})
    run = train(config, BY_STEPS | {"client.optimizer": "adamw", "client.keep_state": True})
    shared = run.model(0)
    states_on_disk = 2  # the last round's, and the one in progress
    assert estimates[1]["client state"] - estimates[0]["client state"] == states_on_disk * 4 * flat(shared).nbytes

    personal = copy.deepcopy(shared)
    optimizers = {model: torch.optim.AdamW(model.parameters()) for model in (shared, personal)}
    for lrs in LRS:

        def pulled_loss(outputs, targets, x=flat(shared)):  # noqa: B008
            distance = nn.utils.parameters_to_vector(personal.parameters()) - x
            return functional.cross_entropy(outputs, targets) + 0.5 / 2 * distance.square().sum()

        for lr in lrs:
            for model, steps, loss in ((shared, 1, functional.cross_entropy), (personal, 2, pulled_loss)):
                optimizers[model].param_groups[0]["lr"] = lr
                take_steps(model, data, optimizers[model], steps, loss)
    assert_same_model(run, shared)
    torch.testing.assert_close(flat(run.model(client=0)), flat(personal))


def test_per_fedavg_adapts_by_one_plain_step_under_nesterov(tmp_path, train):
    config, (data,) = small_run(tmp_path, algorithm={"name": "per_fedavg", "inner_lr": 0.2})
    run = train(config, BY_STEPS | {"client.momentum": 0.7, "client.nesterov": True})
    model = run.model()
    torch.testing.assert_close(flat(run.model(client=0)), flat(model) - 0.2 * full_gradient(model, data))


def test_the_state_is_kept_under_asynchrony_and_dp_sgd(tmp_path, train):
    config, (data,) = small_run(tmp_path, **{"client.optimizer": "adamw", "client.keep_state": True})
    asynchronous = {"asynchrony": {"kind": "fedbuff", "buffer": 1, "concurrency": 1}, "devices.seconds_per_example": 1}
    private = {"privacy": {"unit": "example", "noise_multiplier": 0, "clip": 1e9, "assume_public": True}}
    runs = [train(config, overrides) for overrides in (asynchronous, private)]
    model = runs[0].model(0)
    take_steps(model, data, torch.optim.AdamW(model.parameters()), 3)
    for run in runs:
        assert_same_model(run, model)


def test_a_client_that_drops_out_keeps_its_state(tmp_path, train):
    config, (data,) = small_run(tmp_path, rounds=8, **{"client.optimizer": "adamw", "client.keep_state": True})
    run = train(config, {"devices": {"seconds_per_example": 1, "dropout": 0.5}})
    completed = run.metrics["local_loss"].count()
    assert 1 < completed < 8
    model = run.model(0)
    take_steps(model, data, torch.optim.AdamW(model.parameters()), completed)
    assert_same_model(run, model)


def test_the_default_search_ranges():
    space = build_default_space(raysim.load_config("diloco"))
    assert {key: dimension.values for key, dimension in space.items()} == {
        "client.lr": (1e-5, 0.1),
        "server.lr": (0.01, 3),
    }


@pytest.mark.slow
def test_the_new_keys_can_be_searched(tmp_path, warm_ray):
    config, _ = small_run(tmp_path, (20, 20), evaluation={}, **{"client.lr_schedule": "cosine"})
    space = {
        "client.optimizer": {"choice": ["adamw", "torch.optim.RMSprop"]},
        "client.optimizer_options.alpha": {"uniform": [0.5, 0.9]},
        "client.lr_schedule.warmup": {"uniform": [1, 3]},
        "client.label_smoothing": {"uniform": [0.1, 0.2]},
    }
    start = {"client.optimizer": "torch.optim.RMSprop"}
    search = raysim.tune({"base": config, "space": space, "trials": 4, "start_with": [start]}, out=tmp_path / "search")
    assert not search.trials["error"].any()
    assert set(search.trials["client.lr_schedule.warmup"]) <= {1, 2, 3}
    assert "torch.optim.RMSprop" in set(search.trials["client.optimizer"])


@pytest.mark.slow
def test_a_study_takes_the_keys_as_an_axis_and_is_not_extended_under_a_schedule(tmp_path, warm_ray):
    config, _ = small_run(tmp_path, (20, 20), evaluation={})
    recipes = {"usual": {}, "modern": {"client.lr_schedule.kind": "cosine", "client.lr_schedule.floor": 0.1}}
    study = raysim.study({"base": config, "axes": {"recipe": recipes}, "seeds": 1}, out=tmp_path / "study")
    assert study.results["test_loss"].nunique() == 2
    with pytest.raises(raysim.ConfigError, match=r"client\.lr_schedule has been laid out for 3 rounds"):
        raysim.resume(study.path, {"rounds": 5})


SMALL = {"rounds": 2, "data": {"limit": 60, "public": 0.01}, "partition.clients": 2}
SMALL |= {"client.batch_size": 16, "evaluation": {"limit": 20, "train_limit": 0, "every": 0}, "resources.path": "plain"}
SETTINGS = {"feddf": {"server_steps": 1}, "fedgkt": {"server_model": "resnet11"}, "fedrep": {"head_epochs": 1}}
MOMENTUM = {"client.momentum": 0.5}
ONLY_SGD = {"feddyn", "scaffold", "fedcm", "mime_lite", "apfl", "per_fedavg", "pfedme"}
NO_MOMENTUM = {"scaffold", "fedcm", "mime_lite"}
ALWAYS_KEEP = {"local", "centralized", "fedgkt"}
NO_SERVER_LR = {*ALWAYS_KEEP, "feddyn", "fedexp", "qfedavg", "fedmd", "fedproto", "heterofl", "gossip", "split"}


def convolutional(input_shape, num_classes):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, num_classes)]
    return nn.Sequential(*layers).double()


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_method_follows_each_setting_or_refuses_it(train, name):
    config = SMALL | {"algorithm": {"name": name} | SETTINGS.get(name, {})}
    if name == "centralized":
        del config["partition.clients"]
    if name == "fedbabu":
        config["evaluation.finetune.lr"] = 0.05
    if name != "fedgkt":
        config["model"] = convolutional

    def losses(overrides):
        row = outcome(train(config, overrides))[1][-1]
        return [value for key, value in row.items() if key.endswith("test_loss")]

    def is_refused(key, value, refusers):
        if name in refusers:
            with pytest.raises(raysim.ConfigError, match=key):
                train(config, {key: value})
        return name in refusers

    def assert_alike(overrides, other):
        assert losses(overrides) == pytest.approx(losses(other), rel=1e-3 if name in ("fedgkt", "feddf") else 1e-7)

    usual = losses({})
    halved = {"kind": "linear", "floor": 0.5, "rounds": 0}
    assert_alike({"client.lr": 0.1, "client.lr_schedule": halved}, {})
    if not is_refused("server.lr_schedule", halved, NO_SERVER_LR):
        assert losses({"server.lr": 2, "server.lr_schedule": halved}) == usual
    assert_alike({"client.label_smoothing": 0.3}, {"client.loss": nn.CrossEntropyLoss(label_smoothing=0.3)})
    assert losses({"client.label_smoothing": 0.3}) != usual
    if not is_refused("client.cutmix", 1, {"fedgkt", "fedntd", "fedproto"}):
        assert losses({"client.cutmix": 1}) != usual
    if not is_refused("client.optimizer", "adamw", ONLY_SGD):
        kept = {"client.lr": 0.01} | ({} if name == "split" else {"client.keep_state": True})
        assert_alike(kept | {"client.optimizer": "adamw"}, kept | {"client.optimizer": "torch.optim.AdamW"})
    if not is_refused("client.nesterov", True, NO_MOMENTUM):
        heavy_ball = losses(MOMENTUM)
        assert losses(MOMENTUM | {"client.nesterov": True}) != heavy_ball
        if not is_refused("client.keep_state", True, {"split"}):
            assert (losses(MOMENTUM | {"client.keep_state": True}) == heavy_ball) == (name in ALWAYS_KEEP)
