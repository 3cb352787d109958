"""Reading a search's trials from Optuna's storage."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, median
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from raysim.core.errors import DataError

STUDY_NAME = "raysim"


@dataclass(frozen=True)
class Confirmation:
    """A good trial's run on another seed."""

    seed: int
    status: str
    """complete, collapsed, diverged or failed."""
    rounds: int
    score: float | None = None
    mean: float | None = None
    """The mean score over the trial's own seeds and this one."""
    error: str | None = None

    @property
    def broke_down(self) -> bool:
        return self.status in ("collapsed", "diverged")


def confirmation_key(trial_number: int) -> str:
    """Return where the study's attributes hold a confirmation. Optuna lets nothing change a finished trial."""
    return f"confirmation-{trial_number}"


@dataclass(frozen=True)
class TrialRecord:
    number: int
    status: str
    """running, complete, pruned, diverged or failed."""
    score: float | None
    parameters: dict[str, Any]
    """As Optuna holds them: a choice that is not a number or a text is described in words."""
    curve: dict[int, float]
    rounds: int
    seconds: float | None
    error: str | None
    origin: str = "sampler"
    """base, start_with, widening or sampler."""
    confirmation: Confirmation | None = None

    @classmethod
    def of(cls, trial: FrozenTrial, study_notes: Mapping[str, Any]) -> "TrialRecord":
        notes = trial.user_attrs
        confirmation = study_notes.get(confirmation_key(trial.number))
        return cls(
            trial.number,
            notes.get("status", "failed") if trial.state.is_finished() else "running",
            trial.value,
            trial.params | notes.get("off_scale", {}),
            trial.intermediate_values,
            notes.get("rounds", trial.last_step or 0),
            notes.get("seconds"),
            notes.get("error"),
            notes.get("origin", "sampler"),
            Confirmation(**confirmation) if confirmation else None,
        )


def open_storage(path: Path) -> optuna.storages.RDBStorage:
    try:
        return optuna.storages.RDBStorage(URL.create("sqlite", database=str(path)).render_as_string())
    except (SQLAlchemyError, RuntimeError) as error:
        raise DataError(f"{path} cannot be opened: {str(error).splitlines()[0]}") from None


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            # A resumed trial reports its first rounds again.
            warnings.filterwarnings("ignore", message="The reported value is ignored")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def read_trials(path: Path) -> tuple[list[TrialRecord], dict[str, float]]:
    """The stored trials, and the importance of each parameter where enough trials differ to tell."""
    if not path.exists():
        return [], {}
    with quiet_optuna():
        storage = open_storage(path)
        study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        records = records_of(study)
        # Ranges only ever widen, so the latest hold every trial.
        latest = {key: each for trial in study.get_trials(deepcopy=False) for key, each in trial.distributions.items()}
        copy = ranked_copy(study, latest)
        storage.engine.dispose()
        can_tell = len({trial.value for trial in copy.trials}) > 3 and len(latest) > 1
        return records, optuna.importance.get_param_importances(copy) if can_tell else {}


def records_of(study: optuna.Study) -> list[TrialRecord]:
    notes = study.user_attrs
    begun = [trial for trial in study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]
    return [TrialRecord.of(trial, notes) for trial in begun]


def ranked(trials: Sequence[TrialRecord], maximize: bool) -> list[TrialRecord]:
    """Return the trials that have a score, best first. Pruned ones follow the complete ones, furthest first."""
    sign = -1 if maximize else 1
    complete = [trial for trial in trials if trial.status == "complete"]
    pruned = [trial for trial in trials if trial.status == "pruned"]
    complete.sort(key=lambda trial: sign * (trial.score or 0))
    pruned.sort(key=lambda trial: (-trial.rounds, sign * (trial.score or 0)))
    return complete + pruned


def best_of(trials: Sequence[TrialRecord], maximize: bool) -> TrialRecord | None:
    """Return the trial that leads by its own score, before any is confirmed."""
    return next(iter(ranked(trials, maximize)), None)


def ranked_copy(study: optuna.Study, space: dict[str, BaseDistribution]) -> optuna.Study:
    """Return the trials that have ended as complete ones in this space, scored by the normal quantile of their rank."""
    trials = study.get_trials(deepcopy=False)
    estimates = estimated_scores(trials, study.direction == optuna.study.StudyDirection.MAXIMIZE)
    copy = optuna.create_study(direction="maximize")
    ordered = sorted(estimates.values())
    for trial in trials:
        estimate = estimates.get(trial.number)
        if estimate is not None and trial.params.keys() == space.keys():
            score = NormalDist().inv_cdf((ordered.index(estimate) + ordered.count(estimate) / 2) / len(ordered))
            copy.add_trial(create_trial(params=trial.params, distributions=space, value=score))
    return copy


def estimated_scores(trials: list[FrozenTrial], maximize: bool) -> dict[int, float]:
    """By trial number, with higher meaning better.

    A pruned trial is taken to gain what finished trials typically gained from its last round on, but never to
    reach the best. One that diverged or failed is below all others.
    """
    sign = 1 if maximize else -1
    outcomes = {trial.number: trial.user_attrs.get("status") for trial in trials if trial.state.is_finished()}
    finals = {t.number: sign * t.value for t in trials if outcomes.get(t.number) == "complete" and t.value is not None}
    estimates = {number: finals.get(number, float("-inf")) for number in outcomes}
    for trial in trials:
        if outcomes.get(trial.number) == "pruned" and (step := trial.last_step) is not None:
            gains = [
                finals[other.number] - sign * other.intermediate_values[step]
                for other in trials
                if other.number in finals and step in other.intermediate_values
            ]
            estimates[trial.number] = sign * trial.intermediate_values[step] + median(gains or [0])
    ceiling = max(finals.values(), default=float("inf"))
    return {n: value if n in finals else min(value, ceiling - 1e-9) for n, value in estimates.items()}
