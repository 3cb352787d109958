"""Which keys apply under the chosen method, and the defaults that follow from that choice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from raysim.config.methods import Traits
from raysim.config.schema import SECTIONS, Config
from raysim.core.catalog import (
    DATASETS,
    HUB_DATASETS,
    LABELLED_TEXT_TOKENS,
    MODELS_WITH_NORM,
    PUBLIC_START,
    STACK_OVERFLOW_USERS,
    TEXT_MODELS,
    is_hub_model,
)
from raysim.core.errors import DataError
from raysim.storage import formats, uploads
from raysim.storage.buckets import is_url
from raysim.storage.hub_models import Family, family_of, has_weights

Values = Mapping[str, Any]

_STEPPING = ("sgd", "proximal", "nova", "adam")
_LOCAL_STEP_KEYS = ("lr", "epochs", "steps", "weight_decay", "clip", "lr_decay", "lr_milestones", "lr_gamma")
_HETEROGENEITY = ("heterogeneity.fraction", "heterogeneity.min_epochs", "heterogeneity.max_epochs")
_SYNTHETIC = ("iid", "dirichlet", "shards", "unbalanced_shards", "quantity", "classes")
_ONLY_FOR_TEXT = ("tokenizer", "max_sentences")
_FOR_LABELLED_TEXT = ("max_tokens", "text_unit", "vocabulary", "words")
_FOR_IMAGES = ("normalize", "augment", "masks", "resize", "shape", "mean", "std")
_NOT_WITH_TOKENIZER = (
    "kind",
    "channels",
    "text_unit",
    "vocabulary",
    "words",
    *_FOR_IMAGES,
    "categorical",
    "categories",
)
_NOT_FOR_TEXT = (*_NOT_WITH_TOKENIZER, "label", "classes", "stratify")
PRIVACY_SWITCHES = ("privacy.noise_multiplier", "privacy.epsilon")
_TEXT_DEFAULTS = {"client.batch_size": 16, "evaluation.batch_size": 16}
_LARGE_IMAGES_AT_ONCE = 32

# switch -> key -> the values of the switch under which the key applies
_ONLY_WITH: dict[str, dict[str, tuple[str, ...]]] = {
    "client.optimizer": {
        **{f"client.{key}": _STEPPING for key in _LOCAL_STEP_KEYS},
        **dict.fromkeys(_HETEROGENEITY, _STEPPING),
        "client.momentum": ("sgd", "proximal", "nova"),
        "client.mu": ("proximal", "nova"),
        **{f"client.{key}": ("adam",) for key in ("beta1", "beta2", "eps")},
    },
    "server.optimizer": {
        "server.momentum": ("momentum",),
        **{f"server.{key}": ("adam", "yogi") for key in ("beta1", "beta2", "bias_correction")},
        **{f"server.{key}": ("adam", "yogi", "adagrad") for key in ("eps", "initial_accumulator")},
    },
    "partition.kind": {
        "partition.clients": _SYNTHETIC,
        "partition.test_clients": _SYNTHETIC,
        "partition.alpha": ("dirichlet", "quantity"),
        "partition.sizes": ("quantity",),
        "partition.classes_per_client": ("classes",),
        "partition.group_size": ("natural",),
        "partition.path": ("file",),
        "partition.scheme": ("dirichlet",),
        "partition.size_sigma": ("dirichlet",),
        "partition.shards_per_client": ("shards", "unbalanced_shards"),
    },
    "partition.scheme": {"partition.size_sigma": ("balanced", "sequential")},
    "asynchrony.kind": {
        **{f"asynchrony.{key}": ("fedbuff", "fedasync") for key in ("kind", "concurrency", "staleness")},
        **{f"asynchrony.{key}": ("fedbuff",) for key in ("buffer", "server_seconds_per_example")},
        "asynchrony.mixing": ("fedasync",),
    },
    "privacy.unit": {"privacy.noise_at": ("client",), "privacy.mechanism": ("client",)},
    "privacy.clip": {f"privacy.{key}": ("adaptive",) for key in ("initial_clip", "clip_quantile", "clip_rate")},
    "data.holdout": {"data.stratify": ("examples",)},
    "model.name": {"model.norm": MODELS_WITH_NORM},
    "model.trainable": {"model.reuse_features": ("last_layer",)},
}

_DEFAULTS_WITH: dict[tuple[str, str], dict[str, Any]] = {
    **{("selection.kind", kind): {"server.weighting": "uniform"} for kind in ("by_size", "power_of_choice")},
    **{("asynchrony.kind", kind): {"server.weighting": "uniform"} for kind in ("fedbuff", "fedasync")},
    ("client.optimizer", "proximal"): {"client.mu": 0.01},
    ("client.optimizer", "adam"): {"client.lr": 1e-3},
    ("server.optimizer", "adam"): {"server.lr": 1e-3},
    ("server.optimizer", "yogi"): {"server.lr": 1e-3},
    ("server.optimizer", "adagrad"): {"server.lr": 1e-2},
}


@dataclass(frozen=True)
class Conflict:
    """`key` has no effect because of the value of `cause`."""

    key: str
    cause: str
    hint: str = ""


def keys_of(section: str) -> list[str]:
    return [f"{section}.{name}" for name in SECTIONS[section].model_fields]


def schema_defaults() -> dict[str, Any]:
    """Every standard key with its default, in the order of the schema."""
    return dict(_schema_defaults())


@cache
def _schema_defaults() -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for name, field in Config.model_fields.items():
        if name in SECTIONS:
            defaults |= {f"{name}.{key}": inner.default for key, inner in SECTIONS[name].model_fields.items()}
        else:
            defaults[name] = field.default
    return defaults


def with_defaults(given: Values, traits: Traits) -> dict[str, Any]:
    defaults = schema_defaults() | {"client.optimizer": traits.client_optimizers[0]} | dict(traits.defaults)
    if traits.server_optimizers and "server.optimizer" not in traits.defaults:
        defaults["server.optimizer"] = traits.server_optimizers[0]
    for (switch, value), changes in _DEFAULTS_WITH.items():
        if given.get(switch, defaults[switch]) == value:
            defaults |= changes
    source = str(given.get("data.source"))
    if given.get("data.client") is not None or _has_own_clients(source, given):
        defaults["partition.kind"] = "natural"
    if isinstance(sizes := given.get("partition.sizes"), list):
        defaults["partition.clients"] = len(sizes)
    if _is_watched(given):
        defaults["evaluation.every"] = 1
    if _is_private(given) and given.get("privacy.unit") != "example":
        defaults["server.weighting"] = "uniform"
        if given.get("privacy.mechanism") == "tree":
            defaults["selection.kind"] = "round_robin"
    if source == "stackoverflow":
        defaults["data.users"] = STACK_OVERFLOW_USERS
    use = _use_of(model, given) if is_hub_model(model := given.get("model.name")) else None
    if use and has_weights(str(model)):
        defaults["model.init"] = "pretrained"
    if use == "causal" or given.get("task") == "next_token":
        defaults |= _TEXT_DEFAULTS | {"task": "next_token", "data.tokenizer": model if use else "distilgpt2"}
    else:
        defaults |= {"data.max_tokens": LABELLED_TEXT_TOKENS}
        defaults |= _TEXT_DEFAULTS | {"data.tokenizer": model} if use == "text" else {}
        defaults |= {"evaluation.batch_size": _LARGE_IMAGES_AT_ONCE} if use == "image" else {}
    return defaults | dict(given)


def _use_of(model: Any, given: Values) -> Family:
    """What a Hugging Face model is to do. A stored config of text settles that without the model's files."""
    if given.get("task") == "next_token":
        return "causal"
    is_labelled = "task" in given or given.get("data.label") is not None
    if is_labelled and given.get("data.tokenizer"):
        return "text"
    try:
        family = family_of(model)
    except DataError:  # the run reports it; a job's model may only be within the cluster's reach
        has_images = given.get("data.source") in HUB_DATASETS or any(given.get(f"data.{key}") for key in _FOR_IMAGES)
        family = "image" if has_images else "causal"
    return "text" if family == "causal" and is_labelled else family


def _has_own_clients(source: str, given: Values) -> bool:
    if source in DATASETS:
        return source == "stackoverflow" or bool((named := HUB_DATASETS.get(source)) and named.client)
    if "partition.kind" in given or "partition.clients" in given:
        return False
    if is_url(source):
        return formats.format_of(Path(source.partition("?")[0])) in formats.BY_CLIENT
    return Path(source).is_absolute() and formats.has_own_clients(uploads.located(source))


def conflicts(values: Values, traits: Traits) -> Iterator[Conflict]:
    """The keys that `values`, with its defaults filled in, leaves without effect."""
    yield from (Conflict(key, "algorithm.name") for key in _unread_by_method(traits))
    for key, allowed in (
        ("client.optimizer", traits.client_optimizers),
        ("server.optimizer", traits.server_optimizers),
    ):
        if allowed and values[key] not in allowed:
            yield Conflict(key, "algorithm.name", f"It takes: {', '.join(allowed)}.")
    if not _is_private(values):
        hint = "Set that, or privacy.epsilon, to turn privacy on."
        for switch in PRIVACY_SWITCHES:
            yield from (Conflict(key, switch, hint) for key in keys_of("privacy"))
    for switch, rules in _ONLY_WITH.items():
        for key, allowed in rules.items():
            if values[switch] not in allowed:
                yield Conflict(key, switch, f"It applies to: {', '.join(allowed)}.")
    if values["task"] == "next_token":
        cause = "model.name" if is_hub_model(values["model.name"]) else "task"
        yield from (Conflict(f"data.{key}", cause) for key in _NOT_FOR_TEXT)
    elif is_hub_model(values["model.name"]) and values["data.tokenizer"]:
        yield from (Conflict(f"data.{key}", "model.name") for key in _NOT_WITH_TOKENIZER)
    else:
        hint = "It applies to text, with a language model such as model.name=distilgpt2."
        yield from (Conflict(f"data.{key}", "task", hint) for key in _ONLY_FOR_TEXT)
        if values["data.kind"] != "text" and values["model.name"] not in TEXT_MODELS:
            hint = "It applies to text: set data.kind=text, or name a model that reads text."
            kinds = values["data.kind"] if isinstance(values["data.kind"], list) else [values["data.kind"]]
            keys = [key for key in _FOR_LABELLED_TEXT if key != "vocabulary" or "tokens" not in kinds]
            yield from (Conflict(f"data.{key}", "task", hint) for key in keys)
    yield from _of_fine_tuning(values)
    if values["model.init"] != PUBLIC_START:
        yield from (Conflict(key, "model.init", f"It applies to: {PUBLIC_START}.") for key in keys_of("pretraining"))
    if not values["data.normalize"]:
        yield from (Conflict(key, "data.normalize") for key in ("data.mean", "data.std"))
    if not (values["data.augment"] or values["partition.rotation"]):
        yield Conflict("data.masks", "data.augment", "Only that and partition.rotation move images.")
    if values["task"] != "next_token":
        yield Conflict("data.window", "task", "It applies to a language model.")
    elif values["data.max_tokens"]:
        yield Conflict("data.window", "data.max_tokens", "Texts are either cut, or split into windows.")
    if values["data.words"]:
        yield Conflict("data.vocabulary", "data.words")
    if values["partition.sizes"]:
        yield from (Conflict(f"partition.{key}", "partition.sizes") for key in ("alpha", "test_clients"))
    yield from _of_time(values, traits)
    if not _is_watched(values):
        yield Conflict("stopping.mode", "stopping.metric")
    if values["client.steps"] is not None:
        yield from (Conflict(key, "client.steps") for key in ("client.epochs", *_HETEROGENEITY))
    if not values["client.lr_milestones"]:
        yield Conflict("client.lr_gamma", "client.lr_milestones")
    if not values["heterogeneity.fraction"]:
        yield from (Conflict(key, "heterogeneity.fraction") for key in _HETEROGENEITY[1:])


def _of_fine_tuning(values: Values) -> Iterator[Conflict]:
    has_lora = values["model.lora"] not in (None, False)
    if has_lora:
        yield from (Conflict(f"model.{key}", "model.lora") for key in ("trainable", "reuse_features"))
    if not is_hub_model(values["model.name"]):
        hint = "It applies to Hugging Face models."
        yield from (Conflict(f"model.{key}", "model.name", hint) for key in ("frozen_dtype", "gradient_checkpointing"))
    elif not has_lora and values["model.trainable"] == "all":
        hint = "Nothing is frozen without model.lora or last_layer. See resources.precision."
        yield Conflict("model.frozen_dtype", "model.trainable", hint)


def _of_time(values: Values, traits: Traits) -> Iterator[Conflict]:
    if all(values[key] is None for key in keys_of("devices")):
        hint = "It needs simulated time: set devices.seconds_per_example, or another key of devices."
        yield from (
            Conflict(key, "devices.trace", hint)
            for key in ("selection.over", "selection.deadline", "stopping.sim_seconds")
        )
    if kind := values["asynchrony.kind"]:
        yield from (Conflict(f"selection.{key}", "asynchrony.kind") for key in ("over", "deadline"))
        if values["server.cohort"] != (values["asynchrony.buffer"] if kind == "fedbuff" else 1):
            yield Conflict("server.cohort", "asynchrony.kind", "Set asynchrony.buffer and concurrency.")
        if values["server.weighting"] != "uniform":
            yield Conflict("server.weighting", "asynchrony.kind", "Updates count by their staleness alone.")
    yield Conflict(
        "asynchrony.server_seconds_per_example" if traits.sends_delta else "asynchrony.staleness", "algorithm.name"
    )


def _is_private(values: Values) -> bool:
    return any(values.get(key) is not None for key in PRIVACY_SWITCHES)


def _is_watched(values: Values) -> bool:
    return any(values.get(f"stopping.{key}") is not None for key in ("metric", "patience", "target"))


def replaced_by_privacy(given: Values) -> Iterator[Conflict]:
    """What a later layer's way of turning privacy on takes the place of."""
    for switch, other in (PRIVACY_SWITCHES, PRIVACY_SWITCHES[::-1]):
        if given.get(switch) is not None:
            yield Conflict(other, switch)
            if given.get("server.weighting") == "examples" and given.get("privacy.unit") != "example":
                yield Conflict("server.weighting", switch)


def is_harmless(key: str, value: Any, traits: Traits) -> bool:
    """Whether a key that does not apply only states what happens anyway."""
    implied = {
        "model.norm": "batch",
        "model.trainable": "all",
        "model.reuse_features": False,
        "model.frozen_dtype": "float32",
        "model.gradient_checkpointing": False,
        "data.normalize": False,
        "data.augment": False,
        "data.stratify": False,
        "data.kind": "text",
        "selection.over": 1,
        **traits.implies,
    }
    return value is None or (key in implied and implied[key] == value)


def _unread_by_method(traits: Traits) -> list[str]:
    unread = [*traits.ignores, *traits.implies]
    if not traits.server_optimizers:
        unread += [key for key in keys_of("server") if key not in ("server.cohort", "server.weighting")]
    if not traits.federated:
        unread += [*keys_of("partition"), *keys_of("server"), *_HETEROGENEITY, *keys_of("devices")]
    if not traits.global_model:
        unread += ["diagnostics.every", "diagnostics.distance"]
    if not (traits.federated and traits.sends_delta):
        unread.append("evaluation.finetune")
    return unread
