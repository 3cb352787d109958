"""DP-SGD inside each client: which requests take its steps, and the ε that those spend."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from raysim.config.effects import Effect
from raysim.config.protection_schema import PrivacyConfig
from raysim.config.stage_list import Position
from raysim.core.errors import ConfigError
from raysim.data.clients.blocks import Examples
from raysim.training.clipping import ClippedGradients, sampling_rate
from raysim.training.requests import Request
from raysim.training.workload import Workload, batch_size, find_most_epochs
from raysim.updates.stages.accounting import REFUSED_BY_ANY_PRIVACY, Releases, epsilon_of, fit_noise, rounded_up
from raysim.updates.stages.base import ONE_MODEL, RunFacts, RunForecast, Stage
from raysim.updates.update import Context, Update

_OUTSIDE_THE_STEPS = ", outside the steps that are clipped and counted."
_LATE_STEPS = "under {}, late clients spend steps that are not counted."
_REFUSED = REFUSED_BY_ANY_PRIVACY | {
    Effect.BATCH_NORM: (
        "{} mixes the examples of a batch. With trained weights, set model.freeze_batch_norm=true or "
        "model.trainable=last_layer. Otherwise replace BatchNorm by GroupNorm, which for a ResNet of the zoo is "
        "model.norm=group."
    ),
    Effect.COUPLES_EXAMPLES: (
        "example-level privacy needs a gradient for each example alone, and {}. Use privacy.unit=client."
    ),
    Effect.MIXES_EXAMPLES: (
        "example-level privacy needs a gradient for each example alone, and {} blends two. Use privacy.unit=client."
    ),
    Effect.READS_DATA: "{} reads the clients' data" + _OUTSIDE_THE_STEPS,
    Effect.OWN_GRADIENTS: "{} takes gradients of its own" + _OUTSIDE_THE_STEPS,
    Effect.EXTRAS: (
        "{} sends values besides its update, which may come from the clients' data"
        + _OUTSIDE_THE_STEPS
        + " If they follow from the update alone, say so with Traits(extras_follow_update=True)."
    ),
    Effect.OMITTED_DELTA: "a client's steps are counted with its delta, and {} sends none.",
    Effect.OTHER_MODEL: ONE_MODEL,
    Effect.OVER_SELECTION: _LATE_STEPS,
    Effect.DEADLINE: _LATE_STEPS,
}

StoredSteps = int | list[tuple[float, int]]
"""A client's steps so far: a count for each sampling rate. A bare count is of steps at its usual rate."""


@dataclass
class _Ledger:
    """The steps that a client has taken on its own examples, by their sampling rate."""

    usual_rate: float
    steps: Counter[float] = field(default_factory=Counter)

    def add_stored(self, stored: StoredSteps) -> None:
        self.steps += Counter({self.usual_rate: stored} if isinstance(stored, int) else dict(stored))


class ExamplePrivacy(Stage):
    """DP-SGD. A client's state is its steps so far, and the server's is the largest ε so far."""

    settings: PrivacyConfig
    position = Position.CLIPPING
    metric_titles = {"epsilon": "Privacy spent, ε"}
    headline_metrics = {"epsilon": "ε"}

    def __init__(self, settings: PrivacyConfig, run: RunFacts) -> None:
        super().__init__(settings, run.federation)
        self._secret = run.secret
        self._compatibility = run.compatibility
        self._workload = Workload.of(run.config)

    @classmethod
    def build(cls, settings: PrivacyConfig, run: RunFacts) -> Self:
        return cls(settings, run)

    @classmethod
    def effects(cls, settings: PrivacyConfig) -> set[Effect]:
        return {Effect.PRIVATE_EXAMPLES}

    @classmethod
    def refuses(cls, settings: PrivacyConfig) -> dict[Effect, str]:
        return dict(_REFUSED)

    def fit_settings(self, forecast: RunForecast) -> dict[str, Any]:
        if self.settings.epsilon is None:
            return {}
        # Of the clients with equally many batches, the smallest has the highest sampling rate.
        smallest_by_batches: dict[int, int] = {}
        for size in forecast.client_sizes:
            smallest_by_batches.setdefault(math.ceil(size / batch_size(self._workload.client, size)), size)
        plans: list[Releases] = []
        for size in smallest_by_batches.values():
            steps = self._steps_in_a_round(forecast, size)
            plans.append({rate: forecast.most_visits * count for rate, count in steps.items()})
        return fit_noise(self.settings, plans, self.federation.rounds)

    def init_client(self, like: Tensor) -> StoredSteps:
        return 0

    def init_server(self, like: Tensor) -> float:
        return 0.0

    def on_data(self, data: Examples, at: Context) -> Examples:
        at.note = _Ledger(sampling_rate(batch_size(self._workload.client, len(data)), len(data)))
        return data

    def on_request(self, request: Request, at: Context) -> Request:
        """Steps on public data need no noise and cost nothing. All others become DP-SGD's, and are charged."""
        if request.data.is_public:
            return request
        if request.gradient_source or not request.optimizer:
            self._compatibility.check("the method", [Effect.OWN_GRADIENTS])
        if at.note:  # the dry run has no ledger
            at.note.steps[sampling_rate(request.batch_size, len(request.data))] += request.steps
        privacy = self.settings
        # The dry run comes before the noise is fitted to a target ε. A missing value must never pass for no noise.
        multiplier = math.inf if privacy.noise_multiplier is None else privacy.noise_multiplier
        return replace(request, gradient_source=ClippedGradients(float(privacy.clip), multiplier, self._secret))

    def on_client(self, update: Update, stored: StoredSteps, at: Context) -> tuple[Update, StoredSteps]:
        at.note.add_stored(stored)
        return replace(update, statistics=at.weights.statistics), sorted(at.note.steps.items())

    def on_server(self, aggregate: Update, largest: float, at: Context) -> tuple[Update, float]:
        """The server keeps its own buffers, so nothing of the clients' gets past the noise."""
        privacy = self.settings
        for steps in {tuple(sorted(ledger.steps.items())) for ledger in at.notes.values()}:
            largest = max(largest, epsilon_of(dict(steps), privacy.calibrated_multiplier, privacy.delta))
        # Nothing of this round has been stored or shown yet, so stopping here spends nothing.
        if privacy.epsilon is not None and largest > privacy.epsilon:
            raise ConfigError(
                f"privacy.epsilon: round {at.round} would bring a client to {rounded_up(largest):g}, above the target "
                f"of {privacy.epsilon:g}, so it was discarded. The method or the client selection asks for more steps "
                "than could be foreseen. Resume with a larger privacy.epsilon, or start a new run that also sets "
                f"privacy.noise_multiplier, above {privacy.calibrated_multiplier:.3g}."
            )
        at.metrics["epsilon"] = largest
        return replace(aggregate, statistics=None), largest

    def _steps_in_a_round(self, forecast: RunForecast, size: int) -> Counter[float]:
        """Count the steps that the method asks of a client of this size, in the longer of its first two rounds."""
        first_round = _charged_steps(forecast.requests_of(size, rounds=1))
        both_rounds = _charged_steps(forecast.requests_of(size, rounds=2))
        if both_rounds:
            return first_round | (both_rounds - first_round)
        # The method failed in the dry run, or trains only in later rounds, so the config is the best guess.
        client = self._workload.client
        batch = batch_size(client, size)
        steps = client.steps or find_most_epochs(self._workload) * math.ceil(size / batch)
        return Counter({sampling_rate(batch, size): steps})


def _charged_steps(requests: list[Request]) -> Counter[float]:
    """Count the requests' steps on the client's own examples, by sampling rate."""
    steps: Counter[float] = Counter()
    for request in requests:
        if not request.data.is_public:
            steps[sampling_rate(request.batch_size, len(request.data))] += request.steps
    return steps
