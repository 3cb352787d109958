"""Which keys have no effect in a config, and why.

A condition on one other key stands beside the key in the schema (see `key_rules.py`). Those here involve the method, or
several keys.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raysim.config.defaults import PRIVACY_SWITCHES, Values, is_private, is_watched
from raysim.config.key_rules import Needs, NotWith, OnlyWith, is_among
from raysim.config.methods import Traits
from raysim.config.schema import KEY_RULES, list_keys
from raysim.config.shape_schema import DEALS
from raysim.config.source_facts import IMAGE_KEYS
from raysim.config.tasks import find_task_traits
from raysim.core.catalog import TEXT_MODELS, is_hub_model

_NOT_WITH_TOKENIZER = (
    "data.kind",
    "data.channels",
    "data.text_unit",
    "data.vocabulary",
    "data.words",
    *IMAGE_KEYS,
    "data.categorical",
    "data.categories",
)
_NOT_FOR_NEXT_TOKEN = (*_NOT_WITH_TOKENIZER, "data.label", "data.classes", "data.stratify")
_FOR_LABELLED_TEXT = ("data.max_tokens", "data.text_unit", "data.vocabulary", "data.words")
_TORCH_CLASSES = {"sgd": "torch.optim.SGD", "adam": "torch.optim.Adam", "adamw": "torch.optim.AdamW"}

# What happens anyway where these keys do not apply.
_HARMLESS_VALUES = {
    "model.norm": "batch",
    "model.trainable": "all",
    "model.freeze_batch_norm": False,
    "model.reuse_features": False,
    "model.frozen_dtype": "float32",
    "model.gradient_checkpointing": False,
    "data.normalize": False,
    "data.augment": False,
    "data.stratify": False,
    "data.kind": "text",
    "selection.over": 1,
    "client.nesterov": False,
    "client.keep_state": False,
    "client.optimizer_options": {},
    "client.label_smoothing": 0,
    "client.mixup": 0,
    "client.cutmix": 0,
}


@dataclass(frozen=True)
class Conflict:
    """`key` has no effect because of the value of the key `cause`."""

    key: str
    cause: str
    hint: str = ""


def find_conflicts(values: Values, traits: Traits) -> Iterator[Conflict]:
    """Yield the keys that have no effect, given a value for every key. A key's first conflict is the one to report."""
    yield from _find_method_conflicts(values, traits)
    yield from _find_privacy_conflicts(values)
    yield from _find_shape_conflicts(values)
    if is_among(values["client.optimizer"], tuple(_TORCH_CLASSES)):
        hint = f"These are a class's arguments: set client.optimizer={_TORCH_CLASSES[values['client.optimizer']]}."
        yield Conflict("client.optimizer_options", "client.optimizer", hint)
    for key, rule in KEY_RULES:
        if isinstance(rule, OnlyWith) and not is_among(values[rule.switch], rule.values):
            yield Conflict(key, rule.switch, f"It applies to: {', '.join(rule.values)}.")
    if values["client.optimizer"] in ("sgd", "proximal") and not values["client.momentum"]:
        yield Conflict("client.keep_state", "client.momentum", "SGD without momentum has no state to keep.")
    yield from _find_text_conflicts(values)
    yield from _find_fine_tuning_conflicts(values)
    if not (values["data.augment"] or values["partition.rotation"]):
        yield Conflict("data.masks", "data.augment", "Only that and partition.rotation move images.")
    yield from _find_time_conflicts(values, traits)
    if not is_watched(values):
        yield Conflict("stopping.mode", "stopping.metric")
    for key, rule in KEY_RULES:
        if isinstance(rule, Needs) and not values[rule.switch]:
            yield Conflict(key, rule.switch, f"Set {rule.switch}, or remove {key}.")
        if isinstance(rule, NotWith) and values[rule.switch]:
            yield Conflict(key, rule.switch)


def find_replaced_keys(settings: Values) -> Iterator[Conflict]:
    """Yield the keys that may stand together in one layer, but of which a later layer's replaces an earlier one's."""
    yield Conflict("client.steps", "client.epochs")
    yield Conflict("task_options", "task")
    for switch, other_switch in (PRIVACY_SWITCHES, reversed(PRIVACY_SWITCHES)):
        if settings.get(switch) is None:
            continue
        yield Conflict(other_switch, switch)
        if settings.get("server.weighting") == "examples" and settings.get("privacy.unit") != "example":
            yield Conflict("server.weighting", switch)


def is_harmless(key: str, value: Any, traits: Traits) -> bool:
    """Tell whether a key that does not apply only states what happens anyway."""
    harmless_values = _HARMLESS_VALUES | dict(traits.implies)
    return value is None or (key in harmless_values and harmless_values[key] == value)


def _blame(keys: Iterable[str], cause: str, hint: str = "") -> list[Conflict]:
    return [Conflict(key, cause, hint) for key in keys]


def _find_method_conflicts(values: Values, traits: Traits) -> Iterator[Conflict]:
    unread = [*traits.ignores, *traits.implies]
    if not traits.server_optimizers:
        unread += [key for key in list_keys("server") if key not in ("server.cohort", "server.weighting")]
    if not traits.federated:
        unread += [*list_keys("partition"), *list_keys("server"), *list_keys("heterogeneity"), *list_keys("devices")]
        unread += list_keys("hierarchy")
    if not traits.global_model:
        unread += ["diagnostics.every", "diagnostics.distance"]
    if not (traits.federated and traits.sends_delta):
        unread.append("evaluation.finetune")
    yield from _blame(unread, "algorithm.name")
    for key, required in traits.requires.items():
        if repr(values[key]) != repr(required):  # a cohort of 1 is one client, and one of 1.0 is all
            yield Conflict(key, "algorithm.name", f"It needs {required}.")

    optimizers = {"client.optimizer": traits.client_optimizers, "server.optimizer": traits.server_optimizers}
    for key, allowed in optimizers.items():
        if allowed and not is_among(values[key], allowed):
            yield Conflict(key, "algorithm.name", f"It takes: {', '.join(allowed)}.")


def _find_privacy_conflicts(values: Values) -> Iterator[Conflict]:
    if is_private(values):
        return
    for switch in PRIVACY_SWITCHES:
        yield from _blame(list_keys("privacy"), switch, "Set that, or privacy.epsilon, to turn privacy on.")


def _find_shape_conflicts(values: Values) -> Iterator[Conflict]:
    """Yield the keys of `hierarchy` and `stream` where those are off, and the keys that do not suit them."""
    if values["hierarchy.edges"] is None and values["hierarchy.assign"] in DEALS:
        yield from _blame(list_keys("hierarchy"), "hierarchy.edges", "Set that to the number of edge servers.")
    if not values["stream.kind"]:
        yield from _blame(list_keys("stream"), "stream.kind", "Set that to classes or concept.")
    if values["stream.kind"] == "classes":
        yield Conflict("client.label_smoothing", "stream.kind", "It would give a share to the masked classes.")


def _find_text_conflicts(values: Values) -> Iterator[Conflict]:
    """Yield the keys of `data` that do not suit the way in which text is read, or its absence."""
    has_hub_model = is_hub_model(values["model.name"])
    target_kind = find_task_traits(values["task"]).target_kind
    if target_kind is None:  # a stored run's task, whose code is not at hand
        return
    if target_kind == "next_tokens":
        yield from _blame(_NOT_FOR_NEXT_TOKEN, "model.name" if has_hub_model else "task")
        if values["data.max_tokens"]:
            yield Conflict("data.window", "data.max_tokens", "Texts are either cut, or split into windows.")
        return
    if target_kind == "word_tags":
        yield from _blame((*_NOT_WITH_TOKENIZER, "data.stratify"), "task")
        yield Conflict("data.max_tokens", "task", "No word is cut off. See data.window.")
        return
    if target_kind == "text":
        yield from _blame((*_NOT_WITH_TOKENIZER, "data.classes", "data.stratify"), "task")
    elif has_hub_model and values["data.tokenizer"]:
        yield from _blame(_NOT_WITH_TOKENIZER, "model.name")
    else:
        yield from _find_conflicts_without_tokenizer(values)
    yield Conflict("data.window", "task", "It applies to a language model, and to token_classification.")


def _find_conflicts_without_tokenizer(values: Values) -> Iterator[Conflict]:
    hint = "It applies to text, with a language model such as model.name=distilgpt2."
    yield from _blame(("data.tokenizer", "data.max_sentences"), "task", hint)
    kind = values["data.kind"]
    if kind == "text" or values["model.name"] in TEXT_MODELS:
        return
    keys = list(_FOR_LABELLED_TEXT)
    if kind == "tokens" or (isinstance(kind, list) and "tokens" in kind):
        keys.remove("data.vocabulary")  # it then counts the token ids
    yield from _blame(keys, "task", "It applies to text: set data.kind=text, or name a model that reads text.")


def _find_fine_tuning_conflicts(values: Values) -> Iterator[Conflict]:
    has_lora = values["model.lora"] not in (None, False)
    if has_lora:
        yield from _blame(("model.trainable", "model.reuse_features"), "model.lora")
    if has_lora or values["model.trainable"] == "last_layer":
        cause = "model.lora" if has_lora else "model.trainable"
        yield Conflict("model.freeze_batch_norm", cause, "A frozen body keeps its statistics anyway.")
    if values["model.norm"] == "group":
        yield Conflict("model.freeze_batch_norm", "model.norm")
    if not is_hub_model(values["model.name"]):
        keys = ("model.frozen_dtype", "model.gradient_checkpointing")
        yield from _blame(keys, "model.name", "It applies to Hugging Face models.")
    elif not has_lora and values["model.trainable"] == "all":
        hint = "Nothing is frozen without model.lora or last_layer. See resources.precision."
        yield Conflict("model.frozen_dtype", "model.trainable", hint)


def _find_time_conflicts(values: Values, traits: Traits) -> Iterator[Conflict]:
    """Yield the conflicts with the simulated clock, or with its absence, and with asynchronous rounds."""
    if all(values[key] is None for key in list_keys("devices")):
        hint = "It needs simulated time: set devices.seconds_per_example, or another key of devices."
        yield from _blame(("selection.over", "selection.deadline", "stopping.sim_seconds"), "devices.trace", hint)
        yield from _blame(("hierarchy.edge_up", "hierarchy.edge_down"), "devices.trace", hint)
    if not values["asynchrony.kind"]:
        yield Conflict("asynchrony.kind", "asynchrony.kind")  # so that a config without it has no such section
    else:
        yield from _blame(("selection.over", "selection.deadline"), "asynchrony.kind")
        updates_a_step = values["asynchrony.buffer"] if values["asynchrony.kind"] == "fedbuff" else 1
        if values["server.cohort"] != updates_a_step:
            yield Conflict("server.cohort", "asynchrony.kind", "Set asynchrony.buffer and concurrency.")
        if values["server.weighting"] != "uniform":
            yield Conflict("server.weighting", "asynchrony.kind", "Updates count by their staleness alone.")
    if traits.sends_delta:
        yield Conflict("asynchrony.server_seconds_per_example", "algorithm.name")
    else:
        yield Conflict("asynchrony.staleness", "algorithm.name")
