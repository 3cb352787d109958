"""Sending each round to the trackers once, across resumes.

Each tracker has a thread, so one that is slow or down does not hold the run up. One that fails does not end it.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from raysim.config.layers import flatten_keys
from raysim.config.schema import Config
from raysim.core import outages
from raysim.core.addresses import is_masked, mask_secrets
from raysim.core.errors import ConfigError, shorten_message
from raysim.core.outages import BackgroundSender, OutageError, call_patiently
from raysim.runs.directory import RunDirectory, StudyDirectory
from raysim.runs.metrics_log import Row
from raysim.runs.tracking.trackers import MLflowTracker, RunSummary, Tracker, WandbTracker, restore_mlflow_secret

log = logging.getLogger("raysim")

# After Ctrl-C or an error, a tracker has so long for the call that is under way.
_SECONDS_AFTER_A_STOP = 10
_TRACKER_CLASSES: dict[str, Callable[[Any, RunSummary, dict[str, Any]], Tracker]] = {
    "mlflow": MLflowTracker,
    "wandb": WandbTracker,
}


def check_installed(config: Config) -> None:
    """Refuse a config that asks for a tracker whose library is missing."""
    for name in _TRACKER_CLASSES:
        if getattr(config.logging, name) and not find_spec(name):
            raise ConfigError(f"logging.{name}: {name} is not installed. It comes with raysim's extra `{name}`.")


def check_secrets_given(config: Config) -> None:
    """Refuse a stored config whose addresses need a password or token that was not stored, and is not given."""
    if config.logging.mlflow and config.logging.mlflow.uri and find_spec("mlflow"):
        restore_mlflow_secret(config.logging.mlflow.uri)
    for key, value in flatten_keys(config.model_dump(exclude_unset=True)).items():
        if is_masked(value):
            raise ConfigError(f"{key}: the password or token of {value} is not stored. Give the whole address again.")


@contextmanager
def tracking(directory: RunDirectory, config: Config) -> Iterator[Callable[[Row | None], None]]:
    """Yield the function to call after each round, with the round's metrics if they have just been recorded."""
    relay = _Relay(directory)
    status = "failed"
    try:
        for name, tracker_class in _TRACKER_CLASSES.items():
            if settings := getattr(config.logging, name):
                relay.open(name, tracker_class, settings, _summarize_run(directory, config))
        yield relay.send
        status = "finished"
    except (KeyboardInterrupt, GeneratorExit):
        status = "interrupted"
        raise
    finally:
        relay.close(status)


class _Relay:
    """The open trackers of one run, by their keys under `logging`."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._queues: dict[str, _TrackerQueue] = {}
        self._has_begun = False

    def open(self, name: str, tracker_class: Callable[..., Tracker], settings: Any, summary: RunSummary) -> None:
        try:
            resume_state = self._directory.record().get("tracked", {}).get(name, {})
            tracker = call_patiently(lambda: tracker_class(settings, summary, resume_state))
        except ConfigError:
            raise
        except Exception as error:  # each library has many kinds
            raise ConfigError(f"logging.{name}: cannot start a tracked run: {shorten_message(str(error))}") from None
        self._queues[name] = _TrackerQueue(tracker)
        self._save_resume_state(name)

    def send(self, new_row: Row | None) -> None:
        """Send a new round. At the first call, and without a new round, catch up with `metrics.jsonl`."""
        if not self._queues:
            return
        rows = [new_row] if new_row and self._has_begun else self._directory.metrics.read()
        self._has_begun = True
        for name, queue in list(self._queues.items()):
            with self._drop_on_failure(name):
                queue.add(rows)

    def close(self, status: str) -> None:
        for name, queue in list(self._queues.items()):
            with self._drop_on_failure(name):
                queue.close(status)
                self._save_resume_state(name)

    def _save_resume_state(self, name: str) -> None:
        tracked = self._directory.record().get("tracked", {})
        self._directory.update_record(tracked=tracked | {name: self._queues[name].tracker.resume_state})

    @contextmanager
    def _drop_on_failure(self, name: str) -> Iterator[None]:
        """Turn a tracker's error into a notice, and send it nothing more."""
        try:
            yield
        except Exception as error:
            last_round = self._queues.pop(name).tracker.resume_state["round"]
            notice = mask_secrets(f"logging.{name} failed after round {last_round}: {shorten_message(str(error))}")
            log.warning("%s", notice)
            self._directory.keep_notice(notice)


class _TrackerQueue:
    """The rounds that one tracker has yet to get."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._unsent: deque[tuple[int, dict[str, float]]] = deque()
        self._sender = BackgroundSender(self._send_all)

    def add(self, rows: list[Row]) -> None:
        if self._sender.error:
            raise self._sender.error
        for row in rows:
            numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
            self._unsent.append((row["round"], numbers))
        self._sender.wake()

    def close(self, status: str) -> None:
        """Send the rest, and end the tracked run. Only a finished run waits out an outage: a resume sends the rest."""
        is_finished = status == "finished"
        if not self._sender.stop(outages.PATIENCE_SECONDS if is_finished else _SECONDS_AFTER_A_STOP):
            raise OutageError("it gives no answer.")
        if self._sender.error:
            raise self._sender.error
        with outages.waiting_out_outages(is_finished):
            call_patiently(self._send_all)
            call_patiently(lambda: self.tracker.close(status))

    def _send_all(self) -> None:
        while self._unsent:
            round_number, numbers = self._unsent[0]
            if round_number > self.tracker.resume_state["round"]:
                self.tracker.send(round_number, numbers)
                self.tracker.resume_state["round"] = round_number
            self._unsent.popleft()


def _summarize_run(directory: RunDirectory, config: Config) -> RunSummary:
    """Describe a run to the trackers. A study's run, in STUDY/cells/CELL/seed-N, is named after its cell."""
    path = directory.path.absolute()
    settings = flatten_keys(config.to_dict())
    cell_folder = path.parent
    study = StudyDirectory(cell_folder.parent.parent)
    is_in_study = cell_folder.parent == study.cells and study.record_file.exists()
    cells = study.record()["cells"] if is_in_study else []
    cell = next((cell for cell in cells if cell["folder"] == cell_folder.name), None)
    if cell is None:
        return RunSummary(path.name, None, {}, settings, directory.location)
    name = " / ".join([*cell["labels"].values(), f"seed {config.seed}"])
    return RunSummary(name, study.path.name, cell["labels"], settings, directory.location)
