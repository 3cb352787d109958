"""The score that ranks the cells, and all that follows from it: ranks, the best cell, and rounds to a target."""

import math
import statistics
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from raysim.config.study_schema import compared_axis
from raysim.core.errors import ConfigError, suggest
from raysim.core.metric_names import base_of, key_of, mode_of
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.comparing.scored_rows import ScoredRows, are_same_rows
from raysim.reporting.pages import is_share, title_of
from raysim.runs.experiments import CellResult
from raysim.runs.metrics import Row

TARGET_MARGIN = 0.05
HEADLINE_METRICS = (
    "test_accuracy",
    "test_loss",
    "personal_test_accuracy",
    "client_test_accuracy",
    "test_mae",
    "test_attack_success",
    "test_perplexity",
    "epsilon",
    "psnr",
    "baseline_psnr",
)


@dataclass(frozen=True)
class Arrival:
    """When a run's score first met the target."""

    round: int
    spacing: int
    """The rounds since the evaluation before."""
    sim_seconds: float | None


class Comparison:
    def __init__(
        self,
        cells: list[CellResult],
        target: float | None = None,
        rank_by: str | None = None,
        baseline: str | None = None,
    ) -> None:
        self.entries = [Entry(cell) for cell in cells]
        self.axes = list(cells[0].labels)
        self.compared = compared_axis(self.axes)
        """The axis whose values, the methods, share a chart and are ranked."""
        self.methods = self.values_of(self.compared)
        self.baseline = self.methods[0] if baseline is None else baseline
        if self.baseline not in self.methods:
            raise ConfigError(
                f"baseline: there is no {baseline!r} to compare with. {suggest(self.baseline, self.methods)}"
            )
        self._runs = [entry.first_run for entry in self.entries if entry.first_run]
        self._search = next((cell.search for cell in cells if cell.search), None)
        self._rank_by = rank_by
        self._target = target
        self.asked = _distinct(
            name for run in self._runs for name in run.settings.get("evaluation", {}).get("metrics", [])
        )
        """The metrics that the runs added to their task's."""
        tuned_for = self._search.record["metric"] if self._search else None
        objectives = [key_of(name, "test", False) for name in (rank_by, tuned_for) if name]
        self.metrics = self._measured_metrics([*objectives, *(f"test_{name}" for name in self.asked[:2])])
        """Those that the tables show."""
        candidates = [key for key in (*objectives, *self.metrics) if key in self.metrics]
        self.metric = next(iter([*candidates, *objectives]), "test_accuracy")
        """What ranks the cells: `rank_by`, or the test metric that they were tuned for."""
        self.objective = self.metric.removeprefix("test_")
        self._is_tuned = self.objective == tuned_for

    def _measured_metrics(self, wanted: list[str]) -> list[str]:
        keys = _distinct([*HEADLINE_METRICS, *(prefix + key for key in wanted for prefix in ("", "personal_"))])
        return [key for key in keys if any(entry.measures(key) and not entry.repeats(key) for entry in self.entries)]

    # The score

    @cached_property
    def _mode(self) -> str | None:
        if self._search and self._is_tuned:
            return "max" if self._search.record["maximize"] else "min"
        modes = {name: mode for run in self._runs for name, mode in run.record["modes"].items()}
        is_spread = self.objective.endswith("_std")
        return mode_of(self.objective) or ("min" if is_spread else modes.get(base_of(self.objective)))

    @property
    def sign(self) -> int:
        """1 where a higher score is better, and −1 where a lower one is."""
        return -1 if self._mode == "min" else 1

    @property
    def problem(self) -> str | None:
        """Why `rank_by` does not rank the cells as asked."""
        if not (self._rank_by and self.metrics):
            return None
        if self.objective != self._rank_by:
            return f"No run has a value of test_{self._rank_by}. See evaluation.metrics."
        if not self._mode:
            return f"{self._rank_by} is taken to be better when higher. A raysim.Metric can state its mode."
        return None

    @cached_property
    def personal(self) -> list[Entry]:
        """The cells that are scored by their personal models."""
        return [entry for entry in self.entries if entry.measures(f"personal_{self.metric}")]

    def scored_key(self, entry: Entry, metric: str | None = None) -> str:
        """Name a cell's value of a metric. Beside personal models, a global one is scored on the very same rows."""
        metric = metric or self.metric
        keys = (f"personal_{metric}", f"own_{metric}") if self.personal else ()
        return next((key for key in keys if entry.measures(key)), metric)

    @cached_property
    def choosing_split(self) -> str | None:
        """The split that chooses each run's round, where the search scored the best round. Otherwise it is the last.

        The test data chooses only if the user asked for that. If a cell has no validation data, no cell gets a choice.
        """
        if not (self._search and self.wants_best_round):
            return None
        searches = [entry.cell.search for entry in self.entries if entry.cell.search]
        is_on_test = all(search.settings["objective"].get("split") == "test" for search in searches)
        split = "test" if is_on_test else "validation"
        begun = [entry for entry in self.entries if entry.histories]
        return split if all(entry.measures(self._key_on(split, entry)) for entry in begun) else None

    @cached_property
    def wants_best_round(self) -> bool:
        return bool(self._search and self._is_tuned and self._search.settings["objective"]["over"] == "best")

    def _key_on(self, split: str, entry: Entry) -> str:
        return self.scored_key(entry).replace("test_", f"{split}_", 1)

    def _scored_row(self, entry: Entry, rows: list[Row]) -> Row:
        if not self.choosing_split:
            return rows[-1]
        key = self._key_on(self.choosing_split, entry)
        evaluated = [row for row in rows[1:] if row.get(key) is not None]
        return max(evaluated, key=lambda row: self.sign * row[key], default=rows[-1])

    def results(self, entry: Entry) -> dict[int, Row]:
        """Return each finished seed's last row, with the test metrics and the number of its scored round."""
        results = {}
        for seed, rows in entry.finished.items():
            scored = self._scored_row(entry, rows)
            tested = {key: scored.get(key) for key in rows[-1] | scored if "test_" in key}
            results[seed] = rows[-1] | tested | {"round": scored["round"]}
        return results

    def values(self, entry: Entry, key: str) -> list[float]:
        """Return a metric's value for each finished seed that has one. All test metrics are of the same round."""
        return [row[key] for row in self.results(entry).values() if row.get(key) is not None]

    @cached_property
    def scores(self) -> dict[Entry, dict[int, float]]:
        """For each cell, the score of each finished seed that has one."""
        scores = {}
        for entry in self.entries:
            key = self.scored_key(entry)
            values = {seed: row.get(key) for seed, row in self.results(entry).items()}
            scores[entry] = {seed: value for seed, value in values.items() if value is not None}
        return scores

    def mean_score(self, entry: Entry) -> float | None:
        return mean_and_std(self.scores[entry].values())[0]

    def has_every_score(self, entry: Entry) -> bool:
        return len(self.scores[entry]) == len(entry.cell.seeds)

    @property
    def score_name(self) -> str:
        return title_of(self.metric, False)

    @property
    def ranked_by(self) -> str:
        """The score in words."""
        when = (
            f"in the round that was best on the {self.choosing_split} data"
            if self.choosing_split
            else "in the last round"
        )
        whose = ", of the personal models where a method has them" if self.personal else ""
        return f"{self.score_name} {when}{whose}"

    # Who is compared with whom

    def values_of(self, axis: str) -> list[str]:
        return _distinct(entry.cell.labels.get(axis, "base") for entry in self.entries)

    def method_of(self, entry: Entry) -> str:
        return entry.cell.labels.get(self.compared, "base")

    @property
    def other_axes(self) -> list[str]:
        return [axis for axis in self.axes if axis != self.compared]

    @cached_property
    def panels(self) -> dict[str, list[Entry]]:
        """The cells that differ only in their method, by the values of the other axes."""
        panels: dict[str, list[Entry]] = {}
        for entry in self.entries:
            name = ", ".join(f"{axis}: {entry.cell.labels[axis]}" for axis in self.other_axes)
            panels.setdefault(name, []).append(entry)
        return panels

    @cached_property
    def _scored_rows(self) -> dict[Entry, dict[int, ScoredRows]]:
        scored_rows = {}
        for entry in self.entries:
            prefix = self.scored_key(entry).removesuffix(f"_{self.objective}")
            runs = entry.finished_runs
            scored_rows[entry] = {seed: ScoredRows.of(run, prefix, entry.cell.study) for seed, run in runs.items()}
        return scored_rows

    def have_same_rows(self, first: Entry, second: Entry) -> bool:
        return are_same_rows(self._scored_rows[first], self._scored_rows[second])

    @cached_property
    def unranked(self) -> list[Entry]:
        """The cells that were scored on other test rows than most of their panel, or than any other cell of it."""
        unranked = []
        for entries in self.panels.values():
            scored = [entry for entry in entries if entry.finished]
            if len(scored) > 1:
                scored.sort(key=lambda entry: self.method_of(entry) != self.baseline)
                groups = ([other for other in scored if self.have_same_rows(entry, other)] for entry in scored)
                largest = max(groups, key=len)
                unranked += [entry for entry in scored if len(largest) == 1 or entry not in largest]
        return unranked

    def best_of(self, panel: list[Entry]) -> list[Entry]:
        """Return the cell with the best mean score, or several that tie. Only cells with all their seeds count."""
        ranked = [entry for entry in panel if self.has_every_score(entry) and entry not in self.unranked]
        means = {entry: self.sign * statistics.fmean(self.scores[entry].values()) for entry in ranked}
        return [entry for entry in ranked if len(panel) > 1 and math.isclose(means[entry], max(means.values()))]

    def ranks(self, axis: str | None) -> dict[str, dict[str, tuple[int | None, float | None]]]:
        """For each value of `axis`, or for all cells together, return each method's rank and mean.

        Other axes are averaged over. A method that lacks a score ranks after the others, and one that was scored on
        other rows has no rank.
        """
        if not axis:
            return {"all": self._rank(self.entries)}
        return {
            value: self._rank([entry for entry in self.entries if entry.cell.labels[axis] == value])
            for value in self.values_of(axis)
        }

    def _rank(self, entries: list[Entry]) -> dict[str, tuple[int | None, float | None]]:
        by_method = {method: [entry for entry in entries if self.method_of(entry) == method] for method in self.methods}
        panel_count = max(map(len, by_method.values()))
        means = {}
        standings = {}
        for method, own in by_method.items():
            means[method] = mean = mean_and_std([score for entry in own for score in self.scores[entry].values()])[0]
            if mean is not None and not any(entry in self.unranked for entry in own):
                lacks_scores = len(own) < panel_count or not all(map(self.has_every_score, own))
                standings[method] = (lacks_scores, round(-self.sign * mean, 12))
            elif mean is None and any(entry.has_broken_runs for entry in own):
                standings[method] = (True, math.inf)
        order = sorted(standings.values())
        ranks = {method: order.index(standing) + 1 for method, standing in standings.items()}
        return {method: (ranks.get(method), means[method]) for method in self.methods}

    # The target

    @cached_property
    def target(self) -> float | None:
        """The user's, or else a round number about 5% short of the best mean score.

        Personal models often score far above global ones. So with both, it is what the best of each kind reach.
        """
        if self._target is not None:
            return self._target
        means_by_kind: dict[bool, list[float]] = {}
        contenders = [entry for entry in self.entries if self.has_every_score(entry) and entry not in self.unranked]
        for entry in contenders or self.entries:
            if (mean := self.mean_score(entry)) is not None:
                means_by_kind.setdefault(entry in self.personal, []).append(self.sign * mean)
        if not means_by_kind:
            return None
        best = min(map(max, means_by_kind.values()))
        eased = best - TARGET_MARGIN * abs(best)
        digits = 2 if is_share(self.metric) or not eased else 2 - math.floor(math.log10(abs(eased)))
        return round(self.sign * math.floor(eased * 10.0**digits) / 10.0**digits, digits)

    def arrivals(self, entry: Entry) -> dict[int, Arrival]:
        """Return, for each finished seed whose score met the target, the first evaluated round that did."""
        key = self.scored_key(entry)
        arrivals = {}
        for seed, rows in entry.finished.items():
            evaluated_before = -1
            for row in (row for row in rows if row.get(key) is not None):
                if self.target is not None and self.sign * row[key] >= self.sign * self.target:
                    arrivals[seed] = Arrival(row["round"], row["round"] - evaluated_before, row.get("sim_seconds"))
                    break
                evaluated_before = row["round"]
        return arrivals

    @property
    def has_privacy(self) -> bool:
        return any(entry.privacy_conditions for entry in self.entries)

    @property
    def is_timed(self) -> bool:
        return any(entry.measures("sim_seconds") for entry in self.entries)


def mean_and_std(values: Collection[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
