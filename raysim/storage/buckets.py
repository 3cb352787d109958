"""`s3://` and `gs://` addresses. Each has a working copy at a fixed place in the cache."""

import functools
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from filelock import FileLock

from raysim.core.addresses import mask_secrets
from raysim.core.errors import ConfigError, DataError, StorageError
from raysim.core.files import BUCKET_PREFIXES, PARTIAL_SUFFIX, bucket_copies, write_atomically

TRANSFERS_AT_ONCE = 8
_CHUNK_BYTES = 8 << 20
# Google's client would otherwise keep trying for 15 minutes.
_GCS_RETRIES = "retry_limit_seconds=10"
_RECORDS = ("/run.json", "/search.json", "/study.json")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")


def is_url(place: object) -> bool:
    return isinstance(place, str) and place.startswith(("s3://", "gs://"))


def credentials() -> dict[str, str]:
    """The variables that another process needs to reach the same buckets and working copies."""
    wanted = ("AWS_", "GOOGLE_", "RAYSIM_CACHE", "XDG_CACHE_HOME")
    return {name: value for name, value in os.environ.items() if name.startswith(wanted)}


def local_path(place: str | os.PathLike[str]) -> Path:
    """A path as it is, and for a bucket's address its working copy."""
    if is_url(place):
        return Remote.at(str(place)).copy
    if isinstance(place, str) and "://" in place:
        raise ConfigError(f"{place} is not supported. Give a path, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.")
    return Path(place).expanduser().absolute()


def downloaded(url: str, key: str) -> Path:
    """The working copy of an input, brought up to date. `key` is the setting that names it."""
    # Apart from the copies of results, which may lie under the same prefix and be newer than the bucket.
    remote = Remote.at(url, "inputs")
    if not (listing := remote.listing()):
        raise DataError(f"{key}: there is nothing at {url}.")
    results = tuple(name.rpartition("/")[0] + "/" for name in listing if name.endswith(_RECORDS))
    with FileLock(bucket_copies() / ".inputs.lock"):
        remote.update_copy({name: stamp for name, stamp in listing.items() if not name.startswith(results)})
    return remote.copy


@contextmanager
def delivering(place: str | os.PathLike[str], *names: str) -> Iterator[Path]:
    """Yields the folder to write to. For a bucket it then uploads the named files."""
    path = local_path(place)
    yield path
    if remote := Remote.of(path):
        remote.upload(names)


@dataclass(frozen=True)
class Stamp:
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp | None":
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Remote:
    """An object or a prefix. Names are relative to it, and the empty name is the object itself."""

    scheme: str
    key: str
    """With the bucket first."""
    options: str
    """pyarrow's, as in ``?region=eu-west-1``."""
    copy: Path

    @classmethod
    def at(cls, url: str, purpose: str = "results") -> "Remote":
        address, _, options = url.partition("?")
        scheme, _, key = address.rstrip("/").partition("://")
        if url.startswith(BUCKET_PREFIXES["public_gs"]):
            scheme, key = "public_gs", key.partition("@")[2]
        if "@" in key.partition("/")[0] or mask_secrets(url) != url:
            raise ConfigError(
                f"A {url[:5]} address must not hold keys, since it is stored and shown. Put them in the environment."
            )
        if not _is_plain(key):
            raise ConfigError(f"{url} should have the form {url[:5]}BUCKET/PREFIX.")
        service = repr((purpose, options, [os.environ.get(name) for name in _ENDPOINT_VARIABLES]))
        root = bucket_copies() / f"{scheme}-{hashlib.sha256(service.encode()).hexdigest()[:8]}"
        if not (root / ".options").exists():
            root.mkdir(parents=True, exist_ok=True)
            write_atomically(root / ".options", options)
        return cls(scheme, key, options, root / key)

    @classmethod
    def of(cls, path: Path) -> "Remote | None":
        """What `path` is the working copy of."""
        if not path.is_relative_to(bucket_copies()):
            return None
        root, *key = path.relative_to(bucket_copies()).parts
        return cls(root.partition("-")[0], "/".join(key), (bucket_copies() / root / ".options").read_text(), path)

    def __str__(self) -> str:
        return BUCKET_PREFIXES[self.scheme] + self.key + f"?{self.options}" * bool(self.options)

    def listing(self) -> dict[str, Stamp]:
        from pyarrow import fs

        with self._reaching("read") as system:
            if "/" in self.key and (own := system.get_file_info(self.key)).is_file:
                return {"": Stamp(own.size, own.mtime_ns)}
            found = system.get_file_info(fs.FileSelector(self.key, allow_not_found=True, recursive=True))
        stamps = {info.path[len(self.key) + 1 :]: Stamp(info.size, info.mtime_ns) for info in found if info.is_file}
        return {name: stamp for name, stamp in stamps.items() if _is_plain(name)}

    def read(self, name: str) -> bytes | None:
        with self._reaching("read") as system:
            try:
                with system.open_input_stream(self._key(name), compression=None) as stream:
                    return bytes(stream.read())
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        with self._reaching("write to") as system, system.open_output_stream(self._key(name), None) as stream:
            stream.write(content)

    def upload(self, names: Iterable[str]) -> None:
        def send(system: Any, name: str) -> None:
            with (self.copy / name).open("rb") as file, system.open_output_stream(self._key(name), None) as stream:
                shutil.copyfileobj(file, stream, _CHUNK_BYTES)

        self._each("write to", send, names)

    def download(self, stamps: dict[str, Stamp]) -> None:
        """The copies take the objects' times, so that an unchanged one can be told later."""

        def receive(system: Any, name: str) -> None:
            path = self.copy / name
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
            try:
                with system.open_input_stream(self._key(name), None) as stream, partial.open("wb") as file:
                    shutil.copyfileobj(stream, file, _CHUNK_BYTES)
                os.utime(partial, ns=(stamps[name].modified_ns,) * 2)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

        self._each("read", receive, stamps)

    def delete(self, names: Iterable[str]) -> None:
        self._each("write to", lambda system, name: system.delete_file(self._key(name)), names)

    def update_copy(self, listing: dict[str, Stamp], wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Drop the local files that differ from the listing, then download the wanted ones that are lacking."""
        for path in [path for path in self.copy.rglob("*") if path.is_file() and not path.name.startswith(".")]:
            if (name := path.relative_to(self.copy).as_posix()) not in listing or (
                not wanted(name) and Stamp.of(path) != listing[name]
            ):
                path.unlink(missing_ok=True)
        for folder in sorted(filter(Path.is_dir, self.copy.rglob("*")), reverse=True):
            if all(child.name.startswith(".") for child in folder.iterdir()):  # only locks are left
                shutil.rmtree(folder, ignore_errors=True)
        self.download({n: stamp for n, stamp in listing.items() if wanted(n) and Stamp.of(self.copy / n) != stamp})

    def _key(self, name: str) -> str:
        return f"{self.key}/{name}" if name else self.key

    def _each(self, verb: str, action: Callable[[Any, str], None], names: Iterable[str]) -> None:
        """In threads, where Ctrl-C cannot close a stream early and so publish half an object."""
        with self._reaching(verb) as system, ThreadPoolExecutor(TRANSFERS_AT_ONCE) as threads:
            list(threads.map(functools.partial(action, system), names))

    @contextmanager
    def _reaching(self, verb: str) -> Iterator[Any]:
        import pyarrow as pa

        try:
            variables = tuple(credentials().items())
            yield _file_system(self.scheme, self.key.partition("/")[0], self.options, variables)
        except (OSError, pa.ArrowException) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise StorageError(
                f"cannot {verb} {self}: {reason}. Check the bucket's name, the keys and their rights."
            ) from None


@functools.lru_cache(maxsize=8)
def _file_system(scheme: str, bucket: str, options: str, variables: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    given, extra = parse_qs(options), []
    if scheme != "s3" and "retry_limit_seconds" not in given:
        extra.append(_GCS_RETRIES)
    # Without a region, pyarrow asks Amazon for the bucket's, even where the service is another.
    if scheme == "s3" and "region" not in given and any(map(dict(variables).get, _ENDPOINT_VARIABLES)):
        extra.append(f"region={dict(variables).get('AWS_REGION', os.environ.get('AWS_DEFAULT_REGION', 'us-east-1'))}")
    return fs.FileSystem.from_uri(f"{BUCKET_PREFIXES[scheme]}{bucket}?{'&'.join(filter(None, [options, *extra]))}")[0]


def _is_plain(key: str) -> bool:
    """Whether a key can be a relative path that stays inside its folder."""
    return not {"", ".", ".."} & set(key.split("/")) and "\0" not in key
