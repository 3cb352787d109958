"""What passes between a search or a study, Ray Tune, and the process that trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from raysim.config.schema import Config


@dataclass(frozen=True)
class Scoring:
    """How a trial's score follows from its runs' metrics."""

    split: str
    metric: str
    best_of: str | None
    """`max` or `min` to score the best evaluated round, or None to score the latest."""
    compares_methods: bool = False
    """Whether global models are scored on the rows of personal ones, which skews and an adversary set apart."""


class AssignedRun(NamedTuple):
    """A run to train, and the directory that it is kept in."""

    config: Config
    path: Path


@dataclass(frozen=True)
class WorkAssignment:
    """Runs that advance together: the seeds of a trial, or one final run of a study."""

    runs: list[AssignedRun]
    scoring: Scoring | None = None
    """How to score a trial. It is None for a final run, which is evaluated in full and gets a report."""
    is_tuned: bool = False
    """Whether a search chose some of a final run's settings, which its ε does not cover."""
    finished_search: Path | None = None
    """The directory of a search whose page is written along with a final run's, so that pages are drawn in parallel."""


@dataclass(frozen=True)
class WorkReport:
    """How far an assignment has come, or how it ended."""

    status: str
    """running, complete, pruned, diverged or failed."""
    round: int = 0
    score: float | None = None
    """The score after `round`, if that round was evaluated."""
    error: str | None = None
    initial_score: float | None = None
    """The score of the untrained model. Only the report that a trial is complete has it."""


class Work(Protocol):
    """An assignment that has been handed out, as the search or the study follows it."""

    assignment: WorkAssignment

    def receive_report(self, report: WorkReport) -> bool:
        """Take a report from the running work, and return whether to stop it early."""
        ...

    def finish(self, report: WorkReport) -> None:
        """Record how the work ended."""
        ...


class Campaign(Protocol):
    """A search or a study, as a source of work."""

    @property
    def has_more(self) -> bool:
        """Whether work remains to be handed out, now or later."""
        ...

    def next_work(self) -> Work | None:
        """Return the next work that is ready, or None while all that remains waits on running work."""
        ...
