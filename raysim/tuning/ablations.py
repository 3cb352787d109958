"""Settings that tell a study's cells apart, as in an ablation or a sweep. A search must leave them alone."""

from collections.abc import Mapping, Set
from typing import Any

from raysim.config.default_space import dotted_values
from raysim.config.layers import Layer
from raysim.config.loading import merge_where_applicable
from raysim.config.study_schema import StudySpec
from raysim.core.errors import ConfigError

_KEYS_OF_A_METHOD = ("algorithm.name", "client.optimizer", "server.optimizer")


def defining_keys(spec: StudySpec, labels: Mapping[str, str], searched: Set[str]) -> set[str]:
    """Return the searched keys that a cell's axis sets, where the same method has another value along that axis."""
    keys = {axis for axis in labels if axis in searched}  # an axis that is named after its key
    for axis, name in labels.items():
        own_keys = dotted_values(spec.axes[axis][name]).keys() & searched
        if not own_keys <= keys:
            keys |= _varied_along(axis, own_keys, spec, labels)
    return keys


def _varied_along(axis: str, keys: Set[str], spec: StudySpec, labels: Mapping[str, str]) -> set[str]:
    """Return those of the keys that have another value in a cell of the same method along this axis."""
    values = _values_of(spec, labels)
    varied: set[str] = set()
    for other_name in spec.axes[axis].keys() - {labels[axis]}:
        others = _values_of(spec, {**labels, axis: other_name})
        if all(others.get(key) == values.get(key) for key in _KEYS_OF_A_METHOD):
            varied |= {key for key in keys if key in others and others[key] != values.get(key)}
        if varied == keys:
            break
    return varied


def _values_of(spec: StudySpec, labels: Mapping[str, str]) -> dict[str, Any]:
    layers: list[Layer] = [*(spec.axes[axis][name] for axis, name in labels.items()), spec.overrides]
    try:
        return dotted_values(merge_where_applicable(spec.base, layers)[0].to_dict())
    except ConfigError:  # it is reported when that cell is checked
        return {}
