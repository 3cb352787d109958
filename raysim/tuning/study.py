"""A study in progress: each cell tunes, and then runs its best config on every seed."""

import itertools
from pathlib import Path
from typing import Any

from raysim.config.layers import as_layer
from raysim.config.schema import Config
from raysim.config.study_schema import StudySpec
from raysim.core.errors import RaysimError
from raysim.engine.launch.resuming import resumed_config
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.ownership import GENERATION
from raysim.runs.searches import Search
from raysim.storage.buckets import Remote
from raysim.tuning.ledger import label_of
from raysim.tuning.search import SearchCampaign, open_search
from raysim.tuning.search_plan import Parameters, SearchPlan
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_work import count_trials_left, is_tuned
from raysim.tuning.work import Assignment, News, Work


class StudyCampaign:
    def __init__(self, directory: StudyDirectory, spec: StudySpec, cells: list[Cell]) -> None:
        self.tunings: dict[str, Tuning] = {}
        """By the folder of the search, which several cells may share."""
        self.cells = []
        for cell in cells:
            if cell.search and cell.search_folder not in self.tunings:
                self.tunings[cell.search_folder] = Tuning(directory.cells, cell, cell.search, spec.concurrency)
            tuning = self.tunings[cell.search_folder] if cell.search else None
            self.cells.append(CellCampaign(directory.cells / cell.folder, cell, spec.seeds, tuning))

    @property
    def has_more(self) -> bool:
        return any(cell.has_more for cell in self.cells)

    def next_cell_work(self) -> "tuple[CellCampaign, Work] | None":
        """Take work from the least busy cell, since a search learns most when its trials run one after another."""
        for cell in sorted((cell for cell in self.cells if cell.has_more), key=lambda cell: cell.busy):
            if work := cell.next_work():
                return cell, work
        return None


class Tuning:
    """The search of one or more cells. One that has finished is read, and none of its files is touched."""

    def __init__(self, cells_folder: Path, cell: Cell, plan: SearchPlan, concurrency: Any) -> None:
        self.directory = SearchDirectory(cells_folder / cell.search_folder / "search")
        self.plan = plan
        self.search: SearchCampaign | None = None
        """None until its first trial is asked for."""
        self.parameters: Parameters | None = None
        """None until the search has ended."""
        self.error: str | None = None
        self.best_score: float | None = None
        self._concurrency = concurrency
        self._trials_left = count_trials_left(cell, cells_folder)
        if is_tuned(cell, cells_folder):
            stored = Search(self.directory.path)
            self.parameters = _decode(stored.best_parameters, plan)
            self.best_score = stored.best_score

    @property
    def trials_left(self) -> int:
        """The trials that have not ended, those at work included."""
        if self.parameters is not None:
            return 0
        if not self.search:
            return self._trials_left
        ended = sum(trial.status != "running" for trial in self.search.trials)
        return max(self.plan.trials - ended, 0)

    @property
    def confirmations_left(self) -> int:
        if self.parameters is not None:
            return 0
        ended = len(self.search.confirmations) if self.search else 0
        return max(self.plan.confirmations - ended, 0)

    def next_work(self) -> Work | None:
        search = self.search or self._open()
        if (work := search.next_work()) or not search.is_done:
            return work
        try:
            self.parameters = search.conclude()
            self.best_score = Search(self.directory.path).best_score
        except RaysimError as error:
            self.parameters = {}
            self.error = str(error)
        return None

    def _open(self) -> SearchCampaign:
        if self.directory.record_file.exists():
            self.directory.update_record(status="running")
        self.search = open_search(self.directory, self.plan, self._concurrency)
        return self.search


def _decode(stored: Parameters, plan: SearchPlan) -> Parameters:
    """Return the values themselves for the choices that a search stores in words, such as lists."""
    parameters = {}
    for key, value in stored.items():
        choices = plan.space[key].values if key in plan.space and plan.space[key].kind == "choice" else ()
        parameters[key] = next((choice for choice in choices if label_of(choice) == value), value)
    return parameters


class CellCampaign:
    def __init__(self, folder: Path, cell: Cell, seeds: list[int], tuning: Tuning | None) -> None:
        self.folder = folder
        self.cell = cell
        self.seeds = seeds
        self.tuning = tuning
        self.outcomes: dict[int, News] = {}
        self.running: dict[int, _FinalRun] = {}
        self._waiting: list[_FinalRun] = []
        self._has_planned_runs = False
        self._plan_runs_if_tuned()

    @property
    def has_more(self) -> bool:
        return not self._has_planned_runs or bool(self._waiting)

    @property
    def busy(self) -> int:
        return len(self.tuning.search.live) if self.tuning and self.tuning.search else 0

    @property
    def errors(self) -> dict[int, str | None]:
        """For `study.json`, by seed. Other outcomes are in the runs' own records."""
        return {seed: news.error for seed, news in self.outcomes.items() if news.status == "failed"}

    def next_work(self) -> Work | None:
        if self.tuning and self.tuning.parameters is None and (trial := self.tuning.next_work()):
            return trial
        self._plan_runs_if_tuned()
        if not self._waiting:
            return None
        run = self._waiting.pop(0)
        self.running[run.seed] = run
        return run

    def _plan_runs_if_tuned(self) -> None:
        parameters = self.tuning.parameters if self.tuning else {}
        if self._has_planned_runs or parameters is None:
            return
        self._has_planned_runs = True
        for seed in self.seeds:
            try:
                if self.tuning and self.tuning.error:
                    raise RaysimError(self.tuning.error)
                self._plan_run(seed, parameters)
            except RaysimError as error:
                self.outcomes[seed] = News("failed", error=str(error))

    def _plan_run(self, seed: int, parameters: Parameters) -> None:
        config = self.cell.run_config(seed, parameters)
        directory = RunDirectory(self.folder / f"seed-{seed}")
        if directory.record_file.exists() and _has_other_values(directory, config, parameters):
            _supersede(directory)
        if directory.record_file.exists():
            if outcome := _stored_outcome(directory, config):
                self.outcomes[seed] = outcome
                return
            config = resumed_config(directory, _changes_on_resuming(directory, config))
        assignment = Assignment([(config, directory.path)], is_tuned=bool(parameters))
        self._waiting.append(_FinalRun(self, seed, assignment))


def _stored_outcome(directory: RunDirectory, config: Config) -> News | None:
    """Return how a stored run ended, or None if it has more to do."""
    record = directory.record()
    if record["status"] == "diverged":
        return News("diverged", error=record["error"])
    lacks_attack = config.attack and not (directory.path / "attack").exists()
    if record["status"] == "finished" and directory.settings()["rounds"] == config.rounds and not lacks_attack:
        return News("complete", config.rounds)
    return None


def _changes_on_resuming(directory: RunDirectory, config: Config) -> dict[str, Any]:
    """Files may have moved, and the code of a failed run may have been mended."""
    stored = as_layer(directory.settings(), directory.path)
    has_failed = directory.record()["status"] == "failed"
    code = {key: value for key, value in config.code().items() if has_failed or stored.get(key, value) != value}
    changes = {"data.source": config.data.source, "resources.workers": config.resources.workers}
    return changes | config.inputs() | code | {"rounds": config.rounds}


def _has_other_values(directory: RunDirectory, config: Config, parameters: Parameters) -> bool:
    """Tell whether more trials have found a better config since the run began."""
    stored = directory.settings_as_written()
    wanted = config.to_dict()
    return any(_value_at(key, stored) != _value_at(key, wanted) for key in parameters)


def _value_at(key: str, settings: Any) -> Any:
    """Follow a dotted key, which may lead into a value, as evaluation.finetune.lr does."""
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _supersede(directory: RunDirectory) -> None:
    """Rename a run's folder. In a bucket, all of it is under the new name before any of it leaves the old."""
    path = directory.path
    names = (path.with_name(f"superseded-{count}-{path.name}") for count in itertools.count(1))
    directory.pull_bulk()
    moved = path.rename(next(name for name in names if not name.exists()))
    if directory.mirror and (remote := Remote.of(moved)):
        record = directory.record_file.name
        files = [name for name in directory.mirror.remote.listing() if name not in (record, GENERATION)]
        files = [name for name in files if (moved / name).is_file()]
        remote.upload(files)
        remote.upload([record])
        # The record goes last, so that what a kill leaves behind is superseded again.
        directory.mirror.remote.delete(files)
        directory.mirror.clear([record, GENERATION])


class _FinalRun:
    def __init__(self, cell: CellCampaign, seed: int, assignment: Assignment) -> None:
        self.assignment = assignment
        self.seed = seed
        self._cell = cell

    def hear(self, news: News) -> bool:
        return False

    def finish(self, news: News) -> None:
        del self._cell.running[self.seed]
        self._cell.outcomes[self.seed] = news
