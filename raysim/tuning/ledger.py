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

from raysim.config.space import Dimension, Space
from raysim.runs.trials import (
    STUDY_NAME,
    Confirmation,
    TrialRecord,
    best_of,
    confirmation_key,
    open_storage,
    records_of,
)
from raysim.storage import usercode
from raysim.tuning.sampler import BayesianSampler, SeededSampler, startup_trials
from raysim.tuning.search_plan import Parameters, SearchPlan
from raysim.tuning.widening import Widening, widen_around


class Ledger:
    def __init__(self, plan: SearchPlan, path: Path) -> None:
        self._plan = plan
        self.maximize = plan.maximize
        # Optuna's successive halving is ASHA. Unlike Tune's, its rungs are in the storage and survive a kill.
        asha = optuna.pruners.SuccessiveHalvingPruner(plan.first_check, plan.settings.asha_factor)
        self._storage = open_storage(path)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=STUDY_NAME,
            direction="maximize" if self.maximize else "minimize",
            pruner=asha if plan.settings.asha else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        trials = self._study.get_trials(deepcopy=False)
        self._interrupted = [trial.number for trial in trials if trial.state == TrialState.RUNNING]
        self._begun = sum(trial.state != TrialState.WAITING for trial in trials)
        self.widened: dict[str, list[float]] = {}
        """The ends of each range that has widened. They are stored with the trial that first went there."""
        for trial in trials:
            self.widened |= trial.user_attrs.get("widened", {})
        self._renew_sampler()

    @property
    def has_more(self) -> bool:
        return bool(self._interrupted) or self._begun < self._plan.trials

    @property
    def space(self) -> Space:
        """The plan's space, with the ranges as wide as they now are."""
        first = self._plan.space
        return first | {key: replace(first[key], values=tuple(ends)) for key, ends in self.widened.items()}

    def trials(self) -> list[TrialRecord]:
        return records_of(self._study)

    def ask(self) -> optuna.Trial:
        """A trial that a kill cut short comes first, under its own number."""
        if self._interrupted:
            study_id = self._storage.get_study_id_from_name(STUDY_NAME)
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, self._interrupted.pop(0))
            return optuna.Trial(self._study, trial_id)
        if not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._enqueue_fixed_trial()
        self._begun += 1
        return self._study.ask()

    def _enqueue_fixed_trial(self) -> None:
        """Enqueue the next trial, unless it is the sampler's to choose."""
        plan = self._plan
        if self._begun < len(plan.starts):
            start = plan.starts[self._begun]
            self._enqueue(start.parameters, origin=start.origin)
        elif plan.settings.sampler == "grid":
            self._enqueue(plan.grid[self._begun])
        elif widening := self._next_widening():
            wider = {key: each for key, each in widening.space.items() if each != plan.space[key]}
            self.widened = {key: list(each.values) for key, each in wider.items()}
            self._renew_sampler()
            self._enqueue(widening.probe, origin="widening", widened=self.widened)

    def _next_widening(self) -> Widening | None:
        """Among the first few trials, a best one at an end says little."""
        ended = [trial for trial in self.trials() if trial.status != "running"]
        best = best_of(ended, self.maximize)
        if best is None or len(ended) < startup_trials(len(self.space)):
            return None
        return widen_around(self.decoded(best.parameters), self.space, self._plan)

    def _enqueue(self, point: Parameters, **notes: Any) -> None:
        """Optuna can hold no value outside a range, such as the base's 0 on a log scale, so that goes in a note."""
        space = self.space
        held = {}
        for key, value in point.items():
            if not space[key].holds(value):
                notes.setdefault("off_scale", {})[key] = value
            elif space[key].kind == "choice":
                held[key] = label_of(space[key].values[space[key].values.index(value)])
            else:
                held[key] = int(value) if space[key].whole else float(value)
        self._study.enqueue_trial(held, user_attrs=notes)

    def _renew_sampler(self) -> None:
        settings = self._plan.settings
        self._distributions = {key: _distribution(dimension) for key, dimension in self.space.items()}
        kind = BayesianSampler if settings.sampler == "bayesian" else SeededSampler
        self._study.sampler = kind(settings.seed, self._distributions)

    def parameters(self, trial: optuna.Trial) -> Parameters:
        known = trial.params | trial.user_attrs.get("off_scale", {})
        drawn = {}
        for key, each in self._distributions.items():
            if key in known:
                drawn[key] = known[key]
            elif isinstance(each, CategoricalDistribution):
                drawn[key] = trial.suggest_categorical(key, each.choices)
            elif isinstance(each, IntDistribution):
                drawn[key] = trial.suggest_int(key, each.low, each.high, log=each.log)
            elif isinstance(each, FloatDistribution):
                drawn[key] = trial.suggest_float(key, each.low, each.high, log=each.log)
        return self.decoded(drawn)

    def decoded(self, parameters: Parameters) -> Parameters:
        decoded = dict(parameters)
        for key, value in parameters.items():
            if (dimension := self._plan.space[key]).kind == "choice":
                decoded[key] = next(choice for choice in dimension.values if label_of(choice) == value)
        return decoded

    def is_weak(self, trial: optuna.Trial, round_number: int, score: float) -> bool:
        trial.report(score, round_number)
        # Asking is what enters a score at a check, so it is done for the starting points too.
        if trial.should_prune() and trial.user_attrs.get("origin") not in ("base", "start_with"):
            # Optuna judges a trial once at each check, and would let it pass when it comes by again after a kill.
            trial.set_user_attr("is_weak_from", round_number)
        return bool(round_number >= trial.user_attrs.get("is_weak_from", math.inf))

    def keep_confirmation(self, trial_number: int, confirmation: Confirmation) -> None:
        self._study.set_user_attr(confirmation_key(trial_number), asdict(confirmation))

    def tell(self, trial: optuna.Trial, status: str, score: float | None, **notes: Any) -> None:
        for name, value in {"status": status, **notes}.items():
            if value is not None:
                trial.set_user_attr(name, value)
        if status in ("complete", "diverged"):
            self._study.tell(trial, score if status == "complete" else self._worst_score())
        else:
            self._study.tell(trial, state=TrialState.PRUNED if status == "pruned" else TrialState.FAIL)

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def _worst_score(self) -> float:
        if self._plan.metric == "accuracy" and self.maximize:
            return 0.0
        return -sys.float_info.max if self.maximize else sys.float_info.max


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.kind == "choice":
        return CategoricalDistribution(list(dict.fromkeys(map(label_of, dimension.values))))
    low, high = dimension.values
    is_log = dimension.kind == "log"
    return IntDistribution(int(low), int(high), is_log) if dimension.whole else FloatDistribution(low, high, is_log)


def label_of(choice: Any) -> Any:
    """Return a choice as it is stored: itself if it is a number or a text, and else a description of it."""
    if choice is None or isinstance(choice, bool | str):
        return choice
    if isinstance(choice, Real):
        return int(choice) if isinstance(choice, Integral) else float(choice)
    return str(choice) if isinstance(choice, list | tuple | dict) else usercode.describe(choice)
