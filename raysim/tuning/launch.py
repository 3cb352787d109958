"""What searches and studies share as they start: their notices, the cluster, and the lock on their directory."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from raysim.config.schema import Config
from raysim.core.outages import waiting_out_outages
from raysim.engine.launch.sessions import open_ray_backend
from raysim.runs.guarantee import UNCOVERED_SEARCH
from raysim.runs.recorded_directory import RecordedDirectory
from raysim.tuning.search_plan import DEFAULT_VALIDATION, SearchPlan
from raysim.tuning.work import Campaign

log = logging.getLogger("raysim")

CampaignRunner = Callable[[Campaign, Callable[[], None]], None]
"""Runs all of a campaign's work, and calls its second argument whenever that has made progress."""


@contextlib.contextmanager
def connect_to_cluster(
    address: str | None, configs: Sequence[Config], concurrency: int | str
) -> Iterator[CampaignRunner]:
    """Connect to Ray, refuse a trial that cannot fit, and yield the function that runs a campaign."""
    with open_ray_backend(address) as backend:
        from raysim.tuning.tune_runner import count_fitting_trials, run_campaign  # Tune is slow to import

        backend.release_workers()  # a session's warm workers would hold the cores that trials need
        max_trials = count_fitting_trials(configs)
        if isinstance(concurrency, int):
            max_trials = min(max_trials, concurrency)
        yield lambda campaign, on_change: run_campaign(campaign, max_trials, on_change)


@contextlib.contextmanager
def hold_directory(directory: RecordedDirectory) -> Iterator[None]:
    """Be the only process that writes to the directory, and upload it to its bucket at the end."""
    with directory.holding_as_driver(), waiting_out_outages():
        yield
        directory.push()


def give_notices(plans: Sequence[SearchPlan]) -> None:
    """Tell the user, once for all these searches, what their scores rest on."""
    if any(plan.holds_out_validation for plan in plans):
        log.warning(
            "data.validation is 0, so the search holds out %d%% of the training data to score its trials. "
            "The best config trains on all of it.",
            100 * DEFAULT_VALIDATION,
        )
    if any(plan.build_trial_config({}).privacy.is_on for plan in plans):
        log.warning(UNCOVERED_SEARCH)
    if any(plan.settings.objective.split == "test" for plan in plans):
        log.warning("Trials are scored on the test set, so test results of the best config will be optimistic.")
