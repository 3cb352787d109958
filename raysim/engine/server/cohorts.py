"""The groups that a cohort trains in, which never depend on the workers."""

from raysim.config.schema import Config, ResourcesConfig
from raysim.core.randomness import generator
from raysim.data.clients.layout import Index
from raysim.systems.uniform import draw_fixed, draw_poisson


def draw_cohort(config: Config, population: int, round_number: int) -> list[int]:
    """Draw a cohort as the default schedule does. Under privacy it is a typical one, since the real one is secret."""
    size = min(population, config.cohort_size(population))
    draw = draw_poisson if config.privacy.is_on and config.privacy.unit == "client" else draw_fixed
    return draw(generator(config.seed, "cohort", round_number), population, size)


def cut_into_groups(cohort: list[int], index: Index, resources: ResourcesConfig) -> list[list[int]]:
    """The groups in the order of dispatch, largest first."""
    sizes = dict(zip(cohort, index.client_sizes(cohort), strict=True))
    groups: list[list[int]] = []
    room = 0
    for client in sorted(cohort, key=lambda client: -sizes[client]):
        if sizes[client] > room or len(groups[-1]) == resources.group_clients:
            groups.append([])
            room = int(resources.group_examples)
        groups[-1].append(client)
        room -= sizes[client]
    return sorted(groups, key=lambda group: -sum(sizes[client] for client in group))


def usual_groups(config: Config, index: Index) -> int:
    """The most groups in any of the first few rounds, which is how many workers a round can keep busy."""
    cohorts = (draw_cohort(config, index.clients, number) for number in range(1, 6))
    return max(len(cut_into_groups(cohort, index, config.resources)) for cohort in cohorts)
