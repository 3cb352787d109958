"""Starting, resuming and growing a study. All that can be checked is checked before Ray starts."""

import contextlib
import sys
import time
from collections import Counter
from dataclasses import replace
from typing import Any, Literal

from raysim.config import yaml_io
from raysim.config.schema import Config
from raysim.config.specs import dump_spec
from raysim.config.study_schema import StudySpec
from raysim.core.errors import ConfigError, RaysimError
from raysim.core.notices import join_names, notify, silence_notices
from raysim.core.terminal import print_line
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import write_study_report, write_study_results
from raysim.reporting.terminal_tables import LiveTable, can_update_in_place
from raysim.results.study import Study
from raysim.runs.directory import StudyDirectory
from raysim.runs.search_record import SearchRecord
from raysim.runs.trials import quiet_optuna
from raysim.tuning.inputs import NEW_RECORD, LoadedInputs
from raysim.tuning.launch import CampaignRunner, connect_to_cluster, give_notices, hold_directory
from raysim.tuning.same_code import digest_code
from raysim.tuning.study import StudyCampaign
from raysim.tuning.study_layout import StudyLayout, lay_out_grown, lay_out_new, lay_out_resumed
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_progress import StudyProgress
from raysim.tuning.study_resuming import check_study_can_resume
from raysim.tuning.study_work import SET_ASIDE, CellWork, count_work_left

StartMode = Literal["new", "resume", "grow"]
"""A study grows when its edited file is run into the directory that holds it."""

# After rewriting the page, the study works for this many times as long before it does so again.
_WORK_PER_REWRITE = 40


def conduct_study(
    spec: StudySpec,
    cells: list[Cell],
    directory: StudyDirectory,
    *,
    start: StartMode,
    address: str | None,
    progress: bool,
) -> Study:
    """Do the work that a study has left, and write its results."""
    configs = _list_configs(cells)
    if start == "new":
        for config in configs:
            directory.check_inputs_stay(config.inputs())
    inputs = LoadedInputs(configs)
    if start == "resume":
        check_study_can_resume(cells, inputs, directory)
    give_notices([cell.search for cell in cells if cell.search])
    if len(spec.seeds) > 1 and any(config.model.find_module() for config in configs):
        notify(
            "model.name is a module, so every seed starts from its weights. For seeds that draw their own, give its "
            "class or a function."
        )
    with connect_to_cluster(address, configs, spec.concurrency) as run_campaign, quiet_optuna():
        if start == "new":
            layout = lay_out_new(cells, inputs, NEW_RECORD)
            record = layout.to_record() | _describe_inputs(configs, inputs, NEW_RECORD)
            directory.create({directory.spec_file.name: dump_spec(spec)}, record, overwrite=True)
        with hold_directory(directory):
            # Only now can no other process change the stored cells.
            if start == "resume":
                layout = lay_out_resumed(cells, inputs, directory)
            elif start == "grow":
                layout = lay_out_grown(cells, inputs, directory)
                _prepare_growth(spec, layout, directory)
            record = layout.to_record() | _describe_inputs(configs, inputs, directory.record())
            directory.switch_to(dump_spec(spec), **record)
            campaign = StudyCampaign(directory, spec, [placed.cell for placed in layout.cells])
            _run_with_progress(campaign, directory, run_campaign, progress)
            _conclude_study(campaign, directory)
    return Study(directory.path)


def plan_growth(spec: StudySpec, cells: list[Cell], directory: StudyDirectory) -> list[CellWork]:
    """List what is left to do in each cell of a stored study, and then the cells that would be set aside."""
    with silence_notices():
        layout = lay_out_grown(cells, LoadedInputs(_list_configs(cells)), directory)
    works = []
    counted_searches: set[str] = set()
    for placed in layout.cells:
        cell = placed.cell
        work = count_work_left(cell, spec.seeds, directory.cells, cell.search_folder not in counted_searches)
        counted_searches.add(cell.search_folder)
        works.append(replace(work, status=placed.status, changes=placed.changes))
    return works + [CellWork(stored.name, status=SET_ASIDE, folder=stored.folder) for stored in layout.leaving]


def _list_configs(cells: list[Cell]) -> list[Config]:
    """Return a config of each cell's trials, and one of its final runs."""
    trials = [cell.search.build_trial_config({}) for cell in cells if cell.search]
    return trials + [cell.build_run_config(0, {}) for cell in cells]


def _describe_inputs(configs: list[Config], inputs: LoadedInputs, record: dict[str, Any]) -> dict[str, Any]:
    """Return the part of `study.json` that a resume checks the data and the code against."""
    return {"data_fingerprints": inputs.list_data_fingerprints(record), "code": digest_code(configs)}


def _prepare_growth(spec: StudySpec, layout: StudyLayout, directory: StudyDirectory) -> None:
    """Say what becomes of the stored study, and keep its settings and its report."""
    counts = Counter(placed.status for placed in layout.cells)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    notify(f"{directory.location} holds a study. Cells: {summary}.")
    if changes := list(dict.fromkeys(key for placed in layout.cells for key in placed.changes)):
        notify(f"The changed cells differ in {join_names(changes)}.")
    if layout.leaving:
        notify(f"Set aside, and not deleted: {join_names([f'cells/{stored.folder}' for stored in layout.leaving])}.")
    read_stored_spec = directory.read_settings_as_written()
    if dropped := [seed for seed in read_stored_spec["seeds"] if seed not in spec.seeds]:
        notify(f"seeds: the results leave out {join_names(dropped)} from now on. Their runs stay in cells/.")
    if layout.leaving or read_stored_spec != yaml_io.parse(dump_spec(spec), "study"):
        directory.keep_earlier_version()


def _run_with_progress(
    campaign: StudyCampaign, directory: StudyDirectory, run_campaign: CampaignRunner, shows_progress: bool
) -> None:
    """Run a study's work, and keep its progress on the terminal and its page up to date."""
    page = _LivePage(campaign, directory)
    is_piped = not can_update_in_place()

    def on_result(line: str) -> None:
        if shows_progress and is_piped:
            print_line(line, sys.stderr)

    progress = StudyProgress(campaign, on_result)
    try:
        page.write()
        with LiveTable(progress.build_table, shows_progress and not is_piped) as table:

            def on_change() -> None:
                table.refresh()
                page.refresh()

            run_campaign(progress, on_change)
    except BaseException as error:
        with contextlib.suppress(OSError, RaysimError):  # the disk or the bucket may be what failed
            directory.update_record(status="failed" if isinstance(error, Exception) else "interrupted")
            page.write()
        raise


def _conclude_study(campaign: StudyCampaign, directory: StudyDirectory) -> None:
    """Write the final results and reports. Raise an error if no run finished."""
    _write_results(campaign, directory)
    for search in campaign.searches.values():
        if search.campaign:
            search.campaign.delete_scratch_runs()
        lacks_report = not search.directory.report.exists()
        if lacks_report:
            write_search_report(SearchRecord(search.directory.path))
        if search.campaign or lacks_report:
            search.directory.push()
    outcomes = [outcome for cell in campaign.cells for outcome in cell.outcomes.values()]
    any_finished = any(outcome.status == "complete" for outcome in outcomes)
    directory.update_record(status="finished" if any_finished else "failed")
    write_study_report(Study(directory.path))
    if not any_finished:
        raise RaysimError(f"No run of the study finished. The first cause: {outcomes[0].error}")


def _write_results(campaign: StudyCampaign, directory: StudyDirectory) -> None:
    entries = zip(directory.record()["cells"], campaign.cells, strict=True)
    directory.update_record(cells=[entry | {"errors": cell.errors} for entry, cell in entries])
    write_study_results(Study(directory.path))


class _LivePage:
    """Keeps `report.html` and `results.csv` current while the study runs. The page has only its first figure."""

    def __init__(self, campaign: StudyCampaign, directory: StudyDirectory) -> None:
        self._campaign = campaign
        self._directory = directory
        self._shown_runs = 0
        self._next_rewrite_time = 0.0

    def write(self) -> None:
        ended_runs = self._count_ended_runs()
        _write_results(self._campaign, self._directory)
        write_study_report(Study(self._directory.path), is_interim=True)
        self._directory.push_in_background()
        self._shown_runs = ended_runs

    def _count_ended_runs(self) -> int:
        return sum(len(cell.outcomes) for cell in self._campaign.cells)

    def refresh(self) -> None:
        """Rewrite the files if more runs have ended, unless that would take too large a share of the time."""
        start_time = time.monotonic()
        if start_time < self._next_rewrite_time or self._count_ended_runs() == self._shown_runs:
            return
        # A run's files may be changing while they are read, and the next rewrite sees them whole.
        with contextlib.suppress(FileNotFoundError, ConfigError):
            self.write()
        end_time = time.monotonic()
        self._next_rewrite_time = end_time + _WORK_PER_REWRITE * (end_time - start_time)
