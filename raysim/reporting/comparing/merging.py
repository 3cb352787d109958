"""The cells of a report on several runs and studies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raysim.config.layers import as_layer
from raysim.config.study_schema import compared_axis
from raysim.core.errors import ConfigError
from raysim.runs.experiments import CellResult, SeedResult, Study
from raysim.runs.run import Run

AXIS = "run"
_WITHOUT_EFFECT = ("seed", "logging.", "resources.", "checkpoint.", "diagnostics.", "evaluation.every", "attack")
# A run's record has the fingerprints of these, which say more than their paths.
_FINGERPRINTED = {"data.source": "data_fingerprint", "partition.path": "assignment", "devices.trace": "trace"}


@dataclass
class _Pool:
    """Runs that differ only in their seed."""

    label: str | None
    identity: dict[str, object]
    runs: list[Run] = field(default_factory=list)

    def obstacle_to(self, run: Run, identity: dict[str, object]) -> str | None:
        """Say why a run is not another seed of these."""
        if keys := [key for key in self.identity | identity if self.identity.get(key) != identity.get(key)]:
            return f"they differ in {keys[0]}"
        is_repeated = any(member.settings["seed"] == run.settings["seed"] for member in self.runs)
        return "they have the same seed" if is_repeated else None


def merge_cells(results: Sequence[Run | Study], labels: Sequence[str | None]) -> list[CellResult]:
    """Return the cells in the order of the results, each under its label or else its folder's name."""
    labelled = list(zip(results, labels, strict=True))
    pools = _pool_runs([(result, label) for result, label in labelled if isinstance(result, Run)])
    studies = [result for result in results if isinstance(result, Study)]
    folder_names = _distinct_names([*(pool.runs[0].path for pool in pools), *(study.path for study in studies)])
    shared_axes = [] if pools else _shared_axes(studies)
    cells = []
    for result, label in labelled:
        if isinstance(result, Study):
            cells += _cells_of_study(result, label or folder_names[result.path], shared_axes)
        elif pool := next((pool for pool in pools if pool.runs[0] is result), None):
            cells.append(_cell_of_pool(pool, folder_names[result.path]))
    names = [cell.name for cell in cells]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"--label: two rows would be named {repeated[0]}. Give each directory a label of its own.")
    return cells


def _pool_runs(labelled: Sequence[tuple[Run, str | None]]) -> list[_Pool]:
    pools: list[_Pool] = []
    for run, label in labelled:
        identity = _identity_of(run)
        namesakes = [pool for pool in pools if pool.label == label]
        pool = next((pool for pool in namesakes if not pool.obstacle_to(run, identity)), None)
        if pool is None and label and namesakes:
            raise ConfigError(
                f"--label: {namesakes[0].runs[0].location} and {run.location} cannot both be seeds of {label}, since "
                f"{namesakes[0].obstacle_to(run, identity)}."
            )
        if pool is None:
            pool = _Pool(label, identity)
            pools.append(pool)
        pool.runs.append(run)
    return pools


def _identity_of(run: Run) -> dict[str, object]:
    """Return all that decides a run's result apart from its seed. An empty value is as good as an absent key."""
    record = run.record
    values = as_layer(run.settings, run.path) | {key: record[name] for key, name in _FINGERPRINTED.items()}
    values["the code of your files"] = sorted(record["code"].values())
    if record["init"] and Path(values.get("model.init", "")).is_absolute():
        values["model.init"] = record["init"]["fingerprint"]
    return {
        key: value
        for key, value in values.items()
        if not key.startswith(_WITHOUT_EFFECT) and value not in (None, [], False)
    }


def _cell_of_pool(pool: _Pool, folder_name: str) -> CellResult:
    others = len(pool.runs) - 1
    name = pool.label or (f"{folder_name} (+{others})" if others else folder_name)
    seeds = [SeedResult(run.settings["seed"], run.status, run, run.record.get("error")) for run in pool.runs]
    return CellResult({AXIS: name}, seeds)


def _shared_axes(studies: Sequence[Study]) -> list[str]:
    """Return the axes that all studies have besides their methods, so that like is still ranked with like."""
    axes = [list(study.settings["axes"]) for study in studies]
    others = [[axis for axis in own if axis not in (compared_axis(own), AXIS)] for own in axes]
    return [axis for axis in others[0] if all(axis in own for own in others)]


def _cells_of_study(study: Study, name: str, shared_axes: Sequence[str]) -> list[CellResult]:
    cells = []
    for cell in study.cells:
        own = " / ".join(label for axis, label in cell.labels.items() if axis not in shared_axes)
        labels = {AXIS: f"{name}: {own}" if own else name} | {axis: cell.labels[axis] for axis in shared_axes}
        cells.append(replace(cell, labels=labels))
    return cells


def _distinct_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Name each path by as few of its last folders as tell them all apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = {path: "/".join(path.parts[-depth:]) for path in paths}
        if len(set(names.values())) == len(names):
            break
    return names
