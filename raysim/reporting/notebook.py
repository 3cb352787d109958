"""What a notebook shows for a run, a search or a study. It runs none of the user's code."""

from raysim.reporting.comparing.differences import paired_differences
from raysim.reporting.comparing.tables import differences_table, summary_table
from raysim.reporting.comparing.verdict import describe_setup, state_verdict
from raysim.reporting.pages import Table, number, render_summary
from raysim.reporting.run_report import describe_execution, final_tables
from raysim.reporting.study_report import comparison_of
from raysim.runs.experiments import Study
from raysim.runs.guarantee import guarantee_of
from raysim.runs.run import Run
from raysim.runs.searches import Search

Summary = tuple[list[str], list[Table]]


def summarize_as_html(result: object) -> str | None:
    """Return None for a result that has no summary, which a notebook then shows by its `repr`."""
    if isinstance(result, Run):
        paragraphs, tables = _summarize_run(result)
    elif isinstance(result, Search):
        paragraphs, tables = _summarize_search(result)
    elif isinstance(result, Study):
        paragraphs, tables = _summarize_study(result)
    else:
        return None
    return render_summary(f"{type(result).__name__} {result.location}: {result.status}", paragraphs, tables)


def _summarize_run(run: Run) -> Summary:
    rows = run.directory.metrics.read()
    settings = run.settings
    seconds = sum(row["seconds"] for row in rows)
    paragraphs = [
        f"{settings['algorithm']['name']} has trained {max(len(rows) - 1, 0):,} of {settings['rounds']:,} rounds, in "
        f"{seconds:,.1f} real seconds on the execution path {describe_execution(run)}."
    ]
    if guarantee := guarantee_of(run):
        paragraphs.append(f"Privacy: {guarantee.describe()}.")
    return [*paragraphs, *filter(None, [run.record.get("error")])], final_tables(run.final)


def _summarize_search(search: Search) -> Summary:
    score = f"{search.settings['objective']['split']} {search.record['metric']}"
    paragraphs = [f"The best {score} is {number(search.best_score, score)}."] if search.record.get("best") else []
    paragraphs += [tuned.warning for tuned in search.tuned if tuned.warning]
    rows = [[tuned.key, tuned.searched.describe(), number(tuned.winner)] for tuned in search.tuned]
    return [*paragraphs, *filter(None, [search.record.get("error")])], [Table(["tuned", "range", "winner"], rows)]


def _summarize_study(study: Study) -> Summary:
    comparison = comparison_of(study)
    tables = [summary_table(comparison)]
    if differences := paired_differences(comparison):
        tables.append(differences_table(comparison, differences))
    return [describe_setup(comparison), *state_verdict(comparison)], tables
