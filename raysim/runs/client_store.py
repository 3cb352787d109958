"""What is kept for each client between rounds, on disk.

Each value is one file, named by kind, client and the round that wrote it, and is never changed once that round is
complete. A checkpoint therefore only has to flush the new files, and going back to one only to delete later ones.
Most values are replaced before a checkpoint needs them, so new ones wait in memory, as far as a budget allows.
"""

import hashlib
import os
import re
import zlib
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from raysim.core.errors import DataError
from raysim.core.files import write_atomically

ValueKind = Literal["state", "reply", "stage", "optimizer"]
"""Whose value it is: the method's state, the server's last reply, the stages' state, or the kept optimizers'."""
VALUE_KINDS: tuple[ValueKind, ...] = get_args(ValueKind)

MEMORY_BYTES = 32 << 20
"""New values wait in memory until they take so much. Further ones are written at once."""

# These are plain tuples, since the stored checksums are of their `repr`.
_Key = tuple[str, int]  # the kind and the client
_Version = tuple[int, int]  # the round that wrote the file, and its size

_FILE_NAME = re.compile(r"(?P<kind>state|reply|stage|optimizer)-(?P<client>\d+)-round-(?P<round>\d+)\.safetensors")


class _StoredFile(NamedTuple):
    round: int
    key: _Key
    path: Path


class ClientStore:
    """The clients' values. A value is staged by `write`, counts after `commit`, and survives a crash after `sync`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._staged: dict[_Key, _Version] = {}
        self._committed: dict[_Key, _Version] = {}
        # The keys that have changed since the last checkpoint, each with the version that this checkpoint still needs.
        self._unsaved: dict[_Key, _Version | None] = {}
        # The values that have no file yet, by their key and round.
        self._unwritten: dict[tuple[_Key, int], bytes] = {}
        self._unwritten_bytes = 0
        # Each checksum is the XOR of one hash for each file, so a change to a file costs the same in any population.
        self._listing_checksum = 0
        self._content_checksum = 0
        self._content_hashes: dict[_Key, int] = {}  # as of the last `sync`

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    @property
    def checksums(self) -> dict[str, int]:
        """The checksums of the committed files' names and sizes, and of their content. They show loss and damage."""
        return {"clients_checksum": self._listing_checksum, "clients_content": self._content_checksum}

    def read(self, kind: ValueKind, client: int) -> bytes | None:
        """Return a client's staged value, or else its committed one, or None if it has neither."""
        key = (kind, client)
        version = self._staged.get(key) or self._committed.get(key)
        if version is None:
            return None
        return self._read_version(key, version)

    def read_committed(self, kind: ValueKind, client: int) -> bytes | None:
        """Return a client's committed value, or None if it has none."""
        version = self._committed.get((kind, client))
        return None if version is None else self._read_version((kind, client), version)

    def write(self, kind: ValueKind, client: int, round_number: int, content: bytes) -> None:
        """Stage a value. The committed one stays, so that the round can be repeated after `discard_staged`."""
        key = (kind, client)
        if key in self._staged:
            self._delete_version(key, self._staged.pop(key))
        if self._unwritten_bytes + len(content) <= MEMORY_BYTES:
            self._unwritten[key, round_number] = bytes(content)  # a copy, where it is a view of a larger message
            self._unwritten_bytes += len(content)
        else:
            self._write_file(key, round_number, content)
        self._staged[key] = (round_number, len(content))

    def discard_staged(self) -> None:
        for key, version in self._staged.items():
            self._delete_version(key, version)
        self._staged.clear()

    def commit(self) -> None:
        """Make the staged values count, and delete the files that they replace, unless a checkpoint needs those."""
        for key, version in self._staged.items():
            previous = self._committed.get(key)
            if key not in self._unsaved:
                self._unsaved[key] = previous
            elif previous:
                self._delete_version(key, previous)
            self._set_committed(key, version)
        self._staged.clear()

    def sync(self) -> None:
        """Flush the new values to disk, and update the checksums. Call this before writing a checkpoint."""
        for (key, round_number), content in self._unwritten.items():
            self._write_file(key, round_number, content)
        self._unwritten.clear()
        self._unwritten_bytes = 0
        for key in self._unsaved:
            with self._get_committed_path(key).open("r+b") as file:
                os.fsync(file.fileno())
                self._set_content_hash(key, file.read())

    def drop_replaced(self) -> None:
        """Delete the files that only the previous checkpoint needed. Call this after writing a checkpoint."""
        for key, replaced in self._unsaved.items():
            if replaced:
                self._delete_version(key, replaced)
        self._unsaved.clear()

    def open_at(self, round_number: int) -> None:
        """See the store as it was after a round. No file is changed."""
        self._committed = {}
        self._unsaved = {}
        self._content_hashes = {}
        self._listing_checksum = 0
        self._content_checksum = 0
        for file in self._list_files():
            if file.round <= round_number:
                self._set_committed(file.key, (file.round, file.path.stat().st_size))
        for key in self._committed:
            self._set_content_hash(key, self._get_committed_path(key).read_bytes())

    def drop_unused(self) -> None:
        """Delete every file that holds no committed value, such as those of the rounds after `open_at`'s."""
        for file in self._list_files():
            if file.key not in self._committed or file.path != self._get_committed_path(file.key):
                file.path.unlink()

    def copy_states_from(self, other: "ClientStore") -> None:
        """Add another store's committed files of the method's states and replies, unless they are here already."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for key, version in other._committed.items():
            kind, _ = key
            round_number, _ = version
            path = self._make_path(key, round_number)
            if kind in ("state", "reply") and not path.exists():
                write_atomically(path, other._read_version(key, version))

    def keep_as_of(self, rounds: set[int]) -> None:
        """Delete the files that `open_at` needs for none of these rounds."""
        files = self._list_files()
        needed: set[Path] = set()
        for round_number in rounds:
            latest = {file.key: file.path for file in files if file.round <= round_number}
            needed.update(latest.values())
        for file in files:
            if file.path not in needed:
                file.path.unlink()

    def _read_version(self, key: _Key, version: _Version) -> bytes:
        round_number, _ = version
        if (key, round_number) in self._unwritten:
            return self._unwritten[key, round_number]
        path = self._make_path(key, round_number)
        try:
            return path.read_bytes()
        except FileNotFoundError:
            raise DataError(f"{path} has disappeared.") from None

    def _write_file(self, key: _Key, round_number: int, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._make_path(key, round_number).write_bytes(content)

    def _delete_version(self, key: _Key, version: _Version) -> None:
        round_number, size = version
        if self._unwritten.pop((key, round_number), None) is None:
            self._make_path(key, round_number).unlink(missing_ok=True)
        else:
            self._unwritten_bytes -= size

    def _list_files(self) -> list[_StoredFile]:
        """Return the folder's files, oldest round first."""
        files = []
        for path in self._folder.glob("*"):
            if match := _FILE_NAME.fullmatch(path.name):
                key = (match["kind"], int(match["client"]))
                files.append(_StoredFile(int(match["round"]), key, path))
        return sorted(files)

    def _set_committed(self, key: _Key, version: _Version) -> None:
        if key in self._committed:
            self._listing_checksum ^= _hash_entry(key, self._committed[key])
        self._listing_checksum ^= _hash_entry(key, version)
        self._committed[key] = version

    def _set_content_hash(self, key: _Key, content: bytes) -> None:
        content_hash = _hash_entry(key, zlib.crc32(content))
        self._content_checksum ^= self._content_hashes.get(key, 0) ^ content_hash
        self._content_hashes[key] = content_hash

    def _get_committed_path(self, key: _Key) -> Path:
        round_number, _ = self._committed[key]
        return self._make_path(key, round_number)

    def _make_path(self, key: _Key, round_number: int) -> Path:
        kind, client = key
        return self._folder / f"{kind}-{client}-round-{round_number}.safetensors"


def _hash_entry(key: _Key, value: _Version | int) -> int:
    return int.from_bytes(hashlib.blake2b(repr((key, value)).encode(), digest_size=6).digest())
