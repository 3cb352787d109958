"""What searches and studies share as they start. All that can be checked is checked before Ray starts."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raysim.config.schema import Config
from raysim.core.errors import ConfigError, TrainingError
from raysim.data.federated import FederatedData
from raysim.engine.experiment import assemble, prepare_data
from raysim.engine.launch.sessions import ray_backend
from raysim.runs.guarantee import UNCOVERED_SEARCH
from raysim.runs.migrations import check_can_go_on, searched_fingerprint
from raysim.runs.recorded import FORMAT_VERSION, RecordedDirectory
from raysim.runs.same_data import check_same_searched_data
from raysim.tuning.search_plan import DEFAULT_VALIDATION, SearchPlan

log = logging.getLogger("raysim")

NEW_RECORD = {"format_version": FORMAT_VERSION}
"""Stands for the record of a search or a study that is yet to be created."""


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


class Inputs:
    """The data and the starting weights of some configs.

    Each data set is decoded once, before trials race to, and the mistakes in data and code are met now.
    """

    def __init__(self, configs: Sequence[Config]) -> None:
        self.data: dict[str, FederatedData] = {}
        self._starts: dict[str, str | None] = {}
        with _each_notice_once():
            for config in configs:
                if _data_key(config) not in self.data:
                    self.data[_data_key(config)] = prepare_data(config)
                if _code_key(config) not in self._starts:
                    self._starts[_code_key(config)] = self._build_model(config)

    def _build_model(self, config: Config) -> str | None:
        """Return the fingerprint of the weights that the model starts from, if it loads any."""
        try:
            transfer = assemble(replace(self.data[_data_key(config)], config=config)).model.transfer
        except TrainingError:  # an exception in one cell's code fails that cell, and not the others
            return None
        return transfer.fingerprint if transfer else None

    def fingerprints(self, config: Config, record: Mapping[str, Any]) -> dict[str, str]:
        """Return the fingerprints of a config's files by key, as the search or study with this record knows them."""
        data = self.data[_data_key(config)]
        fingerprints = {
            "data.source": _fingerprint_as_used(data, record),
            "partition.path": data.assignment,
            "devices.trace": data.trace.fingerprint if data.trace else None,
        }
        if config.inputs().keys() & {"model.init", "model.name"}:
            fingerprints["model.init"] = self._starts[_code_key(config)]
        return {key: fingerprint for key, fingerprint in fingerprints.items() if fingerprint}

    def data_fingerprints(self, record: Mapping[str, Any]) -> list[str]:
        return sorted({searched_fingerprint(data.clients.data, record) for data in self.data.values()})


def _fingerprint_as_used(data: FederatedData, record: Mapping[str, Any]) -> str:
    """Data that the study's first release treated otherwise counts as other data, so that its cells run again."""
    fingerprint = searched_fingerprint(data.clients.data, record)
    try:
        check_can_go_on("study", record, data)
    except ConfigError:
        return f"{fingerprint}, as treated since"
    return fingerprint


def _protection(config: Config) -> tuple[object, ...]:
    return config.privacy.is_on, config.privacy.is_strict, config.privacy.unit


def _data_key(config: Config) -> str:
    reading = (
        config.data,
        config.partition,
        config.server.cohort,
        config.task,
        config.devices.trace,
        config.asynchrony.kind,
    )
    return repr((reading, _protection(config), config.algorithm.name, config.model.name, config.model.init))


def _code_key(config: Config) -> str:
    return repr((config.model, config.code(), config.data, _protection(config)))


@contextlib.contextmanager
def _each_notice_once() -> Iterator[None]:
    said: set[str] = set()

    def is_new_notice(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in said
        said.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new_notice)
    try:
        yield
    finally:
        log.removeFilter(is_new_notice)


def check_data(configs: Sequence[Config], directory: RecordedDirectory, is_new: bool) -> list[str]:
    """Read a search's data, and return its fingerprints. A resumed search must have the data that it began on."""
    if is_new:
        for config in configs:
            directory.check_inputs_stay(config.inputs())
    inputs = Inputs(configs)
    if not is_new:
        check_same_searched_data(directory, inputs.data.values())
    return inputs.data_fingerprints(NEW_RECORD)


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
