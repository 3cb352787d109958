"""The ε that a run spends, by Opacus's Rényi accountant for the Poisson-sampled Gaussian mechanism."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.errors import ConfigError
from raysim.core.notices import root_logger_kept

Releases = Mapping[float, int]
"""How many noisy sums a client or an example may be part of, by the chance that it is sampled for each."""


def rounds_a_pass(population: int, cohort: int) -> int:
    """Return the number of rounds of `round_robin` in which no client comes twice."""
    return population // cohort


def client_releases(privacy: PrivacyConfig, population: int, cohort: int, rounds: int) -> Releases:
    """Count what so many rounds release of one client, under client-level privacy."""
    if privacy.mechanism == "tree":
        length = rounds_a_pass(population, cohort)
        passes, rest = divmod(rounds, length)
        return {1.0: passes * length.bit_length() + rest.bit_length()}
    if privacy.noise_at == "client":  # the server sees who takes part, so sampling earns no credit
        return {1.0: rounds}
    return {cohort / population: rounds}


def epsilon_of(releases: Releases, multiplier: float, delta: float) -> float:
    """Compose the releases, each at its own sampling rate, by adding their Rényi divergences."""
    if not any(releases.values()):
        return 0.0
    if not multiplier:
        return math.inf
    divergences = sum(_divergences(rate, multiplier) * count for rate, count in releases.items())
    with _accountant() as opacus:
        orders = opacus.RDPAccountant.DEFAULT_ALPHAS
        epsilon = opacus.analysis.rdp.get_privacy_spent(orders=orders, rdp=divergences, delta=delta)[0]
    return max(0.0, float(epsilon))  # the conversion falls below 0 at a large δ


def multiplier_for(releases: Releases, epsilon: float, delta: float) -> float:
    """Find the noise multiplier at which the releases spend just under `epsilon`, if all had the highest rate."""
    try:
        with _accountant() as opacus:
            multiplier = opacus.utils.get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=max(releases),
                steps=sum(releases.values()),
                accountant="rdp",
                epsilon_tolerance=epsilon / 1000,
            )
    except ValueError:
        raise ConfigError(
            f"privacy.epsilon: no amount of noise reaches {epsilon:g} at δ = {delta:g}, by this accountant. "
            "Raise either."
        ) from None
    return float(multiplier)


def rounded_up(epsilon: float) -> float:
    """Round to two decimals, so that a target which a message suggests is enough."""
    return math.ceil(100 * epsilon) / 100 if math.isfinite(epsilon) else epsilon


@lru_cache(4096)
def _divergences(rate: float, multiplier: float) -> Any:
    """Return the Rényi divergence of one release, at each of the accountant's orders."""
    with _accountant() as opacus:
        orders = opacus.RDPAccountant.DEFAULT_ALPHAS
        return opacus.analysis.rdp.compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=orders)


@contextmanager
def _accountant() -> Iterator[Any]:
    with root_logger_kept():
        import opacus.accountants.utils

    with warnings.catch_warnings():
        # The bound holds at any order; it is only less tight at the end of the range.
        warnings.filterwarnings("ignore", message="Optimal order is")
        yield opacus.accountants
