"""How much disk a run needs, checked before it starts."""

import logging
import shutil

from raysim.core.errors import ConfigError
from raysim.core.files import readable_size
from raysim.core.trees import nbytes
from raysim.engine.experiment import Experiment
from raysim.runs.directory import RunDirectory
from raysim.runs.recorded import nearest_existing

log = logging.getLogger("raysim")

_REPORT_BYTES = 500_000
_ROW_BYTES = 400


def disk_needed(experiment: Experiment) -> dict[str, int]:
    """An upper estimate, by what it is for."""
    config, weights = experiment.config, experiment.model.weights
    rounds, population = config.rounds, experiment.setup.clients
    cohort = config.cohort_size(population)
    interval = config.checkpoint.every or max(rounds, 1)

    # Until the next checkpoint, a client that has trained again also keeps the state that the last one needs.
    seen = min(population, rounds * cohort)
    twice = min(seen, interval * cohort) if rounds > interval else 0
    twice += cohort if rounds > 1 else 0  # and a round in progress keeps the states that it began with
    written = 2 + rounds // interval
    kept = written if config.checkpoint.keep == "all" else min(written, config.checkpoint.keep + 1)
    every = config.diagnostics.every
    snapshots = 2 + rounds // every if every and config.diagnostics.distance and not experiment.client_model else 0
    in_flight = config.asynchrony.slots(population) + cohort if config.asynchrony.kind else 0
    best_states = min((kept + 1) * seen, rounds * cohort) if experiment.watched and experiment.is_personal else 0
    # A checkpoint holds the weights, the last aggregate and up to two vectors of server state.
    return {
        "client state": (seen + twice) * experiment.client_bytes,
        "checkpoints": kept * (weights.nbytes + 3 * weights.parameters.nbytes),
        "versions in flight": kept * min(in_flight, rounds) * weights.nbytes * (not experiment.client_model),
        "best models": (kept + 1) * weights.nbytes if experiment.watched else 0,
        "best client state": best_states * experiment.client_bytes,
        "single updates": 0 if experiment.parts.aggregator.adds else cohort * weights.parameters.nbytes,
        "snapshots": snapshots * weights.parameters.nbytes,
        "results": nbytes((weights, experiment.model.own_frozen, experiment.model.own_frozen))
        + _REPORT_BYTES
        + rounds * (_ROW_BYTES + 8 * cohort),
    }


def check_disk(experiment: Experiment, directory: RunDirectory) -> None:
    parts = disk_needed(experiment)
    needed = sum(parts.values())
    detail = ", ".join(f"{name} {readable_size(size)}" for name, size in parts.items() if size)
    free = shutil.disk_usage(nearest_existing(directory.path)).free
    if needed > free:
        free += sum(path.stat().st_size for path in directory.checkpoints.rglob("*") if path.is_file())
    if needed > free:
        raise ConfigError(
            f"The run needs up to {readable_size(needed)} of disk ({detail}), but {directory.path} has "
            f"{readable_size(free)} free. Choose another --out, or lower partition.clients, checkpoint.every "
            "or checkpoint.keep, or set diagnostics.distance=false."
        )
    log.info("Disk needed: up to %s (%s).", readable_size(needed), detail)
