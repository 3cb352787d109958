"""Progress and notices on stderr: a live bar on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.files import with_addresses
from raysim.core.metric_names import BUILT_IN
from raysim.core.terminal import show
from raysim.runs.guarantee import Guarantee
from raysim.runs.metrics import Row

QUIET_SECONDS = 30


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a live bar redirects stderr to keep its place.
        show(with_addresses(record.getMessage()), sys.stderr)


@contextmanager
def showing_notices(enabled: bool) -> Iterator[None]:
    """Show raysim's information too, and not only its warnings, unless the caller has set up logging."""
    logger, handler = logging.getLogger("raysim"), _Notices()
    if not enabled or logger.hasHandlers():
        yield
        return
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def headline(row: Row) -> str:
    """The test metrics of an evaluated round, in words."""
    parts = [f"test accuracy {row['test_accuracy']:.2%}"] if row.get("test_accuracy") is not None else []
    parts.append("test loss not finite" if row["test_loss"] is None else f"test loss {row['test_loss']:.4g}")
    parts += [f"{name} {row[key]:.3f}" for name in BUILT_IN if row.get(key := f"test_{name}") is not None][:2]
    if row.get("test_perplexity") is not None:
        parts.append(f"perplexity {row['test_perplexity']:,.1f}")
    for key, name in (
        ("client_test_accuracy", "client networks"),
        ("personal_test_accuracy", "personal models"),
    ):
        if row.get(key) is not None:
            parts.append(f"{name} {row[key]:.2%}")
    return ", ".join(parts)


class CountProgress:
    def __init__(self, unit: str, total: int, enabled: bool) -> None:
        console = Console(stderr=True)
        self._unit, self._total, self._done, self._last_line = unit, total, 0, time.monotonic()
        self._prints_lines = enabled and not (console.is_terminal or console.is_jupyter)
        self._bar = Progress(
            TextColumn(unit),
            MofNCompleteColumn(),
            BarColumn(20),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
            disable=self._prints_lines or not enabled,
        )
        self._task = self._bar.add_task("starting", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, count: int, text: str | None = None) -> None:
        self._done += count
        self._bar.update(self._task, completed=self._done, description=text or ("" if self._done == count else None))
        if self._prints_lines and (text or time.monotonic() - self._last_line > QUIET_SECONDS):
            show(f"{self._unit} {self._done}/{self._total}  {text or ''}".rstrip(), sys.stderr)
            self._last_line = time.monotonic()


class RoundProgress(CountProgress):
    def __init__(self, rounds: int, enabled: bool, privacy: PrivacyConfig) -> None:
        super().__init__("round", rounds, enabled)
        self._privacy = privacy

    def show(self, round_number: int, row: Row | None) -> None:
        text = "resumed" if row is None else headline(row) if "test_loss" in row else None
        if text and row and self._privacy.is_on and row.get("epsilon") is not None:
            text += f", {Guarantee.of(self._privacy, row['epsilon']).describe()}"
        self.advance(round_number - self._done, text)
