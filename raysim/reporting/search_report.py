"""A search's `report.html`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from raysim.config.space import Dimension, Space
from raysim.core.addresses import mask_secrets
from raysim.core.errors import brief
from raysim.reporting.figures import as_data_url, by_round, new_axes, styled
from raysim.reporting.pages import Picture, Section, Table, number, write_page
from raysim.runs.guarantee import UNCOVERED_SEARCH
from raysim.runs.searches import Search
from raysim.runs.trials import TrialRecord, best_of, read_trials

TEST_SET_WARNING = "Trials were scored on the test set, so test results of the chosen configs are optimistic."

_SOURCES = {"default": "default", "user": "yours", "unknown": "not recorded"}
_MARKS = {"complete": ("o", "#1f77b4"), "pruned": ("v", "#9aa1ad"), "diverged": ("x", "#d62728"), "failed": ("+", "k")}


def edge_warnings(search: Search) -> list[str]:
    """Return the reasons to doubt a search's winner: an end of a range, or a breakdown on the confirming seed."""
    warnings = [tuned.warning for tuned in search.tuned if tuned.warning]
    outcome = (search.record.get("best") or {}).get("confirmation")
    if outcome not in (None, "complete"):
        warnings.append(f"The winner is not confirmed: on another seed it {outcome}, and no other trial did better.")
    return warnings


def write_search_report(search: Search, path: Path | None = None) -> None:
    record = search.record
    settings = search.settings
    space = {tuned.key: tuned.searched for tuned in search.tuned}
    trials, importances = read_trials(search.directory.storage)
    score = f"{settings['objective']['split']} {record['metric']}"
    best = best_of(trials, record["maximize"])
    if search.status == "finished":
        best = next((trial for trial in trials if trial.number == record["best"]["trial"]), best)
    confirmations = [trial.confirmation for trial in trials if trial.confirmation]
    facts = {"status": search.status, "trials": number(len(trials))}
    facts["rounds of trials"] = number(sum(trial.rounds for trial in trials) * len(settings["seeds"] or [0]))
    if confirmations:
        facts["rounds to confirm"] = number(sum(confirmation.rounds for confirmation in confirmations))
    if best:
        facts["winner" if search.status == "finished" else "best so far"] = f"trial {best.number}"
        facts[score] = number(best.score, score)
        facts |= {key: number(best.parameters.get(key)) for key in space}
    warnings = [*edge_warnings(search), *filter(None, [record.get("error")])]
    if settings["objective"]["split"] == "test":
        warnings.insert(0, TEST_SET_WARNING)
    if record.get("is_private"):
        warnings.append(UNCOVERED_SEARCH)
    if best and best.status == "pruned" and not best.confirmation:
        warnings.append(f"The best trial did not run to the end. It was stopped in round {best.rounds}.")

    with styled():
        overview = [_by_trial(trials, score, record["maximize"]), _curves(trials, best, score)]
        by_key = [_against(key, dimension, trials, score) for key, dimension in space.items()]
        keys = ["client.lr", "server.lr"] if {"client.lr", "server.lr"} <= space.keys() else list(space)[:2]
        if len(keys) == 2:
            by_key[:0] = [_map(keys, space, trials, best, score), *([_importances(importances)] if importances else [])]
        pictures = [[Picture(f.axes[0].get_title("left"), as_data_url(f)) for f in each] for each in (overview, by_key)]
    note = "A pruned trial's score is that of the round where it was stopped."
    if record["holds_out_validation"]:
        note += " The search held out its own validation data; best.yaml trains on all the training data."
    best_file = search.directory.best_file
    sections = [
        _tuned_section(search),
        *([_confirmation_section(trials, best, space, score)] if confirmations else []),
        Section("Scores", note, pictures[0]),
        Section("Parameters", pictures=pictures[1]),
        Section("Trials", tables=[_trials_table(trials, space, score)]),
        Section("best.yaml", code=mask_secrets(best_file.read_text(encoding="utf-8")) if best_file.exists() else ""),
    ]
    write_page(path or search.directory.report, search.path.name, facts, warnings, sections)


def _tuned_section(search: Search) -> Section:
    rows = []
    for tuned in search.tuned:
        widening = tuned.first.describe() if tuned.was_widened else "not widened"
        place = f"at the {tuned.end} end" if tuned.end else ""
        rows.append(
            [tuned.key, tuned.searched.describe(), _SOURCES[tuned.origin], widening, number(tuned.winner), place]
        )
    left_alone = ", ".join(f"{key} = {value:g}" for key, value in search.left_alone.items())
    note = f"Left alone: {left_alone}." if left_alone else ""
    return Section(
        "What was tuned", note, tables=[Table(["key", "range", "source", "widened from", "winner", ""], rows)]
    )


def _confirmation_section(trials: list[TrialRecord], best: TrialRecord | None, space: Space, score: str) -> Section:
    rows = []
    for trial in trials:
        if confirmation := trial.confirmation:
            values = [number(trial.parameters.get(key)) for key in space]
            scores = [number(each, score) for each in (trial.score, confirmation.score, confirmation.mean)]
            outcome = "winner" if trial is best else "" if confirmation.status == "complete" else confirmation.status
            rows.append([str(trial.number), *values, *scores, outcome, brief(confirmation.error) or ""])
    note = f"The best trials ran again on another seed, and the best mean {score} won."
    header = ["trial", *space, "in the search", "on the new seed", "mean", "outcome", "error"]
    return Section("Confirming the winner", note, tables=[Table(header, rows)])


def _trials_table(trials: list[TrialRecord], space: Space, score: str) -> Table:
    rows = []
    for trial in trials:
        values = [number(trial.parameters.get(key)) for key in space]
        outcome = [trial.status, _score_text(trial, score)]
        rows.append([str(trial.number), trial.origin, *outcome, *values, str(trial.rounds), brief(trial.error) or ""])
    return Table(["trial", "from", "status", score, *space, "rounds", "error"], rows)


def _has_score(trial: TrialRecord) -> bool:
    return trial.status in ("complete", "pruned")


def _score_text(trial: TrialRecord, score: str) -> str:
    return number(trial.score if _has_score(trial) else None, score)


def _scatter_scores(axes: Axes, trials: list[TrialRecord], places: list[Any], score: str) -> None:
    for status, (marker, colour) in _MARKS.items():
        chosen = [
            (place, t) for place, t in zip(places, trials, strict=True) if t.status == status and place is not None
        ]
        if chosen:
            # A trial without a score sits on the axis.
            heights = [trial.score if _has_score(trial) else 0.02 for _, trial in chosen]
            transform = axes.transData if _has_score(chosen[0][1]) else axes.get_xaxis_transform()
            points = np.array([place for place, _ in chosen]), np.array(heights)
            axes.plot(*points, marker, color=colour, label=status, transform=transform)
            axes.update_datalim([(place, 0) for place, _ in chosen], updatey=False)
    axes.set_ylabel(score)
    if "accuracy" in score:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _by_trial(trials: list[TrialRecord], score: str, maximize: bool) -> Figure:
    figure, axes = new_axes("Score by trial")
    _scatter_scores(axes, trials, [trial.number for trial in trials], score)
    if complete := [trial for trial in trials if trial.status == "complete"]:
        record = (np.maximum if maximize else np.minimum).accumulate(np.array([trial.score for trial in complete]))
        numbers = [*(trial.number for trial in complete), trials[-1].number]
        axes.step(numbers, [*record, record[-1]], where="post", color="#2ca02c", label="best so far", zorder=1)
    axes.set_xlabel("trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=5, columnspacing=0.8, handletextpad=0.2)
    return figure


def _curves(trials: list[TrialRecord], best: TrialRecord | None, score: str) -> Figure:
    figure, axes = new_axes("Each trial by round; the winner in green")
    for trial in trials:
        colour = "#2ca02c" if trial is best else _MARKS.get(trial.status, _MARKS["pruned"])[1]
        if trial.curve:
            rounds, scores = zip(*sorted(trial.curve.items()), strict=True)
            axes.plot(rounds, scores, ".-", color=colour, lw=2 if trial is best else 0.8, zorder=2 + (trial is best))
    axes.set_ylabel(score)
    by_round(axes, score)
    return figure


def _place(axes: Axes, side: str, key: str, dimension: Dimension, trials: list[TrialRecord]) -> list[Any]:
    """Set up one side of the axes for a key, and return each trial's place on it."""
    axis, values = getattr(axes, f"{side}axis"), [trial.parameters.get(key) for trial in trials]
    axis.set_label_text(key)
    if dimension.kind == "choice":
        names = list(
            dict.fromkeys(map(number, [*filter(lambda v: isinstance(v, int | float), dimension.values), *values]))
        )
        axis.set_ticks(range(len(names)), [name[-24:] for name in names])
        axes.set(**{f"{side}lim": (-0.5, len(names) - 0.5)})
        return [names.index(number(value)) for value in values]
    low, high = dimension.values
    if dimension.kind == "log":
        margin = (high / low) ** 0.04
        axes.set(**{f"{side}scale": "log", f"{side}lim": (low / margin, high * margin)})
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter() if high / low > 10 else FuncFormatter(lambda value, _: f"{value:g}"))
    else:
        axes.set(**{f"{side}lim": (low - (high - low) * 0.04, high + (high - low) * 0.04)})
    return [value if dimension.is_on_scale(value) else None for value in values]


def _against(key: str, dimension: Dimension, trials: list[TrialRecord], score: str) -> Figure:
    figure, axes = new_axes(f"Score against {key}")
    _scatter_scores(axes, trials, _place(axes, "x", key, dimension, trials), score)
    return figure


def _map(keys: list[str], space: Space, trials: list[TrialRecord], best: TrialRecord | None, score: str) -> Figure:
    figure, axes = new_axes(f"{keys[0]} against {keys[1]}; the winner is ringed")
    xs, ys = (
        np.array(_place(axes, side, key, space[key], trials), float) for side, key in zip("xy", keys, strict=True)
    )
    scores = np.array([trial.score if _has_score(trial) else np.nan for trial in trials], float)
    scale = Normalize(np.nanmin(scores), np.nanmax(scores)) if best else None
    for status, (marker, colour) in _MARKS.items():
        if (chosen := np.array([trial.status == status for trial in trials])).any():
            paint: Any = {"c": scores[chosen], "norm": scale} if status in ("complete", "pruned") else {"color": colour}
            dots = axes.scatter(xs[chosen], ys[chosen], 55, marker=marker, **paint)
            if best and status == best.status:
                figure.colorbar(dots, label=score, format=PercentFormatter(1) if "accuracy" in score else None)
                place = trials.index(best)
                axes.scatter(xs[place], ys[place], 220, facecolor="none", edgecolor="#2ca02c", linewidth=1.5)
    return figure


def _importances(importances: dict[str, float]) -> Figure:
    figure, axes = new_axes("Importance of each parameter")
    axes.barh(list(importances)[::-1], list(importances.values())[::-1], height=0.5)
    axes.set(xlim=(0, 1), xlabel="share, over all trials")
    return figure
