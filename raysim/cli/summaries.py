"""What the commands print when they end."""

from raysim.core.files import with_addresses
from raysim.core.notices import some
from raysim.core.terminal import show
from raysim.reporting.pages import Table, number
from raysim.reporting.progress import headline
from raysim.reporting.tables import print_table
from raysim.runs.experiments import Study
from raysim.runs.guarantee import guarantee_of
from raysim.runs.run import Run
from raysim.runs.searches import Search
from raysim.tuning.study_plan import CellWork


def summarize(result: Run | Search | Study) -> None:
    if isinstance(result, Run):
        print(f"Final, round {result.final['round']}: {headline(result.final)}")
        if result.record["watched"]:
            print(f"Best, round {result.best['round']}: {headline(result.best)}")
        if guarantee := guarantee_of(result):
            show(f"Privacy after round {result.final['round']}: {guarantee.describe()}")
        if faults := [f"{name.replace('_', ' ')} {count}" for name, count in result.events.items() if count]:
            print(f"Faults survived: {', '.join(faults)}")
    elif isinstance(result, Search):
        _summarize_search(result)
    else:
        from raysim.reporting.study_report import comparison_of

        print_table(comparison_of(result).summary())
        print(with_addresses(f"Results: {result.directory.results_file}"))
    print(with_addresses(f"Report: {result.directory.report}"))


def _summarize_search(search: Search) -> None:
    from raysim.reporting.search_report import edge_warnings

    score = f"{search.settings['objective']['split']} {search.record['metric']}"
    values = " ".join(f"{key}={number(value)}" for key, value in search.best_parameters.items())
    print(f"Best {score}: {number(search.best_score, score)}, with {values}")
    for warning in edge_warnings(search):
        print(warning)
    print(with_addresses(f"Config: {search.directory.best_file}"))


def print_plan(cells: list[CellWork]) -> None:
    counts = [[cell.trials, cell.trial_rounds, cell.runs, cell.run_rounds] for cell in cells]
    rows = [[c.name, ", ".join(c.searched), *map(number, own)] for c, own in zip(cells, counts, strict=True)]
    total = [
        f"{len(cells)} cell{'s' * (len(cells) > 1)}",
        "",
        *(number(sum(each)) for each in zip(*counts, strict=True)),
    ]
    print_table(Table(["cell", "searched", "trials", "their rounds, at most", "runs", "their rounds"], [*rows, total]))


def print_estimates(cells: list[CellWork]) -> None:
    timed = [cell for cell in cells if cell.problem is None]
    if timed:
        rows = [[cell.name, f"{cell.round_seconds:,.3f}", f"{cell.worker_hours:,.3f}"] for cell in timed]
        total = [f"{len(timed)} of {len(cells)} cells", "", f"{sum(cell.worker_hours or 0 for cell in timed):,.3f}"]
        print_table(Table(["cell", "seconds a round", "worker-hours"], [*rows, total]))
        devices = " or ".join(sorted({"GPU" if cell.device == "cuda" else "CPU" for cell in timed}))
        print(
            f"That is for workers like this machine's {devices}, if nothing stops early. "
            "It leaves out each run's start, and searched settings that change a round's cost."
        )
    for problem in dict.fromkeys(cell.problem for cell in cells if cell.problem):
        print(f"Not timed, {some([cell.name for cell in cells if cell.problem == problem], 3)}: {problem}")
