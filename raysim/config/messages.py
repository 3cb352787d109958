"""Validation errors as sentences that name the key."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from raysim.core.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        problems: dict[str, list[str]] = {}
        given: dict[str, Any] = {}
        for error in failure.errors():
            key = prefix + _key_at(error["loc"], values, missing=error["type"] == "missing")
            text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            text = re.sub(r"\d{17,}", lambda digits: f"{int(digits[0]):.3g}", text)
            problems.setdefault(key.rstrip("."), []).append(text[0].lower() + text[1:])
            if not isinstance(error["input"], Mapping):
                given[key] = error["input"]
        lines = [
            f"{key}: {', or '.join(dict.fromkeys(texts))}" + (f" (got {given[key]!r:.80})." if key in given else ".")
            for key, texts in problems.items()
        ]
        raise ConfigError("\n".join(lines)) from None


def unknown_key(key: str, known: Iterable[str]) -> ConfigError:
    if key == "data.reading":
        return ConfigError(f"{key}: this key has been removed, since a run stores how it read its files. Delete it.")
    choices = list(known)
    section, _, name = key.lower().rpartition(".")
    siblings = {k.rpartition(".")[2]: k for k in choices if k.rpartition(".")[0] == section}
    nearest = (
        [siblings[match] for match in get_close_matches(name, siblings, n=1, cutoff=0.7)]
        or get_close_matches(key.lower(), [k for k in choices if k.rpartition(".")[2] == name], n=2, cutoff=0)
        or [k for short, k in siblings.items() if short == _OTHER_NAMES.get(name)]
        or get_close_matches(key.lower(), choices, n=1, cutoff=0)
    )
    return ConfigError(f"{key}: unknown key. Did you mean {' or '.join(nearest)}?")


_OTHER_NAMES = {"learning_rate": "lr", "rate": "lr", "clients_per_round": "cohort", "path": "source"}


def _key_at(location: tuple[int | str, ...], values: Any, missing: bool) -> str:
    """Pydantic's locations also name union members; keep only the parts that are keys."""
    parts = []
    for part in location:
        if not isinstance(values, Mapping) or (part not in values and not missing):
            break
        parts.append(str(part))
        values = values.get(part)
    return ".".join(parts)
