"""The effects of secure aggregation (Bonawitz et al. 2017). Masks would cancel, so none is made: nothing is hidden.

s = ⌊(2^(bits−1) − 1)/N⌋/range     qᵢ = round(s·wᵢ·clamp(Δᵢ, ±range)) mod 2^bits     G = signed(Σqᵢ mod 2^bits)/(s·Σwᵢ)
"""

import math

import torch
from torch import Tensor

from raysim.config.protection_schema import SecureSettings
from raysim.core.deltas import Dense, all_finite, norm
from raysim.core.errors import ConfigError
from raysim.core.weights import Weights
from raysim.data.description import Federation
from raysim.updates.stages.base import Stage
from raysim.updates.update import Context, Update

KEY_BYTES_UP, KEY_BYTES_DOWN = 96, 128
# The rounding error, over the length of the first round's updates, at which little is left of them.
_MOST_ROUNDING_ERROR = 0.5


class Secure(Stage):
    settings: SecureSettings

    def __init__(self, settings: SecureSettings, federation: Federation, is_even: bool, is_noised: bool) -> None:
        """`is_even`: all weights are 1. `is_noised`: the server's noise needs each client's part to stay bounded."""
        super().__init__(settings, federation)
        self._is_even, self._is_noised = is_even, is_noised
        self._levels(federation.cohort)

    def nbytes(self, size: int, before: int) -> int:
        return math.ceil(size * self.settings.bits / 8)

    def overhead(self, sent: Weights, asked: int) -> tuple[int, int]:
        """The keys, and the statistics in their encoded size."""
        size, counted = len(sent.parameters) + len(sent.statistics), self.nbytes(len(sent.parameters), 0)
        return KEY_BYTES_DOWN * (asked - 1), KEY_BYTES_UP * asked + self.nbytes(
            size, 0
        ) - counted - sent.statistics.nbytes

    def on_client(self, update: Update, state: None, at: Context) -> tuple[Update, None]:
        bits = self.settings.bits
        bound = self.settings.range
        levels = self._levels(at.asked)
        if (weight := update.weight / (1 if self._is_even else at.largest)) > 1:
            raise ConfigError("secure: a client's weight may be at most 1, or its examples under server.weighting.")
        change = at.change_of(update).double()
        at.metrics["clamped_share"] = (change.abs() > bound).double().mean().item()
        if at.metrics["clamped_share"]:
            self._check_may_clamp(change, at)
        scaled = change.clamp(-bound, bound).mul_(levels / bound * weight)
        whole = (scaled.trunc() if self._is_noised else scaled.round()).long().clamp_(-levels, levels)
        at.sums |= {"encoded": whole & ((1 << bits) - 1) if bits < 64 else whole, "weight": weight, "reported": 1}
        if at.round == 1:  # later, updates may shrink below any precision just because the run converges
            at.sums |= {"squared_length": norm(scaled) ** 2, "squared_error": norm(scaled - whole) ** 2}
        return update, None

    def on_server(self, aggregate: Update, state: None, at: Context) -> tuple[Update, None]:
        needed = max(2, math.ceil(round(self.settings.threshold * at.asked, 9)))
        if at.sums.get("reported", 0) < needed and not self._is_noised:
            if at.asked == self.federation.cohort == 1:
                raise ConfigError("secure: a sum needs two clients, so with a server.cohort of 1 nothing would train.")
            at.notices.add(
                "In some rounds too few clients reported for secure.threshold, so the model stayed as it was."
            )
            return Update(Dense(torch.zeros_like(at.weights.parameters)), None, 0, ()), None
        # What is not finite has no encoding, and must show as divergence.
        if not at.sums.get("weight") or not all_finite(aggregate.delta.dense()):
            return aggregate, None
        self._check_rounding(at)
        spare = 64 - self.settings.bits
        total = ((at.sums["encoded"] << spare) >> spare).double()
        mean = total / (self._levels(at.asked) / self.settings.range * at.sums["weight"])
        return at.with_change(aggregate, mean.to(at.weights.parameters.dtype)), None

    def _check_may_clamp(self, change: Tensor, at: Context) -> None:
        """Stop unless the user chose the range. An update that is not finite shows as divergence instead."""
        if "range" in self.settings.model_fields_set or not all_finite(change):
            return
        raise ConfigError(
            f"secure.range: an update of round {at.round} has a value of {change.abs().max():.3g}, which the default "
            f"range of ±{self.settings.range:g} would clamp. Set a range that holds the updates, or one to clamp them "
            "to. A resume may set it."
        )

    def _check_rounding(self, at: Context) -> None:
        """Stop if rounding to the default bits erases the updates. With bits that the user chose, say so."""
        if at.sums.get("squared_error", 0) <= _MOST_ROUNDING_ERROR**2 * at.sums.get("squared_length", 0):
            return
        step = self.settings.range / self._levels(at.asked)
        problem = (
            f"secure.bits: at {self.settings.bits} bits, values are rounded to multiples of {step:.2g}, which erases "
            "most of the updates. Raise secure.bits, or lower secure.range."
        )
        if "bits" not in self.settings.model_fields_set:
            raise ConfigError(problem)
        at.notices.add(problem)

    def _levels(self, asked: int) -> int:
        """On each side of zero, so that the sum cannot overflow."""
        count = max(2, self.federation.clients if self._is_noised else asked)
        if not (levels := int((2 ** (self.settings.bits - 1) - 1) // count)):
            raise ConfigError(f"secure.bits: {self.settings.bits} cannot hold the sum of {count:,} clients' values.")
        return levels
