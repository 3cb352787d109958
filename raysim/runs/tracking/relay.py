"""Sending each round to the trackers once, across resumes. A tracker that fails midway does not end the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from raysim.config.layers import flat_keys
from raysim.config.schema import Config
from raysim.core.addresses import is_masked, mask_secrets
from raysim.core.errors import ConfigError, brief
from raysim.runs.directory import RunDirectory, StudyDirectory
from raysim.runs.metrics import Row
from raysim.runs.tracking.trackers import MLflow, Subject, Tracker, Wandb, restore_mlflow_secret

log = logging.getLogger("raysim")

_KINDS: dict[str, Callable[[Any, Subject, dict[str, Any]], Tracker]] = {"mlflow": MLflow, "wandb": Wandb}


def check_installed(config: Config) -> None:
    for name in _KINDS:
        if getattr(config.logging, name) and not find_spec(name):
            raise ConfigError(f"logging.{name}: {name} is not installed. It comes with raysim's extra `{name}`.")


def check_secrets_given(config: Config) -> None:
    """Refuse a stored config whose addresses need a password or token that was not stored, and is not given."""
    if config.logging.mlflow and config.logging.mlflow.uri and find_spec("mlflow"):
        restore_mlflow_secret(config.logging.mlflow.uri)
    for key, value in flat_keys(config.model_dump(exclude_unset=True)).items():
        if is_masked(value):
            raise ConfigError(f"{key}: the password or token of {value} is not stored. Give the whole address again.")


@contextmanager
def tracking(directory: RunDirectory, config: Config) -> Iterator[Callable[[Row | None], None]]:
    """Yields what to call after each round, with its row if it has just been recorded."""
    relay, status = _Relay(directory), "failed"
    try:
        for name, kind in _KINDS.items():
            if settings := getattr(config.logging, name):
                relay.open(name, kind, settings, _subject(directory, config))
        yield relay.send
        status = "finished"
    except (KeyboardInterrupt, GeneratorExit):
        status = "interrupted"
        raise
    finally:
        relay.close(status)


class _Relay:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._trackers: dict[str, Tracker] = {}
        self._has_begun = False

    def open(self, name: str, kind: Callable[..., Tracker], settings: Any, subject: Subject) -> None:
        try:
            self._trackers[name] = kind(settings, subject, self._directory.record().get("tracked", {}).get(name, {}))
        except ConfigError:
            raise
        except Exception as error:  # each library has many kinds
            raise ConfigError(f"logging.{name}: cannot start a tracked run: {brief(str(error))}") from None
        self._remember(name)

    def send(self, row: Row | None) -> None:
        if not self._trackers:
            return
        rows = [row] if row and self._has_begun else self._directory.metrics.read()
        self._has_begun = True
        for name, tracker in list(self._trackers.items()):
            with self._surviving(name):
                for each in (each for each in rows if each["round"] > tracker.memory["round"]):
                    tracker.send(each["round"], {k: v for k, v in each.items() if isinstance(v, int | float)})
                    tracker.memory["round"] = each["round"]

    def close(self, status: str) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._surviving(name):
                tracker.close(status)
                self._remember(name)

    def _remember(self, name: str) -> None:
        self._directory.update_record(
            tracked=self._directory.record().get("tracked", {}) | {name: self._trackers[name].memory}
        )

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reached = self._trackers.pop(name).memory["round"]
            notice = mask_secrets(f"logging.{name} failed after round {reached}: {brief(str(error))}")
            log.warning("%s", notice)
            self._directory.keep_notice(notice)


def _subject(directory: RunDirectory, config: Config) -> Subject:
    path = directory.path.absolute()
    settings, study = flat_keys(config.to_dict()), StudyDirectory(path.parent.parent.parent)
    cells = study.record()["cells"] if path.parent.parent == study.cells and study.record_file.exists() else []
    if not (cell := next((cell for cell in cells if cell["folder"] == path.parent.name), None)):
        return Subject(path.name, None, {}, settings, directory.location)
    name = " / ".join([*cell["labels"].values(), f"seed {config.seed}"])
    return Subject(name, study.path.name, cell["labels"], settings, directory.location)
