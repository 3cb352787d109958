"""The coordinator's writes to a run directory, in an order that survives a crash at any point."""

import tempfile
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from raysim.core.errors import DataError
from raysim.core.weights import Weights
from raysim.runs.best_state import BestState
from raysim.runs.checkpoints import Checkpoint, Checkpoints
from raysim.runs.client_store import VALUE_KINDS, ClientStore, ValueKind
from raysim.runs.directory import RunDirectory
from raysim.runs.metrics_log import Row
from raysim.runs.ownership import Generation


class Journal:
    """The coordinator's only access to the run directory. Each write fails once a newer coordinator has begun.

    A `template` is the checkpoint of round 0, from which the dataclasses in stored state are rebuilt.
    """

    def __init__(self, generation: Generation) -> None:
        directory = RunDirectory(generation.folder)
        self._directory = directory
        self._writing = generation.writing
        self._metrics = directory.metrics
        self._checkpoints = Checkpoints(directory.checkpoints)
        self._clients = ClientStore(directory.client_state)
        self._best_state = BestState(directory)

    def restore(self, template: Checkpoint) -> tuple[Checkpoint | None, list[str]]:
        """Go back to the newest intact checkpoint. Return it, if there is one, and what was wrong with newer ones."""
        with self._writing():
            checkpoint, problems = self._load_newest_intact(template)
            if problems and not checkpoint:
                raise DataError(f"no checkpoint can be resumed: {' '.join(problems)}")
            self._drop_after(checkpoint.round if checkpoint else -1)
        return checkpoint, problems

    def start_over(self) -> None:
        """Delete all that the rounds have stored, so that they can run again."""
        with self._writing():
            self._clients.open_at(-1)
            self._drop_after(-1)

    def read_client_values(
        self, clients: list[int], kinds: tuple[ValueKind, ...] = VALUE_KINDS
    ) -> dict[int, dict[str, np.ndarray]]:
        """Return the encoded values of the clients that have any, by client and kind. Staged values count."""
        values: dict[int, dict[str, np.ndarray]] = {}
        for client, kind in product(clients, kinds):
            content = self._clients.read(kind, client)
            if content is not None:
                values.setdefault(client, {})[kind] = np.frombuffer(content, np.uint8)
        return values

    def read_committed_value(self, kind: ValueKind, client: int) -> bytes | None:
        """Return a client's encoded value as the last complete round left it, or None if it has none."""
        return self._clients.read_committed(kind, client)

    def write_pending_client_values(self, kind: ValueKind, round_number: int, values: dict[int, Any]) -> None:
        """Stage encoded values, by client. They count once `commit_clients` is called."""
        if values:
            with self._writing():
                for client, content in values.items():
                    self._clients.write(kind, client, round_number, content)

    def discard_staged_clients(self) -> None:
        """Forget what an unfinished attempt at a round has stored for clients. Call this before each attempt."""
        if self._clients.has_staged:
            with self._writing():
                self._clients.discard_staged()

    def commit_clients(self) -> None:
        """Make the values that this round has staged count."""
        if self._clients.has_staged:
            with self._writing():
                self._clients.commit()

    def open_scratch_file(self) -> BinaryIO:
        """Open a temporary file on the run's disk. It has no name, so no crash leaves it behind."""
        return tempfile.TemporaryFile(dir=self._directory.path)

    def rows(self) -> list[Row]:
        """Return the metrics of all recorded rounds."""
        return self._metrics.read()

    def count_event(self, name: str) -> None:
        with self._writing():
            self._directory.count_event(name)

    def set_flag(self, name: str) -> None:
        """Note in `run.json` a fact that shows only as the run goes on."""
        if not self._directory.record().get(name):
            with self._writing():
                self._directory.update_record(**{name: True})

    def record(self, row: Row, snapshot: Tensor | None, best: Weights | None = None) -> None:
        """Append a round's metrics, after its snapshot and its best weights where it has those."""
        with self._writing():
            if best:
                self._checkpoints.save_best(row["round"], best)
            if snapshot is not None:
                self._checkpoints.save_snapshot(row["round"], snapshot)
            self._metrics.append(row)

    def keep_best_state(self, checkpoint: Checkpoint, template: Checkpoint) -> None:
        """Keep a best round's state. Call this before `record`, so that the metrics never name one without it."""
        with self._writing():
            self._best_state.save(checkpoint, template, self._clients)

    def drop_unneeded_bests(self, improvements: list[int]) -> None:
        """Delete the best models that neither the run nor a resume from a kept checkpoint needs.

        `improvements` are the rounds that set a new best.
        """
        with self._writing():
            needed = {improvements[-1]}
            for checkpoint_round in self._checkpoints.rounds():
                needed.add(max((best for best in improvements if best <= checkpoint_round), default=-1))
            self._checkpoints.keep_only_best(needed)
            self._best_state.keep_only(needed)

    def amend_last_row(self, changes: Row) -> Row:
        """Add to the metrics of the last recorded round, and return them all."""
        with self._writing():
            *rows, last = self._metrics.read()
            self._metrics.rewrite([*rows, last | changes])
        return last | changes

    def checkpoint(self, checkpoint: Checkpoint, template: Checkpoint, keep: int | str) -> None:
        """Make all rounds so far survive a crash. `keep` is the number of checkpoints to keep, or `all`."""
        with self._writing():
            if not self._checkpoints.rounds():  # a trial's run has not flushed these yet
                self._directory.flush_record()
            self._metrics.sync()
            self._clients.sync()
            self._checkpoints.save(checkpoint, template.state, self._clients.checksums, template)
            self._clients.drop_replaced()
            if isinstance(keep, int):
                self._checkpoints.keep_newest(keep)

    def _drop_after(self, last_round: int) -> None:
        self._checkpoints.drop_after(last_round)
        self._clients.drop_unused()
        self._best_state.drop_after(last_round)
        self._metrics.keep_first(last_round + 1)

    def _load_newest_intact(self, template: Checkpoint) -> tuple[Checkpoint | None, list[str]]:
        problems: list[str] = []
        for round_number in reversed(self._checkpoints.rounds()):
            try:
                return self._load_intact(round_number, template), problems
            except DataError as problem:
                problems.append(str(problem))
        return None, problems

    def _load_intact(self, round_number: int, template: Checkpoint) -> Checkpoint:
        """Load a checkpoint and open the client store at it. Raise a `DataError` if anything of it is lost."""
        checkpoint = self._checkpoints.load(round_number, template.state, template)
        self._clients.open_at(round_number)
        if not self._checkpoints.matches_clients(round_number, self._clients.checksums):
            raise DataError(
                f"Client state of round {round_number} is missing from {self._checkpoints.folder}, or damaged."
            )
        if self._metrics.count() <= round_number:
            raise DataError(f"{self._metrics.path} ends before round {round_number}.")
        return checkpoint
