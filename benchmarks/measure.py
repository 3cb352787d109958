"""Running a command while watching the memory of all its processes, and reporting a target."""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """The largest sum of proportional set sizes, so that shared memory counts once."""


def measured(command: Sequence[object], env: Mapping[str, str] | None = None, interval: float = 0.5) -> Measured:
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, env={**os.environ, **(env or {})})
        while True:
            try:
                status = process.wait(interval)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, tree_memory(process))
        if status:
            output.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{output.read()[-4000:]}")
    return Measured(time.perf_counter() - began, peak)


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def actor_process(name: str) -> psutil.Process:
    """The one actor of this process's own Ray whose class starts with `name`."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(f"ray::{name}"[:15]):
                return process
    raise LookupError(name)


def raysim_command(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "raysim", *arguments]


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    default = os.environ.get("RAYSIM_TEST_DATA", ROOT.parent / "shared" / "data")
    arguments.add_argument("--data", type=Path, default=default, help="the folder that holds mnist/ and cifar10/")
    return arguments


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    return f"{os.cpu_count()} cores of {name}; torch {version('torch')}, ray {version('ray')}"


def verdict(name: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> bool:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"{name}: {value:.3g} (target: {target}; {'met' if met else 'MISSED'})", flush=True)
    return met
