"""A run's `report.html`."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from raysim.core.addresses import mask_secrets
from raysim.core.files import format_size
from raysim.core.metric_names import EDGE_BYTES
from raysim.data.clients.summary import PartitionSummary
from raysim.reporting.clients.bootstrap import MAX_LISTED_CLIENTS
from raysim.reporting.clients.example_figures import draw_client_spread, draw_confusion_matrix, draw_roc_curves
from raysim.reporting.clients.mask_figures import draw_masks
from raysim.reporting.clients.party_report import build_parties_section
from raysim.reporting.figures import embed_figure, encode_data_url, figure_style
from raysim.reporting.formatting import format_number, spell_metric
from raysim.reporting.metric_titles import read_diagnostic_titles
from raysim.reporting.pages import Picture, Section, Table, write_page
from raysim.reporting.partition_figure import draw_partition
from raysim.reporting.run_curves import (
    SPREAD_TITLES,
    draw_diagnostics,
    draw_learning_curves,
    draw_time_curve,
    is_spread_key,
)
from raysim.reporting.timeline import draw_timeline
from raysim.runs.guarantee import SCOPE, Guarantee, read_guarantee
from raysim.runs.metrics_log import Row
from raysim.runs.outcomes.predictions import read_predictions
from raysim.runs.run_record import RunRecord

_MODELS_BY_PREFIX = {"test": "global", "own_test": "global", "personal_test": "personal"}
_BOOKKEEPING_KEYS = ("round", "cohort", "seconds", "evaluation_seconds", "bytes_up", "bytes_down", "timeline")
_MAX_OPTIONAL_METRICS = 2
_MAX_CLIENT_COLUMNS = 6


def write_run_report(run: RunRecord, path: Path | None = None) -> None:
    """Write a run's page, by default into its own directory."""
    guarantee = read_guarantee(run)
    privacy_note = f"Privacy: {guarantee.describe()}. {SCOPE}" if guarantee else ""
    all_rows = run.directory.metrics.read()
    rows = _drop_hidden_keys(all_rows, run, guarantee)
    last_evaluated = next((row for row in reversed(rows) if "test_loss" in row), {})
    with figure_style():
        diagnostics = draw_diagnostics(rows, read_diagnostic_titles([run]))
        sections = [
            Section(
                "Curves", pictures=[embed_figure(figure) for figure in draw_learning_curves(rows, run.main_metric)]
            ),
            _build_time_section(rows, run.main_metric),
            _build_clients_section(run, last_evaluated),
            build_parties_section(run),
            _build_examples_section(run),
            Section("Diagnostics", privacy_note, [embed_figure(figure) for figure in diagnostics]),
            _build_data_section(run),
            _build_metrics_section(run, last_evaluated, privacy_note),
            _build_config_section(run),
        ]
    facts = _list_results(run, all_rows) | _list_costs(run, all_rows)
    warnings = [text for text in (run.record.get("error"), privacy_note) if text]
    write_page(path or run.directory.report, run.path.name, facts, warnings, sections)


def describe_execution(run: RunRecord) -> str:
    """Name what a run's real seconds depend on: its execution path and its device."""
    path = run.settings["resources"].get("path", "plain")
    return f"{path}, {'GPU' if run.record['device'] == 'cuda' else 'CPU'}"


def build_metrics_tables(row: Row) -> list[Table]:
    """Return the table of a round's metrics and their spread over the clients, or no table if it has no metrics."""
    keys = [key for key in row if key not in _BOOKKEEPING_KEYS and not is_spread_key(key, row)]
    if not keys:
        return []
    suffixes = [suffix for suffix in SPREAD_TITLES if any(key + suffix in row for key in keys)]
    header = ["metric", "value", *(SPREAD_TITLES[suffix] for suffix in suffixes)]
    lines = [[key, *(format_number(row.get(key + suffix), key) for suffix in ("", *suffixes))] for key in keys]
    return [Table(header, lines)]


def _drop_hidden_keys(rows: list[Row], run: RunRecord, guarantee: Guarantee | None) -> list[Row]:
    """Return the rows without the values that the page does not show."""
    if not run.record["global_model"]:  # the personal metrics then only repeat the plain ones
        rows = _drop_keys(rows, lambda key: key.startswith("personal_"))
    if guarantee and guarantee.unit == "client" and not guarantee.known_noise:
        # The duration of a local training tells whose it is, and ε relies on the cohorts staying secret.
        rows = _drop_keys(rows, lambda key: key == "timeline")
    return rows


def _drop_keys(rows: list[Row], is_dropped: Callable[[str], bool]) -> list[Row]:
    return [{key: value for key, value in row.items() if not is_dropped(key)} for row in rows]


def _list_optional_metrics(run: RunRecord) -> list[str]:
    """Return the metrics that `evaluation.metrics` added to the task's own."""
    return [name for name in run.settings.get("evaluation", {}).get("metrics", []) if name != "loss"]


def _list_results(run: RunRecord, rows: list[Row]) -> dict[str, str]:
    facts = {"status": run.status, "rounds": format_number(max(len(rows) - 1, 0))}
    final = run.final
    for metric in (run.main_metric, "accuracy", *_list_optional_metrics(run)[:_MAX_OPTIONAL_METRICS], "loss"):
        key = f"test_{metric}"
        if key in final:
            facts[spell_metric(key)] = format_number(final[key], key)
    watched = run.record["watched"]
    if watched and any(row.get(watched["key"]) is not None for row in rows):
        facts["best round"] = format_number(run.best["round"])
    return facts


def _list_costs(run: RunRecord, rows: list[Row]) -> dict[str, str]:
    facts = {
        "parameters": format_number(run.record["parameters"]),
        "real training time": f"{sum(row['seconds'] for row in rows):,.1f} s",
        "execution path": describe_execution(run),
        "sent up": format_size(sum(row["bytes_up"] for row in rows)),
        "sent down": format_size(sum(row["bytes_down"] for row in rows)),
    }
    if edge_bytes := sum(row.get(EDGE_BYTES, 0) for row in rows):
        facts["sent above the edges"] = format_size(edge_bytes)
    if _has_simulated_time(rows):
        facts["simulated"] = f"{rows[-1]['sim_seconds']:,.4g} s"
    return facts


def _has_simulated_time(rows: list[Row]) -> bool:
    return bool(rows and rows[-1].get("sim_seconds"))


def _build_time_section(rows: list[Row], main_metric: str) -> Section:
    pictures = []
    if _has_simulated_time(rows):
        if curve := draw_time_curve(rows, main_metric):
            pictures.append(embed_figure(curve))
        if timeline := draw_timeline(rows):
            pictures.append(Picture("Timeline", encode_data_url(timeline), is_wide=True))
    return Section("Simulated time", pictures=pictures)


def _build_clients_section(run: RunRecord, last_evaluated: Row) -> Section:
    """Return each client's results as a table, with a figure of how the main metric is spread over them."""
    candidates = dict.fromkeys(
        [*_list_optional_metrics(run), run.main_metric, *run.record["modes"], "accuracy", "mae", "loss"]
    )
    metrics = [metric for metric in candidates if f"test_{metric}" in last_evaluated]
    if not (metrics and run.status == "finished" and any(run.path.glob("*_clients.csv"))):
        return Section("Clients")
    results = run.client_results
    has_both_models = "global_loss" in results and "personal_loss" in results
    prefixes = {"global": "global_", "personal": "personal_"} if has_both_models else {"": ""}

    main_keys = {model: prefix + metrics[0] for model, prefix in prefixes.items()}
    values = {model: results[key].to_numpy(float) for model, key in main_keys.items() if key in results}
    spread = draw_client_spread(values, metrics[0])
    pictures = [Picture("Spread", encode_data_url(spread))] if spread else []

    shown_metrics = metrics[: _MAX_CLIENT_COLUMNS // len(prefixes)]
    keys = [prefix + metric for metric in shown_metrics for prefix in prefixes.values() if prefix + metric in results]
    rows = [_format_client(client, keys) for client in results[:MAX_LISTED_CLIENTS].to_dict("records")]
    table = Table(["client", "examples", *map(spell_metric, keys)], rows)

    text = "The last round, on each client's own test examples. A dash is a value that they leave undefined."
    if len(results) > MAX_LISTED_CLIENTS:
        text += f" These are the first {MAX_LISTED_CLIENTS} of {len(results):,}; run.client_results has all."
    return Section("Clients", text, pictures, [table])


def _format_client(client: Row, keys: list[str]) -> list[str]:
    cells = [str(client["client"]), format_number(client["examples"])]
    for key in keys:
        is_nan = client[key] != client[key]
        cells.append(format_number(None if is_nan else client[key], key))
    return cells


def _build_examples_section(run: RunRecord) -> Section:
    """Return the confusion matrix and the ROC curves, or some masks, of the global model and the personal ones."""
    classes = run.record["data"]["classes"]
    if not classes:
        return Section("Test examples")
    stored = read_predictions(run.directory)
    by_model = {model: stored[prefix] for prefix, model in _MODELS_BY_PREFIX.items() if prefix in stored}
    if not run.record["global_model"]:
        by_model.pop("global", None)
    figures = []
    pictures = []
    for model, predictions in by_model.items():
        suffix = f" ({model})" if len(by_model) > 1 else ""
        figures.append(draw_confusion_matrix(predictions, classes, f"Confusion matrix{suffix}"))
        figures.append(draw_roc_curves(predictions, classes, f"ROC{suffix}"))
        if masks := draw_masks(predictions, classes, f"Predicted masks{suffix}"):
            pictures.append(Picture(f"Predicted masks{suffix}", encode_data_url(masks, "png"), is_wide=True))
    return Section("Test examples", pictures=[*(embed_figure(figure) for figure in figures if figure), *pictures])


def _build_data_section(run: RunRecord) -> Section:
    picture = _picture_partition(json.dumps(run.partition))
    return Section("Data", " ".join([run.record["reading"], *run.notices]).strip(), [picture])


@lru_cache(maxsize=8)  # a study's runs share a few partitions
def _picture_partition(summary_json: str) -> Picture:
    figure = draw_partition(PartitionSummary(**json.loads(summary_json)))
    return Picture("Classes by client", encode_data_url(figure, "png"), is_wide=True)


def _build_metrics_section(run: RunRecord, row: Row, privacy_note: str) -> Section:
    notes = []
    if reason := run.record.get("stopped"):
        notes.append(f"It stopped after this round: {reason}.")
    if not run.record["global_model"]:
        notes.append("There is no global model, so each example is scored by its own client's model.")
    if privacy_note:
        notes.append(privacy_note)
    return Section(f"Metrics of round {row.get('round')}", " ".join(notes), tables=build_metrics_tables(row))


def _build_config_section(run: RunRecord) -> Section:
    versions = ", ".join(f"{name} {version}" for name, version in run.record["versions"].items() if version)
    return Section("Config", versions, code=mask_secrets(run.directory.config_file.read_text(encoding="utf-8")))
