"""A study's progress: a table or a line for each result, and the time that the whole study has left."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from raysim.core.errors import brief
from raysim.reporting.pages import Table, number
from raysim.reporting.progress import headline
from raysim.runs.run import Run
from raysim.tuning.study import CellCampaign, StudyCampaign
from raysim.tuning.work import News, Work

_TRIAL, _CONFIRMATION, _RUN = "trial", "confirmation", "run"


@dataclass(frozen=True)
class Timing:
    """How long a trial or a run has taken, and for how many rounds."""

    cell: str
    kind: str
    seconds: float
    rounds: int


@dataclass(frozen=True)
class Remaining:
    """A cell's trials or runs that have not ended, and the most rounds of each."""

    cell: str
    kind: str
    count: int
    rounds: int


def estimate_seconds(remaining: Remaining, timings: list[Timing]) -> float:
    """Estimate from the most similar work that has ended.

    Work of the same kind is taken as it is, since it includes early stops. Other work gives the pace of a round.
    """
    same_cell = [timing for timing in timings if timing.cell == remaining.cell]
    for similar in (same_cell, timings):
        if alike := [timing.seconds for timing in similar if timing.kind == remaining.kind]:
            return remaining.count * statistics.fmean(alike)
        if rounds := sum(timing.rounds for timing in similar):
            return remaining.count * remaining.rounds * sum(timing.seconds for timing in similar) / rounds
    return 0


class StudyProgress:
    """Hands out a study's work, and times it. `on_result` gets a line for each trial and run that ends."""

    def __init__(self, study: StudyCampaign, on_result: Callable[[str], None]) -> None:
        self._study = study
        self._on_result = on_result
        self._timings: list[Timing] = []
        self._live: list[_TimedWork] = []
        self._most_at_once = 1
        self._run_rounds = {cell: cell.cell.run_config(0, {}).rounds for cell in study.cells}
        self._trial_rounds = {name: each.plan.trial_config({})[0].rounds for name, each in study.tunings.items()}

    @property
    def has_more(self) -> bool:
        return self._study.has_more

    def next_work(self) -> Work | None:
        if not (assigned := self._study.next_cell_work()):
            return None
        self._live.append(_TimedWork(*assigned, self._finish))
        self._most_at_once = max(self._most_at_once, len(self._live))
        return self._live[-1]

    def seconds_left(self) -> float | None:
        """Return None until some work has trained a round."""
        # A process's first work includes its start, which takes longer than many a small trial.
        warm = self._timings[self._most_at_once :] or self._timings
        timings = [timing for timing in warm if timing.rounds]
        remaining = [each for each in self._remaining() if each.count]
        if timings:
            total = sum(estimate_seconds(each, timings) for each in remaining)
        elif rounds := sum(work.round for work in self._live):
            pace = sum(work.seconds for work in self._live if work.round) / rounds
            total = pace * sum(each.count * each.rounds for each in remaining)
        else:
            return None
        at_once = min(self._most_at_once, sum(each.count for each in remaining))
        return max(total - sum(work.seconds for work in self._live), 0) / max(at_once, 1)

    def time_left(self) -> str:
        if not (self.has_more or self._live):
            return ""
        seconds = self.seconds_left()
        return "estimating the time left" if seconds is None else f"about {_duration(seconds)} left"

    def table(self) -> Table:
        rows = []
        for cell in self._study.cells:
            trials = score = ""
            if tuning := cell.tuning:
                trials = f"{max(tuning.plan.trials - tuning.trials_left, 0)}/{tuning.plan.trials}"
                leader = tuning.search.best if tuning.search and tuning.best_score is None else None
                score = number(leader.score if leader else tuning.best_score, tuning.plan.metric)
            finished = sum(news.status == "complete" for news in cell.outcomes.values())
            rows.append([cell.cell.name, _status(cell), trials, score, f"{finished}/{len(cell.seeds)}"])
        return Table(["cell", "status", "trials", "best score", "seeds"], rows, self.time_left().capitalize())

    def _remaining(self) -> list[Remaining]:
        trials = []
        for name, tuning in self._study.tunings.items():
            trials.append(Remaining(name, _TRIAL, tuning.trials_left, self._trial_rounds[name]))
            trials.append(Remaining(name, _CONFIRMATION, tuning.confirmations_left, self._trial_rounds[name]))
        runs = [
            Remaining(cell.cell.search_folder, _RUN, len(cell.seeds) - len(cell.outcomes), self._run_rounds[cell])
            for cell in self._study.cells
        ]
        return trials + runs

    def _finish(self, work: "_TimedWork", news: News) -> None:
        self._live.remove(work)
        self._timings.append(Timing(work.cell.cell.search_folder, work.kind, work.seconds, news.round))
        self._on_result(" · ".join(filter(None, [_describe_result(work, news), self.time_left()])))


class _TimedWork:
    def __init__(self, cell: CellCampaign, work: Work, on_finish: Callable[["_TimedWork", News], None]) -> None:
        self.cell = cell
        self.assignment = work.assignment
        self.round = 0
        self._work = work
        self._on_finish = on_finish
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def kind(self) -> str:
        if not (self.assignment.scoring and self.cell.tuning):
            return _RUN
        return _CONFIRMATION if self.assignment.runs[0][0].seed == self.cell.tuning.plan.confirmation_seed else _TRIAL

    def hear(self, news: News) -> bool:
        self.round = news.round
        return self._work.hear(news)

    def finish(self, news: News) -> None:
        self._work.finish(news)
        self._on_finish(self, news)


def _describe_result(work: _TimedWork, news: News) -> str:
    folder = work.assignment.runs[0][1]
    scoring = work.assignment.scoring
    name = (folder.parent if scoring else folder).name.replace("-", " ")
    if work.kind == _CONFIRMATION:
        name = f"confirmation of {name}"
    status = "finished" if news.status == "complete" else news.status
    if news.error:
        return f"{work.cell.cell.name}: {name} {status}: {brief(news.error)}"  # which names the round
    if scoring:
        result = f"{scoring.split} {scoring.metric} {number(news.score, scoring.metric)}"
    else:
        result = headline(Run(folder).final)
    return f"{work.cell.cell.name}: {name} {status} in round {news.round}, {result}"


def _status(cell: CellCampaign) -> str:
    if len(cell.outcomes) == len(cell.seeds):
        return next((news.status for news in cell.outcomes.values() if news.status != "complete"), "finished")
    return "running" if cell.running or cell.busy else "waiting"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
