"""Loading ``file.py:name`` references, and carrying their source to processes that lack the file."""

import hashlib
import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from raysim.core.errors import ConfigError, suggest
from raysim.storage import uploads
from raysim.storage.imports import find_imported_files

OBJECT_PREFIX = "python:"


@dataclass(frozen=True)
class Source:
    """One module of the user's, as text."""

    module: str
    path: str
    text: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()


# For each loaded file: the modules beside it that it imported, in import order, then the file itself.
_sources: dict[str, tuple[Source, ...]] = {}
_installed: dict[str, Source] = {}
# For each loaded file: its digest and those of the user's files that it imports, as they were when it was loaded.
_digests: dict[str, dict[str, str]] = {}
# The modules and packages that a loaded file imported from its own folder.
_helpers: set[str] = set()


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


def names_code(text: str) -> bool:
    """Whether the text stands for the user's code, and not for something built in."""
    return is_reference(text) or text.startswith(OBJECT_PREFIX)


def describe(value: Any) -> str:
    """How a reference or a Python object is written in a stored config."""
    if isinstance(value, str):
        return value
    return OBJECT_PREFIX + getattr(value, "__qualname__", type(value).__qualname__)


def resolve(value: Any, key: str) -> Any:
    """The object that the config's `key` names. Objects given from Python pass through."""
    if not isinstance(value, str):
        return value
    if value.startswith(OBJECT_PREFIX):
        raise ConfigError(
            f"{key}: {value.removeprefix(OBJECT_PREFIX)} was a Python object, which a run does not store. "
            f"Give it again as an override of {key}, as the object or as file.py:name."
        )
    path, _, name = value.rpartition(":")
    module = _load_file(Path(path), key)
    if not hasattr(module, name):
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        raise ConfigError(f"{key}: {path} defines no {name!r}. {suggest(name, own)}")
    return getattr(module, name)


def sources_of(*values: object) -> tuple[Source, ...]:
    """The modules behind those `values` that are references and have been resolved."""
    files = [str(value).rpartition(":")[0] for value in values if is_reference(value)]
    return tuple(dict.fromkeys(source for file in files for source in _sources[file]))


def file_digests(code: Mapping[str, Any]) -> dict[str, str]:
    """Return, by path, the digests of the files that references name and of the user's modules that those import.

    `code` maps a config's keys to their values. Values that are no references are passed over.
    """
    digests: dict[str, str] = {}
    for key, value in code.items():
        if is_reference(value):
            path = Path(value.rpartition(":")[0])
            _load_file(path, key)
            digests |= _digests[str(path)]
    return digests


def install(sources: tuple[Source, ...]) -> None:
    """Make the modules importable in this process, without reading their files."""
    if any(_installed.get(source.module) != source for source in sources):
        for source in sources:
            _execute(source)


def _load_file(path: Path, key: str) -> ModuleType:
    known = _sources.get(str(path))
    if known and all(_digest_file(file) == digest for file, digest in _digests[str(path)].items()):
        return sys.modules[known[-1].module]
    try:
        text = (found := uploads.located(path)).read_bytes()
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {path}: {error.strerror}.") from None

    source = Source(f"raysim_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}", str(path), text)
    # Neighbours are imported afresh, so that an edit counts and each file's list is whole.
    for name in {*_installed, *_helpers}:
        if not name.startswith("raysim_user_"):
            sys.modules.pop(name, None)
    before = set(sys.modules)
    try:
        with _importing_from(found.parent):
            module = _execute(source)
    except Exception as error:
        raise ConfigError(f"{key}: {_locate(error, path)}: {type(error).__name__}: {error}") from error
    imported = [name for name in sys.modules if name not in before]
    neighbours = _neighbours(found.parent, path.parent, imported)
    _installed.update({neighbour.module: neighbour for neighbour in neighbours})
    _helpers.clear()
    _helpers.update(name for name in imported if _is_imported_from(found.parent, name))
    _sources[str(path)] = (*neighbours, source)
    digests = {str(file): _digest_file(file) for file in find_imported_files(path)}
    _digests[str(path)] = digests | {loaded.path: loaded.digest for loaded in _sources[str(path)]}
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """No bytecode is cached, since Python would take an edit of equal length within a second for no edit."""
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_no_bytecode


def _is_imported_from(folder: Path, name: str) -> bool:
    """Tell whether a module belongs to a package that lies in the folder."""
    package = name.partition(".")[0]
    return (folder / package).is_dir() and str(folder / package) in getattr(sys.modules.get(package), "__path__", ())


def _neighbours(folder: Path, known_as: Path, imported: list[str]) -> list[Source]:
    files = {name: folder / f"{name}.py" for name in imported}
    return [
        Source(name, str(known_as / file.name), file.read_bytes())
        for name, file in files.items()
        if vars(sys.modules[name] or sys).get("__file__") == str(file)
    ]


def _digest_file(path: str | Path) -> str:
    """A file that is gone has the empty digest."""
    file = uploads.located(path)
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _execute(source: Source) -> ModuleType:
    module = ModuleType(source.module)
    module.__file__ = source.path
    sys.modules[source.module] = module
    # Tracebacks then show the lines that ran, wherever the file is.
    lines = source.text.decode(errors="replace").splitlines(keepends=True)
    linecache.cache[source.path] = (len(source.text), None, lines, source.path)
    exec(compile(source.text, source.path, "exec"), vars(module))
    _installed[source.module] = source
    return module


def _locate(error: Exception, path: Path) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)
