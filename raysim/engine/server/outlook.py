"""What a schedule can know before it plans a round."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from raysim.config.effects import Effect
from raysim.core.timing import Cost
from raysim.engine.costs import RoundCosts
from raysim.engine.server.evaluation import evaluate_training_losses
from raysim.engine.server.round_state import RoundState, RunServices
from raysim.engine.work.evaluation_jobs import NamedWeights
from raysim.engine.work.traffic import Traffic
from raysim.systems.population import Population
from raysim.systems.schedule import Outlook, Visit
from raysim.training.workload import Workload, count_examples_seen


def build_outlook(
    services: RunServices, current: RoundState, measure: Callable[[Sequence[Visit]], Mapping[int, list[Cost]]]
) -> Outlook:
    """Return the round's outlook. `measure` runs visits to learn costs that the dry run cannot foretell."""
    experiment = services.experiment
    parts = experiment.parts
    workload = Workload.of(experiment.config)
    cohort = parts.schedule.federation.cohort
    models = {
        number: version.weights or experiment.trained_model.weights for number, version in current.versions.items()
    }
    sent = {number: parts.sent(weights) for number, weights in models.items()}
    newest = current.newest_version
    traffic = Traffic.of(parts, sent[newest], current.versions[newest], current.stage_messages, cohort)

    jobs_run = itertools.count()

    def reseed_after_jobs() -> None:
        """A worker in this process draws from the schedule's global generators, and one on Ray does not."""
        services.seed_globals(current.number, "after a schedule's jobs", next(jobs_run))

    def measure_and_reseed(visits: Sequence[Visit]) -> Mapping[int, list[Cost]]:
        measured = measure(visits)
        reseed_after_jobs()
        return measured

    def count_work(client: int) -> int:
        (size,) = services.clients.client_sizes([client])
        return count_examples_seen(workload, current.number, client, size)

    def example_losses(clients: list[int]) -> list[np.ndarray]:
        parts.compatibility.check(parts.schedule.name, [Effect.READS_LOSSES])
        model = NamedWeights(experiment.trained_model_name, models[newest])
        losses = evaluate_training_losses(services, newest, model, clients)
        reseed_after_jobs()
        return losses

    def mean_losses(clients: list[int]) -> list[float]:
        return [float(losses.mean()) for losses in example_losses(clients)]

    def forecast(client: int) -> Cost:
        if not experiment.costs:
            return Cost(traffic.default_download, count_work(client), traffic.default_upload)
        (size,) = services.clients.client_sizes([client])
        cost = experiment.costs.forecast(
            experiment.algorithm, workload, current.number, client, size, traffic.default_download
        )
        return cost.plus_bytes(traffic.overhead_down, traffic.overhead_up)

    must_measure = experiment.costs is not None and not experiment.costs.is_exact
    costs = RoundCosts(forecast, measure_and_reseed if must_measure else None)
    return Outlook(
        round=current.number,
        versions=sent,
        bytes_down=traffic.default_download,
        bytes_up=traffic.update if experiment.algorithm.traits.global_model else 0,
        sizes=services.clients.client_sizes,
        work=count_work,
        losses=mean_losses,
        example_losses=example_losses,
        cost=costs.total,
        measure=costs.measure,
        population=Population.of(services.clients),
        wanted=cohort,
        turn=current.number,
    )
