"""Small runs of every trainer and part, and their digests: python -m tests.engine.digests records this machine's."""

import contextlib
import hashlib
import json
import platform
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

import raysim
from raysim.config.methods import BUILT_IN
from raysim.config.parts import PART_SECTIONS
from tests.support import MODELS, ROOT, StopAfter, outcome

FILE = Path(__file__).with_suffix(".json")

BASE = {"base": "quickstart", "rounds": 3, "data.limit": 300, "partition.clients": 8, "server.cohort": 5}
BASE |= {"partition.kind": "dirichlet", "partition.size_sigma": 0.5, "client.batch_size": 8, "client.epochs": 1}
BASE |= {"evaluation.limit": 100, "evaluation.train_limit": 0, "diagnostics.every": 2, "checkpoint.every": 1}
BASE |= {"model": "mlp", "resources.workers": 0, "resources.gpus_per_worker": 0, "resources.path": "plain"}

_CNN = {"model": "tiny_cnn", "resources.path": "kernels"}
_NOISY = {"model": f"{MODELS}:Noisy"}
_PRIVATE = {"privacy.noise_multiplier": 0.5, "privacy.clip": 0.3, "privacy.seed": 0, "privacy.assume_public": True}
CASES = {
    "fedavg": {},
    "fedadam": {"server.optimizer": "adam", "client.momentum": 0.9, "client.weight_decay": 0.01, "client.clip": 1},
    "fedprox": {"client.optimizer": "proximal", "heterogeneity.fraction": 0.5},
    "fednova": {"client.optimizer": "nova", "server.optimizer": "yogi"},
    "fedsgd": {"client.optimizer": "gd", "client.epochs": None, "client.lr": None, "server.lr": 0.1},
    "client_adam": {"client.optimizer": "adam", "client.lr": 0.001},
    "low_rank": {"resources.path": "low_rank"},
    "low_rank_nova": {"resources.path": "low_rank", "client.optimizer": "nova", "resources.group_clients": 2},
    "compiled": {"model": "small_cnn", "resources.path": "compiled"},
    "compiled_norms": {"model": "resnet8", "resources.path": "compiled", "algorithm": "feddyn", "rounds": 2},
    "kernels": _CNN | {"data.augment": True},
    "kernels_momentum": _CNN | {"client.momentum": 0.9},
    "stacked": {"model": "resnet8", "resources.path": "stacked", "client.momentum": 0.9, "rounds": 2},
    "batch_norm": _NOISY,
    "fan_in": _NOISY | {"resources.fan_in": 2, "resources.group_clients": 1, "algorithm": "scaffold"},
    "two_threads": {"resources.threads": 2},
    "last_layer": {"model": "resnet8", "model.trainable": "last_layer", "model.reuse_features": False},
    "feddyn": {"algorithm": "feddyn"},
    "feddyn_kernels": _CNN | {"algorithm": "feddyn"},
    "scaffold_option_1": {"algorithm": "scaffold", "algorithm.option": 1},
    "fedgkt": {"algorithm": "fedgkt", "algorithm.server_model": "resnet11", "model": "resnet8", "rounds": 2},
    "fedgkt_kernels": {"algorithm": "fedgkt", "algorithm.server_model": "resnet11", "model": "resnet8", "rounds": 2}
    | {"resources.path": "kernels"},
    "centralized": {"algorithm": "centralized", "client.momentum": 0.9},
    "ditto": _NOISY | {"algorithm": f"{ROOT}/examples/ditto.py:Ditto"},
    "noise_at_server": _PRIVATE,
    "noise_at_client": _PRIVATE | {"privacy.noise_at": "client"},
    "noise_on_kernels": _PRIVATE | _CNN | {"server.optimizer": "adam"},
    "resumed": _NOISY | {"algorithm": "feddyn"},
}

CASES |= {name: {"algorithm": name} for name in BUILT_IN if name not in ("fedopt", "flower", *CASES)}
CASES |= {"hierarchy": {"hierarchy": {"edges": 2, "rounds": 2}}, "stream": {"stream": {"kind": "classes", "stages": 2}}}
CASES |= {name: CASES[name] | {"data.public": 0.1} for name in ("feddf", "fedmd")}
CASES |= {name: CASES[name] | {"model": "tiny_cnn_bn"} for name in ("fedbn", "heterofl")}
CASES["feddf"] |= {"algorithm.server_steps": 3}
CASES |= {f"{section}_{name}": {section: name} for section in PART_SECTIONS for name in PART_SECTIONS[section][1]}
CASES["adversary_nan"] |= {"aggregation": "median"}
CASES["aggregation_fltrust"] |= {"data.public": 0.1}
CASES["aggregation_bulyan"] |= {"server.cohort": 7}

_DEVICES = {"devices.seconds_per_example": {"median": 0.01, "sigma": 0.5}, "devices.up": 1e5, "devices.down": 1e6}
_FEDBUFF = _DEVICES | {"server.cohort": None, "asynchrony": {"kind": "fedbuff", "buffer": 3, "concurrency": 5}}
CASES |= {
    "selection_oort": _DEVICES | {"selection": "oort"},
    "before_a_rule": {"aggregation": {"rule": "median", "clip": 0.5, "bucketing": 2, "nnm": True}},
    "adaptive_clipping": _PRIVATE | {"privacy.clip": "adaptive"},
    "tree_noise": _PRIVATE | {"privacy.mechanism": "tree", "server.cohort": 2},
    "target_epsilon": _PRIVATE | {"privacy.noise_multiplier": None, "privacy.epsilon": 20},
    "dp_sgd": _PRIVATE | {"privacy.unit": "example", "rounds": 2},
    "secure": _NOISY | {"secure": True},
    "secure_with_noise": _PRIVATE | {"secure": True},
    "every_stage": _PRIVATE | {"privacy.noise_at": "client", "adversary": "alie", "compression": "qsgd"},
    "finetune": {"evaluation.finetune.epochs": 1},
    "clock": _DEVICES | {"devices.dropout": 0.2, "selection.over": 1.4},
    "clock_with_two_phases": _DEVICES | CASES["fedmd"],
    "clock_with_a_server_that_trains": _DEVICES | CASES["feddf"],
    "fedbuff": _FEDBUFF | {"rounds": 6},
    "fedbuff_secure": _FEDBUFF | {"secure": True},
    "fedbuff_fedgkt": _FEDBUFF | CASES["fedgkt"],
    "fedasync": _NOISY | _FEDBUFF | {"asynchrony": {"kind": "fedasync", "concurrency": 4}, "rounds": 6},
}


def machine():
    """What the bits depend on besides raysim."""
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(": ")[2] for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    processor = names[0] if names else platform.machine()
    if numbers := re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", info.read_text() if names else ""):
        processor += f" {numbers[1]}.{numbers[2]}"  # a virtual machine gives several generations one name
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}, numpy {np.__version__}"


def digests(name, folder):
    """Of the model and of the untimed metrics, without their spreads over clients."""
    overrides = {key: value for key, value in CASES[name].items() if value is not None}
    base = {key: value for key, value in BASE.items() if key not in CASES[name] or key in overrides}
    options = {"progress": False, "report": False}
    with contextlib.suppress(KeyboardInterrupt):
        raysim.run(base, overrides, out=folder, callback=StopAfter(2 if name == "resumed" else -1), **options)
    if name == "resumed":
        raysim.resume(folder, **options)
    assert raysim.load(folder).settings["resources"]["path"] == (BASE | overrides)["resources.path"]
    model, rows = outcome(folder)
    rows = [{k: v for k, v in row.items() if not re.search("_(mean|worst|std|min|max|any_two)$", k)} for row in rows]
    return [model[:16], hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        own = {name: digests(name, Path(scratch, name)) for name in CASES}
    known = json.loads(FILE.read_text()) if FILE.exists() else {}
    FILE.write_text(json.dumps(known | {machine(): own}, indent=1) + "\n")
