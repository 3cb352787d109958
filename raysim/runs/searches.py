"""A stored search, opened for reading."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raysim.config import yaml_io
from raysim.config.default_space import tunable_values
from raysim.config.layers import Overrides, as_layer
from raysim.config.loading import load_config
from raysim.config.schema import Config
from raysim.config.space import parse_space
from raysim.core.errors import DataError
from raysim.runs.directory import SearchDirectory
from raysim.runs.migrations import migrated_best_config
from raysim.runs.recorded import PathLike
from raysim.runs.stored import Stored
from raysim.runs.tuned_keys import TunedKey

if TYPE_CHECKING:
    import pandas as pd


class Search(Stored[SearchDirectory]):
    """What `raysim.tune` found, read from its directory."""

    def __init__(self, path: PathLike, overrides: Overrides = None, best_config: Config | None = None) -> None:
        super().__init__(SearchDirectory(path))
        self._overrides, self._best_config = overrides, best_config

    @property
    def settings(self) -> dict[str, Any]:
        """`search.yaml` as plain values."""
        return self.directory.settings()

    @cached_property
    def best_config(self) -> Config:
        """`best.yaml`: the base with the winning trial's values, ready for `raysim.run`."""
        if self._best_config:
            return self._best_config
        settings = migrated_best_config(yaml_io.read_mapping(self.directory.best_file), self.record, self.path)
        return load_config(as_layer(settings, self.path), self._overrides)

    @property
    def best_parameters(self) -> dict[str, Any]:
        """The winning trial's values, by dotted key."""
        return dict(self._best["parameters"])

    @property
    def best_score(self) -> float:
        """The winning trial's objective, as in `trials`. A trial that did worse on the new seed may have more."""
        return float(self._best["score"])

    @property
    def tuned(self) -> list[TunedKey]:
        """Each searched key, with its range after any widening, its winner, and whether that lies at an end."""
        record = self.record
        winners = (record.get("best") or {}).get("parameters", {})
        widened = record.get("widened", {})
        origin = record.get("space_origin", "unknown")
        tuned = []
        for key, first in parse_space(self.settings["space"], self.path).items():
            searched = replace(first, values=tuple(widened[key])) if key in widened else first
            tuned.append(TunedKey(key, searched, first, origin, winners.get(key)))
        return tuned

    @property
    def left_alone(self) -> dict[str, Any]:
        """The settings of the optimizers and the method that were not searched, with their values in `best.yaml`."""
        if not self.directory.best_file.exists():
            return {}
        values = tunable_values(yaml_io.read_mapping(self.directory.best_file))
        searched = self.settings["space"]
        return {key: value for key, value in values.items() if not {key, key.rpartition(".")[0]} & searched.keys()}

    @property
    def trials(self) -> "pd.DataFrame":
        """`trials.csv`."""
        return self._table(self.directory.trials_file)

    @property
    def confirmations(self) -> "pd.DataFrame":
        """`confirmations.csv`: how the best few trials did on another seed."""
        if not self.directory.confirmations_file.exists():
            import pandas as pd

            return pd.DataFrame(columns=list(self.directory.CONFIRMATION_COLUMNS))
        return self._table(self.directory.confirmations_file)

    @property
    def _best(self) -> dict[str, Any]:
        if not (best := self.record.get("best")):
            raise DataError(f"{self.path} has no best trial: the search is {self.status}.")
        return dict(best)
