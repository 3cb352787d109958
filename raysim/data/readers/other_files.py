"""Tables in the data's folder whose names do not make them data. Their content decides, so that no site is lost."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from raysim.core.errors import DataError
from raysim.core.notices import silenced
from raysim.data.readers.remembered import remembered
from raysim.storage import formats
from raysim.storage.tables import Part, folded

Open = Callable[[Path], list[Part]]
"""Returns a file's tables."""

# A list of sites or a sample submission shares about so many columns with the data: a key, and a label.
_SHARED_BY_CHANCE = 2


def with_other_files(found: formats.Found, folder: Path, open_file: Open) -> formats.Found:
    """Add the other tables that are further sites, and doubt those that hold more of the data but have no place."""
    if not found.others:
        return found
    parts = [part for file in found.files for part in open_file(file)]
    columns = {folded(name) for part in parts for name in part.schema.names}
    names = {formats.plain_name(file).casefold() for file in found.files}
    sites = {(role.split, role.site.casefold()) for role in found.files.values()}
    are_workbooks = set(map(formats.is_workbook, found.files))
    files = dict(found.files)
    doubts = list(found.doubts)
    for file, role in found.others.items():
        has_same_name = formats.plain_name(file).casefold() in names
        has_same_format = formats.format_of_file(file) == found.format and formats.is_workbook(file) in are_workbooks
        # south/data.xlsx beside north/data.csv is another site's.
        is_other_version = has_same_name and not has_same_format and not formats.is_workbook(file)
        if formats.is_published_split(file) or is_other_version:
            continue
        try:
            tables = _tables_with(columns, file, open_file)
        except DataError as error:
            # A text file that cannot be read is no table at all. A workbook with several sheets may well be a site's.
            if found.may_join_others and formats.is_workbook(file):
                doubts.append(f"{error} If it is no part of the data, move it out of the folder.")
            continue
        if not tables or (has_same_format and _repeat_rows(tables, parts)):
            continue
        # old/north.csv beside north.csv is no further site.
        is_new_site = (role.split, role.site.casefold()) not in sites and not _is_earlier_version(file, found, folder)
        if not has_same_format:
            doubts.append(formats.two_formats(folder, [parts[0].files[0], file]))
        elif found.may_join_others and is_new_site and not role.is_doubtful:
            files[file] = role
        else:
            doubts.append(formats.unplaced_file(file))
    return replace(found, files=files, doubts=tuple(doubts))


def _is_earlier_version(file: Path, found: formats.Found, folder: Path) -> bool:
    inner_path = Path(*file.relative_to(folder).parts[1:])
    return folder / inner_path in found.files


def _tables_with(columns: set[str], file: Path, open_file: Open) -> list[Part]:
    """Return the file's tables if they have the data's columns, and none if they are about something else."""
    with silenced():
        tables = open_file(file)
        own_columns = {folded(name) for table in tables for name in table.schema.names}
    shared = len(own_columns & columns)
    return tables if shared > _SHARED_BY_CHANCE or shared == len(columns) else []


def _repeat_rows(tables: list[Part], data: list[Part]) -> bool:
    """Whether all rows of these tables are in the data, as those of a subset or of a merged copy are."""

    def compare_rows() -> bool:
        columns = [name for name in tables[0].schema.names if any(part.spellings_of(name) for part in data)]
        hashes = [row for table in tables for row in _row_hashes(table, columns)]
        unmatched = set(hashes)
        if 2 * len(unmatched) < len(hashes):  # so few kinds of rows also turn up in another site by chance
            return False
        for part in data:
            unmatched.difference_update(_row_hashes(part, columns))
        return not unmatched

    digests = [[part.digest() for part in group] for group in (tables, data)]
    return bool(remembered(f"repeated rows {digests}", compare_rows))


def _row_hashes(part: Part, columns: list[str]) -> Iterator[int]:
    spellings = [next(iter(part.spellings_of(name)), None) for name in columns]
    if None in spellings:
        return
    names = list(filter(None, spellings))
    for batch in part.batches(names):
        for row in zip(*(batch[name].to_pylist() for name in names), strict=True):
            yield hash(repr(row))
