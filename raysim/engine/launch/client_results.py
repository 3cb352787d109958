"""The last round's test results, by client and by example."""

import math
from typing import Any

import numpy as np

from raysim.core.files import write_csv
from raysim.data.clients.layout import Layout
from raysim.data.federated import FederatedData
from raysim.metrics.scores import TOKENS, Results
from raysim.runs.directory import RunDirectory
from raysim.runs.outcomes.predictions import Predictions, encode

# In a larger population, clients with no test example get no row.
_ALL_LISTED = 100_000

Table = dict[Any, dict[str, Any]]
"""By client."""


def write_client_results(directory: RunDirectory, data: FederatedData, results: dict[str, Results]) -> None:
    if "test" not in results:  # a trial, which has only its validation data
        return
    has_global = directory.record()["global_model"]
    own, test = data.personal.get("test"), data.evaluation["test"]
    sources = {"test": test if has_global else own, "own_test": own, "personal_test": own}
    layouts = {prefix: layout for prefix, layout in sources.items() if layout and prefix in results}
    names = {prefix: _names(layout, data.clients) for prefix, layout in layouts.items()}
    tables = {prefix: _table(results[prefix], names[prefix]) for prefix in layouts}
    if has_global and (len(names["test"]) > 1 or layouts["test"].codes is not None):
        _write(directory, "test_clients.csv", tables["test"])
    if len(tables) > 1 and len(data.clients.sizes) > 1:
        models = {"global": tables.get("own_test", tables["test"])} if has_global else {}
        models |= {"personal": tables["personal_test"]} if "personal_test" in tables else {}
        _write(directory, "personal_clients.csv", _side_by_side(models, data.clients.client_names()))
    stored = {
        prefix: Predictions(
            layout.rows,
            [str(names[prefix][at]) for at in found.clients],
            found.groups,
            found.by_example,
            *found.kept or (),
        )
        for prefix, layout in layouts.items()
        if (found := results[prefix]).by_example and TOKENS not in found.by_example
    }
    directory.write_tensors(directory.predictions_file, encode(stored))


def _names(layout: Layout, training: Layout) -> list[str | int]:
    return layout.client_names() if layout.owners is None or layout.names else training.client_names()


def _table(results: Results, names: list[str | int]) -> Table:
    columns = {"examples": np.bincount(results.groups), **results.by_client}
    rows = zip(results.clients.tolist(), *(column.tolist() for column in columns.values()), strict=True)
    measured = {names[client]: dict(zip(columns, values, strict=True)) for client, *values in rows}
    return {name: {"examples": 0} for name in names if len(names) <= _ALL_LISTED} | measured


def _side_by_side(models: dict[str, Table], training: list[str | int]) -> Table:
    """The plain columns are the personal model's, if there is one. Training clients come first, and all of them."""
    rows: Table = {name: {"examples": 0} for name in training}
    for name, values in models.get("personal", models.get("global", {})).items():
        rows.setdefault(name, {}).update(values)
    for kind, table in models.items():
        for name, values in table.items():
            row = rows.setdefault(name, {"examples": values["examples"]})
            row |= {f"{kind}_{key}": value for key, value in values.items() if key != "examples"}
    return rows


def _write(directory: RunDirectory, file: str, table: Table) -> None:
    header = max((list(row) for row in table.values()), key=len)
    cells = (
        [name, *(None if math.isnan(v := row.get(key, math.nan)) else v for key in header)]
        for name, row in table.items()
    )
    write_csv(directory.path / file, ["client", *header], cells)
