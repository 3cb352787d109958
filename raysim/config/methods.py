"""What each method asks of a config. Checking a config needs this and not the method's code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from raysim.config import method_files
from raysim.config.base import Count, NonNegative, Positive, Repeats, Settings, Share
from raysim.config.parts import Choice, users_class
from raysim.config.ranges import Range
from raysim.core.errors import ConfigError, suggest
from raysim.storage import usercode


@dataclass(frozen=True)
class Traits:
    """Which of the standard settings a method reads. Setting any other is an error."""

    client_optimizers: tuple[str, ...] = ("sgd", "adam")
    server_optimizers: tuple[str, ...] = ()
    """Empty for a method with a server rule of its own."""
    federated: bool = True
    """False pools the data into one client."""
    ignores: tuple[str, ...] = ()
    """Further keys that the method does not read."""
    implies: Mapping[str, Any] = field(default_factory=dict)
    """Values that the method has built in. A config may state them, but no others."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that replace the schema's."""
    search_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Log-scale ranges for standard keys such as `client.lr`. A setting of the method's own declares a `Range`."""
    exact_mean: bool = False
    """The server's state is right only while it gets the plain mean of this round's updates."""
    sends_delta: bool = True
    """False where the server does not use the clients' deltas, so that stages and rules would act on nothing."""
    global_model: bool = True
    """False where the run's model does not travel. Its results are then those of the personal models."""
    standardises_alone: bool = False
    """The clients share nothing, so each one's inputs are standardised by its own rows."""
    needs_classes: bool = False
    """Each example must have one class."""
    needs_public_data: bool = False
    asynchronous: bool = False
    """Its own `update_server` is right for a buffer of stale updates too."""
    features: tuple[str, ...] = ()
    """What `config.compatibility` would otherwise learn only in a visit, such as `sums` or `upload`."""
    extras_follow_update: bool = False
    """Its sums, uploads and weights come from the trained weights alone, so that DP-SGD covers them."""

    def but(self, **changes: Any) -> "Traits":
        """A copy with these changes."""
        return replace(self, **changes)


class FedDynSettings(Settings):
    alpha: Annotated[Positive, Range(1e-3, 1)] = 0.01
    """The weight α of the dynamic regulariser."""
    evaluate_cohort_mean: bool = False
    """Also evaluate the mean of the cohort's models, as FedDyn's own code does."""


class ScaffoldSettings(Settings):
    option: Literal[1, 2] = 2
    """The new control variate is the gradient at the server's model (1), or comes from the update (2)."""


class FedGKTSettings(Settings):
    server_model: Literal["resnet49", "resnet55", "resnet11"] = "resnet55"
    """The server's network: 23.5, 0.59 or 0.03 million parameters."""
    temperature: Positive = 3.0
    """The temperature of both distillation losses."""
    client_ce_weight: NonNegative = 1.0
    """The weight of cross-entropy on the clients."""
    client_kd_weight: NonNegative = 0.5
    """The weight of distillation from the server's logits."""
    server_ce_weight: NonNegative = 1.0
    """The weight of cross-entropy on the server."""
    server_kd_weight: NonNegative = 0.0
    """The weight of distillation from the clients' logits. 0 is the loss CE; above 0, CE+KD."""
    server_epochs: Repeats = 2
    """The server's passes over each round's uploads."""
    server_batch_size: Count = 32
    """Examples a server step."""
    server_lr: Annotated[Positive, Range(1e-3, 0.1)] = 0.01
    """The rate of the server's SGD."""
    server_momentum: Share = 0.9
    """The momentum of the server's SGD."""
    server_weight_decay: NonNegative = 0.0
    """The weight decay of the server's SGD."""
    server_order: Literal["shuffled", "by_client"] = "shuffled"
    """Mix the clients in the server's batches, or go client by client in a fixed order."""


SERVER_OPTIMIZERS = ("sgd", "momentum", "adam", "yogi", "adagrad")


@dataclass(frozen=True)
class Method(Choice):
    traits: Traits


FEDOPT = Traits(
    ("sgd", "proximal", "nova", "gd", "adam"), SERVER_OPTIMIZERS, asynchronous=True, extras_follow_update=True
)
FEDDYN = Traits(
    ("sgd",),
    ignores=("server.weighting",),
    implies={"server.optimizer": "sgd", "server.lr": 1},
    exact_mean=True,
)
SCAFFOLD = Traits(("sgd",), ("sgd",), ignores=("server.weighting",), exact_mean=True, extras_follow_update=True)
FEDGKT = Traits(
    ignores=("server.weighting", "diagnostics.every", "diagnostics.distance"),
    implies={"model.name": "resnet8", "model.init": "random", "model.trainable": "all"},
    defaults={"model.name": "resnet8", "client.lr": 0.05, "client.momentum": 0.9, "asynchrony.buffer": 1},
    asynchronous=True,
    features=("reads",),
    sends_delta=False,
)
CENTRALIZED = Traits(
    federated=False, ignores=("client.steps",), defaults={"evaluation.every": 1}, extras_follow_update=True
)
LOCAL = Traits(
    ignores=("server.weighting",),
    defaults={"server.cohort": 1.0},
    sends_delta=False,
    global_model=False,
    standardises_alone=True,
)

# Declared here, so that checking the commonest configs does not wait for PyTorch. The rest declare themselves.
_GENERAL = {
    method.name: method
    for method in (
        Method("fedopt", Settings, "algorithms.fedopt:FedOpt", FEDOPT),
        Method("feddyn", FedDynSettings, "algorithms.feddyn:FedDyn", FEDDYN),
        Method("scaffold", ScaffoldSettings, "algorithms.scaffold:Scaffold", SCAFFOLD),
        Method("fedgkt", FedGKTSettings, "algorithms.fedgkt:FedGKT", FEDGKT),
        Method("centralized", Settings, "algorithms.centralized:Centralized", CENTRALIZED),
        Method("local", Settings, "algorithms.local:Local", LOCAL),
    )
}


class _BuiltIn(Mapping[str, Method]):
    """A method's file is imported when it is first asked for."""

    def __getitem__(self, name: str) -> Method:
        return _GENERAL.get(name) or _as_method(method_files.class_in(name), name)

    def __contains__(self, name: object) -> bool:
        return name in _GENERAL or name in method_files.method_modules()

    def __iter__(self) -> Iterator[str]:
        return iter([*_GENERAL, *method_files.method_modules()])

    def __len__(self) -> int:
        return len(_GENERAL) + len(method_files.method_modules())


BUILT_IN = _BuiltIn()


def find_method(name: Any) -> Method:
    """The method that `algorithm.name` names."""
    if not isinstance(name, str) or usercode.names_code(name):
        return _as_method(name)
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name in (offered := method_files.offered().names):
        return _as_method(method_files.offered_class(name), name)
    raise ConfigError(
        f"algorithm.name: unknown method {name!r}. {suggest(name, [*BUILT_IN, *offered])} "
        "FedAvg, FedProx, FedNova and FedAdam are fedopt with a client.optimizer and a server.optimizer. "
        "Your own method is file.py:Class."
    )


def _as_method(reference: Any, name: str | None = None) -> Method:
    found = users_class(reference, "algorithm.name", "Algorithm", ", with a train_client method")
    return Method(name or found.__name__, found.Settings, found, found.traits)
