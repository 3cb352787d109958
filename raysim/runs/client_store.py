"""What is kept for each client between rounds, on disk.

Each value is one file, named by kind, client and the round that wrote it, and is never changed. A
checkpoint therefore only has to flush the new files, and going back to one only to delete later ones.
"""

import hashlib
import os
import re
import zlib
from pathlib import Path
from typing import Literal, get_args

from raysim.core.errors import DataError
from raysim.core.files import write_atomically

Kind = Literal["state", "reply", "stage"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Key = tuple[str, int]

_NAME = re.compile(r"(state|reply|stage)-(\d+)-round-(\d+)\.safetensors")


class ClientStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[Key, tuple[int, int]] = {}  # the round, and the file's size
        self._unsaved: dict[Key, Path | None] = {}  # changed since the checkpoint, with the file it needs
        self._staged: dict[Key, tuple[int, int]] = {}
        self._checksum = 0
        self._marks: dict[Key, int] = {}  # of the files' content, as of the last `sync`
        self._content = 0

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    @property
    def checksums(self) -> dict[str, int]:
        """Of the names and sizes of the current files, and of their content, so that loss and damage are noticed."""
        return {"clients_checksum": self._checksum, "clients_content": self._content}

    def read(self, kind: Kind, client: int) -> bytes | None:
        if (kind, client) not in self._latest:
            return None
        path = self._path((kind, client))
        try:
            return path.read_bytes()
        except FileNotFoundError:
            raise DataError(f"{path} has disappeared.") from None

    def write(self, kind: Kind, client: int, round_number: int, content: bytes) -> None:
        """`read` gives the value from before until `commit`, so a round can be repeated."""
        self._folder.mkdir(exist_ok=True)
        self._file((kind, client), round_number).write_bytes(content)
        self._staged[kind, client] = (round_number, len(content))

    def commit(self) -> None:
        for key, (round_number, size) in self._staged.items():
            previous = self._path(key) if key in self._latest else None
            if previous and key in self._unsaved:
                previous.unlink()
            self._unsaved.setdefault(key, previous)
            self._note(key, round_number, size)
        self._staged.clear()

    def sync(self) -> None:
        """Call before writing a checkpoint."""
        for key in self._unsaved:
            with self._path(key).open("r+b") as file:
                os.fsync(file.fileno())
                self._mark(key, file.read())

    def drop_replaced(self) -> None:
        """Call after writing a checkpoint."""
        for replaced in filter(None, self._unsaved.values()):
            replaced.unlink()
        self._unsaved.clear()

    def open_at(self, round_number: int) -> None:
        """See the store as it was after that round. No file is touched."""
        self._latest, self._unsaved, self._checksum = {}, {}, 0
        for written, key, path in sorted(self._files()):
            if written <= round_number:
                self._note(key, written, path.stat().st_size)
        self._marks, self._content = {}, 0
        for key in self._latest:
            self._mark(key, self._path(key).read_bytes())

    def drop_unseen(self) -> None:
        for _, key, path in self._files():
            if key not in self._latest or path != self._path(key):
                path.unlink()

    def copy_states_from(self, other: "ClientStore") -> None:
        """Add another store's current files of the method's states and replies, unless they are here already."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for key in other._latest:
            source = other._path(key)
            if key[0] != "stage" and not (self._folder / source.name).exists():
                write_atomically(self._folder / source.name, source.read_bytes())

    def keep_as_of(self, rounds: set[int]) -> None:
        """Delete the files that `open_at` needs for none of these rounds."""
        files = sorted(self._files())
        needed: set[Path] = set()
        for round_number in rounds:
            latest = {key: path for written, key, path in files if written <= round_number}
            needed.update(latest.values())
        for _, _, path in files:
            if path not in needed:
                path.unlink()

    def _files(self) -> list[tuple[int, Key, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("*"))
        return [(int(match[3]), (match[1], int(match[2])), path) for match, path in matches if match]

    def _note(self, key: Key, round_number: int, size: int) -> None:
        for entry in filter(None, (self._latest.get(key), (round_number, size))):
            self._checksum ^= int.from_bytes(hashlib.blake2b(repr((key, entry)).encode(), digest_size=6).digest())
        self._latest[key] = (round_number, size)

    def _mark(self, key: Key, content: bytes) -> None:
        mark = int.from_bytes(hashlib.blake2b(repr((key, zlib.crc32(content))).encode(), digest_size=6).digest())
        self._content ^= self._marks.get(key, 0) ^ mark
        self._marks[key] = mark

    def _path(self, key: Key) -> Path:
        return self._file(key, self._latest[key][0])

    def _file(self, key: Key, round_number: int) -> Path:
        return self._folder / f"{key[0]}-{key[1]}-round-{round_number}.safetensors"
