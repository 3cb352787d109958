"""What a study will cost, from timing a round of each kind of cell in this process."""

import contextlib
import logging
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from raysim.config.layers import flat_keys
from raysim.config.results_schema import LoggingConfig
from raysim.config.schema import Config
from raysim.core.errors import RaysimError, brief
from raysim.core.notices import silenced
from raysim.engine.transport.backend import LocalBackend
from raysim.runs.run import Run
from raysim.tuning.execution import Follower
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_work import CellWork

log = logging.getLogger("raysim")

# A worker's first round builds its trainers. Where that shows, in short rounds, later ones are timed instead.
_ENOUGH_SECONDS, _MOST_ROUNDS = 3, 4
_COSTLESS = ("seed", "rounds", "client.lr", "server.lr")


@dataclass(frozen=True)
class Pace:
    round_seconds: float
    evaluation_seconds: float
    device: str
    path: str

    def seconds_of(self, config: Config) -> float:
        every = config.evaluation.every or max(config.rounds, 1)
        return config.rounds * self.round_seconds + (1 + -(-config.rounds // every)) * self.evaluation_seconds


class Estimator:
    """Cells that differ only in their seeds, rounds and rates share one timing."""

    def __init__(self) -> None:
        self._paces: dict[str, Pace | str] = {}

    def timed(self, cell: Cell, work: CellWork) -> CellWork:
        final = cell.run_config(0, {})
        pace = self._pace(final, None)
        if isinstance(pace, str):
            return replace(work, problem=pace)
        seconds = work.runs * pace.seconds_of(final)
        if cell.search and (work.trials or work.confirmations):
            configs = cell.search.trial_configs({})
            trial_pace = self._pace(configs[0], cell.search.settings.objective.split)
            if isinstance(trial_pace, str):
                return replace(work, problem=trial_pace)
            seconds += (work.trials * len(configs) + work.confirmations) * trial_pace.seconds_of(configs[0])
        hours = seconds / 3600
        return replace(work, round_seconds=pace.round_seconds, worker_hours=hours, device=pace.device, path=pace.path)

    def _pace(self, config: Config, split: str | None) -> Pace | str:
        kind = repr([split, *(item for item in flat_keys(config.to_dict()).items() if item[0] not in _COSTLESS)])
        if kind not in self._paces:
            try:
                self._paces[kind] = _measured(config, split)
            except RaysimError as error:
                self._paces[kind] = brief(str(error)) or type(error).__name__
        return self._paces[kind]


def _measured(config: Config, split: str | None) -> Pace:
    """On this machine's GPU if the config allows one and there is one."""
    config = config.model_copy(update={"logging": LoggingConfig(), "rounds": max(config.rounds, _MOST_ROUNDS + 1)})
    config = config.filled("resources", workers=0, gpus_per_worker=config.resources.gpus_per_worker and "auto")
    level = log.level
    with silenced(), tempfile.TemporaryDirectory(prefix="raysim-timing-") as folder, contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, level)
        log.setLevel(logging.ERROR)
        run = stack.enter_context(contextlib.closing(Follower(config, Path(folder, "run"), LocalBackend(), split)))
        seconds: list[float] = []
        while len(seconds) < _MOST_ROUNDS and sum(seconds) < _ENOUGH_SECONDS:
            seconds.append(run.row(len(seconds) + 1)["seconds"])
        evaluation = min(row["evaluation_seconds"] for row in run.rows if "evaluation_seconds" in row)
        stored = Run(Path(folder, "run"))
        path = stored.settings["resources"]["path"]
        return Pace(statistics.fmean(seconds[1:] or seconds), evaluation, stored.record["device"], path)
