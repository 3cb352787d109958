"""A search's trials, kept in Optuna's own storage so that a killed search loses none."""

import math
import sys
from dataclasses import asdict, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from raysim.config.space import Dimension, Parameters, Space
from raysim.runs.trials import (
    STUDY_NAME,
    Confirmation,
    TrialRecord,
    find_leading_trial,
    list_trial_records,
    make_confirmation_key,
)
from raysim.storage import usercode
from raysim.tuning.buffered_storage import BufferedStorage
from raysim.tuning.sampler import BayesianSampler, SeededSampler, count_startup_trials
from raysim.tuning.search_plan import SearchPlan
from raysim.tuning.widening import Widening, widen_around


class TrialStore:
    """Chooses each trial's values and records its outcome, by Optuna's `ask` and `tell`."""

    def __init__(self, plan: SearchPlan, path: Path) -> None:
        self._plan = plan
        self._maximize = plan.maximize
        # Optuna's successive halving is ASHA. Unlike Tune's, its rungs are in the storage and survive a kill.
        asha = optuna.pruners.SuccessiveHalvingPruner(plan.first_check, plan.settings.asha_factor)
        self._storage = BufferedStorage(path)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=STUDY_NAME,
            direction="maximize" if self._maximize else "minimize",
            pruner=asha if plan.settings.asha else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self._storage.save()
        trials = self._study.get_trials(deepcopy=False)
        self._interrupted_numbers = [trial.number for trial in trials if trial.state == TrialState.RUNNING]
        self._begun_count = sum(trial.state != TrialState.WAITING for trial in trials)
        self.widened: dict[str, list[float]] = {}
        """The ends of each range that has widened. They are stored with the trial that first went there."""
        for trial in trials:
            self.widened |= trial.user_attrs.get("widened", {})
        self._renew_sampler()

    @property
    def has_more(self) -> bool:
        """Whether `ask` has another trial to give."""
        return bool(self._interrupted_numbers) or self._begun_count < self._plan.trials

    @property
    def space(self) -> Space:
        """The plan's space, with the ranges as wide as they now are."""
        first = self._plan.space
        return first | {key: replace(first[key], values=tuple(ends)) for key, ends in self.widened.items()}

    def read_trials(self) -> list[TrialRecord]:
        return list_trial_records(self._study)

    def ask(self) -> optuna.Trial:
        """Begin the next trial. One that a kill cut short comes first, under its own number."""
        if self._interrupted_numbers:
            number = self._interrupted_numbers.pop(0)
            study_id = self._storage.get_study_id_from_name(STUDY_NAME)
            return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))
        if not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._enqueue_fixed_trial()
        self._begun_count += 1
        return self._study.ask()

    def _enqueue_fixed_trial(self) -> None:
        """Enqueue the next trial, unless it is the sampler's to choose."""
        plan = self._plan
        if self._begun_count < len(plan.starts):
            start = plan.starts[self._begun_count]
            self._enqueue(start.parameters, origin=start.origin)
        elif plan.settings.sampler == "grid":
            self._enqueue(plan.grid[self._begun_count])
        elif widening := self._find_widening():
            self.widened = {
                key: list(dimension.values) for key, dimension in widening.space.items() if dimension != plan.space[key]
            }
            self._renew_sampler()
            self._enqueue(widening.probe, origin="widening", widened=self.widened)

    def _find_widening(self) -> Widening | None:
        ended = [trial for trial in self.read_trials() if trial.status != "running"]
        best = find_leading_trial(ended, self._maximize)
        # Among the first few trials, a best one at an end says little.
        if best is None or len(ended) < count_startup_trials(len(self.space)):
            return None
        return widen_around(decode_parameters(best.parameters, self._plan.space), self.space, self._plan)

    def _enqueue(self, point: Parameters, **notes: Any) -> None:
        space = self.space
        parameters = {}
        for key, value in point.items():
            dimension = space[key]
            if not dimension.holds(value):
                # Optuna can hold no value outside a range, such as the base's 0 on a log scale.
                notes.setdefault("off_scale", {})[key] = value
            elif dimension.kind == "choice":
                # The space's own choice is stored, which may be 1.0 where the point has 1.
                parameters[key] = _encode_choice(dimension.values[dimension.values.index(value)])
            else:
                parameters[key] = int(value) if dimension.whole else float(value)
        self._study.enqueue_trial(parameters, user_attrs=notes)

    def _renew_sampler(self) -> None:
        """Give the study a sampler over the space as it now is."""
        settings = self._plan.settings
        self._distributions = {key: _make_distribution(dimension) for key, dimension in self.space.items()}
        sampler_class = BayesianSampler if settings.sampler == "bayesian" else SeededSampler
        self._study.sampler = sampler_class(settings.seed, self._distributions)

    def draw_parameters(self, trial: optuna.Trial) -> Parameters:
        """Return a trial's value of each searched key. The sampler draws those that it does not have yet."""
        known = trial.params | trial.user_attrs.get("off_scale", {})
        parameters = {
            key: known[key] if key in known else _suggest_value(trial, key, distribution)
            for key, distribution in self._distributions.items()
        }
        self._storage.save()
        return decode_parameters(parameters, self._plan.space)

    def should_prune(self, trial: optuna.Trial, round_number: int, score: float) -> bool:
        """Record a trial's score after a round, and tell whether ASHA stops it."""
        trial.report(score, round_number)
        # Asking is what enters a score at a check, so it is done for the starting points too.
        if trial.should_prune() and trial.user_attrs.get("origin") not in ("base", "start_with"):
            # Optuna judges a trial once at each check, and would let it pass when it comes by again after a kill.
            trial.set_user_attr("is_weak_from", round_number)
        return bool(round_number >= trial.user_attrs.get("is_weak_from", math.inf))

    def save_confirmation(self, trial_number: int, confirmation: Confirmation) -> None:
        self._study.set_user_attr(make_confirmation_key(trial_number), asdict(confirmation))
        self._storage.save()

    def tell(self, trial: optuna.Trial, status: str, score: float | None, **notes: Any) -> None:
        """Record how a trial ended. The sampler sees a diverged one as complete, with the worst score."""
        for name, value in {"status": status, **notes}.items():
            if value is not None:
                trial.set_user_attr(name, value)
        if status == "complete":
            self._study.tell(trial, score)
        elif status == "diverged":
            self._study.tell(trial, self._worst_score)
        else:
            self._study.tell(trial, state=TrialState.PRUNED if status == "pruned" else TrialState.FAIL)
        self._storage.save()

    def close(self) -> None:
        self._storage.close()

    @property
    def _worst_score(self) -> float:
        if self._plan.metric == "accuracy" and self._maximize:
            return 0.0
        return -sys.float_info.max if self._maximize else sys.float_info.max


def decode_parameters(stored: Parameters, space: Space) -> Parameters:
    """Return stored parameters with the choices themselves in place of their descriptions, as for a list or a class."""
    parameters = dict(stored)
    for key, value in stored.items():
        if key in space and space[key].kind == "choice":
            parameters[key] = next((choice for choice in space[key].values if _encode_choice(choice) == value), value)
    return parameters


def _encode_choice(choice: Any) -> Any:
    """Return a choice as it is stored: itself if it is a number or a text, and else a description of it."""
    if choice is None or isinstance(choice, bool | str):
        return choice
    if isinstance(choice, Real):
        return int(choice) if isinstance(choice, Integral) else float(choice)
    return str(choice) if isinstance(choice, list | tuple | dict) else usercode.describe_choice(choice)


def _make_distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.kind == "choice":
        return CategoricalDistribution(list(dict.fromkeys(map(_encode_choice, dimension.values))))
    low, high = dimension.values
    is_log = dimension.kind == "log"
    return IntDistribution(int(low), int(high), is_log) if dimension.whole else FloatDistribution(low, high, is_log)


def _suggest_value(trial: optuna.Trial, key: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(key, distribution.low, distribution.high, log=distribution.log)
    assert isinstance(distribution, FloatDistribution)
    return trial.suggest_float(key, distribution.low, distribution.high, log=distribution.log)
