"""A search in progress: it hands out trials, hears their scores, and writes its results."""

import shutil
import time
from pathlib import Path
from typing import Any

import optuna

from raysim.config import yaml_io
from raysim.config.search_schema import SearchSpec
from raysim.config.space import parse_space
from raysim.config.specs import dump_spec
from raysim.core.errors import ConfigError, RaysimError, brief
from raysim.core.files import write_atomically, write_csv
from raysim.runs.directory import SearchDirectory
from raysim.runs.trials import Confirmation, TrialRecord, best_of
from raysim.tuning.confirmation import WinnerRule
from raysim.tuning.ledger import Ledger
from raysim.tuning.search_plan import Parameters, SearchPlan
from raysim.tuning.work import Assignment, News, Scoring, Work


def create_search(directory: SearchDirectory, plan: SearchPlan, concurrency: Any, **record: Any) -> None:
    """Replaces a search that is there."""
    directory.create({directory.spec_file.name: spec_text(plan, concurrency)}, _facts(plan) | record, overwrite=True)


def open_search(directory: SearchDirectory, plan: SearchPlan, concurrency: Any) -> "SearchCampaign":
    """Begin a search or go on with it. One that has begun keeps its space, whatever the defaults have become."""
    if not directory.record_file.exists():
        create_search(directory, plan, concurrency)
        return SearchCampaign(directory, plan)
    stored_space = directory.settings()["space"]
    if not plan.settings.space or stored_space.keys() != plan.space.keys():
        plan = plan.over(parse_space(stored_space, directory.path))
    directory.write_settings(spec_text(plan, concurrency))
    return SearchCampaign(directory, plan)


def spec_text(plan: SearchPlan, concurrency: Any) -> str:
    """With the space spelled out, so that a later release's defaults cannot change it."""
    settings = {name: getattr(plan.settings, name) for name in type(plan.settings).model_fields}
    settings |= {"base": plan.base, "tune_on": plan.tune_on, "trials": plan.trials, "concurrency": concurrency}
    settings["start_with"] = [
        {key: value for key, value in entry.items() if key in plan.space} for entry in plan.start_with
    ]
    return dump_spec(SearchSpec(**settings | {"space": {key: each.to_dict() for key, each in plan.space.items()}}))


def _facts(plan: SearchPlan) -> dict[str, Any]:
    facts = {"metric": plan.metric, "maximize": plan.maximize, "holds_out_validation": plan.holds_out_validation}
    facts["space_origin"] = "user" if plan.settings.space else "default"
    return facts | {"is_private": plan.trial_config({})[0].privacy.is_on}


class SearchCampaign:
    def __init__(self, directory: SearchDirectory, plan: SearchPlan) -> None:
        self.directory, self.plan = directory, plan
        self.ledger = Ledger(plan, directory.storage)
        self.live: dict[int, _Trial | _ConfirmingRun] = {}
        """By trial number, the trials and the confirming runs that are under way."""
        self.trials: list[TrialRecord] = self.ledger.trials()
        objective = plan.settings.objective
        mode = "max" if self.ledger.maximize else "min"
        round_choice = mode if objective.over == "best" else None
        self.scoring = Scoring(objective.split, plan.metric, round_choice, "algorithm.name" in plan.space)
        self.rule = WinnerRule(plan.settings.confirm, plan.maximize, len(plan.settings.seeds or [0]))

    @property
    def has_more(self) -> bool:
        if self.ledger.has_more:
            return True
        # What is under way decides which trials are confirmed next.
        return bool(self.rule.count and (self.live or self._unconfirmed()))

    @property
    def is_done(self) -> bool:
        return not (self.has_more or self.live)

    @property
    def best(self) -> TrialRecord | None:
        """The winner, or until there is one the trial that leads."""
        return self.rule.winner(self.trials) if self.is_done else best_of(self.trials, self.ledger.maximize)

    @property
    def confirmations(self) -> dict[int, Confirmation]:
        """By trial number, the confirming runs that have ended."""
        return {trial.number: trial.confirmation for trial in self.trials if trial.confirmation}

    def next_work(self) -> Work | None:
        return self._next_trial() or self._next_confirming_run()

    def _unconfirmed(self) -> list[TrialRecord]:
        return [trial for trial in self.rule.finalists(self.trials) if not trial.confirmation]

    def _next_confirming_run(self) -> Work | None:
        if any(trial.status == "running" for trial in self.trials):
            return None
        waiting = [trial for trial in self._unconfirmed() if trial.number not in self.live]
        if not waiting:
            return None
        trial = waiting[0]
        config = self.plan.trial_config(self.ledger.decoded(trial.parameters))[0]
        config = config.model_copy(update={"seed": self.plan.confirmation_seed})
        runs = [(config, self.folder_of(trial.number) / f"seed-{config.seed}")]
        self.live[trial.number] = _ConfirmingRun(self, trial, Assignment(runs, self.scoring))
        return self.live[trial.number]

    def _next_trial(self) -> Work | None:
        while self.ledger.has_more:
            trial = self.ledger.ask()
            try:
                configs = self.plan.trial_configs(self.ledger.parameters(trial))
            except ConfigError as error:  # values that are each allowed, but not together
                self.ledger.tell(trial, "failed", None, error=str(error))
                continue
            finally:
                self.trials = self.ledger.trials()
            runs = [(config, self.folder_of(trial.number) / f"seed-{config.seed}") for config in configs]
            self.live[trial.number] = _Trial(self, trial, Assignment(runs, self.scoring))
            return self.live[trial.number]
        return None

    def folder_of(self, trial_number: int) -> Path:
        return self.directory.unfinished / f"trial-{trial_number}"

    def retire(self, trial_number: int) -> None:
        """Write the results with those of a trial or a confirming run that has ended, and delete its runs."""
        del self.live[trial_number]
        self.write_tables()
        shutil.rmtree(self.folder_of(trial_number), ignore_errors=True)

    def write_tables(self) -> None:
        self.trials = self.ledger.trials()
        keys = list(self.plan.space)
        rows = (
            [t.number, t.status, t.score, *map(t.parameters.get, keys), t.rounds, t.seconds, brief(t.error)]
            for t in self.trials
        )
        write_csv(self.directory.trials_file, ["trial", "status", "score", *keys, "rounds", "seconds", "error"], rows)
        if self.confirmations:
            confirming_runs = (
                [number, each.seed, each.status, each.score, each.mean, each.rounds, brief(each.error)]
                for number, each in self.confirmations.items()
            )
            write_csv(self.directory.confirmations_file, self.directory.CONFIRMATION_COLUMNS, confirming_runs)
        if self.ledger.widened != self.directory.record().get("widened", {}):
            self.directory.update_record(widened=self.ledger.widened)
        if best := self.best:
            config = self.plan.best_config(self.ledger.decoded(best.parameters))
            write_atomically(self.directory.best_file, yaml_io.dump(config.to_dict()))
        self.directory.push()

    def conclude(self) -> Parameters:
        """Write the results, and return the best parameters."""
        self.write_tables()
        self.ledger.close()
        if best := self.best:
            chosen: dict[str, Any] = {"trial": best.number, "score": best.score, "parameters": best.parameters}
            chosen["confirmation"] = best.confirmation.status if best.confirmation else None
            self.directory.update_record(status="finished", best=chosen, error=None)
            self.directory.push()
            return self.ledger.decoded(best.parameters)
        cause = f"All {len(self.trials)} trials failed or diverged. The first cause: {self.trials[0].error}"
        self.directory.update_record(status="failed", error=cause)
        raise RaysimError(cause)

    def tidy(self) -> None:
        """Call once no trial's process is left."""
        if self.is_done:
            shutil.rmtree(self.directory.unfinished, ignore_errors=True)


class _Trial:
    def __init__(self, search: SearchCampaign, trial: optuna.Trial, assignment: Assignment) -> None:
        self.assignment = assignment
        self.round = 0
        self._search, self._trial, self._began = search, trial, time.monotonic()

    def hear(self, news: News) -> bool:
        self.round = news.round
        return news.score is not None and self._search.ledger.is_weak(self._trial, news.round, news.score)

    def finish(self, news: News) -> None:
        search, seconds = self._search, round(time.monotonic() - self._began, 2)
        if news.status == "complete" and news.score is not None:
            self._trial.report(news.score, news.round)
        search.ledger.tell(self._trial, news.status, news.score, rounds=news.round, seconds=seconds, error=news.error)
        search.retire(self._trial.number)


class _ConfirmingRun:
    def __init__(self, search: SearchCampaign, trial: TrialRecord, assignment: Assignment) -> None:
        self.assignment = assignment
        self.round = 0
        self._search = search
        self._trial = trial

    def hear(self, news: News) -> bool:
        self.round = news.round
        return False

    def finish(self, news: News) -> None:
        search = self._search
        confirmation = search.rule.judge(self._trial, search.plan.confirmation_seed, news)
        search.ledger.keep_confirmation(self._trial.number, confirmation)
        search.retire(self._trial.number)
