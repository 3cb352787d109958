"""Keeping a bucket in step with the working copy of a run, a search or a study.

A bucket has no rename, so order does the work: a checkpoint's files go first, then its manifest, then the
record, and only then is anything deleted. Wherever an upload stops, the newest manifest is whole.

While training goes on, a thread uploads a snapshot of the files. If that falls behind, only the newest is kept.
"""

import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raysim.core.errors import RaysimError
from raysim.core.outages import BackgroundSender
from raysim.runs import ownership
from raysim.storage.buckets import Remote, Stamp

SECRET_FILE = "privacy.secret"
OWNER_ONLY = 0o600  # the mode of that file

_MANIFEST = re.compile(r"checkpoints/round-\d+\.json")


def _is_tensor_file(name: str) -> bool:
    return name.endswith(".safetensors")


@dataclass(frozen=True)
class _Snapshot:
    """A directory's files at one moment."""

    stamps: dict[str, Stamp | None]
    prune: bool
    folder: tempfile.TemporaryDirectory[str]
    """It holds the files that had not been uploaded, and is deleted with this object."""


class Mirror:
    """Uploads one directory's working copy to its bucket.

    `top_names` are the directory's own files and folders, without those that hold other such directories.
    """

    def __init__(self, remote: Remote, record_name: str, top_names: Sequence[str]) -> None:
        self.remote = remote
        self._record_name = record_name
        self._top_names = top_names
        self._uploaded: dict[str, Stamp | None] | None = None  # listed at the first push
        self._token: bytes | None = None
        self._sender: BackgroundSender | None = None
        self._unsent: _Snapshot | None = None
        self._lock = threading.Lock()

    def claim(self) -> None:
        """Take the bucket over. A driver on another machine that still writes there stops at its next upload."""
        self._token = uuid.uuid4().hex.encode()
        self.remote.write(ownership.GENERATION, self._token)

    def check_writable(self) -> None:
        """Raise an error if the bucket refuses writes."""
        name = f".check-{uuid.uuid4().hex}"
        self.remote.write(name, b"")
        self.remote.delete([name])

    def clear(self, top_names: Sequence[str]) -> None:
        """Delete these files and folders from the bucket."""
        self._delete(list(self._list_remote_files(top_names)))
        self._uploaded = None

    def push(self, prune: bool = False) -> None:
        """Upload the files that have changed.

        `prune` also deletes what the copy lacks, so it is only for a copy that was pulled with its tensors.
        """
        self._stop_sender()
        self._upload(self._stamp_local_files(), prune, self.remote.copy)

    def push_in_background(self, prune: bool = False) -> None:
        """Begin to upload the files as they are now, and raise any error that has ended an earlier upload.

        Nothing may write to the directory during this call. A `push` must follow in the end.
        """
        if self._sender and self._sender.error:
            self._stop_sender()
        stamps = self._stamp_local_files()
        folder = tempfile.TemporaryDirectory(dir=self.remote.copy, prefix=".uploading-", ignore_cleanup_errors=True)
        with self._lock:
            for name in (*self._list_changed(stamps), self._record_name):
                _keep_as_it_is(self.remote.copy / name, Path(folder.name, name))
            self._unsent = _Snapshot(stamps, prune, folder)
        self._sender = self._sender or BackgroundSender(self._send_snapshot)
        self._sender.wake()

    def _send_snapshot(self) -> None:
        with self._lock:
            snapshot = self._unsent
        if snapshot:
            self._upload(snapshot.stamps, snapshot.prune, Path(snapshot.folder.name))
            with self._lock:
                if self._unsent is snapshot:
                    self._unsent = None

    def _stop_sender(self) -> None:
        sender = self._sender
        if sender:
            sender.stop()
            self._sender = None
            self._unsent = None
            if sender.error:
                raise sender.error

    def _upload(self, stamps: dict[str, Stamp | None], prune: bool, folder: Path) -> None:
        if self._token and self.remote.read(ownership.GENERATION) != self._token:
            raise RaysimError(f"another raysim process has taken over {self.remote}.")
        if self._uploaded is None:
            self._uploaded = self._list_remote_files(self._top_names)
        changed = [name for name in self._list_changed(stamps) if name != self._record_name]
        # An upload that breaks off may leave any of these there, to be deleted later.
        self._uploaded = self._uploaded | dict.fromkeys(changed)
        self.remote.upload((name for name in changed if not _MANIFEST.fullmatch(name)), folder)
        self.remote.upload((name for name in changed if _MANIFEST.fullmatch(name)), folder)
        self.remote.upload([self._record_name], folder)
        self._uploaded = self._uploaded | stamps
        if prune:
            self._delete(list(self._uploaded.keys() - stamps.keys()))
            self._uploaded = stamps

    def _stamp_local_files(self) -> dict[str, Stamp | None]:
        return {path.relative_to(self.remote.copy).as_posix(): Stamp.of(path) for path in self._list_local_files()}

    def _list_changed(self, stamps: dict[str, Stamp | None]) -> list[str]:
        uploaded = self._uploaded or {}
        return [name for name, stamp in stamps.items() if uploaded.get(name) != stamp]

    def fetch(self, path: Path) -> None:
        """Download one file of tensors that `pull` left out."""
        if path.exists():
            return
        if remote := Remote.of(path):
            remote.download(remote.listing())

    def drop_tensors(self) -> None:
        """Delete the local files of tensors, to free the disk once the bucket has them all."""
        for path in list(self._list_local_files()):
            if _is_tensor_file(path.name):
                path.unlink()

    def _delete(self, names: list[str]) -> None:
        # Manifests go first, so that none is left without its files.
        self.remote.delete(name for name in names if _MANIFEST.fullmatch(name))
        self.remote.delete(name for name in names if not _MANIFEST.fullmatch(name))

    def _list_remote_files(self, top_names: Sequence[str]) -> dict[str, Stamp | None]:
        return {name: stamp for name, stamp in self.remote.listing().items() if name.partition("/")[0] in top_names}

    def _list_local_files(self) -> Iterator[Path]:
        for name in self._top_names:
            top = self.remote.copy / name
            yield from (path for path in (top, *top.rglob("*")) if path.is_file() and not path.name.startswith("."))


def _keep_as_it_is(source: Path, target: Path) -> None:
    """A file of tensors is only ever replaced or deleted, so a link keeps it. Others may change in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        return
    if _is_tensor_file(source.name):
        os.link(source, target)
    else:
        shutil.copyfile(source, target)


def pull(remote: Remote, with_tensors: bool) -> None:
    """Make the copy equal the bucket. Without `with_tensors`, tensors are left for `Mirror.fetch`."""
    listing = {name: stamp for name, stamp in remote.listing().items() if not Path(name).name.startswith(".")}
    listing.pop("", None)
    # A record can change within the second that a bucket's times resolve, and keep its size.
    records = {name: stamp for name, stamp in listing.items() if name.endswith((".json", ".yaml", ".db"))}
    maybe_stale = {name: stamp for name, stamp in records.items() if Stamp.of(remote.copy / name) == stamp}
    remote.update_copy(listing, lambda name: with_tensors or not _is_tensor_file(name))
    remote.download(maybe_stale)
    for name in listing:
        if Path(name).name == SECRET_FILE:  # a bucket keeps no file modes
            (remote.copy / name).chmod(OWNER_ONLY)


def is_in_use(copy: Path) -> bool:
    """Return whether a process on this machine writes to the copy, which is then newer than the bucket."""
    folders = (folder for folder in (copy, *copy.parents) if (folder / ownership.DRIVER_LOCK).exists())
    return any(map(ownership.has_live_driver, folders))
