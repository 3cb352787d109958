"""The models that a method makes from its state: a client's own, or a global one other than the server's weights."""

from functools import cached_property
from typing import Any

from torch import nn

from raysim.algorithms.base import Algorithm, make_personal_model
from raysim.algorithms.messages import CLIENT_MODEL
from raysim.core.environment import CPU, isolated, seed_globals
from raysim.core.errors import ConfigError, suggest_nearest
from raysim.core.notices import notify
from raysim.core.randomness import derive_seed
from raysim.data.clients.blocks import gather_examples
from raysim.engine.parts import Parts
from raysim.inference.stored_method import StoredMethod
from raysim.inference.stored_state import StoredState
from raysim.runs import codec
from raysim.runs.checkpoints import Checkpoint
from raysim.runs.client_store import ClientStore
from raysim.runs.networks import build_with_frozen_values, load_weights, read_global_weights
from raysim.runs.run_record import RunRecord
from raysim.runs.starts import find_base_start
from raysim.training.client import Client

_MAX_SUGGESTION_CANDIDATES = 1000


class StoredRound:
    """A run's method, with the weights and the state that it had after a round."""

    def __init__(self, run: RunRecord, round_number: int) -> None:
        self._run = run
        self._round = round_number
        self._config = run.checked_config("algorithm.name")
        self._module = build_with_frozen_values(run, find_base_start(run))
        self._weights = read_global_weights(run, round_number)
        self._rebuilt = StoredMethod(run, self._module, self._weights)

    def load_evaluated_model(self) -> nn.Module:
        """Return the global model that `Algorithm.evaluated_models` had the run score."""
        with isolated(self._config.resources):
            candidates = self._algorithm.evaluated_models(self._weights, self._read_server_state())
            weights = next(candidate.weights for candidate in candidates if not candidate.prefix)
        return load_weights(self._module, weights)

    def load_personal_model(self, name: str, must_have_trained: bool) -> nn.Module:
        """Return a client's model as that round's evaluation made it, after any fine-tuning."""
        self._check_has_personal_models()
        client = self._find_client(name)
        client_store = self._state.open_clients()
        state = self._algorithm.init_client(self._weights)
        stored_state = client_store.read("state", client)
        if stored_state is not None:
            state = codec.decode(stored_state, state)
        elif state is not None:
            self._report_untrained(name, must_have_trained)

        with isolated(self._config.resources):
            if self._algorithm.personalizes() or self._config.evaluation.finetune:
                model = make_personal_model(self._algorithm, self._build_client(client, client_store), state)
            else:
                self._seed_globals("evaluate", "personal", client)
                model = self._algorithm.personal_model(self._weights, state)
        if not isinstance(model, nn.Module):
            return load_weights(self._module, model)
        model.eval()
        return model

    @property
    def _algorithm(self) -> Algorithm:
        return self._rebuilt.algorithm

    @cached_property
    def _state(self) -> StoredState:
        return StoredState(self._run, self._round)

    def _check_has_personal_models(self) -> None:
        method = self._rebuilt.method
        if not (method.load().is_personal() or self._config.evaluation.finetune):
            is_incomplete = self._run.record["incomplete_global_model"]
            advice = "Give it a personal_model method." if is_incomplete else "Leave it out for the global model."
            raise ConfigError(f"client: {method.name} keeps no personal models. {advice}")
        if CLIENT_MODEL in self._algorithm.models():
            raise ConfigError(
                f"client: {method.name}'s clients have another network than the run's, which is not rebuilt."
            )

    def _find_client(self, name: str) -> int:
        """Return a client's number. The results of a finished run list the names, which spares reading the data."""
        population = self._run.partition["clients"]
        if self._run.status == "finished" and population > 1:
            clients = self._run.client_results["client"][:population]
        else:
            clients = self._rebuilt.data.clients.client_names()
        names = [str(client) for client in clients]
        if name not in names:
            suggestion = suggest_nearest(name, names[:_MAX_SUGGESTION_CANDIDATES])
            raise ConfigError(f"client: {self._run.location} has no client {name!r}. {suggestion}")
        return names.index(name)

    def _report_untrained(self, name: str, must_have_trained: bool) -> None:
        """Say that a client has never trained. Refuse it if there is no whole global model to make its own from."""
        record = self._run.record
        lacks_global_model = record["incomplete_global_model"] or not record["global_model"]
        problem = f"{name} had never trained by round {self._round}"
        if must_have_trained and lacks_global_model and not self._config.evaluation.finetune:
            raise ConfigError(
                f"client: {problem}, so its own weights are still the initial ones. "
                "Name another client, or resume the run for more rounds."
            )
        notify(f"The client {problem}, so its model comes from its initial state.")

    def _read_server_state(self) -> Any:
        return self._state.read_server_state(self._algorithm.init_server(self._weights))

    def _build_client(self, client: int, client_store: ClientStore) -> Client:
        """Return the client as the round's evaluation built it, under the same seeds. This reads the run's data."""
        builder = self._rebuilt.make_client_builder()
        parts = self._rebuilt.parts
        key = (self._round, client, "personal")
        server_state = self._read_server_state()

        self._seed_globals("globals", self._round, "personal")
        message = self._algorithm.broadcast(server_state)
        contexts = {}
        if parts:
            stage_messages = parts.broadcast(self._read_part_states(parts, server_state, message))
            contexts = builder.make_contexts(key, parts.sent(self._weights), stage_messages)

        data = self._rebuilt.data.in_round(self._round)
        stored_reply = client_store.read("reply", client)
        self._seed_globals("globals", *key)
        return builder.build(
            gather_examples(data.clients, client, data.example_sources),
            key,
            self._weights,
            contexts=contexts,
            message=message,
            reply=None if stored_reply is None else codec.decode(stored_reply, None),
            trains_for_server=False,
        )

    def _read_part_states(self, parts: Parts, server_state: Any, message: Any) -> dict[str, Any]:
        """Return the parts' server state. The method's state and message are templates for the rest of the file."""
        initial_states = parts.init_server(parts.sent(self._weights))
        template = Checkpoint(0, self._weights, server_state, None, initial_states, [(0, None, message)])
        return self._state.read_part_states(template)

    def _seed_globals(self, *key: Any) -> None:
        seed_globals(derive_seed(self._config.seed, *key), CPU)
