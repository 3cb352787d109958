"""Everything that the coordinator and the workers need to know, checked before Ray starts."""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from raysim import usercode
from raysim.algorithms.base import Algorithm, Setup
from raysim.config.methods import find_method
from raysim.config.schema import Config
from raysim.data.federated import FederatedData, prepare
from raysim.errors import ConfigError, blaming
from raysim.models.building import build_seeded
from raysim.models.tasks import find_task
from raysim.models.zoo import Builder, builder
from raysim.runs import codec
from raysim.training import low_rank
from raysim.training.environment import isolated
from raysim.training.resident import FlatModel
from raysim.training.weights import Weights

# Below this many parameters, a task that adds group sums costs the coordinator more than adding them itself.
LARGE_MODEL = 4_000_000
FAN_IN = 4

_HOOKS = {
    "init_server": ("weights",),
    "init_client": ("weights",),
    "broadcast": ("state",),
    "train_client": ("client", "state"),
    "update_server": ("round", "state"),
    "personal_model": ("weights", "state"),
}


@dataclass(frozen=True)
class Blueprint:
    """A model's constructor and its initial values."""

    build: Builder
    weights: Weights
    frozen: dict[str, Tensor]
    """The parameters that do not train. A worker gets them once."""

    def module(self, setup: Setup) -> nn.Module:
        """A new module with the frozen values in place, ready to load weights."""
        module = build_seeded(self.build, setup.config.seed, setup.data)
        module.load_state_dict(self.frozen, strict=False)
        return module


@dataclass(frozen=True)
class Experiment:
    algorithm: Algorithm
    model: Blueprint
    client_model: Blueprint | None
    """None where the clients train the run's model."""
    client_bytes: int
    """The disk that one client's state takes."""
    sources: tuple[usercode.Source, ...]

    @property
    def setup(self) -> Setup:
        return self.algorithm.setup

    @property
    def config(self) -> Config:
        return self.setup.config

    def with_config(self, config: Config) -> "Experiment":
        algorithm = copy.copy(self.algorithm)
        algorithm.setup = replace(self.setup, config=config)
        return replace(self, algorithm=algorithm)


def prepare_data(config: Config) -> FederatedData:
    method = find_method(config.algorithm.name)
    algorithm: type[Algorithm] = method.load()
    return prepare(
        config,
        regression=find_task(config.task).regression,
        federated=method.traits.federated,
        personal=algorithm.is_personal(),
    )


def assemble(data: FederatedData) -> Experiment:
    config, index = data.config, data.clients.index
    method = find_method(config.algorithm.name)
    setup = Setup(config, find_task(config.task), data.description, index.clients, index.examples)
    with isolated(config.resources), blaming(f"while setting up {method.name}"):
        algorithm: Algorithm = method.load()(method.settings(**config.algorithm.model_extra or {}), setup)
        _check_hooks(algorithm)
        name, client_name = algorithm.model_names()
        model, module = _blueprint(name, setup)
        client_model = None if client_name is None else _blueprint(client_name, setup)[0]
        server_state = algorithm.init_server(model.weights)
        codec.encode(server_state, server_state, f"{method.name}'s server state")
        state = algorithm.init_client((client_model or model).weights)
        size = 0 if state is None else len(codec.encode(state, state, f"{method.name}'s client state"))
    sources = usercode.sources_of(*config.code().values())
    experiment = Experiment(algorithm, model, client_model, size + algorithm.stored_bytes(), sources)
    is_low_rank = (
        config.resources.path != "plain"
        and algorithm.weighing() is not None
        and client_model is None
        and low_rank.suits(config, setup.task, module, len(setup.data.input_shape), int(data.clients.sizes.max()))
    )
    config = config.filled("resources", path="low_rank" if is_low_rank else "plain")
    if config.resources.fan_in == "auto":
        is_large = len((client_model or model).weights.parameters) >= LARGE_MODEL
        config = config.filled("resources", fan_in=FAN_IN if is_large else 0)
    return experiment.with_config(config)


def _blueprint(name: Any, setup: Setup) -> tuple[Blueprint, nn.Module]:
    build = builder(name, setup.config.model.norm, setup.data)
    module = build_seeded(build, setup.config.seed, setup.data)
    frozen = {name: p.detach().contiguous() for name, p in module.named_parameters() if not p.requires_grad}
    return Blueprint(build, FlatModel(module).read(), frozen), module


def _check_hooks(algorithm: Algorithm) -> None:
    kind = type(algorithm)
    for hook, arguments in _HOOKS.items():
        try:
            inspect.signature(getattr(algorithm, hook)).bind(*arguments)
        except TypeError:
            raise ConfigError(
                f"algorithm.name: {kind.__name__}.{hook} must take (self, {', '.join(arguments)})."
            ) from None
    if kind.init_server is not Algorithm.init_server and kind.update_server is Algorithm.update_server:
        raise ConfigError(
            f"algorithm.name: {kind.__name__} has a server state of its own, but lacks the method update_server."
        )
