"""Seconds a round for other methods than the built-in FedAvg, against it."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import ROOT, machine, parser, verdict

import raysim

METHODS = {
    "fedavg": [],
    "own fedavg": [f"algorithm.name={Path(__file__).resolve().with_name('own_fedavg.py')}:FedAvg"],
    "private fedavg": ["privacy.noise_multiplier=0.1", "privacy.seed=0"],
    "fedprox": ["client.optimizer=proximal"],
    "feddyn": ["algorithm.name=feddyn"],
    "scaffold": ["algorithm.name=scaffold"],
    "ditto": [f"algorithm.name={ROOT}/examples/ditto.py:Ditto"],
}
# The data, the rounds, the methods, and the most seconds that the own FedAvg may take for one of the built-in's.
WORKLOADS = {"mlp": ("mnist", 12, list(METHODS), 1.25), "squeezenet1_0": ("cifar10", 3, list(METHODS)[:2], 1.1)}


def timed_run(preset: str, overrides: list[str]) -> tuple[float, str]:
    """Return the median seconds of a run's rounds after the first, and its execution path."""
    with tempfile.TemporaryDirectory() as folder:
        run = raysim.run(preset, overrides, out=folder, progress=False, report=False)
        return statistics.median(run.metrics.seconds[2:]), run.settings["resources"]["path"]


def race(workload: str, options: argparse.Namespace) -> dict[str, list[float]]:
    """Return each method's seconds in each pass. The methods take turns, in alternating order."""
    data, rounds, methods, _ = WORKLOADS[workload]
    common = [f"data.source={options.data.resolve() / data}", f"rounds={rounds}", "evaluation.limit=100"]
    methods = [method for method in methods if method in options.methods]
    results = defaultdict(list)
    for turn in range(options.passes):
        for method in methods[:: -1 if turn % 2 else 1]:
            results[method].append(timed_run(f"benchmarks/{workload}", common + METHODS[method]))
    print(f"\n{workload}: seconds a round")
    for method, passes in results.items():
        median = statistics.median(seconds for seconds, _ in passes)
        each = " ".join(f"{seconds:.3f}" for seconds, _ in passes)
        print(f"  {method:<16}{passes[0][1]:<15}{median:>7.3f}   of {each}")
    return {method: [seconds for seconds, _ in passes] for method, passes in results.items()}


def paired(first: list[float], second: list[float]) -> float:
    """The median of the passes' own ratios, since a shared machine's speed drifts from pass to pass."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--passes", type=int, default=5)
    options = arguments.parse_args()
    print(machine())
    met = []
    with raysim.session():
        for workload in options.workloads:
            seconds = race(workload, options)
            if {"fedavg", "own fedavg"} <= set(options.methods):
                ratio = paired(seconds["own fedavg"], seconds["fedavg"])
                met.append(verdict("own over built-in", ratio, at_most=WORKLOADS[workload][3]))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
