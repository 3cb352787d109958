"""CUDA graphs. Work that keeps coming back is captured once, and then costs the host a single launch."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raysim.core.errors import shorten_message

log = logging.getLogger("raysim")

MAX_RECORDINGS = 512


@dataclass
class Recording:
    """A graph, and what it reads besides long-lived tensors. To replay it on other values, write them in here."""

    arguments: list[Tensor]
    draws: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    """The uniform random numbers of each dropout mask."""
    graph: torch.cuda.CUDAGraph | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.arguments, *self.draws.values()))


Work = Callable[[Recording], None]


class Replays:
    """A cache of CUDA graphs. A replay runs the very kernels of a direct call, so its results are bit-identical.

    The recordings that were used last are kept, as far as their inputs and draws fit in `most_bytes`.
    """

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._may_capture = device.type == "cuda"
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._most_bytes = most_bytes
        self._kept_bytes = 0
        self._pool: Any = None

    def run(self, key: Hashable, arguments: list[Tensor], work: Work, refresh: Work) -> None:
        """Do the work: directly the first time that `key` is seen, and by a graph from then on.

        `work` leaves its results in long-lived tensors. `refresh` renews the random numbers of an earlier call.
        """
        recording = self._recordings.get(key)
        if recording is None:
            self._run_first_time(key, Recording([argument.clone() for argument in arguments]), work)
            return
        self._recordings.move_to_end(key)
        for recorded, argument in zip(recording.arguments, arguments, strict=True):
            recorded.copy_(argument)
        refresh(recording)
        if self._may_capture and recording.graph is None:
            self._capture(recording, work)
        if recording.graph:
            recording.graph.replay()
        else:
            work(recording)

    def stop_capturing(self) -> None:
        """Call the work directly from now on, since it does something that a replay would not repeat."""
        self._may_capture = False
        for recording in self._recordings.values():
            recording.graph = None

    def _run_first_time(self, key: Hashable, recording: Recording, work: Work) -> None:
        if not self._may_capture:
            work(recording)
        elif _waits_for_device(lambda: work(recording)):
            self._may_capture = False
        if recording.nbytes > self._most_bytes:
            return
        self._recordings[key] = recording
        self._kept_bytes += recording.nbytes
        while self._kept_bytes > self._most_bytes or len(self._recordings) > MAX_RECORDINGS:
            _, oldest = self._recordings.popitem(last=False)
            self._kept_bytes -= oldest.nbytes

    def _capture(self, recording: Recording, work: Work) -> None:
        """Give a recording its graph. A capture runs nothing, so after one that fails the work can be called."""
        if not any(other.graph for other in self._recordings.values()):  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        try:
            # A capture that fails would leave its own stream as the current one.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool=self._pool):
                work(recording)
        except RuntimeError as error:
            log.warning(
                "A step could not be captured as a CUDA graph, so steps are slower. %s", shorten_message(str(error))
            )
            self.stop_capturing()
            _end_capture_of_generators()
        else:
            recording.graph = graph if self._may_capture else None


def _end_capture_of_generators() -> None:
    """After a failed capture, PyTorch's generators refuse to draw until a capture has ended properly."""
    value = torch.zeros(1, device="cuda")
    with (
        suppress(RuntimeError),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        value.add_(1)


def _waits_for_device(work: Callable[[], None]) -> bool:
    """Do the work, and return whether the host had to wait for the device, which a graph cannot capture.

    A model that makes a tensor from Python's numbers waits, for example.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
