"""Telling a JSON file with an object for each row from LEAF's, which is one object."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lzma": lzma.open}
_SAMPLE_BYTES = 1 << 20
# An array of objects, or an object on the line after another. Within one document a comma would stand between them.
_ROWS = re.compile(rb"\A[^\[{]*\[\s*\{|\}[ \t\r]*\n\s*\{")


def has_rows(path: Path) -> bool:
    """Return whether a `.json` file is an array, or JSON Lines. Its reader says what is wrong with a damaged one."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            start = file.read(_SAMPLE_BYTES)
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        return False
    return bool(_ROWS.search(start.replace(b"\0", b"")))  # UTF-16 has a zero beside each of these characters
