"""The interface of every method, built in or a user's.

By default a round is `broadcast`, then `train_client` for each member of the cohort, on the workers, and then
`update_server`. A method with another protocol writes the round itself, in `run_round`.

A method keeps nothing on `self` between calls. What must last goes into the server's state or a client's state, which
raysim stores, checkpoints and restores.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from raysim.algorithms import server_optimizers
from raysim.algorithms.messages import CLIENT_MODEL, GLOBAL_MODEL, SERVER, Candidate, ClientUpdate, Round, ServerUpdate
from raysim.algorithms.recalibration import MeasuredStatistics, average_statistics, measure_statistics
from raysim.algorithms.server import Server, ServerWorker
from raysim.config.client_schema import ADAMS
from raysim.config.compatibility import check_compatibility
from raysim.config.effects import Declaration, Effect
from raysim.config.methods import SERVER_OPTIMIZERS, Traits
from raysim.config.pluggable import Pluggable
from raysim.config.schema import Config
from raysim.core.errors import ConfigError, suggest_nearest
from raysim.core.parts import Part
from raysim.core.randomness import derive_seed, make_generator
from raysim.core.timing import RoundTiming
from raysim.core.trees import nbytes
from raysim.core.weights import Moments, Weights
from raysim.data.description import Description
from raysim.tasks.base import Task
from raysim.training.client import Client
from raysim.training.client_code import ClientCode
from raysim.training.flat_model import weights_of
from raysim.training.named_parts import NamedParts


@dataclass(frozen=True)
class Setup:
    """The facts of a run that a method can read."""

    config: Config
    task: Task
    data: Description
    clients: int
    examples: int
    parts: NamedParts | None = None
    """The parts of the model that the clients train."""
    fresh: Callable[[int], nn.Module] | None = None
    """Builds that model under a seed."""
    public: int = 0
    """The number of examples in `data.public`."""
    model_bytes: int = 0
    update_bytes: int = 0
    """The size of one update as it is sent, after any compression. The method's constructor cannot know it yet."""
    initial_weights: Mapping[str, Weights] = field(default_factory=dict)
    """The weights that each of `Algorithm.models` starts from."""
    client_code: ClientCode = field(default_factory=ClientCode)
    """The user's `client.optimizer` and `client.loss`, loaded."""

    def has_effect(self, effect: Effect) -> bool:
        """Return whether one of the run's parts declares an effect, such as `Effect.COMPRESSES`."""
        return check_compatibility(self.config).has(effect)

    def count_optimizer_bytes(self) -> int:
        """Return the size of the state of one client's optimizer, once it has taken a step."""
        client = self.config.client
        weights = self.initial_weights.get(CLIENT_MODEL) or self.initial_weights[GLOBAL_MODEL]
        if self.client_code.optimizer:
            assert self.fresh is not None
            return nbytes(self.client_code.optimizer.try_steps(self.fresh(0), client.lr).state)
        if client.optimizer in ADAMS:
            return 2 * weights.parameters.nbytes
        return weights.parameters.nbytes if client.momentum else 0


class Algorithm(Pluggable, ABC):
    """A federated method. It needs only `train_client` or `run_round`; the rest defaults to FedOpt's server."""

    _interface = "Algorithm"
    traits: ClassVar[Traits] = Traits(server_optimizers=SERVER_OPTIMIZERS)
    sends: str | Part = "all"
    """The part of the model that travels, in both directions. The server leaves the rest as it began."""
    server_trains: ClassVar[bool] = False
    """The server's step runs on a worker, as the default `run_round` then does with `update_server`.

    Uploads go straight to that worker, and under asynchrony clients wait for the step.
    """
    server_forward_only: ClassVar[bool] = False
    """`update_server` does no more with `Round.model` than call it, so faster layers may run it."""
    recalibrates: ClassVar[bool] = False
    """Before each evaluation and checkpoint, a pass over all the training data sets the running statistics."""
    draws_globally: ClassVar[bool] = True
    """False promises that its clients leave the global random generators alone, which saves seeding them for each."""
    fixed_work: ClassVar[bool] = False
    """True promises that every client makes the same calls and sends as much, so the clock need not measure each."""
    train_calls: int | None = None
    """For privacy: the most calls of `Server.train` a round that one client is in. By default the dry run counts."""
    replays: ClassVar[bool] = False
    """Its server has state that no checkpoint can hold, so a resume runs all the rounds again."""

    def __init__(self, settings: Any, setup: Setup) -> None:
        self.settings = settings
        self.setup = setup

    def __init_subclass__(cls) -> None:
        # A class can speak only for its own code.
        cls.draws_globally = vars(cls).get("draws_globally", True)
        cls.fixed_work = vars(cls).get("fixed_work", False)
        # With a server step of its own, a method would silently ignore server.optimizer and server.lr.
        if cls.has_own_server() and cls.traits is Algorithm.traits:
            cls.traits = Traits()
        if cls.has_own_round() and cls.train_client is Algorithm.train_client:
            cls.train_client = _refuse_missing_train_client  # type: ignore[method-assign]

    # The round

    def run_round(self, server: Server, state: Any) -> ServerUpdate:
        """Run one round, and return the new model and the server's new state."""
        answers = server.gather(self.ask_client) if self.asks_clients() else {}
        if answers:
            results = server.train(self.train_client, self.reply_to_all(answers, state))
        else:
            results = server.train(self.train_client)
        if results.is_empty:
            return ServerUpdate(server.weights)
        if self.server_trains:
            return server.on_worker(self._update_server_on_worker, results, state)
        return self.update_server(results, state)

    def choose_cohort(self, round_number: int, weights: Weights) -> Iterable[int]:
        """Override this to name a round's clients in place of `selection`. Those that are unavailable are left out."""
        raise NotImplementedError

    def broadcast(self, state: Any) -> Any:
        """Return what the cohort receives besides the model, as `Client.message`."""
        return None

    def ask_client(self, client: Client, state: Any) -> Any:
        """Override this and `reply_to_all` for a first phase of the round, in which the cohort answers the server."""
        return None

    def reply_to_all(self, answers: Mapping[int, Any], state: Any) -> Any:
        """From the answers, by client, return the `Client.message` of `train_client`."""
        return answers

    @abstractmethod
    def train_client(self, client: Client, state: Any) -> ClientUpdate:
        """Do one client's work in one round."""

    def update_server(self, round: Round, state: Any) -> ServerUpdate:
        """Hand the mean delta to the config's server optimizer, as a gradient."""
        if round.means.keys() - {SERVER}:
            raise ConfigError(
                f"{type(self).__name__} sends deltas elsewhere than to the server, so it needs a run_round or an "
                "update_server that reads round.means."
            )
        return ServerUpdate(*self.server_step(round, state))

    def server_step(self, round: Round, moments: Moments) -> tuple[Tensor, Moments]:
        """Return the new parameters under `server.optimizer`, and the optimizer's new state."""
        server = self.setup.config.server
        lr = self.scheduled_server_lr(round.number)
        return server_optimizers.step(server, round.weights.parameters, round.mean_delta, moments, lr)

    def scheduled_server_lr(self, round_number: int) -> float:
        """Return `server.lr` in a round, under `server.lr_schedule`. `server_step` uses this by itself."""
        config = self.setup.config
        schedule = config.server.lr_schedule
        return config.server.lr * (schedule.compute_round_factor(round_number, config.rounds) if schedule else 1)

    def _update_server_on_worker(self, worker: ServerWorker, results: Round, state: Any) -> ServerUpdate:
        model = worker.worker_model(self.server_forward_only)
        update = self.update_server(replace(results, model=model, public=worker.public), state)
        if isinstance(update, ServerUpdate) and update.state is None:
            return replace(update, state=state)  # the worker's copy, with any changes made to it
        return update

    # Models and state

    def models(self) -> dict[str, Any]:
        """Return the method's models by name, each as a name from the zoo, a function, or the config's `model.name`.

        `global` is the run's model, and cannot be another function. Clients train `client` if there is one, which
        is then never sent.
        """
        global_model, client_model = self.model_names()
        if client_model is None:
            return {GLOBAL_MODEL: global_model}
        return {GLOBAL_MODEL: global_model, CLIENT_MODEL: client_model}

    def model_names(self) -> tuple[Any, Any]:
        """Return the run's model, and the clients' where that is another one. This is short for `models`."""
        return self.setup.config.model.name, None

    def initial_weights(self, model: str = GLOBAL_MODEL) -> Weights:
        """Return the weights that one of `models` starts from. Read them; never change them in place."""
        weights = self.setup.initial_weights
        if model not in weights:
            raise ConfigError(f"{type(self).__name__}.models has no {model!r}. {suggest_nearest(str(model), weights)}")
        return weights[model]

    def fresh_weights(self, number: int) -> Weights:
        """Return another random start of the clients' model, which follows the seed and `number`."""
        assert self.setup.fresh is not None
        return weights_of(self.setup.fresh(derive_seed(self.setup.config.seed, "fresh", number)))

    def rng(self, *purpose: int | str) -> np.random.Generator:
        """Return a generator that depends only on the seed and `purpose`, such as a name and the round."""
        return make_generator(self.setup.config.seed, "algorithm", *purpose)

    def part(self, name: str) -> Part:
        """Return `all`, `head`, `head:2`, `body`, `norm`, `batch_norm`, or a pattern such as `*.lora_*`.

        A leading ~ gives the rest of the model.
        """
        assert self.setup.parts is not None
        return self.setup.parts[name]

    def check_model(self, module: nn.Module) -> None:
        """Raise `ConfigError` for a model that the method cannot train. This is called on each instance."""

    def init_server(self, weights: Weights) -> Any:
        """Return the server's state before round 1."""
        return Moments()

    def init_client(self, weights: Weights) -> Any:
        """Return a client's state until it has one of its own, or None for no state.

        It runs whenever a client is called, since its result is also the template by which stored state is read.
        """
        return None

    # Evaluation

    def before_evaluation(self, server: Server) -> Weights:
        """Return the model to evaluate and checkpoint, from `server.weights`. This server has no cohort."""
        weights = server.weights
        if not (self.recalibrates and weights.statistics.numel()):
            return weights
        # The examples are pooled, since a batch from one client would show only that client's variance.
        measurements = server.gather_pooled(self._measure_statistics)
        return replace(weights, statistics=average_statistics(measurements, weights.statistics))

    def before_round(self, weights: Weights) -> Weights:
        """Undo `before_evaluation`, so that training does not depend on which rounds were evaluated."""
        if not self.recalibrates:
            return weights
        return replace(weights, statistics=self.initial_weights().statistics.clone())

    def _measure_statistics(self, share: Client) -> MeasuredStatistics:
        return measure_statistics(share)

    def evaluated_models(self, weights: Weights, state: Any) -> Iterator[Candidate]:
        """Yield every model to score. The one without a prefix is the global one; those that share one are averaged."""
        yield Candidate(weights)

    def personal_model(self, weights: Weights, state: Any) -> Weights:
        """Override this to evaluate each client's own model, given its state, on its own held-out data."""
        return weights

    def personalize(self, client: Client, state: Any) -> Weights | nn.Module:
        """Override this in place of `personal_model` to use the client's training data or the server's message."""
        return self.personal_model(client.weights, state)

    # Costs

    def traffic(self, client: int, examples: int) -> tuple[int, int] | None:
        """Return a client's bytes down and up for the simulated clock, in place of those that raysim counts."""
        return None

    def time_round(self, timing: RoundTiming) -> Mapping[int, float]:
        """Override this to tell the simulated clock how many seconds into the round each client's work has arrived.

        Without it, all clients work at once, and each call waits for the slowest client of the one before.
        """
        raise NotImplementedError

    def server_passes(self) -> int:
        """Return the passes over the cohort's examples that the clock charges the server, if it counts fewer itself."""
        return 0

    def stored_bytes(self) -> int:
        """Return the disk that a client needs beyond its initial state: for replies, and for state that grows."""
        return 0

    # What raysim can tell from the class

    @classmethod
    def is_personal(cls) -> bool:
        return cls.personal_model is not Algorithm.personal_model or cls.personalizes()

    @classmethod
    def personalizes(cls) -> bool:
        return cls.personalize is not Algorithm.personalize

    @classmethod
    def has_own_round(cls) -> bool:
        return cls.run_round is not Algorithm.run_round

    @classmethod
    def has_own_server(cls) -> bool:
        return cls.update_server is not Algorithm.update_server or cls.has_own_round()

    @classmethod
    def asks_clients(cls) -> bool:
        return cls.ask_client is not Algorithm.ask_client

    @classmethod
    def chooses_cohort(cls) -> bool:
        return cls.choose_cohort is not Algorithm.choose_cohort

    @classmethod
    def times_own_round(cls) -> bool:
        return cls.time_round is not Algorithm.time_round

    @classmethod
    def prepares_evaluation(cls) -> bool:
        return cls.recalibrates or cls.before_evaluation is not Algorithm.before_evaluation

    @classmethod
    def effects_of_hooks(cls) -> list[Effect]:
        """For raysim: return the effects that the default hooks will have, so that they are refused before the run."""
        effects = []
        if cls.asks_clients():
            effects.append(Effect.GATHERS)
        if cls.recalibrates:
            effects.append(Effect.POOLS_DATA)
        return effects

    @classmethod
    def declare_schedule_hooks(cls) -> Declaration:
        """For raysim: return what follows from `choose_cohort` and `time_round`, which take a schedule's place."""
        effects = {}
        refuses = {}
        if cls.times_own_round():
            refuses[Effect.ASYNCHRONY] = f"{cls.__name__} times whole rounds, and {{}} has none."
        if cls.chooses_cohort():
            effects = dict.fromkeys((Effect.CHOSEN_COHORT, Effect.UNEVEN_TURNS, Effect.SEES_COHORT), cls.__name__)
            reason = f"{cls.__name__} chooses its own clients, so it cannot follow {{}}."
            refuses |= dict.fromkeys((Effect.CHOSEN_COHORT, Effect.OVER_SELECTION, Effect.ASYNCHRONY), reason)
        return Declaration("algorithm.name", effects, refuses)


def _refuse_missing_train_client(self: Algorithm, client: Client, state: Any) -> ClientUpdate:
    """Stand in for `train_client` in a method whose own round calls functions of other names."""
    raise ConfigError(f"algorithm.name: {type(self).__name__} lacks the method train_client.")


def make_personal_model(algorithm: Algorithm, client: Client, state: Any) -> Weights | nn.Module:
    """Return a client's own model, after `evaluation.finetune` where that is on."""
    name = type(algorithm).__name__
    config = algorithm.setup.config
    model = algorithm.personalize(client, state)
    if not isinstance(model, Weights | nn.Module):
        raise ConfigError(f"{name}.personalize must return raysim.Weights or a module.")
    finetuning = config.evaluation.finetune
    if not finetuning:
        return model
    if isinstance(model, nn.Module):
        raise ConfigError(f"evaluation.finetune: cannot tune the modules that {name} makes.")
    return client.finetune(model, finetuning.epochs, finetuning.lr or config.client.lr).weights
