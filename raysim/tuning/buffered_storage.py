"""Optuna's storage in memory, which is written to its SQLite file on demand.

Optuna reads and writes its storage dozens of times for each trial. On a file, that takes longer than a small trial.
"""

import contextlib
import copy
import sqlite3
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import InMemoryStorage, RDBStorage
from optuna.trial import FrozenTrial
from sqlalchemy.pool import StaticPool

from raysim.core.errors import DataError
from raysim.runs.trials import STUDY_NAME, open_storage


class BufferedStorage(InMemoryStorage):
    """A search's one study. `save` writes all changes in one transaction, so a kill leaves the last saved state."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        # The changes are made to a copy of the database in memory, where a commit costs nothing.
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        if path.exists():
            open_storage(path).engine.dispose()  # refuses a file that is damaged, or of another schema
            with contextlib.closing(sqlite3.connect(path)) as file:
                file.backup(self._connection)
        else:
            self._connection.deserialize(_make_empty_database())
        self._database = _open_database(self._connection)
        self._saved_user_attributes: dict[str, Any] = {}
        self._saved_system_attributes: dict[str, Any] = {}
        self._saved_trials: list[FrozenTrial] = []
        self._database_trial_ids: list[int] = []
        self._database_study_id: int | None = None
        if STUDY_NAME in optuna.get_all_study_names(self._database):
            self._load_study()

    def save(self) -> None:
        """Make the study survive a kill, as it is now."""
        study_id = self.get_study_id_from_name(STUDY_NAME)
        database = self._database
        if self._database_study_id is None:
            self._database_study_id = database.create_new_study(self.get_study_directions(study_id), STUDY_NAME)
        stored_id = self._database_study_id
        user_attributes = self.get_study_user_attrs(study_id)
        system_attributes = self.get_study_system_attrs(study_id)  # such as the place in the Sobol sequence
        _copy_changes(self._saved_user_attributes, user_attributes, database.set_study_user_attr, stored_id)
        _copy_changes(self._saved_system_attributes, system_attributes, database.set_study_system_attr, stored_id)
        self._saved_user_attributes = dict(user_attributes)
        self._saved_system_attributes = dict(system_attributes)

        trials = self.get_all_trials(study_id, deepcopy=False)
        for saved, trial in zip(self._saved_trials, trials, strict=False):
            if not saved.state.is_finished():
                self._update_trial(saved, trial)
                self._saved_trials[trial.number] = copy.deepcopy(trial)
        for trial in trials[len(self._saved_trials) :]:
            self._database_trial_ids.append(database.create_new_trial(stored_id, trial))
            self._saved_trials.append(copy.deepcopy(trial))
        self._write_file()

    def close(self) -> None:
        self._database.remove_session()
        self._database.engine.dispose()

    def _load_study(self) -> None:
        database = self._database
        stored_id = database.get_study_id_from_name(STUDY_NAME)
        study_id = self.create_new_study(database.get_study_directions(stored_id), STUDY_NAME)
        self._database_study_id = stored_id
        self._saved_user_attributes = database.get_study_user_attrs(stored_id)
        self._saved_system_attributes = database.get_study_system_attrs(stored_id)
        _copy_changes({}, self._saved_user_attributes, self.set_study_user_attr, study_id)
        _copy_changes({}, self._saved_system_attributes, self.set_study_system_attr, study_id)
        for trial in database.get_all_trials(stored_id, deepcopy=False):
            self._database_trial_ids.append(database.get_trial_id_from_study_id_trial_number(stored_id, trial.number))
            self.create_new_trial(study_id, trial)
        self._saved_trials = self.get_all_trials(study_id)

    def _update_trial(self, saved: FrozenTrial, trial: FrozenTrial) -> None:
        database = self._database
        trial_id = self._database_trial_ids[trial.number]
        for key in trial.params.keys() - saved.params.keys():
            distribution = trial.distributions[key]
            database.set_trial_param(trial_id, key, distribution.to_internal_repr(trial.params[key]), distribution)
        _copy_changes(saved.user_attrs, trial.user_attrs, database.set_trial_user_attr, trial_id)
        _copy_changes(saved.system_attrs, trial.system_attrs, database.set_trial_system_attr, trial_id)
        _copy_changes(
            saved.intermediate_values, trial.intermediate_values, database.set_trial_intermediate_value, trial_id
        )
        if trial.state != saved.state:  # last, since a finished trial takes no more changes
            database.set_trial_state_values(trial_id, trial.state, trial.values)

    def _write_file(self) -> None:
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as file:
                self._connection.backup(file)
        except sqlite3.Error as error:
            raise DataError(f"{self._path} cannot be written: {error}.") from None


def _open_database(connection: sqlite3.Connection) -> RDBStorage:
    engine_options = {"creator": lambda: connection, "poolclass": StaticPool}
    return RDBStorage("sqlite://", engine_options, skip_compatibility_check=True)


@cache
def _make_empty_database() -> bytes:
    """Return a database with Optuna's tables. To create one, Optuna loads all its migrations."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        database = _open_database(connection)
        content = connection.serialize()
        database.engine.dispose()
    return content


def _copy_changes(
    old: Mapping[Any, Any], new: Mapping[Any, Any], set_value: Callable[[int, Any, Any], None], owner_id: int
) -> None:
    for key, value in new.items():
        if key not in old or old[key] != value:
            set_value(owner_id, key, value)
