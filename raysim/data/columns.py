"""Which column is the input, the label and the client."""

import json
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import types

from raysim.config.catalog import HUB_DATASETS
from raysim.config.schema import DataConfig
from raysim.data.tables import Part, Source
from raysim.errors import DataError, suggest

_LABEL_NAMES = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class Columns:
    input: str
    label: str
    client: str | None


def is_image(kind: pa.DataType) -> bool:
    if types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_vector(kind: pa.DataType) -> bool:
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(is_list and is_number(kind.value_type))


def is_scalar(kind: pa.DataType) -> bool:
    if types.is_dictionary(kind):
        kind = kind.value_type
    return bool(is_number(kind) or types.is_string(kind) or types.is_large_string(kind))


def class_names(schema: pa.Schema, column: str) -> list[str] | None:
    """The names that Hugging Face's metadata gives to a column's classes."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return [str(name) for name in names]
    except (KeyError, TypeError, ValueError):
        return None


def choose_columns(source: Source, data: DataConfig, needs_client: bool) -> Columns:
    first = source.parts[0]
    named = HUB_DATASETS.get(data.source)
    inputs = data.input or (named and named.input)
    label = data.label or (named and named.label)
    client = data.client or (named and named.client)
    for key, column in (("input", inputs), ("label", label), ("client", client)):
        if column:
            _require(first, key, column)

    def unused() -> list[pa.Field]:
        return [field for field in first.schema if field.name not in (inputs, label, client)]

    if not inputs:
        inputs = _only("input", [f.name for f in unused() if is_image(f.type) or is_vector(f.type)], first)
    if not label:
        scalars = [field.name for field in unused() if is_scalar(field.type)]
        declared = [name for name in scalars if class_names(first.schema, name)]
        label = _only("label", declared or [n for n in scalars if n.lower() in _LABEL_NAMES] or scalars, first)
    if not client and needs_client:
        client = _only("client", [field.name for field in unused() if is_scalar(field.type)], first)

    columns = Columns(inputs, label, client or None)
    for split, parts in source.splits.items():
        for part in parts:
            _check(part, columns, client_is_optional=split != "train")
    return columns


def _only(key: str, candidates: list[str], part: Part) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise DataError(f"data.{key}: in {part.origin} it could be {' or '.join(candidates)}. Name one.")
    wanted = "images or vectors" if key == "input" else f"{key}s"
    raise DataError(
        f"data.{key}: {part.origin} has no column of {wanted}. Its columns: {', '.join(part.schema.names)}."
    )


def _require(part: Part, key: str, column: str) -> pa.DataType:
    names = part.schema.names
    if column not in names:
        raise DataError(f"data.{key}: {part.origin} has no column {column!r}. {suggest(column, names)}")
    if names.count(column) > 1:
        raise DataError(f"data.{key}: {part.origin} has several columns named {column!r}.")
    return part.schema.field(column).type


def _check(part: Part, columns: Columns, client_is_optional: bool) -> None:
    if columns.input == columns.label:
        raise DataError(f"data.input and data.label are the same column, {columns.input!r}.")
    checks = [
        ("input", columns.input, (is_image, is_vector), "images or vectors of numbers"),
        ("label", columns.label, (is_scalar, is_vector), "numbers or text"),
    ]
    if columns.client and (columns.client in part.schema.names or not client_is_optional):
        checks.append(("client", columns.client, (is_scalar, is_scalar), "numbers or text"))
    for key, column, tests, wanted in checks:
        kind = _require(part, key, column)
        if not any(test(kind) for test in tests):
            raise DataError(f"data.{key}: column {column!r} of {part.origin} holds {kind}, not {wanted}.")
