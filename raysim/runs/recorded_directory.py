"""What every directory of raysim's has in common: its record, and the rules for claiming and replacing it."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raysim.config import yaml_io
from raysim.core.errors import ConfigError, DataError, DivergedError, RaysimError
from raysim.core.files import write_atomically
from raysim.core.outages import is_patient, waiting_out_outages
from raysim.runs import mirror, ownership
from raysim.runs.migrations.records import migrate_record
from raysim.runs.migrations.specs import migrate_spec
from raysim.storage.buckets import Remote, local_path

FORMAT_VERSION = 5
PathLike = str | os.PathLike[str]

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RecordedDirectory:
    """A directory of raysim's, known by the JSON record in it. It may be the working copy of a bucket."""

    KIND: str
    """One of run, search, study and attack. The record is `KIND.json`."""
    FILES: tuple[str, ...]
    """Everything that raysim puts there besides the record. Overwriting removes these and nothing else."""
    SETTINGS = ""
    """The name of the file that has its settings, if it has any."""
    IDENTIFYING_KEY: str
    """A key that the record has had in every format, by which it is told from another tool's file of that name."""
    NESTED: tuple[str, ...] = ()
    """The folders among `FILES` that hold other such directories, which upload themselves."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path)
        """The local folder, which for a bucket is its working copy."""
        self.record_file = self.path / f"{self.KIND}.json"
        self.report = self.path / "report.html"
        self._is_claimed = False
        """Whether this process has begun work here, which an outage of the bucket must not lose."""
        remote = Remote.of(self.path)
        uploaded_names = [name for name in self.FILES if name not in self.NESTED]
        self.mirror = mirror.Mirror(remote, self.record_file.name, uploaded_names) if remote else None

    @property
    def location(self) -> str:
        """The path or the bucket's address, as `resume` and `load` take it."""
        return str(self.mirror.remote if self.mirror else self.path)

    def push(self, prune: bool = False) -> None:
        """Upload what has changed, if this is a bucket. `prune` also deletes there what is gone here."""
        if self.mirror:
            with waiting_out_outages(is_patient() or self._is_claimed):
                self.mirror.push(prune)

    def push_in_background(self, prune: bool = False) -> None:
        """Begin a `push`, and go on. Another must follow in the end."""
        if self.mirror:
            self.mirror.push_in_background(prune)

    def pull_tensors(self) -> None:
        """Download the files of tensors too, if this is a bucket. Opening one leaves them out."""
        if self.mirror:
            with ownership.holding_driver_lock(self.path):
                mirror.pull(self.mirror.remote, with_tensors=True)

    def fetch_file(self, path: Path) -> Path:
        """Return the path of one of the directory's files, after downloading it if need be."""
        if self.mirror:
            self.mirror.fetch(path)
        return path

    def record(self) -> dict[str, Any]:
        """Return the record, with all that the current format has."""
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
        return migrate_record(self.KIND, dict(record), self.read_settings_file)

    def settings(self) -> dict[str, Any]:
        """Return the settings of a search or a study as the current format would have them."""
        return migrate_spec(self.read_settings_file(), self.record())

    def read_settings_file(self) -> dict[str, Any]:
        """Return the values in the settings file, without any migration."""
        return yaml_io.read_mapping(self.path / self.SETTINGS)

    def update_record(self, **changes: Any) -> None:
        self._write_files(self.path, {self.record_file.name: _format_json(self.record() | changes)})

    def write_settings(self, text: str) -> None:
        """Write the settings file in the current format. The record keeps a copy, by which an edit shows."""
        record = self.record()
        is_unchanged = record.get("settings") == text and (self.path / self.SETTINGS).read_bytes() == text.encode()
        if is_unchanged and record["format_version"] == FORMAT_VERSION:
            return
        # The copy is removed first, so that a kill between the writes does not look like an edit.
        write_atomically(self.record_file, _format_json(record | {"settings": None}))
        write_atomically(self.path / self.SETTINGS, text)
        self.update_record(settings=text, format_version=FORMAT_VERSION)

    def read_settings_as_written(self) -> dict[str, Any]:
        """Return the record's copy of the settings, or the file's values where it has no copy."""
        if text := self.record().get("settings"):
            return dict(yaml_io.parse(text, str(self.record_file)))
        return self.read_settings_file()

    def status(self) -> str:
        """Return the recorded status, but `interrupted` for `running` with no live process. A bucket cannot tell."""
        status: str = self.record()["status"]
        is_abandoned = status == "running" and not self.mirror and not ownership.has_live_driver(self.path)
        return "interrupted" if is_abandoned else status

    @contextlib.contextmanager
    def holding_as_driver(self) -> Iterator[None]:
        """Be the one process that works here, and record how the work fails."""
        with ownership.holding_driver_lock(self.path), self._record_failure():
            if self.mirror:
                self.mirror.claim()
            self._is_claimed = True
            self.update_record(status="running", error=None)
            yield

    @contextlib.contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            status = _classify_failure(error)
            self._is_claimed = False
            # The disk or the bucket may be what failed.
            with contextlib.suppress(OSError, RaysimError), waiting_out_outages(False):
                self.update_record(status=status, error=None if status == "interrupted" else str(error))
                self.push()
            if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRORS:
                raise RaysimError(
                    f"The disk that holds {self.path} is full ({error.strerror}). The last checkpoint is whole: "
                    "free some space, then continue with `raysim resume`."
                ) from None
            raise

    def check_available(self, overwrite: bool) -> None:
        """Refuse a place that cannot be written to, or that holds anything which may not be replaced."""
        names = self._list_writable_target()
        if not names:
            return
        if self.record_file.name not in names:
            raise ConfigError(f"{self.path} is not empty and holds no {self.KIND}. Choose another --out.")
        if not self._has_raysim_record():
            raise ConfigError(
                f"{self.record_file} is damaged or another tool's, so nothing is replaced. Choose another --out."
            )
        if not overwrite:
            raise ConfigError(
                f"{self.path} already holds a {self.KIND}. Continue it with `raysim resume`, "
                "choose another --out, or replace it with --overwrite (overwrite=True)."
            )

    def check_inputs_stay(self, inputs: Mapping[str, str]) -> None:
        """Refuse inputs that replacing this directory would delete. They are paths or addresses, by their keys."""
        root = self.location.rstrip("/") if self.mirror else os.path.realpath(self.path)
        for key, place in inputs.items():
            is_inside = any(f"{place}/".startswith(f"{root}/{name}/") for name in self.FILES)
            starts_from_here = key == "model.init" and place.rstrip("/") == root
            if is_inside or (starts_from_here and self._list_writable_target()):
                raise ConfigError(
                    f"{key}: {place} would be deleted with the {self.KIND} that is replaced. Choose another --out."
                )

    def _has_raysim_record(self) -> bool:
        """Return whether the record is one that raysim wrote, and not another tool's file of that name."""
        try:
            content = self.mirror.remote.read(self.record_file.name) if self.mirror else self.record_file.read_bytes()
            return {"format_version", "status", self.IDENTIFYING_KEY} <= json.loads(content or "").keys()
        except (OSError, ValueError, AttributeError):
            return False

    def _list_writable_target(self) -> list[str]:
        """Return the names that are there already. Raise an error if the place cannot be written to."""
        if self.mirror:
            self.mirror.check_writable()
            return [name for name in self.mirror.remote.listing() if not name.startswith(".")]
        existing = find_nearest_existing(self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise ConfigError(f"cannot write to {self.path}: {existing} is not a writable folder.")
        return [path.name for path in self.path.iterdir()] if existing == self.path else []

    def create(self, files: Mapping[str, str | bytes], record: Mapping[str, Any], overwrite: bool) -> None:
        """Begin the directory with these files, by name, and this record."""
        self.check_available(overwrite)
        full_record = {"format_version": FORMAT_VERSION, "status": "running", **record}
        if self.SETTINGS:
            full_record["settings"] = files[self.SETTINGS]
        contents = {**files, self.record_file.name: _format_json(full_record)}
        if self.mirror or self.path.exists():
            self._replace_contents(contents)
        else:
            self._create_atomically(contents)

    def _replace_contents(self, contents: Mapping[str, str | bytes]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with ownership.holding_driver_lock(self.path):
            ownership.Generation.begin(self.path)
            self.clear()
            self._write_files(self.path, contents)
            if self.mirror:
                self.mirror.claim()
                self.mirror.clear(self.FILES)
                # The record goes first, so that a prefix which holds only part of the rest can be overwritten.
                self.mirror.remote.upload([self.record_file.name])
                self.mirror.push()

    def _create_atomically(self, contents: Mapping[str, str | bytes]) -> None:
        """Make a new directory appear whole or not at all."""
        staging = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:8]}")
        staging.mkdir(parents=True)
        try:
            self._write_files(staging, contents)
            staging.rename(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _write_files(self, folder: Path, contents: Mapping[str, str | bytes]) -> None:
        for name, content in contents.items():
            write_atomically(folder / name, content, flush=self._is_worth_flushing())

    def _is_worth_flushing(self) -> bool:
        return True

    def clear(self) -> None:
        """Delete raysim's local files here, except the record."""
        for name in self.FILES:
            path = self.path / name
            if path.is_dir() and not path.is_symlink():
                self._clear_folder(path)
            else:
                path.unlink(missing_ok=True)

    def _clear_folder(self, folder: Path) -> None:
        shutil.rmtree(folder)


def find_nearest_existing(path: Path) -> Path:
    """Return the path itself if it exists, or else its nearest parent that does."""
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def _classify_failure(error: BaseException) -> str:
    """Return the status of work that ended with this error."""
    if not isinstance(error, Exception):  # Ctrl-C, or an exit
        return "interrupted"
    return "diverged" if isinstance(error, DivergedError) else "failed"


def _format_json(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=2, allow_nan=False) + "\n"
