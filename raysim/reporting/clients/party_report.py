"""What each party of a vertical run gains over training alone."""

from raysim.core.metric_names import is_share
from raysim.reporting.clients.bootstrap import BootstrapEstimate, ClientBootstrap, can_measure
from raysim.reporting.formatting import shorten, title_metric
from raysim.reporting.pages import Section, Table
from raysim.runs.outcomes.predictions import read_predictions
from raysim.runs.run_record import RunRecord

_TITLE = "Parties"
_LONGEST_HOLDING = 80
_TEXT = (
    "Alone, a party trains its own network and a head on its own columns, with the labels and the same settings. The "
    "intervals hold the middle 95% of paired resamples of the test examples. They do not cover the luck of training."
)


def build_parties_section(run: RunRecord) -> Section:
    """Return a table for the main metric and for each that the config adds. Without parties, the section is empty."""
    parties = run.data.parties
    stored = read_predictions(run.directory) if parties else {}
    if not parties or "party_0_alone_test" not in stored:
        return Section(_TITLE)
    bootstrap = ClientBootstrap(stored["test"])
    metrics = dict.fromkeys([run.main_metric, *run.settings["evaluation"]["metrics"]])
    tables = []
    for metric in (metric for metric in metrics if can_measure(stored["test"], metric)):
        together = bootstrap.estimate([stored["test"]], metric)
        rows = []
        for party, holding in enumerate(parties.titles):
            alone = bootstrap.estimate([stored[f"party_{party}_alone_test"]], metric)
            estimates = [_format(alone, metric), _format(together, metric), _format(together - alone, metric, "+")]
            rows.append([str(party), shorten(holding, _LONGEST_HOLDING), *estimates])
        caption = f"{title_metric(metric)}, with 95% intervals{' (%)' if is_share(metric) else ''}"
        tables.append(Table(["party", "holds", "alone", "together", "together minus alone"], rows, caption, 2))
    return Section(_TITLE, _TEXT, tables=tables)


def _format(estimate: BootstrapEstimate, metric: str, sign: str = "") -> str:
    """Write the value for all the test examples together, and its interval."""
    scale, digits = (100, ".1f") if is_share(metric) else (1, ".3g")
    numbers = (estimate.value[-1], *estimate.interval[:, -1])
    value, low, high = (f"{scale * number:{sign}{digits}}".replace("-", "−") for number in numbers)
    return f"{value} [{low}, {high}]"
