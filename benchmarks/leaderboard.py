"""The minutes that `raysim study leaderboard` takes, in this checkout and in an earlier one."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measure import ROOT, machine, parser, verdict

MUST = 2.5
# Rounding decides a few of the early stops, so two releases do not train quite the same number of rounds.
LEAST_SHARE_OF_ROUNDS = 0.95


@dataclass(frozen=True)
class Timing:
    seconds: float
    trials: int
    runs: int
    rounds: int
    """The rounds of the trials, of the runs that confirm them, and of the final runs."""


def time_study(checkout: Path, overrides: list[str]) -> Timing:
    """Run the study with a checkout's code, after one short run that fills the caches of data and kernels."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    raysim = [sys.executable, "-m", "raysim"]
    with tempfile.TemporaryDirectory() as folder:
        warm_up = ["quickstart", overrides[0], "data.label=character", "data.client=writer_id", "data.max_clients=30"]
        warm_up += ["partition.kind=natural", "model=tiny_cnn", "rounds=1", "resources.workers=0"]
        subprocess.run([*raysim, "run", *warm_up, "--out", f"{folder}/run"], cwd=checkout, env=environment, check=True)
        study = Path(folder, "study")
        began = time.perf_counter()
        subprocess.run(
            [*raysim, "study", "leaderboard", *overrides, "--out", study], cwd=checkout, env=environment, check=True
        )
        return count_work(study, time.perf_counter() - began)


def count_work(study: Path, seconds: float) -> Timing:
    trials = read_tables(study, "trials.csv")
    confirmations = read_tables(study, "confirmations.csv")
    runs = list(study.glob("cells/*/seed-*/metrics.jsonl"))
    rounds = sum(int(row["rounds"]) for row in trials + confirmations)
    rounds += sum(json.loads(path.read_text().splitlines()[-1])["round"] for path in runs)
    return Timing(seconds, len(trials), len(runs), rounds)


def read_tables(study: Path, name: str) -> list[dict[str, str]]:
    paths = study.glob(f"cells/*/search/{name}")
    return [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--against", type=Path, help="another checkout of raysim, to time as well")
    arguments.add_argument("overrides", nargs="*", help="further overrides of the study, such as rounds=10")
    options = arguments.parse_args()
    overrides = [f"data.source={options.data.resolve() / 'femnist' / 'train.parquet'}", *options.overrides]
    checkouts = [ROOT, options.against.resolve()] if options.against else [ROOT]
    timings = [time_study(checkout, overrides) for checkout in checkouts]

    print(machine())
    for checkout, timing in zip(checkouts, timings, strict=True):
        print(
            f"{checkout}: {timing.seconds / 60:.1f} min for {timing.trials} trials and {timing.runs} final runs, "
            f"with {timing.rounds:,} rounds in all"
        )
    if not options.against:
        return
    ours, theirs = timings
    checks = [
        verdict("trials over the other's", ours.trials / theirs.trials, at_least=1),
        verdict("final runs over the other's", ours.runs / theirs.runs, at_least=1),
        verdict("rounds over the other's", ours.rounds / theirs.rounds, at_least=LEAST_SHARE_OF_ROUNDS),
        verdict("speed over the other checkout", theirs.seconds / ours.seconds, at_least=MUST),
    ]
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    main()
