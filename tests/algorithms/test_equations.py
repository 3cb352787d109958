"""Every baseline against its plain loop, in its limiting case, and against published test points."""

import numpy as np
import pytest
import safetensors.torch
import torch

from raysim.config.method_files import method_modules
from raysim.engine.launch.planning import draft_plan
from raysim.engine.preparation import prepare_data
from tests.algorithms import loops
from tests.methods import SHAPES
from tests.quadratic import HalfSquare, Point
from tests.support import MODELS, flat, write_splits
from tests.user_models import batch_norm64

SETTINGS = {
    "pfedme": {"pull": 3},
    "fedala": {"share": 1, "lr": 20},
    "fedntd": {"temperature": 2},
    "afl": {"weight_lr": 0.4},
    "feddf": {"server_steps": 5},
    "ifca": {"clusters": 3},
    "heterofl": {"widths": [1, 0.25, 0.5]},
}
WITH_PUBLIC = ("feddf", "fedmd")
LOOPED = sorted(method_modules().keys() - {"fedbn", *SHAPES})


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Four clients of unequal size, three of which lack a class."""
    rng, held = np.random.default_rng(1), ([0, 1], [1, 2], [0, 1, 2], [2])
    owners = np.repeat(range(4), (6, 9, 14, 7))
    labels = np.array([held[owner][at % len(held[owner])] for at, owner in enumerate(owners)])
    columns = {"x": (rng.normal(size=(36, 4)) + labels[:, None] / 2).tolist(), "label": labels, "owner": owners}
    source = write_splits(tmp_path_factory.mktemp("data"), train=columns, test=columns)
    return {
        "rounds": 8,
        "model": f"{MODELS}:tanh64",
        "data": {"source": source, "client": "owner", "normalize": False},
        "client": {"batch_size": "full", "lr": loops.RATE, "epochs": loops.STEPS},
        "server.cohort": 2,
        "evaluation.every": 0,
    }


def tensors(block):
    return torch.tensor(block.inputs).double(), torch.tensor(block.labels)


def clients_of(data):
    return [tensors(data.clients.gather_spans([data.clients.index.client_span(client)])) for client in range(4)]


def check_against_loop(train, config, name, settings, client=None, **arguments):
    overrides = {"algorithm": {"name": name, **settings}, "data.public": 0.2 * (name in WITH_PUBLIC)}
    run = train(config, overrides | {f"client.{key}": value for key, value in (client or {}).items()})
    arguments |= client or {}
    data = prepare_data(run.config)
    experiment, clients, cohorts = (
        draft_plan(run.config, data).experiment,
        clients_of(data),
        list(run.metrics.cohort[1:]),
    )
    start = first = experiment.model.weights.parameters
    if name == "ifca":
        start = [model.parameters for model, _ in experiment.algorithm.init_server(experiment.model.weights)]
    arguments |= {"public": tensors(data.public.block(0))[0]} if data.public else {}
    shared, own = getattr(loops, name)(clients, start, cohorts, **arguments)
    close = {"rtol": 0, "atol": 1e-6 if arguments.get("hessian") else 1e-9}
    if shared is not None:
        torch.testing.assert_close(flat(run.model("last")), shared, **close)
    assert ("personal_test_loss" in run.final) == (own is not None)
    tests = [
        tensors(data.evaluation["test"].gather_spans([data.evaluation["test"].index.client_span(c)])) for c in range(4)
    ]
    for client, (model, (inputs, labels)) in enumerate(zip(own or (), tests, strict=False)):
        logits = model(inputs) if callable(model) else loops.forward(model, inputs)[0]
        torch.testing.assert_close(run.model(client=client)(inputs), logits, **close)
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        assert run.client_results.personal_loss[client] == pytest.approx(loss, abs=close["atol"])
    fedavg = loops.fedavg(clients, first, cohorts)[0]
    assert any(callable(model) or (model - fedavg).abs().max() > 1e-3 for model in own or [shared])


@pytest.mark.parametrize("name", LOOPED)
def test_it_equals_its_plain_loop_and_not_fedavg(train, config, name):
    check_against_loop(train, config, name, SETTINGS.get(name, {}))


@pytest.mark.parametrize(
    ("name", "client"),
    [
        ("mime_lite", {"weight_decay": 0.2, "clip": 0.3}),
        ("fedcm", {"weight_decay": 0.2}),
        ("pfedme", {"weight_decay": 0.2}),
        ("apfl", {"weight_decay": 0.2, "clip": 0.3, "momentum": 0.5}),
        ("heterofl", {"weight_decay": 0.2, "clip": 0.3}),
    ],
)
def test_weight_decay_and_clipping_reach_every_model_that_trains(train, config, name, client):
    check_against_loop(train, config, name, SETTINGS.get(name, {}), client)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("pfedme", {"refresh": False}),
        ("fedala", {"refresh": False}),
        ("fedproto", {"predicts": "all_classes"}),
        ("fedmd", {"digest_loss": "absolute"}),
        ("heterofl", {"mask": False}),
    ],
)
def test_a_variant_equals_its_plain_loop(train, config, name, variant):
    check_against_loop(train, config, name, SETTINGS.get(name, {}) | variant, **variant)


def test_per_fedavgs_differences_give_the_exact_second_order_step(train, config):
    check_against_loop(train, config, "per_fedavg", {"hessian": True}, hessian=True)


def test_fedbn_keeps_batch_norm_and_its_statistics_at_home(train, config):
    config = config | {"model": batch_norm64, "algorithm": "fedbn"}
    run, start = train(config), train(config, {"rounds": 0}).model()
    clients, own = clients_of(prepare_data(run.config)), [batch_norm64((4,), 3) for _ in range(4)]
    shared = start.state_dict()
    for cohort in run.metrics.cohort[1:]:
        for client in cohort:
            own[client].load_state_dict({k: v for k, v in shared.items() if k[0] != "1"}, strict=False)
            optimizer = torch.optim.SGD(own[client].parameters(), loops.RATE)
            for _ in range(loops.STEPS):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(own[client](clients[client][0]), clients[client][1]).backward()
                optimizer.step()
        shared = {k: loops.mean(clients, {i: own[i].state_dict()[k] for i in cohort}) for k in shared if k[0] != "1"}
    torch.testing.assert_close(run.model().state_dict(), start.state_dict() | shared)
    for client in range(4):
        torch.testing.assert_close(run.model(client=client).state_dict(), own[client].state_dict() | shared)


UNIFORM, ALONE = {"server.weighting": "uniform"}, {"algorithm": "local"}


@pytest.mark.parametrize(
    ("name", "settings", "equal", "models"),
    [
        ("ditto", {}, {}, "global"),
        ("ditto", {"pull": 0, "personal_epochs": 2}, ALONE, "everyone"),
        ("apfl", {}, {}, "global"),
        ("apfl", {"alpha": 1, "adaptive": False}, ALONE, "everyone"),
        ("pfedme", {"pull": 2, "inner_steps": 1, "inner_lr": 0.5}, {"client.epochs": 1}, "global"),
        ("per_fedavg", {"inner_lr": 0}, UNIFORM, "global"),
        ("fedala", {"lr": 0}, {}, "global"),
        ("ifca", {"clusters": 1}, {}, "own"),
        ("moon", {"mu": 0}, {}, "global"),
        ("moon", {"mu": 1e-14}, {}, "global"),
        ("fedsam", {"rho": 0}, {}, "global"),
        ("fedsam", {"rho": 1e-14}, {}, "global"),
        ("fedlc", {"tau": 1e-14}, {}, "global"),
        ("fedrs", {"alpha": 1 - 1e-14}, {}, "global"),
        ("fedntd", {"beta": 1e-14}, {}, "global"),
        ("fedcm", {"alpha": 1}, {}, "global"),
        ("mime_lite", {"momentum": 0}, {}, "global"),
        ("fedexp", {"eps": 1e9}, {}, "global"),
        ("qfedavg", {"q": 0}, UNIFORM, "global"),
        ("afl", {"weight_lr": 0}, UNIFORM, "global"),
        ("fedproto", {"weight": 1e-14}, ALONE, "own"),
        ("feddf", {"server_steps": 0}, {}, "global"),
        ("fedmd", {"digest_epochs": 0}, ALONE, "own"),
        ("heterofl", {"widths": [1], "mask": False}, UNIFORM | {"client.clip": 1}, "global"),
    ],
)
def test_its_limiting_case(train, config, name, settings, equal, models):
    shared = {"rounds": 3, "data.public": 0.2, "server.cohort": 4 if models == "everyone" else 3}
    shared |= {key: value for key, value in equal.items() if key.startswith("client")}
    run, other = train(config, shared | {"algorithm": {"name": name, **settings}}), train(config, shared | equal)
    client, its = None if models == "global" else 2, 2 if equal is ALONE else None
    torch.testing.assert_close(
        flat(run.model("last", client=client)), flat(other.model(client=its)), rtol=0, atol=1e-11
    )


@pytest.mark.parametrize("name", ["fedper", "lg_fedavg", "fedbn"])
def test_with_one_client_a_private_part_changes_nothing(train, config, name):
    alone = config | {"model": batch_norm64, "server.cohort": 1, "partition": {"kind": "iid", "clients": 1}}
    run = train(alone, {"algorithm": name})
    assert run.final["personal_test_loss"] == pytest.approx(train(alone).final["test_loss"], abs=1e-11)


@pytest.mark.parametrize("model", ["mlp", "resnet8"])
def test_dittos_global_model_is_fedavgs_bit_for_bit(train, model):
    config = {"rounds": 2, "model": model, "data.limit": 200, "evaluation.limit": 30}
    assert torch.equal(flat(train(config, {"algorithm": "ditto"}).model()), flat(train(config).model()))


@pytest.mark.parametrize(
    ("algorithm", "iterates", "personal"),
    [
        ({"name": "fedsam"}, [1.705855, 1.476995], None),
        ({"name": "per_fedavg"}, [1.752875, 1.555700], None),
        ({"name": "per_fedavg", "hessian": True}, [1.775642, 1.592533], None),
        ({"name": "pfedme"}, [1.858329, 1.732865], None),
        ({"name": "qfedavg", "q": 1}, [1.859908, 1.730072], None),
        ({"name": "mime_lite"}, [1.970298, 1.907982], None),
        ({"name": "fedcm"}, [1.970298, 1.908148], None),
        ({"name": "afl", "weight_lr": 0.1}, [1.728050, 1.522277], None),
        ({"name": "apfl"}, [1.728050, 1.516459], [(1.809299, 0.468808), (1.693860, 0.437622)]),
    ],
)
def test_the_scalar_problem(tmp_path, train, monkeypatch, algorithm, iterates, personal):
    monkeypatch.setattr(
        "raysim.training.workload.draw_local_epochs", lambda config, round_number, client: (1, 4)[client]
    )
    columns = {"x": [[0.0], [0.0]], "label": [0.0, 1.0], "owner": [0, 1]}
    data = {"source": write_splits(tmp_path / "data", train=columns, test=columns), "client": "owner"}
    config = {"rounds": 2, "task": HalfSquare, "data": data, "model": Point, "client.lr": 0.1, "checkpoint.every": 1}
    run = train(config, {"algorithm": algorithm})
    assert [run.model(number).x.item() for number in (1, 2)] == pytest.approx(iterates, abs=6e-7)
    for client, (own, alpha) in enumerate(personal or ()):
        assert run.model(client=client).x.item() == pytest.approx(alpha * own + (1 - alpha) * iterates[1], abs=2e-6)
    if algorithm["name"] == "afl":
        assert run.final["largest_weight"] == pytest.approx(0.6364, abs=6e-5)
        assert run.final["test_loss"] == pytest.approx((sum(iterates) / 2 - 0.5) ** 2 / 2 + 1 / 8, abs=2e-6)


@pytest.mark.parametrize(("name", "averaged_rounds"), [("fedexp", [3, 4]), ("afl", [1, 2, 3, 4])])
def test_a_mean_of_iterates_is_scored_predicts_and_is_exported(train, config, tmp_path, name, averaged_rounds):
    run = train(config, {"algorithm": name, "rounds": 4, "checkpoint": {"every": 1, "keep": 4}})
    inputs, labels = tensors(prepare_data(run.config).evaluation["test"].block(0))
    mean = torch.stack([flat(run.model(number)) for number in averaged_rounds]).mean(dim=0)
    loss_at = loops.loss_of((inputs, labels))
    assert run.final["test_loss"] == pytest.approx(loss_at(mean).item())
    assert run.final["last_iterate_test_loss"] == pytest.approx(loss_at(flat(run.model(4))).item())

    probabilities = run.predict(inputs.numpy()).drop(columns="prediction").to_numpy()
    np.testing.assert_allclose(probabilities, loops.forward(mean, inputs)[0].softmax(dim=1), atol=1e-6)
    exported = run.model(4)
    exported.load_state_dict(safetensors.torch.load_file(run.export(tmp_path / "export") / "model.safetensors"))
    torch.testing.assert_close(flat(exported), mean)


def test_afl_averages_the_running_statistics_with_the_parameters(train, config):
    run = train(config, {"algorithm": "afl", "model": batch_norm64, "rounds": 3, "checkpoint": {"every": 1, "keep": 3}})
    model = run.model()
    iterates = [run.model(number).state_dict() for number in (1, 2, 3)]
    model.load_state_dict({key: sum(iterate[key] for iterate in iterates) / 3 for key in iterates[0]})
    inputs, labels = tensors(prepare_data(run.config).evaluation["test"].block(0))
    assert run.final["test_loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(inputs), labels).item())


def test_ifca_gives_every_cluster_a_new_head_on_a_trained_body(train, config):
    """One trained head among random ones would be chosen by every client, for ever."""
    trained = train(config)
    run = train(config, {"algorithm": "ifca", "model.init": str(trained.path), "rounds": 0})
    experiment = draft_plan(run.config, prepare_data(run.config)).experiment
    start = flat(trained.model())
    for model, _ in experiment.algorithm.init_server(experiment.model.weights):
        assert torch.equal(model.parameters != start, loops.HEAD)


def test_lg_fedavg_shares_as_many_layers_as_it_is_told(train, config):
    run = train(config, {"algorithm": {"name": "lg_fedavg", "shared_layers": 2}})
    torch.testing.assert_close(flat(run.model(client=0)), flat(train(config).model()))
