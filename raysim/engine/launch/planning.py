"""From a user's config to the plan of a run, in which no setting that changes the result is left open.

Some settings follow from the data, and some from the hardware. Others can only be learnt by trying the method on its
model. So the plan is made in three steps, each of which decides what can be known by then:

1. `draft_plan` has the data. It builds the models, and a first method and parts to try things on.
2. `calibrate_noise` turns a target ε into a noise multiplier, from what that method would release.
3. `complete_plan` has the hardware too. It decides how the run is executed, and builds the method and the parts that
   will train, from the final config.

The first two need no cluster, so most mistakes are refused before Ray starts. Each decision is a validated
`override` of the config, and the last one is written as config.yaml.
"""

import gc
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from raysim.config.methods import check_method_suits_targets, find_method
from raysim.config.overriding import override
from raysim.config.schema import Config
from raysim.config.tasks import add_objective_metric, find_task_traits
from raysim.core.catalog import PUBLIC_START
from raysim.core.environment import isolated
from raysim.core.errors import ConfigError
from raysim.core.notices import collect_notices, notify, silence_notices
from raysim.core.secrecy import Secret
from raysim.data.federated import FederatedData
from raysim.engine.assembly import assemble, reassemble
from raysim.engine.attackers import choose_rule_defaults
from raysim.engine.experiment import Experiment
from raysim.engine.launch.calibration import count_train_calls, fit_stage_settings
from raysim.engine.launch.features import restrict_to_head, transform_to_features
from raysim.engine.launch.local_training import plan_training
from raysim.engine.launch.reuse import decide_feature_reuse
from raysim.engine.parts import describe_federation
from raysim.engine.pretraining import pretrain_on_public_data
from raysim.engine.transport.backend import Backend
from raysim.models.starts import StartingWeights
from raysim.runs.starts import check_start_is_public, find_start
from raysim.tasks.choosing_metrics import choose_metrics
from raysim.tasks.registry import build_task
from raysim.training.trainers.registry import REFERENCE_PATH

# Below this many parameters or clients a round, tasks that add group sums cost more than the adding that they save.
LARGE_MODEL = 4_000_000
LARGE_COHORT = 16
FAN_IN = 4
WIDE_FAN_IN = 8


@dataclass(frozen=True)
class DraftPlan:
    """A run that has been checked as far as it can be without its hardware."""

    experiment: Experiment
    data: FederatedData
    module: nn.Module
    """The run's model, which a new method and new parts are shown."""
    notices: tuple[str, ...]
    """What the user has been told while the data was read and the model built."""

    @property
    def config(self) -> Config:
        return self.experiment.config

    def build_experiment(self, config: Config) -> Experiment:
        """Return the experiment of a config in which more is decided. It shares the draft's models."""
        return reassemble(self.experiment, config, self.module, self.data.trace)


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to start."""

    experiment: Experiment
    """The run as the user knows it, and as its directory records it."""
    data: FederatedData
    executed_experiment: Experiment
    """What the actors get: its models are prepared for their trainer, and may be only the head of the run's."""
    executed_data: FederatedData
    """The same as `data`, unless the frozen body's features stand in for the inputs."""
    has_incomplete_global_model: bool
    """Whether clients train a part of the model that they never send."""
    draft_notices: tuple[str, ...]
    """What the user has been told already."""
    notices: tuple[str, ...]
    """What the user is yet to be told of the execution."""


def draft_plan(config: Config, data: FederatedData, secret: Secret | None = None) -> DraftPlan:
    """Decide what follows from the data, and build the experiment. `secret` is that of a stored private run."""
    config = override(config, data.inferred_settings)
    task = build_task(config).for_data(data.description)
    check_method_suits_targets(find_method(config.algorithm.name), config.task, data.description.target_kind)
    with collect_notices() as notices:
        config = override(config, _choose_watched_metric(config))
        config = override(config, _drop_early_stopping(config))
        largest_split = max(len(layout.rows) for layout in data.evaluation.values())
        metrics = choose_metrics(config, task, data.description, largest_split)

        start = _find_starting_weights(config, data)
        description = start.adapt_description(data.description, config) if start else data.description
        federation = describe_federation(config, data.clients.index.clients, description)
        config = override(config, choose_rule_defaults(config, federation))

        secret = secret or Secret.for_seed(config.privacy.seed)
        experiment, module = assemble(
            config, data, task=task, description=description, metrics=metrics, start=start, secret=secret
        )
    return DraftPlan(experiment, data, module, tuple(dict.fromkeys([*data.notices, *notices])))


def calibrate_noise(draft: DraftPlan) -> DraftPlan:
    """Let the stages fit their settings to the run: privacy sets the noise for a target ε, or refuses to overspend."""
    parts = replace(draft.experiment.parts, train_calls=count_train_calls(draft.experiment))
    draft = replace(draft, experiment=replace(draft.experiment, parts=parts))
    fitted_settings = fit_stage_settings(draft.experiment, draft.data)
    if not fitted_settings:
        return draft
    return replace(draft, experiment=draft.build_experiment(override(draft.config, fitted_settings)))


def complete_plan(draft: DraftPlan, backend: Backend) -> RunPlan:
    """Decide how the run is executed. The number of workers plays no part, since it must not change the result."""
    with (
        silence_notices(),
        collect_notices() as notices,
    ):  # the driver gives them, once it has a directory to keep them in
        config = backend.resolve(draft.config)
    if config.resources.precision == "tf32" and config.resources.device == "cpu":
        raise ConfigError("resources.precision: tf32 would be ignored on CPUs. It applies to GPUs.")
    if config.resources.deterministic == "auto":
        config = override(config, {"resources.deterministic": config.resources.device == "cuda"})
    if config.resources.fan_in == "auto":
        config = override(config, {"resources.fan_in": _choose_fan_in(draft.experiment)})

    # What is trained: the whole model on the data, or its head on the frozen body's features.
    if config.model.trainable == "last_layer" and config.model.reuse_features is not False:
        decision = decide_feature_reuse(draft.experiment)
        config = override(config, {"model.reuse_features": decision.reuses})
        notices.append(decision.notice)
    features = None
    if config.model.reuse_features is True:
        on_reference_path = draft.build_experiment(override(config, {"resources.path": REFERENCE_PATH}))
        features = transform_to_features(draft.data, on_reference_path, backend)

    # How it is trained.
    training = plan_training(restrict_to_head(draft.experiment, features) if features else draft.experiment, config)
    gc.collect(1)  # the models that were tried refer to themselves, and may be large
    config = override(config, training.settings)
    notices += training.trainer.notices

    experiment = draft.build_experiment(config)
    return RunPlan(
        experiment=experiment,
        data=draft.data,
        executed_experiment=training.apply_to(restrict_to_head(experiment, features) if features else experiment),
        executed_data=features or draft.data,
        has_incomplete_global_model=training.has_incomplete_global_model,
        draft_notices=draft.notices,
        notices=tuple(notices),
    )


def _choose_watched_metric(config: Config) -> dict[str, Any]:
    """Return the settings that name the metric which `stopping` follows, and have it evaluated."""
    if not config.stopping.watches:
        return {}
    metric = config.stopping.metric or find_task_traits(config.task).objective
    evaluated = add_objective_metric(config.evaluation.metrics, metric, config.task)
    return {"stopping.metric": metric, "evaluation.metrics": evaluated}


def _drop_early_stopping(config: Config) -> dict[str, Any]:
    """Under privacy, protected validation data must not choose the last round, whose model an export holds."""
    criteria = {"stopping.patience": config.stopping.patience, "stopping.target": config.stopping.target}
    keys_in_use = [key for key, value in criteria.items() if value is not None]
    if not (keys_in_use and config.privacy.is_strict):
        return {}
    notify(
        f"Dropped {', '.join(keys_in_use)}: a private run trains all its rounds, since ε would "
        "not cover a last round that the validation data chose."
    )
    return dict.fromkeys(criteria, None)


def _find_starting_weights(config: Config, data: FederatedData) -> StartingWeights | None:
    """Return the weights that `model.init` names, or None for a random start."""
    check_start_is_public(config, data.clients.data.fingerprint)
    with isolated(config.resources):  # a loader may draw from the global generators
        return pretrain_on_public_data(config, data) if config.model.init == PUBLIC_START else find_start(config)


def _choose_fan_in(experiment: Experiment) -> int:
    """Return how many group sums a task adds on the workers' nodes, or 0 to add them all on the coordinator."""
    trained_model = experiment.trained_model
    cohort = experiment.config.cohort_size(experiment.setup.clients)
    if len(trained_model.weights.parameters) < LARGE_MODEL or cohort < LARGE_COHORT:
        return 0
    return WIDE_FAN_IN if cohort >= WIDE_FAN_IN**2 else FAN_IN
