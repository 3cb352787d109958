"""What every reader gives: Arrow tables by split, streamed in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa


@dataclass(frozen=True)
class Part:
    """One file's rows."""

    origin: str
    """How messages name the file."""
    schema: pa.Schema
    batches: Callable[[Sequence[str]], Iterator[pa.RecordBatch]]
    """Streams the named columns."""
    digest: Callable[[], str]
    """Changes whenever the content does."""
    files: Sequence[Path] = ()
    """What it is read from."""


@dataclass(frozen=True)
class Source:
    splits: dict[str, list[Part]]
    """`train`, and `validation` and `test` where the source has them."""
    pixel_max: int = 255

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.splits.values() for part in parts]
