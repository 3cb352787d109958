"""From a config to decoded data: which columns are read, and as which kind of input.

A run stores every choice that is made here, as `inferred` in its `run.json`, and a resume makes the same ones.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import islice, product
from typing import Any, NamedTuple

from raysim.config.overriding import override
from raysim.config.schema import Config
from raysim.config.tasks import TargetKind
from raysim.core.catalog import is_hub_model
from raysim.core.errors import DataError
from raysim.core.notices import notify, silence_notices
from raysim.data import reading_checks
from raysim.data.caching import cache
from raysim.data.caching.decoded import Decoded
from raysim.data.caching.recipe import Recipe
from raysim.data.description import Description
from raysim.data.encoding.array_decoding import ArrayDecoder, InputForm, StorageFormat
from raysim.data.encoding.column_types import is_text
from raysim.data.encoding.columns import Columns, require_column
from raysim.data.encoding.input_forms import list_input_forms
from raysim.data.encoding.processors import adopt_image_processor
from raysim.data.readers.fact_cache import load_or_compute
from raysim.data.readers.sources import InferredReading, choose_task_columns, open_source
from raysim.data.reading_summary import KIND_NAMES
from raysim.data.replay import Replay
from raysim.storage.hub_models import fetch_configuration, find_context_length, find_vocabulary_size
from raysim.storage.tables import DataSource

ChooseReading = Callable[[list[Description]], int]
"""Given the ways in which the inputs could be read, returns the index of the one that the model takes."""

_MOST_READINGS = 32
_CHOICES_OF_DECODING = ("dialects", "cell_types", "has_float64", "learns_whole_turns")
_TEXT_UNIT_OF_MODEL = {"char_lstm": "characters", "word_lstm": "words"}


class Reading(NamedTuple):
    """A source that has been decoded."""

    config: Config
    """The config, with what was inferred."""
    decoded: Decoded
    columns: Columns
    target_kind: TargetKind
    """The task's kind of target, or `tags` if the labels have turned out to be lists."""


def read_source(
    config: Config, target_kind: TargetKind, needs_client: bool, choose: ChooseReading | None, replay: Replay | None
) -> Reading:
    """Decode the source, as a stored run did if there is a `replay`."""
    decode = partial(_decode, config, target_kind, needs_client, choose)
    config, decoded, columns, _ = _decode_as_before(decode, replay, config.data.source) if replay else decode(None)
    if not replay and not config.data.input:
        reading_checks.refuse_columns_that_follow_the_label(decoded)
    if not replay and not config.data.classes:
        reading_checks.refuse_minus_one_beside_classes(decoded)
    reading_checks.check_settings_suit_inputs(config.data, decoded, columns)
    if decoded.tags and target_kind == "class":
        config = _switch_to_multilabel(config, decoded, columns)
        target_kind = "tags"
    return Reading(override(config, _name_columns(config, columns)), decoded, columns, target_kind)


def _switch_to_multilabel(config: Config, decoded: Decoded, columns: Columns) -> Config:
    if config.task != "classification":
        raise DataError(
            f"task: examples have several labels in {columns.label!r}, so the task needs `target_kind = 'tags'`."
        )
    count = (decoded.labels.sum(axis=1) != 1).sum()
    notify(
        f"{count:,} of {len(decoded.labels):,} examples have no label or several in {columns.label!r}, "
        "so the task is multilabel."
    )
    return override(config, {"task": "multilabel"})


def _name_columns(config: Config, columns: Columns) -> dict[str, Any]:
    """Return the keys that name the columns which were read. A table's features are not listed."""
    names: dict[str, Any] = {}
    if len(columns.inputs) == 1 and columns.kind != "table":
        names["data.input"] = columns.inputs[0]
    elif config.data.tokenizer:
        names["data.input"] = list(columns.inputs)
    names["data.label"] = list(columns.labels) if len(columns.labels) > 1 else columns.label
    names["data.client"] = columns.client
    return names


def _decode_as_before(decode: Callable[[InferredReading], Reading], replay: Replay, source: str) -> Reading:
    """Return the run's own data, or refuse.

    Inferring afresh finds the cache's entry from the run's start, and it copes with files that have been saved in
    another form. Wherever it arrives at anything but the stored reading, that reading is applied instead.
    """
    afresh = None
    if "columns" in replay.reading:
        with silence_notices(), suppress(DataError):
            afresh = decode({})
    is_same_data = afresh is not None and afresh.decoded.fingerprint == replay.fingerprint
    if afresh and is_same_data and afresh.decoded.inferred == replay.reading:
        return afresh
    try:
        replayed = decode(replay.reading)
    except DataError:
        if afresh is None:
            raise
        replayed = afresh
    if replayed.decoded.fingerprint == replay.fingerprint:
        return replayed
    if afresh and is_same_data:
        return afresh
    raise replay.refusal(replayed.decoded, source)


def _decode(
    config: Config,
    target_kind: TargetKind,
    needs_client: bool,
    choose: ChooseReading | None,
    stored: InferredReading | None,
) -> Reading:
    """Decode the source, and infer whatever `stored` does not say. It is None for a new run."""
    source = open_source(config.data, stored=stored)
    is_new = stored is None
    stored = stored or {}
    model_configuration = fetch_configuration(config.model.name) if is_hub_model(config.model.name) else None
    if is_new and model_configuration and target_kind == "next_tokens":
        reading_checks.check_model_is_causal(config.model.name, model_configuration)
    if is_new and model_configuration and target_kind == "text":
        reading_checks.check_model_writes_targets(config.model.name, model_configuration)

    columns = _find_columns(source, config, target_kind, needs_client, stored)
    reading_checks.check_settings_suit_columns(config.data, columns)
    reading_checks.check_settings_suit_targets(config, target_kind, columns)
    if is_new:
        reading_checks.check_scales_have_one_order(config.data, source, columns)
    framing = None
    if model_configuration and not config.data.tokenizer:
        reading_checks.check_input_is_image(config.model.name, columns)
        config, framing = adopt_image_processor(config)

    possible_forms = _list_possible_forms(source, columns, config, stored)
    text_unit = stored.get("text_unit") or _choose_text_unit(source, columns, config)
    replayed = {key: stored[key] for key in _CHOICES_OF_DECODING if key in stored}
    recipe = Recipe(columns, possible_forms[0], target_kind, config.data, text_unit, framing, replayed=replayed)
    if model_configuration and config.data.tokenizer:
        recipe = _add_model_limits(recipe, model_configuration)
    decoded = cache.load_or_decode(source, recipe)

    if len(possible_forms) > 1:
        chosen = choose([_sketch_inputs(source, recipe, forms, decoded) for forms in possible_forms]) if choose else 0
        if chosen != 0:
            recipe = replace(recipe, forms=possible_forms[chosen])
            decoded = cache.load_or_decode(source, recipe)
        _tell_of_guessed_kinds(decoded, columns)
    return Reading(config, replace(decoded, inferred=_record_choices(source, recipe, decoded)), columns, target_kind)


def _find_columns(
    source: DataSource, config: Config, target_kind: TargetKind, needs_client: bool, stored: InferredReading
) -> Columns:
    if "columns" not in stored:
        return choose_task_columns(source, config, target_kind, needs_client)
    columns = Columns.from_stored(stored["columns"])
    for name in set(columns.names) - set(columns.chat_context):
        require_column(source.header, "source", name)
    return columns


def _list_possible_forms(
    source: DataSource, columns: Columns, config: Config, stored: InferredReading
) -> list[tuple[InputForm, ...]]:
    """Return the ways to read the inputs, the likeliest first. Each has a form for every input."""
    if columns.kind == "array" and len(stored.get("forms", ())) == len(columns.inputs):
        return [tuple(InputForm(**form) for form in stored["forms"])]
    return list(islice(product(*list_input_forms(source, columns, config)), _MOST_READINGS))


def _choose_text_unit(source: DataSource, columns: Columns, config: Config) -> str | None:
    """Return whether labelled text is split into characters or words. Other data has no unit."""
    if columns.kind != "words":
        return None
    if config.data.text_unit:
        return config.data.text_unit
    if isinstance(config.model.name, str) and config.model.name in _TEXT_UNIT_OF_MODEL:
        return _TEXT_UNIT_OF_MODEL[config.model.name]
    texts = source.sample(columns.inputs[0])[0].drop_null()
    labels = source.sample(columns.labels[0])[0].drop_null()
    is_next_character = is_text(labels.type) and set(map(len, labels.to_pylist())) == {1}
    return "characters" if is_next_character and len(set(map(len, texts.to_pylist()))) == 1 else "words"


def _add_model_limits(recipe: Recipe, configuration: dict[str, Any]) -> Recipe:
    """Return the recipe with the model's number of positions and of tokens. Finding them takes a second or two."""
    question = f"limits {version('transformers')} {json.dumps(configuration)}"
    positions, embeddings = load_or_compute(
        question, lambda: [find_context_length(configuration), find_vocabulary_size(configuration)]
    )
    is_cut_as_asked = recipe.columns.kind == "text" and recipe.data.max_tokens is not None
    return replace(recipe, positions=None if is_cut_as_asked else positions, embeddings=embeddings)


def _sketch_inputs(source: DataSource, recipe: Recipe, forms: tuple[InputForm, ...], decoded: Decoded) -> Description:
    """Return enough of a description to build a model for the inputs in these forms, without decoding them all."""
    outputs = len(decoded.classes or decoded.mask_classes or ()) or decoded.labels.shape[1]
    unscaled = Description(decoded.input_shape, outputs, decoded.classes, scale=1.0, mean=[], std=[])
    inputs = []
    for name, form, decoded_part in zip(recipe.columns.inputs, forms, decoded.parts, strict=True):
        if form.kind == decoded_part["kind"]:
            shape = tuple(decoded_part["shape"])
            largest_value = decoded_part["top"]
        else:
            values = next(ArrayDecoder(StorageFormat(), form, None, recipe.data.shape).decode(*source.sample(name)))
            shape = values.shape[1:]
            largest_value = int(values.max())
        vocabulary = largest_value + 1 if form.kind == "tokens" else None
        inputs.append(replace(unscaled, input_shape=shape, kind=form.kind, vocabulary=vocabulary))
    return inputs[0] if len(inputs) == 1 else replace(unscaled, kind="several", parts=inputs)


def _tell_of_guessed_kinds(decoded: Decoded, columns: Columns) -> None:
    if any(len(part["shape"]) > 1 or part["kind"] == "tokens" for part in decoded.parts):
        pairs = zip(columns.inputs, decoded.parts, strict=True)
        kinds = " and ".join(f"{name!r} as {KIND_NAMES[part['kind']]}" for name, part in pairs)
        notify(f"The data does not say what its arrays are, so the run reads {kinds}. See data.kind.")


def _record_choices(source: DataSource, recipe: Recipe, decoded: Decoded) -> dict[str, Any]:
    """Return every choice that led from the files to the decoded data, as JSON holds it."""
    choices = {
        "format": source.format,
        "files": source.files,
        "columns": asdict(recipe.columns),
        "forms": [asdict(form) for form in recipe.forms],
        "text_unit": recipe.text_unit,
    }
    return dict(json.loads(json.dumps(choices | (decoded.inferred or {}))))
