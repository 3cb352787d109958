"""`s3://` and `gs://` addresses. Each has a working copy at a fixed place in the cache."""

import functools
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qs

from filelock import FileLock

from raysim.core.addresses import mask_secrets
from raysim.core.errors import ConfigError, DataError, StorageError
from raysim.core.files import BUCKET_PREFIXES, PARTIAL_SUFFIX, bucket_copies_folder, write_atomically
from raysim.core.outages import OutageError, call_patiently

Result = TypeVar("Result")

TRANSFERS_AT_ONCE = 8
_CHUNK_BYTES = 8 << 20
# Google's client would otherwise keep trying for 15 minutes.
_GCS_RETRIES = "retry_limit_seconds=10"
# pyarrow gives the cause only as text: Amazon's names for it, Google's, or the status.
_OUTAGE = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT|INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"
    r"|HTTP status (5\d\d|429)"
)
_RECORDS = ("/run.json", "/search.json", "/study.json")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_FORWARDED_VARIABLES = ("AWS_", "GOOGLE_", "RAYSIM_CACHE", "XDG_CACHE_HOME")  # prefixes of names


def is_bucket_url(place: object) -> bool:
    """Return whether a value is a bucket's address."""
    return isinstance(place, str) and place.startswith(("s3://", "gs://"))


def collect_credentials() -> dict[str, str]:
    """Return the environment variables that another process needs to reach the same buckets and working copies."""
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_VARIABLES)}


def local_path(place: str | os.PathLike[str]) -> Path:
    """Return a local path as an absolute one, and for a bucket's address its working copy."""
    if is_bucket_url(place):
        return Remote.at(str(place)).copy
    if isinstance(place, str) and "://" in place:
        raise ConfigError(f"{place} is not supported. Give a path, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.")
    return Path(place).expanduser().absolute()


def download_input(url: str, key: str) -> Path:
    """Return the working copy of an input, brought up to date. `key` is the setting that names it."""
    # Apart from the copies of results, which may lie under the same prefix and be newer than the bucket.
    remote = Remote.at(url, "inputs")
    listing = remote.listing()
    if not listing:
        raise DataError(f"{key}: there is nothing at {url}.")
    # raysim's own results below the prefix are no input.
    result_folders = tuple(name.rpartition("/")[0] + "/" for name in listing if name.endswith(_RECORDS))
    with FileLock(bucket_copies_folder() / ".inputs.lock"):
        remote.update_copy({name: stamp for name, stamp in listing.items() if not name.startswith(result_folders)})
    return remote.copy


@contextmanager
def writing_then_uploading(place: str | os.PathLike[str], *names: str) -> Iterator[Path]:
    """Yield the folder to write to. For a bucket, then upload the named files."""
    path = local_path(place)
    yield path
    if remote := Remote.of(path):
        remote.upload(names)


@dataclass(frozen=True)
class Stamp:
    """A file's size and time of change, by which a local copy is compared with its object."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp | None":
        """Return a local file's stamp, or None if there is no such file."""
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Remote:
    """An object or a prefix in a bucket. Names are relative to it, and the empty name is the object itself."""

    scheme: str
    key: str
    """The path of the object or the prefix, with the bucket first."""
    options: str
    """The options for pyarrow, as in ``?region=eu-west-1``."""
    copy: Path
    """The working copy on this machine."""

    @classmethod
    def at(cls, url: str, purpose: str = "results") -> "Remote":
        """Parse an address. Each `purpose` has working copies of its own."""
        address, _, options = url.partition("?")
        scheme, _, key = address.rstrip("/").partition("://")
        if url.startswith(BUCKET_PREFIXES["public_gs"]):
            scheme = "public_gs"
            key = key.partition("@")[2]
        if "@" in key.partition("/")[0] or mask_secrets(url) != url:
            raise ConfigError(
                f"A {url[:5]} address must not hold keys, since it is stored and shown. Put them in the environment."
            )
        if not _is_safe_key(key):
            raise ConfigError(f"{url} should have the form {url[:5]}BUCKET/PREFIX.")
        service = repr((purpose, options, [os.environ.get(name) for name in _ENDPOINT_VARIABLES]))
        root = bucket_copies_folder() / f"{scheme}-{hashlib.sha256(service.encode()).hexdigest()[:8]}"
        if not (root / ".options").exists():
            root.mkdir(parents=True, exist_ok=True)
            write_atomically(root / ".options", options)
        return cls(scheme, key, options, root / key)

    @classmethod
    def of(cls, path: Path) -> "Remote | None":
        """Return what a path is the working copy of, or None for an ordinary local path."""
        if not path.is_relative_to(bucket_copies_folder()):
            return None
        root, *key = path.relative_to(bucket_copies_folder()).parts
        return cls(
            root.partition("-")[0], "/".join(key), (bucket_copies_folder() / root / ".options").read_text(), path
        )

    def __str__(self) -> str:
        address = BUCKET_PREFIXES[self.scheme] + self.key
        return f"{address}?{self.options}" if self.options else address

    def listing(self) -> dict[str, Stamp]:
        """Return the stamp of each object, by name."""
        from pyarrow import fs

        def list_objects(file_system: Any) -> dict[str, Stamp]:
            if "/" in self.key:  # a bucket itself is no object
                info = file_system.get_file_info(self.key)
                if info.is_file:
                    return {"": Stamp(info.size, info.mtime_ns)}
            entries = file_system.get_file_info(fs.FileSelector(self.key, allow_not_found=True, recursive=True))
            stamps = {
                info.path[len(self.key) + 1 :]: Stamp(info.size, info.mtime_ns) for info in entries if info.is_file
            }
            return {name: stamp for name, stamp in stamps.items() if _is_safe_key(name)}

        return self._call("read", list_objects)

    def read(self, name: str) -> bytes | None:
        """Return an object's content, or None if there is no such object."""

        def read_object(file_system: Any) -> bytes | None:
            try:
                with file_system.open_input_stream(self._make_key(name), compression=None) as stream:
                    return bytes(stream.read())
            except FileNotFoundError:
                return None

        return self._call("read", read_object)

    def write(self, name: str, content: bytes) -> None:
        def write_object(file_system: Any) -> None:
            with file_system.open_output_stream(self._make_key(name), None) as stream:
                stream.write(content)

        self._call("write to", write_object)

    def upload(self, names: Iterable[str], folder: Path | None = None) -> None:
        """Upload these files of the working copy, or of another folder."""

        def send(file_system: Any, name: str) -> None:
            with (
                ((folder or self.copy) / name).open("rb") as file,
                file_system.open_output_stream(self._make_key(name), None) as stream,
            ):
                shutil.copyfileobj(file, stream, _CHUNK_BYTES)

        self._each("write to", send, names)

    def download(self, stamps: dict[str, Stamp]) -> None:
        """Download objects to the working copy. The files take their times, so that an unchanged one can be told."""

        def receive(file_system: Any, name: str) -> None:
            path = self.copy / name
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_file = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
            try:
                with (
                    file_system.open_input_stream(self._make_key(name), None) as stream,
                    partial_file.open("wb") as file,
                ):
                    shutil.copyfileobj(stream, file, _CHUNK_BYTES)
                modified_ns = stamps[name].modified_ns
                os.utime(partial_file, ns=(modified_ns, modified_ns))
                partial_file.replace(path)
            finally:
                partial_file.unlink(missing_ok=True)

        self._each("read", receive, stamps)

    def delete(self, names: Iterable[str]) -> None:
        def delete_object(file_system: Any, name: str) -> None:
            with suppress(FileNotFoundError):  # an attempt that seemed to fail may have deleted it
                file_system.delete_file(self._make_key(name))

        self._each("write to", delete_object, names)

    def update_copy(self, listing: dict[str, Stamp], is_wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Drop the local files that differ from the listing, then download the wanted ones that are lacking."""
        local_files = [path for path in self.copy.rglob("*") if path.is_file() and not path.name.startswith(".")]
        for path in local_files:
            name = path.relative_to(self.copy).as_posix()
            # A wanted file that differs stays until its download replaces it.
            if name not in listing or (not is_wanted(name) and Stamp.of(path) != listing[name]):
                path.unlink(missing_ok=True)
        for folder in sorted(filter(Path.is_dir, self.copy.rglob("*")), reverse=True):
            if all(child.name.startswith(".") for child in folder.iterdir()):  # only locks are left
                shutil.rmtree(folder, ignore_errors=True)
        wanted = {name: stamp for name, stamp in listing.items() if is_wanted(name)}
        self.download({name: stamp for name, stamp in wanted.items() if Stamp.of(self.copy / name) != stamp})

    def _make_key(self, name: str) -> str:
        return f"{self.key}/{name}" if name else self.key

    def _each(self, verb: str, action: Callable[[Any, str], None], names: Iterable[str]) -> None:
        """Act on each name in threads, where Ctrl-C cannot close a stream early and so publish half an object."""
        names = list(names)

        def act_on_all(file_system: Any) -> None:
            with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as threads:
                list(threads.map(functools.partial(action, file_system), names))

        self._call(verb, act_on_all)

    def _call(self, verb: str, action: Callable[[Any], Result]) -> Result:
        """Run an action on pyarrow's file system. Its errors become one that says "cannot VERB" of this address."""
        import pyarrow as pa

        def attempt() -> Result:
            try:
                variables = tuple(collect_credentials().items())
                return action(_open_file_system(self.scheme, self.key.partition("/")[0], self.options, variables))
            except (OSError, pa.ArrowException) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                problem = f"cannot {verb} {self}: {reason}."
                if _OUTAGE.search(reason):
                    raise OutageError(f"{problem} The service is down, or out of reach at that address.") from None
                raise StorageError(f"{problem} Check the bucket's name, the keys and their rights.") from None

        return call_patiently(attempt)


@functools.lru_cache(maxsize=8)
def _open_file_system(scheme: str, bucket: str, options: str, variables: tuple[tuple[str, str], ...]) -> Any:
    """Return pyarrow's file system for a bucket. `variables` are part of the cache's key, so new keys count."""
    from pyarrow import fs

    environment = dict(variables)
    explicit_options = parse_qs(options)
    query = [options] if options else []
    if scheme != "s3" and "retry_limit_seconds" not in explicit_options:
        query.append(_GCS_RETRIES)
    # Without a region, pyarrow asks Amazon for the bucket's, even where the service is another.
    has_other_endpoint = any(environment.get(name) for name in _ENDPOINT_VARIABLES)
    if scheme == "s3" and "region" not in explicit_options and has_other_endpoint:
        region = environment.get("AWS_REGION", environment.get("AWS_DEFAULT_REGION", "us-east-1"))
        query.append(f"region={region}")
    file_system, _ = fs.FileSystem.from_uri(f"{BUCKET_PREFIXES[scheme]}{bucket}?{'&'.join(query)}")
    return file_system


def _is_safe_key(key: str) -> bool:
    """Return whether a key can be a relative path that stays inside its folder."""
    return not {"", ".", ".."} & set(key.split("/")) and "\0" not in key
