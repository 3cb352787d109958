"""Merging layers into one checked config that holds exactly the keys that apply. No model or data is looked at here.

A key that would have no effect is an error, unless a later layer has made it pointless. Then it is dropped with a
notice, so that a preset can be run with another method or optimizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raysim.config import compatibility
from raysim.config.applicability import Conflict, find_conflicts, find_replaced_keys, is_harmless
from raysim.config.defaults import Values, fill_defaults, get_schema_defaults
from raysim.config.layers import Layer, nest_keys
from raysim.config.lr_schedule import SCHEDULE_KEYS, expand_schedule
from raysim.config.messages import make_inapplicable_key_error, make_unknown_key_error, validate_settings
from raysim.config.methods import Method, check_method_suits_targets, find_method
from raysim.config.part_settings import NamedClasses
from raysim.config.parts import PART_SECTIONS
from raysim.config.recipe_checks import check_recipe
from raysim.config.schema import NESTED_KEYS, Config, find_class_key, find_section, is_stage_key, list_keys
from raysim.config.shape_checks import check_shapes
from raysim.config.source_facts import SourceFacts
from raysim.config.tasks import find_task_traits
from raysim.config.value_checks import check_cohort, check_values

_NEVER_SET = -1


@dataclass(frozen=True)
class MergedLayers:
    config: Config
    values: Layer
    """The config by dotted key, before validation."""
    notices: list[str]
    """What the user should be told of dropped keys."""


def merge_layers(layers: Sequence[Layer], facts: SourceFacts) -> MergedLayers:
    """Merge the layers, each on top of the one before, fill in the defaults, and check the result."""
    settings = flatten_layers(layers)
    method = find_method(settings.get("algorithm.name", "fedopt"))
    classes = NamedClasses.find(method, fill_defaults(settings, method.traits, facts))
    dropped_by_cause = _drop_outdated_keys(settings, layers, classes, facts)
    _check_keys_are_known(settings, classes)

    values = fill_defaults(settings, method.traits, facts)
    values |= classes.validate_own_settings(values)
    with_all_defaults = validate_settings(Config, nest_keys(values))
    check_values(with_all_defaults)
    check_shapes(with_all_defaults)
    check_method_suits_targets(method, values["task"], find_task_traits(values["task"]).target_kind)
    if not values["data.public"]:
        classes.refuse_lack_of_public_data()
    compatibility.check_compatibility(with_all_defaults)

    unused_keys = _find_inapplicable_keys(settings, values, method) | _find_keys_of_unused_features(settings, values)
    used_values = {key: value for key, value in values.items() if key not in unused_keys}
    config = validate_settings(Config, nest_keys(used_values))
    check_recipe(config)
    if method.traits.federated and config.partition.clients is not None:
        check_cohort(config, config.partition.clients)
    notices = [
        f"Dropped {', '.join(keys)}: not used with {_describe_cause(cause, values, method)}."
        for cause, keys in dropped_by_cause.items()
    ]
    return MergedLayers(config, used_values, notices)


def flatten_layers(layers: Sequence[Layer]) -> Layer:
    """Return the user's settings: each key with its value in the last layer that has it."""
    settings: Layer = {}
    for layer in layers:
        if "stages" in layer:  # a whole list replaces the entries below it
            settings = {key: value for key, value in settings.items() if not is_stage_key(key)}
        for key, value in layer.items():
            outer_key, _, name = key.rpartition(".")
            if outer_key in NESTED_KEYS or key in ("resources.workers.min", "resources.workers.max"):
                settings[outer_key] = _as_mapping(settings.get(outer_key)) | {name: value}
            else:
                settings[key] = expand_schedule(value) if key in SCHEDULE_KEYS else value
    if settings.get("data.reading") == 2:  # every stored best.yaml and config.yaml of 0.3 says so, and must still run
        del settings["data.reading"]
    return settings


def find_outer_key(key: str) -> str:
    """Return the key whose value holds this one, such as `model.lora` for `model.lora.rank`, or else the key itself."""
    outer_key = key.rpartition(".")[0]
    return outer_key if outer_key in NESTED_KEYS else key


def _as_mapping(value: Any) -> dict[str, Any]:
    """Return the inner keys that a value has so far. A list is a range of workers."""
    if isinstance(value, list):
        return dict(zip(("min", "max"), value, strict=False))
    return value if isinstance(value, dict) else {}


def _drop_outdated_keys(
    settings: Layer, layers: Sequence[Layer], classes: NamedClasses, facts: SourceFacts
) -> dict[str, list[str]]:
    """Remove from `settings` the keys that a later layer has made pointless. Returns them by the key that did."""
    last_layer_of = {find_outer_key(key): index for index, layer in enumerate(layers) for key in layer}
    last_layer_of = {key: index for key, index in last_layer_of.items() if key in settings}
    dropped_by_cause: dict[str, list[str]] = {}
    # Dropping a key may change defaults, and so what else applies. Hence one at a time.
    while conflict := _find_outdated_key(settings, last_layer_of, classes, facts):
        value = settings.pop(conflict.key)
        # A switch that falls back to its default counts as switched by the same layer.
        last_layer_of[conflict.key] = _NEVER_SET if value is None else last_layer_of[conflict.cause]
        if not is_harmless(conflict.key, value, classes.method.traits):
            dropped_by_cause.setdefault(conflict.cause, []).append(conflict.key)
    return dropped_by_cause


def _find_outdated_key(
    settings: Layer, last_layer_of: dict[str, int], classes: NamedClasses, facts: SourceFacts
) -> Conflict | None:
    """Return the first conflict whose cause was set in a later layer than its key."""
    traits = classes.method.traits
    conflicts = [Conflict(key, find_class_key(find_section(key))) for key in classes.find_foreign_keys(settings)]
    conflicts += find_replaced_keys(settings)
    conflicts += find_conflicts(fill_defaults(settings, traits, facts), traits)
    for conflict in conflicts:
        is_cause_later = last_layer_of.get(conflict.key, 0) < last_layer_of.get(conflict.cause, _NEVER_SET)
        if conflict.key in settings and is_cause_later:
            return conflict
    return None


def _check_keys_are_known(settings: Layer, classes: NamedClasses) -> None:
    classes.refuse_foreign_keys(settings)
    known_keys = [*get_schema_defaults(), *classes.list_known_keys()]
    for key in settings:
        if key not in known_keys:
            raise make_unknown_key_error(key, known_keys)


def _find_inapplicable_keys(settings: Layer, values: Values, method: Method) -> set[str]:
    """Return the keys that have no effect. One that the user has set in vain is refused."""
    keys = set()
    for conflict in find_conflicts(values, method.traits):
        key = conflict.key
        if key in settings and not is_harmless(key, settings[key], method.traits):
            cause = _describe_cause(conflict.cause, values, method)
            hint = conflict.hint or "Remove it."
            raise make_inapplicable_key_error(key, f"{values[key]!r:.80} would be ignored with {cause}. {hint}")
        keys.add(key)
    return keys


def _find_keys_of_unused_features(settings: Layer, values: Values) -> set[str]:
    """Return the keys that a config leaves out because they are off, so that it holds no trace of the feature."""
    usual_defaults = get_schema_defaults()
    mentioned_sections = {find_section(key) for key, value in settings.items() if value is not None}
    unused_sections = {
        section
        for section in PART_SECTIONS.keys() - mentioned_sections
        if values[find_class_key(section)] == usual_defaults[find_class_key(section)]
    }
    keys = {key for key in values if find_section(key) in unused_sections}
    keys |= {key for key in list_keys("devices") if values[key] is None}
    if not values["task_options"]:
        keys.add("task_options")
    keys.add("stages")  # the entries have keys of their own, and an empty list is not stored
    return keys


def _describe_cause(key: str, values: Values, method: Method) -> str:
    if key == "algorithm.name":
        return f"{key}={method.name}"
    return f"{key}={getattr(values[key], '__name__', values[key])}"
