"""A search's trials, kept in Optuna's own storage so that a killed search loses none."""

import sys
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from raysim.config.space import Dimension
from raysim.runs.trials import STUDY_NAME, TrialRecord, open_storage, records_of
from raysim.storage import usercode
from raysim.tuning.sampler import BayesianSampler, SeededSampler
from raysim.tuning.search_plan import Parameters, SearchPlan


class Ledger:
    def __init__(self, plan: SearchPlan, path: Path) -> None:
        self._plan, self.maximize, settings = plan, plan.maximize, plan.settings
        self._distributions = {key: _distribution(dimension) for key, dimension in plan.space.items()}
        kind = BayesianSampler if settings.sampler == "bayesian" else SeededSampler
        # Optuna's successive halving is ASHA. Unlike Tune's, its rungs are in the storage and survive a kill.
        asha = optuna.pruners.SuccessiveHalvingPruner(plan.first_check, settings.asha_factor)
        self._storage = open_storage(path)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=STUDY_NAME,
            direction="maximize" if self.maximize else "minimize",
            sampler=kind(settings.seed, self._distributions),
            pruner=asha if settings.asha else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        trials = self._study.get_trials(deepcopy=False)
        self._interrupted = [trial.number for trial in trials if trial.state == TrialState.RUNNING]
        self._begun = sum(trial.state != TrialState.WAITING for trial in trials)

    @property
    def has_more(self) -> bool:
        return bool(self._interrupted) or self._begun < self._plan.trials

    def trials(self) -> list[TrialRecord]:
        return records_of(self._study)

    def ask(self) -> optuna.Trial:
        """A trial that a kill cut short comes first, under its own number."""
        if self._interrupted:
            study_id = self._storage.get_study_id_from_name(STUDY_NAME)
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, self._interrupted.pop(0))
            return optuna.Trial(self._study, trial_id)
        if self._plan.settings.sampler == "grid":
            point = self._plan.grid[self._begun]
            self._study.enqueue_trial({key: _label(value) for key, value in point.items()}, skip_if_exists=True)
        self._begun += 1
        return self._study.ask()

    def parameters(self, trial: optuna.Trial) -> Parameters:
        drawn = {}
        for key, each in self._distributions.items():
            if isinstance(each, CategoricalDistribution):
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
                decoded[key] = next(choice for choice in dimension.values if _label(choice) == value)
        return decoded

    def is_weak(self, trial: optuna.Trial, round_number: int, score: float) -> bool:
        trial.report(score, round_number)
        return trial.should_prune()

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
        return CategoricalDistribution(list(dict.fromkeys(map(_label, dimension.values))))
    low, high = dimension.values
    is_log = dimension.kind == "log"
    return IntDistribution(int(low), int(high), is_log) if dimension.whole else FloatDistribution(low, high, is_log)


def _label(choice: Any) -> Any:
    if choice is None or isinstance(choice, bool | str):
        return choice
    if isinstance(choice, Real):
        return int(choice) if isinstance(choice, Integral) else float(choice)
    return str(choice) if isinstance(choice, list | tuple | dict) else usercode.describe(choice)
