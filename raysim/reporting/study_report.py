"""A study's `results.csv` and `report.html`."""

import time
from pathlib import Path

from raysim.core.errors import brief
from raysim.core.files import write_csv
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.report import write_comparison
from raysim.runs.experiments import Study


def comparison_of(
    study: Study, target: float | None = None, metric: str | None = None, baseline: str | None = None
) -> Comparison:
    """The arguments replace the study's own settings. Its target does not carry over to another metric."""
    settings = study.settings
    cells = study.cells
    own = Comparison(cells, settings["target"], settings.get("rank_by"), baseline or settings.get("baseline"))
    if target is None and metric in (None, own.objective):
        return own
    return Comparison(cells, target, metric or settings.get("rank_by"), own.baseline)


def write_study_results(study: Study) -> None:
    comparison = comparison_of(study)
    tuned = {entry: entry.cell.parameters for entry in comparison.entries}
    keys = list(dict.fromkeys(key for parameters in tuned.values() for key in parameters))
    metrics = list(dict.fromkeys(["test_accuracy", "test_loss", *comparison.metrics]))
    header = [*comparison.axes, "seed", "status", *metrics, "rounds_to_target", *keys, "directory", "error"]
    header += ["rounds_to_target_step", "ranked_score"]
    if comparison.choosing_split:
        header.append("scored_round")
    if comparison.has_privacy:
        header.append("privacy")
    rows = []
    for entry in comparison.entries:
        arrivals = comparison.arrivals(entry)
        results = comparison.results(entry)
        for seed in entry.cell.seeds:
            final = results.get(seed.seed, {})
            arrival = arrivals.get(seed.seed)
            row: list[object] = [*entry.cell.labels.values(), seed.seed, seed.status, *map(final.get, metrics)]
            row += [arrival and arrival.round, *map(tuned[entry].get, keys)]
            row += [seed.run and seed.run.path.relative_to(study.path).as_posix(), brief(seed.error)]
            row += [arrival and arrival.spacing, comparison.scores[entry].get(seed.seed)]
            if comparison.choosing_split:
                row.append(final.get("round"))
            if comparison.has_privacy:
                row.append(entry.privacy_conditions)
            rows.append(row)
    write_csv(study.directory.results_file, header, rows)


def write_study_report(
    study: Study, path: Path | None = None, comparison: Comparison | None = None, is_interim: bool = False
) -> None:
    comparison = comparison or comparison_of(study)
    write_comparison(path or study.directory.report, study.path.name, comparison, describe_status(study), is_interim)


def describe_status(study: Study) -> str | None:
    """Say that a study has not finished, in words that stay true if its process is killed."""
    status = study.status
    if status == "finished":
        return None
    if status == "running":
        state = f"had not finished when this was written, at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"
        return f"The study {state}. If it has stopped since, `raysim resume` continues it."
    state = "was interrupted" if status == "interrupted" else "has failed"
    return f"The study {state}, so these results are incomplete. `raysim resume` continues it."
