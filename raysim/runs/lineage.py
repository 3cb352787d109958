"""The data that a run's weights have seen, through any chain of starts. A private run must not start from its own."""

import filecmp
import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from raysim.runs.directory import RunDirectory
from raysim.storage import formats

Origin = dict[str, Any]
"""One data set: the `fingerprint` of its decoded content, a `source_digest`, and perhaps the `source` itself."""
UNKNOWN_ORIGIN: Origin = {"fingerprint": None, "source_digest": None}
"""Stands for the data of an export that does not name it, as that of a private run must not."""

_SAMPLED_LINES = 1000
# Shorter lines hold so little that unrelated tables share them.
_TELLING_LINE_BYTES = 32


def origin_of(source: str, fingerprint: str) -> Origin:
    """Describe the data that `data.source` names."""
    return {"fingerprint": fingerprint, "source_digest": hashlib.sha256(source.encode()).hexdigest(), "source": source}


def origins_of(run: RunDirectory, followers: tuple[Path, ...] = ()) -> list[Origin]:
    """List a run's own data and that of its starts. Where it has no record of those, the start's folder may."""
    record = run.record()
    origins = [origin_of(run.settings()["data"]["source"], record["data_fingerprint"])]
    if "start_data" in record or not record["init"] or not Path(record["init"]["source"]).is_absolute():
        return origins + record.get("start_data", [])
    start = run_holding(Path(record["init"]["source"]))
    if start is None or start.path in followers:
        return origins
    return origins + origins_of(start, (*followers, run.path))


def shareable_origins(run: RunDirectory) -> list[Origin]:
    """List the same without any path, for an export. A private run's export must not hold even digests."""
    return [{key: value for key, value in origin.items() if key != "source"} for origin in origins_of(run)]


def run_holding(path: Path) -> RunDirectory | None:
    """Return the run whose folder, final model or checkpoint `path` is."""
    folders = [path, *(parent.parent for parent in (path, *path.parents) if parent.name == "checkpoints")]
    if path.name == "model.safetensors":
        folders.append(path.parent)
    return next((run for run in map(RunDirectory, folders) if run.record_file.is_file()), None)


def is_same_data(first: Origin, second: Origin) -> bool:
    """Tell whether two runs read the same examples: in any way, from any copy, or with some more or fewer."""
    if any(first[key] == second[key] for key in ("fingerprint", "source_digest")):
        return True
    paths = [Path(origin.get("source", "")) for origin in (first, second)]
    if not all(path.is_absolute() and path.exists() for path in paths):
        return False
    if paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]):
        return True
    ours, theirs = map(_data_files, paths)
    return _share_a_file(ours, theirs) or _has_most_lines(ours, theirs) or _has_most_lines(theirs, ours)


def _data_files(source: Path) -> list[Path]:
    return [file for file in (source, *sorted(source.rglob("*"))) if file.is_file() and formats.format_of(file)]


def _share_a_file(ours: list[Path], theirs: list[Path]) -> bool:
    by_size: dict[int, list[Path]] = {}
    for file in theirs:
        by_size.setdefault(file.stat().st_size, []).append(file)
    return any(
        filecmp.cmp(file, other, shallow=False) for file in ours for other in by_size.get(file.stat().st_size, [])
    )


def _has_most_lines(files: list[Path], sampled_files: list[Path]) -> bool:
    sample = set(islice(_telling_lines(sampled_files), _SAMPLED_LINES))
    return bool(sample) and len(sample.intersection(_telling_lines(files))) > len(sample) / 2


def _telling_lines(files: list[Path]) -> Iterator[bytes]:
    """Yield the rows of the text files, without their headers."""
    for file in files:
        if formats.format_of(file) in ("csv", "jsonl"):
            with file.open("rb") as lines:
                yield from (line.strip() for line in islice(lines, 1, None) if len(line) > _TELLING_LINE_BYTES)
