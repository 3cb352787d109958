"""Keeping the clients' data from one trial to the next, since most trials differ only in rates and the like."""

from collections import OrderedDict
from typing import Any

from raysim.config.schema import Config
from raysim.config.stage_list import list_attacks
from raysim.data.federated import FederatedData
from raysim.engine.preparation import prepare_data

_KEPT_DATA_SETS = 4
# The fractional numbers in these sections act on training alone, except for a cohort that is given as a share.
_TRAINING_SECTIONS = ("client", "algorithm", "server")


class DataCache:
    """The data that a trial's process has prepared most recently. The examples themselves stay on disk."""

    def __init__(self) -> None:
        self._data_sets: OrderedDict[str, FederatedData] = OrderedDict()

    def read(self, config: Config) -> FederatedData:
        """Return what `prepare_data` would."""
        if config.python_objects():  # their names do not tell them apart
            return prepare_data(config)
        key = repr(_drop_training_numbers(config))
        if key not in self._data_sets:
            self._data_sets[key] = prepare_data(config)
        self._data_sets.move_to_end(key)
        if len(self._data_sets) > _KEPT_DATA_SETS:
            self._data_sets.popitem(last=False)
        return self._data_sets[key]


def _drop_training_numbers(config: Config) -> dict[str, Any]:
    """Return the config's values, without those that are known to leave the data as it is."""
    values = config.settled().model_dump()
    for section in _TRAINING_SECTIONS:
        values[section] = {
            name: value for name, value in values[section].items() if name == "cohort" or not isinstance(value, float)
        }
    values["evaluation"]["finetune"] = bool(config.evaluation.finetune)
    if config.partition.seed is not None and not list_attacks(config):
        del values["seed"]
    return values
