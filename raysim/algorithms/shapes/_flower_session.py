"""The conversation with a Flower strategy: its grid, its messages, and the weights as its arrays."""

import copy
import inspect
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.supercore.logger import FLOWER_LOGGER
from flwr.supercore.task_identity import TaskIdentity

import raysim

_KEY = "algorithm.strategy"
_READ_KEYS = ("server-round", "lr", "proximal-mu")
_VECTORS = ("parameters", "statistics", "counters")
# Flower waits for missing nodes by listing them once a second.
_WAITING_SECONDS = 0.95
_MOST_WAITS = 3


class Order(NamedTuple):
    """What a strategy's message asks of one client."""

    message: Message
    weights: raysim.Weights
    lr: float | None
    mu: float | None


class Session:
    """One strategy through the rounds of one run."""

    def __init__(
        self, make: Any, options: dict[str, Any], shapes: Mapping[Any, torch.Size], setup: raysim.Setup
    ) -> None:
        """`shapes` has the shape of each of the model's slots."""
        with _talking_to_flower():
            self._strategy = _make_strategy(make, options)
        self._shapes = shapes
        self._clients = setup.clients
        self._config = ConfigRecord({"lr": setup.config.client.lr})
        self._round = 0
        self._orders: dict[int, Order] = {}
        self._replies: dict[int, Message] = {}

    def configure(self, round_number: int, weights: raysim.Weights) -> dict[int, Order]:
        """Return a round's orders by client. The strategy is asked only once, even if the round is repeated."""
        self._replies = {}
        if round_number != self._round:
            with _talking_to_flower():
                grid = _Grid(self._clients)
                messages = list(
                    self._strategy.configure_train(round_number, self._to_arrays(weights), self._config, grid)
                )
            self._orders = self._read_orders(messages, weights)
            self._round = round_number
        return self._orders

    def add_reply(self, client: int, weights: raysim.Weights, examples: int, loss: float) -> None:
        message = self._orders[client].message
        (arrays_key,) = message.content.array_records
        metrics = MetricRecord({"num-examples": examples, "train_loss": loss})
        content = RecordDict({arrays_key: self._to_arrays(weights), "metrics": metrics})
        self._replies[client] = Message(content, reply_to=message)

    def aggregate(self, round_number: int, weights: raysim.Weights) -> tuple[raysim.Weights, dict[str, float]]:
        """Return the new model, which is `weights` if the strategy gives none, and the strategy's numeric metrics."""
        replies = [self._replies.pop(client) for client in sorted(self._replies)]
        with _talking_to_flower():
            arrays, metrics = self._strategy.aggregate_train(round_number, replies)
        numbers = {f"flower_{name}": value for name, value in (metrics or {}).items() if not isinstance(value, list)}
        return weights if arrays is None else self._to_weights(arrays, weights), numbers

    def _read_orders(self, messages: list[Message], like: raysim.Weights) -> dict[int, Order]:
        weights_by_record: dict[int, raysim.Weights] = {}  # most strategies send one record to all
        orders = {}
        for message in messages:
            client = message.metadata.dst_node_id
            if client in orders or not 0 <= client < self._clients:
                raise raysim.ConfigError(
                    f"{_KEY}: it sends a message to node {client} twice, or there is no such node."
                )
            records = list(message.content.array_records.values())
            if len(records) != 1:
                raise raysim.ConfigError(
                    f"{_KEY}: a message has {len(records)} ArrayRecords, and raysim's clients read only the model."
                )
            if id(records[0]) not in weights_by_record:
                weights_by_record[id(records[0])] = self._to_weights(records[0], like)
            config = _read_config(message)
            orders[client] = Order(
                message, weights_by_record[id(records[0])], config.get("lr"), config.get("proximal-mu")
            )
        return orders

    def _to_arrays(self, weights: raysim.Weights) -> ArrayRecord:
        arrays = {}
        for vector in _VECTORS:
            slots = [slot for slot in self._shapes if slot.vector == vector]
            pieces = getattr(weights, vector).split([slot.size for slot in slots]) if slots else ()
            for slot, piece in zip(slots, pieces, strict=True):
                is_whole = math.prod(self._shapes[slot]) == slot.size  # which a complex tensor's pairs are not
                arrays[slot.name] = Array((piece.view(self._shapes[slot]) if is_whole else piece).numpy())
        return ArrayRecord(arrays)

    def _to_weights(self, arrays: ArrayRecord, like: raysim.Weights) -> raysim.Weights:
        pieces: dict[str, list[torch.Tensor]] = {vector: [getattr(like, vector)[:0]] for vector in _VECTORS}
        for slot in self._shapes:
            if slot.name not in arrays or math.prod(arrays[slot.name].shape) != slot.size:
                raise raysim.ConfigError(
                    f"{_KEY}: its arrays lack {slot.name}, or do not have its {slot.size:,} values."
                )
            values = arrays[slot.name].numpy()
            if slot.vector == "counters":  # whose mean is a fraction
                values = np.rint(values)
            pieces[slot.vector].append(torch.tensor(values).flatten().to(getattr(like, slot.vector).dtype))
        return raysim.Weights(*(torch.cat(pieces[vector]) for vector in _VECTORS))


def _make_strategy(make: Any, options: dict[str, Any]) -> Strategy:
    if isinstance(make, Strategy) and not options:
        return copy.deepcopy(make)  # so that one run leaves nothing on it for the next
    try:
        inspect.signature(make).bind(**options)
    except TypeError as error:
        raise raysim.ConfigError(f"algorithm.options: they must be the arguments of {_KEY}: {error}.") from None
    strategy = make(**copy.deepcopy(options))
    if not isinstance(strategy, Strategy):
        kind = f"{type(strategy).__module__}.{type(strategy).__name__}"
        raise raysim.ConfigError(f"{_KEY}: it must make a strategy of flwr.serverapp.strategy, and made a {kind}.")
    return strategy


def _read_config(message: Message) -> dict[str, Any]:
    config = {key: value for record in message.content.config_records.values() for key, value in record.items()}
    if ignored := sorted(config.keys() - set(_READ_KEYS)):
        raise raysim.ConfigError(
            f"{_KEY}: it sends {ignored[0]!r}, which raysim's clients would ignore. They read only lr and proximal-mu."
        )
    return config


@contextmanager
def _talking_to_flower() -> Iterator[None]:
    """Give Flower the identity that its messages need, and keep its lines about each round off the progress bar."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    level = FLOWER_LOGGER.level
    FLOWER_LOGGER.setLevel("WARNING")
    try:
        yield
    finally:
        FLOWER_LOGGER.setLevel(level)


class _Grid(Grid):
    """Lists a node for each client. raysim sends the messages itself."""

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._last_listed = math.inf
        self._waits = 0

    def get_node_ids(self) -> list[int]:
        now = time.monotonic()
        self._waits = self._waits + 1 if now - self._last_listed > _WAITING_SECONDS else 0
        self._last_listed = now
        if self._waits == _MOST_WAITS:
            raise raysim.ConfigError(f"{_KEY}: it waits for more nodes than the {self._clients:,} clients.")
        return list(range(self._clients))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise raysim.ConfigError(
            f"{_KEY}: it may only list the grid's nodes, and return messages from configure_train."
        )

    set_run = create_message = push_messages = pull_messages = send_and_receive = _refuse
    run = property(_refuse)
