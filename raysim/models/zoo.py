"""From `model.name` to a function that builds the model."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from raysim.config.model_schema import ModelConfig
from raysim.core.catalog import IMAGE_MODELS, MODELS, MODELS_WITH_NORM, SMALL_MODELS, TEXT_MODELS, is_hub_model
from raysim.core.errors import ConfigError
from raysim.data.description import Description
from raysim.data.encoding.words import PADDING
from raysim.models import sequences
from raysim.models.constructors import bind_users_model
from raysim.models.freezing import build_with_float32_training, build_with_frozen_batch_norm, build_with_frozen_body
from raysim.models.hub import build_hub_model
from raysim.models.lora import build_with_lora
from raysim.models.parties import PartyAlone, build_joined_network, describe_party
from raysim.models.state_mutations import StateMutations, build_with_mutations
from raysim.storage.hub_models import fetch_configuration
from raysim.storage.module_copies import ModuleCopy

Builder = Callable[[], nn.Module]

MIN_IMAGE_SIDE = 8

# The module of `raysim.models` that defines each built-in model.
_DEFINING_MODULES = {
    **dict.fromkeys(SMALL_MODELS, "small"),
    **dict.fromkeys(("squeezenet1_0", "resnet18"), "imagenet"),
    **dict.fromkeys(("resnet50_cifar", "resnet8", "resnet11", "resnet49", "resnet55"), "bottleneck"),
    "unet": "unet",
}


def make_model_builder(
    name: Any,
    norm: str,
    data: Description,
    trainable: str = "all",
    configuration: dict[str, Any] | None = None,
    mutations: StateMutations | None = None,
    tuning: ModelConfig | None = None,
) -> Builder:
    """Return a function that builds the model for this data, and that can be sent to workers.

    `configuration` is that of a Hugging Face model. `tuning` has the keys for adapters and for saving memory.
    """
    tuning = tuning or ModelConfig()
    build: Builder
    if data.parties:
        build = _bind_parties(name, norm, data)
    elif configuration:
        build = partial(build_hub_model, configuration, data, tuning.frozen_dtype, tuning.gradient_checkpointing)
    else:
        build = _bind_constructor(name, norm, data)
    if trainable == "last_layer":
        build = partial(build_with_frozen_body, build, data)
    if tuning.freeze_batch_norm:
        build = partial(build_with_frozen_batch_norm, build)
    if tuning.lora:
        build = partial(build_with_lora, build, data, tuning.lora)
    if tuning.frozen_dtype != "float32":
        build = partial(build_with_float32_training, build, data)
    if mutations:
        build = partial(build_with_mutations, build, mutations)
    return build


def load_hub_configuration(name: Any) -> dict[str, Any] | None:
    """Return the `config.json` of a Hugging Face model, or None for any other model."""
    return fetch_configuration(name) if is_hub_model(name) else None


def _bind_parties(name: Any, norm: str, data: Description) -> Builder:
    """Return a builder of the joined network of all the parties, or of the one that `name` picks out."""
    assert data.parties
    parties = [name.party] if isinstance(name, PartyAlone) else range(len(data.parties))
    name = name.name if isinstance(name, PartyAlone) else name
    if is_hub_model(name) or isinstance(name, ModuleCopy):
        raise ConfigError(
            "model.name: each party needs a network that is built for its own inputs. Give a name from the zoo, or a "
            "class or a function that takes input_shape and num_classes."
        )
    builders = {party: _bind_constructor(name, norm, describe_party(data, party)) for party in parties}
    return partial(build_joined_network, builders, data)


def _bind_constructor(name: Any, norm: str, data: Description) -> Builder:
    """Return a built-in model's function, or the user's, with its arguments filled in from the data."""
    input_shape = tuple(part.input_shape for part in data.parts) if data.parts else data.input_shape
    arguments: dict[str, Any] = {"input_shape": input_shape, "num_classes": data.num_classes}
    if isinstance(name, str) and name in MODELS:
        return _bind_built_in_function(name, arguments, norm, data)
    return bind_users_model(name, arguments, data)


def _bind_built_in_function(name: str, arguments: dict[str, Any], norm: str, data: Description) -> Builder:
    _check_model_fits_data(name, data)
    if name in TEXT_MODELS:
        return partial(getattr(sequences, name), **arguments, vocabulary=data.vocabulary)
    if data.takes_ids and name not in IMAGE_MODELS:  # `linear` and `mlp` read ids as a bag of words
        padding = PADDING if data.kind == "text" else None
        return partial(getattr(sequences, name), **arguments, vocabulary=data.vocabulary, padding=padding)
    function = getattr(importlib.import_module(f"raysim.models.{_DEFINING_MODULES[name]}"), name)
    if name in MODELS_WITH_NORM:
        return partial(function, **arguments, norm=norm)
    return partial(function, **arguments)


def _check_model_fits_data(name: str, data: Description) -> None:
    if data.parts:
        raise ConfigError(
            f"model.name: {name} takes one input, and data.input lists several. Give a model of your own."
        )
    if name in TEXT_MODELS and not data.takes_ids:
        raise ConfigError(f"model.name: {name} reads text or token ids, and the data holds neither.")
    if name in IMAGE_MODELS and not (data.is_image and min(data.input_shape[1:]) >= MIN_IMAGE_SIDE):
        raise ConfigError(
            f"model.name: {name} needs images of at least 8×8, but the inputs have the shape "
            f"{data.input_shape}. mlp and linear take any shape."
        )
