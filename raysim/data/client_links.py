"""Reading who is linked to whom: each client's edge server from a column, and a graph of clients from a file.

A run stores the result in its config, so it never needs to read them again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raysim.config.overriding import override
from raysim.config.schema import TOPOLOGY_KEY, Config
from raysim.core.errors import ConfigError, DataError
from raysim.core.notices import join_names, silence_notices
from raysim.data.caching.decoded import NO_CLIENT, Decoded
from raysim.data.clients.layout import DataLayout
from raysim.data.encoding.categories import respell_as_known
from raysim.data.encoding.cell_types import normalise_names
from raysim.data.encoding.columns import Columns
from raysim.data.side_tables import SideTable, locate_file, normalise_column_name
from raysim.storage.tables import fold_name


def read_links(
    config: Config, clients: DataLayout, columns: Columns, decode: Callable[[Config], Decoded]
) -> dict[str, Any]:
    """Return the settings that take the place of a column's name and a file's path. `decode` reads the source."""
    settings: dict[str, Any] = {}
    if config.hierarchy.column:
        settings["hierarchy.assign"] = _read_edges(config, config.hierarchy.column, clients, columns, decode)
    if config.topology_file:
        settings[TOPOLOGY_KEY] = _read_pairs(config.topology_file, clients)
    return settings


def _read_edges(
    config: Config, column: str, clients: DataLayout, columns: Columns, decode: Callable[[Config], Decoded]
) -> list[str | int]:
    """Return each client's value in a column. The source is read again, as if that column named its clients."""
    inputs = [name for name in columns.inputs if fold_name(name) != fold_name(column)]
    changes = {
        "data.client": column,
        "data.input": inputs[0] if len(inputs) == 1 and columns.kind != "table" else inputs,
        "data.exclude": [],
        "data.categorical": [name for name in config.data.categorical if name in inputs],
        "data.categories": {name: values for name, values in config.data.categories.items() if name in inputs},
    }
    try:
        with silence_notices():
            by_edge = decode(override(config, changes))
    except DataError as error:
        problem = str(error).removeprefix("data.client: ")
        raise DataError(f"hierarchy.assign: it is random, ordered, or a column of the data. {problem}") from None
    assert by_edge.clients is not None
    codes = by_edge.clients[clients.rows]
    first_codes = codes[clients.offsets[:-1]]
    differs = (codes != np.repeat(first_codes, clients.sizes)) | (codes == NO_CLIENT)
    if differs.any():
        client = clients.client_names()[clients.owners_of(clients.rows[differs])[0]]
        raise ConfigError(
            f"hierarchy.assign: a client belongs to one edge, but the examples of client {client!r} do not all have "
            f"the same {column!r}."
        )
    return by_edge.client_names(first_codes)


def _read_pairs(location: str, clients: DataLayout) -> list[list[int]]:
    """Return the pairs of clients in a table with two columns, by their numbers."""
    table = SideTable.open(locate_file(location, TOPOLOGY_KEY), TOPOLOGY_KEY)
    if len(table.columns) != 2:
        raise DataError(
            f"{TOPOLOGY_KEY}: {table.origin} needs two columns, with a pair of clients in each row, and has "
            f"{len(table.columns)}."
        )
    known = normalise_names([str(name) for name in clients.client_names()]).to_pylist()
    number_by_name = {name: number for number, name in enumerate(known)}
    keys = [normalise_column_name(column) for column in table.columns]
    table.read_columns(keys)
    pairs = list(zip(*(respell_as_known(table.parse_names(key), known) for key in keys), strict=True))
    for row, pair in enumerate(pairs):
        if unknown := [name for name in pair if name not in number_by_name]:
            raise DataError(
                f"{table.describe_row(row)}: there is no client {unknown[0]!r}. The clients are {join_names(known)}."
            )
        if pair[0] == pair[1]:
            raise DataError(f"{table.describe_row(row)}: it pairs the client {pair[0]!r} with itself.")
    first_row = tuple(respell_as_known(normalise_names(table.columns).to_pylist(), known))
    is_like_the_names = all(name.isdecimal() for name in (*first_row, *known))
    if number_by_name.keys() & first_row or is_like_the_names:  # so the file has no header
        if not number_by_name.keys() >= set(first_row):
            raise DataError(f"{TOPOLOGY_KEY}: {table.origin} begins with {first_row}, which is no pair of clients.")
        pairs.insert(0, first_row)
    paired = {name for pair in pairs for name in pair}
    if len(known) > 1 and (alone := [name for name in known if name not in paired]):
        raise DataError(f"{TOPOLOGY_KEY}: {table.origin} gives these clients no neighbour: {join_names(alone)}.")
    return [[number_by_name[name] for name in pair] for pair in pairs]
