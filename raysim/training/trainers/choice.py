"""Choosing a run's trainer from the model and the method's requests, and never from a timing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from raysim.config.schema import Config
from raysim.core.environment import isolated
from raysim.training.model_spec import ModelSpec
from raysim.training.trainers.base import GroupSize, Prepared, Trainer, TrainingFacts, Unsupported
from raysim.training.trainers.registry import PREFERRED, REFERENCE, TRAINERS, USUAL

# The most values that a group's clients may hold together, where each has vectors of the model's size.
_MOST_HELD_VALUES = {"cpu": 1 << 26, "cuda": 1 << 28}
# The same where single updates travel, since several groups' are on their way to the coordinator at once.
_MOST_SENT_VALUES = 1 << 24
# There a vector travels each way for every client, and several jobs of each worker are under way.
_MOST_VALUES_WITH_DESTINATIONS = 1 << 22
# A tokenized sentence counts as so many examples.
_SENTENCE_COST = 4


@dataclass(frozen=True)
class TrainerChoice:
    """How a run's local training is carried out."""

    path: str
    model: ModelSpec
    """The model that clients train, with what the trainer needs in it."""
    other_models: Mapping[str, ModelSpec]
    group_examples: int
    group_clients: int
    notices: tuple[str, ...]
    rejections: Mapping[str, Unsupported]
    """Why each faster execution path was not taken."""


def choose_trainer(model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts) -> TrainerChoice:
    """Return the fastest trainer that supports the model and matches plain autograd on it.

    The clients train `model`. The number of workers plays no part, since the choice changes the rounding.
    """
    rejections: dict[str, Unsupported] = {}
    candidates = list_candidates(model, facts.config)
    for trainer in sorted(candidates, key=lambda candidate: not candidate.goes_first(facts.dry_run)):
        with isolated(facts.config.resources):
            prepared = trainer.prepare(model, other_models, facts)
        if isinstance(prepared, Prepared):
            return _make_choice(trainer, prepared, rejections, facts)
        rejections[trainer.path] = prepared
    return _make_choice(REFERENCE, REFERENCE.prepare(model, other_models, facts), rejections, facts)


def list_candidates(model: ModelSpec, config: Config) -> list[type[Trainer]]:
    """Return the fast trainers that the config leaves open, in the order in which they are tried."""
    resources = config.resources
    wanted = PREFERRED[resources.device] if resources.path == "auto" else (TRAINERS[resources.path],)
    return [trainer for trainer in wanted if trainer is not REFERENCE and trainer.allows(model, config)]


def _make_choice(
    trainer: type[Trainer], prepared: Prepared, rejections: Mapping[str, Unsupported], facts: TrainingFacts
) -> TrainerChoice:
    resources = facts.config.resources
    default = _limit_group_size(trainer, prepared, facts)
    return TrainerChoice(
        path=trainer.path,
        model=prepared.model,
        other_models=prepared.other_models,
        group_examples=default.examples if resources.group_examples == "auto" else resources.group_examples,
        group_clients=default.clients if resources.group_clients == "auto" else resources.group_clients,
        notices=tuple(_explain_choice(trainer.path, prepared, rejections, facts)),
        rejections=rejections,
    )


def _limit_group_size(trainer: type[Trainer], prepared: Prepared, facts: TrainingFacts) -> GroupSize:
    """Return the trainer's size of a group, cut down for text and for what the clients hold in memory."""
    examples, clients = prepared.group_size
    if facts.config.data.tokenizer:
        examples //= _SENTENCE_COST
    parameter_count = len(prepared.model.weights.parameters)
    if facts.has_destinations:
        clients = min(clients, _MOST_VALUES_WITH_DESTINATIONS // parameter_count)
    elif facts.sends_single_updates:
        clients = min(clients, _MOST_SENT_VALUES // parameter_count)
    elif trainer.steps_together and facts.dry_run.holds_copies:
        clients = min(clients, _MOST_HELD_VALUES[facts.device] // parameter_count)
    return GroupSize(examples, max(1, clients))


def _explain_choice(
    path: str, prepared: Prepared, rejections: Mapping[str, Unsupported], facts: TrainingFacts
) -> Iterator[str]:
    """Yield the notices for the user."""
    dry_run = facts.dry_run
    wanted = facts.config.resources.path
    if rejections and dry_run.failure and not dry_run.requests:
        yield (
            f"{facts.method_name} failed in a dry run before it asked to train, so the path is {path}. "
            f"{dry_run.failure}"
        )
    elif passed_over := _find_path_to_explain(prepared.model, rejections, facts):
        yield f"The {passed_over} path {rejections[passed_over].reason}. So the path is {path}."
    elif wanted not in ("auto", path):
        yield f"resources.path: {wanted} does not suit this model, method and config, so the path is {path}."
    yield from prepared.notices


def _find_path_to_explain(model: ModelSpec, rejections: Mapping[str, Unsupported], facts: TrainingFacts) -> str | None:
    """Return the first rejected path that the user could have expected to get.

    raysim's own models and those of transformers are on their best path, whichever that is. So is a method that takes
    no local steps.
    """
    expected_paths: set[str] = {facts.config.resources.path}
    if facts.dry_run.requests and not (model.is_built_in or model.configuration):
        expected_paths.add(USUAL[facts.device].path)
    return next(
        (path for path, rejection in rejections.items() if rejection.is_notable or path in expected_paths), None
    )
