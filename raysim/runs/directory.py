"""The files of a run, a search, a study and an attack."""

import contextlib
import itertools
import os
import re
import shutil
import time
import uuid
import zlib
from pathlib import Path
from typing import Any

from raysim.config import yaml_io
from raysim.config.schema import Config
from raysim.core.errors import DataError
from raysim.core.files import flush_file, write_atomically
from raysim.runs import mirror
from raysim.runs.metrics_log import MetricsLog
from raysim.runs.migrations.configs import migrate_run_settings
from raysim.runs.recorded_directory import FORMAT_VERSION, PathLike, RecordedDirectory
from raysim.storage.buckets import Remote, local_path

EVENTS = (
    "workers_lost",
    "workers_hung",
    "nodes_lost",
    "workers_silent",
    "jobs_retried",
    "jobs_repeated",
    "rounds_repeated",
    "coordinator_restarts",
    "out_of_memory",
)
"""The faults that a run counts."""

_ROUND_FILE = re.compile(r"round-(\d{6,})\.(json|((weights|state|parts)\.)?safetensors)")
_OTHER_RUN_FILE = re.compile(
    r"((state|reply|stage)-\d+-round-\d+|frozen|module)\.safetensors|events\.out\.tfevents\..*|\..*\.partial"
)


class RunDirectory(RecordedDirectory):
    """The files of one run."""

    KIND = "run"
    SETTINGS = "config.yaml"
    IDENTIFYING_KEY = "data_fingerprint"
    FILES = (
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model.safetensors",
        "report.html",
        "partition.json",
        "test_clients.csv",
        "personal_clients.csv",
        "test_predictions.safetensors",
        "tensorboard",
        mirror.SECRET_FILE,
    )

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.config_file = self.path / "config.yaml"
        self.model_file = self.path / "model.safetensors"
        self.partition_file = self.path / "partition.json"
        self.predictions_file = self.path / "test_predictions.safetensors"
        self.secret_file = self.path / mirror.SECRET_FILE
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.frozen_file = self.checkpoints / "frozen.safetensors"
        self.module_file = self.checkpoints / "module.safetensors"
        self.client_state = self.checkpoints / "clients"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")

    def settings(self) -> dict[str, Any]:
        """Return `config.yaml`, with the values that an older format implied."""
        return migrate_run_settings(yaml_io.read_mapping(self.config_file), self.record())

    def find_newest_checkpoint(self) -> int:
        """Return the round of the newest checkpoint, or 0 if there is none."""
        return max((number for number, path in list_round_files(self.checkpoints) if path.suffix == ".json"), default=0)

    def events(self) -> dict[str, int]:
        """Return how often each of `EVENTS` has happened."""
        return dict.fromkeys(EVENTS, 0) | dict(self.record()["events"])

    def count_event(self, name: str) -> None:
        events = self.events()
        self.update_record(events=events | {name: events[name] + 1})

    def keep_notice(self, text: str) -> None:
        """Add a notice to the record, unless it is there already."""
        notices = self.record()["notices"]
        if text not in notices:
            self.update_record(notices=[*notices, text])

    def write_tensors(self, path: Path, content: bytes) -> None:
        """Write a file outside the checkpoints, and keep its checksum in the record."""
        self.update_record(crc32=self.record().get("crc32", {}) | {path.name: zlib.crc32(content)})
        write_atomically(path, content)

    def fetch_checked(self, path: Path) -> Path:
        """Return the path of a file of `write_tensors`, after downloading it if need be, and checking it."""
        self.fetch_file(path)
        expected = self.record().get("crc32", {}).get(path.name)
        if expected is not None and path.exists() and zlib.crc32(path.read_bytes()) != expected:
            raise DataError(
                f"{path} is damaged: it is not what the run wrote. "
                "Delete it, then resume the run, which writes it again."
            )
        return path

    def flush_record(self) -> None:
        """Wait until the files that the run began with are on the disk."""
        for path in (self.record_file, self.config_file, self.partition_file):
            flush_file(path)

    def write_config(self, config: Config) -> None:
        self.write_settings(yaml_io.dump(config.to_dict()))

    def _clear_folder(self, folder: Path) -> None:
        """Delete only the files that raysim names, so that what the user has put among the checkpoints stays."""
        for path in sorted([folder, *folder.rglob("*")], reverse=True):
            if path.is_dir():
                with contextlib.suppress(OSError):  # it is not empty
                    path.rmdir()
            elif _ROUND_FILE.fullmatch(path.name) or _OTHER_RUN_FILE.fullmatch(path.name):
                path.unlink()


class ScratchRunDirectory(RunDirectory):
    """The files of a trial's run, which are deleted when it ends. They count only from its first checkpoint on."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.mirror = None

    def delete_unless_resumable(self) -> None:
        """Delete a run that has no checkpoint after round 0. Its files were never flushed, and may be damaged."""
        if self.path.exists() and not self.find_newest_checkpoint():
            shutil.rmtree(self.path)

    def _is_worth_flushing(self) -> bool:
        return self.checkpoints.exists()


class SearchDirectory(RecordedDirectory):
    """The files of one hyperparameter search."""

    KIND = "search"
    SETTINGS = "search.yaml"
    IDENTIFYING_KEY = "maximize"
    FILES = (
        "search.yaml",
        "optuna.db",
        "optuna.db-journal",
        "best.yaml",
        "trials.csv",
        "confirmations.csv",
        "report.html",
        "unfinished",
    )
    NESTED = ("unfinished",)
    CONFIRMATION_COLUMNS = ("trial", "seed", "status", "score", "mean", "rounds", "error")

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.spec_file = self.path / "search.yaml"
        self.storage = self.path / "optuna.db"
        self.best_file = self.path / "best.yaml"
        self.trials_file = self.path / "trials.csv"
        self.confirmations_file = self.path / "confirmations.csv"
        self.unfinished = self.path / "unfinished"


class StudyDirectory(RecordedDirectory):
    """The files of one study. Each cell has a folder, with its search and its runs."""

    KIND = "study"
    SETTINGS = "study.yaml"
    IDENTIFYING_KEY = "cells"
    FILES = ("study.yaml", "cells", "results.csv", "report.html", "report-files", "earlier")
    NESTED = ("cells",)

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.spec_file = self.path / "study.yaml"
        self.results_file = self.path / "results.csv"
        self.cells = self.path / "cells"
        self.earlier = self.path / "earlier"

    def holds_study(self) -> bool:
        """Return whether a study is stored here. For a bucket, that brings the working copy up to date."""
        if not self._has_raysim_record():
            return False
        open_directory(self.location)
        return True

    def read_settings_file(self) -> dict[str, Any]:
        """Return the values in `study.yaml`, or the record's copy while `switch_to` has yet to write the file."""
        record = self.record()
        if record.get("is_switching"):
            return dict(yaml_io.parse(record["settings"], str(self.record_file)))
        return super().read_settings_file()

    def switch_to(self, settings: str, **record: Any) -> None:
        """Change the settings and the cells in one write, so that no kill leaves one without the other."""
        self.update_record(**record, settings=settings, format_version=FORMAT_VERSION, is_switching=True)
        self.push()
        write_atomically(self.spec_file, settings)
        self.push()
        self.update_record(is_switching=False)
        self.push()

    def keep_earlier_version(self) -> None:
        """Copy the settings, the results and the report to `earlier/N`, before the study grows past them."""
        numbered = (self.earlier / str(number) for number in itertools.count(1))
        folder = next(path for path in numbered if not path.exists())
        folder.mkdir(parents=True)
        write_atomically(folder / self.SETTINGS, self.record().get("settings") or self.spec_file.read_bytes())
        for path in (self.results_file, self.report, *self.path.glob("report-files/*")):
            if path.is_file():
                copy = folder / path.relative_to(self.path)
                copy.parent.mkdir(exist_ok=True)
                write_atomically(copy, path.read_bytes())


class AttackDirectory(RecordedDirectory):
    """The files of one gradient-inversion attack."""

    KIND = "attack"
    IDENTIFYING_KEY = "defence"
    FILES = ("reconstruction.png", "images.safetensors")

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.picture = self.path / "reconstruction.png"
        self.tensors_file = self.path / "images.safetensors"


_DIRECTORY_CLASSES = (RunDirectory, SearchDirectory, StudyDirectory, AttackDirectory)


def open_directory(path: PathLike) -> RunDirectory | SearchDirectory | StudyDirectory | AttackDirectory:
    """Open whichever kind of directory is at a path. For a bucket, this updates the working copy."""
    remote = Remote.of(local_path(path))
    if remote and not mirror.is_in_use(remote.copy):
        # A prefix without a record may hold any amount of other data, so it is not downloaded.
        if not any(remote.read(f"{directory_class.KIND}.json") for directory_class in _DIRECTORY_CLASSES):
            raise DataError(f"{path} holds no run, search or study.")
        mirror.pull(remote, with_tensors=False)
    for directory_class in _DIRECTORY_CLASSES:
        directory = directory_class(path)
        if directory.record_file.exists():
            directory.record()  # refuses a damaged record, or one of a newer format
            return directory
    raise DataError(f"{path} holds no run, search or study.")


def make_default_out(source: object, kind: str = "run") -> Path:
    """Return a new path runs/NAME-DATE-TIME-TAG. The random tag keeps apart runs that start in the same second."""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else kind
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def list_round_files(folder: Path) -> list[tuple[int, Path]]:
    """Return a folder's checkpoint or snapshot files in order, each with its round.

    Strays are left out, such as a file manager's `round-000015 (1).json`.
    """
    matches = ((_ROUND_FILE.fullmatch(path.name), path) for path in folder.glob("round-*"))
    return sorted((int(match[1]), path) for match, path in matches if match)
