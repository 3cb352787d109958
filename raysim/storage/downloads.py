"""Models and files from the network, fetched once. What is on the disk already is used without asking again."""

import logging
import shutil
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from raysim.core.catalog import LANGUAGE_MODELS
from raysim.core.errors import DataError
from raysim.core.files import made_once
from raysim.storage import uploads

log = logging.getLogger("raysim")

TIMEOUT_SECONDS = 15
# In each, any one is enough.
CONFIG_FILES = ("config.json",)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
WEIGHTS_FILES = ("*.safetensors", "pytorch_model*.bin")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model")


def model_folder(name: str, key: str, needed: Sequence[str]) -> Path:
    """A folder that has one of the `needed` files. `name` is a folder or a Hugging Face id, which `key` set."""
    if Path(name).is_absolute():
        folder, problem = uploads.located(name), ""
    else:
        folder, problem = _snapshot(LANGUAGE_MODELS.get(name, name.removeprefix("hf://")), needed)
    if problem:
        raise DataError(
            f"{key}: {name} is no local folder, and cannot be downloaded from Hugging Face ({problem}). "
            f"Check the name and the connection, or set {key} to a local copy."
        )
    if not _has(folder, needed):
        raise DataError(f"{key}: {name} has no {' or '.join(needed)}.")
    return folder


def model_files(path: Path) -> list[Path]:
    """What a job needs of a local start, model or tokenizer: no checkpoint and no report."""
    if (path / "run.json").exists():
        return [file for file in (path / "run.json", path / "model.safetensors") if file.exists()]
    patterns = ("*.json", "*.jinja", "*.txt", "*.model", *WEIGHTS_FILES)
    return [file for pattern in patterns for file in path.glob(pattern)] if path.is_dir() else [path]


def _has(folder: Path, patterns: Sequence[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _snapshot(address: str, needed: Sequence[str]) -> tuple[Path, str]:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository, _, revision = address.partition("@")
    try:
        config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        if isinstance(config, str) and _has(folder := Path(config).parent, needed):
            return folder, ""
        log.info("Downloading %s from Hugging Face.", repository)
        for pattern in needed:  # one form of the weights is enough
            wanted = [*_SMALL_FILES, pattern]
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=wanted, ignore_patterns=["*/*"])
            )
            if _has(folder, needed):
                break
    except Exception as error:  # the hub library passes on its HTTP client's own errors
        return Path(), str(error).strip().partition("\n")[0] or type(error).__name__
    return folder, ""


def downloaded_file(url: str, folder: Path, key: str) -> Path:
    path = folder / url.rpartition("/")[2]

    def download(target: Path) -> None:
        log.info("Downloading %s.", url)
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException("the connection broke off")
        except (OSError, HTTPException) as error:
            raise DataError(
                f"{key}: cannot download {url} ({error}). Download it elsewhere, and save it as {path} "
                f"or set {key} to its path."
            ) from None

    return made_once(path, download, may_be_supplied=True)
