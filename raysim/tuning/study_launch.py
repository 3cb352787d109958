"""Starting and resuming a study."""

from raysim.config.specs import dump_spec
from raysim.config.study_schema import StudySpec
from raysim.core.errors import ConfigError, RaysimError
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import write_study_report, write_study_results
from raysim.reporting.tables import LiveTable
from raysim.runs.directory import RunDirectory, StudyDirectory
from raysim.runs.experiments import Study
from raysim.runs.searches import Search
from raysim.runs.trials import quiet_optuna
from raysim.tuning.launch import check_data, conducting, give_notices, on_cluster
from raysim.tuning.progress import study_table
from raysim.tuning.same_code import check_same_code, code_digests, has_results
from raysim.tuning.study import StudyCampaign
from raysim.tuning.study_plan import Cell


def conduct_study(
    spec: StudySpec, cells: list[Cell], directory: StudyDirectory, *, is_new: bool, address: str | None, progress: bool
) -> Study:
    plans = [cell.search for cell in cells if cell.search]
    configs = [*(plan.trial_config({})[0] for plan in plans), *(cell.run_config(spec.seeds[0], {}) for cell in cells)]
    fingerprints = check_data(configs, directory, is_new)
    if not is_new:
        scored_cells = [cell for cell in cells if has_results(directory.cells / cell.folder)]
        check_same_code(directory, [cell.run_config(spec.seeds[0], {}) for cell in scored_cells])
        _check_budgets_stay(spec, cells, directory)
    give_notices(plans)
    campaign = StudyCampaign(directory, spec, cells)
    with on_cluster(address, configs, spec.concurrency) as run, quiet_optuna():
        if is_new:
            record = {"data_fingerprints": fingerprints, "cells": campaign.cell_records()}
            directory.create({directory.spec_file.name: dump_spec(spec)}, record, overwrite=True)
        with conducting(directory):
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
