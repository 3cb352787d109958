"""What a model needs to know about the data: its shape, its classes and how inputs are scaled."""

import base64
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raysim.config.tasks import TargetKind
from raysim.core.errors import ConfigError
from raysim.data.encoding.features import Feature, replace_fills
from raysim.data.encoding.framing import Framing


@dataclass(frozen=True)
class Parties:
    """The parties of a vertical partition."""

    runs: list[list[list[int]]]
    """For each party, the start and the stop of each run of the inputs that it holds, along their last axis."""
    titles: list[str]
    """What each party holds, in words."""
    embedding: int
    """How many values a party sends for an example."""

    def __len__(self) -> int:
        return len(self.runs)


@dataclass(frozen=True)
class Description:
    """The shape, the classes and the encoding of a run's data.

    A model's input is ``(raw / scale - mean) / std``, by channel or by feature. Text is token ids as they are.
    """

    input_shape: tuple[int, ...]
    """The shape of one example as the model gets it, after any resizing and any repeating of a grey channel."""
    num_classes: int
    """The model's outputs: the classes, a regression's targets, or a language model's vocabulary."""
    classes: list[str] | None
    """The names of the classes or of the tags."""
    scale: float
    mean: list[float]
    std: list[float]
    features: list[Feature] | None = None
    """For a table, what each input stands for."""
    is_text: bool = False
    """Whether the targets are tokens or their tags, so that losses are means over those and not over examples."""
    kind: str | None = None
    """The kind of input: `image`, `series`, `tokens`, `vector`, `text`, or `several`."""
    channel_axis: int = 0
    is_resized: bool = False
    """Whether images were resized as they were decoded."""
    vocabulary: int | None = None
    """How many ids there are, for tokens and labelled text."""
    text_unit: str | None = None
    """What labelled text without a tokenizer is split into: words or characters."""
    words: list[str] | None = None
    """The vocabulary of labelled text, from the id 2. Padding is 0, and an unknown word 1."""
    columns: list[str] | None = None
    """The source's columns that the input comes from, unless the input is a table's row."""
    parts: "list[Description] | None" = None
    """Each input's description, where there are several. They are stored as one flat row, of `input_shape`."""
    framing: Framing | None = None
    """How a Hugging Face model's images get their size."""
    tokenizer: dict[str, Any] | None = None
    """For labelled text that goes through a tokenizer, its `digest`, and the id of its `padding`."""
    is_chat: bool = False
    """Whether the texts are chats, of which only the answers are predicted."""
    mask: str | None = None
    """Whether the channels come `first` or `last`, where the targets are masks that move with their images."""
    by_client: dict[str, str] | None = None
    """The packed scales by client name, where each client is standardised by its own rows."""
    target_kind: TargetKind = "class"
    """What each example's target is, as `Task.target_kind` says."""
    parties: Parties | None = None
    """Who holds which inputs, under a vertical partition."""

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Description":
        """Return the description that `run.json` holds as plain values."""
        fields: dict[str, Any] = values | {"input_shape": tuple(values["input_shape"])}
        if values.get("features"):
            fields["features"] = [Feature(**feature) for feature in values["features"]]
        if values.get("parts"):
            fields["parts"] = [cls.stored(part) for part in values["parts"]]
        if values.get("framing"):
            fields["framing"] = Framing(**values["framing"])
        if values.get("parties"):
            fields["parties"] = Parties(**values["parties"])
        return cls(**fields)

    def for_client(self, name: str | None) -> "Description":
        """Return the description of one client's inputs, which differs where each is standardised by its own rows."""
        if not self.by_client:
            return self
        if name not in self.by_client:
            raise ConfigError("client: this run standardised each client by its own rows, so name one that trained.")
        means, deviations = unpack_scales(self.by_client[name])
        inputs = []
        start = 0
        for part in self.inputs:
            channels = slice(start, start + len(part.mean))
            start = channels.stop
            scaled = part.with_moments(means[channels], deviations[channels])
            if scaled.features:  # a missing value becomes the client's own mean
                scaled = replace(scaled, features=replace_fills(scaled.features, scaled.mean))
            inputs.append(scaled)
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
    def has_classes(self) -> bool:
        """Whether each example has exactly one class."""
        return self.target_kind == "class"

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model's outputs are over its vocabulary, as those of a language model or a decoder are."""
        return self.target_kind in ("next_tokens", "text")

    @property
    def is_image(self) -> bool:
        return len(self.input_shape) == 3 and self.kind in (None, "image")

    @property
    def takes_ids(self) -> bool:
        """Whether the input is ids to embed, which are never scaled."""
        return self.is_text or self.kind in ("tokens", "text")


class OnlinePeriods(NamedTuple):
    """When a device is online, in seconds."""

    starts: list[float]
    ends: list[float]
    cycle: float
    """The time after which the periods repeat."""


@dataclass(frozen=True)
class Trace:
    """The table of `devices.trace`, which has a row for each device."""

    columns: dict[str, np.ndarray]
    """For each key of `devices` that the table gives, every row's value."""
    periods: list[OnlinePeriods] | None
    """When each row's device is online, where the table says so."""
    rows: np.ndarray | None
    """Each client's row, where the table names the clients."""
    size: int
    """The number of rows."""
    fingerprint: str


@dataclass(frozen=True)
class Federation:
    """What a schedule, a stage and an aggregator know of the run."""

    seed: int
    rounds: int
    clients: int
    """The number of clients in the population."""
    cohort: int
    """The number of clients that `server.cohort` asks for in a round."""
    is_private: bool
    data: Description
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the parameters that are sent, in the order of a delta."""
    has_classes: bool = False
    """Whether each example has a class."""


def pack_scales(mean: np.ndarray, std: np.ndarray) -> str:
    """Return one client's scales as a text. As lists, those of many clients would make `run.json` slow to read."""
    return base64.b64encode(np.stack([mean, std]).astype("<f8").tobytes()).decode()


def unpack_scales(text: str) -> np.ndarray:
    """Return the means and the deviations that `pack_scales` was given, as two rows."""
    return np.frombuffer(base64.b64decode(text), "<f8").reshape(2, -1)
