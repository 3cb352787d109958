"""Starting and resuming searches and studies. All that can be checked is checked before Ray starts."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raysim.config.schema import Config
from raysim.config.search_schema import SearchSpec, StudySpec
from raysim.config.specs import dump_spec
from raysim.core.errors import ConfigError, RaysimError, TrainingError
from raysim.data.federated import FederatedData
from raysim.engine.experiment import assemble, prepare_data
from raysim.engine.launch.sessions import ray_backend
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import write_study_report, write_study_results
from raysim.reporting.tables import LiveTable
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.experiments import Search, Study
from raysim.runs.guarantee import UNCOVERED_SEARCH
from raysim.runs.recorded import RecordedDirectory
from raysim.runs.same_data import check_same_searched_data
from raysim.runs.trials import quiet_optuna
from raysim.tuning.progress import search_table, study_table
from raysim.tuning.same_code import check_same_code, code_digests, has_results
from raysim.tuning.search import SearchCampaign, create_search, spec_text
from raysim.tuning.search_plan import DEFAULT_VALIDATION, SearchPlan
from raysim.tuning.study import StudyCampaign
from raysim.tuning.study_plan import Cell

log = logging.getLogger("raysim")


def conduct_search(
    spec: SearchSpec, plan: SearchPlan, directory: SearchDirectory, *, is_new: bool, address: str | None, progress: bool
) -> Search:
    configs = [plan.trial_config(point)[0] for point in plan.probes()]
    fingerprints = _check_data(configs, directory, is_new)
    if not is_new and directory.best_file.exists():
        check_same_code(directory, configs)
    _give_notices([plan])
    with _on_cluster(address, configs, spec.concurrency) as run, quiet_optuna():
        if is_new:
            create_search(directory, plan, spec.concurrency, data_fingerprints=fingerprints)
        with _conducting(directory):
            directory.write_settings(spec_text(plan, spec.concurrency))
            directory.update_record(code=code_digests(configs))
            directory.push()
            campaign = SearchCampaign(directory, plan)
            with LiveTable(lambda: search_table(campaign), progress) as table:
                run(campaign, table.refresh)
            campaign.tidy()
            try:
                best = plan.best_config(campaign.conclude())
            finally:
                write_search_report(Search(directory.path))
    return Search(directory.path, best_config=best)


def conduct_study(
    spec: StudySpec, cells: list[Cell], directory: StudyDirectory, *, is_new: bool, address: str | None, progress: bool
) -> Study:
    plans = [cell.search for cell in cells if cell.search]
    configs = [*(plan.trial_config({})[0] for plan in plans), *(cell.run_config(spec.seeds[0], {}) for cell in cells)]
    fingerprints = _check_data(configs, directory, is_new)
    if not is_new:
        scored_cells = [cell for cell in cells if has_results(directory.cells / cell.folder)]
        check_same_code(directory, [cell.run_config(spec.seeds[0], {}) for cell in scored_cells])
        _check_budgets_stay(spec, cells, directory)
    _give_notices(plans)
    campaign = StudyCampaign(directory, spec, cells)
    with _on_cluster(address, configs, spec.concurrency) as run, quiet_optuna():
        if is_new:
            record = {"data_fingerprints": fingerprints, "cells": campaign.cell_records()}
            directory.create({directory.spec_file.name: dump_spec(spec)}, record, overwrite=True)
        with _conducting(directory):
            directory.write_settings(dump_spec(spec))
            directory.update_record(code=code_digests(configs))
            directory.push()
            try:
                with LiveTable(lambda: study_table(campaign), progress) as table:
                    run(campaign, table.refresh)
            finally:
                directory.update_record(cells=campaign.cell_records())
                write_study_results(Study(directory.path))
            for search in filter(None, (cell.search for cell in campaign.cells)):
                search.tidy()
                write_search_report(Search(search.directory.path))
                search.directory.push()
            outcomes = [news for cell in campaign.cells for news in cell.outcomes.values()]
            any_finished = any(news.status == "complete" for news in outcomes)
            directory.update_record(status="finished" if any_finished else "failed")
            write_study_report(Study(directory.path))
            if not any_finished:
                raise RaysimError(f"No run of the study finished. The first cause: {outcomes[0].error}")
    return Study(directory.path)


@contextlib.contextmanager
def _on_cluster(address: str | None, configs: Sequence[Config], concurrency: int | str) -> Iterator[Any]:
    """Connect, and refuse a trial that cannot fit. Yields the function that runs a campaign."""
    with ray_backend(address) as backend:
        from raysim.tuning.runner import room_for, run_campaign  # Tune is slow to import

        backend.dismiss_workers()  # a session's warm workers would hold the cores that trials need
        room = room_for(configs)
        at_once = min(room, concurrency) if isinstance(concurrency, int) else room
        yield lambda campaign, on_change: run_campaign(campaign, at_once, on_change)


@contextlib.contextmanager
def _conducting(directory: RecordedDirectory) -> Iterator[None]:
    with directory.driven():
        yield
        directory.push()


def _check_data(configs: Sequence[Config], directory: RecordedDirectory, is_new: bool) -> list[str]:
    """Decode each data set once, before trials race to, and meet the mistakes in data and code now.

    Returns the data's fingerprints.
    """
    prepared: dict[str, FederatedData] = {}
    built: set[str] = set()
    said: set[str] = set()

    def is_new_notice(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in said
        said.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new_notice)
    try:
        for config in configs:
            if is_new:
                directory.check_inputs_stay(config.inputs())
            protection = (config.privacy.is_on, config.privacy.is_strict, config.privacy.unit)
            reading = (config.data, config.partition, config.server.cohort, config.task, protection)
            key = repr((reading, config.algorithm.name, config.model.name, config.model.init))
            if key not in prepared:
                prepared[key] = prepare_data(config)
            if (code := repr((config.model, config.code(), config.data, protection))) not in built:
                built.add(code)
                # An exception in one cell's code fails that cell, and not the others.
                with contextlib.suppress(TrainingError):
                    assemble(replace(prepared[key], config=config))
    finally:
        log.removeFilter(is_new_notice)
    if not is_new:
        check_same_searched_data(directory, prepared.values())
    return sorted({data.clients.data.fingerprint for data in prepared.values()})


def _check_budgets_stay(spec: StudySpec, cells: list[Cell], directory: StudyDirectory) -> None:
    """Refuse more rounds for runs whose noise was fitted to spend their target ε in the rounds planned before."""
    for cell in cells:
        rounds = cell.run_config(spec.seeds[0], {}).rounds
        for record in (directory.cells / cell.folder).glob("seed-*/run.json"):
            settings = RunDirectory(record.parent).settings()
            if settings.get("privacy", {}).get("epsilon") and settings["rounds"] < rounds:
                raise ConfigError(
                    f"rounds: {rounds:,} would overspend the privacy.epsilon of {cell.name}. Start a new study, or "
                    "resume single runs of this one with a larger privacy.epsilon."
                )


def _give_notices(plans: Sequence[SearchPlan]) -> None:
    if any(plan.holds_out_validation for plan in plans):
        log.warning(
            "data.validation is 0, so the search holds out %d%% of the training data to score its trials. "
            "The best config trains on all of it.",
            100 * DEFAULT_VALIDATION,
        )
    if any(plan.trial_config({})[0].privacy.is_on for plan in plans):
        log.warning(UNCOVERED_SEARCH)
    if any(plan.settings.objective.split == "test" for plan in plans):
        log.warning("Trials are scored on the test set, so test results of the best config will be optimistic.")
