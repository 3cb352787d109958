"""What a method's own loss costs: its round over FedAvg's, divided by its arithmetic over FedAvg's, at batch 20."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measure import machine, parser, verdict

import raysim


class Method(NamedTuple):
    overrides: list[str]
    arithmetic: float
    """Over FedAvg's, where a forward pass is a third of a step."""
    limits: dict[str, float]
    """The highest cost that passes, by model."""


LOSS_LIMITS = {"tiny_cnn": 2.5, "small_cnn": 1.5}
PENALTY = Path(__file__).resolve().with_name("feature_penalty.py")
DP_SGD = ["privacy.unit=example", "privacy.noise_multiplier=1", "privacy.clip=1"]
METHODS = {
    "loss": Method([f"algorithm.name={PENALTY}:FeaturePenalty"], 1, LOSS_LIMITS),
    "moon": Method(["algorithm.name=moon"], 5 / 3, LOSS_LIMITS),
    "fedntd": Method(["algorithm.name=fedntd"], 4 / 3, LOSS_LIMITS),
    "fedsam": Method(["algorithm.name=fedsam"], 2, LOSS_LIMITS),
    "dp-sgd": Method(DP_SGD, 1, {"tiny_cnn": 5, "small_cnn": 5}),
}
# All clients train in every round, so that MOON has their last models from the second round on.
CLIENTS = {"tiny_cnn": 50, "small_cnn": 8}
ROUNDS = {"tiny_cnn": 6, "small_cnn": 4}
CLIENT_EXAMPLES = 200


def time_rounds(model: str, overrides: list[str], options: argparse.Namespace) -> float:
    """Return the median seconds of a run's rounds after the first."""
    settings = [
        f"data.source={options.data.resolve() / 'cifar10'}",
        f"data.limit={CLIENTS[model] * CLIENT_EXAMPLES}",
        f"partition.clients={CLIENTS[model]}",
        f"server.cohort={CLIENTS[model]}",
        f"model.name={model}",
        f"rounds={ROUNDS[model]}",
        f"resources.workers={options.workers}",
        "client.batch_size=20",
        "client.lr=0.02",
        "evaluation.limit=100",
    ]
    with tempfile.TemporaryDirectory() as folder:
        run = raysim.run("benchmarks/small_cnn", settings + overrides, out=folder, progress=False, report=False)
        return statistics.median(run.metrics.seconds[2:])


def compare_with_fedavg(model: str, options: argparse.Namespace) -> list[bool]:
    """Print each method's cost on a model, and return whether each is within its limit."""
    costs: dict[str, list[float]] = {name: [] for name in options.methods}
    print(f"\n{model}: seconds a round")
    # Each pass has its own FedAvg, since a shared machine's speed drifts.
    for _ in range(options.passes):
        fedavg = time_rounds(model, [], options)
        columns = [f"fedavg {fedavg:.3f}"]
        for name in options.methods:
            seconds = time_rounds(model, METHODS[name].overrides, options)
            costs[name].append(seconds / fedavg / METHODS[name].arithmetic)
            columns.append(f"{name} {seconds:.3f}")
        print("  " + "   ".join(columns), flush=True)
    return [
        verdict(f"{name} on {model}", statistics.median(values), at_most=METHODS[name].limits[model])
        for name, values in costs.items()
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--passes", type=int, default=3)
    arguments.add_argument("--workers", default="auto", help="0 trains in this process, as a profiler needs")
    options = arguments.parse_args()
    print(machine())
    met = []
    with contextlib.nullcontext() if options.workers == "0" else raysim.session():
        for model in options.models:
            met += compare_with_fedavg(model, options)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
