"""A strategy of Flower (Beutel et al. 2020), run unchanged over raysim's clients.

    messages = configure_train(t, x, config, grid);   each is one client's local training, from the weights in it
    x ← aggregate_train(t, the replies)

A strategy keeps its state on itself, which no checkpoint can hold without pickling. So a resume replays the rounds.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import nn

import raysim

if TYPE_CHECKING:
    from raysim.algorithms.shapes._flower_session import Session

_STRATEGY_AGGREGATES = "the strategy gets each client's whole model and aggregates it, so it cannot work with {}."


class Flower(raysim.Algorithm):
    class Settings(raysim.Settings):
        strategy: Any = None
        """One of Flower's strategies by name; or a class or a function that makes one, as file.py:name or an object."""
        options: dict[str, Any] = {}
        """Its arguments, such as `fraction_train`. A search can tune them."""

    traits = raysim.Traits(
        ignores=(
            "server.weighting",
            "client.lr_schedule",
            "client.lr_decay",
            "client.lr_milestones",
            "client.lr_gamma",
        ),
        requires={"server.cohort": 1.0},
        defaults={"resources.fan_in": 0},
        refuses={
            raysim.Effect.COMPRESSES: _STRATEGY_AGGREGATES,
            raysim.Effect.READS_SINGLE_UPDATES: _STRATEGY_AGGREGATES,
            raysim.Effect.PRIVATE: _STRATEGY_AGGREGATES,
            raysim.Effect.PRIVATE_EXAMPLES: "the strategy gets each client's loss, which the ε of {} does not cover.",
        },
        features=(raysim.Effect.DESTINATIONS,),
    )
    draws_globally = False
    fixed_work = True
    replays = True

    def check_model(self, module: nn.Module) -> None:
        if find_spec("flwr") is None:
            raise raysim.ConfigError("algorithm.name: flower needs Flower. In the checkout, pip install '.[flower]'.")
        config = self.setup.config
        if config.is_timed and (config.stages or not isinstance(config.adversary.kind, str | None)):
            raise raysim.ConfigError(
                "devices: to time a stage of your own, the round runs twice, and the strategy would aggregate twice."
            )
        self._make_strategy = _load_strategy(config)
        self._shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self._slots = self.part("all").slots
        self._session: Session | None = None
        self._start_session()  # which shows a mistake in the strategy before the run

    def choose_cohort(self, round_number: int, weights: raysim.Weights) -> list[int]:
        if round_number == 1:
            self._session = self._start_session()
        assert self._session is not None
        return list(self._session.configure(round_number, weights))

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        lr, mu = client.message[client.id] if client.message else (None, None)
        trained = client.train(lr=lr, mu=mu)
        metrics = {f"loss of {client.id}": trained.loss, f"examples of {client.id}": client.examples}
        size = client.weights.nbytes
        return raysim.ClientUpdate(trained, weight=1, to=client.id, sums=metrics, bytes_up=size, bytes_down=size)

    def run_round(self, server: raysim.Server, state: Any) -> raysim.ServerUpdate:
        if self._session is None:  # in the dry run, which asks no strategy
            server.train(self.train_client)
            return raysim.ServerUpdate(server.weights)
        orders = self._session.configure(server.round, server.weights)
        settings = {client: (order.lr, order.mu) for client, order in orders.items()}
        results = server.train(
            self.train_client, settings, start={client: order.weights for client, order in orders.items()}
        )
        for client, update in results.means.items():
            trained = update.applied_to(orders[client].weights)
            examples = results.sums[f"examples of {client}"]
            self._session.add_reply(client, trained, examples, results.sums[f"loss of {client}"])
        weights, metrics = self._session.aggregate(server.round, server.weights)
        if weights is server.weights:
            server.notify("In some rounds the strategy returned no model, so those rounds changed nothing.")
        return raysim.ServerUpdate(weights, metrics=metrics)

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        return self.setup.model_bytes, self.setup.model_bytes

    def time_round(self, timing: raysim.RoundTiming) -> dict[int, float]:
        """Time the one call here, since the clock would otherwise run the round once more."""
        return {client: timing.seconds(client, cost) for client, (cost,) in timing.costs.items()}

    def _start_session(self) -> "Session":
        from raysim.algorithms.shapes._flower_session import Session

        shapes = {slot: self._shapes[slot.name] for slot in self._slots}
        return Session(self._make_strategy, self.settings.options, shapes, self.setup)


def _load_strategy(config: Any) -> Any:
    from flwr.serverapp import strategy

    name = config.algorithm.strategy
    if "algorithm.strategy" in config.code():
        return config.load_code("algorithm.strategy")
    if name not in strategy.__all__:
        raise raysim.ConfigError(
            f"algorithm.strategy: should be file.py:name, an object, or one of {', '.join(strategy.__all__)}."
        )
    return getattr(strategy, name)
