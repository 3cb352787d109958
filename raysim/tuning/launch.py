"""What searches and studies share as they start. All that can be checked is checked before Ray starts."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raysim.config.schema import Config
from raysim.core.errors import TrainingError
from raysim.data.federated import FederatedData
from raysim.engine.experiment import assemble, prepare_data
from raysim.engine.launch.sessions import ray_backend
from raysim.runs.guarantee import UNCOVERED_SEARCH
from raysim.runs.recorded import RecordedDirectory
from raysim.runs.same_data import check_same_searched_data
from raysim.tuning.search_plan import DEFAULT_VALIDATION, SearchPlan

log = logging.getLogger("raysim")


@contextlib.contextmanager
def on_cluster(address: str | None, configs: Sequence[Config], concurrency: int | str) -> Iterator[Any]:
    """Connect, and refuse a trial that cannot fit. Yields the function that runs a campaign."""
    with ray_backend(address) as backend:
        from raysim.tuning.runner import room_for, run_campaign  # Tune is slow to import

        backend.dismiss_workers()  # a session's warm workers would hold the cores that trials need
        room = room_for(configs)
        at_once = min(room, concurrency) if isinstance(concurrency, int) else room
        yield lambda campaign, on_change: run_campaign(campaign, at_once, on_change)


@contextlib.contextmanager
def conducting(directory: RecordedDirectory) -> Iterator[None]:
    with directory.driven():
        yield
        directory.push()


def check_data(configs: Sequence[Config], directory: RecordedDirectory, is_new: bool) -> list[str]:
    """Decode each data set once, before trials race to, and meet the mistakes in data and code now.

    Returns the data's fingerprints.
    """
    prepared: dict[str, FederatedData] = {}
    built: set[str] = set()
    said: set[str] = set()

    def is_new_notice(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in said
        said.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new_notice)
    try:
        for config in configs:
            if is_new:
                directory.check_inputs_stay(config.inputs())
            protection = (config.privacy.is_on, config.privacy.is_strict, config.privacy.unit)
            reading = (config.data, config.partition, config.server.cohort, config.task, protection)
            key = repr((reading, config.algorithm.name, config.model.name, config.model.init))
            if key not in prepared:
                prepared[key] = prepare_data(config)
            if (code := repr((config.model, config.code(), config.data, protection))) not in built:
                built.add(code)
                # An exception in one cell's code fails that cell, and not the others.
                with contextlib.suppress(TrainingError):
                    assemble(replace(prepared[key], config=config))
    finally:
        log.removeFilter(is_new_notice)
    if not is_new:
        check_same_searched_data(directory, prepared.values())
    return sorted({data.clients.data.fingerprint for data in prepared.values()})


def give_notices(plans: Sequence[SearchPlan]) -> None:
    if any(plan.holds_out_validation for plan in plans):
        log.warning(
            "data.validation is 0, so the search holds out %d%% of the training data to score its trials. "
            "The best config trains on all of it.",
            100 * DEFAULT_VALIDATION,
        )
    if any(plan.trial_config({})[0].privacy.is_on for plan in plans):
        log.warning(UNCOVERED_SEARCH)
    if any(plan.settings.objective.split == "test" for plan in plans):
        log.warning("Trials are scored on the test set, so test results of the best config will be optimistic.")
