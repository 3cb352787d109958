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
from raysim.core.files import restore_bucket_addresses
from raysim.core.metric_names import BUILT_IN
from raysim.core.terminal import print_line
from raysim.reporting.formatting import format_number, spell_metric
from raysim.runs.guarantee import Guarantee
from raysim.runs.metrics_log import Row

QUIET_SECONDS = 30
"""Without a terminal, a line is printed at least this often."""
_MAX_OPTIONAL_METRICS = 2


class _NoticeHandler(logging.Handler):
    """Prints each notice as a plain line."""

    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a live bar redirects it to keep its place.
        print_line(restore_bucket_addresses(record.getMessage()), sys.stderr)


@contextmanager
def showing_notices(enabled: bool) -> Iterator[None]:
    """Show raysim's information too, and not only its warnings, unless the caller has set up logging."""
    logger = logging.getLogger("raysim")
    if not enabled or logger.hasHandlers():
        yield
        return
    handler = _NoticeHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def describe_test_metrics(row: Row, main_metric: str = "accuracy") -> str:
    """Return the main test metrics of an evaluated round as one line."""
    keys = dict.fromkeys([f"test_{main_metric}", "test_accuracy"])
    phrases = [f"{spell_metric(key)} {format_number(row[key], key)}" for key in keys if row.get(key) is not None]
    phrases.append("test loss not finite" if row["test_loss"] is None else f"test loss {row['test_loss']:.4g}")
    optional = [name for name in BUILT_IN if row.get(f"test_{name}") is not None]
    phrases += [f"{name} {row[f'test_{name}']:.3f}" for name in optional[:_MAX_OPTIONAL_METRICS]]
    if row.get("test_forgetting") is not None:
        phrases.append(f"forgetting {format_number(row['test_forgetting'], 'forgetting')}")
    if row.get("test_perplexity") is not None:
        phrases.append(f"perplexity {row['test_perplexity']:,.1f}")
    return ", ".join([*phrases, *_describe_other_models(row, main_metric)])


def _describe_other_models(row: Row, metric: str) -> Iterator[str]:
    """Yield the main test metric of each model that a method evaluates beside the global one."""
    for key, value in row.items():
        model = key.removesuffix(f"_test_{metric}")
        # `own_test_accuracy` is the global model's again, on the clients' own test examples.
        if model in (key, "own") or value is None:
            continue
        name = "personal models" if model == "personal" else f"{model.replace('_', ' ')} model"
        name = name.replace(" alone model", " alone")
        yield f"{name} {format_number(value, metric)}"


class CountProgress:
    """Shows how many of a known number of steps are done. Use it in a `with` block."""

    def __init__(self, unit: str, total: int, enabled: bool) -> None:
        console = Console(stderr=True)
        self._unit = unit
        self._total = total
        self._done = 0
        self._last_line_time = time.monotonic()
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
        """Count more steps as done. Without a `text`, the bar keeps the one that it has."""
        if not self._done:
            self._bar.update(self._task, description="")  # which clears "starting"
        self._done += count
        self._bar.update(self._task, completed=self._done, description=text or None)
        if self._prints_lines and (text or time.monotonic() - self._last_line_time > QUIET_SECONDS):
            print_line(f"{self._unit} {self._done}/{self._total}  {text or ''}".rstrip(), sys.stderr)
            self._last_line_time = time.monotonic()


class RoundProgress(CountProgress):
    """Shows a run's rounds, with the test metrics of the last one that was evaluated."""

    def __init__(self, rounds: int, enabled: bool, privacy: PrivacyConfig, main_metric: str) -> None:
        super().__init__("round", rounds, enabled)
        self._privacy = privacy
        self._main_metric = main_metric

    def show(self, round_number: int, row: Row | None) -> None:
        """Show that a round is done. `row` is None for the round that a resumed run starts from."""
        self.advance(round_number - self._done, self._describe_round(row))

    def _describe_round(self, row: Row | None) -> str | None:
        if row is None:
            return "resumed"
        if "test_loss" not in row:
            return None
        text = describe_test_metrics(row, self._main_metric)
        if self._privacy.is_on and row.get("epsilon") is not None:
            text += f", {Guarantee.of(self._privacy, row['epsilon']).describe()}"
        return text
