"""How a round scales to many workers, whose training is a sleep and whose traffic is ResNet-18's, under FedAdam.

All the workers crowd one machine, where their copies of the model compete for its cores. On a cluster each has a node,
and only the coordinator's time adds up. So that is measured apart, as its process's CPU time.
"""

import argparse
import contextlib
import functools
import logging
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from measure import actor_process, machine, verdict

import raysim
from raysim.cluster.connection import connect_to_ray

PARAMETERS = 11_181_642
GROUP_SECONDS = 1
ROUNDS = 12
WARM_ROUNDS = 4
TARGET_WORKERS = 64
EFFICIENCY = 0.85


class Ballast(torch.nn.Module):
    def __init__(self, size: int, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        self.values = torch.nn.Parameter(torch.zeros(size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.values[:10].expand(len(x), 10)


class Sleeping(raysim.Algorithm):
    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        time.sleep(GROUP_SECONDS)
        return raysim.ClientUpdate(raysim.Trained(client.weights, client.weights.parameters, 1, 0.0, raysim.Moments()))


class Seconds(NamedTuple):
    """The medians of a round."""

    in_all: float
    coordinator: float
    one_worker: float
    """A worker's CPU time, which is all for its copies of the model, since its training only sleeps."""


def measure_round(workers: int) -> Seconds:
    readings = []

    def read_clocks(row: dict[str, Any]) -> None:
        own_processes = {each.pid for each in psutil.Process().children(recursive=True)}
        named = psutil.process_iter(["name"])
        processes = [each for each in named if each.pid in own_processes and "ray::Worker" in each.info["name"]]
        worker_seconds = sum(sum(process.cpu_times()[:2]) for process in processes) / len(processes)
        readings.append((time.perf_counter(), sum(actor_process("Coordinator").cpu_times()[:2]), worker_seconds))
        if row["round"] == ROUNDS:
            raise GeneratorExit  # before the last round's evaluation and checkpoint

    config = {
        "rounds": ROUNDS + 1,
        "model": functools.partial(Ballast, PARAMETERS),
        "algorithm": Sleeping,
        "partition": {"clients": workers},
        "server": {"cohort": workers, "optimizer": "adam"},
        # The sums are added as they are by default for a cohort of 64.
        "resources": {"workers": workers, "group_clients": 1, "fan_in": min(8, workers // 2), "path": "plain"},
        **{section: {"every": 0} for section in ("evaluation", "diagnostics", "checkpoint")},
    }
    with tempfile.TemporaryDirectory() as out:
        with contextlib.suppress(GeneratorExit):
            raysim.run(config, out=out, progress=False, callback=read_clocks)
        print(f"{workers} workers: {raysim.load(out).events['jobs_repeated']} of {workers * ROUNDS} jobs repeated")
    return Seconds(*map(statistics.median, np.diff(readings[WARM_ROUNDS:], axis=0).T))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 16, 32], help="two or more counts")
    counts = parser.parse_args().workers
    logging.getLogger("raysim").setLevel(logging.ERROR)
    print(machine())
    results = []
    with connect_to_ray(None, min_cpus=max(counts)), raysim.session():
        for workers in counts:
            results.append(measure_round(workers))
            print(
                "{} workers: a round {:.2f} s; the coordinator {:.3f} s; a worker {:.3f} s".format(
                    workers, *results[-1]
                )
            )
    slope, fixed = np.polyfit(counts, [result.coordinator for result in results], 1)
    print(f"The coordinator takes {fixed:.3f} s, and {1000 * slope:.2f} ms for each worker.")
    round_seconds = GROUP_SECONDS + fixed + TARGET_WORKERS * slope
    with_copies = GROUP_SECONDS / (round_seconds + results[0].one_worker)
    print(f"With a worker's own copies too, the efficiency is {with_copies:.0%}.")
    efficiency = GROUP_SECONDS / round_seconds
    return 0 if verdict(f"Efficiency at {TARGET_WORKERS} workers", efficiency, at_least=EFFICIENCY) else 1


if __name__ == "__main__":
    sys.exit(main())
