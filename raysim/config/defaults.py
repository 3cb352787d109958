"""The default of each key. The schema has the usual ones, which the method, the model and other keys may change."""

from collections.abc import Mapping
from typing import Any

from raysim.config.key_rules import DefaultWith, is_among
from raysim.config.methods import Traits
from raysim.config.schema import KEY_RULES, STANDARD_KEYS
from raysim.config.source_facts import SourceFacts, find_target_kind, is_labelled
from raysim.core.catalog import LABELLED_TEXT_TOKENS, STACK_OVERFLOW_USERS
from raysim.storage.dataset_source import choose_dataset_defaults

Values = Mapping[str, Any]
"""Settings by dotted key."""

PRIVACY_SWITCHES = ("privacy.noise_multiplier", "privacy.epsilon")
_BATCH_SIZES_FOR_TEXT = {"client.batch_size": 16, "evaluation.batch_size": 16}
_DEFAULTS_FOR_MASKS = {"model.name": "unet", "client.batch_size": 8, "evaluation.batch_size": 8}
_LARGE_IMAGES_AT_ONCE = 32
_USUAL_DEFAULTS = {key: field.default for key, field in STANDARD_KEYS.items()}


def get_schema_defaults() -> dict[str, Any]:
    """Return every standard key with its usual default, in the order of the schema."""
    return dict(_USUAL_DEFAULTS)


def fill_defaults(settings: Values, traits: Traits, facts: SourceFacts) -> dict[str, Any]:
    """Return the user's settings, with a default for every standard key that they lack."""
    defaults = get_schema_defaults() | _choose_method_defaults(traits)
    for key, rule in KEY_RULES:
        if isinstance(rule, DefaultWith) and is_among(settings.get(rule.switch, defaults[rule.switch]), rule.values):
            defaults[key] = rule.default
    if is_watched(settings):
        defaults["evaluation.every"] = 1
    defaults |= _choose_data_defaults(settings, facts)
    defaults |= _choose_privacy_defaults(settings)
    defaults |= _choose_model_defaults(settings, facts)
    defaults |= _choose_stream_defaults(settings)
    return defaults | dict(traits.requires) | dict(settings)


def is_private(values: Values) -> bool:
    return any(values.get(key) is not None for key in PRIVACY_SWITCHES)


def is_watched(values: Values) -> bool:
    """Tell whether `stopping` follows a metric on the validation data."""
    return any(values.get(key) is not None for key in ("stopping.metric", "stopping.patience", "stopping.target"))


def _choose_method_defaults(traits: Traits) -> dict[str, Any]:
    """The first optimizers that a method lists are its defaults, unless it names others."""
    defaults = {"client.optimizer": traits.client_optimizers[0]}
    if traits.server_optimizers:
        defaults["server.optimizer"] = traits.server_optimizers[0]
    return defaults | {key: value for key, value in traits.defaults.items() if key in STANDARD_KEYS}


def _choose_stream_defaults(settings: Values) -> dict[str, Any]:
    return {"stream.loss_over": "seen"} if settings.get("stream.memory") else {}


def _choose_data_defaults(settings: Values, facts: SourceFacts) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if settings.get("data.client") is not None or facts.data_has_clients:
        defaults["partition.kind"] = "natural"
    if isinstance(settings.get("partition.sizes"), list):
        defaults["partition.clients"] = len(settings["partition.sizes"])
    if str(settings.get("data.source")) == "stackoverflow":
        defaults["data.users"] = STACK_OVERFLOW_USERS
    return defaults | choose_dataset_defaults(settings)


def _choose_privacy_defaults(settings: Values) -> dict[str, Any]:
    if not is_private(settings) or settings.get("privacy.unit") == "example":
        return {}
    if settings.get("privacy.mechanism") == "tree":
        return {"server.weighting": "uniform", "selection.kind": "round_robin"}
    return {"server.weighting": "uniform"}


def _choose_model_defaults(settings: Values, facts: SourceFacts) -> dict[str, Any]:
    """Return the defaults that follow from what the model reads and predicts."""
    model = settings.get("model.name")
    # The facts are of the model that the layers name, which a method with its own may have dropped since.
    family = facts.model_family if model is not None else None
    target_kind = find_target_kind(settings)
    if family == "causal" and is_labelled(settings):
        family = "text"
    if family == "seq2seq" and "task" in settings and target_kind != "text":
        family = "text"

    defaults: dict[str, Any] = {}
    if family and facts.model_has_weights:
        defaults["model.init"] = "pretrained"
    if target_kind == "mask":
        return defaults | _DEFAULTS_FOR_MASKS
    if family in ("seq2seq", "tagger"):
        task = "seq2seq" if family == "seq2seq" else "token_classification"
        return defaults | _BATCH_SIZES_FOR_TEXT | {"task": task, "data.tokenizer": model}
    if target_kind in ("text", "word_tags"):
        return defaults | _BATCH_SIZES_FOR_TEXT
    if family == "causal" or target_kind == "next_tokens":
        tokenizer = model if family else "distilgpt2"
        return defaults | _BATCH_SIZES_FOR_TEXT | {"task": "next_token", "data.tokenizer": tokenizer}
    defaults["data.max_tokens"] = LABELLED_TEXT_TOKENS
    if family == "text":
        defaults |= _BATCH_SIZES_FOR_TEXT | {"data.tokenizer": model}
    elif family == "image":
        defaults["evaluation.batch_size"] = _LARGE_IMAGES_AT_ONCE
    return defaults
