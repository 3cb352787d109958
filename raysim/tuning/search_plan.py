"""A checked search: its space, its objective, and the config of any trial."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from raysim.config.applicability import schema_defaults
from raysim.config.base import MOST_REPEATS
from raysim.config.default_space import default_space, dotted_values
from raysim.config.layers import Layer, as_layer
from raysim.config.loading import merge_where_applicable
from raysim.config.messages import unknown_key
from raysim.config.schema import PART_KEYS, Config
from raysim.config.search_schema import MOST_SEEDS, SearchSettings
from raysim.config.space import Parameters as Parameters
from raysim.config.space import Space, parse_space
from raysim.core import metric_names
from raysim.core.errors import ConfigError, suggest
from raysim.runs.migrations import default_space_of_0_3
from raysim.tuning.starting_points import can_start_at, complete_point, stretched_to_hold

DEFAULT_TRIALS = 24
DEFAULT_VALIDATION = 0.1
_MAX_PROBES = 64


@dataclass(frozen=True)
class Start:
    """A trial that comes before the sampler's, and is never stopped early."""

    origin: str
    """base or start_with."""
    parameters: Parameters


@dataclass(frozen=True)
class SearchPlan:
    settings: SearchSettings
    base: list[Layer]
    tune_on: Layer
    space: Space

    @classmethod
    def checked(cls, settings: SearchSettings, base: Sequence[Layer], tune_on: Layer) -> "SearchPlan":
        plan = cls(settings, list(base), tune_on, {})
        config = plan.trial_config({})[0]
        if settings.space:
            space = parse_space(settings.space, Path.cwd())
        else:
            space = default_space(config) if settings.default_ranges == "current" else default_space_of_0_3(config)
        space = {key: dimension for key, dimension in space.items() if key not in settings.without}
        known = [*schema_defaults(), "evaluation.finetune.lr"]
        for key in settings.without:
            if key not in known and not key.startswith(tuple(PART_KEYS)):
                raise ConfigError(f"without: {unknown_key(key, known)}")
        if not space:
            raise ConfigError("without: no key is left to search.")
        if overlap := sorted(space.keys() & tune_on.keys()):
            raise ConfigError(f"tune_on: {overlap[0]} is also searched, so its value here would be ignored.")
        return plan.over(space)

    def over(self, space: Space) -> "SearchPlan":
        """Return the checked plan for this space, whose default ranges stretch to hold the starting points."""
        plan = replace(self, space=space)
        plan._check()
        plan = replace(plan, space=plan._with_whole_ranges())
        if plan.settings.start_with and len(plan.starts) > plan.trials:
            raise ConfigError(f"trials: the base and start_with alone take {len(plan.starts)}, and not {plan.trials}.")
        return replace(plan, space=stretched_to_hold(plan.space, [start.parameters for start in plan.starts]))

    @cached_property
    def starts(self) -> list[Start]:
        """The first trials, without repeats. A key that one of them leaves open is the sampler's to choose."""
        base_values = self._values_under({})
        starts = []
        is_held = all(can_start_at(each, base_values[key]) for key, each in self.space.items() if key in base_values)
        if self.settings.start_with_base and is_held:
            starts.append(Start("base", self._on_the_grid(complete_point(self.space, {}, base_values))))
        for entry in self.start_with:
            given = {key: value for key, value in entry.items() if key in self.space}
            try:
                values = self._values_under(given)
            except ConfigError as error:
                raise ConfigError(f"start_with: {error}") from None
            point = self._on_the_grid(complete_point(self.space, given, values))
            if given and all(point != start.parameters for start in starts):
                starts.append(Start("start_with", point))
        return [start for start in starts if start.parameters]

    @cached_property
    def start_with(self) -> list[Layer]:
        """The entries of `start_with`, by dotted key."""
        return [as_layer(entry, Path.cwd()) for entry in self.settings.start_with]

    def _values_under(self, parameters: Parameters) -> Layer:
        config = self.trial_config(parameters)[0]
        return dotted_values(config.to_dict()) | config.python_objects()

    def _on_the_grid(self, point: Parameters) -> Parameters:
        if self.settings.sampler != "grid" or not point:
            return point
        return {key: point.get(key, dimension.values[0]) for key, dimension in self.space.items()}

    @cached_property
    def grid(self) -> list[Parameters]:
        """The points of a grid search in their order, which begins with the starting points."""
        first = [start.parameters for start in self.starts]
        combinations = itertools.product(*(dimension.values for dimension in self.space.values()))
        points = (dict(zip(self.space, values, strict=True)) for values in combinations)
        return first + [point for point in points if point not in first]

    @property
    def confirmations(self) -> int:
        """How many runs confirm the winner, unless all of them break down and more trials are needed."""
        return min(self.settings.confirm, self.trials) if self.trials > 1 else 0

    @cached_property
    def confirmation_seed(self) -> int:
        """A seed that no trial has, and that lies beyond those which a study counts from 0."""
        taken = {config.seed for config in self.trial_configs({})}
        return next(seed for seed in itertools.count(MOST_SEEDS) if seed not in taken)

    @property
    def trials(self) -> int:
        if self.settings.sampler != "grid":
            return self.settings.trials or DEFAULT_TRIALS
        size = math.prod(len(dimension.values) for dimension in self.space.values())
        return min(self.settings.trials or size, size)

    @cached_property
    def metric(self) -> str:
        return self.settings.objective.metric or metric_names.default_objective(self.best_config({}).task)

    @property
    def maximize(self) -> bool:
        return (self.settings.objective.mode or metric_names.mode_of(self.metric)) == "max"

    @cached_property
    def holds_out_validation(self) -> bool:
        """Whether the search makes validation data that the base does not have."""
        return self.settings.objective.split == "validation" and not self._shortened.data.validation

    @cached_property
    def _shortened(self) -> Config:
        return merge_where_applicable(self.base, [self.tune_on])[0]

    @cached_property
    def first_check(self) -> int:
        """Trials are evaluated at each multiple of this round, and first compared at it."""
        rounds = self._shortened.rounds
        return self.settings.asha_first_round or max(1, math.ceil(rounds / self.settings.asha_factor**2))

    def trial_config(self, parameters: Mapping[str, Any]) -> tuple[Config, dict[str, ConfigError]]:
        """Also returns the keys that do not apply under these parameters, and were left out."""
        reports = self.settings.asha or self.settings.objective.over == "best"
        frugal: Layer = {"evaluation.every": self.first_check if reports else 0, "diagnostics.every": 0}
        frugal |= {"checkpoint.keep": 1}
        frugal |= {"logging.tensorboard": False, "logging.mlflow": None, "logging.wandb": None}
        if self._shortened.stopping.watches:  # which counts evaluations
            del frugal["evaluation.every"]
        held_out = {"data.validation": DEFAULT_VALIDATION} if self.holds_out_validation else {}
        config, left_out = merge_where_applicable(self.base, [self.tune_on, frugal | held_out, dict(parameters)])
        return measuring(config, self.settings.objective.metric), left_out

    def trial_configs(self, parameters: Mapping[str, Any]) -> list[Config]:
        config = self.trial_config(parameters)[0]
        return [config.model_copy(update={"seed": seed}) for seed in self.settings.seeds or [config.seed]]

    def best_config(self, parameters: Mapping[str, Any]) -> Config:
        return measuring(merge_where_applicable(self.base, [dict(parameters)])[0], self.settings.objective.metric)

    def probes(self) -> Iterator[Parameters]:
        """Points that show every value of every key, under each combination of the choices that are words."""
        start = {key: dimension.values[0] for key, dimension in self.space.items()}
        words = [key for key, value in start.items() if isinstance(value, str)]
        for chosen in itertools.islice(itertools.product(*(self.space[key].values for key in words)), _MAX_PROBES):
            point = start | dict(zip(words, chosen, strict=True))
            yield point
            for key in self.space.keys() - set(words):
                yield from (point | {key: value} for value in self.space[key].values[1:_MAX_PROBES])

    def unused_keys(self) -> dict[str, ConfigError]:
        """The keys of the space and of `tune_on` that no trial would read."""
        left_out = [self.trial_config(point)[1] for point in self.probes()]
        keys = [key for key in (*self.space, *self.tune_on) if all(key in reasons for reasons in left_out)]
        return {key: left_out[0][key] for key in keys}

    def _check(self) -> None:
        objective = self.settings.objective
        if metric_names.base_of(self.metric) in metric_names.BUILT_IN:
            metric_names.check_metrics(
                [metric_names.base_of(self.metric)], self.best_config({}).task, "objective.metric"
            )
        if not (objective.mode or metric_names.mode_of(self.metric)):
            raise ConfigError(f"objective.mode: say whether {self.metric} is better at its max or its min.")
        if self.settings.sampler == "grid" and (ranges := [k for k, d in self.space.items() if d.kind != "choice"]):
            raise ConfigError(f"space.{ranges[0]}: a grid search needs {{choice: [...]}} for every key.")
        if self.settings.sampler == "grid" and math.prod(len(d.values) for d in self.space.values()) > MOST_REPEATS:
            raise ConfigError(f"space: the grid has more than {MOST_REPEATS:,} points, which is over the limit.")
        for point in self.probes():
            try:
                rounds = self.trial_config(point)[0].rounds
            except ConfigError as error:
                raise ConfigError(f"space: {error}") from None
            if not rounds:
                raise ConfigError("rounds: a trial needs at least one round.")

    def _with_whole_ranges(self) -> Space:
        """A range over a key such as client.epochs takes whole numbers."""
        resolved = [self._values_under(point) for point in self.probes()]
        space = dict(self.space)
        for key, dimension in space.items():
            if dimension.kind != "choice":
                kinds = {type(values[key]) for values in resolved if key in values}
                space[key] = replace(dimension, whole=kinds == {int})
        return space


def measuring(config: Config, objective: str | None) -> Config:
    """With that metric among those evaluated."""
    metrics = metric_names.with_objective(config.evaluation.metrics, objective, config.task)
    return config.filled("evaluation", metrics=metrics)


def refuse_unused(plans: Sequence[SearchPlan]) -> None:
    """A searched key must apply somewhere. In a study, the cells that it does not apply to go without it."""
    unused = [plan.unused_keys() for plan in plans]
    for key, reason in unused[0].items():
        if all(key in others for others in unused):
            raise ConfigError(f"{'space' if key in plans[0].space else 'tune_on'}: {reason}")
    searched = {key for plan in plans for key in plan.space}
    for entry in plans[0].start_with:
        for key in sorted(entry.keys() - searched):
            raise ConfigError(f"start_with: {key} is not searched. {suggest(key, searched)}".strip())
