"""Reading the data and building the models of a search or a study, so that mistakes in them show before Ray starts."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raysim.config.schema import TOPOLOGY_KEY, Config
from raysim.core.errors import ConfigError, TrainingError
from raysim.data.federated import FederatedData
from raysim.data.redrawing import check_datasets_are_at_hand
from raysim.engine.launch.planning import draft_plan
from raysim.engine.preparation import prepare_data
from raysim.runs.migrations.data_checks import check_data_can_resume, fingerprint_searched_data
from raysim.runs.recorded_directory import FORMAT_VERSION, RecordedDirectory
from raysim.runs.same_data import check_same_data_sets

log = logging.getLogger("raysim")

NEW_RECORD = {"format_version": FORMAT_VERSION}
"""Stands for the record of a search or a study that is yet to be created."""


class LoadedInputs:
    """The data and the starting weights of some configs.

    Each data set is decoded once, here, so that the trials do not race to do it.
    """

    def __init__(self, configs: Sequence[Config]) -> None:
        # Each data set comes with the first config that reads it.
        self._data_sets: dict[str, tuple[Config, FederatedData]] = {}
        self._weights_fingerprints: dict[str, str | None] = {}
        with _drop_repeated_notices():
            for config in configs:
                check_datasets_are_at_hand(config.data.source)
                data_key = _make_data_key(config)
                if data_key not in self._data_sets:
                    self._data_sets[data_key] = (config, prepare_data(config))
                model_key = _make_model_key(config)
                if model_key not in self._weights_fingerprints:
                    _, data = self._data_sets[data_key]
                    self._weights_fingerprints[model_key] = _fingerprint_starting_weights(config, data)

    def list_fingerprints(self, config: Config, record: Mapping[str, Any]) -> dict[str, str]:
        """Return the fingerprints of a config's files by key, as the search or study with this record knows them."""
        reading_config, data = self._data_sets[_make_data_key(config)]
        fingerprints = {
            "data.source": _fingerprint_as_used(reading_config, data, record),
            "partition.path": data.assignment,
            "devices.trace": data.trace.fingerprint if data.trace else None,
            TOPOLOGY_KEY: repr(data.inferred_settings[TOPOLOGY_KEY]) if config.topology_file else None,
        }
        if config.inputs().keys() & {"model.init", "model.name"}:
            fingerprints["model.init"] = self._weights_fingerprints[_make_model_key(config)]
        return {key: fingerprint for key, fingerprint in fingerprints.items() if fingerprint}

    def list_data_fingerprints(self, record: Mapping[str, Any]) -> list[str]:
        """Return the fingerprints of all the data sets, as the search or study with this record knows them."""
        return sorted({fingerprint_searched_data(data.clients.data, record) for _, data in self._data_sets.values()})

    def check_same_data(self, directory: RecordedDirectory) -> None:
        """Refuse data other than what the stored search or study began on."""
        check_same_data_sets(directory, self._data_sets.values())


def _fingerprint_starting_weights(config: Config, data: FederatedData) -> str | None:
    """Build a config's model, and return the fingerprint of the weights that it loads, if it loads any."""
    try:
        transfer = draft_plan(config, data).experiment.model.transfer
    except TrainingError:  # an exception in one cell's code fails that cell, and not the others
        return None
    return transfer.fingerprint if transfer else None


def _fingerprint_as_used(config: Config, data: FederatedData, record: Mapping[str, Any]) -> str:
    """Return the data's fingerprint.

    Data that the study's first release treated otherwise counts as other data, so that its cells run again.
    """
    fingerprint = fingerprint_searched_data(data.clients.data, record)
    try:
        check_data_can_resume("study", record, config, data)
    except ConfigError:
        return f"{fingerprint}, as treated since"
    return fingerprint


def _make_data_key(config: Config) -> str:
    """Return a text that is equal for the configs that prepare the same data."""
    settings = [
        config.data,
        config.partition,
        config.server.cohort,
        config.task,
        config.devices.trace,
        config.asynchrony.kind,
        config.algorithm.name,
        config.model.name,
        config.model.init,
        config.client.loss is None,
        config.hierarchy.column,
        config.topology_file,
        config.stream,
        config.rounds if config.stream.kind else None,
        config.algorithm if config.partition.kind == "vertical" else None,
    ]
    return repr([*settings, *_list_privacy_settings(config)])


def _make_model_key(config: Config) -> str:
    """Return a text that is equal for the configs that build the same model and run the same code."""
    return repr([config.model, config.code(), config.data, *_list_privacy_settings(config)])


def _list_privacy_settings(config: Config) -> list[object]:
    return [config.privacy.is_on, config.privacy.is_strict, config.privacy.unit]


@contextlib.contextmanager
def _drop_repeated_notices() -> Iterator[None]:
    seen: set[str] = set()

    def is_new_notice(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in seen
        seen.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new_notice)
    try:
        yield
    finally:
        log.removeFilter(is_new_notice)
