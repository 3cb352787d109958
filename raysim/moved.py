"""What has moved since a release still imports under its old name."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVES = (
    ("", "core.", "errors files randomness"),
    ("", "storage.", "buckets downloads uploads usercode"),
    ("algorithms.", "updates.", "diagnostics"),
    ("config.", "core.", "catalog"),
    ("data.", "data.caching.", "cache decoded writing"),
    ("data.", "data.clients.", "blocks dirichlet grouping layout partition subsets summary"),
    ("data.", "data.encoding.", "categories columns decode features text"),
    ("data.", "data.readers.", "sources"),
    ("data.", "storage.", "formats tables"),
    ("data.readers.", "storage.", "arrays objects"),
    ("engine.", "engine.launch.", "disk driver paths results resuming sessions"),
    ("engine.", "engine.server.", "cohorts coordinator evaluation server_job sum_tree"),
    ("engine.", "engine.transport.", "actors backend block_store deadlines hiring ray_backend ray_pool roster wire"),
    ("engine.", "engine.work.", "addends group_job memory pool totals worker"),
    ("privacy.", "inversion.", "attack attack_jobs inversion scoring"),
    ("privacy.", "updates.stages.", "accounting mechanism"),
    ("training.", "core.", "environment trees weights"),
    ("training.", "training.operators.", "convolutions deferred kernels patches winograd"),
    ("training.", "training.trainers.", "low_rank replays stacked together"),
)
HOMES = {old + name: new + name for old, new, names in _MOVES for name in names.split()}
HOMES |= {"privacy": "inversion", "training.schedule": "training.workload"}
HOMES |= {"training.trunks": "training.trainers.low_rank"}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "raysim" and rest in HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns what it then finds under this name, so both names give one module.
        sys.modules[module.__name__] = importlib.import_module(f"raysim.{HOMES[module.__name__.partition('.')[2]]}")


def names(**homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that went to modules which it cannot import at its top."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"raysim.{homes[name]}"), name)

    return find


def install() -> None:
    sys.meta_path.insert(0, _Aliases())
