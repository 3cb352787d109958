"""Peak memory must not follow the rounds, the clients seen, or the number of runs in one process."""

import gc
import sys
import tempfile
from pathlib import Path

import psutil
from measure import machine, measured, parser, raysim_command, tree_memory, verdict

import raysim


def peak(*overrides: str) -> int:
    with tempfile.TemporaryDirectory() as out:
        result = measured(raysim_command("run", "benchmarks/mlp", *overrides, "--out", out))
    print(f"  {' '.join(overrides[1:])}: {result.peak_bytes / 1e6:,.0f} MB", flush=True)
    return result.peak_bytes


def rounds(source: str) -> bool:
    short, long = peak(source, "rounds=20"), peak(source, "rounds=200")
    return verdict("200 rounds over 20", long / short, at_most=1.1)


def clients_seen(source: str) -> bool:
    """The larger run draws each of its clients six times on average, so it sees nearly all."""
    method = (source, "algorithm=feddyn", "rounds=120", "server.cohort=50", "checkpoint.every=10")
    few = peak(*method, "partition.clients=100", "data.limit=6000")
    many = peak(*method, "partition.clients=1000")
    return verdict("FedDyn, 1,000 clients seen over 100", many / few, at_most=1.2)


def repeated_runs(source: str) -> bool:
    sizes = []
    with tempfile.TemporaryDirectory() as out, raysim.session():
        for count in range(40):
            raysim.run("benchmarks/mlp", [source, "rounds=1"], out=Path(out, str(count)), progress=False, report=False)
            gc.collect()
            sizes.append(tree_memory(psutil.Process()))
    print(f"  after 10 runs {sizes[9] / 1e6:,.0f} MB, after 40 {sizes[-1] / 1e6:,.0f} MB")
    return verdict("40 runs in one process over 10", sizes[-1] / sizes[9], at_most=1.1)


CHECKS = {check.__name__: check for check in (rounds, clients_seen, repeated_runs)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = arguments.parse_args()
    print(machine())
    results = [CHECKS[name](f"data.source={options.data / 'mnist'}") for name in options.only]
    sys.exit(0 if all(results) else 1)
