"""Client-level privacy. `mechanism` has the plain equations.

adaptive clipping (Andrew et al. 2021)   b = 1/2 + (Σ(bᵢ − 1/2) + N(0, σ_b²))/c;   C ← C·exp(−rate·(b − quantile))
DP-FTRL (Kairouz et al. 2021)            G = (ΣΔᵢ + Zₜ − Zₜ₋₁)/c, where Zₜ is the noise of the intervals that tile 1..t
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.deltas import Dense
from raysim.core.secrecy import NoiseGenerator, Secret, standard_normal
from raysim.data.description import Federation
from raysim.updates.stages.accounting import client_releases, epsilon_of, rounds_a_pass
from raysim.updates.stages.base import Stage
from raysim.updates.stages.mechanism import clip_factor, noise
from raysim.updates.update import Context, Update


class Privacy(Stage):
    settings: PrivacyConfig

    def __init__(self, settings: PrivacyConfig, federation: Federation, secret: Secret, is_sum: bool) -> None:
        """`is_sum` says that the aggregate is the plain mean of the cohort, as the accountant assumes."""
        super().__init__(settings, federation)
        self._secret = secret
        self._is_sum = is_sum
        self._adapts = settings.clip == "adaptive"

    def init_server(self, like: Tensor) -> float | None:
        return self.settings.initial_clip if self._adapts else None

    def broadcast(self, clip: float | None) -> float | None:
        return clip

    def nbytes(self, size: int, before: int) -> int:
        return before + self._adapts

    def on_client(self, update: Update, state: None, at: Context) -> tuple[Update, None]:
        settings = self._under(at.message)
        factor = clip_factor(update.delta, settings)
        at.metrics["clipped_share"] = float(factor < 1)
        if self._adapts:
            at.sums["unclipped"] = (factor == 1) - 0.5
        clipped = update.delta.scaled(factor) if factor else Dense(torch.zeros_like(at.weights.parameters))
        # A client's buffers get no noise, so not even an aggregation rule may read them.
        update = replace(update, statistics=at.weights.statistics)
        if settings.noise_at == "server":
            return update.with_delta(clipped), None
        sent = clipped.dense()
        return update.with_delta(sent.add_(noise(sent, settings, self._generator(at)))), None

    def on_server(self, aggregate: Update, clip: float | None, at: Context) -> tuple[Update, float | None]:
        """The server keeps its own buffers, so nothing of the clients' gets past the noise."""
        at.metrics |= self._spent(at.round - 1 if at.is_cut_off else at.round)
        if at.is_cut_off:
            return aggregate, clip
        settings = self._under(clip)
        clip = clip and self._next_clip(clip, at)
        if not self._is_sum:
            return replace(aggregate, statistics=None), clip
        total = aggregate.delta.dense().mul_(aggregate.weight)
        if settings.mechanism == "tree":
            total += self._tree_noise(total, at.round)
        elif settings.noise_at == "server":
            total += noise(total, settings, self._generator(at))
        # Dividing by the cohort that came would reveal its size, and so would naming its members.
        expected = self.federation.cohort
        return Update(Dense(total.div_(expected)), None, expected, ()), clip

    def _generator(self, at: Context, *purpose: str) -> NoiseGenerator:
        return self._secret.noise_generator(at.weights.parameters.device, *at.seed_key, *purpose)

    def _spent(self, rounds: int) -> dict[str, float]:
        """Return the metrics of what has been spent after so many rounds."""
        privacy = self.settings
        releases = client_releases(privacy, self.federation.clients, self.federation.cohort, rounds)
        spent = {"epsilon": epsilon_of(releases, privacy.calibrated_multiplier, privacy.delta)}
        if privacy.noise_at == "client":  # two clipped updates may be two clipping norms apart
            spent["epsilon_any_two"] = epsilon_of(releases, privacy.calibrated_multiplier / 2, privacy.delta)
        return spent

    @property
    def _count_noise(self) -> float:
        return max(self.federation.cohort / 20, self.settings.calibrated_multiplier)

    def _under(self, clip: float | None) -> PrivacyConfig:
        """An adaptive norm's count spends some of the noise that the accountant is told of."""
        if clip is None:
            return self.settings
        whole = self.settings.calibrated_multiplier
        multiplier = whole and (whole**-2 - (2 * self._count_noise) ** -2) ** -0.5
        return self.settings.model_copy(update={"clip": clip, "noise_multiplier": multiplier})

    def _next_clip(self, clip: float, at: Context) -> float:
        at.metrics["clip"] = clip
        drawn = standard_normal(torch.zeros((), dtype=torch.float64), self._generator(at, "count")).item()
        share = 0.5 + (at.sums.get("unclipped", 0) + self._count_noise * drawn) / self.federation.cohort
        exponent = math.log(clip) - self.settings.clip_rate * (share - self.settings.clip_quantile)
        return math.exp(min(max(exponent, -60), 60))  # which float32 can hold

    def _tree_noise(self, like: Tensor, number: int) -> Tensor:
        """The interval that ends in this round, less those that it takes the place of. Each pass has a new tree."""

        def of_interval(level: int, end: int) -> Tensor:
            generator = self._secret.noise_generator(like.device, self.federation.seed, "tree", tree, level, end)
            return noise(like, self.settings, generator)

        tree, done = divmod(number - 1, rounds_a_pass(self.federation.clients, self.federation.cohort))
        total = of_interval(height := ((done + 1) & -(done + 1)).bit_length() - 1, done + 1)
        for level in range(height):
            total -= of_interval(level, done + 1 - (1 << level))
        return total
