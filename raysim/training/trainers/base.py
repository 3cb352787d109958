"""The interface of a trainer: it says whether it can train a model, and then carries out requests."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from raysim.config.schema import Config
from raysim.data.clients.layout import Block
from raysim.data.description import Description
from raysim.tasks.base import Task
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.purity.inspection import Purity
from raysim.training.requests import Request, Trained


class DryRunRecord(Protocol):
    """What the method did on one made-up client, before the run."""

    @property
    def requests(self) -> Sequence[Request]: ...

    @property
    def failure(self) -> str | None:
        """The error that the method raised, if any."""

    @property
    def uses_module(self) -> bool:
        """Whether the method called `Client.module`."""

    @property
    def holds_copies(self) -> bool:
        """Whether a client that waits for its group holds vectors of the model's size."""


@dataclass(frozen=True)
class TrainingFacts:
    """What a trainer knows about a run when it judges a model."""

    config: Config
    """Its device and threads are known. Its execution path and group sizes may still be `auto`."""
    task: Task
    data: Description
    clients: int
    largest_client: int
    """The number of examples on the largest client."""
    sample: Block
    """The first training examples, to try the model on."""
    dry_run: DryRunRecord
    method_name: str
    server_trains: bool
    """Whether the method trains a model on the server."""
    sends_single_updates: bool
    """Whether each client's update travels to the aggregator, and not only each group's sum."""
    has_destinations: bool = False
    """Whether each client's delta may have a sum of its own, and each client a model of its own to start from."""
    purity_cache: dict[object, Purity] = field(default_factory=dict, init=False, repr=False)
    """By the model's constructor, so that several trainers inspect a model only once."""

    @property
    def device(self) -> str:
        return self.config.resources.device


class GroupSize(NamedTuple):
    """The most examples and the most clients in a group, which is one job for a worker."""

    examples: int
    clients: int


@dataclass(frozen=True)
class Prepared:
    """A trainer's answer if it can train a model: the models with what it needs in them, and its size of a group."""

    model: ModelSpec
    other_models: Mapping[str, ModelSpec]
    group_size: GroupSize
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unsupported:
    """A trainer's answer if it cannot train a model."""

    reason: str
    """The rest of a sentence that begins with, for example, "The compiled path"."""
    is_notable: bool = False
    """Whether the user is to hear of it in any case, as of a missing compiler or a failed parity check."""


class Trainer(ABC):
    """One way to carry out requests. Its class methods run on the driver, and an instance on each worker.

    An instance owns nothing but scratch memory.
    """

    path: ClassVar[str]
    """Its name in `resources.path`."""
    group_sizes: ClassVar[Mapping[str, GroupSize]]
    """The default on each type of device.

    Where clients step together, small groups would be all messaging. Where they train one after another, large groups
    would leave workers idle.
    """
    fallbacks: ClassVar[tuple[type["Trainer"], ...]] = ()
    """The trainers that are offered the requests that this one does not accept, before the plain one is."""
    steps_together: ClassVar[bool] = False
    """Whether it takes the requests of a whole group of clients at once."""
    mixes_versions: ClassVar[bool] = False
    """Whether those requests may come from different versions of the server's model."""
    may_draw = True
    """Whether its steps may draw from the global generators, which each client must then have seeded."""

    @abstractmethod
    def __init__(self, model_cache: ModelCache) -> None: ...

    @classmethod
    def allows(cls, model: ModelSpec, config: Config) -> bool:
        """Return whether the settings leave this trainer open. This is cheap, and needs no dry run."""
        return True

    @classmethod
    def goes_first(cls, dry_run: DryRunRecord) -> bool:
        """Return whether this trainer suits the method better than those that are usually tried before it."""
        return False

    @classmethod
    @abstractmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        """Return what this trainer needs for a run, or why it cannot serve it. The clients train `model`."""

    @staticmethod
    @abstractmethod
    def accepts(request: Request) -> bool:
        """Return whether this trainer can carry out the request, on a model that it has prepared."""

    @abstractmethod
    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        """Yield the result of each request, in order. Between two results, other trainers may use the model."""
