"""Running a campaign as one Ray Tune experiment, so that all its trials and runs share warm processes."""

import gc
import logging
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raysim.cluster import worker_sizing
from raysim.cluster.connection import set_environment
from raysim.cluster.nodes import count_live_worker_slots, get_capacity, get_own_node
from raysim.config.schema import Config
from raysim.core.errors import RaysimError
from raysim.core.notices import collect_notices
from raysim.engine.transport.actors import start_block_store
from raysim.engine.transport.serialization import StoredDatasets
from raysim.storage import buckets
from raysim.tuning.trainables import PackedAssignment, TrialCoordinator, TrialResources
from raysim.tuning.work import Campaign, Work, WorkReport

log = logging.getLogger("raysim")

# On a cluster, each trial's driver and coordinator are two PyTorch processes on the head.
TRIAL_BYTES_ON_HEAD = 1.2e9
# A trial whose process died goes on from its runs' checkpoints.
TRIAL_RESTARTS = 2

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "10",
    # The campaign's own files are the record; Tune's copy is thrown away.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def count_fitting_trials(configs: Sequence[Config]) -> int:
    """Return how many of the smallest of these trials fit on the cluster at once. One that never can is refused."""
    cluster = get_capacity()
    with collect_notices():  # which gives each notice once
        needs = dict.fromkeys(
            TrialResources.for_config(worker_sizing.fit_to_cluster(config, cluster)) for config in configs
        )
    max_trials = 1
    for resources in needs:
        if count_live_worker_slots(resources.shape) < resources.workers:
            log.warning("Trials will wait for the autoscaler to add nodes, for workers of %s.", resources.shape)
        fitting = cluster.count_room(resources.shape) // max(resources.workers, 1)
        if resources.driver_node:
            fitting = min(fitting, int(get_own_node()["memory"] // TRIAL_BYTES_ON_HEAD))
        max_trials = max(max_trials, fitting)
    return max_trials


def run_campaign(campaign: Campaign, concurrency: int, on_change: Callable[[], None]) -> None:
    """Run all of a campaign's work. `on_change` is called whenever some of it starts, reports or ends."""
    if not campaign.has_more:
        return
    store_name = f"raysim-data-{uuid.uuid4().hex}"
    store = start_block_store(store_name)
    searcher = _CampaignSearcher(campaign, store_name, on_change)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="raysim-tune-", ignore_cleanup_errors=True) as scratch,
            # Only pending trials ask the autoscaler for nodes, and Tune would keep just one pending.
            set_environment({"TUNE_MAX_PENDING_TRIALS_PG": str(concurrency)} if get_capacity().can_grow else {}),
            _silence_tune(),
            _spare_existing_objects(),
        ):
            _build_tuner(searcher, concurrency, scratch).fit()
    except Exception as error:
        raise _unwrap_error(error) from None
    finally:
        ray.kill(store)
    if campaign.has_more or searcher.running:
        raise KeyboardInterrupt  # Tune took the Ctrl-C, and has stopped its actors


def _build_tuner(searcher: "_CampaignSearcher", concurrency: int, scratch_folder: str) -> tune.Tuner:
    return tune.Tuner(
        TrialCoordinator,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_CampaignScheduler(searcher),
            num_samples=-1,  # the searcher says when there is no more
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            storage_path=scratch_folder,
            verbose=0,
            callbacks=[_CrashCallback(searcher)],
            failure_config=tune.FailureConfig(max_failures=TRIAL_RESTARTS),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )


class _NeverSaved:
    """Keeps Tune from pickling a helper. Its state is in the campaign's files."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError


class _CampaignSearcher(_NeverSaved, Searcher):
    """Gives Tune each piece of a campaign's work as a trial, and tells the campaign how it ended."""

    def __init__(self, campaign: Campaign, store_name: str, on_change: Callable[[], None]) -> None:
        Searcher.__init__(self)
        self.running: dict[str, Work] = {}
        """The work that is under way, by the id of its Tune trial."""
        self._on_change = on_change
        self._campaign = campaign
        self._store_name = store_name
        self._credentials = ray.put(buckets.collect_credentials())
        self._stored_datasets: StoredDatasets = {}

    def suggest(self, trial_id: str) -> Any:
        if not self._campaign.has_more:
            return Searcher.FINISHED
        work = self._campaign.next_work()
        if work is None:  # Tune asks again later
            return None
        self.running[trial_id] = work
        self._on_change()
        packed = PackedAssignment.pack(work.assignment, self._store_name, self._credentials, self._stored_datasets)
        return {"assignment": packed}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error or not result:
            return
        report: WorkReport = result["report"]
        if report.status == "running":  # the scheduler has stopped it
            report = WorkReport("pruned", report.round, report.score)
        self.finish_work(trial_id, report)

    def forward_report(self, trial_id: str, report: WorkReport) -> bool:
        """Pass a report to the trial's work, and return whether to stop it."""
        should_stop = self.running[trial_id].receive_report(report)
        self._on_change()
        return should_stop

    def finish_work(self, trial_id: str, report: WorkReport) -> None:
        if work := self.running.pop(trial_id, None):
            work.finish(report)
            self._on_change()


class _CampaignScheduler(_NeverSaved, FIFOScheduler):
    """Stops a trial when its search prunes it."""

    def __init__(self, searcher: _CampaignSearcher) -> None:
        FIFOScheduler.__init__(self)
        self._searcher = searcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        should_stop = self._searcher.forward_report(trial.trial_id, result["report"])
        return self.STOP if should_stop else self.CONTINUE


class _CrashCallback(_NeverSaved, tune.Callback):
    """Fails the work of a trial whose process died. Any other trial reports its own errors."""

    def __init__(self, searcher: _CampaignSearcher) -> None:
        self._searcher = searcher

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        report = WorkReport("failed", error=f"The trial's process failed: {trial.get_error()}")
        self._searcher.finish_work(trial.trial_id, report)


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the error of raysim or of the disk behind one of Tune's, which wraps what its helpers raise."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, RaysimError | OSError):
        cause = cause.__cause__ or cause.__context__
    return cause or error


@contextmanager
def _spare_existing_objects() -> Iterator[None]:
    """Keep the garbage collector from going through all that the imports have made, while the trials wait."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _silence_tune() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with set_environment(_TUNE_SETTINGS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            yield
    finally:
        logger.setLevel(previous_level)
