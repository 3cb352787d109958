"""Planning the clients' local training. One dry run of the method serves the trainer, the clock and the record."""

from dataclasses import dataclass, replace
from typing import Any

from raysim.config.schema import Config
from raysim.core.environment import isolated
from raysim.engine.costs import Costs
from raysim.engine.experiment import Experiment
from raysim.engine.launch.dry_run import DryRun, run_dry
from raysim.training.trainers.base import TrainingFacts
from raysim.training.trainers.choice import TrainerChoice, choose_trainer, list_candidates


@dataclass(frozen=True)
class TrainingChoice:
    """What has been learnt from the dry run."""

    trainer: TrainerChoice
    costs: Costs | None
    """What a client's round costs, where there is a simulated clock."""
    has_incomplete_global_model: bool
    """Whether clients train a part of the model that they never send."""

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of the config that the trainer decides."""
        return {
            "resources.path": self.trainer.path,
            "resources.group_examples": self.trainer.group_examples,
            "resources.group_clients": self.trainer.group_clients,
        }

    def apply_to(self, experiment: Experiment) -> Experiment:
        """Return the experiment with its costs, and with its models as the trainer has prepared them."""
        models = {experiment.trained_model_name: self.trainer.model, **self.trainer.other_models}
        return replace(experiment, models=models, costs=self.costs)


def plan_training(experiment: Experiment, config: Config) -> TrainingChoice:
    """Try the method on one made-up client, and choose the trainer. `config` has its device and its threads."""
    trained_model = experiment.trained_model
    other_models = {name: model for name, model in experiment.models.items() if name != experiment.trained_model_name}
    unsent_tensors = (~experiment.parts.sends).names if experiment.parts.sends else frozenset()

    dry_run = DryRun()
    has_fast_paths = bool(list_candidates(trained_model, config))
    # Personal models always train what they keep. Otherwise only the requests can tell.
    must_find_trained_tensors = bool(unsent_tensors) and not experiment.is_personal
    if has_fast_paths or config.is_timed or must_find_trained_tensors:
        with isolated(config.resources):
            dry_run = run_dry(experiment)

    is_incomplete = _trains_any(dry_run, unsent_tensors) if must_find_trained_tensors else bool(unsent_tensors)
    return TrainingChoice(
        trainer=choose_trainer(trained_model, other_models, _collect_facts(experiment, config, dry_run)),
        costs=dry_run.costs if config.is_timed else None,
        has_incomplete_global_model=is_incomplete,
    )


def _trains_any(dry_run: DryRun, tensors: frozenset[str]) -> bool:
    """Tell whether the method takes a step that may move one of these tensors."""
    steps = [request for request in dry_run.requests if request.optimizer]
    return any(not request.mask or tensors & request.mask.names for request in steps)


def _collect_facts(experiment: Experiment, config: Config, dry_run: DryRun) -> TrainingFacts:
    setup = experiment.setup
    return TrainingFacts(
        config=config,
        task=setup.task,
        data=setup.data,
        clients=setup.clients,
        largest_client=experiment.largest_client,
        sample=experiment.sample,
        dry_run=dry_run,
        method_name=type(experiment.algorithm).__name__,
        server_trains=dry_run.uses_server_worker,
        sends_single_updates=not experiment.parts.aggregator.adds,
        has_destinations=dry_run.has_destinations,
    )
