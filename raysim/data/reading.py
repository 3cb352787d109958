"""From a config to decoded data: which columns, of which kind, and how to say so.

A run stores every choice that is made here, as `inferred` in its `run.json`, and a resume makes the same ones.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import islice, product
from typing import Any

from raysim.config.schema import Config
from raysim.core.catalog import is_hub_model
from raysim.core.errors import ConfigError, DataError
from raysim.core.notices import notify, silenced, some
from raysim.data.caching import cache
from raysim.data.caching.decoded import Decoded
from raysim.data.caching.recipe import Recipe
from raysim.data.description import Description
from raysim.data.encoding.column_types import is_text
from raysim.data.encoding.columns import Columns, choose_columns, require_column
from raysim.data.encoding.decode import ColumnDecoder, Form, Storage
from raysim.data.encoding.kinds import forms_of
from raysim.data.encoding.processors import as_processed
from raysim.data.readers.remembered import remembered
from raysim.data.readers.sources import Inferred, open_source
from raysim.data.replay import Replay
from raysim.storage.hub_models import configuration_of, positions_of, sees_whole_text, settings_of, vocabulary_of
from raysim.storage.tables import Source, folded

Choose = Callable[[list[Description]], int]
"""Which of these inputs the model takes."""
_Outcome = tuple[Config, Decoded, Columns]
_MOST_READINGS = 32
_USUAL_SHARE_OF_A_CLASS = (0.05, 2 / 3)
_CHOICES_OF_DECODING = ("dialects", "cell_types", "has_float64", "learns_whole_turns")
_NAMES = {"image": "an image", "series": "a series", "tokens": "token ids", "vector": "a vector"}


def read(
    config: Config, regression: bool, needs_client: bool, choose: Choose | None, replay: Replay | None
) -> tuple[Config, Decoded, Columns]:
    """Decode the source, as a stored run did if there is a `replay`. The config comes back with what was inferred."""
    decode = partial(_decode, config, regression, needs_client, choose)
    config, data, columns = _decode_as_before(decode, replay, config.data.source) if replay else decode(None)
    if not replay and not config.data.input:
        _refuse_columns_that_follow_the_label(data)
    if not replay and not config.data.classes:
        _refuse_minus_one_beside_classes(data)
    _check_settings_suit_data(config, data, columns)
    if data.tags and not regression:
        if config.task != "classification":
            raise DataError(
                f"task: examples have several labels in {columns.label!r}, so the task needs `regression = True`."
            )
        others = f"{(data.labels.sum(axis=1) != 1).sum():,} of {len(data.labels):,}"
        notify(f"{others} examples have no label or several in {columns.label!r}, so the task is multilabel.")
        config = config.model_copy(update={"task": "multilabel"})
    named: dict[str, Any] = {"input": columns.inputs[0]} if len(columns.inputs) == 1 and columns.kind != "table" else {}
    named |= {"input": list(columns.inputs)} if config.data.tokenizer and not named else {}
    label = list(columns.labels) if len(columns.labels) > 1 else columns.label
    return config.filled("data", **named, label=label, client=columns.client), data, columns


def _decode_as_before(decode: Callable[[Inferred], _Outcome], replay: Replay, source: str) -> _Outcome:
    """Return the run's own data, or refuse.

    Inferring afresh finds the cache's entry from the run's start, and it copes with files that have been saved in
    another form. Wherever it arrives at anything but the stored reading, that reading is applied instead.
    """
    stored = replay.reading
    afresh = None
    if "columns" in stored:
        with silenced(), suppress(DataError):
            afresh = decode({})
    is_same_data = afresh is not None and afresh[1].fingerprint == replay.fingerprint
    if afresh and is_same_data and afresh[1].inferred == stored:
        return afresh
    try:
        replayed = decode(stored)
    except DataError:
        if afresh is None:
            raise
        replayed = afresh
    if replayed[1].fingerprint == replay.fingerprint:
        return replayed
    if afresh and is_same_data:
        return afresh
    raise replay.refusal(replayed[1], source)


def _decode(
    config: Config, regression: bool, needs_client: bool, choose: Choose | None, stored: Inferred | None
) -> _Outcome:
    """Infer whatever `stored` does not say. It is None for a new run."""
    source = open_source(config.data, stored=stored)
    is_new = stored is None
    configuration = configuration_of(config.model.name) if is_hub_model(config.model.name) else None
    if is_new and configuration and config.task == "next_token":
        _check_is_causal(config.model.name, configuration)
    stored = stored or {}
    if "columns" in stored:
        columns = Columns.from_stored(stored["columns"])
        for name in set(columns.names) - set(columns.chat_context):
            require_column(source.header, "source", name)
    else:
        columns = choose_columns(source, config.data, needs_client, config.model.name, config.task != "next_token")
    _check_settings(config, columns)
    if is_new:
        _check_scales_have_one_order(source, columns, config)
    framing = None
    if configuration and not config.data.tokenizer:
        if columns.kind not in ("array", "stacked") or (columns.kind == "array" and len(columns.inputs) > 1):
            raise DataError(
                f"model.name: {config.model.name} takes images, and {some(columns.inputs)} is no column of them."
            )
        config, framing = as_processed(config)
    readings = _possible_forms(source, columns, config, stored)
    task = "multilabel" if config.task == "multilabel" else "regression" if regression else "classification"
    text_unit = stored.get("text_unit") or _text_unit(source, columns, config)
    replayed = {key: stored[key] for key in _CHOICES_OF_DECODING if key in stored}
    recipe = Recipe(columns, readings[0], task, config.data, text_unit, framing, replayed=replayed)
    if configuration and config.data.tokenizer:
        positions, embeddings = _limits(configuration)
        is_cut_as_asked = columns.kind == "text" and config.data.max_tokens is not None
        recipe = replace(recipe, positions=None if is_cut_as_asked else positions, embeddings=embeddings)
    data = cache.decoded(source, recipe)
    if len(readings) > 1:
        chosen = choose([_sketch(source, recipe, forms, data) for forms in readings]) if choose else 0
        if chosen:
            recipe = replace(recipe, forms=readings[chosen])
            data = cache.decoded(source, recipe)
        _tell_of_guessed_kinds(data, columns)
    return config, replace(data, inferred=_inferred(source, recipe, data)), columns


def _check_is_causal(name: str, configuration: dict[str, Any]) -> None:
    """transformers would build BERT or half of BART as a language model, which would see the tokens to predict."""
    settings = settings_of(configuration)
    if sees_whole_text(settings):
        what = "is an encoder-decoder model" if settings.is_encoder_decoder else "sees the whole sentence"
        raise ConfigError(
            f"model.name: {name} {what}, so it is not a causal model, and raysim trains it only as a classifier. "
            "Texts and chats need one such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )


def _limits(configuration: dict[str, Any]) -> list[int | None]:
    """Return the model's positions and its vocabulary. Finding them takes a second or two."""
    question = f"limits {version('transformers')} {json.dumps(configuration)}"
    return list(remembered(question, lambda: [positions_of(configuration), vocabulary_of(configuration)]))


def _check_scales_have_one_order(source: Source, columns: Columns, config: Config) -> None:
    if columns.kind != "table" or not config.data.mean or config.data.input:
        return
    features = set(map(folded, columns.inputs))
    orders = {
        tuple(name for name in map(folded, part.schema.names) if name in features) for part in source.splits["train"]
    }
    if len(orders) > 1:
        raise ConfigError(
            "data.mean: its values follow the order of the columns, and the training files differ in that. "
            "List the columns in data.input, in the order of data.mean."
        )


def _possible_forms(source: Source, columns: Columns, config: Config, stored: Inferred) -> list[tuple[Form, ...]]:
    """Return the ways to read the inputs, the likeliest first."""
    if columns.kind == "array" and len(stored.get("forms", ())) == len(columns.inputs):
        return [tuple(Form(**form) for form in stored["forms"])]
    return list(islice(product(*forms_of(source, columns, config)), _MOST_READINGS))


def _inferred(source: Source, recipe: Recipe, data: Decoded) -> dict[str, Any]:
    """Return every choice that led from the files to the decoded data, as JSON holds it."""
    choices = {
        "format": source.format,
        "files": source.files,
        "columns": asdict(recipe.columns),
        "forms": [asdict(form) for form in recipe.forms],
        "text_unit": recipe.text_unit,
    }
    return dict(json.loads(json.dumps(choices | (data.inferred or {}))))


def _tell_of_guessed_kinds(data: Decoded, columns: Columns) -> None:
    if any(len(part["shape"]) > 1 or part["kind"] == "tokens" for part in data.parts):
        kinds = [f"{name!r} as {_NAMES[part['kind']]}" for name, part in zip(columns.inputs, data.parts, strict=True)]
        notify(f"The file does not say what its arrays are, so the run reads {' and '.join(kinds)}. See data.kind.")


def _refuse_columns_that_follow_the_label(data: Decoded) -> None:
    for column in data.table or ():
        if column["follows_label"]:
            raise DataError(
                f"data.exclude: the table is sorted by its label and by the column {column['name']!r}, whose whole "
                "numbers never repeat. If those are identifiers, they would give the label away: exclude the column. "
                "If they are measurements, list the features in data.input."
            )


def _refuse_minus_one_beside_classes(data: Decoded) -> None:
    """A -1 beside 0 and 1 may be a class, or the mark of a row without a label."""
    classes = data.classes or []
    if _is_scale_of_three(data):
        notify("The labels -1, 0 and 1 are three classes. If -1 means no label, set data.classes: [0, 1].")
    elif classes == ["-1", "0", "1"] or classes[:4] == ["-1", "0", "1", "2"]:
        raise DataError(
            f"data.classes: the label -1 could be a class, or mean that a row has none. List the classes: "
            f"[{some(classes[1:], 10)}] leaves those rows out, and a list with -1 keeps them."
        )


def _is_scale_of_three(data: Decoded) -> bool:
    """Return whether the labels are -1, 0 and 1, and every split has as many -1 as a class usually has."""
    if data.classes != ["-1", "0", "1"]:
        return False
    least, most = _USUAL_SHARE_OF_A_CLASS
    return all(least <= (data.labels[data.rows(split)] == 0).mean() <= most for split in data.splits)


def summary(data: Description, columns: Columns, is_normalised: bool) -> str:
    """How each example is read."""
    text = "; ".join(_input(part, is_normalised) for part in data.inputs)
    if not data.is_text:
        outputs = "class" + "es" * (data.num_classes > 1) if data.classes else "target" + "s" * (data.num_classes > 1)
        text += f". The label is {some(list(map(repr, columns.labels)))}, with {data.num_classes:,} {outputs}"
    return f"Each is {text}." + f" Columns not used: {some(list(map(repr, columns.unused)))}." * bool(columns.unused)


def _input(data: Description, is_normalised: bool) -> str:
    shape = "×".join(map(str, data.input_shape))
    if data.kind == "text":
        length = f"{data.input_shape[0] + data.is_text:,} {data.text_unit or 'tokens'}"
        what = "a chat, with the loss on its answers," if data.is_chat else "text"
        return f"{what} of up to {length}, from a vocabulary of {data.vocabulary or data.num_classes:,}"
    if data.kind == "tokens":
        return f"{shape} token ids below {data.vocabulary:,}, not scaled"
    steps = [f"pixels divided by {data.scale:g}"] * (data.scale != 1)
    if data.framing and data.framing.is_published:
        steps.insert(0, "sized as by the model's processor")
    if is_normalised:
        axis = f" (the {'last' if data.channel_axis else 'first'} axis)" * (
            data.kind == "series" and len(data.input_shape) > 1
        )
        steps.append("standardised by feature" if data.kind == "vector" else f"standardised by channel{axis}")
    what = f"a table's row, as {shape} features" if data.features else f"{_NAMES[str(data.kind)]} of the shape {shape}"
    return f"{what}, {' and '.join(steps) or 'not scaled'}"


def _text_unit(source: Source, columns: Columns, config: Config) -> str | None:
    if columns.kind != "words":
        return None
    if config.data.text_unit or config.model.name in ("char_lstm", "word_lstm"):
        return config.data.text_unit or ("characters" if config.model.name == "char_lstm" else "words")
    texts, labels = (source.sample(name)[0].drop_null() for name in (columns.inputs[0], columns.labels[0]))
    is_next_character = is_text(labels.type) and set(map(len, labels.to_pylist())) == {1}
    return "characters" if is_next_character and len(set(map(len, texts.to_pylist()))) == 1 else "words"


def _sketch(source: Source, recipe: Recipe, forms: tuple[Form, ...], data: Decoded) -> Description:
    """Enough to build a model for that reading."""
    plain = Description(data.input_shape, len(data.classes or ()) or data.labels.shape[1], data.classes, 1.0, [], [])
    parts = []
    for name, form, stored in zip(recipe.columns.inputs, forms, data.parts, strict=True):
        shape, top = tuple(stored["shape"]), stored["top"]
        if form.kind != stored["kind"]:
            values = next(ColumnDecoder(Storage(), form, None, recipe.data.shape).decode(*source.sample(name)))
            shape, top = values.shape[1:], int(values.max())
        parts.append(
            replace(plain, input_shape=shape, kind=form.kind, vocabulary=top + 1 if form.kind == "tokens" else None)
        )
    return parts[0] if len(parts) == 1 else replace(plain, kind="several", parts=parts)


def _check_settings(config: Config, columns: Columns) -> None:
    if columns.kind == "array" and len(columns.inputs) > 1:
        for key in ("augment", "shape", "mean"):
            if getattr(config.data, key):
                raise ConfigError(f"data.{key}: applies to one input, and data.input lists several.")


def _check_settings_suit_data(config: Config, data: Decoded, columns: Columns) -> None:
    settings, kinds = config.data, {part["kind"] for part in data.parts}
    for key, suited in (
        ("augment", {"image"}),
        ("resize", {"image"}),
        ("channels", {"series"}),
        ("mean", {"image", "series", "vector"}),
    ):
        if getattr(settings, key) and not kinds & suited:
            needs = "a series" if key == "channels" else "values to scale" if key == "mean" else "images"
            raise ConfigError(f"data.{key}: needs {needs}, but {columns.inputs[0]!r} holds none. See data.kind.")
    if (
        settings.size
        and len(data.parts) > 1
        and not any(tuple(part["shape"][1:]) == settings.size for part in data.parts)
    ):
        raise ConfigError("data.resize: among several inputs, it applies only to encoded images.")
    if settings.shape and (
        columns.kind not in ("array", "stacked") or math.prod(settings.shape) != math.prod(data.input_shape)
    ):
        raise ConfigError("data.shape: applies to arrays. For a table with a column for each value, set data.kind too.")
    if settings.categorical and not data.table:
        raise ConfigError(f"data.categorical: applies to a table, but the input is {columns.inputs[0]!r}.")
