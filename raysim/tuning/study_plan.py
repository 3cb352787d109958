"""A checked study: its cells, and the work in each."""

import functools
import itertools
import math
import re
from dataclasses import dataclass, replace

from raysim.config.layers import Layer
from raysim.config.loading import merge_where_applicable
from raysim.config.schema import Config
from raysim.config.study_schema import StudySpec, compared_axis
from raysim.core.errors import ConfigError
from raysim.core.metric_names import base_of, check_metrics, default_objective
from raysim.core.notices import some
from raysim.runs.tracking.relay import check_installed
from raysim.tuning.ablations import defining_keys
from raysim.tuning.search_plan import Parameters, SearchPlan, measuring, refuse_unused

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    labels: dict[str, str]
    folder: str
    layers: list[Layer]
    run_on: Layer
    search: SearchPlan | None = None
    searched_in: str | None = None
    """The folder of another cell whose trials are the very same, as `tune_on` can make them."""
    objectives: tuple[str | None, ...] = ()
    """What the study is tuned for and ranked by."""

    @property
    def name(self) -> str:
        return " / ".join(self.labels.values()) or "base"

    @property
    def search_folder(self) -> str:
        return self.searched_in or self.folder

    def run_config(self, seed: int, parameters: Parameters) -> Config:
        config = merge_where_applicable(self.layers, [parameters, self.run_on, {"seed": seed}])[0]
        return functools.reduce(measuring, self.objectives, config)


def cells_of(spec: StudySpec) -> list[Cell]:
    """A key of an axis or an override is left out of the cells that it does not apply to."""
    if (count := math.prod(len(axis) for axis in spec.axes.values())) > MAX_CELLS:
        raise ConfigError(f"axes: {count:,} cells are more than the limit of {MAX_CELLS:,}.")
    if taken := sorted(spec.axes.keys() & {"seed", "status", "directory", "error"}):
        raise ConfigError(f"axes.{taken[0]}: results.csv has a column of that name already. Rename the axis.")
    if spec.tune_on and not spec.search:
        raise ConfigError("tune_on: this study has no search. Add `search: {}`.")
    _check_baseline(spec)
    cells: list[Cell] = []
    objectives = (spec.search.objective.metric if spec.search else None, spec.rank_by)
    unused: dict[str, ConfigError] = {}
    used: set[str] = set()
    for number, names in enumerate(itertools.product(*spec.axes.values())):
        labels = dict(zip(spec.axes, names, strict=True))
        own = [*(spec.axes[axis][name] for axis, name in labels.items()), spec.overrides]
        try:
            if any("seed" in layer for layer in (*own, spec.run_on)):
                raise ConfigError("seed: a study's runs take their seeds from `seeds`.")
            left_out = merge_where_applicable(spec.base, own)[1]
            layers = [*spec.base, *({k: v for k, v in layer.items() if k not in left_out} for layer in own)]
            config, unused_in_runs = merge_where_applicable(layers, [spec.run_on])
            left_out |= unused_in_runs
            check_metrics([base_of(spec.rank_by)] if spec.rank_by else [], config.task, "rank_by")
            check_installed(config)
            search = SearchPlan.checked(spec.search, layers, spec.tune_on) if spec.search else None
        except ConfigError as error:
            raise ConfigError(f"In the cell {' / '.join(names) or 'base'}: {error}") from None
        unused |= left_out
        used |= {key for layer in (*own, spec.run_on) for key in layer} - left_out.keys()
        slug = re.sub(r"[^a-z0-9]+", "-", " ".join(names).lower())[:60].strip("-")
        cells.append(Cell(labels, f"{number:03d}-{slug}".rstrip("-"), layers, spec.run_on, search, None, objectives))
    for key in unused.keys() - used:
        raise unused[key]
    if spec.search:
        refuse_unused([cell.search for cell in cells if cell.search])
    _check_target(spec, cells[0])
    return _sharing_searches([_with_own_space(cell, spec) for cell in cells])


def _check_baseline(spec: StudySpec) -> None:
    methods = spec.axes.get(compared_axis(spec.axes), {})
    if spec.baseline is not None and spec.baseline not in methods:
        raise ConfigError(
            f"baseline: the study has no method {spec.baseline!r}. It has {some(list(methods)) or 'no axes'}."
        )


def _check_target(spec: StudySpec, cell: Cell) -> None:
    metric = next(filter(None, reversed(cell.objectives)), default_objective(cell.run_config(0, {}).task))
    if spec.target is not None and "accuracy" in metric and not 0 < spec.target <= 1:
        raise ConfigError(f"target: an accuracy lies above 0 and up to 1 (got {spec.target:g}).")


def _sharing_searches(cells: list[Cell]) -> list[Cell]:
    first: dict[str, str] = {}

    def home(cell: Cell) -> str | None:
        if not (plan := cell.search):
            return None
        configs = [plan.trial_config(point)[0] for point in plan.probes()]
        folder = first.setdefault(repr([plan.space, plan.starts, *configs]), cell.folder)
        return None if folder == cell.folder else folder

    return [replace(cell, searched_in=home(cell)) for cell in cells]


def _with_own_space(cell: Cell, spec: StudySpec) -> Cell:
    """Take the keys out of a cell's search that do not apply to it, and those that define it."""
    if not cell.search:
        return cell
    unused = cell.search.unused_keys()
    left_alone = unused.keys() | defining_keys(spec, cell.labels, cell.search.space.keys())
    space = {key: dimension for key, dimension in cell.search.space.items() if key not in left_alone}
    tune_on = {key: value for key, value in cell.search.tune_on.items() if key not in unused}
    return replace(cell, search=replace(cell.search, space=space, tune_on=tune_on) if space else None)
