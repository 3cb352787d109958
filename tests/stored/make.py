"""Stores the fixtures of the installed raysim's format: python tests/stored/make.py"""

import contextlib
import shutil
from pathlib import Path

import raysim
from raysim.runs.recorded import FORMAT_VERSION

TINY = {"base": "quickstart", "rounds": 4, "model": "linear", "partition.clients": 4, "server.cohort": 2}
TINY |= {"evaluation.every": 2, "diagnostics.every": 2, "checkpoint": {"every": 2, "keep": 1}}
IN_PROCESS = {"resources.workers": 0}
OWN = Path(__file__).resolve().with_name("stateful_parts.py")
PARTS = {"selection": f"{OWN}:OneRoundLate", "compression": f"{OWN}:HalfNowHalfLater"}


def stop_after_round_3(row):
    if row["round"] == 3:
        raise KeyboardInterrupt


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"version-{FORMAT_VERSION}")
    folder.mkdir()  # what is stored is never rewritten
    raysim.run(TINY, IN_PROCESS | {"server.optimizer": "adam", "server.lr": 0.01}, out=folder / "run")
    with contextlib.suppress(KeyboardInterrupt):
        raysim.run(TINY, IN_PROCESS | {"algorithm": "feddyn"}, out=folder / "stateful", callback=stop_after_round_3)
    with contextlib.suppress(KeyboardInterrupt):
        raysim.run(TINY, IN_PROCESS | PARTS, out=folder / "parts", callback=stop_after_round_3)
    for file in (folder / "parts" / name for name in ("config.yaml", "run.json")):
        file.write_text(file.read_text().replace(str(OWN.parent), "../.."))
    with raysim.session():
        raysim.tune({"base": TINY, "trials": 3, "space": {"client.lr": {"log": [0.01, 1]}}}, out=folder / "search")
        raysim.study({"base": TINY, "axes": {"client.lr": [0.1]}, "seeds": 1}, out=folder / "study")
    shutil.rmtree(folder / "study" / "report-files")
    for path in [*folder.rglob("report.html"), *folder.rglob(".*")]:
        path.unlink()
