"""Which columns are the input, the label and the client."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import types

from raysim.config.data_schema import DataConfig
from raysim.core.catalog import HUB_DATASETS, TEXT_MODELS
from raysim.core.errors import DataError, suggest
from raysim.core.notices import notify, some
from raysim.data.encoding import text_columns
from raysim.data.encoding.column_types import is_array, is_image, is_list, is_nested, is_scalar, is_text
from raysim.data.encoding.identifiers import has_identifier_name
from raysim.storage.tables import Part, Source, folded

LABEL_NAMES = ("label", "labels", "target", "y")
_MOST_LIKELY_CLASSES = 30


@dataclass(frozen=True)
class Columns:
    kind: str
    """array (one column of images or arrays, or several), stacked (an array in a column for each value), table,
    text or chat (for a language model), words (labelled text) or tokenised (the same, through a tokenizer)."""
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    client: str | None
    unused: tuple[str, ...] = ()
    chat_context: tuple[str, ...] = ()
    """The columns of a chat's earlier turns, its system message and its tools."""

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "Columns":
        lists = {name: tuple(values[name]) for name in values.keys() - {"kind", "client"}}
        return cls(values["kind"], client=values["client"], **lists)

    @property
    def label(self) -> str | None:
        return ", ".join(self.labels) or None

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys((*self.inputs, *self.chat_context, *self.labels, self.client)) if name]


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """By column, the names that Hugging Face's metadata gives to its classes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        declared = {column: own.get("feature", own) for column, own in features.items() if isinstance(own, dict)}
        return {column: list(map(str, own["names"])) for column, own in declared.items() if "names" in own}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def find_column(part: Part, column: str) -> str | None:
    """As this file spells it."""
    found = part.spellings_of(column)
    if len(found) > 1:
        raise DataError(f"{part.origin} has several columns named {column!r}.")
    return found[0] if found else None


def require_column(part: Part, key: str, column: str) -> str:
    if (found := find_column(part, column)) is None:
        raise DataError(f"data.{key}: {part.origin} has no column {column!r}. {suggest(column, part.schema.names)}")
    return found


def choose_columns(
    source: Source, data: DataConfig, needs_client: bool, model: object = None, is_labelled: bool = False
) -> Columns:
    """With a tokenizer, text is a language model's unless it `is_labelled`."""
    first = source.header
    named = HUB_DATASETS.get(data.source)

    def spelled(key: str, given: str | list[str] | None) -> list[str]:
        return [require_column(first, key, name) for name in ([given] if isinstance(given, str) else given or [])]

    inputs = spelled("input", data.input or (named.input if named else None))
    labels = spelled("label", data.label or (named.label if named else None))
    clients = spelled("client", data.client or (named.client if named else source.client))
    excluded = spelled("exclude", data.exclude)
    spelled("categorical", data.categorical)
    if both := set(inputs) & set(labels):
        raise DataError(f"data.input and data.label are the same column, {min(both)!r}.")

    # A wide table has few types, and testing one is slow.
    type_names = {name: str(kind) for name, kind in first.types.items()}
    distinct = dict(zip(type_names.values(), first.types.values(), strict=True))

    def unused(*tests: Callable[[pa.DataType], bool]) -> list[str]:
        taken = {*inputs, *labels, *clients, *excluded}
        suited = {spelling for spelling, kind in distinct.items() if not tests or any(test(kind) for test in tests)}
        return [name for name, spelling in type_names.items() if spelling in suited and name not in taken]

    wants_text = data.kind == "text" or (data.kind is None and model in TEXT_MODELS and not unused(is_array))
    is_unlabelled = bool(data.tokenizer) and not is_labelled
    if is_unlabelled:
        inputs = inputs or text_columns.for_language_model(source, unused())
    else:
        inputs = inputs or (text_columns.find_pair(unused(is_text)) if data.tokenizer else [])
        wants_text |= bool(data.tokenizer)
        arrays = [] if wants_text else unused(is_image, is_array)
        others = [name for name in arrays if folded(name) not in LABEL_NAMES]
        if not inputs and (others or (arrays and labels)):
            inputs = [_only("input", others or arrays, first)]
        if not labels:
            named_classes = class_names(first.schema)
            declared = [name for name in unused(is_scalar) if name in named_classes]
            usual = [name for name in unused(is_scalar, is_array, is_list) if folded(name) in LABEL_NAMES]
            if not inputs and not usual and len(unused()) == 1 and unused(is_text):
                raise _needs_language_model(first)
            if not (inputs or usual or declared) and text_columns.find_chat(source, unused()):
                raise _needs_causal_model(first, model)
            if source.format == "csv" and first.schema.names[0] == "column1" and not usual and unused():
                usual = [_label_without_header(source, unused())]
            possible = [name for name in unused(is_scalar) if not has_identifier_name(name)]
            labels = [_only("label", declared or usual or possible, first, "labels")]
    if not clients and needs_client:
        clients = [_only("client", _preferring(("client", "client_id"), unused(is_scalar)), first, "clients")]
    is_stacked = data.kind in ("image", "series", "tokens") and not unused(is_image, is_array)
    if not inputs:
        content = [name for name in unused() if not has_identifier_name(name)]
        if wants_text:
            inputs = [text_columns.for_classifier(source, unused())]
        elif is_stacked or (len(content) == 1 and text_columns.holds_text(source, content[0])):
            inputs = content
    inputs = inputs or unused() or [_only("input", [], first)]
    kind = _tokenised_kind(source, inputs, is_labelled) if data.tokenizer else _kind(source, inputs, data, wants_text)
    context = []
    if kind == "chat":
        names_in_any_file = [name for part in source.parts for name in part.schema.names]
        context = text_columns.find_chat_context(names_in_any_file, taken=[*inputs, *clients, *excluded])
    left_over = [name for name in unused() if name not in context]
    return Columns(kind, tuple(inputs), tuple(labels), next(iter(clients), None), tuple(left_over), tuple(context))


def _tokenised_kind(source: Source, inputs: list[str], is_labelled: bool) -> str:
    part = source.header
    kinds = [part.types[name] for name in inputs]
    if len(inputs) > (2 if is_labelled else 3):
        takes = "a text or a pair" if is_labelled else "a text, a chat, a prompt and its answer, or those and a context"
        raise DataError(f"data.input: it lists {len(inputs)} columns, and the model takes {takes}.")
    for place, (name, kind) in enumerate(zip(inputs, kinds, strict=True)):
        is_context = len(inputs) == 3 and place == 1
        if not (is_text(kind) or is_context or (is_nested(kind) and not is_labelled)):
            raise DataError(f"data.input: column {name!r} of {part.origin} holds {kind}, not one column of text.")
    if is_labelled:
        return "tokenised"
    is_plain_text = len(inputs) == 1 and is_text(kinds[0]) and not text_columns.holds_chats(source, inputs[0])
    return "text" if is_plain_text else "chat"


def _kind(source: Source, inputs: list[str], data: DataConfig, wants_text: bool) -> str:
    part = source.header
    kinds = {name: part.types[require_column(part, "input", name)] for name in inputs}
    is_one_text = len(inputs) == 1 and is_text(kinds[inputs[0]])
    if wants_text and (data.kind or not is_array(kinds[inputs[0]])):
        if not is_one_text:
            raise DataError(
                f"data.input: column {inputs[0]!r} of {part.origin} holds {kinds[inputs[0]]}, not one column of text."
            )
        return "words"
    if (
        is_one_text
        and data.kind is None
        and not (data.categorical or data.categories)
        and text_columns.holds_text(source, inputs[0])
    ):
        return "words"
    has_arrays = any(is_image(kind) or is_array(kind) for kind in kinds.values() if not types.is_primitive(kind))
    if (has_arrays and (len(inputs) == 1 or data.input)) or isinstance(data.kind, list):
        return "array"
    for name, kind in kinds.items():
        if not (is_scalar(kind) or types.is_null(kind) or types.is_temporal(kind)):
            raise DataError(
                f"data.input: column {name!r} of {part.origin} holds {kind}, not numbers or categories. "
                "Leave it out with data.exclude."
            )
    return "table" if data.kind in (None, "vector") else "stacked"


def _label_without_header(source: Source, names: list[str]) -> str:
    """Return the last column, as is the custom, unless the first looks like classes too."""
    first_cells = source.sample(names[0])[0]
    distinct = len(first_cells.unique())
    if len(names) > 1 and distinct <= min(_MOST_LIKELY_CLASSES, len(first_cells) / 5):
        raise DataError(
            f"data.label: {source.header.origin} has no header, and the label could be {names[0]} or {names[-1]}. "
            "Name one."
        )
    notify(f"The last column, {names[-1]}, is taken for the label. See data.label.")
    return names[-1]


def _needs_language_model(part: Part) -> DataError:
    return DataError(f"{part.origin} holds text and no labels. Train a language model on it: model.name=distilgpt2.")


def _needs_causal_model(part: Part, model: object) -> DataError:
    return DataError(
        f"model.name: {part.origin} holds prompts and their answers, and raysim trains {model} only as a classifier, "
        "as it does every encoder and encoder-decoder model. Answers need a causal model, such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def _preferring(names: tuple[str, ...], candidates: list[str]) -> list[str]:
    return [name for name in candidates if folded(name) in names] or candidates


def _only(key: str, candidates: list[str], part: Part, wanted: str = "images, vectors or features") -> str:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise DataError(
            f"data.{key}: in {part.origin} it could be {' or '.join(candidates[:40])}. "
            f"Name one{', or list several' * (key == 'input')}."
        )
    raise DataError(f"data.{key}: {part.origin} has no column of {wanted}. Its columns: {some(part.schema.names, 40)}.")
