"""Where the cache is, and writing files so that a crash leaves a whole version and text stays text."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from raysim.core.checksums import compute_checksums, matches_checksums

# The beginnings of buckets' addresses, by the name that their working copies' folders start with.
# The last is pyarrow's way to read a public bucket without keys.
BUCKET_PREFIXES = {"s3": "s3://", "gs": "gs://", "public_gs": "gs://anonymous@"}
PARTIAL_SUFFIX = ".partial"
UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Without the Central European and Baltic pages, for which chardet mistakes many a short Western file.
_ENCODINGS = (*UNICODE_ENCODINGS, "cp1252", "cp1251", "cp1253", "cp1254", "cp932", "cp949", "gb18030")
# A cell that a spreadsheet would run, or one that reads like such a cell after it was escaped.
_FORMULA = re.compile(r"'*[-=+@\t\r]")


def cache_folder() -> Path:
    """Return the folder of raysim's cache, which need not exist yet."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAYSIM_CACHE") or cache_home / "raysim").absolute()


def bucket_copies_folder() -> Path:
    """Return the folder that holds the local working copies of what lies in buckets."""
    return cache_folder() / "buckets"


def restore_bucket_addresses(text: str) -> str:
    """Name the working copies in a text by their buckets' addresses, which are what the user knows."""
    if "buckets" not in text:
        return text
    copy_pattern = re.escape(str(bucket_copies_folder())) + rf"/({'|'.join(BUCKET_PREFIXES)})-\w+/"
    return re.sub(copy_pattern, lambda match: BUCKET_PREFIXES[match[1]], text)


def detect_encoding(raw: bytes, among: Sequence[str] = _ENCODINGS) -> str:
    """Guess which of these encodings a text has. Plain ASCII, and a text that fits none, count as UTF-8."""
    import chardet

    guess = chardet.detect(raw, max_bytes=len(raw) or 1, include_encodings=among, compat_names=False)["encoding"]
    return guess if guess and guess != "ascii" else "utf-8"


def write_atomically(path: Path, content: bytes | str, *, flush: bool = True) -> None:
    """Write a file so that a reader, or a crash, finds either its old content or all of the new.

    Without `flush`, that holds if the process dies, but not if the machine does.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if flush:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def flush_file(path: Path) -> None:
    """Wait until a file's content is on the disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def ensure_cached_file(path: Path, make: Callable[[Path], None], *, may_be_supplied: bool = False) -> Path:
    """Return a cached file, checked by its content. If it is absent or damaged, one process makes it while others wait.

    `may_be_supplied` accepts a file that the user or another library has put there, which has no checksum.
    """
    from filelock import FileLock

    checksums = path.with_name(f".{path.name}.checksum")

    def is_usable() -> bool:
        if may_be_supplied and not checksums.exists():
            return path.exists()
        return matches_checksums(checksums)

    if is_usable():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if is_usable():
            return path
        try:
            make(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        write_atomically(checksums, compute_checksums([path]))
    return path


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically, with the cells that look like formulas escaped."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_atomically(path, text.getvalue())


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before a cell that starts like a formula, so that a spreadsheet does not run it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return a cell that `write_csv` wrote, without the apostrophe that it added."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def format_size(size: float) -> str:
    """Return a number of bytes to three digits, such as `1.25 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
