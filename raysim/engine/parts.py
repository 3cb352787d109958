"""Building the parts around a run's method: its schedule, its stages and its aggregation rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from raysim.algorithms.base import Algorithm
from raysim.algorithms.messages import CLIENT_MODEL
from raysim.config.compatibility import check_compatibility
from raysim.config.effects import Compatibility, Declaration, Effect, caused_by
from raysim.config.methods import Method
from raysim.config.parts import find_part
from raysim.config.pluggable import Pluggable
from raysim.config.schema import Config
from raysim.config.stage_list import Position, list_stages
from raysim.core.errors import ConfigError
from raysim.core.parts import Part
from raysim.core.secrecy import Secret
from raysim.core.weights import Weights
from raysim.data.description import Description, Federation, Trace
from raysim.models.freezing import FROZEN_MARK
from raysim.models.introspection import is_batch_norm
from raysim.systems.building import build_schedule, is_sampled_in_secret
from raysim.systems.method_hooks import MethodHooks
from raysim.systems.schedule import Schedule
from raysim.training.buffers import as_real
from raysim.updates.aggregators.base import Aggregator
from raysim.updates.stages.base import RunFacts, Stage

# The names under which the state and the metrics of these parts are kept. Each stage has a name of its own.
METHOD = "method"
SELECTION = "selection"
AGGREGATION = "aggregation"


@dataclass(frozen=True)
class Parts:
    """A run's schedule, stages and aggregation rule, which the engine knows by their interfaces alone."""

    schedule: Schedule
    stages: dict[str, Stage]
    """The stages by name, in the order that a client's update passes through."""
    aggregator: Aggregator
    sends: Part | None
    """The part of the model that travels, or None where all of it does."""
    compatibility: Compatibility
    """What all the parts have declared, against which the effects that show during the run are checked."""
    secret: Secret
    """What a private run's noise and sampling follow."""
    variances: Tensor | None = None
    """A mask of the sent statistics that cannot be negative. Only a rule that reads single updates needs it."""
    train_calls: int = 1
    """The most calls of `Server.train` in a round that the stages are told to expect one client in."""

    @cached_property
    def hostile(self) -> frozenset[int]:
        """The malicious clients."""
        return frozenset().union(*(stage.hostile for stage in self.stages.values()))

    @cached_property
    def is_private(self) -> bool:
        """Whether a stage gives differential privacy, so that no client's data may end the run or reach a buffer."""
        return self.compatibility.has(Effect.PRIVATE, Effect.PRIVATE_EXAMPLES)

    def may_know_cohort(self, name: str) -> bool:
        """Return whether a part may know how many clients were asked, and their sizes."""
        if not self.compatibility.has(Effect.SECRET_COHORT):
            return True
        return name in self.stages and self.stages[name].position >= Position.CLIPPING

    def sent(self, weights: Weights) -> Weights:
        """Return the part of these weights that travels."""
        return self.sends.take(weights) if self.sends else weights

    def init_server(self, sent: Weights) -> dict[str, Any]:
        """Return the initial state on the server of each part that has one."""
        states = {name: stage.init_server(sent.parameters) for name, stage in self.stages.items()}
        states[SELECTION] = self.schedule.init()
        states[AGGREGATION] = self.aggregator.init_server(sent.parameters)
        return without_none(states)

    def init_client(self, sent: Weights) -> dict[str, Any]:
        """Return the initial state on a client of each stage that has one."""
        return without_none({name: stage.init_client(sent.parameters) for name, stage in self.stages.items()})

    def broadcast(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Return the message of each stage that sends clients one."""
        return without_none({name: stage.broadcast(states.get(name)) for name, stage in self.stages.items()})

    def list_all(self) -> list[Pluggable]:
        return [self.schedule, self.schedule.selection, *self.stages.values(), self.aggregator]


def without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def describe_federation(
    config: Config, clients: int, data: Description, shapes: tuple[tuple[int, ...], ...] = ()
) -> Federation:
    """Return what the parts know of a run. `shapes` are those of the sent parameters, once the model is built."""
    return Federation(
        seed=config.seed,
        rounds=config.rounds,
        clients=clients,
        cohort=config.cohort_size(clients),
        is_private=is_sampled_in_secret(config),
        data=data,
        shapes=shapes,
        has_classes=data.has_classes,
    )


def build_parts(method: Method, algorithm: Algorithm, module: nn.Module, trace: Trace | None, secret: Secret) -> Parts:
    """Build the parts, once it is known that they go with the method and with `module`, which is the run's model."""
    setup = algorithm.setup
    config = setup.config
    sends = _find_sent_part(algorithm)
    compatibility = check_compatibility(config).including(
        _declare_facts(method, algorithm, module, sends, trace), algorithm.declare_schedule_hooks()
    )
    federation = describe_federation(config, setup.clients, setup.data, _list_shapes(module, sends))

    facts = RunFacts(federation, config, method.traits, compatibility, secret)
    stages = {}
    for listed in list_stages(config):
        with listed.naming_its_keys():
            stages[listed.name] = listed.stage_class.build(listed.settings, facts)
    schedule = build_schedule(config, federation, trace, secret, _collect_hooks(algorithm))
    aggregator = _build_aggregator(config, federation)
    if aggregator.needs_public_data and sends:
        raise ConfigError(
            f"aggregation.rule: it runs the server's model on data.public, and {method.name} sends only a part of that."
        )
    variances = None if aggregator.adds else _mask_variances(sends or algorithm.part("all"))
    return Parts(schedule, stages, aggregator, sends, compatibility, secret, variances)


def _collect_hooks(algorithm: Algorithm) -> MethodHooks:
    return MethodHooks(
        server_trains=algorithm.server_trains,
        choose_cohort=algorithm.choose_cohort if algorithm.chooses_cohort() else None,
        time_round=algorithm.time_round if algorithm.times_own_round() else None,
    )


def _build_aggregator(config: Config, federation: Federation) -> Aggregator:
    rule = find_part(AGGREGATION, config.aggregation.rule)
    assert rule is not None
    aggregator: Aggregator = rule.load()(rule.settings(**config.aggregation.model_extra or {}), federation)
    return aggregator


def _declare_facts(
    method: Method, algorithm: Algorithm, module: nn.Module, sends: Part | None, trace: Trace | None
) -> Declaration:
    """Return the effects that the config alone does not show: those of the method's class, the model and the trace."""
    effects = caused_by(method.name, algorithm.effects_of_hooks())
    if CLIENT_MODEL in algorithm.models():
        effects[Effect.NO_DELTA] = method.name
    if trace and trace.periods:
        effects[Effect.TIME_DEPENDENT] = "a devices.trace with active periods"
    for name, layer in module.named_modules():
        if hasattr(layer, FROZEN_MARK):
            continue
        if is_batch_norm(layer):
            effects.setdefault(Effect.BATCH_NORM, f"the model's layer {name!r}")
        if _sends_running_statistics(name, layer, sends):
            effects.setdefault(Effect.RUNNING_STATISTICS, f"the model's layer {name!r}, a {type(layer).__name__},")
    return Declaration("algorithm.name", effects)


def _sends_running_statistics(name: str, layer: nn.Module, sends: Part | None) -> bool:
    if not getattr(layer, "track_running_stats", False):
        return False
    return sends is None or any(key in sends.names for key, _ in layer.named_buffers(name, recurse=False))


def _find_sent_part(algorithm: Algorithm) -> Part | None:
    sends = algorithm.sends
    if sends == "all":
        return None
    name = type(algorithm).__name__
    part = algorithm.part(sends) if isinstance(sends, str) else sends
    if not isinstance(part, Part) or len(algorithm.models()) > 1:
        raise ConfigError(f"algorithm.name: {name}.sends must name a part of a model that server and clients share.")
    if not any(part.runs.values()):
        raise ConfigError(f"model.name: {name} would send nothing, since nothing in the part {sends!r} trains.")
    return part


def _list_shapes(module: nn.Module, sends: Part | None) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the parameters that a delta holds."""
    return tuple(
        tuple(as_real(parameter.detach()).shape)
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and (sends is None or name in sends.names)
    )


def _mask_variances(sent: Part) -> Tensor:
    slots = [slot for slot in sent.slots if slot.vector == "statistics" and slot.name in sent.names]
    is_variance = torch.tensor([slot.name.endswith("running_var") for slot in slots], dtype=torch.bool)
    return is_variance.repeat_interleave(torch.tensor([slot.size for slot in slots], dtype=torch.int64))
