"""A comparison's tables, as its page shows them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from raysim.config.default_space import find_tunable_values
from raysim.core.files import format_size
from raysim.core.metric_names import EDGE_BYTES, get_base_metric, is_share
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.differences import Difference
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.comparing.number_format import NumberFormat, compute_mean
from raysim.reporting.comparing.ranking import rank_methods
from raysim.reporting.formatting import MISSING, format_number, spell_metric, title_metric
from raysim.reporting.pages import Table
from raysim.reporting.run_report import describe_execution

Columns = dict[str, list[str]]
"""By its heading, each column's text for each cell."""

_AT_EDGE = "†"
_INCOMPLETE = "‡"
_OTHER_ROWS = "§"
_MARK_MEANINGS = {
    _AT_EDGE: "A tuned value lies at the end of its range.",
    _INCOMPLETE: "Not every seed has a score.",
    _OTHER_ROWS: "Scored on other test rows or on other data, and so not ranked.",
}
_SMALLEST_P = 0.001


def _build_table(comparison: Comparison, entries: Sequence[Entry], columns: Columns, caption: str = "") -> Table:
    """Return a table with a row for each of these cells, which begins with its labels."""
    rows = [
        [*entry.cell.labels.values(), *(column[index] for column in columns.values())]
        for index, entry in enumerate(entries)
    ]
    return Table([*comparison.axes, *columns], rows, caption, label_columns=len(comparison.axes))


def _write_column(metric: str, samples: Sequence[Collection[float]]) -> list[str]:
    number_format = NumberFormat.for_metric(metric, samples)
    return [number_format.write_mean_and_std(sample) for sample in samples]


# The summary


def write_marks(comparison: Comparison, entry: Entry) -> str:
    """Return the footnote marks that qualify a cell's score."""
    applies = {
        _AT_EDGE: any(tuned.end for tuned in entry.tuned),
        _INCOMPLETE: bool(comparison.scores[entry]) and not comparison.has_every_score(entry),
        _OTHER_ROWS: entry in comparison.unranked,
    }
    return "".join(mark for mark in _MARK_MEANINGS if applies[mark])


def explain_marks(comparison: Comparison) -> list[str]:
    """Return a footnote for each mark that some cell has."""
    used = {mark for entry in comparison.entries for mark in write_marks(comparison, entry)}
    return [f"{mark} {meaning}" for mark, meaning in _MARK_MEANINGS.items() if mark in used]


def build_summary_table(comparison: Comparison) -> Table:
    """Return the main table. The ranked score comes first, and the best of each panel is bold."""
    entries = comparison.entries
    scores = _write_column(comparison.metric, [comparison.scores[entry].values() for entry in entries])
    marked = [f"{score} {write_marks(comparison, entry)}".strip() for score, entry in zip(scores, entries, strict=True)]
    columns = {comparison.score_name: marked, **_write_metric_columns(comparison), **_write_target_columns(comparison)}
    if comparison.has_privacy:
        columns["privacy"] = [entry.privacy_conditions or MISSING for entry in entries]
    columns["seeds"] = [str(len(entry.finished)) for entry in entries]
    columns["status"] = [entry.status for entry in entries]

    score_column = len(comparison.axes)
    bold = {(entries.index(entry), score_column) for entry in comparison.best_entries}
    notes = explain_marks(comparison)
    if comparison.personal_entries:
        notes.insert(0, f"Scored by their personal models: {', '.join(comparison.personal_methods)}.")
    return replace(_build_table(comparison, entries, columns), bold=bold, notes=notes)


def _write_metric_columns(comparison: Comparison) -> Columns:
    """Return the scored round's metrics, apart from those that the score repeats."""
    columns = {}
    for key in comparison.metrics:
        is_of_global_model = bool(comparison.personal_entries) and key.startswith("test_")
        if not is_of_global_model and key in (comparison.metric, f"personal_{comparison.metric}"):
            continue
        samples = [
            comparison.collect_values(entry, key) if entry.has_global_model or not is_of_global_model else []
            for entry in comparison.entries
        ]
        if any(samples):
            heading = f"global {spell_metric(key)}" if is_of_global_model else spell_metric(key)
            columns[heading] = _write_column(key, samples)
    return columns


def describe_target(comparison: Comparison) -> str:
    """Name the column of the rounds to the target."""
    assert comparison.target is not None
    target = f"{100 * comparison.target:.4g}%" if is_share(comparison.metric) else f"{comparison.target:.4g}"
    return f"rounds to {target}"


def _write_target_columns(comparison: Comparison) -> Columns:
    if comparison.target is None:
        return {}
    samples = [list_rounds_to_target(comparison, entry) for entry in comparison.entries]
    number_format = NumberFormat.for_rounds(samples)
    texts = []
    for entry, sample in zip(comparison.entries, samples, strict=True):
        text = number_format.write_mean_and_std(sample)
        spacing = find_evaluation_spacing(comparison, entry) or 1
        if spacing > 1:
            text = f"≤ {text}, in steps of {spacing}"
        if len(sample) < len(entry.finished):
            text = f"{text} ({len(sample)} of {len(entry.finished)} seeds)" if sample else "not reached"
        texts.append(text)
    columns = {describe_target(comparison): texts}
    if comparison.has_simulated_time:
        times = [list_seconds_to_target(comparison, entry) for entry in comparison.entries]
        columns["simulated seconds to it"] = _write_column("sim_seconds", times)
    return columns


def list_rounds_to_target(comparison: Comparison, entry: Entry) -> list[float]:
    """Return the round in which each seed met the target, for those that did."""
    return [arrival.round for arrival in comparison.find_arrivals(entry).values()]


def list_seconds_to_target(comparison: Comparison, entry: Entry) -> list[float]:
    """Return the simulated time at which each seed met the target, for those that did."""
    times = (arrival.sim_seconds for arrival in comparison.find_arrivals(entry).values())
    return [time for time in times if time is not None]


def find_evaluation_spacing(comparison: Comparison, entry: Entry) -> int | None:
    """Return the most rounds between the evaluation that met the target and the one before it."""
    return max((arrival.spacing for arrival in comparison.find_arrivals(entry).values()), default=None)


# Differences and ranks


def build_differences_table(comparison: Comparison, differences: Sequence[Difference]) -> Table:
    """Return each method's difference from the baseline, with its interval and its p-value."""
    samples = [scores.values() for scores in comparison.scores.values()]
    number_format = NumberFormat.for_metric(comparison.metric, samples)
    unit = ", in points" if number_format.is_percentage else ""
    columns = {
        f"difference{unit}": [number_format.write(difference.mean, "+") for difference in differences],
        "95% interval": [_write_interval(difference.interval, number_format) for difference in differences],
        "p": [_write_p_value(difference.p) for difference in differences],
        "paired seeds": [
            str(len(difference.values)) if difference.has_same_rows else "other test rows" for difference in differences
        ],
    }
    if any(difference.has_same_rows and not difference.has_every_seed for difference in differences):
        columns["status"] = [difference.entry.status for difference in differences]
    caption = f"{title_metric(comparison.metric)} minus that of {comparison.baseline}"
    return _build_table(comparison, [difference.entry for difference in differences], columns, caption)


def _write_interval(interval: tuple[float, float] | None, number_format: NumberFormat) -> str:
    if interval is None:
        return MISSING
    low, high = interval
    return f"[{number_format.write(low, '+')}, {number_format.write(high, '+')}]"


def _write_p_value(p: float | None) -> str:
    if p is None:
        return MISSING
    return f"< {_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def build_ranking_table(comparison: Comparison, axis: str | None) -> Table:
    """Return each method's rank and mean score, in a column for each value of `axis`."""
    rankings = rank_methods(comparison, axis)
    header = [comparison.compared_axis, *(f"{axis}: {label}" if axis else "rank" for label in rankings)]
    rows = []
    for method in comparison.methods:
        standings = [ranking[method] for ranking in rankings.values()]
        texts = [f"{rank or 'not ranked'} ({format_number(mean, comparison.metric)})" for rank, mean in standings]
        rows.append([method, *texts])
    return Table(header, rows)


# Costs and best rounds


def build_costs_table(comparison: Comparison) -> Table:
    """Return each cell's score on the worst tenth of its clients, its traffic and its real time."""
    entries = comparison.entries
    worst_key = f"test_{get_base_metric(comparison.objective)}_worst"
    seconds = [_compute_mean_total(entry, "seconds") for entry in entries]
    seconds_format = NumberFormat.for_metric("seconds", [[value for value in seconds if value]])
    columns = {
        "worst tenth": _write_column(worst_key, [_collect_worst(comparison, entry, worst_key) for entry in entries]),
        "sent up": [_write_bytes(entry, "bytes_up") for entry in entries],
        "sent down": [_write_bytes(entry, "bytes_down") for entry in entries],
        "sent above the edges": [_write_bytes(entry, EDGE_BYTES) for entry in entries],
        "real seconds": [seconds_format.write(value) for value in seconds],
        "execution path": [_write_execution_paths(entry) for entry in entries],
    }
    if not any(_compute_mean_total(entry, EDGE_BYTES) for entry in entries):
        del columns["sent above the edges"]
    return _build_table(comparison, entries, columns)


def _collect_worst(comparison: Comparison, entry: Entry, key: str) -> list[float]:
    """Return the values of the personal models, or else of the global one on the clients' own test examples."""
    return (
        comparison.collect_values(entry, f"personal_{key}")
        or comparison.collect_values(entry, f"own_{key}")
        or comparison.collect_values(entry, key)
    )


def _compute_mean_total(entry: Entry, key: str) -> float | None:
    """Return the sum over the rounds, as a mean over the finished seeds."""
    return compute_mean([sum(row.get(key, 0) for row in rows) for rows in entry.finished.values()])


def _write_bytes(entry: Entry, key: str) -> str:
    total = _compute_mean_total(entry, key)
    return MISSING if total is None else format_size(round(total))


def _write_execution_paths(entry: Entry) -> str:
    paths = dict.fromkeys(describe_execution(run) for run in entry.finished_runs.values())
    return " or ".join(paths) or MISSING


def build_best_rounds_table(comparison: Comparison) -> Table | None:
    """Return the table of the cells that watched a metric under `stopping`, if any did."""
    best_rows = {
        entry: [run.best for run in entry.finished_runs.values() if run.record["watched"]]
        for entry in comparison.entries
    }
    entries = [entry for entry in comparison.entries if best_rows[entry]]
    if not entries:
        return None
    best_rounds = [[row["round"] for row in best_rows[entry]] for entry in entries]
    last_rounds = [[rows[-1]["round"] for rows in entry.finished.values()] for entry in entries]
    scores = []
    for entry in entries:
        key = comparison.choose_key(entry)
        scores.append([row[key] for row in best_rows[entry] if row.get(key) is not None])
    rounds_format = NumberFormat.for_rounds(best_rounds)
    columns = {
        "best round": [rounds_format.write_mean_and_std(sample) for sample in best_rounds],
        "last round": [rounds_format.write_mean_and_std(sample) for sample in last_rounds],
        f"{comparison.score_name} in the best round": _write_column(comparison.metric, scores),
    }
    return _build_table(comparison, entries, columns, "The best round, by the validation data")


# Tuning


def build_tuned_table(comparison: Comparison) -> Table:
    """List, for each cell, what was tuned, over what range, and what won."""
    rows = []
    warnings = []
    for entry in comparison.entries:
        labels = list(entry.cell.labels.values())
        if not entry.tuned:
            rows.append([*labels, "nothing" if entry.histories else MISSING, "", ""])
        for tuned in entry.tuned:
            searched = tuned.searched.describe()
            if tuned.was_widened:
                searched += ", widened"
            winner = format_number(tuned.winner)
            if tuned.end:
                winner += f" {_AT_EDGE}"
                warnings.append(f"{_AT_EDGE} {entry.cell.name}: {tuned.warning}")
            rows.append([*labels, tuned.key, searched, winner])
            labels = [""] * len(labels)  # only a cell's first row names it
    header = [*comparison.axes, "tuned", "range", "winner"]
    return Table(header, rows, label_columns=len(comparison.axes), notes=warnings)


def build_left_alone_table(comparison: Comparison) -> Table:
    """List each cell's settings of the optimizers and the method that no search chose."""
    texts = [_write_untuned_values(entry) for entry in comparison.entries]
    return _build_table(comparison, comparison.entries, {"left alone": texts})


def _write_untuned_values(entry: Entry) -> str:
    values = {}
    if entry.cell.search:
        values = entry.cell.search.left_alone
    elif entry.first_run:
        values = find_tunable_values(entry.first_run.settings)
    return ", ".join(f"{key}={format_number(value)}" for key, value in values.items()) or MISSING
