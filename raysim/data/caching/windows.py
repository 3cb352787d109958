"""The later windows of long texts. They follow the splits in the cache, so that each row of the source is one row."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from raysim.data.encoding.text import targets_in

WINDOWS_FILE = "windows.npy"
"""For each later window: the row of its text, and how many of its tokens are predicted."""


class WindowWriter:
    def __init__(self, folder: Path, content: Any) -> None:
        """`content` is the hash that becomes the data's fingerprint."""
        self._folder = folder
        self._content = content
        self._spool: Any = None
        self._entries: list[np.ndarray] = []

    def add(self, sources: np.ndarray, windows: np.ndarray) -> None:
        if not len(sources):
            return
        self._spool = self._spool or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (append_to closes it)
        self._spool.write(windows.tobytes())
        self._content.update(sources.tobytes() + windows.tobytes())
        self._entries.append(np.stack([sources, targets_in(windows)], axis=1))

    def append_to(self, inputs: BinaryIO) -> int:
        """Write the windows after the splits' rows, and return how many they are."""
        if not self._spool:
            return 0
        with self._spool:
            self._spool.seek(0)
            shutil.copyfileobj(self._spool, inputs)
        entries = np.concatenate(self._entries)
        np.save(self._folder / WINDOWS_FILE, entries)
        return len(entries)
