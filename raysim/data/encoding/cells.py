"""What a table's text cells mean, whichever format holds them: a number, a truth, a gap or a category.

One pass settles what each column holds, and a second converts it. Both take all the columns of a batch as one array,
since a table may have tens of thousands.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import is_number
from raysim.storage.tables import WHERE, Part, Source, folded

GAPS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?")
_UNIT = "[$€£¥₹₽₩%]"
_TEXT_TYPES = [kind.id for kind in (pa.large_string(), pa.string(), pa.string_view())]
# Not 1.250, which may be a thousand.
_PLAIN_NUMBER = r"^-?(\d+(\.(\d\d?|\d{4,}))?|0\.\d+)$"
_MARKS = (".", ",")
# A column of few values, such as 0, 1, 2 and 3+, may well be categories.
_FEW_VALUES = 10
_Cell = tuple[str, str]
"""Where it is, and its text."""


def _number_pattern(decimal: str, has_units: bool) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{'.,'.replace(decimal, '')} '’\x{{a0}}\x{{202f}}]\d{{3}})+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)"
    plain, space = rf"[-+−]?{digits}([eE][-+]?\d+)?", r"[ \x{a0}\x{202f}]?"
    before, after = rf"{_UNIT}{space}", rf"{space}{_UNIT}"
    amounts = rf"|[-+−]?{before}{digits}|{before}[-−]{digits}|[-+−]?{digits}{after}|\({before}{digits}\)"
    return rf"^({plain}{amounts * has_units})$"


@dataclass(frozen=True)
class Roles:
    """By folded name, the columns whose text is to be read."""

    features: frozenset[str]
    classes: frozenset[str] = frozenset()
    targets: frozenset[str] = frozenset()
    client: str | None = None
    texts: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Rules:
    roles: Roles
    data: DataConfig
    is_csv: bool
    is_json: bool

    @cached_property
    def names(self) -> frozenset[str]:
        roles = self.roles
        return roles.features | roles.classes | roles.targets | roles.texts | frozenset(filter(None, [roles.client]))

    @cached_property
    def stay_text(self) -> frozenset[str]:
        return self.roles.texts | frozenset(map(folded, self.data.categorical))

    def cleaned(self, columns: dict[str, pa.Array], names: list[str]) -> tuple[pa.Array, np.ndarray]:
        """The cells, column after column, with null for a gap; and which gaps were spelled out."""
        cells = pc.utf8_trim_whitespace(pa.concat_arrays([_as_text(columns[name]) for name in names]))
        # A client may be called NA, and a sentence may be a question mark. So may a class, in a format with nulls.
        exempt = {self.roles.client, *self.roles.texts, *(() if self.is_csv else self.roles.classes)}
        has_words = np.repeat([folded(name) not in exempt for name in names], len(cells) // len(names))
        words = pa.array(GAPS if self.data.missing is None else self.data.missing, pa.large_string())
        is_spelled = _mask(pc.is_in(cells, words)) & has_words
        return pc.if_else(is_spelled | _mask(pc.equal(cells, "")), None, cells), is_spelled


class _Evidence:
    """What one file's columns could be, with an entry for each."""

    def __init__(self, part: Part, rules: _Rules) -> None:
        self._part, self._rules = part, rules
        # JSON declares no types, so a column may turn to text in any row.
        asked = (entry for entry in part.types.items() if folded(entry[0]) in rules.names)
        self.names = [name for name, kind in asked if rules.is_json or _is_plain_text(kind)]
        self._counts = {
            key: np.zeros(len(self.names), np.int64) for key in ("filled", "text", "truths", "spelled", *_MARKS)
        }
        self._firsts: dict[str, dict[int, _Cell]] = {key: {} for key in (*_MARKS, "twofold", "code", "not a count")}
        self._units: dict[int, set[str]] = {}
        self._values: dict[int, set[str]] = {}
        start = 0
        for batch in filter(len, part.batches(self.names) if self.names else ()):
            self._include(batch, start)
            start += len(batch)

    def _include(self, batch: pa.RecordBatch, start: int) -> None:
        by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = [by_name[name] for name in self.names]
        is_plain = [_is_plain_text(cells.type) for cells in columns]
        numbers = [
            0 if plain else len(cells) - cells.null_count for cells, plain in zip(columns, is_plain, strict=True)
        ]
        for key in ("filled", *_MARKS):
            self._counts[key] += numbers
        if not (places := np.flatnonzero(is_plain).tolist()):
            return
        cells, is_spelled = self._rules.cleaned(by_name, [self.names[place] for place in places])
        is_filled, has_units, roles = _mask(cells.is_valid()), self._rules.data.reading > 1, self._rules.roles
        # Most cells of a large table are plain numbers, which one pattern settles.
        is_odd = is_filled & ~_matching(cells, _PLAIN_NUMBER)
        fits = {mark: _matching(cells, _number_pattern(mark, has_units), is_odd) for mark in _MARKS}
        twofold = _matching(cells, "[.,]", fits["."] & fits[","])
        with_units = _matching(cells, _UNIT, fits["."] | fits[","])
        fits["."] |= is_filled & ~is_odd
        fits[","] |= _mask(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))) & ~is_odd
        truths = _matching(cells, "(?i)^(true|false)$", is_odd)
        for key, mask in ({"filled": is_filled, "truths": truths, "spelled": is_spelled} | fits).items():
            self._counts[key][places] += mask.reshape(len(places), -1).sum(axis=1)
        self._counts["text"][places] += 1
        names_things = np.repeat([folded(self.names[p]) in (roles.client, *roles.classes) for p in places], len(batch))
        firsts = {mark: is_filled & ~fits[mark] for mark in _MARKS} | {"twofold": twofold}
        firsts["code"] = _matching(cells, rf"^[-+]?0\d|\d{{16}}|{_UNIT}", names_things)
        firsts["not a count"] = _matching(cells, r"\D", names_things)
        rows = by_name[WHERE].to_pylist() if WHERE in by_name else [f"{start + r} (from 0)" for r in range(len(batch))]
        for key, mask in firsts.items():
            grid = mask.reshape(len(places), -1)
            found = np.flatnonzero(grid.any(axis=1))
            first = grid[found].argmax(axis=1)
            texts = cells.take(found * len(batch) + first).to_pylist()
            for at, row, text in zip(found.tolist(), first.tolist(), texts, strict=True):
                self._firsts[key].setdefault(places[at], (str(rows[row]), text))
        for at in np.flatnonzero(with_units.reshape(len(places), -1).any(axis=1)).tolist():
            signs = pc.extract_regex(cells.slice(at * len(batch), len(batch)), f"(?P<unit>{_UNIT})").drop_null()
            self._units.setdefault(places[at], set()).update(pc.unique(signs.field(0)).to_pylist())
        for at, place in enumerate(() if self._rules.is_csv else places):
            if len(values := self._values.setdefault(place, set())) <= _FEW_VALUES:
                values.update(pc.unique(cells.slice(at * len(batch), len(batch))).drop_null().to_pylist())

    def texts(self) -> set[str]:
        """The folded names of the columns that are no numbers here."""
        return {
            folded(name)
            for place, name in enumerate(self.names)
            if self._counts["text"][place] and self._is_text(place)
        }

    def tally(self, names: set[str]) -> Iterator[tuple[str, int]]:
        """For those folded names: the numbers in the column, less its other cells."""
        for place, name in enumerate(map(folded, self.names)):
            if name in names:
                yield name, int(2 * max(self._counts[mark][place] for mark in _MARKS) - self._counts["filled"][place])

    def kinds(self, texts: set[str]) -> dict[str, str]:
        """By column: text, truth, or the decimal mark of its numbers. Those that need no change are left out."""
        is_text = {name: folded(name) in texts for name in self.names}
        places = [place for place, name in enumerate(self.names) if self._counts["text"][place] or is_text[name]]
        kinds = {self.names[place]: "text" if is_text[self.names[place]] else self._kind(place) for place in places}
        file = self._part.origin.rpartition("/")[2]
        if with_units := [repr(self.names[p]) for p in places if self._units.get(p) and not is_text[self.names[p]]]:
            notify(f"{file}: numbers are read without their currency or % sign in {some(with_units)}.")
        if spelled := [repr(self.names[p]) for p in places if self._counts["spelled"][p] and is_text[self.names[p]]]:
            notify(f"{file}: words such as NA are read as gaps in {some(spelled)}. See data.missing.")
        return kinds

    def _marks(self, place: int) -> list[str]:
        """Those under which every cell is a number."""
        return [mark for mark in _MARKS if place not in self._firsts[mark]]

    def _is_text(self, place: int) -> bool:
        name, rules, counts = folded(self.names[place]), self._rules, self._counts
        is_code, filled = place in self._firsts["code"], counts["filled"][place]
        if name == rules.roles.client:
            return is_code or place in self._firsts["not a count"]
        if name in rules.stay_text or (name in rules.roles.classes and is_code and rules.data.reading > 1):
            return True
        if counts["truths"][place] == filled or any(rules.data.decimal in (None, mark) for mark in self._marks(place)):
            return False
        if max(counts[mark][place] for mark in _MARKS) <= filled / 2:
            return True
        is_few = not rules.is_csv and (len(self._values[place]) <= _FEW_VALUES or name in rules.roles.classes)
        if is_few and name in rules.roles.features:
            notify(f"The column {self.names[place]!r} is read as categories: {self._misfit(place)[1]!r} is no number.")
        return is_few

    def _misfit(self, place: int) -> _Cell:
        likeliest = max(_MARKS, key=lambda mark: self._counts[mark][place])
        return self._firsts[self._rules.data.decimal or likeliest][place]

    def _kind(self, place: int) -> str:
        if 0 < self._counts["truths"][place] == self._counts["filled"][place]:
            return "truth"
        if len(units := sorted(self._units.get(place, ()))) > 1:
            raise DataError(f"{self._part.origin}, column {self.names[place]!r}: it mixes {' and '.join(units)}.")
        if not (marks := [mark for mark in self._marks(place) if self._rules.data.decimal in (None, mark)]):
            raise self._error(
                place,
                self._misfit(place),
                "{!r:.42} is not a number like the others in its column. Correct it, add it to data.missing if it "
                "marks a gap, or add the column to data.categorical.",
            )
        if len(marks) == 1 or not (twofold := self._firsts["twofold"].get(place)):
            return marks[0]
        if len(self._settled_marks) == 1:
            return self._settled_marks[0]
        if "." in twofold[1] and not self._part.has_decimal_commas():
            return "."
        problem = '{} can be read as a fraction or as thousands. Name the mark with data.decimal: "." or ",".'
        raise self._error(place, twofold, problem)

    @cached_property
    def _settled_marks(self) -> list[str]:
        return list({marks[0] for place in range(len(self.names)) if len(marks := self._marks(place)) == 1})

    def _error(self, place: int, cell: _Cell, problem: str) -> DataError:
        return DataError(f"{self._part.origin}, row {cell[0]}, column {self.names[place]!r}: {problem.format(cell[1])}")


def typed(source: Source, roles: Roles, data: DataConfig) -> Source:
    """A column that is text in one file is so in all."""
    rules = _Rules(roles, data, source.format == "csv", source.format in ("jsonl", "leaf"))
    evidence = {split: [_Evidence(part, rules) for part in parts] for split, parts in source.splits.items()}
    texts = {name for own in evidence.values() for each in own for name in each.texts()}
    # One small site's stray words must not make categories of every other site's numbers.
    majority: Counter[str] = Counter()
    for each in chain(*evidence.values()) if rules.is_csv or rules.is_json else ():
        majority.update(dict(each.tally(texts & (roles.features - rules.stay_text))))
    for name in (name for name, lead in majority.items() if lead > 0):
        if rules.is_csv:
            texts.remove(name)
        elif len(source.parts) > 1:
            notify(f"The column {name!r} is read as categories, although most of its cells are numbers.")

    def converted(part: Part, found: _Evidence) -> Part:
        batches = partial(_batches, part, kinds, rules) if (kinds := found.kinds(texts)) else part.batches
        return replace(part, batches=batches, read_schema=lambda: part.schema)

    return replace(
        source, splits={split: list(map(converted, source.splits[split], evidence[split])) for split in evidence}
    )


def _batches(part: Part, kinds: dict[str, str], rules: _Rules, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, part.batches(columns)):
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for kind in set(kinds.values()):
            own = (name for name in columns if kinds.get(name) == kind)
            if names := [
                n for n in own if _is_plain_text(arrays[n].type) or (kind == "text" and is_number(arrays[n].type))
            ]:
                values = _converted(rules.cleaned(arrays, names)[0], kind)
                arrays |= {name: values.slice(at * len(batch), len(batch)) for at, name in enumerate(names)}
        yield pa.record_batch(list(arrays.values()), list(arrays))


def _converted(cells: pa.Array, kind: str) -> pa.Array:
    if kind == "text":
        return pc.utf8_normalize(cells, "NFC")
    if kind == "truth":
        return pc.equal(pc.ascii_lower(cells), "true")
    if kind == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # it has thousands marks or signs
            return cells.cast(pa.float64())
    signed = pc.replace_substring_regex(cells, r"−|\(", "-")
    return pc.replace_substring(pc.replace_substring_regex(signed, rf"^\+|[^-+\deE{kind}]", ""), ",", ".").cast(
        pa.float64()
    )


def _is_plain_text(kind: pa.DataType) -> bool:
    """A dictionary declares its values to be categories."""
    return kind.id in _TEXT_TYPES


def _as_text(cells: pa.Array) -> pa.Array:
    return cells if cells.type.id == _TEXT_TYPES[0] else cells.cast(pa.large_string())


def _matching(cells: pa.Array, pattern: str, among: np.ndarray | None = None) -> np.ndarray:
    if among is None:
        return _mask(pc.match_substring_regex(cells, pattern))
    found = np.zeros(len(cells), bool)
    if among.any():
        found[among] = _matching(cells.filter(among), pattern)
    return found


def _mask(truths: pa.Array) -> np.ndarray:
    return np.asarray(truths.fill_null(False).to_numpy(zero_copy_only=False))
