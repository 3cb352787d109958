"""Classes and clients that the config joins, or names."""

from dataclasses import replace

import numpy as np

from raysim.core.errors import DataError, suggest
from raysim.core.notices import some
from raysim.data.caching.decoded import NO_CLIENT, Decoded


def with_classes(data: Decoded, groups: dict[str, list[str]], may_be_absent: bool) -> Decoded:
    """Apply `data.classes`. Under privacy a listed label `may_be_absent`, since the list must not follow the rows."""
    labels = data.classes or data.tags
    if not labels:
        raise DataError("data.classes: applies where examples have classes, and not values to regress on.")
    spellings = {label.casefold() for label in labels}
    class_of: dict[str, int] = {}
    for place, listed in enumerate(groups.values()):
        for name in listed:
            if may_be_absent and name.casefold() not in spellings:
                continue
            label = _among(name, labels, "data.classes: the data has no label")
            if class_of.setdefault(label, place) != place:
                raise DataError(f"data.classes: the label {label!r} is in two classes.")
    counts = data.labels.sum(axis=0) if data.tags else np.bincount(data.labels, minlength=len(labels))
    if left := [repr(label) for label, count in zip(labels, counts, strict=True) if count and label not in class_of]:
        raise DataError(f"data.classes: every label needs a class, and these have none: {some(left)}.")
    data = replace(data, class_of=[class_of.get(label, 0) for label in labels])
    return replace(data, tags=list(groups)) if data.tags else replace(data, classes=list(groups))


def with_groups(data: Decoded, training: np.ndarray, size: int) -> Decoded:
    """Clients that do not train are joined with each other."""
    assert data.clients is not None
    trains = np.bincount(data.clients[training], minlength=data.clients.max() + 1) > 0
    others = -(-trains.sum() // size) + ((~trains).cumsum() - 1) // size
    return replace(data, group_of=np.append(np.where(trains, (trains.cumsum() - 1) // size, others), NO_CLIENT))


def codes_of(data: Decoded, names: list[str]) -> list[int]:
    """For `data.test_clients`."""
    if data.clients is None:
        raise DataError("data.test_clients: naming clients needs a client column, data.client.")
    known = list(map(str, data.client_names(np.arange(data.clients.max() + 1))))
    return [known.index(_among(name, known, "data.test_clients: the data has no client")) for name in names]


def _among(name: str, known: list[str], problem: str) -> str:
    """As the data spells it."""
    if name in known:
        return name
    if len(alike := [each for each in known if each.casefold() == name.casefold()]) != 1:
        raise DataError(f"{problem} {name!r}. {suggest(name, known[:1000])}")
    return alike[0]
