"""Kills workers, nodes and the coordinator of submitted jobs at seeded moments, under Ray's real autoscaler.

Each run must end with the bits and the metrics of an undisturbed one.
"""

import argparse
import contextlib
import hashlib
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from local_cluster import LocalCluster, autoscaling_cluster

import raysim

ROUNDS_A_FAULT = 12
BASE = {
    "data": {"limit": 480},
    "partition": {"kind": "dirichlet", "clients": 16},
    "model": f"{Path(__file__).resolve().with_name('chaos_model.py')}:Slow",
    "server": {"cohort": 6},
    "checkpoint": {"every": 4},
    "diagnostics": {"every": 3},
    "resources": {"gpus_per_worker": 0, "group_clients": 1, "timeout": 10},
}
METHODS = {
    "fedadam": {"server.optimizer": "adam", "resources.fan_in": 2},
    "feddyn": {"algorithm.name": "feddyn"},
    "scaffold": {"algorithm.name": "scaffold", "resources.fan_in": 3},
}
ACTORS = {"worker": "Worker", "hang": "Worker", "coordinator": "Coordinator", "store": "BlockStore"}
MIX = ["worker"] * 5 + ["node"] * 5 + ["coordinator"] * 5 + ["hang"] * 2 + ["store"]


def fingerprint(run: raysim.Run) -> tuple[str, list[dict[str, Any]]]:
    rows = [{k: v for k, v in row.items() if not k.endswith("seconds")} for row in run.directory.metrics.read()]
    return hashlib.sha256(run.directory.model_file.read_bytes()).hexdigest(), rows


def strike(cluster: LocalCluster, fault: str, rng: random.Random) -> bool:
    """Whether it hit something alive."""
    victims = cluster.actors(ACTORS.get(fault, "Worker"))
    if not victims:
        return False
    victim = rng.choice(victims)
    if not any(process.pid == victim["pid"] for process in cluster.processes()):
        return False
    if fault == "node":
        cluster.kill_node(victim["node_id"])
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim["pid"], signal.SIGSTOP if fault == "hang" else signal.SIGKILL)
    return True


def disturbed_run(
    cluster: LocalCluster, overrides: dict[str, Any], faults: Sequence[str], seed: int, folder: Path
) -> tuple[raysim.Run, raysim.Run, Counter[str]]:
    """Returns the fetched run, the undisturbed one, and the faults that hit while it was training."""
    rng, rounds = random.Random(seed), ROUNDS_A_FAULT * (len(faults) + 1)
    overrides = {"rounds": rounds, "seed": seed, **overrides}
    job = raysim.submit(BASE, overrides, address=cluster.url, out=folder / "on-head")
    calm = raysim.run(BASE, overrides | {"resources.workers": 0}, out=folder / "calm", progress=False, report=False)
    metrics, hits, reached = folder / "on-head" / "metrics.jsonl", Counter[str](), 0

    def progress() -> int:
        return metrics.read_bytes().count(b"\n") - 1 if metrics.exists() else 0

    for fault in faults:
        goal = reached + rng.randint(2, 5)
        while job.status() == "running" and progress() < rounds:
            time.sleep(rng.uniform(0, 0.2))
            if progress() >= goal and strike(cluster, fault, rng):
                reached = progress()
                hits[fault] += reached < rounds
                break
    if job.wait(timeout=900) != "succeeded":
        raise RuntimeError(job.logs())
    fetched = job.fetch(folder / "fetched")
    assert isinstance(fetched, raysim.Run)
    return fetched, calm, hits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    total, all_equal = Counter[str](), True
    with autoscaling_cluster(max_workers=2, cpus=1, idle_seconds=20) as cluster, tempfile.TemporaryDirectory() as work:
        os.environ.update(cluster.client_environment)
        for number, (name, overrides) in enumerate(METHODS.items()):
            faults = random.Random(seed + number).sample(MIX, len(MIX))
            fetched, calm, hits = disturbed_run(cluster, overrides, faults, seed + number, Path(work, name))
            is_equal = fingerprint(fetched) == fingerprint(calm)
            print(f"{name}: {'same bits' if is_equal else 'DIFFERENT'}; {dict(hits)}; {fetched.events}", flush=True)
            total, all_equal = total + hits, all_equal and is_equal
    print(f"{total.total()} faults (target: at least 50): {dict(total)}")
    return 0 if all_equal and total.total() >= 50 else 1


if __name__ == "__main__":
    sys.exit(main())
