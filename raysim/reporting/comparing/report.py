"""The page that compares runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from raysim.core.errors import brief
from raysim.core.metric_names import base_of
from raysim.reporting.clients.contest import contests
from raysim.reporting.clients.example_figures import confusion_figure, roc_figure, spread_figure
from raysim.reporting.clients.site_report import SiteReport
from raysim.reporting.comparing import tables
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.differences import paired_differences
from raysim.reporting.comparing.figures import curves_figure, grid_figure, leak_figure, ranking_figure, score_figure
from raysim.reporting.comparing.files import ReportFiles
from raysim.reporting.comparing.paper_table import write_paper_table
from raysim.reporting.comparing.verdict import describe_setup, state_verdict
from raysim.reporting.figures import fitted_to_column, shortened, styled
from raysim.reporting.pages import Section, number, title_of, write_page
from raysim.reporting.run_report import DIAGNOSTICS
from raysim.reporting.search_report import TEST_SET_WARNING
from raysim.runs.guarantee import SCOPE
from raysim.runs.outcomes.predictions import stored_predictions

_CURVES = {
    "test_accuracy": "Test accuracy",
    "test_loss": "Test loss",
    "personal_test_accuracy": "Test accuracy of the personal models",
    "train_loss": "Training loss of the global model",
}
_MOST_SPREADS, _MOST_MATRICES = 12, 4
_TESTS = (
    "Each seed of a method is paired with the same seed of the baseline. The intervals are by Student's t, each for "
    "its own row. The p-values are two-sided, after Holm's correction over all rows, and a verdict needs p < 0.05. "
    "The seeds that would decide are those that give an 80% chance of that, if the mean and the spread stay as they "
    "are. None of this covers the luck of the test set or of the tuning."
)
_COSTS = (
    "Means over the seeds. The worst tenth is of the clients, on personal models where a method has them. Real seconds "
    "are the time that this simulator took to train on the named execution path. They are not a method's cost."
)
_SITES = (
    "The last round, on each client's own n test examples, as a mean over the seeds. The intervals come from "
    "{resamples:,} resamples of those examples, the same for every model. They do not cover the luck of training. "
    "A client gains clearly if the whole interval of its difference lies on the better side of zero."
)
_NO_OUTPUTS = "A task's own merged metrics, and those of a very large test set, cannot be resampled."
_NO_VALIDATION = (
    "The searches scored each trial's best round, but a final run has no validation data to choose its own by. So all "
    "are scored in their last round. Set data.validation to score the best."
)


def write_comparison(
    path: Path, title: str, comparison: Comparison, status: str | None = None, is_interim: bool = False
) -> None:
    """`status` says that a study has not finished. An interim page has the tables, and the score's curves alone."""
    files = ReportFiles(path)
    with styled(for_column=True):
        sections = [
            _results(comparison, files),
            _differences(comparison, files),
            _curves(comparison, files, is_interim),
            _ranking(comparison, files, is_interim),
            _tuning(comparison),
            Section("Costs", _COSTS, tables=[files.save_table("costs", tables.costs_table(comparison))]),
        ]
        if not is_interim:
            sections += [*_sites(comparison, files), *_details(comparison, files)]
    files.close()
    seeds = [seed for entry in comparison.entries for seed in entry.cell.seeds]
    finished = sum(seed.status == "finished" for seed in seeds)
    facts = {"cells": number(len(comparison.entries)), "runs finished": f"{finished} of {len(seeds)}"}
    opening = [describe_setup(comparison), *filter(None, [status]), *state_verdict(comparison)]
    write_page(path, title, facts, list(_warnings(comparison)), sections, opening)


def _warnings(comparison: Comparison) -> Iterator[str]:
    cells = [entry.cell for entry in comparison.entries]
    if any(cell.search and cell.search.settings["objective"]["split"] == "test" for cell in cells):
        yield TEST_SET_WARNING
    if comparison.wants_best_round and not comparison.choosing_split:
        yield _NO_VALIDATION
    if comparison.problem:
        yield comparison.problem
    runs = [run for entry in comparison.entries for run in entry.finished_runs.values()]
    if len(releases := sorted({run.record["versions"]["raysim"] for run in runs})) > 1:
        yield f"These runs come from raysim {' and '.join(releases)}. The changelog says which methods have changed."
    for cell in cells:
        best = cell.search.record.get("best") if cell.search else None
        if best and (outcome := best.get("confirmation")) not in (None, "complete"):
            yield f"{cell.name}: the search's winner is not confirmed, since on another seed it {outcome}."
        first_errors = {seed.status: seed.error for seed in reversed(cell.seeds) if seed.error}
        yield from (f"{cell.name} {status}: {brief(error)}" for status, error in first_errors.items())


def _results(comparison: Comparison, files: ReportFiles) -> Section:
    summary = tables.summary_table(comparison)
    files.save_values("summary", *tables.summary_values(comparison))
    files.save_text("summary.tex", write_paper_table(comparison))
    without_status = replace(summary, header=summary.header[:-1], rows=[row[:-1] for row in summary.rows])
    files.save_table("metrics", without_status if all(entry.is_whole for entry in comparison.entries) else summary)
    shown = [summary]
    if best_rounds := tables.best_rounds_table(comparison):
        shown.append(files.save_table("best-rounds", best_rounds))
    text = (
        f"The cells are ranked by the {comparison.ranked_by}. Each value is the mean ± sample standard deviation over "
        "the seeds that finished. The target is a value of that score, and is seen only in an evaluated round. The "
        f"folder {files.folder.name} has the tables as CSV and LaTeX, and the figures as PDF."
    )
    return Section("Results", text, tables=shown)


def _differences(comparison: Comparison, files: ReportFiles) -> Section:
    differences = paired_differences(comparison)
    files.save_values("differences", *tables.differences_values(comparison, differences))
    shown = [files.save_table("differences", tables.differences_table(comparison, differences))] if differences else []
    return Section(f"Against {comparison.baseline}", _TESTS, tables=shown)


def _curves(comparison: Comparison, files: ReportFiles, is_interim: bool) -> Section:
    score = title_of(comparison.metric)
    figures = {comparison.metric: score_figure(comparison, score)}
    if not is_interim:
        for key, title in _CURVES.items():
            if key not in (comparison.metric, f"personal_{comparison.metric}"):
                figures[key] = curves_figure(comparison, key, title)
        figures["traffic"] = score_figure(comparison, f"{score} against traffic", "traffic")
        if any(entry.first_run and entry.first_run.settings.get("compression") for entry in comparison.entries):
            figures["uploads"] = score_figure(comparison, f"{score} against uploads", "uploads")
        figures["time"] = score_figure(comparison, f"{score} against simulated time", "time")
    return Section("Curves", "Means over seeds, in bands of one standard deviation.", files.save_figures(figures))


def _ranking(comparison: Comparison, files: ReportFiles, is_interim: bool) -> Section:
    rankings = []
    figures: dict[str, Figure | None] = {}
    if len(comparison.methods) > 1:
        for place, axis in enumerate(comparison.other_axes or [""], start=1):
            table = tables.ranking_table(comparison, axis)
            files.save_values(f"ranking-{place}", table.header, table.rows)
            rankings.append(files.save_table(f"ranking-{place}", table))
            if axis and not is_interim:
                figures[f"ranking-{place}"] = ranking_figure(comparison, axis)
    if not is_interim:
        figures |= {f"grid-{key}": grid_figure(comparison, key) for key in (comparison.metric, "test_attack_success")}
    text = f"By the mean {comparison.ranked_by}. Cells with a run that did not finish come last."
    return Section("Ranking", text, files.save_figures(figures), rankings)


def _tuning(comparison: Comparison) -> Section:
    if not any(entry.tuned for entry in comparison.entries):
        return Section("Tuning")
    shown = [tables.tuned_table(comparison), tables.left_alone_table(comparison)]
    return Section("Tuning", "Each cell's search has its own report, with every trial.", tables=shown)


def _sites(comparison: Comparison, files: ReportFiles) -> Iterator[Section]:
    wanted = dict.fromkeys([base_of(comparison.objective), *comparison.asked[:1]])
    for place, contest in enumerate(contests([entry.cell for entry in comparison.entries]), start=1):
        reports = [report for metric in wanted if (report := SiteReport.of(contest, metric))]
        notes = contest.notes if len(reports) == len(wanted) else [*contest.notes, _NO_OUTPUTS]
        if not reports and (fallback := SiteReport.of(contest, "accuracy") or SiteReport.of(contest, "loss")):
            reports = [fallback]
        for report in reports:
            name = f"sites-{place}-{report.metric}"
            files.save_values(name, *report.values())
            shown = [files.save_table(name, report.results())]
            figures = {name: report.results_figure()}
            if report.differences:
                shown.append(files.save_table(f"{name}-gains", report.gains()))
                shown.append(files.save_table(f"{name}-shares", report.shares()))
                figures[f"{name}-gains"] = report.gains_figure()
            heading = ", ".join(filter(None, [f"Site by site: {title_of(report.metric, False)}", contest.title]))
            caution = report.caution(contest.run.record["data"]["classes"])
            text = " ".join([_SITES.format(resamples=report.sites.resamples), *notes, caution]).strip()
            yield Section(heading, text, files.save_figures(figures), shown)


def _details(comparison: Comparison, files: ReportFiles) -> Iterator[Section]:
    yield Section(
        "Gradient inversion",
        "Means over seeds, with bars of one standard deviation.",
        files.save_figures({"leak": leak_figure(comparison)}),
    )
    spread = spread_figure(_by_client(comparison), base_of(comparison.objective))
    yield Section(
        "Clients",
        "The last round's clients of all seeds together, on personal models where a method has them.",
        files.save_figures({"clients": fitted_to_column(spread)}),
    )
    yield Section(
        "Test examples",
        "The last round of each cell's first seed, on the models that rank it.",
        files.save_figures(_example_figures(comparison)),
    )
    diagnostics = {key: curves_figure(comparison, key, title) for key, title in DIAGNOSTICS.items()}
    yield Section("Diagnostics", _privacy_note(comparison), files.save_figures(diagnostics))


def _privacy_note(comparison: Comparison) -> str:
    if not comparison.has_privacy:
        return ""
    private = [entry for entry in comparison.entries if entry.privacy_conditions]
    conditions = " ".join(f"{entry.cell.name}: {entry.privacy_conditions}." for entry in private)
    return f"{conditions} Each ε is that of one run; those of several runs on the same data add up. {SCOPE}"


def _by_client(comparison: Comparison) -> dict[str, np.ndarray]:
    """Return nothing for more cells than a figure can tell apart."""
    if len(comparison.entries) > _MOST_SPREADS:
        return {}
    metric = base_of(comparison.objective)
    values = {}
    for entry in comparison.entries:
        results = [run.client_results for run in entry.finished_runs.values() if any(run.path.glob("*_clients.csv"))]
        if columns := [table[metric].to_numpy(float) for table in results if metric in table]:
            values[entry.cell.name] = np.concatenate(columns)
    return values


def _example_figures(comparison: Comparison) -> dict[str, Figure | None]:
    """Draw them for a few cells only. Each run's own page has them too."""
    figures: dict[str, Figure | None] = {}
    if len(comparison.entries) > _MOST_MATRICES:
        return figures
    for place, entry in enumerate(comparison.entries, start=1):
        if run := next(iter(entry.finished_runs.values()), None):
            stored = stored_predictions(run.directory)
            classes = run.record["data"]["classes"]
            if classes and (model := stored.get("personal_test", stored.get("test"))):
                name = shortened(entry.cell.name)
                figures[f"confusion-{place}"] = confusion_figure(model, classes, f"Confusion matrix: {name}")
                figures[f"roc-{place}"] = roc_figure(model, classes, f"ROC: {name}")
    return {name: fitted_to_column(figure) for name, figure in figures.items()}
