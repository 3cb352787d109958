"""What every baseline must keep: the same bits, the bytes, the paths, a search, and clear refusals."""

import ast
import importlib
import inspect

import pytest
import torch
from torch import nn

import raysim
from raysim.cli.main import app
from raysim.config.method_files import method_modules
from raysim.config.methods import BUILT_IN
from tests.methods import SHAPES
from tests.support import MODELS, StopAfter, flat, outcome, vector_clients
from tests.tuning.plans import plan_of

NAMES = sorted(method_modules().keys() - set(SHAPES))
SMALL = {"rounds": 3, "data": {"limit": 90, "public": 0.02}, "partition": {"kind": "dirichlet", "clients": 5}}
SMALL |= {"server.cohort": 3, "client": {"batch_size": 8, "lr": 0.05}, "evaluation": {"limit": 40, "train_limit": 0}}


def quick(name):
    return {"algorithm": {"name": name} | ({"server_steps": 3} if name == "feddf" else {})}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_users_noisy_model_has_the_same_bits_after_a_stop_and_on_ray(warm_ray, train, tmp_path, name):
    config = SMALL | quick(name) | {"model": f"{MODELS}:Noisy", "checkpoint.every": 1, "resources.group_clients": 2}
    whole = train(config)
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(1))
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, report=False, progress=False)
    assert outcome(resumed) == outcome(whole)


def convolutional(input_shape, num_classes):
    body = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(128, num_classes)).double()


def dense(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, num_classes)).double()


STEERED, OF_OUTPUTS = ("apfl", "pfedme", "per_fedavg", "fedsam"), ("fedlc", "fedrs", "fedntd")


@pytest.mark.parametrize("name", NAMES)
def test_the_fast_paths_equal_the_plain_one(train, name):
    paths = {convolutional: "compiled"}
    if name not in (*STEERED, *OF_OUTPUTS, "fedbn", "heterofl"):
        paths[dense] = "compiled" if name in ("moon", "fedproto") else "low_rank"
    for model, path in paths.items():
        fast, plain = (train(SMALL | quick(name), {"model": model, "resources.path": p}) for p in ("auto", "plain"))
        assert fast.settings["resources"]["path"].replace("compiled_low_rank", "low_rank") == path
        for key in (key for key in plain.final if key.endswith("loss")):
            assert fast.final[key] == pytest.approx(plain.final[key], rel=1e-6 if name == "feddf" else 1e-9), key


@pytest.mark.parametrize("path", ["compiled", "kernels"])
@pytest.mark.parametrize("client", [{"momentum": 0.9, "weight_decay": 0.1, "clip": 1}, {"optimizer": "adam"}])
def test_a_direction_goes_with_any_client_optimizer_on_any_path(train, path, client):
    config = [SMALL, {"algorithm": "fedsam", "model": convolutional, "client": client | {"class_weights": "balanced"}}]
    fast, plain = (train(config, {"resources.path": each}) for each in (path, "plain"))
    assert fast.settings["resources"]["path"] == path
    assert fast.final["local_loss"] == pytest.approx(plain.final["local_loss"], rel=1e-7)
    torch.testing.assert_close(fast.model().state_dict(), plain.model().state_dict(), rtol=0, atol=1e-6)


WHOLE, HEAD = 8 * 43, 8 * 18
TRAFFIC = {
    **dict.fromkeys(("fedper", "fedrep", "fedbabu"), (WHOLE - HEAD, WHOLE - HEAD)),
    **dict.fromkeys(("qfedavg", "afl"), (WHOLE + 8, WHOLE)),
    "fedbn": (WHOLE, WHOLE),
    "lg_fedavg": (HEAD, HEAD),
    "ifca": (WHOLE + 8, 2 * WHOLE),
    "fedcm": (WHOLE, 2 * WHOLE),
    "mime_lite": (2 * WHOLE, 2 * WHOLE),
    "fedmd": (8 * 3 * 4, 8 * 3 * 4),
    "heterofl": (8 * (2 * 43 + 27 + 19) / 4,) * 2,
}


@pytest.mark.parametrize("name", NAMES)
def test_the_bytes_are_those_of_its_protocol(train, tmp_path, name):
    config, clients = vector_clients(tmp_path / "data")
    config |= quick(name) | {"rounds": 2, "model": f"{MODELS}:{'batch_norm64' if name == 'fedbn' else 'tanh64'}"}
    overrides = {"data.public": 0.2} if name in ("fedmd", "feddf") else {}
    run = train(config, overrides | ({"algorithm.public_examples": 4} if name == "fedmd" else {}))
    held = sum(len(labels.unique()) for _, labels in clients) / 4
    up, down = (held * (8 * 5 + 8), 8 * 5 * 3) if name == "fedproto" else TRAFFIC.get(name, (WHOLE, WHOLE))
    assert (run.final["bytes_up"], run.final["bytes_down"]) == (4 * up, 4 * down)


TUNED = {
    "afl": "weight_lr",
    "apfl": "alpha",
    "ditto": "pull",
    "fedala": "lr",
    "fedcm": "alpha",
    "feddf": "server_lr",
    "fedexp": "eps",
    "fedlc": "tau",
    "fedntd": "beta temperature",
    "fedproto": "weight",
    "fedrep": "head_epochs",
    "fedrs": "alpha",
    "fedsam": "rho",
    "ifca": "clusters",
    "mime_lite": "momentum",
    "moon": "mu temperature",
    "per_fedavg": "inner_lr",
    "pfedme": "pull inner_lr",
    "qfedavg": "q",
}


@pytest.mark.parametrize(
    ("base", "keys"),
    [
        ({"selection": "oort"}, {"selection.penalty", "selection.percentile"}),
        ({"aggregation": "centered_clipping"}, {"aggregation.radius"}),
        ({"adversary": "alie"}, set()),  # a search for accuracy would choose the weakest attack
    ],
)
def test_a_search_covers_a_selection_and_a_rule_but_no_attack(base, keys):
    assert plan_of({"base": base}).space.keys() - {"client.lr", "server.lr"} == keys


@pytest.mark.parametrize("name", [*NAMES, *SHAPES])
def test_a_search_with_no_space_covers_valid_ranges(name):
    plan = plan_of({"base": {"algorithm": name, "data.public": 0.1}})
    own = {f"algorithm.{setting}" for setting in TUNED.get(name, "").split()}
    assert {key for key in plan.space if key.startswith("algorithm.")} == own
    assert "client.lr" in plan.space and not plan.find_unused_keys()


@pytest.mark.parametrize("name", [*NAMES, *SHAPES])
def test_it_uses_only_what_a_user_can_and_opens_with_its_paper(name):
    module = importlib.import_module(method_modules()[name])
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)]
    family = module.__name__.rpartition(".")[0]
    assert [n.module for n in imports if n.module.startswith("raysim") and not n.module.startswith(family)] == []
    assert " 20" in module.__doc__.splitlines()[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm": "fedbn"}, "BatchNorm layers, and it has none"),
        ({"algorithm": "fedbn", "model": "resnet8", "model.norm": "group"}, "BatchNorm layers, and it has none"),
        ({"algorithm": "fedbn", "model": "resnet8", "model.trainable": "last_layer"}, "nothing that trains"),
        ({"algorithm": "fedper", "model": "linear"}, "would send nothing"),
        ({"algorithm": "fedala", "algorithm.layers": 4}, "last 4 layers, and the model has 3"),
        ({"algorithm": "feddf"}, r"data\.public: feddf needs"),
        ({"algorithm": "fedmd"}, r"data\.public: fedmd needs"),
        ({"algorithm": "fedcm", "client.momentum": 0.9}, r"client\.momentum"),
        ({"algorithm": "mime_lite", "client.momentum": 0.9}, r"client\.momentum"),
        ({"algorithm": "heterofl", "algorithm.widths": [0.5]}, "should include 1"),
        ({"algorithm": "heterofl", "model": "squeezenet1_0"}, "does not get its inputs from a chain"),
        ({"algorithm": "heterofl", "model.trainable": "last_layer"}, "frozen"),
        ({"algorithm": "heterofl", "privacy.noise_multiplier": 1}, "void the bound"),
        ({"algorithm": "fedproto", "aggregation": "median"}, "sends no update"),
        ({"algorithm": "ifca", "model": lambda **given: torch.manual_seed(0) and dense(**given)}, "must start apart"),
        *(
            ({"algorithm": name, "task": "regression", "data.public": 0.1}, "needs a class for each example")
            for name in ("fedlc", "fedrs", "fedntd", "fedproto", "feddf", "fedmd")
        ),
    ],
)
def test_what_a_method_cannot_do_is_refused(train, overrides, message):
    with pytest.raises(raysim.ConfigError, match=message):
        train({"rounds": 1}, overrides)


@pytest.mark.slow
def test_pfedme_warns_of_steps_that_grow(train):
    notices = [" ".join(train({"rounds": 0, "algorithm": "pfedme", "client.lr": lr}).notices) for lr in (0.1, 0.2)]
    assert ["client.lr times algorithm.pull" in text for text in notices] == [False, True]


def test_fedbabu_keeps_the_first_head_and_tunes_unless_told_otherwise(train):
    config = SMALL | {"algorithm": "fedbabu", "client.weight_decay": 0.1}
    run, start = train(config, {"evaluation.finetune": None}), train(config, {"rounds": 0})
    assert torch.equal(flat(run.model()[-1]), flat(start.model()[-1]))
    assert "personal_test_loss" in start.final and "personal_test_loss" not in run.final
    assert "personal_test_loss" not in raysim.resume(run.path, {"rounds": 4}, report=False).final


def test_ifca_finds_the_rotations(train):
    config = {"rounds": 12, "partition": {"clients": 8, "rotation": 2}, "algorithm": "ifca", "client.lr": 0.1}
    run = train(config)
    models = [flat(run.model(client=client)) for client in range(4)]
    assert [torch.equal(models[0], model) for model in models] == [True, False, True, False]
    assert run.final["cluster_0_clients"] == run.final["cluster_1_clients"] == 4


def test_a_personal_model_that_needs_the_data_refuses_other_data(train, tmp_path):
    run = train(vector_clients(tmp_path / "data")[0], {"rounds": 1, "algorithm": "per_fedavg"})
    vector_clients(tmp_path / "data", sizes=(3, 8, 13, 6))
    with pytest.raises(raysim.DataError, match="is not the data that this run began on"):
        run.model(client=0)


def test_the_command_lists_them_and_another_packages_method_is_found(train, tmp_path, monkeypatch, capsys):
    (tmp_path / "lazy_method.py").write_text(
        "import raysim\n"
        "class Lazy(raysim.Algorithm):\n"
        "    'Sends a share of its update.'\n"
        "    class Settings(raysim.Settings):\n"
        "        share: float = 0.5\n"
        "    def train_client(self, client, state):\n"
        "        return raysim.ClientUpdate(client.train(), scale=self.settings.share)\n"
    )
    (package := tmp_path / "lazy_method-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: lazy_method\nVersion: 1\n")
    points = "lazy = lazy_method:Lazy\nditto = lazy_method:Lazy\nbroken = lazy_method:Gone"
    (package / "entry_points.txt").write_text(f"[raysim.algorithms]\n{points}\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = train(SMALL, {"algorithm": "lazy", "algorithm.share": 0.25})
    torch.testing.assert_close(flat(raysim.load(run.path).model()), flat(train(SMALL, {"server.lr": 0.25}).model()))
    assert raysim.resume(run.path, {"rounds": 4}, report=False).settings["algorithm"] == {"name": "lazy", "share": 0.25}
    for name, message in (("broken", "cannot load broken from lazy_method:Gone"), ("lazzy", "Did you mean lazy")):
        with pytest.raises(raysim.ConfigError, match=message):
            raysim.load_config({"algorithm": name})
    app(["methods"], standalone_mode=False)
    text = capsys.readouterr().out
    assert all(f"  {name} " in text for name in BUILT_IN)
    assert all(each in text for each in ("Sends a share", "share=0.5", "rho=0.1", "cannot load", "Not used"))
