"""Seconds a round for raysim and its peers, on the same model, data, cohorts and first weights."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peer_runs
import torch
from arithmetic import operations_per_unit, peak_rate
from measure import ROOT, Measured, machine, measured, parser, raysim_command, verdict

import raysim
from raysim.data.federated import FederatedData
from raysim.engine.launch.planning import complete_plan, draft_plan
from raysim.engine.preparation import prepare_data
from raysim.engine.transport.backend import LocalBackend
from raysim.reporting.figures import encode_figure, figure_style, new_axes

LOSS_TOLERANCE = 0.1
LEAST_AGREEMENT = 0.5
MUST_ON_GPU = 3
# pfl's seconds outside the rounds over raysim's.
MUST_OUTSIDE = 0.7
VARIANTS = {"plain": "resources.path=plain", "bf16": "resources.precision=bf16", "tf32": "resources.precision=tf32"}
# A GPU's rounds are short, and its second one still records CUDA graphs.
ROUNDS_ON_GPU = 12


@dataclass(frozen=True)
class Workload:
    config: str | Path
    """A preset or a file."""
    data: str
    must: float
    """The least ratio of pfl's seconds to raysim's, on CPUs."""
    passes: int = 1
    overrides: tuple[str, ...] = ()
    memory_limit: float = 1.4
    """The largest ratio of raysim's peak memory to pfl's."""


_BATCH_NORM = ("model.norm=batch",)
_FILES = Path(__file__).resolve().with_name("workloads")
_MASKS = "masks.npz"
WORKLOADS = {
    "mlp": Workload("benchmarks/mlp", "mnist", 5.5, passes=2),
    "small_cnn": Workload("benchmarks/small_cnn", "cifar10", 3),
    "squeezenet1_0": Workload("benchmarks/squeezenet1_0", "cifar10", 3),
    "resnet18": Workload("benchmarks/resnet18", "cifar10", 4),
    "resnet18/batch": Workload("benchmarks/resnet18", "cifar10", 4, overrides=_BATCH_NORM),
    "resnet50_cifar": Workload("benchmarks/resnet50_cifar", "cifar10", 1.5),
    "resnet50_cifar/batch": Workload("benchmarks/resnet50_cifar", "cifar10", 1.5, overrides=_BATCH_NORM),
    "mobilenet": Workload(_FILES / "mobilenet.yaml", "cifar10", 4),
    "vit": Workload(_FILES / "vit.yaml", "cifar10", 1.7),
    "unet": Workload(_FILES / "unet.yaml", _MASKS, 2),
    "distilgpt2": Workload("benchmarks/distilgpt2", "stackexchange", 2, memory_limit=1.3),
}


@dataclass(frozen=True)
class Result:
    rounds: list[float]
    loss: float
    process: Measured
    agreement: float = 1.0

    @property
    def seconds(self) -> float:
        """The first round warms up."""
        return statistics.median(self.rounds[1:])

    @property
    def outside(self) -> float:
        return self.process.seconds - sum(self.rounds)


def write_masks(data_folder: Path, folder: Path) -> Path:
    """Write 20,000 of CIFAR-10's images, with a mask of each pixel's strongest colour, and return the file."""
    config = raysim.load_config("benchmarks/small_cnn", [f"data.source={data_folder / 'cifar10'}"])
    images = prepare_data(config).clients.data.take(np.arange(20_000))
    np.savez(folder / _MASKS, image=images, mask=images.argmax(axis=1).astype(np.uint8))
    return folder / _MASKS


def race(name: str, options: argparse.Namespace, folder: Path, rate: float) -> dict[str, Result]:
    """The simulators take turns, and each counts with its fastest pass, since noise only ever slows one down."""
    workload = WORKLOADS[name]
    preset = workload.config
    source = write_masks(options.data, folder) if workload.data == _MASKS else options.data / workload.data
    overrides = [f"data.source={source}", *workload.overrides]
    overrides += [f"rounds={ROUNDS_ON_GPU}"] * torch.cuda.is_available()
    data = prepare_data(raysim.load_config(preset, overrides))
    results: dict[str, list[Result]] = defaultdict(list)
    variants = {f"raysim, {variant}": [VARIANTS[variant]] for variant in options.variants}
    for _ in range(options.passes or WORKLOADS[name].passes):
        for simulator, extra in (variants | {"raysim": []}).items():
            command = raysim_command("run", preset, *overrides, *extra, "--out", folder / "run", "--overwrite")
            process, run = measured(command, interval=2), raysim.load(folder / "run")
            results[simulator].append(Result(run.metrics.seconds[1:].tolist(), run.final["test_loss"], process))
        experiment = complete_plan(draft_plan(run.config, data), LocalBackend()).executed_experiment
        peer_runs.export(run, experiment, data, folder)
        for peer in options.peers:
            rounds, process = peer_runs.run_peer(peer, options.python, folder)
            agreement = peer_runs.agreement(run, folder)
            results[peer].append(Result(rounds, peer_runs.final_loss(experiment, data, folder), process, agreement))
    best = {simulator: min(own, key=lambda result: result.seconds) for simulator, own in results.items()}
    operations = operations_per_unit(experiment, data) * units_per_round(run, data)
    evaluated = data.evaluation["test"].index.examples / run.final["evaluation_seconds"]
    print(
        f"\n{name}, on the {run.config.resources.path} path: {operations / best['raysim'].seconds / rate:.0%} of the "
        f"peak; evaluates {evaluated:,.0f} examples a second"
    )
    return best


def units_per_round(run: raysim.Run, data: FederatedData) -> float:
    layout = data.clients
    sizes = np.add.reduceat(layout.data.labels[layout.rows], layout.offsets[:-1]) if run.data.is_text else layout.sizes
    return float(statistics.median(sizes[cohort].sum() for cohort in run.metrics.cohort[2:]))


def judge(name: str, results: dict[str, Result]) -> bool:
    ours = results["raysim"]
    print(f"{'':<18}s a round   ÷ raysim   test loss   peak MB   s outside rounds   rounds")
    for simulator, result in results.items():
        print(
            f"  {simulator:<14}{result.seconds:>11.3f}{result.seconds / ours.seconds:>11.2f}{result.loss:>12.3f}"
            f"{result.process.peak_bytes / 1e6:>10,.0f}{result.outside:>19.1f}   {np.round(result.rounds[:5], 2)}"
        )
    gap = max(abs(result.loss / ours.loss - 1) for result in results.values())
    checks = [verdict("largest relative gap in loss", gap, at_most=LOSS_TOLERANCE)]
    # A model that has hardly begun to learn would pass the check of the loss whatever its updates were.
    agreement = min(result.agreement for result in results.values())
    checks.append(verdict("least cosine with raysim's change of the weights", agreement, at_least=LEAST_AGREEMENT))
    if pfl := results.get("pfl"):
        must = MUST_ON_GPU if torch.cuda.is_available() else WORKLOADS[name].must
        checks.append(verdict("speed over pfl", pfl.seconds / ours.seconds, at_least=must))
        checks.append(
            verdict("seconds outside the rounds, pfl's over ours", pfl.outside / ours.outside, at_least=MUST_OUTSIDE)
        )
        memory = ours.process.peak_bytes / pfl.process.peak_bytes
        checks.append(verdict("memory over pfl", memory, at_most=WORKLOADS[name].memory_limit))
    return all(checks)


def draw(table: dict[str, dict[str, Result]], path: Path) -> None:
    with figure_style():
        figure, axes = new_axes("Rounds a second, as a multiple of pfl-research's", 6.4, 0.9 + 0.42 * len(table))
        ratios = [results["pfl"].seconds / results["raysim"].seconds for results in table.values()]
        axes.bar_label(axes.barh(list(table), ratios, height=0.6), fmt="%.1f×", padding=3)
        axes.axvline(1, color="#444444", linewidth=1)
        axes.set(xlim=(0, 1.12 * max(ratios)), ylim=(len(table) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        path.write_bytes(encode_figure(figure, "png"))
    print(f"Chart: {path}")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--python", type=Path, default=ROOT / ".venv-peers/bin/python", help="the peers' Python")
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments.add_argument("--peers", nargs="*", choices=peer_runs.NAMES, default=["pfl"])
    arguments.add_argument("--variants", nargs="*", choices=VARIANTS, default=[], help="other ways to run raysim")
    arguments.add_argument("--passes", type=int)
    arguments.add_argument("--chart", type=Path, default=Path("speed.png"))
    options = arguments.parse_args()
    if options.peers and not options.python.exists():
        arguments.error(f"{options.python} does not exist; `make peers` installs it")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rate, table, met = peak_rate(device), {}, []
    print(f"{machine()}; peak {rate / 1e9:,.0f} GFLOP/s")
    print(f"GPU: {torch.cuda.get_device_name() if device == 'cuda' else 'not measured'}")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            table[name] = race(name, options, Path(folder), rate)
        met.append(judge(name, table[name]))
    if "pfl" in options.peers:
        draw(table, options.chart)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
