"""The last round's test results, by client and by example."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raysim.core.files import write_csv
from raysim.data.clients.layout import DataLayout
from raysim.data.federated import FederatedData
from raysim.metrics.scores import TOKENS, SplitResults
from raysim.runs.directory import RunDirectory
from raysim.runs.outcomes.predictions import Predictions, encode
from raysim.runs.outcomes.thumbnails import choose_thumbnail_size, make_thumbnail, sample_pixels

# In a larger population, clients with no test example get no row.
_MOST_CLIENTS_LISTED = 100_000

_ClientName = str | int
_Table = dict[_ClientName, dict[str, Any]]
"""Each client's values, by column."""


def write_client_results(directory: RunDirectory, data: FederatedData, results: dict[str, SplitResults]) -> None:
    """Write the tables of clients, and the predictions.

    `results` is by prefix: `test` for the global model, `own_test` for that model on each training client's share of
    the test data, and `personal_test` for each client's own model on that share.
    """
    if "test" not in results:  # a search's trial, which has only its validation data
        return
    has_global_model = directory.record()["global_model"]
    layouts = _find_scored_layouts(data, results, has_global_model)
    names = {prefix: _name_clients(layout, data.clients) for prefix, layout in layouts.items()}
    tables = {prefix: _tabulate(results[prefix], names[prefix]) for prefix in layouts}

    if has_global_model and (len(names["test"]) > 1 or layouts["test"].codes is not None):
        _write_table(directory.path / "test_clients.csv", tables["test"])
    if len(tables) > 1 and len(data.clients.sizes) > 1:
        tables_by_model = {}
        if has_global_model:
            tables_by_model["global"] = tables.get("own_test", tables["test"])
        if "personal_test" in tables:
            tables_by_model["personal"] = tables["personal_test"]
        _write_table(
            directory.path / "personal_clients.csv", _join_tables(tables_by_model, data.clients.client_names())
        )

    predictions = {
        prefix: _collect_predictions(results[prefix], layout, names[prefix])
        for prefix, layout in layouts.items()
        if results[prefix].by_example and TOKENS not in results[prefix].by_example
    }
    predictions |= {
        prefix: _collect_predictions(results[prefix], layouts["test"], names["test"])
        for prefix in _list_further_models(results)
    }
    directory.write_tensors(directory.predictions_file, encode(predictions))


def _list_further_models(results: dict[str, SplitResults]) -> list[str]:
    """Return the prefixes of the method's further models that have a result for each example of the test data."""
    others = [
        prefix for prefix in results if prefix not in ("test", "personal_test") and not prefix.endswith("own_test")
    ]
    return [prefix for prefix in others if results[prefix].by_example and TOKENS not in results[prefix].by_example]


def _find_scored_layouts(
    data: FederatedData, results: dict[str, SplitResults], has_global_model: bool
) -> dict[str, DataLayout]:
    """Return, by prefix, the examples that each of the test results is of."""
    by_training_client = data.personal.get("test")
    layouts = {
        "test": data.evaluation["test"] if has_global_model else by_training_client,
        "own_test": by_training_client,
        "personal_test": by_training_client,
    }
    return {prefix: layout for prefix, layout in layouts.items() if layout and prefix in results}


def _name_clients(layout: DataLayout, training_clients: DataLayout) -> list[_ClientName]:
    """Examples that were dealt out to the training clients go by those clients' names."""
    was_dealt_out = layout.owners is not None and not layout.names
    return training_clients.client_names() if was_dealt_out else layout.client_names()


def _tabulate(results: SplitResults, names: list[_ClientName]) -> _Table:
    columns = {"examples": np.bincount(results.groups), **results.by_client}
    rows = zip(results.clients.tolist(), *(column.tolist() for column in columns.values()), strict=True)
    table: _Table = {name: {"examples": 0} for name in names} if len(names) <= _MOST_CLIENTS_LISTED else {}
    for client, *values in rows:
        table[names[client]] = dict(zip(columns, values, strict=True))
    return table


def _join_tables(tables_by_model: dict[str, _Table], training_clients: list[_ClientName]) -> _Table:
    """Return the models' columns side by side. All the training clients are listed, and come first.

    The columns without a prefix are the personal model's, if there is one.
    """
    joined: _Table = {name: {"examples": 0} for name in training_clients}
    main_table = tables_by_model.get("personal", tables_by_model.get("global", {}))
    for name, values in main_table.items():
        joined.setdefault(name, {}).update(values)
    for model, table in tables_by_model.items():
        for name, values in table.items():
            row = joined.setdefault(name, {"examples": values["examples"]})
            row |= {f"{model}_{column}": value for column, value in values.items() if column != "examples"}
    return joined


def _collect_predictions(results: SplitResults, layout: DataLayout, names: list[_ClientName]) -> Predictions:
    client_names = [str(names[client]) for client in results.clients]
    predictions = Predictions(layout.rows, client_names, results.groups, results.by_example, *(results.kept or ()))
    return _add_shown_masks(predictions, results.masks, layout) if results.masks else predictions


def _add_shown_masks(predictions: Predictions, predicted: dict[int, np.ndarray], layout: DataLayout) -> Predictions:
    """Return the predictions with a few predicted masks, each beside its image and its true mask."""
    examples = layout.gather_spans([layout.index.span(position, position + 1) for position in predicted])
    size = choose_thumbnail_size(examples.labels.shape[1:])
    true_masks = sample_pixels(examples.labels, size)
    predicted_masks = sample_pixels(np.stack(list(predicted.values())), size)
    return replace(
        predictions,
        shown_positions=np.array(list(predicted)),
        shown_images=np.stack([make_thumbnail(image, size) for image in examples.inputs]),
        shown_masks=np.stack([true_masks, predicted_masks], axis=1),
    )


def _write_table(path: Path, table: _Table) -> None:
    columns = max((list(row) for row in table.values()), key=len)
    rows = ([name, *(_read_cell(row, column) for column in columns)] for name, row in table.items())
    write_csv(path, ["client", *columns], rows)


def _read_cell(row: dict[str, Any], column: str) -> Any:
    """A value that is missing or undefined gives an empty cell."""
    value = row.get(column, math.nan)
    return None if math.isnan(value) else value
