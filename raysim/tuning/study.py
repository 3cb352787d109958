"""A study in progress: each cell tunes, and then runs its best config on every seed."""

import itertools
from pathlib import Path
from typing import Any

from raysim.config import yaml_io
from raysim.config.layers import as_layer
from raysim.config.schema import Config
from raysim.config.study_schema import StudySpec
from raysim.core.errors import RaysimError
from raysim.engine.launch.resuming import resumed_config
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.ownership import GENERATION
from raysim.tuning.search import SearchCampaign, create_search, spec_text
from raysim.tuning.search_plan import Parameters
from raysim.tuning.study_plan import Cell
from raysim.tuning.work import Assignment, News, Work


class StudyCampaign:
    def __init__(self, directory: StudyDirectory, spec: StudySpec, cells: list[Cell]) -> None:
        by_folder: dict[str | None, CellCampaign] = {}
        for cell in cells:
            folder = directory.cells / cell.folder
            # A cell that has begun a search of its own keeps it.
            leader = None if (folder / "search").exists() else by_folder.get(cell.searched_in)
            by_folder[cell.folder] = CellCampaign(folder, cell, spec, leader)
        self.cells = list(by_folder.values())

    @property
    def has_more(self) -> bool:
        return any(cell.has_more for cell in self.cells)

    def cell_records(self) -> list[dict[str, Any]]:
        """For `study.json`. Other outcomes are in the runs' own records."""
        return [
            {
                "labels": each.cell.labels,
                "folder": each.cell.folder,
                "searched_in": (each.leader or each).cell.folder,
                "errors": {seed: news.error for seed, news in each.outcomes.items() if news.status == "failed"},
            }
            for each in self.cells
        ]

    def next_work(self) -> Work | None:
        """From the least busy cell, since a search learns most when its trials run one after another."""
        for cell in sorted((cell for cell in self.cells if cell.has_more), key=lambda cell: cell.busy):
            if work := cell.next_work():
                return work
        return None


class CellCampaign:
    def __init__(self, folder: Path, cell: Cell, spec: StudySpec, leader: "CellCampaign | None") -> None:
        self.folder, self.cell, self.seeds = folder, cell, spec.seeds
        self.leader = leader
        """The cell whose search this one waits for, in place of its own."""
        self.search_error: str | None = None
        self.search: SearchCampaign | None = None
        self.parameters: Parameters | None = None
        """None until the search has ended."""
        self.outcomes: dict[int, News] = {}
        self.running: dict[int, _FinalRun] = {}
        self._waiting: list[_FinalRun] = []
        self._is_opened = False
        self._concurrency = spec.concurrency

    @property
    def has_more(self) -> bool:
        return self.parameters is None or bool(self._waiting)

    @property
    def busy(self) -> int:
        return len(self.search.live) if self.search else 0

    def next_work(self) -> Work | None:
        if not self._is_opened:
            self._open()
        if self.parameters is None and self.search:
            if (work := self.search.next_work()) or not self.search.is_done:
                return work
            try:
                self._plan_runs(self.search.conclude())
            except RaysimError as error:
                self._give_up(str(error))
        if self.parameters is None and (leader := self.leader) and leader.parameters is not None:
            self._give_up(leader.search_error) if leader.search_error else self._plan_runs(leader.parameters)
        if not self._waiting:
            return None
        run = self._waiting.pop(0)
        self.running[run.seed] = run
        return run

    def _give_up(self, error: str) -> None:
        self.parameters, self.search_error = {}, error
        self.outcomes = dict.fromkeys(self.seeds, News("failed", error=error))

    def _open(self) -> None:
        self._is_opened = True
        if self.leader:
            return
        if not (plan := self.cell.search):
            self._plan_runs({})
            return
        directory = SearchDirectory(self.folder / "search")
        if directory.record_file.exists():
            directory.write_settings(spec_text(plan, self._concurrency))
        else:
            create_search(directory, plan, self._concurrency)
        self.search = SearchCampaign(directory, plan)

    def _plan_runs(self, parameters: Parameters) -> None:
        self.parameters = parameters
        for seed in self.seeds:
            config, directory = self.cell.run_config(seed, parameters), RunDirectory(self.folder / f"seed-{seed}")
            try:
                if directory.record_file.exists() and _has_other_values(directory, config, parameters):
                    _set_aside(directory)
                if directory.record_file.exists():
                    record, stored = directory.record(), yaml_io.read_mapping(directory.config_file)
                    lacks_attack = config.attack and not (directory.path / "attack").exists()
                    if record["status"] == "diverged":
                        self.outcomes[seed] = News("diverged", error=record["error"])
                    elif record["status"] == "finished" and stored["rounds"] == config.rounds and not lacks_attack:
                        self.outcomes[seed] = News("complete", config.rounds)
                    else:
                        changes = {"data.source": config.data.source, "resources.workers": config.resources.workers}
                        changes |= {"rounds": config.rounds, **config.python_objects()}
                        if record["status"] == "failed":  # its code may have been mended
                            changes |= config.code()
                        config = resumed_config(directory, changes)
            except RaysimError as error:
                self.outcomes[seed] = News("failed", error=str(error))
            if seed not in self.outcomes:
                assignment = Assignment([(config, directory.path)], is_tuned=bool(parameters))
                self._waiting.append(_FinalRun(self, seed, assignment))


def _has_other_values(directory: RunDirectory, config: Config, parameters: Parameters) -> bool:
    """Whether more trials have found a better config since the run began."""
    stored = as_layer(yaml_io.read_mapping(directory.config_file), directory.path)
    wanted = as_layer(config.to_dict(), directory.path)
    return any(stored.get(key) != wanted.get(key) for key in parameters)


def _set_aside(directory: RunDirectory) -> None:
    path = directory.path
    names = (path.with_name(f"superseded-{count}-{path.name}") for count in itertools.count(1))
    directory.pull_bulk()
    RunDirectory(path.rename(next(name for name in names if not name.exists()))).push()
    if directory.mirror:
        directory.mirror.clear([directory.record_file.name, *directory.FILES, GENERATION])


class _FinalRun:
    def __init__(self, cell: CellCampaign, seed: int, assignment: Assignment) -> None:
        self.assignment, self.seed = assignment, seed
        self._cell = cell

    def hear(self, news: News) -> bool:
        return False

    def finish(self, news: News) -> None:
        del self._cell.running[self.seed]
        self._cell.outcomes[self.seed] = news
