"""A stored study, opened for reading, and the opening of any stored result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysim.config.layers import Overrides
from raysim.runs.attacks import Attack
from raysim.runs.directory import AttackDirectory, RunDirectory, SearchDirectory, StudyDirectory, open_directory
from raysim.runs.metrics import Row
from raysim.runs.recorded import PathLike
from raysim.runs.run import Run
from raysim.runs.searches import Search
from raysim.runs.stored import Stored

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SeedResult:
    seed: int
    status: str
    """A run's status, or `pending`."""
    run: Run | None
    error: str | None

    @property
    def attack(self) -> Attack | None:
        """The one that the study made, or else the first on this run."""
        is_there = self.run and AttackDirectory(self.run.path / "attack").record_file.exists()
        return Attack(self.run.path / "attack") if self.run and is_there else None


@dataclass(frozen=True)
class CellResult:
    labels: dict[str, str]
    seeds: list[SeedResult]
    search: Search | None = None
    study: Path | None = None
    """The directory of the study that it belongs to."""

    @property
    def name(self) -> str:
        return " / ".join(self.labels.values()) or "base"

    @property
    def parameters(self) -> dict[str, Any]:
        """What the search chose."""
        return self.search.best_parameters if self.search and self.search.record.get("best") else {}


class Study(Stored[StudyDirectory]):
    """What `raysim.study` found, read from its directory."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(StudyDirectory(path))

    @property
    def settings(self) -> dict[str, Any]:
        """`study.yaml` as plain values."""
        return self.directory.settings()

    @property
    def results(self) -> "pd.DataFrame":
        """`results.csv`: one row for each cell and seed."""
        return self._table(self.directory.results_file, text_columns=list(self.settings["axes"]))

    @property
    def cells(self) -> list[CellResult]:
        """Each has its `labels`, its tuned `parameters`, its `search`, and `seeds` with a `status` and a `run`."""
        seeds = self.settings["seeds"]
        is_running = self.status == "running"
        cells = []
        for cell in self.record["cells"]:
            folder = self.directory.cells / cell["folder"]
            results = [_seed_result(folder, seed, cell["errors"].get(str(seed)), is_running) for seed in seeds]
            directory = SearchDirectory(self.directory.cells / cell["searched_in"] / "search")
            search = Search(directory.path) if directory.record_file.exists() else None
            cells.append(CellResult(cell["labels"], results, search, self.path))
        return cells

    @property
    def curves(self) -> "pd.DataFrame":
        """One row for each round of each run, with a column for each axis, `seed`, `round` and each metric.

        What a round did not measure is NaN. A metric that has the name of an axis ends in `_measured`.
        """
        import pandas as pd

        axes = list(self.settings["axes"])
        rows = []
        for cell in self.cells:
            for seed in cell.seeds:
                history = seed.run.directory.metrics.read() if seed.run else []
                rows += [cell.labels | {"seed": seed.seed} | _as_columns(row, axes) for row in history]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(dict.fromkeys([*axes, "seed", "round"])))


def _as_columns(row: Row, axes: list[str]) -> dict[str, float]:
    """Keep a round's numbers, and leave out its lists, such as the cohort."""
    numbers = {key: math.nan if value is None else value for key, value in row.items() if not isinstance(value, list)}
    return {f"{key}_measured" if key in axes else key: value for key, value in numbers.items()}


def open_result(path: PathLike, overrides: Overrides = None) -> Run | Search | Study | Attack:
    directory = open_directory(path)
    if isinstance(directory, RunDirectory):
        return Run(path, overrides)
    if isinstance(directory, AttackDirectory):
        return Attack(path)
    return Search(path, overrides) if isinstance(directory, SearchDirectory) else Study(path)


def _seed_result(folder: Path, seed: int, error: str | None, is_study_running: bool) -> SeedResult:
    path = folder / f"seed-{seed}"
    run = Run(path) if RunDirectory(path).record_file.exists() else None
    if error or not run:
        return SeedResult(seed, "failed" if error else "pending", run, error)
    # A stopped study's runs may take a moment to end, and a bucket never learns that they have.
    status = "interrupted" if run.status == "running" and not is_study_running else run.status
    return SeedResult(seed, status, run, run.record.get("error"))
