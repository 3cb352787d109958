"""What each part of a run does, what it cannot work with, and the one check that holds the two together."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from raysim.core.errors import ConfigError


class Effect(StrEnum):
    """Something that one part of a run does, and that may make another part unsound."""

    NO_DELTA = "no delta"
    """The method has no common update for a stage or an aggregation rule to act on."""
    OMITTED_DELTA = "omitted delta"
    """A client returns no delta."""
    NO_CLIENTS = "no clients"
    """The method pools all the data."""
    SUMS = "sums"
    """Clients send `sums` besides their deltas."""
    DERIVED = "derived"
    """The server works out sums from single deltas."""
    UPLOAD = "upload"
    """Clients send an `upload` besides their deltas."""
    STEP_COUNTS = "step counts"
    """Clients send their step counts, by which the server rescales the mean."""
    EXTRAS = "extras"
    """Clients send values that may come from their data, and not from their deltas alone."""
    UNEQUAL_WEIGHTS = "unequal weights"
    """A client's weight in the mean is not 1."""
    FREE_WEIGHTS = "free weights"
    """A client's weight is neither 1 nor its size."""
    READS_DATA = "reads"
    """A client uses its data other than by training on it."""
    OWN_GRADIENTS = "own gradients"
    """A client takes gradients outside its ordinary local steps."""
    NEEDS_EXACT_MEAN = "exact mean"
    """The server's state is right only while it gets the plain mean of the round's deltas."""
    OWN_SERVER_STEP = "own server step"
    """The method has a server step of its own, which assumes fresh updates."""

    GATHERS = "gathers"
    """The server reads single clients' answers."""
    POOLS_DATA = "pools data"
    """The server goes through all the clients' examples."""
    CUSTOM_CALLS = "several calls"
    """A round is more than one call of `Server.train` on the whole cohort, from the run's model."""
    SEES_COHORT = "sees cohort"
    """The method reads the round's cohort."""
    CLIENT_SUBSET = "narrows cohort"
    """A call is of only some of the cohort."""
    DESTINATIONS = "destinations"
    """Clients send their deltas to edge servers or to neighbours."""
    CHOSEN_DESTINATIONS = "chosen destinations"
    """Where a client sends its delta may depend on its data."""
    OTHER_MODEL = "other model"
    """Clients train a further model of `Algorithm.models`."""

    RUNNING_STATISTICS = "running statistics"
    """The model's running statistics are sent."""
    BATCH_NORM = "batch norm"
    """A layer mixes the examples of a batch."""
    COUPLES_EXAMPLES = "couples examples"
    """The loss or the model makes an example's gradient depend on the others in its batch."""
    MIXES_EXAMPLES = "mixes examples"
    """A client trains on blends of two of its examples."""

    CHANGING_DATA = "changing data"
    """A client's examples are not the same in every round."""

    NOTES = "notes"
    """A stage passes on notes or sums about clients."""
    NOT_FINITE = "not finite"
    """A stage sends values that are not finite."""
    COMPRESSES = "compresses"
    """A stage changes how a delta is encoded."""
    NO_ERROR_FEEDBACK = "no error feedback"
    """A stage compresses, and never sends what that has lost."""
    ALTERS_UPDATES = "alters updates"
    """A stage changes an update other than by compressing it, as attacks, privacy and the secure sum do."""
    PACKS_VALUES = "packs values"
    """After a stage, the delta no longer travels as plain floating-point values."""
    PRIVATE = "private"
    """A stage gives client-level differential privacy."""
    PRIVATE_EXAMPLES = "private examples"
    """A stage gives example-level differential privacy."""
    SECRET_COHORT = "secret cohort"
    """The server adds noise, whose bound needs the cohort kept from all other parts."""

    READS_SINGLE_UPDATES = "reads single updates"
    """The server looks at updates one by one."""
    NOT_A_SUM = "not a sum"
    """The aggregate is not a weighted sum of the updates."""

    READS_LOSSES = "losses"
    """Client selection reads the clients' losses."""
    CHOSEN_COHORT = "chosen cohort"
    """Clients are not drawn uniformly at random."""
    UNEVEN_TURNS = "uneven turns"
    """Clients do not take turns in a fixed order."""
    REPEATED_CLIENTS = "repeated clients"
    """A round may hold several updates of one client."""
    OVER_SELECTION = "over-selection"
    """More clients are asked than the round waits for."""
    DEADLINE = "deadline"
    """Clients that are late are left out."""
    ASYNCHRONY = "asynchrony"
    """The server steps as updates arrive."""
    SINGLE_ARRIVALS = "single arrivals"
    """Each of the server's steps takes one update."""
    TIME_DEPENDENT = "time-dependent"
    """The clients' training times decide which rounds take place."""


NO_UPDATE = "{} sends no update to combine, or has no clients to send one."
INEXACT_MEAN = "{} needs the exact mean of the round's updates, or its state drifts from the clients'."
_PLAIN_MEAN = "{} needs the plain mean of the updates."

REFUSED_BY_ATTACKS_ON_UPDATES = {
    Effect.NO_DELTA: NO_UPDATE,
    Effect.UPLOAD: "{} also sends `upload`, which would bypass it.",
}
REFUSED_BY_CHANGES_TO_THE_MEAN = REFUSED_BY_ATTACKS_ON_UPDATES | {
    Effect.NEEDS_EXACT_MEAN: INEXACT_MEAN,
    Effect.SUMS: "{} sends `sums` that must match the plain mean of the updates.",
    Effect.STEP_COUNTS: _PLAIN_MEAN,
    Effect.DERIVED: _PLAIN_MEAN,
}


@dataclass(frozen=True)
class Declaration:
    """What one part of a run does, and what it refuses."""

    key: str
    """The config key that its refusals begin with."""
    effects: Mapping[Effect, str] = field(default_factory=dict)
    """Each effect, with the class, key or layer to name as its cause."""
    refuses: Mapping[Effect, str] = field(default_factory=dict)
    """Each refused effect, with the reason. `{}` in the reason stands for the effect's cause."""
    stage_index: int | None = None
    """For a stage, its place in the order that a client's update passes through."""
    upstream_only: frozenset[Effect] = frozenset()
    """Those of a stage's refused effects that do no harm in a stage after it."""


def caused_by(cause: str, effects: Iterable[Effect | str]) -> dict[Effect, str]:
    """Return `Declaration.effects` for effects that have one cause."""
    if isinstance(effects, str):
        effects = [effects]
    try:
        return {Effect(effect): cause for effect in effects}
    except ValueError as error:
        raise ConfigError(f"{cause} declares an effect that raysim.Effect lacks: {error}.") from None


class Compatibility:
    """The declarations of parts that go together. Making one refuses any unsound pair among them."""

    def __init__(self, declarations: Iterable[Declaration]) -> None:
        self._declarations = list(declarations)
        self._refused = {effect for declaration in self._declarations for effect in declaration.refuses}
        self._present = {effect for declaration in self._declarations for effect in declaration.effects}
        for refuser in self._declarations:
            for other in self._declarations:
                _refuse_unsound_pair(refuser, other)

    def including(self, *declarations: Declaration) -> "Compatibility":
        return Compatibility([*self._declarations, *declarations])

    def has(self, *effects: Effect) -> bool:
        """Return whether a part has declared any of these effects."""
        return not self._present.isdisjoint(effects)

    def allows(self, effect: Effect) -> bool:
        return effect not in self._refused

    def check(self, cause: str, effects: Collection[Effect], stage_index: int | None = None) -> None:
        """Refuse effects that show only as the run goes on, since a user's class may declare nothing."""
        if self._refused.isdisjoint(effects):
            return
        observed = Declaration(cause, caused_by(cause, effects), stage_index=stage_index)
        for refuser in self._declarations:
            _refuse_unsound_pair(refuser, observed)


def _refuse_unsound_pair(refuser: Declaration, other: Declaration) -> None:
    is_same_stage = other.stage_index is not None and other.stage_index == refuser.stage_index
    if other is refuser or is_same_stage:
        return
    for effect, reason in refuser.refuses.items():
        is_out_of_reach = effect in refuser.upstream_only and _is_later_stage(other, refuser)
        if effect in other.effects and not is_out_of_reach:
            raise ConfigError(f"{refuser.key}: {reason.replace('{}', other.effects[effect])}")


def _is_later_stage(first: Declaration, second: Declaration) -> bool:
    if first.stage_index is None or second.stage_index is None:
        return False
    return first.stage_index > second.stage_index
