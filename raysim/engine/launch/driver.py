"""The driver: it plans a run, claims its directory, and leads the coordinator round by round."""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from raysim.config.schema import Config
from raysim.core.environment import release_freed_memory
from raysim.core.errors import OutOfMemoryError, RaysimError, shorten_message
from raysim.data.federated import FederatedData
from raysim.data.redrawing import check_datasets_are_at_hand
from raysim.data.replay import Replay
from raysim.engine.coupling import check_batches_may_be_split
from raysim.engine.faults import ActorLostError
from raysim.engine.launch import results, resuming
from raysim.engine.launch.calibration import keep_stored_noise
from raysim.engine.launch.client_results import write_client_results
from raysim.engine.launch.disk import check_disk
from raysim.engine.launch.planning import DraftPlan, RunPlan, calibrate_noise, complete_plan, draft_plan
from raysim.engine.preparation import prepare_data
from raysim.engine.server.coordinator import RoundReport
from raysim.engine.transport.backend import Backend
from raysim.runs.directory import RunDirectory
from raysim.runs.metrics_log import Row
from raysim.runs.migrations.data_checks import check_data_can_resume
from raysim.runs.ownership import Generation
from raysim.runs.secret_file import keep_secret, read_secret
from raysim.runs.tensorboard import writing_tensorboard
from raysim.runs.tracking.relay import check_installed, check_secrets_given, tracking

log = logging.getLogger("raysim")

MAX_RESTARTS = 8
"""How often in a row the coordinator is replaced without a new round in between."""

RowListener = Callable[[Row | None], None]


class Driver:
    """One run, new or resumed. `Driver.prepare` checks it, and iterating over `steps` trains it."""

    def __init__(self, directory: RunDirectory, draft: DraftPlan, is_new: bool, overwrite: bool) -> None:
        self.directory = directory
        self.experiment = draft.experiment
        """The draft's experiment, and the final one once `steps` has begun."""
        self.notices: list[str] = []
        """What the driver has told the user."""
        self._draft: DraftPlan | None = draft
        self._is_new = is_new
        self._overwrite = overwrite

    @classmethod
    def prepare(
        cls,
        directory: RunDirectory,
        config: Config,
        *,
        is_new: bool,
        overwrite: bool = False,
        split: str | None = None,
        read_data: Callable[[Config], FederatedData] = prepare_data,
    ) -> "Driver":
        """Read the data, and check all that needs no cluster.

        With a `split`, the run is a search's trial, and is evaluated on that held-out split alone. `read_data` gives
        a new run's data.
        """
        check_installed(config)
        check_secrets_given(config)
        check_datasets_are_at_hand(config.data.source)
        data = read_data(config) if is_new else prepare_data(config, Replay.of(directory.record()))
        if split is not None:
            data = data.with_only_splits({split, "validation"} if config.stopping.watches else {split})
        draft = _draft_new_run(directory, config, data) if is_new else _draft_resumed_run(directory, config, data)
        draft = replace(draft, experiment=replace(draft.experiment, is_trial=split is not None))
        check_disk(draft.experiment, directory)
        return cls(directory, draft, is_new, overwrite)

    @property
    def config(self) -> Config:
        return self.experiment.config

    def steps(self, backend: Backend) -> Generator[RoundReport, None, None]:
        """Run to the end, yielding each round once. Closing this early leaves a run that can be resumed."""
        directory = self.directory
        plan = self._complete_plan(backend)
        if self._is_new:
            results.create_run(directory, plan, self._overwrite)
        with directory.holding_as_driver():
            self._record_start(plan)
            with (
                writing_tensorboard(directory, self.config.logging.tensorboard) as copy_to_tensorboard,
                tracking(directory, self.config) as send_to_trackers,
            ):
                try:
                    last_report = yield from self._supervise(plan, backend, [copy_to_tensorboard, send_to_trackers])
                except OutOfMemoryError:
                    directory.count_event("out_of_memory")
                    raise
                write_client_results(directory, plan.data.in_round(last_report.round), last_report.results)
                results.write_final_model(directory, plan.experiment, last_report.round)
            self._record_end(last_report)

    def _complete_plan(self, backend: Backend) -> RunPlan:
        assert self._draft is not None, "a driver runs only once"
        plan = complete_plan(self._draft, backend)
        self.experiment = plan.experiment
        self._draft = None  # it holds a copy of the model, which may be large
        return plan

    def _record_start(self, plan: RunPlan) -> None:
        keep_secret(self.directory, self.config.privacy, plan.experiment.parts.secret)
        if not self._is_new:
            self.directory.write_config(self.config)
            results.record_code(self.directory, plan.experiment)
        self._give_notices(plan.notices)
        results.write_frozen(self.directory, plan.experiment)
        results.write_given_module(self.directory, self.config)

    def _record_end(self, last_report: RoundReport) -> None:
        directory = self.directory
        directory.report.unlink(missing_ok=True)
        directory.update_record(status="finished", stopped=last_report.stopped)
        if last_report.stopped:
            log.info("Stopped after round %d: %s.", last_report.round, last_report.stopped)
        directory.push(prune=True)
        if directory.mirror:
            directory.mirror.drop_tensors()

    def _supervise(
        self, plan: RunPlan, backend: Backend, listeners: Sequence[RowListener]
    ) -> Generator[RoundReport, None, RoundReport]:
        """Yield each round once, and return the last. A dead coordinator is replaced, and may repeat some rounds."""
        last_yielded = -1
        restarts = 0
        while True:
            try:
                with closing(self._run_coordinator(plan, backend)) as reports:
                    for report in reports:
                        if report.round <= last_yielded:
                            continue
                        # A coordinator begins at a checkpoint, without a row. If the one before it died just after
                        # writing that checkpoint, nobody has seen the row yet.
                        if report.row is None and (self._is_new or last_yielded >= 0):
                            report = replace(report, row=self.directory.metrics.read()[report.round])
                        last_yielded = report.round
                        restarts = 0
                        for listener in listeners:
                            listener(report.row)
                        yield report
                return report
            except ActorLostError as error:
                restarts += 1
                if restarts > MAX_RESTARTS:
                    raise RaysimError(
                        f"The run was restarted {MAX_RESTARTS} times without getting past round {last_yielded}. "
                        f"The head may be short of memory. {error}"
                    ) from None
                log.warning("Going back to the last checkpoint. %s", shorten_message(str(error)))

    def _run_coordinator(self, plan: RunPlan, backend: Backend) -> Generator[RoundReport, None, None]:
        """Start a coordinator from the last checkpoint, and yield its rounds until it ends or dies."""
        generation = Generation.begin(self.directory.path)
        try:
            with backend.host(plan.executed_experiment, plan.executed_data) as coordinator:
                release_freed_memory()
                report = coordinator.start(generation)
                while True:
                    self._give_notices(report.notices)
                    if report.is_checkpoint:
                        self.directory.push_in_background(prune=True)
                    yield report
                    if report.is_last:
                        return
                    report = coordinator.advance()
        except ActorLostError:
            self.directory.count_event("coordinator_restarts")
            raise

    def _give_notices(self, notices: Iterable[str]) -> None:
        """Log the notices that are new, and keep them in the run's record."""
        for notice in notices:
            if notice not in self.notices:
                self.notices.append(notice)
                self.directory.keep_notice(notice)
                log.warning(notice)


def _draft_new_run(directory: RunDirectory, config: Config, data: FederatedData) -> DraftPlan:
    draft = calibrate_noise(draft_plan(config, data))
    directory.check_inputs_stay(draft.config.inputs())
    experiment = draft.experiment
    check_batches_may_be_split(experiment, data)
    return draft


def _draft_resumed_run(directory: RunDirectory, config: Config, data: FederatedData) -> DraftPlan:
    config = keep_stored_noise(config, directory)
    draft = calibrate_noise(draft_plan(config, data, read_secret(directory, config.privacy)))
    resuming.check_same_inputs(directory, draft.experiment, data)
    resuming.warn_of_changed_code(directory, draft.experiment)
    check_data_can_resume(directory.KIND, directory.record(), config, data)
    directory.pull_tensors()
    return draft
