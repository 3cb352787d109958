"""Which page a list of runs, searches and studies gets."""

from pathlib import Path

from raysim.core.errors import ConfigError
from raysim.core.notices import notify
from raysim.reporting.comparison import Comparison
from raysim.reporting.comparison_report import cells_of_runs, write_comparison
from raysim.reporting.run_report import write_run_report
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import write_study_report
from raysim.runs.experiments import CellResult, Study
from raysim.runs.run import Run
from raysim.runs.searches import Search


def write_report(
    results: list[Run | Search | Study], page: Path, target: float | None, metric: str | None = None
) -> None:
    is_alone = len(results) == 1 and not isinstance(results[0], Study)
    if target is not None and is_alone:
        notify("--target: applies to a study, or to several runs, so it is not used.")
    if metric:
        if is_alone:
            raise ConfigError("--metric: applies to a study, or to several runs.")
        comparison = Comparison(_cells(results), target, metric)
        if comparison.objective != metric:
            raise ConfigError(f"--metric: {comparison.problem or 'no run has finished.'}")
    match results:
        case [Run() as run]:
            write_run_report(run, page)
        case [Search() as search]:
            write_search_report(search, page)
        case [Study() as study]:
            write_study_report(study, page, target, metric)
        case _:
            write_comparison(page, page.stem, Comparison(_cells(results), target, metric))


def _cells(results: list[Run | Search | Study]) -> list[CellResult]:
    runs = [result for result in results if isinstance(result, Run)]
    cells = cells_of_runs(runs) if runs else []
    for result in results:
        if isinstance(result, Search):
            raise ConfigError(f"{result.path} is a search, which has no run to compare. Run its best.yaml first.")
        if isinstance(result, Study):
            cells += [CellResult({"run": f"{result.path.name}: {c.name}"}, c.seeds, c.search) for c in result.cells]
    return cells
