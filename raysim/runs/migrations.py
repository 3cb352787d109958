"""The only code that knows an older stored format. It presents what was stored as the current format would have it.

Formats 1 to 3 were written up to raysim 0.2, and format 4 by 0.3. Opening a directory rewrites nothing. A resume stores
the migrated record and settings, and only then raises `format_version`, so each step here can be repeated.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysim.config.applicability import PRIVACY_SWITCHES
from raysim.config.default_space import standard_ranges
from raysim.config.layers import Layer, as_layer
from raysim.config.loading import merge_where_applicable
from raysim.config.methods import BUILT_IN, find_method
from raysim.config.schema import Config
from raysim.config.space import Dimension, Space
from raysim.core.catalog import DATASETS, is_hub_model
from raysim.core.errors import ConfigError
from raysim.core.notices import silenced

if TYPE_CHECKING:
    from raysim.data.caching.decoded import Decoded
    from raysim.data.federated import FederatedData
    from raysim.runs.checkpoints import Checkpoint

Values = dict[str, Any]

# Up to format 4, privacy fitted the encoding on all rows, and its noise followed `seed` alone.
_OLD_PRIVACY = {"privacy.assume_public": True, "privacy.seed": 0}
_OLD_TEXT_LIMITS = {"data.max_tokens": 64, "data.max_sentences": 200}
_RULES_THAT_COUNT_ATTACKERS = ("krum", "multi_krum", "bulyan")
_RULES_THAT_IGNORE_ATTACKERS = ("mean", "median", "trimmed_mean", "geometric_median", "centered_clipping")
_FAULTS_OF_0_2 = (
    "raysim 0.2 took arrays of small counts for pixels, amounts and quoted numbers for categories, and the labels 01 "
    "and 1 for one class. It garbled some encodings, joined train_1k to train, and left out files named val or dev."
)
_FAULTS_OF_0_3 = (
    "raysim 0.3 left out the columns that the first file lacked and the keys that came late in JSON Lines, and it took "
    "sites with names such as val_de_grace for splits. It dropped the quotation marks that open a cell of a "
    "plain TSV file. It left out a chat's tools and system column and some end tokens, and took a label of -1 for a "
    "class."
)
_RANGES_OF_0_3: dict[str, dict[str, tuple[float, float]]] = {
    "afl": {"algorithm.weight_lr": (1e-5, 0.1)},
    "apfl": {"algorithm.alpha": (0.1, 1)},
    "ditto": {"algorithm.pull": (1e-3, 3)},
    "fedala": {"algorithm.lr": (0.3, 300)},
    "fedbabu": {"client.lr": (0.01, 3), "evaluation.finetune.lr": (1e-3, 0.3)},
    "fedcm": {"client.lr": (3e-3, 3), "algorithm.alpha": (0.05, 1)},
    "feddf": {"algorithm.server_lr": (1e-5, 1e-2)},
    "feddyn": {"algorithm.alpha": (1e-3, 1)},
    "fedexp": {"algorithm.eps": (1e-4, 1)},
    "fedgkt": {"algorithm.server_lr": (1e-3, 1e-1)},
    "fedlc": {"algorithm.tau": (0.01, 3)},
    "fedntd": {"algorithm.beta": (0.1, 10)},
    "fedproto": {"algorithm.weight": (1, 50)},
    "fedrep": {"algorithm.head_epochs": (1, 5)},
    "fedrs": {"algorithm.alpha": (0.05, 1)},
    "fedsam": {"algorithm.rho": (0.005, 0.5)},
    "ifca": {"algorithm.clusters": (2, 8)},
    "mime_lite": {"client.lr": (3e-3, 3), "algorithm.momentum": (0.3, 0.95)},
    "moon": {"algorithm.mu": (0.01, 10)},
    "per_fedavg": {"algorithm.inner_lr": (1e-2, 0.5)},
    "pfedme": {"client.lr": (0.01, 0.3), "algorithm.pull": (1, 15), "algorithm.inner_lr": (3e-3, 0.1)},
    "qfedavg": {"algorithm.q": (1e-3, 1)},
}


# Records


def migrated_record(kind: str, record: Values, read_settings: Callable[[], Values]) -> Values:
    """Return a `run.json`, `search.json` or `study.json` with all that the current format records."""
    version = int(record["format_version"])
    if version >= 5:
        return record
    record.setdefault("first_format_version", version)
    if kind == "run" and "data" in record:
        _complete_run(record, read_settings)
    if kind in ("search", "study"):
        record.setdefault("known_faults", _FAULTS_OF_0_3 if version == 4 else _FAULTS_OF_0_2)
    if kind == "search":
        record.setdefault("space_origin", "unknown")
    if kind == "study":
        for cell in record.get("cells", []):
            cell.setdefault("searched_in", cell["folder"])
    return record


def _complete_run(record: Values, read_settings: Callable[[], Values]) -> None:
    absent: Values = dict.fromkeys(("init", "model_configuration", "base", "assignment", "trace", "watched"))
    absent |= {"habits": {}, "modes": {}, "events": {}, "adversaries": [], "notices": [], "reading": ""}
    absent |= {"input_type": "float32", "global_model": True, "scores_other_weights": False, "couples_batch": False}
    for key, value in absent.items():
        record.setdefault(key, value)
    if "incomplete_global_model" not in record:
        record["incomplete_global_model"] = _has_untrained_part(record, read_settings())
    data = record["data"]
    is_of_0_2 = "kind" not in data
    if is_of_0_2:
        _complete_description(data, read_settings())
    if not record.get("inferred"):
        record["inferred"] = _reading_of(data, is_of_0_2)


def _has_untrained_part(record: Values, settings: Values) -> bool:
    if any("part of the global model never trains" in notice for notice in record["notices"]):
        return True
    is_fedbabu = settings.get("algorithm", {}).get("name") == "fedbabu"
    return is_fedbabu and bool(settings.get("evaluation", {}).get("finetune"))


def _complete_description(data: Values, settings: Values) -> None:
    """Up to format 3, the shape alone told the kind of input."""
    by_dimensions = {1: "vector", 2: "series", 3: "image"}
    data["kind"] = "text" if data.get("is_text") else by_dimensions[len(data["input_shape"])]
    column = settings.get("data", {}).get("input")
    if isinstance(column, str) and not data.get("features"):
        data["columns"] = [column]


def _reading_of(data: Values, is_of_0_2: bool) -> Values:
    """Return as much of the reading as the description shows. The rest is inferred again."""
    reading: Values = {"has_float64": False, "known_faults": _FAULTS_OF_0_2 if is_of_0_2 else _FAULTS_OF_0_3}
    # What 0.2 took for pixels may have been none.
    if not (is_of_0_2 and data["scale"] != 1):
        inputs = data.get("parts") or [data]
        reading["forms"] = [{"kind": part["kind"], "may_be_pixels": part["scale"] != 1} for part in inputs]
    if data.get("text_unit"):
        reading["text_unit"] = data["text_unit"]
    if data.get("is_chat"):  # up to 0.3, the loss also covered the line break after an answer's end token
        reading["learns_whole_turns"] = True
    return reading


def _began_before_format_5(record: Mapping[str, Any]) -> bool:
    return bool(record.get("first_format_version", record["format_version"]) < 5)


def check_can_go_on(kind: str, record: Mapping[str, Any], data: "FederatedData") -> None:
    """Refuse to resume a run, a search or a study whose further rounds would not mean what its stored ones do."""
    if not _began_before_format_5(record):
        return
    advice = f"The {kind} still opens. To train on, start a new one."
    if data.config.asynchrony.kind and data.trace and data.trace.periods:
        raise ConfigError(
            "devices.trace: raysim 0.3 left a free slot empty until the next update arrived, and now a client takes it "
            f"as it comes online. So this {kind} would go on with another schedule. {advice}"
        )
    if kind == "run":  # it replays the features that it stored
        return
    for column in data.clients.data.table or ():
        if column["holds_dates"] and not (column["is_free_text"] or column["numbers_rows"]):
            raise ConfigError(
                f"data.source: raysim 0.3 took the dates in the column {column['name']!r} for categories, and now they "
                f"are left out. So new runs could not be compared with this {kind}'s stored ones. {advice}"
            )


# Configs


def migrated_settings(settings: Values, record: Mapping[str, Any]) -> Values:
    """Return a run's `config.yaml`, with the values that its format implied."""
    version = int(record["format_version"])
    if version >= 5:
        return settings
    if version < 2:
        _section(settings, "resources").setdefault("fan_in", 0)
    model = _section(settings, "model")
    if model.get("trainable") == "last_layer":
        model.setdefault("reuse_features", False)
    adversary = _section(settings, "adversary")
    is_built_in = ":" not in str(adversary.get("kind"))
    # A share that rounded down to nobody was accepted.
    if is_built_in and adversary.get("share") and not record["adversaries"]:
        adversary["share"] = 0.0
    _migrate_config(settings)
    return settings


def migrated_best_config(settings: Values, record: Mapping[str, Any], folder: Path) -> Values:
    """Return a search's `best.yaml`, which stays as it was until a resumed search has ended."""
    if not _began_before_format_5(record):
        return settings
    _migrate_config(settings)
    layer = as_layer(settings, folder)
    if _OLD_TEXT_LIMITS.keys() - layer.keys() and _trains_on_sentences([layer]):
        return _OLD_TEXT_LIMITS | layer
    return settings


def _migrate_config(settings: Values) -> None:
    _section(settings, "data").pop("reading", None)
    resources = _section(settings, "resources")
    if resources.get("path") == "low_rank_head":
        resources["path"] = "auto"
    model = _section(settings, "model")
    if is_hub_model(model.get("name")):
        model.setdefault("init", "random")
    privacy = _section(settings, "privacy")
    if privacy.get("noise_multiplier") is not None or privacy.get("epsilon") is not None:
        for key, value in _OLD_PRIVACY.items():
            privacy.setdefault(key.removeprefix("privacy."), value)
    _keep_variants_of_0_3(settings)
    aggregation = _section(settings, "aggregation")
    counts_attackers = aggregation.get("nnm") or aggregation.get("rule") not in _RULES_THAT_IGNORE_ATTACKERS
    if _section(settings, "adversary") and counts_attackers and aggregation.get("byzantine", 0) is None:
        aggregation["byzantine"] = 1


def _section(settings: Values, name: str) -> Values:
    """An edited file may hold anything, which the config's own checks then refuse."""
    section = settings.get(name)
    return section if isinstance(section, dict) else {}


# Searches and studies


def migrated_spec(spec: Values, record: Mapping[str, Any]) -> Values:
    """Return a `search.yaml` or `study.yaml`, with the defaults of its time spelled out where they apply."""
    if int(record["format_version"]) >= 5 or not isinstance(spec.get("base"), list):
        return spec
    _keep_old_search_rules(spec)
    for layer in _layers(spec):
        layer.pop("data.reading", None)
        if layer.get("resources.path") == "low_rank_head":
            layer["resources.path"] = "auto"
    paths = _space(spec).get("resources.path", {}).get("choice", [])
    paths[:] = ["auto" if path == "low_rank_head" else path for path in paths]
    if any(key == "model.name" and is_hub_model(value) for key, value in _given_values(spec)):
        spec["base"][0].setdefault("model.init", "random")
    _add_where(spec, _turns_privacy_on, _OLD_PRIVACY)
    _keep_variants_of_0_3_in_spec(spec)
    if _leaves_attackers_to_the_default(spec):
        _add_where(spec, _counts_attackers, {"aggregation.byzantine": 1})
    return spec


def _keep_old_search_rules(spec: Values) -> None:
    """Up to format 4 a search did not start from its base, and its best trial won without being confirmed."""
    search = spec.get("search", spec)
    if not isinstance(search, dict):
        return
    search.setdefault("start_with_base", False)
    search.setdefault("confirm", 0)
    if not search.get("space"):
        search.setdefault("default_ranges", "0.3")


def default_space_of_0_3(config: Config) -> Space:
    """Return the space that a cell of an old study searches, if its search has yet to begin."""
    standard = ("client.lr", "server.lr", "client.mu")
    ranges = {key: (each.low, each.high) for key, each in standard_ranges(config).items() if key in standard}
    name = config.algorithm.name
    is_built_in = isinstance(name, str) and name in BUILT_IN
    ranges |= _RANGES_OF_0_3.get(name, {}) if is_built_in else find_method(name).traits.search_ranges
    return {key: Dimension("log", ends) for key, ends in ranges.items()}


def spec_to_resume(spec: Values, record: Mapping[str, Any]) -> Values:
    """Return a migrated spec with the defaults that depended on the data, which this looks at."""
    if int(record["format_version"]) >= 5 or not isinstance(spec.get("base"), list):
        return spec
    _refuse_changed_parts(_given_values(spec), is_run=False)
    base = spec["base"]
    given = {key for key, _ in _given_values(spec)}
    limits = {key: value for key, value in _OLD_TEXT_LIMITS.items() if key not in given}
    for layer in _layers(spec):
        may_choose_text = layer is base[-1] or (layer not in base and layer.keys() & {"model.name", "task"})
        if limits and may_choose_text and _trains_on_sentences([*base, layer]):
            layer |= limits
    return spec


def _layers(spec: Values) -> list[Layer]:
    axes = [layer for axis in spec.get("axes", {}).values() for layer in axis.values()]
    overrides = [spec[name] for name in ("overrides", "tune_on", "run_on") if spec.get(name)]
    return [layer for layer in (*spec["base"], *axes, *overrides) if isinstance(layer, dict)]


def _space(spec: Values) -> Values:
    search = spec.get("search") or spec
    return search.get("space") or {}


def _searched_values(spec: Values) -> list[tuple[str, Any]]:
    """Return each searched key with each of its choices, or with the ends of its range."""
    return [(key, value) for key, dimension in _space(spec).items() for value in next(iter(dimension.values()))]


def _given_values(spec: Values) -> list[tuple[str, Any]]:
    return [*(item for layer in _layers(spec) for item in layer.items()), *_searched_values(spec)]


def _add_where(spec: Values, applies: Callable[[str, Any], bool], defaults: Layer) -> None:
    """Add keys beside each value that makes them apply, since anywhere else they would be refused as ignored."""
    for layer in _layers(spec):
        if any(applies(key, value) for key, value in layer.items()):
            for key, value in defaults.items():
                layer.setdefault(key, value)
    searched = [(key, value) for key, value in _searched_values(spec) if applies(key, value)]
    is_in_base = any(defaults.keys() <= layer.keys() for layer in spec["base"])
    if searched and not is_in_base:
        # Every trial replaces the searched value, and keeps the keys beside it.
        spec["base"].append(dict(searched[:1]) | defaults)


def _turns_privacy_on(key: str, value: Any) -> bool:
    return key in PRIVACY_SWITCHES and value is not None


def _counts_attackers(key: str, value: Any) -> bool:
    if key == "aggregation.nnm":
        return bool(value)
    return key in ("aggregation", "aggregation.rule") and value in _RULES_THAT_COUNT_ATTACKERS


def _leaves_attackers_to_the_default(spec: Values) -> bool:
    """Whether it has an adversary, and sets `aggregation.byzantine` at most for single rules of an axis."""
    has_adversary = any(key.startswith("adversary") for key, _ in _given_values(spec))
    shared = [layer for layer in _layers(spec) if layer in spec["base"] or "aggregation.rule" not in layer]
    return has_adversary and not any("aggregation.byzantine" in keys for keys in (*shared, _space(spec)))


def _trains_on_sentences(layers: list[Layer]) -> bool:
    """Whether these layers train a language model on something other than chats, whose limits were others."""
    from raysim.data.encoding.columns import choose_columns
    from raysim.data.readers.sources import open_source

    if not any(is_hub_model(layer.get("model.name")) or layer.get("task") == "next_token" for layer in layers):
        return False
    try:
        config = merge_where_applicable(layers[:-1], layers[-1:])[0]
    except ConfigError:
        return False
    if config.task != "next_token":
        return False
    if config.data.source not in DATASETS:
        with silenced(), contextlib.suppress(ConfigError):  # data that has moved is reported where it is read
            return choose_columns(open_source(config.data), config.data, needs_client=False).kind != "chat"
    return True


def searched_fingerprint(data: "Decoded", record: Mapping[str, Any]) -> str:
    """Return the fingerprint that a search or a study knows this data by. Up to format 4, numbers were float32."""
    import numpy as np

    if data.dtype != "float64" or not _began_before_format_5(record):
        return data.fingerprint
    content = hashlib.sha256()
    rows_at_once = max(1, (1 << 21) // data.inputs[0].size)
    for start in range(0, len(data.inputs), rows_at_once):
        content.update(data.inputs[start : start + rows_at_once].astype("float32").tobytes())
    content.update(np.load(data.folder / "labels.npy").tobytes())
    if data.has_clients:
        content.update(np.load(data.folder / "clients.npy").tobytes())
    content.update(json.dumps([data.splits, data.stored_shape]).encode())
    if data.table:
        content.update(json.dumps([column["categories"] for column in data.table]).encode())
    return content.hexdigest()


# Methods, selections and attacks that have been corrected

# By the key that names a part, and its name: the settings under which it does what it did up to format 4.
_VARIANTS_OF_0_3: dict[tuple[str, str], Layer] = {
    ("adversary.kind", "alie"): {"adversary.side": "above"},
    ("algorithm.name", "fedala"): {"algorithm.refresh": False},
    ("algorithm.name", "fedproto"): {"algorithm.predicts": "all_classes"},
    ("algorithm.name", "heterofl"): {"algorithm.mask": False},
    ("algorithm.name", "pfedme"): {"algorithm.refresh": False},
}
# What no setting brings back, and the keys of which one must be set for it to matter.
_CHANGES_SINCE_0_3: dict[tuple[str, str], tuple[str, tuple[str, ...]]] = {
    ("selection.kind", "oort"): ("explored at random, and kept asking clients that came late", ()),
    ("algorithm.name", "afl"): ("scored the last iterate, and not the running mean", ()),
    ("algorithm.name", "fedexp"): ("scored the last iterate, and not the mean of the last two", ()),
    ("algorithm.name", "fedala"): ("could end a client's first fit one pass too early", ()),
    ("algorithm.name", "apfl"): (
        "gave the personal model no momentum, weight decay or clipping",
        ("client.momentum", "client.weight_decay", "client.clip"),
    ),
    ("algorithm.name", "mime_lite"): (
        "left weight decay and clipping out of the server's momentum",
        ("client.weight_decay", "client.clip"),
    ),
    ("algorithm.name", "pfedme"): (
        "gave the personal model no weight decay or clipping",
        ("client.weight_decay", "client.clip"),
    ),
}


def check_method_can_resume(settings: Layer, record: Mapping[str, Any]) -> None:
    """Refuse to go on with an old run whose method or client selection would now do something else."""
    if int(record["format_version"]) < 5:
        _refuse_changed_parts(list(settings.items()), is_run=True)


def _refuse_changed_parts(given: list[tuple[str, Any]], is_run: bool) -> None:
    changes = dict(_CHANGES_SINCE_0_3)
    if not is_run:  # a run has stored the models that it started from
        changes["algorithm.name", "ifca"] = ("left one cluster the trained head of model.init", ("model.init",))
    keys_set = {key for key, value in given if value and value != "random"}
    for (key, name), (fault, needed) in changes.items():
        is_used = any(_names_part(key, name, *item) for item in given)
        if is_used and (not needed or keys_set.intersection(needed)):
            raise ConfigError(
                f"{key}: up to raysim 0.3, {name} {fault}. That has been corrected, so new results would not fit the "
                "stored ones. Start anew, or resume with raysim 0.3. What is stored still opens."
            )


def _names_part(naming_key: str, name: str, key: str, value: Any) -> bool:
    return key in (naming_key, naming_key.partition(".")[0]) and value == name


def _keep_variants_of_0_3(settings: Values) -> None:
    for (naming_key, name), variant in _VARIANTS_OF_0_3.items():
        section_name, _, field = naming_key.partition(".")
        section = _section(settings, section_name)
        if section.get(field) == name:
            for key, value in variant.items():
                section.setdefault(key.partition(".")[2], value)


def _keep_variants_of_0_3_in_spec(spec: Values) -> None:
    shared_keys = {key for layer in (*spec["base"], _space(spec)) if isinstance(layer, dict) for key in layer}
    for (naming_key, name), variant in _VARIANTS_OF_0_3.items():
        if not shared_keys.intersection(variant):
            _add_where(spec, partial(_names_part, naming_key, name), variant)
    if any(_names_part("algorithm.name", "heterofl", *item) for item in _given_values(spec)):
        spec["base"][0].setdefault("client.clip", None)


# Checkpoints


def migrated_manifest(manifest: Values, client_checksums: Mapping[str, int]) -> Values:
    """Up to format 3 a manifest had only one checksum of the client files, so the others are taken as they are."""
    return dict(client_checksums) | manifest


def migrated_snapshot(stored: Values, checksum_of: Callable[[Any], Any]) -> Values:
    """Up to format 3 a snapshot had no checksum."""
    if "crc" in stored:
        return stored
    return stored | {"crc": checksum_of(stored["parameters"])}


def migrated_checkpoint(checkpoint: "Checkpoint", first: "Checkpoint | None") -> "Checkpoint":
    """Up to format 3, the weights and the state of a half-precision model were stored in half precision."""
    from raysim.core.trees import map_tensors
    from raysim.core.weights import widened

    if first is None or checkpoint.weights.parameters.dtype == first.weights.parameters.dtype:
        return checkpoint
    return map_tensors(widened, checkpoint)
