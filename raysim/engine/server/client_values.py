"""The calls of `Server` that read and write what is stored for one client."""

from numbers import Integral
from typing import Any

from raysim.config.effects import Effect
from raysim.core.errors import ConfigError
from raysim.core.weights import Weights
from raysim.engine.server.dispatch import ClientStates
from raysim.engine.server.round_state import RunServices
from raysim.runs import codec


class ClientValues:
    """The clients' replies and states, in one round. What is written counts only once the round is complete."""

    def __init__(self, services: RunServices, states: ClientStates, round_number: int, weights: Weights) -> None:
        self._services = services
        self._algorithm = services.experiment.algorithm
        self._states = states
        self._round = round_number
        self._weights = weights

    def write_reply(self, client: int, value: Any) -> None:
        content = codec.encode(value, None, "a reply")
        self._states.write_pending_client_values("reply", self._round, {self._check_client(client): content})

    def read_reply(self, client: int) -> Any:
        content = self._services.journal.read_committed_value("reply", self._check_client(client))
        return None if content is None else codec.decode(content, None)

    def read_state(self, client: int) -> Any:
        experiment = self._services.experiment
        experiment.parts.compatibility.check(type(self._algorithm).__name__, [Effect.GATHERS])
        client = self._check_client(client)
        weights = experiment.trained_model.weights if experiment.has_client_model else self._weights
        template = self._algorithm.init_client(weights)
        stored = self._states.read_client_values([client], ("state",))
        return (
            codec.decode(stored[client]["state"].tobytes(), template) if "state" in stored.get(client, ()) else template
        )

    def _check_client(self, client: Any) -> int:
        population = self._services.clients.clients
        if not (isinstance(client, Integral) and 0 <= int(client) < population):
            raise ConfigError(
                f"{type(self._algorithm).__name__} names the client {client!r:.80}, and the clients are 0 to "
                f"{population - 1}."
            )
        return int(client)
