"""Which parts go together. The config, the trial visit and every update are held to this one table."""

from collections.abc import Mapping
from typing import Any

from raysim.config.methods import Method
from raysim.config.parts import Choice
from raysim.core.errors import ConfigError

Features = dict[str, str]
"""What is true of a run, each with the key, the method or the layer to name in a refusal."""

_NOTHING_TO_ACT_ON = "{}: {} sends no update to combine, or has no clients to send one."
_PAST_THE_NOISE = ", which would reach the server without clipping or noise, and void the bound."
_BYPASSED = "{}: {} also sends `upload`, which would bypass it."
_UNSUMMED = "{}: {} sends `sums` that must match the plain mean of the updates."
_INEXACT = "{}: {} needs the exact mean of the round's updates, or its state drifts from the clients'."
_ONLY_THE_SUM = "{}: the server gets only the sum, and {} reads single clients' values."
_OUTSIDE_THE_STEPS = ", outside the steps that are clipped and counted."
_UNITS = ("privacy", "example privacy")

_REFUSED = {
    ("privacy", "no delta"): _NOTHING_TO_ACT_ON,
    ("privacy", "step counts"): "{}: {} sends each client's step count" + _PAST_THE_NOISE
    + " Use client.optimizer sgd, proximal, gd or adam.",
    ("privacy", "sums"): "{}: {} sends `sums` besides its update" + _PAST_THE_NOISE,
    ("privacy", "derived"): "{}: {} reads single updates" + _PAST_THE_NOISE,
    ("privacy", "upload"): "{}: {} sends an `upload` besides its update" + _PAST_THE_NOISE,
    ("privacy", "notes"): "{}: {} shares a note about a client" + _PAST_THE_NOISE,
    **{(unit, "answers"): "{}: {} asks its clients for answers" + _PAST_THE_NOISE for unit in _UNITS},
    **{(unit, "losses"): "{}: {} asks for the clients' losses" + _PAST_THE_NOISE for unit in _UNITS},
    **{(unit, "recalibration"): "{}: {} measures the clients' statistics" + _PAST_THE_NOISE for unit in _UNITS},
    ("privacy", "running statistics"): "{}: {} has running statistics" + _PAST_THE_NOISE
    + " Use model.norm=group, model.trainable=last_layer, a model without BatchNorm, or a method that keeps its "
    "norm layers on the clients.",
    ("privacy", "weighting"): "{1}: {0} needs every client to have equal weight. Set it to uniform.",
    ("privacy", "weights"): "{}: the bound needs every client to have equal weight, and {} gives one other than 1.",
    ("privacy", "exact mean"): _INEXACT,
    ("privacy", "repeated visits"): "{}: the bound allows a client one update a round, and {} asks one for more.",
    ("server noise", "no sum"): "{}: the noise is sized for a sum, which one client moves by at most privacy.clip. "
    "{} makes no sum. Use the mean, or privacy.noise_at=client.",
    ("sampled", "selection"): "{}: ε is counted for clients that join independently and with equal chance, "
    "which {} need not respect. Use uniform, privacy.mechanism=tree, or privacy.noise_at=client.",
    ("tree", "not in turn"): "{}: the tree's ε is counted for one turn a pass. Set {} to round_robin.",
    ("tree", "adaptive"): "{}: the tree's noise is sized for one norm in all rounds, so {} cannot be adaptive.",
    ("tree", "client noise"): "{}: the tree's noise is the server's, so {} cannot be client.",
    ("adaptive", "client noise"): "{}: an adaptive norm needs a count with the server's noise, so {} cannot be client.",
    ("adaptive", "example privacy"): "{}: an adaptive norm is for whole updates, so {} cannot be example.",
    ("example privacy", "batch norm"): "{}: {} mixes the examples of a batch. Use model.norm=group, "
    "model.trainable=last_layer, or a model without BatchNorm.",
    ("example privacy", "reads"): "{}: {} reads the clients' data" + _OUTSIDE_THE_STEPS,
    ("example privacy", "own gradients"): "{}: {} takes gradients of its own" + _OUTSIDE_THE_STEPS,
    ("example privacy", "extras"): "{}: {} sends values besides its update, which may come from the clients' data"
    + _OUTSIDE_THE_STEPS + " If they follow from the update alone, say so with Traits(extras_follow_update=True).",
    ("secure", "no delta"): _NOTHING_TO_ACT_ON,
    **{("secure", part): _ONLY_THE_SUM for part in ("rule", "upload", "losses")},
    ("secure", "compression"): "{}: the indices, scales and factors of {} do not add under masks.",
    ("secure", "not finite"): "{}: what {} sends has no encoding in whole numbers.",
    ("secure", "free weights"): "{}: its scale needs a bound on the weights, and {} chooses its own.",
    **{(part, "no delta"): _NOTHING_TO_ACT_ON for part in ("adversary", "compression", "rule")},
    **{(part, "upload"): _BYPASSED for part in ("adversary", "compression", "rule")},
    **{(part, "exact mean"): _INEXACT for part in ("compression", "rule", "stale versions")},
    **{(part, "sums"): _UNSUMMED for part in ("compression", "rule")},
    **{
        (part, method): "{}: {} needs the plain mean of the updates."
        for part in ("compression", "rule")
        for method in ("step counts", "derived")
    },
    ("stale versions", "answers"): "{}: {} needs its whole cohort to answer and train in the same round.",
    ("repeated visits", "upload"): "{}: it asks a client twice in a round, and {} has room for one upload a client.",
    ("selection", "pooled"): "{}: {} has no clients to choose from.",
    ("sampled", "over"): "{}: under {}, whether a client counts depends on the others, and ε assumes that it does not.",
    ("tree", "over"): "{}: under {}, a pass is shorter than the one that ε is counted for.",
    ("server noise", "asynchrony"): "{}: under {}, quick clients come more often than ε is counted for.",
    ("strict server noise", "clock"): "{}: under {}, one client's training time changes the rounds of all others, "
    "which ε does not cover. Leave it out, or set privacy.assume_public=true.",
    ("privacy", "buffer"): "{}: the bound allows a client one update a round, and {} may hold several. Set it to 1.",
    **{
        ("example privacy", cut): "{}: under {}, late clients spend steps that are not counted."
        for cut in ("over", "deadline")
    },
    ("secure", "single arrivals"): "{}: under {}, each sum is of one client.",
    ("asynchrony", "own server"): "{}: {} has a server step of its own, which assumes that all updates are fresh.",
    ("asynchrony", "step counts"): "{}: {} rescales a round's mean by its step counts, which assumes fresh updates.",
    ("asynchrony", "answers"): "{}: {} needs its whole cohort to answer and train in the same round.",
    ("fedasync", "no delta"): "{}: fedasync mixes weights, and {} sends none.",
    ("poisoning", "pooled"): "{}: {} has no clients to be hostile.",
}  # fmt: skip


def features_of(values: Mapping[str, Any], method: Method, parts: Mapping[str, Choice | None]) -> Features:
    """What follows from a config's dotted keys, and from what its classes declare."""
    traits = method.traits
    is_on = any(values.get(f"privacy.{key}") is not None for key in ("noise_multiplier", "epsilon"))
    by_example = is_on and values.get("privacy.unit") == "example"
    by_client = is_on and not by_example
    at_client, is_tree = values.get("privacy.noise_at") == "client", values.get("privacy.mechanism") == "tree"
    at_server = by_client and not at_client and values.get("privacy.noise_multiplier") != 0
    rule = values.get("aggregation.rule", "mean") != "mean" and "aggregation.rule"
    mixing = next((key for key in ("aggregation.bucketing", "aggregation.nnm") if values.get(key)), None)
    asynchrony = values.get("asynchrony.kind")
    has_buffer = asynchrony == "fedbuff" and values.get("asynchrony.buffer", 10) > 1
    adversary = parts["adversary"] and parts["adversary"].load()
    possible = {
        "privacy": by_client and "privacy",
        "example privacy": by_example and "privacy.unit",
        "server noise": at_server and "privacy",
        "strict server noise": at_server and not values.get("privacy.assume_public") and "privacy",
        "clock": values.get("stopping.sim_seconds") and "stopping.sim_seconds",
        "client noise": by_client and at_client and "privacy.noise_at",
        "sampled": at_server and not is_tree and "privacy",
        "tree": by_client and is_tree and "privacy.mechanism",
        "adaptive": is_on and values.get("privacy.clip") == "adaptive" and "privacy.clip",
        "secure": values.get("secure") not in (None, False) and "secure",
        "adversary": adversary and adversary.changes_updates() and "adversary.kind",
        "poisoning": adversary and "adversary.kind",
        "compression": values.get("compression.kind") and "compression.kind",
        "rule": rule or mixing or (values.get("aggregation.clip") and "aggregation.clip"),
        "no sum": rule or mixing,
        "selection": values.get("selection.kind", "uniform") != "uniform" and "selection.kind",
        "not in turn": values.get("selection.kind") != "round_robin" and "selection.kind",
        "over": values.get("selection.over", 1) > 1 and "selection.over",
        "deadline": values.get("selection.deadline") and "selection.deadline",
        "asynchrony": asynchrony and "asynchrony.kind",
        "fedasync": asynchrony == "fedasync" and "asynchrony.kind",
        "buffer": has_buffer and "asynchrony.buffer",
        "single arrivals": asynchrony and not has_buffer and "asynchrony.kind",
        "own server": asynchrony and not traits.asynchronous and method.load().has_own_server() and method.name,
        "weighting": values.get("server.weighting", "uniform") != "uniform" and "server.weighting",
        "step counts": values.get("client.optimizer") == "nova" and "Nova",
        "own gradients": values.get("client.optimizer") == "gd" and "client.optimizer=gd",
        "reads": values.get("client.class_weights") and "client.class_weights",
        "no delta": not (traits.sends_delta and traits.federated) and method.name,
        "pooled": not traits.federated and method.name,
        "exact mean": traits.exact_mean and method.name,
    }
    found = {feature: name for feature, name in possible.items() if name}
    for choice in (choice for choice in parts.values() if choice):
        found |= dict.fromkeys(getattr(choice.source, "features", ()), choice.name)
    if "client noise" in found:  # such a stage then comes after the noise
        found.pop("notes", None)
    return dict.fromkeys(traits.features, method.name) | found


def check(features: Features) -> None:
    for (first, second), reason in _REFUSED.items():
        if first in features and second in features:
            raise ConfigError(reason.format(features[first], features[second]))
