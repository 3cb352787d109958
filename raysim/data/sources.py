"""From `data.source` to a reader."""

import os
from pathlib import Path

from raysim import uploads
from raysim.buckets import downloaded, is_url
from raysim.config.catalog import DATASETS, HUB_DATASETS
from raysim.config.schema import Config
from raysim.data.columns import choose_columns
from raysim.data.digits import read_digits
from raysim.data.parquet import read_file, read_folder
from raysim.data.tables import Source
from raysim.errors import DataError, suggest


def files_of(config: Config) -> list[Path]:
    """The files that a local source is read from. A mistake in its columns shows here too."""
    source = open_source(config.data.source)
    choose_columns(source, config.data, needs_client=config.partition.kind == "natural")
    return [file for part in source.parts for file in part.files]


def open_source(source: str) -> Source:
    if source == "digits":
        return read_digits()
    if source in HUB_DATASETS or source.startswith("hf://"):
        from raysim.data.hub import read_hub  # slow to import

        named = HUB_DATASETS.get(source)
        return read_hub(named.repository if named else source.removeprefix("hf://"))
    if "://" in source and not is_url(source):
        raise DataError(f"data.source: {source} is not supported. Give a name, a path, or hf://, s3:// or gs://.")
    path = downloaded(source, "data.source") if is_url(source) else uploads.located(source)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        hint = "" if path.suffix else f" Nor is it a built-in data set. {suggest(path.name, DATASETS)}"
        raise DataError(f"data.source: there is no file or folder {path}.{hint}")
    return read_folder(path) if path.is_dir() else Source({"train": [read_file(path)]})
