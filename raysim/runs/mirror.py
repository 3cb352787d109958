"""Keeping a bucket in step with the working copy of a run, a search or a study.

A bucket has no rename, so order does the work: a checkpoint's files go first, then its manifest, then the
record, and only then is anything deleted. Wherever an upload stops, the newest manifest is whole.
"""

import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from raysim.core.errors import RaysimError
from raysim.runs import ownership
from raysim.storage.buckets import Remote, Stamp

SECRET_FILE = "privacy.secret"
OWNER_ONLY = 0o600

_MANIFEST = re.compile(r"checkpoints/round-\d+\.json")


def _is_bulk(name: str) -> bool:
    return name.endswith(".safetensors")


class Mirror:
    def __init__(self, remote: Remote, record: str, files: Sequence[str]) -> None:
        """`files` are the directory's own files and folders, without those of directories inside it."""
        self.remote, self._record, self._files = remote, record, files
        self._sent: dict[str, Stamp | None] | None = None
        self._token: bytes | None = None

    def claim(self) -> None:
        """From now on, a driver on another machine that still writes here stops at its next upload."""
        self._token = uuid.uuid4().hex.encode()
        self.remote.write(ownership.GENERATION, self._token)

    def check_writable(self) -> None:
        name = f".check-{uuid.uuid4().hex}"
        self.remote.write(name, b"")
        self.remote.delete([name])

    def clear(self, files: Sequence[str]) -> None:
        self._delete([name for name in self.remote.listing() if name.partition("/")[0] in files])
        self._sent = None

    def push(self, prune: bool = False) -> None:
        """`prune` also deletes what the copy lacks, so it is only for a copy that was pulled with its bulk."""
        if self._token and self.remote.read(ownership.GENERATION) != self._token:
            raise RaysimError(f"another raysim process has taken over {self.remote}.")
        if self._sent is None:
            listing = self.remote.listing()
            self._sent = {name: stamp for name, stamp in listing.items() if name.partition("/")[0] in self._files}
        local = {path.relative_to(self.remote.copy).as_posix(): Stamp.of(path) for path in self._own_files()}
        changed = [name for name, stamp in local.items() if self._sent.get(name) != stamp]
        self.remote.upload(name for name in changed if not _MANIFEST.fullmatch(name))
        self.remote.upload(name for name in changed if _MANIFEST.fullmatch(name))
        self.remote.upload([self._record])
        self._sent |= local
        if prune:
            self._delete(list(self._sent.keys() - local.keys()))
            self._sent = local

    def fetch(self, path: Path) -> None:
        """Download one bulky file that `pull` left out."""
        if not path.exists() and (remote := Remote.of(path)):
            remote.download(remote.listing())

    def drop_bulk(self) -> None:
        """Free the disk, once the bucket has it all."""
        for path in list(self._own_files()):
            if _is_bulk(path.name):
                path.unlink()

    def _delete(self, names: list[str]) -> None:
        # Manifests go first, so that none is left without its files.
        self.remote.delete(name for name in names if _MANIFEST.fullmatch(name))
        self.remote.delete(name for name in names if not _MANIFEST.fullmatch(name))

    def _own_files(self) -> Iterator[Path]:
        for top in (self.remote.copy / name for name in self._files):
            yield from (path for path in (top, *top.rglob("*")) if path.is_file() and not path.name.startswith("."))


def pull(remote: Remote, bulk: bool) -> None:
    """Make the copy equal the bucket. Without `bulk`, tensors are left for `Mirror.fetch`."""
    listing = {name: stamp for name, stamp in remote.listing().items() if not Path(name).name.startswith(".")}
    listing.pop("", None)
    # A record can change within the second that a bucket's times resolve, and keep its size.
    records = {name: stamp for name, stamp in listing.items() if name.endswith((".json", ".yaml", ".db"))}
    stale = {name: stamp for name, stamp in records.items() if Stamp.of(remote.copy / name) == stamp}
    remote.update_copy(listing, lambda name: bulk or not _is_bulk(name))
    remote.download(stale)
    for name in listing:
        if Path(name).name == SECRET_FILE:  # a bucket keeps no file modes
            (remote.copy / name).chmod(OWNER_ONLY)


def is_worked_on(copy: Path) -> bool:
    """Whether a process on this machine writes to the copy, which is then newer than the bucket."""
    folders = (folder for folder in (copy, *copy.parents) if (folder / ownership.DRIVER_LOCK).exists())
    return any(map(ownership.is_driven, folders))
