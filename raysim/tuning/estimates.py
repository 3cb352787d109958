"""What a study will cost, from timing a round of each kind of cell in this process."""

import contextlib
import logging
import math
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from raysim.config.layers import flatten_keys
from raysim.config.overriding import override
from raysim.config.results_schema import LoggingConfig
from raysim.config.schema import Config
from raysim.core.errors import RaysimError, shorten_message
from raysim.core.notices import silence_notices
from raysim.engine.transport.backend import LocalBackend
from raysim.runs.run_record import RunRecord
from raysim.tuning.data_cache import DataCache
from raysim.tuning.execution import SteppedRun
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_work import CellWork

log = logging.getLogger("raysim")

# A worker's first round builds its trainers. Where that shows, in short rounds, later ones are timed instead.
_ENOUGH_SECONDS = 3
_MAX_TIMED_ROUNDS = 4
_KEYS_WITHOUT_COST = ("seed", "rounds", "client.lr", "server.lr")


@dataclass(frozen=True)
class Pace:
    """How long a config's round and its evaluation take on one worker."""

    round_seconds: float
    evaluation_seconds: float
    device: str
    path: str
    """The execution path."""

    def estimate_run_seconds(self, config: Config) -> float:
        every = config.evaluation.every or max(config.rounds, 1)
        evaluations = 1 + math.ceil(config.rounds / every)  # the untrained model is evaluated too
        return config.rounds * self.round_seconds + evaluations * self.evaluation_seconds


class Estimator:
    """Times cells. Those that differ only in their seeds, rounds and learning rates share one timing."""

    def __init__(self) -> None:
        self._paces: dict[str, Pace] = {}
        self._errors: dict[str, RaysimError] = {}

    def add_estimate(self, cell: Cell, work: CellWork) -> CellWork:
        """Return a cell's work with its worker-hours, or with the problem that kept it from being timed."""
        config = cell.build_run_config(0, {})
        try:
            pace = self._find_pace(config, split=None)
            seconds = work.runs * pace.estimate_run_seconds(config) + self._estimate_search_seconds(cell, work)
        except RaysimError as error:
            return replace(work, problem=shorten_message(str(error)) or type(error).__name__)
        hours = seconds / 3600
        return replace(work, round_seconds=pace.round_seconds, worker_hours=hours, device=pace.device, path=pace.path)

    def _estimate_search_seconds(self, cell: Cell, work: CellWork) -> float:
        if not cell.search or not (work.trials or work.confirmations):
            return 0
        configs = cell.search.build_trial_configs({})
        pace = self._find_pace(configs[0], cell.search.settings.objective.split)
        runs = work.trials * len(configs) + work.confirmations
        return runs * pace.estimate_run_seconds(configs[0])

    def _find_pace(self, config: Config, split: str | None) -> Pace:
        """Measure a config's pace, unless one that costs the same has been measured, or has failed."""
        values = {key: value for key, value in flatten_keys(config.to_dict()).items() if key not in _KEYS_WITHOUT_COST}
        cache_key = repr([split, values])
        if cache_key in self._errors:
            raise self._errors[cache_key]
        if cache_key not in self._paces:
            try:
                self._paces[cache_key] = _measure_pace(config, split)
            except RaysimError as error:
                # A copy without the traceback, which would keep the failed run's data and model alive.
                self._errors[cache_key] = RaysimError(str(error) or type(error).__name__)
                raise
        return self._paces[cache_key]


def _measure_pace(config: Config, split: str | None) -> Pace:
    """Train a few rounds in this process, on this machine's GPU if the config allows one and there is one."""
    changes = {"logging": LoggingConfig(), "rounds": max(config.rounds, _MAX_TIMED_ROUNDS + 1), "resources.workers": 0}
    if config.resources.gpus_per_worker:
        changes["resources.gpus_per_worker"] = "auto"
    with _log_only_errors(), tempfile.TemporaryDirectory(prefix="raysim-timing-") as folder:
        path = Path(folder, "run")
        run = SteppedRun(override(config, changes), path, LocalBackend(), DataCache(), split)
        with contextlib.closing(run):
            seconds: list[float] = []
            while len(seconds) < _MAX_TIMED_ROUNDS and sum(seconds) < _ENOUGH_SECONDS:
                seconds.append(run.advance_to(len(seconds) + 1)["seconds"])
            stored = RunRecord(path)
            return Pace(
                round_seconds=statistics.fmean(seconds[1:] or seconds),
                evaluation_seconds=min(row["evaluation_seconds"] for row in run.rows if "evaluation_seconds" in row),
                device=stored.record["device"],
                path=stored.settings["resources"]["path"],
            )


@contextlib.contextmanager
def _log_only_errors() -> Iterator[None]:
    previous_level = log.level
    with silence_notices():
        log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(previous_level)
