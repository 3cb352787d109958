"""What a hierarchy, a stream and a vertical partition need of the rest of a config."""

from typing import Any

from raysim.config.effects import Declaration, Effect
from raysim.config.schema import Config
from raysim.config.shape_schema import HierarchyConfig, StreamConfig
from raysim.core.errors import ConfigError


def declare_hierarchy(method_class: Any, settings: HierarchyConfig) -> Declaration:
    """Return what edge servers do and refuse. A method whose server they could not stand in for is refused here."""
    has_own_protocol = method_class.asks_clients() or method_class.chooses_cohort() or method_class.times_own_round()
    if method_class.has_own_server() or has_own_protocol:
        raise ConfigError(
            f"hierarchy: an edge server takes the mean of its clients' updates, and {method_class.__name__} has a "
            "round or a server step of its own."
        )
    refuses = {
        Effect.OVER_SELECTION: "an edge server's clients all arrive together, so {} could not take the first.",
        Effect.NO_DELTA: "{} sends no update for an edge server to average.",
    }
    if settings.rounds > 1:
        refuses[Effect.OWN_GRADIENTS] = "an edge server averages trained models, and {} sends gradients."
    return Declaration("hierarchy", {Effect.DESTINATIONS: "hierarchy"}, refuses)


def declare_stream(settings: StreamConfig) -> Declaration:
    refuses = {
        Effect.ASYNCHRONY: "under {}, an update would arrive in another stage than it began in.",
        Effect.PRIVATE_EXAMPLES: "a client's size then follows its data, which the ε of {} does not cover.",
    }
    return Declaration("stream", {Effect.CHANGING_DATA: "stream"}, refuses)


def check_shapes(config: Config) -> None:
    """Refuse the values that a stream or a vertical partition cannot work with."""
    if config.partition.kind == "vertical" and config.algorithm.name != "vertical":
        raise ConfigError("partition.kind: under vertical, no party can train alone. Set algorithm.name=vertical.")
    if config.stream.kind:
        _check_stream(config)


def _check_stream(config: Config) -> None:
    stream = config.stream
    rounds = stream.rounds or config.rounds
    if 0 < rounds < stream.stages:
        raise ConfigError(
            f"stream.stages: {stream.stages} stages need at least as many rounds, and there are {rounds}."
        )
    if stream.concepts is not None and len(stream.concepts) != stream.stages:
        raise ConfigError(
            f"stream.concepts: it has {len(stream.concepts)} rows, and needs one for each of {stream.stages} stages."
        )
    if stream.kind == "classes" and stream.memory and stream.loss_over == "current":
        raise ConfigError("stream.loss_over: current would mask the classes that stream.memory keeps. Use seen.")
    if stream.lwf and (config.algorithm.name != "fedopt" or config.client.optimizer in ("gd", "nova")):
        raise ConfigError("stream.lwf: it adds a term to the local steps of fedopt, and goes with no other method.")
    if config.stopping.watches:
        raise ConfigError("stopping: each stage of a stream has other validation data, so no round is the best.")
    if stream.kind == "classes" and config.privacy.is_on and config.privacy.noise_at == "client":
        raise ConfigError(
            "privacy.noise_at: a client's absence from a stage tells the server which classes it lacks, which the "
            "client's noise does not hide. Use noise at the server."
        )
