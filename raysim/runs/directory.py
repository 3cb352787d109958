"""The files of a run, and the rules for claiming a directory."""

import contextlib
import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raysim.config import yaml_io
from raysim.config.schema import Config
from raysim.errors import ConfigError, DataError, DivergedError, RaysimError
from raysim.files import write_atomically
from raysim.runs import ownership
from raysim.runs.metrics import MetricsLog

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


class RecordedDirectory:
    """A directory of raysim's, known by the JSON record in it."""

    KIND: str
    FILES: tuple[str, ...]
    """Everything that raysim puts there besides the record. Overwriting removes these and nothing else."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record_file = self.path / f"{self.KIND}.json"
        self.report = self.path / "report.html"

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record_file.read_bytes())
            version = int(record["format_version"])
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(f"{self.path} holds no {self.KIND}: there is no {self.record_file.name}.") from None
        except (OSError, ValueError, KeyError, TypeError):
            raise DataError(f"{self.record_file} is damaged.") from None
        if version > FORMAT_VERSION:
            raise DataError(
                f"{self.record_file} has format version {version}, and this raysim reads up to "
                f"{FORMAT_VERSION}. Upgrade raysim."
            )
        return dict(record)

    def update_record(self, **changes: Any) -> None:
        write_atomically(self.record_file, _as_json(self.record() | changes))

    def status(self) -> str:
        """As recorded, except that `running` with no live process is `interrupted`."""
        status: str = self.record()["status"]
        return "interrupted" if status == "running" and not ownership.is_driven(self.path) else status

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stopped = not isinstance(error, Exception)
            status = "interrupted" if stopped else "diverged" if isinstance(error, DivergedError) else "failed"
            with contextlib.suppress(OSError, DataError):  # the disk may be what failed, or the folder be gone
                self.update_record(status=status, error=None if stopped else str(error))
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise RaysimError(
                    f"The disk that holds {self.path} is full ({error.strerror}). The last checkpoint is whole: "
                    "free some space, then continue with `raysim resume`."
                ) from None
            raise

    def check_available(self, overwrite: bool) -> None:
        existing = nearest_existing(self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise ConfigError(f"cannot write to {self.path}: {existing} is not a writable folder.")
        if existing != self.path or not any(self.path.iterdir()):
            return
        if not self.record_file.exists():
            raise ConfigError(f"{self.path} is not empty and holds no {self.KIND}. Choose another --out.")
        if not overwrite:
            raise ConfigError(
                f"{self.path} already holds a {self.KIND}. Continue it with `raysim resume`, "
                "choose another --out, or replace it with --overwrite (overwrite=True)."
            )

    def create(self, files: Mapping[str, str], record: Mapping[str, Any], overwrite: bool) -> None:
        """A new directory appears whole or not at all."""
        self.check_available(overwrite)
        record = {"format_version": FORMAT_VERSION, "status": "running", **record}
        contents = {**files, self.record_file.name: _as_json(record)}
        if self.path.exists():
            with ownership.driving(self.path):
                ownership.Generation.begin(self.path)
                self._clear()
                _write_all(self.path, contents)
            return
        staging = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:8]}")
        staging.mkdir(parents=True)
        try:
            _write_all(staging, contents)
            staging.rename(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _clear(self) -> None:
        for path in (self.path / name for name in self.FILES):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


class RunDirectory(RecordedDirectory):
    KIND = "run"
    FILES = (
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model.safetensors",
        "report.html",
        "partition.json",
        "test_clients.csv",
        "personal_clients.csv",
    )

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.config_file = self.path / "config.yaml"
        self.model_file = self.path / "model.safetensors"
        self.partition_file = self.path / "partition.json"
        self.checkpoints = self.path / "checkpoints"
        self.client_state = self.checkpoints / "clients"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")

    def write_config(self, config: Config) -> None:
        write_atomically(self.config_file, yaml_io.dump(config.to_dict()))


class SearchDirectory(RecordedDirectory):
    KIND = "search"
    FILES = ("search.yaml", "optuna.db", "optuna.db-journal", "best.yaml", "trials.csv", "report.html", "unfinished")

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.spec_file = self.path / "search.yaml"
        self.storage = self.path / "optuna.db"
        self.best_file = self.path / "best.yaml"
        self.trials_file = self.path / "trials.csv"
        self.unfinished = self.path / "unfinished"


class StudyDirectory(RecordedDirectory):
    KIND = "study"
    FILES = ("study.yaml", "cells", "results.csv", "report.html", "report-files")

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.spec_file = self.path / "study.yaml"
        self.results_file = self.path / "results.csv"
        self.cells = self.path / "cells"


def open_directory(path: PathLike) -> RunDirectory | SearchDirectory | StudyDirectory:
    for kind in (RunDirectory, SearchDirectory, StudyDirectory):
        if (directory := kind(path)).record_file.exists():
            directory.record()
            return directory
    raise DataError(f"{path} holds no run, search or study.")


def default_out(source: object, kind: str = "run") -> Path:
    """runs/NAME-DATE-TIME-TAG. The random tag keeps apart runs that start in the same second."""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else kind
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def _write_all(folder: Path, contents: Mapping[str, str]) -> None:
    for name, content in contents.items():
        write_atomically(folder / name, content)


def _as_json(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=2, allow_nan=False) + "\n"
