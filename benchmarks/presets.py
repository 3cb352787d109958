"""Every full-size preset completes a round on real CIFAR-10, under limits. Too slow for the test suite."""

import math
import sys
import tempfile
import time

from measure import parser

import raysim
from raysim.config.presets import preset_files

if __name__ == "__main__":
    source = parser(__doc__).parse_args().data / "cifar10"
    losses = []
    for name in (name for name in preset_files() if name.startswith("challenges/")):
        is_pooled = raysim.load_config(name).algorithm.name == "centralized"
        limits = {"rounds": 1, "data.limit": 20 if is_pooled else 200, "evaluation.limit": 8, "resources.workers": 0}
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as out:
            run = raysim.run(name, {"data.source": source, **limits}, out=out, progress=False, report=False)
            losses.append(run.final["test_loss"])
        print(f"{name:<42}{time.perf_counter() - began:>5.0f} s   test loss {losses[-1]:.3g}", flush=True)
    sys.exit(0 if losses and all(map(math.isfinite, losses)) else 1)
