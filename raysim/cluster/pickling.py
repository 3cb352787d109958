"""Pickling the user's Python objects for a node that lacks their modules."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ray import cloudpickle


@contextmanager
def carrying_modules_of(values: Iterable[Any]) -> Iterator[None]:
    """Pack the code of the user's own modules too, since another node cannot import them."""
    modules = {sys.modules.get(getattr(value, "__module__", None) or "") for value in values}
    own = [module for module in modules if module and _is_users(module)]
    own = [module for module in own if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value()]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or module.__name__.startswith(("raysim.", "raysim_user_")):
        return False
    return "site-packages" not in Path(file).parts and not file.startswith(sysconfig.get_path("stdlib"))
