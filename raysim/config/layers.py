"""Turning files, presets, dicts and overrides into layers.

A layer maps dotted keys, such as `client.lr`, to values. Its paths are absolute, so it no longer matters where it was
written. A config is a stack of layers, in which a later one overrides those before it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raysim.config import presets, yaml_io
from raysim.config.data_schema import locate_source
from raysim.config.schema import (
    PART_KEYS,
    SECTIONS,
    STANDARD_KEYS,
    TOPOLOGY_KEY,
    Config,
    StageConfig,
    find_section,
    is_code_key,
    is_stage_key,
    is_topology_file,
    list_keys,
)
from raysim.core.catalog import DATASETS, LANGUAGE_MODELS, MODELS
from raysim.core.errors import ConfigError
from raysim.storage import usercode
from raysim.storage.dataset_source import RandomSource
from raysim.storage.module_copies import copy_if_module

Layer = dict[str, Any]
ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | list[Any]
Overrides = Mapping[str, Any] | Sequence[str] | None

MAX_BASES = 16
MAIN_KEYS = {
    "data": "source",
    "partition": "kind",
    "model": "name",
    "hierarchy": "edges",
    "stream": "kind",
    "asynchrony": "kind",
    **PART_KEYS,
}
"""By section, the key that a bare value is for: `model: mlp` is short for `model: {name: mlp}`."""

_KEYS_OF_PATHS_OR_IDS = ("model.name", "model.init", "data.tokenizer")
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def read_layers(source: ConfigLike, folder: Path, depth: int = 0) -> list[Layer]:
    """Return the layers of a config, those of its `base` first. A list is one config on top of another.

    Relative paths start at `folder`, or in a file at that file's folder.
    """
    if depth > MAX_BASES:
        raise ConfigError(f"base: more than {MAX_BASES} configs build on each other. Is one its own base?")
    if isinstance(source, list):
        return [layer for config in source for layer in read_layers(config, folder, depth + 1)]
    if isinstance(source, Config):
        source = source.settled().model_dump(exclude_unset=True)
    elif isinstance(source, str | os.PathLike):
        path = presets.locate(source, folder)
        source = yaml_io.read_mapping(path)
        folder = path.parent
    elif not isinstance(source, Mapping):
        raise ConfigError(f"a config (or its base) is a path, a preset's name or a mapping, not {source!r}.")
    base_layers = read_layers(source["base"], folder, depth + 1) if "base" in source else []
    values = {key: value for key, value in source.items() if key != "base"}
    return [*base_layers, make_layer(values, folder)]


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return overrides as a mapping, whether they came as one or as `key=value` texts."""
    if overrides is None or isinstance(overrides, Mapping):
        return dict(overrides or {})
    assignments = [overrides] if isinstance(overrides, str) else overrides
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{assignment!r} is not an override. Write key=value, such as client.lr=0.1.")
        if not text.strip():
            raise ConfigError(f"{key}: the override has no value. Write {key}=null to clear a setting.")
        values[key.strip()] = yaml_io.parse(text, key)
    return values


def make_layer(values: Mapping[Any, Any], folder: Path) -> Layer:
    """Return nested or dotted settings as a layer. Relative paths start at `folder`."""
    layer: Layer = {}
    for name, section_or_value in values.items():
        for spelled_key, value in _expand_section(_normalize_case(str(name)), section_or_value).items():
            key = _normalize_case(spelled_key)
            if key in layer:
                raise ConfigError(f"{key} is set twice.")
            layer[key] = _resolve_paths(key, value, folder)
    if "model.name" in layer:  # so that no later change to the user's module reaches the run
        layer["model.name"] = copy_if_module(layer["model.name"])
    return layer


def overlay_layer(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Layer:
    """Return one layer on top of another. A whole list of `stages` replaces the entries below it."""
    replaces_stages = "stages" in upper
    kept = {key: value for key, value in lower.items() if not (replaces_stages and is_stage_key(key))}
    return kept | dict(upper)


def nest_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted keys as a mapping of sections."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section = find_section(key)
        if section == key:
            tree[key] = value
        else:
            tree.setdefault(section, {})[key.removeprefix(f"{section}.")] = value
    if stage_sections := list_stage_sections(flat):
        tree["stages"] = [tree.pop(section) for section in stage_sections]
    return tree


def flatten_keys(tree: Mapping[str, Any]) -> Layer:
    """Return a mapping of sections as dotted keys. This is the inverse of `nest_keys`."""
    flat: Layer = {}
    for name, section_or_value in tree.items():
        flat |= _expand_section(name, section_or_value)
    flat.pop("stages", None)
    return flat


def list_stage_sections(flat: Mapping[str, Any]) -> list[str]:
    """Return the entries of `stages` that the keys mention, such as `stages.0`, in the list's order."""
    sections = {find_section(key) for key in flat if is_stage_key(key)}
    return sorted(sections, key=lambda section: int(section.removeprefix("stages.")))


def _normalize_case(key: str) -> str:
    """Standard keys are read in any letter case. Others stay as they are, for a method or for the error."""
    lowered = key.lower()
    return lowered if lowered in STANDARD_KEYS or lowered in SECTIONS else key


def _expand_section(name: str, value: Any) -> Layer:
    """Return a section's values by dotted key. Any other key is returned as it is."""
    if name == "stages":
        return _expand_stage_list(value)
    if is_stage_key(name) and name == find_section(name):
        return _expand_stage(name, value)
    if name not in SECTIONS:
        return {name: value}
    if value is None:
        return {}
    if isinstance(value, SECTIONS[name]):
        value = value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {f"{name}.{key}": inner_value for key, inner_value in value.items()}
    if name in MAIN_KEYS:
        return {f"{name}.{MAIN_KEYS[name]}": value}
    raise ConfigError(f"{name} is a section: it holds keys such as {list_keys(name)[0]}, not {value!r}.")


def _expand_stage_list(entries: Any) -> Layer:
    """Return the entries' dotted keys, after an empty list that clears the entries of the layers below."""
    if entries is None:
        entries = []
    elif not isinstance(entries, list | tuple):
        entries = [entries]
    layer: Layer = {"stages": []}
    for index, entry in enumerate(entries):
        layer |= _expand_stage(f"stages.{index}", entry)
    return layer


def _expand_stage(section: str, entry: Any) -> Layer:
    if isinstance(entry, StageConfig):
        entry = entry.model_dump(exclude_unset=True)
    if not isinstance(entry, Mapping):
        return {f"{section}.kind": entry}
    if not entry:
        return {f"{section}.kind": None}
    return {f"{section}.{name}": value for name, value in entry.items()}


def _resolve_paths(key: str, value: Any, folder: Path) -> Any:
    """Return the value with its path made absolute, if it has one."""
    if key == "data.source":
        return _resolve_data_source(value, folder)
    is_topology_path = key == TOPOLOGY_KEY and (isinstance(value, os.PathLike) or is_topology_file(value))
    is_table_path = key in ("partition.path", "devices.trace") and value and isinstance(value, str | os.PathLike)
    if is_topology_path or is_table_path:
        return value if "://" in str(value) else _make_absolute(value, folder)
    if is_code_key(key) and usercode.is_reference(value):
        path, _, name = value.rpartition(":")
        return f"{_make_absolute(path, folder)}:{name}"
    if key in _KEYS_OF_PATHS_OR_IDS and _is_path(value, folder):
        return _make_absolute(value, folder)
    return value


def _resolve_data_source(source: Any, folder: Path) -> Any:
    if isinstance(source, os.PathLike):
        return _make_absolute(source, folder)
    if not isinstance(source, str) or isinstance(source, RandomSource):
        return locate_source(source)
    # A folder of this name was read as one before the name was built in.
    is_shadowed = source == "stackoverflow" and (folder / source).exists()
    is_built_in = source in DATASETS and not is_shadowed
    return source if is_built_in or not source or "://" in source else _make_absolute(source, folder)


def _is_path(value: Any, folder: Path) -> bool:
    """Tell a path from a name or an id. `a/b` is a Hugging Face id, unless there is such a file."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if not value or value in (*MODELS, *LANGUAGE_MODELS, "random", "pretrained") or "://" in value:
        return False
    if value.startswith((".", "/", "~")) or value.endswith(_WEIGHTS_SUFFIXES) or value.count("/") > 1:
        return True
    return os.path.exists(folder / value)  # noqa: PTH110 (Path.exists raises on an overlong name)


def _make_absolute(path: str | os.PathLike[str], folder: Path) -> str:
    return os.path.realpath(folder / os.path.expanduser(path))  # noqa: PTH111 (no error for an unknown ~user)
