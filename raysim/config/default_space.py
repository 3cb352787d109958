"""What a search covers when it names no space: every learning rate, and the settings that declare a range."""

import re
from collections.abc import Mapping
from typing import Any

from raysim.config.client_schema import ADAMS
from raysim.config.compatibility import check_compatibility
from raysim.config.layers import Layer, flatten_keys, list_stage_sections
from raysim.config.lr_schedule import SCHEDULE_KEYS
from raysim.config.methods import find_method
from raysim.config.parts import PART_SECTIONS, Choice, find_part, find_stage
from raysim.config.ranges import Range, find_declared_ranges
from raysim.config.schema import NESTED_KEYS, PART_KEYS, Config, find_class_key, find_section
from raysim.config.space import Dimension, Space
from raysim.config.stage_list import list_attacks

# Not the adversary: a search for the best score would tune it to be as weak as it can be.
TUNED_PARTS = ("algorithm", "selection", "compression", "aggregation")

_SERVER_LEARNING_RATES = {
    "sgd": Range(0.1, 10),
    "momentum": Range(0.01, 3),
    "nesterov": Range(0.01, 3),
    "adam": Range(1e-4, 0.1),
    "yogi": Range(1e-4, 0.1),
    "adagrad": Range(1e-3, 1),
}
_SGD_LEARNING_RATES = Range(1e-3, 1)
_ADAM_LEARNING_RATES = Range(1e-5, 0.1)
_PRETRAINING_LEARNING_RATES = Range(2e-3, 0.2)
_PROXIMAL_WEIGHTS = Range(1e-3, 1)
_DISTILLATION_WEIGHTS = Range(0.3, 30)
_NAMES_A_LEARNING_RATE = re.compile(r"(\w+_)?(lr|learning_rate)")
_OPTIMIZER_SETTINGS = (
    *(f"client.{name}" for name in ("lr", "epochs", "steps", "batch_size", "momentum", "weight_decay", "clip", "mu")),
    *(f"client.{name}" for name in ("beta1", "beta2", "eps", "lr_decay", "label_smoothing", "mixup", "cutmix")),
    *(f"{key}.{name}" for key in SCHEDULE_KEYS for name in ("warmup", "floor")),
    *(f"server.{name}" for name in ("lr", "momentum", "beta1", "beta2", "eps")),
    *(f"{section}.{name}" for section in ("evaluation.finetune", "pretraining") for name in ("lr", "epochs")),
    *(f"stream.lwf.{name}" for name in ("weight", "temperature")),
)


def build_default_space(config: Config) -> Space:
    """Return the ranges that a search of this config starts with."""
    values = flatten_nested_values(config.to_dict())
    ranges = choose_standard_ranges(config)
    for section, part in _find_tuned_parts(config).items():
        ranges |= _choose_ranges_of_part(part, section, values)
    for key, ends in find_method(config.algorithm.name).traits.search_ranges.items():
        ranges[key] = Range(*ends)
    ranges = {
        key: span for key, span in ranges.items() if not span.needs or check_compatibility(config).has(span.needs)
    }
    return {key: Dimension(span.scale, (span.low, span.high), widens=True) for key, span in ranges.items()}


def flatten_nested_values(config: Mapping[str, Any]) -> Layer:
    """Return the values of a config's mapping by dotted key, down to such keys as `evaluation.finetune.lr`."""
    values = flatten_keys(config)
    for outer_key in NESTED_KEYS:
        if isinstance(values.get(outer_key), Mapping):
            values |= {f"{outer_key}.{name}": value for name, value in values[outer_key].items()}
    if "evaluation.finetune.epochs" in values or values.get("evaluation.finetune") == {}:
        values["evaluation.finetune.lr"] = values.get("evaluation.finetune.lr") or values.get("client.lr")
    return values


def find_tunable_values(config: Mapping[str, Any]) -> Layer:
    """Return the numbers in a config's mapping that a paper might tune: those of the optimizers and the parts."""
    values = flatten_nested_values(config)
    tuned_sections = list(TUNED_PARTS)
    for section in list_stage_sections(values):
        if values[find_class_key(section)] not in PART_SECTIONS["adversary"].built_in:
            tuned_sections.append(section)
    tunable = {}
    for key, value in values.items():
        is_tunable = key in _OPTIMIZER_SETTINGS or find_section(key) in tuned_sections
        is_tunable = is_tunable or key.startswith("client.optimizer_options.")
        if is_tunable and key != "selection.over" and type(value) in (int, float):
            tunable[key] = value
    return tunable


def choose_standard_ranges(config: Config) -> dict[str, Range]:
    """Return the ranges of the standard keys that this config reads."""
    values = flatten_keys(config.to_dict())
    optimizer = config.client.optimizer
    is_adaptive = optimizer in ADAMS or (config.client.has_optimizer_class and optimizer != "torch.optim.SGD")
    client_range = _ADAM_LEARNING_RATES if is_adaptive else _SGD_LEARNING_RATES
    ranges = {}
    if "client.lr" in values:
        ranges["client.lr"] = client_range
    if "server.lr" in values:
        rates = _SERVER_LEARNING_RATES[config.server.optimizer]
        # A raw gradient has not been scaled by a client's learning rate, and the adaptive optimizers do not mind scale.
        needs_smaller = optimizer == "gd" and config.server.optimizer in ("sgd", "momentum", "nesterov")
        ranges["server.lr"] = Range(rates.low / 10, rates.high) if needs_smaller else rates
    if optimizer == "proximal":
        ranges["client.mu"] = _PROXIMAL_WEIGHTS
    if config.evaluation.finetune:
        ranges["evaluation.finetune.lr"] = client_range
    if config.stream.lwf:
        ranges["stream.lwf.weight"] = _DISTILLATION_WEIGHTS
    if "pretraining.lr" in values:
        ranges["pretraining.lr"] = _PRETRAINING_LEARNING_RATES
    return ranges


def _find_tuned_parts(config: Config) -> dict[str, Choice]:
    """Return, by section, the parts whose settings a search covers."""
    parts: dict[str, Choice] = {}
    for section in TUNED_PARTS:
        class_name = getattr(getattr(config, section), PART_KEYS[section])
        part = find_method(class_name) if section == "algorithm" else find_part(section, class_name)
        if part is not None:
            parts[section] = part
    keys_of_attacks = {attack.key for attack in list_attacks(config)}
    for index, stage in enumerate(config.stages):
        key = f"stages.{index}.kind"
        if key not in keys_of_attacks:
            parts[f"stages.{index}"] = find_stage(stage.kind, key)
    return parts


def _choose_ranges_of_part(part: Choice, section: str, values: Layer) -> dict[str, Range]:
    """Return the declared ranges. A learning rate without one is searched from a tenth of its value to ten times."""
    declared = find_declared_ranges(part.settings)
    ranges = {}
    for name in part.settings.model_fields:
        key = f"{section}.{name}"
        value = values.get(key)
        if name in declared:
            ranges[key] = declared[name]
        elif _NAMES_A_LEARNING_RATE.fullmatch(name) and isinstance(value, float) and value > 0:
            ranges[key] = Range(value / 10, value * 10)
    return ranges
