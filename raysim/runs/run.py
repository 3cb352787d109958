"""A stored run, opened for reading."""

import copy
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raysim.config.data_schema import DataConfig
from raysim.config.layers import Overrides, as_layer, nested, parse_overrides
from raysim.config.loading import load_config
from raysim.config.messages import validated
from raysim.config.results_schema import StoppingConfig
from raysim.config.schema import CODE_KEYS, Config, ModelConfig
from raysim.core.errors import ConfigError, DataError
from raysim.runs.code_checks import check_code_unchanged, given_keys
from raysim.runs.directory import RunDirectory
from raysim.runs.outcomes.stopping import Watch, Watched
from raysim.runs.recorded import PathLike
from raysim.runs.stored import Stored
from raysim.storage.live_code import digest_live_code

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from torch import nn

    from raysim.data.description import Description

_HOW_TO_READ = tuple(f"data.{key}" for key in ("delimiter", "decimal", "encoding", "header", "missing"))
_MOVABLE = (*CODE_KEYS, "model.init", "data.tokenizer", "data.source", "partition.path")

RoundChoice = int | Literal["best", "last"] | None


class Run(Stored[RunDirectory]):
    """A run, read from its directory.

    Reading metrics or settings runs none of the user's code. `config` and `model()` load what it names.
    """

    def __init__(self, path: PathLike, overrides: Overrides = None, config: Config | None = None) -> None:
        super().__init__(RunDirectory(path))
        self._overrides = overrides
        self._config = config
        objects = config.python_objects() if config else {}
        self._object_digests = {key: digest_live_code(value) for key, value in objects.items()}

    def with_overrides(self, overrides: Overrides) -> "Run":
        """The same run, with more of the overrides that `raysim.load` takes."""
        if not overrides:
            return self
        run = copy.copy(self)
        vars(run).pop("config", None)
        here = Path.cwd()
        run._overrides = as_layer(parse_overrides(self._overrides), here) | as_layer(parse_overrides(overrides), here)
        run._config = self._config and load_config(self._config, overrides)
        return run

    @property
    def settings(self) -> dict[str, Any]:
        """`config.yaml` as plain values."""
        return self.directory.settings()

    @cached_property
    def config(self) -> Config:
        """The run's config. This loads the code that it names."""
        return self._config or load_config(as_layer(self.settings, self.path), self._overrides)

    def checked_config(self, key: str) -> Config:
        """The run's config, provided that the code which `key` names is as it was in training, or was given again."""
        given = given_keys(self._overrides)
        code = self.config.code()
        check_code_unchanged(self.record, code, given, used=[key])
        is_watched = key in self._object_digests and key not in given
        if is_watched and digest_live_code(code[key]) != self._object_digests[key]:
            raise ConfigError(
                f"{key}: a function, class or constant that it uses has been redefined since this run trained. "
                f"To use it as it is now, give it again: raysim.load(run.path, {{{key!r}: ...}})."
            )
        return self.config

    @property
    def model_settings(self) -> ModelConfig:
        """The `model` section, with the places that overrides give."""
        return ModelConfig(**self._section("model", "name", "init"))

    @property
    def data_settings(self) -> DataConfig:
        return DataConfig(**self._section("data", "tokenizer"))

    def _section(self, name: str, *movable: str) -> dict[str, Any]:
        given = nested(as_layer(parse_overrides(self._overrides), Path.cwd())).get(name, {})
        return dict(self.settings[name] | {key: given[key] for key in movable if key in given})

    @property
    def python_objects(self) -> dict[str, Any]:
        """The model, method or task that was given as an object, which the stored config only names."""
        return self.config.python_objects() if self._config or self._overrides else {}

    @property
    def metrics(self) -> "pd.DataFrame":
        """One row a round, from round 0. What a round did not measure is NaN."""
        import pandas as pd

        return pd.DataFrame(self.directory.metrics.read())

    @property
    def final(self) -> dict[str, Any]:
        """The metrics of the last evaluated round."""
        return next((row for row in reversed(self.directory.metrics.read()) if "test_loss" in row), {})

    @property
    def best(self) -> dict[str, Any]:
        """The metrics of the round that was best by `stopping.metric`."""
        if not (watched := self.record["watched"]):
            raise ConfigError(f"{self.location} has kept no best round. That needs stopping.metric.")
        rows = self.directory.metrics.read()
        watch = Watch(StoppingConfig(), self.settings["evaluation"]["every"], Watched(**watched))
        for row in rows:
            watch.see(row)
        if watch.best_round is None:
            raise DataError(f"{self.location} has no value of {watched['key']} yet.")
        # The best round is chosen among all rounds, so it has spent what they all have.
        spent = {key: rows[-1][key] for key in ("epsilon", "epsilon_any_two") if key in rows[-1]}
        return rows[watch.best_round] | spent

    @property
    def test_rows(self) -> "np.ndarray":
        """Which of the source's rows the test metrics are from, counted as `predict` lists them."""
        from raysim.runs.outcomes.predictions import stored_predictions

        if not (tested := stored_predictions(self.directory).get("test")):
            raise DataError(f"{self.location} has stored no results by example.")
        return tested.rows[tested.rows.argsort()]

    @property
    def client_results(self) -> "pd.DataFrame":
        """The last round's results by client. With several models, their columns begin with `global_` and the like."""
        for name in ("personal_clients.csv", "test_clients.csv"):
            if (self.path / name).exists():
                table = self._table(self.path / name, ["client"])
                # Names such as 007 stay text.
                is_numbered = table["client"].str.fullmatch(r"0|-?[1-9]\d*").all()
                return table.assign(client=list(map(int, table["client"]))) if is_numbered else table
        raise DataError(f"{self.path} has no results by client. They need a finished run with several clients.")

    @property
    def events(self) -> dict[str, int]:
        """How often workers, nodes and the coordinator were lost, and work was done again."""
        return self.directory.events()

    @property
    def notices(self) -> list[str]:
        """Where the run fell back, renamed or left something out."""
        return list(self.record["notices"])

    @property
    def adversaries(self) -> list[str | int]:
        """The hostile clients, by name."""
        return list(self.record["adversaries"])

    @property
    def partition(self) -> dict[str, Any]:
        """`partition.json`."""
        return dict(json.loads(self.directory.partition_file.read_bytes()))

    @cached_property
    def data(self) -> "Description":
        """The input shape, the classes and the normalisation."""
        from raysim.data.description import Description

        return Description.stored(self.record["data"])

    def preprocess(self, raw: Any, *, client: str | int | None = None) -> Any:
        """Turn a batch of images, arrays, texts or a table's rows into the model's input, as training did.

        For several inputs, it takes a list of batches and gives a tuple. `client` is needed under `local`, where
        each client is standardised by its own rows.
        """
        import torch

        from raysim.data.new_rows import as_stored
        from raysim.training.batches import Preprocessor

        if self.data.is_text:
            raise ConfigError(f"This model reads token ids. Its tokenizer is {self.settings['data']['tokenizer']}.")
        description = self.data.of_client(None if client is None else str(client))
        stored = as_stored(raw, description, self.data_settings, self.record["inferred"])
        dtype = getattr(torch, self.record["input_type"])
        preprocessor = Preprocessor.of_new_rows(description, dtype)
        return preprocessor.apart(preprocessor.normalize(stored))

    def model(self, round: RoundChoice = None, *, client: str | int | None = None) -> "nn.Module":
        """The final model on the CPU, in eval mode; or that of a kept checkpoint, or the `"best"`; or a client's own.

        A run that has not finished gives its newest checkpoint.
        """
        from raysim.runs.outcomes.choosing import load_named_model

        return load_named_model(self, round, client)

    def export(
        self,
        out: PathLike,
        *,
        merge: bool = False,
        round: RoundChoice = None,
        client: str | int | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write a model as other libraries load it: a LoRA run's adapter, unless `merge`, or else all of it.

        The model is chosen as in `predict`.
        """
        from raysim.runs.outcomes.exporting import export_model

        return export_model(self, out, merge, round, client, overwrite)

    def predict(
        self,
        data: Any,
        overrides: Overrides = None,
        *,
        round: RoundChoice = None,
        client: str | int | None = None,
        keep: Sequence[str] = (),
        max_new_tokens: int | None = None,
    ) -> "pd.DataFrame":
        """A row for each of `data`'s, with `prediction` and each class's probability. `keep` names columns to copy.

        A chat model generates an answer to each prompt, of at most `max_new_tokens`.

        The model is the one that the run was judged by: the best round's under `stopping`, and else the last.
        `client` names a personal model, and is needed where the method leaves the global one incomplete.

        `data` is anything that `data.source` or `preprocess` takes. `overrides` say how to read it, as `data.encoding`
        does, or give the run's code or files again, as `model.name` does.
        """
        from raysim.runs.outcomes.choosing import load_judged_model
        from raysim.runs.outcomes.predicting import predict_rows

        if self.data.is_text and not self.data.is_chat:
            raise ConfigError("predict: this language model learned no chats. To continue a text with it, export it.")
        if max_new_tokens is not None and not (
            self.data.is_chat and type(max_new_tokens) is int and max_new_tokens > 0
        ):
            raise ConfigError(f"max_new_tokens: is a number above 0, for a chat model (got {max_new_tokens!r}).")
        changes = as_layer(parse_overrides(overrides), Path.cwd())
        for key in changes:
            if key not in (*_HOW_TO_READ, *_MOVABLE):
                raise ConfigError(f"{key}: a prediction takes only {', '.join((*_HOW_TO_READ, *_MOVABLE))}.")
        run = self.with_overrides({key: value for key, value in changes.items() if key in _MOVABLE})
        reading = nested({key: value for key, value in changes.items() if key in _HOW_TO_READ}).get("data", {})
        settings = validated(DataConfig, run._section("data", "tokenizer") | reading, prefix="data.")
        model = load_judged_model(run, round, client, "predict")
        return predict_rows(run, model, data, settings, [keep] if isinstance(keep, str) else keep, max_new_tokens)
