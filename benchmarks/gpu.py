"""Prove a GPU: check every execution path, a resume and the memory, and then time five models.

It makes its own data, and needs neither Ray nor a download. Each part runs in a process of its own, so one that fails
does not stop the others. With `--device cpu` it runs small.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gpu_checks
import gpu_timing
import torch
from gpu_workloads import WORKLOADS, Bench

PARTS = {
    "paths": gpu_checks.check_paths,
    "resume": gpu_checks.check_resume,
    "memory": gpu_checks.check_memory,
    **{name: partial(gpu_timing.time_workload, name) for name in WORKLOADS},
}
BUDGET_SECONDS = 470


def run_part(name: str, device: str, seconds: float) -> dict[str, Any]:
    """Return a part's figures, with `passed`. A part that fails or runs out of time has an `error`."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        command = [sys.executable, __file__, "--device", device, "--part", name, "--out", str(result_file)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            result = {"passed": False, "error": f"It did not end in {seconds:.0f} s."}
        else:
            failure = {"passed": False, "error": done.stderr[-3000:]}
            result = failure if done.returncode else json.loads(result_file.read_text())
    return result | {"seconds": round(time.monotonic() - began, 1)}


def run_parts(names: list[str], device: str, out: Path) -> bool:
    card = torch.cuda.get_device_name() if device == "cuda" else "no card: CPU"
    report: dict[str, Any] = {"card": card, "torch": torch.__version__, "cuda": torch.version.cuda, "parts": {}}
    end = time.monotonic() + BUDGET_SECONDS
    print(card)
    for position, name in enumerate(names):
        # A part may take up to twice its share of the time that is left.
        seconds = (end - time.monotonic()) * min(1, 2 / (len(names) - position))
        result = report["parts"][name] = run_part(name, device, seconds)
        out.write_text(json.dumps(report, indent=2))
        print(f"{name}: {'passed' if result['passed'] else 'FAILED'} {json.dumps(result)}", flush=True)
    print(f"Results: {out}")
    return all(result["passed"] for result in report["parts"].values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. --device cpu runs the same parts, small.")
    if not options.part:
        return 0 if run_parts(options.only, options.device, options.out) else 1
    logging.getLogger("raysim").setLevel(logging.ERROR)
    os.environ["RAYSIM_CACHE"] = os.environ.get("RAYSIM_CACHE") or str(options.out.parent / "cache")
    options.out.write_text(json.dumps(PARTS[options.part](Bench(options.device, options.out.parent))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
