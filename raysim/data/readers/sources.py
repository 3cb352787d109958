"""From `data.source` to a reader."""

import os
from dataclasses import replace
from pathlib import Path

from raysim.config.data_schema import DataConfig
from raysim.config.schema import Config
from raysim.core.catalog import DATASETS, HUB_DATASETS, STACK_OVERFLOW_URL
from raysim.core.errors import ConfigError, DataError, suggest
from raysim.core.files import cache_folder
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import choose_columns
from raysim.data.readers import csv_files, idx, image_folders, json_files, npz, parquet, sites
from raysim.data.readers.digits import read_digits
from raysim.storage import formats, uploads
from raysim.storage.buckets import downloaded, is_url
from raysim.storage.downloads import downloaded_file
from raysim.storage.tables import Part, Source, folded

_ONLY_FOR = {
    "csv": ("delimiter", "header", "encoding", "decimal", "missing"),
    "jsonl": ("encoding", "decimal", "missing"),
    "leaf": ("encoding",),
    "parquet": ("decimal", "missing"),
    "arrow": ("decimal", "missing"),
    "sqlite": ("users", "variant"),
    "hdf5": ("users",),
}
FORMAT_KEYS = frozenset(key for keys in _ONLY_FOR.values() for key in keys)
_ONE_FILE_A_TABLE = ("csv", "jsonl", "parquet", "arrow", "npz")


def files_of(config: Config) -> list[Path]:
    """The files that a local source is read from. A mistake in its columns shows here too."""
    source = open_source(config.data)
    choose_columns(source, config.data, config.partition.kind == "natural", config.model.name)
    return [file for part in source.parts for file in part.files]


def open_source(data: DataConfig, unsuited: frozenset[str] = frozenset()) -> Source:
    """The keys in `unsuited` may be set for a format that ignores them."""
    source = data.source
    if source == "digits":
        return read_digits()
    if source in HUB_DATASETS or source.startswith("hf://"):
        from raysim.data.readers.hub import read_hub  # slow to import

        named = HUB_DATASETS.get(source)
        return read_hub(named.repository if named else source.removeprefix("hf://"), data.reading)
    if source == "stackoverflow":
        path = downloaded_file(STACK_OVERFLOW_URL, cache_folder(), "data.source")
    elif is_url(source):
        path = downloaded(source, "data.source")
    elif "://" in source:
        raise DataError(f"data.source: {source} is not supported. Give a name, a path, or hf://, s3:// or gs://.")
    elif not os.path.exists(path := uploads.located(source)):  # noqa: PTH110 (Path.exists raises on an overlong name)
        hint = "" if path.suffix else f" Nor is it a built-in data set. {suggest(path.name, DATASETS)}"
        raise DataError(f"data.source: there is no file or folder {path}.{hint}")
    found, is_by_file = formats.discover(path, data.reading), folded(data.client or "") == sites.FILE
    if data.reading > 1 and not is_by_file:
        found = replace(found, splits={split: formats.without_subsets(own) for split, own in found.splits.items()})
    read = _read(found, data, unsuited)
    if is_by_file := is_by_file and not read.parts[0].spellings_of(sites.FILE):
        if found.format not in _ONE_FILE_A_TABLE:
            raise ConfigError(
                f"data.client: file needs a table for each client, and {source} is read as {found.format}."
            )
        read = sites.by_file(read, path)
    if path.is_dir():
        _account_for_files(read, path, is_by_file)
    return read


def _account_for_files(source: Source, folder: Path, is_by_file: bool) -> None:
    used = {file for part in source.parts for file in part.files}
    if unused := [str(path.relative_to(folder)) + "/" * path.is_dir() for path in formats.left_out(folder, used)]:
        notify(f"Not read from {folder}: {some(unused)}.")
    for split, parts in source.splits.items() if source.format in _ONE_FILE_A_TABLE and not is_by_file else ():
        names = [str(part.files[0].relative_to(folder)) for part in parts]
        if len(names) > 1 and not all("-of-" in name for name in names):
            notify(
                f"The {split} split joins the files {some(names)}. To make each file a client, set data.client: file."
            )


def _read(found: formats.Found, data: DataConfig, unsuited: frozenset[str]) -> Source:
    for key in sorted(FORMAT_KEYS - unsuited - set(_ONLY_FOR.get(found.format, ()))):
        if getattr(data, key) is not None:
            raise ConfigError(f"data.{key}: would be ignored, since {data.source} is read as {found.format}.")
    parts = [entry for split, files in found.splits.items() for entry in _parts(found.format, split, files, data)]
    splits = {split: own for split in formats.SPLITS if (own := [part for name, part in parts if name == split])}
    if "train" not in splits:
        if len(splits) != 1:
            raise DataError(f"data.source: {data.source} holds no training data.")
        splits = {"train": splits.popitem()[1]}
    return Source(splits, client="client" if found.format in formats.BY_CLIENT else None, format=found.format)


def _parts(kind: str, split: str, files: list[Path], data: DataConfig) -> list[tuple[str, Part]]:
    """With their splits, which a file that holds several decides for itself."""
    if kind == "npz":
        return [entry for file in files for entry in npz.read_npz(file, split)]
    if kind in ("sqlite", "hdf5"):
        from raysim.data.readers import tff  # brings protobuf

        if kind == "sqlite":
            return [entry for file in files for entry in tff.read_sqlite(file, data)]
        return [(split, tff.read_hdf5(file, split, data)) for file in files]
    if kind == "idx":
        return [(split, part) for part in idx.read_idx(files)]
    read = {
        "parquet": parquet.read_parquet,
        "arrow": parquet.read_arrow,
        "leaf": lambda file: json_files.read_leaf(file, data),
        "jsonl": lambda file: json_files.read_json_lines(file, data),
        "csv": lambda file: csv_files.read_csv(file, data),
        "images": lambda folder: image_folders.read_images(folder, by_client=False),
        "client_images": lambda folder: image_folders.read_images(folder, by_client=True),
    }[kind]
    return [(split, read(file)) for file in files]
