"""What may differ between a stored run and its continuation."""

import logging

from raysim.config import yaml_io
from raysim.config.layers import Layer, Overrides, make_layer
from raysim.config.loading import load_settled_config
from raysim.config.resumable import (
    add_stored_noise,
    fix_schedule_lengths,
    may_change,
    refuse_changed_keys,
)
from raysim.config.schema import Config
from raysim.core.errors import ConfigError, DataError
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.launch.results import list_library_versions
from raysim.runs.code_checks import check_code_unchanged, check_same_loss, check_same_module, list_overridden_keys
from raysim.runs.directory import RunDirectory
from raysim.runs.migrations.corrected_methods import check_method_can_resume
from raysim.runs.same_data import check_same_data
from raysim.storage import usercode

log = logging.getLogger("raysim")


def load_config_to_resume(directory: RunDirectory, overrides: Overrides) -> Config:
    """Return a stored run's config with the overrides, and refuse any change that would make it another run."""
    stored = fix_schedule_lengths(make_layer(directory.settings(), directory.path), overrides)
    check_method_can_resume(stored, directory.record())
    _refuse_edits(directory)
    config = load_settled_config(stored, add_stored_noise(stored, overrides))
    # First, since a task that is missing would show as a change to the keys that follow from it.
    _refuse_missing_objects(config)
    refuse_changed_keys(stored, make_layer(config.to_dict(), directory.path))
    _refuse_other_best_rounds(directory, stored, config)
    reached = directory.find_newest_checkpoint()
    if config.rounds < reached:
        raise ConfigError(f"rounds: {config.rounds} is below round {reached}, which this run has reached.")
    check_code_unchanged(directory.record(), config.code(), list_overridden_keys(overrides))
    check_same_module(directory, config.model)
    check_same_loss(directory, stored.get("client.loss"), config.client.loss)
    return config


def _refuse_missing_objects(config: Config) -> None:
    for key, value in config.code().items():
        if isinstance(value, str) and value.startswith(usercode.OBJECT_PREFIX):
            usercode.load_object(value, key)  # which says how to give it again


def _refuse_edits(directory: RunDirectory) -> None:
    """Refuse an edit of the run's config.yaml, unless a resume may change that key."""
    edited = make_layer(yaml_io.read_mapping(directory.config_file), directory.path)
    written = make_layer(directory.read_settings_as_written(), directory.path)
    for key in written | edited:
        if edited.get(key) != written.get(key) and not may_change(key, written.get(key), edited.get(key)):
            raise ConfigError(
                f"{key}: {directory.config_file} has been edited, from {written.get(key)!r} to {edited.get(key)!r}. "
                "Put the value back to resume, or start a new run from the edited file."
            )


def _refuse_other_best_rounds(directory: RunDirectory, stored: Layer, config: Config) -> None:
    """Refuse to keep a best round, unless the run has watched its metric from the start, and at the same interval."""
    if not config.stopping.watches:
        return
    if not stored.get("stopping.metric"):
        key = "stopping"
    elif (
        config.evaluation.every != make_layer(directory.read_settings_as_written(), directory.path)["evaluation.every"]
    ):
        key = "evaluation.every"
    else:
        return
    raise ConfigError(f"{key}: a resume cannot change which rounds may be the best. Start a new run.")


def check_same_inputs(directory: RunDirectory, experiment: Experiment, data: FederatedData) -> None:
    """Refuse data, a model or starting weights other than those that the run began with."""
    record = directory.record()
    check_same_data(record, experiment.config, data)
    if record["data"]["kind"] != data.description.kind:
        raise ConfigError(f"model.name: the model no longer takes the data as the kind {record['data']['kind']}.")
    model = experiment.model
    count = len(model.weights.parameters)
    if count != record["parameters"]:
        raise ConfigError(f"model.name: the model has {count:,} parameters, and the run's {record['parameters']:,}.")
    if model.transfer and model.transfer.fingerprint != record["init"]["fingerprint"]:
        raise DataError(f"model.init: {model.transfer.source} does not hold the weights that this run began from.")
    if model.base and model.base.fingerprint != record["base"]:
        raise DataError("model.init: the frozen base is not the one that this run began on.")
    if model.configuration != record["model_configuration"]:
        raise ConfigError(f"model.name: {experiment.config.model.name} is not the model that this run began with.")
    if model.state_mutations != record["habits"]:
        raise ConfigError(
            "model.name: the frozen parameters that the model changes, or the buffers that it resizes, are not those "
            "that this run has recorded. Start a new run."
        )


def warn_of_changed_code(directory: RunDirectory, experiment: Experiment) -> None:
    """Warn of the libraries and the user's files that are not as they were when the run began."""
    record = directory.record()
    versions = list_library_versions()
    digests = usercode.digest_files(experiment.config.code())
    changed = [name for name, version in versions.items() if record["versions"].get(name, version) != version]
    changed += [path for path, digest in digests.items() if digest not in record["code"].values()]
    if changed:
        log.warning(
            "Changed since this run began: %s. Its bits may differ from an uninterrupted run's.",
            ", ".join(changed),
        )
