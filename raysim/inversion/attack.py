"""An attack on a stored run: choosing the victims, leading the reconstructions, and scoring what they find."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from raysim.config.attack_schema import AttackSettings
from raysim.config.overriding import override
from raysim.config.schema import Config
from raysim.core.environment import CPU
from raysim.core.errors import ConfigError, DivergedError
from raysim.core.notices import silence_notices
from raysim.core.randomness import derive_seed
from raysim.core.weights import Weights
from raysim.data.clients.layout import Block, DataLayout
from raysim.data.federated import FederatedData
from raysim.data.replay import Replay
from raysim.engine.experiment import Experiment
from raysim.engine.launch import resuming
from raysim.engine.launch.calibration import keep_stored_noise
from raysim.engine.launch.planning import DraftPlan, draft_plan
from raysim.engine.preparation import prepare_data
from raysim.engine.transport.backend import Backend
from raysim.engine.work.pool import WorkerPool
from raysim.inference.choosing import load_named_model
from raysim.inversion.attack_jobs import ReconstructImages, SendUpdate
from raysim.inversion.inversion import Guess, Observation, draw_first_guess
from raysim.inversion.scoring import RecoveredImage, convert_to_pixels, match_reconstructions
from raysim.runs.run_record import RunRecord
from raysim.runs.secret_file import read_secret
from raysim.training.batches import Preprocessor
from raysim.training.flat_model import FlatModel
from raysim.training.trainers.registry import REFERENCE_PATH

log = logging.getLogger("raysim")

# A reconstruction returns after each of these shares of its iterations, for progress and for the picture's columns.
_PAUSES = (0.002, 0.005, 0.02, *np.linspace(0.05, 1, 20))
# Victims are attacked a few at a time, since their updates are in memory together.
_UPDATE_BYTES_AT_ONCE = 2 << 30

OnProgress = Callable[[int], None]


@dataclass(frozen=True)
class Victim:
    """The batch of examples behind one attacked update."""

    number: int
    indices: list[int]
    examples: Block


@dataclass(frozen=True)
class Findings:
    images: list[RecoveredImage]
    victims: list[dict[str, Any]]
    """For each victim, the restart that was kept and the course of its objective."""


class _Snapshot(NamedTuple):
    guess: Guess
    objective: float


_Trajectory = dict[int, _Snapshot]
"""The course of one reconstruction, by iteration."""


@dataclass(frozen=True)
class AttackPlan:
    """An attack that has been checked, and needs only workers."""

    settings: AttackSettings
    draft: DraftPlan
    weights: Weights
    """The attacked round's model."""
    victims: list[Victim]

    @classmethod
    def create(cls, run: RunRecord, config: Config, settings: AttackSettings) -> "AttackPlan":
        """Plan an attack. `config` is the run's, with any changes to where its files are and where the work goes."""
        config = keep_stored_noise(config, run.directory)
        config = override(config, {"evaluation.limit": None})
        if config.privacy.clip == "adaptive":
            config = override(config, {"privacy.clip": _read_adaptive_norm(run, config, settings.round)})
        data = prepare_data(config, Replay.of(run.record))
        _refuse_unsuitable_data(data)
        # The attack's noise is not the run's, so a copy of the run that was shared without its secret will do.
        secret = read_secret(run.directory, config.privacy) if run.directory.secret_file.exists() else None
        with silence_notices():  # its notices are about the run's start, and these weights are the stored ones
            draft = draft_plan(config, data, secret)
        _check_method_sends_update(draft.experiment)
        resuming.check_same_inputs(run.directory, draft.experiment, data)
        weights = FlatModel(load_named_model(run, settings.round, None)).read()
        return cls(settings, draft, weights, _choose_victims(data, settings))

    @property
    def experiment(self) -> Experiment:
        return self.draft.experiment

    @property
    def data(self) -> FederatedData:
        return self.draft.data

    @property
    def iterations(self) -> int:
        """The iterations of all reconstructions together."""
        return len(self.victims) * self.settings.restarts * self.settings.iterations

    def run(self, backend: Backend, on_progress: OnProgress = lambda count: None) -> Findings:
        """Attack every victim. `on_progress` gets each further number of iterations done."""
        config = backend.resolve(self.draft.config)
        config = override(config, {"resources.path": REFERENCE_PATH, "resources.precision": "float32"})
        experiment = self.draft.build_experiment(config)
        at_once = max(1, _UPDATE_BYTES_AT_ONCE // self.weights.nbytes)
        findings = Findings([], [])
        with backend.pool(experiment, self.data, len(self.victims) * self.settings.restarts) as pool:
            for start in range(0, len(self.victims), at_once):
                self._attack_victims(pool, self.victims[start : start + at_once], findings, on_progress)
        return findings

    def _attack_victims(
        self, pool: WorkerPool, victims: list[Victim], findings: Findings, on_progress: OnProgress
    ) -> None:
        """Attack these victims side by side, and add what is recovered to the findings."""
        observations = self._observe_updates(pool, victims)
        trajectories = self._reconstruct(pool, observations, on_progress)
        for victim in victims:
            restarts = [trajectories[victim.number, restart] for restart in range(self.settings.restarts)]
            best = self._find_best_restart(victim, restarts)
            curve = [
                [iteration, snapshot.objective]
                for iteration, snapshot in restarts[best].items()
                if math.isfinite(snapshot.objective)
            ]
            objective = restarts[best][self.settings.iterations].objective
            findings.victims.append({"restart": best, "objective": objective, "objective_by_iteration": curve})
            findings.images.extend(self._pair_with_originals(victim, observations[victim.number], restarts[best]))

    def _observe_updates(self, pool: WorkerPool, victims: list[Victim]) -> dict[int, Observation]:
        """Return, by victim, what the server would see of its update."""
        jobs = [SendUpdate(victim.number, victim.examples, self.settings) for victim in victims]
        outcomes = pool.map(jobs, len(jobs), self.weights)
        observations = {job.victim: outcome.result for job, outcome in zip(jobs, outcomes, strict=True)}
        for number, observation in observations.items():
            if not 0 < observation.update.norm() < math.inf:
                raise DivergedError(
                    f"The update of victim {number} is zero or not finite, so it has no direction to match. "
                    "Try another local_lr, round or image."
                )
        return observations

    def _reconstruct(
        self, pool: WorkerPool, observations: dict[int, Observation], on_progress: OnProgress
    ) -> dict[tuple[int, int], _Trajectory]:
        """Return the course of each reconstruction, by victim and restart."""
        settings = self.settings
        guesses = {}
        for victim, observation in observations.items():
            for restart in range(settings.restarts):
                seed = derive_seed(settings.seed, "guess", victim, restart)
                guesses[victim, restart] = draw_first_guess(observation.shape, seed, self.weights.parameters.dtype)

        trajectories: dict[tuple[int, int], _Trajectory] = {key: {} for key in guesses}
        iterations_done = 0
        for pause in sorted({0, *(round(share * settings.iterations) for share in _PAUSES)}):
            jobs = [
                ReconstructImages(victim, observations[victim], guess, pause, settings)
                for (victim, _), guess in guesses.items()
            ]
            for key, outcome in zip(trajectories, pool.map(jobs, len(jobs), self.weights), strict=True):
                snapshot = _Snapshot(*outcome.result)
                trajectories[key][pause] = snapshot
                guesses[key] = snapshot.guess
                on_progress(pause - iterations_done)
            iterations_done = pause
        return trajectories

    def _find_best_restart(self, victim: Victim, restarts: list[_Trajectory]) -> int:
        objectives = [trajectory[self.settings.iterations].objective for trajectory in restarts]
        finite_restarts = [restart for restart, objective in enumerate(objectives) if math.isfinite(objective)]
        if not finite_restarts:
            raise DivergedError(f"No search for victim {victim.number} stayed finite. Try more restarts.")
        return min(finite_restarts, key=objectives.__getitem__)

    def _pair_with_originals(
        self, victim: Victim, observation: Observation, trajectory: _Trajectory
    ) -> list[RecoveredImage]:
        """Match each true image with its reconstruction. This is the only use of the true images."""
        description = self.experiment.setup.data
        inputs = Preprocessor(description, CPU, torch.float32).normalize(torch.tensor(victim.examples.inputs))
        originals = convert_to_pixels(inputs, description)
        guessed = {
            iteration: convert_to_pixels(snapshot.guess.images, description)
            for iteration, snapshot in trajectory.items()
        }
        positions = match_reconstructions(guessed[max(guessed)], originals, observation.labels)
        labels = victim.examples.labels.tolist()
        recovered = []
        for index, label, original, position in zip(victim.indices, labels, originals, positions, strict=True):
            course = {iteration: images[position] for iteration, images in guessed.items()}
            recovered.append(
                RecoveredImage(victim.number, index, label, int(observation.labels[position]), original, course)
            )
        return recovered


def _read_adaptive_norm(run: RunRecord, config: Config, round_number: int | None) -> float:
    """Return the norm that an adaptive clip had in the attacked round, which is by default the last."""
    norms = run.metrics.set_index("round").get("clip", {})
    if round_number is None:
        round_number = len(norms) - 1
    norm = norms.get(round_number, math.nan)
    return config.privacy.initial_clip if math.isnan(norm) else float(norm)


def _refuse_unsuitable_data(data: FederatedData) -> None:
    decoded = data.clients.data
    if not decoded.pixel_max:
        if decoded.vocabulary:
            content = "text"
        elif decoded.table:
            content = "a table"
        else:
            content = "vectors of numbers"
        raise ConfigError(
            f"This run cannot be attacked: the inversion recovers 8-bit images, and its data is {content}."
        )
    if not decoded.classes:
        raise ConfigError(
            "This run cannot be attacked: the inversion needs a class for each image, which its task lacks."
        )


def _check_method_sends_update(experiment: Experiment) -> None:
    if experiment.setup.data.parties:
        raise ConfigError("This run cannot be attacked: its parties send embeddings, and no weight update to invert.")
    if experiment.has_client_model or not experiment.algorithm.traits.global_model:
        raise ConfigError(
            "This run cannot be attacked: as in FedGKT and `local`, its clients send no weight update of one "
            "shared model, so there is nothing to invert."
        )
    if experiment.parts.sends:
        log.warning("The attack sees only the part that is sent, but knows the server's values of the rest.")


def _choose_victims(data: FederatedData, settings: AttackSettings) -> list[Victim]:
    """Return the batches to attack, from the test split or from the examples of `settings.client`."""
    if settings.client is None:
        rows = np.sort(data.evaluation["test"].rows)
        holder = "the test split"
    else:
        rows = _find_rows_of_client(data.clients, settings.client)
        holder = f"client {settings.client}"

    batch_size = settings.batch_size
    indices = settings.indices or range(settings.victims * batch_size)
    needed = max(indices) + 1 if settings.indices else len(indices)
    if needed > len(rows):
        key = "indices" if settings.indices else "images"
        raise ConfigError(f"{key}: the attack needs {needed:,} images, but {holder} has {len(rows):,}.")

    decoded = data.clients.data
    victims = []
    for number, start in enumerate(range(0, len(indices), batch_size)):
        batch = list(indices[start : start + batch_size])
        victims.append(Victim(number, batch, Block(decoded.take(rows[batch]), decoded.labels[rows[batch]])))
    return victims


def _find_rows_of_client(clients: DataLayout, client: str | int) -> np.ndarray:
    """Return the rows of the client with this name, or else with this number."""
    names = [str(name) for name in clients.client_names()]
    if str(client) in names:
        number = names.index(str(client))
    elif isinstance(client, int) and client < len(names):
        number = client
    else:
        raise ConfigError(f"client: there is no client {client!r}. `raysim partition` lists the {len(names):,}.")
    span = clients.index.client_span(number)
    return clients.rows[span.start : span.stop]
