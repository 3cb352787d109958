"""What a column holds, by its type or by a sample of its cells."""

from collections.abc import Mapping

import pyarrow as pa
from pyarrow import types


def is_image(kind: pa.DataType) -> bool:
    if types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_decimal(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_array(kind: pa.DataType) -> bool:
    """A list of numbers, or of such lists."""
    kind = getattr(kind, "storage_type", kind)
    return is_list(kind) and (is_number(kind.value_type) or is_array(kind.value_type))


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if types.is_dictionary(kind) else kind
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_nested(kind: pa.DataType) -> bool:
    """JSON, or a list of objects."""
    if is_list(kind):
        return bool(types.is_struct(kind.value_type)) or is_nested(kind.value_type)
    return isinstance(kind, pa.JsonType)


def is_scalar(kind: pa.DataType) -> bool:
    return is_text(kind) or is_number(kind.value_type if types.is_dictionary(kind) else kind)


def is_free_text(counts: Mapping[str, int]) -> bool:
    """From how often each value comes: sentences, few of which repeat, or long ones of which there are many."""
    words = sum(len(value.split()) for value in counts) / max(len(counts), 1)
    singles = sum(count == 1 for count in counts.values())
    return (words >= 3 and len(counts) >= 10 and 2 * singles >= len(counts)) or (words >= 6 and len(counts) > 20)
