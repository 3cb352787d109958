"""What each method asks of a config. Checking a config needs this and not the method's code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from raysim.config import method_files
from raysim.config.base import Positive, Settings
from raysim.config.effects import Effect
from raysim.config.key_rules import A_CLASS
from raysim.config.parts import Choice, import_built_in, users_class
from raysim.config.ranges import Range
from raysim.config.schema import Config
from raysim.core.errors import ConfigError, suggest_nearest
from raysim.storage import usercode


@dataclass(frozen=True)
class Traits:
    """Which of the standard settings a method reads. Setting any other is an error."""

    client_optimizers: tuple[str, ...] = ("sgd", "adam", "adamw", A_CLASS)
    """The values of `client.optimizer` that it takes. "a class" stands for any `torch.optim` class."""
    server_optimizers: tuple[str, ...] = ()
    """The values of `server.optimizer` that it takes. There are none for a method with a server step of its own."""
    federated: bool = True
    """False pools the data into one client."""
    ignores: tuple[str, ...] = ()
    """Further keys that the method does not read."""
    implies: Mapping[str, Any] = field(default_factory=dict)
    """Values that the method has built in. A config may state them, but no others."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """Values that the run must have. They are the defaults, and a config may state no others."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that replace the schema's, or those of a part that the config names."""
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
    """`data.public` must be set."""
    asynchronous: bool = False
    """Its own `update_server` is right for a buffer of stale updates too."""
    features: tuple[Effect | str, ...] = ()
    """The effects of its clients' work, such as `Effect.SUMS`, so that a config is refused before any client runs."""
    refuses: Mapping[Effect, str] = field(default_factory=dict)
    """The effects that it cannot work with, each with the reason. `{}` there stands for the other part."""
    fixed_destinations: bool = False
    """A client's `ClientUpdate.to` follows from its number and the round, never from its data, as privacy needs."""
    extras_follow_update: bool = False
    """Its sums, uploads and weights come from the trained weights alone, so that DP-SGD covers them."""

    def but(self, **changes: Any) -> "Traits":
        """Return a copy with these changes."""
        return replace(self, **changes)


class FedDynSettings(Settings):
    alpha: Annotated[Positive, Range(1e-3, 1)] = 0.01
    """The weight α of the dynamic regulariser."""
    evaluate_cohort_mean: bool = False
    """Also evaluate the mean of the cohort's models, as FedDyn's own code does."""


SERVER_OPTIMIZERS = ("sgd", "momentum", "nesterov", "adam", "yogi", "adagrad")


@dataclass(frozen=True)
class Method(Choice):
    """A method that a config has named."""

    traits: Traits


FEDOPT = Traits(
    ("sgd", "proximal", "nova", "gd", "adam", "adamw", A_CLASS),
    SERVER_OPTIMIZERS,
    asynchronous=True,
    extras_follow_update=True,
)
FEDDYN = Traits(
    ("sgd",),
    ignores=("server.weighting",),
    implies={"server.optimizer": "sgd", "server.lr": 1},
    exact_mean=True,
)
CENTRALIZED = Traits(
    federated=False,
    ignores=("client.steps",),
    implies={"client.keep_state": True},
    defaults={"evaluation.every": 1},
    extras_follow_update=True,
)
LOCAL = Traits(
    ignores=("server.weighting",),
    implies={"client.keep_state": True},
    defaults={"server.cohort": 1.0},
    sends_delta=False,
    global_model=False,
    standardises_alone=True,
)

# The commonest methods are declared here, so that checking their configs does not wait for PyTorch.
_DECLARED = {
    "fedopt": Method("fedopt", Settings, "algorithms.fedopt:FedOpt", FEDOPT),
    "feddyn": Method("feddyn", FedDynSettings, "algorithms.feddyn:FedDyn", FEDDYN),
    "centralized": Method("centralized", Settings, "algorithms.centralized:Centralized", CENTRALIZED),
    "local": Method("local", Settings, "algorithms.local:Local", LOCAL),
}
_FEDNOVA = replace(_DECLARED["fedopt"], source="algorithms.fednova:FedNova")
_LWF = replace(_DECLARED["fedopt"], source="algorithms.lwf:LwF")
# The methods whose files are directly in `raysim/algorithms`, in the order that lists show them.
_GENERAL = ("fedopt", "feddyn", "scaffold", "fedgkt", "centralized", "local")


class _BuiltIn(Mapping[str, Method]):
    """The built-in methods by name. A method's file is imported when it is first asked for."""

    def __getitem__(self, name: str) -> Method:
        if name in _DECLARED:
            return _DECLARED[name]
        module = f"raysim.algorithms.{name}" if name in _GENERAL else method_files.method_modules()[name]
        return _as_method(method_files.find_method_class(module), name)

    def __contains__(self, name: object) -> bool:
        return name in _GENERAL or name in method_files.method_modules()

    def __iter__(self) -> Iterator[str]:
        return iter([*_GENERAL, *method_files.method_modules()])

    def __len__(self) -> int:
        return len(_GENERAL) + len(method_files.method_modules())


BUILT_IN = _BuiltIn()
# The published methods that are settings of fedopt, which is the default.
_RECIPES = {
    "fedavg": "It is the default, so leave algorithm out, or set algorithm=fedopt.",
    "fedsgd": "In its place, set client.optimizer=gd, and the learning rate as server.lr.",
    "fedprox": "In its place, set client.optimizer=proximal, and client.mu.",
    "fednova": "In its place, set client.optimizer=nova.",
    "fedavgm": "In its place, set server.optimizer=momentum.",
    "fedadam": "In its place, set server.optimizer=adam.",
    "fedyogi": "In its place, set server.optimizer=yogi.",
    "fedadagrad": "In its place, set server.optimizer=adagrad.",
    "fedbuff": "In its place, set asynchrony.kind=fedbuff.",
    "fedasync": "In its place, set asynchrony.kind=fedasync.",
    "diloco": "Start from its preset, with `raysim run diloco` or `base: diloco`.",
}


def find_configured_method(config: Config) -> Method:
    """Return the method that a whole config asks for, with the edge servers of any `hierarchy`."""
    method = find_flat_method(config)
    if not config.hierarchy.is_on:
        return method
    return replace(method, source=import_built_in("algorithms.hierarchy:add_edge_servers")(method.load()))


def find_flat_method(config: Config) -> Method:
    """Return the method without any edge servers. FedNova is asked for as a client optimizer, and LwF by `stream`."""
    if config.algorithm.name == "fedopt" and config.stream.lwf:
        return _LWF
    if config.algorithm.name == "fedopt" and config.client.optimizer == "nova":
        return _FEDNOVA
    return find_method(config.algorithm.name)


def find_method(name: Any) -> Method:
    """Return the method that `algorithm.name` names."""
    if not isinstance(name, str) or usercode.names_code(name):
        return _as_method(name)
    if name in BUILT_IN:
        return BUILT_IN[name]
    offered = method_files.list_entry_points().names
    if name in offered:
        return _as_method(method_files.load_entry_point(name), name)
    recipe = _RECIPES.get(name.lower().replace("-", "").replace("_", ""))
    if recipe:
        raise ConfigError(f"algorithm.name: {name} is no method of its own here, but a setting of fedopt. {recipe}")
    raise ConfigError(
        f"algorithm.name: unknown method {name!r}. {suggest_nearest(name, [*BUILT_IN, *offered])} "
        "FedAvg, FedProx, FedNova and FedAdam are fedopt with a client.optimizer and a server.optimizer. "
        "Your own method is file.py:Class."
    )


def check_method_suits_targets(method: Method, task: object, target_kind: str | None) -> None:
    """Refuse a method that needs classes, under a task that is known to have none."""
    if method.traits.needs_classes and target_kind not in ("class", None):
        raise ConfigError(
            f"algorithm.name: {method.name} needs a class for each example, which the task "
            f"{usercode.describe(task)} does not have."
        )


def _as_method(reference: Any, name: str | None = None) -> Method:
    method_class = users_class(reference, "algorithm.name", "Algorithm", ", with a train_client method")
    return Method(name or method_class.__name__, method_class.Settings, method_class, method_class.traits)
