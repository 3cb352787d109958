"""A comparison's tables, for the page and as plain numbers for CSV."""

from collections.abc import Collection, Iterator, Sequence

from raysim.config.default_space import tunable_values
from raysim.core.files import readable_size
from raysim.core.metric_names import base_of
from raysim.reporting.comparing.comparison import Comparison, mean_and_std
from raysim.reporting.comparing.differences import Difference
from raysim.reporting.comparing.digits import MISSING, Digits
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.pages import Table, is_share, number, title_of
from raysim.reporting.run_report import describe_execution

Values = tuple[list[str], list[list[object]]]
"""A CSV file's header and rows."""
Columns = dict[str, list[str]]

EDGE, INCOMPLETE, OTHER_ROWS = "†", "‡", "§"
MARKS = {
    EDGE: "A tuned value lies at the end of its range.",
    INCOMPLETE: "Not every seed has a score.",
    OTHER_ROWS: "Scored on other test rows or on other data, and so not ranked.",
}
_SMALLEST_P = 0.001


def marks_of(comparison: Comparison, entry: Entry) -> str:
    """Return the signs that qualify a cell's score."""
    applies = {
        EDGE: any(tuned.end for tuned in entry.tuned),
        INCOMPLETE: bool(comparison.scores[entry]) and not comparison.has_every_score(entry),
        OTHER_ROWS: entry in comparison.unranked,
    }
    return "".join(mark for mark in MARKS if applies[mark])


def explain_marks(comparison: Comparison) -> list[str]:
    used = {mark for entry in comparison.entries for mark in marks_of(comparison, entry)}
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]


def summary_table(comparison: Comparison) -> Table:
    """The ranked score comes first, and the best of each panel is bold."""
    entries = comparison.entries
    scores = _spreads(comparison.metric, [comparison.scores[entry].values() for entry in entries])
    marked = [f"{score} {marks_of(comparison, entry)}".strip() for score, entry in zip(scores, entries, strict=True)]
    columns = {comparison.score_name: marked, **_other_metrics(comparison), **_target_columns(comparison)}
    if comparison.has_privacy:
        columns["privacy"] = [entry.privacy_conditions or MISSING for entry in entries]
    columns["seeds"] = [str(len(entry.finished)) for entry in entries]
    columns["status"] = [entry.status for entry in entries]
    best = [entry for panel in comparison.panels.values() for entry in comparison.best_of(panel)]
    bold = {(entries.index(entry), len(comparison.axes)) for entry in best}
    notes = explain_marks(comparison)
    if comparison.personal:
        methods = ", ".join(dict.fromkeys(map(comparison.method_of, comparison.personal)))
        notes.insert(0, f"Scored by their personal models: {methods}.")
    return Table(*_by_cell(comparison, entries, columns), labels=len(comparison.axes), bold=bold, notes=notes)


def _by_cell(comparison: Comparison, entries: Sequence[Entry], columns: Columns) -> tuple[list[str], list[list[str]]]:
    rows = [
        [*entry.cell.labels.values(), *(column[place] for column in columns.values())]
        for place, entry in enumerate(entries)
    ]
    return [*comparison.axes, *columns], rows


def _spreads(metric: str, samples: Sequence[Collection[float]]) -> list[str]:
    return list(map(Digits.of(metric, samples).write_spread, samples))


def _other_metrics(comparison: Comparison) -> Columns:
    """Return the scored round's metrics, apart from those that the score repeats."""
    columns = {}
    for key in comparison.metrics:
        title = title_of(key, False)
        is_global = bool(comparison.personal) and key.startswith("test_")
        if is_global:
            title = f"global {title}"
        elif key in (comparison.metric, f"personal_{comparison.metric}"):
            continue
        samples = [
            comparison.values(entry, key) if entry.has_global_model or not is_global else []
            for entry in comparison.entries
        ]
        if any(samples):
            columns[title] = _spreads(key, samples)
    return columns


def describe_target(comparison: Comparison) -> str:
    """Name the column of the rounds to the target."""
    assert comparison.target is not None
    target = f"{100 * comparison.target:.4g}%" if is_share(comparison.metric) else f"{comparison.target:.4g}"
    return f"rounds to {target}"


def _target_columns(comparison: Comparison) -> Columns:
    if comparison.target is None:
        return {}
    rounds = [_rounds_to_target(comparison, entry) for entry in comparison.entries]
    digits = Digits.of_rounds(rounds)
    texts = []
    for entry, sample in zip(comparison.entries, rounds, strict=True):
        text = digits.write_spread(sample)
        if (spacing := evaluation_spacing(comparison, entry) or 1) > 1:
            text = f"≤ {text}, in steps of {spacing}"
        if len(sample) < len(entry.finished):
            text = f"{text} ({len(sample)} of {len(entry.finished)} seeds)" if sample else "not reached"
        texts.append(text)
    columns = {describe_target(comparison): texts}
    if comparison.is_timed:
        times = [_sim_seconds_to_target(comparison, entry) for entry in comparison.entries]
        columns["simulated seconds to it"] = _spreads("sim_seconds", times)
    return columns


def _rounds_to_target(comparison: Comparison, entry: Entry) -> list[float]:
    return [arrival.round for arrival in comparison.arrivals(entry).values()]


def _sim_seconds_to_target(comparison: Comparison, entry: Entry) -> list[float]:
    times = (arrival.sim_seconds for arrival in comparison.arrivals(entry).values())
    return [time for time in times if time is not None]


def evaluation_spacing(comparison: Comparison, entry: Entry) -> int | None:
    """Return the most rounds between the evaluation that met the target and the one before it."""
    return max((arrival.spacing for arrival in comparison.arrivals(entry).values()), default=None)


def summary_values(comparison: Comparison) -> Values:
    records = [dict(_summary_record(comparison, entry)) for entry in comparison.entries]
    rows: list[list[object]] = [
        [*entry.cell.labels.values(), *record.values()]
        for entry, record in zip(comparison.entries, records, strict=True)
    ]
    return [*comparison.axes, *records[0]], rows


def _summary_record(comparison: Comparison, entry: Entry) -> Iterator[tuple[str, object]]:
    def moments(name: str, sample: Collection[float]) -> Iterator[tuple[str, object]]:
        return zip((f"{name}_mean", f"{name}_std"), mean_and_std(sample), strict=True)

    rounds = _rounds_to_target(comparison, entry)
    yield from moments("ranked_score", comparison.scores[entry].values())
    for key in comparison.metrics:
        yield from moments(key, comparison.values(entry, key))
    yield from moments("rounds_to_target", rounds)
    yield "target", comparison.target
    yield "seeds_at_target", len(rounds)
    yield "seeds", len(entry.finished)
    yield "status", entry.status
    if any(each.tuned for each in comparison.entries):
        yield "at_end_of_range", " ".join(tuned.key for tuned in entry.tuned if tuned.end)
    yield "rounds_to_target_step", evaluation_spacing(comparison, entry)
    if comparison.is_timed:
        yield from moments("sim_seconds_to_target", _sim_seconds_to_target(comparison, entry))
    if comparison.has_privacy:
        yield "privacy", entry.privacy_conditions


def differences_table(comparison: Comparison, differences: Sequence[Difference]) -> Table:
    digits = Digits.of(comparison.metric, [scores.values() for scores in comparison.scores.values()])
    unit = ", in points" if digits.is_percentage else ""
    intervals = [difference.interval for difference in differences]
    columns = {
        f"difference{unit}": [digits.write(difference.mean, "+") for difference in differences],
        "95% interval": [
            f"[{digits.write(ends[0], '+')}, {digits.write(ends[1], '+')}]" if ends else MISSING for ends in intervals
        ],
        "p": [_write_p(difference.p) for difference in differences],
        "paired seeds": [str(len(each.values)) if each.has_same_rows else "other test rows" for each in differences],
    }
    if not all(difference.has_every_seed or not difference.has_same_rows for difference in differences):
        columns["status"] = [difference.entry.status for difference in differences]
    header, rows = _by_cell(comparison, [difference.entry for difference in differences], columns)
    caption = f"{title_of(comparison.metric)} minus that of {comparison.baseline}"
    return Table(header, rows, caption, labels=len(comparison.axes))


def _write_p(p: float | None) -> str:
    if p is None:
        return MISSING
    return f"< {_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def differences_values(comparison: Comparison, differences: Sequence[Difference]) -> Values:
    """The other axes follow the five columns that are always there. So does `seeds`, where a pair is missing."""
    header = ["method", "difference", "low", "high", "p"]
    header += [f"{axis}_axis" if axis in (*header, "seeds") else axis for axis in comparison.other_axes]
    lacks_seeds = not all(difference.has_every_seed for difference in differences)
    rows: list[list[object]] = []
    for difference in differences:
        labels = difference.entry.cell.labels
        low, high = difference.interval or (None, None)
        row: list[object] = [labels[comparison.compared], difference.mean, low, high, difference.p]
        row += [labels[axis] for axis in comparison.other_axes]
        rows.append([*row, len(difference.values)] if lacks_seeds else row)
    return [*header, "seeds"] if lacks_seeds else header, rows


def ranking_table(comparison: Comparison, axis: str | None) -> Table:
    ranks = comparison.ranks(axis)
    header = [comparison.compared, *(f"{axis}: {value}" if axis else "rank" for value in ranks)]
    rows = []
    for method in comparison.methods:
        standings = [column[method] for column in ranks.values()]
        rows.append(
            [method, *(f"{rank or 'not ranked'} ({number(mean, comparison.metric)})" for rank, mean in standings)]
        )
    return Table(header, rows)


def costs_table(comparison: Comparison) -> Table:
    entries = comparison.entries
    worst = f"test_{base_of(comparison.objective)}_worst"

    def mean_total(entry: Entry, key: str) -> float | None:
        return mean_and_std([sum(row[key] for row in rows) for rows in entry.finished.values()])[0]

    def sizes(key: str) -> list[str]:
        totals = (mean_total(entry, key) for entry in entries)
        return [MISSING if total is None else readable_size(round(total)) for total in totals]

    def worst_tenth(entry: Entry) -> list[float]:
        return (
            comparison.values(entry, f"personal_{worst}")
            or comparison.values(entry, f"own_{worst}")
            or comparison.values(entry, worst)
        )

    seconds = [mean_total(entry, "seconds") for entry in entries]
    digits = Digits.of("seconds", [[value for value in seconds if value]])
    columns = {
        "worst tenth": _spreads(worst, list(map(worst_tenth, entries))),
        "sent up": sizes("bytes_up"),
        "sent down": sizes("bytes_down"),
        "real seconds": list(map(digits.write, seconds)),
        "execution path": [
            " or ".join(dict.fromkeys(map(describe_execution, entry.finished_runs.values()))) or MISSING
            for entry in entries
        ],
    }
    return Table(*_by_cell(comparison, entries, columns), labels=len(comparison.axes))


def best_rounds_table(comparison: Comparison) -> Table | None:
    """Return the table of the cells that watched a metric under `stopping`, if any did."""
    bests = {
        entry: [run.best for run in entry.finished_runs.values() if run.record["watched"]]
        for entry in comparison.entries
    }
    entries = [entry for entry in comparison.entries if bests[entry]]
    if not entries:
        return None
    best_rounds = [[row["round"] for row in bests[entry]] for entry in entries]
    last_rounds = [[rows[-1]["round"] for rows in entry.finished.values()] for entry in entries]
    scores = [[row.get(comparison.scored_key(entry)) for row in bests[entry]] for entry in entries]
    digits = Digits.of_rounds(best_rounds)
    columns = {
        "best round": list(map(digits.write_spread, best_rounds)),
        "last round": list(map(digits.write_spread, last_rounds)),
        f"{comparison.score_name} in the best round": _spreads(
            comparison.metric, [[score for score in sample if score is not None] for sample in scores]
        ),
    }
    caption = "The best round, by the validation data"
    return Table(*_by_cell(comparison, entries, columns), caption, labels=len(comparison.axes))


def tuned_table(comparison: Comparison) -> Table:
    """List, for each cell, what was tuned, over what range, and what won."""
    rows = []
    warnings = []
    for entry in comparison.entries:
        labels = list(entry.cell.labels.values())
        if not entry.tuned:
            rows.append([*labels, "nothing" if entry.histories else MISSING, "", ""])
        for tuned in entry.tuned:
            searched = f"{tuned.searched.describe()}, widened" if tuned.was_widened else tuned.searched.describe()
            winner = f"{number(tuned.winner)} {EDGE}" if tuned.end else number(tuned.winner)
            rows.append([*labels, tuned.key, searched, winner])
            labels = [""] * len(labels)
            if tuned.end:
                warnings.append(f"{EDGE} {entry.cell.name}: {tuned.warning}")
    return Table([*comparison.axes, "tuned", "range", "winner"], rows, labels=len(comparison.axes), notes=warnings)


def left_alone_table(comparison: Comparison) -> Table:
    """List each cell's settings of the optimizers and the method that no search chose."""
    texts = []
    for entry in comparison.entries:
        if entry.cell.search:
            values = entry.cell.search.left_alone
        else:
            values = tunable_values(entry.first_run.settings) if entry.first_run else {}
        texts.append(", ".join(f"{key}={number(value)}" for key, value in values.items()) or MISSING)
    return Table(*_by_cell(comparison, comparison.entries, {"left alone": texts}), labels=len(comparison.axes))
