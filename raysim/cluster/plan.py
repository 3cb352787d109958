"""Resolving `auto` resources, and how many workers a cluster can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raysim.config.schema import Config, ResourcesConfig
from raysim.errors import ConfigError

# The most examples and clients in a group. Low-rank steps are so quick that small groups would be all messaging.
_GROUPS = {"plain": (512, 32), "low_rank": (1536, 128), "cuda": (65_536, 1024)}

Node = Mapping[str, float]


@dataclass(frozen=True)
class WorkerShape:
    cpus: int
    gpus: float

    @classmethod
    def of(cls, resources: ResourcesConfig) -> "WorkerShape":
        return cls(int(resources.threads), float(resources.gpus_per_worker))

    def __str__(self) -> str:
        return f"{self.cpus} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")

    def fits_in(self, node: Node) -> int:
        by_cpu = int(node.get("CPU", 0) // self.cpus)
        # A share of a GPU cannot straddle two cards.
        return min(by_cpu, int(node.get("GPU", 0)) * int(1 / self.gpus + 1e-9)) if self.gpus else by_cpu


def resolve(config: Config, has_gpus: bool) -> Config:
    """Fix all that changes the bits, once the path is known. The number of workers plays no part."""
    config = _with_worker_shape(config, has_gpus)
    given = config.resources
    examples, clients = _GROUPS.get("cuda" if given.gpus_per_worker else given.path, _GROUPS["plain"])
    return _with_defaults(config, group_examples=examples, group_clients=clients)


def _with_worker_shape(config: Config, has_gpus: bool) -> Config:
    given = config.resources
    gpus = float(has_gpus) if given.gpus_per_worker == "auto" else given.gpus_per_worker
    if gpus and not has_gpus:
        raise ConfigError(f"resources.gpus_per_worker: {gpus:g} needs a GPU, and none was found.")
    return _with_defaults(config, gpus_per_worker=gpus, threads=1)


def _with_defaults(config: Config, **defaults: float) -> Config:
    return config.filled("resources", **{k: v for k, v in defaults.items() if getattr(config.resources, k) == "auto"})


def worker_count(resources: ResourcesConfig, nodes: Sequence[Node], useful: int) -> int:
    shape = WorkerShape.of(resources)
    room = sum(map(shape.fits_in, nodes))
    wanted = max(1, min(room, useful)) if resources.workers == "auto" else resources.workers
    if wanted > room:
        raise ConfigError(
            f"resources.workers: {wanted} workers of {shape} each do not fit in the cluster, which has room for "
            f"{room}. Lower resources.workers, resources.threads or resources.gpus_per_worker."
        )
    return wanted


def fitted_to(config: Config, nodes: Sequence[Node]) -> Config:
    """Fix a worker's cores and GPU for a cluster, and refuse what it cannot hold."""
    config = _with_worker_shape(config, any(node.get("GPU") for node in nodes))
    worker_count(config.resources, nodes, useful=1)
    return config
