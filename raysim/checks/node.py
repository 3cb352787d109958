"""Checks of one node, which run on it, in a process of their own."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raysim.checks.findings import Finding
from raysim.checks.output_locations import check_folder
from raysim.config.loading import load_config
from raysim.core.errors import RaysimError, shorten_message
from raysim.core.gpus import find_gpu_problem
from raysim.core.versions import get_installed_versions
from raysim.engine.launch.driver import Driver
from raysim.engine.transport.backend import LocalBackend
from raysim.results.run import Run
from raysim.runs.directory import RunDirectory

# How far a fast path may be from the plain one, as a share of the update's length. Rounding is a hundred times less.
TOLERANCE = 1e-3
# By device, each fast execution path with a model that takes it.
_FAST_PATHS = {
    "cpu": {"compiled": "tiny_cnn_bn", "compiled_low_rank": "mlp"},
    "cuda": {"low_rank": "mlp", "stacked": "tiny_cnn_bn"},
}
# Clients take several steps, so that a GPU replays what it has recorded. A last batch of one example has products of
# inner size 1, for which PyTorch builds kernels with a C compiler.
_SMALL_RUN = {
    "rounds": 1,
    "data": {"source": "digits", "limit": 132},
    "partition": {"kind": "iid", "clients": 4},
    "server": {"cohort": 4},
    "client": {"lr": 0.02, "batch_size": 8},
    "evaluation": {"limit": 32, "train_limit": 0},
    "resources": {"workers": 0},
}


@dataclass(frozen=True)
class NodeReport:
    """What one node found out about itself."""

    versions: dict[str, str | None]
    hardware: str
    """The instruction set and the GPU, on which exact results depend as they do on the versions."""
    findings: list[Finding]


def examine_node(gpus: float, trains: bool) -> NodeReport:
    """Check this node's GPUs, scratch disk and fast paths. `gpus` is Ray's count, and `trains` that it offers CPUs."""
    problem = find_gpu_problem()
    findings = [_check_gpus(gpus, problem), check_folder("scratch", Path(tempfile.gettempdir()), "set TMPDIR")]
    hardware = torch.backends.cpu.get_cpu_capability()
    if trains:
        findings += _check_fast_paths("cpu")
    if gpus and not problem:
        findings += _check_fast_paths("cuda")
        hardware += f" and {torch.cuda.get_device_name()}"
    return NodeReport(get_installed_versions(), hardware, findings)


def _check_gpus(gpus: float, problem: str | None) -> Finding:
    """Compare the GPUs that Ray counts with those that PyTorch can use."""
    rays_count = f"Ray counts {gpus:g}"
    if gpus and problem:
        if torch.backends.mps.is_available():
            return Finding("ok", "GPUs", f"{rays_count}, but {problem}. The workers train on CPUs.")
        advice = "Install a build of PyTorch that suits the card and its driver, or set resources.gpus_per_worker=0."
        return Finding("failure", "GPUs", f"{rays_count}, but {problem}.", advice)
    usable = 0 if problem else torch.cuda.device_count()
    if gpus != usable:
        advice = "Check CUDA_VISIBLE_DEVICES, and the --num-gpus that Ray was started with."
        return Finding(
            "failure" if gpus > usable else "warning", "GPUs", f"{rays_count}, and PyTorch {usable}.", advice
        )
    return Finding("ok", "GPUs", f"PyTorch can use the {usable} that Ray counts." if usable else "None.")


def _check_fast_paths(device: str) -> list[Finding]:
    return [_compare_with_plain_path(path, model, device) for path, model in _FAST_PATHS[device].items()]


def _compare_with_plain_path(path: str, model: str, device: str) -> Finding:
    """Train one round on a fast path and on the plain one, and compare their updates."""
    check = f"{path} path"
    fallback = "kernels" if device == "cpu" else "plain"
    advice = f"Set resources.path={fallback}."
    settings = {"model.name": model, "resources.gpus_per_worker": 1 if device == "cuda" else 0}
    try:
        fast_update = _train_one_round(settings | {"resources.path": path})
        plain_update = _train_one_round(settings | {"resources.path": "plain"})
    except RaysimError as error:
        # Without the compiled kernels, `auto` takes a slower path by itself.
        return Finding("warning" if device == "cpu" else "failure", check, str(shorten_message(str(error))), advice)
    difference = float((fast_update - plain_update).norm() / plain_update.norm())
    text = f"A round differs from the plain path's by {difference:.0e} of its length."
    return Finding("ok", check, text) if difference <= TOLERANCE else Finding("failure", check, text, advice)


def _train_one_round(settings: dict[str, Any]) -> torch.Tensor:
    """Return the change in the parameters over one round of a small run."""
    with tempfile.TemporaryDirectory(prefix="raysim-doctor-") as folder:
        driver = Driver.prepare(RunDirectory(folder), load_config(_SMALL_RUN, settings), is_new=True)
        for _ in driver.steps(LocalBackend()):
            pass
        path_taken = driver.config.resources.path
        if path_taken != settings["resources.path"]:
            raise RaysimError(f"A test run took the {path_taken} path instead. {' '.join(driver.notices)}")
        trained = torch.nn.utils.parameters_to_vector(Run(folder).model().parameters()).detach()
    return trained - driver.experiment.model.weights.parameters
