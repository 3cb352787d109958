"""Resolving `auto` resources, and how many workers a cluster can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raysim.config.schema import Config, ResourcesConfig
from raysim.errors import ConfigError

_GROUPS = {"cpu": (512, 32), "cuda": (65_536, 1024)}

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
    """Fix all that changes the bits. The number of workers plays no part."""
    given = config.resources
    gpus = float(has_gpus) if given.gpus_per_worker == "auto" else given.gpus_per_worker
    if gpus and not has_gpus:
        raise ConfigError(f"resources.gpus_per_worker: {gpus:g} needs a GPU, and none was found.")
    examples, clients = _GROUPS["cuda" if gpus else "cpu"]
    defaults = {"gpus_per_worker": gpus, "threads": 1, "group_examples": examples, "group_clients": clients}
    return config.filled("resources", **{k: v for k, v in defaults.items() if getattr(given, k) == "auto"})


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
