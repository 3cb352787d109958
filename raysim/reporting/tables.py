"""Tables in a terminal."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import rich.box
import rich.table
from rich.console import Console
from rich.live import Live
from rich.text import Text

from raysim.core.terminal import show
from raysim.reporting.pages import Table

_UNSETTLED = ("running", "waiting")


def as_rich(table: Table) -> rich.table.Table:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    shown.caption = Text(table.caption, justify="left") if table.caption else None
    for title in table.header:
        shown.add_column(Text(title), overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(cell, style="bold green" if row[1:2] == ["best"] else "") for cell in row))
    return shown


def print_table(table: Table) -> None:
    console = Console()
    console = Console(width=None if console.is_terminal else 250)
    with console.capture() as drawn:
        console.print(as_rich(table))
    show(drawn.get().removesuffix("\n"))


def can_update_in_place() -> bool:
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


class LiveTable:
    """On a terminal, a table that updates in place. Elsewhere each row is printed once it is settled.

    A row's first cell names it, and its second is its status.
    """

    def __init__(self, build: Callable[[], Table], enabled: bool) -> None:
        self._build, self._console = build, Console(stderr=True)
        is_live = can_update_in_place()
        self._prints_lines = enabled and not is_live
        self._live = None
        if enabled and is_live:
            self._live = Live(console=self._console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty())
        self._printed: set[str] = set()
        self._widths: list[int] = []

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        self.refresh()
        return self

    def __exit__(self, *_: object) -> None:
        self.refresh()
        if self._live:
            self._live.update(as_rich(self._build()))
            self._live.stop()

    def refresh(self) -> None:
        if self._live:
            table = self._build()
            # Where not all rows fit: those at work, then the best, then the latest.
            urgency = {"running": 0, "best": 1, "waiting": 3}
            places = sorted(range(len(table.rows)), key=lambda at: (urgency.get(table.rows[at][1], 2), -at))
            shown = sorted(places[: max(self._console.height - 6, 3)])
            self._live.update(as_rich(replace(table, rows=[table.rows[at] for at in shown])))
        elif self._prints_lines:
            self._print_settled(self._build())

    def _print_settled(self, table: Table) -> None:
        rows = [row for row in table.rows if row[1] not in _UNSETTLED and row[0] not in self._printed]
        self._printed |= {row[0] for row in rows}
        if not self._widths:
            self._widths = [max(9, *map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
            rows.insert(0, table.header)
        for row in rows:
            line = "  ".join(cell.ljust(width) for cell, width in zip(row, self._widths, strict=True))
            print(line.rstrip(), file=sys.stderr, flush=True)
