"""Building a run's schedule: its client selection, inside a simulated clock if it has one."""

from raysim.config.parts import find_part
from raysim.config.schema import Config
from raysim.core.randomness import make_generator
from raysim.core.secrecy import Secret
from raysim.data.description import Federation, Trace
from raysim.systems.asynchrony import Asynchronous
from raysim.systems.devices import Devices
from raysim.systems.method_hooks import MethodHooks, MethodsChoice
from raysim.systems.schedule import Schedule
from raysim.systems.timed import Synchronous
from raysim.systems.uniform import PoissonSampling, draw_fixed, draw_poisson

# The chance that FedBuff's draws bring some client more often than planned, which would stop a private run early.
_CHANCE_OF_MORE_VISITS = 1e-6


def build_schedule(
    config: Config, federation: Federation, trace: Trace | None, secret: Secret, hooks: MethodHooks
) -> Schedule:
    """Return the schedule that the engine asks for each round's plan."""
    if hooks.choose_cohort:
        selection: Schedule = MethodsChoice(hooks.choose_cohort, federation)
    else:
        selection = _build_selection(config, federation, secret)
    devices = Devices(config.devices, trace, config.seed)
    if config.asynchrony.kind:
        return Asynchronous(selection, devices, config, hooks.server_trains)
    if config.is_timed:
        return Synchronous(selection, devices, config, hooks.time_round)
    return selection


def is_sampled_in_secret(config: Config) -> bool:
    """Return whether each client must join a round on its own, as the accountant of client-level privacy assumes."""
    return _has_client_level_privacy(config) and not config.asynchrony.kind


def draw_typical_cohort(config: Config, population: int, round_number: int) -> list[int]:
    """Draw a cohort as the default selection does. Under privacy the real one is another, and secret."""
    size = min(population, config.cohort_size(population))
    draw = draw_poisson if _has_client_level_privacy(config) else draw_fixed
    return draw(make_generator(config.seed, "cohort", round_number), population, size)


def bound_visits(config: Config, population: int, trace: Trace | None) -> int:
    """Return how often one client trains at most: in every round, and under FedBuff perhaps several times in each."""
    rounds = max(config.rounds, 1)
    if config.asynchrony.kind != "fedbuff":
        return rounds
    arrivals = rounds * config.asynchrony.buffer
    devices = Devices(config.devices, trace, config.seed)
    may_drop_out = config.devices.dropout or (trace and "dropout" in trace.columns)
    if config.selection.kind != "uniform" or may_drop_out or not devices.are_always_free:
        return arrivals
    from scipy.stats import binom  # which is slow to import

    # However quick a client is, each free slot goes to any of the idle clients with equal chance.
    slots = min(config.asynchrony.slots(population), population)
    idle_clients = population - slots + 1
    likely_most = int(binom.isf(_CHANCE_OF_MORE_VISITS / population, arrivals + slots, 1 / idle_clients))
    return min(arrivals, max(rounds, likely_most))


def _build_selection(config: Config, federation: Federation, secret: Secret) -> Schedule:
    if federation.is_private and config.selection.kind == "uniform":
        return PoissonSampling(federation, secret)
    choice = find_part("selection", config.selection.kind)
    assert choice is not None
    selection: Schedule = choice.load()(choice.settings(**config.selection.model_extra or {}), federation)
    return selection


def _has_client_level_privacy(config: Config) -> bool:
    return config.privacy.is_on and config.privacy.unit == "client"
