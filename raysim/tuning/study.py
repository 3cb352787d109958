"""A study in progress: each cell tunes, and then runs its best config on every seed."""

import itertools
from pathlib import Path
from typing import Any

from raysim.config.layers import make_layer
from raysim.config.schema import TOPOLOGY_KEY, Config
from raysim.config.space import Parameters
from raysim.config.study_schema import StudySpec
from raysim.core.errors import RaysimError
from raysim.engine.launch.resuming import load_config_to_resume
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.ownership import GENERATION
from raysim.runs.search_record import SearchRecord
from raysim.storage.buckets import Remote
from raysim.tuning.search import SearchCampaign, open_search
from raysim.tuning.search_plan import SearchPlan
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_work import count_trials_left, has_finished_tuning
from raysim.tuning.trial_store import decode_parameters
from raysim.tuning.work import AssignedRun, Work, WorkAssignment, WorkReport


class StudyCampaign:
    """The cells of a study, and their searches."""

    def __init__(self, directory: StudyDirectory, spec: StudySpec, cells: list[Cell]) -> None:
        self.searches: dict[str, CellSearch] = {}
        """Each search by its folder. Several cells may share one."""
        self.cells = []
        for cell in cells:
            if cell.search and cell.search_folder not in self.searches:
                self.searches[cell.search_folder] = CellSearch(directory.cells, cell, cell.search, spec.concurrency)
            search = self.searches[cell.search_folder] if cell.search else None
            self.cells.append(CellCampaign(directory.cells / cell.folder, cell, spec.seeds, search))

    @property
    def has_more(self) -> bool:
        return any(cell.has_more for cell in self.cells)

    def next_cell_work(self) -> "tuple[CellCampaign, Work] | None":
        """Take work from the least busy cell, since a search learns most when its trials run one after another."""
        unfinished = [cell for cell in self.cells if cell.has_more]
        for cell in sorted(unfinished, key=lambda cell: cell.running_trial_count):
            if work := cell.next_work():
                return cell, work
        return None


class CellSearch:
    """The search of one or more cells. One that has finished is read, and none of its files is touched."""

    def __init__(self, cells_folder: Path, cell: Cell, plan: SearchPlan, concurrency: Any) -> None:
        self.directory = SearchDirectory(cells_folder / cell.search_folder / "search")
        self.plan = plan
        self.campaign: SearchCampaign | None = None
        """The search in progress. It is None until its first trial is asked for."""
        self.parameters: Parameters | None = None
        """The winner's values. They are None until the search has ended."""
        self.error: str | None = None
        self.best_score: float | None = None
        self._concurrency = concurrency
        self._is_report_assigned = False
        self._trials_left_at_start = count_trials_left(cell, cells_folder)
        if has_finished_tuning(cell, cells_folder):
            stored = SearchRecord(self.directory.path)
            self.parameters = decode_parameters(stored.best_parameters, plan.space)
            self.best_score = stored.best_score

    @property
    def has_ended(self) -> bool:
        return self.parameters is not None

    @property
    def trials_left(self) -> int:
        """The number of trials that have not ended, the running ones included."""
        if self.has_ended:
            return 0
        if not self.campaign:
            return self._trials_left_at_start
        ended = sum(trial.status != "running" for trial in self.campaign.trials)
        return max(self.plan.trials - ended, 0)

    @property
    def confirmations_left(self) -> int:
        if self.has_ended:
            return 0
        ended = len(self.campaign.confirmations) if self.campaign else 0
        return max(self.plan.confirmations - ended, 0)

    def next_work(self) -> Work | None:
        """Return the search's next work, if any is ready. Once all of it has ended, conclude the search."""
        if self.has_ended:
            return None
        campaign = self.campaign or self._open_campaign()
        work = campaign.next_work()
        if work is None and campaign.is_done:
            self._conclude(campaign)
        return work

    def assign_report(self) -> Path | None:
        """Return the search's directory to the first final run that asks, if the search has just been carried out."""
        if self._is_report_assigned or not self.campaign:
            return None
        self._is_report_assigned = True
        return self.directory.path

    def _open_campaign(self) -> SearchCampaign:
        if self.directory.record_file.exists():
            self.directory.update_record(status="running")
            self.directory.report.unlink(missing_ok=True)
        self.campaign = open_search(self.directory, self.plan, self._concurrency)
        return self.campaign

    def _conclude(self, campaign: SearchCampaign) -> None:
        try:
            self.parameters = campaign.conclude()
            self.best_score = SearchRecord(self.directory.path).best_score
        except RaysimError as error:
            self.parameters = {}
            self.error = str(error)


class CellCampaign:
    """Hands out one cell's work: the trials of its search, and then a final run for each seed."""

    def __init__(self, folder: Path, cell: Cell, seeds: list[int], search: CellSearch | None) -> None:
        self.folder = folder
        self.cell = cell
        self.seeds = seeds
        self.search = search
        self.outcomes: dict[int, WorkReport] = {}
        """By seed, how each final run ended."""
        self.running: dict[int, _FinalRun] = {}
        """By seed, the final runs that are under way."""
        self._waiting: list[_FinalRun] = []
        self._has_planned_runs = False
        self._plan_runs_if_tuned()

    @property
    def has_more(self) -> bool:
        return not self._has_planned_runs or bool(self._waiting)

    @property
    def running_trial_count(self) -> int:
        return len(self.search.campaign.running) if self.search and self.search.campaign else 0

    @property
    def errors(self) -> dict[int, str | None]:
        """The errors of the failed runs by seed, for `study.json`. Other outcomes are in the runs' own records."""
        return {seed: outcome.error for seed, outcome in self.outcomes.items() if outcome.status == "failed"}

    def next_work(self) -> Work | None:
        trial = self.search.next_work() if self.search else None
        if trial:
            return trial
        self._plan_runs_if_tuned()
        if not self._waiting:
            return None
        run = self._waiting.pop(0)
        self.running[run.seed] = run
        return run

    def _plan_runs_if_tuned(self) -> None:
        parameters = self.search.parameters if self.search else {}
        if self._has_planned_runs or parameters is None:
            return
        self._has_planned_runs = True
        if self.search and self.search.error:
            self.outcomes = dict.fromkeys(self.seeds, WorkReport("failed", error=self.search.error))
            return
        for seed in self.seeds:
            try:
                self._plan_run(seed, parameters)
            except RaysimError as error:
                self.outcomes[seed] = WorkReport("failed", error=str(error))

    def _plan_run(self, seed: int, parameters: Parameters) -> None:
        """Queue a seed's run, to start or to resume. If a stored run has already ended, take its outcome."""
        config = self.cell.build_run_config(seed, parameters)
        directory = RunDirectory(self.folder / f"seed-{seed}")
        if directory.record_file.exists() and _has_other_values(directory, config, parameters):
            _supersede_run(directory)
        if directory.record_file.exists():
            if outcome := _read_outcome(directory, config):
                self.outcomes[seed] = outcome
                return
            config = load_config_to_resume(directory, _list_changes_on_resuming(directory, config))
        assignment = WorkAssignment(
            [AssignedRun(config, directory.path)],
            is_tuned=bool(parameters),
            finished_search=self.search.assign_report() if self.search else None,
        )
        self._waiting.append(_FinalRun(self, seed, assignment))


class _FinalRun:
    """The `Work` of one seed of a cell. It is never stopped early."""

    def __init__(self, cell: CellCampaign, seed: int, assignment: WorkAssignment) -> None:
        self.assignment = assignment
        self.seed = seed
        self._cell = cell

    def receive_report(self, report: WorkReport) -> bool:
        return False

    def finish(self, report: WorkReport) -> None:
        del self._cell.running[self.seed]
        self._cell.outcomes[self.seed] = report


def _read_outcome(directory: RunDirectory, config: Config) -> WorkReport | None:
    """Return how a stored run ended, or None if it has more to do."""
    record = directory.record()
    if record["status"] == "diverged":
        return WorkReport("diverged", error=record["error"])
    lacks_attack = config.attack and not (directory.path / "attack").exists()
    if record["status"] == "finished" and directory.settings()["rounds"] == config.rounds and not lacks_attack:
        return WorkReport("complete", config.rounds)
    return None


def _list_changes_on_resuming(directory: RunDirectory, config: Config) -> dict[str, Any]:
    """Return a stored run's overrides. Files may have moved, and the code of a failed run may have been mended."""
    stored = make_layer(directory.settings(), directory.path)
    has_failed = directory.record()["status"] == "failed"
    code = {key: value for key, value in config.code().items() if has_failed or stored.get(key, value) != value}
    changes = {"data.source": config.data.source, "resources.workers": config.resources.workers}
    inputs = {key: place for key, place in config.inputs().items() if key != TOPOLOGY_KEY}  # a run stores its graph
    return changes | inputs | code | {"rounds": config.rounds}


def _has_other_values(directory: RunDirectory, config: Config, parameters: Parameters) -> bool:
    """Tell whether more trials have found a better config since the run began."""
    stored = directory.read_settings_as_written()
    wanted = config.to_dict()
    return any(_follow_key(key, stored) != _follow_key(key, wanted) for key in parameters)


def _follow_key(key: str, settings: Any) -> Any:
    """Return the value of a dotted key, such as evaluation.finetune.lr or stages.0.share, or None if it has none."""
    value = settings
    for name in key.split("."):
        if isinstance(value, list):
            value = {str(index): entry for index, entry in enumerate(value)}
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _supersede_run(directory: RunDirectory) -> None:
    """Rename a run's folder. In a bucket, all of it is under the new name before any of it leaves the old."""
    path = directory.path
    candidates = (path.with_name(f"superseded-{count}-{path.name}") for count in itertools.count(1))
    directory.pull_tensors()
    new_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    new_remote = Remote.of(new_path)
    if not (directory.mirror and new_remote):
        return
    record = directory.record_file.name
    listed = [name for name in directory.mirror.remote.listing() if name not in (record, GENERATION)]
    files = [name for name in listed if (new_path / name).is_file()]
    new_remote.upload(files)
    new_remote.upload([record])
    # The record goes last, so that what a kill leaves behind is superseded again.
    directory.mirror.remote.delete(files)
    directory.mirror.clear([record, GENERATION])
