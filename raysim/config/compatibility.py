"""Collecting the declarations of all the parts that a config names. `effects.py` checks them against each other."""

from dataclasses import replace

from raysim.config.effects import (
    REFUSED_BY_ATTACKS_ON_UPDATES,
    REFUSED_BY_CHANGES_TO_THE_MEAN,
    Compatibility,
    Declaration,
    Effect,
    caused_by,
)
from raysim.config.methods import find_flat_method, find_method
from raysim.config.parts import find_part, import_built_in
from raysim.config.schema import Config, find_class_key
from raysim.config.shape_checks import declare_hierarchy, declare_stream
from raysim.config.stage_list import ListedStage, list_stages


def check_compatibility(config: Config) -> Compatibility:
    """Refuse a config whose parts do not go together, and return what they declare."""
    stages = list_stages(config)
    declarations = [_declare_stage(stage, index) for index, stage in enumerate(stages)]
    # The default rule and selection matter only to stages. Without those, the check need not import PyTorch.
    if stages or not _is_plain_mean(config):
        declarations.append(_declare_part(config, "aggregation"))
    if stages or config.selection.kind != "uniform":
        declarations.append(_declare_part(config, "selection"))
    if config.asynchrony.kind:
        declarations.append(import_built_in("systems.asynchrony:Asynchronous").declare_clock(config.asynchrony))
    if config.hierarchy.is_on:
        declarations.append(declare_hierarchy(find_flat_method(config).load(), config.hierarchy))
    if config.stream.kind:
        declarations.append(declare_stream(config.stream))
    return Compatibility(
        [*declarations, _declare_method(config), _declare_settings(config), _declare_micro_batches(config)]
    )


def _declare_stage(stage: ListedStage, index: int) -> Declaration:
    """Return a stage's declaration, with what a short form implies for any class that it names."""
    declaration: Declaration = stage.stage_class.declare(stage.settings, stage.key, stage.label)
    effects = dict(declaration.effects)
    refuses = dict(declaration.refuses)
    if stage.name == "compression":
        effects[Effect.COMPRESSES] = stage.label
        refuses = REFUSED_BY_CHANGES_TO_THE_MEAN | refuses
    if stage.name == "adversary":
        # To spoil the mean is an attack's purpose, and no reason to refuse it.
        effects.pop(Effect.COMPRESSES, None)
        for effect in REFUSED_BY_CHANGES_TO_THE_MEAN.keys() - REFUSED_BY_ATTACKS_ON_UPDATES.keys():
            refuses.pop(effect, None)
        refuses[Effect.NO_CLIENTS] = "{} has no clients to be malicious."
    effects |= caused_by(stage.label, _infer_stage_effects(stage, Effect.COMPRESSES in effects))
    return replace(declaration, effects=effects, refuses=refuses, stage_index=index)


def _infer_stage_effects(stage: ListedStage, compresses: bool) -> list[Effect]:
    if compresses:
        return [] if getattr(stage.settings, "error_feedback", False) else [Effect.NO_ERROR_FEEDBACK]
    # The staleness discount stands by for any schedule of the user's, and changes nothing unless an update is stale.
    return [Effect.ALTERS_UPDATES] if stage.stage_class.changes_updates() and stage.name != "staleness" else []


def _declare_part(config: Config, name: str) -> Declaration:
    """Return the declaration of the aggregation rule or the client selection."""
    key = find_class_key(name)
    section = getattr(config, name)
    choice = find_part(name, getattr(section, key.removeprefix(f"{name}.")))
    assert choice is not None
    declaration: Declaration = choice.load().declare(choice.settings(**section.model_extra or {}), key)
    return declaration


def _is_plain_mean(config: Config) -> bool:
    return config.aggregation.rule == "mean" and not any((config.aggregation.model_extra or {}).values())


def _declare_method(config: Config) -> Declaration:
    method = find_method(config.algorithm.name)
    traits = method.traits
    effects = list(caused_by(method.name, traits.features))
    if not (traits.sends_delta and traits.federated):
        effects.append(Effect.NO_DELTA)
    if not traits.federated:
        effects.append(Effect.NO_CLIENTS)
    if traits.exact_mean:
        effects.append(Effect.NEEDS_EXACT_MEAN)
    # Only asynchrony minds this, and finding it out imports the method's class.
    if config.asynchrony.kind and not traits.asynchronous and method.load().has_own_server():
        effects.append(Effect.OWN_SERVER_STEP)
    return Declaration("algorithm.name", caused_by(method.name, effects), traits.refuses)


def _declare_settings(config: Config) -> Declaration:
    """Return the effects of the standard settings, which belong to no class."""
    effects = {}
    if "weighting" in config.server.model_fields_set and config.server.weighting != "uniform":
        effects[Effect.UNEQUAL_WEIGHTS] = f"server.weighting={config.server.weighting}"
    if config.client.optimizer == "nova":
        effects[Effect.STEP_COUNTS] = "Nova"
    if config.client.optimizer == "gd":
        effects[Effect.OWN_GRADIENTS] = "client.optimizer=gd"
    if config.client.class_weights:
        effects[Effect.READS_DATA] = "client.class_weights"
    if config.client.mixing_keys:
        effects[Effect.MIXES_EXAMPLES] = config.client.mixing_keys[0]
    if config.selection.over > 1:
        effects[Effect.OVER_SELECTION] = "selection.over"
    if config.selection.deadline:
        effects[Effect.DEADLINE] = "selection.deadline"
    if config.stopping.sim_seconds:
        effects[Effect.TIME_DEPENDENT] = "stopping.sim_seconds"
    return Declaration("config", effects)


def _declare_micro_batches(config: Config) -> Declaration:
    key = "client.micro_batch_size"
    client = config.client
    if not (client.micro_batch_size and (client.batch_size == "full" or client.micro_batch_size < client.batch_size)):
        return Declaration(key)
    reason = (
        "pieces of a batch would not add up to its gradient, and {}. Remove the key, and lower client.batch_size if "
        "memory is short."
    )
    return Declaration(key, refuses={Effect.COUPLES_EXAMPLES: reason})
