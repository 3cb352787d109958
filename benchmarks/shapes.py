"""Gossip's memory and a hierarchy's round, each against flat FedAvg's."""

import statistics
import sys
import tempfile
from pathlib import Path

from measure import machine, measured, parser, raysim_command, verdict

import raysim

PASSES = 5
EDGES = 10


def measure_peak(*overrides: str) -> int:
    with tempfile.TemporaryDirectory() as out:
        result = measured(raysim_command("run", "benchmarks/small_cnn", *overrides, "--out", out))
    print(f"  {overrides[-1]}: {result.peak_bytes / 1e6:,.0f} MB, in {result.seconds:.0f} s", flush=True)
    return result.peak_bytes


def gossip(data: Path) -> bool:
    """All 1,000 clients train. The second round starts from models that are all different."""
    everyone = (f"data.source={data / 'cifar10'}", "data.limit=10000", "rounds=2", "server.cohort=1.0")
    flat = measure_peak(*everyone, "algorithm=fedopt")
    ring = measure_peak(*everyone, "algorithm=gossip")
    return verdict("GB that gossip takes above FedAvg", (ring - flat) / 1e9, at_most=1.5)


def hierarchy(data: Path) -> bool:
    base = ["benchmarks/mlp", {"data.source": data / "mnist", "rounds": 30}]
    layers = [{}, {"hierarchy": {"edges": EDGES}}, {"hierarchy": {"edges": EDGES, "rounds": 2}}]
    passes = []
    with tempfile.TemporaryDirectory() as out, raysim.session():
        options = {"out": Path(out, "run"), "overwrite": True, "progress": False, "report": False}
        for _ in range(PASSES):
            passes.append([raysim.run([*base, layer], **options).metrics.seconds[2:].median() for layer in layers])
    seconds = map(statistics.median, zip(*passes, strict=True))
    print("  s a round: flat {:.3f}, one edge round {:.3f}, two {:.3f}".format(*seconds))
    print(f"  two edge rounds over two flat rounds: {statistics.median(two / flat / 2 for flat, _, two in passes):.2f}")
    ratio = statistics.median(one / flat for flat, one, _ in passes)
    return verdict("one edge round over the flat round", ratio, at_most=1.2)


CHECKS = {check.__name__: check for check in (gossip, hierarchy)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = arguments.parse_args()
    print(machine())
    results = [CHECKS[name](options.data) for name in options.only]
    sys.exit(0 if all(results) else 1)
