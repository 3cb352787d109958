"""Which page a list of runs, searches and studies gets."""

from dataclasses import dataclass
from pathlib import Path

from raysim.core.errors import ConfigError
from raysim.core.notices import notify
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.merging import merge_cells
from raysim.reporting.comparing.report import write_comparison
from raysim.reporting.run_report import write_run_report
from raysim.reporting.search_report import write_search_report
from raysim.reporting.study_report import comparison_of, write_study_report
from raysim.runs.experiments import Study
from raysim.runs.run import Run
from raysim.runs.searches import Search


@dataclass(frozen=True)
class ReportOptions:
    """The arguments of `raysim.report` that shape a comparison."""

    target: float | None
    metric: str | None
    baseline: str | None
    labels: list[str | None]
    """One for each result."""


def write_report(results: list[Run | Search | Study], page: Path, options: ReportOptions) -> None:
    if len(results) == 1 and any(options.labels):
        raise ConfigError("--label: names the directories of a report on several.")
    match results:
        case [Run() as run]:
            _check_single(options)
            write_run_report(run, page)
        case [Search() as search]:
            _check_single(options)
            write_search_report(search, page)
        case [Study() as study]:
            comparison = comparison_of(study, options.target, options.metric, options.baseline)
            _check_comparison(comparison, options)
            write_study_report(study, page, comparison)
        case _:
            cells = merge_cells(list(map(_comparable, results)), options.labels)
            comparison = Comparison(cells, options.target, options.metric or _shared_ranking(results), options.baseline)
            _check_comparison(comparison, options)
            write_comparison(page, page.stem, comparison)


def _check_single(options: ReportOptions) -> None:
    if options.target is not None:
        notify("--target: applies to a study, or to several runs, so it is not used.")
    for name, value in (("metric", options.metric), ("baseline", options.baseline)):
        if value:
            raise ConfigError(f"--{name}: applies to a study, or to several runs.")


def _check_comparison(comparison: Comparison, options: ReportOptions) -> None:
    if options.metric and (comparison.objective != options.metric or not comparison.metrics):
        raise ConfigError(f"--metric: {comparison.problem or 'no run has been evaluated.'}")
    if options.target is not None and "accuracy" in comparison.metric and not 0 < options.target <= 1:
        raise ConfigError(f"--target: an accuracy lies above 0 and up to 1 (got {options.target:g}).")


def _shared_ranking(results: list[Run | Search | Study]) -> str | None:
    """Return the `rank_by` of the merged studies, if they agree on it."""
    rankings = {result.settings.get("rank_by") for result in results if isinstance(result, Study)}
    return rankings.pop() if len(rankings) == 1 else None


def _comparable(result: Run | Search | Study) -> Run | Study:
    if isinstance(result, Search):
        raise ConfigError(f"{result.path} is a search, which has no run to compare. Run its best.yaml first.")
    return result
