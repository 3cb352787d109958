"""`summary.tex`: the ranked score as one plain booktabs table."""

import textwrap
from collections.abc import Collection, Sequence

from raysim.reporting.comparing.comparison import Comparison, mean_and_std
from raysim.reporting.comparing.digits import MISSING, Digits
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.comparing.tables import describe_target, evaluation_spacing, explain_marks, marks_of
from raysim.reporting.comparing.verdict import describe_setup
from raysim.reporting.latex import escape
from raysim.reporting.pages import title_of

# In characters of an article's 10-point font.
_PAGE_WIDTH, _SCORE_WIDTH, _NOTE_WIDTH = 70, 16, 52
# A score means little without these, so they go with it.
_COMPANIONS = ("epsilon", "test_attack_success", "psnr")


def write_paper_table(comparison: Comparison) -> str:
    """Methods are rows. The values of a second axis are columns where they fit, and otherwise groups of rows."""
    scores = _write_scores(comparison)
    if _fits_side_by_side(comparison):
        columns, lines = _side_by_side(comparison, scores)
    else:
        columns, lines = _one_row_a_cell(comparison, scores)
    notes = [line for note in _notes(comparison) for line in textwrap.wrap(note, _NOTE_WIDTH)]
    caption = f"{describe_setup(comparison)} Mean ± standard deviation of the {comparison.ranked_by}."
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. For a caption:",
            *(f"% {line}" for line in textwrap.wrap(escape(caption), 110, break_long_words=False)),
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            *(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {escape(note)}}} \\" for note in notes),
            "\\end{tabular}\n",
        ]
    )


def _fits_side_by_side(comparison: Comparison) -> bool:
    if len(comparison.other_axes) != 1 or _companions(comparison):
        return False
    widths = [max(_SCORE_WIDTH, len(value) + 2) for value in comparison.values_of(comparison.other_axes[0])]
    return max(map(len, comparison.methods)) + sum(widths) <= _PAGE_WIDTH


def _side_by_side(comparison: Comparison, scores: dict[Entry, str]) -> tuple[str, list[str]]:
    (axis,) = comparison.other_axes
    values = comparison.values_of(axis)
    texts = {(comparison.method_of(entry), entry.cell.labels[axis]): text for entry, text in scores.items()}
    title = escape(f"{_title(comparison.metric)} by {axis}")
    lines = [
        _row(["", rf"\multicolumn{{{len(values)}}}{{c}}{{{title}}}"]),
        rf"\cmidrule(l){{2-{len(values) + 1}}}",
        _row([escape(_heading(comparison.compared)), *map(escape, values)]),
        r"\midrule",
    ]
    for method in comparison.methods:
        lines.append(_row([escape(method), *(texts.get((method, value), escape(MISSING)) for value in values)]))
    return "l" + "r" * len(values), lines


def _one_row_a_cell(comparison: Comparison, scores: dict[Entry, str]) -> tuple[str, list[str]]:
    axes = [*comparison.other_axes, comparison.compared] if comparison.axes else []
    columns = {_title(comparison.metric): scores}
    for key in _companions(comparison):
        samples = {entry: comparison.values(entry, comparison.scored_key(entry, key)) for entry in comparison.entries}
        columns[_title(key)] = _write_column(samples, Digits.of(key, samples.values()))
    if _shows_rounds(comparison):
        columns[_heading(describe_target(comparison))] = _write_rounds(comparison)
    lines = [_row([escape(title) for title in (*map(_heading, axes), *columns)])]
    for panel in comparison.panels.values():
        lines.append(r"\midrule")
        for entry in panel:
            shown = axes if entry is panel[0] else axes[-1:]
            labels = [escape(entry.cell.labels[axis]) if axis in shown else "" for axis in axes]
            lines.append(_row([*labels, *(column[entry] for column in columns.values())]))
    return "l" * len(axes) + "r" * len(columns), lines


def _companions(comparison: Comparison) -> list[str]:
    return [key for key in _COMPANIONS if key in comparison.metrics and key != comparison.metric]


def _shows_rounds(comparison: Comparison) -> bool:
    return comparison.target is not None and not comparison.other_axes and not _companions(comparison)


def _write_scores(comparison: Comparison) -> dict[Entry, str]:
    samples = {entry: list(scores.values()) for entry, scores in comparison.scores.items()}
    best = [entry for panel in comparison.panels.values() for entry in comparison.best_of(panel)]
    texts = _write_column(samples, Digits.of(comparison.metric, samples.values()), best)
    for entry in comparison.entries:
        if not samples[entry] and entry.has_broken_runs:
            texts[entry] = "diverged" if "diverged" in entry.status else "failed"
        if marks := marks_of(comparison, entry):
            # The mark takes no room, so that the digits stay in line.
            texts[entry] += rf"\rlap{{\textsuperscript{{{escape(marks)}}}}}"
    return texts


def _write_rounds(comparison: Comparison) -> dict[Entry, str]:
    """A mean over only the seeds that met the target would flatter, so it needs all of them."""
    samples: dict[Entry, list[float]] = {}
    for entry in comparison.entries:
        arrivals = comparison.arrivals(entry).values()
        samples[entry] = [arrival.round for arrival in arrivals] if len(arrivals) == len(entry.finished) else []
    return _write_column(samples, Digits.of_rounds(samples.values()))


def _write_column(samples: dict[Entry, list[float]], digits: Digits, best: Collection[Entry] = ()) -> dict[Entry, str]:
    moments = {entry: mean_and_std(sample) for entry, sample in samples.items()}
    widest = max((len(digits.write(std)) for _, std in moments.values() if std is not None), default=0)
    texts = {}
    for entry, (mean, std) in moments.items():
        text = escape(digits.write(mean))
        texts[entry] = rf"\textbf{{{text}}}" if entry in best else text
        if std is not None:
            padding = "0" * (widest - len(digits.write(std)))
            texts[entry] += r" $\pm$ " + (rf"\phantom{{{padding}}}" if padding else "") + escape(digits.write(std))
    return texts


def _notes(comparison: Comparison) -> list[str]:
    notes = explain_marks(comparison)
    if comparison.personal:
        notes.append(f"Personal models: {', '.join(dict.fromkeys(map(comparison.method_of, comparison.personal)))}.")
    if _shows_rounds(comparison):
        spacing = max(evaluation_spacing(comparison, entry) or 1 for entry in comparison.entries)
        if spacing > 1:
            notes.append(f"Rounds are counted in steps of up to {spacing}.")
        if any(len(comparison.arrivals(entry)) < len(entry.finished) for entry in comparison.entries):
            notes.append(f"{MISSING} Not every seed reached the target.")
    conditions = dict.fromkeys(entry.privacy_conditions for entry in comparison.entries if entry.privacy_conditions)
    if len(conditions) == 1:
        return [*notes, f"ε holds at {next(iter(conditions))}."]
    private = (entry for entry in comparison.entries if entry.privacy_conditions)
    return [*notes, *(f"{entry.cell.name}: ε holds at {entry.privacy_conditions}." for entry in private)]


def _title(metric: str) -> str:
    title = {"epsilon": "ε", "psnr": "PSNR (dB)"}.get(metric, title_of(metric))
    return f"{title} (%)" if Digits.of(metric, []).is_percentage else title


def _heading(name: str) -> str:
    """Capitalise a word, but not a config's key."""
    return name if "." in name.split(" ")[0] else name[:1].upper() + name[1:]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
