"""Random networks, with one module for each family of layers.

A module has `random_network(seed, dtype)`, which returns a module and the shape of its inputs, and `SEEDS`. Each
network is compared with autograd, and replayed under the sanitizer and by the other builds.
"""

import importlib
import pkgutil


def list_networks():
    """The family's name and the seed of every network."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [(name, seed) for name in names for seed in _list_seeds(importlib.import_module(f"{__name__}.{name}"))]


def _list_seeds(family):
    return range(family.SEEDS) if isinstance(family.SEEDS, int) else family.SEEDS


def build_network(name, seed, dtype):
    return importlib.import_module(f"{__name__}.{name}").random_network(seed, dtype)
