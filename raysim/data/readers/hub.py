"""Parquet data sets from the Hugging Face Hub."""

import hashlib
import json
import logging
import re
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from raysim.core.errors import DataError
from raysim.core.files import cache_folder, write_atomically
from raysim.core.notices import notify, some
from raysim.data.readers.parquet import read_parquet
from raysim.storage.split_names import SHARD_NUMBER, SPLIT_WORDS, SPLITS, split_in
from raysim.storage.tables import Source

log = logging.getLogger("raysim")

TIMEOUT_SECONDS = 15
_SHARD_NAME = re.compile(r"(train|validation|test|valid|val|dev)(?:-.*|_\d+.*)?")


def read_hub(address: str) -> Source:
    """`address` is OWNER/NAME, or OWNER/NAME/FOLDER for one of a data set's several configurations."""
    pieces = address.strip("/").removeprefix("datasets/").split("/", 2)
    if len(pieces) < 2:
        raise DataError(f"data.source: hf://{address} should have the form hf://OWNER/NAME.")
    repository, subfolder = "/".join(pieces[:2]), "".join(pieces[2:])
    try:
        folder, names = _download(repository, subfolder)
    except DataError:
        raise
    except (GatedRepoError, RepositoryNotFoundError):
        raise DataError(
            f"data.source: the Hub has no data set {repository}, or it needs a login (hf auth login)."
        ) from None
    except Exception as error:  # the hub library passes on its HTTP client's own errors
        folder, names = _downloaded_before(repository, subfolder, error)
    found = {split: [folder / name for name in sorted(names) if _shard_split(name) == split] for split in SPLITS}
    files = {split: _without_other_splits(own) for split, own in found.items()}
    if unused := [file.name for split, own in found.items() for file in own if file not in files[split]]:
        notify(f"Not read from hf://{address}: {some(unused)}.")
    splits = {split: list(map(read_parquet, own)) for split, own in files.items()}
    if not splits["train"]:
        raise DataError(f"data.source: hf://{address} holds no train.parquet.")
    return Source({split: parts for split, parts in splits.items() if parts})


def _shard_split(path: PurePosixPath) -> str | None:
    """Return the split of `train.parquet`, `train-00000-of-00002.parquet` or `train/0000.parquet`."""
    if path.suffix.lower() != ".parquet" or path.name.startswith("."):
        return None
    match = _SHARD_NAME.fullmatch(path.stem.lower()) or _SHARD_NAME.fullmatch(path.parent.name.lower())
    return SPLIT_WORDS[match[1]] if match else None


def _without_other_splits(files: list[Path]) -> list[Path]:
    """On the Hub, `train_1k` beside `train` or its numbered shards is a split of its own."""
    named = {file: split_in(file.stem)[1] for file in files if split_in(file.stem)[0]}
    whole = [file for file, rest in named.items() if SHARD_NUMBER.fullmatch(rest)]
    return [file for file in files if not whole or file in whole or file not in named]


def _download(repository: str, subfolder: str) -> tuple[Path, list[PurePosixPath]]:
    info = HfApi().dataset_info(repository, timeout=TIMEOUT_SECONDS)
    names = _choose([PurePosixPath(file.rfilename) for file in info.siblings or []], repository, subfolder)
    folder = snapshot_download(repository, repo_type="dataset", allow_patterns=[str(n) for n in names])
    # Lets a later offline run tell a whole download from an interrupted one.
    receipt = _receipt(repository, subfolder)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(receipt, json.dumps([str(folder), *map(str, names)]))
    return Path(folder), names


def _downloaded_before(repository: str, subfolder: str, cause: Exception) -> tuple[Path, list[PurePosixPath]]:
    receipt = _receipt(repository, subfolder)
    folder, *names = json.loads(receipt.read_bytes()) if receipt.exists() else [""]
    if not names or not all(Path(folder, name).exists() for name in names):
        reason = str(cause).strip().partition("\n")[0]
        raise DataError(
            f"data.source: cannot download {repository} from the Hugging Face Hub ({reason}). "
            "Check the connection, or set data.source to a folder with its Parquet files."
        ) from None
    log.warning("The Hub did not answer. Using the copy of %s that was downloaded before.", repository)
    return Path(folder), list(map(PurePosixPath, names))


def _receipt(repository: str, subfolder: str) -> Path:
    return cache_folder() / f"hub-{hashlib.sha256(f'{repository}/{subfolder}'.encode()).hexdigest()[:16]}.json"


def _choose(names: list[PurePosixPath], repository: str, subfolder: str) -> list[PurePosixPath]:
    by_configuration: dict[PurePosixPath, list[PurePosixPath]] = {}
    for name in names:
        if name.is_relative_to(subfolder) and (split := _shard_split(name)):
            folder = name.parent.parent if split_in(name.parent.name) == (split, "") else name.parent
            by_configuration.setdefault(folder, []).append(name)
    if not by_configuration:
        place = f"{repository}/{subfolder}".rstrip("/")
        raise DataError(f"data.source: hf://{place} holds no Parquet files named by split.")
    if len(by_configuration) > 1:
        options = ", ".join(f"hf://{repository}/{folder}" for folder in sorted(by_configuration))
        raise DataError(f"data.source: {repository} has several configurations. Choose one of: {options}.")
    return next(iter(by_configuration.values()))
