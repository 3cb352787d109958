"""What a table's text cells mean, whichever format holds them: a number, a truth, a missing value or a category.

One pass settles what each column holds, and a second converts it. Both take all the columns of a batch as one array,
since a table may have tens of thousands.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.cell_types import AS_STORED, MARKS, TEXT, TRUTH, WHOLE, CellTypes, agreed_marks, convert_cells
from raysim.data.encoding.column_types import is_number
from raysim.data.encoding.percentages import refuse_other_scale
from raysim.storage.tables import WHERE, Part, SettingNeededError, Source, folded

GAPS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?")
_UNIT = "[$€£¥₹₽₩%]"
_TEXT_TYPES = [kind.id for kind in (pa.large_string(), pa.string(), pa.string_view())]
# Not 1.250, which may be a thousand.
_PLAIN_NUMBER = r"^-?(\d+(\.(\d\d?|\d{4,}))?|0\.\d+)$"
# A column of few values, such as 0, 1, 2 and 3+, may well be categories.
_FEW_VALUES = 10
_MOST_CELLS_A_PROOF = 2

_Cell = tuple[str, str]
"""Where it is, and its text."""


def _number_pattern(decimal: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{'.,'.replace(decimal, '')} '’\x{{a0}}\x{{202f}}]\d{{3}})+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)"
    plain, space = rf"[-+−]?{digits}([eE][-+]?\d+)?", r"[ \x{a0}\x{202f}]?"
    before, after = rf"{_UNIT}{space}", rf"{space}{_UNIT}"
    amounts = rf"|[-+−]?{before}{digits}|{before}[-−]{digits}|[-+−]?{digits}{after}|\({before}{digits}\)"
    return rf"^({plain}{amounts})$"


def are_numbers(cells: pa.Array) -> np.ndarray:
    """Return whether each text is a number, under either decimal mark."""
    return _matching(pc.utf8_trim_whitespace(cells), "|".join(map(_number_pattern, MARKS)))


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
        return self.roles.texts | frozenset(map(folded, (*self.data.categorical, *self.data.categories)))

    @cached_property
    def missing_words(self) -> Sequence[str]:
        return GAPS if self.data.missing is None else self.data.missing

    @cached_property
    def own_missing_words(self) -> dict[str, list[str]]:
        """Those of the columns that have such a word among their categories, as a region has NA."""
        return {
            folded(name): [word for word in self.missing_words if word not in categories]
            for name, categories in self.data.categories.items()
            if set(categories) & set(self.missing_words)
        }

    def cleaned(self, columns: dict[str, pa.Array], names: list[str]) -> tuple[pa.Array, np.ndarray]:
        """The cells, column after column, with null for a missing value; and which of those were spelled out."""
        cells = pc.utf8_trim_whitespace(pa.concat_arrays([_as_text(columns[name]) for name in names]))
        # A client may be called NA, and a sentence may be a question mark. So may a class, in a format with nulls.
        exempt = {self.roles.client, *self.roles.texts, *(() if self.is_csv else self.roles.classes)}
        rows = len(cells) // len(names)
        has_words = np.repeat([folded(name) not in exempt for name in names], rows)
        is_spelled = _is_among(cells, self.missing_words) & has_words
        for at, name in enumerate(map(folded, names)):
            if name in self.own_missing_words:
                column = slice(at * rows, (at + 1) * rows)
                is_spelled[column] &= _is_among(cells[column], self.own_missing_words[name])
        return pc.if_else(is_spelled | _mask(pc.equal(cells, "")), None, cells), is_spelled


class _Evidence:
    """What one file's columns could be, with an entry for each."""

    def __init__(self, part: Part, rules: _Rules) -> None:
        self._part, self._rules = part, rules
        # JSON declares no types, so a column may turn to text in any row.
        asked = (entry for entry in part.types.items() if folded(entry[0]) in rules.names)
        self.names = [name for name, kind in asked if rules.is_json or _is_plain_text(kind)]
        counted = ("filled", "text", "truths", "spelled", "twofold", *MARKS)
        self._counts = {key: np.zeros(len(self.names), np.int64) for key in counted}
        self._firsts: dict[str, dict[int, _Cell]] = {key: {} for key in (*MARKS, "twofold", "code", "not a count")}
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
        for key in ("filled", *MARKS):
            self._counts[key] += numbers
        for place in np.flatnonzero(numbers).tolist():
            if is_number(columns[place].type):
                self._note_values(place, columns[place])
        if not (places := np.flatnonzero(is_plain).tolist()):
            return
        cells, is_spelled = self._rules.cleaned(by_name, [self.names[place] for place in places])
        is_filled = _mask(cells.is_valid())
        roles = self._rules.roles
        # Most cells of a large table are plain numbers, which one pattern settles.
        is_odd = is_filled & ~_matching(cells, _PLAIN_NUMBER)
        fits = {mark: _matching(cells, _number_pattern(mark), is_odd) for mark in MARKS}
        twofold = _matching(cells, "[.,]", fits["."] & fits[","])
        with_units = _matching(cells, _UNIT, fits["."] | fits[","])
        fits["."] |= is_filled & ~is_odd
        fits[","] |= _mask(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))) & ~is_odd
        truths = _matching(cells, "(?i)^(true|false)$", is_odd)
        for key, mask in (
            {"filled": is_filled, "truths": truths, "spelled": is_spelled, "twofold": twofold} | fits
        ).items():
            self._counts[key][places] += mask.reshape(len(places), -1).sum(axis=1)
        self._counts["text"][places] += 1
        names_things = np.repeat([folded(self.names[p]) in (roles.client, *roles.classes) for p in places], len(batch))
        firsts = {mark: is_filled & ~fits[mark] for mark in MARKS} | {"twofold": twofold}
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
            self._note_values(place, cells.slice(at * len(batch), len(batch)))

    def _note_values(self, place: int, cells: pa.Array) -> None:
        values = self._values.setdefault(place, set())
        if len(values) <= _FEW_VALUES:
            values.update(pc.unique(_as_text(cells)).drop_null().to_pylist())

    def with_many_values(self) -> set[str]:
        """Return the folded names of the columns that have more than a few different values."""
        return {folded(self.names[place]) for place, values in self._values.items() if len(values) > _FEW_VALUES}

    def units(self) -> dict[str, set[str]]:
        return {folded(self.names[place]): units for place, units in self._units.items() if units}

    @cached_property
    def proven_marks(self) -> dict[str, str]:
        """By folded name, the decimal mark of each column whose cells are numbers under only one."""
        marks = {folded(name): self._marks(place) for place, name in enumerate(self.names)}
        return {name: possible[0] for name, possible in marks.items() if len(possible) == 1}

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
                yield name, int(2 * max(self._counts[mark][place] for mark in MARKS) - self._counts["filled"][place])

    def types(self, texts: set[str], marks_elsewhere: Mapping[str, str]) -> dict[str, str]:
        """Return each column's type, by its folded name. `marks_elsewhere` settle numbers such as 8.500."""
        if any(marks_elsewhere.get(name, mark) != mark for name, mark in self.proven_marks.items()):
            marks_elsewhere = {}  # this file is written in another style
        types = dict.fromkeys(self._rules.names.intersection(map(folded, self._part.schema.names)), AS_STORED)
        with_units = []
        with_missing_words = []
        for place, name in enumerate(self.names):
            if folded(name) in texts:
                types[folded(name)] = TEXT
                if self._counts["spelled"][place]:
                    with_missing_words.append(repr(name))
            elif self._counts["text"][place]:
                kind = self._number_type(place, marks_elsewhere.get(folded(name)))
                types[folded(name)] = self._shared_type(name, kind, types[folded(name)])
                if self._units.get(place):
                    with_units.append(repr(name))
        file = self._part.origin.rpartition("/")[2]
        if with_units:
            notify(f"{file}: numbers are read without their currency or % sign in {some(with_units)}.")
        if with_missing_words:
            notify(f"{file}: words such as NA mean a missing value in {some(with_missing_words)}. See data.missing.")
        return dict(sorted(types.items()))

    def count_proofs(self, mark: str) -> int:
        """Return how many cells are numbers under this decimal mark and not under the other."""
        other = "." if mark == "," else ","
        return int(np.maximum(self._counts[mark] - self._counts[other], 0).sum())

    def refuse_unproven_thousands(self, types: Mapping[str, str], proofs: Mapping[str, int]) -> None:
        """Refuse to read 1.609 as thousands against the file's custom, where a few mistyped cells may be the cause."""
        unusual_mark, thousands_mark = (".", ",") if self._part.has_decimal_commas() else (",", ".")
        for place, cell in self._firsts["twofold"].items():
            is_thousands = types.get(folded(self.names[place])) == unusual_mark and thousands_mark in cell[1]
            if is_thousands and self._counts["twofold"][place] > _MOST_CELLS_A_PROOF * proofs[unusual_mark]:
                raise self._two_readings(place, cell)

    def _shared_type(self, name: str, kind: str, kind_of_namesake: str) -> str:
        """Return the one type of columns such as T and t, whose names differ only in letter case."""
        if kind_of_namesake in (AS_STORED, kind) or (kind_of_namesake == WHOLE and kind in MARKS):
            return kind
        if kind == WHOLE and kind_of_namesake in MARKS:
            return kind_of_namesake
        raise DataError(f"{self._part.origin} has columns of different types named like {name!r}. Rename one.")

    def _marks(self, place: int) -> list[str]:
        """Those under which every cell is a number."""
        return [mark for mark in MARKS if place not in self._firsts[mark]]

    def _is_text(self, place: int) -> bool:
        name, rules, counts = folded(self.names[place]), self._rules, self._counts
        is_code, filled = place in self._firsts["code"], counts["filled"][place]
        if name == rules.roles.client:
            return is_code or place in self._firsts["not a count"]
        if name in rules.stay_text or (name in rules.roles.classes and is_code):
            return True
        if counts["truths"][place] == filled or any(rules.data.decimal in (None, mark) for mark in self._marks(place)):
            return False
        if max(counts[mark][place] for mark in MARKS) <= filled / 2:
            return True
        is_few = not rules.is_csv and (len(self._values[place]) <= _FEW_VALUES or name in rules.roles.classes)
        if is_few and name in rules.roles.features:
            notify(f"The column {self.names[place]!r} is read as categories: {self._misfit(place)[1]!r} is no number.")
        return is_few

    def _misfit(self, place: int) -> _Cell:
        likeliest = max(MARKS, key=lambda mark: self._counts[mark][place])
        return self._firsts[self._rules.data.decimal or likeliest][place]

    def _number_type(self, place: int, mark_elsewhere: str | None) -> str:
        if 0 < self._counts["truths"][place] == self._counts["filled"][place]:
            return TRUTH
        if not (marks := [mark for mark in self._marks(place) if self._rules.data.decimal in (None, mark)]):
            row, text = self._misfit(place)
            raise SettingNeededError(
                f"{self._locate(place, row)}: {text!r:.42} is not a number like the others in its column.",
                "Correct it, add it to data.missing if it marks a missing value, or add the column to "
                "data.categorical.",
                "Write them all with one decimal mark.",
            )
        if len(marks) == 1:
            return marks[0]
        twofold = self._firsts["twofold"].get(place)
        if twofold and mark_elsewhere:
            return mark_elsewhere
        if len(self._marks_of_file) == 1:
            return self._marks_of_file[0]
        if not twofold:
            return WHOLE
        if "." in twofold[1] and not self._part.has_decimal_commas():
            return "."
        raise self._two_readings(place, twofold)

    @cached_property
    def _marks_of_file(self) -> list[str]:
        if "sheet" in self._part.dialect():  # the mark of a workbook's numbers says nothing of its texts
            return []
        return list(set(self.proven_marks.values()))

    def _two_readings(self, place: int, cell: _Cell) -> DataError:
        row, text = cell
        return SettingNeededError(
            f"{self._locate(place, row)}: {text} can be read as a fraction or as thousands.",
            'Name the mark with data.decimal: "." or ",".',
            "Write thousands without a mark, and a fraction with a fourth decimal.",
        )

    def _locate(self, place: int, row: str) -> str:
        return f"{self._part.origin}, row {row}, column {self.names[place]!r}"


def typed(source: Source, roles: Roles, data: DataConfig, known_marks: Mapping[str, str] | None = None) -> Source:
    """Give each column of text the type that its cells show. A column that is text in one file is so in all.

    For new rows, `known_marks` are the decimal marks that the run read their columns with.
    """
    rules = _rules_for(source, roles, data)
    evidence = [_Evidence(part, rules) for part in source.parts]
    texts = _text_columns(evidence, rules)
    units = _units_of(source.parts, evidence, texts)
    marks_by_style = {}
    for style in (False, True):
        alike = [
            of_part for part, of_part in zip(source.parts, evidence, strict=True) if part.has_decimal_commas() == style
        ]
        marks_by_style[style] = agreed_marks([of_part.proven_marks for of_part in alike]) | dict(known_marks or {})
    by_file = [
        of_part.types(texts, marks_by_style[part.has_decimal_commas()])
        for part, of_part in zip(source.parts, evidence, strict=True)
    ]
    if known_marks is None and data.decimal is None:
        proofs = {mark: sum(of_part.count_proofs(mark) for of_part in evidence) for mark in MARKS}
        for of_part, types in zip(evidence, by_file, strict=True):
            of_part.refuse_unproven_thousands(types, proofs)
    source = _converted(source, CellTypes(by_file, units), rules)
    for part, of_part in zip(source.parts, evidence, strict=True):
        for name in units.keys() - of_part.units().keys():
            refuse_other_scale(part, name, units[name])
    return source


def typed_as_stored(source: Source, roles: Roles, data: DataConfig, stored: Mapping[str, Any]) -> Source:
    """Give each column the type that a run gave it."""
    rules = _rules_for(source, roles, data)
    return _converted(source, CellTypes.from_stored(stored, sorted(rules.names)), rules)


def _rules_for(source: Source, roles: Roles, data: DataConfig) -> _Rules:
    return _Rules(roles, data, is_csv=source.format == "csv", is_json=source.format in ("jsonl", "leaf"))


def _text_columns(evidence: list[_Evidence], rules: _Rules) -> set[str]:
    texts = {name for of_part in evidence for name in of_part.texts()}
    # One small site's stray words must not make categories of every other site's numbers.
    candidates = texts & (rules.roles.features - rules.stay_text)
    if not rules.is_csv:
        candidates &= {name for of_part in evidence for name in of_part.with_many_values()}
    majority: Counter[str] = Counter()
    for of_part in evidence:
        majority.update(dict(of_part.tally(candidates)))
    return texts - {name for name, lead in majority.items() if lead > 0}


def _units_of(parts: list[Part], evidence: list[_Evidence], texts: set[str]) -> dict[str, str]:
    units: dict[str, set[str]] = {}
    for part, of_part in zip(parts, evidence, strict=True):
        for name, signs in of_part.units().items():
            if name in texts:
                continue
            units.setdefault(name, set()).update(signs)
            if len(units[name]) > 1:
                column = part.spellings_of(name)[0]
                raise DataError(f"{part.origin}, column {column!r}: it mixes {' and '.join(sorted(units[name]))}.")
    return {name: signs.pop() for name, signs in units.items()}


def _converted(source: Source, types: CellTypes, rules: _Rules) -> Source:
    def converted_part(part: Part, of_file: Mapping[str, str]) -> Part:
        to_convert = {name: kind for name, kind in of_file.items() if kind != AS_STORED}
        batches = partial(_batches, part, to_convert, rules) if to_convert else part.batches
        return replace(part, batches=batches, read_schema=lambda: part.schema)

    by_file = iter(types.by_file)
    splits = {split: [converted_part(part, next(by_file)) for part in parts] for split, parts in source.splits.items()}
    return replace(source, splits=splits, cell_types=types.to_stored())


def _batches(part: Part, types: dict[str, str], rules: _Rules, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, part.batches(columns)):
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        by_type: dict[str, list[str]] = {}
        for name in columns:
            kind = types.get(folded(name))
            if kind and name in arrays and _needs_converting(arrays[name], kind):
                by_type.setdefault(kind, []).append(name)
        for kind, names in by_type.items():
            try:
                values = convert_cells(rules.cleaned(arrays, names)[0], kind)
            except pa.ArrowInvalid:  # the types are a stored run's, and the file has changed
                raise DataError(f"{part.origin} has text where it had numbers.") from None
            arrays |= {name: values.slice(at * len(batch), len(batch)) for at, name in enumerate(names)}
        yield pa.record_batch(list(arrays.values()), list(arrays))


def _needs_converting(cells: pa.Array, kind: str) -> bool:
    return _is_plain_text(cells.type) or (kind == TEXT and is_number(cells.type))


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


def _is_among(cells: pa.Array, words: Sequence[str]) -> np.ndarray:
    return _mask(pc.is_in(cells, pa.array(words, pa.large_string())))


def _mask(truths: pa.Array) -> np.ndarray:
    return np.asarray(truths.fill_null(False).to_numpy(zero_copy_only=False))
