"""A round with one of four workers ten times as slow, against three good workers; and what a healthy run repeats."""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import machine, verdict

import raysim
from raysim.cluster.connection import connect_to_ray

GROUP_SECONDS = 0.4
ROUNDS = 12
GROUP_COUNTS = (3, 4, 6, 12)


class Sleeping(raysim.Algorithm):
    """The first worker that finds the file `slow` empty writes its name there, and is slow from then on."""

    class Settings(raysim.Settings):
        slow: str = ""

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        time.sleep(GROUP_SECONDS * (10 if self._is_slow_worker() else 1))
        return raysim.ClientUpdate(client.train())

    def _is_slow_worker(self) -> bool:
        path = Path(self.settings.slow)
        if not path.is_file():
            return False
        with path.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return path.read_text().split()[0] == str(os.getpid())


def run(workers: int, groups: int, has_slow_worker: bool) -> tuple[list[float], int]:
    """Return the seconds of each round, and how many jobs were repeated."""
    with tempfile.TemporaryDirectory() as folder:
        slow = Path(folder, "slow")
        config = {
            "rounds": ROUNDS,
            "model": "linear",
            "algorithm": {"name": Sleeping, "slow": str(slow)},
            "data.limit": 10 * groups,
            "partition.clients": groups,
            "server.cohort": groups,
            "resources": {"workers": workers, "group_clients": 1, "path": "plain"},
            **{section: {"every": 0} for section in ("evaluation", "diagnostics", "checkpoint")},
        }

        def slow_a_worker_down(row: dict[str, int]) -> None:
            if has_slow_worker and row["round"] == 1:
                slow.touch()

        done = raysim.run(config, out=Path(folder, "run"), progress=False, report=False, callback=slow_a_worker_down)
        return done.metrics.seconds[2:].tolist(), done.events.get("jobs_repeated", 0)


def main() -> int:
    logging.getLogger("raysim").setLevel(logging.ERROR)
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(machine())
    met = []
    with connect_to_ray(None, min_cpus=4), raysim.session():
        for groups in GROUP_COUNTS:
            good, _ = run(3, groups, has_slow_worker=False)
            _, repeated = run(4, groups, has_slow_worker=False)
            slowed, _ = run(4, groups, has_slow_worker=True)
            usual = statistics.median(good)
            print(f"{groups} groups: three good workers take {usual:.2f} s a round")
            print(f"  the round in which a worker turns slow, over that: {slowed[0] / usual:.2f}")
            met.append(verdict("  the slowest later round, over that", max(slowed[1:]) / usual, at_most=1.5))
            met.append(verdict("  share of a healthy run's jobs repeated", repeated / (ROUNDS * groups), at_most=0.02))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
