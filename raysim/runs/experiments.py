"""A stored study, opened for reading, and the opening of any stored result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysim.config.layers import Overrides
from raysim.runs.attacks import Attack
from raysim.runs.directory import AttackDirectory, RunDirectory, SearchDirectory, StudyDirectory, open_directory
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
        seeds, cells = self.settings["seeds"], []
        for cell in self.record["cells"]:
            folder = self.directory.cells / cell["folder"]
            results = [_seed_result(folder, seed, cell["errors"].get(str(seed))) for seed in seeds]
            search = SearchDirectory(self.directory.cells / cell["searched_in"] / "search")
            cells.append(
                CellResult(cell["labels"], results, Search(search.path) if search.record_file.exists() else None)
            )
        return cells


def open_result(path: PathLike, overrides: Overrides = None) -> Run | Search | Study | Attack:
    directory = open_directory(path)
    if isinstance(directory, RunDirectory):
        return Run(path, overrides)
    if isinstance(directory, AttackDirectory):
        return Attack(path)
    return Search(path, overrides) if isinstance(directory, SearchDirectory) else Study(path)


def _seed_result(folder: Path, seed: int, error: str | None) -> SeedResult:
    path = folder / f"seed-{seed}"
    run = Run(path) if RunDirectory(path).record_file.exists() else None
    if error or not run:
        return SeedResult(seed, "failed" if error else "pending", run, error)
    return SeedResult(seed, run.status, run, run.record.get("error"))
