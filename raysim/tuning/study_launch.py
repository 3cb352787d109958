"""Starting, resuming and growing a study."""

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
from raysim.core.errors import ConfigError, DataError, RaysimError
from raysim.core.notices import notify, silenced, some
from raysim.core.terminal import show
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import write_study_report, write_study_results
from raysim.reporting.tables import LiveTable, can_update_in_place
from raysim.runs.directory import RunDirectory, StudyDirectory
from raysim.runs.experiments import Study
from raysim.runs.same_data import check_same_searched_data
from raysim.runs.searches import Search
from raysim.runs.trials import quiet_optuna
from raysim.tuning.launch import NEW_RECORD, Inputs, conducting, give_notices, on_cluster
from raysim.tuning.same_code import check_same_code, code_digests, has_results
from raysim.tuning.study import StudyCampaign
from raysim.tuning.study_layout import Layout, lay_out_grown, lay_out_new, lay_out_resumed
from raysim.tuning.study_plan import Cell
from raysim.tuning.study_progress import StudyProgress
from raysim.tuning.study_work import SET_ASIDE, CellWork, count_work_left

Start = Literal["new", "resume", "grow"]

# After rewriting the page, the study works for this many times as long before it does so again.
_WORK_PER_REWRITE = 10


def conduct_study(
    spec: StudySpec, cells: list[Cell], directory: StudyDirectory, *, start: Start, address: str | None, progress: bool
) -> Study:
    configs = _configs_of(cells)
    if start == "new":
        for config in configs:
            directory.check_inputs_stay(config.inputs())
    inputs = Inputs(configs)
    if start == "resume":
        _check_resumable(cells, inputs, directory)
    give_notices([cell.search for cell in cells if cell.search])
    with on_cluster(address, configs, spec.concurrency) as run, quiet_optuna():
        if start == "new":
            layout = lay_out_new(cells, inputs, NEW_RECORD)
            record = layout.record() | _describe_inputs(configs, inputs, NEW_RECORD)
            directory.create({directory.spec_file.name: dump_spec(spec)}, record, overwrite=True)
        with conducting(directory):
            # Only now can no other process change the stored cells.
            if start == "resume":
                layout = lay_out_resumed(cells, inputs, directory)
            elif start == "grow":
                layout = lay_out_grown(cells, inputs, directory)
                _prepare_growth(spec, layout, directory)
            facts = _describe_inputs(configs, inputs, directory.record())
            directory.switch_to(dump_spec(spec), **layout.record(), **facts)
            campaign = StudyCampaign(directory, spec, [placed.cell for placed in layout.cells])
            _carry_out(campaign, directory, run, progress)
    return Study(directory.path)


def plan_growth(spec: StudySpec, cells: list[Cell], directory: StudyDirectory) -> list[CellWork]:
    """List what is left to do in each cell of a stored study, and then the cells that would be set aside."""
    with silenced():
        layout = lay_out_grown(cells, Inputs(_configs_of(cells)), directory)
    works = []
    counted_searches: set[str] = set()
    for placed in layout.cells:
        cell = placed.cell
        work = count_work_left(cell, spec.seeds, directory.cells, cell.search_folder not in counted_searches)
        counted_searches.add(cell.search_folder)
        works.append(replace(work, status=placed.status, changes=placed.changes))
    return works + [CellWork(stored.name, status=SET_ASIDE, folder=stored.folder) for stored in layout.leaving]


def _configs_of(cells: list[Cell]) -> list[Config]:
    trials = [cell.search.trial_config({})[0] for cell in cells if cell.search]
    return trials + [cell.run_config(0, {}) for cell in cells]


def _describe_inputs(configs: list[Config], inputs: Inputs, record: dict[str, Any]) -> dict[str, Any]:
    """Return what a resume holds the study to."""
    return {"data_fingerprints": inputs.data_fingerprints(record), "code": code_digests(configs)}


def _prepare_growth(spec: StudySpec, layout: Layout, directory: StudyDirectory) -> None:
    """Say what becomes of the stored study, and keep its settings and its report."""
    counts = Counter(placed.status for placed in layout.cells)
    notify(f"{directory.location} holds a study. Cells: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
    if changes := list(dict.fromkeys(key for placed in layout.cells for key in placed.changes)):
        notify(f"The changed cells differ in {some(changes)}.")
    if layout.leaving:
        notify(f"Set aside, and not deleted: {some([f'cells/{stored.folder}' for stored in layout.leaving])}.")
    stored = directory.settings_as_written()
    if dropped := [seed for seed in stored["seeds"] if seed not in spec.seeds]:
        notify(f"seeds: the results leave out {some(dropped)} from now on. Their runs stay in cells/.")
    if layout.leaving or stored != yaml_io.parse(dump_spec(spec), "study"):
        directory.keep_earlier_version()


def _carry_out(campaign: StudyCampaign, directory: StudyDirectory, run: Any, shows_progress: bool) -> None:
    page = _LivePage(campaign, directory)
    is_piped = not can_update_in_place()

    def on_result(line: str) -> None:
        page.is_stale = True
        if shows_progress and is_piped:
            show(line, sys.stderr)

    progress = StudyProgress(campaign, on_result)
    try:
        page.write()
        with LiveTable(progress.table, shows_progress and not is_piped) as table:

            def on_change() -> None:
                table.refresh()
                page.refresh()

            run(progress, on_change)
    except BaseException as error:
        with contextlib.suppress(OSError, RaysimError):  # the disk or the bucket may be what failed
            directory.update_record(status="failed" if isinstance(error, Exception) else "interrupted")
            page.write()
        raise
    _conclude(campaign, directory)


def _conclude(campaign: StudyCampaign, directory: StudyDirectory) -> None:
    _write_results(campaign, directory)
    for tuning in campaign.tunings.values():
        if tuning.search:
            tuning.search.tidy()
        if tuning.search or not tuning.directory.report.exists():
            write_search_report(Search(tuning.directory.path))
            tuning.directory.push()
    outcomes = [news for cell in campaign.cells for news in cell.outcomes.values()]
    any_finished = any(news.status == "complete" for news in outcomes)
    directory.update_record(status="finished" if any_finished else "failed")
    write_study_report(Study(directory.path))
    if not any_finished:
        raise RaysimError(f"No run of the study finished. The first cause: {outcomes[0].error}")


def _write_results(campaign: StudyCampaign, directory: StudyDirectory) -> None:
    entries = zip(directory.record()["cells"], campaign.cells, strict=True)
    directory.update_record(cells=[entry | {"errors": cell.errors} for entry, cell in entries])
    write_study_results(Study(directory.path))


class _LivePage:
    """`report.html` and `results.csv` while the study runs. The page has its tables, and only its first figure."""

    def __init__(self, campaign: StudyCampaign, directory: StudyDirectory) -> None:
        self.is_stale = False
        self._campaign = campaign
        self._directory = directory
        self._next_rewrite = 0.0

    def write(self) -> None:
        _write_results(self._campaign, self._directory)
        write_study_report(Study(self._directory.path), is_interim=True)
        self._directory.push()
        self.is_stale = False

    def refresh(self) -> None:
        began = time.monotonic()
        if self.is_stale and began >= self._next_rewrite:
            # A run's files may be changing while they are read, and the next rewrite sees them whole.
            with contextlib.suppress(FileNotFoundError, ConfigError):
                self.write()
            self._next_rewrite = time.monotonic() + _WORK_PER_REWRITE * (time.monotonic() - began)


def _check_resumable(cells: list[Cell], inputs: Inputs, directory: StudyDirectory) -> None:
    cells = [placed.cell for placed in lay_out_resumed(cells, inputs, directory).cells]
    _check_same_inputs(cells, inputs, directory)
    scored = [
        cell for cell in cells if has_results(directory.cells / cell.folder, directory.cells / cell.search_folder)
    ]
    check_same_code(directory, [cell.run_config(0, {}) for cell in scored])
    _check_budgets_stay(cells, directory)


def _check_same_inputs(cells: list[Cell], inputs: Inputs, directory: StudyDirectory) -> None:
    """Hold each cell to the fingerprints in its definition, or else the whole study to those of its data."""
    record = directory.record()
    definitions = {entry["folder"]: entry.get("definition") for entry in record["cells"]}
    if not all(definitions.values()):
        check_same_searched_data(directory, inputs.data.values())
        return
    for cell in cells:
        stored = definitions[cell.folder]
        configs = {"runs": cell.run_config(0, {})}
        if cell.search and stored["search"]:
            configs["search"] = cell.search.trial_config({})[0]
        for part, config in configs.items():
            for key, fingerprint in inputs.fingerprints(config, record).items():
                if stored[part].get(key, fingerprint) != fingerprint:
                    raise DataError(
                        f"{key}: the data is not what this study began on. `raysim study` with the same --out runs "
                        "the changed cells again, and sets the stored ones aside."
                    )


def _check_budgets_stay(cells: list[Cell], directory: StudyDirectory) -> None:
    """Refuse more rounds for runs whose noise was fitted to spend their target ε in the rounds planned before."""
    for cell in cells:
        rounds = cell.run_config(0, {}).rounds
        for record in (directory.cells / cell.folder).glob("seed-*/run.json"):
            settings = RunDirectory(record.parent).settings_as_written()
            if settings.get("privacy", {}).get("epsilon") and settings["rounds"] < rounds:
                raise ConfigError(
                    f"rounds: {rounds:,} would overspend the privacy.epsilon of {cell.name}. Start a new study, or "
                    "resume single runs of this one with a larger privacy.epsilon."
                )
