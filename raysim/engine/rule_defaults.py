"""The settings of an aggregation rule that follow from the cohort and the adversary."""

import math
from fractions import Fraction

from raysim.config.base import share_of
from raysim.config.parts import find_part
from raysim.config.protection_schema import RuleSettings
from raysim.config.schema import Config
from raysim.core.notices import silenced
from raysim.data.description import Federation
from raysim.engine.parts import hostile_clients
from raysim.updates.stages.adversary import AdversarySettings


def with_rule_defaults(config: Config, federation: Federation) -> Config:
    """Return the config with those settings filled in, so that the run stores them."""
    rule = find_part("aggregation", config.aggregation.rule)
    assert rule is not None
    settings = rule.settings(**config.aggregation.model_extra or {})
    if not isinstance(settings, RuleSettings):
        return config
    defaults = rule.load().choose_defaults(settings, federation.cohort, _count_attackers(config, federation))
    return config.filled("aggregation", **defaults) if defaults else config


def _count_attackers(config: Config, federation: Federation) -> int | None:
    """Return the malicious clients to expect in a cohort, rounded up, or None without an adversary."""
    adversary = find_part("adversary", config.adversary.kind)
    if adversary is None:
        return None
    settings = adversary.settings(**config.adversary.model_extra or {})
    if isinstance(settings, AdversarySettings):
        return math.ceil(share_of(settings.share, federation.cohort))
    with silenced():
        malicious = len(hostile_clients(config, federation))
    return math.ceil(Fraction(malicious * federation.cohort, federation.clients)) or None
