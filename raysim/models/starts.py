"""Starting weights, and the inputs that they were trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raysim.config.schema import Config
from raysim.core.errors import ConfigError, DataError
from raysim.core.notices import notify
from raysim.data.description import Description
from raysim.data.encoding.features import Feature

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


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
        if not self.inputs:
            return data
        self._check_same_meaning(self.inputs, data)
        if data.takes_ids:
            return data
        if data.parts:
            theirs = self.inputs.get("parts") or [None] * len(data.parts)
            return (
                replace(
                    data,
                    parts=[
                        replace(self, inputs=own).suited(part, config)
                        for own, part in zip(theirs, data.parts, strict=True)
                    ],
                )
                if len(theirs) == len(data.parts)
                else data
            )
        mean, std, channels = list(self.inputs["mean"]), list(self.inputs["std"]), len(data.mean)
        if data.is_image and (channels, len(mean)) == (1, 3):
            data = replace(data, input_shape=(3, *data.input_shape[1:]), mean=data.mean * 3, std=data.std * 3)
        if config.data.mean or not config.data.normalize:
            return data
        if data.is_image and (channels, len(mean)) == (3, 1):
            mean, std = mean * 3, std * 3
        if len(mean) != len(data.mean):
            notify(f"{self.origin} was trained on inputs with {len(mean)} scales, so these are standardised afresh.")
            return data
        return replace(data, mean=mean, std=std)

    def _check_same_meaning(self, inputs: Mapping[str, Any], data: Description) -> None:
        """Refuse words or columns in other places than the start's. Its weights would fit, and mean nothing."""
        if inputs.get("words") and data.words and inputs["words"] != data.words:
            raise ConfigError(
                f"model.init: {self.origin} numbered its words otherwise than this run does. Set data.words to its "
                "list, which is `run.data.words`, or `inputs.words` in an export's raysim_export.json."
            )
        if inputs.get("tokenizer") and data.tokenizer and inputs["tokenizer"]["digest"] != data.tokenizer["digest"]:
            raise ConfigError(f"model.init: {self.origin} was trained with another tokenizer. Set data.tokenizer.")
        if not (inputs.get("features") and data.features):
            return
        theirs = [_name_feature(Feature(**feature)) for feature in inputs["features"]]
        ours = map(_name_feature, data.features)
        for place, (their_input, our_input) in enumerate(zip_longest(theirs, ours, fillvalue="nothing"), start=1):
            if their_input.casefold() != our_input.casefold():
                raise ConfigError(
                    f"model.init: input {place} was {their_input} in {self.origin}, and is {our_input} here. "
                    "Give its columns in its order as data.input, and its categories as data.categories."
                )


def _name_feature(feature: Feature) -> str:
    column = f"the column {feature.column!r}"
    return column if feature.category is None else f"the category {feature.category!r} of {column}"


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
    if isinstance(loaded, Mapping):
        loaded = {key: v for key, v in loaded.items() if isinstance(v, Tensor) or not str(key).endswith("_extra_state")}
    if not isinstance(loaded, Mapping) or not loaded or not all(isinstance(v, Tensor) for v in loaded.values()):
        raise DataError(f"model.init: {path} should hold a state_dict, which maps names to tensors.")
    is_wrapped = all(str(name).startswith("module.") for name in loaded)  # as DataParallel saves them
    return {str(name).removeprefix("module." * is_wrapped): tensor for name, tensor in loaded.items()}
