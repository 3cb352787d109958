"""Waiting for a bucket or a tracker that is down.

A service that has never answered is refused at once, since its address may be wrong. Work that has begun waits.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from raysim.core.errors import StorageError

log = logging.getLogger("raysim")

PATIENCE_SECONDS = 1800
"""How long work waits where it cannot go on without the service. In the background, it tries for as long as it runs."""
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 20.0

Result = TypeVar("Result")
_state = threading.local()


class OutageError(StorageError):
    """A service does not answer, or says that it is unavailable."""


@contextmanager
def waiting_out_outages(waits: bool = True) -> Iterator[None]:
    """Have `call_patiently` wait in this block, on this thread."""
    before = is_patient()
    set_patient(waits)
    try:
        yield
    finally:
        set_patient(before)


def set_patient(waits: bool) -> None:
    _state.waits = waits


def is_patient() -> bool:
    return bool(getattr(_state, "waits", False))


def call_patiently(action: Callable[[], Result]) -> Result:
    """Return what an action returns. Under `waiting_out_outages`, repeat it while it raises `OutageError`."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    pauses = enumerate(iterate_pauses())
    while True:
        try:
            return action()
        except OutageError as error:
            if not is_patient() or time.monotonic() > give_up_at:
                raise
            failures, pause = next(pauses)
            if not failures:
                log.warning("%s Waiting for it, for up to %d minutes.", error, PATIENCE_SECONDS // 60)
            time.sleep(pause)


def iterate_pauses() -> Iterator[float]:
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


class BackgroundSender:
    """Calls `send` on a thread whenever it is woken, and again and again through an outage.

    `send` must pass on all that is still unsent.
    """

    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._has_work = threading.Event()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self.error: BaseException | None = None
        """What has ended the sending, if that was no outage."""

    def wake(self) -> None:
        self._has_work.set()

    def stop(self, seconds: float | None = None) -> bool:
        """Begin no further call, and wait so long for one that is under way. Return whether none is left."""
        self._is_stopped.set()
        self._has_work.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._is_stopped.is_set():
            self._has_work.wait()
            self._has_work.clear()
            if self._is_stopped.is_set():
                return
            try:
                self._send_through_outage()
            except BaseException as error:  # the thread that owns the work reports it
                self.error = error
                return

    def _send_through_outage(self) -> None:
        for failures, pause in enumerate(iterate_pauses()):
            try:
                self._send()
            except OutageError as error:
                if not failures:
                    log.warning("%s Training goes on, and all will be sent once it is back.", error)
                if self._is_stopped.wait(pause):
                    return
            else:
                return
