"""The versions of the software on which a run's exact results depend."""

import platform
from functools import cache
from importlib import metadata

from raysim.version import VERSION


def get_installed_versions() -> dict[str, str | None]:
    """Return the version of Python and of each library, or None for one that is not installed."""
    libraries = {name: _find_version(name) for name in ("torch", "torchvision", "numpy", "ray", "transformers")}
    return {"python": platform.python_version(), "raysim": VERSION} | libraries


@cache
def _find_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
