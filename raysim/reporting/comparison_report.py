"""The page that compares runs, with its tables as CSV and LaTeX and its figures as PDF."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from raysim.config.layers import as_layer
from raysim.core.errors import brief
from raysim.core.files import write_atomically, write_csv
from raysim.core.metric_names import base_of
from raysim.reporting.clients.contest import contests
from raysim.reporting.clients.example_figures import confusion_figure, roc_figure, spread_figure
from raysim.reporting.clients.site_report import SiteReport
from raysim.reporting.comparison import Comparison
from raysim.reporting.comparison_figures import curves_figure, grid_figure, leak_figure, ranking_figure
from raysim.reporting.figures import as_data_url, encoded, shortened, styled
from raysim.reporting.latex import as_latex
from raysim.reporting.pages import Picture, Section, Table, number, title_of, write_page
from raysim.reporting.run_report import DIAGNOSTICS
from raysim.runs.experiments import CellResult, SeedResult
from raysim.runs.guarantee import SCOPE
from raysim.runs.outcomes.predictions import stored_predictions
from raysim.runs.run import Run

_CURVES = {
    "test_accuracy": "Test accuracy",
    "test_loss": "Test loss",
    "personal_test_accuracy": "Test accuracy of the personal models",
    "train_loss": "Training loss of the global model",
}
_MOST_SPREADS, _MOST_MATRICES = 12, 4
_SITES = (
    "The last round, on each client's own n test examples, as a mean over the seeds. The intervals come from "
    "{resamples:,} resamples of those examples, the same for every model. They do not cover the luck of training. "
    "A client gains clearly if the whole interval of its difference lies on the better side of zero."
)
_NO_OUTPUTS = "A task's own merged metrics, and those of a very large test set, cannot be resampled."
_WITHOUT_EFFECT = (
    "seed",
    "logging.",
    "resources.",
    "checkpoint.",
    "diagnostics.",
    "evaluation.every",
    "attack",
)


def write_comparison(path: Path, title: str, comparison: Comparison, warnings: Sequence[str] = ()) -> None:
    folder = path.with_name(f"{path.stem}-files")
    folder.mkdir(parents=True, exist_ok=True)

    def pictures(figures: dict[str, Figure | None]) -> list[Picture]:
        drawn = {name: figure for name, figure in figures.items() if figure}
        for name, figure in drawn.items():
            write_atomically(folder / f"{name}.pdf", encoded(figure, "pdf"))
        return [Picture(name, as_data_url(figure), figure.get_figwidth() > 6) for name, figure in drawn.items()]

    def saved(name: str, table: Table) -> Table:
        write_atomically(folder / f"{name}.tex", as_latex(table))
        return table

    def site_sections() -> Iterator[Section]:
        wanted = dict.fromkeys([base_of(comparison.objective), *comparison.asked[:1]])
        for place, contest in enumerate(contests([entry.cell for entry in comparison.entries]), start=1):
            reports = [report for metric in wanted if (report := SiteReport.of(contest, metric))]
            notes = contest.notes + [_NO_OUTPUTS] * (len(reports) < len(wanted))
            for report in reports or filter(
                None, [SiteReport.of(contest, "accuracy") or SiteReport.of(contest, "loss")]
            ):
                name = f"sites-{place}-{re.sub(r'[^a-zA-Z0-9_]', '-', report.metric)}"
                write_csv(folder / f"{name}.csv", *report.values())
                tables = [saved(name, report.results())]
                tables += [saved(f"{name}-gains", report.gains()), saved(f"{name}-shares", report.shares())] * bool(
                    report.differences
                )
                heading = ", ".join(filter(None, [f"Site by site: {title_of(report.metric, False)}", contest.title]))
                text = " ".join([_SITES.format(resamples=report.sites.resamples), *notes])
                text = f"{text} {report.caution(contest.run.record['data']['classes'])}".strip()
                yield Section(heading, text, pictures({name: report.figure()}), tables)

    summary, best = comparison.summary(), comparison.best_rounds()
    write_csv(folder / "summary.csv", *comparison.summary_values())
    is_whole = all(entry.is_whole for entry in comparison.entries)
    without_status = replace(summary, header=summary.header[:-1], rows=[row[:-1] for row in summary.rows])
    saved("summary", without_status if is_whole else summary)
    others = [axis for axis in comparison.axes if axis != comparison.compared]
    is_contest = len(comparison.values_of(comparison.compared)) > 1
    rankings = [comparison.ranking(axis) for axis in others or [""] if is_contest]
    for place, table in enumerate(rankings, start=1):
        write_csv(folder / f"ranking-{place}.csv", table.header, table.rows)
        saved(f"ranking-{place}", table)

    with styled():
        curves, diagnostics = (
            pictures({metric: curves_figure(comparison, metric, name) for metric, name in titles.items()})
            for titles in ({comparison.metric: title_of(comparison.metric)} | _CURVES, DIAGNOSTICS)
        )
        scored = title_of(comparison.metric)
        curves += pictures(
            {"traffic": curves_figure(comparison, comparison.metric, f"{scored} against traffic", "traffic")}
        )
        if any(run.settings.get("compression") for entry in comparison.entries for run in entry.runs):
            curves += pictures(
                {"uploads": curves_figure(comparison, comparison.metric, f"{scored} against uploads", "uploads")}
            )
        grids = pictures(
            {f"grid-{name}": grid_figure(comparison, name) for name in (comparison.metric, "test_attack_success")}
        )
        curves += pictures(
            {"time": curves_figure(comparison, comparison.metric, f"{scored} against simulated time", "time")}
        )
        spreads = pictures({"clients": spread_figure(_by_client(comparison), base_of(comparison.objective))})
        examples = pictures(_example_figures(comparison))
        sites = list(site_sections())
        leaks = pictures({"leak": leak_figure(comparison)})
        bumps = pictures({f"ranking-{n}": ranking_figure(comparison, a) for n, a in enumerate(others, 1) if is_contest})
    sections = [
        Section(
            "Results",
            "The last round's mean ± sample standard deviation over the seeds that finished. A target is seen "
            f"only in an evaluated round, so ≤ marks a bound. The folder {folder.name} has this table as CSV and "
            "LaTeX, and the figures as PDF.",
            tables=[summary, saved("best-rounds", best)] if best else [summary],
        ),
        Section("Grid", "Means over the seeds, of the personal models where a method has them.", grids),
        Section(
            "Costs",
            "Means over the seeds. The worst tenth is of the clients, on personal models where a method has them. "
            "Seconds are real ones, of training alone.",
            tables=[saved("costs", comparison.costs())],
        ),
        *sites,
        Section("Gradient inversion", "Means over seeds, with bars of one standard deviation.", leaks),
        Section("Curves", "Means over seeds, in bands of one standard deviation.", curves),
        Section(
            "Clients",
            "The last round's clients of all seeds together, on personal models where a method has them.",
            spreads,
        ),
        Section("Test examples", "The last round of each cell's first seed, on the models that rank it.", examples),
        Section(
            "Ranking",
            f"By mean {comparison.ranked_by}. Cells with a run that did not finish come last.",
            bumps,
            rankings,
        ),
        Section("Diagnostics", _privacy_note(comparison), diagnostics),
        Section("Tuned values", tables=_tuned_values(comparison)),
    ]
    seeds = [(entry.cell, seed) for entry in comparison.entries for seed in entry.cell.seeds]
    finished = sum(seed.status == "finished" for _, seed in seeds)
    facts = {"cells": number(len(comparison.entries)), "runs finished": f"{finished} of {len(seeds)}"}
    failures = {(cell.name, seed.status): seed.error for cell, seed in reversed(seeds) if seed.error}
    problems = [f"{name} {status}: {brief(error)}" for (name, status), error in reversed(failures.items())]
    write_page(path, title, facts, [*warnings, *filter(None, [comparison.problem]), *problems], sections)


def _privacy_note(comparison: Comparison) -> str:
    if not comparison.has_privacy:
        return ""
    private = [entry for entry in comparison.entries if entry.privacy_conditions]
    conditions = " ".join(f"{entry.cell.name}: {entry.privacy_conditions}." for entry in private)
    return f"{conditions} Each ε is that of one run; those of several runs on the same data add up. {SCOPE}"


def cells_of_runs(runs: Sequence[Run]) -> list[CellResult]:
    """Runs that differ only in their seed make one cell, named after its first run."""
    groups: list[tuple[dict[str, object], list[Run]]] = []
    for run in runs:
        settings = {k: v for k, v in as_layer(run.settings, run.path).items() if _matters(k, v)}
        for other, members in groups:
            if other == settings and all(member.settings["seed"] != run.settings["seed"] for member in members):
                members.append(run)
                break
        else:
            groups.append((settings, [run]))
    names = _distinct_names([members[0].path for _, members in groups])
    return [
        CellResult(
            {"run": name + f" (+{len(members) - 1})" * (len(members) > 1)},
            [SeedResult(run.settings["seed"], run.status, run, run.record.get("error")) for run in members],
        )
        for name, (_, members) in zip(names, groups, strict=True)
    ]


def _matters(key: str, value: object) -> bool:
    """An empty value is as good as an absent key."""
    return not key.startswith(_WITHOUT_EFFECT) and value not in (None, [], False)


def _distinct_names(paths: list[Path]) -> list[str]:
    """As few of the last folders as tell the paths apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _tuned_values(comparison: Comparison) -> list[Table]:
    tuned = [(entry.cell, entry.cell.parameters) for entry in comparison.entries]
    keys = list(dict.fromkeys(key for _, parameters in tuned for key in parameters))
    rows = [[*cell.labels.values(), *(number(parameters.get(key)) for key in keys)] for cell, parameters in tuned]
    return [Table([*comparison.axes, *keys], rows)] if keys else []


def _by_client(comparison: Comparison) -> dict[str, np.ndarray]:
    """Nothing for more cells than a figure can tell apart."""
    metric, values = base_of(comparison.objective), {}
    for entry in comparison.entries if len(comparison.entries) <= _MOST_SPREADS else ():
        tables = [run.client_results for run in entry.runs if any(run.path.glob("*_clients.csv"))]
        if columns := [table[metric].to_numpy(float) for table in tables if metric in table]:
            values[entry.cell.name] = np.concatenate(columns)
    return values


def _example_figures(comparison: Comparison) -> dict[str, Figure | None]:
    """Of a few cells. Each run's own page has them too."""
    figures = {}
    for place, entry in enumerate(comparison.entries if len(comparison.entries) <= _MOST_MATRICES else (), start=1):
        for run in entry.runs[:1]:
            stored, classes = stored_predictions(run.directory), run.record["data"]["classes"]
            if classes and (model := stored.get("personal_test", stored.get("test"))):
                name = shortened(entry.cell.name)
                figures[f"confusion-{place}"] = confusion_figure(model, classes, f"Confusion matrix: {name}")
                figures[f"roc-{place}"] = roc_figure(model, classes, f"ROC: {name}")
    return figures
