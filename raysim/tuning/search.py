"""A search in progress: it hands out trials, takes their scores, and writes its results."""

import shutil
import time
from pathlib import Path
from typing import Any

import optuna

from raysim.config import yaml_io
from raysim.config.overriding import override
from raysim.config.schema import Config
from raysim.config.search_schema import SearchSpec
from raysim.config.space import Parameters, parse_space
from raysim.config.specs import dump_spec
from raysim.core.errors import ConfigError, RaysimError, shorten_message
from raysim.core.files import write_atomically, write_csv
from raysim.runs.directory import SearchDirectory
from raysim.runs.trials import Confirmation, TrialRecord, find_leading_trial
from raysim.tuning.confirmation import WinnerRule
from raysim.tuning.search_plan import SearchPlan
from raysim.tuning.trial_store import TrialStore, decode_parameters
from raysim.tuning.work import AssignedRun, Scoring, Work, WorkAssignment, WorkReport


def create_search(directory: SearchDirectory, plan: SearchPlan, concurrency: Any, **extra_record: Any) -> None:
    """Create a search's directory, with its settings and its record. A search that is there is replaced."""
    record = {
        "metric": plan.metric,
        "maximize": plan.maximize,
        "holds_out_validation": plan.holds_out_validation,
        "space_origin": "user" if plan.settings.space else "default",
        "is_private": plan.build_trial_config({}).privacy.is_on,
    }
    files = {directory.spec_file.name: dump_search_spec(plan, concurrency)}
    directory.create(files, record | extra_record, overwrite=True)


def open_search(directory: SearchDirectory, plan: SearchPlan, concurrency: Any) -> "SearchCampaign":
    """Begin a search or go on with it. One that has begun keeps its space, whatever the defaults have become."""
    if not directory.record_file.exists():
        create_search(directory, plan, concurrency)
        return SearchCampaign(directory, plan)
    stored_space = directory.settings()["space"]
    if not plan.settings.space or stored_space.keys() != plan.space.keys():
        plan = plan.with_space(parse_space(stored_space, directory.path))
    directory.write_settings(dump_search_spec(plan, concurrency))
    return SearchCampaign(directory, plan)


def dump_search_spec(plan: SearchPlan, concurrency: Any) -> str:
    """Return `search.yaml`. Its space is spelled out, so that a later release's defaults cannot change it."""
    settings = {name: getattr(plan.settings, name) for name in type(plan.settings).model_fields}
    settings |= {"base": plan.base, "tune_on": plan.tune_on, "trials": plan.trials, "concurrency": concurrency}
    settings["start_with"] = [
        {key: value for key, value in entry.items() if key in plan.space} for entry in plan.start_with
    ]
    settings["space"] = {key: dimension.to_dict() for key, dimension in plan.space.items()}
    return dump_spec(SearchSpec(**settings))


class SearchCampaign:
    """Hands out a search's trials, and then the runs that confirm the best of them on another seed."""

    def __init__(self, directory: SearchDirectory, plan: SearchPlan) -> None:
        self.directory = directory
        self.plan = plan
        self.store = TrialStore(plan, directory.storage)
        self.running: dict[int, _RunningTrial | _ConfirmingRun] = {}
        """By trial number, the trials and the confirming runs that are under way."""
        self.trials: list[TrialRecord] = self.store.read_trials()
        objective = plan.settings.objective
        mode = "max" if plan.maximize else "min"
        self.scoring = Scoring(
            objective.split,
            plan.metric,
            best_of=mode if objective.over == "best" else None,
            compares_methods="algorithm.name" in plan.space,
        )
        self.rule = WinnerRule(plan.settings.confirm, plan.maximize, len(plan.settings.seeds or [0]))
        self._written_best: int | None = None
        """The number of the trial whose config is in `best.yaml`."""

    @property
    def has_more(self) -> bool:
        if self.store.has_more:
            return True
        # What is under way decides which trials are confirmed next.
        return bool(self.rule.count and (self.running or self._list_unconfirmed()))

    @property
    def is_done(self) -> bool:
        return not (self.has_more or self.running)

    @property
    def best(self) -> TrialRecord | None:
        """The winner, or until there is one the trial that leads."""
        return (
            self.rule.choose_winner(self.trials)
            if self.is_done
            else find_leading_trial(self.trials, self.rule.maximize)
        )

    @property
    def confirmations(self) -> dict[int, Confirmation]:
        """By trial number, the confirming runs that have ended."""
        return {trial.number: trial.confirmation for trial in self.trials if trial.confirmation}

    # Handing out work

    def next_work(self) -> Work | None:
        return self._start_trial() or self._start_confirming_run()

    def _start_trial(self) -> Work | None:
        while self.store.has_more:
            trial = self.store.ask()
            try:
                configs = self.plan.build_trial_configs(self.store.draw_parameters(trial))
            except ConfigError as error:  # values that are each allowed, but not together
                self.store.tell(trial, "failed", None, error=str(error))
                continue
            finally:
                self.trials = self.store.read_trials()
            work = _RunningTrial(self, trial, self._assign_runs(trial.number, configs))
            self.running[trial.number] = work
            return work
        return None

    def _start_confirming_run(self) -> Work | None:
        if any(trial.status == "running" for trial in self.trials):
            return None
        trial = next((trial for trial in self._list_unconfirmed() if trial.number not in self.running), None)
        if trial is None:
            return None
        config = self.plan.build_trial_config(self._decode_parameters(trial))
        config = override(config, {"seed": self.plan.confirmation_seed})
        work = _ConfirmingRun(self, trial, self._assign_runs(trial.number, [config]))
        self.running[trial.number] = work
        return work

    def _list_unconfirmed(self) -> list[TrialRecord]:
        return [trial for trial in self.rule.choose_finalists(self.trials) if not trial.confirmation]

    def _assign_runs(self, trial_number: int, configs: list[Config]) -> WorkAssignment:
        folder = self._get_trial_folder(trial_number)
        return WorkAssignment([AssignedRun(config, folder / f"seed-{config.seed}") for config in configs], self.scoring)

    def _get_trial_folder(self, trial_number: int) -> Path:
        return self.directory.unfinished / f"trial-{trial_number}"

    def _decode_parameters(self, trial: TrialRecord) -> Parameters:
        return decode_parameters(trial.parameters, self.plan.space)

    # Writing results

    def end_work(self, trial_number: int) -> None:
        """Write the results with those of a trial or a confirming run that has ended, and delete its runs."""
        del self.running[trial_number]
        self._write_results()
        shutil.rmtree(self._get_trial_folder(trial_number), ignore_errors=True)

    def conclude(self) -> Parameters:
        """Write the results, and return the best parameters. Raise an error if no trial has a score."""
        self._write_results()
        self.store.close()
        best = self.best
        if best is None:
            cause = f"All {len(self.trials)} trials failed or diverged. The first cause: {self.trials[0].error}"
            self.directory.update_record(status="failed", error=cause)
            raise RaysimError(cause)
        winner = {
            "trial": best.number,
            "score": best.score,
            "parameters": best.parameters,
            "confirmation": best.confirmation.status if best.confirmation else None,
        }
        self.directory.update_record(status="finished", best=winner, error=None)
        self.directory.push()
        return self._decode_parameters(best)

    def delete_scratch_runs(self) -> None:
        """Delete what is left of the trials' runs, if the search is done. Call it once no trial's process is left."""
        if self.is_done:
            shutil.rmtree(self.directory.unfinished, ignore_errors=True)

    def _write_results(self) -> None:
        self.trials = self.store.read_trials()
        self._write_trials_csv()
        if self.confirmations:
            self._write_confirmations_csv()
        if self.store.widened != self.directory.record().get("widened", {}):
            self.directory.update_record(widened=self.store.widened)
        best = self.best
        if best and best.number != self._written_best:
            config = self.plan.best_config(self._decode_parameters(best))
            write_atomically(self.directory.best_file, yaml_io.dump(config.to_dict()))
            self._written_best = best.number
        self.directory.push_in_background()

    def _write_trials_csv(self) -> None:
        keys = list(self.plan.space)
        rows = []
        for trial in self.trials:
            values = [trial.parameters.get(key) for key in keys]
            rows.append(
                [
                    trial.number,
                    trial.status,
                    trial.score,
                    *values,
                    trial.rounds,
                    trial.seconds,
                    shorten_message(trial.error),
                ]
            )
        write_csv(self.directory.trials_file, ["trial", "status", "score", *keys, "rounds", "seconds", "error"], rows)

    def _write_confirmations_csv(self) -> None:
        rows = [
            [number, run.seed, run.status, run.score, run.mean, run.rounds, shorten_message(run.error)]
            for number, run in self.confirmations.items()
        ]
        write_csv(self.directory.confirmations_file, self.directory.CONFIRMATION_COLUMNS, rows)


class _RunningTrial:
    """The `Work` of a trial, which ASHA may stop early."""

    def __init__(self, search: SearchCampaign, trial: optuna.Trial, assignment: WorkAssignment) -> None:
        self.assignment = assignment
        self.round = 0
        self._search = search
        self._trial = trial
        self._start_time = time.monotonic()

    def receive_report(self, report: WorkReport) -> bool:
        self.round = report.round
        return report.score is not None and self._search.store.should_prune(self._trial, report.round, report.score)

    def finish(self, report: WorkReport) -> None:
        seconds = round(time.monotonic() - self._start_time, 2)
        if report.status == "complete" and report.score is not None:
            self._trial.report(report.score, report.round)
        store = self._search.store
        store.tell(self._trial, report.status, report.score, rounds=report.round, seconds=seconds, error=report.error)
        self._search.end_work(self._trial.number)


class _ConfirmingRun:
    """The `Work` of running a good trial again on another seed. It is never stopped early."""

    def __init__(self, search: SearchCampaign, trial: TrialRecord, assignment: WorkAssignment) -> None:
        self.assignment = assignment
        self.round = 0
        self._search = search
        self._trial = trial

    def receive_report(self, report: WorkReport) -> bool:
        self.round = report.round
        return False

    def finish(self, report: WorkReport) -> None:
        search = self._search
        confirmation = search.rule.judge_confirmation(self._trial, search.plan.confirmation_seed, report)
        search.store.save_confirmation(self._trial.number, confirmation)
        search.end_work(self._trial.number)
