"""What passes between a search or a study, Ray Tune, and the process that trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from raysim.config.schema import Config


@dataclass(frozen=True)
class Scoring:
    split: str
    metric: str
    best_of: str | None
    """`max` or `min` to score the best evaluated round; None for the latest."""
    compares_methods: bool = False
    """Whether global models are scored on the rows of personal ones, which skews and an adversary set apart."""


@dataclass(frozen=True)
class Assignment:
    """Runs that advance together: the seeds of a trial, or one final run of a study."""

    runs: list[tuple[Config, Path]]
    scoring: Scoring | None = None
    """None for a final run, which is evaluated in full and gets a report."""
    is_tuned: bool = False
    """Whether a search chose some of a final run's settings, which its ε does not cover."""


@dataclass(frozen=True)
class News:
    status: str
    """running, complete, pruned, diverged or failed."""
    round: int = 0
    score: float | None = None
    """Of `round`, if that was evaluated."""
    error: str | None = None
    initial_score: float | None = None
    """Of round 0. Only the news that a trial is complete has it."""


class Work(Protocol):
    assignment: Assignment

    def hear(self, news: News) -> bool:
        """Take a report from the running work. Returns whether to stop it."""
        ...

    def finish(self, news: News) -> None: ...


class Campaign(Protocol):
    """A search or a study."""

    @property
    def has_more(self) -> bool:
        """Whether work remains to be handed out, now or later."""
        ...

    def next_work(self) -> Work | None:
        """None while all that remains waits on running work."""
        ...
