"""From `data.source` to a reader."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysim.config.data_schema import DataConfig
from raysim.config.schema import Config
from raysim.core.catalog import DATASETS, HUB_DATASETS, STACK_OVERFLOW_URL
from raysim.core.errors import ConfigError, DataError, suggest
from raysim.core.files import cache_folder
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import choose_columns
from raysim.data.readers import csv_files, idx, image_folders, json_files, npz, parquet, sites, workbooks
from raysim.data.readers.digits import read_digits
from raysim.data.readers.other_files import with_other_files
from raysim.storage import formats, uploads
from raysim.storage.buckets import downloaded, is_url
from raysim.storage.downloads import downloaded_file
from raysim.storage.split_names import SPLITS, Role
from raysim.storage.tables import Part, Source, folded

_ONLY_FOR = {
    "csv": ("delimiter", "quotes", "header", "encoding", "decimal", "missing"),
    "workbook": ("sheet", "header", "decimal", "missing"),
    "jsonl": ("encoding", "decimal", "missing"),
    "leaf": ("encoding",),
    "parquet": ("decimal", "missing"),
    "arrow": ("decimal", "missing"),
    "sqlite": ("users", "variant"),
    "hdf5": ("users",),
}
FORMAT_KEYS = frozenset(key for keys in _ONLY_FOR.values() for key in keys)
_UNREAD_IMAGES = (".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm")

Inferred = Mapping[str, Any]
"""What a run stored of its reading. See `raysim.data.reading`."""


def files_of(config: Config) -> list[Path]:
    """The files that a local source is read from. A mistake in its columns shows here too."""
    source = open_source(config.data)
    needs_client = config.partition.kind == "natural"
    choose_columns(source, config.data, needs_client, config.model.name, config.task != "next_token")
    return [file for part in source.parts for file in part.files]


def open_source(data: DataConfig, unsuited: frozenset[str] = frozenset(), stored: Inferred | None = None) -> Source:
    """Open the source's files. The keys in `unsuited` may be set for a format that ignores them.

    A resume gives what it has `stored`. It is held to a fingerprint, so a doubtful name does not stop it.
    """
    source = data.source
    if source == "digits":
        return read_digits()
    if source in HUB_DATASETS or source.startswith("hf://"):
        from raysim.data.readers.hub import read_hub  # slow to import

        named = HUB_DATASETS.get(source)
        return read_hub(named.repository if named else source.removeprefix("hf://"))
    path = _located(source)
    is_by_file = folded(data.client or "") == sites.FILE
    opener = _Opener(data, stored or {})
    if stored and stored.get("files"):
        found = _stored_files(path, stored)
    else:
        found = with_other_files(formats.discover(path, is_by_file), path, opener.tables_in)
    if found.doubts and stored is None:
        raise DataError(f"data.source: {found.doubts[0]}")
    _refuse_ignored_keys(found, data, unsuited)
    opened = replace(opener.source_of(found), files=_listed_files(found, path))
    is_by_file = is_by_file and not _has_column_named_file(opened)
    if is_by_file:
        if found.format not in formats.TABLES:
            raise ConfigError(
                f"data.client: file needs a table for each client, and {source} is read as {found.format}."
            )
        opened = sites.by_file(opened, found.files)
    if path.is_dir():
        _account_for_files(opened, path, is_by_file, is_resume=stored is not None)
    return opened


def _located(source: str) -> Path:
    if source == "stackoverflow":
        return downloaded_file(STACK_OVERFLOW_URL, cache_folder(), "data.source")
    if is_url(source):
        return downloaded(source, "data.source")
    if "://" in source:
        raise DataError(f"data.source: {source} is not supported. Give a name, a path, or hf://, s3:// or gs://.")
    path = uploads.located(source)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        hint = "" if path.suffix else f" Nor is it a built-in data set. {suggest(path.name, DATASETS)}"
        raise DataError(f"data.source: there is no file or folder {path}.{hint}")
    return path


def _listed_files(found: formats.Found, path: Path) -> list[dict[str, Any]]:
    return [
        {"path": file.relative_to(path).as_posix(), "split": role.split, "site": role.site}
        for file, role in sorted(found.files.items())
    ]


def _stored_files(path: Path, stored: Inferred) -> formats.Found:
    files = {path / entry["path"]: Role(entry["split"], entry["site"]) for entry in stored["files"]}
    for file in files:
        if not file.exists():
            raise DataError(f"data.source: {file} is missing, which this run began on.")
    return formats.Found(stored["format"], files)


def _has_column_named_file(source: Source) -> bool:
    training = source.splits["train"] if source.format in formats.TABLES else source.parts[:1]
    with_column = [part for part in training if part.spellings_of(sites.FILE)]
    if 0 < len(with_column) < len(training):
        raise DataError(
            f"data.client: file could mean each file, or the column of that name in {with_column[0].origin}, which "
            "other files lack. Rename the column."
        )
    return bool(with_column)


def _account_for_files(source: Source, folder: Path, is_by_file: bool, is_resume: bool) -> None:
    used = {file for part in source.parts for file in part.files}
    unused = list(formats.left_out(folder, used))
    if "images" in source.format and not is_resume:
        _refuse_unread_images(unused)
    if unused:
        names = [f"{path.relative_to(folder)}/" if path.is_dir() else str(path.relative_to(folder)) for path in unused]
        notify(f"Not read from {folder}: {some(names)}.")
    if source.format not in formats.TABLES or is_by_file:
        return
    for split, parts in source.splits.items():
        names = [str(part.files[0].relative_to(folder)) for part in parts]
        if len(names) > 1 and not all("-of-" in name for name in names):
            notify(
                f"The {split} split joins the files {some(names)}. To make each file a client, set data.client: file."
            )


def _refuse_unread_images(unused: list[Path]) -> None:
    for path in unused:
        for file in formats.visible(path) if path.is_dir() else [path]:
            if file.suffix.lower() in _UNREAD_IMAGES:
                raise DataError(f"data.source: {file} is in a format that raysim does not read. Convert it to PNG.")


def _refuse_ignored_keys(found: formats.Found, data: DataConfig, unsuited: frozenset[str]) -> None:
    kinds = {"workbook" if formats.is_workbook(file) else found.format for file in found.files}
    suited = {key for kind in kinds for key in _ONLY_FOR.get(kind, ())}
    for key in sorted(FORMAT_KEYS - unsuited - suited):
        if getattr(data, key) is not None:
            raise ConfigError(f"data.{key}: would be ignored, since {data.source} is read as {min(kinds)}.")


def open_table(file: Path, data: DataConfig) -> Source:
    """Open one file that has to be a table."""
    kind = formats.format_of_file(file)
    if kind not in formats.TABLES:
        raise DataError(f"{file} is no table. It should be CSV, an Excel workbook, JSON Lines, Parquet or Arrow.")
    return _Opener(data, {}).source_of(formats.Found(kind, {file: Role("train", "")}))


class _Opener:
    """Hands each file to the reader of its format."""

    def __init__(self, data: DataConfig, stored: Inferred) -> None:
        self._data = data
        self._dialects = iter(stored.get("dialects", ()))
        """One for each text file, in the order of the source's parts."""
        self._text_file = functools.cache(self._open_text_file)

    def source_of(self, found: formats.Found) -> Source:
        parts = [entry for split, files in found.splits.items() for entry in self._parts(found.format, split, files)]
        splits = {split: [part for name, part in parts if name == split] for split in SPLITS}
        splits = {split: of_split for split, of_split in splits.items() if of_split}
        if "train" not in splits:
            if len(splits) != 1:
                raise DataError(f"data.source: {self._data.source} holds no training data.")
            splits = {"train": splits.popitem()[1]}
        return Source(splits, client="client" if found.format in formats.BY_CLIENT else None, format=found.format)

    def tables_in(self, file: Path) -> list[Part]:
        """Return a file's tables. Among tables, a `.json` file can only be one if it is JSON Lines."""
        kind = formats.format_of_file(file)
        kind = "jsonl" if kind == "leaf" else kind
        return [part for _, part in self._parts(kind, "train", [file])] if kind in formats.TABLES else []

    def _parts(self, kind: str, split: str, files: list[Path]) -> list[tuple[str, Part]]:
        """Return the parts with their splits, which a file that holds several decides for itself."""
        if kind == "npz":
            return [entry for file in files for entry in npz.read_npz(file, split)]
        if kind in ("sqlite", "hdf5"):
            from raysim.data.readers import tff  # brings protobuf

            if kind == "sqlite":
                return [entry for file in files for entry in tff.read_sqlite(file, self._data)]
            return [(split, tff.read_hdf5(file, split, self._data)) for file in files]
        if kind == "idx":
            return [(split, part) for part in idx.read_idx(files)]
        if kind in ("images", "client_images"):
            return [(split, image_folders.read_images(folder, by_client=kind == "client_images")) for folder in files]
        if kind in ("parquet", "arrow"):
            read = parquet.read_parquet if kind == "parquet" else parquet.read_arrow
            return [(split, read(file)) for file in files]
        return [(split, self._text_file(kind, file)) for file in files]

    def _open_text_file(self, kind: str, file: Path) -> Part:
        read = {"csv": csv_files.read_csv, "jsonl": json_files.read_json_lines, "leaf": json_files.read_leaf}[kind]
        if formats.is_workbook(file):
            read = workbooks.read_workbook
        return read(file, self._data, next(self._dialects, None))
