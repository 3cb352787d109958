"""Who may write to a directory: one driver, and of its coordinators only the newest."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raysim.core.errors import ConfigError, RaysimError

DRIVER_LOCK = ".driver.lock"
WRITER_LOCK = ".writer.lock"
GENERATION = ".generation"
"""The file with the token of whoever may write now."""


@contextmanager
def holding_driver_lock(folder: Path) -> Iterator[None]:
    """Hold a folder's driver lock. It ends with its process, so a killed run can be resumed at once."""
    lock = FileLock(folder / DRIVER_LOCK)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise ConfigError(f"{folder} is in use by another raysim process.") from None
    try:
        yield
    finally:
        lock.release()


def has_live_driver(folder: Path) -> bool:
    """Return whether a live process holds the folder's driver lock."""
    try:
        with FileLock(folder / DRIVER_LOCK, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only folder
        return False


@dataclass(frozen=True)
class Generation:
    """A coordinator's right to write. It ends when the next generation begins."""

    folder: Path
    token: str
    is_with_driver: bool = False
    """Whether this is the driver's own object, and not a copy that was sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Generation, (self.folder, self.token)

    @classmethod
    def begin(cls, folder: Path) -> "Generation":
        """Begin a new generation, which shuts out all earlier ones. The caller must hold the driver's lock."""
        token = uuid.uuid4().hex
        path = folder / GENERATION
        # Overwriting in place needs no free space.
        with FileLock(folder / WRITER_LOCK), path.open("r+" if path.exists() else "w") as file:
            file.write(token)
        return cls(folder, token, is_with_driver=True)

    @cached_property
    def _writer_lock(self) -> FileLock:
        return FileLock(self.folder / WRITER_LOCK)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock, provided that no newer generation has begun.

        The driver's own process needs no such lock: no generation can begin while it holds the driver's.
        """
        with nullcontext() if self.is_with_driver else self._writer_lock:
            if (self.folder / GENERATION).read_text() != self.token:
                raise RaysimError(f"a newer coordinator has taken over {self.folder}.")
            yield
