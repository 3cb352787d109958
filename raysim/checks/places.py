"""Checks of the places that a run writes to. Only the driver's node needs them."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from raysim.checks.findings import Finding
from raysim.core.errors import ConfigError
from raysim.core.files import cache_folder, readable_size
from raysim.runs.recorded import nearest_existing
from raysim.storage.buckets import Remote, is_url

FAILS_BELOW_BYTES, WARNS_BELOW_BYTES = 10**9, 10**10


def of_places(out: str) -> Iterator[Finding]:
    yield of_folder("cache", cache_folder(), "set RAYSIM_CACHE")
    yield of_bucket(out) if is_url(out) else of_folder("results", Path(out).expanduser(), "choose another --out")


def of_folder(purpose: str, folder: Path, alternative: str) -> Finding:
    check, existing = f"disk, {purpose}", nearest_existing(folder.absolute())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Finding(
            "failure", check, f"{existing} cannot be written: {error.strerror}.", f"Mend that, or {alternative}."
        )
    text = f"{readable_size(free := shutil.disk_usage(existing).free)} free for {folder}."
    if free >= WARNS_BELOW_BYTES:
        return Finding("ok", check, text)
    return Finding("failure" if free < FAILS_BELOW_BYTES else "warning", check, text, f"Make room, or {alternative}.")


def of_bucket(url: str) -> Finding:
    name = f"raysim-doctor-{uuid.uuid4().hex}"
    try:
        (remote := Remote.at(url)).write(name, name.encode())
        try:
            is_back = remote.read(name) == name.encode() and name in remote.listing()
        finally:
            remote.delete([name])
    except ConfigError as error:
        return Finding(
            "failure", "bucket", str(error), "The driver's node needs to list, read, write and delete there."
        )
    if not is_back:
        return Finding("failure", "bucket", f"{url} did not give back a new object.", "Use a consistent store.")
    return Finding("ok", "bucket", f"{url} can be listed, read, written and deleted from.")
