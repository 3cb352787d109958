"""Seconds a round for raysim and its peers, on the same model, data, cohorts and first weights."""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from measure import ROOT, Measured, machine, measured, parser, raysim_command, verdict

import raysim
from raysim.data.federated import FederatedData
from raysim.engine.experiment import assemble, prepare_data

PEERS = Path(__file__).parent / "peers"
LOSS_TOLERANCE = 0.1


@dataclass(frozen=True)
class Workload:
    data: str
    must: float
    """The least ratio of pfl's seconds to raysim's."""


WORKLOADS = {"mlp": Workload("mnist", 1)}


@dataclass(frozen=True)
class Result:
    rounds: list[float]
    loss: float
    process: Measured

    @property
    def seconds(self) -> float:
        """The first round warms up."""
        return statistics.median(self.rounds[1:])


def peer_commands(python: Path) -> dict[str, list[object]]:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={os.cpu_count()}", "--master-addr=127.0.0.1"]
    return {
        "pfl": [python, *torchrun, PEERS / "with_pfl.py"],
        "flower": [python, PEERS / "with_flower.py"],
        "plain": [python, PEERS / "plain_loop.py"],
    }


def export(run: raysim.Run, data: FederatedData, folder: Path) -> None:
    decoded, rows, build = data.clients.data, data.clients.rows, assemble(data).model.build
    np.save(folder / "inputs.npy", run.preprocess(decoded.inputs[rows]).numpy())
    np.save(folder / "labels.npy", decoded.labels[rows])
    torch.save(run.model(0).state_dict(), folder / "initial.pt")
    spec = {
        "builder": [build.func.__module__, build.func.__name__],
        "arguments": build.keywords,
        "cohorts": run.metrics.cohort[1:].tolist(),
        "offsets": data.clients.offsets.tolist(),
        "lr": run.config.client.lr,
        "batch_size": run.config.client.batch_size,
    }
    (folder / "workload.json").write_text(json.dumps(spec))


@torch.no_grad()
def loss_of(weights: dict[str, torch.Tensor], run: raysim.Run, data: FederatedData) -> float:
    model, test = run.model(), data.evaluation["test"]
    model.load_state_dict(weights)
    outputs = torch.cat([model(batch) for batch in run.preprocess(test.data.inputs[test.rows]).split(250)])
    return torch.nn.functional.cross_entropy(outputs, torch.tensor(test.data.labels[test.rows])).item()


def race(name: str, source: Path, peers: dict[str, list[object]], folder: Path, passes: int) -> dict[str, Result]:
    """The simulators take turns, and each counts with its fastest pass, since noise only ever slows one down."""
    preset, overrides, out = f"benchmarks/{name}", [f"data.source={source}"], folder / "run"
    data = prepare_data(raysim.load_config(preset, overrides))
    results: dict[str, list[Result]] = defaultdict(list)
    for _ in range(passes):
        for simulator, extra in (("raysim", []), ("raysim, plain path", ["resources.path=plain"])):
            process = measured(
                raysim_command("run", preset, *overrides, *extra, "--out", out, "--overwrite"), interval=2
            )
            run = raysim.load(out)
            results[simulator].append(Result(run.metrics.seconds[1:].tolist(), run.final["test_loss"], process))
        export(run, data, folder)
        for peer, command in peers.items():
            process = measured([*command, folder], {"PYTHONPATH": f"{PEERS}{os.pathsep}{ROOT}"}, interval=2)
            loss = loss_of(torch.load(folder / "final.pt", weights_only=True), run, data)
            results[peer].append(Result(json.loads((folder / "seconds.json").read_text()), loss, process))
            (folder / "final.pt").unlink()
    for simulator, own in results.items():
        print(f"  {simulator}, by pass: {', '.join(f'{result.seconds:.3f}' for result in own)}")
    return {simulator: min(own, key=lambda result: result.seconds) for simulator, own in results.items()}


def judge(name: str, results: dict[str, Result]) -> bool:
    ours = results["raysim"]
    print(f"\n{name:<24}s a round   ÷ raysim   test loss   peak MB   whole command, s")
    for simulator, result in results.items():
        print(
            f"  {simulator:<20}{result.seconds:>11.3f}{result.seconds / ours.seconds:>11.2f}{result.loss:>12.3f}"
            f"{result.process.peak_bytes / 1e6:>10,.0f}{result.process.seconds:>19.0f}"
        )
    gap = max(abs(result.loss / ours.loss - 1) for result in results.values())
    checks = [verdict("largest relative gap in loss", gap, at_most=LOSS_TOLERANCE)]
    if pfl := results.get("pfl"):
        checks.append(verdict("speed over pfl", pfl.seconds / ours.seconds, at_least=WORKLOADS[name].must))
    return all(checks)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--python", type=Path, default=ROOT / ".venv-peers/bin/python", help="the peers' Python")
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments.add_argument("--peers", nargs="*", choices=["pfl", "flower", "plain"], default=["pfl", "flower", "plain"])
    arguments.add_argument("--passes", type=int, default=3)
    options = arguments.parse_args()
    if options.peers and not options.python.exists():
        arguments.error(f"{options.python} does not exist; `make peers` installs it")
    peers = {name: command for name, command in peer_commands(options.python).items() if name in options.peers}
    print(machine())
    met = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            met.append(
                judge(name, race(name, options.data / WORKLOADS[name].data, peers, Path(folder), options.passes))
            )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
