"""Every method, stage and schedule on the pretend GPU, against the same run on the CPU."""

import collections

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn import functional

import raysim
from raysim.config.methods import BUILT_IN
from raysim.config.parts import PART_SECTIONS
from tests import tiny
from tests.data.test_datasets import Mapped, noisy
from tests.engine.gpus.pretend import pretend_gpu
from tests.precision import build_in_float64
from tests.support import StopAfter, flat, outcome
from tests.updates.points import PRIVACY

SMALL = {"rounds": 2, "data": {"limit": 48, "public": 0.01}, "partition": {"kind": "iid", "clients": 8}}
SMALL |= {
    "client": {"batch_size": 4, "lr": 0.01},
    "evaluation": {"limit": 16, "train_limit": 0},
    "model": "tiny_cnn_bn",
}
COHORT, ON_GPU = {"server.cohort": 7}, {"resources.gpus_per_worker": 1}
TIMED = {"devices": {"seconds_per_example": {"median": 0.01, "sigma": 1}, "dropout": 0.2}}
OWN_MODELS = {"fedgkt": {"model": "resnet8", "algorithm.server_model": "resnet11"}}
OWN_MODELS |= {"flower": {"algorithm.strategy": FedAvg}, "vertical": {"model": "mlp"}}


@pytest.fixture
def compare(train, monkeypatch):
    build_in_float64(monkeypatch)

    def run(*layers):
        config = [SMALL, *layers]
        if any("privacy" in key for layer in layers for key in layer):
            config.append({"privacy.seed": 0})
        with pretend_gpu():
            found = train(config, ON_GPU)
        assert found.record["device"] == "cuda"
        expected = train(config, {"resources.path": "plain"})
        assert list(found.metrics) == list(expected.metrics)
        losses = [run.metrics.filter(like="_loss").to_numpy(float) for run in (found, expected)]
        np.testing.assert_allclose(*losses, rtol=1e-7, atol=1e-9)
        if expected.record.get("global_model", True):
            torch.testing.assert_close(flat(found.model()), flat(expected.model()), atol=1e-8, rtol=0)
        return found

    return run


@pytest.mark.parametrize(
    "recipe",
    [
        {"client.optimizer": "adamw", "client.steps": 2, "client.lr_schedule": {"kind": "cosine", "per": "step"}},
        {"client.optimizer": "torch.optim.Adamax", "client.keep_state": True, "client.mixup": 1, "client.cutmix": 1},
        {"client.loss": nn.CrossEntropyLoss(torch.arange(1.0, 11)), "server.optimizer": "nesterov"},
    ],
)
@pytest.mark.slow
def test_a_modern_recipe(compare, recipe):
    compare(COHORT, recipe)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: (gpu @ gpu.T)[:1].numpy(),
        lambda gpu, cpu: torch.cat([gpu.new_zeros(1, 2), cpu]),
        lambda gpu, cpu: cpu[gpu > 0],
        lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
        lambda gpu, cpu: nn.Linear(2, 2)(gpu),
        lambda gpu, cpu: nn.Linear(2, 2).to("cuda")(cpu),
        lambda gpu, cpu: torch.rand(2, device=gpu.device, generator=torch.Generator()),
        lambda gpu, cpu: torch.autograd.grad(gpu.requires_grad_().sum(), gpu)[0] * cpu,
    ],
)
def test_it_raises_where_a_real_gpu_would(mistake):
    with pretend_gpu():
        gpu, cpu = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
        assert (gpu.cpu() + cpu).is_cpu and (gpu * cpu.sum())[cpu > 0].is_cuda
        with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
            mistake(gpu, cpu)


@pytest.mark.parametrize("method", BUILT_IN)
def test_every_method(compare, method):
    few = {"data.limit": 24, "partition.clients": 4}
    compare(few, {"algorithm": method} | OWN_MODELS.get(method, {}))


@pytest.mark.parametrize(
    "layer",
    [
        *(
            {section: name}
            for section in ("compression", "adversary", "aggregation")
            for name in PART_SECTIONS[section][1]
        ),
        *PRIVACY,
        {"secure": True},
        {"aggregation": {"rule": "median", "clip": 1, "bucketing": 2}},
        {"aggregation.nnm": True},
    ],
    ids=str,
)
def test_every_stage_and_rule(compare, layer):
    more = {"aggregation": "median"} if layer == {"adversary": "nan"} else {}
    more |= {"data.public": 0.1} if layer == {"aggregation": "fltrust"} else {}
    more |= {"model": "tiny_cnn"} if "privacy.noise_multiplier" in layer else {}
    # A bias before BatchNorm changes by rounding alone, and in any precision the sign of that differs by path.
    more |= {"resources.path": "plain"} if layer == {"compression": "sign"} else {}
    compare(COHORT, layer, more)


@pytest.mark.parametrize(
    "layer",
    [
        *({"selection": name, "server.cohort": 3} for name in PART_SECTIONS["selection"][1]),
        {"asynchrony": {"kind": "fedbuff", "buffer": 2, "concurrency": 4}, "algorithm": "ditto"},
        {"asynchrony": {"kind": "fedasync", "concurrency": 4}},
    ],
    ids=str,
)
def test_every_schedule(compare, layer):
    compare(TIMED, layer)


@pytest.mark.parametrize(
    ("layer", "path"),
    [
        ({"model": "mlp"}, "low_rank"),
        ({"model": "mlp", "algorithm": "scaffold", "client.weight_decay": 0.01}, "low_rank"),
        ({"model": "small_cnn", "data.augment": True, "client.momentum": 0.9, "client.clip": 1}, "stacked"),
        ({"client.optimizer": "gd", "server.optimizer": "momentum"}, "plain"),
        ({"client.class_weights": "balanced", "evaluation.metrics": ["auc", "f1", "ece", "top5"]}, "stacked"),
        ({"data.test": 0.3, "evaluation.finetune": {"epochs": 1}, "data.resize": 12}, "stacked"),
        ({"model.lora": True, "client.micro_batch_size": 2}, "plain"),
        ({"partition.rotation": 4}, "stacked"),
    ],
    ids=str,
)
def test_paths_and_settings(compare, layer, path):
    assert compare(layer).settings["resources"]["path"] == path


def test_a_random_dataset_with_listed_transforms(compare):
    data = {"source": Mapped(noisy), "limit": None, "public": 0, "augment": ["RandomHorizontalFlip"]}
    assert compare({"data": data, "model": "mlp", "partition.clients": 3}).settings["resources"]["path"] == "low_rank"


def test_reused_features(train):
    """Only a float32 head reuses them. Training one linear layer does not magnify rounding."""
    config = [SMALL, {"model.trainable": "last_layer"}]
    with pretend_gpu():
        found = train(config, ON_GPU)
    assert (found.settings["model"]["reuse_features"], found.settings["resources"]["path"]) == (True, "low_rank")
    torch.testing.assert_close(flat(found.model()), flat(train(config, {"resources.path": "plain"}).model()))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {"lora": True}), ("llama", {"lora": True}), ("vit", {"trainable": "last_layer"}), ("resnet", {})],
)
def test_hugging_face_models(compare, tmp_path, family, settings):
    chats = [{"prompt": text, "completion": text[::-1]} for text in tiny.sentences(20)]
    data = {"source": tiny.json_lines(tmp_path / "chats.jsonl", chats)}
    if family != "llama":
        data, _ = (tiny.labelled if family == "bert" else tiny.pictures)(tmp_path / "data")
    compare(tiny.config(tiny.save(tmp_path / "model", family) | settings, data | {"public": 0, "limit": None}))


class Weighted(raysim.Task):
    SCALE = torch.full((10,), 2.0)

    def __init__(self):
        self.criterion = nn.CrossEntropyLoss(torch.linspace(1, 2, 10).double(), reduction="none")
        self.tables = {"shift": [torch.linspace(0, 1, 10)]}

    def loss(self, outputs, targets):
        return self.criterion(outputs * self.SCALE + self.tables["shift"][0], targets)


class Remembering(raysim.Algorithm):
    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.bias = torch.linspace(0, 1, 10)

    def init_client(self, weights):
        return collections.OrderedDict(seen=torch.zeros(len(weights.parameters)))

    def broadcast(self, state):
        return collections.OrderedDict(step=collections.namedtuple("Step", "size")(torch.ones(10)))

    def train_client(self, client, state):
        def loss(model, batch):
            outputs = model(batch.inputs) + self.bias * client.message["step"].size
            return functional.cross_entropy(outputs, batch.targets)

        trained = client.train(loss=loss)
        return raysim.ClientUpdate(trained, state=collections.OrderedDict(seen=state["seen"] + trained.delta))


@pytest.mark.parametrize("layer", [{"task": Weighted}, {"algorithm": Remembering}], ids=["task", "method"])
def test_the_tensors_that_a_users_parts_hold_reach_the_gpu(compare, layer):
    compare(layer)


class Recurrent(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 6, batch_first=True), nn.Linear(6, num_classes)
        self.layout = None

    def _apply(self, function):
        """cuDNN lays the weights out as they arrive on the GPU."""
        super()._apply(function)
        self.layout = [p.data_ptr() for p in self.lstm.parameters()] if self.head.weight.is_cuda else None
        return self

    def forward(self, x):
        assert self.layout in (None, [p.data_ptr() for p in self.lstm.parameters()])
        return self.head(self.lstm(x[:, 0])[0][:, -1])


@pytest.mark.parametrize(
    "layer", [{}, {"client.momentum": 0.9, "algorithm": "feddyn"}, {"algorithm": "fedsam"}], ids=str
)
def test_a_recurrent_layers_weights_stay_where_cudnn_put_them(compare, layer):
    assert compare({"model": Recurrent}, layer).settings["resources"]["path"] == "plain"


class Attending(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(64, num_classes)

    def forward(self, x):
        return self.head(functional.scaled_dot_product_attention(self.mix(x), x, x).flatten(1))


def test_attention_is_stacked_without_its_fused_kernels(compare, monkeypatch):
    fused = []

    def note_kernels(*given):
        fused.append(torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled())
        return torch.func.functional_call(*given)

    monkeypatch.setattr("raysim.training.trainers.client_stack.functional_call", note_kernels)
    assert compare({"model": Attending}).settings["resources"]["path"] == "stacked"
    assert fused and not any(fused)


def test_a_resume_and_an_attack(train, tmp_path):
    config = [SMALL, {"model": "lenet_zhu", "algorithm": "feddyn", "checkpoint.every": 1}]
    with pretend_gpu():
        whole = train(config, ON_GPU)
        with pytest.raises(KeyboardInterrupt):
            train(config, ON_GPU, out=tmp_path / "stopped", callback=StopAfter(1))
        assert outcome(raysim.resume(tmp_path / "stopped", progress=False, report=False)) == outcome(whole)
        found = raysim.attack(whole, {"images": 1, "iterations": 3}, progress=False)
    assert np.isfinite(found.psnr)
