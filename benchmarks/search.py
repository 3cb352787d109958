"""What a search costs: the rounds to match random search, and a trial's overhead."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from measure import machine, parser, verdict

import raysim
from raysim.reporting.figures import encoded, new_axes, styled

RANDOM_TRIALS = 32
ROUNDS = 27
SPACE = {"client.lr": {"log": [1e-3, 1]}, "server.lr": {"log": [0.1, 10]}}


def shards(source: Path) -> dict[str, object]:
    """A tenth of MNIST, so that ten searches end in minutes on two cores."""
    return {
        "rounds": ROUNDS,
        "data": {"source": str(source), "limit": 6000},
        "partition": {"kind": "shards", "clients": 100},
        "client": {"batch_size": 20},
        "server": {"cohort": 10},
        "evaluation": {"limit": 1000},
        "checkpoint": {"every": 0},
    }


def best_by_rounds(trials: pd.DataFrame) -> np.ndarray:
    """The best finished trial's score after each number of rounds, counting trials in their order."""
    curve = np.zeros(RANDOM_TRIALS * ROUNDS + 1)
    for spent, trial in zip(trials.rounds.cumsum(), trials.itertuples(), strict=True):
        if trial.status == "complete":
            curve[spent:] = np.maximum(curve[spent:], trial.score)
    return curve


def efficiency(source: Path, folder: Path, seeds: int, chart: Path | None) -> bool:
    searches = {
        "random": {"sampler": "random", "asha": False, "trials": RANDOM_TRIALS},
        "Bayesian with ASHA": {"trials": 44},
    }
    curves: dict[str, list[np.ndarray]] = {name: [] for name in searches}
    spent, shares = [], []
    for seed in range(seeds):
        for name, settings in searches.items():
            search = {"base": shards(source), "space": SPACE, "seed": seed, **settings}
            trials = raysim.tune(search, out=folder / f"{name}-{seed}", progress=False).trials
            curves[name].append(best_by_rounds(trials))
            spent.append(int(trials.rounds.sum()))
        goal, ours = (curves[name][-1] for name in searches)
        needed = int(np.argmax(ours >= goal[-1])) if ours[-1] >= goal[-1] else float("inf")
        shares.append(needed / spent[-2])
        print(
            f"  seed {seed}: random {goal[-1]:.1%} in {spent[-2]} rounds; Bayesian {ours[-1]:.1%} in {spent[-1]}, "
            f"level with random after {needed}",
            flush=True,
        )
    random_mean, our_mean = (np.mean(curves[name], axis=0) for name in searches)
    third = round(statistics.fmean(spent[::2]) / 3)
    print(f"  mean score: random {random_mean[-1]:.1%} at its end; Bayesian {our_mean[third]:.1%} at a third of that")
    if chart:
        draw(curves, {name: max(spent[place::2]) for place, name in enumerate(searches)}, chart)
    return verdict("median share of random search's rounds", statistics.median(shares), at_most=1 / 3)


def draw(curves: dict[str, list[np.ndarray]], ends: dict[str, int], chart: Path) -> None:
    with styled():
        figure, axes = new_axes("MNIST shards: mean and range over search seeds", 6, 3.4)
        for name, own in curves.items():
            scores = 100 * np.array(own)[:, : ends[name] + 1]
            axes.plot(scores.mean(axis=0), label=name)
            axes.fill_between(range(scores.shape[1]), scores.min(axis=0), scores.max(axis=0), alpha=0.15, linewidth=0)
        axes.set(xlabel="rounds spent", ylabel="best validation accuracy, %", ylim=(50, None))
        axes.legend(loc="lower right")
        chart.write_bytes(encoded(figure, "png"))


def overhead(source: Path, folder: Path) -> bool:
    """From the end of one trial to the end of the next, so that Tune's and the sampler's time count."""
    base = shards(source) | {"diagnostics": {"every": 0}, "resources": {"workers": 0}}
    search = {"base": base, "space": {"client.lr": {"log": [0.01, 0.1]}}, "trials": 12, "asha": False}
    directory = raysim.tune(search | {"concurrency": 1}, out=folder / "overhead", progress=False).directory

    stored = optuna.load_study(study_name="raysim", storage=f"sqlite:///{directory.storage}").trials
    ends = np.array([trial.datetime_complete.timestamp() for trial in stored])
    alone, same_work = [], {"data.validation": 0.1, "evaluation.every": 0, "evaluation.train_limit": 0}
    for count in range(6):
        began = time.perf_counter()
        raysim.run(base, same_work, out=folder / f"alone-{count}", progress=False, report=False)
        alone.append(time.perf_counter() - began)
    trial, run = float(np.median(np.diff(ends))), statistics.median(alone[1:])
    print(f"  a trial after the first {trial:.2f} s; the same run in a warm process {run:.2f} s")
    return verdict("extra seconds a trial", trial - run, at_most=1)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=["efficiency", "overhead"])
    arguments.add_argument("--seeds", type=int, default=5, help="search seeds")
    arguments.add_argument("--chart", type=Path, help="a PNG file for best score against rounds spent")
    options = arguments.parse_args()
    print(machine())
    met = []
    with tempfile.TemporaryDirectory() as scratch, raysim.session():
        if options.only != "efficiency":
            met.append(overhead(options.data / "mnist", Path(scratch)))
        if options.only != "overhead":
            met.append(efficiency(options.data / "mnist", Path(scratch), options.seeds, options.chart))
    sys.exit(0 if all(met) else 1)
