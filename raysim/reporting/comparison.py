"""Cells of runs compared in numbers: means and spreads, rounds to a target, and rankings."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from raysim.core.files import readable_size
from raysim.core.metric_names import base_of, key_of, mode_of
from raysim.reporting.pages import Table, is_share, number, title_of
from raysim.runs.experiments import CellResult
from raysim.runs.guarantee import guarantee_of
from raysim.runs.metrics import Row
from raysim.runs.run import Run

TARGET_SHARE = 0.95
HEADLINE_METRICS: tuple[str, ...] = (
    "test_accuracy",
    "test_loss",
    "personal_test_accuracy",
    "client_test_accuracy",
    "test_mae",
)
HEADLINE_METRICS += ("test_attack_success", "test_perplexity", "epsilon", "psnr", "baseline_psnr")


@dataclass(frozen=True)
class Entry:
    cell: CellResult

    @cached_property
    def histories(self) -> dict[int, list[Row]]:
        """By the seed's place in the cell."""
        histories = {at: seed.run.directory.metrics.read() for at, seed in enumerate(self.cell.seeds) if seed.run}
        for at, rows in histories.items():
            if rows and (attack := self.cell.seeds[at].attack):
                rows[-1] |= {"psnr": attack.psnr, "baseline_psnr": attack.baseline_psnr}
        return histories

    @property
    def finished(self) -> list[list[Row]]:
        return [rows for at, rows in self.histories.items() if self.cell.seeds[at].status == "finished"]

    @property
    def is_whole(self) -> bool:
        return len(self.finished) == len(self.cell.seeds)

    @property
    def status(self) -> str:
        others = [seed.status for seed in self.cell.seeds if seed.status != "finished"]
        return ", ".join(f"{others.count(each)} {each}" for each in dict.fromkeys(others)) or "finished"

    def finals(self, metric: str) -> list[float]:
        return [rows[-1][metric] for rows in self.finished if rows[-1].get(metric) is not None]

    def scores(self, metric: str, best_of: Callable[..., float] | None) -> list[float]:
        """As a search scores a trial: on the personal models where there are any."""
        key = self.scored_key(metric)
        if not best_of:
            return self.finals(key)
        measured = ([row[key] for row in rows[1:] if row.get(key) is not None] for rows in self.finished)
        return [best_of(values) for values in measured if values]

    def repeats(self, metric: str) -> bool:
        """Without a global model, the personal metrics only repeat the plain ones."""
        return metric.startswith("personal_") and not all(run.record["global_model"] for run in self.runs)

    def scored_key(self, metric: str) -> str:
        return f"personal_{metric}" if self.finals(f"personal_{metric}") else metric

    @cached_property
    def runs(self) -> list[Run]:
        return [seed.run for seed in self.cell.seeds if seed.run and seed.status == "finished"]

    @cached_property
    def privacy_conditions(self) -> str:
        """What goes with the cell's ε, in words. It is empty for a cell without privacy."""
        guarantees = (guarantee_of(seed.run) for seed in self.cell.seeds if seed.run)
        return " / ".join(dict.fromkeys(guarantee.conditions() for guarantee in guarantees if guarantee))


def rounds_to(target: float | None, rows: list[Row]) -> int | None:
    """The first evaluated round at or above the target."""
    return next((row["round"] for row in rows if target and (row.get("test_accuracy") or 0) >= target), None)


def evaluation_spacing(target: float | None, rows: list[Row]) -> int | None:
    """The rounds from the evaluation before the target to the one that met it."""
    if (reached := rounds_to(target, rows)) is None:
        return None
    return reached - max((row["round"] for row in rows[:reached] if "test_loss" in row), default=reached - 1)


def mean_and_std(values: list[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


class Comparison:
    def __init__(self, cells: list[CellResult], target: float | None = None, rank_by: str | None = None) -> None:
        self.entries = [Entry(cell) for cell in cells]
        self.axes = list(cells[0].labels)
        self.compared = "method" if "method" in self.axes else next(iter(self.axes), "")
        """The axis whose values share a chart and are ranked."""
        search = next((cell.search for cell in cells if cell.search), None)
        runs = [run for entry in self.entries for run in entry.runs[:1]]
        self.asked = list(
            dict.fromkeys(n for run in runs for n in run.settings.get("evaluation", {}).get("metrics", []))
        )
        """The metrics that the runs added to their task's."""
        tuned = search.record["metric"] if search else None
        objectives = [key_of(name, "test", False) for name in (rank_by, tuned) if name]
        wanted = [*objectives, *(f"test_{name}" for name in self.asked[:2])]
        candidates = dict.fromkeys([*HEADLINE_METRICS, *(each + key for key in wanted for each in ("", "personal_"))])
        self.metrics = [key for key in candidates if any(e.finals(key) and not e.repeats(key) for e in self.entries)]
        self.metric = next((name for name in (*objectives, *self.metrics) if name in self.metrics), "test_loss")
        """What ranks the cells: `rank_by`, or the test metric that they were tuned for."""
        self.objective = self.metric.replace("test_", "", 1)
        is_tuned = search is not None and self.objective == tuned
        modes = {name: mode for run in runs for name, mode in run.record["modes"].items()}
        mode = mode_of(self.objective) or modes.get(base_of(self.objective))
        self._maximize = search.record["maximize"] if search and is_tuned else mode != "min"
        self.problem = None
        """Why `rank_by` does not rank them."""
        if rank_by and runs and self.objective != rank_by:
            self.problem = f"No finished run has a value of {objectives[0]}. See evaluation.metrics."
        elif rank_by and runs and not (mode or is_tuned):
            self.problem = f"{rank_by} is taken to be better when higher. A raysim.Metric can state its mode."
        is_best = search and is_tuned and search.settings["objective"]["over"] == "best"
        self._best_of = (max if self._maximize else min) if is_best else None
        means = [statistics.fmean(finals) for entry in self.entries if (finals := entry.finals("test_accuracy"))]
        self.target = target or (math.floor(100 * TARGET_SHARE * max(means)) / 100 if means else None)

    @property
    def ranked_by(self) -> str:
        is_personal = any(entry.scored_key(self.metric) != self.metric for entry in self.entries)
        when = " in the best evaluated round, as the search scored it" * bool(self._best_of)
        return title_of(self.metric, False) + when + ", of the personal models where a method has them" * is_personal

    @property
    def has_privacy(self) -> bool:
        return any(entry.privacy_conditions for entry in self.entries)

    def values_of(self, axis: str) -> list[str]:
        return list(dict.fromkeys(entry.cell.labels.get(axis, "base") for entry in self.entries))

    def panels(self) -> dict[str, list[Entry]]:
        """The entries that differ only in the compared axis, by the values of the others."""
        panels: dict[str, list[Entry]] = {}
        for entry in self.entries:
            others = [f"{axis}: {value}" for axis, value in entry.cell.labels.items() if axis != self.compared]
            panels.setdefault(", ".join(others), []).append(entry)
        return panels

    def summary(self) -> Table:
        header = [*self.axes, *(title_of(name, False) for name in self.metrics)]
        header += [f"rounds to {100 * self.target:.4g}%"] if self.target else []
        has_times = bool(self.target) and any(entry.finals("sim_seconds") for entry in self.entries)
        header += ["simulated seconds to it"] * has_times
        if self.has_privacy:
            header.append("privacy")
        rows = []
        for entry in self.entries:
            cells = [*entry.cell.labels.values(), *(_spread(entry.finals(name), name) for name in self.metrics)]
            if self.target:
                reached = self._reached(entry)
                partly = f" ({len(reached)} of {len(entry.finished)} seeds)" * (len(reached) < len(entry.finished))
                text = _spread(reached, "rounds")
                text = f"≤ {text}, in steps of {spacing}" if (spacing := self._spacing(entry) or 1) > 1 else text
                cells.append(text + partly if reached else "not reached" if entry.finished else "–")
            cells += [_spread(self._times(entry), "seconds")] * has_times
            if self.has_privacy:
                cells.append(entry.privacy_conditions or "–")
            rows.append([*cells, str(len(entry.finished)), entry.status])
        return Table([*header, "seeds", "status"], rows, labels=len(self.axes))

    def costs(self) -> Table:
        worst, rows = f"test_{base_of(self.objective)}_worst", []
        for entry in self.entries:
            up, down, seconds = (
                mean_and_std([sum(row[key] for row in history) for history in entry.finished])[0]
                for key in ("bytes_up", "bytes_down", "seconds")
            )
            sizes = ["–" if size is None else readable_size(round(size)) for size in (up, down)]
            score = _spread(
                entry.finals(f"personal_{worst}") or entry.finals(f"own_{worst}") or entry.finals(worst), worst
            )
            rows.append([*entry.cell.labels.values(), score, *sizes, number(seconds)])
        return Table([*self.axes, "worst tenth", "sent up", "sent down", "seconds"], rows, labels=len(self.axes))

    def best_rounds(self) -> Table | None:
        """Of the cells under `stopping`."""
        rows = []
        for entry in self.entries:
            if bests := [run.best for run in entry.runs if run.record["watched"]]:
                key = entry.scored_key(self.metric)
                rounds = ([row["round"] for row in own] for own in (bests, [history[-1] for history in entry.finished]))
                values = [row[key] for row in bests if row.get(key) is not None]
                rows.append(
                    [*entry.cell.labels.values(), *(_spread(own, "rounds") for own in rounds), _spread(values, key)]
                )
        header = [*self.axes, "best round", "last round", f"{title_of(self.metric, False)} in the best round"]
        return Table(header, rows, "The best round, by the validation data", len(self.axes)) if rows else None

    def summary_values(self) -> tuple[list[str], list[list[object]]]:
        """The summary as plain numbers, for CSV."""
        names = [*self.metrics, "rounds_to_target"]
        header = [*self.axes, *(f"{name}_{part}" for name in names for part in ("mean", "std"))]
        is_timed = any(entry.finals("sim_seconds") for entry in self.entries)
        times = ["sim_seconds_to_target_mean", "sim_seconds_to_target_std"] * is_timed
        rows: list[list[object]] = []
        for entry in self.entries:
            samples = [*map(entry.finals, self.metrics), self._reached(entry)]
            numbers = [value for sample in samples for value in mean_and_std(sample)]
            tail = [self.target, len(samples[-1]), len(entry.finished), entry.status, self._spacing(entry)]
            rows.append([*entry.cell.labels.values(), *numbers, *tail, *mean_and_std(self._times(entry)) * is_timed])
            if self.has_privacy:
                rows[-1].append(entry.privacy_conditions)
        header += ["target", "seeds_at_target", "seeds", "status", "rounds_to_target_step", *times]
        if self.has_privacy:
            header.append("privacy")
        return header, rows

    def ranks(self, axis: str | None) -> dict[str, dict[str, tuple[int, float | None]]]:
        """For each value of `axis`, or for all cells together: each method's rank and mean.

        Other axes are averaged over. A method with a run that did not finish ranks after those without.
        """
        sign, ranks = (-1 if self._maximize else 1), {}
        for value in self.values_of(axis) if axis else ["all"]:
            standings = {}
            for method in self.values_of(self.compared):
                own = [e for e in self.entries if e.cell.labels[self.compared] == method]
                own = [e for e in own if not axis or e.cell.labels[axis] == value]
                mean = mean_and_std([score for entry in own for score in entry.scores(self.metric, self._best_of)])[0]
                standings[method] = (not all(e.is_whole for e in own), math.inf if mean is None else sign * mean), mean
            order = sorted(key for key, _ in standings.values())
            ranks[value] = {method: (order.index(key) + 1, mean) for method, (key, mean) in standings.items()}
        return ranks

    def ranking(self, axis: str | None) -> Table:
        ranks = self.ranks(axis)
        rows = [
            [method, *(f"{column[method][0]} ({number(column[method][1], self.metric)})" for column in ranks.values())]
            for method in self.values_of(self.compared)
        ]
        return Table([self.compared, *(f"{axis}: {value}" if axis else "rank" for value in ranks)], rows)

    def _spacing(self, entry: Entry) -> int | None:
        return max(filter(None, (evaluation_spacing(self.target, rows) for rows in entry.finished)), default=None)

    def _times(self, entry: Entry) -> list[float]:
        reached = (rows[count] for rows in entry.finished if (count := rounds_to(self.target, rows)) is not None)
        return [row["sim_seconds"] for row in reached if "sim_seconds" in row]

    def _reached(self, entry: Entry) -> list[float]:
        return [count for rows in entry.finished if (count := rounds_to(self.target, rows)) is not None]


def _spread(values: list[float], metric: str) -> str:
    mean, std = mean_and_std(values)
    if mean is None or std is None:
        return number(mean, metric)
    if is_share(metric):
        return f"{100 * mean:.2f} ± {100 * std:.2f}%"
    return f"{mean:.4g} ± {std:.2g}"
