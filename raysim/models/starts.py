"""From `model.init` to tensors, and to the inputs that they were trained on."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raysim import uploads
from raysim.buckets import Remote, downloaded, is_url
from raysim.config.catalog import PRETRAINED, is_language_model
from raysim.config.schema import Config
from raysim.data.description import Description
from raysim.downloads import WEIGHTS_FILES, downloaded_file, model_folder
from raysim.errors import ConfigError, DataError
from raysim.models import language
from raysim.runs.directory import RunDirectory, open_directory

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_IMAGENET_HEADS = ("fc.weight", "classifier.1.weight")


@dataclass(frozen=True)
class Start:
    origin: str
    tensors: dict[str, Tensor]
    inputs: Mapping[str, Any] | None = None
    """The `mean` and `std` that the weights expect, where that is known."""
    classes: list[str] | None = None
    fingerprint: str | None = None
    """In place of a digest of the tensors."""
    keep_head: bool = True
    """Where it fits."""

    def suited(self, data: Description, config: Config) -> Description:
        """The data as these weights want it."""
        if not self.inputs or data.is_text:
            return data
        mean, std, channels = list(self.inputs["mean"]), list(self.inputs["std"]), data.input_shape[0]
        if data.is_image and (channels, len(mean)) == (1, 3):
            data = replace(data, input_shape=(3, *data.input_shape[1:]), mean=data.mean * 3, std=data.std * 3)
        if config.data.mean or not config.data.normalize:
            return data
        if data.is_image and (channels, len(mean)) == (3, 1):
            mean, std = mean * 3, std * 3
        return replace(data, mean=mean, std=std) if len(mean) == data.input_shape[0] else data


def find_start(config: Config) -> Start | None:
    name, init = config.model.name, config.model.init
    if init == "random":
        return None
    if init == "pretrained":
        init = name if is_language_model(name) else PRETRAINED[name]
    if init.startswith("https://"):
        file = downloaded_file(init, Path(torch.hub.get_dir(), "checkpoints"), "model.init")
        return Start(init, read_weights(file), IMAGENET)
    if is_url(init):
        is_run = Remote.at(init).read("run.json") is not None
        path = open_directory(init).path if is_run else downloaded(init, "model.init")
    elif Path(init).is_absolute():
        path = uploads.located(init)
    else:
        path = model_folder(init, "model.init", WEIGHTS_FILES)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise DataError(f"model.init: there is no file or folder {path}.")
    run = RunDirectory(path.parent if path.name == "model.safetensors" else path)
    if run.record_file.exists():
        return _from_run(run, init)
    if path.is_dir():
        return _from_folder(path, init, is_language_model(name))
    tensors = read_weights(path)
    is_imagenet = any(len(tensors.get(head, ())) == 1000 for head in _IMAGENET_HEADS)
    return Start(init, tensors, IMAGENET if is_imagenet else None)


def read_weights(path: Path) -> dict[str, Tensor]:
    """safetensors, or PyTorch's format restricted to tensors and plain containers."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        loaded: Any = (
            safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        )
    except Exception:  # damage shows as almost any kind, and PyTorch's text advises loading without restriction
        raise DataError(
            f"model.init: {path} is cut off, or holds more than tensors. Save a state_dict, with safetensors or "
            "torch.save. Pickled models and other objects are not loaded."
        ) from None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(loaded, Mapping) and isinstance(loaded.get(wrapper), Mapping):
            loaded = loaded[wrapper]
    if not isinstance(loaded, Mapping) or not loaded or not all(isinstance(v, Tensor) for v in loaded.values()):
        raise DataError(f"model.init: {path} should hold a state_dict, which maps names to tensors.")
    is_wrapped = all(str(name).startswith("module.") for name in loaded)  # as DataParallel saves them
    return {str(name).removeprefix("module." * is_wrapped): tensor for name, tensor in loaded.items()}


def _from_run(run: RunDirectory, origin: str) -> Start:
    record = run.record()
    if record["status"] != "finished":
        raise ConfigError(f"model.init: the run {origin} has not finished. Finish it with `raysim resume`.")
    return Start(origin, read_weights(run.fetched(run.model_file)), record["data"], record["data"]["classes"])


def _from_folder(folder: Path, origin: str, is_language: bool) -> Start:
    if is_language:
        return Start(origin, language.pretrained_tensors(folder, origin))
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS_FILES)), None)
    if not files:
        raise DataError(f"model.init: {origin} holds neither a run nor {' or '.join(WEIGHTS_FILES)}.")
    tensors = {name: tensor for file in files for name, tensor in read_weights(file).items()}
    try:
        settings = json.loads((folder / "config.json").read_bytes())["pretrained_cfg"]  # timm's
        return Start(origin, tensors, {key: list(map(float, settings[key])) for key in IMAGENET})
    except (OSError, ValueError, KeyError, TypeError):
        return Start(origin, tensors)
