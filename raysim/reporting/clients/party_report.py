"""What each party of a vertical run gains over training alone."""

from typing import Any

from raysim.core.metric_names import is_share
from raysim.reporting.clients.bootstrap import BootstrapEstimate, ClientBootstrap, can_measure
from raysim.reporting.formatting import shorten, title_metric
from raysim.reporting.pages import Section, Table
from raysim.runs.outcomes.predictions import read_predictions
from raysim.runs.run_record import RunRecord

_TITLE = "Parties"
_LONGEST_HOLDING = 80
_TEXT = (
    "Alone, a party trains its own network and a head on its own columns, with the labels and the same settings. Any "
    "intervals hold the middle 95% of paired resamples of the test examples. They do not cover the luck of training."
)


def build_parties_section(run: RunRecord) -> Section:
    """Return a table for the main metric and for each that the config adds. Without parties, the section is empty."""
    parties = run.data.parties
    final = run.final
    if not parties or "party_0_alone_test_loss" not in final:
        return Section(_TITLE)
    stored = read_predictions(run.directory)
    tables = []
    main_metric = run.main_metric if f"test_{run.main_metric}" in final else "loss"
    for metric in dict.fromkeys([main_metric, *run.settings["evaluation"]["metrics"]]):
        has_intervals = "party_0_alone_test" in stored and can_measure(stored["test"], metric)
        rows = []
        for party, holding in enumerate(parties.titles):
            prefix = f"party_{party}_alone_test"
            cells = _estimate(stored["test"], stored[prefix], metric) if has_intervals else _read(final, prefix, metric)
            rows.append([str(party), shorten(holding, _LONGEST_HOLDING), *cells])
        caption = title_metric(metric) + (", with 95% intervals" if has_intervals else "")
        caption += " (%)" if is_share(metric) else ""
        tables.append(Table(["party", "holds", "alone", "together", "together minus alone"], rows, caption, 2))
    return Section(_TITLE, _TEXT, tables=tables)


def _estimate(joined: Any, single: Any, metric: str) -> list[str]:
    """Return a party's cells, from the predictions of the joined network and of its own."""
    bootstrap = ClientBootstrap(joined)
    together = bootstrap.estimate([joined], metric)
    alone = bootstrap.estimate([single], metric)
    return [
        _format_estimate(alone, metric),
        _format_estimate(together, metric),
        _format_estimate(together - alone, metric, "+"),
    ]


def _read(final: dict[str, Any], prefix: str, metric: str) -> list[str]:
    """Return a party's cells, from the last round's metrics."""
    alone = final.get(f"{prefix}_{metric}")
    together = final.get(f"test_{metric}")
    if alone is None or together is None:
        return ["not defined"] * 3
    return [
        _format_number(alone, metric),
        _format_number(together, metric),
        _format_number(together - alone, metric, "+"),
    ]


def _format_estimate(estimate: BootstrapEstimate, metric: str, sign: str = "") -> str:
    """Write the value for all the test examples together, and its interval."""
    numbers = (estimate.value[-1], *estimate.interval[:, -1])
    value, low, high = (_format_number(number, metric, sign) for number in numbers)
    return f"{value} [{low}, {high}]"


def _format_number(number: float, metric: str, sign: str = "") -> str:
    scale, digits = (100, ".1f") if is_share(metric) else (1, ".3g")
    return f"{scale * number:{sign}{digits}}".replace("-", "−")
