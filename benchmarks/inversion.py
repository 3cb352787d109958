"""Gradient inversion of an untrained LeNet-Zhu on CIFAR-10, against the 18.0 dB of Geiping et al."""

import sys
import time
from pathlib import Path

from measure import machine, parser, verdict

import raysim


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/inversion"), help="where the pictures go")
    options = arguments.parse_args()
    print(machine())
    with raysim.session():
        run = raysim.run("lenet_zhu", {"data.source": options.data / "cifar10"}, out=options.out, overwrite=True)
        results = {}
        for name, settings in (
            ("gradient", {"images": 20}),
            ("update", {"images": 2, "steps": 5, "iterations": 1600, "lr": 0.1}),
        ):
            began = time.perf_counter()
            results[name] = found = raysim.attack(run, settings, out=options.out / name, overwrite=True, progress=False)
            labels = (found.images["label"] == found.images["attacker_label"]).sum()
            print(
                f"{settings}: {found.psnr:.1f} ± {found.images['psnr'].std():.1f} dB, "
                f"grey {found.baseline_psnr:.1f} dB, {labels} labels recovered, {time.perf_counter() - began:.0f} s",
                flush=True,
            )
    found = results["gradient"]
    verdicts = [
        verdict("Mean PSNR, dB", found.psnr, at_least=18),
        verdict("Above grey, dB", found.psnr - found.baseline_psnr, at_least=3),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
