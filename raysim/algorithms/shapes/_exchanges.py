"""What neighbours exchange in each kind of gossip, and what a client makes of the mixture.

A client's vectors are kept as its reply, by name. `model` and `statistics` are xᵢ, which every kind has.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

Vectors = dict[str, Tensor]


class Exchange(ABC):
    sent_vectors = 1
    """How many vectors of the model's size a client sends to a neighbour."""
    kept_vectors = 1
    """How many are stored for a client."""

    @abstractmethod
    def offer(self, own: Vectors, delta: Tensor) -> Vectors:
        """Return the vectors that a client contributes to the mixtures. `delta` is as it has left the stages."""

    def adopt(self, client: int, offered: Vectors, mixed: Vectors, read_delta: Callable[[], Tensor]) -> Vectors:
        """Return a client's new vectors, from what it has offered and from its row of W times all the offers."""
        return mixed


class PlainExchange(Exchange):
    """x ← W·y"""

    def offer(self, own: Vectors, delta: Tensor) -> Vectors:
        return {"model": own["model"] - delta}


class TrackingExchange(Exchange):
    """x ← W·(y + c);   c ← W·(c + u) − u, where u = y − x = −Δ"""

    sent_vectors = 2
    kept_vectors = 2

    def offer(self, own: Vectors, delta: Tensor) -> Vectors:
        corrected_step = own["correction"] - delta if "correction" in own else -delta
        return {"model": own["model"] + corrected_step, "correction": corrected_step}

    def adopt(self, client: int, offered: Vectors, mixed: Vectors, read_delta: Callable[[], Tensor]) -> Vectors:
        return mixed | {"correction": mixed["correction"] + read_delta()}


class ChocoExchange(Exchange):
    """x̂ ← x̂ + C(y − x̂);   x ← y + step·(W·x̂ − x̂)

    A client's delta is its last y less its new one. The compressor's error feedback then holds x̂ less the last y, so
    what it compresses is x̂ − y.
    """

    kept_vectors = 3

    def __init__(self, step: float, start: Tensor, read_trained: Callable[[int], Tensor]) -> None:
        self._step = step
        self._start = start
        self._read_trained = read_trained

    def offer(self, own: Vectors, delta: Tensor) -> Vectors:
        return {"public": own.get("public", self._start) - delta}

    def adopt(self, client: int, offered: Vectors, mixed: Vectors, read_delta: Callable[[], Tensor]) -> Vectors:
        model = self._read_trained(client).add(mixed["public"] - offered["public"], alpha=self._step)
        return mixed | {"model": model, "public": offered["public"]}
