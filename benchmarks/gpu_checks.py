"""The checks of `gpu.py`: each execution path against the plain one, a resume, and memory over rounds."""

import contextlib
import traceback
from typing import Any

import psutil
import torch
from gpu_workloads import Bench
from torch import Tensor, nn

import raysim

# As a share of the update's length. The models are in float64, where no ReLU tips over by rounding.
TOLERANCE = 1e-6
MOST_GROWTH = 1.05
# Several clients end on a batch of one example.
SIZES = [9, 12, 17, 17, 24, 25, 33, 40]
SMALL = {"rounds": 2, "client": {"batch_size": 8, "lr": 0.02}}
PRIVATE = {"unit": "example", "noise_multiplier": 0.5, "clip": 1, "seed": 0, "assume_public": True}


def dense(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, num_classes)
    ).double()


def convolutional(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    body = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(128, num_classes)).double()


# By name, an execution path and the settings that it is checked with.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "low_rank": ("low_rank", {"model": dense}),
    "vmap, DP-SGD": ("vmap", {"model": dense, "privacy": PRIVATE}),
    "stacked": ("stacked", {"model": convolutional}),
    "stacked, class weights": ("stacked", {"model": convolutional, "client.class_weights": "balanced"}),
    "stacked, a method's loss": ("stacked", {"model": convolutional, "algorithm": "fedntd"}),
    "stacked, kept momentum": ("stacked", {"model": convolutional, "client": {"momentum": 0.9, "keep_state": True}}),
    "stacked, torch.optim": ("stacked", {"model": dense, "client.optimizer": "torch.optim.Adamax"}),
}


def check_paths(bench: Bench) -> dict[str, Any]:
    data, _, _ = bench.write_images(SIZES, (8, 8, 3))
    differences: dict[str, float] = {}
    errors: dict[str, str] = {}
    for name, (path, settings) in CASES.items():
        try:
            fast, plain = (bench.run(SMALL, data, settings, {"resources.path": each}) for each in (path, "plain"))
        except Exception:
            errors[name] = traceback.format_exc()[-1500:]
            continue
        if fast.config.resources.path != path:
            errors[name] = f"It took the path {fast.config.resources.path}. {' '.join(fast.notices)}"
        update = _flatten(plain.model()) - _flatten(plain.model(0))
        differences[name] = float((_flatten(fast.model()) - _flatten(plain.model())).norm() / update.norm())
    passed = not errors and all(difference <= TOLERANCE for difference in differences.values())
    return {"passed": passed, "differences": differences, "errors": errors}


def check_resume(bench: Bench) -> dict[str, Any]:
    """With default settings, a run that is stopped and resumed must be bit-identical to a whole one."""
    data, _, _ = bench.write_images(SIZES, (8, 8, 3))
    identical = {}
    for path in ("stacked", "plain"):
        config = (SMALL, data, {"rounds": 4, "model": "resnet8", "checkpoint.every": 1, "resources.path": path})
        whole = bench.run(*config)
        stopped = bench.make_path()
        with contextlib.suppress(KeyboardInterrupt):
            bench.run(*config, out=stopped, callback=_stop_in_round_two)
        resumed = raysim.resume(stopped, progress=False, report=False)
        identical[path] = _flatten(resumed.model()).equal(_flatten(whole.model()))
    return {"passed": all(identical.values()), "identical": identical}


def check_memory(bench: Bench) -> dict[str, Any]:
    """Cohorts of unequal clients must stop taking new memory. On a CPU, the process's own stands in for the card's."""
    rounds = 20 if bench.is_small else 60
    data, _, _ = bench.write_images(list(range(20, 40 if bench.is_small else 120)), (16, 16, 3))
    held: list[int] = []

    def note_memory(row: dict[str, Any]) -> None:
        held.append(psutil.Process().memory_info().rss if bench.is_small else torch.cuda.memory_reserved())

    settings = {"rounds": rounds, "model": "tiny_cnn_bn", "server.cohort": 0.5, "resources.path": "stacked"}
    bench.run(SMALL, data, settings, callback=note_memory)
    early, late = max(held[: 2 * rounds // 3]), max(held[2 * rounds // 3 : rounds])
    return {"passed": late <= MOST_GROWTH * early, "early_mb": early >> 20, "late_mb": late >> 20}


def _stop_in_round_two(row: dict[str, Any]) -> None:
    if row["round"] == 2:
        raise KeyboardInterrupt


def _flatten(module: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(module.parameters()).detach()
