"""What a model needs to know about the data: its shape, its classes and how inputs are scaled."""

import base64
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raysim.core.errors import ConfigError
from raysim.data.encoding.features import Feature, with_fills
from raysim.data.encoding.framing import Framing


@dataclass(frozen=True)
class Description:
    """A model's input is ``(raw / scale - mean) / std``, by channel or by feature. Text is token ids as they are."""

    input_shape: tuple[int, ...]
    """As the model gets it, after any resizing and any repeating of a grey channel."""
    num_classes: int
    """For regression, the number of targets. For text, the size of the vocabulary."""
    classes: list[str] | None
    scale: float
    mean: list[float]
    std: list[float]
    features: list[Feature] | None = None
    """For a table, what each input stands for."""
    is_text: bool = False
    """It is a language model's."""
    kind: str | None = None
    """image, series, tokens, vector, text, or several."""
    channel_axis: int = 0
    is_resized: bool = False
    """Images were resized as they were decoded."""
    vocabulary: int | None = None
    """How many ids there are, for tokens and labelled text."""
    text_unit: str | None = None
    words: list[str] | None = None
    """Of labelled text, from the id 2. Padding is 0, and an unknown word 1."""
    columns: list[str] | None = None
    """Those of the source that the input comes from, unless it is a table's row."""
    parts: "list[Description] | None" = None
    """Several inputs. They are stored as one flat row, whose shape `input_shape` is."""
    framing: Framing | None = None
    """How a Hugging Face model's images get their size."""
    tokenizer: dict[str, Any] | None = None
    """Of labelled text that goes through one: its `digest`, and the id of its `padding`."""
    is_chat: bool = False
    """Only the answers are predicted."""
    mask: str | None = None
    """Where the targets are masks that move with their images: whether their channels come `first` or `last`."""
    by_client: dict[str, str] | None = None
    """Where each client is standardised by its own rows, its packed scales. `of_client` reads them."""

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Description":
        features = values.get("features") and [Feature(**feature) for feature in values["features"]]
        parts = values.get("parts") and list(map(cls.stored, values["parts"]))
        framing = values.get("framing") and Framing(**values["framing"])
        return replace(
            cls(**values), input_shape=tuple(values["input_shape"]), features=features, parts=parts, framing=framing
        )

    def of_client(self, name: str | None) -> "Description":
        """Return the description of one client's inputs, which differs where each is standardised by its own rows."""
        if not self.by_client:
            return self
        if name not in self.by_client:
            raise ConfigError("client: this run standardised each client by its own rows, so name one that trained.")
        scales = unpacked_scales(self.by_client[name])
        inputs = []
        for part in self.inputs:
            (mean, std), scales = np.split(scales, [len(part.mean)], axis=1)
            scaled = part.with_moments(mean, std)
            inputs.append(replace(scaled, features=scaled.features and with_fills(scaled.features, scaled.mean)))
        return replace(self.with_inputs(inputs), by_client=None)

    def with_moments(self, mean: np.ndarray, std: np.ndarray) -> "Description":
        """Return the description with the means and deviations of its stored values, which are not yet scaled."""
        return replace(self, mean=(mean / self.scale).tolist(), std=(std / self.scale).tolist())

    @property
    def inputs(self) -> "list[Description]":
        """The description of each input: the parts, or else this one."""
        return self.parts or [self]

    def with_inputs(self, inputs: "list[Description]") -> "Description":
        """Return the description with these in place of its `inputs`."""
        return replace(self, parts=inputs) if self.parts else inputs[0]

    @property
    def is_image(self) -> bool:
        return len(self.input_shape) == 3 and self.kind in (None, "image")

    @property
    def takes_ids(self) -> bool:
        return self.is_text or self.kind in ("tokens", "text")


@dataclass(frozen=True)
class Trace:
    """A table of devices."""

    columns: dict[str, np.ndarray]
    periods: list[tuple[list[float], list[float], float]] | None
    """By row: when it comes on, when it goes off, and after how long that repeats."""
    rows: np.ndarray | None
    """By client, where the table names them."""
    size: int
    fingerprint: str


@dataclass(frozen=True)
class Federation:
    """What a schedule, a stage and an aggregator know of the run."""

    seed: int
    rounds: int
    clients: int
    """The population."""
    cohort: int
    """The clients that `server.cohort` asks for in a round."""
    is_private: bool
    data: Description
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of the parameters that are sent, in the order of a delta."""
    has_classes: bool = False
    """Each example has one."""


def packed_scales(mean: np.ndarray, std: np.ndarray) -> str:
    """Return one client's scales as a text. As lists, those of many clients would make `run.json` slow to read."""
    return base64.b64encode(np.stack([mean, std]).astype("<f8").tobytes()).decode()


def unpacked_scales(text: str) -> np.ndarray:
    """Return the means and the deviations that `packed_scales` was given, as two rows."""
    return np.frombuffer(base64.b64decode(text), "<f8").reshape(2, -1)
