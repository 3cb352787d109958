"""A run's `report.html`."""

import re
from collections.abc import Collection
from itertools import accumulate
from pathlib import Path
from typing import Any

from raysim.core.addresses import mask_secrets
from raysim.core.files import readable_size
from raysim.data.clients.summary import PartitionSummary
from raysim.reporting.clients.example_figures import confusion_figure, roc_figure, spread_figure
from raysim.reporting.clients.gains import MOST_SHOWN
from raysim.reporting.figures import as_data_url, by_bytes, by_round, by_time, new_axes, styled
from raysim.reporting.pages import Picture, Section, Table, number, title_of, write_page
from raysim.reporting.partition_figure import partition_figure
from raysim.reporting.timeline import timeline_figure
from raysim.runs.guarantee import SCOPE, guarantee_of
from raysim.runs.metrics import Row
from raysim.runs.outcomes.predictions import stored_predictions
from raysim.runs.run import Run

DIAGNOSTICS = {
    "gradient_diversity": "Gradient diversity",
    "pairwise_cosine": "Mean cosine between the clients' updates",
    "consecutive_cosine": "Cosine between consecutive mean updates",
    "distance_to_final": "Distance to the final model",
    "epsilon": "Privacy spent, ε",
    "clipped_share": "Share of the updates that were clipped",
    "clip": "The adaptive clipping norm",
    "adversaries": "Malicious clients in the cohort",
    "adversaries_selected": "Malicious clients that the aggregation let in",
    "clamped_share": "Share of the values that secure aggregation clamped",
    "staleness": "Mean staleness of a step's updates",
    "dropped_clients": "Clients that dropped out",
    "late_clients": "Clients that were late",
    "participation": "Evenness of participation (Jain's index)",
}

_EVALUATED = re.compile(r"((?:\w+?_)??(?:test|validation|train))_(.+)")
_SPREAD = ("_mean", "_worst", "_std", "_min", "_max")
_MODELS = {"test": "global", "own_test": "global", "personal_test": "personal"}
_BOOKKEEPING = ("round", "cohort", "seconds", "evaluation_seconds", "bytes_up", "bytes_down", "timeline")


def write_run_report(run: Run, path: Path | None = None) -> None:
    rows, final, record = run.directory.metrics.read(), run.final, run.record
    facts = {"status": run.status, "rounds": number(max(len(rows) - 1, 0))}
    asked = [name for name in run.settings.get("evaluation", {}).get("metrics", []) if name != "loss"]
    shown = dict.fromkeys(f"test_{name}" for name in ("accuracy", *asked[:2], "loss"))
    facts |= {title_of(key, False): number(final[key], key) for key in shown if key in final}
    if record["watched"] and any(row.get(record["watched"]["key"]) is not None for row in rows):
        facts["best round"] = number(run.best["round"])
    has_global = record["global_model"]
    rows = rows if has_global else [{k: v for k, v in row.items() if not k.startswith("personal_")} for row in rows]
    final = next((row for row in reversed(rows) if "test_loss" in row), {})
    notes = [f"It stopped after this round: {record['stopped']}."] if record.get("stopped") else []
    notes += ["There is no global model, so each example is scored by its own client's model."] * (not has_global)
    guarantee = guarantee_of(run)
    privacy_note = f"Privacy: {guarantee.describe()}. {SCOPE}" if guarantee else ""
    if guarantee:
        notes.append(privacy_note)
    if guarantee and guarantee.unit == "client" and not guarantee.known_noise:
        # A visit's duration tells whose it is, and ε relies on the cohorts staying secret.
        rows = [{key: value for key, value in row.items() if key != "timeline"} for row in rows]
    facts |= {
        "parameters": number(record["parameters"]),
        "real training time": f"{sum(row['seconds'] for row in rows):,.1f} s",
        "execution path": describe_execution(run),
        "sent up": readable_size(sum(row["bytes_up"] for row in rows)),
        "sent down": readable_size(sum(row["bytes_down"] for row in rows)),
    }
    if rows and rows[-1].get("sim_seconds"):
        facts["simulated"] = f"{rows[-1]['sim_seconds']:,.4g} s"
    with styled():
        partition = partition_figure(PartitionSummary(**run.partition))
        diagnostics = [_curves(title, key, rows, {key: ""}) for key, title in DIAGNOSTICS.items()]
        sections = [
            Section("Curves", pictures=_learning_curves(rows)),
            Section("Simulated time", pictures=_in_time(rows)),
            _clients(run, [name for name in (*asked, "accuracy", "mae", "loss") if f"test_{name}" in final]),
            _test_examples(run),
            Section("Diagnostics", privacy_note, [picture for picture in diagnostics if picture]),
            Section(
                "Data",
                " ".join([record["reading"], *run.notices]).strip(),
                pictures=[Picture("Classes by client", as_data_url(partition, "png"), wide=True)],
            ),
            Section(f"Metrics of round {final.get('round')}", " ".join(notes), tables=final_tables(final)),
            Section(
                "Config",
                ", ".join(f"{name} {version}" for name, version in record["versions"].items() if version),
                code=mask_secrets(run.directory.config_file.read_text(encoding="utf-8")),
            ),
        ]
    warnings = [text for text in (record.get("error"), privacy_note) if text]
    write_page(path or run.directory.report, run.path.name, facts, warnings, sections)


def describe_execution(run: Run) -> str:
    """Name what a run's real seconds depend on: its execution path and its device."""
    path = run.settings["resources"].get("path", "plain")
    return f"{path}, {'GPU' if run.record['device'] == 'cuda' else 'CPU'}"


def _evaluated_series(keys: list[str]) -> dict[str, dict[str, str]]:
    """For each metric, its keys with their names in a legend."""
    series: dict[str, dict[str, str]] = {}
    for key in keys:
        if (match := _EVALUATED.fullmatch(key)) and not _is_spread(key, keys):
            series.setdefault(match[2], {})[key] = match[1].replace("_", " ")
    return dict(sorted(series.items(), key=lambda item: item[0] != "accuracy"))


def _learning_curves(rows: list[Row]) -> list[Picture]:
    series = _evaluated_series(list(dict.fromkeys(key for row in rows for key in row)))
    series.setdefault("loss", {})["local_loss"] = "during local training"
    pictures = [_curves(title_of(name), name, rows, keys) for name, keys in series.items()]
    if any(row["bytes_up"] for row in rows):
        name, keys = next(iter(series.items()))
        pictures.append(_curves(f"{title_of(name)} against traffic", name, rows, keys, bytes_sent(rows)))
    return [picture for picture in pictures if picture]


def _in_time(rows: list[Row]) -> list[Picture]:
    if not (rows and rows[-1].get("sim_seconds")):
        return []
    name, keys = next(iter(_evaluated_series(list(rows[0])).items()))
    times, timeline = [row.get("sim_seconds", 0) for row in rows], timeline_figure(rows)
    pictures = [_curves(f"{title_of(name)} against simulated time", name, rows, keys, times, by_time)]
    pictures += [Picture("Timeline", as_data_url(timeline), wide=True)] if timeline else []
    return [picture for picture in pictures if picture]


def bytes_sent(rows: list[Row]) -> list[int]:
    """By the end of each round."""
    return list(accumulate(row["bytes_up"] + row["bytes_down"] for row in rows))


def _is_spread(key: str, keys: Collection[str]) -> bool:
    return key.endswith(_SPREAD) and key.rpartition("_")[0] in keys


def _curves(
    title: str,
    metric: str,
    rows: list[Row],
    labels: dict[str, str],
    sent: list[int] | None = None,
    along: Any = by_bytes,
) -> Picture | None:
    measured = {key: found for key in labels if (found := [row for row in rows if row.get(key) is not None])}
    if not measured:
        return None
    figure, axes = new_axes(title)
    for key, points in measured.items():
        rounds = [sent[row["round"]] if sent else row["round"] for row in points]
        faint: dict[str, Any] = {"color": "#9aa1ad", "linewidth": 1, "zorder": 1} if key == "local_loss" else {}
        marker = "." if len(points) <= 30 else ""
        (line,) = axes.plot(rounds, [row[key] for row in points], marker=marker, label=labels[key], **faint)
        if key == f"test_{metric}" and not sent and all(row.get(f"{key}_min") is not None for row in points):
            low, high = ([row[f"{key}_{end}"] for row in points] for end in ("min", "max"))
            axes.fill_between(rounds, low, high, color=line.get_color(), alpha=0.15, lw=0, label="range of clients")
    (along if sent else by_round)(axes, metric)
    if any(labels.values()):
        axes.legend()
    return Picture(title, as_data_url(figure))


def _clients(run: Run, metrics: list[str]) -> Section:
    if not (metrics and run.status == "finished" and any(run.path.glob("*_clients.csv"))):
        return Section("Clients")
    results = run.client_results
    kinds = {kind: f"{kind}_" for kind in ("global", "personal") if f"{kind}_loss" in results}
    kinds = kinds if len(kinds) > 1 else {"": ""}
    shown = list(dict.fromkeys(metrics))[: max(1, 6 // len(kinds))]
    keys = [prefix + name for name in shown for prefix in kinds.values() if prefix + name in results]
    spread = spread_figure(
        {
            kind: results[prefix + shown[0]].to_numpy(float)
            for kind, prefix in kinds.items()
            if prefix + shown[0] in results
        },
        shown[0],
    )
    rows = [
        [
            str(row["client"]),
            number(row["examples"]),
            *(number(row[key] if row[key] == row[key] else None, key) for key in keys),
        ]
        for row in results[:MOST_SHOWN].to_dict("records")
    ]
    text = "The last round, on each client's own test examples. A dash is a value that they leave undefined."
    text += f" These are the first {MOST_SHOWN} of {len(results):,}; run.client_results has all." * (
        len(results) > MOST_SHOWN
    )
    table = Table(["client", "examples", *(title_of(key, False) for key in keys)], rows)
    return Section("Clients", text, [Picture("Spread", as_data_url(spread))] if spread else [], [table])


def _test_examples(run: Run) -> Section:
    stored, classes, pictures = stored_predictions(run.directory), run.record["data"]["classes"] or [], []
    models = {_MODELS[prefix]: stored[prefix] for prefix in _MODELS if prefix in stored}
    if not run.record["global_model"]:
        models.pop("global", None)
    for kind, model in models.items() if classes else ():
        which = f" ({kind})" * (len(models) > 1)
        figures = (
            confusion_figure(model, classes, f"Confusion matrix{which}"),
            roc_figure(model, classes, f"ROC{which}"),
        )
        pictures += [Picture(figure.axes[0].get_title("left"), as_data_url(figure)) for figure in figures if figure]
    return Section("Test examples", pictures=pictures)


def final_tables(final: Row) -> list[Table]:
    keys = [key for key in final if key not in _BOOKKEEPING and not _is_spread(key, final)]
    spreads = dict(zip(_SPREAD, ("mean of clients", "worst tenth", "std", "lowest", "highest"), strict=True))
    spreads = {suffix: title for suffix, title in spreads.items() if any(key + suffix in final for key in keys)}
    rows = [[key, *(number(final.get(key + suffix), key) for suffix in ("", *spreads))] for key in keys]
    return [Table(["metric", "value", *spreads.values()], rows)] if rows else []
