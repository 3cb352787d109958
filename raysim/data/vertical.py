"""A vertical partition: which of the model's inputs each party holds."""

from collections import defaultdict
from itertools import groupby

import numpy as np

from raysim.config.schema import Config
from raysim.core.errors import ConfigError, suggest_nearest
from raysim.core.notices import join_names, notify
from raysim.data.clients.layout import DataLayout
from raysim.data.description import Description, Parties, Trace
from raysim.data.traces import read_trace


def cut_among_parties(config: Config, data: Description) -> Parties:
    """Give each party some columns of a table, some values of a vector, or an upright strip of an image."""
    if data.parts or data.takes_ids or not (data.is_image or len(data.input_shape) == 1):
        raise ConfigError("partition.kind: vertical cuts tables, vectors and images, and this data is none of those.")
    if config.partition.columns and not data.features:
        raise ConfigError("partition.columns: the data is no table, so it has no columns. Set partition.parties.")
    if data.features:
        columns = [feature.column for feature in data.features]
        holdings = config.partition.columns or _cut_evenly(list(dict.fromkeys(columns)), config, "columns")
        _check_holdings(holdings, columns)
        positions = [_find_positions(held, columns) for held in holdings]
        titles = [", ".join(held) for held in holdings]
    else:
        unit = "columns of pixels" if data.is_image else "values"
        positions = _cut_evenly(list(range(data.input_shape[-1])), config, unit)
        titles = [f"{unit} {held[0]} to {held[-1]}" for held in positions]
    embedding = (config.algorithm.model_extra or {})["embedding"]
    return Parties([_find_runs(held) for held in positions], titles, embedding)


def read_trace_of_parties(config: Config, clients: DataLayout, party_count: int) -> Trace:
    """Read `devices.trace`, in which the clients 0, 1, ... are the parties."""
    trace = read_trace(config.devices, DataLayout(clients.data, clients.rows[:0], np.zeros(party_count + 1, int)), None)
    if trace.periods or trace.columns.keys() & {"availability", "dropout"}:
        raise ConfigError("devices.trace: each step needs every party, so none can be absent or drop out.")
    return trace


def _cut_evenly(items: list, config: Config, unit: str) -> list[list]:
    parties = config.partition.parties
    if parties > len(items):
        raise ConfigError(f"partition.parties: {parties} parties are more than the {len(items)} {unit}.")
    return [[items[index] for index in run] for run in np.array_split(range(len(items)), parties)]


def _check_holdings(holdings: list[list[str]], columns: list[str]) -> None:
    held: set[str] = set()
    for column in (column for party in holdings for column in party):
        if column not in columns:
            raise ConfigError(
                f"partition.columns: {column!r} is no feature. The label and excluded columns cannot be listed. "
                f"{suggest_nearest(column, set(columns))}"
            )
        if column in held:
            raise ConfigError(f"partition.columns: {column!r} is listed twice, and a column has one holder.")
        held.add(column)
    if unheld := [column for column in dict.fromkeys(columns) if column not in held]:
        notify(
            f"partition.columns gives no party these columns, so the model does not see them: {join_names(unheld)}. "
            "`predict` still reads them, unless data.exclude lists them."
        )


def _find_positions(held: list[str], columns: list[str]) -> list[int]:
    """Return where the inputs of these columns are, in the order in which the columns are listed."""
    positions = defaultdict(list)
    for position, column in enumerate(columns):
        positions[column].append(position)
    return [position for column in held for position in positions[column]]


def _find_runs(positions: list[int]) -> list[list[int]]:
    """Return positions as the start and the stop of each unbroken, ascending run."""
    runs = []
    for _, pairs in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in pairs]
        runs.append([run[0], run[-1] + 1])
    return runs
