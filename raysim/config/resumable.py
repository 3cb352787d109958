"""Which of a stored run's keys a resume may change. Any other change would make it another run."""

from pathlib import Path
from typing import Any

from raysim.config.defaults import get_schema_defaults
from raysim.config.layers import Layer, Overrides, make_layer, parse_overrides
from raysim.config.lr_schedule import SCHEDULE_KEYS
from raysim.config.schema import is_code_key, is_stage_key
from raysim.core.catalog import is_hub_model
from raysim.core.errors import ConfigError
from raysim.storage import usercode

CHANGEABLE = (
    "rounds",
    "attack",
    "data.source",
    "data.delimiter",
    "data.encoding",
    "evaluation.every",
    "diagnostics.every",
    "diagnostics.distance",
    "checkpoint.every",
    "checkpoint.keep",
    "logging.tensorboard",
    "logging.mlflow",
    "logging.wandb",
    "partition.path",
    "devices.trace",
    "stopping.patience",
    "stopping.target",
    "stopping.seconds",
    "resources.workers",
    "resources.timeout",
    "resources.data_memory_mb",
)
_KEYS_OF_OPTIONAL_FEATURES = (
    "privacy.",
    "stages.",
    "compression.kind",
    "adversary.kind",
    "asynchrony.kind",
    "hierarchy.edges",
    "stream.kind",
    "devices.",
)


def add_stored_noise(stored: Layer, overrides: Overrides) -> Overrides:
    """Return the overrides with the stored noise, whose place a new privacy.epsilon would otherwise take."""
    changes = make_layer(parse_overrides(overrides), Path.cwd())
    if "privacy.epsilon" not in changes or "privacy.noise_multiplier" not in stored:
        return overrides
    return {"privacy.noise_multiplier": stored["privacy.noise_multiplier"]} | changes


def fix_schedule_lengths(stored: Layer, overrides: Overrides) -> Layer:
    """Return the stored settings, in which each schedule and any stream keep their length if `rounds` is to change."""
    changes = make_layer(parse_overrides(overrides), Path.cwd())
    if changes.get("rounds", stored["rounds"]) == stored["rounds"]:
        return stored
    if stored.get("stream.kind") and stored.get("stream.rounds") is None:
        stored = stored | {"stream.rounds": stored["rounds"] or None}
    open_ended = [key for key in SCHEDULE_KEYS if stored.get(key) is not None and stored[key].get("rounds") is None]
    return stored | {key: stored[key] | {"rounds": stored["rounds"]} for key in open_ended}


def refuse_changed_keys(stored: Layer, wanted: Layer) -> None:
    """Raise `ConfigError` for the first key that differs and may not."""
    # A config has no keys for a feature that is off, and one that the stored config lacks had its default.
    after = {key: None for key in stored if key.startswith(_KEYS_OF_OPTIONAL_FEATURES)} | wanted
    before = get_schema_defaults() | {key: None for key in wanted if is_stage_key(key)} | stored
    for key, value in after.items():
        if key in before and value != before[key] and not may_change(key, before[key], value):
            raise ConfigError(
                f"{key}: a resumed run keeps its value, {before[key]!r}. Start a new run to change it. "
                f"A resume may change: {', '.join(CHANGEABLE)}. It may also raise a target "
                "privacy.epsilon, and set secure.range where that had its default."
            )


def may_change(key: str, before: Any, after: Any) -> bool:
    if is_code_key(key):  # the user's code may have moved, or be given again from Python
        are_users_code = usercode.names_code(str(before)) and usercode.names_code(str(after))
        return are_users_code or (is_hub_model(before) and is_hub_model(after))
    if key in ("model.init", "data.tokenizer"):  # they may have moved, and are held to fingerprints
        return "random" not in (before, after)
    if key == "privacy.epsilon":
        return isinstance(before, int | float) and isinstance(after, int | float) and after > before
    if key == "secure":  # the default range has clamped nothing so far, or the run would have stopped
        are_on = isinstance(before, dict) and isinstance(after, dict)
        return are_on and before == {name: value for name, value in after.items() if name != "range"}
    if key == "resources.gpus_per_worker":  # another share of a GPU is still a GPU
        return bool(before and after) and after != "auto"
    return key in CHANGEABLE
