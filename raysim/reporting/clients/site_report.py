"""Alone against federated against pooled, site by site, as tables and figures."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from raysim.core.metric_names import mode_of
from raysim.core.notices import some
from raysim.reporting.clients.contest import ALONE, Contest
from raysim.reporting.clients.gains import MOST_SHOWN, Estimate, Sites, can_measure
from raysim.reporting.figures import (
    COLUMN_WIDTH,
    add_legend,
    legend_rows,
    line_style,
    marker_of,
    new_axes,
    scale_for,
    shortened,
)
from raysim.reporting.pages import Table, is_share, title_of

TOTALS = ("mean of clients", "all together")
_MOST_COLUMNS, _FEW = 5, 5


@dataclass(frozen=True)
class SiteReport:
    metric: str
    sign: int
    """1 where higher is better, else −1."""
    sites: Sites
    estimates: dict[str, Estimate]

    @classmethod
    def of(cls, contest: Contest, metric: str) -> "SiteReport | None":
        """None for a metric that the stored outputs do not give."""
        mode = mode_of(metric) or contest.run.record["modes"].get(metric)
        if not (mode and all(can_measure(model, metric) for seeds in contest.models.values() for model in seeds)):
            return None
        sites = Sites(contest.models[ALONE][0])
        estimates = {name: sites.estimate(seeds, metric) for name, seeds in contest.models.items()}
        return cls(metric, 1 if mode == "max" else -1, sites, estimates)

    @property
    def differences(self) -> dict[str, Estimate]:
        return {name: own - self.estimates[ALONE] for name, own in self.estimates.items() if name != ALONE}

    @property
    def _shown(self) -> dict[int, str]:
        """Of many clients, only the totals."""
        names = self.sites.alone.clients
        return (dict(enumerate(names)) if len(names) <= MOST_SHOWN else {}) | dict(enumerate(TOTALS, len(names)))

    @property
    def _sizes(self) -> list[int]:
        return [*self.sites.sizes.tolist(), *[len(self.sites.alone.rows)] * len(TOTALS)]

    def caution(self, classes: list[str] | None) -> str:
        """Resampling cannot show how another handful would differ."""
        alone = self.sites.alone
        if not classes or len(classes) != 2 or alone.targets is None or alone.targets.ndim > 1:
            return ""
        fewest = np.bincount(2 * alone.groups + alone.targets, minlength=2 * len(alone.clients)).reshape(-1, 2).min(1)
        names = [name for name, count in zip(alone.clients, fewest, strict=True) if count < _FEW]
        text = f"With fewer than {_FEW} test examples of a class, an interval is likely too narrow: {some(names)}."
        return text if names else ""

    def results(self) -> Table:
        return self._by_site(self.estimates, "", f"{title_of(self.metric)}, with 95% intervals")

    def gains(self) -> Table:
        return self._by_site(self.differences, "+", f"{title_of(self.metric)} minus that alone, with 95% intervals")

    def shares(self) -> Table:
        rows, clients = [], slice(-len(TOTALS))
        for name, own in self.differences.items():
            gains, ends = self.sign * own.value[clients], np.sort(self.sign * own.interval[:, clients], axis=0)
            total = int((~np.isnan(gains)).sum())
            counts = [int(each.sum()) for each in (gains > 1e-12, ends[0] > 1e-12, gains < -1e-12, ends[1] < -1e-12)]
            rows.append(
                [name, *(f"{count:,} of {total:,} ({count / total:.0%})" if total else "–" for count in counts)]
            )
        header = ["model", "clients who gain", "gain clearly", "clients who lose", "lose clearly"]
        return Table(header, rows, f"Against training alone, by {title_of(self.metric, False)}")

    def values(self) -> tuple[list[str], list[list[object]]]:
        """Every client, as plain numbers."""
        rows: list[list[object]] = []
        for name, own in self.estimates.items():
            change = own - self.estimates[ALONE]
            columns = np.vstack([own.value, own.interval, change.value, change.interval]).T.tolist()
            for client, size, numbers in zip([*self.sites.alone.clients, *TOTALS], self._sizes, columns, strict=True):
                rows.append([client, size, name, *(None if np.isnan(number) else number for number in numbers)])
        ends = ("low", "high", "minus_alone", "minus_alone_low", "minus_alone_high")
        return ["client", "examples", "model", self.metric, *ends], rows

    def results_figure(self) -> Figure:
        return self._figure(self.estimates, title_of(self.metric))

    def gains_figure(self) -> Figure:
        figure = self._figure(self.differences, f"{title_of(self.metric)} minus that alone")
        figure.axes[0].axvline(0, color="#5b6474", linewidth=1)
        return figure

    def _figure(self, estimates: dict[str, Estimate], title: str) -> Figure:
        shown = self._shown
        names = list(self.estimates)
        height = 0.8 + len(shown) * (0.12 + 0.08 * len(names)) + 0.17 * legend_rows(names)
        figure, axes = new_axes("", COLUMN_WIDTH, height)
        figure.suptitle(title, x=0.01, ha="left")
        for name, estimate in estimates.items():
            place = names.index(name)
            heights = np.arange(len(shown)) + 0.75 * ((place + 0.5) / len(names) - 0.5)
            colour = line_style(place)["color"]
            axes.hlines(heights, *estimate.interval[:, list(shown)], color=colour)
            axes.plot(estimate.value[list(shown)], heights, marker_of(place), color=colour)
        scale_for(axes.xaxis, self.metric)
        axes.set_yticks(
            range(len(shown)), [f"{shortened(name, 16)}\nn = {self._sizes[at]:,}" for at, name in shown.items()]
        )
        axes.set_ylim(len(shown) - 0.5, -0.5)
        axes.grid(visible=False, axis="y")
        add_legend(figure, axes.lines, list(estimates))
        return figure

    def _by_site(self, estimates: dict[str, Estimate], plus: str, caption: str) -> Table:
        scale, digits = (100, 1) if is_share(self.metric) else (1, 3)
        is_small = max(np.abs(np.nan_to_num(own.value)).max() for own in self.estimates.values()) < 0.01 / scale

        def cell(own: Estimate, at: int) -> str:
            numbers = (scale * np.array([own.value[at], *own.interval[:, at]])).round(12) + 0.0
            value, low, high = (f"{n:{plus}.{digits}{'g' if is_small else 'f'}}".replace("-", "−") for n in numbers)
            return "–" if np.isnan(numbers[0]) else f"{value} [{low}, {high}]"

        columns = [[name, *(cell(own, at) for at in self._shown)] for name, own in estimates.items()]
        columns = [["client", *self._shown.values()], ["n", *(f"{self._sizes[at]:,}" for at in self._shown)], *columns]
        header, *rows = map(list, zip(*columns, strict=True)) if len(estimates) <= _MOST_COLUMNS else columns
        return Table(header, rows, caption + " (%)" * (scale > 1))
