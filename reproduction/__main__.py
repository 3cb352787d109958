"""Runs the studies of both papers, and writes docs/results. Stopped, it goes on where it was."""

import argparse
import time
from pathlib import Path

import raysim
from reproduction import figures, page, tables


def finished_study(name: str, data: Path, runs: Path) -> raysim.Study:
    folder = runs / name
    if not folder.exists():
        source = "femnist" if name.endswith("femnist") else "stackexchange" if name.endswith("text") else "cifar10"
        return raysim.study(name, {"data.source": data / source}, out=folder, progress=False)
    if raysim.Study(folder).status != "finished":
        raysim.resume(folder, progress=False)
    return raysim.Study(folder)


def main() -> None:
    parser = argparse.ArgumentParser("python -m reproduction", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds cifar10/, femnist/ and stackexchange/")
    parser.add_argument("--runs", type=Path, default=Path("runs/papers"), help="where the studies go")
    parser.add_argument(
        "--studies", nargs="*", choices=page.STUDIES, default=page.STUDIES, metavar="NAME", help="only these"
    )
    options = parser.parse_args()
    with raysim.session():
        for name in options.studies:
            began = time.perf_counter()
            study = finished_study(name, options.data, options.runs)
            tables.write_table(name, study)
            figures.draw_curves(name, study)
            print(f"{name}: {(time.perf_counter() - began) / 60:.1f} minutes", flush=True)
    tables.write_partitions(options.data / "cifar10", options.runs / "partitions")
    if missing := [name for name in page.STUDIES if not tables.file_of(name).exists()]:
        parser.exit(1, f"The page needs these studies too: {', '.join(missing)}\n")
    figures.draw_starts()
    figures.draw_norms()
    page.PAGE.write_text(page.page(), encoding="utf-8")


if __name__ == "__main__":
    main()
