"""Which folder each cell of a study has, and which stored results serve a study whose file has been edited.

A folder never moves and is never given to another definition. A changed cell gets a new one, and `study.json` lists
the old one as set aside. So a study grows by one write of that record, wherever it is stored and whenever it is killed.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raysim.config.layers import layers_of
from raysim.config.specs import load_spec
from raysim.config.study_schema import StudySpec
from raysim.core.errors import ConfigError
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.migrations import migrated_spec, spec_to_resume
from raysim.tuning.cell_definitions import METRICS, Definition, describe_config, describe_search
from raysim.tuning.launch import Inputs
from raysim.tuning.study_plan import Cell, cells_of


@dataclass(frozen=True)
class StoredCell:
    labels: dict[str, str]
    folder: str
    searched_in: str
    definition: Definition | None
    """None where it cannot be known any more, so that no cell can match it."""

    @property
    def name(self) -> str:
        return " / ".join(self.labels.values()) or "base"


@dataclass(frozen=True)
class PlacedCell:
    cell: Cell
    """With the folders of its runs and of its search."""
    definition: Definition
    status: str = "new"
    """new, kept or changed."""
    changes: list[str] = field(default_factory=list)
    """The keys in which a changed cell differs from the stored one of its name."""

    @property
    def stored(self) -> StoredCell:
        return StoredCell(self.cell.labels, self.cell.folder, self.cell.search_folder, self.definition)


@dataclass(frozen=True)
class Layout:
    cells: list[PlacedCell]
    leaving: list[StoredCell] = field(default_factory=list)
    """The stored cells that the study had until now, and has no longer."""
    set_aside_before: list[StoredCell] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        """Return the part of `study.json` that lists the cells."""
        trials = {placed.cell.search_folder: placed.definition.trials for placed in self.cells}
        set_aside = [asdict(stored) for stored in (*self.set_aside_before, *self.leaving)]
        for entry in set_aside:
            if entry["definition"] and entry["searched_in"] in trials:  # its search may be extended without it
                entry["definition"]["trials"] = trials[entry["searched_in"]]
        return {"cells": [asdict(placed.stored) | {"errors": {}} for placed in self.cells], "set_aside": set_aside}


def define_cell(cell: Cell, inputs: Inputs, record: Mapping[str, Any]) -> Definition:
    """`record` is the study's, whose first format says how its data is fingerprinted."""
    config = cell.run_config(0, {})
    runs = describe_config(config, inputs.fingerprints(config, record))
    if not cell.search:
        return Definition(runs, None, 0)
    trial = cell.search.trial_config({})[0]
    search = describe_search(cell.search, describe_config(trial, inputs.fingerprints(trial, record)))
    return Definition(runs, search, cell.search.trials)


def lay_out_new(cells: Sequence[Cell], inputs: Inputs, record: Mapping[str, Any]) -> Layout:
    return Layout([PlacedCell(cell, define_cell(cell, inputs, record)) for cell in cells])


def lay_out_resumed(cells: Sequence[Cell], inputs: Inputs, directory: StudyDirectory) -> Layout:
    """Keep each cell in its folder. A resume has checked that it changes nothing but what may be extended."""
    record = directory.record()
    stored_cells = {frozenset(entry["labels"].items()): entry for entry in record["cells"]}
    placed = []
    for cell in cells:
        if not (entry := stored_cells.get(frozenset(cell.labels.items()))):
            raise ConfigError(
                f"axes: a resume cannot add the cell {cell.name}. `raysim study` with the same --out can."
            )
        definition = _with_stored_space(define_cell(cell, inputs, record), directory, entry)
        trials_before = (entry.get("definition") or {}).get("trials", 0)
        definition = replace(definition, trials=max(definition.trials, trials_before))
        cell = replace(cell, folder=entry["folder"], searched_in=entry["searched_in"])
        placed.append(PlacedCell(cell, definition, "kept"))
    return Layout(placed, [], _read_cells(record.get("set_aside", [])))


def lay_out_grown(cells: Sequence[Cell], inputs: Inputs, directory: StudyDirectory) -> Layout:
    """Match cells with stored ones by their definitions, so that a cell may be renamed, moved or taken back."""
    record = directory.record()
    current = _current_cells(directory)
    set_aside = _read_cells(record.get("set_aside", []))
    definitions = [define_cell(cell, inputs, record) for cell in cells]
    matches = _match_cells(cells, definitions, [*current, *set_aside])
    # A search goes on serving when only the final runs have changed.
    searches = [*matches.values(), *current, *set_aside]
    numbers = _free_numbers(directory, searches)
    placed = []
    for place, (cell, definition) in enumerate(zip(cells, definitions, strict=True)):
        if place in matches:
            placed.append(_keep_cell(cell, definition, matches[place]))
        else:
            folder = "-".join([f"{next(numbers):03d}", *cell.folder.split("-")[1:]])
            searched_in = next((each.searched_in for each in searches if _shares_search(definition, each)), folder)
            placed.append(_start_cell(replace(cell, folder=folder, searched_in=searched_in), definition, current))
            searches.append(placed[-1].stored)
    used = {stored.folder for stored in matches.values()}
    leaving = [stored for stored in current if stored.folder not in used]
    return Layout(placed, leaving, [stored for stored in set_aside if stored.folder not in used])


def _match_cells(
    cells: Sequence[Cell], definitions: Sequence[Definition], stored_cells: Sequence[StoredCell]
) -> dict[int, StoredCell]:
    """Return the stored cell for each place that has one. A cell of the same name has the first claim."""
    matches: dict[int, StoredCell] = {}
    free = list(stored_cells)
    for needs_same_name in (True, False):
        for place, (cell, definition) in enumerate(zip(cells, definitions, strict=True)):
            candidates = (stored for stored in free if stored.labels == cell.labels or not needs_same_name)
            equal = (each for each in candidates if each.definition and not definition.changes_since(each.definition))
            if place not in matches and (match := next(equal, None)):
                matches[place] = match
                free.remove(match)
    return matches


def _keep_cell(cell: Cell, definition: Definition, stored: StoredCell) -> PlacedCell:
    assert stored.definition
    # Further seeds measure all that the stored ones did.
    objectives = (*cell.objectives, *stored.definition.runs.get(METRICS, []))
    cell = replace(cell, folder=stored.folder, searched_in=stored.searched_in, objectives=objectives)
    return PlacedCell(cell, replace(stored.definition, trials=definition.trials), "kept")


def _start_cell(cell: Cell, definition: Definition, current: Sequence[StoredCell]) -> PlacedCell:
    earlier = next((stored for stored in current if stored.labels == cell.labels), None)
    if earlier is None:
        return PlacedCell(cell, definition)
    changes = definition.changes_since(earlier.definition) if earlier.definition else []
    return PlacedCell(cell, definition, "changed", changes)


def _shares_search(definition: Definition, stored: StoredCell) -> bool:
    return bool(definition.search and stored.definition and not definition.search_changes_since(stored.definition))


def _free_numbers(directory: StudyDirectory, stored_cells: Sequence[StoredCell]) -> Iterator[int]:
    folders = [*(stored.folder for stored in stored_cells), *(path.name for path in directory.cells.glob("*"))]
    numbers = [folder.partition("-")[0] for folder in folders]
    return itertools.count(1 + max((int(number) for number in numbers if number.isdecimal()), default=-1))


def _read_cells(entries: Sequence[Mapping[str, Any]]) -> list[StoredCell]:
    return [
        StoredCell(
            entry["labels"],
            entry["folder"],
            entry["searched_in"],
            Definition(**entry["definition"]) if entry.get("definition") else None,
        )
        for entry in entries
    ]


def _current_cells(directory: StudyDirectory) -> list[StoredCell]:
    """Read the study's cells. Where the record has no definitions, they follow from its settings and its runs."""
    record = directory.record()
    stored_cells = _read_cells(record["cells"])
    if all(stored.definition for stored in stored_cells):
        return stored_cells
    settings = spec_to_resume(migrated_spec(directory.settings_as_written(), record), record)
    try:
        spec = load_spec(StudySpec, settings | {"base": layers_of(settings["base"], directory.path)})
        cells = {frozenset(cell.labels.items()): cell for cell in cells_of(spec)}
    except ConfigError:  # such as code that is no longer there
        return stored_cells
    return [
        replace(stored, definition=_infer_definition(cells[frozenset(stored.labels.items())], directory, entry))
        for stored, entry in zip(stored_cells, record["cells"], strict=True)
    ]


def _infer_definition(cell: Cell, directory: StudyDirectory, entry: Mapping[str, Any]) -> Definition | None:
    """Take the fingerprints and the code from the cell's first run. Without a run they are unknown."""
    first_record = min((directory.cells / entry["folder"]).glob("seed-*/run.json"), default=None)
    if first_record is None:
        return None
    run = RunDirectory(first_record.parent).record()
    config = cell.run_config(0, {})
    fingerprints = {"data.source": run["data_fingerprint"], "partition.path": run["assignment"]}
    fingerprints["devices.trace"] = run["trace"]
    if run["init"] and config.inputs().keys() & {"model.init", "model.name"}:
        fingerprints["model.init"] = run["init"]["fingerprint"]
    known = {key: fingerprint for key, fingerprint in fingerprints.items() if fingerprint}
    runs = describe_config(config, known, run["code"])
    if not cell.search:
        return Definition(runs, None, 0)
    search = describe_search(cell.search, describe_config(cell.search.trial_config({})[0], known, run["code"]))
    return _with_stored_space(Definition(runs, search, cell.search.trials), directory, entry)


def _with_stored_space(definition: Definition, directory: StudyDirectory, entry: Mapping[str, Any]) -> Definition:
    """A search that has begun has the default ranges of the release that began it."""
    search = SearchDirectory(directory.cells / entry["searched_in"] / "search")
    if not (definition.search and search.record_file.exists()):
        return definition
    recorded = (entry.get("definition") or {}).get("search")
    space = recorded["search.space"] if recorded else search.settings()["space"]
    return replace(definition, search=definition.search | {"search.space": space})
