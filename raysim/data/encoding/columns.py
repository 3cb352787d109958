"""Which columns are the input, the label and the client."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import types

from raysim.config.data_schema import DataConfig
from raysim.core.catalog import HUB_DATASETS, TEXT_MODELS
from raysim.core.errors import DataError, suggest
from raysim.core.notices import notify, some
from raysim.storage.formats import IMAGE_SUFFIXES
from raysim.storage.tables import Part, Source, folded

LABEL_NAMES = ("label", "labels", "target", "y")
ROW_NUMBER_NAMES = ("id", "index", "row", "column 1", "unnamed: 0", "__index_level_0__")
_MOST_LIKELY_CLASSES = 30
_TEXT_NAMES = ("text", "tokens", "snippets", "sentence", "x")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_CHATS = (
    ("messages",),
    ("prompt", "completion"),
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)


@dataclass(frozen=True)
class Columns:
    kind: str
    """array (one column of images or arrays, or several), stacked (an array in a column for each value), table,
    text or chat (for a language model), words (labelled text) or tokenised (the same, through a tokenizer)."""
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    client: str | None
    unused: tuple[str, ...] = ()

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "Columns":
        return cls(
            values["kind"], tuple(values["inputs"]), tuple(values["labels"]), values["client"], tuple(values["unused"])
        )

    @property
    def label(self) -> str | None:
        return ", ".join(self.labels) or None

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys((*self.inputs, *self.labels, self.client)) if name]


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


def is_messages(kind: pa.DataType) -> bool:
    return is_list(kind) and bool(types.is_struct(kind.value_type))


def is_scalar(kind: pa.DataType) -> bool:
    return is_text(kind) or is_number(kind.value_type if types.is_dictionary(kind) else kind)


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """By column, the names that Hugging Face's metadata gives to its classes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        declared = {column: own.get("feature", own) for column, own in features.items() if isinstance(own, dict)}
        return {column: list(map(str, own["names"])) for column, own in declared.items() if "names" in own}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def is_free_text(counts: Mapping[str, int]) -> bool:
    """From how often each value comes: sentences, few of which repeat, or long ones of which there are many."""
    words = sum(len(value.split()) for value in counts) / max(len(counts), 1)
    singles = sum(count == 1 for count in counts.values())
    return (words >= 3 and len(counts) >= 10 and 2 * singles >= len(counts)) or (words >= 6 and len(counts) > 20)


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
        inputs = inputs or _sentences_or_chats(first, unused(), unused(is_text))
    else:
        inputs = inputs or (_named_like(_PAIRS, unused(is_text)) if data.tokenizer else [])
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
            if source.format == "csv" and first.schema.names[0] == "column1" and not usual and unused():
                usual = [_label_without_header(source, unused())]
            labels = [_only("label", declared or usual or unused(is_scalar), first, "labels")]
    if not clients and needs_client:
        clients = [_only("client", _preferring(("client", "client_id"), unused(is_scalar)), first, "clients")]
    is_stacked = data.kind in ("image", "series", "tokens") and not unused(is_image, is_array)
    if not inputs:
        content = [name for name in unused() if folded(name) not in ROW_NUMBER_NAMES]
        if wants_text:
            inputs = [
                _only("input", _texts(source, [name for name in unused(is_text) if name in content]), first, "text")
            ]
        elif is_stacked or (len(content) == 1 and _holds_text(source, content[0])):
            inputs = content
    inputs = inputs or unused() or [_only("input", [], first)]
    kind = _tokenised_kind(first, inputs, is_labelled) if data.tokenizer else _kind(source, inputs, data, wants_text)
    return Columns(kind, tuple(inputs), tuple(labels), next(iter(clients), None), tuple(unused()))


def _named_like(layouts: tuple[tuple[str, ...], ...], names: list[str]) -> list[str]:
    """The first of these sets of columns that the file has."""
    spelled = {folded(name): name for name in names}
    return next(([spelled[name] for name in own] for own in layouts if spelled.keys() >= set(own)), [])


def _sentences_or_chats(part: Part, names: list[str], texts: list[str]) -> list[str]:
    chat, has_usual_name = _named_like(_CHATS, names), any(folded(name) in _TEXT_NAMES for name in texts)
    if chat and not has_usual_name:
        return chat
    found = _only("input", _preferring(_TEXT_NAMES, texts), part, "text")
    if chat:
        notify(f"The model learns all of the column {found!r}. For the answers alone, set data.input: [{some(chat)}].")
    return [found]


def _tokenised_kind(part: Part, inputs: list[str], is_labelled: bool) -> str:
    kinds = [part.types[name] for name in inputs]
    if len(inputs) > (2 if is_labelled else 3):
        takes = "a text or a pair" if is_labelled else "a text, a chat, a prompt and its answer, or those and a context"
        raise DataError(f"data.input: it lists {len(inputs)} columns, and the model takes {takes}.")
    for place, (name, kind) in enumerate(zip(inputs, kinds, strict=True)):
        is_context = len(inputs) == 3 and place == 1
        if not (is_text(kind) or is_context or (is_messages(kind) and not is_labelled)):
            raise DataError(f"data.input: column {name!r} of {part.origin} holds {kind}, not one column of text.")
    return "tokenised" if is_labelled else "text" if len(inputs) == 1 and is_text(kinds[0]) else "chat"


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
        and _holds_text(source, inputs[0])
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


def _sampled_texts(source: Source, column: str) -> list[str]:
    if not is_text(source.header.types[column]):
        return []
    return [cell for cell in source.sample(column)[0].to_pylist() if isinstance(cell, str)]


def _holds_text(source: Source, column: str) -> bool:
    texts = _sampled_texts(source, column)
    if source.format == "leaf" and not all(text.lower().endswith(IMAGE_SUFFIXES) for text in texts):
        return any(" " in text or len(text) >= 20 for text in texts)
    return is_free_text(Counter(texts))


def _texts(source: Source, candidates: list[str]) -> list[str]:
    if len(candidates := _preferring(_TEXT_NAMES, candidates)) == 1:
        return candidates
    return [name for name in candidates[:40] if is_free_text(Counter(_sampled_texts(source, name)))] or candidates


def _needs_language_model(part: Part) -> DataError:
    return DataError(f"{part.origin} holds text and no labels. Train a language model on it: model.name=distilgpt2.")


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
