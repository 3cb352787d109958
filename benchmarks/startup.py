"""What the fork server gains: the time and the memory of a short run, with it and with Ray's own workers."""

import argparse
import statistics
import sys
import tempfile

from measure import Measured, machine, measured, verdict

PASSES = 3
PROGRAM = """
import sys
import raysim
from raysim.cluster import connection
if sys.argv[2] == "plain":
    connection._can_fork_workers = lambda: False
raysim.run("quickstart", {"rounds": 20}, out=sys.argv[1], progress=False, report=False)
"""


def measure(workers: str) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        return measured([sys.executable, "-c", PROGRAM, out, workers], interval=0.25)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(machine())
    pairs = [(measure("forked"), measure("plain")) for _ in range(PASSES)]
    for name, results in zip(("forked", "plain"), zip(*pairs, strict=True), strict=True):
        seconds = statistics.median(result.seconds for result in results)
        print(f"  {name}: {seconds:.1f} s, {statistics.median(result.peak_bytes for result in results) / 1e6:,.0f} MB")
    gain = statistics.median(plain.seconds / forked.seconds for forked, plain in pairs)
    sys.exit(0 if verdict("seconds without the fork server, over with it", gain, at_least=1.1) else 1)
