"""Finding the key that an unknown one stands for: by its meaning, and only then by its spelling."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from raysim.config.key_synonyms import ADVICE, SECTION_SYNONYMS, SYNONYMS
from raysim.config.schema import NESTED_KEYS, SECTIONS, STANDARD_KEYS, find_section

_MOST_SUGGESTIONS = 2
# A name of this length may have two typing mistakes, and a shorter one only one.
_LONG_NAME = 9
# These mean something else in each section.
_VAGUE_NAMES = ("kind", "name", "path")
_INNER_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


def suggest_key(key: str, known: Iterable[str]) -> str:
    """Return a sentence on what to write in place of an unknown key, or an empty one if nothing is near it."""
    key = _INNER_CAPITAL.sub("_", key).lower().replace("-", "_")
    known_keys = _add_inner_keys_and_sections(known)
    section = _find_meant_section(key, known_keys)
    names = _list_names(key)
    for name in names:
        if name in ADVICE:
            return ADVICE[name]
        if keys := _match_by_meaning(name, section, known_keys):
            return _phrase_suggestion(keys, section)
    return _phrase_suggestion(_match_by_spelling(key, names, section, known_keys), section)


def list_neighbours(key: str, known: Iterable[str]) -> list[str]:
    """Return the names that are known in the place where a key stands, or else at the top level."""
    known_keys = _add_inner_keys_and_sections(known)
    outer_key = key.rpartition(".")[0]
    return _list_inner_names(outer_key, known_keys) or _list_inner_names("", known_keys)


@cache
def list_nested_keys() -> tuple[str, ...]:
    """Return the keys inside the values of standard keys, such as `model.lora.rank`."""
    keys = [
        f"{outer_key}.{name}"
        for outer_key in NESTED_KEYS
        if outer_key in STANDARD_KEYS
        for model in _find_models(STANDARD_KEYS[outer_key].annotation)
        for name in model.model_fields
    ]
    return tuple(dict.fromkeys(keys))


def _find_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for member in get_args(annotation):
        yield from _find_models(member)


def _add_inner_keys_and_sections(known: Iterable[str]) -> list[str]:
    keys = list(known)
    inner_keys = [key for key in list_nested_keys() if key.rpartition(".")[0] in keys]
    return list(dict.fromkeys([*keys, *inner_keys, *map(find_section, keys)]))


def _list_inner_names(outer_key: str, known_keys: list[str]) -> list[str]:
    places_and_names = (key.rpartition(".")[::2] for key in known_keys)
    return [name for place, name in places_and_names if place == outer_key]


def _find_meant_section(key: str, known_keys: list[str]) -> str:
    """Return the section that a key's first word stands for, as in `server_lr` or `clinet.lr`, or an empty text."""
    sections = list(dict.fromkeys(find_section(known_key) for known_key in known_keys if "." in known_key))
    first_word = find_section(key) if "." in key else key.partition("_")[0]
    first_word = SECTION_SYNONYMS.get(first_word, first_word)
    if first_word in sections:
        return first_word
    return next(iter(_find_misspelt(first_word, sections)), "") if "." in key else ""


def _list_names(key: str) -> list[str]:
    """Return the names to look a key up by, the most telling one first: all of it, and then less and less."""
    steps = key.split(".")
    names = ["_".join(steps[first:]) for first in range(len(steps))]
    if len(steps) > 2:
        names.insert(1, f"{steps[0]}_{steps[-1]}")
    first_word, _, rest = steps[-1].partition("_")
    if rest and (first_word in SECTIONS or first_word in SECTION_SYNONYMS):
        names.append(rest)
    return names


def _match_by_meaning(name: str, section: str, known_keys: list[str]) -> list[str]:
    """Return the keys that other libraries call so, or else those of this name in any section."""
    meant_keys = [key for key, words in SYNONYMS.items() if name in words.split()]
    # A study has a search's keys in its section `search`.
    synonyms = [key for meant_key in meant_keys for key in (meant_key, f"{section}.{meant_key}") if key in known_keys]
    namesakes = [key for key in known_keys if name in _list_endings(key)]
    if any(find_section(key) == section for key in namesakes):
        return [*synonyms, *namesakes]
    if synonyms or name in _VAGUE_NAMES:
        return synonyms
    # A bare name is seldom meant for a key deep inside another section.
    return [key for key in namesakes if "_" in name or key not in list_nested_keys()]


def _list_endings(key: str) -> list[str]:
    """Return, for `model.lora.rank`, `model_lora_rank`, `lora_rank` and `rank`."""
    steps = key.split(".")
    return ["_".join(steps[first:]) for first in range(len(steps))]


def _match_by_spelling(key: str, names: list[str], section: str, known_keys: list[str]) -> list[str]:
    """Return the keys that this is a slip of the fingers for: in its own place, or else by any of their names."""
    outer_key, _, last_name = key.rpartition(".")
    if neighbours := _find_misspelt(last_name, _list_inner_names(outer_key, known_keys)):
        return [f"{outer_key}.{name}".lstrip(".") for name in neighbours]
    all_names = [word for words in SYNONYMS.values() for word in words.split()]
    all_names += [ending for known_key in known_keys for ending in _list_endings(known_key)]
    # Among so many names, a short one is near some other by chance.
    long_names = [name for name in dict.fromkeys(all_names) if len(name) >= _LONG_NAME]
    corrected = [correction for name in names for correction in _find_misspelt(name, long_names, most_edits=1)]
    return [key for name in corrected for key in _match_by_meaning(name, section, known_keys)]


def _find_misspelt(word: str, names: list[str], most_edits: int | None = None) -> list[str]:
    """Return the names that are nearest to a word, if they are within a typing mistake or two of it."""
    most_edits = most_edits or (2 if len(word) >= _LONG_NAME else 1)
    edits = {name: _count_edits(word, name) for name in names if abs(len(name) - len(word)) <= most_edits}
    fewest = min([most_edits, *edits.values()])
    return [name for name, count in edits.items() if count == fewest]


def _count_edits(first: str, second: str) -> int:
    """Return how many letters must be added, dropped, replaced or swapped with a neighbour to make two words equal."""
    # `edits[i][j]` is the count for the first i letters of one word and the first j of the other.
    edits = [[max(i, j) for j in range(len(second) + 1)] for i in range(len(first) + 1)]
    for i, letter in enumerate(first, start=1):
        for j, other_letter in enumerate(second, start=1):
            replacing = edits[i - 1][j - 1] + int(letter != other_letter)
            edits[i][j] = min(replacing, edits[i - 1][j] + 1, edits[i][j - 1] + 1)
            if i > 1 and j > 1 and letter == second[j - 2] and first[i - 2] == other_letter:
                edits[i][j] = min(edits[i][j], edits[i - 2][j - 2] + 1)
    return edits[-1][-1]


def _phrase_suggestion(keys: list[str], section: str) -> str:
    """Return a question that names the likeliest keys, which are those in the section that was meant."""
    in_section = [key for key in keys if find_section(key) == section]
    likeliest = list(dict.fromkeys(in_section or keys))[:_MOST_SUGGESTIONS]
    return f"Did you mean {' or '.join(likeliest)}?" if likeliest else ""
