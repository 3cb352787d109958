"""Training the runs of an assignment, in the process of a Tune trial."""

import contextlib
import statistics
import time
from collections.abc import Generator
from pathlib import Path

from raysim.config.schema import Config
from raysim.core.errors import ConfigError, DivergedError, RaysimError, error_context, suggest_nearest
from raysim.core.metric_names import get_base_metric, make_metric_key
from raysim.engine.launch.driver import Driver
from raysim.engine.transport.backend import Backend
from raysim.inversion.attack import AttackPlan
from raysim.results.run import Run
from raysim.runs.directory import AttackDirectory, RunDirectory, ScratchRunDirectory
from raysim.runs.metrics_log import Row
from raysim.runs.search_record import SearchRecord
from raysim.tuning.data_cache import DataCache
from raysim.tuning.work import AssignedRun, Scoring, WorkAssignment, WorkReport

REPORT_SECONDS = 2
"""Work without a new score still reports its round this often."""
_METRICS_THAT_MAY_BE_UNDEFINED = ("auc", "average_precision", "r2")


class SteppedRun:
    """One run that trains a round at a time, on demand. A directory that a kill left behind is resumed.

    With a `split`, it is a trial's run, and is evaluated on that split alone.
    """

    def __init__(
        self, config: Config, path: Path, backend: Backend, data_cache: DataCache, split: str | None = None
    ) -> None:
        directory = RunDirectory(path)
        if split:
            directory = ScratchRunDirectory(path)
            directory.delete_unless_resumable()
        is_new = not directory.record_file.exists()
        driver = Driver.prepare(directory, config, is_new=is_new, split=split, read_data=data_cache.read)
        self.is_personal = driver.experiment.is_personal
        self._steps = driver.steps(backend)
        self._last_step = next(self._steps)
        self.rows = directory.metrics.read()
        """The metrics of each round so far."""

    def advance_to(self, round_number: int) -> Row:
        """Train up to a round, and return its metrics. Once `stopping` has ended the run, return its last round's."""
        while self._last_step.round < round_number and not self._last_step.is_last:
            self._last_step = next(self._steps)
            assert self._last_step.row is not None
            self.rows.append(self._last_step.row)
        return self.rows[min(round_number, self._last_step.round)]

    def ends_by(self, round_number: int) -> bool:
        """Tell whether the run has ended, in this round or an earlier one."""
        return self._last_step.is_last and self._last_step.round <= round_number

    def finish(self) -> None:
        """Train any rounds that are left, and write the run's results."""
        for _ in self._steps:
            pass

    def close(self) -> None:
        self._steps.close()


def execute_assignment(
    assignment: WorkAssignment, backend: Backend, data_cache: DataCache
) -> Generator[WorkReport, None, None]:
    """Train an assignment, and yield a report after each scored round and every few seconds.

    The last report has a status other than `running`. An error that raysim knows becomes such a report.
    """
    report = WorkReport("running")
    try:
        with error_context("in a trial"), contextlib.closing(_train_runs(assignment, backend, data_cache)) as reports:
            for report in reports:
                if report.status == "running":
                    yield report
    except RaysimError as error:
        status = "diverged" if isinstance(error, DivergedError) else "failed"
        report = WorkReport(status, report.round, error=str(error))
    if not assignment.scoring and report.status != "failed":
        _write_reports(assignment)
    yield report


def _train_runs(
    assignment: WorkAssignment, backend: Backend, data_cache: DataCache
) -> Generator[WorkReport, None, None]:
    scoring = assignment.scoring
    split = scoring.split if scoring else None
    first = assignment.runs[0]
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(contextlib.closing(SteppedRun(config, path, backend, data_cache, split)))
            for config, path in assignment.runs
        ]
        if assignment.is_tuned:
            RunDirectory(first.path).update_record(tuned=True)
        scorer = _TrialScorer(scoring, runs[0].is_personal) if scoring else None
        last_report_time = time.monotonic()
        for number in range(first.config.rounds + 1):
            rows = [run.advance_to(number) for run in runs]
            is_last = all(run.ends_by(number) for run in runs)
            score = scorer.score_round(number, rows, is_last) if scorer else None
            if is_last:
                break
            if score is not None or time.monotonic() - last_report_time > REPORT_SECONDS:
                yield WorkReport("running", number, score)
                last_report_time = time.monotonic()
        initial_score = None
        if scorer:
            initial_score = scorer.score_untrained([run.rows[0] for run in runs])
        else:
            runs[0].finish()
            _attack_if_asked(first, backend)
    yield WorkReport("complete", number, score, initial_score=initial_score)


class _TrialScorer:
    """Turns the rounds of a trial's runs, one run for each seed, into its score."""

    def __init__(self, scoring: Scoring, is_personal: bool) -> None:
        self._scoring = scoring
        self._is_personal = is_personal
        self._means: list[float] = []

    def score_round(self, number: int, rows: list[Row], is_last: bool) -> float | None:
        """Return the trial's score after a round, given each run's row, or None if the round is not scored."""
        if not all("evaluation_seconds" in row for row in rows):
            return None
        if number == 0 and not is_last:
            self._find_key(rows[0])  # a metric that the task lacks is refused before any training
            return None
        self._means.append(statistics.fmean(self._read_score(row) for row in rows))
        if self._scoring.best_of is None:
            return self._means[-1]
        return max(self._means) if self._scoring.best_of == "max" else min(self._means)

    def score_untrained(self, rows: list[Row]) -> float | None:
        """Return the mean score in these rows of round 0, or None if a run has none."""
        scores = [row[self._find_key(row)] for row in rows]
        return None if None in scores else statistics.fmean(scores)

    def _find_key(self, row: Row) -> str:
        scoring = self._scoring
        key = make_metric_key(scoring.metric, scoring.split, self._is_personal)
        if key not in row:
            prefix = key.removesuffix(scoring.metric)
            measured = [name.removeprefix(prefix) for name in row if name.startswith(prefix)]
            hint = suggest_nearest(scoring.metric, measured)
            raise ConfigError(f"objective.metric: the task has no {scoring.metric}. {hint}")
        return f"own_{key}" if scoring.compares_methods and f"own_{key}" in row else key

    def _read_score(self, row: Row) -> float:
        key = self._find_key(row)
        if row[key] is not None:
            return float(row[key])
        if get_base_metric(self._scoring.metric) in _METRICS_THAT_MAY_BE_UNDEFINED:
            raise ConfigError(
                f"objective.metric: {key} is undefined on this data. See data.validation and data.stratify."
            )
        raise DivergedError(f"The run diverged in round {row['round']}: {key} is not finite.")


def _attack_if_asked(assigned: AssignedRun, backend: Backend) -> None:
    """Run gradient inversion on a finished run whose config has an `attack`."""
    config, path = assigned
    if not config.attack:
        return
    from raysim.reporting.attack_report import write_attack  # trials do without matplotlib

    run = Run(path, config=config)
    plan = AttackPlan.create(run, config, config.attack)
    write_attack(AttackDirectory(path / "attack"), run, plan, plan.run(backend), overwrite=True)


def _write_reports(assignment: WorkAssignment) -> None:
    from raysim.reporting.run_report import write_run_report  # trials do without matplotlib
    from raysim.reporting.search_report import write_search_report

    run = Run(assignment.runs[0].path)
    write_run_report(run)
    run.directory.push()
    if assignment.finished_search:
        write_search_report(SearchRecord(assignment.finished_search))
