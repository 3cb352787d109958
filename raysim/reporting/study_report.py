"""A study's `results.csv` and `report.html`."""

from pathlib import Path

from raysim.core.errors import brief
from raysim.core.files import write_csv
from raysim.reporting.comparison import Comparison, evaluation_spacing, rounds_to
from raysim.reporting.comparison_report import write_comparison
from raysim.reporting.search_report import TEST_SET_WARNING, edge_warnings
from raysim.runs.experiments import Study


def comparison_of(study: Study, target: float | None = None, metric: str | None = None) -> Comparison:
    return Comparison(study.cells, target or study.settings["target"], metric or study.settings.get("rank_by"))


def write_study_results(study: Study) -> None:
    comparison = comparison_of(study)
    keys = list(dict.fromkeys(key for entry in comparison.entries for key in entry.cell.parameters))
    metrics = list(dict.fromkeys(["test_accuracy", "test_loss", *comparison.metrics]))
    rows = []
    for entry in comparison.entries:
        for place, seed in enumerate(entry.cell.seeds):
            history = entry.histories[place] if seed.status == "finished" else []
            measured = [history[-1].get(name) if history else None for name in metrics]
            measured.append(rounds_to(comparison.target, history))
            tuned = map(entry.cell.parameters.get, keys)
            folder = seed.run and seed.run.path.relative_to(study.path).as_posix()
            ends = [folder, brief(seed.error), evaluation_spacing(comparison.target, history)]
            rows.append([*entry.cell.labels.values(), seed.seed, seed.status, *measured, *tuned, *ends])
            if comparison.has_privacy:
                rows[-1].append(entry.privacy_conditions)
    header = [*comparison.axes, "seed", "status", *metrics, "rounds_to_target", *keys, "directory", "error"]
    header.append("rounds_to_target_step")
    if comparison.has_privacy:
        header.append("privacy")
    write_csv(study.directory.results_file, header, rows)


def write_study_report(
    study: Study, path: Path | None = None, target: float | None = None, metric: str | None = None
) -> None:
    comparison, search = comparison_of(study, target, metric), study.settings["search"]
    warnings = [TEST_SET_WARNING] if search and search["objective"]["split"] == "test" else []
    for cell in (entry.cell for entry in comparison.entries):
        warnings += [f"{cell.name}: {warning}" for warning in (edge_warnings(cell.search) if cell.search else [])]
    write_comparison(path or study.directory.report, study.path.name, comparison, warnings)
