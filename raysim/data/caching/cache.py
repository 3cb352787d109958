"""Finding a source's decoded form in the cache, or putting it there."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from raysim.core.checksums import checksums_of, matches_checksums
from raysim.core.errors import DataError
from raysim.core.files import cache_folder, write_atomically
from raysim.core.notices import collecting, notify
from raysim.data.caching.decoded import Decoded
from raysim.data.caching.recipe import Recipe
from raysim.data.caching.writing import write_decoded
from raysim.data.encoding.decode import StartAgainError, Storage
from raysim.data.encoding.unlabelled import without_withheld_test
from raysim.data.readers.streams import check_unpacked_size
from raysim.storage.tables import Source

log = logging.getLogger("raysim")

CACHE_VERSION = 7
_CHECKSUMS = "checksums.json"


def decoded(source: Source, recipe: Recipe) -> Decoded:
    digests = {split: [part.digest() for part in parts] for split, parts in source.splits.items()}
    key = json.dumps([CACHE_VERSION, digests, recipe.key()])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    if found := _open(folder):
        return found
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return _open(folder) or _build(folder, source, recipe)
    except OSError as error:
        raise DataError(
            f"cannot write the data cache {folder.parent}: {error.strerror}. Set RAYSIM_CACHE to another folder."
        ) from None


def _open(folder: Path) -> Decoded | None:
    """Return the cached data, or None if the entry is absent, unfinished or damaged."""
    if not matches_checksums(folder / _CHECKSUMS):
        return None
    meta = json.loads((folder / "meta.json").read_bytes())
    for notice in meta.pop("notices"):
        notify(notice)
    splits = {split: tuple(ends) for split, ends in meta["splits"].items()}
    return Decoded(folder, **meta | {"stored_shape": tuple(meta["stored_shape"]), "splits": splits})


def _build(folder: Path, source: Source, recipe: Recipe) -> Decoded:
    log.info("Decoding %s; later runs read it from the cache.", source.parts[0].origin)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with collecting() as notices:
            meta = _write(folder, source, recipe)
        write_atomically(folder / "meta.json", json.dumps(meta | {"notices": notices}))
        write_atomically(folder / _CHECKSUMS, checksums_of(folder.iterdir()))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Decoded(folder, **meta)


def _write(folder: Path, source: Source, recipe: Recipe) -> dict[str, Any]:
    for part in source.parts if source.format in ("csv", "jsonl", "leaf") else ():
        check_unpacked_size(part.files[0])
    storage = Storage()
    source = recipe.with_cells_read(without_withheld_test(source, recipe.columns))
    while True:
        try:
            return write_decoded(folder, source, recipe, storage)
        except StartAgainError as need:
            storage = need.storage
