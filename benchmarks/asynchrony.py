"""FedBuff's clients a second against synchronous FedAvg's, and its memory over 2,000 steps."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import actor_process, machine, parser, verdict

import raysim

PASSES = 3
DEVICES = {"devices.seconds_per_example": {"median": 0.01, "sigma": 1}}
FEDBUFF = DEVICES | {"asynchrony": {"kind": "fedbuff", "concurrency": 100, "buffer": 10}}
QUIET = {"overwrite": True, "progress": False, "report": False}


def clients_a_second(config: list[object], out: Path) -> float:
    """Go by the driver's clock. A row's `seconds` leave out the time between rounds, in which stale clients train."""
    ends: list[float] = []
    run = raysim.run(config, out=out, callback=lambda row: ends.append(time.perf_counter()), **QUIET)
    warm, last = len(ends) // 4, len(ends) - 2  # the very last round is evaluated too
    return float(run.metrics.cohort[warm + 1 : last + 1].map(len).sum() / (ends[last] - ends[warm]))


def main() -> None:
    base, memory = ["benchmarks/mlp", {"data.source": parser(__doc__).parse_args().data / "mnist"}], {}
    print(machine())

    def note(row: dict[str, int]) -> None:
        if row["round"] % 25 == 0 and row["round"] < 2000:
            memory[row["round"]] = actor_process("Coordinator").memory_full_info().uss

    with tempfile.TemporaryDirectory() as name, raysim.session():
        out, layers = Path(name) / "run", (FEDBUFF | {"rounds": 400}, {"rounds": 60})
        pairs = [[clients_a_second([*base, layer], out) for layer in layers] for _ in range(PASSES)]
        raysim.run([*base, FEDBUFF | {"rounds": 2000}], out=out, callback=note, **QUIET)
    print(
        "Clients a second: FedBuff {:.0f}, synchronous {:.0f}".format(*map(statistics.median, zip(*pairs, strict=True)))
    )
    early, late = (statistics.median(memory[n] for n in range(start, start + 500, 25)) / 1e6 for start in (500, 1500))
    print(f"The coordinator's own memory: {early:.0f} MB in steps 500 to 1,000, and {late:.0f} MB in 1,500 to 2,000")
    met = [verdict("FedBuff over synchronous", statistics.median(a / b for a, b in pairs), at_least=0.5)]
    met.append(verdict("late memory over early", late / early, at_most=1.1))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
