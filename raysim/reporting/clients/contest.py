"""Which cells can be set against a cell whose clients trained alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raysim.reporting.clients.gains import places_of
from raysim.runs.experiments import CellResult
from raysim.runs.outcomes.predictions import Predictions, stored_predictions
from raysim.runs.run import Run

ALONE = "alone"
_VARIANTS = (", personal", ", fine-tuned")
_SAME_TRAINING = ("data.limit", "partition.label_noise", "partition.rotation", "partition.feature_noise")


@dataclass(frozen=True)
class Contest:
    title: str
    """The values of the axes that its cells share."""
    models: dict[str, list[Predictions]]
    """By name, with one for each seed. The first is `ALONE`."""
    run: Run
    notes: list[str]


def finished_runs(cell: CellResult) -> dict[int, Run]:
    return {seed.seed: seed.run for seed in cell.seeds if seed.run and seed.status == "finished"}


def contests(cells: list[CellResult]) -> Iterator[Contest]:
    for alone in filter(_is_alone, cells):
        runs, notes = finished_runs(alone), []
        own = {seed: found["test"] for seed, run in runs.items() if (found := stored_predictions(run.directory))}
        if not own:
            continue
        first = min(own)
        if len(seeds := [seed for seed in own if _same_clients(own[first], own[seed])]) < len(own):
            notes.append(
                f"The partition follows the seed, so only seed {first} is used. Set partition.seed to use all."
            )
        models, differing = {ALONE: [own[seed] for seed in seeds]}, set[str]()
        for cell in cells:
            axes = [axis for axis, label in cell.labels.items() if label != alone.labels[axis]]
            if len(axes) != 1 or _is_alone(cell) or not _varies_method(cells, axes[0]):
                continue
            differing.add(axes[0])
            found_models = _rivals(cell, cell.labels[axes[0]], runs[first], own[first], seeds)
            models |= found_models
            if not found_models:
                notes.append(
                    f"{cell.name} is left out: it has no finished run with the same clients and test examples."
                )
        title = ", ".join(f"{axis}: {label}" for axis, label in alone.labels.items() if axis not in differing)
        # Variants go last, so that each cell has its colour of the other figures.
        models = dict(sorted(models.items(), key=lambda item: item[0].endswith(_VARIANTS)))
        if differing:
            yield Contest(title or alone.name * (sum(map(_is_alone, cells)) > 1), models, runs[first], notes)


def _is_alone(cell: CellResult) -> bool:
    runs = (run for run in finished_runs(cell).values() if not run.record["global_model"])
    return any(not any(row["bytes_up"] for row in run.directory.metrics.read()) for run in runs)


def _varies_method(cells: list[CellResult], axis: str) -> bool:
    return len({cell.labels[axis] for cell in cells if _is_alone(cell)}) < len({cell.labels[axis] for cell in cells})


def _rivals(
    cell: CellResult, label: str, alone: Run, own: Predictions, seeds: list[int]
) -> dict[str, list[Predictions]]:
    models: dict[str, list[Predictions]] = {}
    runs = finished_runs(cell)
    for run in [run for seed, run in runs.items() if seed in seeds] or runs.values():
        if _data_of(run) != _data_of(alone):
            continue
        found, is_pooled = stored_predictions(run.directory), "partition" not in run.settings
        kinds = {"": found.get("own_test", found.get("test"))}
        if run.record["global_model"]:
            kinds[_VARIANTS[bool(run.settings.get("evaluation", {}).get("finetune"))]] = found.get("personal_test")
        for kind, model in kinds.items():
            if model and places_of(own.rows, model) is not None and (is_pooled or _same_clients(own, model)):
                models.setdefault(f"{label}{kind}" if label != ALONE else f"{label}{kind} (2)", []).append(model)
    return models


def _data_of(run: Run) -> list[object]:
    """A pooled run has no skews, so it is no rival of a skewed one."""
    values = (run.settings.get(section, {}).get(key) for section, key in (each.split(".") for each in _SAME_TRAINING))
    return [run.record["data_fingerprint"], run.record["data"]["classes"], *values]


def _same_clients(own: Predictions, other: Predictions) -> bool:
    places = places_of(own.rows, other)
    return places is not None and np.array_equal(
        np.array(own.clients)[own.groups], np.array(other.clients)[other.groups[places]]
    )
