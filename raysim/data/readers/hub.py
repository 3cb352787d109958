"""Parquet data sets from the Hugging Face Hub."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePath, PurePosixPath

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from raysim.core.errors import DataError
from raysim.core.files import cache_folder, write_atomically
from raysim.core.notices import join_names, notify
from raysim.data.readers.parquet import read_parquet
from raysim.storage.split_names import SHARD_NUMBER, SPLIT_WORDS, SPLITS, parse_split
from raysim.storage.tables import DataSource

log = logging.getLogger("raysim")

TIMEOUT_SECONDS = 15
# The Hub keeps a Parquet copy of a data set that was published in another format on this branch.
_CONVERTED_BRANCH = "refs/convert/parquet"
# train, train-00000-of-00002, train_1k and validation_matched.
_SHARD_NAME = re.compile(r"(train|validation|test|valid|val|dev)(?:[-_].*)?")
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+.*")

_keeps_to_downloads = False


def keep_to_downloads() -> None:
    """From now on, ask the Hub only for data that is not on the disk. So a search's trials read its driver's copy."""
    global _keeps_to_downloads
    _keeps_to_downloads = True


def read_hub(address: str) -> DataSource:
    """Download a data set and return it as a source.

    `address` is OWNER/NAME. After it may come a configuration's folder, or a pattern of files such as `*_sft*`.
    """
    pieces = address.strip("/").removeprefix("datasets/").split("/", 2)
    if len(pieces) < 2:
        raise DataError(f"data.source: hf://{address} should have the form hf://OWNER/NAME.")
    folder, names = _fetch_files(repository="/".join(pieces[:2]), subfolder="".join(pieces[2:]))
    splits = {}
    for split in SPLITS:
        files = [folder / name for name in sorted(names) if _find_split(name) == split]
        published_splits = list(dict.fromkeys(map(_find_published_split, files)))
        if len(published_splits) > 1:
            notify(f"The {split} split of hf://{address} joins {join_names(published_splits)}.")
        if files:
            splits[split] = list(map(read_parquet, files))
    if "train" not in splits:
        raise DataError(f"data.source: hf://{address} holds no train.parquet.")
    return DataSource(splits)


def _fetch_files(repository: str, subfolder: str) -> tuple[Path, list[PurePosixPath]]:
    """Return a local folder and the data's files in it, from an earlier download if the Hub does not answer."""
    if _keeps_to_downloads and (downloaded := _read_receipt(repository, subfolder)):
        return downloaded
    try:
        return _download(repository, subfolder)
    except DataError:
        raise
    except (GatedRepoError, RepositoryNotFoundError):
        raise DataError(
            f"data.source: the Hub has no data set {repository}, or it needs a login (hf auth login)."
        ) from None
    except Exception as error:  # the hub library passes on its HTTP client's own errors
        return _find_earlier_download(repository, subfolder, error)


def _find_split(path: PurePosixPath) -> str | None:
    """Return the split of `train.parquet`, `train-00000-of-00002.parquet` or `train/0000.parquet`."""
    if path.suffix.lower() != ".parquet" or path.name.startswith("."):
        return None
    match = _SHARD_NAME.fullmatch(path.stem.lower()) or _SHARD_NAME.fullmatch(path.parent.name.lower())
    return SPLIT_WORDS[match[1]] if match else None


def _find_published_split(path: PurePath) -> str:
    """Return the Hub's own name for a file's split, such as `validation_matched`."""
    if not _SHARD_NAME.fullmatch(path.stem.lower()):
        return path.parent.name
    word, rest = parse_split(path.stem)
    return str(word) if SHARD_NUMBER.fullmatch(rest) else _SHARD_SUFFIX.sub("", path.stem)


def _download(repository: str, subfolder: str) -> tuple[Path, list[PurePosixPath]]:
    revision = None
    listed = _list_files(repository, revision)
    if not any(map(_find_split, listed)):
        revision = _CONVERTED_BRANCH
        with suppress(RevisionNotFoundError):
            listed = _list_files(repository, revision)
    names = _drop_other_splits(_choose_configuration(listed, repository, subfolder), repository)
    folder = snapshot_download(
        repository, repo_type="dataset", revision=revision, allow_patterns=[str(name) for name in names]
    )
    # The receipt lets a later offline run tell a whole download from an interrupted one.
    receipt = _locate_receipt(repository, subfolder)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(receipt, json.dumps([str(folder), *map(str, names)]))
    return Path(folder), names


def _list_files(repository: str, revision: str | None) -> list[PurePosixPath]:
    info = HfApi().dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
    return [PurePosixPath(file.rfilename) for file in info.siblings or []]


def _drop_other_splits(files: list[PurePosixPath], repository: str) -> list[PurePosixPath]:
    """Return the files without those of further splits, such as `train_1k` beside `train`.

    Held-out splits that only have longer names, as MNLI's do, are all kept and joined.
    """
    kept: list[PurePosixPath] = []
    for split in SPLITS:
        published = {file: _find_published_split(file) for file in files if _find_split(file) == split}
        plain = [file for file, name in published.items() if name.lower() in SPLIT_WORDS]
        variants = sorted(set(published.values()))
        if split == "train" and not plain and len(variants) > 1 and any("_" in name for name in variants):
            options = ", ".join(f"'hf://{repository}/*{name.removeprefix(split)}*'" for name in variants)
            raise DataError(
                f"data.source: {repository} has the splits {join_names(variants)}. Choose one of: {options}."
            )
        kept += plain or list(published)
    if unused := sorted({_find_published_split(file) for file in files if file not in kept}):
        notify(f"Not read from hf://{repository}: the splits {join_names(unused)}.")
    return kept


def _read_receipt(repository: str, subfolder: str) -> tuple[Path, list[PurePosixPath]] | None:
    """Return the folder and the files of an earlier download, if all of it is still there."""
    receipt = _locate_receipt(repository, subfolder)
    if not receipt.exists():
        return None
    folder, *names = json.loads(receipt.read_bytes())
    is_whole = names and all(Path(folder, name).exists() for name in names)
    return (Path(folder), list(map(PurePosixPath, names))) if is_whole else None


def _find_earlier_download(repository: str, subfolder: str, cause: Exception) -> tuple[Path, list[PurePosixPath]]:
    downloaded = _read_receipt(repository, subfolder)
    if not downloaded:
        reason = str(cause).strip().partition("\n")[0]
        raise DataError(
            f"data.source: cannot download {repository} from the Hugging Face Hub ({reason}). "
            "Check the connection, or set data.source to a folder with its Parquet files."
        ) from None
    log.warning("The Hub did not answer. Using the copy of %s that was downloaded before.", repository)
    return downloaded


def _locate_receipt(repository: str, subfolder: str) -> Path:
    """Return the path of the file that lists a finished download's folder and then its files."""
    digest = hashlib.sha256(f"{repository}/{subfolder}".encode()).hexdigest()
    return cache_folder() / f"hub-{digest[:16]}.json"


def _choose_configuration(names: list[PurePosixPath], repository: str, subfolder: str) -> list[PurePosixPath]:
    """Return the Parquet files that `subfolder` selects, which must be those of one configuration."""
    by_configuration: dict[PurePosixPath, list[PurePosixPath]] = {}
    for name in names:
        is_selected = name.is_relative_to(subfolder) or fnmatch(str(name), subfolder)
        if is_selected and _find_split(name):
            is_in_folder_of_split = _SHARD_NAME.fullmatch(name.parent.name.lower())
            folder = name.parent.parent if is_in_folder_of_split else name.parent
            by_configuration.setdefault(folder, []).append(name)
    if not by_configuration:
        address = f"{repository}/{subfolder}".rstrip("/")
        raise DataError(f"data.source: hf://{address} holds no Parquet files named by split.")
    if len(by_configuration) > 1:
        options = ", ".join(f"hf://{repository}/{folder}" for folder in sorted(by_configuration))
        raise DataError(f"data.source: {repository} has several configurations. Choose one of: {options}.")
    return next(iter(by_configuration.values()))
