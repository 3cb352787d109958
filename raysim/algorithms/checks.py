"""Checking a method's hooks, and what they return."""

import inspect
import math
from collections.abc import Mapping
from numbers import Integral
from types import CodeType
from typing import Any

from torch import Tensor

from raysim.algorithms.base import Algorithm
from raysim.algorithms.messages import GLOBAL_MODEL, SERVER, ClientUpdate, Destination, ServerUpdate
from raysim.config.client_schema import ClientConfig
from raysim.config.effects import Effect
from raysim.config.model_schema import ModelConfig
from raysim.core.catalog import MODELS
from raysim.core.errors import ConfigError
from raysim.core.weights import Weights
from raysim.training.client import Client
from raysim.training.requests import Trained

_HOOK_PARAMETERS = {
    "init_server": ("weights",),
    "init_client": ("weights",),
    "run_round": ("server", "state"),
    "choose_cohort": ("round_number", "weights"),
    "time_round": ("timing",),
    "broadcast": ("state",),
    "train_client": ("client", "state"),
    "update_server": ("round", "state"),
    "personal_model": ("weights", "state"),
    "personalize": ("client", "state"),
    "ask_client": ("client", "state"),
    "reply_to_all": ("answers", "state"),
    "before_evaluation": ("server",),
    "before_round": ("weights",),
}


def check_hooks(algorithm: Algorithm) -> None:
    """Refuse a method whose hooks have the wrong parameters, or do not go together."""
    method_class = type(algorithm)
    name = method_class.__name__
    for hook, parameters in _HOOK_PARAMETERS.items():
        try:
            inspect.signature(getattr(algorithm, hook)).bind(*parameters)
        except TypeError:
            raise ConfigError(f"algorithm.name: {name}.{hook} must take (self, {', '.join(parameters)}).") from None
    if not (method_class.traits.global_model or method_class.is_personal()):
        raise ConfigError(f"algorithm.name: {name} has no global model, so it needs personal_model.")
    if method_class.init_server is not Algorithm.init_server and not method_class.has_own_server():
        raise ConfigError(f"algorithm.name: {name} has a server state of its own, but lacks the method update_server.")
    changes_evaluated_model = method_class.before_evaluation is not Algorithm.before_evaluation
    if changes_evaluated_model and method_class.before_round is Algorithm.before_round:
        raise ConfigError(f"algorithm.name: {name} has before_evaluation, but lacks before_round, which undoes it.")
    _check_models(algorithm)
    if algorithm.setup.config.server.lr_schedule and not _follows_server_schedule(method_class):
        raise ConfigError(
            f"server.lr_schedule: it would be ignored by {name}'s own server step. Build that on self.server_step or "
            "self.scheduled_server_lr."
        )
    if not (algorithm.train_calls is None or (isinstance(algorithm.train_calls, int) and algorithm.train_calls > 0)):
        raise ConfigError(f"algorithm.name: {name}.train_calls must be a whole number from 1.")


def _follows_server_schedule(method_class: type[Algorithm]) -> bool:
    """Tell whether a method's server is the default one, or names a function that applies the schedule."""
    if not method_class.has_own_server():
        return True
    own_classes = [parent for parent in method_class.__mro__ if parent is not Algorithm]
    functions = [member for parent in own_classes for member in vars(parent).values() if inspect.isfunction(member)]
    names = {name for function in functions for name in _list_names_used(inspect.unwrap(function).__code__)}
    return not names.isdisjoint({"server_step", "scheduled_server_lr", "update_server", "run_round"})


def _list_names_used(code: CodeType) -> list[str]:
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for inner in inner_codes for name in _list_names_used(inner))]


def _check_models(algorithm: Algorithm) -> None:
    """Refuse a model that a worker, or a later reader of the stored run, could not build again."""
    hook = f"{type(algorithm).__name__}.models"
    models = algorithm.models()
    if not (isinstance(models, Mapping) and GLOBAL_MODEL in models):
        raise ConfigError(f"algorithm.name: {hook} must return a dict that has the key {GLOBAL_MODEL!r}.")
    configured = algorithm.setup.config.model.name
    if configured not in (*models.values(), ModelConfig().name):
        raise ConfigError(
            f"model.name: it would be ignored, since {hook} does not return self.setup.config.model.name."
        )
    for name, model in models.items():
        if model == configured or model in MODELS:
            continue
        if name == GLOBAL_MODEL:
            raise ConfigError(
                f"algorithm.name: in {hook}, {GLOBAL_MODEL!r} must be a name from the zoo, or else "
                "self.setup.config.model.name. Give your own network as model.name, so that the stored run can load it."
            )
        if not callable(model):
            raise ConfigError(
                f"algorithm.name: in {hook}, {name!r} must be a name from the zoo, or a function that builds the "
                f"model, and is {model!r:.80}. Import the function in the method's file."
            )


def check_client_update(update: Any, hook: str) -> ClientUpdate:
    """Return what a client's function has returned, if that is a valid update. `hook` names the function."""
    if not (isinstance(update, ClientUpdate) and isinstance(update.trained, Trained | None)):
        raise ConfigError(f"{hook} must return raysim.ClientUpdate(client.train(), ...).")
    if update.trained is None and (update.derived or update.to != SERVER):
        raise ConfigError(f"{hook} gives `derived` or `to` without a delta for them to apply to.")
    return update


def list_destinations(update: ClientUpdate) -> dict[Destination, float]:
    """Return where the delta goes, with the factor on its weight at each place."""
    if update.to is SERVER:
        return {SERVER: 1}
    weighted_keys = update.to.items() if isinstance(update.to, Mapping) else [(update.to, 1)]
    destinations: dict[Destination, float] = {}
    for key, weight in weighted_keys:
        destination = as_plain_number(key)
        factor = as_plain_number(weight)
        if isinstance(destination, bool) or not isinstance(destination, int | str):
            raise ConfigError(
                f"ClientUpdate.to: a destination is a whole number or a text, and {key!r:.80} is not. Give several as "
                "a dict of their weights."
            )
        if not (isinstance(factor, int | float) and 0 <= factor < math.inf):
            raise ConfigError(f"ClientUpdate.to: the weight at {key!r} must be a number from 0, and is {weight!r:.80}.")
        if factor:
            destinations[destination] = float(factor)
    return destinations


def as_plain_number(value: Any) -> Any:
    """Return a scalar of NumPy's or PyTorch's as Python's own, and anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def observe_effects(algorithm: Algorithm, client: Client, update: ClientUpdate) -> list[Effect]:
    """Return the effects that a client's work has shown, whether or not its method declares them."""
    traits = algorithm.traits
    weight = update.weight_for(client)
    has_free_weight = weight not in (1, client.mean_weight)
    has_extras = bool(update.sums) or update.upload is not None or has_free_weight or update.scale != 1
    goes_elsewhere = update.to != SERVER
    observations = (
        (Effect.SUMS, update.sums),
        (Effect.DERIVED, update.derived),
        (Effect.UPLOAD, update.upload is not None),
        (Effect.OMITTED_DELTA, update.trained is None),
        (Effect.UNEQUAL_WEIGHTS, weight != 1),
        (Effect.FREE_WEIGHTS, has_free_weight),
        (Effect.READS_DATA, client.has_read),
        (Effect.EXTRAS, has_extras and not traits.extras_follow_update),
        (Effect.DESTINATIONS, goes_elsewhere),
        (Effect.CHOSEN_DESTINATIONS, goes_elsewhere and not traits.fixed_destinations),
    )
    return [effect for effect, is_observed in observations if is_observed]


def check_settings_followed(algorithm: Algorithm, client: Client, update: ClientUpdate) -> None:
    """Refuse a setting of the `client` section that the method has accepted and then left out."""
    name = type(algorithm).__name__
    settings = algorithm.setup.config.client
    optimizer = settings.optimizer
    if optimizer == "nova" and update.scale == 1 and not (update.sums or update.derived) and update.upload is None:
        raise ConfigError(
            f"client.optimizer: {name} sends neither a scale nor its step counts, so it would not be FedNova."
        )
    if optimizer == "gd" and update.trained and update.trained.steps:
        raise ConfigError(f"client.optimizer: gd takes no steps, and {name} calls client.train(), which does.")
    if client.has_own_loop and (keys := _list_keys_that_loop_ignores(settings, client)):
        raise ConfigError(f"{keys[0]}: it would be ignored by the loop that {name} trains in. Use client.train.")
    if client.has_skipped_mean_loss and (settings.loss_keys or client.open_classes):
        key = settings.loss_keys[0] if settings.loss_keys else "stream.kind"
        raise ConfigError(f"{key}: it would be ignored by {name}'s own loss. Build that on client.mean_loss.")


def _list_keys_that_loop_ignores(settings: ClientConfig, client: Client) -> list[str]:
    """Return the keys that are on, and that only `client.train` carries out."""
    schedule = settings.lr_schedule
    is_ignored = {
        "client.optimizer": settings.has_optimizer_class or settings.optimizer == "adamw",
        "client.nesterov": settings.nesterov,
        "client.keep_state": settings.keep_state,
        "client.lr_schedule": schedule and (schedule.per == "step" or not client.has_read_lr),
    }
    return [key for key in is_ignored if is_ignored[key]] + settings.mixing_keys


def check_server_update(update: Any, hook: str, old: Weights, clients: int) -> ServerUpdate:
    """Return what a round has returned, if that is a valid update of the weights `old`. `hook` names its source."""
    if not (isinstance(update, ServerUpdate) and isinstance(update.model, Tensor | Weights)):
        raise ConfigError(f"{hook} must return raysim.ServerUpdate(parameters, ...).")
    parameters = update.model.parameters if isinstance(update.model, Weights) else update.model
    _check_vector(parameters, old.parameters, hook, "parameters")
    if update.statistics is not None:
        _check_vector(update.statistics, old.statistics, hook, "statistics")
    for client in update.replies:
        if not (isinstance(client, Integral) and 0 <= int(client) < clients):
            raise ConfigError(f"{hook} replies to {client!r}, and the clients are 0 to {clients - 1}.")
    return update


def _check_vector(vector: Tensor, like: Tensor, hook: str, name: str) -> None:
    if (vector.shape, vector.dtype) != (like.shape, like.dtype):
        raise ConfigError(f"{hook} must return {len(like)} {name} as one vector of {like.dtype}.")
