"""Opening files that may be compressed or cut off, within limits."""

import bz2
import codecs
import functools
import gzip
import hashlib
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.files import UNICODE, encoding_of
from raysim.core.notices import notify
from raysim.data.readers.remembered import remembered
from raysim.storage.tables import SettingNeededError

# Real data packs 3 to 50 times. gzip's own limit is about 1,000.
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 128 << 20
_MAX_LINE_CHARACTERS = 16 << 20
_HASHED_BYTES = 64 << 20
_ENCODING_SAMPLE_BYTES = 32 << 20
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\x00\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


def check_expansion(origin: object, packed: int, unpacked: int) -> None:
    if unpacked > FREE_EXPANSION_BYTES + MAX_EXPANSION * packed:
        raise DataError(
            f"{origin} unpacks to more than {MAX_EXPANSION} times its size, which is over the limit. "
            "If that is right, store it without compression."
        )


class _Unpacking(io.RawIOBase):
    def __init__(self, path: Path, packed: IO[bytes], unpacked: IO[bytes]) -> None:
        self._path, self._packed, self._unpacked = path, packed, unpacked

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._unpacked.read(min(len(buffer), 1 << 20))
        check_expansion(self._path, self._packed.tell(), self._unpacked.tell())
        buffer[: len(piece)] = piece
        return len(piece)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
            yield io.BufferedReader(_Unpacking(path, file, opener(file)), 1 << 20) if opener else file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is cut off or damaged: {error}.") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from None


def check_unpacked_size(path: Path) -> None:
    """Unpacking is many times quicker than parsing, so a file that is over the limit is refused before that."""
    with open_bytes(path) as file:
        while isinstance(file.raw, _Unpacking) and file.read(1 << 20):
            pass


def find_encoding(path: Path, data: DataConfig) -> str:
    """Return `data.encoding`, or else the encoding that the start of the file is in."""
    if data.encoding:
        return data.encoding
    with open_bytes(path) as file:
        start = file.read(_ENCODING_SAMPLE_BYTES)
    if b"\0" not in start:
        with suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(start, final=len(start) < _ENCODING_SAMPLE_BYTES)
            return "utf-8"
    encoding = str(remembered(f"encoding {hashlib.sha256(start).hexdigest()}", lambda: encoding_of(start)))
    if encoding not in UNICODE:
        notify(f"{path.name} is read as {encoding}. If its words come out garbled, set data.encoding or use UTF-8.")
    return encoding


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(
                file, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding, newline=""
            )
    except UnicodeError as error:
        raise SettingNeededError(
            f"{path} is not all in the encoding {encoding}.",
            f"Set data.encoding. The cause: {error}.",
            f"Save it as UTF-8. The cause: {error}.",
        ) from None


@contextmanager
def open_lines(path: Path, encoding: str) -> Iterator[Iterator[str]]:
    """Open a file as its lines, of which an overlong one comes in pieces."""
    with open_text(path, encoding) as file:
        yield iter(functools.partial(file.readline, _MAX_LINE_CHARACTERS), "")


def digest_of(files: Sequence[Path], *options: object) -> Callable[[], str]:
    """By content where that is quick, and otherwise by names, sizes and times."""

    @functools.cache
    def digest() -> str:
        stats = [file.stat() for file in files]
        total = hashlib.sha256(repr(options).encode())
        if len(files) > 100 or sum(status.st_size for status in stats) > _HASHED_BYTES:
            marks = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in zip(files, stats, strict=True)]
            total.update(repr(marks).encode())
        else:
            for file in files:
                total.update(hashlib.sha256(file.read_bytes()).digest())
        return total.hexdigest()

    return digest
