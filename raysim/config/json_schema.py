"""JSON Schemas of config files as people write them, for completion in editors."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from raysim.config.key_rules import describe_rules
from raysim.config.layers import MAIN_KEYS
from raysim.config.methods import BUILT_IN
from raysim.config.parts import PART_SECTIONS, Choice, built_in
from raysim.config.schema import NESTED_KEYS, PART_KEYS, SECTIONS, Config
from raysim.config.search_schema import SearchSpec
from raysim.config.study_schema import StudySpec

Kind = Literal["run", "search", "study"]
Schema = dict[str, Any]

_TEXT = {"type": "string"}
_PAIR_OF_NUMBERS = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
_CONFIG = {"$ref": "#/$defs/config"}
_BASE = {
    "description": "A config file, a preset or an inline config; or a list of those, each on top of the one before.",
    "anyOf": [_TEXT, _CONFIG, {"type": "array", "items": {"anyOf": [_TEXT, _CONFIG]}}],
}
_EXTENDS = {"type": "string", "description": "A file or a preset whose keys and axes this one inherits."}


def json_schema(kind: Kind = "run") -> Schema:
    """Return a schema that checks names and types. Whether a key applies to the chosen method, only raysim can say."""
    definitions: Schema = {}
    definitions["config"] = _build_config_schema(definitions)
    if kind == "run":
        root: Schema = _CONFIG
    else:
        root = _build_spec_schema(SearchSpec if kind == "search" else StudySpec, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A raysim {kind}",
        **root,
        "$defs": definitions,
    }


def _build_properties(model: type[BaseModel], definitions: Schema) -> Schema:
    """Return the schema of each of a model's keys, and add the models that those refer to to `definitions`."""
    schema = model.model_json_schema()
    for name, definition in schema.get("$defs", {}).items():
        definitions.setdefault(name, definition)
    properties: Schema = schema["properties"]
    for name, key_schema in properties.items():
        key_schema.pop("title", None)
        field = model.model_fields.get(name)
        if field and field.description:
            key_schema["description"] = " ".join([field.description, *describe_rules(field)])
    return properties


def _build_config_schema(definitions: Schema) -> Schema:
    """Return the schema of a run's config, whose sections may be nested or dotted, and some given in a short form."""
    top_level = _build_properties(Config, definitions)
    properties = {name: schema for name, schema in top_level.items() if name not in SECTIONS}
    properties |= {f"attack.{key}": schema for key, schema in definitions["AttackSettings"]["properties"].items()}

    stage: Schema = {"anyOf": [_TEXT, {"$ref": "#/$defs/StageConfig"}]}
    stage_list = {"type": ["array", "null"], "items": stage}
    properties["stages"] = {"description": properties["stages"]["description"], "anyOf": [stage_list, stage]}

    for section in SECTIONS:
        keys = _build_section_keys(section, definitions)
        # A user's class brings keys of its own.
        forms: list[Schema] = [
            {"type": ["object", "null"], "properties": keys, "additionalProperties": section in PART_KEYS}
        ]
        if section in MAIN_KEYS:
            forms.append({"type": "integer"} if section == "hierarchy" else _TEXT)
        properties[section] = {"anyOf": forms}
        properties |= {f"{section}.{key}": schema for key, schema in keys.items()}

    open_ended = [*PART_KEYS, "stages", *(key for key in NESTED_KEYS if key != "attack")]
    further_keys = rf"^(({'|'.join(map(re.escape, open_ended))})\.|resources\.workers\.(min|max)$)"
    return {
        "type": "object",
        "properties": {"base": _BASE, **properties},
        "patternProperties": {further_keys: {}},
        "additionalProperties": False,
    }


def _build_section_keys(section: str, definitions: Schema) -> Schema:
    """Return the schemas of a section's standard keys, and of those of the built-in classes that it may name."""
    keys = _build_properties(SECTIONS[section], definitions)
    del definitions[SECTIONS[section].__name__]
    for choice in _list_built_in(section):
        for key, schema in _build_properties(choice.settings, definitions).items():
            # Several classes may have a key of one name, each with its own range.
            is_taken = key in keys and keys[key] != schema
            keys[key] = {"anyOf": [keys[key], schema]} if is_taken else schema
    if section == "resources":
        keys["workers"]["anyOf"] = [*keys["workers"].pop("oneOf"), _PAIR_OF_NUMBERS]
    return keys


def _list_built_in(section: str) -> Iterable[Choice]:
    if section == "algorithm":
        return BUILT_IN.values()
    return built_in(section) if section in PART_SECTIONS else []


def _build_spec_schema(model: type[BaseModel], definitions: Schema) -> Schema:
    """Return the schema of a search or a study, several of whose keys hold parts of a run's config."""
    properties = _build_properties(model, definitions)
    _allow_count_of_seeds(properties)
    if "SearchSettings" in definitions:
        _allow_count_of_seeds(definitions["SearchSettings"]["properties"])
    for name in ("overrides", "tune_on", "run_on"):
        if name in properties:
            properties[name] |= _CONFIG
    if "axes" in properties:
        axis = {"anyOf": [{"type": "array"}, {"type": "object", "additionalProperties": _CONFIG}]}
        properties["axes"]["additionalProperties"] = axis
    properties |= {"base": _BASE, "extends": _EXTENDS}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _allow_count_of_seeds(properties: Schema) -> None:
    properties["seeds"] = {"description": properties["seeds"]["description"], "type": ["integer", "array", "null"]}
